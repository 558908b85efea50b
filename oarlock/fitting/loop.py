"""The training loop that saves, resumes, and carries on after a lost device."""

import logging
import math
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from oarlock.checkpoints import series
from oarlock.checkpoints.folder import Folder
from oarlock.checkpoints.history import Place, Run
from oarlock.checkpoints.loading import Loaded
from oarlock.devices.base.errors import (
    BadTypeError,
    BadValueError,
    DeviceLostError,
    StuckError,
    whole_number,
)
from oarlock.fitting.feed import END, Batches, Feed
from oarlock.fitting.progress import Progress, printed_progress
from oarlock.fitting.start import Starter, newest
from oarlock.fitting.trainee import Trainee, position

_BLOWN_UP = 1000  # times the first loss
_log = logging.getLogger("oarlock")


def fit(
    trainer: Trainee,
    batches: Batches,
    steps: int | None,
    folder: Folder | None,
    every: int,
    keep: int | None,
    restarts: int,
    progress: bool | Progress,
    resume: str,
) -> list[float]:
    steps = None if steps is None else whole_number("steps", steps, 0)
    keep = None if keep is None else whole_number("keep", keep, 1)
    every, restarts = whole_number("every", every, 1), whole_number("restarts", restarts, 0)
    if not callable(progress) and not isinstance(progress, bool | None):
        raise BadTypeError(f"progress must be True, False or a function, not {progress!r}")
    if resume not in ("auto", "always"):
        raise BadValueError(f'resume must be "auto" or "always", not {resume!r}')
    feed = Feed(batches, steps, digests=folder is not None, goes_back=bool(folder and restarts))
    if trainer._feed is not None:
        feed.follow(trainer._feed)
    with printed_progress() if progress is True else nullcontext(progress or None) as report:
        common = trainer, feed, report, not callable(progress)
        if folder is None:
            return _Fit(*common).run()
        return _SavingFit(*common, folder, every, keep, restarts, resume).run()


@dataclass
class _Fit:
    trainer: Trainee
    feed: Feed
    progress: Progress | None
    may_read_ahead: bool  # no code of the user's comes between a step and the next batch

    def __post_init__(self) -> None:
        self._place = self.feed.head
        self._losses: dict[int, float] = {}  # by position
        self._last: tuple[Any, ...] = ()  # batch
        self._is_ending = False

    def run(self) -> list[float]:
        last, self.trainer._feed = self.trainer._feed, self.feed
        try:
            self._train()
        finally:
            self.feed.let_go()
        is_used_up = last is not None and last.source is self.feed.source and last.head.batches
        if is_used_up and not self._losses and self.feed.steps is None:
            raise BadValueError(
                "fit has nothing left to do: an earlier fit has used up these batches. Make the "
                "iterator anew for each epoch, or pass a list or a loader"
            )
        return self._result()

    def _train(self) -> None:
        while not self._is_ending:
            batch, after = self._take()
            if batch is END:
                self._place = after
                return
            self._last, before = self.trainer._arguments(batch), position(self.trainer)
            try:
                if self.may_read_ahead and not self._is_due(before + 1):
                    self.trainer._meanwhile = partial(self.feed.read_ahead, after)
                loss = self.trainer.step(*self._last)
            finally:  # Ctrl-C waits for a step that is being applied
                self.trainer._meanwhile = None
                if position(self.trainer) > before:
                    self._place = after
                    self._note_place()
            self._losses[position(self.trainer)] = loss
            self._after_step(loss)

    def _take(self) -> tuple[Any, Place]:
        return self.feed.take(self._place)

    def _is_due(self, at: int) -> bool:
        """Whether a checkpoint is, which must not wait for a source that blocks."""
        return False

    def _note_place(self) -> None:
        """Without a folder, the batches are no part of a run."""

    def _after_step(self, loss: float) -> None:
        if self.progress is not None:
            self.progress(self.trainer.steps, loss)

    def _result(self) -> list[float]:
        trainer, taken, steps = self.trainer, self._place.batches, self.feed.steps
        losses = [loss for at, loss in sorted(self._losses.items()) if at <= position(trainer)]
        if self._is_ending:
            return losses
        if trainer._guard.failures >= len(losses) > 0:
            trainer._give_up(self._last)
        if steps is not None and taken < steps:
            raise BadValueError(
                f"the batches ended after {taken} of steps={steps}; the trainer keeps what it has "
                "learned. Pass a list or a loader, which can be repeated, or leave out `steps`"
            )
        return losses


