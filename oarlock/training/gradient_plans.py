"""What a Trainer's plans do with the gradients: update with them, add them up, or fetch them."""

from collections.abc import Hashable
from typing import NamedTuple

from oarlock.calls.runner import MAX_PLANS
from oarlock.calls.traces import Compiled, Traces
from oarlock.devices.base.plan import MAIN, Purpose
from oarlock.graph.planning.plans import Plans, ResultRef
from oarlock.handles.comm.transfer import gradient_name, rows_name
from oarlock.optim import Optimizer
from oarlock.program.caches import Recent
from oarlock.program.program import Launch
from oarlock.training.accumulation import Accumulated, commit_sums, recall_sums
from oarlock.training.buckets import Buckets
from oarlock.training.gradient_allreduce import GradientAllReduce
from oarlock.training.losses import Readings
from oarlock.training.update import Gradients, commit_updates, fetch_squared_norms, share_parameters

STEP, GRADIENTS, ACCUMULATE = "step", "gradients", "accumulate"


class Update(NamedTuple):
    squared_norms: list[ResultRef]  # by device
    sharing: Launch | None  # what must follow a sharded update


class StepRefs(NamedTuple):
    readings: Readings
    gradients: Gradients
    fetched: dict[str, ResultRef]  # the gradients, for `gradients`
    update: Update | None = None


class GradientPlanner:
    def __init__(
        self, traces: Traces, buckets: Buckets, rule: Optimizer, clips: bool, scales_loss: bool
    ) -> None:
        self._traces, self._program, self._buckets = traces, traces.program, buckets
        self._rule, self._clips, self._scales_loss = rule, clips, scales_loss
        self._updates: Recent[tuple[Launch, Update]] = Recent(MAX_PLANS)  # of sums

    def complete(self, plans: Plans, compiled: list[Compiled], mode: Hashable) -> StepRefs:
        """Reduce the gradients that these plans compute, and use them as `mode` says."""
        readings, bucket_of = Readings.fetch(plans, compiled), self._buckets.of
        for lowered in plans.lowered_of.values():
            self._buckets.add(lowered, self._program.state.parameter_homes)
        gradients = Gradients.of(GradientAllReduce(plans, bucket_of, whole=mode == GRADIENTS))
        self._allow_overflow(plans)
        if mode == STEP:
            return StepRefs(readings, gradients, {}, self._update(plans, gradients))
        if mode == ACCUMULATE:
            plans.purpose = Purpose.OTHER
            commit_sums(plans, gradients, bucket_of)
            return StepRefs(readings, gradients, {})
        plans.change_nothing()
        refs = {
            name: plans.fetch(bucket_of[name].owner, MAIN, slot(name))
            for names, slot in ((gradients.dense, gradient_name), (gradients.sparse, rows_name))
            for name in names
        }
        return StepRefs(readings, gradients, {} if self._traces.parameters.shapes_only else refs)

    def update_with(self, sums: Accumulated) -> tuple[Launch, Update]:
        """A call that takes no batch, and updates with what was accumulated."""

        def plan() -> tuple[Launch, Update]:
            plans = self._program.plan({}, self._traces.microbatches)
            recall_sums(plans, sums, self._buckets.of)
            self._allow_overflow(plans)
            update = self._update(plans, sums.gradients)
            return Launch(self._program, plans, {}), update

        return self._updates.obtain((sums.gradients, sums.tables), plan)

    def clear(self) -> None:
        self._updates.clear()

    def _allow_overflow(self, plans: Plans) -> None:
        for plan in plans.by_place.values():
            plan.may_overflow = self._scales_loss

    def _update(self, plans: Plans, gradients: Gradients) -> Update:
        plans.purpose, bucket_of = Purpose.STEP, self._buckets.of
        norms = fetch_squared_norms(plans, gradients, bucket_of, self._clips)
        commit_updates(plans, gradients, bucket_of, self._rule)
        if sharded := [bucket for bucket in gradients.buckets(bucket_of) if bucket.is_sharded]:
            sharing = self._program.plan({}, self._traces.microbatches)
            share_parameters(sharing, sharded)
            return Update(norms, Launch(self._program, sharing, {}))
        return Update(norms, None)
