"""What to write instead, for code that wants more of a stand-in than it has."""

import sys
import traceback

from oarlock.handles.ir.line import is_users, package_of
from oarlock.handles.ir.spec import Spec

AS_OP = "or move this code into an @ol.op"
NO_MATRIX = "np.matrix cannot be traced, since `*` is its matrix product; use an array, and `@`"

_LOGSUMEXP = "np.logaddexp.reduce(x, axis, keepdims=True)"
_WINDOWS = "np.lib.stride_tricks.sliding_window_view(x, window_shape, axis)"

# Functions that begin by making a plain array of their argument.
_FUNCTIONS = {
    "logsumexp": "np.logaddexp.reduce(x, axis)",
    "log_softmax": f"x - {_LOGSUMEXP}",
    "softmax": f"np.exp(x - {_LOGSUMEXP})",
    "softplus": "np.logaddexp(0, x)",
    "as_strided": _WINDOWS,
}
_ATTRIBUTES = {
    "flat": "x.ravel()",
    "resize": "x = x.reshape(shape)",
    "strides": _WINDOWS,
    "view": "x[...] or x.astype(dtype)",
}


def for_attribute(name: str, owner: object) -> str:
    if _called_by_the_user() == ("numpy", "asmatrix"):
        return NO_MATRIX
    instead = f"Write {_ATTRIBUTES[name]}" if name in _ATTRIBUTES else "Use a NumPy function"
    return f"the attribute `{name}` of {owner!r} cannot be traced. {instead}, {AS_OP}"


def for_contents(spec: Spec) -> str:
    package, name = _called_by_the_user()
    if package == "scipy" or name in _FUNCTIONS:
        instead = f"Write {_FUNCTIONS[name]}" if name in _FUNCTIONS else "Use NumPy's functions"
        return (
            f"{package}'s {name} asks for the contents of a traced {spec}, which do not exist yet. "
            f"{instead}, {AS_OP}"
        )
    return (
        f"NumPy asks for the contents of a traced {spec}, which do not exist yet. For a "
        "traced t and a plain array C, write\n"
        "  t or t.astype(dtype)         for np.asarray(t), np.array(t), np.float32(t)\n"
        "  np.stack([t, t])             for np.array([t, t])\n"
        "  np.concatenate([t, t])       for np.r_[t, t]\n"
        "  np.full(shape, t, like=t)    for np.full(shape, t)\n"
        "  np.asarray(C, like=t)[t]     for C[t]\n"
        "  np.eye(k, like=t)[t]         for np.eye(k)[t]\n"
        "  C = ol.zeros(shape, dtype)   before C[i] = t\n"
        f"{AS_OP}"
    )


def _called_by_the_user() -> tuple[str, str]:
    """The package and the name of the library function that is running, if there is one."""
    found = "", ""
    for frame, _ in traceback.walk_stack(sys._getframe()):
        if is_users(frame):
            break
        name = frame.f_code.co_name
        if package_of(frame) != "oarlock" and name != "wrapper" and not name.startswith("_"):
            found = package_of(frame), name
    return found
