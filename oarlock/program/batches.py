"""A call's arguments: which are cut into micro-batches, which go whole, and which are traced in."""

import io
import itertools
import pickle
import sys
from collections import Counter
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from enum import Enum
from types import FunctionType, ModuleType, NoneType
from typing import Any, NamedTuple

import numpy as np
from numpy import ndarray

from oarlock.devices.base import limits, tree
from oarlock.devices.base.errors import BadTypeError, BadValueError, TraceValueError
from oarlock.devices.base.labels import Axes, check_labels, labels_of, names_in
from oarlock.devices.base.offsets import Offsets
from oarlock.devices.base.values import as_input, copied, is_array, is_array_like, on_host
from oarlock.graph.tracing.signature import Argument
from oarlock.handles.external.arguments import refuse_what_advances
from oarlock.handles.ir.line import user_line
from oarlock.handles.ir.spec import Spec, spec_of
from oarlock.handles.ir.var_handle import Source
from oarlock.handles.ragged.lod_tensor import LoDTensor
from oarlock.handles.ragged.steps import LoDTensorArray

# How a leaf of the arguments reaches the function.
ROWS, WHOLE, PIECES, STATIC = "rows", "whole", "pieces", "static"
# What only Python can use, and so is always part of the trace.
_PYTHONS_OWN = (NoneType, str, bool, Enum, type, np.dtype, np.ufunc, FunctionType, ModuleType)

Pinned = Mapping[tree.Structure, Collection[int]]  # the leaves whose values Python has needed


@dataclass(frozen=True)
class _Marked(tree.Leaf):
    role: str
    value: Any


def static(value: Any) -> Any:
    """Pass `value` as part of the trace: Python may branch on it, and each value traces anew."""
    return _Marked(STATIC, value)


def whole(value: Any) -> Any:
    """Pass an array, or a tree of them, uncut to every micro-batch."""
    return tree.map_leaves(lambda x: x if _is_static(x) else _Marked(WHOLE, x), value)


class Microbatches:
    """Pass pieces of your own, one for each micro-batch, of any shapes."""

    def __init__(self, pieces: Iterable[Any]) -> None:
        self.pieces = list(pieces)
        if not limits.MICROBATCHES.check(len(self.pieces)):
            raise BadValueError("Microbatches needs at least one piece")

    def _by_leaf(self) -> Any:
        """The pieces' tree, with all pieces' values at each leaf."""
        leaves, structures = zip(*map(tree.flatten, self.pieces), strict=True)
        if any(structure != structures[0] for structure in structures):
            raise BadValueError("the pieces of one Microbatches must all be trees of one structure")
        columns = zip(*leaves, strict=True)
        return tree.unflatten(structures[0], [_Marked(PIECES, column) for column in columns])


@dataclass(frozen=True)
class _Ragged:
    """A LoDTensor's data. Its rows are no part of the layout, so each call finds its own cuts."""

    data: Any
    offsets: Offsets

    def __getitem__(self, sequences: slice) -> Any:
        start, stop, _ = sequences.indices(self.offsets.shape[0])
        return self.data[self.offsets.first_rows(start) : self.offsets.first_rows(stop)]


def _is_static(leaf: Any) -> bool:
    is_marked = type(leaf) is _Marked and leaf.role == STATIC
    return is_marked or isinstance(leaf, _PYTHONS_OWN)


def check_count(leaves: Sequence[Any]) -> None:
    if len(leaves) > limits.ARGUMENTS.most:
        limits.ARGUMENTS.check(len(leaves) - sum(map(_is_static, leaves)))


def unmarked(leaf: Any) -> Any:
    return leaf.value if type(leaf) is _Marked else leaf


def is_wrapped(leaf: Any) -> bool:
    """Whether the function sees a copy of the container that the caller has for it."""
    return type(leaf) is Microbatches or (type(leaf) is _Marked and leaf.role != STATIC)


def as_value(leaf: Any) -> Any:
    """Anything array-like as a plain NumPy array; the rest as it is."""
    return on_host(as_input(leaf)) if is_array_like(leaf) or is_array(leaf) else leaf


