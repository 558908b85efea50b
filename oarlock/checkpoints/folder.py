"""A checkpoint's folder, on the local disk or at any fsspec URL."""

import hashlib
import os
import posixpath
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import cached_property
from typing import Any

from oarlock.devices.base.errors import BadTypeError, BadValueError, CheckpointError

Location = str | os.PathLike[str]
_CACHES = ("blockcache", "cached", "filecache", "simplecache")


class Folder:
    """Each failure is a CheckpointError that names the file. It travels to devices as its URL."""

    def __init__(self, location: Location) -> None:
        if not isinstance(location, str | os.PathLike):
            raise BadTypeError(f"a checkpoint's place must be a path or a URL, not {location!r}")
        url = str(location) if hasattr(location, "protocol") else os.fsdecode(location)
        if not url:
            raise BadValueError("a checkpoint's path is empty")
        self.is_local = "://" not in url
        # A device has another working directory.
        self.url = os.path.abspath(os.path.expanduser(url)) if self.is_local else url

    def check_lasts(self) -> None:
        if self.is_local and "/runtime_resources/working_dir_files/" in self.url + "/":
            raise CheckpointError(
                self.url,
                "lies in the job's copy of its folder, which Ray deletes when the job ends. Give "
                "an absolute path that all nodes share, or a URL",
            )

    def __reduce__(self) -> tuple[Any, ...]:
        return Folder, (self.url,)

    def __truediv__(self, name: str) -> "Folder":
        return Folder(self.path_of(name))

    def path_of(self, name: str) -> str:
        # In a chain such as `simplecache::s3://runs`, the first link with a path has ours.
        end = -1 if self.is_local else self.url.find("::", self.url.find("://"))
        own, rest = (self.url, "") if end < 0 else (self.url[:end], self.url[end:])
        return posixpath.join(own, name) + rest if name else self.url

    @cached_property
    def _opened(self) -> tuple[Any, str]:
        import fsspec  # only here, since it takes a while

        if self.is_local:
            return fsspec.filesystem("file"), self.url
        system, root = fsspec.core.url_to_fs(_uncached(self.url))
        system.invalidate_cache()  # of listings, which other processes outdate
        return system, root

    @contextmanager
    def _at(self, name: str, verb: str) -> Iterator[tuple[Any, str]]:
        try:
            system, root = self._opened
            yield system, posixpath.join(root, name) if name else root
        except Exception as error:  # each file system has its own
            cause = getattr(error, "strerror", None) or f"{type(error).__name__}: {error}"
            raise CheckpointError(self.path_of(name), f"cannot be {verb}: {cause}") from error

    def size(self, name: str) -> int | None:
        """None unless it is a file."""
        with self._at(name, "read") as (system, path):
            system.invalidate_cache()
            with suppress(FileNotFoundError, NotADirectoryError):
                facts = system.info(path)  # which raises if it may not be seen, unlike `isfile`
                return int(facts["size"]) if facts["type"] == "file" else None
        return None

    def names(self) -> list[str]:
        with self._at("", "listed") as (system, path):
            system.invalidate_cache()
            with suppress(FileNotFoundError):
                listed = (entry.rstrip("/") for entry in system.ls(path, detail=False))
                return [posixpath.basename(entry) for entry in listed]
        return []

    def read(self, name: str) -> bytes:
        with self._at(name, "read") as (system, path):
            return bytes(system.cat_file(path))

    def sha256(self, name: str) -> str:
        with self._at(name, "read") as (system, path), system.open(path) as file:
            digest = hashlib.sha256()
            while block := file.read(1 << 22):
                digest.update(block)
            return digest.hexdigest()

    def make(self) -> None:
        with self._at("", "made a folder") as (system, path):
            system.makedirs(path, exist_ok=True)

    def write(self, name: str, data: bytes) -> None:
        with self._at(name, "written") as (system, path):
            system.pipe_file(path, data)
            _flush(system, path)

    def stream(self, name: str, blocks: Iterable[Any]) -> int:
        """Write a file that is never whole in memory, and give its size."""
        size = 0
        with self._at(name, "written") as (system, path):
            with system.open(path, "wb") as file:
                for block in blocks:
                    file.write(block)
                    size += len(block)
            _flush(system, path)
        return size

    def rename(self, name: str, target: str) -> None:
        """In one step, and after all that was written before."""
        from fsspec import AbstractFileSystem

        with self._at(target, "written") as (system, path):
            root = posixpath.dirname(path)
            _flush(system, root)
            if type(system).mv is AbstractFileSystem.mv:
                # That copies, and takes `lr[0.1]` for a pattern. A store's objects appear whole.
                try:
                    system.cp_file(posixpath.join(root, name), path)
                except NotImplementedError:
                    system.pipe_file(path, self.read(name))
                self.remove(name)
            else:
                system.mv(posixpath.join(root, name), path)
            _flush(system, root)

    def move(self, target: "Folder") -> None:
        """On the local disk."""
        with self._at("", "moved") as (_, path):
            os.rename(path, target.url)

    def copy(self, name: str, target: "Folder") -> None:
        """To a folder on the same file system."""
        with self._at(name, "copied") as (system, path):
            system.cp_file(path, posixpath.join(target._opened[1], name))

    def remove(self, name: str) -> None:
        """If it can."""
        with suppress(CheckpointError):
            self.delete(name)

    def delete(self, name: str) -> None:
        """With no name, the folder if it is empty."""
        with self._at(name, "removed") as (system, path):
            if name:
                system.rm_file(path)
            else:
                system.rmdir(path)


def _uncached(url: str) -> str:
    """A cache would go on serving a manifest that a later save has replaced."""
    links = url.split("::")
    return "::".join([x for x in links[:-1] if x.removesuffix("://") not in _CACHES] + links[-1:])


def _flush(system: Any, path: str) -> None:
    """To the disk, so that a power cut cannot undo the order of the writes."""
    if getattr(system, "local_file", False) and "file" in system.protocol:
        fd = os.open(path, os.O_RDONLY)
        try:
            os.fsync(fd)
        except OSError:
            if not os.path.isdir(path):  # some file systems cannot flush a folder
                raise
        finally:
            os.close(fd)
