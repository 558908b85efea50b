"""Collectives over values on different stages.

Each is ordinary ops on those stages, so its transfers and its gradient come as any others do.
"""

import functools
import math
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from oarlock.devices.base import tree
from oarlock.devices.base.errors import BadTypeError, BadValueError, MixedDtypesError, whole_number
from oarlock.devices.base.values import Array, SelectedRows, array_module, copied, on_host
from oarlock.graph.tracing.recorder import current_recorder, stage
from oarlock.graph.tracing.traced import Traced
from oarlock.handles.comm.gather import gather
from oarlock.handles.ir.bind import bind, bind_all
from oarlock.handles.ir.sizes import describe, hint, may_equal
from oarlock.handles.ir.spec import Spec, spec_of
from oarlock.handles.ops.elementwise import Identity
from oarlock.handles.ops.shapes import ArraySplit, Sized
from oarlock.handles.ragged.lod_tensor import LoDTensor, flatten_ragged
from oarlock.handles.ragged.offsets import same_offsets

_WORTH_SPLITTING = 1 << 16  # bytes; below it a second round of messages costs more than it saves


def all_reduce(xs: Sequence[Any]) -> list[Any]:
    """The sum of `xs`, on the stage of each, with the same bits on all. Each may be a tree.

    SelectedRows are gathered, which is their sum.
    """
    return _leaf_by_leaf("all_reduce", _all_reduce, xs)


def all_gather(xs: Sequence[Any], axis: int = 0) -> list[Any]:
    """`xs` concatenated, on the stage of each."""
    return _leaf_by_leaf("all_gather", functools.partial(_all_gather, axis=axis), xs, axis)


def reduce_scatter(xs: Sequence[Any], axis: int = 0) -> list[Any]:
    """The sum of `xs`, cut as np.array_split cuts: part i is on the stage of `xs[i]`."""
    return _leaf_by_leaf("reduce_scatter", functools.partial(_reduce_scatter, axis=axis), xs, axis)


def broadcast(x: Any, stages: Iterable[int]) -> list[Any]:
    """A copy of `x`, a value or a tree, on each of `stages`."""
    if not isinstance(stages, Iterable):
        raise BadTypeError(f"broadcast takes a list of stages, not {stages!r}")
    copies = []
    for number in stages:
        with stage(number):
            copies.append(tree.map_leaves(_copy_here, x))
    return copies


def _copy_here(x: Any) -> Any:
    is_value = isinstance(x, Traced) or spec_of(x) is not None
    return bind(Identity(), x) if current_recorder() and is_value else copied(x)


def _staged(x: Any, number: int) -> Any:
    """A part that no mark has placed, such as a parameter, goes to the stage of its number."""
    recorder = current_recorder()
    is_free = recorder and recorder.stage is None and recorder.scope is None
    if recorder and is_free and isinstance(x, Traced) and recorder.stage_of(x) is None:
        with stage(number):
            return _copy_here(x)
    return x


def _beside(x: Any) -> AbstractContextManager[None]:
    """Ops within this block go to the stage of `x`, if it has one."""
    recorder = current_recorder()
    number = recorder.stage_of(x) if recorder and isinstance(x, Traced) else None
    return nullcontext() if number is None else stage(number)


def _on_each(xs: Sequence[Any], make: Callable[[int], Any]) -> list[Any]:
    results = []
    for number, x in enumerate(xs):
        with _beside(x):
            results.append(make(number))
    return results


def _leaf_by_leaf(
    name: str, collective: Callable[..., list[Any]], xs: Any, axis: int | None = None
) -> list[Any]:
    if not isinstance(xs, list | tuple):
        raise BadTypeError(f"{name} takes a list with a value for each stage, not {xs!r}")
    if not xs:
        raise BadValueError(f"{name} needs at least one value")
    leaves, structures = zip(*map(flatten_ragged, xs), strict=True)
    if any(structure != structures[0] for structure in structures):
        raise BadValueError(f"the values of {name} must be trees of one structure")
    columns = []
    for column in zip(*leaves, strict=True):
        parts = [_staged(x, number) for number, x in enumerate(column)]
        if all(isinstance(part, LoDTensor) for part in parts):
            if axis is not None and not _checked_axis(axis, parts[0].data):
                raise BadValueError(f"{name} cannot cut or join a LoDTensor's rows; give an axis")
            lod = same_offsets(*(part.offsets for part in parts))
            columns.append([LoDTensor.of(x, lod) for x in collective([p.data for p in parts])])
        else:
            columns.append(collective(parts))
    return [tree.unflatten(structures[0], [c[i] for c in columns]) for i in range(len(xs))]


