"""Results as Markdown."""

import os
import platform
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from importlib import metadata
from pathlib import Path
from typing import NamedTuple

import psutil

OARLOCK = "Oarlock"


class Target(NamedTuple):
    """How many times as fast as a peer Oarlock should be, at each size."""

    peer: str
    ratios: Sequence[float]


class Ratio(NamedTuple):
    """One row of times divided by another, both named by their labels."""

    over: str
    under: str
    at_least: float | None = None
    at_most: float | None = None


def table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    rule = ["---", *["---:"] * (len(header) - 1)]
    return "\n".join(f"| {' | '.join(row)} |" for row in [header, rule, *rows])


def verdict(met: bool) -> str:
    return "met" if met else "**missed**"


def comparison(
    unit: str, sizes: Sequence[str], times: Mapping[str, Sequence[float]], target: Target
) -> str:
    """A table of each contender's times, and one of Oarlock's speed against the others."""
    rows = [[label, *map(_figure, row)] for label, row in times.items()]
    text = table([f"Median {unit}", *sizes], rows)
    if OARLOCK not in times or len(times) == 1:
        return text
    ratios = {
        label: [theirs / ours for theirs, ours in zip(row, times[OARLOCK], strict=True)]
        for label, row in times.items()
        if label != OARLOCK
    }
    rows = [[label, *map(_figure, row)] for label, row in ratios.items()]
    if target.peer in ratios:
        pairs = zip(ratios[target.peer], target.ratios, strict=True)
        cells = [f"{wanted:g}, {verdict(ratio >= wanted)}" for ratio, wanted in pairs]
        rows.append([f"Target against {target.peer}", *cells])
    return f"{text}\n\n{table(['Oarlock is this many times as fast as', *sizes], rows)}"


def ratio_table(
    unit: str,
    sizes: Sequence[str],
    times: Mapping[str, Sequence[float]],
    ratios: Sequence[Ratio],
) -> str:
    """One table of times, and below them each ratio beside its target."""
    rows = [[label, *map(_figure, row)] for label, row in times.items()]
    for ratio in ratios:
        values = [a / b for a, b in zip(times[ratio.over], times[ratio.under], strict=True)]
        rows.append([f"{ratio.over} \N{DIVISION SIGN} {ratio.under}", *map(_figure, values)])
        if ratio.at_least is not None:
            met = [verdict(value >= ratio.at_least) for value in values]
            rows.append([f"Target: at least {ratio.at_least:g}", *met])
        if ratio.at_most is not None:
            met = [verdict(value <= ratio.at_most) for value in values]
            rows.append([f"Target: at most {ratio.at_most:g}", *met])
    return table([f"Median {unit}", *sizes], rows)


def _figure(value: float) -> str:
    decimals = 0 if value >= 100 else 1 if value >= 10 else 2
    return f"{value:,.{decimals}f}"


def setting() -> str:
    """The hardware and the versions."""
    model = re.search(r"model name\s*: (.+)", Path("/proc/cpuinfo").read_text())
    cores, memory = len(os.sched_getaffinity(0)), psutil.virtual_memory().total / 2**30
    hardware = f"{cores} cores of {model[1] if model else platform.machine()}, {memory:.0f} GiB"
    versions = [f"Python {platform.python_version()}"]
    for package in ["Oarlock", "NumPy", "Ray", "torch", "Dask"]:
        with suppress(metadata.PackageNotFoundError):
            versions.append(f"{package} {metadata.version(package)}")
    return f"{hardware}, {platform.system()}; {', '.join(versions)}."
