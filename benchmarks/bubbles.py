"""Bubbles: our schedules' bubble rates beside published ones, for the same stage times.

zero-bubble.csv has rows of Tables 5 and 9 of "Zero Bubble Pipeline Parallelism" (arXiv 2401.10241).
Its `weight_memory` is worked out from that paper's Tables 1 and 3. A rate is 1 - work / span, where
the span is the longest time from a device's first action to its last. A step here ends in a vote of
all devices, and so takes the timeline's whole length, which is shown too.
"""

import csv
import statistics
import time
from collections.abc import Iterator, Mapping
from pathlib import Path

import oarlock as ol
from benchmarks.report import table, verdict

NAMED = ["1f1b", "zb-h1", "zb-h2"]
SEARCHED = {"zb-1p": 1, "zb-2p": 2}  # the paper's names, and their memory over the devices
MOST_SECONDS = 10
_HEADER = ["Schedule", "Bubble rate", "Paper", "Length \N{DIVISION SIGN} span", "Search, s"]


def report(rounds: int) -> str:
    with Path(__file__).with_name("zero-bubble.csv").open() as file:
        rows = [row for setting in csv.DictReader(file) for row in _rows(setting, rounds)]
    return (
        f"## Bubbles\n\n{table(['Model, devices, micro-batches', *_HEADER, 'Target'], rows)}\n\n"
        f"Targets: 1f1b at the paper's rate; auto at or below it, in under {MOST_SECONDS} s."
    )


def _rows(setting: Mapping[str, str], rounds: int) -> Iterator[list[str]]:
    devices, microbatches = int(setting["devices"]), int(setting["microbatches"])
    fields = ("forward", "backward", "weight", "comm", "weight_memory")
    costs = ol.Costs(*(float(setting[field]) for field in fields))
    label = f"{setting['model']}, {devices}, {microbatches}"
    for name in NAMED:
        timeline = ol.schedule(name, devices, microbatches, costs=costs).timeline()
        is_same = round(timeline.bubble_rate, 4) == float(setting[name])
        target = verdict(is_same) if name == "1f1b" else ""
        yield [label, name, *_figures(timeline, setting[name]), "", target]
        label = ""
    for name, share in SEARCHED.items():
        memory, times = share * devices, []
        for _ in range(rounds):
            start = time.perf_counter()
            found = ol.schedule("auto", devices, microbatches, costs=costs, memory=memory)
            times.append(time.perf_counter() - start)
        timeline, seconds = found.timeline(), statistics.median(times)
        assert timeline.peak_memory <= memory
        met = round(timeline.bubble_rate, 4) <= float(setting[name]) and seconds < MOST_SECONDS
        figures = _figures(timeline, f"{setting[name]} ({name})")
        yield ["", f"auto, memory {memory}", *figures, f"{seconds:.2f}", verdict(met)]


def _figures(timeline: ol.Timeline, published: str) -> list[str]:
    return [f"{timeline.bubble_rate:.4f}", published, f"{timeline.length / timeline.span:.3f}"]
