"""Random draws that follow from the seed, the step, the op and the row's place in the whole batch.

So no cut, placement or schedule changes them. A plain call has no seed or step, and draws afresh.
"""

import secrets
from typing import Any

import numpy as np

from oarlock.devices.base.errors import BadTypeError, BadValueError, TraceError, real_number
from oarlock.devices.base.values import Array, array_module
from oarlock.graph.tracing.recorder import Recorder, current_recorder
from oarlock.graph.tracing.watching.unrepeatable import plain_draws
from oarlock.handles.control.routing import Route, SplitRows
from oarlock.handles.ir.bind import bind, bind_all
from oarlock.handles.ir.sizes import (
    Dim,
    Shape,
    Size,
    describe,
    hint,
)
from oarlock.handles.ir.spec import StandIn
from oarlock.handles.ops.creation import as_shape, from_list
from oarlock.handles.ops.draw import Draw, KeyOfStep, Places, RowPlaces, draw
from oarlock.handles.ragged.lod_tensor import LoDTensor

__all__ = ["normal", "uniform"]


def uniform(shape: Any = (), dtype: Any = float) -> Array:
    """Numbers in [0, 1). The shape may have sizes that are not yet known, such as `x.shape`."""
    return _uniform(as_shape(shape), dtype)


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
    kept, _ = dropped(data, rate, ragged)
    return kept if ragged is None else LoDTensor.of(kept, ragged.offsets)


def dropped(x: Array, rate: Any, ragged: LoDTensor | None = None) -> tuple[Array, Array]:
    """Whether or not the call trains. It also gives the mask of what is kept."""
    xp = np if current_recorder() else array_module(x)
    shape = x.spec.shape if isinstance(x, StandIn) else x.shape  # which len() cannot pin
    is_kept = _uniform(shape, np.float32, ragged, xp) >= rate
    return x * is_kept * (1 / (1 - rate + (rate == 1))), is_kept


def _uniform(shape: Shape, dtype: Any, ragged: LoDTensor | None = None, xp: Any = np) -> Array:
    dtype, recorder = np.dtype(dtype), current_recorder()
    if dtype.kind != "f":
        raise BadTypeError(f"random numbers need a floating dtype, not {dtype}")
    if any((hint(size) or 0) < 0 for size in shape):
        raise BadValueError(f"the shape {describe(shape)} has a negative size")
    if recorder is None:
        plain_draws[0] += 1
        indices = [xp.arange(int(size)) for size in shape]
        return draw(xp, secrets.randbits(63), indices, number=0, dtype=dtype)
    if any(body not in recorder.counters for body in recorder.loops()):
        raise TraceError(
            "a draw in a cell would be the same in every step. Draw outside ol.dynamic_rnn, as "
            "ol.dropout on its input or its output does"
        )
    places = [_places(recorder, size) for size in shape]
    if ragged is not None and isinstance(ragged.offsets, StandIn):
        sequences = _places(recorder, ragged.offsets.spec.shape[0])
        places[0] = bind(RowPlaces(shape[0]), ragged.offsets, sequences)
    key, number = recorder.next_draw()
    for body in recorder.loops():
        key = bind(KeyOfStep(), key, recorder.counters[body])
    return bind(Draw(number, shape, dtype), key, *places)


def _places(recorder: Recorder, size: Dim) -> Array:
    """Along an axis of this size. A branch's rows keep the places that they had before it."""
    symbol = size.symbol if isinstance(size, Size) else None
    rows = symbol and recorder.graph.measured(symbol.name)
    if not rows or not isinstance(route := rows.producer, Route):
        return bind(Places(size))
    with recorder.within(route.sub_scope):
        outer = _places(recorder, route.inputs[0].shape[0])
        places = bind_all(SplitRows(), outer, *map(recorder.stand_in, route.outputs))
    return places[route.outputs.index(rows)]
