"""Gloo's all-reduce, in place. The ranks call it one time after another, with no driver."""

from contextlib import AbstractContextManager

import numpy as np
import torch
import torch.distributed as dist

from benchmarks import gloo
from benchmarks.all_reduce import BLOCK_CALLS, RANKS, parts
from benchmarks.race import Lap, Run, in_blocks


def start() -> AbstractContextManager[Run]:
    return gloo.group(_job, RANKS)


def _job(rank: int, nbytes: int) -> Lap | None:
    given = parts(nbytes)
    tensor = torch.tensor(given[rank])
    lap = in_blocks(lambda: dist.all_reduce(tensor), BLOCK_CALLS[nbytes], dist.barrier)
    # Each call after the first doubles the sum, which is exact and stays within float32.
    np.testing.assert_array_equal(tensor.numpy(), sum(given) * RANKS ** (len(lap.results) - 1.0))
    return lap if rank == 0 else None
