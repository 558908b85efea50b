"""A whole program: its inputs, its statements on their stages, and its results or its loss."""

import linecache
import re
from contextlib import suppress
from dataclasses import dataclass

import numpy as np

from tests.random_programs import joins, marked, operators, prelude  # noqa: F401
from tests.random_programs.statements import fixed_tail, stale_view, write_statement
from tests.random_programs.writer import ROWS, Draft, Unfit, Writer, indented


@dataclass
class Program:
    """`source` defines `params(data)`, `batch(data)` and `fn(p, *batch)`."""

    name: str
    source: str
    stages: int  # 0 if it marks none
    parameters: list
    reduction: str | None  # if it is a loss
    has_joins: bool
    is_marked: bool
    needs_rules: bool
    has_state: bool
    precision: np.dtype
    is_large: bool
    has_stale_view: bool

    def has(self, *names):
        return any(f"{name}(" in self.source for name in names)

    def load(self, **overrides):
        filename = f"<{self.name}>"
        linecache.cache[filename] = 0, None, self.source.splitlines(keepends=True), filename
        namespace = vars(prelude) | {"__name__": "__main__"} | overrides
        exec(compile(self.source, filename, "exec"), namespace)
        return namespace


def random_program(random, name):
    while True:
        with suppress(Unfit):  # as when no value with rows is left to return
            return _written(random, name)


def _written(random, name):
    trains, is_large = random.random() < 0.55, random.random() < 0.12
    floats = random.choice([["f64"]] * 4 + [["f32"], ["f32", "f64"], ["f32", "f16"][: 2 - trains]])
    # The large ones give messages of more than 1 KiB, and weights of more than 64 KiB.
    widths = [130, 130, 136, 3] if is_large else random.choice([[3], [2, 3, 4], [0, 1, 1, 2, 3, 5]])
    draft = Draft(random, floats, widths, random.choice([0, 1, 2, 2, 3, 3, 4, 4, 6]), trains)
    w = Writer(draft)
    _take_arguments(w)
    has_stale_view = _write_body(w)
    reduction = _return_loss(w) if trains else _return_results(w)
    parameters = "".join(f"    '{key}': {made},\n" for key, made in draft.parameters.items())
    arguments = "".join(f"    {made},  # {key}\n" for key, made in draft.arguments.items())
    parts = [
        "\n".join(draft.definitions),
        "def params(data):\n" + indented(f"return {{\n{parameters}}}"),
        "def batch(data):\n" + indented(f"return [\n{arguments}]"),
        w.function("body", ["p", *draft.arguments]),
        "def fn(p, *batch):\n    return body(p, *map(own_copy, batch))",
    ]
    source = "\n\n".join(filter(None, parts)) + "\n"
    return Program(
        name,
        source,
        1 + max(map(int, re.findall(r"ol.stage\((\d)", source)), default=-1),
        [*draft.parameters],
        reduction,
        draft.has_joins,
        draft.is_marked,
        draft.needs_rules,
        draft.has_state,
        draft.precision,
        is_large,
        has_stale_view,
    )


def _take_arguments(w):
    draft = w.draft

    def take(source):
        x = w.adopt(draft.argument(source))
        if draft.trains and x.dtype.kind == "f" and w.chance(0.7):  # so that gradients go far
            w.let(f"{x} {w.one_of('*', '+')} {draft.parameter(fixed_tail(x), 1.0)}")
            w.values.remove(x)

    def dense(dtype, *rests):
        take(f"data.array((data.rows, {w.one_of(*rests)}), {dtype})")

    first, width = f"{w.one_of(*draft.widths) or 1}", w.one_of(*draft.widths)
    dense(w.one_of(*draft.floats), first, first, f"data.length, {first}")
    if w.chance(0.4):
        dense(w.one_of(*draft.floats), "", width, "data.length", f"2, {width}")
    if w.chance(0.5):
        dense(w.one_of("int", "int", "np.int32", "np.uint8", "bool"), "", "", 2, "data.length")
    if w.chance(0.25):
        depth = w.one_of(1, 1, 1, 2)
        row = w.one_of((), (width,), (width,), (width,), f"(data.length, {width})")
        take(f"data.ragged({depth}, {row}, {w.one_of(*draft.floats)})")
        if w.chance(0.3):
            take(f"data.ragged({depth}, (), int)")
    if w.chance(0.15):
        take(f"ol.whole(data.array(({first},), {w.one_of(*draft.floats)}))")
    if w.chance(0.2):
        draft.argument("data.number()")


