"""Values as tensors in safetensors files, and the JSON that says where each one lies."""

import hashlib
import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from oarlock.checkpoints.folder import Folder
from oarlock.devices.base.errors import CheckpointError, whole_number
from oarlock.devices.base.offsets import Offsets
from oarlock.devices.base.values import NUMBERS, Array, SelectedRows, is_array, on_host
from oarlock.graph.codegen.names import Namer
from oarlock.lazy import Lazy
from oarlock.weights.tensors import read_tensor, tensors_in

Json = dict[str, Any]

_FILE_BYTES = 1 << 28  # writing a file takes as much memory again
_NATIVE = {np.dtype(code) for code in "?bhilBHILefd"}  # any other is stored as its bytes
_CONTAINERS: dict[str, Any] = {"list": list, "tuple": tuple, "dict": dict}


class ShardWriter:
    """Writes one process's files. `files` describes them once it has been flushed."""

    def __init__(self, folder: Folder, prefix: str) -> None:
        self._folder, self._prefix = folder, prefix
        self.files: dict[str, Json] = {}
        self._tensors: dict[str, Array] = {}
        self._bytes = 0
        self._namer = Namer(["__metadata__"])

    @property
    def _file(self) -> str:
        return f"{self._prefix}-{len(self.files)}.safetensors"

    def value(self, key: str, value: Any) -> Json:
        if is_array(value) or type(value) is Lazy:
            return {"kind": "array", "tensor": self.tensor(key, value)}
        if isinstance(value, np.generic) or type(value) in NUMBERS:
            kind = "scalar" if isinstance(value, np.generic) else "number"
            return {"kind": kind, "tensor": self.tensor(key, value)}
        if isinstance(value, SelectedRows):
            rows, tensor = self.tensor(f"{key}@rows", value.rows), self.tensor(key, value.value)
            return {"kind": "rows", "tensor": tensor, "rows": rows, "height": value.height}
        if isinstance(value, Offsets):
            levels = [self.tensor(f"{key}@{n}", level) for n, level in enumerate(value.levels)]
            return {"kind": "offsets", "levels": levels, "rows": value.rows}
        if value is None or type(value) is str:
            return {"kind": "json", "value": value}
        if type(value) in (list, tuple):  # an opaque op's result
            items = [self.value(f"{key}.{n}", item) for n, item in enumerate(value)]
            return {"kind": type(value).__name__, "items": items}
        if type(value) is dict:
            pairs = [self.value(f"{key}.{n}", pair) for n, pair in enumerate(value.items())]
            return {"kind": "dict", "items": pairs}
        raise self._refusal(key, f"a {type(value).__name__}")

    def tensor(self, key: str, array: Array) -> Json:
        array = np.asarray(on_host(array), order="C")  # safetensors ignores strides
        dtype, shape = array.dtype, list(array.shape)
        if dtype.hasobject or dtype.names:
            raise self._refusal(key, f"of dtype {dtype}")
        if self._bytes + array.nbytes > _FILE_BYTES:
            self.flush()
        key = self._namer.unique(key)
        self._tensors[key] = array if dtype in _NATIVE else array.reshape(-1).view(np.uint8)
        self._bytes += array.nbytes
        return {"file": self._file, "key": key, "dtype": str(dtype), "shape": shape}

    def _refusal(self, key: str, what: str) -> CheckpointError:
        allowed = "numbers, text, arrays of them, and plain lists, tuples and dicts of those"
        problem = f"{key!r} is {what}, but a checkpoint holds only {allowed}"
        return CheckpointError(self._folder.url, problem)

    def flush(self) -> None:
        from safetensors.numpy import save

        if self._tensors:
            data = save(self._tensors)
            self._folder.write(self._file, data)
            self.files[self._file] = {"bytes": len(data), "sha256": _digest(data)}
        self._tensors, self._bytes = {}, 0


