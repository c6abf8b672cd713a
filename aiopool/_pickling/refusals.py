"""What cannot work as a copy, because its whole point is to reach back into the process that has it."""

from __future__ import annotations

import io
import sys
from collections.abc import Callable
from typing import Any

from .pack_state import PackState

_LOOP = "it belongs to an event loop. Return a result, or use the queue or event of a multiprocessing.Manager"
_LOCK = "a copy would synchronise with nothing. Use one from a multiprocessing.Manager, or the thread backend"
_CHANNEL = "its descriptor means nothing there. Return a result, or use the queue of a multiprocessing.Manager"
_FILE = "what is written to a copy would never reach the file. Pass a path, or the file's contents"
_REQUEST = (
    "the server would never see what was done to a copy. Use it in an `async def` handler, and offload a function "
    "that takes plain data, such as the bytes of an upload"
)

# By the top-level package and the name of a class, or of one of its bases.
_REASONS = {
    (package, name): reason
    for reason, package, names in [
        (_LOOP, "asyncio", "_LoopBoundMixin Future AbstractEventLoop AbstractServer Handle TaskGroup Timeout"),
        (_LOOP, "asyncio", "StreamReader StreamWriter BaseTransport Process"),
        (_LOOP, "_asyncio", "Future"),
        (_LOOP, "anyio", "Event Lock Condition Semaphore CapacityLimiter CancelScope TaskGroup BlockingPortal"),
        (_LOOP, "anyio", "MemoryObjectSendStream MemoryObjectReceiveStream"),
        (_LOCK, "_thread", "lock RLock"),
        (_LOCK, "threading", "Event Condition Semaphore Barrier Thread"),
        (_LOCK, "queue", "Queue"),
        (_LOCK, "_queue", "SimpleQueue"),
        (_LOCK, "concurrent", "Future"),
        (_LOCK, "multiprocessing", "SemLock Condition Event Queue SimpleQueue SynchronizedBase BufferWrapper"),
        (_CHANNEL, "multiprocessing", "_ConnectionBase Listener"),
        (_CHANNEL, "_socket", "socket"),
        (_CHANNEL, "selectors", "BaseSelector"),
        (_CHANNEL, "subprocess", "Popen"),
        (_FILE, "tempfile", "SpooledTemporaryFile _TemporaryFileWrapper"),
        (_REQUEST, "starlette", "HTTPConnection UploadFile Response BackgroundTask"),
    ]
    for name in names.split()
}
_FINE_AS_RESULTS = ("Response", "BackgroundTask")  # A handler may make these for the server.
_FILES = io.FileIO, io.BufferedReader, io.BufferedWriter, io.BufferedRandom, io.TextIOWrapper
_HOOKS = "__reduce__", "__reduce_ex__", "__getstate__"


def _refusal(value: object, reason: str) -> TypeError:
    kind = type(value)
    return TypeError(f"a {kind.__module__}.{kind.__qualname__} cannot go to another process: {reason}")


def reducer_for(cls: type) -> Callable[[Any, PackState], Any] | None:
    """Return a reducer that refuses a class's instances, unless a subclass has said how they are to be pickled."""
    if any(cls is file for file in _FILES):
        return _check_file
    for base in cls.__mro__:
        if (reason := _REASONS.get((str(base.__module__).partition(".")[0], base.__name__))) is not None:
            break
        if not vars(base).keys().isdisjoint(_HOOKS):
            return None
    else:
        return None

    def refuse(value: object, packing: PackState) -> Any:
        if packing.reply and base.__name__ in _FINE_AS_RESULTS:
            return NotImplemented
        raise _refusal(value, reason)

    return refuse


def _check_file(file: io.IOBase, packing: PackState) -> Any:
    """Refuse an open file, unless a copy of its text will do, or it is a standard stream."""
    if file is sys.stdout or file is sys.stderr or file.closed:
        return NotImplemented
    if file.writable():
        raise _refusal(file, f"it is open for writing, and {_FILE}")
    if not file.seekable():
        raise _refusal(file, _CHANNEL)
    return NotImplemented