def _specs(xs: Sequence[Any], free_axis: int | None = None) -> list[Spec]:
    """The parts' types, which must agree but for one size."""
    specs: list[Spec] = []
    for number, x in enumerate(xs):
        spec = x.spec if isinstance(x, Traced) and not isinstance(x, SelectedRows) else spec_of(x)
        if spec is None or not spec.is_dense:
            raise BadTypeError(f"part {number} must be an array, not a {x.__class__.__name__}")
        first = specs[0] if specs else spec
        if spec.dtype != first.dtype:
            raise MixedDtypesError(f"part {number} has dtype {spec.dtype}, not {first.dtype}")
        pairs = enumerate(zip(spec.shape, first.shape, strict=False))
        if spec.ndim != first.ndim or not all(i == free_axis or may_equal(*p) for i, p in pairs):
            raise BadValueError(
                f"part {number} has shape {describe(spec.shape)}, not {describe(first.shape)}"
            )
        specs.append(spec)
    return specs


def _checked_axis(axis: Any, x: Any) -> int:
    try:
        return normalize_axis_index(whole_number("axis", axis, -64), _specs([x])[0].ndim)
    except np.exceptions.AxisError as error:
        raise BadValueError(f"the parts cannot be cut or joined: {error}") from None


def _here(xs: Sequence[Any], number: int) -> Sequence[Any]:
    """In a plain call, arrays from the other kind of device come to that of `xs[number]`."""
    xp = array_module(xs[number])
    if current_recorder() or all(array_module(x) is xp for x in xs):
        return xs
    return [on_host(x) if xp is np else xp.asarray(x) for x in xs]


def _sum(xs: Sequence[Any]) -> Any:
    if len(xs) == 1:
        return _copy_here(xs[0])
    first, total = _specs(xs[:1])[0], xs[0]
    for number, x in enumerate(xs[1:], 1):
        for axis, (ours, theirs) in enumerate(zip(_specs([x])[0].shape, first.shape, strict=True)):
            if hint(ours - theirs) is None:  # adding would broadcast
                x = bind(Sized(axis, theirs, f"part {number} differs in shape from part 0"), x)
        total = total + x
    return total


def _all_reduce(xs: Sequence[Any]) -> list[Any]:
    if all(isinstance(x, SelectedRows) for x in xs):
        return _on_each(xs, lambda _: gather(xs))
    xs = _on_each(xs, lambda i: xs[i].to_dense() if isinstance(xs[i], SelectedRows) else xs[i])
    spec = _specs(xs)[0]
    # With two parts, swapping them whole already sends the least that can be sent.
    axes = [i for i, size in enumerate(spec.shape) if type(size) is int and size]
    if len(xs) > 2 and axes and current_recorder() and _is_large(spec):
        axis = max(axes, key=lambda i: hint(spec.shape[i]) or 0)
        return _all_gather(_reduce_scatter(xs, axis), axis)
    return _on_each(xs, lambda i: _sum(_here(xs, i)))


def _is_large(spec: Spec) -> bool:
    size = hint(math.prod(spec.shape))
    return size is None or size * spec.dtype.itemsize >= _WORTH_SPLITTING


def _all_gather(xs: Sequence[Any], axis: int) -> list[Any]:
    if any(isinstance(x, SelectedRows) for x in xs):
        if axis != 0:
            raise BadValueError(f"SelectedRows are gathered on axis 0, not on axis {axis}")
        return _on_each(xs, lambda _: gather(xs))
    axis = _checked_axis(axis, xs[0])
    _specs(xs, axis)
    return _on_each(xs, lambda i: np.concatenate(_here(xs, i), axis))


def _split(x: Array, count: int, axis: int) -> Sequence[Array]:
    return (
        bind_all(ArraySplit(axis, count), x)
        if current_recorder()
        else np.array_split(x, count, axis)
    )


def _reduce_scatter(xs: Sequence[Any], axis: int) -> list[Any]:
    _specs(xs)
    axis = _checked_axis(axis, xs[0])
    parts = _on_each(xs, lambda i: _split(xs[i], len(xs), axis))
    return _on_each(xs, lambda i: _sum(_here([of_one[i] for of_one in parts], i)))
