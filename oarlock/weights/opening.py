"""Which files make up a model: those of its index, or else those of its folder."""

import json
import os
import re
from collections.abc import Sequence
from pathlib import Path, PurePath

from oarlock.devices.base.errors import BadValueError
from oarlock.lazy import Lazy
from oarlock.weights.tensors import tensors_in

_PLAIN = re.compile(r"[^.]+\.safetensors(\.index\.json)?")  # a variant has a part such as .fp16
_SHARD = re.compile(r"(.*-)(\d+)(-of-(\d+).*)")


def open_safetensors(path: str | os.PathLike[str]) -> dict[str, Lazy]:
    """A Lazy for each tensor of a file, an index or a folder. The devices must see that path."""
    place = Path(path).expanduser().absolute()
    if place.is_dir():
        return _of_folder(place)
    if not place.exists():
        raise BadValueError(f"there is no safetensors file at {place}")
    return _of_index(place) if place.suffix == ".json" else tensors_in(place)


def _of_folder(folder: Path) -> dict[str, Lazy]:
    files = sorted(folder.glob("[!.]*.safetensors"))
    indexes = sorted(folder.glob("[!.]*.safetensors.index*.json"))
    plain = {_model(path) for path in (*files, *indexes) if _is_plain(path)}
    indexes = [index for index in indexes if _is_plain(index) or _model(index) not in plain]
    if len(indexes) > 1:
        names = ", ".join(index.name for index in indexes)
        raise BadValueError(f"{folder} has several indexes; open one of {names}")
    if not (indexes or files):
        raise BadValueError(f"there is no safetensors file at {folder}")
    return _of_index(indexes[0]) if indexes else _of_files(files)


def _is_plain(path: Path) -> bool:
    return bool(_PLAIN.fullmatch(path.name))


def _model(path: Path) -> str:
    """The name without its shard, variant and suffix."""
    return re.sub(r"-\d+-of-\d+$", "", path.name.partition(".")[0])


def _of_index(index: Path) -> dict[str, Lazy]:
    try:
        names = json.loads(index.read_bytes())["weight_map"]
        shards = {key: PurePath(name) for key, name in names.items()}
    except (AttributeError, KeyError, OSError, RecursionError, TypeError, ValueError) as error:
        raise BadValueError(f"{index} is no index with a weight_map: {error!r}") from error
    if not shards:
        raise BadValueError(f"{index} lists no tensor")
    contents = {}
    for shard in dict.fromkeys(shards.values()):
        if shard.is_absolute() or ".." in shard.parts:
            raise BadValueError(f"{index} lists {shard}, which is outside its folder")
        if not (index.parent / shard).exists():
            raise BadValueError(f"{index} lists {shard}, which is missing")
        contents[shard] = tensors_in(index.parent / shard)
    for key, shard in shards.items():
        if key not in contents[shard]:
            raise BadValueError(f"{index} lists {key!r} in {shard}, which has no such tensor")
    return {key: contents[shard][key] for key, shard in shards.items()}


def _of_files(files: Sequence[Path]) -> dict[str, Lazy]:
    contents = {file: tensors_in(file) for file in files}
    plain = {file: tensors for file, tensors in contents.items() if _is_plain(file)}
    homes: dict[str, Path] = {}
    for file, tensors in contents.items():
        if file not in plain and any(
            _model(other) == _model(file) and not plain[other].keys().isdisjoint(tensors)
            for other in plain
        ):
            continue  # it is a variant of that one
        _check_shards(file, files)
        for key in tensors:
            if homes.setdefault(key, file) != file:
                raise BadValueError(
                    f"two files in {file.parent} have the tensor {key!r}: "
                    f"{homes[key].name} and {file.name}. Open one of them, or an index"
                )
    return {key: contents[file][key] for key, file in homes.items()}


def _check_shards(file: Path, files: Sequence[Path]) -> None:
    """A name such as model-00001-of-00003.safetensors tells which others there must be."""
    if not (match := _SHARD.fullmatch(file.name)):
        return
    head, own, tail, count = match.groups()
    others = filter(None, (_SHARD.fullmatch(other.name) for other in files))
    numbers = {int(other[2]) for other in others if (other[1], other[3]) == (head, tail)}
    first = 0 if 0 in numbers else 1
    for number in range(first, first + int(count)):
        if number not in numbers:
            raise BadValueError(f"{file.parent} lacks the shard {head}{number:0{len(own)}}{tail}")
