"""What a CUDA kernel can compute: C for each dtype and function, with NumPy's meaning."""

from typing import NamedTuple


class CType(NamedTuple):
    stored: str
    computed: str


_INTEGERS = {8: "char", 16: "short", 32: "int", 64: "long long"}
C_TYPES = {
    "bool": CType("bool", "bool"),
    "float16": CType("unsigned short", "float"),
    "bfloat16": CType("unsigned short", "float"),
    "float32": CType("float", "float"),
    "float64": CType("double", "double"),
    **{f"int{n}": CType(f"signed {c}", f"signed {c}") for n, c in _INTEGERS.items()},
    **{f"uint{n}": CType(f"unsigned {c}", f"unsigned {c}") for n, c in _INTEGERS.items()},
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
