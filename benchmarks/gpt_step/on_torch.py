"""The same model from PyTorch's fused parts, in one process. Or only its weights' products."""

import os
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.utils._pytree import tree_leaves, tree_map

from benchmarks.gpt_step import measure
from benchmarks.gpt_step.model import HEADS, LR, WEIGHT_DECAY, Case, problem
from benchmarks.race import Lap, Run, in_a_fresh_process


def start(how: str) -> AbstractContextManager[Run]:
    return nullcontext(partial(in_a_fresh_process, _turn, how))


def _turn(how: str, name: str) -> Lap:
    torch.set_num_threads(len(os.sched_getaffinity(0)))
    stepper = _products if how == "products" else partial(_stepper, how == "compiled")
    return measure(stepper, name, [os.getpid()])


def _loss(p: dict[str, Any], ids: Tensor, targets: Tensor) -> Tensor:
    def linear(q: dict[str, Tensor], x: Tensor) -> Tensor:
        return functional.linear(x, q["w"].T, q["b"])

    def norm(q: dict[str, Tensor], x: Tensor) -> Tensor:
        return functional.layer_norm(x, x.shape[-1:], q["w"], q["b"])

    x = functional.embedding(ids, p["wte"]) + p["wpe"]
    for q in p["layers"]:
        parts = linear(q["qkv"], norm(q["n1"], x)).chunk(3, -1)
        heads = (t.unflatten(-1, (HEADS, -1)).transpose(1, 2) for t in parts)
        mixed = functional.scaled_dot_product_attention(*heads, is_causal=True)
        x = x + linear(q["out"], mixed.transpose(1, 2).reshape(x.shape))
        h = functional.gelu(linear(q["up"], norm(q["n2"], x)), approximate="tanh")
        x = x + linear(q["down"], h)
    logits = functional.linear(norm(p["n"], x), p["wte"])
    return functional.cross_entropy(logits.flatten(0, 1), targets.flatten())


def _stepper(is_compiled: bool, case: Case) -> Callable[[], float]:
    params, batch = problem(case)
    p = tree_map(lambda x: torch.from_numpy(x).requires_grad_(), params)
    optimizer = torch.optim.AdamW(tree_leaves(p), LR, weight_decay=WEIGHT_DECAY, fused=True)
    loss = torch.compile(_loss, dynamic=False) if is_compiled else _loss

    def step() -> float:
        optimizer.zero_grad()
        value = loss(p, *map(torch.from_numpy, batch))
        value.backward()
        optimizer.step()
        return value.item()

    return step


def _products(case: Case) -> Callable[[], float]:
    """Three for each weight: its result, and both gradients. Attention's are left out."""
    params, _ = problem(case)
    names = ("qkv", "out", "up", "down")
    matrices = [params["wte"].T, *(q[name]["w"] for q in params["layers"] for name in names)]
    weights = [*map(torch.from_numpy, matrices)]
    rows = {n: torch.randn(case.sequences * case.tokens, n) for w in weights for n in w.shape}

    def step() -> float:
        for w in weights:
            x, g = (rows[n] for n in w.shape)
            for a, b in ((x, w), (g, w.T), (x.T, g)):
                torch.mm(a, b)
        return 0.0

    return step
