"""What a loader may offer beside its batches: an epoch to shuffle by, and a state to go on from."""

from contextlib import suppress
from typing import Any

from oarlock.checkpoints import plain
from oarlock.devices.base.errors import BadTypeError


def epoch_takers(loader: Any) -> list[Any]:
    """The loader itself if it has `set_epoch`. Else, those of a DataLoader's parts that do."""
    if hasattr(loader, "set_epoch"):
        return [loader]
    batcher = getattr(loader, "batch_sampler", None)
    parts = [getattr(loader, name, None) for name in ("sampler", "dataset")]
    parts += [batcher, getattr(batcher, "sampler", None)]
    return [*{id(part): part for part in parts if hasattr(part, "set_epoch")}.values()]


def epoch_of(loader: Any) -> int:
    epochs = (getattr(part, "epoch", None) for part in epoch_takers(loader))
    return next((epoch for epoch in epochs if type(epoch) is int), 0)


def state_of(loader: Any) -> Any:
    """As JSON. None if it has none, or one that only pickle could hold."""
    if hasattr(loader, "state_dict") and hasattr(loader, "load_state_dict"):
        with suppress(BadTypeError):
            return [plain.encoded(loader.state_dict())]
    return None


def set_state(loader: Any, state: Any) -> None:
    loader.load_state_dict(*plain.decoded(state))


def kind_of(loader: Any) -> str:
    """Loaders that differ in this cannot share a state."""
    with suppress(TypeError, NotImplementedError):
        return f"{type(loader).__name__} of {len(loader)}"
    return type(loader).__name__
