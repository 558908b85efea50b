"""The NumPy model and its update as one function under `jax.jit`."""

import os
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp

from benchmarks.gpt_step import measure
from benchmarks.gpt_step.model import LR, WEIGHT_DECAY, Case, loss, problem
from benchmarks.race import Lap, Run, in_a_fresh_process


def start() -> AbstractContextManager[Run]:
    return nullcontext(partial(in_a_fresh_process, _turn))


def _turn(name: str) -> Lap:
    return measure(_stepper, name, [os.getpid()])


@partial(jax.jit, donate_argnums=(0, 1, 2))
def _update(params: Any, means: Any, squares: Any, step: Any, *batch: Any) -> tuple[Any, ...]:
    def changed(p: Any, mean: Any, square: Any) -> Any:
        change = mean / (1 - 0.9**step) / (jnp.sqrt(square / (1 - 0.999**step)) + 1e-8)
        return p * (1 - LR * WEIGHT_DECAY) - LR * change

    value, grads = jax.value_and_grad(loss)(params, *batch, jnp)
    means = jax.tree.map(lambda mean, g: 0.9 * mean + 0.1 * g, means, grads)
    squares = jax.tree.map(lambda square, g: 0.999 * square + 0.001 * g * g, squares, grads)
    return jax.tree.map(changed, params, means, squares), means, squares, step + 1, value


def _stepper(case: Case) -> Callable[[], float]:
    params, batch = problem(case)
    zeros = (jax.tree.map(jnp.zeros_like, params) for _ in range(2))
    held = [jax.device_put(params), *zeros, jnp.float32(1)]

    def step() -> float:
        *held[:], value = jax.block_until_ready(_update(*held, *batch))
        return float(value)

    return step
