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
    ratios: Sequence[float | None]  # None where a size has no target


class Standing(NamedTuple):
    """Oarlock's speed over its main peer's in one case, and what it should be."""

    case: str
    ratio: float
    target: float


class Outcome(NamedTuple):
    """A workload's tables, and its part of the plot."""

    text: str
    peer: str
    standings: Sequence[Standing]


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
    unit: str,
    sizes: Sequence[str],
    figures: Mapping[str, Sequence[float]],
    *targets: Target,
    rates: bool = False,
) -> str:
    """A table of each contender's times, or `rates`, and one of Oarlock's speed against theirs."""
    rows = [[label, *map(_figure, row)] for label, row in figures.items()]
    text = table([f"Median {unit}", *sizes], rows)
    if not (ratios := _speeds(figures, rates)):
        return text
    rows = [[label, *map(_figure, row)] for label, row in ratios.items()]
    for target in targets:
        if target.peer in ratios:
            cells = [
                "" if wanted is None else f"{wanted:.3g}, {verdict(ratio >= wanted)}"
                for ratio, wanted in zip(ratios[target.peer], target.ratios, strict=True)
            ]
            rows.append([f"Target against {target.peer}", *cells])
    return f"{text}\n\n{table(['Oarlock is this many times as fast as', *sizes], rows)}"


def outcome(
    unit: str,
    sizes: Sequence[str],
    figures: Mapping[str, Sequence[float]],
    *targets: Target,
    rates: bool = False,
) -> Outcome:
    """The comparison, with the first target's peer as the main one."""
    peer, wanted = targets[0]
    ratios = _speeds(figures, rates).get(peer)
    standings = list(map(Standing, sizes, ratios, wanted)) if ratios else []
    return Outcome(comparison(unit, sizes, figures, *targets, rates=rates), peer, standings)


def _speeds(figures: Mapping[str, Sequence[float]], rates: bool) -> dict[str, list[float]]:
    """Oarlock's speed over each other contender's."""
    return {
        label: [
            ours / theirs if rates else theirs / ours
            for ours, theirs in zip(figures[OARLOCK], row, strict=True)
        ]
        for label, row in figures.items()
        if label != OARLOCK and OARLOCK in figures
    }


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
    for package in ["Oarlock", "NumPy", "Ray", "llvmlite", "torch", "JAX", "Dask", "transformers"]:
        with suppress(metadata.PackageNotFoundError):
            versions.append(f"{package} {metadata.version(package)}")
    return f"{hardware}, {platform.system()}; {', '.join(versions)}."
