"""Trainer: a loss differentiated, pipelined and minimised over devices."""

import math
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from time import monotonic
from typing import Any, NamedTuple

import numpy as np

from oarlock.batches import Layout
from oarlock.checkpoints import loading, manifest, saving, series
from oarlock.checkpoints.folder import Folder, Location
from oarlock.cluster import Cluster
from oarlock.devices.dispatcher import Replies
from oarlock.devices.errors import (
    BadTypeError,
    BadValueError,
    CheckpointError,
    ScheduleError,
    TraceError,
    real_number,
    whole_number,
)
from oarlock.devices.interrupts import Held
from oarlock.devices.plan import MAIN, Purpose
from oarlock.devices.values import SelectedRows
from oarlock.feed import Batches, Feed
from oarlock.fitting import Fit, Progress, printed_progress
from oarlock.graph.batch_axis import BatchAnalysis
from oarlock.graph.buckets import Buckets
from oarlock.graph.cutting.cutter import AutoCut, Training
from oarlock.graph.grad import depends_on_parameters, differentiate
from oarlock.graph.joins import Join, check_loss, check_mean
from oarlock.graph.mean import Mean
from oarlock.graph.plans import Plans, Ticket
from oarlock.graph.recompute import Stages
from oarlock.graph.reduction import Reduction
from oarlock.graph.schedules.schedule import Schedule
from oarlock.graph.stages import Placement
from oarlock.graph.trace import Trace
from oarlock.graph.traced import Traced
from oarlock.handles.sizes import describe
from oarlock.handles.spec import spec_of
from oarlock.handles.transfer import gradient_name, rows_name
from oarlock.optim import SGD, Optimizer
from oarlock.program import Launch
from oarlock.results import fetched
from oarlock.runner import Prepared, Runner
from oarlock.traces import Choice
from oarlock.update import commit_updates, fetch_squared_norms, share_parameters

_STEP, _GRADIENTS = "step", "gradients"
_BUCKET_BYTES = 1 << 22


class _Tickets(NamedTuple):
    losses: list[Ticket]  # by micro-batch
    counts: list[Ticket]  # likewise, if the loss is a Mean
    squared_norms: list[Ticket]  # by device, if the step clips
    gradients: dict[str, Ticket]
    sharing: Launch | None = None  # what must follow a sharded update


