"""`fit` under kills at random moments: it must end, with the right bits, and leave nothing."""

import faulthandler
import gc
import itertools
import json
import logging
import random
import tempfile
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from unittest import mock

import psutil
import ray

import oarlock as ol
from benchmarks.race import note
from benchmarks.report import table
from tests.clusters import training
from tests.processes import descriptors, eventually

_HANG_SECONDS = 120
_PHASES = {"step": "in a step", "save": "in a save", "load": "in a recovery"}


@mock.patch("oarlock.checkpoints.keeper.BRIEF_BYTES", 0)  # so that saves go on in the background
def report(_rounds: int) -> str:
    logging.disable(logging.WARNING)
    runs = {
        "Actors, shared memory": lambda: _on_actors(50, share_memory=True),
        "Actors, TCP": lambda: _on_actors(50, share_memory=False),
        "Simulator": lambda: sum((_simulated(10, seed) for seed in range(100)), Counter()),
    }
    rows = []
    for name, run in runs.items():
        start, kills = time.monotonic(), run()
        counts = [kills.total(), *(kills[phase] for phase in _PHASES), time.monotonic() - start]
        rows.append([name, *(f"{count:,.0f}" for count in counts)])
        note(f"{name}: {kills.total()} kills survived")
    logging.disable(logging.NOTSET)
    return f"## Kills\n\n{table(['Survived', 'Kills', *_PHASES.values(), 'Seconds'], rows)}"


class _Watched(ol.Trainer):
    """Shows what it is doing, and ends the process if that hangs."""

    phase = "step"

    @contextmanager
    def _in(self, phase: str) -> Iterator[None]:
        self.phase = phase
        faulthandler.dump_traceback_later(_HANG_SECONDS, exit=True)
        try:
            yield
        finally:
            faulthandler.cancel_dump_traceback_later()

    def step(self, *batch):
        with self._in("step"):
            return super().step(*batch)

    def _save(self, *args, **options):
        with self._in("save"):
            return super()._save(*args, **options)

    def _fetched(self, loaded):
        with self._in("load"):
            return super()._fetched(loaded)

    def _restore(self, loaded):
        with self._in("load"):
            super()._restore(loaded)


def _trainer(cluster: ol.Cluster) -> _Watched:
    return training.trainer_on(cluster, _Watched, replicas=2, shard_optimizer=True, clip_norm=1)


def _fit_and_check(trainer: _Watched, cluster: ol.Cluster, goes_on: Callable, progress) -> None:
    batches = map(training.batch, itertools.takewhile(goes_on, itertools.count()))
    with tempfile.TemporaryDirectory() as folder:
        options = {"checkpoint": folder, "every": 3, "restarts": 1000, "progress": progress}
        losses = trainer.fit(batches, **options)
        trainer.load(folder)  # the last checkpoint must hold the result too
        found = losses, [w.tobytes() for w in trainer.params()]
        kept = list(Path(folder).iterdir())
        assert len(kept) <= 3, kept
        for checkpoint in kept:
            named = json.loads((checkpoint / "manifest.json").read_text())["files"]
            assert {file.name for file in checkpoint.iterdir()} == {"manifest.json", *named}
    assert found == training.outcome(_trainer(cluster), steps=len(losses)), "other bits"


def _actors() -> list[psutil.Process]:
    """Those of our own Ray, including any that are still starting."""
    found = []
    for process in psutil.Process().children(recursive=True):
        with suppress(psutil.Error):
            if "".join(process.cmdline()).startswith("ray::DeviceActor"):
                found.append(process)
    return found


def _held() -> set[object]:
    gc.collect()
    groups = ray.util.placement_group_table()
    return {
        *(t for t in descriptors().values() if t.startswith(("pipe:", "/memfd:"))),
        *(c for c in psutil.Process().net_connections() if 24000 <= (c.raddr or (0, 0))[1] < 24100),
        *(thread for thread in threading.enumerate() if thread.name.startswith("oarlock")),
        *(name for name in groups if groups[name]["state"] != "REMOVED"),
        *_actors(),
        *Path("/dev/shm").iterdir(),
    }


def _on_actors(count: int, share_memory: bool) -> Counter[str]:
    kills: Counter[str] = Counter()
    draw, stepped = random.Random(share_memory), threading.Event()

    def kill_now_and_then() -> None:
        while kills.total() < count:
            if kills and draw.random() < 0.25:
                time.sleep(draw.uniform(0, 1.5))
            else:
                _await_step(stepped)
                time.sleep(draw.uniform(0, 0.1))
            with suppress(psutil.NoSuchProcess, IndexError):
                draw.choice(_actors()).kill()
                kills[trainer.phase] += 1
        for _ in range(5):  # so that the last kill is noticed within the run
            _await_step(stepped)

    before = _held()
    with ol.Cluster(cpu=4, share_memory=share_memory, ports=(24000, 24099)) as cluster:
        trainer, killer = _trainer(cluster), threading.Thread(target=kill_now_and_then, daemon=True)
        killer.start()
        _fit_and_check(trainer, cluster, lambda _: killer.is_alive(), lambda *_: stepped.set())
    assert eventually(lambda: _held() <= before), f"left behind: {_held() - before}"
    return kills


def _await_step(stepped: threading.Event) -> None:
    stepped.clear()
    stepped.wait()


def _simulated(count: int, seed: int) -> Counter[str]:
    kills: Counter[str] = Counter()
    draw, aimed = random.Random(seed), 0

    def aim(*_: object) -> None:
        nonlocal aimed
        if aimed == kills.total() < count:
            aimed += 1
            at = draw.choice(["F", "B", "W", "update", "save", "save", None, None, None, None])
            when = {"at": at, "step": trainer.steps} if at else {"after": draw.uniform(0, 0.02)}
            sim.kill(draw.randrange(4), **when)

    def counted(*args: object) -> None:
        kills[trainer.phase] += 1
        kill(*args)

    with ol.Simulator(4, seed=seed) as sim:
        trainer, kill = _trainer(sim), sim._world.kill
        sim._world.kill = counted
        _fit_and_check(trainer, sim, lambda _: kills.total() < count, aim)
    return kills
