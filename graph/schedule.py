"""Schedules: the order in which each device takes the micro-batches' passes."""

from collections import Counter
from collections.abc import Callable, Iterable
from typing import NamedTuple

from oarlock.devices.errors import BadTypeError, ScheduleError, whole_number


class Action(NamedTuple):
    """One pass of one stage over one micro-batch: "F" forward, or "BW" backward."""

    kind: str
    stage: int
    microbatch: int

    def __str__(self) -> str:
        return f"{self.kind} of stage {self.stage}, micro-batch {self.microbatch}"


# A named schedule is when each action starts on a chain of stages that all take one unit of time.
Timetable = Callable[[Action, int, int], int]  # given the numbers of stages and micro-batches


def _position(action: Action, stages: int) -> int:
    return action.stage if action.kind == "F" else 2 * stages - 1 - action.stage


def _gpipe(action: Action, stages: int, microbatches: int) -> int:
    forward_passes = 0 if action.kind == "F" else microbatches - 1
    return _position(action, stages) + action.microbatch + forward_passes


def _one_forward_one_backward(action: Action, stages: int, microbatches: int) -> int:
    return _position(action, stages) + 2 * action.microbatch


_TIMETABLES: dict[str, Timetable] = {"gpipe": _gpipe, "1f1b": _one_forward_one_backward}
SCHEDULE_NAMES = tuple(_TIMETABLES)


def timetable(name: str) -> Timetable:
    if not isinstance(name, str) or name not in _TIMETABLES:
        raise ScheduleError(f"no schedule is named {name!r}; there are {', '.join(_TIMETABLES)}")
    return _TIMETABLES[name]


class Schedule:
    """`actions[d]` is device `d`'s order. One made by hand is followed strictly, or refused."""

    def __init__(self, actions: Iterable[Iterable[Action]]) -> None:
        self.name: str | None = None
        try:
            self.actions = [[_checked(*action) for action in row] for row in actions]
        except TypeError as error:
            raise BadTypeError(
                f"a Schedule takes a list of Actions for each device: {error}"
            ) from None
        self.placement: dict[int, int] = {}  # stage -> device
        for device, row in enumerate(self.actions):
            for action in row:
                if (first := self.placement.setdefault(action.stage, device)) != device:
                    raise ScheduleError(f"stage {action.stage} is on devices {first} and {device}")
        counts = Counter(action for row in self.actions for action in row)
        if not counts:
            raise ScheduleError("the schedule has no actions")
        self.microbatches = 1 + max(action.microbatch for action in counts)
        for stage in self.placement:
            for action in _actions_of(stage, self.microbatches):
                if counts[action] != 1:
                    times = (
                        f"{counts[action]} times" if counts[action] else "nowhere: it is missing"
                    )
                    raise ScheduleError(f"the schedule has {action} {times}")

    def __str__(self) -> str:
        return "\n".join(
            f"device {device}: " + " ".join(f"{a.kind}{a.microbatch}" for a in row)
            for device, row in enumerate(self.actions)
        )


def _checked(kind: str, stage: int, microbatch: int) -> Action:
    if kind not in ("F", "BW"):
        raise ScheduleError(f'an action\'s kind must be "F" or "BW", not {kind!r}')
    return Action(
        kind, whole_number("a stage", stage, 0), whole_number("a micro-batch", microbatch, 0)
    )


def _actions_of(stage: int, microbatches: int) -> list[Action]:
    return [Action(kind, stage, m) for kind in ("F", "BW") for m in range(microbatches)]


def schedule(name: str, devices: int, microbatches: int) -> Schedule:
    """The named schedule, "gpipe" or "1f1b", with one stage on each device."""
    start = timetable(name)
    devices = whole_number("devices", devices, 1)
    microbatches = whole_number("microbatches", microbatches, 1)
    made = Schedule(
        sorted(_actions_of(stage, microbatches), key=lambda a: start(a, devices, microbatches))
        for stage in range(devices)
    )
    made.name = name
    return made
