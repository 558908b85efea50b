"""Trainer: a loss differentiated, pipelined and minimised over devices."""

import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from oarlock.batches import Layout
from oarlock.cluster import Cluster
from oarlock.devices.dispatcher import Replies
from oarlock.devices.errors import (
    BadTypeError,
    BadValueError,
    ScheduleError,
    TraceError,
    real_number,
    whole_number,
)
from oarlock.devices.plan import MAIN, Apply, Variables
from oarlock.graph.batch_axis import BatchAnalysis
from oarlock.graph.grad import depends_on_parameters, differentiate
from oarlock.graph.joins import Join, check_loss, check_mean
from oarlock.graph.mean import Mean
from oarlock.graph.plans import Plans, Ticket
from oarlock.graph.schedule import Schedule, timetable
from oarlock.graph.stages import Placement
from oarlock.graph.trace import Trace
from oarlock.graph.traced import Traced
from oarlock.handles.sizes import describe
from oarlock.handles.spec import spec_of
from oarlock.handles.transfer import gradient_name
from oarlock.optim import Optimizer
from oarlock.results import fetched
from oarlock.runner import Prepared, Runner
from oarlock.traces import Choice

_STEP, _GRADIENTS = "step", "gradients"
_SQUARED_NORM = "@squared_norm"


class _Tickets(NamedTuple):
    losses: list[Ticket]  # by micro-batch
    counts: list[Ticket]  # likewise, if the loss is a Mean
    squared_norms: list[Ticket]  # by device, if the step clips
    gradients: dict[str, Ticket]


class Trainer(Runner[_Tickets]):
    """Minimises `loss(params, *batch)`, a scalar or a `Mean`, as the plain call on the whole batch.

    `reduction` says whether the loss is a "mean" or a "sum" over the rows. With `clip_norm`, the
    gradients are scaled down to that global norm.
    """

    def __init__(
        self,
        cluster: Cluster,
        loss: Callable[..., Any],
        params: Any,
        optimizer: Optimizer,
        *,
        microbatches: int = 1,
        schedule: str | Schedule = "1f1b",
        replicas: int = 1,
        reduction: str = "mean",
        placement: Sequence[int | str] | Mapping[int, int | str] | None = None,
        clip_norm: float | None = None,
        recompute: bool = False,
        seed: int = 0,
    ) -> None:
        if recompute:
            raise BadValueError("recompute is not supported: activations are kept until used")
        whole_number("seed", seed, 0)  # no op draws random numbers, so all seeds train alike
        if not isinstance(optimizer, Optimizer):
            raise BadTypeError(f"expected one of ol.optim's optimizers, not {optimizer!r}")
        if reduction not in ("mean", "sum"):
            raise BadValueError(f'reduction must be "mean" or "sum", not {reduction!r}')
        if isinstance(schedule, Schedule):
            microbatches, placement = _fitted(schedule, cluster, microbatches, placement)
            schedule = schedule.name or schedule
        else:
            timetable(schedule)
        super().__init__(
            cluster,
            loss,
            params,
            microbatches=microbatches,
            replicas=replicas,
            placement=placement,
            finish=partial(_differentiated, reduction),
            schedule=schedule,
            loss_of=_checked_loss,
        )
        self._optimizer = optimizer
        self._reduction = reduction
        self._clip_norm = None if clip_norm is None else real_number("clip_norm", clip_norm)
        self._steps = 0
        self._decays = {
            name: optimizer.decay is None or bool(optimizer.decay(path, leaf))
            for name, path, leaf in self._parameters.named_leaves(params)
        }

    @property
    def steps(self) -> int:
        """How many updates have been applied."""
        return self._steps

    def step(self, *batch: Any) -> float:
        """One update, on every device or on none. Returns the loss from before it."""
        with self._program.lock:
            lr = self._optimizer.rate(self._steps)

            def conclude(prepared: Prepared[_Tickets], replies: Replies) -> Any:
                loss, scale = self._loss(prepared, replies)
                if self._clip_norm is not None:
                    squares = (fetched(replies, t) for t in prepared.tickets.squared_norms)
                    norm = abs(scale) * math.sqrt(sum(squares))
                    scale *= min(self._clip_norm / (norm + 1e-6), 1.0)
                self._steps += 1
                return loss, (lr, scale)

            loss: float = self._call(batch, _STEP, conclude)
            return loss

    def gradients(self, *batch: Any) -> tuple[float, Any]:
        """The loss and its gradients, as a tree like the parameters'. Changes nothing."""

        def conclude(prepared: Prepared[_Tickets], replies: Replies) -> Any:
            loss, scale = self._loss(prepared, replies)
            tickets = prepared.tickets.gradients
            grads = {name: np.asarray(fetched(replies, t) * scale) for name, t in tickets.items()}
            return (loss, self._parameters.gradient_tree(grads)), None

        with self._program.lock:  # taken here, where Ctrl-C can end the wait for a running step
            result: tuple[float, Any] = self._call(batch, _GRADIENTS, conclude)
        return result

    def params(self) -> Any:
        """A copy of the parameter tree as it is now."""
        with self._program.lock:
            self._program.check()
            return self._parameters.tree_of(self._program.read_parameters())

    def _loss(self, prepared: Prepared[_Tickets], replies: Replies) -> tuple[float, float]:
        """The whole batch's loss, and the factor that the summed gradients still lack."""
        losses = [float(fetched(replies, ticket)) for ticket in prepared.tickets.losses]
        weights = prepared.weights.values()
        total = sum(loss * weight for loss, weight in zip(losses, weights, strict=True))
        if not prepared.tickets.counts:
            return total, 1.0
        count = sum(float(fetched(replies, ticket)) for ticket in prepared.tickets.counts)
        if count == 0:
            raise BadValueError("the loss is an ol.Mean of nothing: its count is 0 for this batch")
        return total / count, 1 / count

    def _check_layout(self, layout: Layout) -> None:
        if layout.total == 0:
            raise BadValueError("the batch is empty: it has 0 rows, and so no loss")

    def _weights(self, layout: Layout, choices: dict[int, Choice]) -> dict[int, float]:
        by_rows = self._reduction == "mean" and not _is_mean(choices)
        return {m: rows / layout.total if by_rows else 1.0 for m, rows in layout.rows.items()}

    def _complete(self, plans: Plans, choices: dict[int, Choice], mode: Hashable) -> _Tickets:
        tickets = _Tickets([plans.fetch_output(m, 0) for m in choices], [], [], {})
        if _is_mean(choices):
            tickets.counts.extend(plans.fetch_output(m, 1) for m in choices)
        if mode == _GRADIENTS:
            plans.spare_instances()
        # The devices get neither function, which may hold anything.
        rule = replace(self._optimizer, lr=0.0, decay=None)
        for place, names in plans.sum_gradients().items():
            plan = plans.by_place[place]
            if mode == _GRADIENTS:
                for name in names:
                    tickets.gradients[name] = plans.fetch(place, MAIN, gradient_name(name))
                continue
            if self._clip_norm is not None:
                plan.steps.append(Apply(_SquaredNorm(names)))
                plan.temporaries.append(_SQUARED_NORM)
                tickets.squared_norms.append(plans.fetch(place, MAIN, _SQUARED_NORM))
            plan.commit.append(Apply(_Update(rule, {name: self._decays[name] for name in names})))
        return tickets


