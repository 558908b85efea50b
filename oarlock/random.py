"""Random draws that follow from the seed, the step, the op and the row's place in the whole batch.

So no cut, placement or schedule changes them. A plain call has no seed or step, and draws afresh.
"""

import secrets
from typing import Any

import numpy as np

from oarlock.devices.base.errors import BadTypeError, BadValueError, TraceError, real_number
from oarlock.devices.base.values import Array, array_module
from oarlock.graph.tracing.recorder import Recorder, current_recorder
from oarlock.handles.control.routing import Route, SplitRows
from oarlock.handles.ir.bind import bind, bind_all
from oarlock.handles.ir.sizes import (
    Dim,
    Shape,
    Size,
    batch_symbol,
    describe,
    exact_quotient,
    hint,
    size_of,
    symbols,
)
from oarlock.handles.ir.spec import StandIn
from oarlock.handles.ops.creation import SizeValue, arange, as_shape, from_list
from oarlock.handles.ops.draw import Draw, RowPlaces, draw
from oarlock.handles.ragged.lod_tensor import LoDTensor

__all__ = ["normal", "uniform"]


def uniform(shape: Any = (), dtype: Any = float) -> Array:
    """Numbers in [0, 1). The shape may have sizes that are not yet known, such as `x.shape`."""
    return _uniform(_with_rows(as_shape(shape)), dtype)


def normal(shape: Any = (), dtype: Any = float) -> Array:
    """Standard normal numbers."""
    radius = np.sqrt(-2 * np.log1p(-uniform(shape, dtype)))
    return radius * np.cos(2 * np.pi * uniform(shape, dtype))


def dropout(x: Any, rate: Any) -> Any:
    """`x`, with each element zeroed with the probability `rate`, and the others scaled up."""
    if not isinstance(rate, StandIn):
        rate = real_number("rate", rate)
        if rate > 1:
            raise BadValueError(f"rate must be at most 1, not {rate}")
        if rate == 0:
            return x
    if (recorder := current_recorder()) is not None and recorder.evaluates:
        return x
    ragged = x if isinstance(x, LoDTensor) else None
    data = from_list("rows", x) if ragged is None else ragged.data
    if not hasattr(data, "shape"):
        raise BadTypeError(f"dropout takes an array or a LoDTensor, not {x!r}")
    xp = np if recorder else array_module(data)
    shape = data.spec.shape if isinstance(data, StandIn) else data.shape  # which len() cannot pin
    is_kept = _uniform(shape, np.float32, ragged, xp) >= rate
    dropped = data * is_kept * (1 / (1 - rate + (rate == 1)))
    return dropped if ragged is None else LoDTensor.of(dropped, ragged.offsets)


def _with_rows(shape: Shape) -> Shape:
    """With the rows' symbol for a first size that seems to come from `len(x)`.

    The batch analysis then follows those rows, and refuses the draw if the guess is wrong.
    """
    recorder = current_recorder()
    pin = recorder and recorder.signature.pin_of_rows
    if not (recorder and pin and shape) or batch_symbol(shape) or type(shape[0]) is not int:
        return shape
    known = symbols(tuple(spec.shape for spec in recorder.signature.specs if spec))
    rows = next(symbol for symbol in known if symbol.batch and symbol.hint == pin[0])
    each = exact_quotient(shape[0], pin[0])
    return (size_of(rows) * each, *shape[1:]) if each else shape


def _uniform(shape: Shape, dtype: Any, ragged: LoDTensor | None = None, xp: Any = np) -> Array:
    dtype, recorder = np.dtype(dtype), current_recorder()
    if dtype.kind != "f":
        raise BadTypeError(f"random numbers need a floating dtype, not {dtype}")
    if any((hint(size) or 0) < 0 for size in shape):
        raise BadValueError(f"the shape {describe(shape)} has a negative size")
    if recorder is None:
        sizes = tuple(map(int, shape))
        return draw(xp, secrets.randbits(63), [], number=0, shape=sizes, axes=(), dtype=dtype)
    if recorder.is_in_a_loop:
        raise TraceError(
            "a draw in a cell would be the same in every step. Draw outside ol.dynamic_rnn, as "
            "ol.dropout on its input or its output does"
        )
    places = {}
    for axis, size in enumerate(shape):
        if axis == 0 and ragged is not None and isinstance(ragged.offsets, StandIn):
            count = ragged.offsets.spec.shape[0]
            sequences = _places(recorder, count)
            sequences = arange(count) if sequences is None else sequences
            places[axis] = bind(RowPlaces(size), ragged.offsets, sequences)
        elif (found := _places(recorder, size)) is not None:
            places[axis] = found
    key, number = recorder.next_draw()
    return bind(Draw(number, shape, tuple(places), dtype), key, *places.values())


def _places(recorder: Recorder, size: Dim) -> Array | None:
    """Along an axis of this size, in the whole batch. None where they count from 0."""
    if not isinstance(size, Size):
        return None
    route = size.symbol and recorder.graph.measured(size.symbol.name)
    if route and isinstance(route.producer, Route):
        spec = route.producer.inputs[0].spec
        assert spec is not None
        outer = _places(recorder, _with_rows(spec.shape)[0])
        routes = [*map(recorder.stand_in, route.producer.outputs)]
        places = routes if outer is None else bind_all(SplitRows(), outer, *routes)
        return places[route.producer.outputs.index(route)]
    rows = batch_symbol(size)
    if rows is None:
        return None
    each = exact_quotient(size, size_of(rows))
    if rows.hint is not None and rows.runs == 1 and each is not None and not batch_symbol(each):
        return arange(size) + bind(SizeValue(recorder.signature.row_offset() * each))
    if recorder.signature.guards.per_microbatch:
        return arange(size) + bind(SizeValue(recorder.signature.row_offset() * (1 << 32)))
    raise TraceError(
        "the places of these rows in the whole batch are not known, so the draw would change with "
        "the cut. Pass ol.dropout a LoDTensor and not its data, draw before the rows are selected "
        "or reshaped, or put the draw in `with ol.per_microbatch():`"
    )
