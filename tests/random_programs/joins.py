"""Statements that mix rows. Wherever the batch is split, they must give the plain call's result."""

from tests.random_programs.operators import is_dense_rows, per_row
from tests.random_programs.statements import ALONG, at, filled, statement
from tests.random_programs.writer import ROWS, Unfit, has_rows

_STATISTICS = """
    x.sum(A); x.mean(A); x.max(A); x.mean(); x.sum(); x.min(); x.var(A); x.argmax(A); x.prod(A)
    x.mean(A, keepdims=True); x.sum(A, keepdims=True); x.sum(A) / x.shape[A]; np.any(x > 1, A)
    x.mean(A) * x.shape[A]; x * x.size; x + x.shape[A] % 2; np.median(x, A); x - x.mean()
    np.tensordot(x, x, (A, A)); np.linalg.norm(x, axis=A); np.einsum('i...->...', x)
    np.average(x, A, x * x + 1); np.where(x > 0.137, x, x.mean()); np.sqrt(np.mean(x * x) + 0.1)
    x / (np.sum(x > 0.137) + 1); x / (1 + abs(x).max()); np.logaddexp.reduce(x, A)
    (x - x.mean(A, keepdims=True)) / np.sqrt(x.var(A, keepdims=True) + 0.1)
"""
_MOVES = """
    np.concatenate([x, x], A); np.stack([x, x]).reshape(-1, *x.shape[1:]); np.tile(x, 2)
    x.flatten(); x.T.flatten(); x.T.reshape(x.shape) * 1; x.reshape(x.shape[::-1]) * 1
    x.reshape(2, -1) * 1; x.reshape(-1, 2) * 1; x.reshape(-1, 3) * 1; np.triu(x); np.pad(x, 1)
    np.sin(x.reshape(-1, 2) @ np.ones((2, 2))).reshape(x.shape); np.roll(x, 1); np.sort(x, None)
    np.cumsum(x); (x.T + ol.arange(x.shape[0])).T; x[ol.arange(x.shape[0])[::-1]]
    x[np.argsort(x.ravel()) % 2]; x[ol.arange(x.shape[0]) // 2]
"""
# These need a size as a Python number.
_COUNTING = """
    x / len(x); (x.T * np.arange(len(x))).T; np.ones(len(x)) @ x; np.full(len(x), 1 / len(x)) @ x
    np.stack([row * 2 for row in x]); sum(x, np.zeros(x.shape[1:])); x[np.arange(len(x))]
    np.stack([x[i] * x[i - 1] for i in range(len(x))]); x * 2 if len(x) > 2 else x + 1
    np.eye(len(x), k=1) @ x; x[: len(x) // 2].sum(0) + x; x + len(x) % 3
"""
# The rows repeat, or change places with other axes, and the op after that must still find them.
_REGROUPED = """
    np.split(np.concatenate([x, np.sin(x)], A), 2, A)[1] * x; np.repeat(x, 2, A); np.tile(x.T, 2).T
    np.concatenate([x, x], A) * np.repeat(x, 2, A); np.stack([x, -x]).reshape(-1) * 1
    np.array_split(np.concatenate([x, x, -x], A), 2, A)[0] * 1; x.T.ravel() * x.ravel()
    np.concatenate([x, x], A).reshape(-1, 2) * 1; x.ravel() * np.sin(ol.arange(x.size))
    x.T.ravel() * np.sin(ol.arange(x.size)); x.T.ravel()[x.T.ravel() > 0.137].sum() + x
    np.lib.stride_tricks.sliding_window_view(x, 2, A).sum(-1); np.convolve(x.ravel(), [1, -1.0])
    np.searchsorted(np.sort(x, None), x + 0.137) * 0.1 * x; np.outer(x, x).sum(0); np.trace(x)
    np.concatenate([x, np.sort(x, A)], A); np.concatenate([x, x.mean(A, keepdims=True)], A)
    np.broadcast_to(x.sum(A, keepdims=True), x.shape) * 1; np.flip(x, A).T.ravel() * x.T.ravel()
    np.linalg.solve(np.eye(x.shape[1]) + x.T @ x, x.T).T; np.nanmean(x, A); np.ptp(x, A)
    np.sum(x, A, where=x > 0.137); np.max(x, A, where=x < 0.137, initial=-3); np.kron(x, x[:1])
"""
_BY_LABEL = """
    ol.embedding(x, y % x.shape[0]); x[y % x.shape[0]]; np.take(x, y % x.shape[0], 0)
    x[y % 2 == 0] * 1; x * np.bincount(y % 3, minlength=3).max(); x[np.argsort(y, kind='stable')]
    np.repeat(x, y % 3, 0).sum(0); np.unique(y).size * x; np.eye(3, like=x)[y % 3].T @ x
"""
_NO_RULE = """
    ol.stop_gradient(np.unwrap(x * 3, axis=A)); ol.stop_gradient(np.i0(np.sin(x))) * x
    ol.stop_gradient(np.apply_along_axis(np.cumsum, A, x)); np.isin(x > 0, x > 3) * x
"""
_SELECTIONS = """
    x[y] * 1; x[y].sum(0); np.sum(x[y] ** 2) / (y.sum() + 1); x[y].size * x; np.nonzero(y)[0]
    x[y].mean(); x[y] - np.sin(x)[y]; x[y] - x[y].mean(0); np.cumsum(x[y], 0); x[y][::-1] * x[y]
    x[y].sum(0) - x[~y].sum(0); np.concatenate([x[y], x[y]]); x[np.nonzero(y)[0]]
"""


