"""A folder of checkpoints, each named after its step."""

import itertools
import re

from oarlock.checkpoints import manifest
from oarlock.checkpoints.folder import Folder
from oarlock.devices.base.errors import CheckpointError


def at_step(series: Folder, step: int) -> Folder:
    return series / f"step-{step:08}"


def _steps(series: Folder) -> list[int]:
    """Only names as `at_step` writes them, or a step could count twice."""
    found = (re.fullmatch(r"step-([0-9]{8}|[1-9][0-9]{8,18})", name) for name in series.names())
    return sorted((int(match[1]) for match in found if match), reverse=True)


def completed(series: Folder) -> list[int]:
    """Their steps, the newest first."""
    return [step for step in _steps(series) if manifest.exists(at_step(series, step))]


def newest_first(series: Folder) -> list[Folder]:
    return [at_step(series, step) for step in completed(series)]


def set_aside(series: Folder, step: int) -> None:
    """Under a name that is neither resumed nor pruned. It is whole in one place at any moment."""
    names = (f"undone-{number}-step-{step:08}" for number in itertools.count(1))
    old, new = at_step(series, step), series / next(n for n in names if n not in series.names())
    if old.is_local:
        old.move(new)
        return
    new.make()
    files = [name for name in old.names() if old.size(name) is not None]
    for name in sorted(files, key=manifest.MANIFEST.__eq__):
        old.share(name, new, name)
    _remove(old)


def find(folder: Folder, missing_ok: bool) -> Folder | None:
    """The folder itself if it is a checkpoint, else the newest in it."""
    if found := [folder] if manifest.exists(folder) else newest_first(folder):
        return found[0]
    if folder.size("") is not None:  # so `missing_ok` would start afresh beside it
        raise CheckpointError(folder.url, "is a file, but a checkpoint is a folder")
    if missing_ok:
        return None
    raise CheckpointError(folder.url, f"is no checkpoint: it has no {manifest.MANIFEST}")


def prune(series: Folder, latest: int, keep: int) -> None:
    """Keep so many, up to step `latest`. A later one was passed over as damaged, and stays."""
    for step in (step for step in _steps(series) if step <= latest):
        folder = at_step(series, step)
        if keep and manifest.exists(folder):
            keep -= 1
        else:
            _remove(folder)


def _remove(checkpoint: Folder) -> None:
    checkpoint.remove(manifest.MANIFEST)  # first, so that what is left is no checkpoint
    manifest.sweep(checkpoint, spares_commits=False)
    checkpoint.remove("")
