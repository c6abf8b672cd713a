"""Sends a worker process's log records, warnings and tracked resources to its caller, where `relay` takes them."""

from __future__ import annotations

import functools
import logging
import marshal
import warnings
from collections.abc import Callable, Mapping
from typing import Any

from .._env import warning_filters
from .._env.caller_env import CallerEnv
from .._pickling import codec, functions, modules
from .._pickling.exceptions import Raised
from .._pickling.pack_state import PackState, Payload
from . import protocol
from .channel import Channel


class LogForwarder:
    """Wherever both sides have a level, filters or handlers for one logger, the caller's count.

    That is common, since a module that sets up logging when it is imported does so on both sides.
    """

    def __init__(self, channel: Channel) -> None:
        self._channel = channel
        self._levels: dict[str, int] = {}  # The caller's, like the two below.
        self._filtered: list[str] = []
        self._handled: list[str] = []
        logging.root.setLevel(logging.NOTSET)
        # A handler on the root would miss loggers that do not propagate.
        for name, method in ("getEffectiveLevel", self._level), ("filter", self._filter), ("callHandlers", self._log):
            setattr(logging.Logger, name, lambda *args, method=method: method(*args))

    def adopt(self, env: CallerEnv) -> None:
        self._levels, self._filtered, self._handled = env.levels, env.filtered, env.handled
        logging.disable(env.disabled_below)  # It also empties the loggers' caches of decisions.

    def _level(self, logger: logging.Logger) -> int:
        """Return the least level that is wanted by the caller or by a handler of the worker's own."""
        wanted = self._callers_level(logger)
        return min(wanted, next((step.level for step in _with_ancestors(logger) if step.level), wanted))

    def _callers_level(self, logger: logging.Logger) -> int:
        # By name, since making a logger here would keep its module from choosing the logger's class.
        own = {step.name: step.level for step in _with_ancestors(logger)}
        names = [logger.name.rsplit(".", depth)[0] for depth in range(logger.name.count(".") + 1)]
        levels = (self._levels.get(name, own.get(name)) for name in (*names, logging.root.name))
        return next(filter(None, levels), logging.NOTSET)

    def _filter(self, logger: logging.Logger, record: logging.LogRecord) -> object:
        theirs = logger.name in self._filtered and not self._channel.results.closed
        return theirs or logging.Filterer.filter(logger, record)

    def _log(self, logger: logging.Logger, record: logging.LogRecord) -> None:
        connected, has_handler = not self._channel.results.closed, False
        for step in _with_ancestors(logger):
            for handler in () if connected and step.name in self._handled else step.handlers:
                has_handler = True
                if record.levelno >= handler.level:
                    handler.handle(record)
            if not step.propagate:
                break
        if connected and record.levelno >= self._callers_level(logger):
            try:
                body = marshal.dumps((_fields(record), has_handler))
            except Exception:  # A call to a logger never raises.
                logging.Handler().handleError(record)
            else:
                self._channel.tell(protocol.LOG, body)


def _with_ancestors(logger: logging.Logger) -> list[logging.Logger]:
    return [logger] if logger.parent is None else [logger, *_with_ancestors(logger.parent)]


def _fields(record: logging.LogRecord) -> dict[str, object]:
    text, args = record.getMessage(), record.args
    structured = type(record.msg) is dict and not args  # JSON formatters read such a message as it is.
    # Filters look at the arguments. Any but plain values may read differently once copied, and so go as text.
    values = args.values() if isinstance(args, Mapping) else args or ()
    plain = type(record.msg) is str and type(args) in (tuple, dict)
    plain = plain and functions.LEAVES.issuperset(map(id, map(type, values)))
    error = record.exc_info[1] if record.exc_info else None
    fields = vars(record) | {
        "msg": record.msg if structured or plain else text,
        "args": (args or None) if plain else None,
        "exc_info": None if error is None else Raised(error),
    }
    return {name: _field(value) for name, value in fields.items()}


def _field(value: object) -> object:
    """Return a record's attribute as itself, or as a tuple of its pickle (if it has one) and its repr."""
    if value is None or type(value) in (str, int, float, bool):
        return value
    try:
        text = repr(value)
    except Exception:
        text = object.__repr__(value)
    return _try_to_pack(value), text


def _try_to_pack(value: object) -> Payload | None:
    try:
        return codec.pack(value, PackState(reply=True, remote=True)).payload
    except Exception:
        return None


class WarningForwarder:
    """Only the caller knows whether a warning has been shown before."""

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
        frame = modules.calling_frame()
        while frame is not None and frame.f_code.co_filename != filename:
            frame = frame.f_back
        module = None if frame is None else str(frame.f_globals.get("__name__"))
        payload = _try_to_pack((message, category))
        builtin = next(base.__name__ for base in category.__mro__ if base.__module__ == "builtins")
        fields = payload, str(message), builtin, str(filename), lineno, module, warning_filters.changed_by_job()
        self._channel.tell(protocol.WARNING, marshal.dumps(fields))


def forward_tracking(channel: Channel, resource_tracker: Any) -> None:
    """Have the caller's resource tracker look after a job's ``SharedMemory``, as it would for a child of its own.

    A tracker that a worker started would unlink every block that the worker had opened, as soon as the worker ended.
    """
    for action in "register", "unregister":
        original = getattr(resource_tracker, action)
        setattr(resource_tracker, action, functools.partial(_track, channel, action, original))


def _track(channel: Channel, action: str, original: Callable[[str, str], None], name: str, rtype: str) -> None:
    if rtype != "shared_memory":
        original(name, rtype)
    elif not channel.results.closed:  # A forked child of the job's has no way to the caller.
        channel.tell(protocol.TRACK, marshal.dumps((action, name, rtype)))
