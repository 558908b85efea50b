"""`cond` and `switch`: each row goes through its own branch only, or a scalar chooses one."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from oarlock.devices.base import tree
from oarlock.devices.base.errors import BadTypeError, BadValueError, MixedDtypesError
from oarlock.devices.base.values import Array
from oarlock.handles.control.one_branch import one_branch
from oarlock.handles.control.routing import MergeRows, Route, SplitRows, SpreadIndex, leave_branch
from oarlock.handles.ir.bind import bind, bind_all, tracer
from oarlock.handles.ir.sizes import Dim, describe, may_equal
from oarlock.handles.ir.spec import (
    Spec,
    array_spec,
    preferred,
    same_rows,
)
from oarlock.handles.ops.creation import from_list
from oarlock.handles.ragged.lod_tensor import LoDTensor, flatten_ragged
from oarlock.handles.ragged.offsets import depth_of, entries_of, same_offsets

_BY_ROWS = ". To go row by row, make it a LoDTensor too, as x[:, 0] > 0 is"


def cond(mask: Any, true_fn: Callable[..., Any], false_fn: Callable[..., Any], *xs: Any) -> Any:
    """`true_fn(*xs)` on the rows whose flag is not zero, `false_fn(*xs)` on the others, merged.

    With a scalar for `mask`, only one of them runs, on the whole of `xs`.
    """
    flags, lod = _per_row("mask", mask, "biuf")
    return _branched("mask", flags == 0, lod, [true_fn, false_fn], xs)


def switch(index: Any, fns: Sequence[Callable[..., Any]], *xs: Any) -> Any:
    """`fns[i](*xs)` on the rows whose index is i, merged in the rows' order.

    A branch with no rows is skipped. A LoDTensor among `xs` goes sequence by sequence, unless the
    index is a LoDTensor too: then all go row by row, and the results have its lod.
    With a scalar for `index`, only that branch runs, on the whole of `xs`.
    """
    if not isinstance(fns, list | tuple) or not fns:
        raise BadTypeError(f"switch takes a list of at least one function, not {fns!r}")
    return _branched("index", *_per_row("index", index, "biu"), fns, xs)


def _per_row(name: str, given: Any, kinds: str) -> tuple[Array, Any]:
    """A vector or a scalar, and its offsets if it was a LoDTensor."""
    flags, lod = (given.data, given.offsets) if isinstance(given, LoDTensor) else (given, None)
    flags = from_list("flags", flags)
    spec = array_spec(f"the {name}", flags)
    if spec.dtype.kind not in kinds and spec.shape != (0,):
        raise BadTypeError(f"the {name} cannot have dtype {spec.dtype}")
    if not all(may_equal(size, 1) for size in spec.shape[1:]):
        raise BadValueError(
            f"the {name} needs one value a row, but has shape {describe(spec.shape)}"
        )
    return flags.reshape(spec.shape[:1]) if spec.ndim else flags, lod


class _Routes:
    """Which rows go to which branch."""

    def __init__(self, index: Array, count: int, rows: Dim | None = None) -> None:
        self._index, self._count = index, count
        self._rows = array_spec("the index", index).shape[0] if rows is None else rows
        self.routes = bind_all(Route(count), index)

    def _of_rows(self, offsets: Any) -> "_Routes":
        return _Routes(bind(SpreadIndex(), self._index, offsets), self._count)

    def split(self, x: Any) -> Sequence[Any]:
        if isinstance(x, LoDTensor):
            parts = self._of_rows(x.offsets).split(x.data), self.split(x.offsets)
            return list(map(LoDTensor.of, *parts))
        return bind_all(SplitRows(), x, *self.routes)

    def merge(self, parts: dict[int, Any]) -> Any:
        """`parts` are by branch. One with no rows may be left out."""
        if isinstance(next(iter(parts.values())), LoDTensor):
            offsets = self.merge({i: part.offsets for i, part in parts.items()})
            data = self._of_rows(offsets).merge({i: part.data for i, part in parts.items()})
            return LoDTensor.of(data, offsets)
        routes = (self.routes[i] for i in parts)
        return bind(MergeRows(self._rows, len(parts)), *parts.values(), *routes)


def _branched(name: str, index: Array, lod: Any, fns: Sequence[Any], xs: tuple[Any, ...]) -> Any:
    for number, fn in enumerate(fns):
        if not callable(fn):
            raise BadTypeError(f"branch {number} must be a function, not {fn!r}")
    if not array_spec(name, index).ndim:
        return one_branch(index, fns, xs)
    leaves, structure = flatten_ragged(xs)
    if lod is not None:
        lod = same_offsets(lod, *(x.offsets for x in leaves if isinstance(x, LoDTensor)))
        leaves = [x.data if isinstance(x, LoDTensor) else x for x in leaves]
    routes = _Routes(index, len(fns), _agreed_rows(name, index, leaves))
    split = zip(*map(routes.split, leaves), strict=True)
    results = _results(fns, [tree.unflatten(structure, row) for row in split], routes.routes)
    first = min(results)
    flat = {
        i: _Result(*flatten_ragged(tree.in_order_of(results[first], y))) for i, y in results.items()
    }
    for number in flat:
        _check_alike(number, flat[number], first, flat[first])
    merged = []
    for place, leaf in enumerate(flat[first].leaves):
        y = None if leaf is None else routes.merge({i: flat[i].leaves[place] for i in flat})
        merged.append(y if lod is None or y is None else LoDTensor.of(y, lod))
    return tree.unflatten(flat[first].structure, merged)


def _agreed_rows(name: str, index: Array, leaves: Sequence[Any]) -> Dim:
    if not leaves:
        raise BadValueError("there is no input whose rows could go through the branches")
    rows: Dim = array_spec(name, index).shape[0]
    for number, x in enumerate(leaves):
        shape, unit = _row_spec(f"input {number}", x).shape, "rows"
        if isinstance(x, LoDTensor):
            shape, unit = (entries_of(x.offsets),), "sequences"
        if not may_equal(shape[0], rows):
            advice = _BY_ROWS if unit == "sequences" else ""
            raise BadValueError(
                f"the {name} has length {describe(rows)}, but input {number} has "
                f"{describe(shape[0])} {unit}{advice}"
            )
        rows = preferred(shape[0], rows)
    return rows


def _row_spec(what: str, value: Any) -> Spec:
    spec = array_spec(what, value.data if isinstance(value, LoDTensor) else value)
    if not spec.ndim:
        raise BadValueError(f"{what} is a scalar, and has no rows. A branch may close over it")
    return spec


def _results(fns: Sequence[Any], inputs: Sequence[Any], routes: Sequence[Any]) -> dict[int, Any]:
    recorder = tracer.get()
    if recorder is None:
        # With no rows at all, only a call can show the results' types.
        taken = [number for number, rows in enumerate(routes) if len(rows)] or [0]
        return {number: fns[number](*inputs[number]) for number in taken}
    results = {}
    for number, (fn, xs, rows) in enumerate(zip(fns, inputs, routes, strict=True)):
        with recorder.branch(fn, rows.spec.shape[0]):
            results[number] = fn(*xs)
    # After all branches, so that none waits for another.
    return {number: tree.map_leaves(leave_branch, y) for number, y in results.items()}


class _Result(NamedTuple):
    leaves: list[Any]
    structure: tree.Structure

    @property
    def outline(self) -> Any:
        """The tree, with a word for each leaf."""

        def word(y: Any) -> str | None:
            if isinstance(y, LoDTensor):
                return f"LoDTensor of depth {depth_of(y.offsets)}"
            return None if y is None else "array"

        return tree.unflatten(self.structure, map(word, self.leaves))


def _check_alike(number: int, ours: _Result, first: int, theirs: _Result) -> None:
    if (ours.structure, ours.outline) != (theirs.structure, theirs.outline):
        raise BadValueError(
            f"branches {first} and {number} return results of different structure: "
            f"{theirs.outline} and {ours.outline}"
        )
    for place, (y, other) in enumerate(zip(ours.leaves, theirs.leaves, strict=True)):
        if y is None:
            continue
        what = f"result {place} of branch {number}"
        spec, wanted = _row_spec(what, y), _row_spec(what, other)
        if spec.dtype != wanted.dtype:
            raise MixedDtypesError(
                f"{what} has dtype {spec.dtype}, but that of branch {first} has {wanted.dtype}"
            )
        if not same_rows(spec, wanted):
            raise BadValueError(
                f"{what} has rows of shape {describe(spec.shape[1:])}, but that of branch {first} "
                f"has {describe(wanted.shape[1:])}"
            )
