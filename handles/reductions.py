"""Ops that work along axes: reductions, running totals and orderings."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from oarlock.devices.errors import BadValueError
from oarlock.devices.values import Array, array_module
from oarlock.handles.op_handle import Crossing, Emitter, Primitive
from oarlock.handles.sizes import describe, hint, same, symbols
from oarlock.handles.spec import Spec

_CROSSINGS = {
    "sum": Crossing.SUM,
    "max": Crossing.MAX,
    "any": Crossing.MAX,
    "min": Crossing.MIN,
    "all": Crossing.MIN,
}


def _result_dtype(method: str, x: Spec, dtype: np.dtype[Any] | None) -> np.dtype[Any]:
    options = {} if dtype is None else {"dtype": dtype}
    result: np.dtype[Any] = getattr(np.ones((1, 1), x.dtype), method)(axis=0, **options).dtype
    return result


def extreme_of_selection(x: Array, method: str, axis: Any, keepdims: bool = False) -> Array:
    """A mask may select nothing from one micro-batch, which must then lose to all the others."""
    if not x.size:
        limits = np.iinfo(x.dtype) if x.dtype.kind in "iu" else None
        low, high = (
            (limits.min, limits.max) if limits else (0 if x.dtype == bool else -np.inf, np.inf)
        )
        shape = [1 if i in np.atleast_1d(axis) else size for i, size in enumerate(x.shape)]
        x = array_module(x).full(shape, low if method == "max" else high, x.dtype)
    return getattr(x, method)(axis=axis, keepdims=keepdims)


@dataclass(eq=False, repr=False)
class Reduce(Primitive):
    """The array method sum, prod, max, min, any or all; or, over one axis, argmax or argmin."""

    method: str
    axes: tuple[int, ...]
    keepdims: bool
    dtype: np.dtype[Any] | None = None
    fresh = True

    def __post_init__(self) -> None:
        self.adds = (0,) if self.method == "sum" else ()

    @property
    def label(self) -> str:
        return self.method

    @property
    def combines_by(self) -> Crossing:
        return _CROSSINGS.get(self.method, Crossing.MIX)

    def infer(self, *specs: Spec) -> Spec:
        (x,) = specs
        if self.method.endswith(("max", "min")):
            for axis in self.axes:
                if hint(x.shape[axis]) is not None and same(x.shape[axis], 0):
                    raise BadValueError(
                        f"{self.method} over the empty axis {axis} of shape {describe(x.shape)}"
                    )
        kept = [axis for axis in range(x.ndim) if self.keepdims or axis not in self.axes]
        shape = [1 if axis in self.axes else x.shape[axis] for axis in kept]
        return Spec(shape, _result_dtype(self.method, x, self.dtype))

    def code(self, emit: Emitter, *args: str) -> str:
        options: dict[str, Any] = {"axis": self.axes[0] if len(self.axes) == 1 else self.axes}
        if self.keepdims:
            options["keepdims"] = True
        if self.dtype is not None:
            options["dtype"] = self.dtype
        spec = self.inputs[0].spec
        selected = [s for axis in self.axes for s in symbols(spec and spec.shape[axis]) if s.batch]
        if self.method in ("max", "min") and any(symbol.hint is None for symbol in selected):
            return emit.call(extreme_of_selection, *args, method=self.method, **options)
        return emit.call(f"{args[0]}.{self.method}", **options)

    def crossing(self, *specs: Spec) -> Crossing | None:
        return self.combines_by if set(specs[0].batch_axes) & set(self.axes) else None

    def grad(self, index: int, g: Array, out: Array, *args: Any) -> Array:
        (x,) = args
        if not self.keepdims and len(self.axes) < x.ndim:
            g, out = np.expand_dims(g, self.axes), np.expand_dims(out, self.axes)
        if self.method == "sum":
            return np.broadcast_to(g, x.shape)
        if self.method == "prod":
            return g * self._product_of_the_others(x)
        winners = (x == out).astype(g.dtype)
        return winners * (g / winners.sum(self.axes, keepdims=True))

    def _product_of_the_others(self, x: Array) -> Array:
        is_zero = x == 0
        nonzero = np.where(is_zero, 1, x)
        other_zeros = is_zero.sum(self.axes, keepdims=True) - is_zero
        return np.where(other_zeros == 0, nonzero.prod(self.axes, keepdims=True) / nonzero, 0)


@dataclass(eq=False, repr=False)
class Scan(Primitive):
    """cumsum, cumprod or argsort along one axis."""

    method: str
    axis: int
    dtype: np.dtype[Any] | None = None
    fresh = True

    def __post_init__(self) -> None:
        self.adds = (0,) if self.method == "cumsum" else ()

    @property
    def label(self) -> str:
        return self.method

    def infer(self, *specs: Spec) -> Spec:
        return Spec(specs[0].shape, _result_dtype(self.method, specs[0], self.dtype))

    def code(self, emit: Emitter, *args: str) -> str:
        if self.method == "argsort":
            return emit.call("xp.argsort", *args, axis=self.axis, kind="stable")
        return emit.call(f"xp.{self.method}", *args, axis=self.axis, dtype=self.dtype)

    def crossing(self, *specs: Spec) -> Crossing | None:
        return Crossing.MIX if self.axis in specs[0].batch_axes else None

    def grad(self, index: int, g: Array, out: Array, *args: Any) -> Array | None:
        if self.method != "cumsum":
            return super().grad(index, g, out, *args)
        return np.flip(np.cumsum(np.flip(g, self.axis), self.axis), self.axis)


@dataclass(eq=False, repr=False)
class SearchSorted(Primitive):
    """Inputs: a sorted vector, and the values whose places in it are wanted."""

    side: str
    fresh = True

    def infer(self, *specs: Spec) -> Spec:
        if specs[0].ndim != 1 or self.side not in ("left", "right"):
            raise BadValueError(
                f"searchsorted takes a vector and a side, left or right; "
                f"not shape {describe(specs[0].shape)} and {self.side!r}"
            )
        return Spec(specs[1].shape, np.intp)

    def code(self, emit: Emitter, *args: str) -> str:
        return emit.call("xp.searchsorted", *args, side=self.side)

    def crossing(self, *specs: Spec) -> Crossing | None:
        return Crossing.MIX if specs[0].batch_axes else None
