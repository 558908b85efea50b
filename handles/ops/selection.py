"""What one of NumPy's indices selects: its shape, and which axes of the array lead to which."""

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from oarlock.devices.base.errors import BadTypeError, BadValueError
from oarlock.handles.ir.layout import (
    Labels,
    Partitioning,
    Positions,
    Proposal,
    Split,
    broadcast_labels,
    by_labels,
)
from oarlock.handles.ir.sizes import Dim, Shape, data_size, describe, hint, may_equal, same
from oarlock.handles.ir.spec import Spec, broadcast_shapes
from oarlock.handles.ir.var_handle import Source, VarHandle
from oarlock.handles.ops.creation import Arange

OPERAND = "operand"  # in an index: the op's next input, an array of integers or booleans
Index = tuple[Any, ...]  # of sizes, slices of sizes, None, Ellipsis and OPERAND


class _Part(NamedTuple):
    """One item of an index, with its array's type and the axes that it consumes."""

    item: Any
    operand: Spec | None
    axes: range


def _parts(shape: Shape, index: Index, operands: Sequence[Spec]) -> Iterator[_Part]:
    remaining = iter(operands)
    arrays = [next(remaining) if item == OPERAND else None for item in index]
    widths = [
        array.ndim if array is not None and array.dtype == bool else item not in (None, Ellipsis)
        for item, array in zip(index, arrays, strict=True)
    ]
    spare = len(shape) - sum(widths)
    if spare < 0 or index.count(Ellipsis) > 1:
        raise BadValueError(f"too many indices for shape {describe(shape)}")
    axis = 0
    for item, array, width in zip(index, arrays, widths, strict=True):
        end = axis + (spare if item is Ellipsis else width)
        yield _Part(item, array, range(axis, end))
        axis = end
    yield _Part(Ellipsis, None, range(axis, len(shape)))


def slice_length(part: slice, size: Dim) -> Dim:
    step = 1 if part.step is None else part.step
    if step == 0:
        raise BadValueError("a slice's step cannot be zero")
    if part.start is None and part.stop is None and abs(step) == 1:
        return size
    if any(hint(dim) is None for dim in (size, part.start, part.stop) if dim is not None):
        return data_size()
    low, high = (0, size) if step > 0 else (-1, size - 1)

    def clamped(bound: Dim | None, default: Dim) -> Dim:
        if bound is None:
            return default
        bound = bound + size if bound < 0 else bound
        return low if bound < low else high if bound > high else bound

    if step > 0:
        span = clamped(part.stop, high) - clamped(part.start, low)
    else:
        span = clamped(part.start, high) - clamped(part.stop, low)
    length: Dim = 0 if span < 0 else (span + abs(step) - 1) // abs(step)
    return length


def selected_shape(shape: Shape, index: Index, operands: Sequence[Spec]) -> Shape:
    result: list[Dim] = []
    advanced: dict[int, Shape] = {}  # by the item's place in the index
    first = 0
    for place, (item, operand, axes) in enumerate(_parts(shape, index, operands)):
        sizes = shape[axes.start : axes.stop]
        if item is None or item is Ellipsis:
            result += sizes if item is Ellipsis else [1]
        elif isinstance(item, slice):
            result.append(slice_length(item, sizes[0]))
        else:
            first = first if advanced else len(result)
            advanced[place] = _picked_shape(item, operand, sizes, axes.start)
    if advanced:
        at = first if _stand_together([*advanced]) else 0
        result[at:at] = broadcast_shapes(*advanced.values())
    return tuple(result)


def _picked_shape(item: Any, operand: Spec | None, sizes: Shape, axis: int) -> Shape:
    if operand is None:
        if hint(item - sizes[0]) is not None and not -sizes[0] <= item < sizes[0]:
            raise BadValueError(
                f"index {describe(item)} is out of bounds for axis {axis} "
                f"of size {describe(sizes[0])}"
            )
        return ()
    if operand.dtype.kind in "iu":
        return operand.shape
    if operand.dtype != bool:
        raise BadTypeError(f"an index must hold integers or booleans, not {operand.dtype}")
    if not all(map(may_equal, operand.shape, sizes)):
        raise BadValueError(
            f"a mask of shape {describe(operand.shape)} does not fit sizes {describe(sizes)}"
        )
    return (data_size(),)


def _stand_together(places: Sequence[int]) -> bool:
    """NumPy's rule: if so, the axes of an index's arrays stay in place, and else they lead."""
    return max(places) - min(places) == len(places) - 1


_MASKED = "masked"  # the label of the axis along which a mask's elements are listed


