"""Refusing a line that wants more of a stand-in than it has, with the one fix that fits it."""

import dis
import itertools
import linecache
import re
import sys
import traceback
from types import FrameType
from typing import Any

from oarlock.devices.base.errors import TraceError
from oarlock.handles.ir.line import is_users, package_of, user_line
from oarlock.handles.ir.spec import Spec

NO_MATRIX = "np.matrix cannot be traced, since `*` is its matrix product; use an array, and `@`"

_AS_OP = "Move this code into an @ol.op, which gets real values"
_WINDOWS = "Write np.lib.stride_tricks.sliding_window_view(x, window_shape, axis)"
_PRINT = 'Write ol.debug.print("{:.3f}", x), which prints when the op runs'
_LOOP = "Write the loop with ol.while_loop(test, body, init)"
_BRANCH = "Write np.where(test, a, b), or ol.cond(test, ...) to run only one branch"

# What the source shows, and the fix. The first that matches counts.
_FOR_TRUTH = {
    r"^while\b|^(el)?if\b.*:\s*break\b": _LOOP,
    r"^assert\b|^(el)?if\b.*:\s*raise\b": "Make this check in an @ol.op, which gets real values",
    r"^(el)?if\b.*:\s*print\(": _PRINT,
    r"^.*\bif\b": _BRANCH,
    r"^.*(\bsorted\(|\.sort\()": "Write np.sort or np.argsort, on np.stack of the values",
    r"^.*\b(max|min)\(": "Write np.argmax or np.argmin, on np.stack of the values",
    r"^.*\b(all|any)\(": "Write np.all or np.any",
    r"^.*\b(and|or|not)\b": "Write &, | and ~ in the place of `and`, `or` and `not`",
    r"^.*[<>].*[<>]": "Write (a < x) & (x < b) for a < x < b",
    r"^$": f"{_BRANCH}. For a `while`, use ol.while_loop",
}
_FOR_NUMBER = {
    r"^.*(\b(print|log\w*\.(debug|info|warning))\()": _PRINT,
    r"^.*\brange\(": _LOOP,
    r"^.*\.tolist\(": "Keep it an array, and call .tolist() on the call's result",
    r"^.*[\w\]]\[[^\]:]*\]": "To index a list by it, write np.array(items)[t]",
}
_ATTRIBUTES = {
    "resize": "Write x = x.reshape(shape)",
    "strides": _WINDOWS,
}


class ContentsError(TraceError):
    """Python or NumPy wants a stand-in's contents, perhaps to write them into `target`."""

    target: Any = None


def refusal_in(error: BaseException) -> BaseException:
    """NumPy hides some errors of __array__ and __float__ behind one of its own."""
    hidden = error.__cause__ or error.__context__
    is_hiding = type(error) in (ValueError, TypeError)
    return hidden if is_hiding and isinstance(hidden, TraceError) else error


def refusal_of_a_write(target: Any) -> ContentsError:
    error = ContentsError(
        "a traced value is written into an array from outside the function, which no call could "
        "change. Keep that array among the parameters, or write into a `.copy()` of it"
    )
    error.target = target
    return error


def _by_source(fixes: dict[str, str]) -> str:
    """The user's line is matched together with the next, which shows what an `if` does."""
    file, number = user_line()
    text = "\n".join(linecache.getline(file, number + i).strip() for i in (0, 1)).strip()
    return next((fix for shown, fix in fixes.items() if re.search(shown, text)), _AS_OP)


def for_truth(spec: Spec) -> str:
    problem = f"Python asks whether a traced {spec} is true, which is not known until it runs"
    return f"{problem}. {_by_source(_FOR_TRUTH)}"


def for_number(spec: Spec) -> str:
    problem = f"Python asks for the value of a traced {spec}, which is not known until it runs"
    return f"{problem}. {_by_source(_FOR_NUMBER)}"


def for_text(spec: Spec) -> str:
    problem = f"Python makes a text of a traced {spec}, whose value is not known until it runs"
    return f"{problem}. To choose by it, write np.array(items)[t]; to see it, ol.debug.print"


def is_only_shown(frame: FrameType) -> bool:
    """Whether the running statement prints, logs or raises what it computes, and keeps nothing."""
    code = frame.f_code
    if "print" in code.co_names and code.co_name == "<lambda>":
        return True
    later = (step.opname for step in dis.get_instructions(code) if step.offset > frame.f_lasti)
    ends = (name for name in later if name.startswith(("POP_", "RAISE", "RETURN", "STORE")))
    return next(ends, "") in ("POP_TOP", "RAISE_VARARGS") or code.co_name in ("__repr__", "__str__")


def for_attribute(name: str, owner: object) -> str:
    if _called_by_the_user() == ("numpy", "asmatrix"):
        return NO_MATRIX
    return f"the attribute `{name}` of {owner!r} cannot be traced. {_ATTRIBUTES.get(name, _AS_OP)}"


def for_contents(spec: Spec) -> str:
    package, name = _called_by_the_user()
    asker = f"{package}'s {name}" if name else "NumPy"
    fix = _WINDOWS if name == "as_strided" else _AS_OP
    return f"{asker} asks for the contents of a traced {spec}, which do not exist yet. {fix}"


def _called_by_the_user() -> tuple[str, str]:
    """The package and the name of the library function that is running, if there is one."""
    found = "", ""
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
    for frame in itertools.takewhile(lambda frame: not is_users(frame), frames):
        name = frame.f_code.co_name
        if package_of(frame) != "oarlock" and name != "wrapper" and not name.startswith(("_", "<")):
            found = package_of(frame), name
    return found
