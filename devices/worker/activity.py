"""What a device is doing, for the driver that rings to ask."""

import traceback
from collections.abc import Mapping
from types import FrameType
from typing import NamedTuple

from oarlock.devices.base.plan import Instruction, Run, doing
from oarlock.devices.worker.module import Module


class Activity(NamedTuple):
    is_busy: bool  # as against waiting
    doing: str
    call: int = 0  # that it is in, unless that has been committed
    program: int | None = None  # that it works for


def in_detail(step: Instruction, modules: Mapping[int, Module], frame: FrameType) -> str:
    """With the op and the line, if `frame` is within a segment."""
    module = modules.get(step.code) if type(step) is Run else None
    if module is None or (origin := module.blame([*traceback.walk_stack(frame)][::-1])) is None:
        return doing(step)
    code = frame.f_code
    now = f"{code.co_name} ({code.co_filename}:{frame.f_lineno})"
    return f"{doing(step)}, in {origin.op} at {origin.line}, and there in {now}"
