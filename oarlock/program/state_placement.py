"""Where each thing lies that a program keeps between calls. This only keeps the books."""

import math
from collections import Counter
from collections.abc import Collection, Hashable, Iterator, Mapping, Sequence
from typing import Any

from oarlock.devices.base.errors import TraceError, TraceValueError
from oarlock.devices.base.place import Place
from oarlock.devices.base.values import numbers_of
from oarlock.graph.codegen.lower import Lowered
from oarlock.handles.comm.copy_cross_scope import passes_state
from oarlock.handles.comm.transfer import state_name
from oarlock.handles.external.opaque import check_draws
from oarlock.lazy import Lazy


class StatePlacement:
    """A home is a device of the first replica."""

    def __init__(
        self, parameters: Mapping[str, Any], replicas: Sequence[Mapping[Place, Place]]
    ) -> None:
        self._replicas = replicas
        self.parameter_names = [*parameters]
        # Parameters, their state and carried values, until they have been sent to their homes.
        self.unplaced = dict(parameters)
        self.parameter_homes: dict[str, list[Place]] = {}
        self.carried_homes: dict[str, Place] = {}
        self.instance_homes: dict[Hashable, Place] = {}
        # Parameters that were needed before any step read them. The first that does may move them.
        self._visitors: dict[str, int] = {}  # and their bytes
        self.with_state: set[str] = set()  # that came with their optimizer's
        self.written: set[str] = set()  # parameters that are state
        self.moves = 0  # each outdates the plans that read visitors

    def refill(
        self, parameters: Mapping[str, Any], state: Mapping[str, Any], carried: Mapping[str, Any]
    ) -> None:
        self.unplaced = {state_name(name): own for name, own in state.items()}
        self.unplaced |= {**parameters, **carried}
        self.with_state = {*state}

    def place_state(self, lowered: Lowered, binds_instances: bool) -> None:
        """Give the graph's instances and carried values their devices, for good."""
        for op in filter(passes_state, lowered.graph.ops if self._replicas[1:] else ()):
            raise TraceValueError(
                "this passes state from each micro-batch to the next, and so needs replicas=1",
                str(op.line),
            )
        check_draws(lowered.graph.ops)
        homes = self.instance_homes if binds_instances else {}
        for state, segments in lowered.states.items():
            home = homes.setdefault(state, segments[0].place)
            for segment in segments:
                if segment.place != home:
                    op = next(op for op in segment.ops if op.state == state)
                    raise TraceError(
                        f"an instance of {op.label} lives on {home} but is called on "
                        f"{segment.place}; give each device its own",
                        str(op.line),
                    )
        for name, (segment, op) in [*lowered.carries.items(), *lowered.hands_on.items()]:
            if name in self.parameter_names or "@" in name:
                raise TraceError(
                    f"{name!r} cannot be carried: it is a parameter's name, or has an @",
                    str(op.line),
                )
            self.carried_homes.setdefault(name, segment.place)

    def place_parameters(self, lowered: Lowered, trains: bool, as_visitors: bool) -> None:
        self.written.update(lowered.writes)
        writers = {name: [place] for name, place in lowered.writes.items()}
        for name, readers in (writers | dict(lowered.parameters)).items():
            if name not in self.parameter_homes:
                # What is never updated can stay on every device that reads it.
                self.parameter_homes[name] = readers[:1] if trains else readers
                if as_visitors:
                    self._visitors[name] = _bytes_of(self.unplaced[name])

    def place_lazy_parameters(self) -> None:
        """Those that no trace has read yet, on whichever devices have had the least."""
        sizes = {
            name: _bytes_of(value)
            for name, value in self.unplaced.items()
            if type(value) is Lazy and name not in self.parameter_homes
        }
        loads = dict.fromkeys(self._replicas[0], 0)
        for name in sorted(sizes, key=sizes.__getitem__, reverse=True):
            place = min(loads, key=loads.__getitem__)
            loads[place] += sizes[name]
            self._visitors[name] = sizes[name]
            self.parameter_homes[name] = [place]

    def uploads(self) -> dict[str, list[Place]]:
        """The unplaced values that have a home by now, with all devices that are to hold them."""
        homes = {name: [place] for name, place in self.carried_homes.items()} | self.parameter_homes
        return {
            key: [mirror[place] for mirror in self._replicas for place in homes[name]]
            for name in self.unplaced
            if name in homes
            for key in (name, state_name(name))
            if key in self.unplaced
        }

    def removals(self, lowered: Lowered) -> Iterator[tuple[list[str], Place, Place]]:
        """Each visitor that this graph reads elsewhere, with its state, from where and to where.

        The device that has gained most gives the next, so that none swells.
        """
        gained: Counter[Place] = Counter()
        routes = {
            name: (self.parameter_homes[name][0], readers[0])
            for name, readers in lowered.parameters.items()
            if name in self._visitors
        }
        while routes:
            name = max(routes, key=lambda n: gained[routes[n][0]] - gained[routes[n][1]])
            old, new = routes.pop(name)
            if old != new:
                yield [name, state_name(name)] if name in self.with_state else [name], old, new
            size = self._visitors.pop(name)
            gained[old] -= size
            gained[new] += size

    def note_move(self, name: str, new: Place) -> None:
        self.parameter_homes[name] = [new]
        self.moves += 1

    def keepers(self, carried: Collection[str]) -> set[Place]:
        """The devices that hold anything, if these carried values exist."""
        placed = self.parameter_homes.keys() - self.unplaced.keys()
        holders = {place for name in placed for place in self.parameter_homes[name]}
        return {
            *(mirror[place] for mirror in self._replicas for place in holders),
            *(place for name, place in self.carried_homes.items() if name in carried),
            *self.instance_homes.values(),
        }


def _bytes_of(parameter: Any) -> int:
    array = numbers_of(parameter)
    return int(math.prod(array.shape) * array.dtype.itemsize)
