"""Simulator: how far it scales, and how well it predicts."""

from benchmarks.simulator import prediction, scale


def report(rounds: int) -> str:
    return f"## Simulator\n\n{scale.report()}\n\n{prediction.report(rounds)}"