class Trainer(Runner[_Tickets]):
    """Minimises `loss(params, *batch)`, a scalar or a `Mean`, as the plain call on the whole batch.

    `reduction` says whether the loss is a "mean" or a "sum" over the rows. With `clip_norm`, the
    gradients are scaled down to that global norm. `recompute` is True, or the stages that keep only
    their inputs for the backward pass. `cut` is for a loss that marks no stages. A step or a
    save that takes more than `deadline` seconds raises StuckError.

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
        placement: Sequence[int | str] | Mapping[int, int | str] | None = None,
        clip_norm: float | None = None,
        recompute: bool | Iterable[int] = False,
        seed: int = 0,
        shard_optimizer: bool = False,
        bucket_bytes: int | None = None,
        cut: AutoCut | None = None,
        deadline: float | None = None,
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
            microbatches, placement = _fitted(schedule, cluster, microbatches, replicas, placement)
        state = len(optimizer.state_names) / (replicas if shard_optimizer else 1)
        super().__init__(
            cluster,
            loss,
            params,
            microbatches=microbatches,
            replicas=replicas,
            placement=placement,
            finish=partial(_differentiated, reduction),
            cut=cut,
            seed=seed,
            deadline=deadline,
            schedule=schedule,
            training=Training(2 + state, Stages(recompute)),
            loss_of=_checked_loss,
            burst=size if replicas > 1 else math.inf,
        )
        self._optimizer = optimizer
        self._reduction = reduction
        self._clip_norm = None if clip_norm is None else real_number("clip_norm", clip_norm)
        self._steps = 0
        decays = {
            name: bool(
                (optimizer.decay is None or optimizer.decay(path, leaf)) and optimizer.weight_decay
            )
            for name, path, leaf in self._parameters.named_leaves(params)
        }
        # What is sent at one moment may as well be one bucket: each costs a message to each peer.
        limit = math.inf if bucket_bytes is None and replicas > 1 else size
        specs, shards = self._parameters.specs, bool(shard_optimizer and optimizer.state_names)
        self._buckets = Buckets(specs, decays, replicas, shards, limit)
        self._unshared: Launch | None = None

    @property
    def steps(self) -> int:
        """How many updates have been applied."""
        return self._steps

    def step(self, *batch: Any) -> float:
        """One update, on every device or on none. Returns the loss from before it."""
        with self._program.lock:
            lr, start = self._optimizer.rate(self._steps), monotonic()

            def conclude(prepared: Prepared[_Tickets], replies: Replies) -> Any:
                loss, scale = self._loss(prepared, replies)
                if self._clip_norm is not None:
                    squares = (fetched(replies, t) for t in prepared.tickets.squared_norms)
                    norm = abs(scale) * math.sqrt(sum(squares))
                    scale *= min(self._clip_norm / (norm + 1e-6), 1.0)
                self._steps += 1
                self._unshared = prepared.tickets.sharing
                return loss, (lr, scale)

            self._share()
            loss: float = self._call(batch, _STEP, conclude)
            self._share()
            self._cluster._shell.note_step(monotonic() - start)
            return loss

    def gradients(self, *batch: Any) -> tuple[float, Any]:
        """The loss and its gradients, as a tree like the parameters'. Changes nothing."""

        def conclude(prepared: Prepared[_Tickets], replies: Replies) -> Any:
            loss, scale = self._loss(prepared, replies)
            tickets = {} if self._shapes_only else prepared.tickets.gradients
            grads = {name: _scaled(fetched(replies, t), scale) for name, t in tickets.items()}
            return (loss, self._parameters.gradient_tree(grads)), None

        with self._program.lock:  # taken here, where Ctrl-C can end the wait for a running step
            self._share()
            result: tuple[float, Any] = self._call(batch, _GRADIENTS, conclude)
        return result

    def params(self) -> Any:
        """A copy of the parameter tree as it is now."""
        with self._program.lock:
            self._program.check()
            self._share()
            return self._parameters.tree_of(self._program.read_parameters())

    def save(self, path: Location, *, extra: Any = None) -> None:
        """Write a checkpoint into a folder or at an fsspec URL. `extra` is any JSON data."""
        folder, extra = self._folder(path), manifest.json_data(extra)
        rule = self._optimizer
        optimizer = {"name": type(rule).__name__, "state": [*rule.state_names]}
        with self._program.lock:
            self._program.check_whole()
            self._share()
            facts = {"steps": self._steps, "seed": self._seed, "optimizer": optimizer}
            saving.save(folder, self._program, self._buckets.of, facts | {"extra": extra})

    def load(self, path: Location, *, missing_ok: bool = False) -> Any:
        """Go back to a checkpoint, or the newest of a `fit`, and return its `extra`.

        It replaces lost devices. With `missing_ok`, it returns None if there is no checkpoint.
        """
        folder = self._folder(path)
        self._program.check()
        found = [folder] if manifest.exists(folder) else series.newest_first(folder)
        if not found:
            if folder.size("") is not None:  # so `missing_ok` would start afresh beside it
                raise CheckpointError(folder.url, "is a file, but a checkpoint is a folder")
            if missing_ok:
                return None
            raise CheckpointError(folder.url, f"is no checkpoint: it has no {manifest.MANIFEST}")
        loaded = loading.load(found[0], self._parameters.specs, self._optimizer.state_names)
        with self._program.lock:
            self._cluster._shell.revive()
            with Held():
                self._program.reset(loaded.parameters, loaded.state, loaded.carried)
                self._steps, self._seed, self._unshared = loaded.steps, loaded.seed, None
                if (simulation := self._dispatcher.simulation) is not None:
                    simulation.faults.steps[self._program.number] = loaded.steps
        return loaded.extra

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
    ) -> list[float]:
        """Take a step on each of `batches`, or on `steps` of them, and return the losses.

        `batches` is iterable, or a function of a batch's number; a tuple is unpacked. In the folder
        `checkpoint` it saves every `every` steps and on SIGTERM, and keeps the last `keep`. It
        resumes from there: at the start, and up to `restarts` times after a lost or stuck device.
        `progress` prints now and then, or is called with `trainer.steps` and the loss.
        """
        steps = None if steps is None else whole_number("steps", steps, 0)
        keep = None if keep is None else whole_number("keep", keep, 1)
        every, restarts = whole_number("every", every, 1), whole_number("restarts", restarts, 0)
        if not callable(progress) and not isinstance(progress, bool | None):
            raise BadTypeError(f"progress must be True, False or a function, not {progress!r}")
        folder = None if checkpoint is None else self._folder(checkpoint)
        feed = Feed(batches, steps, may_go_back=bool(folder and restarts))
        with printed_progress() if progress is True else nullcontext(progress or None) as report:
            return Fit(self, feed, folder, every, keep, restarts, report).run()

    def _folder(self, path: Location) -> Folder:
        if self._shapes_only:
            raise BadValueError("a simulator of shapes has no numbers, and so no checkpoints")
        return Folder(path)

    def _check_shared(self, folder: Folder) -> None:
        with self._program.lock:
            saving.check_shared(folder, self._program, self._buckets.of)

    @property
    def _has_instances(self) -> bool:
        return bool(self._program.instance_homes)

    def _share(self) -> None:
        """Complete a sharded update. It is a call of its own, and so can be given up and redone."""
        if (launch := self._unshared) is not None:
            with Held():
                self._program.check_whole()
                feeds = dict.fromkeys(launch.feeds, ())
                self._dispatcher.result(
                    self._program.start(launch, feeds, lambda _: (launch, None), None)
                )
                self._unshared = None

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

    def _step_number(self) -> int:
        return self._steps

    def _rehearsal(self, params: Any, **options: Any) -> tuple["Trainer", Callable[..., Any]]:
        options |= {"schedule": "zb-h1", "reduction": self._reduction}  # which times B and W apart
        trainer = Trainer(self._cluster, self._function, params, SGD(0), **options)
        return trainer, trainer.step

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
        for choice in choices.values():
            self._buckets.add(choice.compiled.lowered, self._program.parameter_homes)
        plans.purpose = Purpose.STEP if mode == _STEP else Purpose.OTHER
        bucket_of = self._buckets.of
        reduction = Reduction(plans, bucket_of, whole=mode == _GRADIENTS)
        if mode == _GRADIENTS:
            plans.spare_instances()
            for names, slot in ((reduction.dense, gradient_name), (reduction.sparse, rows_name)):
                for name in names:
                    tickets.gradients[name] = plans.fetch(bucket_of[name].owner, MAIN, slot(name))
            return tickets
        if self._clip_norm is not None:
            tickets.squared_norms.extend(fetch_squared_norms(plans, reduction, bucket_of))
        # The devices get neither function, which may hold anything.
        commit_updates(plans, reduction, bucket_of, replace(self._optimizer, lr=0.0, decay=None))
        if sharded := [bucket for bucket in reduction.buckets if bucket.is_sharded]:
            sharing = self._program.plan({}, self._microbatches)
            share_parameters(sharing, sharded)
            return tickets._replace(sharing=Launch(self._program, sharing, {}))
        return tickets


