"""The statements of NumPy that a program is made of. Each treats every row by itself."""

import re
from contextlib import suppress

from tests.random_programs.writer import LENGTH, ONE, ROWS, Unfit, is_fixed

WEIGHTS = {}  # how often each statement is tried
ANY = "biuf"


def statement(weight):
    return lambda function: WEIGHTS.setdefault(function, weight) and function


def write_statement(w, choices=WEIGHTS):
    for _ in range(50):
        with suppress(Unfit):
            w.random.choices([*choices], [*choices.values()])[0](w)
            return True
    return False


def axis_of(w, x):
    return w.one_of(*x.free_axes)


def at(axis, index):
    return ":, " * axis + str(index)


def fixed_tail(x):
    """The sizes after the last one that varies."""
    varying = [axis for axis, size in enumerate(x.dims) if not is_fixed(size)]
    return tuple(size for size, _ in x.dims[max(varying, default=-1) + 1 :])


def _stretches(small, large):
    pairs = zip(small[::-1], large[::-1], strict=False)
    return len(small) <= len(large) and all(a in (b, ONE) for a, b in pairs)


def partner(w, x, kinds="f"):
    """Something that broadcasts to the shape of `x`."""
    tail = fixed_tail(x)
    shape = tuple(w.one_of(n, n, n, 1) for n in tail[w.random.randint(0, len(tail) // 2) :])
    way = w.random.random()
    if way < 0.55:
        return w.pick(kinds, lambda v: _stretches(v.dims, x.dims))
    if kinds != "f":
        return w.one_of("1", "2", "3", "True", "np.int32(2)", w.draft.constant(shape, "np.int32"))
    if way < 0.75:
        return w.draft.parameter(w.one_of(shape, shape, shape, ()), 0.7)
    if way < 0.82:
        return w.draft.constant(shape, w.one_of(*w.draft.floats))
    numbers = [name for name, made in w.draft.arguments.items() if made == "data.number()"]
    return w.one_of("0.5", "-1.5", "2", "2.0", "1", "1.0", "f32(0.25)", "f64(0.75)", *numbers * 4)


_UNARY = """
    np.tanh(x); np.sin(x); np.cos(x); -x; x * x; x ** 2; x ** 3; abs(x); np.exp(-x * x)
    np.maximum(x, 0); np.minimum(x, 0.3); np.clip(x, -0.7, 0.9); np.sqrt(x * x + 1)
    np.log1p(x * x); 1 / (1 + np.exp(-x)); x / (1 + abs(x)); np.logaddexp(x, 0); np.expm1(x / 9)
    np.where(x > 0.137, x, 0.1 * x); np.floor(x + 0.137); x * 1; x + 0; x - 0.0; x / 1; x * 0; +x
    -(-x); x - x; x + x; x.copy(); np.zeros_like(x); np.ones_like(x) + x; np.full_like(x, 2)
    0.5 * x * (1 + np.tanh(0.8 * (x + 0.04 * x**3))); (np.exp(1j * x) * (2 - 1j)).real + 0
    (x * x + 1) ** -0.5; 2 ** np.sin(x); np.copysign(x * x, -0.0) + np.copysign(x, 0.0)
    ol.stop_gradient(x); ol.stop_gradient(x) * x
"""
_BINARY = """
    x + y; y + x; x - y; y - x; x * y; y * x; x / (1 + y * y); y / (2 + np.sin(x)); x * y + y
    np.maximum(x, y); np.minimum(y, x); np.hypot(x, y * y + 1); np.arctan2(x, y * y + 1)
    np.logaddexp(x, y); (x + y) * (y + x); (x - y) * (y - x); np.tanh(x * y) + np.tanh(x * y)
"""
_WHOLE = """
    x + y; x * y; x - y; x // 2; x % 3; x & y; x | y; x ^ y; ~x; x == y; x > y; x << 1; x / 2
    np.maximum(x, y); np.logical_not(x); x * 1; x * 1.0; x * True; x + 0.0; x + 0
"""
ALONG = """
    np.cumsum(x, A); np.flip(x, A) * 1; np.roll(x, 1, A); np.sort(x, A); np.diff(x, axis=A)
    np.repeat(x, 2, A); np.take(x, [0, -1, 0], A); np.cumprod(np.cos(x), A)
    np.exp(x - np.logaddexp.reduce(x, A, keepdims=True)); x - x.max(A, keepdims=True)
    np.exp(x) / np.exp(x).sum(A, keepdims=True); np.take_along_axis(x, np.argsort(-x, A), A)
    (x - x.mean(A, keepdims=True)) / np.sqrt(x.var(A, keepdims=True) + 0.1); x / x.shape[A]
    np.fft.rfft(x, axis=A).real + 0; np.sqrt(np.sum(x * x, A) + 1); np.delete(x, 0, A)
"""


def filled(w, table, **parts):
    form = w.one_of(*re.split(r"\s*[;\n]\s*", table.strip()))
    return re.sub(r"\b[xyA]\b", lambda match: str(parts[match[0]]), form)


@statement(12)
def unary(w):
    w.let(filled(w, _UNARY, x=w.pick()))


@statement(14)
def binary(w):
    x = w.pick()
    w.let(filled(w, _BINARY, x=x, y=partner(w, x, w.one_of("f", "f", "f", "f", ANY))))


@statement(3)
def whole_numbers(w):
    x = w.pick("biu")
    w.let(filled(w, _WHOLE, x=x, y=partner(w, x, "biu")))


@statement(2)
def outer(w):
    x, y = w.pick(), w.pick()
    if x.rows and y.rows and x.row_axis - len(x.dims) != y.row_axis - len(y.dims):
        raise Unfit
    w.let(w.one_of(f"{x} * {y}", f"{x}[..., None] - {x}[..., None, :]"))


@statement(3)
def compare(w):
    x = w.pick()
    w.let(f"{x} {w.one_of('<', '>=')} {w.one_of(0.137, f'{partner(w, x)} + 0.137')}")


@statement(3)
def where(w):
    x = w.pick()
    mask = w.pick("b", lambda v: _stretches(v.dims, x.dims))
    w.let(w.one_of(f"np.where({mask}, {x}, {partner(w, x)})", f"{x} * {mask}"))


@statement(3)
def cast(w):
    x = w.pick(ANY)
    if x.dtype.kind == "f" and w.chance(0.2):
        w.let(f"({x} + 0.137).astype({w.one_of('int', 'np.int32')})")
    else:
        others = ("bool", "np.uint8", "int") if x.dtype.kind != "f" else ()
        w.let(f"{x}.astype({w.one_of(*w.draft.floats * 3, *others)})")


@statement(14)
def product(w):
    x = w.pick(where=fixed_tail)
    inner, width = x.dims[-1][0], w.one_of(*w.draft.widths)
    scale = max(inner, 1) ** -0.5
    form, shape = w.one_of(
        *[("{} @ {}", (inner, width))] * 4,
        ("np.tanh({} @ {})", (inner, width)),
        ("{} @ {}.T", (width, inner)),
        ("{} @ {}", (inner,)),
        ("np.dot({}, {})", (inner, width)),
        ("np.einsum('...i,ji->...j', {}, {})", (width, inner)),
        ("np.tensordot({}, {}, 1)", (inner, 2, 2)),
    )
    w.let(form.format(x, w.draft.parameter(shape, scale)))


@statement(4)
def product_of_values(w):
    """As attention has them, or with a weight that is itself computed."""
    x = w.pick(where=lambda v: len(v.dims) > 1 and len(v.dims) - 1 != v.row_axis)
    y = w.pick(where=lambda v: len(v.dims) > 1 and x.dims[-1] in v.dims[-2:])
    if y.rows and (len(x.dims), x.row_axis) != (len(y.dims), y.row_axis):
        raise Unfit
    w.let(f"{x} @ {y}" if y.dims[-2] == x.dims[-1] else f"{x} @ {y}.mT")


@statement(5)
def reduce(w):
    x = w.pick(ANY, lambda v: v.free_axes)
    axes = tuple(w.random.sample(x.free_axes, w.random.randint(1, len(x.free_axes))))
    how = w.one_of("sum", "sum", "mean", "max", "min", "var", "prod", "argmax", "any")
    axis = axes if len(axes) > 1 else axes[0] - w.one_of(0, len(x.dims))
    w.let(f"np.{how}({x}, {axis}{w.one_of('', ', keepdims=True')})")


@statement(6)
def along(w):
    x = w.pick()
    w.let(filled(w, ALONG, x=x, A=axis_of(w, x)))


@statement(4)
def join(w):
    x = w.pick(ANY)
    parts = ", ".join(str(w.pick(ANY, lambda v: v.dims == x.dims)) for _ in range(w.one_of(1, 2)))
    if w.chance(0.3):
        w.let(f"np.stack([{x}, {parts}], {w.random.randint(0, len(x.dims))})")
    elif w.chance(0.2):
        axis = axis_of(w, x)
        w.let(f"np.pad({x}, {[(axis == n, 2 * (axis == n)) for n in range(len(x.dims))]})")
    else:
        w.let(f"np.concatenate([{x}, {parts}], {axis_of(w, x)})")


def _slice(w, x):
    return at(axis_of(w, x), w.one_of("1:", ":-1", "::2", "::-1", ":1", ":", "1:3", 0, -1))


@statement(5)
def slices(w):
    x = w.pick(ANY)
    w.let(f"{x}[{_slice(w, x)}]", x, is_slice=True)


@statement(6)
def view(w):
    x = w.pick(ANY)
    order = w.random.sample(range(len(x.dims)), len(x.dims))
    forms = [f"{x}.T", f"{x}.T.T", f"np.transpose({x}, {order})", f"{x}.reshape({x}.shape)"]
    forms += [f"np.expand_dims({x}, {w.random.randint(0, len(order))})", f"{x}[..., None]"]
    forms += [f"np.broadcast_to({x}[..., None], (*{x}.shape, 2))"]
    if ONE in x.dims:
        forms += [f"np.squeeze({x}, {x.dims.index(ONE)})"]
    if x.row_axis == 0 and all(is_fixed(size) or size == LENGTH for size in x.dims[1:]):
        count = (
            f"len({x})" if x.rows == ROWS and w.knows_rows and w.chance(0.3) else f"{x}.shape[0]"
        )
        forms += [f"{x}.reshape({count}, -1)", f"{x}.reshape({count}, -1, 2)"]
        forms += [f"np.sin({x}.reshape(-1, {x}.shape[-1])).reshape({x}.shape)"] * (len(order) > 1)
        forms += [f"{x}.reshape(-1, *{x}.shape[2:])"] * (len(order) > 1 and x.dims[1] != (0, 0))
    w.let(w.one_of(*forms), x)


@statement(8)
def write_in_place(w):
    x = w.pick(w.one_of("f", "f", ANY), lambda v: v.memory in w.writable and v.dims)
    if x.free_axes and len(x.dims) > 1 and w.chance(0.3):
        x = w.let(f"{x}[{_slice(w, x)}]", x, is_slice=True)
    y = partner(w, x, "f" if x.dtype.kind == "f" else "biu")
    sign = w.one_of("+=", "-=", "*=")
    forms = [f"{x} {sign} {y}"] * 3 + [f"np.sin({x}, out={x})", f"{x}[...] = {y}"]
    forms += [f"{x}[{x} > 0.137] = 0", f"np.multiply({y}, 0.5, out={x})"]
    if x.free_axes:
        key, axis = _slice(w, x), axis_of(w, x)
        alike = w.pick(ANY, lambda v: v.dims == x.dims and v.dtype.kind == x.dtype.kind)
        forms += [f"{x}[{key}] {w.one_of('=', sign)} {w.one_of(2, f'{alike}[{key}]')}"] * 4
        forms += [f"{x}[{at(axis, '1:')}] {w.one_of('=', sign)} {x}[{at(axis, ':-1')}]"]
        forms += [f"{x}[{at(axis, [0, -1])}] = 1"]
    if x.row_axis == 0 and not x.depth:
        mask = f"{w.pick(where=lambda v: v.dims[:1] == x.dims[:1]).data}"
        mask = f"{mask}.sum(tuple(range(1, {mask}.ndim))) > 0.137"
        forms += [f"{x}[{mask}] = np.cos({x}[{mask}])"]
    w.overwrite(x, w.one_of(*forms))


def stale_view(w):
    """A write, after which other views of the same memory stay in use. It may be refused."""
    x = w.pick(where=lambda v: v.memory in w.writable and v.dims)
    views = [v for v in w.values if v.memory is x.memory and v.whole is not x.whole]
    view = w.one_of(*views)
    w.write(f"{x} *= 2")
    view.is_used = False


@statement(6)
def repeat(w):
    """An expression again, perhaps after a write to what it reads."""
    expression, view_of, is_slice = w.one_of(*w.expressions)
    if not set(re.findall(r"\b[vax]\d+\b", expression)) <= {v.name for v in w.values}:
        raise Unfit
    w.let(expression, view_of, is_slice)


@statement(2)
def from_nothing(w):
    x = w.pick(where=lambda v: v.dims)
    last = f"{x}.shape[-1]"
    forms = [f"ol.zeros({x}.shape, {x.type})"]
    if len(x.dims) - 1 != x.row_axis:
        forms += [f"{x} + np.sin(ol.arange({last}))", f"{x} * np.cos(np.arange({last}))"]
        forms += [f"np.exp(np.where(ol.arange({last}) % 2 == 0, np.sin({x}), -np.inf))"]
    if x.dims[-1] == ROWS and not w.outer:
        forms += [f"{x} + np.sin(ol.row_offset() + ol.arange({last}))"]
    w.let(w.one_of(*forms))


@statement(2)
def pick_by_label(w):
    """As a cross-entropy does."""
    x = w.pick(where=lambda v: len(v.dims) == 2 and v.row_axis == 0 and not v.depth)
    labels = w.pick("iu", lambda v: v.dims == x.dims[:1] and not v.depth)
    w.let(f"{x}[ol.arange({x}.shape[0]), {labels} % {x}.shape[1]]")
