"""GPT step: one AdamW step of a small GPT in float32, with all cores to each contender.

The peers are what a user would pick on one machine. Every turn has fresh processes, which first
train a model that is next to nothing, so that the rise of their memory is the real model's.
"""

from collections.abc import Callable, Collection
from typing import NamedTuple

import numpy as np

from benchmarks.gpt_step.model import Case
from benchmarks.memory import resident_mib
from benchmarks.race import Contender, Lap, Laps, among, check_losses, in_blocks, milliseconds, race
from benchmarks.report import OARLOCK, Outcome, Target, outcome, table, verdict

CASES = {"Width 128": Case(128, 16, 128), "Width 384": Case(384, 8, 256)}
LONG = {"Width 128, 4 sequences of 2,048 tokens": Case(128, 4, 2048)}
_TINY = Case(8, 2, 4)
_BLOCK_STEPS = {"Width 128": 10, "Width 384": 3}


def _contender(label: str, module: str, *args: object) -> Contender:
    return Contender(label, f"benchmarks.gpt_step.{module}:start", True, args)


CONTENDERS = {
    "oarlock": _contender(OARLOCK, "on_oarlock", 2),
    "oarlock-one": _contender("Oarlock on one device", "on_oarlock", 1),
    "torch": _contender("PyTorch", "on_torch", "eager"),
    "torch-compile": _contender("torch.compile", "on_torch", "compiled"),
    "jax": _contender("jax.jit", "on_jax"),
    "floor": _contender("Its products alone, in PyTorch", "on_torch", "products"),
}
_PEERS = ("torch", "torch-compile", "jax")
_FASTEST = "The fastest peer"
TARGET = Target(_FASTEST, [1.2, 1.05])


class Memory(NamedTuple):
    """Resident MiB, of all the processes that compute."""

    rise: float
    peak: float


def report(only: Collection[str], rounds: int) -> Outcome:
    chosen = among(CONTENDERS, only)
    laps = race(chosen, list(CASES), rounds)
    if trained := {name: found for name, found in laps.items() if name != "floor"}:
        check_losses(trained)
    times = milliseconds(chosen, laps)
    if peers := [times[CONTENDERS[name].label] for name in _PEERS if name in chosen]:
        times[_FASTEST] = np.min(peers, axis=0).tolist()
    found = outcome("ms a step", list(CASES), times, TARGET)
    if weighed := among(chosen, ("oarlock", "oarlock-one", "torch")):
        check_losses(laps := race(weighed, list(LONG), 1))
        found = found._replace(text=f"{found.text}\n\n{_memory_table(laps)}")
    return found


def _memory_table(laps: dict[str, Laps]) -> str:
    (case,) = LONG
    turns = {name: by_case[case][0] for name, by_case in laps.items()}
    rows = [
        [CONTENDERS[name].label, *(f"{x:,.0f}" for x in (*lap.memory, lap.seconds * 1e3))]
        for name, lap in turns.items()
    ]
    if {"oarlock", "torch"} <= turns.keys():
        pairs = zip(turns["oarlock"].memory, turns["torch"].memory, strict=True)
        rows.append(["Target: no more than PyTorch", *(verdict(a <= b) for a, b in pairs), ""])
    return table([case, "Rise in MiB", "Peak in MiB", "ms a step"], rows)


def measure(
    stepper: Callable[[Case], Callable[[], float]],
    name: str,
    pids: Collection[int],
    finish: Callable[[], object] = lambda: None,
) -> Lap:
    """`stepper` builds a case's model, and gives the function that trains it for a step."""
    in_blocks(stepper(_TINY), 1, finish)
    before = sum(resident_mib(pid, "VmRSS") for pid in pids)
    lap = in_blocks(stepper((CASES | LONG)[name]), _BLOCK_STEPS.get(name, 1), finish)
    peak = sum(resident_mib(pid, "VmHWM") for pid in pids)
    return lap._replace(memory=Memory(peak - before, peak))
