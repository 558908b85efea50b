"""Trainer: a loss differentiated, pipelined and minimised over devices."""

import math
from collections.abc import Callable, Hashable, Iterable
from dataclasses import replace
from time import monotonic
from typing import Any, NoReturn

from oarlock.calls.prepared import Prepared
from oarlock.calls.runner import Concluding, Rehearsal, draw_key
from oarlock.calls.setups import StagePlaces, fitted, open_program
from oarlock.calls.traces import Compiled
from oarlock.checkpoints import manifest, series
from oarlock.checkpoints.folder import Folder, Location
from oarlock.checkpoints.keeper import Keeper
from oarlock.checkpoints.loading import Loaded
from oarlock.cluster import Cluster
from oarlock.devices.base.errors import (
    BadTypeError,
    BadValueError,
    OarlockError,
    real_number,
    whole_number,
)
from oarlock.devices.base.interrupts import Held
from oarlock.devices.base.values import scaled
from oarlock.devices.driver.call import Replies
from oarlock.fitting import loop as fitting
from oarlock.fitting.feed import Batches, Feed
from oarlock.fitting.progress import Progress
from oarlock.graph.autodiff.recompute import Stages
from oarlock.graph.compile import TraceOptions
from oarlock.graph.cutting.cutter import AutoCut, Training
from oarlock.graph.planning.plans import Plans
from oarlock.graph.schedules.policy import Policy
from oarlock.graph.schedules.schedule import Schedule
from oarlock.optim import SGD, Optimizer
from oarlock.program.parameters import Frozen, frozen_names
from oarlock.program.program import Launch
from oarlock.program.results import fetched
from oarlock.stepping.accumulation import Accumulated
from oarlock.stepping.buckets import Buckets
from oarlock.stepping.diagnosis import Diagnosis, failure
from oarlock.stepping.evaluation import Evaluations
from oarlock.stepping.gradient_plans import (
    ACCUMULATE,
    GRADIENTS,
    GradientPlanner,
    StepRefs,
    UpdateRefs,
)
from oarlock.stepping.guard import MOST_FAILURES, Guard
from oarlock.stepping.losses import LossRunner
from oarlock.stepping.rule import Rule

_BUCKET_BYTES = 1 << 22


