"""Makes a worker process look like its caller: directory, path, environment, streams and logging."""

from __future__ import annotations

import importlib
import io
import logging
import marshal
import os
import sys
from typing import Any

from .._transport import codec, protocol
from .._transport.exceptions import Raised
from .._transport.parcel import Parcel
from .._transport.surroundings import Place, Surroundings
from .channel import Channel


class _Stream(io.FileIO):
    """A standard stream. If the caller has replaced its own, as a notebook does, the text goes to that instead."""

    def __init__(self, fd: int, kind: int, channel: Channel, encoding: str) -> None:
        super().__init__(fd, "w", closefd=False)
        self.redirected = False
        self._kind, self._channel, self._encoding = kind, channel, encoding

    def write(self, data: Any, /) -> int:
        if not self.redirected or self._channel.results.closed:
            return super().write(data)
        self._channel.tell(self._kind, marshal.dumps(str(data, self._encoding, "replace")))
        return len(data)


class Mirror:
    def __init__(self, channel: Channel, overrides: dict[str, str]) -> None:
        self._channel = channel
        self._overrides = dict(overrides)
        self._added_paths: list[str] = []
        self._surroundings: Surroundings | None = None
        self._handled: list[str] = []
        self.place = Place()
        self._raw = []
        self._streams = []
        for name, kind in ("stdout", protocol.STDOUT), ("stderr", protocol.STDERR):
            old = getattr(sys, name)
            raw = _Stream(old.fileno(), kind, channel, old.encoding)
            stream = io.TextIOWrapper(io.BufferedWriter(raw), old.encoding, old.errors, line_buffering=True)
            setattr(sys, name, stream)
            self._raw.append(raw)
            self._streams.append(stream)
        # A handler on the root would miss loggers that do not propagate.
        logging.Logger.callHandlers = lambda logger, record: self._log(logger, record)  # type: ignore[method-assign, assignment]

    def flush(self) -> None:
        for stream in self._streams:
            try:
                stream.flush()
            except (OSError, ValueError):  # The job closed it, or its reader has left.
                pass

    def adopt(self, surroundings: Surroundings) -> None:
        before, self._surroundings = self._surroundings, surroundings
        for name in before.levels.keys() - surroundings.levels.keys() if before else ():
            logging.getLogger(name).setLevel(logging.NOTSET)
        for name, level in surroundings.levels.items() - (before.levels.items() if before else set()):
            logging.getLogger(name).setLevel(level)
        logging.disable(surroundings.disabled_below)
        self._handled = surroundings.handled
        for raw, redirected in zip(self._raw, surroundings.redirected, strict=True):
            raw.redirected = redirected
        self.restore()

    def restore(self) -> None:
        """Go to the caller's place, from wherever the last job left us."""
        assert self._surroundings is not None
        cwd, path, environ = self._surroundings[:3]
        try:
            os.chdir(cwd or os.sep)
        except OSError:  # It was deleted after the caller looked.
            pass
        environ = environ | self._overrides
        for name in os.environ.keys() - environ.keys():
            del os.environ[name]
        os.environ.update(environ.items() - os.environ.items())
        if sys.path != (path := self._added_paths + path):
            sys.path[:] = path
            importlib.invalidate_caches()
        self.place = Place()

    def keep_changes(self) -> None:
        """Keep what the initializer added to the environment and the path."""
        self._overrides.update(os.environ.items() - self.place.environ.items())
        self._added_paths = [entry for entry in sys.path if entry not in self.place.path]

    def _log(self, logger: logging.Logger, record: logging.LogRecord) -> None:
        connected = not self._channel.results.closed
        # Handlers that a module adds when it is imported exist on both sides, and only the caller's should speak.
        step: logging.Logger | None = logger
        while step is not None:
            for handler in () if connected and step.name in self._handled else step.handlers:
                if record.levelno >= handler.level:
                    handler.handle(record)
            step = step.parent if step.propagate else None
        if connected:
            try:
                message = record.getMessage()
            except Exception:  # A call to a logger never raises.
                logging.Handler().handleError(record)
                return
            error = record.exc_info[1] if record.exc_info else None
            fields = vars(record) | {"msg": message, "args": None, "exc_info": None if error is None else Raised(error)}
            self._channel.tell(protocol.LOG, marshal.dumps({name: _field(value) for name, value in fields.items()}))


def _field(value: object) -> object:
    """Return a record's attribute as itself, or as a tuple of its pickle (if it has one) and its repr."""
    if value is None or type(value) in (str, int, float, bool):
        return value
    try:
        return codec.pack(value, Parcel(reply=True, remote=True)).wire, repr(value)
    except Exception:
        return None, repr(value)