class Selection:
    """Labels for the axes of an array, of its index's operands, and of what they select."""

    def __init__(self, shape: Shape, index: Index, operands: Sequence[VarHandle]) -> None:
        specs = [var.spec for var in operands if var.spec]
        self.shape = selected_shape(shape, index, specs)
        self.of_array: list[Hashable] = [None] * len(shape)
        self.of_selected: list[Hashable] = []
        self.of_operands: list[Labels] = [[None] * spec.ndim for spec in specs]
        self._index, self._operands = list(index), operands
        self._counting: list[int] = []  # the operands that count along an axis of the array
        picked: list[range] = []  # by each operand
        places, first = list[int](), 0
        for place, (item, operand, axes) in enumerate(_parts(shape, index, specs)):
            if item is None:
                self.of_selected.append(None)
            elif item is Ellipsis or (type(item) is slice and _takes_all(item, shape[axes[0]])):
                self.of_array[axes.start : axes.stop] = axes
                self.of_selected += axes
                self._index[place : place + 1] = [item if item is Ellipsis else slice(None)]
            elif type(item) is slice:
                self.of_selected.append(None)
            else:
                first = first if places else len(self.of_selected)
                places.append(place)
                picked += [axes] if operand else []
        del self._index[len(index) :]
        if places:
            at = first if _stand_together(places) else 0
            sizes = self.shape[at : at + len(self.shape) - len(self.of_selected)]
            self.of_selected[at:at] = self._label_operands(shape, specs, picked, sizes)

    def _label_operands(
        self, shape: Shape, specs: Sequence[Spec], picked: Sequence[range], sizes: Shape
    ) -> Labels:
        """Returns the labels of the axes, of these sizes, to which they are broadcast."""
        if any(spec.dtype == bool for spec in specs):
            if len(specs) > 1 or not picked[0]:
                return [None] * len(sizes)
            self.of_operands[0] = self.of_array[picked[0].start : picked[0].stop] = [*picked[0]]
            return [_MASKED]
        labels = range(-len(sizes), 0)
        for number, (var, (axis,)) in enumerate(zip(self._operands, picked, strict=True)):
            self.of_operands[number] = own = broadcast_labels(var.shape, labels, sizes)
            along = _counts_along(var)
            if along is None or own[along] is None or own[along] in self.of_array:
                continue
            count = var.shape[along]
            if None in (hint(count), hint(shape[axis])) or same(count, shape[axis]):
                self.of_array[axis] = own[along]
                self._counting.append(number)
        return labels

    def rule(
        self, proposal: Proposal, inputs: Sequence[Labels], output: Labels
    ) -> Partitioning | None:
        """The operands are the last of `inputs`."""
        split, follow = proposal.split, dict[Hashable, Split]()
        label = (*inputs, output)[proposal.at][split.axis]
        if label == _MASKED:
            return None
        if any(_MASKED in labels for labels in (*inputs, output)) and label in self.of_operands[0]:
            # The elements are listed row by row, so only whole rows stay together.
            if label != self.of_operands[0][0] or split != Split(split.axis, split.part):
                return None
            follow[_MASKED] = Split(0, proposal.part_by(self._operands[0], split.part))
        found = by_labels(proposal, inputs, [output], follow=follow)
        if found is None:
            return None
        layouts = list(found.inputs)
        for number in self._counting:
            at = number - len(self._operands)
            if isinstance(layout := layouts[at], Split) and label in self.of_array:
                layouts[at] = Positions(layout)
        return Partitioning(layouts, found.outputs, {"index": tuple(self._index)})


def whole_runs(proposal: Proposal, index: Index, old: Shape, new: Shape) -> Partitioning | None:
    """The rule of a slice that takes some of the split axis's runs, as of `qkv[..., d : 2 * d]`."""
    if not all(item is Ellipsis or type(item) is slice for item in index):
        return None
    split, parts = proposal.split, enumerate(_parts(old, index, []))
    cuts = [(at, x) for at, x in parts if x.item not in (Ellipsis, slice(None))]
    if len(cuts) != 1 or cuts[0][1].axes[0] != split.axis:
        return None
    (at, (cut, _, _)), size = cuts[0], old[split.axis]
    proposed = (old, new)[proposal.at][split.axis]
    numbers = (size, proposed, split.runs, cut.start or 0, cut.stop or 0)
    if cut.step is not None or not all(type(number) is int for number in numbers):
        return None
    run, (start, stop, _) = int(proposed // split.runs), cut.indices(size)
    if start >= stop or any(edge % run for edge in (start, stop, size)):
        return None
    own = slice(start // run * split.part, stop // run * split.part)
    given, made = (replace(split, runs=n // run) for n in (size, stop - start))
    return Partitioning([given], [made], {"index": (*index[:at], own, *index[at + 1 :])})


def _takes_all(part: slice, size: Dim) -> bool:
    if part.start not in (None, 0) or part.step not in (None, 1):
        return False
    if part.stop is None or part.stop == size:
        return True
    return hint(part.stop - size) is not None and part.stop >= size


def _counts_along(index: VarHandle) -> int | None:
    """If an index is 0, 1, 2 and so on along its one axis that is not of size 1: that axis."""
    axes = [axis for axis, size in enumerate(index.shape) if size != 1]
    var = index
    while var.producer is not None and var.producer.keeps_elements:
        var = var.producer.inputs[0]
    if var.source is Source.CONSTANT:
        counts = np.array_equal(np.ravel(var.value), np.arange(np.size(var.value)))
    else:
        counts = isinstance(var.producer, Arange) and var.producer.start == 0
    return axes[0] if counts and len(axes) == 1 else None
