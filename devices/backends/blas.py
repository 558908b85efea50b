"""Adding a matrix product into an array in one pass, which BLAS can do and NumPy does not offer.

SciPy offers it, but from a second BLAS with threads of its own. This calls the one that NumPy has.
"""

import ctypes
import importlib
from collections.abc import Callable
from functools import cache

import numpy as np

from oarlock.devices.base.values import Array

# In NumPy's wheels, and in its other builds with 64-bit sizes.
_NAMES = ("scipy_cblas_{}gemm64_", "cblas_{}gemm64_")
_TYPES = {"f": ("s", ctypes.c_float), "d": ("d", ctypes.c_double)}
_ROW_MAJOR, _AS_IT_IS, _TRANSPOSED = 101, 111, 112  # from cblas.h


@cache
def _gemm(char: str) -> Callable[..., None] | None:
    letter, real = _TYPES[char]
    try:
        library = ctypes.CDLL(importlib.import_module("numpy._core._multiarray_umath").__file__)
    except (ImportError, AttributeError, OSError):
        return None
    for name in _NAMES:
        if (function := getattr(library, name.format(letter), None)) is not None:
            size, matrix = ctypes.c_int64, (ctypes.c_void_p, ctypes.c_int64)
            shape = (*[ctypes.c_int] * 3, size, size, size)
            function.argtypes = (*shape, real, *matrix, *matrix, real, *matrix)
            function.restype = None
            return function  # type: ignore[no-any-return]
    return None


def _layout(x: Array) -> tuple[int, int] | None:
    """How BLAS is to read a matrix, and how far apart its lines lie."""
    flags = x.flags
    if flags.c_contiguous and flags.aligned:
        return _AS_IT_IS, x.shape[1]
    return (_TRANSPOSED, x.shape[0]) if flags.f_contiguous and flags.aligned else None


def add_product(total: Array, a: Array, b: Array) -> None:
    """`total += a @ b`, for matrices of float32 or float64 that do not overlap `total`.

    Unlike NumPy, it does not warn of an overflow. The step's check for finite gradients finds that.
    """
    if not total.flags.c_contiguous:
        total, a, b = total.T, b.T, a.T
    (rows, inner), columns = a.shape, b.shape[1]
    fits = total.shape == (rows, columns) and len(b) == inner and total.dtype == a.dtype == b.dtype
    gemm, left, right = _gemm(total.dtype.char), _layout(a), _layout(b)
    if not (gemm and fits and a.size and b.size and left and right and total.flags.carray):
        np.add(total, a @ b, out=total)
        return
    operands = a.ctypes.data, left[1], b.ctypes.data, right[1]
    gemm(
        _ROW_MAJOR,
        left[0],
        right[0],
        rows,
        columns,
        inner,
        1,
        *operands,
        1,
        total.ctypes.data,
        columns,
    )
