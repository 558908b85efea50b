"""Loading: the driver reads and checks the whole checkpoint before anything changes."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from oarlock.checkpoints import manifest
from oarlock.checkpoints.folder import Folder
from oarlock.checkpoints.shards import Json, ShardReader
from oarlock.devices.errors import CheckpointError, whole_number
from oarlock.devices.values import Array, numbers_of
from oarlock.handles.fused import UPDATES
from oarlock.handles.spec import Spec, spec_of
from oarlock.parameters import difference


class Loaded(NamedTuple):
    parameters: dict[str, Any]
    state: dict[str, dict[str, Any]]  # by parameter
    carried: dict[str, Any]
    steps: int
    seed: int
    extra: Any


def load(folder: Folder, specs: Mapping[str, Spec | None], state_names: Sequence[str]) -> Loaded:
    """For a trainer with these parameters, whose optimizer keeps this state."""
    contents, path = manifest.read(folder), folder.path_of(manifest.MANIFEST)
    try:
        optimizer = contents["optimizer"]
        if sorted(optimizer["state"]) != sorted(state_names):
            raise CheckpointError(
                path,
                f"does not match: its optimizer, {optimizer['name']}, keeps the state "
                f"{optimizer['state']}, but this trainer's keeps {[*state_names]}",
            )
        reader = ShardReader(folder, contents["files"])
        parameters = {name: reader.value(x) for name, x in contents["parameters"].items()}
        if problem := difference({name: spec_of(x) for name, x in parameters.items()}, specs):
            raise CheckpointError(path, f"does not match the trainer: {problem}")
        state = {
            name: _state(reader, stored, state_names, numbers_of(parameters[name]))
            for name, stored in contents["state"].items()
        }
        carried = {name: reader.value(x) for name, x in contents["carried"].items()}
        if taken := [name for name in carried if name in parameters or "@" in name]:
            raise ValueError(f"no carried value can have the name {taken[0]!r}")
        steps, seed = (whole_number(name, contents[name], 0) for name in ("steps", "seed"))
        return Loaded(parameters, state, carried, steps, seed, contents["extra"])
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        raise CheckpointError(path, f"is malformed: {error!r}") from error


def _state(reader: ShardReader, stored: Json, names: Sequence[str], like: Array) -> dict[str, Any]:
    arrays = {name: _joined(reader, stored["arrays"][name], like) for name in names}
    return arrays | {UPDATES: whole_number("updates", stored["updates"], 0)}


def _joined(reader: ShardReader, stored: list[Json], like: Array) -> Array:
    pieces = [reader.tensor(piece).reshape(-1) for piece in stored]
    edges = [0, *itertools.accumulate(map(len, pieces))]
    if edges != [*(piece["start"] for piece in stored), like.size]:
        raise ValueError("the pieces of some optimizer state do not make up its parameter")
    whole = pieces[0] if len(pieces) == 1 else np.concatenate(pieces or [like.reshape(-1)])
    return whole.reshape(like.shape).astype(like.dtype, casting="equiv", copy=False)
