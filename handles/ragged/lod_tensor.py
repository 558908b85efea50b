"""LoDTensor: ragged sequences of any depth, as rows and offsets.

It is a tree of those two, traced or not. So whatever takes trees takes it, and its data is an
ordinary array to every op and gradient.
"""

import itertools
import reprlib
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from oarlock.devices.base import tree
from oarlock.devices.base.errors import BadTypeError, BadValueError, MixedDtypesError, TraceError
from oarlock.devices.base.offsets import Offsets, starts_of
from oarlock.devices.base.values import Array, array_module, as_array, concatenate
from oarlock.handles.ir.bind import bind
from oarlock.handles.ir.sizes import as_dim, hint
from oarlock.handles.ir.spec import Spec, StandIn
from oarlock.handles.ragged import rowwise
from oarlock.handles.ragged.offsets import (
    FitOffsets,
    Level,
    MakeOffsets,
    depth_of,
    entries_of,
    offsets_behind,
    same_offsets,
)


def _method(function: Any) -> Any:
    return lambda self, *args, **options: function(self, *args, **options)


@dataclass(init=False, eq=False, repr=False)
class LoDTensor(NDArrayOperatorsMixin):
    """The rows of `data`, grouped into sequences by `lod`: levels of offsets, coarsest first.

    NumPy calls that treat each row by itself keep the lod. Any other works on `data`.
    """

    data: Array
    offsets: Any  # an Offsets, or its stand-in

    def __init__(self, data: Array, lod: Any) -> None:
        self.data = _as_array(data)
        if not self.data.ndim:
            raise BadValueError(f"a LoDTensor's data needs rows, but is the scalar {data!r}")
        self.offsets = _offsets_for(lod, self.data.shape[0])

    @classmethod
    def of(cls, data: Array, offsets: Any) -> "LoDTensor":
        """From parts that are known to fit."""
        made = object.__new__(cls)
        made.data, made.offsets = data, offsets
        return made

    @classmethod
    def from_sequences(cls, sequences: Iterable[Any]) -> "LoDTensor":
        """From a list of arrays. Each further list around them is one more level."""
        if not isinstance(sequences, Iterable):
            raise BadTypeError(f"from_sequences takes a list of sequences, not {sequences!r}")
        entries, levels = list(sequences), []
        while any(map(_is_nested, entries)):
            entries = [x.sequences() if isinstance(x, LoDTensor) else x for x in entries]
            if stray := [x for x in entries if not isinstance(x, list | tuple)]:
                raise BadValueError(
                    f"the sequences are nested to different depths, at {stray[0]!r}"
                )
            levels.append(starts_of([len(entry) for entry in entries]))
            entries = [*itertools.chain(*entries)]
        data = _checked_rows(entries)
        return cls(data, [*levels, starts_of([len(entry) for entry in entries])])

    def sequences(self) -> list[Any]:
        """Views of the data, in lists nested as deep as the lod."""
        if isinstance(self.offsets, StandIn):
            raise TraceError(
                "Python asks for sequences whose lengths are not known until it runs. Use "
                "ol.sequence_pool or ol.dynamic_rnn, or move this code into an @ol.op"
            )
        entries = self.data
        for level in reversed(self.lod):
            entries = [entries[start:stop] for start, stop in itertools.pairwise(level)]
        return list(entries)

    @property
    def lod(self) -> list[Any]:
        """A list of offsets for each level; while tracing, an array."""
        if isinstance(self.offsets, StandIn):
            return [bind(Level(i), self.offsets) for i in range(depth_of(self.offsets))]
        return [level.tolist() for level in self.offsets.levels]

    @property
    def lengths(self) -> Array:
        """Of the top-level sequences."""
        lengths = bind(Level(0, as_lengths=True), checked_lod("lengths", self).offsets)
        return lengths if isinstance(lengths, StandIn) else array_module(self.data).asarray(lengths)

    def __len__(self) -> int:
        """How many top-level sequences it has; with no levels, how many rows."""
        return int(entries_of(self.offsets))

    shape = property(lambda self: self.data.shape)
    dtype = property(lambda self: self.data.dtype)
    ndim = property(lambda self: self.data.ndim)
    size = property(lambda self: self.data.size)
    T = property(lambda self: self.data.T)
    mT = property(lambda self: np.swapaxes(self, -1, -2))

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *args: Any, **options: Any) -> Any:
        is_rowwise = rowwise.ufunc_keeps_rows(ufunc, method, _ragged_marks(args), options)
        return _applied(getattr(ufunc, method), is_rowwise, args, options)

    def __array_function__(self, function: Any, _types: Any, args: Any, options: Any) -> Any:
        is_rowwise = rowwise.keeps_rows(function, _ragged_marks(args), _ragged_marks(options))
        return _applied(function, is_rowwise, args, options)

    def __getitem__(self, key: Any) -> Any:
        return _applied(lambda x, key: x[key], True, (self, _beside_rows(self, key)), {})

    def __setitem__(self, key: Any, value: Any) -> None:
        key = key if isinstance(key, LoDTensor) else _beside_rows(self, key)
        _applied(lambda x, key, value: x.__setitem__(key, value), False, (self, key, value), {})

    def reshape(self, *shape: Any) -> Any:
        return np.reshape(self, shape[0] if len(shape) == 1 else shape)

    def transpose(self, *axes: Any) -> Any:
        return np.transpose(self, axes[0] if len(axes) == 1 else axes or None)

    def astype(self, dtype: Any) -> "LoDTensor":
        return LoDTensor.of(self.data.astype(dtype), self.offsets)

    def copy(self) -> "LoDTensor":
        return LoDTensor.of(self.data.copy(), self.offsets)

    all, any, argmax, argmin = map(_method, (np.all, np.any, np.argmax, np.argmin))
    max, min, sum, prod = map(_method, (np.max, np.min, np.sum, np.prod))
    mean, std, var, round = map(_method, (np.mean, np.std, np.var, np.round))
    cumsum, clip, dot, squeeze = map(_method, (np.cumsum, np.clip, np.dot, np.squeeze))
    swapaxes, take, repeat = map(_method, (np.swapaxes, np.take, np.repeat))

    def __array__(self, dtype: Any = None, copy: Any = None) -> NoReturn:
        raise BadTypeError(
            "a LoDTensor is no plain array. Its rows are x.data, and table[x] is written "
            "ol.embedding(table, x)"
        )

    def __iter__(self) -> NoReturn:
        raise BadTypeError("iterate over a LoDTensor's .sequences(), or over its .data")

    def __bool__(self) -> bool:
        return bool(self.data)

    def __repr__(self) -> str:
        return f"LoDTensor({self.data!r}, lod={self.offsets})"


