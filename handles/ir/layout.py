"""Layouts: how a value lies over the pieces of a partition, and the rules that relate them.

A piece is a micro-batch of one replica. Nothing here depends on that, so the same rules can split
any other axis over any other set of devices.
"""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Protocol

import numpy as np

from oarlock.handles.ir.sizes import Dim, Shape, Size, hint, same
from oarlock.handles.ir.spec import Spec
from oarlock.handles.ir.var_handle import VarHandle


@dataclass(frozen=True)
class Split:
    """Each piece has `part` entries of `axis`, and the whole has them one piece after another.

    Two values are split alike only if their parts are the same symbols.
    """

    axis: int
    part: Dim
    runs: Dim = 1  # how often that pattern repeats: t, once (t, n) is reshaped to (t * n,)
    levels: tuple[Dim, ...] = field(default=(), compare=False)  # the parts below a lod's entries
    # If set, a piece numbers or orders its entries its own way, so that pieces cannot be joined.
    private: Hashable = None

    @property
    def size(self) -> Dim:
        return self.runs * self.part

    def on(self, axis: int) -> "Split":
        return self if axis == self.axis else replace(self, axis=axis)

    def of(self, spec: Spec) -> Spec:
        """The type of a piece."""
        return spec.with_shape((*spec.shape[: self.axis], self.size, *spec.shape[self.axis + 1 :]))

    def __repr__(self) -> str:
        return f"Split({self.axis}, {self.part}{f', runs={self.runs}' * (self.runs != 1)})"


@dataclass(frozen=True)
class Partial:
    """The whole is the pieces, combined by `ufunc`."""

    ufunc: np.ufunc
    dtype: np.dtype[Any] | None = None  # of the pieces, if that is wider than the whole's

    def of(self, spec: Spec) -> Spec:
        return spec if self.dtype is None else Spec(spec.shape, self.dtype)

    def __repr__(self) -> str:
        return f"Partial({self.ufunc.__name__})"


@dataclass(frozen=True)
class Positions:
    """Wanted in place of an index that counts along the split axis: each piece counts from 0."""

    split: Split


REPLICATED = None  # every piece has the whole
Layout = Split | Partial | Positions | None


class Partitioning(NamedTuple):
    """One way to run an op piece by piece."""

    inputs: Sequence[Layout]
    outputs: Sequence[Layout]
    changes: Mapping[str, Any] = {}  # to the op's attributes
    arguments: Sequence[Layout] = ()  # of its sub-graph
    results: Sequence[Layout] = ()  # likewise


class Proposal(Protocol):
    """What a rule is asked: how would the op run, if this one of its values were split so?"""

    at: int  # among the op's inputs, and then its results
    split: Split
    layouts: Sequence[Layout]  # that the inputs have now

    def part_by(self, var: VarHandle, *key: Hashable) -> Size:
        """A part that the data decides. It is the same again for an equal value and key."""

    def split_of(self, size: Dim) -> Split | None:
        """How axes of this size are split, if that is known."""

    def start_of(self, split: Split) -> Dim | None:
        """Where a piece starts in the whole, if the driver can tell."""

    def through(self, arguments: Sequence[Layout]) -> list[Layout]:
        """The layouts of a cell's results. One that needs all pieces is hoped to be their sum."""


Labels = Sequence[Hashable]  # one for each axis, with None for an axis that cannot be split


def by_labels(
    proposal: Proposal,
    inputs: Sequence[Labels],
    outputs: Sequence[Labels],
    combined: Partial | None = None,
    follow: Mapping[Hashable, Split] | None = None,
) -> Partitioning | None:
    """The rule that an einsum string gives: axes with one label are split together.

    A result that lacks the label is `combined`. Other labels may `follow`, with their own splits.
    """
    label = (*inputs, *outputs)[proposal.at][proposal.split.axis]
    if label is None:
        return None
    splits = {label: proposal.split, **(follow or {})}
    layouts: list[Layout] = []
    for labels in (*inputs, *outputs):
        found = [splits[own].on(axis) for axis, own in enumerate(labels) if own in splits]
        if len(found) > 1:
            return None
        layouts.append(found[0] if found else REPLICATED)
    results = [layout or combined for layout in layouts[len(inputs) :]]
    return Partitioning(layouts[: len(inputs)], results) if all(results) else None


def broadcast_labels(shape: Shape, labels: Labels, onto: Shape) -> Labels:
    """For an operand that is broadcast onto axes with these labels. A stretched axis has none."""
    return [
        None if axis < -len(onto) or _stretches(shape[axis], onto[axis]) else labels[axis]
        for axis in range(-len(shape), 0)
    ]


def _stretches(dim: Dim, onto: Dim) -> bool:
    if dim == onto or hint(dim) is None:
        return False
    return same(dim, 1) and (dim == 1 or hint(onto) is None or not same(onto, 1))


def labels_except(var: VarHandle, axes: Sequence[int]) -> Labels:
    return [None if axis in axes else axis for axis in range(len(var.shape))]


def by_levels(
    proposal: Proposal, inputs: Sequence[Labels], outputs: Sequence[Labels]
) -> Partitioning | None:
    """The rule of an op on ragged rows. An array has one label, and offsets one for each level."""
    parts: dict[Hashable, Dim] = {}
    for labels, given in zip(inputs, proposal.layouts, strict=True):
        if isinstance(given, Split) and len(given.levels) + 1 == len(labels):
            known = dict(zip(labels, (given.part, *given.levels), strict=True))
            parts = parts | known if given.levels else known | parts
    lead = proposal.split
    is_known = all(label in parts for labels in (*inputs, *outputs) for label in labels)
    if not is_known or lead.axis or lead.runs != 1:
        return None
    splits = [
        Split(0, parts[first], 1, tuple(parts[label] for label in others), lead.private)
        for first, *others in (*inputs, *outputs)
    ]
    return Partitioning(splits[: len(inputs)], splits[len(inputs) :])


def levels_of(offsets: VarHandle) -> range:
    """Labels for `by_levels`: from the top-level entries down to the rows."""
    assert offsets.spec is not None and offsets.spec.depth is not None
    return range(offsets.spec.depth + 1)
