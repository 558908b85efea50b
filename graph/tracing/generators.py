"""Random generators that a traced function can reach. A draw from one would be frozen into it."""

import functools
import inspect
import itertools
import pickle
import random
import sys
import types
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from typing import Any

import numpy as np

# Among the generators: the code may make one of its own, seeded by the system.
UNSEEDED = "unseeded"

_MAKERS = {"default_rng", "RandomState", "Generator", "Random", "SystemRandom", "urandom"}
_LIBRARIES = {"numpy", "oarlock", "ray", "scipy", "torch", *sys.stdlib_module_names}
_MOST_ITEMS = 64  # of one container, which may be a data set
_MOST_OBJECTS = 5000


def generators_of(function: Callable[..., Any]) -> list[Any]:
    """NumPy's global one, and those that the user's code and objects refer to."""
    kinds = np.random.BitGenerator, np.random.RandomState, random.Random  # NumPy loads them late
    found: list[Any] = [np.random]
    pending: deque[Any] = deque([function])
    seen: dict[int, Any] = {}
    while pending and len(seen) < _MOST_OBJECTS:
        value = pending.popleft()
        if id(value) in seen:
            continue
        seen[id(value)] = value
        kind = type(value)
        if issubclass(kind, random.SystemRandom):
            found.append(UNSEEDED)
        elif issubclass(kind, kinds) or value is random:
            found.append(value)
        elif kind is types.FunctionType and _is_users(value):
            names = set(_names(value.__code__))
            found += [UNSEEDED] * bool(names & _MAKERS)
            pending += _named_by(value, names)
        else:
            pending += itertools.islice(_held_by(value), _MOST_ITEMS)
    return found


def _is_users(definition: Any) -> bool:
    name = definition.__name__ if inspect.ismodule(definition) else definition.__module__
    return str(name).partition(".")[0] not in _LIBRARIES


def _names(code: types.CodeType) -> Iterator[str]:
    yield from code.co_names
    for inner in code.co_consts:
        yield from _names(inner) if isinstance(inner, types.CodeType) else ()


def _named_by(function: types.FunctionType, names: set[str]) -> list[Any]:
    values: list[Any] = [function.__defaults__, function.__kwdefaults__]
    values += [function.__globals__.get(name) for name in names]
    for cell in function.__closure__ or ():
        with suppress(ValueError):  # it is empty
            values.append(cell.cell_contents)
    modules = [vars(v) for v in values if type(v) is types.ModuleType and _is_users(v)]
    return values + [module.get(name) for module in modules for name in names]


def _held_by(value: Any) -> Iterable[Any]:
    kind = type(value)
    if kind is np.random.Generator:
        return [value.bit_generator]
    if issubclass(kind, dict | list | tuple):
        return value.values() if issubclass(kind, dict) else value  # type: ignore[no-any-return]
    if kind is functools.partial:
        return value.func, value.args, value.keywords
    if callable(value) and kind.__name__.endswith("method"):
        return getattr(value, "__self__", None), getattr(value, "__func__", None)
    if issubclass(kind, type):
        return [*value.__bases__, *vars(value).values()] if _is_users(value) else ()
    if _is_users(kind) or kind in (types.SimpleNamespace, types.FunctionType):
        with suppress(TypeError):  # it has slots
            return [kind, *vars(value).values()]
    return ()


def progress(generators: list[Any]) -> bytes:
    """Changes with every draw."""
    return pickle.dumps([_state(g) for g in generators if g is not UNSEEDED])


def _state(generator: Any) -> Any:
    if isinstance(generator, np.random.BitGenerator):
        return generator.state
    is_pythons = generator is random or isinstance(generator, random.Random)
    return generator.getstate() if is_pythons else generator.get_state(False)
