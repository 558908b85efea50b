"""The training loop that saves, resumes, and carries on after a lost device."""

import logging
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any, Protocol

from oarlock.checkpoints import manifest, series
from oarlock.checkpoints.folder import Folder, Location
from oarlock.devices.base.errors import (
    BadTypeError,
    CheckpointError,
    DeviceLostError,
    StuckError,
    whole_number,
)
from oarlock.fitting.feed import END, Batches, Feed

Progress = Callable[[int, float], object]  # of the count of updates, and the last loss
_PRINT_SECONDS = 5.0
_log = logging.getLogger("oarlock")


class Trainee(Protocol):
    @property
    def steps(self) -> int: ...
    @property
    def skipped(self) -> int: ...
    @property
    def _has_instances(self) -> bool: ...
    def step(self, *batch: Any) -> float: ...
    def save(self, path: Location, *, extra: Any = None) -> None: ...
    def load(self, path: Location, *, missing_ok: bool = False) -> Any: ...
    def _check_shared(self, folder: Folder) -> None: ...


def fit(
    trainer: Trainee,
    batches: Batches,
    steps: int | None,
    folder: Folder | None,
    every: int,
    keep: int | None,
    restarts: int,
    progress: bool | Progress,
) -> list[float]:
    steps = None if steps is None else whole_number("steps", steps, 0)
    keep = None if keep is None else whole_number("keep", keep, 1)
    every, restarts = whole_number("every", every, 1), whole_number("restarts", restarts, 0)
    if not callable(progress) and not isinstance(progress, bool | None):
        raise BadTypeError(f"progress must be True, False or a function, not {progress!r}")
    feed = Feed(batches, steps, may_go_back=bool(folder and restarts))
    with _printed_progress() if progress is True else nullcontext(progress or None) as report:
        return _Fit(trainer, feed, folder, every, keep, restarts, report).run()


@dataclass
class _Fit:
    trainer: Trainee
    feed: Feed
    folder: Folder | None
    every: int
    keep: int | None
    restarts: int
    progress: Progress | None

    def __post_init__(self) -> None:
        self._first = self._position  # the step that takes batch 0
        self._saved: int | None = None  # the step of the last checkpoint
        self._losses: dict[int, float] = {}
        self._is_ending = self._has_checked = False

    @property
    def _position(self) -> int:
        """A step that is skipped takes its batch too."""
        return self.trainer.steps + self.trainer.skipped

    def run(self) -> list[float]:
        if self.folder is None:
            self._train()
        else:
            if manifest.exists(self.folder):
                problem = "is a checkpoint itself, but fit needs a folder to keep its own in"
                raise CheckpointError(self.folder.url, problem)
            with self._ending_on_sigterm():
                self._train_with_restarts(self.folder)
            if self._position > self._first and not self._losses:
                _log.warning(
                    "fit took no step: the checkpoint in %s has had %d batches already",
                    self.folder.url,
                    self._position - self._first,
                )
        return [loss for step, loss in sorted(self._losses.items()) if step <= self._position]

    def _train_with_restarts(self, folder: Folder) -> None:
        for restart in range(self.restarts + 1):
            try:
                self._resume(folder)
                self._save()
                self._train()
                self._save()
                return
            except (DeviceLostError, StuckError) as error:
                if restart == self.restarts or self._is_ending or not series.newest_first(folder):
                    raise
                _log.warning("restart %d of at most %d: %s", restart + 1, self.restarts, error)

    def _resume(self, folder: Folder) -> None:
        """From the newest checkpoint that can be read. If none can, that is the first's error."""
        faults = []
        for checkpoint in series.newest_first(folder):
            try:
                extra = self.trainer.load(checkpoint.url)
            except CheckpointError as error:
                faults.append(error)
                continue
            for fault in faults:
                _log.warning("passing over a checkpoint: %s", fault)
            taken = extra.get("batches") if isinstance(extra, dict) else None
            self._first = self._position - (taken if type(taken) is int else 0)
            self._saved = self._position
            if self._losses and self.trainer._has_instances:
                _log.warning("the stateful ops start afresh: a checkpoint does not hold them")
            return
        if faults:
            raise faults[0]

    def _train(self) -> None:
        trainer = self.trainer
        while not self._is_ending and (batch := self.feed[self._position - self._first]) is not END:
            loss = trainer.step(*batch) if isinstance(batch, tuple) else trainer.step(batch)
            self._losses[self._position] = loss
            if self._position % self.every == 0:
                self._save()
            elif self.folder is not None and not self._has_checked:  # now, and not hours later
                trainer._check_shared(self.folder)
            self._has_checked = True
            if self.progress is not None:
                self.progress(trainer.steps, loss)

    def _save(self) -> None:
        steps = self._position
        if self.folder is None or self._saved == steps:
            return
        taken = steps - self._first
        self.trainer.save(series.at_step(self.folder, steps).url, extra={"batches": taken})
        self._saved = steps
        self.feed.forget_before(taken)
        if self.keep is not None:
            series.prune(self.folder, steps, self.keep)

    @contextmanager
    def _ending_on_sigterm(self) -> Iterator[None]:
        """The signal takes its course once the step has ended and been saved."""
        before = signal.getsignal(signal.SIGTERM)
        is_main = threading.current_thread() is threading.main_thread()
        if not is_main or before in (signal.SIG_IGN, None):
            yield
            return

        def end_soon(*_: object) -> None:
            self._is_ending = True

        signal.signal(signal.SIGTERM, end_soon)
        try:
            yield
        finally:
            signal.signal(signal.SIGTERM, before)
        if self._is_ending:
            _log.warning("SIGTERM: ending, with step %d saved", self.trainer.steps)
            if not callable(before):
                raise SystemExit(128 + signal.SIGTERM)
            before(signal.SIGTERM, None)


@contextmanager
def _printed_progress() -> Iterator[Progress]:
    """Lines, which suit a job's log: for the first step, then every few seconds, and the last."""
    printed, count, pending = time.monotonic(), 0, None

    def show() -> None:
        nonlocal printed, count, pending
        now = time.monotonic()
        print(f"{pending}, {(now - printed) / count * 1e3:,.1f} ms a step", file=sys.stderr)
        printed, count, pending = now, 0, ""

    def note(steps: int, loss: float) -> None:
        nonlocal count, pending
        is_first, count, pending = pending is None, count + 1, f"step {steps}: loss {loss:.6g}"
        if is_first or time.monotonic() - printed >= _PRINT_SECONDS:
            show()

    yield note
    if pending:
        show()
