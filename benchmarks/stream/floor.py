"""The stream with no runtime at all: each stage computes straight into the next shared ring."""

import itertools
import multiprocessing
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import partial

import numpy as np

from benchmarks.hop import Array
from benchmarks.race import Run
from benchmarks.stream import LENGTH, STAGES, measure

_SLOTS = 256  # and at most so many items are in flight, so no stage need ask for room
_spawn = multiprocessing.get_context("spawn")


class Ring:
    def __init__(self) -> None:
        self.memory = _spawn.RawArray("f", _SLOTS * LENGTH)
        self.filled = _spawn.Semaphore(0)

    def slots(self) -> Iterator[Array]:
        return itertools.cycle(np.frombuffer(self.memory, np.float32).reshape(_SLOTS, LENGTH))


def _relay(source: Ring, sink: Ring) -> None:
    one = np.ones((), np.float32)
    for x, y in zip(source.slots(), sink.slots(), strict=True):
        source.filled.acquire()
        np.add(x, one, y)
        sink.filled.release()


@contextmanager
def start() -> Iterator[Run]:
    rings = [Ring() for _ in range(STAGES + 1)]
    inbound, outbound = rings[0].slots(), rings[-1].slots()

    def take() -> Array:
        rings[-1].filled.acquire()
        return next(outbound).copy()

    def stream(items: Iterable[Array]) -> Iterator[Array]:
        pending = 0
        for item in items:
            if pending == _SLOTS:
                yield take()
            else:
                pending += 1
            next(inbound)[:] = item
            rings[0].filled.release()
        for _ in range(pending):
            yield take()

    stages = [
        _spawn.Process(target=_relay, args=pair, daemon=True) for pair in itertools.pairwise(rings)
    ]
    for stage in stages:
        stage.start()
    try:
        yield partial(measure, stream)
    finally:
        for stage in stages:
            stage.kill()
            stage.join()
