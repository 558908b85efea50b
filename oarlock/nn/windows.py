"""Convolutions and pooling. Users see channels first, and the ops have them last."""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from oarlock.devices.base.errors import BadValueError, whole_number
from oarlock.devices.base.values import Array
from oarlock.graph.composites.convolution import Convolution, TransposedConvolution
from oarlock.graph.composites.convolving import Geometry
from oarlock.graph.kernels.formula import Ints
from oarlock.handles.ir.bind import bind, bind_all
from oarlock.handles.ir.sizes import describe
from oarlock.handles.ir.spec import array_spec
from oarlock.handles.ops.creation import arange
from oarlock.handles.ops.taps import Taps, Window
from oarlock.nn.operands import check_shape, floats, in_dtype, operand, shape_of

Sizes = int | Sequence[int]  # one for all axes of places, or one for each


def conv1d(
    input: Array,
    weight: Array,
    bias: Array | None = None,
    stride: Sizes = 1,
    padding: Sizes | str = 0,
    dilation: Sizes = 1,
    groups: int = 1,
) -> Array:
    """As `conv2d`, of `(rows, channels, length)`."""
    return convolve(1, input, weight, bias, stride, padding, dilation, groups)


def conv2d(
    input: Array,
    weight: Array,
    bias: Array | None = None,
    stride: Sizes = 1,
    padding: Sizes | str = 0,
    dilation: Sizes = 1,
    groups: int = 1,
) -> Array:
    """Of `(rows, channels, height, width)` with `(filters, channels // groups, height, width)`.

    `padding` may be "same" or "valid".
    """
    return convolve(2, input, weight, bias, stride, padding, dilation, groups)


def max_pool2d(
    input: Array,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: Sizes = 0,
    dilation: Sizes = 1,
    ceil_mode: bool = False,
) -> Array:
    """Of equal values in a window, the first gets the gradient."""
    return max_pool(2, input, kernel_size, stride, padding, dilation, ceil_mode)


