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
from oarlock.devices.base.errors import BadTypeError, CheckpointError
from oarlock.devices.base.limits import within_the_stack

MANIFEST = "manifest.json"
FORMAT, VERSION = "oarlock-checkpoint", 2
# Each save names its files after a token of its own, and so overwrites nothing.
_OURS = re.compile(r"[0-9a-f]{16}-(mark|manifest|(driver|frozen|\d+)-\d+\.(safetensors|part))")


def new_token() -> str:
    return secrets.token_hex(8)


@within_the_stack()
def json_data(extra: Any) -> Any:
    """A copy in JSON's types. Whatever would come back as something else is refused."""
    return _json_data(extra, "extra")


def _json_data(value: Any, where: str) -> Any:
    if isinstance(value, np.bool_ | np.integer | np.floating):
        value = value.item()
    if value is None or isinstance(value, str | int | float):
        return value
    if isinstance(value, list | tuple):
        return [_json_data(item, f"{where}[{n}]") for n, item in enumerate(value)]
    if not isinstance(value, dict):
        raise BadTypeError(f"extra must be JSON data, but {where} is a {type(value).__name__}")
    for key in value:
        if not isinstance(key, str):
            raise BadTypeError(f"JSON's keys are strings, but {where} has the key {key!r}")
    return {key: _json_data(item, f"{where}[{key!r}]") for key, item in value.items()}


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


def check_mark(folder: Folder, token: str) -> None:
    if folder.size(f"{token}-mark") is None:
        raise CheckpointError(
            folder.url, "was saved into or cleared by another trainer, and so this save gave way"
        )


def commit(folder: Folder, token: str) -> None:
    check_mark(folder, token)
    folder.rename(f"{token}-manifest", MANIFEST)


def sweep(
    folder: Folder, keep: Collection[str] = (), token: str = "", spares_commits: bool = True
) -> None:
    """Remove what saves have written, or one save has, except the checkpoint. Other files stay.

    Some may be of a save that still runs. That cannot commit once its mark and then its draft are
    gone, so the manifest that is read after that names all that must stay. But a store renames by
    a copy, which may still land after its source has gone. So there a save with a draft is spared.
    """

    def files_of(prefix: str | tuple[str, ...]) -> list[str]:
        return [n for n in folder.names() if _OURS.fullmatch(n) and n.startswith(prefix)]

    saves = tuple(sorted({name.partition("-")[0] for name in files_of(token)}))
    for save in saves:
        folder.remove(f"{save}-mark")
    if spares_commits and not folder.is_local:
        names = folder.names()
        saves = tuple(save for save in saves if f"{save}-manifest" not in names)
    for save in saves:
        folder.remove(f"{save}-manifest")
    # By the text, so that even a damaged manifest keeps its files.
    listed = folder.read(MANIFEST) if exists(folder) else b""
    for name in files_of(saves):
        if (
            name.endswith((".safetensors", ".part"))
            and name not in keep
            and name.encode() not in listed
        ):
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
    with suppress(RecursionError):
        if manifest.pop("sha256", None) == _checksum(manifest) and version in (1, VERSION):
            return manifest
    raise fault("is damaged: its checksum is wrong")


def _is_ours(manifest: Any) -> bool:
    return isinstance(manifest, dict) and manifest.get("format") == FORMAT


def _checksum(manifest: Json) -> str:
    """Of the data and not of the text, so that an editor's line ends do no harm."""
    canonical = json.dumps(manifest, sort_keys=True, separators=(",", ":"))
    return hashlib.sha256(canonical.encode()).hexdigest()
