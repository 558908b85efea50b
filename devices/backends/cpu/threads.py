"""The threads among which this process shares a large kernel."""

import itertools
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait

_LEAST_SHARE = 1 << 21  # operations on elements, which take a few times as long as waking a thread


class Threads:
    def __init__(self) -> None:
        self._busy = threading.Lock()
        self.resize(1)

    def resize(self, count: int) -> None:
        self._count = count
        self._helpers = ThreadPoolExecutor(max(count - 1, 1), "oarlock-kernel")  # started on demand

    def share(self, task: Callable[[int, int], None], items: int, work: int) -> None:
        """Call `task(start, stop)` on runs that together are `range(items)`.

        A task that shares work of its own finds the threads busy, and does all of that itself.
        """
        count = min(self._count, items, work // _LEAST_SHARE)
        if count < 2 or not self._busy.acquire(blocking=False):
            task(0, items)
            return
        own, *others = itertools.pairwise(items * i // count for i in range(count + 1))
        futures = []
        try:
            futures += [self._helpers.submit(task, *run) for run in others]
            task(*own)
        finally:
            wait(futures)  # they write into the caller's arrays
            self._busy.release()
        for future in futures:
            future.result()


THREADS = Threads()
