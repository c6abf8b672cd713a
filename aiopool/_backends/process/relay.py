"""Passes on what a worker process logs, warns of and prints."""

from __future__ import annotations

import builtins
import contextlib
import logging
import marshal
import sys
import warnings
from collections.abc import Mapping
from contextvars import Context
from typing import Any

from ..._imports import late
from ..._pickling import codec
from ..._pickling.exceptions import Raised
from ..._pickling.pack_state import Payload
from ..._worker import protocol

_FACTORY_ARGUMENTS = ("name", "levelno", "pathname", "lineno", "msg", "args", "exc_info", "funcName", "stack_info")
_STANDARD_FIELDS = frozenset(vars(logging.LogRecord("", 0, "", 0, "", None, None)))
_scopes: dict[str, dict[str, Any]] = {}  # By file. They stand in for the globals of modules that only workers have.


def relay(message: tuple[int, bytes, Context | None]) -> None:
    kind, body, context = message
    # A broken stream or filter of the caller's must not cost the results that arrived along with this.
    with contextlib.suppress(Exception):
        (Context() if context is None else context.copy()).run(_emit, kind, marshal.loads(body))


def _emit(kind: int, content: Any) -> None:
    if kind == protocol.LOG:
        _log(*content)
    elif kind == protocol.WARNING:
        _warn(*content)
    elif kind == protocol.TRACK:
        with late:
            from multiprocessing import resource_tracker

        getattr(resource_tracker, content[0])(*content[1:])
    else:
        (sys.stdout if kind == protocol.STDOUT else sys.stderr).write(content)


def _warn(
    payload: Payload, text: str, builtin: str, file: str, line: int, module: str | None, unfiltered: bool
) -> None:
    try:
        message, category = codec.unpack(payload)
    except Exception:
        message, category = text, getattr(builtins, builtin)
    if unfiltered:  # A filter of the job's own let it through.
        warnings.showwarning(message, category, file, line)
        return
    scope = getattr(sys.modules.get(module or ""), "__dict__", None) or _scopes.setdefault(file, {})
    warnings.warn_explicit(message, category, file, line, module or file, scope.setdefault("__warningregistry__", {}))


def _log(fields: dict[str, Any], had_handler: bool) -> None:
    logger = logging.getLogger(fields["name"])
    if logger.hasHandlers() or not had_handler:  # Or logging's last resort would print it a second time.
        logger.handle(_record({name: _value(field) for name, field in fields.items()}))


def _record(fields: dict[str, Any]) -> logging.LogRecord:
    error = raised.error if isinstance(raised := fields["exc_info"], Raised) else None
    fields["exc_info"] = None if error is None else (type(error), error, error.__traceback__)
    given = fields | {"args": (fields["args"],)} if isinstance(fields["args"], Mapping) else fields
    record = logging.getLogRecordFactory()(*map(given.get, _FACTORY_ARGUMENTS))
    fields["relativeCreated"] = record.relativeCreated + 1000 * (fields["created"] - record.created)
    if fields["levelname"] == f"Level {fields['levelno']}":  # Only we were told its name.
        del fields["levelname"]
    # What our own record factory adds, such as a request id, comes from the caller's context and stays.
    added = {name: value for name, value in vars(record).items() if name not in _STANDARD_FIELDS}
    vars(record).update(fields | added)
    return record


def _value(field: Any) -> Any:
    if type(field) is not tuple:
        return field
    payload, text = field
    try:
        return text if payload is None else codec.unpack(payload)
    except Exception:
        return text
