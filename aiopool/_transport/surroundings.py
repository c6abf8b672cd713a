"""The parts of the caller's process that a job expects to find in its worker."""

from __future__ import annotations

import logging
import os
import sys
from typing import Any, NamedTuple

from . import functions


class Place:
    """The working directory, search path and environment, in a form that is quick to compare."""

    def __init__(self) -> None:
        self.cwd = _cwd()
        self.path = list(sys.path)
        self._raw = dict(_raw_environ())
        self.environ = dict(os.environ)

    def is_current(self) -> bool:
        return self._raw == _raw_environ() and self.path == sys.path and self.cwd == _cwd()


def _cwd() -> str | None:
    try:
        return os.getcwd()
    except OSError:  # It has been deleted.
        return None


def _raw_environ() -> Any:
    # Reading os.environ decodes every entry, which would double the cost of a round trip.
    return getattr(os.environ, "_data", os.environ)


class Surroundings(NamedTuple):
    cwd: str | None
    path: list[str]
    environ: dict[str, str]
    levels: dict[str, int]  # Of the loggers that have one.
    filtered: list[str]  # The loggers that have filters.
    handled: list[str]  # The loggers that have handlers.
    disabled_below: int
    redirected: tuple[bool, bool]  # Whether sys.stdout and sys.stderr are something other than the descriptors.


# Every change of a level empties each logger's cache of decisions, so a full cache means that nothing has changed.
_canary: Any = logging.getLogger("aiopool.levels")
# A module that sets up logging without a level shows in the number of loggers and handlers.
_loggers, _handlers = logging.root.manager.loggerDict, vars(logging)["_handlerList"]
_latest: tuple[Place, Any, Any, int, Surroundings] | None = None


def current() -> Surroundings:
    """Return this process's surroundings: the same object for as long as they stay the same."""
    global _latest
    if _latest is not None:
        place, stdout, stderr, count, surroundings = _latest
        same_logging = _canary._cache and count == len(_loggers) + len(_handlers)
        if same_logging and stdout is sys.stdout and stderr is sys.stderr and place.is_current():
            return surroundings
        if place.path != sys.path or place.cwd != _cwd():
            functions.forget_addresses()
    _canary.disabled = False  # dictConfig disables existing loggers, and a disabled one caches nothing.
    _canary.isEnabledFor(logging.INFO)
    place, count = Place(), len(_loggers) + len(_handlers)
    known = (logging.root, *_loggers.copy().values())
    loggers = [logger for logger in known if isinstance(logger, logging.Logger)]
    surroundings = Surroundings(
        place.cwd,
        [os.fspath(entry) for entry in place.path if isinstance(entry, str | os.PathLike)],
        place.environ,
        {logger.name: logger.level for logger in loggers if logger.level or logger is logging.root},
        [logger.name for logger in loggers if logger.filters],
        [logger.name for logger in loggers if logger.handlers],
        logging.root.manager.disable,
        (sys.stdout is not sys.__stdout__, sys.stderr is not sys.__stderr__),
    )
    _latest = place, sys.stdout, sys.stderr, count, surroundings
    return surroundings