def _fitted(
    schedule: Schedule,
    cluster: Cluster,
    microbatches: int,
    placement: Sequence[int | str] | Mapping[int, int | str] | None,
) -> tuple[int, Sequence[int | str] | Mapping[int, int | str] | None]:
    """A Schedule brings its own count of micro-batches and, if made by hand, its own placement."""
    places = cluster._dispatcher.places
    if microbatches not in (1, schedule.microbatches):
        raise ScheduleError(
            f"the schedule has {schedule.microbatches} micro-batches, not {microbatches}"
        )
    if len(schedule.actions) > len(places):
        raise ScheduleError(
            f"the schedule has {len(schedule.actions)} devices, but the cluster has {len(places)}"
        )
    if schedule.name is not None:
        return schedule.microbatches, placement
    if placement is not None:
        given = Placement(places, placement).chosen
        for stage, device in schedule.placement.items():
            if given.get(stage) != places[device]:
                raise ScheduleError(
                    f"the schedule has stage {stage} on {places[device]}, but the placement has "
                    f"it on {given.get(stage)}"
                )
    return schedule.microbatches, schedule.placement


def _is_mean(choices: dict[int, Choice]) -> bool:
    counts = {len(choice.compiled.leaves) for choice in choices.values()}
    if len(counts) > 1:
        raise TraceError("the loss is an ol.Mean for some micro-batches, but not for all")
    return counts == {2}


def _checked_loss(result: Any) -> list[Any]:
    parts = [result.total, result.count] if isinstance(result, Mean) else [result]
    for part in parts:
        spec = part.spec if isinstance(part, Traced) else spec_of(part)
        if spec is None:
            raise TypeError(f"a loss must return a scalar or an ol.Mean, not {part!r}")
        if spec.ndim:
            raise ValueError(
                f"a loss must be a scalar, not of shape {describe(spec.shape)}; "
                "reduce it with np.mean or np.sum"
            )
        if spec.dtype.kind not in "biuf":
            raise TypeError(f"a loss must be a real number, not {spec.dtype}")
    return parts


def _differentiated(reduction: str, trace: Trace, analysis: BatchAnalysis | None) -> list[Join]:
    graph = trace.graph
    loss, *count = graph.outputs
    if count and count[0] in depends_on_parameters(graph.ops):
        raise TraceError(
            "ol.Mean's count depends on the parameters, but has no gradient. Wrap it in "
            "ol.stop_gradient, or divide by it yourself with microbatches=1",
            str(count[0].producer and count[0].producer.line),
        )
    if analysis is not None and count:
        check_mean(analysis, loss, count[0])
    elif analysis is not None:
        check_loss(analysis, loss, reduction)
    differentiate(trace.recorder, loss)
    return []


@dataclass(frozen=True)
class _SquaredNorm:
    names: list[str]

    def __call__(self, main: Variables) -> None:
        grads = (main[gradient_name(name)] for name in self.names)
        main[_SQUARED_NORM] = float(sum(np.square(g, dtype=float).sum() for g in grads))

    def __str__(self) -> str:
        return "the gradients' squared norm"


@dataclass(frozen=True)
class _Update:
    rule: Optimizer
    decays: dict[str, bool]  # by parameter

    def __call__(self, main: Variables, lr: float, scale: float) -> None:
        for name, decays in self.decays.items():
            grad, state = main.pop(gradient_name(name)), main.setdefault(f"{name}@state", {})
            if scale != 1:
                grad *= scale
            self.rule.update(main[name], grad, state, lr, self.rule.weight_decay * decays)

    def __str__(self) -> str:
        return f"{type(self.rule).__name__} to {', '.join(self.decays)}"
