"""What `torch.export` forgets: where gradients stop. It is marked by ops while the module runs."""

import sys
from collections.abc import Callable, Sequence
from types import FrameType
from typing import Any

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


class Marking(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self._stopped: list[tuple[torch.Tensor, Line]] = []
        self._draws: list[torch.Tensor] = []

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        if func in _DETACHING:
            return self._stop(args[0]) if args[0].requires_grad else args[0]
        turns_off = name == "requires_grad_" and not all((*args[1:], *kwargs.values()))
        if (turns_off or name in ("register_hook", "detach_", "__set__")) and _is_tracked(args[0]):
            what = "assigning to a tensor's attribute" if name == "__set__" else name
            raise TraceError(f"from_torch cannot follow gradients through {what}", str(_line()))
        # LayerDrop asks whether a draw is below its rate, even if that is 0.
        is_a_draw = name in _COMPARING and any(args[0] is draw for draw in self._draws)
        if is_a_draw and type(args[1]) in (int, float) and args[1] <= 0:
            return _COMPARING[name]
        if not torch.is_grad_enabled() and name != "__get__":
            args, kwargs = tree.map_leaves(self._stop, (args, kwargs))
        result = func(*args, **kwargs)
        if func is torch.rand and not result.dim():
            self._draws.append(result)
        return result

    def _stop(self, x: Any) -> Any:
        if not _is_tracked(x):
            return x
        if (function := _autograd_function()) is None:
            stopped = torch.ops.oarlock.stop_gradient(x.detach())
        else:
            why = (
                f"{function.__name__} has a backward of its own, which torch.export does not keep. "
                "Write it with plain ops, as `x + (f(x) - x).detach()` passes a gradient straight "
                "through, or run that module as an @ol.op with a vjp"
            )
            stopped = torch.ops.oarlock.unknown_gradient(x.detach(), why)
        self._stopped.append((stopped, _line()))
        return stopped

    def check(self) -> None:
        """A mark's result is a copy, so a write to it would not reach the tensor behind it."""
        for stopped, line in self._stopped:
            if stopped._version:
                raise TraceError(
                    "the module writes in place to a tensor that has a gradient, under no_grad or "
                    "through detach or .data. Give the new value a name of its own",
                    str(line),
                )


def _is_tracked(x: Any) -> bool:
    return isinstance(x, torch.Tensor) and x.requires_grad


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
