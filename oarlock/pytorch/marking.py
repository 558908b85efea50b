"""What `torch.export` forgets: where gradients stop. It is marked by ops while the module runs."""

import re
import sys
from collections.abc import Callable, Sequence
from types import FrameType
from typing import Any, NamedTuple

import torch
from torch.overrides import TorchFunctionMode

from oarlock.devices.base import tree
from oarlock.devices.base.errors import TraceError
from oarlock.handles.ir.line import Line, package_of

_LIBRARY = torch.library.Library("oarlock", "FRAGMENT")
for _schema in ("stop_gradient(Tensor x)", "unknown_gradient(Tensor x, str why)"):
    _name = _LIBRARY.define(f"{_schema} -> Tensor")
    torch.library.register_fake(
        f"oarlock::{_name}", lambda x, *_: torch.empty_like(x), lib=_LIBRARY
    )

_DETACHING = (torch.detach, torch.Tensor.detach, torch.Tensor.data.__get__)
_COMPARING = {"lt": False, "__lt__": False, "ge": True, "__ge__": True}  # a draw with 0
_WRITING = re.compile(r".*[^_]_|__setitem__|__i(add|sub|mul|truediv|floordiv|mod|pow)__")
_OWN_BACKWARD = (
    "has a backward of its own, which torch.export does not keep. Write it with plain ops, as "
    "`x + (f(x) - x).detach()` passes a gradient straight through, or run that module as an "
    "@ol.op with a vjp"
)
_REENTRANT = (
    "a reentrant checkpoint hides its gradient from torch.export. Pass use_reentrant=False to it, "
    "and recompute=True to the Trainer"
)


class _Mark(NamedTuple):
    result: torch.Tensor
    source: torch.Tensor
    version: int  # of the source, which counts its writes
    line: Line


class Marking(TorchFunctionMode):
    def __init__(self, state: Sequence[torch.Tensor]) -> None:
        super().__init__()
        self._state = state  # the module's parameters and buffers
        self._detached: list[torch.Tensor] = []  # views of those, through which no gradient passes
        self._stopped: dict[int, _Mark] = {}  # by their results' ids
        self._draws: list[torch.Tensor] = []

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        if self._stopped:
            self._refuse_stale((args, kwargs))
        if func in _DETACHING:
            return self._detach(args[0])
        if func == torch.Tensor.data.__set__ and _is_among(args[0], self._state):
            return self._assign(*args)
        if name == "__bool__" and _is_a_hint():
            return False
        turns_off = name == "requires_grad_" and not all((*args[1:], *kwargs.values()))
        if (turns_off or name in ("register_hook", "detach_", "__set__")) and _is_tracked(args[0]):
            what = "assigning to a tensor's attribute" if name == "__set__" else name
            raise TraceError(f"from_torch cannot follow gradients through {what}", str(_line()))
        # LayerDrop asks whether a draw is below its rate, even if that is 0.
        is_a_draw = name in _COMPARING and _is_among(args[0], self._draws)
        if is_a_draw and type(args[1]) in (int, float) and args[1] <= 0:
            return _COMPARING[name]
        first, writes = args[0] if args else None, bool(_WRITING.fullmatch(name))
        is_detached = _is_among(first, self._detached)
        if (not torch.is_grad_enabled() and name != "__get__") or (is_detached and writes):
            args, kwargs = tree.map_leaves(self._stop, (args, kwargs))
        result = func(*args, **kwargs)
        if args and result is args[0] and not writes:  # as `float()` gives a float tensor itself
            return first
        if is_detached and isinstance(result, torch.Tensor) and result._is_view():
            self._detached.append(result)
        if func is torch.rand and not result.dim():
            self._draws.append(result)
        return result

    def _detach(self, x: torch.Tensor) -> Any:
        if x.requires_grad or not _is_among(x, self._state):
            return self._stop(x)
        self._detached.append(x.view(x.shape))
        return self._detached[-1]

    def _assign(self, x: torch.Tensor, new: torch.Tensor) -> None:
        """An export does not see `x.data = new`."""
        if x.requires_grad or (x.shape, x.dtype) != (new.shape, new.dtype):
            raise TraceError(
                "the module assigns to the .data of a trained weight, or gives it another shape "
                "or dtype. Give the new value a name of its own",
                str(_line()),
            )
        x.copy_(self._stop(new))

    def _stop(self, x: Any) -> Any:
        if not _is_tracked(x):
            return x
        if (function := _autograd_function()) is None:
            stopped = torch.ops.oarlock.stop_gradient(x.detach())
        else:
            is_checkpoint = function.__name__ == "CheckpointFunction"
            why = _REENTRANT if is_checkpoint else f"{function.__name__} {_OWN_BACKWARD}"
            stopped = torch.ops.oarlock.unknown_gradient(x.detach(), why)
        self._stopped[id(stopped)] = _Mark(stopped, x, x._version, _line())
        return stopped

    def _refuse_stale(self, used: Any) -> None:
        """Nor would a write to that tensor reach the copy, or a view of it."""
        for x in tree.flatten(used)[0]:
            base = x._base if isinstance(x, torch.Tensor) and x._base is not None else x
            if (mark := self._stopped.get(id(base))) and mark.source._version != mark.version:
                raise TraceError(
                    "the module detaches a tensor, writes to it in place, and then reads the "
                    "detached one. Clone that, or give the new value a name of its own",
                    str(mark.line),
                )

    def check(self, result: Any) -> None:
        """A mark's result is a copy, so a write to it would not reach the tensor behind it."""
        self._refuse_stale(result)
        for stopped, _, _, line in self._stopped.values():
            if stopped._version:
                raise TraceError(
                    "the module writes in place to a tensor that has a gradient, under no_grad or "
                    "through detach or .data. Give the new value a name of its own",
                    str(line),
                )


def _is_tracked(x: Any) -> bool:
    return isinstance(x, torch.Tensor) and x.requires_grad


def _is_among(x: Any, tensors: Sequence[torch.Tensor]) -> bool:
    return any(x is other for other in tensors)


def _is_a_hint() -> bool:
    """PyTorch's transformer asks whether its mask is causal, only to choose a kernel."""
    return any(frame.f_code.co_name == "_detect_is_causal_mask" for frame in _frames())


def _frames() -> list[FrameType]:
    frames = [sys._getframe(1)]
    while frames[-1].f_back:
        frames.append(frames[-1].f_back)
    return frames


def _autograd_function() -> type | None:
    """The one whose forward pass is running."""
    applying = torch.autograd.Function.apply.__func__.__code__
    return next((f.f_locals["cls"] for f in _frames() if f.f_code is applying), None)


def _line() -> Line:
    frames = _frames()
    frame = next((f for f in frames if package_of(f) not in ("torch", "oarlock")), frames[0])
    return Line(frame.f_code.co_filename, frame.f_lineno)
