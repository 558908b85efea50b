"""What a CPU's kernel can compute: vector code for each dtype and function, with NumPy's meaning.

The rest, such as integer division and arctan2, is left to NumPy's own loops.
"""

import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from oarlock.graph.kernels.cpu import elementary
from oarlock.graph.kernels.cpu.values import BOOL, Vector
from oarlock.graph.kernels.dtypes import DType, computed, is_narrow

Rule = Callable[..., Any]


def _intrinsic(name: str) -> Rule:
    return lambda x, *others: x.intrinsic(name, *others)


def _logical(rule: Rule) -> Rule:
    return lambda *operands: rule(*(x.astype(BOOL) for x in operands))


def _root(x: Vector) -> Vector:
    """A power of -0.0 is that of 0.0, and of -inf that of inf."""
    return (x + 0.0).intrinsic("sqrt").unless(x.equals(-math.inf), math.inf)


def _inverse_root(x: Vector) -> Vector:
    return x.like(1) / _root(x)


# By the exponent, which must be a constant.
POWERS: dict[float, Rule] = {
    -2: lambda x: POWERS[2](POWERS[-1](x)),
    -1.5: lambda x: POWERS[3](_inverse_root(x)),
    -1: lambda x: x.like(1) / x,
    -0.5: _inverse_root,
    0.5: _intrinsic("sqrt"),
    1: lambda x: x,
    2: lambda x: x * x,
    3: lambda x: x * x * x,
}
# These are long, so each is a function in the IR.
ELEMENTARY: dict[str, Rule] = {
    name: getattr(elementary, name)
    for name in ("cos", "erf", "exp", "expit", "log", "log1p", "sin", "tanh")
}
# By the kinds of their operands.
_RULES: dict[str, dict[str, Any]] = {
    "biuf": {
        "copy": lambda x: x,
        "broadcast": lambda x: x,
        "where": lambda condition, x, y: x.where(condition, y),
        "equal": Vector.equals,
        "not_equal": Vector.differs,
        "less": operator.lt,
        "less_equal": operator.le,
        "greater": operator.gt,
        "greater_equal": operator.ge,
        "logical_and": _logical(operator.and_),
        "logical_or": _logical(operator.or_),
        "logical_xor": _logical(operator.xor),
        "logical_not": _logical(operator.invert),
    },
    "biu": {
        "bitwise_and": operator.and_,
        "bitwise_or": operator.or_,
        "bitwise_xor": operator.xor,
        "invert": operator.invert,
        "maximum": lambda x, y: x.where(x > y, y),
        "minimum": lambda x, y: x.where(x < y, y),
    },
    "b": {"add": operator.or_, "multiply": operator.and_},
    "iuf": {
        "add": operator.add,
        "subtract": operator.sub,
        "multiply": operator.mul,
        "negative": operator.neg,
        "positive": lambda x: x,
        "square": POWERS[2],
    },
    "f": {
        **ELEMENTARY,
        **{
            n: _intrinsic(n) for n in ("ceil", "copysign", "fabs", "floor", "rint", "sqrt", "trunc")
        },
        "absolute": abs,
        "divide": operator.truediv,
        "reciprocal": POWERS[-1],
        "sign": lambda x: x.like(1).where(x > 0, 0).unless(x < 0, -1).unless(x.is_nan, x),
        "maximum": lambda x, y: x.where(x > y, y).unless(x.is_nan, x),
        "minimum": lambda x, y: x.where(x < y, y).unless(x.is_nan, x),
        "isnan": lambda x: x.is_nan,
        "isinf": lambda x: abs(x).equals(math.inf),
        "isfinite": lambda x: abs(x) < math.inf,
    },
}
RULES: dict[tuple[str, str], Rule] = {
    (name, kind): rule
    for kinds, rules in _RULES.items()
    for name, rule in rules.items()
    for kind in kinds
}
STARTS = {"add": 0, "maximum": -math.inf, "minimum": math.inf}  # of a reduction


def power(x: Vector, exponent: float, dtype: DType) -> Vector:
    """NumPy takes a power of 0.5 for a square root only in float32 and float64."""
    return _root(x) if exponent == 0.5 and is_narrow(dtype) else POWERS[exponent](x)


def stored(dtype: DType) -> DType:
    """The type that LLVM knows a value by while it lies in memory."""
    if dtype.name == "bfloat16":
        return np.dtype(np.uint16)
    return np.dtype(np.uint8) if dtype == BOOL else dtype


def unpacked(x: Vector, dtype: DType) -> Vector:
    """From the type that is stored to the one that is computed with."""
    if dtype.name == "bfloat16":
        return (x.astype(np.uint32) << 16).view(np.float32)
    return x.astype(computed(dtype))


def packed(x: Vector, dtype: DType) -> Vector:
    """The reverse, of a value that has been rounded."""
    if dtype.name == "bfloat16":
        return (x.view(np.uint32) >> 16).astype(np.uint16)
    return x.astype(stored(dtype))


def converted(x: Vector, dtype: DType) -> Vector:
    """To the nearest value of a dtype, and a tie to the even one."""
    x = x.astype(computed(dtype))
    if dtype.name == "bfloat16":
        bits = x.view(np.uint32)
        nearest = (bits + 0x7FFF + (bits >> 16 & 1)).unless(x.is_nan, bits | 0x400000)
        return (nearest & 0xFFFF0000).view(np.float32)
    return x.astype(dtype).astype(x.dtype) if is_narrow(dtype) else x
