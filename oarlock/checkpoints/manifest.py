"""The manifest: the one file that makes a folder a checkpoint, and says what belongs to it."""

import hashlib
import json
import re
import secrets
from collections.abc import Collection
from contextlib import suppress
from typing import Any

import numpy as np

from oarlock.checkpoints.folder import Folder
from oarlock.checkpoints.shards import Json
from oarlock.devices.errors import BadTypeError, CheckpointError

MANIFEST = "manifest.json"
FORMAT, VERSION = "oarlock-checkpoint", 1
# Each save names its files after a token of its own, and so overwrites nothing.
_OURS = re.compile(r"[0-9a-f]{16}-(mark|manifest|(driver|\d+)-\d+\.safetensors)")


def new_token() -> str:
    return secrets.token_hex(8)


def json_data(value: Any, where: str = "extra") -> Any:
    """A copy in JSON's types. Whatever would come back as something else is refused."""
    if isinstance(value, np.bool_ | np.integer | np.floating):
        value = value.item()
    if value is None or isinstance(value, str | int | float):
        return value
    if isinstance(value, list | tuple):
        return [json_data(item, f"{where}[{n}]") for n, item in enumerate(value)]
    if not isinstance(value, dict):
        raise BadTypeError(f"extra must be JSON data, but {where} is a {type(value).__name__}")
    for key in value:
        if not isinstance(key, str):
            raise BadTypeError(f"JSON's keys are strings, but {where} has the key {key!r}")
    return {key: json_data(item, f"{where}[{key!r}]") for key, item in value.items()}


def exists(folder: Folder) -> bool:
    return folder.size(MANIFEST) is not None


def check_replaceable(folder: Folder) -> None:
    """Another program's manifest.json must not be lost. A damaged one of ours may be."""
    names = folder.names()
    if MANIFEST not in names or (exists(folder) and any(map(_OURS.fullmatch, names))):
        return
    with suppress(ValueError, RecursionError):
        if exists(folder) and _is_ours(json.loads(folder.read(MANIFEST))):
            return
    raise CheckpointError(folder.path_of(MANIFEST), "is no checkpoint's, so it stays as it is")


def draft(folder: Folder, token: str, contents: Json) -> None:
    manifest = {"format": FORMAT, "version": VERSION, **contents}
    text = json.dumps(manifest | {"sha256": _checksum(manifest)}, indent=1)
    folder.write(f"{token}-manifest", f"{text}\n".encode())


def commit(folder: Folder, token: str) -> None:
    folder.rename(f"{token}-manifest", MANIFEST)


def sweep(folder: Folder, keep: Collection[str] = (), token: str = "") -> None:
    """Remove what saves have written, or one save has. Other files stay."""
    for name in folder.names():
        if _OURS.fullmatch(name) and name.startswith(token) and name not in keep:
            folder.remove(name)


def read(folder: Folder) -> Json:
    def fault(problem: str) -> CheckpointError:
        return CheckpointError(folder.path_of(MANIFEST), problem)

    try:
        manifest: Json = json.loads(folder.read(MANIFEST))
    except (ValueError, RecursionError) as error:
        raise fault(f"is damaged: it is not JSON ({error})") from error
    if not _is_ours(manifest):
        raise fault("is not the manifest of an Oarlock checkpoint")
    version, files = manifest.get("version"), manifest.get("files")
    if type(version) is int and version > VERSION:
        raise fault(f"has format version {version}, newer than {VERSION}: upgrade Oarlock")
    for name in files if isinstance(files, dict) else ():
        if not re.fullmatch(r"\w[\w.-]*", name):
            raise fault(f"names the file {name!r}, which lies outside its folder")
    if manifest.pop("sha256", None) != _checksum(manifest) or version != VERSION:
        raise fault("is damaged: its checksum is wrong")
    return manifest


def _is_ours(manifest: Any) -> bool:
    return isinstance(manifest, dict) and manifest.get("format") == FORMAT


def _checksum(manifest: Json) -> str:
    """Of the data and not of the text, so that an editor's line ends do no harm."""
    canonical = json.dumps(manifest, sort_keys=True, separators=(",", ":"))
    return hashlib.sha256(canonical.encode()).hexdigest()
