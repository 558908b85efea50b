"""Which stage each op belongs to, and which device each stage runs on."""

from collections.abc import Mapping, Sequence

from oarlock.devices.errors import BadTypeError, BadValueError
from oarlock.devices.place import Place, find_place
from oarlock.handles.op_handle import OpHandle


def assign_stages(ops: Sequence[OpHandle]) -> list[int]:
    """An unmarked op joins its latest staged input, else its first consumer, else stage 0."""
    numbers = {id(op): number for number, op in enumerate(ops)}
    stages = [op.stage for op in ops]

    def follow_inputs() -> None:
        for number, op in enumerate(ops):
            if stages[number] is None:
                producers = [numbers[id(var.producer)] for var in op.inputs if var.producer]
                staged = [n for n in producers if stages[n] is not None]
                stages[number] = stages[max(staged)] if staged else None

    follow_inputs()
    for number, op in reversed(list(enumerate(ops))):
        if stages[number] is None:
            readers = [numbers.get(id(reader)) for var in op.outputs for reader in var.readers]
            staged = [n for n in readers if n is not None and stages[n] is not None]
            stages[number] = stages[min(staged)] if staged else None
    follow_inputs()
    return [stage or 0 for stage in stages]


class Placement:
    """A stage keeps the device that it first gets, since its parameters and state are there."""

    def __init__(
        self,
        places: Sequence[Place],
        given: Sequence[int | str] | Mapping[int, int | str] | None = None,
    ) -> None:
        if given is not None and (isinstance(given, str) or not hasattr(given, "__getitem__")):
            raise BadTypeError(f"placement must list a device for each stage, not be {given!r}")
        self._places = places
        self._is_given = given is not None
        pairs = (
            given.items()
            if isinstance(given, Mapping)
            else enumerate(() if given is None else given)
        )
        self.chosen = {stage: find_place(places, device) for stage, device in pairs}

    def of(self, stage: int, stages: int) -> Place:
        """By default neighbouring stages are spread evenly over the devices, in order."""
        if stage not in self.chosen:
            if self._is_given:
                raise BadValueError(
                    f"stage {stage} has no device: the placement, or the schedule, covers only "
                    f"stages {sorted(self.chosen)}"
                )
            count = len(self._places)
            self.chosen[stage] = self._places[stage * count // max(stages, count)]
        return self.chosen[stage]