def avg_pool2d(
    input: Array,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: Sizes = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Array:
    options = ceil_mode, count_include_pad, divisor_override
    return avg_pool(2, input, kernel_size, stride, padding, *options)


# With any number of axes of places


def convolve(
    axes: int,
    input: Array,
    weight: Array,
    bias: Array | None,
    stride: Sizes,
    padding: Sizes | str,
    dilation: Sizes,
    groups: int,
    output_padding: Sizes | None = None,
) -> Array:
    """With an `output_padding`, it is the transposed convolution."""
    dtype, (x, weight, bias) = floats(input=input, weight=weight, bias=bias)
    if weight.ndim != axes + 2 or 0 in weight.shape:
        raise BadValueError(
            f"the weight must have {axes + 2} axes, none of them empty, not the shape "
            f"{describe(shape_of(weight))}"
        )
    steps, gaps = _each("stride", stride, axes, 1), _each("dilation", dilation, axes, 1)
    window = tuple(map(int, weight.shape[2:]))
    geometry = Geometry(window, steps, (), gaps, whole_number("groups", groups, 1))
    geometry = geometry._replace(padding=_margins(padding, geometry))

    def apply(image: Array) -> Array:
        op: Convolution | TransposedConvolution = Convolution(geometry)
        if output_padding is not None:
            more = _each("output_padding", output_padding, axes, 0)
            rows, *given, _ = shape_of(image)
            sides = zip(given, steps, geometry.spans, geometry.padding, more, strict=True)
            places = [(n - 1) * step + span - sum(pad) + end for n, step, span, pad, end in sides]
            op = TransposedConvolution(geometry, (rows, *places, weight.shape[1] * groups))
        filters = op.infer(array_spec("input", image), array_spec("weight", weight)).shape[-1:]
        check_shape("bias", bias, filters)
        result = bind(op, image, weight)
        return in_dtype(result if bias is None else result + bias, dtype)

    return _with_channels_last(apply, x, axes)


def _margins(padding: Sizes | str, geometry: Geometry) -> tuple[tuple[int, int], ...]:
    if isinstance(padding, str) and padding != "valid":
        if padding != "same" or max(geometry.stride) > 1:
            raise BadValueError(
                f'padding may be numbers, "valid" or, with a stride of 1, "same"; not {padding!r}'
            )
        return tuple(((span - 1) // 2, span // 2) for span in geometry.spans)
    widths = 0 if isinstance(padding, str) else padding
    return tuple((width, width) for width in _each("padding", widths, len(geometry.window), 0))


def max_pool(
    axes: int,
    input: Array,
    kernel_size: Sizes,
    stride: Sizes | None,
    padding: Sizes,
    dilation: Sizes,
    ceil_mode: bool,
) -> Array:
    def apply(x: Array) -> Array:
        least = np.iinfo(x.dtype).min if x.dtype.kind in "iu" else -math.inf
        for window, width in _windows(axes, kernel_size, stride, padding, dilation):
            x = functools.reduce(_first_largest, _taps(x, window, width, ceil_mode, least))
        return x

    return _with_channels_last(apply, operand("input", input), axes)


def _first_largest(best: Array, x: Array) -> Array:
    return np.where((x > best) | (x != x), x, best)


def avg_pool(
    axes: int,
    input: Array,
    kernel_size: Sizes,
    stride: Sizes | None,
    padding: Sizes,
    ceil_mode: bool,
    count_include_pad: bool,
    divisor_override: int | None,
) -> Array:
    def apply(x: Array) -> Array:
        divisor: Any = 1
        for window, width in _windows(axes, kernel_size, stride, padding, 1):
            size = x.shape[window.axis]
            x = functools.reduce(operator.add, _taps(x, window, width, ceil_mode, 0))
            if not ceil_mode and (count_include_pad or not width):
                divisor = divisor * window.size
                continue
            starts, edge = arange(x.shape[window.axis]) * window.stride, width * count_include_pad
            counts = np.minimum(starts - width + window.size, size + edge)
            counts = (counts - np.maximum(starts - width, -edge)).astype(x.dtype)
            divisor = divisor * counts[(..., *[None] * (x.ndim - 1 - window.axis))]
        return in_dtype(x / (divisor if divisor_override is None else divisor_override), dtype)

    dtype, (given,) = floats(input=input)
    return _with_channels_last(apply, given, axes)


def _windows(
    axes: int, size: Sizes, stride: Sizes | None, padding: Sizes, dilation: Sizes
) -> list[tuple[Window, int]]:
    """With its padding, for one axis after another. The last is first, as ties are broken."""
    sizes, widths = _each("kernel_size", size, axes, 1), _each("padding", padding, axes, 0)
    if any(2 * width > own for width, own in zip(widths, sizes, strict=True)):
        raise BadValueError(f"the padding {widths} is more than half of the kernel_size {sizes}")
    steps = sizes if stride is None else _each("stride", stride, axes, 1)
    windows = map(Window, range(1, axes + 1), sizes, steps, _each("dilation", dilation, axes, 1))
    return list(zip(windows, widths, strict=True))[::-1]


def _taps(x: Array, window: Window, width: int, ceil_mode: bool, fill: float) -> Sequence[Array]:
    size, after = x.shape[window.axis], width
    if ceil_mode:  # a last window may reach past the padding, if it starts before that
        count = window.count(size + 2 * width + window.stride - 1)
        count -= (count - 1) * window.stride >= size + width
        after += (window.stride - 1) * (count > window.count(size + 2 * width))
    if window.count(size + width + after) < 1:
        raise BadValueError(f"a window of {window.size} does not fit an axis of {size}")
    widths = [(width, after) if axis == window.axis else (0, 0) for axis in range(x.ndim)]
    return bind_all(Taps(window), np.pad(x, widths, constant_values=fill) if after else x)


def _with_channels_last(apply: Callable[[Array], Array], x: Array, axes: int) -> Array:
    if x.ndim == axes + 1:
        return _with_channels_last(apply, x[None], axes)[0]
    if x.ndim != axes + 2:
        raise BadValueError(
            f"the input must have {axes + 2} axes, (rows, channels, ...), not the shape "
            f"{describe(shape_of(x))}"
        )
    return np.moveaxis(apply(np.moveaxis(x, 1, -1)), -1, 1)


def _each(name: str, sizes: Sizes, axes: int, least: int) -> Ints:
    given = list(sizes) if isinstance(sizes, Sequence) else [sizes]
    if len(given) not in (1, axes):
        raise BadValueError(f"{name} must be one number or {axes}, not {sizes!r}")
    return tuple(whole_number(name, size, least) for size in given) * (axes // len(given))
