"""The methods and attributes of arrays."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from oarlock.graph.numpy_api.common import array, cast
from oarlock.graph.numpy_api.dispatch import call
from oarlock.graph.tracing.traced import ATTRIBUTES, Traced
from oarlock.handles.ops.creation import arange

_LIKE_THEIR_FUNCTIONS = (
    *(np.all, np.any, np.argmax, np.argmin, np.argpartition, np.argsort, np.choose, np.clip),
    *(np.cumprod, np.cumsum, np.diagonal, np.dot, np.max, np.mean, np.min, np.nonzero, np.prod),
    *(np.put, np.ravel, np.repeat, np.round, np.searchsorted, np.squeeze, np.std, np.sum),
    *(np.swapaxes, np.take, np.trace, np.var),
)


def _astype(
    x: Any,
    dtype: Any,
    order: str = "K",
    casting: Any = "unsafe",
    subok: bool = True,
    copy: bool = True,
) -> Any:
    if not np.can_cast(x.dtype, dtype, casting):
        raise TypeError(f"cannot cast {x.dtype} to {np.dtype(dtype)} with casting={casting!r}")
    return cast(x, dtype).copy() if copy else cast(x, dtype)


def _reshape(x: Any, *shape: Any, **options: Any) -> Any:
    return call(np.reshape, x, shape[0] if len(shape) == 1 else shape, **options)


def _transpose(x: Any, *axes: Any) -> Any:
    return call(np.transpose, x, axes[0] if len(axes) == 1 else axes or None)


def _conjugate(x: Any) -> Any:
    return np.conjugate(x) if x.dtype.kind == "c" else x


def _in_place(function: Any, x: Traced, *args: Any, **options: Any) -> None:
    x.overwrite(call(function, x, *args, **options))


class _Namespace:
    """NumPy, but the arrays that it makes are traced, so that they can be written to."""

    def __init__(self, like: Traced) -> None:
        self._like = like

    def __getattr__(self, name: str) -> Any:
        found = getattr(np, name)
        is_maker = name in ("array", "asarray", "empty", "eye", "full", "ones", "zeros")
        return partial(found, like=self._like) if is_maker else found

    def arange(self, *args: Any, dtype: Any = None, device: Any = None, **options: Any) -> Any:
        if len(args) == 1 and not options and isinstance(args[0], int):
            return cast(arange(args[0]), dtype)
        return np.arange(*args, dtype=dtype, device=device, like=self._like, **options)


_METHODS: dict[str, Callable[..., Any]] = {
    **{function.__name__: partial(call, function) for function in _LIKE_THEIR_FUNCTIONS},
    "astype": _astype,
    "compress": lambda x, condition, axis=None: call(np.compress, condition, x, axis),
    "conj": _conjugate,
    "conjugate": _conjugate,
    "fill": lambda x, value: x.__setitem__(..., value),
    "flatten": lambda x, order="C": x.ravel(order).copy(),
    "partition": partial(_in_place, np.partition),
    "reshape": _reshape,
    "sort": partial(_in_place, np.sort),
    "to_device": lambda x, device, stream=None: x,
    "transpose": _transpose,
}

ATTRIBUTES.update({name: partial(partial, method) for name, method in _METHODS.items()})
ATTRIBUTES.update(
    T=np.transpose,
    mT=np.matrix_transpose,
    real=np.real,
    imag=np.imag,
    device=lambda x: "cpu",
    itemsize=lambda x: x.dtype.itemsize,
    nbytes=lambda x: x.size * x.dtype.itemsize,
    __array_namespace__=lambda x: _Namespace(array(x)),
)