def _mixable(w, kinds="f", where=lambda v: True):
    if not w.draft.may_join:
        raise Unfit
    x = w.pick(kinds, lambda v: v.rows and where(v))
    w.draft.has_joins = True
    return x


@statement(30)
def across_rows(w):
    x = _mixable(w)
    tables = [ALONG, _STATISTICS, _STATISTICS, _MOVES, _REGROUPED, _REGROUPED]
    tables += [_COUNTING, _NO_RULE] * (
        w.knows_rows and not (x.is_ragged or x.rows in w.draft.selected)
    )
    w.let(filled(w, w.one_of(*tables), x=x.data, A=x.row_axis))


@statement(14)
def select_rows(w):
    x = _mixable(w, where=lambda v: v.row_axis == 0)
    key = w.pick(where=lambda v: v.rows == x.rows)
    mask = w.one_of(f"({x.data} > 0.137)", f"({per_row(key)}{'.data' * bool(key.depth)} > 0.137)")
    count = tuple(int(selected.sum()) for selected in w.draft.look(mask))
    if not has_rows(count) or count[1] < 2 or count in (x.rows, ROWS):  # it must look like no other
        raise Unfit
    w.draft.selected.add(count)
    w.let(filled(w, _SELECTIONS, x=x.data, y=mask))


@statement(4)
def by_position(w):
    x = _mixable(w, "bif", lambda v: not v.depth)
    key = at(x.row_axis, w.one_of("1:", ":-1", "::2", "::-1", ":1", ":", "0:", ":99", 0, -1, [0]))
    if x.memory in w.writable and w.chance(0.4):
        w.overwrite(x, f"{x}[{key}] {w.one_of('=', '+=')} 1")
    else:
        w.let(f"{x}[{key}]", x, is_slice="[" not in key)


@statement(8)
def by_label(w):
    x = _mixable(w, where=is_dense_rows)
    labels = w.pick("iu", lambda v: v.dims == (ROWS,) and not v.depth)
    if w.chance(0.7):
        w.let(filled(w, _BY_LABEL, x=x, y=f"{labels}.astype(int)"))
        return
    name, how = w.draft.name("v"), w.one_of("add", "add", "maximum")
    zeros = f"ol.zeros((5, *{x}.shape[1:]), {x.type})"
    w.write(f"{name} = {zeros}\nnp.{how}.at({name}, {labels} % 5, {x} + 0.137)")
    w.adopt(name)


@statement(4)
def write_across_rows(w):
    x = _mixable(w, where=lambda v: v.memory in w.writable and v.row_axis == 0 and not v.depth)
    mask = f"({per_row(w.pick(where=lambda v: v.rows == x.rows and not v.depth))} > 0.137)"
    forms = (
        "x[y] = x[y][::-1]; x[y] = x.mean(0); x[y] -= x[y].sum(0); x[1:] += x[:-1]; x[0] = x[-1]"
    )
    forms += "; x[...] = x[::-1]; x[ol.arange(x.shape[0])] = np.cumsum(x, 0)"
    w.overwrite(x, filled(w, forms, x=x, y=mask))


@statement(2)
def branch_without_rows(w):
    """Its own rows are not the batch's, though it may read those."""
    x, y = w.pick(where=lambda v: v.dims and not v.rows), _mixable(w)
    key = f"{x}.sum({tuple(range(1, len(x.dims)))}) > 0.137"
    w.let(f"ol.cond({key}, np.sin, lambda a: (a * np.sin({y.data}).sum()).astype(a.dtype), {x})")


@statement(3)
def contrast(w):
    x = _mixable(w, where=lambda v: v.row_axis == 0 and len(v.dims) == 2)
    y = w.pick(where=lambda v: v.dims == x.dims)
    scores = f"np.tanh({x.data} @ {y.data}.T)"
    matched = w.one_of(f"np.diagonal({scores})", f"np.sum({x.data} * {y.data}, 1)")
    forms = [f"np.logaddexp.reduce({scores}, {w.one_of(0, 1)}) - {matched}", f"{scores} @ {x.data}"]
    w.let(w.one_of(*forms))


@statement(4)
def op_across_rows(w):
    x = _mixable(w, where=lambda v: not v.depth)
    forms = [f"running_sum({x})", f"sum_of_rows({x})", f"ol.stop_gradient(ranks({x})) * {x}"]
    forms += [f"ol.stop_gradient(positives({x})).sum() + {x}"]
    w.let(w.one_of(*forms))


@statement(1.5)
def loop_over_rows(w):
    x = _mixable(w, where=is_dense_rows)
    if not w.knows_rows:
        raise Unfit
    state, rows, weight = w.draft.name("v"), w.draft.name("rows"), w.draft.parameter(())
    w.write(
        f"{state}, {rows} = 0, []\n"
        f"for row in {x}:\n"
        f"    {state} = np.tanh({state} * {weight} + row)\n"
        f"    {rows}.append({state})\n"
        f"{state} = np.stack({rows})"
    )
    w.adopt(state)
