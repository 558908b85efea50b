"""Saving: each device writes what it owns, and then the driver commits the manifest."""

import json
from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np

from oarlock.checkpoints import manifest
from oarlock.checkpoints.folder import Folder
from oarlock.checkpoints.instances import Instances
from oarlock.checkpoints.parts import described, keys_of
from oarlock.checkpoints.shards import Json, ShardWriter, check_size
from oarlock.checkpoints.writers import Task, holdings_of, marked, write_all
from oarlock.devices.base.errors import CheckpointError
from oarlock.devices.base.interrupts import Held
from oarlock.devices.base.place import DRIVER, Place
from oarlock.devices.base.plan import Purpose, Variables
from oarlock.devices.base.values import numbers_of
from oarlock.handles.comm.transfer import state_name, working_dtype
from oarlock.handles.external.instances import watcher_name
from oarlock.program.program import Program
from oarlock.stepping.flat_buffers import UPDATES, Bucket, kept_for


@dataclass
class _Share:
    """What one process writes, by name."""

    state_names: Sequence[str] = ()
    parameters: dict[str, str] = field(default_factory=dict)  # by their keys in the manifest
    # Likewise, with the stretch of the flat state that is its own, if that is sharded.
    state: dict[str, tuple[str, slice | None]] = field(default_factory=dict)
    carried: list[str] = field(default_factory=list)
    instances: list[str] = field(default_factory=list)
    waiting: Mapping[str, Json] = field(default_factory=dict)  # states that no instance has yet


def save(
    folder: Folder,
    program: Program,
    buckets: Mapping[str, Bucket],
    instances: Instances,
    facts: Json,
) -> None:
    """Until the manifest is replaced, the folder holds its earlier checkpoint, whole."""
    folder.make()
    manifest.check_replaceable(folder)
    with marked(folder) as token:
        shares = _shares(program, buckets, instances, facts["optimizer"]["state"])
        parts = write_all(folder, token, program, _tasks(shares), Purpose.SAVE)
        contents = _joined(parts) | {"parts": _parts(program)}
        for name, file in contents["files"].items():
            check_size(folder, name, file)
        manifest.draft(folder, token, facts | contents)
        with Held():
            manifest.commit(folder, token)
    with suppress(CheckpointError):
        manifest.sweep(folder, keep=contents["files"])


def rehearse(
    folder: Folder, program: Program, buckets: Mapping[str, Bucket], instances: Instances
) -> None:
    """Raise unless the devices that would write see the folder, and the ops' state can be saved."""
    whole = _shares(program, buckets, instances, ())
    shares = {place: _Share(instances=share.instances) for place, share in whole.items()}
    folder.make()
    with marked(folder) as token:
        write_all(folder, token, program, _tasks(shares), Purpose.OTHER)
    manifest.sweep(folder, token=token)


def _shares(
    program: Program,
    buckets: Mapping[str, Bucket],
    instances: Instances,
    state_names: Sequence[str],
) -> dict[Place, _Share]:
    shares: defaultdict[Place, _Share] = defaultdict(partial(_Share, state_names))
    state = program.state
    for parameter in state.parameter_names:
        holdings = holdings_of(program, parameter)
        for key, (name, _, places) in zip(keys_of(parameter, holdings), holdings, strict=True):
            shares[places[0]].parameters[key] = name
            if places[0] != DRIVER and (bucket := buckets.get(name)) and bucket.is_sharded:
                for replica, place in enumerate(places):
                    shares[place].state[key] = name, bucket.stretch(name, replica)
            else:
                shares[places[0]].state[key] = name, None
    for name in program.settled_carried():
        owner = DRIVER if name in state.unplaced else state.carried_homes[name]
        shares[owner].carried.append(name)
    for name, place in instances.homes.items():
        shares[place].instances.append(name)
    if instances.waiting:
        shares[DRIVER].waiting = instances.waiting
    return dict(shares)


def _parts(program: Program) -> Json:
    held = {name: holdings_of(program, name) for name in program.state.parameter_names}
    spec_of = program.sharding.spec_of
    return {
        name: described(spec_of(name).shape, own) for name, own in held.items() if own[0].region
    }


def _tasks(shares: Mapping[Place, _Share]) -> dict[Place, Task]:
    return {
        at: Task(partial(_write, x), [*x.parameters.values(), *x.carried])
        for at, x in shares.items()
    }


def _write(share: _Share, folder: Folder, prefix: str, main: Variables) -> Json:
    writer = ShardWriter(folder, prefix)
    parameters = {key: writer.value(key, main[name]) for key, name in share.parameters.items()}
    writer.flush()  # so that whoever wants only the weights can take whole files
    state = {}
    for stored, (name, stretch) in share.state.items():
        held = dict(main.get(state_name(name), {UPDATES: 0}))
        if updates := int(held.pop(UPDATES)):  # before the first, all of it is zeros
            like, parts = numbers_of(main[name]), {}
            # A setting may have changed the names since the last step.
            for key in kept_for(like.dtype, share.state_names):
                x = held[key] if key in held else np.zeros(like.shape, working_dtype(like.dtype))
                parts[key] = _stored(writer, f"{stored}@{key}", x, stretch, like.size)
            state[stored] = {"updates": updates, "arrays": parts}
    carried = {name: writer.value(name, main[name]) for name in share.carried}
    states = {name: main[watcher_name(name)].state(name, main) for name in share.instances}
    instances = {
        name: writer.tensor(name, np.frombuffer(json.dumps(own).encode(), np.uint8))
        for name, own in {**share.waiting, **states}.items()
        if own is not None
    }
    writer.flush()
    values = {"parameters": parameters, "carried": carried, "instances": instances}
    return {"files": writer.files, "state": state, **values}


def _stored(writer: ShardWriter, key: str, array: Any, own: slice | None, size: int) -> list[Json]:
    if own is None:
        return [writer.tensor(key, array) | {"start": 0}]
    if own.start == own.stop:
        return []
    # What was loaded is whole until the next update.
    part = array.reshape(-1)[own] if array.size == size else array
    return [writer.tensor(f"{key}[{own.start}:{own.stop}]", part) | {"start": own.start}]


def _joined(parts: list[Json]) -> Json:
    joined: Json = {"files": {}, "parameters": {}, "state": {}, "carried": {}, "instances": {}}
    for part in parts:
        for section in ("files", "parameters", "carried", "instances"):
            joined[section] |= part[section]
        for name, state in part["state"].items():
            arrays = joined["state"].setdefault(name, state | {"arrays": {}})["arrays"]
            for key, pieces in state["arrays"].items():
                arrays[key] = sorted([*arrays.get(key, ()), *pieces], key=lambda p: p["start"])
    return joined
