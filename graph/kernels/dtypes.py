"""The dtypes that kernels take."""

from functools import cache
from typing import Any

import numpy as np

DType = np.dtype[Any]

NARROW = ("float16", "bfloat16")  # stored in two bytes, and computed in float32
KINDS = {
    "bool": "b",
    **dict.fromkeys((*NARROW, "float32", "float64"), "f"),
    **{f"int{bits}": "i" for bits in (8, 16, 32, 64)},
    **{f"uint{bits}": "u" for bits in (8, 16, 32, 64)},
}


@cache  # since NumPy takes microseconds to name a dtype
def kind_of(dtype: DType) -> str | None:
    """As NumPy's, though "f" for bfloat16 too. None if no kernel takes it."""
    return KINDS.get(dtype.name) if dtype.isnative else None


@cache
def is_narrow(dtype: DType) -> bool:
    return dtype.name in NARROW


def computed(dtype: DType) -> DType:
    return np.dtype(np.float32) if is_narrow(dtype) else dtype


def converts(old: DType, new: DType) -> bool:
    """Neither C nor LLVM says which integer a NaN or a large float becomes."""
    kinds = kind_of(old), kind_of(new)
    return None not in kinds and kinds not in (("f", "i"), ("f", "u"))


def scalar_of(number: Any, dtype: DType) -> Any:
    """A Python number as NumPy would convert it, in the dtype that is computed with. Or None."""
    try:
        with np.errstate(over="ignore"):
            scalar = dtype.type(number)
    except (OverflowError, TypeError):
        return None
    return np.float32(scalar) if is_narrow(dtype) else scalar
