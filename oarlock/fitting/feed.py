"""The batches of a `fit`, by number, so that it can go back to a checkpoint."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from copy import deepcopy
from typing import Any

import numpy as np

from oarlock.devices.base.errors import BadTypeError, BadValueError, OarlockError

Batches = Callable[[int], Any] | Iterable[Any]


class END:
    """What follows the last batch. A class is its own copy."""


class Feed:
    """What can be gone through again is repeated until there have been `steps` batches.

    Only a function or a sequence is asked twice for a batch. Any other source's are remembered,
    since a loader may shuffle anew, or wrap an iterator that cannot start again.
    """

    def __init__(self, batches: Batches, steps: int | None, may_go_back: bool) -> None:
        is_one_batch = isinstance(batches, tuple) and {*map(type, batches)} == {np.ndarray}
        if is_one_batch or isinstance(batches, str | dict):
            raise BadTypeError(
                f"fit takes many batches, but this {type(batches).__name__} looks like one. Pass a "
                "list of batches, an iterator, or a function of the batch's number"
            )
        if not isinstance(batches, Iterable):
            if not callable(batches) and not hasattr(batches, "__getitem__"):
                raise BadTypeError(f"batches must be iterable or a function, not {batches!r}")
            if callable(batches) and steps is None:
                raise BadValueError("a function never runs out of batches, so pass steps=")
        self._batches: Any = batches
        self._steps = steps
        self._remembers = may_go_back
        self._remembered: dict[int, Any] = {}
        self._stream = self._passes()
        self._next = 0  # the number of what the stream will give

    def __getitem__(self, number: int) -> Any:
        """A batch, or END."""
        batches = self._batches
        if self._steps is not None and number >= self._steps:
            return END
        if callable(batches) and not isinstance(batches, Iterable):
            return batches(number)
        if isinstance(batches, Sequence | np.ndarray):
            repeats = self._steps is not None and len(batches)
            return batches[number % len(batches)] if repeats or number < len(batches) else END
        if number in self._remembered:
            return deepcopy(self._remembered[number])
        batch = self._streamed(number)
        if self._remembers:
            self._remembered[number] = deepcopy(batch)  # the source may reuse its arrays
        return batch

    def _streamed(self, number: int) -> Any:
        if number < self._next:
            raise OarlockError(
                f"fit needs batch {number} again, but its source has gone past that. Call fit "
                "anew, with the batches from their start"
            )
        skipped, self._next = number - self._next, number + 1
        return next(itertools.islice(self._stream, skipped, None), END)

    def _passes(self) -> Iterator[Any]:
        is_empty = False
        while not is_empty:
            is_empty = True
            for batch in self._batches:
                is_empty = False
                yield batch
            if self._steps is None:
                return

    def forget_before(self, number: int) -> None:
        self._remembered = {n: batch for n, batch in self._remembered.items() if n >= number}
