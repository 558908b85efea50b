"""The tensors of one safetensors file, which are read later, and only from the same file."""

import hashlib
import json
import mmap
import os
import socket
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from oarlock.devices.base.errors import BadTypeError, BadValueError
from oarlock.devices.base.values import Array, foreign_dtype
from oarlock.handles.ir.spec import Spec
from oarlock.lazy import Lazy, Lender

_DTYPES = {"BOOL": "bool", "C64": "complex64"} | {
    f"{kind[0].upper()}{bits}": f"{kind}{bits}"
    for kind in ("float", "int", "uint")
    for bits in (8, 16, 32, 64)
    if (kind, bits) != ("float", 8)
}
_ML_DTYPES = {
    "BF16": "bfloat16",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E4M3FNUZ": "float8_e4m3fnuz",
    "F8_E5M2": "float8_e5m2",
    "F8_E5M2FNUZ": "float8_e5m2fnuz",
    "F8_E8M0": "float8_e8m0fnu",
}
CODES = {name: code for code, name in (_DTYPES | _ML_DTYPES).items()}
_SAMPLE_BYTES = 1024


class _Version(NamedTuple):
    """A file as one machine saw it at one moment."""

    machine: str
    seen: int
    size: int
    modified: int
    changed: int

    @classmethod
    def of(cls, file: BinaryIO) -> "_Version":
        facts, machine = os.fstat(file.fileno()), socket.gethostname()
        return cls(machine, time.time_ns(), facts.st_size, facts.st_mtime_ns, facts.st_ctime_ns)

    def is_still(self, opened: "_Version") -> bool:
        if self.machine == opened.machine:
            return self._replace(seen=opened.seen) == opened
        # Another node may have a copy of its own, with other times, if that was there already.
        is_old = self.modified == opened.modified or self.changed <= opened.seen
        return self.size == opened.size and is_old


@dataclass(frozen=True)
class _StoredTensor(Lender):
    path: Path
    version: _Version
    spec: Spec
    span: range  # of its bytes in the file
    sample: bytes  # since times are coarse, and say little about a copy

    @contextmanager
    def lent(self) -> Iterator[Array]:
        with self.path.open("rb") as file:
            self._check(file)
            # Not by the library, which gives NumPy no 8-bit floats, and would open the path again.
            mapped = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
            yield np.ndarray(self.spec.shape, self.spec.dtype, mapped, self.span.start)
            self._check(file)

    def _check(self, file: BinaryIO) -> None:
        if not _Version.of(file).is_still(self.version) or _sample(file, self.span) != self.sample:
            raise BadValueError(
                f"{self.path} has changed since it was opened, and its tensors could be a mix of "
                "both versions. Open it again"
            )


def _sample(file: BinaryIO, span: range) -> bytes:
    """A digest of the start, the middle and the end of a tensor."""
    size = min(len(span), _SAMPLE_BYTES)
    starts = (span.start, span.start + (len(span) - size) // 2, span.stop - size)
    digest = hashlib.sha256()
    for start in starts:
        os.lseek(file.fileno(), start, os.SEEK_SET)  # past the file's buffer, which may be stale
        digest.update(os.read(file.fileno(), size))
    return digest.digest()


def tensors_in(path: Path) -> dict[str, Lazy]:
    from safetensors import SafetensorError, safe_open

    tensors = {}
    try:
        with path.open("rb") as file, safe_open(path, "np"):  # which checks the header
            version, length = _Version.of(file), int.from_bytes(file.read(8), "little")
            header = json.loads(file.read(length))
            for key in sorted(header.keys() - {"__metadata__"}):
                spec = Spec(header[key]["shape"], dtype_of(header[key]["dtype"]))
                span = range(*(8 + length + offset for offset in header[key]["data_offsets"]))
                stored = _StoredTensor(path, version, spec, span, _sample(file, span))
                tensors[key] = Lazy(spec.shape, spec.dtype, stored)
    except (OSError, SafetensorError, json.JSONDecodeError) as error:
        raise BadValueError(f"{path} cannot be read as safetensors: {error}") from error
    return tensors


def file_behind(tensor: Lazy) -> Path | None:
    make = tensor.origin.make
    return make.path if isinstance(make, _StoredTensor) else None


def dtype_of(code: str) -> np.dtype[Any]:
    if code in _DTYPES:
        return np.dtype(_DTYPES[code])
    if code not in _ML_DTYPES:
        raise BadTypeError(f"NumPy has no dtype for safetensors' {code}")
    return foreign_dtype(_ML_DTYPES[code])
