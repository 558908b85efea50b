"""What a schedule is made of, and what its parts cost."""

from collections.abc import Sequence
from dataclasses import dataclass, fields
from typing import NamedTuple

from oarlock.devices.base.errors import BadTypeError, BadValueError, real_number

KINDS = ("F", "B", "W", "BW")
_MOST = 1e290  # so that no sum over a schedule overflows


class Action(NamedTuple):
    """One pass of one stage over one micro-batch.

    "F" is forward, "B" the inputs' gradients, "W" the weights' gradients, and "BW" both of those.
    """

    kind: str
    stage: int
    microbatch: int

    def __str__(self) -> str:
        return f"{self.kind} of stage {self.stage}, micro-batch {self.microbatch}"


Rows = Sequence[Sequence[Action]]  # each device's order


@dataclass(frozen=True)
class Costs:
    """One stage's times for one micro-batch, in any unit.

    `comm` delays what goes to the next stage or comes from it, if that is on another device.
    `weight_memory` is the share of its activations that is still held between B and W.
    """

    forward: float
    backward: float
    weight: float
    comm: float = 0.0
    weight_memory: float = 1.0

    def __post_init__(self) -> None:
        for field in fields(self):
            number = real_number(f"Costs' {field.name}", getattr(self, field.name), _MOST)
            object.__setattr__(self, field.name, number)

    @property
    def times(self) -> dict[str, float]:
        """By kind of action."""
        both = self.backward + self.weight
        return {"F": self.forward, "B": self.backward, "W": self.weight, "BW": both}

    @property
    def growth(self) -> dict[str, float]:
        """By kind of action: how many more activations are held after it than before."""
        return {"F": 1, "B": self.weight_memory - 1, "W": -self.weight_memory, "BW": -1}


EVEN = Costs(1, 1, 1)
StageCosts = Costs | Sequence[Costs]  # of all stages alike, or of each


def by_stage(costs: StageCosts, stages: int) -> list[Costs]:
    if isinstance(costs, Costs):
        return [costs] * stages
    if not isinstance(costs, Sequence) or not all(isinstance(one, Costs) for one in costs):
        raise BadTypeError(f"costs must be an ol.Costs, or one for each stage, not {costs!r}")
    if len(costs) != stages:
        raise BadValueError(f"there are {len(costs)} Costs for {stages} stages")
    return list(costs)
