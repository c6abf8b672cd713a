"""Reports how far a many-item call has come."""

from __future__ import annotations

import asyncio
import inspect
from collections.abc import Callable
from typing import Any

from .._imports import late

_INTERVAL = 0.05  # Seconds between reports.


class Progress:
    """Polls a count from the caller's loop, so that workers pay nothing for it."""

    def __init__(
        self, option: Any, total: int | None, count: Callable[[], int], fail: Callable[[BaseException], None]
    ) -> None:
        if inspect.iscoroutinefunction(option):
            raise TypeError("progress must be a plain function, as nothing would await it. It may start a task")
        self._total, self._count, self._fail = total, count, fail
        self._reported = 0
        self._bar: Any = None
        self._callback = option
        if option is True:
            with late:
                from tqdm.auto import tqdm

            self._bar = tqdm(total=total)
            self._callback = self._draw
        self._timer = asyncio.get_running_loop().call_later(_INTERVAL, self._poll)

    def _draw(self, done: int, total: int | None) -> None:
        self._bar.total = total
        self._bar.update(done - self._bar.n)

    def _poll(self) -> None:
        done = self._count()
        if done != self._reported and done != self._total:
            self._reported = done
            try:
                self._callback(done, self._total)
            except Exception as error:
                self._fail(error)
                return
        self._timer = asyncio.get_running_loop().call_later(_INTERVAL, self._poll)

    def close(self, complete: bool) -> None:
        self._timer.cancel()
        try:
            if complete:
                self._callback(self._count(), self._count())
        finally:
            if self._bar is not None:
                self._bar.close()
