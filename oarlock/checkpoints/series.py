"""A folder of checkpoints, each named after its step."""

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


def newest_first(series: Folder) -> list[Folder]:
    """Those that were completed."""
    return [*filter(manifest.exists, (at_step(series, step) for step in _steps(series)))]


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
            folder.remove(manifest.MANIFEST)  # first, so that what is left is no checkpoint
            manifest.sweep(folder)
            folder.remove("")
