"""A function with no rule runs forward only. What it does is found by calling it on samples."""

import math
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np

from oarlock.devices.base import tree
from oarlock.devices.base.errors import TraceError
from oarlock.devices.base.values import NUMBERS, is_array, on_host
from oarlock.graph.numpy_api.common import array, operand
from oarlock.graph.tracing.traced import Traced, TracedSize
from oarlock.handles.external.arguments import Arguments
from oarlock.handles.external.foreign import Foreign, ForeignCall
from oarlock.handles.ir.bind import bind_all, tracer
from oarlock.handles.ir.sizes import Dim, hint, symbols
from oarlock.handles.ir.spec import Spec

_MOST_ELEMENTS = 1 << 26  # of a sample
_WRITE_FILES = (np.save, np.savez, np.savez_compressed, np.savetxt)

# Unlike each other, so that a size or a dtype that depends on the data shows. The first, as
# integers, can index almost anything, and the third is sorted.
_FILLS: list[Callable[["np.random.Generator", int], Any]] = [
    lambda rng, size: rng.uniform(0.1, 1.9, size),
    lambda rng, size: rng.normal(0, 3, size),
    lambda rng, size: np.arange(size) + rng.uniform(2, 3),
    lambda rng, size: np.zeros(size),
    lambda rng, size: np.ones(size),
]
_ZEROS = 3


class _Trial(NamedTuple):
    fill: int
    sizes: dict[str, int]
    values: list[Any]
    results: list[Any]
    structure: tree.Structure


def forward_only(name: str, function: Any, args: Any, options: dict[str, Any]) -> Any:
    leaves, structure = tree.flatten((args, options))
    leaves = [int(x) if type(x) is TracedSize and hint(x._dim) is not None else x for x in leaves]
    args, options = tree.unflatten(structure, leaves)
    if not any(isinstance(leaf, Traced) for leaf in leaves):  # it came here by a size, or `like`
        result = function(*args, **options)
        return array(result).copy() if is_array(result) else result
    if function in _WRITE_FILES:
        raise _refusal(name, "writes a file")
    kinds = (*NUMBERS, np.generic, np.ndarray)
    arguments, given = Arguments.split(args, options, lambda leaf: isinstance(leaf, kinds))
    call, inputs = ForeignCall(name, function, arguments), [*map(operand, given)]
    with _on_samples():
        trials = _trials(call, inputs)
    types = tuple(
        (_shape(trials, inputs, number), result.dtype)
        for number, result in enumerate(trials[0].results)
    )
    results = bind_all(Foreign(call, types), *inputs)
    for trial in trials:
        for result, sample in zip(results, trial.results, strict=True):
            for x, value in zip(inputs, trial.values, strict=True):
                if isinstance(x, Traced) and np.may_share_memory(sample, value):
                    result.as_view_of(x)
    return tree.unflatten(trials[0].structure, results)


def _refusal(name: str, why: str) -> TraceError:
    return TraceError(
        f"{name} cannot be traced: it has no rule, and {why}. Compose it from the functions that "
        "have one, or move this code into an @ol.op"
    )


@contextmanager
def _on_samples() -> Iterator[None]:
    token = tracer.set(None)
    try:
        with np.errstate(all="ignore"), warnings.catch_warnings(action="ignore"):
            yield
    finally:
        tracer.reset(token)


def _sample(x: Any, fill: int, sizes: dict[str, int], rng: "np.random.Generator") -> Any:
    if not isinstance(x, Traced):
        return on_host(x) if is_array(x) else x
    shape, dtype = x.spec.at(sizes).shape, x.dtype
    values = _FILLS[fill](rng, math.prod(shape)).reshape(shape)
    if dtype.kind == "c":
        values = values + 1j * _FILLS[fill](rng, values.size).reshape(shape)
    values = np.asarray(values >= 1 if dtype.kind == "b" else values).astype(dtype)
    return values.item() if x.spec.weak else values


def _trials(call: ForeignCall, inputs: list[Any]) -> list[_Trial]:
    """Those that succeed. They speak for the present sizes only, which are therefore pinned."""
    specs = [x.spec for x in inputs if isinstance(x, Traced)]
    dims = tuple(dim for spec in specs for dim in spec.shape)
    for dim in dims:
        if hint(dim) is not None:
            int(dim)
    trials, errors, rng = [], [], np.random.default_rng(0)
    for fill in range(len(_FILLS)):
        sizes = {s.name: 4 + fill if s.hint is None else s.hint for s in symbols(dims)}
        if any(math.prod(spec.at(sizes).shape) > _MOST_ELEMENTS for spec in specs):
            raise _refusal(call.name, "its arguments are too large to try it on samples")
        values = [_sample(x, fill, sizes, rng) for x in inputs]
        try:
            # Zeros may be divided by each other, and LAPACK complains aloud of the NaNs.
            with np.errstate(invalid="raise" if fill == _ZEROS else "ignore"):
                trials.append(_Trial(fill, sizes, values, *call(values)))
        except Exception as error:
            errors.append(error)
    if any("read-only" in str(error) for error in errors):
        raise _refusal(call.name, "writes in place (write `x[key] = value`, or use its result)")
    if not trials:
        raise _refusal(call.name, f"fails on samples of its arguments ({errors[0]})")
    results = [x for trial in trials for x in trial.results]
    if not results or not all(map(_is_numeric, results)):
        raise _refusal(call.name, "gives something other than arrays of numbers")
    if len({(t.structure, *((x.ndim, x.dtype) for x in t.results)) for t in trials}) > 1:
        raise _refusal(call.name, "the data decides the type of its result")
    return trials


def _is_numeric(x: Any) -> bool:
    return (type(x) is np.ndarray or isinstance(x, np.generic)) and x.dtype.kind in "biufc"


def _shape(trials: list[_Trial], inputs: Sequence[Any], number: int) -> tuple[Dim | None, ...]:
    """A result's shape. A size that only the data tells may be an input's."""
    specs: list[Spec] = [x.spec for x in inputs if isinstance(x, Traced)]
    unknown = [dim for spec in specs for dim in spec.shape if hint(dim) is None]
    shape: list[Dim | None] = []
    for seen in zip(*(trial.results[number].shape for trial in trials), strict=True):
        fits = (
            dim
            for dim in (seen[0], *unknown)
            if seen == tuple(dim if type(dim) is int else dim.at(t.sizes) for t in trials)
        )
        shape.append(next(fits, None))
    return tuple(shape)
