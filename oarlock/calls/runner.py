"""What Pipeline and Trainer share: from a call's arguments to plans that are running."""

import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any, Generic, Self, TypeVar

from oarlock.calls.setups import Setup
from oarlock.calls.traces import Choice, Traces
from oarlock.devices.base import limits
from oarlock.devices.base.collector import collector_paused
from oarlock.devices.base.errors import (
    BadValueError,
    OarlockError,
    real_number,
)
from oarlock.devices.base.interrupts import Held, interruptible
from oarlock.devices.base.plan import WHOLE_BATCH
from oarlock.devices.driver.call import Call, Replies
from oarlock.graph.autodiff.grad import LOSS_SCALE
from oarlock.graph.codegen.lower import size_feed
from oarlock.graph.graph import Graph
from oarlock.graph.planning.plans import Plans
from oarlock.graph.schedules.policy import Policy
from oarlock.graph.tracing.recorder import DRAW_KEY
from oarlock.program.batches import Batch, BatchSplit, key_and_values, map_values, without_numbers
from oarlock.program.caches import Recent
from oarlock.program.program import Carried, Launch

MAX_PLANS = 64
MAX_LAYOUTS = 512
_LIGHT_SIZE = 1024  # elements
_REHEARSALS = 3  # of which a profile takes the median
_SEED_GAP = 0x9E3779B97F4A7C15  # so that no two seeds' steps meet

T = TypeVar("T")  # where a call's results lie in the replies


@dataclass
class Prepared(Generic[T]):
    """What calls with the same shapes have in common, so that a warm call makes one lookup."""

    key: Hashable
    layout: BatchSplit
    choices: dict[int, Choice]
    launch: Launch
    tickets: T
    carried: Carried | None  # after the call, if that differs from before
    # Each device's feeds. Some follow from the shapes; a hole takes a part of one of the leaves.
    fixed_feeds: dict[int, list[Any]] = field(default_factory=dict)
    holes: dict[int, list[tuple[int, int, slice | int | None]]] = field(default_factory=dict)
    keys: list[tuple[int, int]] = field(default_factory=list)  # holes for the key of its draws
    scaled: dict[int, list[int]] = field(default_factory=dict)  # where the loss's scale is

    def lay_out_feeds(self) -> None:
        arguments = {x.name: number for number, x in enumerate(self.layout.arguments)}
        for rank, wanted in self.launch.feeds.items():
            feeds: list[Any] = [None] * len(wanted)
            self.fixed_feeds[rank] = feeds
            for position, (m, name) in enumerate(wanted):
                if name in arguments:
                    leaf, part = (
                        self.layout.leaves[arguments[name]],
                        self.layout.part(arguments[name], m),
                    )
                    self.holes.setdefault(rank, []).append((position, leaf, part))
                elif name == DRAW_KEY:
                    self.keys.append((rank, position))
                elif name == LOSS_SCALE:
                    feeds[position] = 1.0
                    self.scaled.setdefault(rank, []).append(position)
                else:
                    choice = self.choices[min(self.choices) if m == WHOLE_BATCH else m]
                    sizes = {size_feed(symbol): n for symbol, n in choice.sizes.items()}
                    feeds[position] = sizes[name]

    @cached_property
    def is_light(self) -> bool:
        """Whether the call has no effects, and takes next to no time or memory."""
        if len(self.choices) > 1 or not all(p.is_brief for p in self.launch.plans.values()):
            return False
        ((compiled, sizes),) = self.choices.values()
        specs = [var.spec and var.spec.at(sizes) for var in compiled.lowered.graph.vars]
        return all(s and None not in s.shape and math.prod(s.shape) <= _LIGHT_SIZE for s in specs)


Concluding = Callable[[Prepared[T], Replies], tuple[Any, Sequence[Any] | None]]


Rehearsal = tuple["Runner[Any]", Callable[..., Any]]


def draw_key(seed: int, step: int) -> int:
    return (seed * _SEED_GAP + step) % (1 << 63)


