"""A safetensors file, written tensor by tensor. The library would hold all of it once more."""

import json
import math
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from oarlock.devices.base.errors import BadTypeError, BadValueError
from oarlock.devices.base.values import Array, on_host
from oarlock.handles.ir.spec import Spec
from oarlock.weights.tensors import CODES, dtype_of


def is_float(dtype: np.dtype[Any]) -> bool:
    return "float" in dtype.name  # NumPy's kinds do not cover those of ml_dtypes


def float_dtype(given: Any) -> np.dtype[Any]:
    """From NumPy's, PyTorch's, or a name."""
    try:
        name = np.dtype(given).name
    except TypeError:
        name = str(given).removeprefix("torch.")
    if name not in CODES or "float" not in name:
        raise BadTypeError(f"dtype must be a float such as np.float16 or 'bfloat16', not {given!r}")
    return dtype_of(CODES[name])


def size_of(spec: Spec) -> int:
    return int(math.prod(spec.shape) * spec.dtype.itemsize)


def file_of(specs: Mapping[str, Spec], arrays: Mapping[str, Array]) -> Iterator[Any]:
    """The file's bytes in blocks, with each array in the dtype of its Spec."""
    keys = sorted(specs, key=lambda key: -specs[key].dtype.itemsize)  # so that all are aligned
    header: dict[str, Any] = {"__metadata__": {"format": "pt"}}
    end = 0
    for key in keys:
        spec, start, end = specs[key], end, end + size_of(specs[key])
        code = CODES[spec.dtype.name]
        header[key] = {"dtype": code, "shape": spec.shape, "data_offsets": [start, end]}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    yield len(text).to_bytes(8, "little") + text
    for key in keys:
        array = _converted(key, on_host(arrays[key]), specs[key].dtype)
        yield np.ascontiguousarray(array).reshape(-1).view(np.uint8).data


def _converted(key: str, array: Array, dtype: np.dtype[Any]) -> Array:
    if array.dtype == dtype:
        return array
    with np.errstate(all="ignore"):
        new = array.astype(dtype)
        if (lost := np.isfinite(array) & ~np.isfinite(new)).any():
            raise BadValueError(f"{key} holds {array[lost][0]}, which {dtype} cannot")
    return new
