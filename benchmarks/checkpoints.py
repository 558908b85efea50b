"""Checkpoints of a 200 MB model with Adam: what a save costs training, and what a load moves."""

import tempfile
from functools import partial
from pathlib import Path
from time import perf_counter

import numpy as np

import oarlock as ol
from benchmarks.report import table, verdict

LAYERS, WIDTH, ROWS = 12, 2048, 256
_EVERY = 10  # steps, within which a save ends


def loss(params: list[np.ndarray], x: np.ndarray) -> np.ndarray:
    for number, weight in enumerate(params):
        with ol.stage(number * 2 // LAYERS):
            x = np.tanh(x @ weight)
    with ol.stage(1):
        return np.mean((x - 0.5) ** 2)


def _weight(seed: int) -> np.ndarray:
    return np.random.default_rng(seed).standard_normal((WIDTH, WIDTH), np.float32) / WIDTH**0.5


def _trainer(cluster: ol.Cluster) -> ol.Trainer:
    params = [ol.Lazy((WIDTH, WIDTH), np.float32, partial(_weight, n)) for n in range(LAYERS)]
    return ol.Trainer(cluster, loss, params, ol.optim.Adam(1e-4), microbatches=2)


def report(rounds: int) -> str:
    batch = np.random.default_rng(0).standard_normal((ROWS, WIDTH), np.float32)
    with ol.Cluster(cpu=2, threads=1) as cluster:
        return f"## Checkpoints\n\n{_saves(cluster, batch, rounds)}\n\n{_load(cluster, batch)}"


def _saves(cluster: ol.Cluster, batch: np.ndarray, rounds: int) -> str:
    ends: list[float] = []
    with _trainer(cluster) as trainer, tempfile.TemporaryDirectory() as folder:
        trainer.fit(
            [batch],
            steps=(rounds + 1) * _EVERY - 1,
            checkpoint=Path(folder, "run"),
            every=_EVERY,
            keep=1,
            progress=lambda *_: ends.append(perf_counter()),
        )
        start = perf_counter()
        trainer.save(Path(folder, "waited for"))
        waited = perf_counter() - start
    # A row for each save. Its first time is that of the step at whose end the save begins.
    times = np.diff(ends)[_EVERY - 2 :].reshape(rounds, _EVERY)
    step = np.median([*np.diff(ends)[1 : _EVERY - 2], *times[:, -2:].ravel()])
    held, added = np.median(times[:, 0]) - step, np.median(times.sum(1)) - _EVERY * step
    found = {
        "A step": step,
        "`fit` stands still for a save": held,
        "The same for the first, which gets fresh memory": times[0, 0] - step,
        "A save, with what the writing takes from the next steps": added,
        "`save`, which waits": waited,
    }
    rows = [[name, f"{x:.3f}", f"{x / step:.2f}"] for name, x in found.items()]
    return (
        f"{table(['', 'Seconds', 'Steps'], rows)}\n\n"
        f"Target, training held up for under half a step: {verdict(held < step / 2)}."
    )


def _load(cluster: ol.Cluster, batch: np.ndarray) -> str:
    from tests.store import Store  # needs moto and s3fs

    with Store() as store:
        store.serve(cluster)
        with _trainer(cluster) as trainer:
            trainer.step(batch)
            trainer.save(url := "s3://bucket/run")
            expected = trainer.step(batch)
        size, store.sent = store.system.du(url), 0
        with _trainer(cluster) as trainer:
            trainer.load(url)
            assert trainer.step(batch) == expected
        ratio = store.sent / size
    return (
        f"A lazy load from moto's S3 moves {ratio:.3f} times the checkpoint's {size / 1e6:.0f} MB. "
        f"Target, under 1.2: {verdict(ratio < 1.2)}."
    )
