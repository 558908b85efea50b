"""The hop with no runtime at all: each stage computes straight into the next shared buffer."""

import multiprocessing
from collections.abc import Iterator
from contextlib import contextmanager
from ctypes import c_int64
from functools import partial

import numpy as np

from benchmarks.hop import LARGEST, Array, measure
from benchmarks.race import Run

_spawn = multiprocessing.get_context("spawn")


class Edge:
    def __init__(self) -> None:
        self.memory = _spawn.RawArray("f", LARGEST // 4)
        self.filled = _spawn.Semaphore(0)

    def array(self) -> Array:
        return np.frombuffer(self.memory, np.float32)


def _relay(source: Edge, sink: Edge, length: c_int64) -> None:
    x, y = source.array(), sink.array()
    while source.filled.acquire():
        n = length.value
        np.add(x[:n], 1, out=y[:n])
        sink.filled.release()


@contextmanager
def start() -> Iterator[Run]:
    first, middle, last = Edge(), Edge(), Edge()
    length = _spawn.RawValue(c_int64)
    inbound, outbound = first.array(), last.array()

    def hop(x: Array) -> Array:
        n = length.value = len(x)
        inbound[:n] = x
        first.filled.release()
        last.filled.acquire()
        return outbound[:n].copy()

    stages = [
        _spawn.Process(target=_relay, args=(source, sink, length), daemon=True)
        for source, sink in [(first, middle), (middle, last)]
    ]
    for stage in stages:
        stage.start()
    try:
        yield partial(measure, hop)
    finally:
        for stage in stages:
            stage.kill()
            stage.join()
