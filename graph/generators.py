"""Random generators that a traced function can reach. A draw from one would be frozen into it."""

import inspect
import pickle
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numpy as np


def generators_of(function: Callable[..., Any]) -> list[Any]:
    """NumPy's global one, and those that the function, or functions that it names, refer to."""
    found: list[Any] = [np.random]
    pending, seen = [function], {function.__code__} if inspect.isfunction(function) else set()
    while pending:
        with suppress(TypeError, ValueError):  # no Python function, or an empty cell
            names = inspect.getclosurevars(pending.pop())
            for value in (*names.nonlocals.values(), *names.globals.values()):
                if type(value) in (np.random.Generator, np.random.RandomState):
                    found.append(getattr(value, "bit_generator", value))
                elif inspect.isfunction(value) and value.__code__ not in seen:
                    seen.add(value.__code__)
                    pending.append(value)
    return found


def progress(generators: list[Any]) -> bytes:
    """Changes with every draw."""
    return pickle.dumps(
        [g.state if hasattr(g, "state") else g.get_state(False) for g in generators]
    )
