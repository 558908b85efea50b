"""Ops that treat each element by itself."""

import math
import operator
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from oarlock.devices import tree
from oarlock.devices.errors import BadTypeError
from oarlock.devices.values import NUMBERS, Array, copied
from oarlock.handles.bind import bind
from oarlock.handles.op_handle import Emitter, Primitive
from oarlock.handles.spec import Spec, StandIn, broadcast_shapes, keeps_sums, result_type, spec_of


def _unchanged(g: Array, *_: Array) -> Array:
    return g


def _negated(g: Array, *_: Array) -> Array:
    return -g


def _share(g: Array, wins: Array, x: Array, other: Array) -> Array:
    """Two arrays split a tie. Against a number the gradient there is 0, as ReLU's is at 0."""
    return g * wins if type(other) in NUMBERS else np.where(x == other, 0.5 * g, g * wins)


def _power_base(g: Array, _: Array, x: Array, y: Array) -> Array:
    if type(y) in NUMBERS:
        return g * y * (x if y == 2 else x ** (y - 1)) if y else None
    return g * y * x ** np.where(y == 0, 1, y - 1)


def _power_exponent(g: Array, out: Array, x: Array, _: Array) -> Array:
    return g * out * np.log(np.where(x == 0, 1, x))


# For each input of a ufunc, its gradient from (the result's gradient, the result, *the inputs).
_GRADIENTS: dict[str, list[Any]] = {
    "add": [_unchanged, _unchanged],
    "subtract": [_unchanged, _negated],
    "multiply": [lambda g, _, x, y: g * y, lambda g, _, x, y: g * x],
    "divide": [lambda g, _, x, y: g / y, lambda g, out, x, y: -(g / y) * out],
    "power": [_power_base, _power_exponent],
    "remainder": [_unchanged, lambda g, _, x, y: -g * (x // y)],
    "negative": [_negated],
    "positive": [_unchanged],
    "conjugate": [_unchanged],
    "absolute": [lambda g, _, x: g * np.sign(x)],
    "square": [lambda g, _, x: g * 2 * x],
    "sqrt": [lambda g, out, _: g * 0.5 / out],
    "cbrt": [lambda g, out, _: g / (3 * out * out)],
    "reciprocal": [lambda g, out, _: -g * out * out],
    "exp": [lambda g, out, _: g * out],
    "exp2": [lambda g, out, _: g * out * math.log(2)],
    "expm1": [lambda g, out, _: g * (out + 1)],
    "log": [lambda g, _, x: g / x],
    "log2": [lambda g, _, x: g / (x * math.log(2))],
    "log10": [lambda g, _, x: g / (x * math.log(10))],
    "log1p": [lambda g, _, x: g / (1 + x)],
    "logaddexp": [
        lambda g, out, x, y: g * np.exp(x - out),
        lambda g, out, x, y: g * np.exp(y - out),
    ],
    "sin": [lambda g, _, x: g * np.cos(x)],
    "cos": [lambda g, _, x: -g * np.sin(x)],
    "tan": [lambda g, out, _: g * (1 + out * out)],
    "arcsin": [lambda g, _, x: g / np.sqrt(1 - x * x)],
    "arccos": [lambda g, _, x: -g / np.sqrt(1 - x * x)],
    "arctan": [lambda g, _, x: g / (1 + x * x)],
    "arctan2": [
        lambda g, _, y, x: g * x / (x * x + y * y),
        lambda g, _, y, x: -g * y / (x * x + y * y),
    ],
    "hypot": [lambda g, out, x, y: g * x / out, lambda g, out, x, y: g * y / out],
    "sinh": [lambda g, _, x: g * np.cosh(x)],
    "cosh": [lambda g, _, x: g * np.sinh(x)],
    "tanh": [lambda g, out, _: g * (1 - out * out)],
    "arcsinh": [lambda g, _, x: g / np.sqrt(x * x + 1)],
    "arccosh": [lambda g, _, x: g / np.sqrt(x * x - 1)],
    "arctanh": [lambda g, _, x: g / (1 - x * x)],
    "maximum": [
        lambda g, _, x, y: _share(g, x > y, x, y),
        lambda g, _, x, y: _share(g, y > x, y, x),
    ],
    "minimum": [
        lambda g, _, x, y: _share(g, x < y, x, y),
        lambda g, _, x, y: _share(g, y < x, y, x),
    ],
    # SciPy's
    "erf": [lambda g, _, x: g * np.exp(-x * x) * (2 / math.sqrt(math.pi))],
    "expit": [lambda g, out, _: g * out * (1 - out)],
}
_GRADIENTS |= {"fabs": _GRADIENTS["absolute"], "float_power": _GRADIENTS["power"]}
_STEPWISE = {"ceil", "floor", "floor_divide", "rint", "sign", "trunc"}  # the gradient is zero

_TRANSCENDENTAL = re.compile(r"arc|cbrt|cos|erf|exp|hypot|log(?!ical)|power|sin|tan")
_ADDS = {"add": (0, 1), "subtract": (0, 1), "negative": (0,), "positive": (0,)}
_SCALES = {"multiply": (1, 1), "divide": (1, -1), "reciprocal": (-1,)}


class Ufunc(Primitive):
    """Any element-wise ufunc with one result, NumPy's or another library's."""

    fresh = writes_anywhere = True

    def __init__(self, ufunc: np.ufunc) -> None:
        self.ufunc = ufunc
        name = ufunc.__name__
        self.overwrites = range(ufunc.nin)
        self.is_transcendental = bool(_TRANSCENDENTAL.match(name))
        self.differentiable = name not in _STEPWISE
        self.adds, self.scales = _ADDS.get(name, ()), _SCALES.get(name, ())

    @property
    def label(self) -> str:
        return self.ufunc.__name__

    @property
    def is_uniform(self) -> bool:
        """Whether a floating result has the dtype that both inputs are converted to."""
        return "ff->f" in self.ufunc.types and "dd->d" in self.ufunc.types

    def infer(self, *specs: Spec) -> Spec:
        try:
            dtype = self.ufunc.resolve_dtypes((*(spec.promotes_as for spec in specs), None))[-1]
        except TypeError as error:
            dtypes = " and ".join(str(spec.dtype) for spec in specs)
            raise BadTypeError(f"{self.label} does not take {dtypes}: {error}") from None
        return Spec(broadcast_shapes(*(spec.shape for spec in specs)), dtype)

    def code(self, emit: Emitter, *args: str) -> str:
        is_numpys = getattr(np, self.label, None) is self.ufunc
        out = [f"out={emit.out}"] if emit.out else []
        return emit.call(f"xp.{self.label}" if is_numpys else self.ufunc, *args, *out)

    def grad(self, index: int, g: Array, out: Array, *args: Any) -> Array | None:
        if self.label not in _GRADIENTS:
            return super().grad(index, g, out, *args)
        return _GRADIENTS[self.label][index](g, out, *args)


# Python's operators, by the ufunc that arrays use for each.
PYTHON_OPERATORS: dict[np.ufunc, tuple[str, Callable[..., Any]]] = {
    np.add: ("{} + {}", operator.add),
    np.subtract: ("{} - {}", operator.sub),
    np.multiply: ("{} * {}", operator.mul),
    np.divide: ("{} / {}", operator.truediv),
    np.floor_divide: ("{} // {}", operator.floordiv),
    np.remainder: ("{} % {}", operator.mod),
    np.power: ("({}) ** {}", operator.pow),
    np.bitwise_and: ("{} & {}", operator.and_),
    np.bitwise_or: ("{} | {}", operator.or_),
    np.bitwise_xor: ("{} ^ {}", operator.xor),
    np.left_shift: ("{} << {}", operator.lshift),
    np.right_shift: ("{} >> {}", operator.rshift),
    np.less: ("{} < {}", operator.lt),
    np.less_equal: ("{} <= {}", operator.le),
    np.greater: ("{} > {}", operator.gt),
    np.greater_equal: ("{} >= {}", operator.ge),
    np.equal: ("{} == {}", operator.eq),
    np.not_equal: ("{} != {}", operator.ne),
    np.negative: ("-{}", operator.neg),
    np.positive: ("+{}", operator.pos),
    np.invert: ("~{}", operator.invert),
    np.absolute: ("abs({})", abs),
}


class PythonArithmetic(Ufunc):
    """An operator on Python numbers, whose result is again one and so stays weak."""

    def infer(self, *specs: Spec) -> Spec:
        spec = spec_of(PYTHON_OPERATORS[self.ufunc][1](*(spec.example for spec in specs)))
        assert spec is not None
        return spec

    def code(self, emit: Emitter, *args: str) -> str:
        spec = self.outputs[0].spec
        if self.ufunc is np.power and spec is not None and spec.dtype.kind == "i":
            return emit.call(integer_power, *args)
        return PYTHON_OPERATORS[self.ufunc][0].format(*args)


def integer_power(base: int, exponent: int) -> Any:
    if exponent < 0:
        raise ValueError(
            f"{base} ** {exponent} was traced as an integer; make the base a float: {base}.0"
        )
    return base**exponent


class Where(Primitive):
    fresh = True
    adds = (1, 2)

    def infer(self, *specs: Spec) -> Spec:
        return Spec(broadcast_shapes(*(spec.shape for spec in specs)), result_type(*specs[1:]))

    def code(self, emit: Emitter, *args: str) -> str:
        return emit.call("xp.where", *args)

    def grad(self, index: int, g: Array, out: Array, *args: Any) -> Array | None:
        return [None, np.where(args[0], g, 0), np.where(args[0], 0, g)][index]


@dataclass(eq=False, repr=False)
class Cast(Primitive):
    """To another dtype, or from a Python number to an array."""

    dtype: np.dtype[Any]

    def infer(self, *specs: Spec) -> Spec:
        self.adds = (0,) if keeps_sums(specs[0], self.dtype) else ()
        return Spec(specs[0].shape, self.dtype)

    def code(self, emit: Emitter, *args: str) -> str:
        return emit.call("xp.asarray", *args, dtype=self.dtype)

    def grad(self, index: int, g: Array, out: Array, *args: Any) -> Array:
        return g


class Identity(Primitive):
    adds = (0,)
    rearranges = is_view = True

    def run(self, *values: Any) -> Any:
        return values[0]

    def infer(self, *specs: Spec | None) -> Spec | None:
        return specs[0]

    def code(self, emit: Emitter, *args: str) -> str:
        return args[0]

    def grad(self, index: int, g: Array, out: Array, *args: Any) -> Array:
        return g


class StopGradient(Identity):
    differentiable = False


def stop_gradient(x: Any) -> Any:
    """A copy of `x`, an array or a tree, that is a constant to the backward pass."""
    return tree.map_leaves(
        lambda v: bind(StopGradient(), v) if isinstance(v, StandIn) else copied(v), x
    )
