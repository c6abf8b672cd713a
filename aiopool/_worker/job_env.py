"""Makes a worker process look like its caller: directory, environment, limits, streams, logging and warnings."""

from __future__ import annotations

import _locale
import codecs
import functools
import importlib
import io
import marshal
import os
import sys
import time
import warnings
from typing import Any

from .. import _platform
from .._env import call_settings, warning_filters
from .._env.caller_env import CallerEnv, ProcessSettings
from . import protocol
from .channel import Channel
from .forwarding import LogForwarder, WarningForwarder

_LIMITS: list[Any] = [
    sys.setrecursionlimit,
    sys.set_int_max_str_digits,
    functools.partial(_locale.setlocale, _locale.LC_ALL),
]


class _Stream(io.FileIO):
    """A standard stream. If the caller has replaced its own, as a notebook does, the text goes to that instead."""

    def __init__(self, fd: int, kind: int, channel: Channel, encoding: str, owner: int) -> None:
        super().__init__(fd, "w", closefd=False)
        self.redirected = False
        self._kind, self._channel, self._owner = kind, channel, owner
        self._decoder = codecs.getincrementaldecoder(encoding)("replace")  # A write may end in mid-character.

    def write(self, data: Any, /) -> int:
        if self._channel.results.closed or (
            not self.redirected and _platform.same_descriptor(self._owner, self.fileno())
        ):
            return super().write(data)
        self._channel.tell(self._kind, marshal.dumps(self._decoder.decode(bytes(data))))
        return len(data)


class JobEnv:
    def __init__(self, channel: Channel, settings: protocol.Settings) -> None:
        self._logs, self._warnings = LogForwarder(channel), WarningForwarder(channel)
        self._overrides = dict(settings.overrides)
        self._own_limits: dict[int, Any] = {}  # By position.
        self._added_paths: list[str] = []
        self._env: CallerEnv | None = None
        self.settings = ProcessSettings()
        self._raw = []
        self._streams: list[Any] = []
        for name, kind in ("stdout", protocol.STDOUT), ("stderr", protocol.STDERR):
            old = getattr(sys, name)
            raw = _Stream(old.fileno(), kind, channel, old.encoding, settings.owner)
            stream = io.TextIOWrapper(io.BufferedWriter(raw), old.encoding, old.errors, line_buffering=True)
            setattr(sys, name, stream)
            self._raw.append(raw)
            self._streams.append(stream)
        self._standard = sys.stdout, sys.stderr  # What each job starts with.

    def flush(self) -> None:
        """End a job's output."""
        if self._warnings.used:
            self._warnings.used = False
            warning_filters.replace(list(warning_filters.in_effect()))
        if sys.stdout is not self._standard[0] or sys.stderr is not self._standard[1]:
            self._reclaim()
        for stream in self._streams:
            try:
                stream.flush()
            except Exception:  # The job closed it, or its reader has left.
                pass

    def _reclaim(self) -> None:
        """Undo a job's redirection. A new wrapper around the same descriptor stays: dropping it would close that."""
        for position, name in enumerate(("stdout", "stderr")):
            try:
                stream = getattr(sys, name)
                rewrapped = (
                    issubclass(type(stream), io.IOBase | codecs.StreamWriter) and stream.fileno() == position + 1
                )
            except Exception:
                rewrapped = False
            if not rewrapped:
                setattr(sys, name, self._standard[position])
        self._keep_streams()

    def _keep_streams(self) -> None:
        self._standard = sys.stdout, sys.stderr
        self._streams[:-2] = [stream for stream in self._standard if stream not in self._streams[-2:]]  # Ours go last.

    def adopt(self, env: CallerEnv) -> None:
        self._env = env
        self._logs.adopt(env)
        for raw, redirected in zip(self._raw, env.redirected, strict=True):
            raw.redirected = redirected
        self.restore()

    def restore(self) -> None:
        """Go to the caller's settings, from wherever the last job left us."""
        assert self._env is not None
        cwd, path, environ, limits, filters = self._env[:5]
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
        time.tzset()
        for position, change in enumerate(_LIMITS):
            change(self._own_limits.get(position, limits[position]))
        warning_filters.adopt(filters)
        if "decimal" in sys.modules:
            self.follow_decimal(sys.modules["decimal"])
        self.settings = ProcessSettings()

    def follow_decimal(self, decimal: Any) -> None:
        if self._env is not None and self._env.decimal is not None:
            call_settings.set_default_decimal(decimal, self._env.decimal)

    def keep_changes(self) -> None:
        """Keep what the initializer added or set, and the streams that it chose."""
        limits = enumerate(zip(ProcessSettings().limits, self.settings.limits, strict=True))
        self._own_limits = {position: now for position, (now, before) in limits if now != before}
        warning_filters.own[:0] = [entry for entry in warnings.filters if entry not in self.settings.filters]
        self._keep_streams()
        self._overrides.update(os.environ.items() - self.settings.environ.items())
        self._added_paths = [entry for entry in sys.path if entry not in self.settings.path]
