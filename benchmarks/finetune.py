"""Fine-tune: AdamW steps of the real SmolLM2-135M-Instruct in float32, with all cores to each.

Every turn is a fresh Python with empty caches of compiled code. Its first result counts from before
its imports, and so includes starting Ray, reading the weights and compiling.
"""

import os
import statistics
import tempfile
import time
from collections.abc import Callable, Collection, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.race import Contender, Lap, Run, among, in_a_fresh_process, race
from benchmarks.report import OARLOCK, Outcome, Target, outcome

STEPS = 5  # after the first two
_CACHES = ("OARLOCK_CACHE", "TORCHINDUCTOR_CACHE_DIR")
_LAYOUTS = {
    "stages": (2, {"microbatches": 4}),
    "replicas": (2, {"replicas": 2, "shard_optimizer": True}),
    "one": (1, {}),
}


def _contender(label: str, way: str) -> Contender:
    return Contender(label, "benchmarks.finetune:start", True, (way,))


CONTENDERS = {
    "oarlock": _contender(OARLOCK, "one"),
    "oarlock-stages": _contender("Oarlock in two stages", "stages"),
    "oarlock-replicas": _contender("Oarlock in two replicas", "replicas"),
    "transformers": _contender("transformers", "eager"),
    "torch-compile": _contender("transformers under torch.compile", "compiled"),
}
CASES = ["A step", "The first result"]
TARGETS = [
    Target(CONTENDERS["transformers"].label, [1, None]),
    Target(CONTENDERS["torch-compile"].label, [None, 1]),
]


def report(only: Collection[str], rounds: int) -> Outcome:
    chosen = among(CONTENDERS, only)
    laps = {name: by_size[STEPS] for name, by_size in race(chosen, [STEPS], rounds).items()}
    *_, reference = laps.values()
    figures = {}
    for name, turns in laps.items():
        for lap in turns:
            np.testing.assert_allclose(lap.results[1:], reference[0].results[1:], atol=1e-3)
        times = ([lap.seconds for lap in turns], [lap.results[0] for lap in turns])
        figures[chosen[name].label] = list(map(statistics.median, times))
    found = outcome("seconds", CASES, figures, *TARGETS)
    return found._replace(standings=found.standings[:1])


def start(way: str) -> AbstractContextManager[Run]:
    from examples.finetune_smollm import download, read_batches

    batches = read_batches(folder := download(), None, 2 + STEPS)
    return nullcontext(lambda _: in_a_fresh_process(_turn, way, folder, batches))


def _turn(way: str, folder: Path, batches: np.ndarray) -> Lap:
    """Its results are the seconds until the first loss, and then the losses."""
    with tempfile.TemporaryDirectory() as cache:
        os.environ.update(dict.fromkeys(_CACHES, cache))
        ends, losses = [time.perf_counter()], []
        with _stepper(way, folder) as step:
            for batch in batches:
                losses.append(step(batch))
                ends.append(time.perf_counter())
    # A step of ours returns before its update, which the next one then waits for.
    seconds = np.diff(ends)
    return Lap(float(np.median(seconds[2:])), [seconds[0], *losses])


@contextmanager
def _stepper(way: str, folder: Path) -> Iterator[Callable[[Any], float]]:
    import oarlock as ol
    from examples.finetune_smollm import make_trainer, transformers_step

    if way not in _LAYOUTS:
        yield transformers_step(folder, compiled=way == "compiled")
        return
    devices, layout = _LAYOUTS[way]
    with ol.Cluster(cpu=devices) as cluster:
        yield make_trainer(cluster, folder, **layout).step
