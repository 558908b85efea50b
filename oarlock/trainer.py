"""Trainer: a loss differentiated, pipelined and minimised over devices."""

import math
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any

from oarlock.calls.runner import Rehearsal
from oarlock.calls.setups import StagePlaces, fitted, open_program
from oarlock.checkpoints import manifest, series
from oarlock.checkpoints.exporting import export
from oarlock.checkpoints.folder import Folder, Location
from oarlock.checkpoints.keeper import Keeper
from oarlock.checkpoints.loading import Loaded
from oarlock.cluster import Cluster
from oarlock.devices.base.errors import BadTypeError, BadValueError, real_number, whole_number
from oarlock.devices.base.interrupts import Held
from oarlock.fitting import loop as fitting
from oarlock.fitting.feed import Batches, Feed
from oarlock.fitting.progress import Progress
from oarlock.graph.autodiff.recompute import Stages
from oarlock.graph.compile import TraceOptions
from oarlock.graph.cutting.cutter import AutoCut, Training
from oarlock.graph.schedules.policy import Policy
from oarlock.graph.schedules.schedule import Schedule
from oarlock.optim import SGD, Optimizer
from oarlock.program.parameters import Frozen, frozen_names
from oarlock.stepping.accumulation import Accumulated
from oarlock.stepping.buckets import Buckets
from oarlock.stepping.flat_buffers import Group
from oarlock.stepping.guard import Guard
from oarlock.stepping.rule import Rule
from oarlock.stepping.stepper import Stepper

_BUCKET_BYTES = 1 << 22


class Trainer(Stepper):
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
    With `shard_parameters`, it keeps only its part of the parameters and gradients too. Each stage
    spans `tensor_parallel` devices, which share its large parameters and its work.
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
        tensor_parallel: int = 1,
        reduction: str = "mean",
        placement: StagePlaces = None,
        clip_norm: float | None = None,
        recompute: bool | Iterable[int] = False,
        seed: int = 0,
        shard_optimizer: bool = False,
        shard_parameters: bool = False,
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
        width = whole_number("tensor_parallel", tensor_parallel, 1)
        size = (
            _BUCKET_BYTES if bucket_bytes is None else whole_number("bucket_bytes", bucket_bytes, 0)
        )
        if isinstance(schedule, Schedule):
            microbatches, placement = fitted(
                schedule, cluster, microbatches, replicas, width, placement
            )
        rule = Rule(optimizer)
        dividing = {"shard_optimizer": shard_optimizer, "shard_parameters": shard_parameters}
        for option, is_set in (dividing | {"tensor_parallel": width > 1}).items():
            if is_set and not optimizer.elementwise:
                raise BadValueError(f"{option} needs an optimizer that says `elementwise = True`")
        guard = Guard.starting_at(loss_scale)
        state = len(optimizer.state_names) / (replicas if any(dividing.values()) else 1)
        copies = state + 2 / (replicas if shard_parameters else 1)
        training, policy = Training(copies, Stages(recompute)), Policy(schedule)
        burst = size if replicas > 1 else math.inf
        layout = microbatches, replicas, width, placement, cut, policy
        traces = open_program(cluster, loss, params, *layout, training, burst, shard_parameters)
        leaves = traces.parameters.named_leaves(params)
        traces.options = TraceOptions(
            reduction, False, training.recomputed, frozen_names(frozen, leaves)
        )
        clip_norm = None if clip_norm is None else real_number("clip_norm", clip_norm)
        groups = {name: Group.of(optimizer, path, x) for name, path, x in leaves}
        # What is sent at one moment may as well be one bucket: each costs a message to each peer.
        limit = math.inf if bucket_bytes is None and replicas > 1 else size
        shards = bool(shard_optimizer and optimizer.state_names)
        self._buckets = buckets = Buckets(traces.program.sharding, groups, replicas, shards, limit)
        seed = whole_number("seed", seed, 0)
        super().__init__(cluster, traces, policy, rule, buckets, guard, clip_norm, seed)
        self.deadline, self._reduction = deadline, reduction
        self._keeper = Keeper(traces, buckets, optimizer, clip_norm)
        self._feed: Feed | None = None

    def params(self) -> Any:
        """A copy of the parameter tree as it is now."""
        with self._program.lock:
            self._complete_weights()
            return self._parameters.tree_of(self._program.read_parameters(self._parameters.specs))

    def export(self, path: Location, *, dtype: Any = None, only_trained: bool = False) -> None:
        """Have the devices write the weights into a folder, as `transformers` lays them out.

        Floats are converted to `dtype`. `only_trained` leaves out the parameters that are frozen,
        or that are no state and have had no gradient.
        """
        folder = self._folder(path, writes=True)
        with self._program.lock:
            self._complete_weights()
            names = self._trained() if only_trained else [*self._parameters.specs]
            export(folder, self._program, self._parameters, names, dtype)

    def _trained(self) -> list[str]:
        """Until the loss has been differentiated, any that is not frozen may be."""
        state, frozen = self._program.state, self._traces.options.frozen
        changed = {*self._buckets.parameters, *state.with_state, *state.written}
        names = changed if self._buckets.of else self._parameters.specs
        return [name for name in self._parameters.specs if name in names and name not in frozen]

    def _complete_weights(self) -> None:
        self._program.check_whole()
        self._share()
        self._program.build_lazies()

    def save(self, path: Location, *, extra: Any = None) -> None:
        """Write a checkpoint into a folder or at an fsspec URL. `extra` is any JSON data."""
        folder, extra = self._folder(path, writes=True), manifest.json_data(extra)
        with self._program.lock:
            self._complete_weights()
            self._refuse_sums("save")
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
            self._settle()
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
        `checkpoint` it saves every `every` steps, on Ctrl-C and on SIGTERM, and keeps the last
        `keep`. It resumes from there: at the start, and up to `restarts` times after a lost or
        stuck device. It refuses another run's folder, unless `resume` is "always".
        `progress` prints now and then, or is called with `trainer.steps` and the loss. Unless it
        is such a function, which might change the batches, each is read during the step before.
        """
        folder = None if checkpoint is None else self._folder(checkpoint, writes=True)
        return fitting.fit(self, batches, steps, folder, every, keep, restarts, progress, resume)

    def _folder(self, path: Location, writes: bool = False) -> Folder:
        if self._shapes_only:
            raise BadValueError(
                "a simulator of shapes has no numbers, and so no checkpoints or weights"
            )
        folder = Folder(path)
        if writes:
            folder.check_lasts()
        return folder

    def _note_step(self, rate: float, norm: float) -> None:
        self._keeper.note_step(rate, norm)

    def _rehearsal(self, params: Any, **options: Any) -> Rehearsal:
        options |= {"schedule": "zb-h1", "reduction": self._reduction}  # which times B and W apart
        options["shard_parameters"] = self._program.sharding.replicas > 1
        trainer = Trainer(self._cluster, self._traces.function, params, SGD(0), **options)
        return trainer, trainer.step

    def close(self) -> None:
        super().close()
        self._feed = None
