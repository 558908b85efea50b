"""A loss over micro-batches: what its trace must satisfy, and how it and its metrics combine."""

import math
from typing import Any, NamedTuple, TypeVar

from oarlock.calls.runner import Prepared, Runner
from oarlock.calls.traces import Choice
from oarlock.devices.base import tree
from oarlock.devices.base.errors import BadValueError, TraceError
from oarlock.devices.driver.call import Replies
from oarlock.graph.autodiff.grad import depends_on_parameters, differentiate
from oarlock.graph.partition.batch_axis import BatchAnalysis
from oarlock.graph.partition.joins import Join, check_loss, check_mean, join_of
from oarlock.graph.planning.plans import Plans, ResultRef
from oarlock.graph.tracing.recorder import current_recorder
from oarlock.graph.tracing.trace import Trace
from oarlock.metrics import scalar_parts
from oarlock.program.batches import Layout
from oarlock.program.results import fetched, joined

T = TypeVar("T")


def with_metrics(loss: Any) -> tuple[list[Any], dict[str, list[Any]]]:
    """What the trace of a loss returns."""
    recorder = current_recorder()
    assert recorder is not None
    return scalar_parts("a loss", loss), recorder.metrics


def _by_role(structure: tree.Structure, count: int) -> tuple[list[int], dict[str, list[int]]]:
    """The numbers of the outputs that are parts of the loss, and of each metric."""
    roles: tuple[list[int], dict[str, list[int]]] = tree.unflatten(structure, range(count))
    return roles


def checked(reduction: str, trace: Trace, analysis: BatchAnalysis | None) -> list[Join]:
    outputs = trace.graph.outputs
    joins = [Join("sum")] * len(outputs)
    if analysis is not None:
        loss, metrics = _by_role(trace.structure, len(outputs))
        for first, *count in (loss, *metrics.values()):
            if count:
                check_mean(analysis, outputs[first], outputs[count[0]])
            elif [first] == loss:
                check_loss(analysis, outputs[first], reduction)
            else:
                join = join_of(analysis, outputs[first])
                joins[first] = Join("mean") if join.how in ("stack", "once") else join
    return joins


def differentiated(reduction: str, trace: Trace, analysis: BatchAnalysis | None) -> list[Join]:
    graph = trace.graph
    loss, *count = (graph.outputs[n] for n in _by_role(trace.structure, len(graph.outputs))[0])
    if count and count[0] in depends_on_parameters(graph.ops):
        raise TraceError(
            "ol.Mean's count depends on the parameters, but has no gradient. Wrap it in "
            "ol.stop_gradient, or divide by it yourself with microbatches=1 and replicas=1",
            str(count[0].producer and count[0].producer.line),
        )
    joins = checked(reduction, trace, analysis)
    differentiate(trace.recorder, loss)
    return joins


class Readings(NamedTuple):
    """Where a call's loss and metrics lie in the replies."""

    tickets: list[list[ResultRef]]  # by output and micro-batch
    loss: list[int]
    metrics: dict[str, list[int]]

    @classmethod
    def fetch(cls, plans: Plans, choices: dict[int, Choice]) -> "Readings":
        first, *others = (choice.compiled for choice in choices.values())
        if any(other.structure != first.structure for other in others):
            raise TraceError(
                "the loss is an ol.Mean, or notes a metric, for some micro-batches but not for all"
            )
        count = len(first.leaves)
        tickets = [[plans.fetch_output(m, output) for m in choices] for output in range(count)]
        return cls(tickets, *_by_role(first.structure, count))

    def _numbers(self, output: int, replies: Replies) -> list[float]:
        return [float(fetched(replies, ticket)) for ticket in self.tickets[output]]

    def read_loss(self, prepared: Prepared[Any], replies: Replies) -> tuple[float, float]:
        """The whole batch's loss, and the factor that the summed gradients still lack."""
        pairs = zip(self._numbers(0, replies), prepared.weights.values(), strict=True)
        total = sum(loss * weight for loss, weight in pairs)
        if len(self.loss) == 1:
            return total, 1.0
        count = sum(self._numbers(1, replies))
        if count == 0:
            raise BadValueError("the loss is an ol.Mean of nothing: its count is 0 for this batch")
        return total / count, 1 / count

    def read_metrics(self, prepared: Prepared[Any], replies: Replies) -> dict[str, float]:
        found = {}
        for name, (output, *count) in self.metrics.items():
            values = self._numbers(output, replies)
            if count:
                divisor = sum(self._numbers(count[0], replies))
                found[name] = sum(values) / divisor if divisor else math.nan
            elif len({*values}) == 1 and prepared.join(output).how != "sum":
                found[name] = values[0]
            else:
                join, weights = prepared.join(output), prepared.mean_weights(output)
                found[name] = float(joined(join, values, weights))
        return found


class LossRunner(Runner[T]):
    _reduction: str

    def _check_layout(self, layout: Layout) -> None:
        if layout.total == 0:
            raise BadValueError("the batch is empty: it has 0 rows, and so no loss")

    def _weights(self, layout: Layout, choices: dict[int, Choice]) -> dict[int, float]:
        first = next(iter(choices.values())).compiled
        is_mean = len(_by_role(first.structure, len(first.leaves))[0]) > 1
        by_rows = self._reduction == "mean" and not is_mean
        return {m: rows / layout.total if by_rows else 1.0 for m, rows in layout.rows.items()}
