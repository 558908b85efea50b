"""Between the pieces and the whole. Gathering and scattering are each other's gradients."""

import functools
import itertools
from collections.abc import Hashable, Sequence
from dataclasses import field
from typing import Any

import numpy as np

from oarlock.devices.base.errors import BadValueError
from oarlock.devices.base.offsets import Offsets
from oarlock.devices.base.values import NUMBERS, Array, SelectedRows, array_module
from oarlock.handles.comm.gather import GatherOpHandle, gather_parts
from oarlock.handles.ir.bind import bind, bind_all
from oarlock.handles.ir.layout import REPLICATED, Partial, Split
from oarlock.handles.ir.op_handle import Emitter, Primitive
from oarlock.handles.ir.sizes import Symbol, symbols
from oarlock.handles.ir.spec import Spec


def in_runs(x: Array, axis: int, runs: int) -> Array:
    """With the runs on an axis of their own, before the part's."""
    return x.reshape(*x.shape[:axis], runs, x.shape[axis] // (runs or 1), *x.shape[axis + 1 :])


def in_one_run(x: Array, axis: int) -> Array:
    return x.reshape(*x.shape[:axis], x.shape[axis] * x.shape[axis + 1], *x.shape[axis + 2 :])


def join_pieces(pieces: list[Any], axis: int, runs: int) -> tuple[Any, list[int]]:
    """The whole, and the size of each piece's part."""
    if isinstance(pieces[0], SelectedRows):
        return gather_parts(*pieces), [len(piece.rows) for piece in pieces]
    parts = [piece.shape[axis] // (runs or 1) for piece in pieces]
    if isinstance(pieces[0], Offsets):
        return Offsets.joined(pieces), parts
    whole = array_module(pieces[0]).concatenate([in_runs(x, axis, runs) for x in pieces], axis + 1)
    return in_one_run(whole, axis), parts


def split_whole(whole: Array, parts: list[int], axis: int) -> list[Array]:
    """Undoes `join_pieces`."""
    whole = in_runs(whole, axis, whole.shape[axis] // (sum(parts) or 1))
    ends = itertools.pairwise(itertools.accumulate(parts, initial=0))
    return [in_one_run(whole[(*[slice(None)] * (axis + 1), slice(*at))], axis) for at in ends]


def combine_pieces(pieces: list[Any], name: str) -> Any:
    """By the ufunc of that name, in the pieces' order."""
    if len(shapes := {getattr(piece, "shape", ()) for piece in pieces}) > 1:
        raise BadValueError(f"the micro-batches' results cannot be combined: shapes {shapes}")
    whole = functools.reduce(getattr(array_module(pieces[0]), name), pieces)
    return type(pieces[0])(whole) if type(pieces[0]) in NUMBERS else whole


class GatherPieces(GatherOpHandle):
    """The join: it runs once, on the list of its input's values in all pieces.

    For a Split it also gives the sizes of the parts. With no layout it gives the list itself.
    """

    layout: Split | Partial | None
    spec: Spec | None = field(repr=False)
    once = crosses = True

    @property
    def label(self) -> str:
        return "Gather"

    @property
    def cse_key(self) -> Hashable:
        return None

    def symbols(self) -> Sequence[Symbol]:
        return symbols(self.layout.runs) if isinstance(self.layout, Split) else ()

    def infer(self, *specs: Spec | None) -> list[Spec | None]:  # type: ignore[override]
        return [self.spec, None] if isinstance(self.layout, Split) else [self.spec]

    def code(self, emit: Emitter, *args: str) -> str:
        if isinstance(self.layout, Split):
            return emit.call(join_pieces, *args, axis=self.layout.axis, runs=self.layout.runs)
        if self.layout is None:
            return args[0]
        return emit.call(combine_pieces, *args, name=self.layout.ufunc.__name__)

    def grads(
        self, wanted: Sequence[bool], gs: Sequence[Array], outs: Sequence[Array], *args: Any
    ) -> list[Array | None]:
        spec = Spec(self.inputs[0].shape, gs[0].dtype)
        if isinstance(self.layout, Split):
            return [bind(Scatter(self.layout, spec), gs[0], outs[1])]
        assert self.layout is not None and self.layout.ufunc is np.add
        return [bind(Scatter(REPLICATED, spec), gs[0])]


class Scatter(Primitive):
    """A piece's share of a value that was computed once: all of it, or its part of a Split.

    For a Split, the second input is the list of the parts' sizes.
    """

    layout: Split | None
    spec: Spec | None = field(repr=False)
    crosses = True

    @property
    def cse_key(self) -> Hashable:
        return None

    def infer(self, *specs: Spec | None) -> Spec | None:
        return self.spec

    def grads(
        self, wanted: Sequence[bool], gs: Sequence[Array], outs: Sequence[Array], *args: Any
    ) -> list[Array | None]:
        gather = GatherPieces(self.layout or Partial(np.add), Spec(args[0].spec.shape, gs[0].dtype))
        return [bind_all(gather, gs[0])[0], *[None] * (len(args) - 1)]


class SplitWhole(Primitive):
    """The half of a Scatter that runs once. It gives a list, with a value of `spec` for each."""

    axis: int
    spec: Spec | None = field(repr=False)
    is_view = True

    def code(self, emit: Emitter, *args: str) -> str:
        return emit.call(split_whole, *args, axis=self.axis)
