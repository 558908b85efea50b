"""The items of a stream, drawn on a thread so that a source that blocks holds no result back."""

import contextvars
import queue
import threading
from collections.abc import Iterator
from typing import Any

END, LATER = object(), object()


class Source:
    """It draws an item only when asked, so a quick source runs in step with its reader."""

    def __init__(self, items: Iterator[Any], may_block: bool) -> None:
        self._items, self._may_block = items, may_block
        self._requests: queue.SimpleQueue[bool] = queue.SimpleQueue()
        self._answers: queue.SimpleQueue[tuple[Any, BaseException | None]] = queue.SimpleQueue()
        self._is_asked = False
        if may_block:
            run = contextvars.copy_context().run
            threading.Thread(target=run, args=[self._draw], name="oarlock-map", daemon=True).start()

    def _draw(self) -> None:
        while self._requests.get():
            try:
                self._answers.put((next(self._items, END), None))
            except BaseException as error:
                self._answers.put((END, error))

    def take(self, patience: float | None) -> Any:
        """The next item, END, or LATER if it has not come within so many seconds."""
        if not self._may_block:
            return next(self._items, END)
        if not self._is_asked:
            self._is_asked = True
            self._requests.put(True)
        try:
            item, error = self._answers.get(timeout=patience)
        except queue.Empty:
            return LATER
        self._is_asked = False
        if error is not None:
            raise error
        return item

    def close(self) -> None:
        self._requests.put(False)
