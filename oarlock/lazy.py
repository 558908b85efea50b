"""Parameters that are made where they will live, so that a model need not fit in the driver."""

import inspect
import math
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from copy import deepcopy
from dataclasses import dataclass, replace
from operator import itemgetter, methodcaller
from typing import Any

import numpy as np

from oarlock.devices.base.errors import BadTypeError, BadValueError, TraceValueError
from oarlock.devices.base.values import Array, as_array, on_host
from oarlock.handles.ir.spec import Spec


class Lazy:
    """A parameter that its device builds by calling `make()`, or `make(shape, dtype)`.

    It is built once, and copied to any other device that needs it. `np.asarray` builds it here.
    Indexing, transposing, reshaping and `astype` build nothing, and give another Lazy.
    """

    def __init__(self, shape: Any, dtype: Any, make: Callable[..., Any]) -> None:
        self.spec = Spec(shape, dtype)
        self.shape: tuple[int, ...] = self.spec.shape
        self.dtype, self.ndim = self.spec.dtype, self.spec.ndim
        if None in self.shape:
            raise BadValueError(f"a Lazy needs every size of its shape, not {shape!r}")
        if not callable(make):
            raise BadTypeError(f"a Lazy's make must be a function, not {make!r}")
        self.size = math.prod(self.shape)
        self.make = make

    def __array__(self, dtype: Any = None, copy: Any = None) -> Array:
        # A copy, since it will be trained in place, and `make` may have given what it keeps.
        with self._lent() as array:
            return np.array(array, self.dtype, order="C").astype(dtype or self.dtype, copy=False)

    def _lent(self) -> AbstractContextManager[Array]:
        if isinstance(self.make, Lender):
            return self.make.lent()
        made = self.make(*(self.shape, self.dtype)[: _arguments_needed(self.make)])
        array = on_host(as_array(made))
        fits = array.dtype == self.dtype or np.can_cast(array.dtype, self.dtype, "same_kind")
        if array.shape != self.shape or not fits:
            raise BadValueError(
                f"a Lazy declares {self.spec}, but its make gave {Spec(array.shape, array.dtype)}"
            )
        return nullcontext(array)

    @property
    def _view(self) -> "_View":
        return self.make if isinstance(self.make, _View) else _View(self, (), (self.dtype,))

    @property
    def origin(self) -> "Lazy":
        """The Lazy that this is a view of, or itself."""
        return self._view.origin

    def astype(self, dtype: Any) -> "Lazy":
        view = self._view
        return Lazy(self.shape, dtype, replace(view, dtypes=(*view.dtypes, np.dtype(dtype))))

    def _rearranged(self, step: Callable[[Array], Array]) -> "Lazy":
        try:
            shape = step(np.empty(self.shape, [])).shape  # whose elements take no memory
        except (IndexError, TypeError, ValueError) as error:
            raise TraceValueError(f"{self}: {error}") from None
        view = self._view
        return Lazy(shape, self.dtype, replace(view, steps=(*view.steps, deepcopy(step))))

    def __getitem__(self, index: Any) -> "Lazy":
        return self._rearranged(itemgetter(index))

    def transpose(self, *axes: Any) -> "Lazy":
        return self._rearranged(methodcaller("transpose", *axes))

    def swapaxes(self, first: int, second: int) -> "Lazy":
        return self._rearranged(methodcaller("swapaxes", first, second))

    def reshape(self, *shape: Any, order: str = "C") -> "Lazy":
        return self._rearranged(methodcaller("reshape", *shape, order=order))

    @property
    def T(self) -> "Lazy":
        return self.transpose()

    @property
    def mT(self) -> "Lazy":
        return self.swapaxes(-1, -2)

    def __len__(self) -> int:
        return len(np.empty(self.shape, []))

    def __bool__(self) -> bool:
        return True

    def __repr__(self) -> str:
        return f"Lazy({self.spec})"


class Lender:
    """A `make` that can show its array without a copy, so that a part costs only that part."""

    def lent(self) -> AbstractContextManager[Array]:
        """The array may be read within the block."""
        raise NotImplementedError

    def __call__(self) -> Array:
        with self.lent() as array:
            return np.array(array)


@dataclass(frozen=True)
class _View(Lender):
    origin: Lazy
    steps: tuple[Callable[[Array], Array], ...]
    dtypes: tuple[np.dtype[Any], ...]  # converted to last, when the fewest elements are left

    @contextmanager
    def lent(self) -> Iterator[Array]:
        with self.origin._lent() as array:
            for step in self.steps:
                array = np.asarray(step(array), array.dtype)
            for dtype in self.dtypes:
                array = array.astype(dtype, copy=False)
            yield array


def _arguments_needed(make: Callable[..., Any]) -> int:
    with suppress(ValueError):  # it has no signature
        formal = inspect.signature(make).parameters.values()
        return sum(p.default is p.empty and p.kind <= p.POSITIONAL_OR_KEYWORD for p in formal)
    return 0
