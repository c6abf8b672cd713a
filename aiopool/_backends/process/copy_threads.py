"""Threads that do the copying which is too much for an event loop."""

from __future__ import annotations

import contextlib
import logging
import queue
import threading
from collections.abc import Callable

from ... import _locks

# Seconds that an idle thread stays. Without the GIL, what a sleeping thread made is not freed until it wakes or ends.
_LINGER = 1.0


class CopyThreads:
    """Unlike a ``ThreadPoolExecutor``, it goes on working after the main thread has ended."""

    def __init__(self, name: str, most: int) -> None:
        self._name, self._most = name, most
        self._tasks: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._lock = _locks.new()
        self._threads: list[threading.Thread] = []  # Under self._lock.
        self._unfinished = 0  # Under self._lock.
        self._closed = False  # Under self._lock.

    def run(self, task: Callable[[], None]) -> None:
        with self._lock:
            if not self._closed and len(self._threads) < min(self._unfinished + 1, self._most):
                thread = threading.Thread(target=self._serve, name=f"{self._name}-copy", daemon=True)
                with contextlib.suppress(RuntimeError):  # The system has no thread to spare. Late beats never.
                    thread.start()
                    self._threads.append(thread)
            if not self._closed and self._threads:
                self._unfinished += 1
                self._tasks.put(task)
                return
        task()

    def _serve(self) -> None:
        while (task := self._next()) is not None:
            try:
                task()
            except BaseException:
                logging.getLogger("aiopool").exception("Error on a copy thread")
            del task
            with self._lock:
                self._unfinished -= 1

    def _next(self) -> Callable[[], None] | None:
        while True:
            try:
                return self._tasks.get(timeout=_LINGER)
            except queue.Empty:
                with self._lock:
                    if self._unfinished < len(self._threads) and not self._closed:
                        self._threads.remove(threading.current_thread())
                        return None

    def close(self) -> None:
        with self._lock:
            self._closed = True
        for _ in self._threads:
            self._tasks.put(None)
        for thread in self._threads:
            thread.join()