class ShardReader:
    """Reads a file when a tensor of it is first wanted."""

    def __init__(self, folder: Folder, files: Mapping[str, Json]) -> None:
        self._folder, self._files = folder, files
        self._tensors: dict[str, dict[str, Array]] = {}
        self._late: defaultdict[str, list[tuple[str, Lazy]]] = defaultdict(list)  # by file

    def check_the_rest(self) -> None:
        """Without holding them."""
        for name in self._files.keys() - self._tensors.keys():
            check_size(self._folder, name, self._files[name])
            _check_digest(self._folder, name, self._files[name], self._folder.sha256(name))
        for name, tensors in self._late.items() if self._folder.is_local else ():
            header = tensors_in(Path(self._folder.path_of(name)))
            for key, tensor in tensors:
                _check_type(key, header[key], tensor.shape, tensor.dtype)

    def lazy(self, stored: Json) -> Lazy:
        make = _LateTensor(self._folder, self._files[stored["file"]], stored)
        tensor = Lazy(stored["shape"], stored["dtype"], make)
        self._late[stored["file"]].append((stored["key"], tensor))
        return tensor

    def value(self, stored: Json) -> Any:
        match stored["kind"]:
            case "array":
                return self.tensor(stored["tensor"])
            case "scalar":
                return self.tensor(stored["tensor"])[()]
            case "number":
                return self.tensor(stored["tensor"]).item()
            case "rows":
                rows, value = self.tensor(stored["rows"]), self.tensor(stored["tensor"])
                return SelectedRows(rows, value, stored["height"])
            case "offsets":
                rows = whole_number("rows", stored["rows"], 0)
                return Offsets.checked([*map(self.tensor, stored["levels"])], rows)
            case "json":
                return stored["value"]
            case "list" | "tuple" | "dict" as kind:
                return _CONTAINERS[kind](map(self.value, stored["items"]))
        raise ValueError(f"no value is of the kind {stored['kind']!r}")

    def tensor(self, stored: Json) -> Array:
        if (name := stored["file"]) not in self._tensors:
            self._tensors[name] = _read(self._folder, name, self._files[name])
        # Each only once, or a short manifest could ask for any amount of memory.
        return _typed(self._tensors[name].pop(stored["key"]), stored)


@dataclass(frozen=True)
class _LateTensor:
    folder: Folder
    facts: Json
    stored: Json

    def __call__(self) -> Array:
        name, key = self.stored["file"], self.stored["key"]
        if not self.folder.is_local:
            return _typed(_read(self.folder, name, self.facts)[key], self.stored)
        check_size(self.folder, name, self.facts)
        return _typed(read_tensor(self.folder.path_of(name), key), self.stored)


def _typed(array: Array, stored: Json) -> Array:
    dtype = np.dtype(stored["dtype"])
    _check_type(stored["key"], array, stored["shape"], dtype)
    return array.reshape(-1).view(dtype).reshape(stored["shape"])


def _check_type(key: str, found: Array, shape: Sequence[int], dtype: np.dtype[Any]) -> None:
    size = math.prod(whole_number("a size", size, 0) for size in shape)
    is_as_long = found.size * found.dtype.itemsize == size * dtype.itemsize
    if found.dtype not in (dtype, np.uint8) or not is_as_long:
        raise ValueError(f"{key!r} is {found.dtype} {found.shape}, and not {dtype} {shape}")


def _check_digest(folder: Folder, name: str, facts: Json, digest: str) -> None:
    if digest != facts["sha256"]:
        raise CheckpointError(folder.path_of(name), "is damaged: its checksum is wrong")


def check_size(folder: Folder, name: str, facts: Json) -> None:
    size = folder.size(name)
    if size != facts["bytes"]:
        problem = "is missing" if size is None else f"has {size} bytes, and not {facts['bytes']}"
        raise CheckpointError(folder.path_of(name), problem)


def _read(folder: Folder, name: str, facts: Json) -> dict[str, Array]:
    from safetensors import SafetensorError
    from safetensors.numpy import load

    check_size(folder, name, facts)
    data = folder.read(name)
    _check_digest(folder, name, facts, _digest(data))
    try:
        return load(data)
    except SafetensorError as error:
        raise CheckpointError(folder.path_of(name), f"is no safetensors file: {error}") from error


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()
