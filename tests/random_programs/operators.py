"""The statements with Oarlock's own operators: lookups, branches, sequences, state and draws."""

from tests.random_programs.statements import statement, write_statement
from tests.random_programs.writer import ROWS, Unfit, Writer, is_fixed


def _only_outermost(w):
    if w.outer:
        raise Unfit


def is_dense_rows(value):
    return value.dims[:1] == (ROWS,) and not value.depth


def per_row(value):
    """A vector with a number for each row."""
    axes = tuple(value.free_axes)
    return f"{value}.sum({axes})" if axes else value.name


@statement(7)
def lookup(w):
    ids, height = w.pick("iu"), w.one_of(3, 5, 5, max(w.draft.widths) + 1)
    table = w.draft.parameter((height, w.one_of(*w.draft.widths)), 0.7)
    forms = ["ol.embedding({}, {})"] * 4 + ["{}[{}]", "ol.embedding(np.sin({}), {})"]
    w.let(w.one_of(*forms).format(table, f"{ids} % {height}"))


@statement(4)
def opaque(w):
    x = w.pick(where=lambda v: not v.depth and (w.draft.may_join or v.dims[:1] == (ROWS,)))
    ways = ["sine", "same", "both", "scaled", "sign"] + ["whole", "packed"] * w.draft.may_join
    way = w.one_of(*ways)
    if way == "both":
        names = w.draft.name("v"), w.draft.name("v")
        w.write(f"{names[0]}, {names[1]} = sine_and_cosine({x})")
        for name in names:
            w.adopt(name)
    elif way == "packed":
        w.let(f"unpack(pack(ol.stop_gradient({x})), ol.stop_gradient({x}))")
    elif way == "scaled":
        w.let(f"scaled({x}, {w.draft.parameter(())})")
    elif way == "sign":
        w.let(f"ol.stop_gradient(sign({x})) * {x}")
    else:
        w.let(f"{'whole_sine' if way == 'whole' else way}({x})")


def result_like(w, like):
    """An expression of the type of `like`, to which what nothing else reads contributes."""
    stretch = f"[:{', None' * (len(like.dims) - 1)}]"
    terms = [like.name]
    for v in w.values:
        if v.rows == like.rows and not v.is_used and v is not like and not v.depth:
            terms.append(v.name if v.dims == like.dims else f"np.sin({per_row(v)}){stretch}")
        elif not v.is_used and v is not like and w.draft.may_join and v not in w.outer.values:
            terms.append(f"np.sin({v.data}.sum() * 1.0)")
    return like.name if len(terms) == 1 else f"np.tanh({' + '.join(terms)}).astype({like.type})"


def _body(w, inputs, is_cell=False):
    inner = Writer(w.draft, w, is_cell)
    if w.draft.stages and not inner.is_cell and w.chance(0.6):
        inner.stage = w.random.randrange(w.draft.stages)
    arguments = [inner.receive(source) for source in inputs]
    for _ in range(w.one_of(0, 1, 2, 2, 3)):
        write_statement(inner)
    # One whose memory was written through a view can no longer be used.
    if not all(argument in inner.values for argument in arguments):
        raise Unfit
    return inner, arguments


@statement(5)
def branch(w):
    x = w.pick(where=lambda v: v.row_axis == 0)
    key = w.pick(where=lambda v: v.rows == x.rows and v.depth == x.depth)
    if w.nesting > 1:
        raise Unfit
    inputs = [x]
    if w.chance(0.4):
        inputs.append(w.pick("bif", lambda v: v.dims[:1] == x.dims[:1] and v.depth == x.depth))
    count, names, sources = w.one_of(1, 2, 2, 2, 2, 3), [], []
    results = [w.draft.name("v") for _ in inputs[: w.one_of(1, 2)]]
    for _ in range(count):
        inner, arguments = _body(w, [v.data for v in inputs])
        returned = [result_like(inner, arguments[0]), *map(str, arguments[1 : len(results)])]
        if w.chance(0.1):
            returned[0] = w.one_of(f"np.ones_like({arguments[0]})", arguments[0].name)
        inner.note(f"return {', '.join(returned)}")
        names.append(w.draft.name("branch"))
        sources.append(inner.function(names[-1], arguments))
    given = ", ".join(map(str, inputs))
    if count == 2:  # of which one may never be taken
        call = f"ol.cond({per_row(key)} > {w.one_of(0.137, 0.137, 999)}, {', '.join(names)}"
    else:
        index = f"({per_row(key)} * 3 + 0.137).astype(int) % {count}"
        call = f"ol.switch({index}, [{', '.join(names)}]"
    w.write("\n".join([*sources, f"{', '.join(results)} = {call}, {given})"]))
    for name in results:
        w.adopt(name)


