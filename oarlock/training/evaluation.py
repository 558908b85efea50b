"""Calls that read a Trainer's weights where they are, with dropout off, and change nothing."""

from collections.abc import Callable, Hashable
from functools import partial
from typing import Any

from oarlock.calls.forward import Calls, Outputs, read_outputs
from oarlock.calls.runner import Prepared
from oarlock.calls.setups import Setup
from oarlock.calls.traces import Choice
from oarlock.devices.driver.call import Replies
from oarlock.graph.compile import TraceOptions
from oarlock.graph.planning.plans import Plans
from oarlock.program.caches import Recent
from oarlock.training.losses import LossRunner, Readings

_MAX_EVALUATIONS = 8


class LossEvaluation(LossRunner[Readings]):
    def __init__(self, setup: Setup, loss: Callable[..., Any], reduction: str) -> None:
        super().__init__(setup, setup.traces(loss, TraceOptions(reduction, evaluates=True)))

    def run(self, batch: tuple[Any, ...], key: int) -> tuple[float, dict[str, float]]:
        def conclude(prepared: Prepared[Readings], replies: Replies) -> Any:
            loss, _ = prepared.tickets.read_loss(replies)
            return (loss, prepared.tickets.read_metrics(replies)), None

        self._key = key
        result: tuple[float, dict[str, float]] = self._call(batch, None, conclude)
        return result

    def _draw_key(self) -> int:
        return self._key

    def _complete(self, plans: Plans, choices: dict[int, Choice], mode: Hashable) -> Readings:
        plans.change_nothing()
        return Readings.fetch(plans, choices)


class FunctionEvaluation(Calls):
    def __init__(self, setup: Setup, function: Callable[..., Any]) -> None:
        super().__init__(setup, setup.traces(function, TraceOptions(evaluates=True)))

    def run(self, batch: tuple[Any, ...], key: int) -> Any:
        self._key = key
        return self._call(batch, None, lambda *args: (read_outputs(*args)[0], None))

    def _draw_key(self) -> int:
        return self._key

    def _complete(self, plans: Plans, choices: dict[int, Choice], mode: Hashable) -> Outputs:
        plans.change_nothing()
        return super()._complete(plans, choices, mode)


class Evaluations:
    """A Trainer's most recent ones, for as long as its stages and its parameters stay in place."""

    def __init__(self, setup: Setup, loss: Callable[..., Any], reduction: str) -> None:
        self._setup, self._loss, self._reduction = setup, loss, reduction
        self._recent: Recent[LossEvaluation | FunctionEvaluation] = Recent(_MAX_EVALUATIONS)
        self._layout = (0, 0)  # the stages and moves that those were made for

    def of(self, fn: Callable[..., Any] | None) -> LossEvaluation | FunctionEvaluation:
        """With no function, of the loss."""
        layout = self._setup.cutter.stages, self._setup.program.state.moves
        if self._layout != layout:
            self.clear()
            self._layout = layout
        # An evaluation keeps its function alive, and so that one's id its own.
        key = fn if isinstance(fn, Hashable) else id(fn)
        return self._recent.obtain(key, partial(self._make, fn))

    def _make(self, fn: Callable[..., Any] | None) -> LossEvaluation | FunctionEvaluation:
        setup = self._setup.for_evaluation()
        if fn is None:
            return LossEvaluation(setup, self._loss, self._reduction)
        return FunctionEvaluation(setup, fn)

    def clear(self) -> None:
        self._recent.clear()
