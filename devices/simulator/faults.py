"""Faults, and the moments at which they strike."""

from collections import Counter, defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass

from oarlock.devices.base.errors import BadValueError, whole_number
from oarlock.devices.base.place import Place
from oarlock.devices.base.plan import Plan, Purpose, Run
from oarlock.devices.base.sketch import Sketch
from oarlock.devices.base.topology import checked_number

_POINTS = {"F": "a forward pass", "B": "a backward pass", "W": "a weight's gradient"}
_POINTS |= {"update": "an update", "save": "a save"}


@dataclass(frozen=True)
class When:
    """Now, unless it names a step, a point in one, a micro-batch, or seconds from now."""

    step: int | None = None
    at: str = "F"
    microbatch: int | None = None
    after: float | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.at, str) or self.at not in _POINTS:
            raise BadValueError(f"at must be one of {', '.join(_POINTS)}, not {self.at!r}")
        for name in ("step", "microbatch"):
            if getattr(self, name) is not None:
                whole_number(name, getattr(self, name), 0)
        if self.microbatch is not None and self.at not in ("F", "B", "W"):
            raise BadValueError(f"{_POINTS[self.at]} belongs to no micro-batch")
        if self.after is not None:
            checked_number("after", self.after, may_be_zero=True)
            if self.is_in_a_step:
                raise BadValueError("a fault comes either `after` some seconds, or in a step")

    @property
    def is_in_a_step(self) -> bool:
        return (self.step, self.at, self.microbatch) != (None, "F", None)


@dataclass(frozen=True, eq=False)
class Fault:
    """It strikes when `place` comes to its point in a step."""

    place: Place
    when: When
    strike: Callable[[], None]
    in_training: bool  # so that a Pipeline's calls are no steps to it

    def point(self, plan: Plan | None, sketches: Mapping[int, Mapping[str, Sketch]]) -> int | None:
        """How many instructions the device follows before it; None if it runs nothing."""
        when = self.when
        if when.at == "save":  # after it has written its files
            return len(plan.steps) if plan else None
        for number, step in enumerate(plan.steps if plan else ()):
            if type(step) is Run and when.microbatch in (None, step.microbatch):
                sketch = sketches[step.code][step.segment]
                has = {
                    "F": not sketch.backward,
                    "B": sketch.backward,
                    "W": sketch.adds_gradients,
                }
                if has.get(when.at):
                    return number
        if when.at == "update" and plan and plan.commit:
            return len(plan.steps)
        if (when.at, when.microbatch) == ("F", None):
            return None
        which = "" if when.microbatch is None else f" in micro-batch {when.microbatch}"
        raise BadValueError(
            f"the fault at {when.at!r} cannot happen: in this step {self.place} does not have "
            f"{_POINTS[when.at]}{which}. The fault is dropped, and nothing has run"
        )


class Faults:
    """Those that wait for a step. A Trainer counts its updates, and a Pipeline its calls."""

    def __init__(self, sketches: Mapping[int, Mapping[str, Sketch]]) -> None:
        self._sketches = sketches
        self.waiting: list[Fault] = []
        self._armed: defaultdict[tuple[int, Place, int], list[Fault]] = defaultdict(list)
        self.steps: Counter[int] = Counter()  # by program
        self._undecided: tuple[int, int] | None = None  # the latest training step, and its program

    def begin(self, call: int, plans: Mapping[Place, Plan]) -> None:
        first = next(iter(plans.values()))
        if first.purpose not in (Purpose.CALL, Purpose.STEP, Purpose.SAVE):
            return
        for fault in [fault for fault in self.waiting if self._is_due(fault, first)]:
            try:
                point = fault.point(plans.get(fault.place), self._sketches)
            except BadValueError:
                self.waiting.remove(fault)
                raise
            self._armed[call, fault.place, point or 0].append(fault)
            if point is None:
                self.strike(call, fault.place, 0)
        if first.purpose is Purpose.CALL:
            self.steps[first.program] += 1
        elif first.purpose is Purpose.STEP:
            self._undecided = call, first.program

    def _is_due(self, fault: Fault, plan: Plan) -> bool:
        if (fault.when.at == "save") != (plan.purpose is Purpose.SAVE):
            return False
        if plan.purpose is Purpose.SAVE:  # which not every step has
            return (fault.when.step or 0) <= self.steps[plan.program]
        if fault.in_training and plan.purpose is not Purpose.STEP:
            return False
        return fault.when.step in (None, self.steps[plan.program])

    def forget_before(self, call: int) -> None:
        for key in [key for key in self._armed if key[0] < call]:
            del self._armed[key]

    def committed(self, call: int) -> None:
        if self._undecided is not None and self._undecided[0] == call:
            self.steps[self._undecided[1]] += 1
            self._undecided = None

    def strike(self, call: int, place: Place, point: int) -> None:
        """One that a failed step never came to waits for the step to be tried again."""
        for fault in self._armed.pop((call, place, point), ()) if self._armed else ():
            if fault in self.waiting:
                self.waiting.remove(fault)
                fault.strike()