class Runner(Generic[T]):
    _loss_scale = 1.0  # of the gradients, in the call that is starting

    def __init__(self, setup: Setup, traces: Traces, policy: Policy | None = None) -> None:
        self._setup, self._traces, self._policy = setup, traces, policy or Policy()
        self._cluster, self._program, self._parameters = (
            setup.cluster,
            setup.program,
            setup.parameters,
        )
        self._cutter, self._shapes_only = setup.cutter, setup.shapes_only
        self._dispatcher = setup.cluster._dispatcher
        self._attendant = setup.cluster._shell.attendant
        self._launches: Recent[tuple[Launch, T]] = Recent(MAX_PLANS)
        self._prepared: Recent[Prepared[T]] = Recent(MAX_LAYOUTS)
        self._last: Prepared[T] | None = None

    @property
    def deadline(self) -> float | None:
        """The seconds after which a call is given up with a StuckError, if any."""
        return self._dispatcher.watchdog.deadlines.get(self._program.number)

    @deadline.setter
    def deadline(self, seconds: float | None) -> None:
        deadlines = self._dispatcher.watchdog.deadlines
        if seconds is None:
            deadlines.pop(self._program.number, None)
        elif real_number("deadline", seconds):
            deadlines[self._program.number] = float(seconds)
        else:
            raise BadValueError("deadline must be above 0, or None")

    def _complete(self, plans: Plans, choices: dict[int, Choice], mode: Hashable) -> T:
        """Add to the plans what this kind of call fetches and commits."""
        raise NotImplementedError

    def _draw_key(self) -> int:
        """For the random draws of the call that is starting."""
        raise NotImplementedError

    def _rehearsal(self, params: Any, **options: Any) -> "Rehearsal | None":
        """Another program of this function, and a call of it that does this one's work."""
        return None

    def _check_layout(self, layout: BatchSplit) -> None:
        """Refuse a batch before it is traced."""

    def _call(self, args: tuple[Any, ...], mode: Hashable, conclude: Concluding[T]) -> Any:
        with Held():
            return self._dispatcher.result(self._start(args, mode, conclude))

    def _start(
        self, args: tuple[Any, ...], mode: Hashable, conclude: Concluding[T], hold: bool = False
    ) -> Call:
        if self._shapes_only:
            args = map_values(without_numbers, args)
        shapes, values = key_and_values(args)
        program = self._program
        with program.lock:
            carried = program.settled_carried()
            key = (shapes, mode, *carried.items())
            prepared = self._last
            if prepared is None or prepared.key != key:
                prepare = partial(self._prepare, key, args, mode, carried)
                self._dispatcher.flush()
                with self._setup.tracing:
                    prepared = self._last = self._prepared.obtain(key, prepare)
            feeds = prepared.fixed_feeds.copy()
            for rank, holes in prepared.holes.items():
                feed = feeds[rank] = feeds[rank].copy()
                for position, leaf, part in holes:
                    feed[position] = values[leaf] if part is None else values[leaf][part]
            if prepared.keys:
                drawn = self._draw_key()
                for rank, position in prepared.keys:
                    feeds[rank] = [*feeds[rank][:position], drawn, *feeds[rank][position + 1 :]]
            for rank, positions in prepared.scaled.items() if self._loss_scale != 1 else ():
                feed = feeds[rank] = feeds[rank].copy()
                for position in positions:
                    feed[position] *= self._loss_scale
            conclusion = partial(conclude, prepared)
            return program.start(prepared.launch, feeds, conclusion, prepared.carried, hold)

    @collector_paused()
    @limits.within_the_stack()
    def _prepare(
        self, key: Hashable, args: tuple[Any, ...], mode: Hashable, carried: Carried
    ) -> Prepared[T]:
        self._program.check()
        batch = Batch.of(args)
        layout = BatchSplit(batch, self._traces.names(batch.structure), self._setup.microbatches)
        self._check_layout(layout)
        if self._cutter.wants_times:
            self._measure_blocks(args)
        choices, after = self._traces.choose(batch, layout, carried)
        self._drop_plans_of_forgotten_traces()
        lowered_of = {m: choice.compiled.lowered for m, choice in choices.items()}

        def launch() -> tuple[Launch, T]:
            plans = interruptible(self._program.plan, lowered_of, layout.count, self._policy)
            tickets = self._complete(plans, choices, mode)
            return Launch(self._program, plans, lowered_of), tickets

        plan_key = (tuple(lowered_of.items()), layout.count, mode, frozenset(carried))
        launched, tickets = self._launches.obtain(plan_key, launch)
        new_carried = None if after == carried else after
        prepared = Prepared(key, layout, choices, launched, tickets, new_carried)
        prepared.lay_out_feeds()
        return prepared

    def _measure_blocks(self, args: tuple[Any, ...]) -> None:
        """Time the function in a program of its own, in which each block is a stage."""
        places, replicas = self._program.placement, len(self._program.placement.replicas)
        lazy = self._parameters.lazy
        arrays = self._program.read_parameters(self._parameters.specs.keys() - lazy.keys())
        made = self._rehearsal(
            self._parameters.tree_of(arrays | lazy),
            microbatches=self._setup.microbatches // replicas,
            replicas=replicas,
            placement=places.given,
            cut=self._cutter.rehearsal_options,
        )
        if made is None:
            return
        rehearsal, call = made
        with rehearsal:
            rehearsal._cutter.keeps_blocks = True
            call(*args)  # which is slow for being the first
            with self._cluster.profile() as profile:
                for _ in range(_REHEARSALS):
                    call(*args)
        self._cutter.measured = profile.costs

    def _drop_plans_of_forgotten_traces(self) -> None:
        """They would keep the traces' code and constants alive, on the devices too."""
        if forgotten := self._traces.take_forgotten():
            self._prepared.discard(lambda p: not forgotten.isdisjoint(p.launch.lowered_of.values()))
            self._launches.discard(
                lambda pair: not forgotten.isdisjoint(pair[0].lowered_of.values())
            )

    def _last_call(self) -> Prepared[T]:
        if self._last is None:
            raise OarlockError("there is no graph before the first call, whose shapes it needs")
        return self._last

    @property
    def graph(self) -> Graph:
        """The last call's graph, placed, as its first micro-batch ran it."""
        return next(iter(self._last_call().launch.lowered_of.values())).graph

    def explain(self) -> str:
        """The last call's placement, plans and generated code."""
        last = self._last_call()
        stages = sorted(
            {(s.stage, s.place) for p in last.launch.lowered_of.values() for s in p.segments}
        )
        replicas = self._program.placement.replicas
        parts = [
            "\n".join(
                f"stage {i} on {', '.join(str(r[at]) for r in replicas)}" for i, at in stages
            ),
            f"schedule {self._policy.name}; rows by micro-batch {last.layout.rows}",
        ]
        parts += ["\n".join(self._cutter.explanation)] if self._cutter.explanation else []
        traces = list(dict.fromkeys(choice.compiled for choice in last.choices.values()))
        parts += dict.fromkeys(note for trace in traces for note in trace.notes)
        for place, plan in last.launch.plans.items():
            parts.append(f"# plan of {place}\n{plan}")
            for trace in traces:
                if place in trace.lowered.code:
                    users = [m for m, choice in last.choices.items() if choice.compiled is trace]
                    which = f", for micro-batches {users}" if len(traces) > 1 else ""
                    parts.append(f"# code of {place}{which}\n{trace.lowered.code[place].source}")
        return "\n\n".join(part.rstrip() for part in parts)

    def close(self) -> None:
        """Cancel the calls in flight, and free all that the devices hold for this program."""
        self._program.close()
        self._attendant.settle()
        self._prepared.clear()
        self._launches.clear()
        if self._traces.program is self._program:
            self._traces.clear()
        self._last = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
