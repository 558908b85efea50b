"""The text of docs/numpy.md, made from the table."""

import ast
import textwrap
from pathlib import Path

import numpy as np

from oarlock.graph.tracing.traced import ATTRIBUTES, FUNCTIONS
from tests.graph import numpy_table
from tests.graph.numpy_table import DIFFERENTIABLE, OTHERS
from tests.graph.tables import syntax_of

PAGE = Path(__file__).parents[2] / "docs" / "numpy.md"
UFUNCS = {x for x in vars(np).values() if isinstance(x, np.ufunc)} - {np.isnat}
HEADINGS = {
    "np": "`np`",
    "linalg": "`np.linalg`",
    "fft": "`np.fft`",
    "special": "`scipy.special`",
    "": "Methods and attributes",
}
OPENING = """\
# Supported NumPy

This page lists the NumPy and SciPy functions that Oarlock can trace. Operators also trace, and so
do slices, integer arrays and masks as indices, `out=`, and the `where=` and `initial=` arguments
of ufuncs and reductions. `x.__array_namespace__()` returns the array API. [Tracing](tracing.md)
covers ordinary arrays mixed with traced values, SciPy's `softmax` and `logsumexp`, functions that
are not listed here, and the gradients at ties and zeros.

A test compares each function's values, shapes and dtypes with NumPy's. It covers changing sizes,
sizes of 1 and 0, 0-d arrays, six dtypes, and a batch that is split into micro-batches. It checks
gradients against finite differences. `python -m tests.manual` generates this page from that test.
"""


def used(rows):
    """The functions that have a rule, and the attributes, by namespace and name."""
    found = {}
    for node in (node for row in rows for node in ast.walk(syntax_of(row))):
        text = ast.unparse(node) if isinstance(node, ast.Attribute | ast.Name) else ""
        text = text.replace("np.linalg", "linalg")
        space, _, name = text.partition(".")
        if text == "sliding_window_view":
            found["np", f"lib.stride_tricks.{text}"] = numpy_table.sliding_window_view
        elif space in HEADINGS and name.replace(".", "").isidentifier():
            value = eval(text, vars(numpy_table))
            if isinstance(getattr(value, "__self__", value), np.ufunc) or value in FUNCTIONS:
                found[space, name] = value
        elif isinstance(node, ast.Attribute) and node.attr in ATTRIBUTES:
            found["", node.attr] = node.attr
    return found


def left_out():
    """What has a rule, and no row."""
    public = [f for f in (*FUNCTIONS, *UFUNCS) if getattr(np, getattr(f, "__name__", ""), 0) is f]
    inner = [f for f in FUNCTIONS if getattr(f, "__module__", "").startswith("numpy.")]
    wanted = {*public, *inner, *ATTRIBUTES} - {
        np.ufunc,
        type(np.r_),
        type(np.c_),
        "__array_namespace__",
    }
    missing = wanted - set(used(DIFFERENTIABLE + OTHERS).values())
    return sorted(getattr(x, "__name__", f".{x}") for x in missing)


def text():
    smooth = used(DIFFERENTIABLE)
    others = {key for key, value in used(OTHERS).items() if value not in smooth.values()}
    kinds = {"With gradients": smooth, "Checked for values only": others}
    lines = [OPENING]
    for space, heading in HEADINGS.items():
        lines.append(f"## {heading}\n")
        for kind, keys in kinds.items():
            if names := ", ".join(f"`{name}`" for at, name in sorted(keys) if at == space):
                lines.append(textwrap.fill(f"**{kind}:** {names}", 104) + "\n")
    return "\n".join(lines)