class Trainer(LossRunner[StepRefs]):
    """Minimises `loss(params, *batch)`, a scalar or a `Mean`, as the plain call on the whole batch.

    A loss that is each micro-batch's own is combined by `reduction`, "mean" or "sum". With
    `clip_norm`, the gradients are scaled down to that global norm. `recompute` is True, or the
    stages that keep only their inputs for the backward pass. `cut` is for a loss that marks no
    stages. A step or a save that takes more than `deadline` seconds raises StuckError.

    `frozen` picks parameters that are not trained: paths, or a function of (path, leaf). A step
    whose gradients are not finite is skipped. `loss_scale` is the first factor for the gradients of
    half-precision values; it is halved at each such step, and doubled after 2,000 without one.

    Parameters, gradients and optimizer state lie in fused buckets, cut at `bucket_bytes`. With
    `shard_optimizer`, each replica keeps the state of its own part of a bucket, and updates that.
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
        placement: StagePlaces = None,
        clip_norm: float | None = None,
        recompute: bool | Iterable[int] = False,
        seed: int = 0,
        shard_optimizer: bool = False,
        bucket_bytes: int | None = None,
        cut: AutoCut | None = None,
        deadline: float | None = None,
        frozen: Frozen = None,
        loss_scale: float | None = None,
    ) -> None:
        if not isinstance(optimizer, Optimizer):
            raise BadTypeError(f"expected one of ol.optim's optimizers, not {optimizer!r}")
        if reduction not in ("mean", "sum"):
            raise BadValueError(f'reduction must be "mean" or "sum", not {reduction!r}')
        replicas = whole_number("replicas", replicas, 1)
        size = (
            _BUCKET_BYTES if bucket_bytes is None else whole_number("bucket_bytes", bucket_bytes, 0)
        )
        if isinstance(schedule, Schedule):
            microbatches, placement = fitted(schedule, cluster, microbatches, replicas, placement)
        self._rule = Rule(optimizer)
        if shard_optimizer and not optimizer.elementwise:
            raise BadValueError("shard_optimizer needs an optimizer that says `elementwise = True`")
        self._guard = Guard.starting_at(loss_scale)
        state = len(optimizer.state_names) / (replicas if shard_optimizer else 1)
        training, policy = Training(2 + state, Stages(recompute)), Policy(schedule)
        burst = size if replicas > 1 else math.inf
        traces = open_program(
            cluster, loss, params, microbatches, replicas, placement, cut, policy, training, burst
        )
        leaves = traces.parameters.named_leaves(params)
        traces.options = TraceOptions(
            reduction, False, training.recomputed, frozen_names(frozen, leaves)
        )
        super().__init__(cluster, traces, policy)
        self.deadline = deadline
        self._optimizer, self._reduction = optimizer, reduction
        self._clip_norm = None if clip_norm is None else real_number("clip_norm", clip_norm)
        self._steps, self._seed = 0, whole_number("seed", seed, 0)
        wanted = optimizer.decay or (lambda path, leaf: True)
        decays = {n: bool(wanted(path, x)) for n, path, x in leaves}
        # What is sent at one moment may as well be one bucket: each costs a message to each peer.
        limit = math.inf if bucket_bytes is None and replicas > 1 else size
        specs, shards = self._parameters.specs, bool(shard_optimizer and optimizer.state_names)
        self._buckets = Buckets(specs, decays, replicas, shards, limit)
        clips, scales_loss = clip_norm is not None, loss_scale is not None
        self._planner = GradientPlanner(traces, self._buckets, clips, scales_loss)
        self._keeper = Keeper(traces, self._buckets, optimizer, self._clip_norm)
        self._feed: Feed | None = None
        self._cause: str | None = None  # of accumulated gradients that are not finite
        self.grad_norm: float | None = None  # of the last step, before clipping
        self._unshared: Launch | None = None
        self._sums = Accumulated(0)
        self._evaluations = Evaluations(cluster, traces)
        self.metrics: dict[str, float] = {}  # of the last `step` or `accumulate`
        self.evaluation_metrics: dict[str, float] = {}  # of the last `evaluate` of the loss

    @property
    def steps(self) -> int:
        """How many updates have been applied."""
        return self._steps

    @property
    def skipped(self) -> int:
        """How many have not, since their gradients were not finite."""
        return self._guard.skipped

    @property
    def loss_scale(self) -> float | None:
        return self._guard.loss_scale

    def step(self, *batch: Any) -> float:
        """One update, on every device or on none. Returns the loss from before it."""
        with self._program.lock:
            self._refuse_sums("step")
            lr, start = self._next_rate(), monotonic()

            def conclude(prepared: Prepared[StepRefs], replies: Replies) -> Any:
                loss, scale = self._read(prepared, replies)
                assert prepared.refs.update is not None
                return loss, self._verdict(prepared.refs.update, lr, scale, replies)

            loss: float = self._run(batch, self._rule, conclude)
            self._finish_update(start)
            if self._guard.failures >= MOST_FAILURES:
                self._give_up(batch)
            return loss

    def accumulate(self, *batch: Any) -> float:
        """Add a batch's gradients to those that wait for `update`. Returns its loss."""

        def conclude(prepared: Prepared[StepRefs], replies: Replies) -> Any:
            loss, scale = self._read(prepared, replies)
            self._sums = self._sums.plus(prepared.refs.gradients)
            return loss, (self._sums.number, scale)

        if self._guard.failures >= MOST_FAILURES - 1:  # `update` has no batch to look into
            self._cause = self._cause or self._diagnose(batch, self._draw_key())
        loss: float = self._run(batch, ACCUMULATE, conclude)
        return loss

    def update(self, scale: float = 1.0) -> None:
        """One update, with `scale` times the sum of the gradients that were accumulated."""
        scale = real_number("scale", scale)
        with self._program.lock:
            self._program.check_whole()
            sums, lr, start = self._sums, self._next_rate(), monotonic()
            if not sums.calls:
                raise OarlockError("there are no gradients to update with: call accumulate first")

            def conclude(replies: Replies) -> Any:
                self._sums = Accumulated(sums.number + 1)
                return None, self._verdict(update, lr, scale, replies)

            launch, update = self._planner.update_with(sums, self._rule)
            self._program.run(launch, conclude)
            self._finish_update(start)
            cause, self._cause = self._cause, None
            if self._guard.failures >= MOST_FAILURES:
                raise failure(self._guard, cause)

    def gradients(self, *batch: Any) -> tuple[float, Any]:
        """The loss and its gradients, as a tree like the parameters'. Changes nothing."""

        def conclude(prepared: Prepared[StepRefs], replies: Replies) -> Any:
            loss, scale = prepared.refs.readings.read_loss(replies)
            scale, refs = scale / self._loss_scale, prepared.refs.fetched
            grads = {name: scaled(fetched(replies, t), scale) for name, t in refs.items()}
            return (loss, self._parameters.gradient_tree(grads)), None

        result: tuple[float, Any] = self._run(batch, GRADIENTS, conclude)
        return result

    def evaluate(self, *batch: Any, fn: Callable[..., Any] | None = None) -> Any:
        """The loss, or `fn(params, *batch)`, on the weights where they are, with dropout off."""
        if fn is not None and not callable(fn):
            raise BadTypeError(f"fn must be a function, not {fn!r}")

        with self._program.lock:
            self._share()
            result = self._evaluations.of(fn).run(batch, self._draw_key())
            if fn is None:
                result, self.evaluation_metrics = result
            return result

    def params(self) -> Any:
        """A copy of the parameter tree as it is now."""
        with self._program.lock:
            self._program.check_whole()
            self._share()
            self._program.build_lazies()
            return self._parameters.tree_of(self._program.read_parameters(self._parameters.specs))

    def save(self, path: Location, *, extra: Any = None) -> None:
        """Write a checkpoint into a folder or at an fsspec URL. `extra` is any JSON data."""
        folder, extra = self._folder(path, writes=True), manifest.json_data(extra)
        with self._program.lock:
            self._program.check_whole()
            self._refuse_sums("save")
            self._share()
            self._program.build_lazies()
            facts = {"steps": self._steps, "seed": self._seed, "guard": self._guard.stored()}
            self._keeper.save(folder, facts | {"extra": extra})

    def load(self, path: Location, *, missing_ok: bool = False) -> Any:
        """Go back to a checkpoint, or the newest of a `fit`, and return its `extra`.

        It replaces lost devices. With `missing_ok`, it returns None if there is no checkpoint.
        """
        folder = self._folder(path)
        self._program.check()
        if (found := series.find(folder, missing_ok)) is None:
            return None
        self._restore(loaded := self._keeper.read(found))
        return loaded.extra

    def _restore(self, loaded: Loaded) -> None:
        self._keeper.check(loaded)
        with self._program.lock:
            self._cluster._shell.revive()
            with Held():
                self._keeper.restore(loaded)
                self._steps, self._seed, self._unshared = loaded.steps, loaded.seed, None
                # Whether the loss is scaled at all is for this trainer to say.
                scale = self.loss_scale and (loaded.guard.loss_scale or self.loss_scale)
                self._guard = replace(loaded.guard, loss_scale=scale)
                self._sums = Accumulated(self._sums.number + 1)
                if (simulation := self._dispatcher.simulation) is not None:
                    simulation.rewind(self._program.number, loaded.steps)

    def fit(
        self,
        batches: Batches,
        *,
        steps: int | None = None,
        checkpoint: Location | None = None,
        every: int = 100,
        keep: int | None = 3,
        restarts: int = 3,
        progress: bool | Progress = True,
        resume: str = "auto",
    ) -> list[float]:
        """Take a step on each of `batches`, or on `steps` of them, and return the losses.

        `batches` is iterable, or a function of a batch's number; a tuple is unpacked. In the folder
        `checkpoint` it saves every `every` steps and on SIGTERM, and keeps the last `keep`. It
        resumes from there: at the start, and up to `restarts` times after a lost or stuck device.
        It refuses another run's folder, unless `resume` is "always".
        `progress` prints now and then, or is called with `trainer.steps` and the loss.
        """
        folder = None if checkpoint is None else self._folder(checkpoint, writes=True)
        return fitting.fit(self, batches, steps, folder, every, keep, restarts, progress, resume)

    def _folder(self, path: Location, writes: bool = False) -> Folder:
        if self._shapes_only:
            raise BadValueError("a simulator of shapes has no numbers, and so no checkpoints")
        folder = Folder(path)
        if writes:
            folder.check_lasts()
        return folder

    def _trial(self, batch: tuple[Any, ...]) -> list[float]:
        """The loss and the gradient norm of a step that is not taken."""

        def conclude(prepared: Prepared[StepRefs], replies: Replies) -> Any:
            loss, scale = prepared.refs.readings.read_loss(replies)
            assert prepared.refs.update is not None
            return [loss, prepared.refs.update.norm(replies, scale / self._loss_scale)], None

        return list(self._run(batch, self._rule, conclude))

    def _diagnose(self, batch: tuple[Any, ...], key: int) -> str | None:
        return Diagnosis(self._cluster, self._traces, self._policy, self._planner).run(batch, key)

    def _give_up(self, batch: tuple[Any, ...]) -> NoReturn:
        key = draw_key(self._seed, self._steps + self.skipped - 1)  # that of the last step
        raise failure(self._guard, self._diagnose(batch, key))

    def _next_rate(self) -> float:
        self._rule = self._rule.current()
        return self._optimizer.rate(self._steps)

    def _finish_update(self, start: float) -> None:
        if not self._optimizer.is_built_in:  # so that a failure is this step's, not a later call's
            self._program.check_updates()
        self._share()
        self._cluster._shell.note_step(monotonic() - start)

    def _share(self) -> None:
        """Complete a sharded update. It is a call of its own, and so can be given up and redone."""
        if (launch := self._unshared) is not None:
            self._program.check_whole()
            self._program.run(launch)
            self._unshared = None

    def _refuse_sums(self, what: str) -> None:
        if self._sums.calls:
            raise OarlockError(f"accumulated gradients are waiting: call update before {what}")

    def _run(self, batch: tuple[Any, ...], mode: Hashable, conclude: Concluding[StepRefs]) -> Any:
        with self._program.lock:  # taken here, where Ctrl-C can end the wait for a running step
            self._share()
            self._loss_scale = self._guard.loss_scale or 1.0
            return self._call(batch, mode, conclude)

    def _read(self, prepared: Prepared[StepRefs], replies: Replies) -> tuple[float, float]:
        """The loss, and the factor that the gradients lack. It also takes the metrics."""
        readings = prepared.refs.readings
        loss, scale = readings.read_loss(replies)
        if readings.metrics or self.metrics:
            self.metrics = readings.read_metrics(replies)
        return loss, scale / self._loss_scale

    def _verdict(
        self, update: UpdateRefs, lr: float, scale: float, replies: Replies
    ) -> tuple[float, float] | None:
        """The numbers to update with, or None to skip the step."""
        norm = self.grad_norm = update.norm(replies, scale)
        if not (math.isfinite(norm) or self._shapes_only):
            self._guard.note_skip(self._steps)
            return None
        if self._clip_norm is not None:
            scale *= min(self._clip_norm / (norm + 1e-6), 1.0)
        self._guard.note_update()
        self._keeper.note_step(lr, norm)
        self._steps += 1
        self._unshared = update.sharing
        return lr, scale

    def _draw_key(self) -> int:
        return draw_key(self._seed, self._steps + self.skipped + (self._sums.calls << 40))

    def _rehearsal(self, params: Any, **options: Any) -> Rehearsal:
        options |= {"schedule": "zb-h1", "reduction": self._reduction}  # which times B and W apart
        trainer = Trainer(self._cluster, self._traces.function, params, SGD(0), **options)
        return trainer, trainer.step

    def _complete(self, plans: Plans, compiled: list[Compiled], mode: Hashable) -> StepRefs:
        return self._planner.complete(plans, compiled, mode)

    def close(self) -> None:
        super().close()
        self._evaluations.clear()
        self._planner.clear()
        self._feed = None
