"""The layouts that some devices allow."""

import itertools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple


class Flow(NamedTuple):
    """Roughly what a schedule costs, as multiples of what 1F1B does."""

    bubble: float
    held: float  # activations. A weight pass that is put off also holds their gradients.


# Those that are tried for several stages.
SCHEDULES = {"zb-h1": Flow(1 / 3, 2), "interleaved": Flow(1 / 2, 1.4), "1f1b": Flow(1, 1)}
SCHEDULES |= {"zb-v": Flow(1 / 3, 2)}


class Candidate(NamedTuple):
    replicas: int
    stages: int  # groups of devices in a replica
    tensor_parallel: int
    microbatches: int
    schedule: str
    recompute: bool
    shard_parameters: bool

    @property
    def devices(self) -> int:
        return self.replicas * self.stages * self.tensor_parallel

    @property
    def family(self) -> "Candidate":
        """Equal for those that differ only in the count of micro-batches."""
        return self._replace(microbatches=0)

    def options(self, shards_optimizer: bool) -> dict[str, Any]:
        """Of a Trainer, without those that are its defaults."""
        options = self._asdict()
        del options["stages"]
        options["shard_optimizer"] = (
            shards_optimizer and self.replicas > 1 and not self.shard_parameters
        )
        return {name: x for name, x in options.items() if x not in (1, False, "1f1b") or x is True}


def candidates(devices: int, rows: int, widest: int, divides: bool) -> Iterator[Candidate]:
    """They use all the devices. Unless the optimizer `divides` parameters, those stay whole."""
    for width in _divisors(devices, widest if divides else 1):
        for replicas in _divisors(devices // width, rows):
            stages, most = devices // width // replicas, math.ceil(rows / replicas)
            counts = {most, *(1 << n for n in range(most.bit_length())), *_divisors(most, 64)}
            sharding = [False, True] if divides and replicas > 1 else [False]
            schedules = SCHEDULES if stages > 1 else ["1f1b"]
            for flow in itertools.product(sorted(counts), schedules, [False, True], sharding):
                yield Candidate(replicas, stages, width, *flow)


def _divisors(number: int, most: int) -> list[int]:
    return [n for n in range(1, min(number, most) + 1) if number % n == 0]
