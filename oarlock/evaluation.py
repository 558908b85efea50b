"""Calls that read a Trainer's weights where they are, with dropout off, and change nothing."""

from collections.abc import Callable, Hashable
from functools import partial
from typing import Any

from oarlock import losses
from oarlock.calls import Calls, Outputs, joins_of, read_outputs
from oarlock.devices.dispatcher import Replies
from oarlock.graph.plans import Plans
from oarlock.losses import LossRunner, Readings
from oarlock.runner import Prepared
from oarlock.setups import Setup
from oarlock.traces import Choice


class LossEvaluation(LossRunner[Readings]):
    def __init__(self, setup: Setup, loss: Callable[..., Any], reduction: str) -> None:
        finish = partial(losses.checked, reduction)
        super().__init__(setup, setup.traces(loss, finish, losses.with_metrics, evaluates=True))
        self._reduction = reduction

    def run(self, batch: tuple[Any, ...], key: int) -> tuple[float, dict[str, float]]:
        def conclude(prepared: Prepared[Readings], replies: Replies) -> Any:
            loss, _ = prepared.tickets.read_loss(prepared, replies)
            return (loss, prepared.tickets.read_metrics(prepared, replies)), None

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
        super().__init__(setup, setup.traces(function, joins_of, evaluates=True))

    def run(self, batch: tuple[Any, ...], key: int) -> Any:
        self._key = key
        return self._call(batch, None, lambda *args: (read_outputs(*args)[0], None))

    def _draw_key(self) -> int:
        return self._key

    def _complete(self, plans: Plans, choices: dict[int, Choice], mode: Hashable) -> Outputs:
        plans.change_nothing()
        return super()._complete(plans, choices, mode)
