"""Giving functions code with probes for the time of a trace, and then their own again.

A probe does nothing on any other thread, so the function stays the same for all who call it.
"""

import threading
from collections import Counter
from dataclasses import dataclass
from functools import lru_cache
from types import CodeType, FunctionType

from oarlock.graph.tracing.lifting.probes import Probes, with_probes

_traces: Counter[FunctionType] = Counter()  # how many are using each function's probes
_lock = threading.Lock()


@dataclass(eq=False)
class _Original:
    code: CodeType


def original(code: CodeType) -> CodeType:
    last = code.co_consts[-1:]
    return last[0].code if last and type(last[0]) is _Original else code


@lru_cache(1024)
def _probed(code: CodeType, _file: str, probes: Probes) -> CodeType:
    """With the functions that it defines. Code of two files may be equal."""
    own = [_probed(x, _file, probes) if isinstance(x, CodeType) else x for x in code.co_consts]
    probed = with_probes(code, probes, own)
    return probed.replace(co_consts=(*probed.co_consts, _Original(code)))


def add_probes(function: FunctionType, probes: Probes) -> None:
    code = original(function.__code__)
    with _lock:
        function.__code__ = _probed(code, code.co_filename, probes)
        _traces[function] += 1


def release_probes(function: FunctionType) -> None:
    """Once for each `add_probes`."""
    with _lock:
        _traces[function] -= 1
        if not _traces[function]:
            del _traces[function]
    remove_probes(function)


def remove_probes(function: FunctionType) -> None:
    """Unless a trace is using them. A function that probed code has defined has them too."""
    with _lock:
        if (
            function not in _traces
            and (code := original(function.__code__)) is not function.__code__
        ):
            function.__code__ = code