def map_values(function: Callable[[Any], Any], args: Any) -> Any:
    """`tree.map_leaves`, which also reaches into `whole` and `Microbatches`."""

    def convert(leaf: Any) -> Any:
        if type(leaf) is Microbatches:
            return Microbatches(map_values(function, leaf.pieces))
        if type(leaf) is _Marked:
            return leaf if leaf.role == STATIC else _Marked(leaf.role, function(leaf.value))
        return function(leaf)

    return tree.map_leaves(convert, args)


def as_plain(args: tuple[Any, ...]) -> tuple[Any, ...]:
    """The arguments of the plain call that a program's call stands for."""

    def convert(leaf: Any) -> Any:
        if type(leaf) is Microbatches:
            raise BadTypeError("there is no plain call on Microbatches; pass the whole batch")
        return unmarked(leaf)

    return tuple(tree.map_leaves(convert, args))


def without_numbers(leaf: Any) -> Any:
    """For a simulator of shapes: a Spec as an array that takes no memory."""
    if not isinstance(leaf, Spec):
        return leaf
    if None in leaf.shape:
        raise BadValueError(f"a simulator of shapes needs every size, but got {leaf}")
    return np.broadcast_to(np.zeros((), leaf.dtype), leaf.shape)


class _Fingerprinter(pickle.Pickler):
    """Pickle names a function or a class, but one that is defined again is another."""

    def __init__(self) -> None:
        self.data = io.BytesIO()
        self.definitions: list[Any] = []
        super().__init__(self.data)

    def persistent_id(self, obj: Any) -> int | None:
        if not isinstance(obj, type | FunctionType | ModuleType):
            return None
        self.definitions.append(obj)
        return len(self.definitions)


def _fingerprint(value: Any) -> Hashable:
    """Tells 1 from 1.0 and True, and an object from its later self."""
    if value is None or type(value) in (str, int, bool):
        return repr(value)
    pickler = _Fingerprinter()
    try:
        pickler.dump(value)
    except (pickle.PicklingError, AttributeError, TypeError) as error:
        raise BadTypeError(
            f"a static value must be picklable, so that a change to it can be seen: {error}"
        ) from None
    return pickler.data.getvalue(), *pickler.definitions


class Batch(NamedTuple):
    """The arguments of one call, taken apart."""

    structure: tree.Structure
    values: Sequence[Any]
    types: tuple[tuple[Any, ...], ...]  # each leaf's role first
    labels: Sequence[Axes]  # of its tables

    @classmethod
    def of(cls, args: tuple[Any, ...], pinned: Pinned) -> "Batch":
        leaves, structure = tree.flatten(args)
        check_count(leaves)
        if Microbatches in map(type, leaves):
            expanded = [x._by_leaf() if type(x) is Microbatches else x for x in leaves]
            return cls.of(tree.unflatten(structure, expanded), pinned)
        for number in pinned.get(structure, ()) if pinned else ():
            leaves[number] = _pinned(leaves[number])
        described = [_describe(leaf) for leaf in leaves]
        lods: list[Any] = []
        for i in _ragged_leaves(structure) if _has_offsets(described) else ():
            lods.append(offsets := described[i + 1][0])
            data, types = _describe_ragged(*described[i], offsets)
            described[i] = (
                data,
                (*types, next(n for n, x in enumerate(lods) if _same_lods(x, offsets))),
            )
        values, kinds = [value for value, _ in described], tuple([t for _, t in described])
        return cls(
            structure, values, kinds, _checked_labels(leaves) if "pandas" in sys.modules else ()
        )


def _pinned(leaf: Any) -> Any:
    """Unless this call has an array or pieces in its place."""
    role, value = (leaf.role, leaf.value) if type(leaf) is _Marked else (WHOLE, leaf)
    spec = spec_of(as_value(value))
    return static(copied(value)) if role == WHOLE and not (spec and spec.ndim) else leaf


def _checked_labels(leaves: Sequence[Any]) -> list[Axes]:
    """Pieces have rows of their own, so only their columns count."""
    tables = labels_of([x.value if type(x) is _Marked and x.role == WHOLE else x for x in leaves])
    for x in leaves:
        if type(x) is _Marked and x.role == PIECES:
            tables += [[axes[0][:0], axes[1]] for axes in labels_of(x.value) if axes[1:]]
    if tables:
        check_labels(tables)
    return tables


