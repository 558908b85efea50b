"""The same model from PyTorch's fused parts. Each rank draws the batches for itself."""

import os
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.pipelining import PipelineStage, Schedule1F1B
from torch.nn import functional

from benchmarks import gloo
from benchmarks.race import Lap, Run
from benchmarks.transformer import ADAMW, STAGES, measure, problem
from examples.byte_transformer import CONTEXT, HEADS, MICROBATCHES, Params, position_bias


def linear(*matrices: np.ndarray) -> nn.Linear:
    """One layer that gives the products with all these, side by side."""
    weight = torch.cat([torch.from_numpy(matrix).T for matrix in matrices]).contiguous()
    layer = nn.Linear(*weight.T.shape, bias=False, device="meta")
    layer.weight = nn.Parameter(weight)
    return layer


def norm(width: int) -> nn.RMSNorm:
    return nn.RMSNorm(width, eps=1e-5, elementwise_affine=False)


class Block(nn.Module):
    def __init__(self, layer: Params) -> None:
        super().__init__()
        self.norm = norm(len(layer["merge"]))
        self.project = linear(layer["query"], layer["key"], layer["value"])
        self.merge = linear(layer["merge"])
        self.mlp = nn.Sequential(linear(layer["up"]), nn.ReLU(), linear(layer["down"]))
        self.register_buffer("bias", torch.from_numpy(position_bias(CONTEXT))[None])

    def forward(self, x: Tensor) -> Tensor:
        heads = self.project(self.norm(x)).unflatten(-1, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        mixed = functional.scaled_dot_product_attention(*heads, attn_mask=self.bias)
        x = x + self.merge(mixed.transpose(1, 2).flatten(2))
        return x + self.mlp(self.norm(x))


def cross_entropy(scores: Tensor, targets: Tensor) -> Tensor:
    return functional.cross_entropy(scores.flatten(0, 1), targets.flatten())


def start() -> AbstractContextManager[Run]:
    return gloo.group(_job, STAGES)


def _job(rank: int, width: int) -> Lap | None:
    lap = measure(partial(_stepper, rank), width, dist.barrier, [os.getpid()])
    memory = [None] * STAGES
    dist.all_gather_object(memory, *lap.memory)
    return lap._replace(memory=memory) if rank == 1 else None  # which alone knows the losses


def _stepper(rank: int, width: int) -> Callable[[], float]:
    params, batches = problem(width)
    block = Block(params["layers"][rank])
    if rank == 0:
        table = nn.Embedding.from_pretrained(torch.from_numpy(params["embedding"]), freeze=False)
        module = nn.Sequential(table, block)
    else:
        module = nn.Sequential(block, norm(width), linear(params["readout"]))
    stage = PipelineStage(module, rank, STAGES, torch.device("cpu"))
    schedule = Schedule1F1B(stage, MICROBATCHES, loss_fn=cross_entropy)
    optimizer = torch.optim.AdamW(module.parameters(), **ADAMW, fused=True)

    def step() -> float:
        tokens, targets = (torch.from_numpy(part).long() for part in next(batches))
        losses: list[Tensor] = []
        optimizer.zero_grad()
        if rank == 0:
            schedule.step(tokens)
        else:
            schedule.step(target=targets, losses=losses, return_outputs=False)
        optimizer.step()
        return sum(loss.item() for loss in losses) / MICROBATCHES

    return step
