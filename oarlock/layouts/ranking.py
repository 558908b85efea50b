"""What `ol.plan` gives."""

from dataclasses import dataclass
from typing import Any, NamedTuple

from oarlock.devices.simulator.report import in_units


class Trial(NamedTuple):
    """One layout, as it was simulated."""

    options: dict[str, Any]  # for a Trainer
    stages: int  # groups of devices in each replica
    step_time: float
    peak_memory: int  # of the fullest device
    fits: bool

    def __str__(self) -> str:
        return (
            ", ".join(f"{name}={value!r}" for name, value in self.options.items()) or "no options"
        )


@dataclass(frozen=True)
class Ranking:
    """Those that fit come first, and of those the fastest."""

    trials: list[Trial]

    @property
    def best(self) -> dict[str, Any]:
        """The options to pass to a Trainer."""
        return dict(self.trials[0].options)

    def __str__(self) -> str:
        lines = [f"{'simulated step':>16}{'peak memory':>14}{'fits':>6}{'stages':>8}  options"]
        for x in self.trials:
            time, fits = f"{x.step_time * 1e3:,.3f} ms", "yes" if x.fits else "no"
            lines.append(f"{time:>16}{in_units(x.peak_memory):>14}{fits:>6}{x.stages:>8}  {x}")
        return "\n".join([*lines, f"Pass to the Trainer: {self.trials[0]}"])
