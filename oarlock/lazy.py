"""Parameters that are made where they will live, so that a model need not fit in the driver."""

import importlib
import inspect
import math
import os
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from oarlock.devices.base.errors import BadTypeError, BadValueError
from oarlock.devices.base.values import Array, as_array, on_host
from oarlock.handles.ir.spec import Spec

_DTYPES = {"BOOL": "bool", "BF16": "bfloat16", "C64": "complex64"}
_DTYPES |= {
    f"{kind[0].upper()}{bits}": f"{kind}{bits}"
    for kind in ("float", "int", "uint")
    for bits in (8, 16, 32, 64)
    if (kind, bits) != ("float", 8)
}


class Lazy:
    """A parameter that its device builds by calling `make()`, or `make(shape, dtype)`.

    It is built once, and copied to any other device that needs it. `np.asarray` builds it here.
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
        made = self.make(*(self.shape, self.dtype)[: _arguments_needed(self.make)])
        array = on_host(as_array(made))
        fits = array.dtype == self.dtype or np.can_cast(array.dtype, self.dtype, "same_kind")
        if array.shape != self.shape or not fits:
            raise BadValueError(
                f"a Lazy declares {self.spec}, but its make gave {Spec(array.shape, array.dtype)}"
            )
        # A copy, since it will be trained in place, and `make` may have given what it keeps.
        return np.array(array, self.dtype, order="C").astype(dtype or self.dtype, copy=False)

    def astype(self, dtype: Any) -> "Lazy":
        return Lazy(self.shape, dtype, partial(np.asarray, self, np.dtype(dtype)))

    def __repr__(self) -> str:
        return f"Lazy({self.spec})"


def _arguments_needed(make: Callable[..., Any]) -> int:
    with suppress(ValueError):  # it has no signature
        formal = inspect.signature(make).parameters.values()
        return sum(p.default is p.empty and p.kind <= p.POSITIONAL_OR_KEYWORD for p in formal)
    return 0


def open_safetensors(path: str | os.PathLike[str]) -> dict[str, Lazy]:
    """A Lazy for each tensor of a file, or of a folder's files. The devices must see that path."""
    from safetensors import SafetensorError, safe_open

    place = Path(path).expanduser().absolute()
    files = sorted(place.glob("*.safetensors")) if place.is_dir() else [place]
    if not files or not files[0].exists():
        raise BadValueError(f"there is no safetensors file at {place}")
    tensors: dict[str, Lazy] = {}
    for file in map(str, files):
        try:
            with safe_open(file, "np") as opened:
                parts = {key: opened.get_slice(key) for key in opened.keys()}  # noqa: SIM118
                types = {key: (part.get_shape(), part.get_dtype()) for key, part in parts.items()}
        except (OSError, SafetensorError) as error:
            raise BadValueError(f"{file} cannot be read as safetensors: {error}") from error
        for key, (shape, code) in types.items():
            if key in tensors:
                raise BadValueError(f"two files in {place} have the tensor {key!r}")
            tensors[key] = Lazy(shape, _dtype_of(code), partial(read_tensor, file, key))
    return tensors


def read_tensor(file: str, key: str) -> Array:
    from safetensors import safe_open

    with safe_open(file, "np") as opened:
        _dtype_of(opened.get_slice(key).get_dtype())  # which may import what defines it
        return opened.get_tensor(key)


def _dtype_of(code: str) -> np.dtype[Any]:
    if code not in _DTYPES:
        raise BadTypeError(f"NumPy has no dtype for safetensors' {code}")
    try:
        if code == "BF16":
            importlib.import_module("ml_dtypes")
    except ImportError:
        raise BadTypeError("tensors in bfloat16 need the package ml_dtypes") from None
    return np.dtype(_DTYPES[code])
