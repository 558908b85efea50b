"""The state of stateful ops: the attributes that their calls have changed."""

import io
import re
import threading
import zlib
from collections import defaultdict
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from oarlock.checkpoints import plain
from oarlock.checkpoints.shards import Json
from oarlock.devices.base.errors import BadTypeError, BadValueError
from oarlock.devices.base.place import Place
from oarlock.devices.base.plan import Variables
from oarlock.devices.transport import wire
from oarlock.graph.codegen.lower import Lowered
from oarlock.handles.external.instances import watcher_name
from oarlock.program.program import Program

_LOCKS = type(threading.Lock()), type(threading.RLock())


class Instances:
    """The driver's books. An instance's name differs from run to run, so it is matched anew."""

    def __init__(self) -> None:
        self.homes: dict[str, Place] = {}  # of those that the traces have shown
        self.waiting: dict[str, Json] = {}  # loaded states that none has taken, by their old names

    def meet(self, program: Program, lowered: Lowered) -> None:
        found = {str(state): segments[0].place for state, segments in lowered.states.items()}
        new = {name: at for name, at in found.items() if self.homes.get(name) != at}
        self._watch(program, new, self.waiting)

    def check(self, states: Mapping[str, Json]) -> None:
        _matched(self.homes, states)

    def restore(self, program: Program, states: Mapping[str, Json]) -> None:
        """After the devices have forgotten all."""
        self._watch(program, self.homes, states)

    def _watch(self, program: Program, homes: dict[str, Place], states: Mapping[str, Json]) -> None:
        old_names = _matched(homes, states)
        self.waiting = {name: x for name, x in states.items() if name not in old_names.values()}
        self.homes = self.homes | homes
        for name, place in homes.items():
            watcher = Watcher(states[old_names[name]] if name in old_names else None)
            tag = program.number, watcher_name(name)
            program.dispatcher.tell(place.rank, wire.WRITE, tag, [watcher])


def _matched(names: Collection[str], saved: Collection[str]) -> dict[str, str]:
    """Each one's saved name. Equal counts of one class pair up in the order of their making."""
    pairs: dict[str, str] = {}
    ours, theirs = _by_class(names), _by_class(saved)
    for kind in ours.keys() & theirs.keys():
        new, old = ours[kind], theirs[kind]
        if len(new) == len(old):
            pairs |= zip(new, old, strict=True)
        elif {*new} < {*old} or {*old} < {*new}:
            pairs |= {name: name for name in new if name in old}
        else:
            raise BadValueError(
                f"the checkpoint has the state of {len(old)} instances of {kind}, but this "
                f"trainer has met {len(new)}, and cannot tell which is which"
            )
    return pairs


def _by_class(names: Collection[str]) -> dict[str, list[str]]:
    groups = defaultdict(list)
    for name in sorted(names, key=lambda name: [*map(int, re.findall(r"\d+", name))]):
        groups[name.partition("@")[0]].append(name)
    return groups


class Watcher:
    """On the device, beside an instance."""

    def __init__(self, loaded: Json | None) -> None:
        self._loaded = loaded
        self._as_built: dict[str, int | None] = {}

    def built(self, instance: Any) -> None:
        if hasattr(instance, "load_state_dict") and hasattr(instance, "state_dict"):
            if self._loaded is not None:
                instance.load_state_dict(plain.decoded(self._loaded["state_dict"]))
            return
        self._as_built = {name: _digest(x) for name, x in _attributes(instance).items()}
        for name, value in self._loaded["attributes"].items() if self._loaded else ():
            object.__setattr__(instance, name, plain.decoded(value))
        for name in self._loaded["deleted"] if self._loaded else ():
            object.__delattr__(instance, name)

    def state(self, name: str, main: Variables) -> Json | None:
        if name not in main:
            return self._loaded
        instance, kind = main[name], name.partition("@")[0]
        if hasattr(instance, "load_state_dict") and hasattr(instance, "state_dict"):
            return {"state_dict": _encoded(f"{kind}.state_dict()", instance.state_dict())}
        attributes = _attributes(instance)
        changed = {
            key: _encoded(f"{kind}.{key}", value)
            for key, value in attributes.items()
            if _may_be_drawn(value)
            or (digest := _digest(value)) is None
            or digest != self._as_built.get(key)
        }
        return {"attributes": changed, "deleted": sorted(self._as_built.keys() - attributes)}


def _may_be_drawn(value: Any) -> bool:
    """Then the same constructor may give another."""
    is_array = type(value) is np.ndarray and value.dtype.kind in "biufc"
    return is_array or type(value) is np.random.Generator


def _attributes(instance: Any) -> dict[str, Any]:
    state = object.__getstate__(instance)  # with those in slots as a second dict
    parts: Any = state if isinstance(state, tuple) else (state,)
    return {name: value for part in parts for name, value in (part or {}).items()}


def _digest(value: Any) -> int | None:
    """None if it cannot tell whether the value has changed."""
    if isinstance(value, _LOCKS) or (isinstance(value, io.IOBase) and not value.readable()):
        return 0
    try:
        return zlib.crc32(wire.pickled(value).data)
    except Exception:  # each object has its own
        return None


def _encoded(what: str, value: Any) -> Any:
    try:
        return plain.encoded(value)
    except BadTypeError as error:
        raise BadTypeError(
            f"{what} may change with the op's calls, but {error}. Give the class a state_dict and "
            "a load_state_dict of plain values, or say `pure=True` if calls do not change it"
        ) from None