def key_and_values(args: tuple[Any, ...], pinned: Pinned) -> tuple[Hashable, Sequence[Any]]:
    """A key that is equal for calls that are laid out alike, and `Batch.of(args).values`."""
    key: list[Any] = []
    for arg in args:
        if type(arg) is not ndarray or not arg.dtype.isnative or not arg.ndim:
            structure, values, types, labels = Batch.of(args, pinned)
            return (structure, types, names_in(labels) if labels else ()), values
        key += (arg.shape, arg.dtype)
    return tuple(key), args  # plain arrays, as most calls have, need no taking apart


def _describe(leaf: Any) -> tuple[Any, tuple[Any, ...]]:
    role, value = (leaf.role, leaf.value) if type(leaf) is _Marked else (None, leaf)
    if _is_static(leaf):
        return value, (STATIC, _fingerprint(value))
    if role == PIECES:
        if all(map(_is_static, value)) and len({_describe(piece)[1] for piece in value}) == 1:
            return _describe(value[0])
        value = [as_value(piece) for piece in value]
        return value, (PIECES, *map(spec_of, value))
    value = as_value(value)
    if role is None and isinstance(value, np.ndarray) and value.ndim:
        return value, (ROWS, value.shape, value.dtype)
    if role is None and type(value) is Offsets:
        return value, (ROWS, value.shape, value.depth)
    if (spec := spec_of(value)) is None:
        refuse_what_advances(value)
    return value, (WHOLE, spec, type(value) is ndarray)


def _has_offsets(described: Sequence[tuple[Any, tuple[Any, ...]]]) -> bool:
    return any(type(value[0] if t[0] == PIECES else value) is Offsets for value, t in described)


def _ragged_leaves(structure: tree.Structure) -> list[int]:
    """The data of each LoDTensor. Its offsets are the next leaf."""
    return tree.leaves_in(structure, LoDTensor)[::2]


def _same_lods(a: Any, b: Any) -> bool:
    """Each is one LoDTensor's offsets, or its pieces'."""
    if a is b or type(a) is not type(b):
        return a is b
    if type(a) is list:
        return len(a) == len(b) and all(map(_same_lods, a, b))
    return a.depth == b.depth > 0 and all(map(np.array_equal, a.levels, b.levels))


def _any_rows(spec: Spec | None) -> Spec | None:
    return spec and spec.with_shape((None, *spec.shape[1:]))


def _describe_ragged(
    data: Any, types: tuple[Any, ...], offsets: Any
) -> tuple[Any, tuple[Any, ...]]:
    """With the number of rows left out, so that new lengths need no new trace or plan."""
    if types[0] == PIECES and len(depths := {piece.depth for piece in offsets}) > 1:
        raise BadValueError(f"the pieces of one Microbatches have lods of the depths {depths}")
    if types[0] != ROWS:
        return data, (types[0], *map(_any_rows, types[1 : 2 if types[0] == WHOLE else None]))
    return _Ragged(data, offsets.fitted(len(data))), (ROWS, data.shape[1:], data.dtype)


