"""Saving: each device writes what it owns, and then the driver commits the manifest."""

import json
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np

from oarlock.checkpoints import manifest
from oarlock.checkpoints.folder import Folder
from oarlock.checkpoints.instances import Instances
from oarlock.checkpoints.shards import Json, ShardWriter, check_size
from oarlock.devices.base.errors import CheckpointError, OpError
from oarlock.devices.base.interrupts import Held
from oarlock.devices.base.place import DRIVER, Place
from oarlock.devices.base.plan import MAIN, Apply, Load, Purpose, Variables
from oarlock.devices.base.values import numbers_of
from oarlock.devices.driver.call import Replies
from oarlock.handles.comm.transfer import state_name
from oarlock.handles.external.instances import watcher_name
from oarlock.program.program import Launch, Program
from oarlock.program.results import fetched
from oarlock.stepping.flat_buffers import UPDATES, Bucket, working_dtype

_WRITTEN = "@written"


@dataclass
class _Share:
    """What one process writes, by name."""

    state_names: Sequence[str] = ()
    parameters: list[str] = field(default_factory=list)
    # With the stretch of the flat state that is its own, if that is sharded.
    state: list[tuple[str, slice | None]] = field(default_factory=list)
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
    with _marked(folder) as token:
        shares = _shares(program, buckets, instances, facts["optimizer"]["state"])
        parts = _write_all(folder, token, program, shares, Purpose.SAVE)
        contents = _joined(parts)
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
    with _marked(folder) as token:
        _write_all(folder, token, program, shares, Purpose.OTHER)
    manifest.sweep(folder, token=token)


@contextmanager
def _marked(folder: Folder) -> Iterator[str]:
    """A new token, whose files go if the block fails."""
    token, is_marked = manifest.new_token(), False
    try:
        folder.write(f"{token}-mark", b"")
        is_marked = True
        yield token
    except BaseException as error:
        try:
            if is_marked and isinstance(error, CheckpointError):
                manifest.check_mark(folder, token)  # which would be the real cause
        finally:
            with suppress(CheckpointError):
                manifest.sweep(folder, token=token)
        raise


def _shares(
    program: Program,
    buckets: Mapping[str, Bucket],
    instances: Instances,
    state_names: Sequence[str],
) -> dict[Place, _Share]:
    shares: defaultdict[Place, _Share] = defaultdict(partial(_Share, state_names))
    state = program.state
    for name in state.parameter_names:
        owner = DRIVER if name in state.unplaced else state.parameter_homes[name][0]
        shares[owner].parameters.append(name)
        if name not in state.unplaced and (bucket := buckets.get(name)) and bucket.is_sharded:
            for replica, mirror in enumerate(program.placement.replicas):
                shares[mirror[owner]].state.append((name, bucket.stretch(name, replica)))
        else:
            shares[owner].state.append((name, None))
    for name in program.settled_carried():
        owner = DRIVER if name in state.unplaced else state.carried_homes[name]
        shares[owner].carried.append(name)
    for name, place in instances.homes.items():
        shares[place].instances.append(name)
    if instances.waiting:
        shares[DRIVER].waiting = instances.waiting
    return dict(shares)


def _write_all(
    folder: Folder, token: str, program: Program, shares: Mapping[Place, _Share], why: Purpose
) -> list[Json]:
    plans = program.plan({}, len(program.placement.replicas))
    plans.purpose, refs = why, []
    for place in sorted(shares.keys() - {DRIVER}):
        task = partial(_write_on_device, folder, token, place, shares[place])
        load = Load(1, over=[*shares[place].parameters, *shares[place].carried])
        plans.by_place[place].steps.append(Apply(f"save to {folder.url}", task, load))
        plans.by_place[place].temporaries.append(_WRITTEN)
        refs.append(plans.fetch(place, MAIN, _WRITTEN))

    def conclude(replies: Replies) -> tuple[list[Json], None]:
        return [fetched(replies, ref) for ref in refs], None

    try:
        parts: list[Json] = program.run(Launch(program, plans, {}), conclude)
    except OpError as error:
        if isinstance(cause := error.__cause__, CheckpointError):
            raise CheckpointError(cause.path, f"{cause.args[1]} (on {error.device})") from None
        raise CheckpointError(folder.url, f"cannot be saved: {error}") from error
    if DRIVER in shares:
        parts.append(_write(folder, f"{token}-driver", shares[DRIVER], program.state.unplaced))
    return parts


def _write_on_device(
    folder: Folder, token: str, place: Place, share: _Share, main: Variables
) -> None:
    if folder.size(f"{token}-mark") is None:
        raise CheckpointError(
            folder.url,
            "is not shared: a device does not see the folder that the driver sees. Use a file "
            "system that all nodes mount, or a URL such as s3://",
        )
    try:
        main[_WRITTEN] = _write(folder, f"{token}-{place.rank}", share, main)
    finally:
        with suppress(CheckpointError):
            if folder.size(f"{token}-mark") is None:  # the save was given up, and swept too early
                manifest.sweep(folder, token=token)


def _write(folder: Folder, prefix: str, share: _Share, main: Variables) -> Json:
    writer = ShardWriter(folder, prefix)
    parameters = {name: writer.value(name, main[name]) for name in share.parameters}
    writer.flush()  # so that whoever wants only the weights can take whole files
    state = {}
    for name, stretch in share.state:
        held = dict(main.get(state_name(name), {UPDATES: 0}))
        if updates := int(held.pop(UPDATES)):  # before the first, all of it is zeros
            like, parts = numbers_of(main[name]), {}
            for key in share.state_names:  # which a setting may have changed since the last step
                x = held[key] if key in held else np.zeros(like.shape, working_dtype(like.dtype))
                parts[key] = _stored(writer, f"{name}@{key}", x, stretch, like.size)
            state[name] = {"updates": updates, "arrays": parts}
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
