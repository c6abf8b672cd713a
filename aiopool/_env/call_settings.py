"""The settings that a call has in its context: ``decimal``'s, numpy's and, where Python keeps them there, warnings'."""

from __future__ import annotations

import functools
import operator
import sys
import warnings
from collections.abc import Callable
from contextvars import Context, ContextVar
from typing import Any

from .._pickling import modules
from . import warning_filters

Step = tuple[Callable[[Any], object], Any]  # Calling the one with the other makes a setting in the current context.
_DECIMAL_FIELDS = "prec", "rounding", "Emin", "Emax", "capitals", "clamp"
_decimal_fields = operator.attrgetter(*_DECIMAL_FIELDS, "traps")  # The traps are valid only while their context lives.


def describe_decimal(context: Any) -> dict[str, Any]:
    """Return a decimal context in a form that can be received without importing ``decimal``."""
    traps = {signal.__name__: bool(trapped) for signal, trapped in context.traps.items()}
    return {name: getattr(context, name) for name in _DECIMAL_FIELDS} | {"traps": traps}


def set_default_decimal(decimal: Any, fields: dict[str, Any]) -> None:
    traps = {getattr(decimal, signal): trapped for signal, trapped in fields["traps"].items()}
    for name, value in (fields | {"traps": traps}).items():
        setattr(decimal.DefaultContext, name, value)


@functools.cache
def _usual_decimal() -> Any:
    """Return the context that a program starts with, whatever has become of ``DefaultContext``."""
    decimal = sys.modules["decimal"]
    traps = [decimal.DivisionByZero, decimal.Overflow, decimal.InvalidOperation]
    return decimal.Context(28, decimal.ROUND_HALF_EVEN, -999_999, 999_999, 1, 0, [], traps)


def _read_decimal() -> Step | None:
    decimal = sys.modules["decimal"]
    context = decimal.getcontext()
    usual = _decimal_fields(context) == _decimal_fields(_usual_decimal()) == _decimal_fields(decimal.DefaultContext)
    return None if usual else (_set_decimal, context)


def _set_decimal(context: Any) -> None:
    modules.load("decimal").setcontext(context.copy())


@functools.cache
def _default(read: Callable[[], Any]) -> Any:
    return Context().run(read)


def _read_errstate() -> Step | None:
    numpy = sys.modules["numpy"]
    if (state := numpy.geterr()) == _default(numpy.geterr):
        return None
    return _set_errstate, state | {"call": numpy.geterrcall() if {"call", "log"} & {*state.values()} else None}


def _set_errstate(state: dict[str, Any]) -> None:
    modules.load("numpy").errstate(**state).__enter__()


def _read_print_options() -> Step | None:
    read = sys.modules["numpy"].get_printoptions
    return None if (options := read()) == _default(read) else (_set_print_options, options)


def _set_print_options(options: dict[str, Any]) -> None:
    modules.load("numpy").set_printoptions(**options)


def _set_filters(filters: list[warning_filters.Portable]) -> None:
    warnings.catch_warnings().__enter__()
    warning_filters.adopt(filters)


# The module, something that makes it set its context variable, and how to read the setting.
_SETTINGS: list[tuple[str, Callable[[Any], object], Callable[[], Step | None]]] = [
    ("decimal", lambda decimal: decimal.getcontext(), _read_decimal),
    ("numpy", lambda numpy: numpy.errstate().__enter__(), _read_errstate),
    ("numpy", lambda numpy: numpy.set_printoptions(**numpy.get_printoptions()), _read_print_options),
]
if getattr(sys.flags, "context_aware_warnings", False):
    _SETTINGS.append(
        (
            "warnings",
            lambda _: warnings.catch_warnings().__enter__(),
            lambda: (_set_filters, warning_filters.portable()),
        )
    )
_readers: dict[ContextVar[Any], Callable[[], Step | None]] = {}  # Replaced whole.


def _discover() -> None:
    """Find the variables of the modules that have been imported. They are private, but show in an empty context."""
    global _readers
    for setting in [setting for setting in _SETTINGS if setting[0] in sys.modules]:
        name, provoke, read = setting
        context = Context()
        try:
            context.run(provoke, sys.modules[name])
        except AttributeError:  # Another thread is still importing it.
            continue
        _readers = _readers | dict.fromkeys(context, read)
        _SETTINGS[:] = [other for other in _SETTINGS if other is not setting]


def variables() -> dict[ContextVar[Any], Callable[[], Step | None]]:
    for setting in _SETTINGS:
        if setting[0] in sys.modules:
            _discover()
            break
    return _readers


def read(context: Context) -> list[Step]:
    """Return the steps that give another context this one's settings. Most calls have none."""
    steps = []
    for variable, reader in variables().items():
        if variable in context and (step := context.copy().run(reader)) is not None:
            steps.append(step)
    return steps


def apply(steps: list[Step]) -> None:
    for function, value in steps:
        function(value)


def without_settings(context: Context) -> Context:
    """Return a context that has all other variables of this one."""
    rest, left_out = Context(), variables()
    for variable, value in context.items():
        if variable not in left_out:
            rest.run(variable.set, value)
    return rest