@statement(3)
def branch_by_sequence(w):
    x, key = w.pick(where=lambda v: v.depth == 1), w.pick(where=is_dense_rows)
    how = w.one_of("np.sin(s)", "ol.sequence_pool(s, 'mean')", "ol.sequence_pool(s, 'last')")
    weight = w.draft.parameter(())
    branches = f"lambda s: {how} * {weight}, lambda s: {how} + {weight}"
    w.let(f"ol.cond({per_row(key)} > 0.137, {branches}, {x})")


@statement(12)
def pool(w):
    x = w.pick(where=lambda v: v.depth)
    w.let(f"ol.sequence_pool({x}, '{w.one_of('sum', 'mean', 'max', 'first', 'last')}')")


@statement(5)
def ragged(w):
    x = w.pick("if", lambda v: v.depth)
    way = w.one_of("data", "lengths", "steps", "wrap", "spread")
    if way == "data":
        w.let(x.data, x)
    elif way == "lengths":
        w.let(f"{x}.lengths + 0")
    elif way == "steps":
        table = f"ol.lod_rank_table({x})"
        again = w.one_of("steps.table", *[table] * w.draft.may_join)  # another table is a join
        w.let(f"ol.array_to_lod_tensor(steps := ol.lod_tensor_to_array({x}, {table}), {again})", x)
    elif way == "wrap":
        rows = w.pick("if", lambda v: v.dims[:1] == x.dims[:1] and not v.depth)
        w.let(f"ol.LoDTensor({rows}, {x}.lod)", rows)
    elif x.depth == 1:
        w.let(f"np.repeat({w.pick(where=is_dense_rows)}, {x}.lengths, axis=0)")
    else:
        raise Unfit


@statement(8)
def recurrence(w):
    x = w.pick(where=lambda v: v.depth == 1)
    init = w.pick(where=is_dense_rows)
    cell, (state, step) = _body(w, [init, f"{x}.data[:len({init})]"], is_cell=True)
    step.is_used = False
    cell.note(f"return {result_like(cell, state)}, {cell.pick(where=is_dense_rows)}")
    name, final, steps = w.draft.name("cell"), w.draft.name("v"), w.draft.name("v")
    call = f"{final}, {steps} = ol.dynamic_rnn({name}, {x}, {init})"
    w.write(f"{cell.function(name, [state, step])}\n{call}")
    w.adopt(final)
    w.adopt(steps)


@statement(2)
def collective(w):
    _only_outermost(w)
    if w.draft.stages < 2:
        raise Unfit
    x = w.pick(where=lambda v: not v.depth)
    stages = w.random.sample(range(w.draft.stages), w.random.randint(2, min(w.draft.stages, 4)))
    how = w.one_of("all_reduce", "all_gather", "reduce_scatter")
    axis = "" if how == "all_reduce" else f", {w.one_of(*x.free_axes)}"
    parts, name = w.draft.name("parts"), w.draft.name("v")
    lines = [f"{parts} = ol.broadcast({x}, {stages})"]
    for n, stage in enumerate(stages):
        lines += [f"with ol.stage({stage}):", f"    {parts}[{n}] = np.sin({parts}[{n}] + {n})"]
    lines += [f"{name} = ol.{how}({parts}{axis})[{w.random.randrange(len(stages))}]"]
    w.write("\n".join(lines))
    w.adopt(name)


@statement(1)
def coalesce(w):
    x = w.pick(where=lambda v: all(map(is_fixed, v.dims)))
    y = w.pick(where=lambda v: all(map(is_fixed, v.dims)) and v.dtype == x.dtype)
    names = [w.draft.name("v") for _ in range(3)]
    layout = "align_size=32, user_defined_size_of_dtype=8"  # the same when it is widened
    call = f"ol.coalesce_tensor([{x}, {y}], copy_data=True, {layout})"
    w.write(f"({names[0]}, {names[1]}), {names[2]} = {call}")
    fused = w.adopt(names[2])
    for name in names[:2]:
        w.adopt(name, fused, is_slice=True)


@statement(1.5)
def draw(w):
    if not w.knows_rows:
        raise Unfit
    x = w.pick(where=is_dense_rows)
    name = w.draft.name("v")
    drawn = w.one_of(f"ol.dropout({x}, 0.25)", f"{x} + ol.random.uniform({x}.shape, {x.type})")
    w.write(f"{name} = {drawn}")
    w.adopt(name)


def tally(w):
    x = w.pick(where=lambda v: v.rows and not v.depth)
    tally, name = w.draft.name("tally"), w.draft.name("v")
    w.draft.define(f"{tally} = {w.one_of('Tally', 'RowTally')}()")
    w.write(f"{name} = {tally}({w.one_of(x, x, f'np.sin({tally}({x}))')})")
    w.adopt(name)
    w.draft.has_state = True


def trip(w):
    x = w.pick(where=lambda v: v.rows and not v.depth and (w.draft.may_join or is_dense_rows(v)))
    w.let(f"trip({x}, {w.draft.argument('data.alarm()')})")
