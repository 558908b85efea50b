"""Checking a loss's gradients against finite differences of its plain call."""

from collections.abc import Callable
from typing import Any

import numpy as np

from oarlock.devices.base import tree
from oarlock.devices.base.errors import BadValueError, real_number, whole_number
from oarlock.devices.base.values import SelectedRows, copied
from oarlock.optim import SGD
from oarlock.program.batches import as_plain, map_values
from oarlock.simulator import Simulator
from oarlock.trainer import Trainer

_STEPS = (1e-6, 1e-8, 1e-4)  # one may straddle a kink, or drown in rounding


def check_gradients(
    loss: Callable[..., Any],
    params: Any,
    *batch: Any,
    devices: int = 2,
    directions: int = 3,
    rtol: float = 1e-4,
    seed: int = 0,
    **options: Any,
) -> None:
    """Raise AssertionError unless a Trainer's gradients give the plain call's slopes.

    Each parameter is moved in a few random `directions`, so the cost does not grow with its size.
    All is computed in float64. `options`, such as `microbatches`, go to the Trainer.
    """
    directions, rtol = whole_number("directions", directions, 1), real_number("rtol", rtol)
    params, batch = map_values(_widened, params), map_values(_widened, batch)
    with Simulator(devices, seed=seed) as simulator:
        value, gradients = Trainer(simulator, loss, params, SGD(0), **options).gradients(*batch)
    leaves, structure = tree.flatten(params)
    trained = [i for i, leaf in enumerate(leaves) if _is_float(leaf)]
    if not trained:
        raise BadValueError("there is no floating-point parameter to check")

    def moved(number: int, by: Any) -> float:
        changed = [leaf + by if i == number else leaf for i, leaf in enumerate(leaves)]
        return float(loss(*copied((tree.unflatten(structure, changed), *as_plain(batch)))))

    random, found = np.random.default_rng(seed), tree.flatten(gradients)[0]
    for number in trained:
        g = found[number].to_dense() if isinstance(found[number], SelectedRows) else found[number]
        for _ in range(directions):
            direction = random.standard_normal(np.shape(g))
            claimed, slopes = float(np.sum(g * direction)), []
            for step in _STEPS:
                rise = moved(number, step * direction) - moved(number, -step * direction)
                slopes.append(rise / (2 * step))
                rounding = 4 * np.finfo(float).eps * abs(value) / _STEPS[0]
                if abs(slopes[-1] - claimed) <= rtol * float(np.linalg.norm(g)) + rounding:
                    break
            else:
                raise AssertionError(
                    f"the gradient of {tree.paths(structure)[number] or 'params'} gives the slope "
                    f"{claimed:.8g} in a random direction, but the loss has {slopes[0]:.8g}"
                )


def _is_float(leaf: Any) -> bool:
    return isinstance(leaf, float | np.ndarray | np.generic) and np.asarray(leaf).dtype.kind == "f"


def _widened(leaf: Any) -> Any:
    return leaf.astype(float) if _is_float(leaf) and type(leaf) is not float else leaf
