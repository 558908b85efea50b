"""What `fit` prints."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

Progress = Callable[[int, float], object]  # of the count of updates, and the last loss
_PRINT_SECONDS = 5.0


@contextmanager
def printed_progress() -> Iterator[Progress]:
    """Lines, which suit a job's log: for the first step, then every few seconds, and the last."""
    printed, count, pending = time.monotonic(), 0, None

    def show() -> None:
        nonlocal printed, count, pending
        now = time.monotonic()
        print(f"{pending}, {(now - printed) / count * 1e3:,.1f} ms a step", file=sys.stderr)
        printed, count, pending = now, 0, ""

    def note(steps: int, loss: float) -> None:
        nonlocal count, pending
        is_first, count, pending = pending is None, count + 1, f"step {steps}: loss {loss:.6g}"
        if is_first or time.monotonic() - printed >= _PRINT_SECONDS:
            show()

    yield note
    if pending:
        show()
