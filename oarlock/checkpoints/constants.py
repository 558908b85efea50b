"""The parameters that no step changes. A save takes their files over from the save before.

Each checkpoint gets files of its own, as hard links or as copies within a store. So none needs
another, and any can be removed, moved or copied by itself.
"""

from collections.abc import Mapping
from typing import NamedTuple

from oarlock.checkpoints.folder import Folder, Stamp
from oarlock.checkpoints.patience import AWAY
from oarlock.checkpoints.shards import Json
from oarlock.devices.base.errors import CheckpointError
from oarlock.graph.placement.sharding import parameter_of


class Constants(NamedTuple):
    """As a checkpoint holds them, in files that hold nothing else."""

    names: frozenset[str]
    folder: Folder
    parameters: Json  # these three are sections of its manifest
    parts: Json
    files: Json
    stamps: Mapping[str, Stamp]

    @classmethod
    def of(
        cls, names: frozenset[str], folder: Folder, contents: Json, stamps: Mapping[str, Stamp]
    ) -> "Constants":
        parameters = {
            key: x for key, x in contents["parameters"].items() if parameter_of(key) in names
        }
        parts = {name: x for name, x in contents["parts"].items() if name in names}
        files = {name: contents["files"][name] for x in parameters.values() for name in _files(x)}
        return cls(names, folder, parameters, parts, files, stamps)

    def shared_with(self, target: Folder, token: str) -> Json | None:
        """Their sections of the new manifest. None if they have to be written after all."""
        source = self.folder.within(target.patience)
        names = {old: f"{token}-frozen-{n}.safetensors" for n, old in enumerate(self.files)}
        try:
            if any(source.stamp(old) != self.stamps[old] for old in names):
                return None
            for old, new in names.items():
                source.share(old, target, new)
        except AWAY:
            raise
        except CheckpointError:  # the sweep removes those that it has got
            return None
        parameters = {
            key: x | {part: x[part] | {"file": names[x[part]["file"]]} for part in _tensors(x)}
            for key, x in self.parameters.items()
        }
        files = {names[old]: facts for old, facts in self.files.items()}
        return {"parameters": parameters, "parts": self.parts, "files": files}


def _tensors(value: Json) -> list[str]:
    """A parameter is an array or a SelectedRows."""
    return [key for key in ("tensor", "rows") if key in value]


def _files(value: Json) -> list[str]:
    return [value[key]["file"] for key in _tensors(value)]
