"""The hop as sends and receives around a ring of three ranks, of which rank 0 is the driver."""

from contextlib import AbstractContextManager

import numpy as np
import torch
import torch.distributed as dist

from benchmarks import gloo
from benchmarks.hop import Array, measure
from benchmarks.race import Lap, Run

_RANKS = 3


def start() -> AbstractContextManager[Run]:
    return gloo.group(_job, _RANKS)


def _job(rank: int, nbytes: int) -> Lap | None:
    if rank > 0:
        _relay(rank, nbytes)
        return None
    lap = measure(_hop, nbytes)
    _hop(np.full(nbytes // 4, -np.inf, np.float32))  # the signal to stop
    return lap


def _hop(x: Array) -> Array:
    result = np.empty_like(x)
    arrival = dist.irecv(torch.from_numpy(result), _RANKS - 1)
    dist.send(torch.from_numpy(x), 1)
    arrival.wait()
    return result


def _relay(rank: int, nbytes: int) -> None:
    values = np.zeros(nbytes // 4, np.float32)
    tensor = torch.from_numpy(values)
    while values[0] >= 0:
        dist.recv(tensor, rank - 1)
        values += 1
        dist.send(tensor, (rank + 1) % _RANKS)
