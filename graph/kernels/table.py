"""What a kernel can compute: C for each dtype and function, with NumPy's meaning."""

import sys
from functools import cache
from typing import Any, NamedTuple

import numpy as np

DType = np.dtype[Any]


class CType(NamedTuple):
    kind: str  # as NumPy's, though "f" for bfloat16 too
    stored: str
    computed: str

    @property
    def is_narrow(self) -> bool:
        """Whether it is stored as bits, and computed in float."""
        return self.stored != self.computed


_INTEGERS = {8: "char", 16: "short", 32: "int", 64: "long long"}
C_TYPES = {
    "bool": CType("b", "bool", "bool"),
    "float16": CType("f", "unsigned short", "float"),
    "bfloat16": CType("f", "unsigned short", "float"),
    "float32": CType("f", "float", "float"),
    "float64": CType("f", "double", "double"),
    **{f"int{n}": CType("i", f"signed {c}", f"signed {c}") for n, c in _INTEGERS.items()},
    **{f"uint{n}": CType("u", f"unsigned {c}", f"unsigned {c}") for n, c in _INTEGERS.items()},
}

_SAME_NAME = "cbrt ceil cos cosh erf erfc exp exp2 expm1 fabs floor log log10 log1p log2 rint"
_SAME_NAME += " sin sinh sqrt tan tanh trunc"
_INVERSES = ("cos", "cosh", "sin", "sinh", "tan", "tanh")

# By the kinds of their operands. {f} ends the name of a C function that takes floats.
_EXPRESSIONS = {
    "biuf": {
        "copy": "{0}",
        "broadcast": "{0}",
        "where": "{0} ? {1} : {2}",
        "equal": "{0} == {1}",
        "not_equal": "{0} != {1}",
        "less": "{0} < {1}",
        "less_equal": "{0} <= {1}",
        "greater": "{0} > {1}",
        "greater_equal": "{0} >= {1}",
        "logical_and": "{0} && {1}",
        "logical_or": "{0} || {1}",
        "logical_xor": "!{0} != !{1}",
        "logical_not": "!{0}",
    },
    "biu": {
        "bitwise_and": "{0} & {1}",
        "bitwise_or": "{0} | {1}",
        "bitwise_xor": "{0} ^ {1}",
        "maximum": "{0} > {1} ? {0} : {1}",
        "minimum": "{0} < {1} ? {0} : {1}",
    },
    "b": {"add": "{0} || {1}", "multiply": "{0} && {1}", "invert": "!{0}"},
    "iu": {  # C lets only unsigned integers wrap around
        "add": "wrapping({0}) + wrapping({1})",
        "subtract": "wrapping({0}) - wrapping({1})",
        "multiply": "wrapping({0}) * wrapping({1})",
        "negative": "0 - wrapping({0})",
        "invert": "~{0}",
    },
    "f": {
        **{name: name + "{f}({0})" for name in _SAME_NAME.split()},
        **{f"arc{name}": "a" + name + "{f}({0})" for name in _INVERSES},
        "add": "{0} + {1}",
        "subtract": "{0} - {1}",
        "multiply": "{0} * {1}",
        "divide": "{0} / {1}",
        "negative": "-{0}",
        "positive": "{0}",
        "reciprocal": "1 / {0}",
        "square": "{0} * {0}",
        "power": "{1} == 2 ? {0} * {0} : pow{f}({0}, {1})",
        "absolute": "fabs{f}({0})",
        "sign": "{0} != {0} ? {0} : ({0} > 0) - ({0} < 0)",
        "copysign": "copysign{f}({0}, {1})",
        "arctan2": "atan2{f}({0}, {1})",
        "hypot": "hypot{f}({0}, {1})",
        "expit": "1 / (1 + exp{f}(-{0}))",
        "maximum": "{0} > {1} || {0} != {0} ? {0} : {1}",
        "minimum": "{0} < {1} || {0} != {0} ? {0} : {1}",
        "fmax": "{0} > {1} || {1} != {1} ? {0} : {1}",
        "fmin": "{0} < {1} || {1} != {1} ? {0} : {1}",
        "isnan": "{0} != {0}",
        "isinf": "fabs{f}({0}) == infinity()",
        "isfinite": "fabs{f}({0}) < infinity()",
    },
}
EXPRESSIONS = {
    (name, kind): text
    for kinds, texts in _EXPRESSIONS.items()
    for name, text in texts.items()
    for kind in kinds
}
STARTS = {"add": "0", "maximum": "-infinity()", "minimum": "infinity()"}  # of a reduction


@cache  # since NumPy takes microseconds to name a dtype
def kind_of(dtype: DType) -> str | None:
    """None if no kernel takes it."""
    return C_TYPES[dtype.name].kind if dtype.isnative and dtype.name in C_TYPES else None


def converts(old: DType, new: DType) -> bool:
    """C does not say which integer a NaN or a large float becomes."""
    kinds = kind_of(old), kind_of(new)
    return None not in kinds and kinds not in (("f", "i"), ("f", "u"))


def name_of(ufunc: np.ufunc) -> str | None:
    """None if it only shares its name with one of NumPy's or SciPy's."""
    name = ufunc.__name__
    home = sys.modules.get("scipy.special") if name in ("erf", "erfc", "expit") else np
    return name if getattr(home, name, None) is ufunc else None
