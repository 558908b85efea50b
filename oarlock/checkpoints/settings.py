"""The changes to an optimizer's settings, which a checkpoint holds."""

from collections.abc import Mapping
from copy import copy
from typing import Any

from oarlock.checkpoints import plain
from oarlock.checkpoints.shards import Json
from oarlock.devices.base.errors import BadTypeError, BadValueError
from oarlock.optim import Optimizer

_UNSAVED = {"unsaved": None}  # in place of a function, or of another object that is no plain value


class Settings:
    def __init__(self, optimizer: Optimizer) -> None:
        self.optimizer = optimizer
        self._first, self._first_stored = vars(optimizer).copy(), self.stored()
        self._used = self._first

    def stored(self) -> Json:
        return {name: _stored(value) for name, value in vars(self.optimizer).items()}

    def note_step(self) -> None:
        self._used = vars(self.optimizer).copy()

    def changes(self) -> Json:
        """For each setting that has changed since the trainer was made: from what, and to what."""
        return {
            name: [self._first_stored.get(name), now]
            for name, now in self.stored().items()
            if now != self._first_stored.get(name) or (now == _UNSAVED and self._is_new(name))
        }

    def _is_new(self, name: str) -> bool:
        return getattr(self.optimizer, name, None) is not self._first.get(name)

    def after(self, changes: Json) -> dict[str, Any]:
        """The values that a checkpoint's changes bring.

        The user's own choice stands: another first value, or one that no step has used yet.
        """
        return {
            name: _Unsaved if now == _UNSAVED else plain.decoded(now)
            for name, (first, now) in changes.items()
            if first == self._first_stored.get(name)
            and vars(self.optimizer).get(name) is self._used.get(name)
            and not (now == _UNSAVED and self._is_new(name))
        }

    def state_names(self, values: Mapping[str, Any]) -> tuple[str, ...]:
        """Those that the optimizer would have with these settings."""
        changed = copy(self.optimizer)
        vars(changed).update(values)
        return changed.state_names

    def check(self, values: Mapping[str, Any]) -> None:
        for name in (name for name, value in values.items() if value is _Unsaved):
            raise BadValueError(
                f"optimizer.{name} had been changed to a function or an object, which a checkpoint "
                "does not hold. Assign it again before you load or resume"
            )

    def assign(self, values: Mapping[str, Any]) -> None:
        vars(self.optimizer).update(values)
        self._used = self._used | {**values}


class _Unsaved:
    pass


def _stored(value: Any) -> Any:
    try:
        return plain.encoded(value.item() if getattr(value, "shape", None) == () else value)
    except BadTypeError:
        return _UNSAVED
