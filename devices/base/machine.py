"""The memory and the cores that this process may use: the machine's, or less in a container."""

import math
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

ROOT = Path("/")
_UNKNOWN_BYTES = 1 << 40
_MEMORY_FILES = [
    ("memory.max", "memory.current", "inactive_file"),
    ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
]


def memory() -> int:
    try:
        most = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    except (AttributeError, ValueError, OSError):  # as on Windows
        most = _UNKNOWN_BYTES
    for folder in _groups("memory"):
        for name, _, _ in _MEMORY_FILES:
            most = min([most, *_numbers(folder / name)])
    return most


def free_memory() -> int:
    """With the cache of files that nothing has used of late. It is 0 where that cannot be told."""
    free = 1024 * _entry(ROOT / "proc/meminfo", "MemAvailable:")
    for folder in _groups("memory"):
        for limit, use, cache in _MEMORY_FILES:
            if (most := _numbers(folder / limit)) and (used := _numbers(folder / use)):
                free = min(free, most[0] - used[0] + _entry(folder / "memory.stat", cache))
    return max(free, 0)


def _entry(file: Path, name: str) -> int:
    with suppress(OSError, ValueError):
        words = file.read_text().split()
        return int(words[words.index(name) + 1])
    return 0


def cores() -> float:
    """A container's limit may be a fraction."""
    most: float = os.cpu_count() or 1
    if hasattr(os, "sched_getaffinity"):
        most = len(os.sched_getaffinity(0))
    for folder in _groups("cpu"):
        old = [*_numbers(folder / "cpu.cfs_quota_us"), *_numbers(folder / "cpu.cfs_period_us")]
        for limit in (_numbers(folder / "cpu.max"), old):
            most = min(most, limit[0] / limit[1] if len(limit) == 2 else math.inf)
    return most


def _numbers(file: Path) -> list[int]:
    """No limit is written as "max" or as -1."""
    try:
        return [int(word) for word in file.read_text().split() if word.isdecimal()]
    except OSError:
        return []


def _groups(controller: str) -> Iterator[Path]:
    """This process's control group and all above it, in version 2 and in version 1.

    A container may have its own group mounted as the top one, under a path that it cannot see.
    """
    with suppress(OSError):
        for line in (ROOT / "proc/self/cgroup").read_text(errors="replace").splitlines():
            controllers, _, path = line.partition(":")[2].partition(":")
            if not controllers or controller in controllers.split(","):
                top = ROOT / "sys/fs/cgroup" / (controller if controllers else "")
                own = Path(path.lstrip("/"))
                yield from (top / group for group in (own, *own.parents))
