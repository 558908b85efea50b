"""Reading a call's loss and its metrics from the devices' replies."""

import math
from typing import NamedTuple, TypeVar

from oarlock.calls.runner import Runner
from oarlock.calls.traces import Compiled
from oarlock.devices.base.errors import BadValueError, TraceError
from oarlock.devices.driver.call import Replies
from oarlock.graph.planning.plans import Plans, ResultRef
from oarlock.graph.tracing.mean import loss_outputs
from oarlock.program.batches import BatchSplit
from oarlock.program.results import fetched

T = TypeVar("T")
_Number = list[ResultRef]  # the sum of these


class Readings(NamedTuple):
    """Where a call's numbers lie in the replies. A Mean is its total and its count."""

    loss: list[_Number]
    metrics: dict[str, list[_Number]]
    factor: list[_Number]  # that the gradients lack, if there is one

    @classmethod
    def fetch(cls, plans: Plans, compiled: list[Compiled]) -> "Readings":
        first, *others = compiled
        if any(
            (other.structure, other.joins) != (first.structure, first.joins) for other in others
        ):
            raise TraceError(
                "the loss and its metrics do not take the same form for all micro-batches"
            )
        refs = [
            [plans.fetch_output(m, number) for m in [*plans.lowered_of][: 1 if var.once else None]]
            for number, var in enumerate(first.lowered.graph.outputs)
        ]
        loss, metrics = loss_outputs(first.structure)
        named = {name: [refs[n] for n in numbers] for name, numbers in metrics.items()}
        return cls([refs[n] for n in loss], named, refs[len(first.leaves) :])

    def read_loss(self, replies: Replies) -> tuple[float, float]:
        """The loss, and the factor that the summed gradients still lack."""
        total, *count = (_read(replies, number) for number in self.loss)
        factor = _read(replies, self.factor[0]) if self.factor else 1.0
        if count == [0]:
            raise BadValueError("the loss is an ol.Mean of nothing: its count is 0 for this batch")
        return (total / count[0], factor / count[0]) if count else (total, factor)

    def read_metrics(self, replies: Replies) -> dict[str, float]:
        found = {}
        for name, refs in self.metrics.items():
            total, *count = (_read(replies, number) for number in refs)
            found[name] = total if not count else total / count[0] if count[0] else math.nan
        return found


def _read(replies: Replies, number: _Number) -> float:
    return sum([float(fetched(replies, ref)) for ref in number])


class LossRunner(Runner[T]):
    def _check_split(self, split: BatchSplit) -> None:
        if split.total == 0:
            raise BadValueError("the batch is empty: it has 0 rows, and so no loss")
