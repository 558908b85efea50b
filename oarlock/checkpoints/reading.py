"""The values in a checkpoint's files. Each tensor can be read and checked by itself."""

import hashlib
import json
import math
import weakref
import zlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from oarlock.checkpoints import manifest
from oarlock.checkpoints.folder import Folder
from oarlock.checkpoints.shards import HEADER, Json, checked_stamp
from oarlock.devices.base.errors import CheckpointError, whole_number
from oarlock.devices.base.offsets import Offsets
from oarlock.devices.base.values import Array, SelectedRows
from oarlock.lazy import Lazy
from oarlock.weights.tensors import CODES

_BLOCK_BYTES = 1 << 23
_CONTAINERS: dict[str, Any] = {"list": list, "tuple": tuple, "dict": dict}


class Stash(dict[tuple[str, str], Array]):
    """The tensors of one load that a process has read ahead, by file and key."""


STASHES: weakref.WeakValueDictionary[str, Stash] = weakref.WeakValueDictionary()  # by load


@dataclass(frozen=True)
class StoredTensor:
    """The `make` of a Lazy."""

    load: str
    folder: Folder
    file: str
    key: str
    span: range  # of its bytes
    crc32: int | None  # unless the whole file has been checked
    dtype: np.dtype[Any]
    shape: tuple[int, ...]

    def __call__(self) -> Array:
        array = STASHES.get(self.load, Stash()).pop((self.file, self.key), None)
        return self.read() if array is None else array

    def read(self) -> Array:
        data, end = np.empty(len(self.span), np.uint8), 0
        for block in self.blocks():
            start, end = end, end + len(block)
            data[start:end] = np.frombuffer(block, np.uint8)
        return self.typed(data)

    def typed(self, data: Array) -> Array:
        return data.view(self.dtype).reshape(self.shape)

    def blocks(self) -> Iterator[bytes]:
        """It raises at the end if they are damaged."""
        crc32 = 0
        for block in _blocks(self.folder, self.file, self.span):
            crc32 = zlib.crc32(block, crc32)
            yield block
        if self.crc32 not in (None, crc32):
            raise _damaged(self.folder, self.file)


class ShardReader:
    """It checks all that it gives, and all else but the bytes of what it gives as a Lazy."""

    def __init__(self, folder: Folder, files: Mapping[str, Json], holds_files: bool) -> None:
        """With `holds_files` each is read in one request."""
        self._folder, self._files, self._load = folder, files, manifest.new_token()
        for name, facts in files.items():
            checked_stamp(folder, name, facts)
        self._data = {name: folder.read(name) for name in files if holds_files}
        self._headers = {name: self._header(name) for name in files}

    def _header(self, name: str) -> dict[str, tuple[str, range]]:
        """Each tensor's dtype, as safetensors names it, and its bytes."""
        facts, data = self._files[name], self._data.get(name)
        size, digest = facts["bytes"], hashlib.sha256()

        def read(span: range) -> Iterator[bytes]:
            return (
                iter([data[span.start : span.stop]]) if data else _blocks(self._folder, name, span)
            )

        if data or "crc32" not in facts:
            for block in read(range(size)):
                digest.update(block)
            if digest.hexdigest() != facts["sha256"]:
                raise _damaged(self._folder, name)
        length = b"".join(read(range(min(size, 8))))
        start = 8 + int.from_bytes(length, "little")
        text = b"".join(read(range(8, start))) if start <= size else b""
        if "crc32" in facts and zlib.crc32(length + text) != facts["crc32"][HEADER]:
            raise _damaged(self._folder, name)
        try:
            found = {
                key: (x["dtype"], range(*(start + offset for offset in x["data_offsets"])))
                for key, x in json.loads(text).items()
                if key != HEADER
            }
            spans = sorted((span.start, span.stop, span.step) for _, span in found.values())
            edges = [start, *(stop for _, stop, _ in spans)]
            if [*(at for at, stop, step in spans if at <= stop and step == 1), size] != edges:
                raise ValueError("its tensors do not fill it")
        except (AttributeError, KeyError, RecursionError, TypeError, ValueError) as error:
            problem = f"is no safetensors file: {error!r:.200}"
            raise CheckpointError(self._folder.path_of(name), problem) from error
        return found

    def _stored(self, stored: Json) -> StoredTensor:
        file, key, dtype = stored["file"], stored["key"], np.dtype(stored["dtype"])
        # Each only once, or a short manifest could ask for any amount of memory.
        code, span = self._headers[file].pop(key)
        shape = tuple(whole_number("a size", size, 0) for size in stored["shape"])
        is_alike = code == "U8" or (dtype.isnative and code == CODES.get(dtype.name))
        if dtype.hasobject or not is_alike or len(span) != math.prod(shape) * dtype.itemsize:
            raise ValueError(f"{key!r} is {len(span)} bytes of {code}, and not {dtype} {shape}")
        crc32 = self._files[file]["crc32"][key] if "crc32" in self._files[file] else None
        return StoredTensor(self._load, self._folder, file, key, span, crc32, dtype, shape)

    def lazy(self, stored: Json) -> Lazy:
        tensor = self._stored(stored)
        return Lazy(tensor.shape, tensor.dtype, tensor)

    def tensor(self, stored: Json) -> Array:
        tensor = self._stored(stored)
        if (data := self._data.get(tensor.file)) is None:
            return tensor.read()
        return tensor.typed(
            np.frombuffer(data, np.uint8, len(tensor.span), tensor.span.start).copy()
        )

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


def _blocks(folder: Folder, name: str, span: range) -> Iterator[bytes]:
    for start in span[::_BLOCK_BYTES]:
        own = range(start, min(start + _BLOCK_BYTES, span.stop))
        if len(block := folder.read(name, own)) != len(own):
            raise _damaged(folder, name)
        yield block


def _damaged(folder: Folder, name: str) -> CheckpointError:
    return CheckpointError(folder.path_of(name), "is damaged: its checksum is wrong")
