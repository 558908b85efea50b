"""`@ol.op`: any Python function, or instance of a class, as one node."""

import functools
import itertools
import reprlib
import zlib
from collections.abc import Callable, Sequence
from copy import deepcopy
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from oarlock.devices.base import tree
from oarlock.devices.base.errors import BadTypeError, BadValueError, TraceError, real_number
from oarlock.devices.base.offsets import Offsets
from oarlock.devices.base.plan import Variables
from oarlock.devices.base.values import (
    Array,
    SelectedRows,
    array_module,
    as_array,
    copied,
    is_array,
    is_array_like,
)
from oarlock.devices.transport.wire import pickled
from oarlock.handles.external.arguments import Arguments
from oarlock.handles.external.rowwise import by_first_sizes
from oarlock.handles.ir.bind import bind_all, is_tracing, tracer
from oarlock.handles.ir.layout import Partitioning, Proposal
from oarlock.handles.ir.op_handle import BuiltIn, Emitter
from oarlock.handles.ir.sizes import Symbol, symbols
from oarlock.handles.ir.spec import Spec, StandIn, spec_of

# While the main scope has this dict, a call works on copies of the instances, which are kept in it.
SCRATCH = "@scratch"

Cost = float | Callable[..., float | None] | None


@dataclass(frozen=True)
class _Declared:
    """What `op` was told."""

    out: Any
    grad: Callable[..., Any] | None
    cost: Cost
    pure: bool = False
    rowwise: bool = False


@dataclass(frozen=True)
class _Recipe:
    """How to build a stateful op's instance, and its name in the main scope."""

    name: str
    build: Callable[[], Any]

    def instance(self, main: Variables) -> Any:
        home = main.get(SCRATCH, main)
        if self.name not in home:
            home[self.name] = deepcopy(main[self.name]) if self.name in main else self._new(main)
        return home[self.name]

    def _new(self, main: Variables) -> Any:
        instance = self.build()
        if watcher := main.get(watcher_name(self.name)):
            watcher.built(instance)
        return instance


def watcher_name(instance: str) -> str:
    """Of what a Trainer keeps beside an instance, to save and load its state."""
    return f"{instance}@watcher"


class _Kernel:
    """Runs on the device: calls the user's code, and holds it to what it declared."""

    def __init__(
        self,
        label: str,
        target: Callable[..., Any] | _Recipe,
        arguments: Arguments,
        dtypes: list[np.dtype[Any]] | None,
        structure: tree.Structure,
    ) -> None:
        self.__name__ = label
        self._target = target
        self._arguments = arguments
        self._dtypes = dtypes
        self._model = tree.unflatten(structure, itertools.repeat(None))  # for its dicts' order

    def __call__(self, main: Variables, *values: Any, shapes: Sequence[Any] = ()) -> Any:
        target = self._target
        if isinstance(target, _Recipe):
            target = target.instance(main)
        # Copied, since the op may write into the same array again for the next micro-batch.
        result = copied(self._arguments.call(target, values))
        if self._dtypes is None:
            return result
        is_lone = len(shapes) == 1 and is_array(result)
        leaves = [result] if is_lone else _leaves_like(self._model, result)
        if not shapes:
            return None
        if len(leaves) != len(shapes):
            raise BadValueError(
                f"{self.__name__} declares {len(shapes)} arrays but returned {len(leaves)} values"
            )
        checked = list(map(self._checked, leaves, shapes, self._dtypes))
        return checked if len(checked) > 1 else checked[0]

    def _checked(self, value: Any, shape: tuple[int | None, ...], dtype: np.dtype[Any]) -> Array:
        if type(value) is np.ndarray and (value.shape, value.dtype) == (shape, dtype):
            return value
        if type(value) in (bool, int, float) and np.result_type(value, dtype) == dtype:
            value = dtype.type(value)
        array = value if type(value) is Offsets else as_array(_adopted(value))
        fits = len(shape) == array.ndim and all(
            size in (None, actual) for size, actual in zip(shape, array.shape, strict=True)
        )
        if not fits or array.dtype != dtype:
            raise BadValueError(
                f"{self.__name__} declares {dtype} of shape {shape} but returned "
                + (
                    f"{array.dtype} of shape {array.shape}"
                    if array.dtype != object
                    else reprlib.repr(value)
                )
            )
        return array


def _leaves_like(model: Any, value: Any) -> list[Any]:
    return tree.flatten(tree.in_order_of(model, value))[0]


def _adopted(value: Any) -> Any:
    return as_array(value).copy() if _is_another_kind(value) else value