class BatchSplit:
    """How a batch of these types is split into micro-batches. Empty ones are left out.

    `batch` may have an array only once that the caller has passed twice, as `given` shows.
    """

    def __init__(self, batch: Batch, given: Batch, names: Sequence[str], microbatches: int) -> None:
        self._roles: list[str] = [described[0] for described in batch.types]
        self.leaves = [i for i, role in enumerate(self._roles) if role != STATIC]  # run-time ones
        self._ragged = set(_ragged_leaves(batch.structure))
        self._wrapped = {i for i in self._ragged if self._roles[i] == ROWS}  # in a _Ragged
        counted = {i: v for i, v in enumerate(batch.values) if i not in self._ragged}
        own = {names[i]: v for i, v in counted.items() if self._roles[i] == PIECES}
        totals = _first_sizes(batch)
        rows = _commonest(totals.values(), [*_first_sizes(given).values()])
        if own:
            sizes = _sizes_of_own(own, rows)
        else:
            sizes = [1] if rows is None else _even_sizes(rows, microbatches)
        self.total = sum(sizes)
        sizes = sizes if self.total else [0]
        self.count = len(sizes)
        self.is_split = self.count > 1
        self.rows = {m: size for m, size in enumerate(sizes) if size or not self.is_split}
        self.offsets = [0, *itertools.accumulate(sizes)]
        for i in self.leaves if self.is_split else ():  # a LoDTensor's data goes with its offsets
            if self._roles[i] == ROWS and totals.get(i + (i in self._ragged)) != self.total:
                self._roles[i] = WHOLE
        specs = {m: self.specs(batch.values, m) for m in self.rows} if own else {}
        self.has_whole = not (self.is_split and own) or self._differ_only_in_rows(specs)
        firsts = self.specs(batch.values, min(self.rows))
        lods = {j: batch.types[i][-1] for i in self._ragged for j in (i, i + 1)}
        self.arguments = [
            Argument(names[i], Source.WHOLE, False, None, type(batch.values[i]) is ndarray)
            if self._roles[i] == WHOLE
            else Argument(names[i], Source.FEED, bool(spec and spec.ndim), lods.get(i))
            for i, spec in zip(self.leaves, firsts, strict=True)
        ]

    def _differ_only_in_rows(self, specs: dict[int, list[Spec | None]]) -> bool:
        for number, leaf in enumerate(self.leaves):
            pieces = {m: own[number] for m, own in specs.items()}
            if self._roles[leaf] == PIECES and not (
                all(x and x.ndim and x.shape[0] in (None, self.rows[m]) for m, x in pieces.items())
                and len(set(map(_any_rows, pieces.values()))) == 1
            ):
                return False
        return True

    def part(self, number: int, microbatch: int) -> slice | int | None:
        """What a micro-batch takes of a run-time argument: the index to it, or None for all."""
        role = self.role(number)
        if role == ROWS and self.is_split:
            return slice(self.offsets[microbatch], self.offsets[microbatch + 1])
        if self.leaves[number] in self._wrapped:
            return slice(None)
        return microbatch if role == PIECES else None

    def specs(self, values: Sequence[Any], microbatch: int) -> list[Spec | None]:
        """The types of one micro-batch's run-time arguments."""
        specs = []
        for number, leaf in enumerate(self.leaves):
            part = self.part(number, microbatch)
            spec = spec_of(values[leaf] if part is None else values[leaf][part])
            specs.append(_any_rows(spec) if leaf in self._ragged else spec)
        return specs

    def role(self, number: int) -> str:
        return self._roles[self.leaves[number]]


def _even_sizes(total: int, count: int) -> list[int]:
    """As np.array_split cuts."""
    return [total // count + (i < total % count) for i in range(count)]


def _first_sizes(batch: Batch) -> dict[int, int]:
    """Of the leaves that may have the batch's rows."""
    others = {*_ragged_leaves(batch.structure), *tree.leaves_in(batch.structure, LoDTensorArray)}
    described = enumerate(zip(batch.values, batch.types, strict=True))
    return {i: x.shape[0] for i, (x, kind) in described if kind[0] == ROWS and i not in others}


def _commonest(sizes: Iterable[int], among: Sequence[int]) -> int | None:
    """The batch's rows. The choice changes only the speed, and what marked code sees."""
    counts = Counter(among)
    return max(sizes, key=lambda size: (size != 1, counts[size]), default=None)


def _sizes_of_own(own: dict[str, Sequence[Any]], rows: int | None) -> list[int]:
    """The rows of the user's pieces. Arrays with as many rows are split at the same places."""
    if len(counts := {len(pieces) for pieces in own.values()}) > 1:
        found = ", ".join(f"{name} has {len(pieces)} pieces" for name, pieces in own.items())
        raise TraceValueError(
            f"all Microbatches need as many pieces, but {found}", str(user_line())
        )
    (count,) = counts
    for pieces in own.values():
        sizes = [spec.shape[0] for spec in map(spec_of, pieces) if spec and spec.ndim]
        if len(sizes) == count:
            return sizes
    return _even_sizes(count if rows is None else rows, count)
