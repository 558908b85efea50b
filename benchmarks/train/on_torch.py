"""The step with torch.distributed.pipelining. Each rank already holds its part of the batch."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import cache

import torch
import torch.distributed as dist
from torch.distributed.pipelining import PipelineStage, Schedule1F1B

from benchmarks import gloo
from benchmarks.race import Lap, Run
from benchmarks.train import LAYERS, LEARNING_RATE, MICROBATCHES, STAGES, Array, measure, problem

_LAST = STAGES - 1


class Layer(torch.nn.Module):
    def __init__(self, w: Array) -> None:
        super().__init__()
        self.w = torch.nn.Parameter(torch.tensor(w))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return torch.tanh(x @ self.w)


def start() -> AbstractContextManager[Run]:
    return gloo.group(_job, STAGES)


def _job(rank: int, size: int) -> Lap | None:
    lap = measure(_stepper(rank, size), size, dist.barrier)
    return lap if rank == _LAST else None  # which alone knows the losses


@cache
def _stepper(rank: int, size: int) -> Callable[[], float]:
    weights, x, y = problem(size)
    depth = LAYERS // STAGES
    module = torch.nn.Sequential(*map(Layer, weights[rank * depth : (rank + 1) * depth]))
    stage = PipelineStage(module, rank, STAGES, torch.device("cpu"))
    schedule = Schedule1F1B(stage, MICROBATCHES, loss_fn=torch.nn.functional.mse_loss)
    optimizer = torch.optim.SGD(module.parameters(), LEARNING_RATE)
    inputs = [torch.tensor(x)] if rank == 0 else []
    target = torch.tensor(y) if rank == _LAST else None

    def step() -> float:
        losses: list[torch.Tensor] = []
        optimizer.zero_grad()
        schedule.step(*inputs, target=target, losses=losses, return_outputs=False)
        optimizer.step()
        return sum(loss.item() for loss in losses) / MICROBATCHES

    return step
