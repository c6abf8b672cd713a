"""The parts of the caller's process that a job expects to find in its worker."""

from __future__ import annotations

import _locale
import logging
import operator
import os
import sys
import warnings
from typing import Any, NamedTuple

from .. import _platform
from .._pickling import modules
from . import call_settings, code_versions, warning_filters

# What is compared of decimal's `DefaultContext` on every call. The rest follows when anything else changes.
_decimal_habits = operator.attrgetter("prec", "rounding")


class ProcessSettings:
    """The settings that belong to a whole process, in a form that is quick to compare."""

    def __init__(self) -> None:
        self.cwd = _cwd()
        self._raw_cwd = self.cwd and os.fsencode(self.cwd)
        self.path = list(sys.path)
        # Reading os.environ decodes every entry, which would double the cost of a round trip.
        self._environ, self._variables = os.environ, getattr(os.environ, "_data", os.environ)
        self._raw = dict(self._variables)
        self.environ = dict(os.environ)
        self.filters = list(warnings.filters)
        self._versions = sys.getrecursionlimit(), sys.get_int_max_str_digits(), _platform.locale_version()
        self.limits = *self._versions[:2], _locale.setlocale(_locale.LC_ALL)

    def is_current(self) -> bool:
        try:
            cwd = os.getcwdb()
        except OSError:
            cwd = None
        return (
            cwd == self._raw_cwd
            and self._environ is os.environ
            and self._raw == self._variables
            and self.path == sys.path
            and self.filters == warnings.filters
            and self._versions == (sys.getrecursionlimit(), sys.get_int_max_str_digits(), _platform.locale_version())
        )


def _cwd() -> str | None:
    try:
        return os.getcwd()
    except OSError:  # It has been deleted.
        return None


class CallerEnv(NamedTuple):
    cwd: str | None
    path: list[str]
    environ: dict[str, str]
    limits: tuple[int, int, str]  # The recursion limit, the integer digit limit and the locale.
    filters: list[warning_filters.Portable]
    decimal: dict[str, Any] | None  # The fields of its `DefaultContext`.
    code_version: int
    levels: dict[str, int]  # Of the loggers that have one.
    filtered: list[str]  # The loggers that have filters.
    handled: list[str]  # The loggers that have handlers.
    disabled_below: int
    redirected: tuple[bool, bool]  # Whether sys.stdout and sys.stderr are something other than the descriptors.


# Every change of a level empties each logger's cache of decisions, so a full cache means that nothing has changed.
_canary: Any = logging.getLogger("aiopool.levels")
# A module that sets up logging without a level shows in the number of loggers and handlers.
_loggers, _handlers = logging.root.manager.loggerDict, vars(logging)["_handlerList"]
_latest: tuple[ProcessSettings, Any, Any, int, Any, Any, CallerEnv] | None = None


def current() -> CallerEnv:
    """Return this process's env: the same object for as long as they stay the same."""
    global _latest
    code_version = code_versions.refresh()
    modules.follow_registry()
    if _latest is not None:
        place, stdout, stderr, count, default, habits, env = _latest
        same_logging = _canary._cache and count == len(_loggers) + len(_handlers)
        if (
            same_logging
            and stdout is sys.stdout
            and stderr is sys.stderr
            and code_version == env.code_version
            and place.is_current()
            and (default is None or _decimal_habits(default) == habits)
        ):
            return env
        if place.path != sys.path or place.cwd != _cwd():
            modules.forget()
    _canary.disabled = False  # dictConfig disables existing loggers, and a disabled one caches nothing.
    _canary.isEnabledFor(logging.INFO)
    place, count = ProcessSettings(), len(_loggers) + len(_handlers)
    default = getattr(sys.modules.get("decimal"), "DefaultContext", None)
    habits = default and _decimal_habits(default)
    known = (logging.root, *_loggers.copy().values())
    loggers = [logger for logger in known if isinstance(logger, logging.Logger)]
    env = CallerEnv(
        place.cwd,
        [os.fspath(entry) for entry in place.path if isinstance(entry, str | os.PathLike)],
        place.environ,
        place.limits,
        warning_filters.portable(place.filters),
        call_settings.describe_decimal(default) if default else None,
        code_version,
        {logger.name: logger.level for logger in loggers if logger.level or logger is logging.root},
        [logger.name for logger in loggers if logger.filters],
        [logger.name for logger in loggers if logger.handlers],
        logging.root.manager.disable,
        (sys.stdout is not sys.__stdout__, sys.stderr is not sys.__stderr__),
    )
    _latest = place, sys.stdout, sys.stderr, count, default, habits, env
    return env
