"""What `oarlock doctor` runs on each node.

It travels by value and imports nothing of Oarlock's, since the node may lack it.
"""

import hashlib
import importlib
import os
import platform
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any, TypedDict

PACKAGES = ("numpy", "oarlock", "cloudpickle", "threadpoolctl", "fsspec", "safetensors")
_CALL_SECONDS = 4


class Facts(TypedDict):
    versions: dict[str, str]  # of Python, and of the packages that can be imported
    missing: dict[str, str]  # why the others cannot; "cupy" only on a node with GPUs
    cores: int
    nice: int


class Probe:
    """The methods that can fail give the reason as text, and None if all is well."""

    def __init__(self, name: str) -> None:
        self._name = name

    def facts(self, has_gpus: bool) -> Facts:
        versions, missing = {"Python": platform.python_version()}, {}
        for name in (*PACKAGES, "cupy") if has_gpus else PACKAGES:
            try:
                module = importlib.import_module(name)
                if name == "cupy":
                    module.cuda.runtime.getDeviceCount()  # raises if the driver does not suit it
                versions[name] = _digest(module) if name == "oarlock" else module.__version__
            except Exception as error:
                missing[name] = _reason(error)
        affinity = getattr(os, "sched_getaffinity", None)
        cores = len(affinity(0)) if affinity else os.cpu_count() or 1
        return Facts(versions=versions, missing=missing, cores=cores, nice=os.nice(0))

    def listen(self, ip: str, ports: range) -> int | str:
        """Answer callers with this probe's name. Gives the port, or why there is none."""
        family, reason = socket.AF_INET6 if ":" in ip else socket.AF_INET, "no port"
        for port in ports:
            try:
                server = socket.create_server((ip, port), family=family, backlog=1024)
            except OSError as error:
                reason = _reason(error)
            else:
                threading.Thread(target=self._answer, args=[server], daemon=True).start()
                return int(server.getsockname()[1])
        return reason

    def _answer(self, server: socket.socket) -> None:
        while True:
            with suppress(OSError), server.accept()[0] as caller:
                caller.sendall(self._name.encode())

    def call(self, peers: dict[str, tuple[str, int]]) -> dict[str, str | None]:
        def one(name: str) -> str | None:
            try:
                with socket.create_connection(peers[name], _CALL_SECONDS) as peer:
                    answer = peer.recv(1024)
            except OSError as error:
                return _reason(error)
            return None if answer == name.encode() else "something else answers there"

        with ThreadPoolExecutor(256) as threads:
            return dict(zip(peers, threads.map(one, peers), strict=True))

    def write(self, file: str) -> str | None:
        try:
            if "://" in file:
                files, path = _remote(file)
                files.pipe_file(path, b"")
            else:
                Path(file).touch()
        except Exception as error:
            return _reason(error)
        return None

    def sees(self, file: str) -> bool:
        if "://" not in file:
            return os.path.exists(file)
        files, path = _remote(file)
        return bool(files.exists(path))

    def sees_all(self, files: list[str]) -> bool:
        return all(map(self.sees, files))

    def remove(self, file: str) -> None:
        with suppress(Exception):  # another node has done it, or it was never written
            if "://" in file:
                files, path = _remote(file)
                files.rm_file(path)
            else:
                os.remove(file)


def _remote(url: str) -> Any:
    return importlib.import_module("fsspec").url_to_fs(url)


def _digest(package: Any) -> str:
    """Of the source: two checkouts can differ and have one version number."""
    root, digest = Path(package.__path__[0]), hashlib.sha256()
    for folder, folders, files in os.walk(root, followlinks=True):
        folders[:] = sorted(name for name in folders if not name.startswith("."))
        for path in (Path(folder, name) for name in sorted(files) if name.endswith(".py")):
            if path != root / "__init__.py":  # a job's copy has lines of its own there
                digest.update(path.read_bytes())
    return digest.hexdigest()[:8]


def _reason(error: BaseException) -> str:
    return (str(error).strip() or type(error).__name__).splitlines()[0]
