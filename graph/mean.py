"""A loss that is a mean over something other than rows."""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Mean:
    """`total / count`, with each summed over the micro-batches before the division."""

    total: Any
    count: Any

    def __float__(self) -> float:
        return float(self.total) / float(self.count)