def _write_body(w):
    """Returns whether it has a stale view."""
    draft, stages = w.draft, w.draft.stages
    count = w.random.randint(2, w.one_of(8, 8, 16))
    marks = w.one_of("in order", "in order", "anywhere", "some")
    others = w.one_of(*[None] * 5, *[marked.BLOCKS] * 4, {operators.tally: 1}, {stale_view: 1})
    has_others, trips_at, may_join = False, w.random.randrange(count * 12), w.chance(0.75)
    # No join may lead into a carry, and all that a loss is made of does.
    carries_at = (count - 1 if draft.trains else count // 2) if w.chance(0.15) else -1
    for number in range(count):
        draft.may_join = may_join and number > carries_at
        if stages and marks == "in order":
            w.stage = number * stages // count
        elif stages and w.chance(0.6):
            w.stage = w.one_of(*range(stages), *[None] * stages * (marks == "some"))
        if number == trips_at:
            write_statement(w, {operators.trip: 1})
        if others and w.chance(1.5 / count) and (number > carries_at or others is marked.BLOCKS):
            has_others |= write_statement(w, others)
        write_statement(w)
        if number == carries_at:
            write_statement(w, {marked.carry: 1})
    return has_others and stale_view in others


def _ends(w, where):
    """The latest values that nothing reads, and a few others."""
    fitting = [v for v in w.values if where(v)]
    unused = [v for v in fitting if not v.is_used][-4:]
    return unused + [w.one_of(*fitting)] * (not unused or w.chance(0.5))


def _return_results(w):
    results = [_over_rows(w, v) if v.rows and w.chance(0.3) else v.name for v in _ends(w, bool)]
    if carried := w.draft.carried:
        results.append(
            w.one_of("{}", "{}", "{}", "{}.sum(0)", "{}.mean()", "{}.max(0)").format(carried)
        )
    named = ", ".join(f"'y{n}': {result}" for n, result in enumerate(results))
    w.note(f"return {w.one_of(', '.join(results), f'{{{named}}}')}")


def _over_rows(w, v):
    """Something that the micro-batches' results must be combined for."""
    x, axis = v.data, w.one_of(v.row_axis, None)
    forms = [f"{x}.sum({axis})", f"2 * {x}.sum({axis}) - np.sum({x} * {x}, {axis})"]
    forms += [f"np.max({x}, {axis}, initial=0)", f"np.sum({x} > 0.137)"]
    if not v.is_ragged:
        forms += [f"{x}.mean({axis})", f"{x}.mean({axis}) + 1", f"{x}.min({axis})"]
    if v.row_axis == 0:
        forms += [f"{x}[{operators.per_row(v)}{'.data' * bool(v.depth)} > 0.137]"]
        forms += [f"np.tensordot({x}, {x}, (0, 0))"] * (len(v.dims) < 3)
    labels = [y for y in w.values if y.dims == (ROWS,) == v.dims[:1] and y.dtype.kind == "i"]
    if labels and v.dtype.kind == "f":
        part = f"ol.SelectedRows({w.one_of(*labels)} % 4, {x}, 4)"
        forms += [f"ol.gather([{part}, {part}]).to_dense()"] * 3
    form = w.one_of(*forms)
    try:
        w.draft.run(form)
    except Unfit:
        return v.name
    return form


def _return_loss(w):
    ends = _ends(w, lambda v: v.dtype.kind == "f" or not v.is_used)
    if not any(v.rows for v in ends):
        ends.append(w.one_of(*(v for v in w.values if v.rows)))
    if carried := w.draft.carried:
        ends = [carried, *(v for v in ends if not v.rows)]
    scale = w.draft.parameter((), 1.0)
    rows, fixed = [v for v in ends if v.rows], [v for v in ends if not v.rows]
    way = w.one_of("mean", "mean", "sum", "ol.Mean")
    if any(v.is_ragged for v in rows) and way == "mean" and not w.draft.may_join:
        way = w.one_of("sum", "ol.Mean")

    def term(v, how):
        x = v.data if v.dtype.kind == "f" else f"{v.data}.astype(f64)"
        x = w.one_of("np.sin({})", "np.cos({} + 1)", "{} ** 2 / 9", "{}").format(x)
        if how == "mean" and any(0 in size for size in v.dims):
            return f"np.mean(np.sum({x}, {tuple(v.free_axes)}))"
        return f"np.{how}({x})"

    if w.chance(0.15):
        noted = w.one_of(*rows)
        w.note(f"ol.metric('m', {term(noted, 'sum' if noted.is_ragged else 'mean')})")
    total = f"({' + '.join(term(v, 'mean' if way == 'mean' else 'sum') for v in rows)}) * {scale}"
    penalty = "".join(f" + {term(v, 'sum')}" for v in fixed)
    if way == "ol.Mean":
        counted = w.one_of(*rows)
        count = w.one_of(f"{counted}.shape[{counted.row_axis}]", f"np.sum({counted.data} != 0.137)")
        w.note(f"return ol.Mean({total}, {count}){penalty}")
        return "mean"
    if carried and way == "sum":  # a micro-batch's own loss would count a penalty once for each
        total, penalty = f"{total} * np.cos(0{penalty})", ""
    elif not carried and w.chance(0.5):
        total = _joining_loss(w, total, w.one_of(*rows))
    if w.draft.is_marked and not carried and w.chance(0.3):
        penalty += f" + {marked.own_loss(w)}"
    w.note(f"return {total}{penalty}")
    return way if w.draft.is_marked else w.one_of("mean", "sum")


def _joining_loss(w, total, v):
    masks = [m for m in w.values if m.dims == v.dims[: len(m.dims)] and m.rows]
    x, mask = f"np.sin({v.data} * 1.0)", f"({w.one_of(*masks).data} > 0.137)"
    forms = [f"{total} / (np.sum({mask}) + 1)", f"np.sqrt(({total}) ** 2 + 1)"]
    forms += [
        f"np.sqrt(np.mean(({x} - {w.draft.parameter(())}) ** 2))",
        f"{total} + {x}[{mask}].mean()",
    ]
    forms += [
        f"np.sqrt(np.mean({x} ** 2) + 0.1) + {total}",
        f"np.log(np.sum(np.exp({x}))) * {total}",
    ]
    forms += [f"{x}[{mask}].mean() * {w.draft.parameter(())}", f"{total} + {x}.max()"]
    forms += [f"np.sum({x}[{mask}] * {w.draft.parameter(())}) / np.maximum({mask}.sum(), 1)"]
    return w.one_of(*forms)
