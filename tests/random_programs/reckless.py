"""Statements that may mix rows. Their program must be refused, be right, or say `unchecked`."""

from tests.random_programs.statements import ALONG, at, filled

_ACROSS = """
    x.sum(A); x.mean(A); x.max(A); x.mean(); x.sum(); x.min(); x.var(A); x.argmax(A); x.prod(A)
    x.mean(A, keepdims=True); x.sum(A, keepdims=True); x.sum(A) / x.shape[A]; np.any(x > 1, A)
    x.mean(A) * x.shape[A]; x * x.size; x / len(x); x + x.shape[A] % 2; np.median(x, A)
    np.concatenate([x, x], A); np.stack([x, x]).reshape(-1, *x.shape[1:]); np.tile(x, 2)
    x.ravel(); x.T.ravel(); x.T.reshape(x.shape); x.reshape(x.shape[::-1]); x.reshape(2, -1)
    np.tensordot(x, x, (A, A)); np.linalg.norm(x, axis=A); np.nonzero(x > 0.137)[A]
    x[x > 0.137]; x[x > 0.137].sum(); x[x > 0.137].size * x; np.triu(x); np.pad(x, 1)
    (x.T * np.arange(len(x))).T; (x.T + ol.arange(x.shape[0])).T; np.ones(len(x)) @ x
    np.full(len(x), 1 / len(x)) @ x; np.roll(x, 1); np.sort(x, None); np.cumsum(x)
    np.stack([row * 2 for row in x]); sum(x, np.zeros(x.shape[1:])); x[np.arange(len(x))]
    x[np.argsort(x.ravel()) % 2]
    np.average(x, A, x * x + 1); np.where(x > 0.137, x, x.mean()); np.einsum('i...->...', x)
"""


def across_rows(w):
    x = w.pick(where=lambda v: v.rows)
    w.let(filled(w, w.one_of(ALONG, _ACROSS, _ACROSS, _ACROSS), x=x.data, A=x.row_axis), x)


def by_position(w):
    x = w.pick(where=lambda v: v.rows and not v.depth)
    key = at(x.row_axis, w.one_of("1:", ":-1", "::2", "::-1", ":2", ":", "0:", ":99", 0, -1, [0]))
    if x.memory in w.writable and w.chance(0.4):
        w.overwrite(x, f"{x}[{key}] {w.one_of('=', '+=')} 1")
    else:
        w.let(f"{x}[{key}]", x, is_slice="[" not in key)


def stale_view(w):
    """A write, after which other views of the same memory stay in use."""
    x = w.pick(where=lambda v: v.memory in w.writable and v.dims)
    views = [v for v in w.values if v.memory is x.memory and v.whole is not x.whole]
    view = w.one_of(*views)
    w.write(f"{x} *= 2")
    view.is_used = False


RECKLESS = {across_rows: 4, by_position: 1, stale_view: 2}
