"""A folder of checkpoints, each named after its step."""

import re

from oarlock.checkpoints import manifest
from oarlock.checkpoints.folder import Folder


def at_step(series: Folder, step: int) -> Folder:
    return series / f"step-{step:08}"


def _steps(series: Folder) -> list[int]:
    found = (re.fullmatch(r"step-([0-9]{8,})", name) for name in series.names())
    return sorted((int(match[1]) for match in found if match), reverse=True)


def newest_first(series: Folder) -> list[Folder]:
    """Those that were completed."""
    return [*filter(manifest.exists, (at_step(series, step) for step in _steps(series)))]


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