@dataclass
class _SavingFit(_Fit):
    folder: Folder
    every: int
    keep: int | None
    restarts: int
    resume: str

    def __post_init__(self) -> None:
        super().__post_init__()
        self._keeper = self.trainer._keeper
        self._run: Run
        self._loaded: Loaded | None = None
        # Of the last checkpoint: its position, and what a restart takes from memory.
        self._saved: int | None = None
        self._saved_place = Place()
        self._saved_settings: dict[str, Any] | None = None
        self._is_healthy = self._has_checked = False

    def run(self) -> list[float]:
        self._start()
        with self._ending_on_signals():
            self._train_with_restarts()
        if self._place.batches and not self._losses:
            _log.warning(
                "fit took no step: the checkpoint in %s has had %d batches already",
                self.folder.url,
                self._place.batches,
            )
        return self._result()

    def _start(self) -> None:
        start = Starter(self.trainer, self.feed, self.folder, self.resume == "always").start()
        self.trainer._feed = self.feed = start.feed
        self._run, self._loaded = start.run, start.loaded
        self._place = self._saved_place = start.place
        if start.loaded is not None:
            self._saved = start.loaded.position
            return
        self._note_place()
        if start.is_saved:
            self._saved, self._saved_settings = position(self.trainer), self._settings()

    def _train_with_restarts(self) -> None:
        for restart in range(self.restarts + 1):
            try:
                if restart or self._loaded is not None:
                    self._go_back()
                if self._saved is None:
                    self._save()
                self._train()
                self._save_the_rest()
                self._prune(self.keep)
                return
            except (DeviceLostError, StuckError) as error:
                if restart == self.restarts or self._is_ending or self._saved is None:
                    raise
                _log.warning("restart %d of at most %d: %s", restart + 1, self.restarts, error)

    def _go_back(self) -> None:
        loaded, self._loaded = self._loaded or newest(self.folder, self._keeper.read), None
        self.trainer._restore(loaded)
        if loaded.position != self._saved:  # the last one has been damaged
            self._saved, self._saved_place = loaded.position, loaded.history.place
        elif self._saved_settings is not None:
            self._keeper.settings.assign(self._saved_settings)
        self._place, self._saved_settings = self._saved_place, self._settings()
        self._note_place()

    def _take(self) -> tuple[Any, Place]:
        try:
            return super()._take()
        except BaseException as error:  # a signal also ends a loader's processes
            if self._is_ending or isinstance(error, KeyboardInterrupt):
                self._save_the_rest()
            raise

    def _is_due(self, at: int) -> bool:
        return at % self.every == 0

    def _settings(self) -> dict[str, Any]:
        return vars(self._keeper.settings.optimizer).copy()

    def _note_place(self) -> None:
        self._keeper.history.run, self._keeper.history.place = self._run, self._place

    def _after_step(self, loss: float) -> None:
        trainer, keeper, norm = self.trainer, self._keeper, self.trainer.grad_norm or 0.0
        self.feed.has_trained = True
        if position(trainer) == self._run.start + 1 and self._place.batches == 1:
            self._run = replace(self._run, trial=[loss, norm, keeper.microbatches])
            self._note_place()
        first = self._run.trial[0] if self._run.trial else next(iter(self._losses.values()))
        has_blown_up = loss > first + _BLOWN_UP * (abs(first) + 1)
        self._is_healthy = math.isfinite(loss + norm) and not has_blown_up
        if is_due := self._is_due(position(trainer)):
            self._save()
        elif not self._has_checked:  # now, and not hours later
            keeper.check_savable(self.folder)
        self._has_checked = True
        changes, history = is_due and keeper.settings.changes(), keeper.history
        try:
            super()._after_step(loss)
        except KeyboardInterrupt:
            if keeper.history is history:
                self._save_the_rest()
            raise
        if keeper.history is not history:  # `progress` has loaded a checkpoint
            self._place = keeper.history.place
        elif is_due and changes != keeper.settings.changes():  # no resume would call it again
            self._save()

    def _save_the_rest(self) -> None:
        self._note_place()
        if self._losses and self._saved != position(self.trainer):
            self._save()

    def _save(self) -> None:
        self._place = self.feed.with_state(self._place)
        self._note_place()
        at, taken = position(self.trainer), self._place.batches
        self.trainer.save(series.at_step(self.folder, at).url, extra={"batches": taken})
        self._saved, self._saved_place, self._saved_settings = at, self._place, self._settings()
        self.feed.forget_before(taken)
        self._prune(self.keep and max(self.keep, 2))  # no step has tried this one's weights yet

    def _prune(self, keep: int | None) -> None:
        """Not while the run diverges, since an older checkpoint may be the last good one."""
        if keep is not None and self._is_healthy:
            series.prune(self.folder, position(self.trainer), keep)

    @contextmanager
    def _ending_on_signals(self) -> Iterator[None]:
        """SIGTERM and the first Ctrl-C take their course once the step has ended and been saved."""
        before: dict[int, Any] = {}
        if threading.current_thread() is threading.main_thread():
            if (handler := signal.getsignal(signal.SIGTERM)) not in (signal.SIG_IGN, None):
                before[signal.SIGTERM] = handler
            if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
                before[signal.SIGINT] = signal.default_int_handler
        received: list[int] = []

        def end_soon(number: int, _frame: object) -> None:
            if number == signal.SIGINT:
                if received:
                    raise KeyboardInterrupt
                _log.warning("Ctrl-C: saving after this step. Press it again to end at once")
            received.append(number)
            self._is_ending = True

        for number in before:
            signal.signal(number, end_soon)
        try:
            yield
        finally:
            for number, handler in before.items():
                signal.signal(number, handler)
        for number in received[:1]:
            name = signal.Signals(number).name
            _log.warning("%s: ending, with step %d saved", name, self.trainer.steps)
            if not callable(before[number]):
                raise SystemExit(128 + number)
            before[number](number, None)
