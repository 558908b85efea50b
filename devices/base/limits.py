"""How large things may be. Each limit lies where the work would take minutes and gigabytes."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from oarlock.devices.base import machine
from oarlock.devices.base.errors import BadValueError


class LimitError(BadValueError):
    """Something is larger than Oarlock takes."""


class Limit(NamedTuple):
    most: int
    what: str
    advice: str = ""

    def check(self, count: int) -> int:
        if count > self.most:
            problem = f"the limit is {self.most:,} {self.what}, and {count:,} is past it"
            raise LimitError(f"{problem}. {self.advice}" if self.advice else problem)
        return count


_MEMORY = machine.memory()

OPS = Limit(
    1 << 18,
    "ops in a graph",
    "Tracing unrolls a Python loop: write a long one with ol.scan or ol.while_loop",
)
ARGUMENTS = Limit(
    1 << 16,
    "arrays and numbers among a call's arguments",
    "A list is taken apart into its items: pass data as np.array(values)",
)
DEVICES = Limit(1 << 18, "devices")
PRIVATE_DEVICES = Limit(
    _MEMORY // (48 << 20),  # an idle one takes more
    "devices on a private Ray with this machine's memory",
    "Each is a process: ol.Simulator runs more",
)
THREADS = Limit(1 << 20, "threads of a device")
MICROBATCHES = Limit(1 << 20, "micro-batches in a call")
STAGES = Limit(1 << 20, "stages in a schedule")
PASSES = Limit(1 << 23, "forward passes in a schedule (stages times micro-batches)")
SHARD_MESSAGES = Limit(
    1 << 22,
    "messages with shards in a step",
    "Each replica sends every other its shard of each layer, twice for each micro-batch: use "
    "fewer replicas or micro-batches, or shard_optimizer in place of shard_parameters",
)
MESSAGE_BYTES = Limit(_MEMORY, "bytes in a message, which is this machine's memory")
FRAME_BYTES = Limit(
    (1 << 32) - 1,
    "bytes of a message that are not arrays of numbers",
    "Pass large arrays by themselves, and not inside another object",
)


def too_deep(what: str) -> LimitError:
    """Nesting has no limit but Python's own."""
    return LimitError(
        f"{what} is nested more deeply than Python's recursion limit of "
        f"{sys.getrecursionlimit()} allows, or without end"
    )


@contextmanager
def within_the_stack() -> Iterator[None]:
    """For code that walks trees and graphs."""
    try:
        yield
    except RecursionError as error:
        refusal = too_deep("a tree, a cond, a loop or a recursive function")
        raise refusal.with_traceback(error.__traceback__) from None