def _is_another_kind(value: Any) -> bool:
    is_plain = type(value) is array_module(value).ndarray and value.dtype.isnative
    return not is_plain and is_array_like(value)


def _plain_result(declared: _Declared, result: Any) -> Any:
    """What `out` declares is arrays of their own, in a plain call as on a device."""
    return result if declared.out is None else copied(tree.map_leaves(_adopted, result))


class OpaqueOpHandle(BuiltIn):
    name: str = field(repr=False)
    target: Callable[..., Any] | _Recipe = field(repr=False)
    arguments: Arguments = field(repr=False)
    declared: _Declared = field(repr=False)
    # What `out` says of the results. A size of None is left to the data.
    structure: tree.Structure = field(repr=False)
    specs: tuple[Spec, ...] | None = field(repr=False)

    def __post_init__(self) -> None:
        self.repeatable = self.declared.pure
        if isinstance(self.target, _Recipe) and not self.declared.pure:
            self.state = self.target.name

    @property
    def label(self) -> str:
        return self.name

    @property
    def _shapes(self) -> tuple[tuple[Any, ...], ...]:
        return tuple(spec.shape for spec in self.specs or ())

    def symbols(self) -> Sequence[Symbol]:
        return symbols((self._shapes, self.branch_rows))

    def infer(self, *specs: Spec | None) -> Sequence[Spec] | None:
        return self.specs

    def resized(self, *results: Spec | None) -> dict[str, Any]:
        specs = [
            old.with_shape([a and b for a, b in zip(old.shape, new.shape, strict=True)])
            for old, new in zip(self.specs or (), filter(None, results), strict=True)
        ]
        return {"specs": tuple(specs)} if specs else {}

    def partition_rule(self, proposal: Proposal) -> Partitioning | None:
        return by_first_sizes(self, proposal) if self.declared.rowwise and self.specs else None

    def simulated_seconds(self, *specs: Spec | None) -> float | None:
        cost = self.declared.cost
        if callable(cost):
            args, kwargs = self.arguments.filled(specs)
            cost = cost(*args, **kwargs)
        return None if cost is None else real_number(f"{self.name}'s cost", cost)

    def code(self, emit: Emitter, *args: str) -> str:
        dtypes = None if self.specs is None else [spec.dtype for spec in self.specs]
        kernel = _Kernel(self.name, self.target, self.arguments, dtypes, self.structure)
        shapes = {"shapes": self._shapes} if self.specs else {}
        call = emit.call(kernel, "main", *args, **shapes)
        return call if dtypes is None else emit.on_device(call)

    def grads(
        self, wanted: Sequence[bool], gs: Sequence[Array], outs: Sequence[Array], *args: Any
    ) -> Sequence[Array | None]:
        if self.declared.grad is None:
            return super().grads(wanted, gs, outs, *args)
        chosen = [i for i, is_wanted in enumerate(wanted) if is_wanted]
        gradient = _Gradient(self.name, self.declared.grad, self.arguments, chosen)
        out = [Spec(args[i].shape, args[i].dtype) for i in chosen]
        pairs = zip(gs, outs, strict=True)  # the gradient of a LoDTensor has the same offsets
        g = tree.unflatten(self.structure, [g if y.spec.depth is None else y for g, y in pairs])
        is_free = self.declared.cost is None
        cost = None if is_free else lambda _g, *specs: self.simulated_seconds(*specs)
        results = _apply(f"{self.name}_grad", gradient, _Declared(out, None, cost), (g, *args), {})
        by_input = dict(zip(chosen, results, strict=True))
        return [by_input.get(i) for i in range(len(wanted))]


@dataclass(frozen=True)
class _Gradient:
    """Calls a user's `grad(g, *args)`, and picks the gradients that are wanted."""

    name: str
    function: Callable[..., Any]
    arguments: Arguments
    chosen: list[int]

    def __call__(self, g: Any, *values: Any) -> Array | list[Array]:
        args, kwargs = self.arguments.filled(values)
        grads = self.function(g, *args, **kwargs)
        if len(values) == len(args) == 1 and args[0] is values[0] and is_array(grads):
            return _like(values[0], grads)
        grads = grads if isinstance(grads, tuple | list) else (grads,)
        # The same arguments with each value's number in its place show whose gradient is whose.
        numbered, _ = self.arguments.filled([_Number(i) for i in range(len(values))])
        found: dict[_Number, Array | None] = {}
        for arg, grad in zip(numbered, grads, strict=False):
            leaves = tree.flatten(arg)[0]
            given = [None] * len(leaves) if grad is None else _leaves_like(arg, grad)
            if len(given) != len(leaves):
                raise BadValueError(
                    f"{self.name}'s grad gives {len(given)} values for an argument of "
                    f"{len(leaves)}. A list is not taken for an array"
                )
            found |= {n: v for n, v in zip(leaves, given, strict=True) if type(n) is _Number}
        if missing := [i for i in self.chosen if i not in found]:
            raise BadValueError(
                f"{self.name}'s grad must return a gradient, or None, for each positional "
                f"argument; array {missing[0]} has none"
            )
        return [_like(values[i], found[_Number(i)]) for i in self.chosen]


