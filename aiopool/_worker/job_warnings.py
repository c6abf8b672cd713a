"""Sends a worker process's warnings to its caller, which knows whether each has been shown before."""

from __future__ import annotations

import marshal
import sys
import warnings
from types import FrameType
from typing import Any

from .._env import warning_filters
from .._pickling import codec
from .._pickling.pack_state import PackState
from . import protocol
from .channel import Channel


class WarningForwarder:
    def __init__(self, channel: Channel) -> None:
        self._channel = channel
        self._show_here = warnings.showwarning
        self.used = False  # Python has noted a warning as shown. That has to be forgotten before the next job.
        warnings.showwarning = self._forward

    def _forward(self, message: Any, category: type, filename: str, lineno: int, *rest: Any, **more: Any) -> None:
        if self._channel.results.closed:
            self._show_here(message, category, filename, lineno, *rest, **more)
            return
        self.used = True
        frame: FrameType | None = sys._getframe()
        while frame is not None and frame.f_code.co_filename != filename:
            frame = frame.f_back
        module = None if frame is None else str(frame.f_globals.get("__name__"))
        try:
            payload = codec.pack((message, category), PackState(reply=True, remote=True)).payload
        except Exception:
            payload = None
        builtin = next(base.__name__ for base in category.__mro__ if base.__module__ == "builtins")
        fields = payload, str(message), builtin, str(filename), lineno, module, warning_filters.changed_by_job()
        self._channel.tell(protocol.WARNING, marshal.dumps(fields))
