"""Code that sees one micro-batch. Each stretch of it is a function, called through `by_pieces`.

For Oarlock that is a plain call. The reference calls the function once for each piece instead.
"""

import re

from tests.random_programs.operators import is_dense_rows, result_like
from tests.random_programs.statements import filled, fixed_tail, statement, write_statement
from tests.random_programs.writer import ROWS, Unfit, Writer

_MIXED = "x - x.mean(0); np.sin(np.cumsum(x, 0)); x[::-1] * x; x / x.shape[0]; x * len(x) / 9"
_HANDED_ON = "np.sin(x.sum(0)); np.sin(x[-1]); np.cos(x).mean(0); np.tanh(x).max(0)"


def _enter(w, x, others):
    inner = Writer(w.draft, w, is_marked=True)
    inner.stage = w.stage
    arguments = [inner.receive(v.name) for v in (x, *others)]
    inner.writable.clear()  # the reference's pieces would hide a write from the caller
    return inner, arguments


def _go_on(inner, *counts):
    for _ in range(inner.one_of(*counts)):
        if inner.draft.stages and inner.chance(0.3):
            inner.stage = inner.random.randrange(inner.draft.stages)
        write_statement(inner)


def _has_batch_rows(w, value):
    """A lod that was joined cannot be split again."""
    is_split = not w.draft.may_join or value.name in w.draft.arguments
    return is_dense_rows(value) or (value.entries == ROWS and is_split)


def _leave(w, inner, arguments, inputs, call, within=""):
    function, name = w.draft.name("marked"), w.draft.name("v")
    source = inner.function(function, arguments, within)
    w.write(f"{source}\n{name} = {call}({function}, {', '.join(map(str, inputs))})")
    w.draft.is_marked = True
    w.draft.needs_rules |= any(x.depth for x in inputs)
    return w.adopt(name)


def _by_the_count_of_rows(w, x):
    """Python computes it by other ops for a piece than for the whole batch."""
    name, loop = w.draft.name("v"), "v = x * 1\nfor _ in x:\n    v = np.sin(v)"
    choice = f"v = {w.one_of('x * 2', 'np.sin(x)')} if len(x) > 3 else x + 1"
    w.write(re.sub(r"\bv\b", name, re.sub(r"\bx\b", x.name, w.one_of(loop, choice))))
    w.draft.has_joins = True
    return w.adopt(name)


def _block(w):
    inputs = [w.pick(where=is_dense_rows)]
    if w.draft.may_join and w.chance(0.3):
        inputs = [_by_the_count_of_rows(w, inputs[0])]
    inputs += [w.pick("bif", lambda v: _has_batch_rows(w, v)) for _ in range(w.one_of(0, 1))]
    inner, arguments = _enter(w, inputs[0], inputs[1:])
    w.draft.may_join, may_join = True, w.draft.may_join
    try:
        inner.let(filled(w, _MIXED, x=arguments[0]))
        _go_on(inner, 0, 1, 2, 3)
        return inner, arguments, inputs, result_like(inner, arguments[0])
    finally:
        w.draft.may_join = may_join


def block(w):
    inner, arguments, inputs, result = _block(w)
    inner.note(f"return {result}")
    _leave(w, inner, arguments, inputs, "by_pieces", "with ol.per_microbatch():")


def own_value(w):
    """What reads a result of a block that has no rows is marked too."""
    x = w.pick(where=is_dense_rows)
    inner, (a,) = _enter(w, x, [])
    own = filled(w, "x.mean(0); x.sum(); x[0] * 1; x.max(0); x.shape[0] * x.sum(0)", x=a)
    inner.write(f"with ol.per_microbatch():\n    own = {own}")
    inner.note(
        f"return {filled(w, 'x - y; x * np.sin(y + 1); x / (1 + np.sum(y * y))', x=a, y='own')}"
    )
    _leave(w, inner, [a], [x], "by_pieces")


@statement(2)
def block_of_rows(w):
    """It treats each row by itself, and so gives the plain result on any rows, in a branch too."""
    if w.draft.may_join:
        raise Unfit
    x, name = w.pick(where=lambda v: v.rows), w.draft.name("v")
    form = filled(w, "np.sin(x); x * x; x[..., None] * 2; x.T * 2", x=x)
    w.write(f"with ol.per_microbatch():\n    {name} = {form}")
    w.adopt(name)
    w.draft.is_marked = w.draft.needs_rules = True


def own_loss(w):
    """A term that `reduction` combines."""
    inner, arguments, inputs, result = _block(w)
    inner.note(f"return np.log1p(np.sum(np.square({result})))")
    return _leave(w, inner, arguments, inputs, "reduced", "with ol.per_microbatch():")


def carry(w):
    """All that follows from its result is marked, so that is kept for the program's ending."""
    x = w.pick(where=lambda v: is_dense_rows(v) and len(fixed_tail(v)) == len(v.dims) - 1)
    others = [v for v in w.values if _has_batch_rows(w, v) and not v.is_used and v is not x][-2:]
    inner, arguments = _enter(w, x, others)
    names = [w.draft.name("c") for _ in range(w.one_of(1, 1, 2))]
    for name in names:
        init = w.one_of(*[f"np.zeros({fixed_tail(x)}, {x.type})"] * 2, None)
        carried = f"ol.carry('{name}', {init or w.draft.parameter(fixed_tail(x))})"
        carried = w.one_of(carried, carried, carried, f"ol.stop_gradient({carried})")
        # What is handed on may have another dtype than the init, and a branch would then not fit.
        met = inner.let(f"({arguments[0]} {w.one_of('+', '-')} {carried}).astype({x.type})")
        if w.chance(0.4):
            inner.let(filled(w, _MIXED, x=met))
        _go_on(inner, 0, 1, 2)
    for name in names:
        # A total of a value that is not carried would be marked only if nothing else read it.
        value = f"({inner.pick(where=lambda v: v.dims == x.dims)} + {w.one_of(met, 0.5)})"
        to_main = w.one_of("", ", to_main_scope=True", ", to_main_scope=True")
        inner.note(f"ol.copy_cross_scope('{name}', {filled(w, _HANDED_ON, x=value)}{to_main})")
    if met not in inner.values:
        raise Unfit
    inner.note(f"return {result_like(inner, met)}")
    w.draft.carried = _leave(w, inner, arguments, [x, *others], "by_pieces")
    w.values.remove(w.draft.carried)
    w.draft.has_state = w.draft.needs_rules = True


BLOCKS = {block: 3, own_value: 1}