class _Number(int):
    """Tells a value's number from an integer argument."""


def _like(value: Array, grad: Array | None) -> Array:
    xp = array_module(value)
    return xp.zeros_like(value) if grad is None else xp.asarray(as_array(grad), value.dtype)


def _is_value(leaf: Any) -> bool:
    return isinstance(leaf, StandIn | SelectedRows | Offsets) or is_array(leaf)


def _apply(
    name: str,
    target: Callable[..., Any] | _Recipe,
    declared: _Declared,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
) -> Any:
    arguments, values = Arguments.split(args, kwargs, _is_value)
    structure, specs, out = None, None, declared.out
    if out is not None:
        if callable(out):
            args, kwargs = arguments.filled([*map(spec_of, values)])
            out = out(*args, **kwargs)
        leaves, structure = tree.flatten(out)
        if not all(isinstance(spec, Spec) for spec in leaves):
            raise BadTypeError(f"{name}'s `out` must give a Spec, or a tree of them: {out!r}")
        specs = tuple(Spec(spec.shape, spec.dtype, depth=spec.depth) for spec in leaves)
    handle = OpaqueOpHandle(name, target, arguments, declared, structure, specs)
    return tree.unflatten(structure, bind_all(handle, *values))


_instance_numbers = itertools.count()


class StatefulOp:
    """What calling an `@ol.op` class gives. Each program builds the instance on its device."""

    def __init__(self, build: functools.partial[Any], declared: _Declared) -> None:
        self._name = build.func.__name__
        if any(isinstance(leaf, StandIn) for leaf in tree.flatten((build.args, build.keywords))[0]):
            raise TraceError(
                f"{self._name} is built from a traced value. Build it from plain ones, and pass "
                f"arrays to the instance: {self._name}(...)(x)"
            )
        recorder = tracer.get()
        if recorder is None:
            number = str(next(_instance_numbers))
        else:  # a later trace finds the same instance, unless it asks for a different one
            arguments = zlib.crc32(pickled((build.args, build.keywords)).data)
            number = f"{recorder.instance_key(self._name)}.{arguments:08x}"
        self._recipe = _Recipe(f"{self._name}@{number}", build)
        self._declared = declared

    @functools.cached_property
    def _local(self) -> Any:
        return self._recipe.build()

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if not is_tracing():
            return _plain_result(self._declared, self._local(*args, **kwargs))
        return _apply(self._name, self._recipe, self._declared, args, kwargs)


def op(
    function: Callable[..., Any] | None = None,
    /,
    *,
    out: Any = None,
    grad: Callable[..., Any] | None = None,
    cost: Cost = None,
    pure: bool = False,
    rowwise: bool = False,
) -> Any:
    """Make a function, or a class with `__call__`, one node that runs on real, read-only values.

    `out` is a Spec, a tree of them, or a function from the arguments, with Specs for arrays, to
    that. `grad(g, *args)` returns the gradient of each positional argument, or None.
    `cost` is its seconds on a simulator, and its gradient's: a number, or a function like `out`.
    `pure` says that it draws nothing and has no effects, so that `recompute` may run it again,
    and of a class that calls do not change its instance. The op sees the whole batch in one call,
    unless `rowwise` promises that it may be given any run of rows, in order.
    """
    if function is None:
        return functools.partial(op, out=out, grad=grad, cost=cost, pure=pure, rowwise=rowwise)
    if not callable(function):
        raise BadTypeError(f"ol.op takes a function or a class, not {function!r}")
    if grad is not None and out is None:
        raise BadValueError("an op with `grad` must declare `out` too")
    if cost is not None and not callable(cost):
        real_number("cost", cost)
    declared = _Declared(out, grad, cost, bool(pure), bool(rowwise))
    name = getattr(function, "__name__", type(function).__name__)

    @functools.wraps(function, updated=())
    def call(*args: Any, **kwargs: Any) -> Any:
        if isinstance(function, type):
            return StatefulOp(functools.partial(function, *args, **kwargs), declared)
        if not is_tracing():
            return _plain_result(declared, function(*args, **kwargs))
        return _apply(name, function, declared, args, kwargs)

    return call