def _scaled(gradient: Any, scale: float) -> Any:
    if isinstance(gradient, SelectedRows):
        return SelectedRows(gradient.rows.copy(), gradient.value * scale, gradient.height)
    return np.asarray(gradient * scale)


def _fitted(
    schedule: Schedule,
    cluster: Cluster,
    microbatches: int,
    replicas: int,
    placement: Sequence[int | str] | Mapping[int, int | str] | None,
) -> tuple[int, Sequence[int | str] | Mapping[int, int | str] | None]:
    """A Schedule brings its own count of micro-batches and, if made by hand, its own placement."""
    places = cluster._dispatcher.places
    if microbatches not in (1, schedule.microbatches):
        raise ScheduleError(
            f"the schedule has {schedule.microbatches} micro-batches, not {microbatches}"
        )
    if len(schedule.actions) * replicas > len(places):
        raise ScheduleError(
            f"the schedule has {len(schedule.actions)} devices, but the cluster has {len(places)}"
            + (f" for {replicas} replicas" if replicas > 1 else "")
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
            "ol.stop_gradient, or divide by it yourself with microbatches=1 and replicas=1",
            str(count[0].producer and count[0].producer.line),
        )
    if analysis is not None and count:
        check_mean(analysis, loss, count[0])
    elif analysis is not None:
        check_loss(analysis, loss, reduction)
    differentiate(trace.recorder, loss)
    return []
