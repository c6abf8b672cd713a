"""Passes on what a worker process logs and prints."""

from __future__ import annotations

import contextlib
import logging
import marshal
import sys
from contextvars import Context
from typing import Any

from .._transport import codec, protocol
from .._transport.exceptions import Raised


def relay(message: tuple[int, bytes, Context | None]) -> None:
    kind, body, context = message
    # A broken stream or filter of the caller's must not cost the results that arrived along with this.
    with contextlib.suppress(Exception):
        (Context() if context is None else context.copy()).run(_emit, kind, marshal.loads(body))


def _emit(kind: int, content: Any) -> None:
    if kind != protocol.LOG:
        (sys.stdout if kind == protocol.STDOUT else sys.stderr).write(content)
        return
    record = logging.makeLogRecord({name: _value(field) for name, field in content.items()})
    raised: object = record.exc_info
    error = raised.error if isinstance(raised, Raised) else None
    record.exc_info = None if error is None else (type(error), error, error.__traceback__)
    logger = logging.getLogger(record.name)
    if logger.isEnabledFor(record.levelno):
        logger.handle(record)


def _value(field: Any) -> Any:
    if type(field) is not tuple:
        return field
    wire, text = field
    try:
        return text if wire is None else codec.unpack(wire)
    except Exception:
        return text