def checked_lod(user: str, x: Any) -> LoDTensor:
    """`x`, which must have a level."""
    if not isinstance(x, LoDTensor):
        raise BadTypeError(f"{user} takes a LoDTensor, not {type(x).__name__}")
    if not depth_of(x.offsets):
        raise BadValueError(f"{user} needs sequences, but this LoDTensor's lod has no levels")
    return x


def flatten_ragged(value: Any) -> tuple[list[Any], tree.Structure]:
    """A tree's leaves, with each LoDTensor whole."""
    return tree.flatten(value, LoDTensor)


def joined_rows(arrays: list[Array]) -> Array:
    is_traced = any(isinstance(array, StandIn) for array in arrays)
    return np.concatenate(arrays) if is_traced else concatenate(arrays)


def _as_array(value: Any) -> Array:
    try:
        return value if isinstance(value, StandIn | Spec) else as_array(value)
    except ValueError:
        raise BadValueError(
            f"{reprlib.repr(value)} has rows of different lengths. For sequences within sequences, "
            "make the innermost arrays: [[np.array([1, 2]), np.array([3])]]"
        ) from None


def _offsets_for(lod: Any, rows: Any) -> Any:
    rows = as_dim(rows)
    if isinstance(lod, list | tuple) and any(isinstance(level, StandIn) for level in lod):
        source = offsets_behind(lod)
        if source is None:
            return bind(MakeOffsets(rows), *lod)
        return bind(FitOffsets(rows), source)
    if isinstance(lod, StandIn):
        raise BadTypeError("lod must be a list of levels; with one level it is [offsets]")
    if isinstance(rows, int):
        return Offsets.checked(lod, rows)
    if (known := hint(rows)) is not None:
        Offsets.checked(lod, known)
    return bind(MakeOffsets(rows), *map(np.asarray, lod))


def _is_nested(entry: Any) -> bool:
    """Whether it holds sequences, and not rows."""
    if not isinstance(entry, list | tuple):
        return isinstance(entry, LoDTensor)
    return any(getattr(leaf, "ndim", 0) for leaf in tree.flatten(entry)[0])


def _checked_rows(sequences: Sequence[Any]) -> Array:
    arrays = dict(enumerate(map(_as_array, sequences)))
    for number, array in arrays.items():
        if not array.ndim:
            raise BadValueError(f"sequence {number} is the scalar {array}, and has no rows")
    # An empty list has no dtype or width of its own.
    arrays = {i: a for i, a in arrays.items() if len(a)} or {
        i: a for i, a in arrays.items() if a is sequences[i]
    }
    first = next(iter(arrays.values()), np.zeros(0))
    for number, array in arrays.items():
        if array.shape[1:] != first.shape[1:]:
            raise BadValueError(
                f"sequence {number} has rows of shape {array.shape[1:]}, not {first.shape[1:]}"
            )
        if array.dtype != first.dtype and array is sequences[number]:
            raise MixedDtypesError(f"sequence {number} has dtype {array.dtype}, not {first.dtype}")
    return joined_rows([*arrays.values()] or [first])


def _beside_rows(x: LoDTensor, key: Any) -> Any:
    items = key if isinstance(key, tuple) else (key,)
    if not rowwise.index_keeps_rows(items, x.ndim):
        raise BadTypeError(
            "an index of a LoDTensor must leave its rows alone, as x[:, 0] does. For rows use "
            "x.data, and for sequences x.sequences()"
        )
    return key


def _ragged_marks(value: Any) -> Any:
    leaves, structure = flatten_ragged(value)
    marks = (rowwise.Ragged(x.data) if isinstance(x, LoDTensor) else x for x in leaves)
    return tree.unflatten(structure, marks)


def _applied(function: Callable[..., Any], is_rowwise: bool, args: Any, options: Any) -> Any:
    """Call `function` on the data."""
    leaves, structure = flatten_ragged((args, options))
    ragged = [leaf for leaf in leaves if isinstance(leaf, LoDTensor)]
    offsets = same_offsets(*(x.offsets for x in ragged)) if is_rowwise else None
    args, options = tree.unflatten(
        structure, (leaf.data if isinstance(leaf, LoDTensor) else leaf for leaf in leaves)
    )
    result = function(*args, **options)
    if offsets is None:
        return result

    def with_lod(data: Array) -> LoDTensor:
        is_known = not isinstance(data, StandIn) and not isinstance(offsets, StandIn)
        return LoDTensor.of(data, offsets.fitted(len(data)) if is_known else offsets)

    return tree.map_leaves(with_lod, result)
