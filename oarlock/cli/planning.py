"""`oarlock plan`: running a script until its Trainer is given a batch."""

import os
import runpy
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NoReturn

import oarlock
from oarlock.devices.base.errors import OarlockError
from oarlock.devices.base.topology import Topology
from oarlock.launch import LAUNCH_VARIABLE
from oarlock.layouts.candidates import Candidate
from oarlock.layouts.ranking import Ranking
from oarlock.layouts.search import plan
from oarlock.simulator import Simulator
from oarlock.trainer import Trainer

_OF_LAYOUTS = {*Candidate._fields, "shard_optimizer", "placement", "cut", "deadline"}


class _FirstBatch(BaseException):
    """The script has shown its model, its options and its batch."""


class _Stopping(Trainer):
    """It has no numbers, and reads and writes no checkpoint."""

    def __init__(
        self, cluster: Any, loss: Any, params: Any, optimizer: Any, **options: Any
    ) -> None:
        self._given = (
            (loss, params, optimizer),
            {k: x for k, x in options.items() if k not in _OF_LAYOUTS},
        )
        super().__init__(Simulator(1, shapes_only=True), loss, params, optimizer, **self._given[1])

    def step(self, *batch: Any) -> NoReturn:
        raise _FirstBatch(*self._given, batch)

    accumulate = step

    def fit(self, batches: Any, **_: Any) -> list[float]:
        return super().fit(batches, progress=False)

    def load(self, *_: Any, **__: Any) -> None:
        pass

    save = load


def plan_for_script(script: Path, args: Sequence[str], devices: int, topology: Topology) -> Ranking:
    """The script takes this process over, as it would under `oarlock run`."""
    os.environ[LAUNCH_VARIABLE] = '{"sim": 1}'
    sys.argv, sys.path[0] = [str(script), *args], str(script.resolve().parent)
    vars(oarlock)["Trainer"] = _Stopping
    try:
        runpy.run_path(str(script), run_name="__main__")
    except _FirstBatch as found:
        model, options, batch = found.args
        return plan(*model, *batch, devices=devices, topology=topology, **options)
    raise OarlockError(
        f"{script} has ended without a step of an ol.Trainer, so there is nothing to plan"
    )
