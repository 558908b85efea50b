"""`plan`: which layouts fit, and which is the fastest."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cache
from typing import Any

from oarlock.devices.base import limits
from oarlock.devices.base.errors import BadTypeError, BadValueError, OarlockError, whole_number
from oarlock.devices.base.topology import Link, Topology
from oarlock.devices.simulator.report import in_units
from oarlock.graph.schedules.schedule import checked_name
from oarlock.handles.ir.layout import Split
from oarlock.handles.ir.spec import Spec
from oarlock.layouts.candidates import Candidate, candidates
from oarlock.layouts.estimating import Estimates
from oarlock.layouts.ranking import Ranking, Trial
from oarlock.optim import Optimizer
from oarlock.program.batches import map_values
from oarlock.simulator import GroupSimulator
from oarlock.trainer import Trainer

_FLAGS = ("recompute", "shard_parameters")
_FITTING, _TRIED = 3, 4  # families that are simulated: until so many fit, or so many have not
_WIDEST = 8  # tensor degree, unless a node has more devices
_SHARDING_REPLICAS = 4  # that are simulated. Their messages grow with their number's square.
_MOST_SHARDED_OPS = 80_000  # over all micro-batches of a replica
_ESTIMATES_ERROR = 1.15  # by which a layout's memory may be too high, and it still be tried


def plan(
    loss: Callable[..., Any],
    params: Any,
    optimizer: Optimizer,
    *batch: Any,
    devices: int,
    topology: Topology | None = None,
    **options: Any,
) -> Ranking:
    """Rank the layouts of a Trainer's step on so many devices, on the simulator of shapes.

    A Spec may stand for any array. `options` go to the Trainer, and those of a layout are kept.
    """
    if not isinstance(topology := topology or Topology(), Topology):
        raise BadTypeError(f"topology must be an ol.Topology, not {topology!r}")
    if len({*topology.chips(whole_number("devices", devices, 1))}) > 1:
        raise BadValueError("plan needs devices of one kind")
    if "placement" in options or not isinstance(options.get("schedule", ""), str):
        raise BadValueError("plan chooses the placement, and takes a schedule only by its name")
    topology = replace(topology, chip=topology.chip_of(0), jitter=0)
    fixed = {
        name: _checked(name, options.pop(name)) for name in Candidate._fields if name in options
    }
    search = _Search((loss, params, optimizer), batch, options, devices, topology)
    if (trials := search.run(fixed)) and trials[0].fits:
        return Ranking(trials)
    raise search.refusal(fixed, trials)


def _checked(name: str, value: Any) -> Any:
    if name == "schedule":
        return checked_name(value)
    if name == "recompute" and isinstance(value, Iterable):
        raise BadValueError("plan chooses the stages, and takes recompute only as True or False")
    return bool(value) if name in _FLAGS else whole_number(name, value, 1)


class _Search:
    def __init__(
        self,
        model: tuple[Callable[..., Any], Any, Optimizer],
        batch: Sequence[Any],
        options: dict[str, Any],
        devices: int,
        topology: Topology,
    ) -> None:
        self._model, self._batch, self._options = model, batch, options
        self._devices, self._topology, self._memory = devices, topology, topology.chip_of(0).memory
        self._estimates, self._trial = cache(self._estimate), cache(self._simulate)
        self._rows, self._splits = 0, dict[int, Mapping[str, Split | None]]()  # by tensor degree
        self._error: OarlockError | None = None  # of the last layout that could not run
        self._errors: dict[str, float] = {}  # by schedule, what has not fitted over its estimate
        self._estimates(1)  # whose errors are the user's, and which counts the rows

    def run(self, fixed: Mapping[str, Any]) -> list[Trial]:
        """The most promising of some families, and then the winner's relatives."""
        left = layouts = self._layouts(fixed)
        trials: dict[Candidate, Trial] = {}
        while left:
            layout = min(left, key=self._promise)
            left = [other for other in left if other.family != layout.family]
            trials |= self._tried([layout])
            fitting = sum(trial.fits for trial in trials.values())
            if fitting == _FITTING or len(trials) - fitting == _TRIED:
                break
        if trials:
            best = min(trials, key=lambda layout: _rank(trials[layout]))
            kin = [x for x in layouts if x.family == best.family and x != best]
            kin = sorted(kin, key=self._promise)[:1]
            kin += [x for x in layouts if x._replace(schedule=best.schedule) == best]
            trials |= self._tried([x for x in kin if not self._promise(x)[0]])
        return sorted(trials.values(), key=_rank)

    def _promise(self, layout: Candidate) -> tuple[bool, float]:
        """Those that seem to fit come first, by time; then the others, by memory."""
        seconds, memory = self._estimates(layout.tensor_parallel).of(layout)
        memory *= self._errors.get(layout.schedule, 1 / _ESTIMATES_ERROR)
        return (True, memory) if memory > self._memory else (False, seconds)

    def _layouts(self, fixed: Mapping[str, Any]) -> list[Candidate]:
        widest = max(self._topology.per_node or 0, _WIDEST, fixed.get("tensor_parallel", 1))
        imposed = {name: fixed[name] for name in ("microbatches", "schedule") if name in fixed}
        found = candidates(self._devices, self._rows, widest, self._model[2].elementwise)
        layouts = dict.fromkeys(layout._replace(**imposed) for layout in found)

        def is_worth_trying(layout: Candidate) -> bool:
            """Shards are gathered for every micro-batch, which is slow, and slower to simulate."""
            estimates = self._estimates(layout.tensor_parallel)
            if estimates.shard_messages(layout) > limits.SHARD_MESSAGES.most:
                return False
            is_brief = estimates.ops * layout.microbatches <= _MOST_SHARDED_OPS
            return not layout.shard_parameters or is_brief or layout.microbatches == 1

        allowed = [layout for layout in layouts if layout._replace(**fixed) == layout]
        return [*filter(is_worth_trying, allowed)] or allowed

    def _tried(self, layouts: Sequence[Candidate]) -> dict[Candidate, Trial]:
        return {layout: trial for layout in layouts if (trial := self._trial(layout))}

    def _estimate(self, width: int) -> Estimates:
        options = {**self._options, "tensor_parallel": width, "microbatches": 2}
        with self._stepped(1, width, self._topology, self._batch, options) as (_, trainer):
            self._rows = trainer._last_call().split.total
            ops = trainer.graph.ops
        return Estimates(ops, self._rows, len(self._model[2].state_names), self._topology)

    def _simulate(self, layout: Candidate) -> Trial | None:
        """None if the function cannot run so, as one that carries values cannot in replicas."""
        optimizer, batch, topology = self._model[2], self._batch, self._topology
        shards = bool(optimizer.elementwise and optimizer.state_names)
        options, replicas, spared = layout.options(shards), layout.replicas, 0.0
        estimate = self._estimates(layout.tensor_parallel)
        if layout.shard_parameters and replicas > _SHARDING_REPLICAS:
            replicas, topology = _SHARDING_REPLICAS, _as_if_many(topology, layout)
            batch = self._with_rows(math.ceil(self._rows / layout.replicas) * replicas)
            spared = estimate.sharded(layout) * (1 / replicas - 1 / layout.replicas)
        simulated = replicas * layout.stages, layout.tensor_parallel, topology, batch
        try:
            limits.SHARD_MESSAGES.check(estimate.shard_messages(layout))
            with self._stepped(*simulated, options | self._options | {"replicas": replicas}) as run:
                report = run[0].report()
        except OarlockError as error:
            self._error = error
            return None
        peak = round(max(report.peak_memory.values()) - spared)
        if peak > self._memory:
            self._errors[layout.schedule] = peak / max(estimate.of(layout)[1], 1)
        return Trial(
            options | self._options, layout.stages, report.step_time, peak, peak <= self._memory
        )

    def _with_rows(self, rows: int) -> Any:
        def shortened(x: Any) -> Any:
            if getattr(x, "shape", ())[:1] != (self._rows,):
                return x
            return x.with_shape((rows, *x.shape[1:])) if isinstance(x, Spec) else x[:rows]

        return map_values(shortened, (*self._batch,))

    @contextmanager
    def _stepped(
        self,
        groups: int,
        width: int,
        topology: Topology,
        batch: Sequence[Any],
        options: dict[str, Any],
    ) -> Iterator[tuple[GroupSimulator, Trainer]]:
        with GroupSimulator(groups, width, topology) as simulator:
            trainer = Trainer(simulator, *self._model, **options)
            trainer._traces.warns = False
            sharding = trainer._program.sharding  # whose splits need be chosen only once
            sharding.note(self._splits.setdefault(width, sharding.splits), (), settles=width > 1)
            trainer.step(*batch)
            yield simulator, trainer

    def refusal(self, fixed: Mapping[str, Any], trials: Sequence[Trial]) -> BadValueError:
        given = "".join(f" with {name}={value!r}" for name, value in fixed.items())
        problem = f"no layout{given} divides {self._devices} devices and {self._rows} rows"
        if not trials and self._error:
            problem = f"no layout{given} can run: {self._error}"
        if trials:
            problem = (
                f"no layout{given} fits into {in_units(self._memory)} on each of {self._devices} "
                f"devices. The least is {in_units(trials[0].peak_memory)}, with {trials[0]}"
            )
        if fixed and (others := self.run({})) and others[0].fits:
            return BadValueError(f"{problem}. One that fits is {others[0]}")
        for _ in range(10):
            self._devices *= 2
            for x in sorted(self._layouts({}), key=self._promise)[:1]:
                if self._estimates(x.tensor_parallel).of(x)[1] <= self._memory:
                    return BadValueError(f"{problem}. By an estimate, {x.devices} devices would do")
        return BadValueError(f"{problem}. More devices would not help: use shorter rows")


def _rank(trial: Trial) -> tuple[bool, float, int]:
    return not trial.fits, trial.step_time if trial.fits else trial.peak_memory, len(trial.options)


def _as_if_many(topology: Topology, layout: Candidate) -> Topology:
    """On which a few replicas take as long over their messages as all would."""
    few, many, each = _SHARDING_REPLICAS, layout.replicas, layout.devices // layout.replicas
    topology = replace(topology, message_time=topology.message_time * (many - 1) / (few - 1))

    def slowed(link: Link, peers: int) -> Link:
        return replace(link, bandwidth=link.bandwidth * (few - 1) / few / (peers / many))

    if not topology.per_node or layout.devices <= topology.per_node:
        return replace(topology, link=slowed(topology.link, many - 1))
    network = slowed(topology.network, many - max(topology.per_node // each, 1))
    return replace(topology, per_node=min(topology.per_node, each), network=network)
