"""Keeps classes and context variables that travel by value the same object across messages."""

from __future__ import annotations

import io
import itertools
import os
import sys
import weakref
from contextvars import Context, ContextVar
from typing import Any

import cloudpickle

from . import modules
from .parcel import Parcel

_Token = tuple[bytes, int]  # The process that first sent the object, and a serial number.

_me = os.urandom(8)
_serial = itertools.count()
_tokens: weakref.WeakKeyDictionary[type, _Token] = weakref.WeakKeyDictionary()
_classes: weakref.WeakValueDictionary[_Token, type] = weakref.WeakValueDictionary()
_unfilled: weakref.WeakSet[type] = weakref.WeakSet()
_take_apart = cloudpickle.Pickler(io.BytesIO()).reducer_override


def _become_another_process() -> None:
    global _me
    _me = os.urandom(8)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_become_another_process)


def reduce_class(cls: type, parcel: Parcel) -> Any:
    if modules.importable(cls.__module__) and modules.attribute(sys.modules[cls.__module__], cls.__qualname__) is cls:
        return NotImplemented
    token = _tokens.get(cls)
    if token is not None and parcel.reply and token[0] != _me:
        return _known_class, (token,)
    reduced = _take_apart(cls)
    if reduced is NotImplemented or len(reduced) == 2:
        return reduced
    make, arguments, state, _, _, fill = reduced
    if token is None:
        token = _tokens.setdefault(cls, (_me, next(_serial)))
        _classes[token] = cls
    return _adopt_class, (token, make, arguments), (fill, state, parcel.reply), None, None, _fill_class


def _known_class(token: _Token) -> type:
    return _classes[token]


def _adopt_class(token: _Token, make: Any, arguments: Any) -> type:
    cls = _classes.get(token)
    if cls is None:
        cls = _classes[token] = make(*arguments)
        _tokens[cls] = token
        _unfilled.add(cls)
    return cls


def _fill_class(cls: type, contents: Any) -> None:
    """Give a class its attributes. A call refreshes the worker's copy; a result never changes the caller's."""
    fill, state, reply = contents
    if cls in _unfilled or not (reply or _tokens[cls][0] == _me):
        _unfilled.discard(cls)
        fill(cls, state)


# Context variables cannot be pickled, and do not know their module.

_recipes: dict[ContextVar[Any], Any] = {}
_variables: dict[_Token, ContextVar[Any]] = {}


def reduce_variable(variable: ContextVar[Any], parcel: Parcel) -> Any:
    if variable not in _recipes:
        _recipes[variable] = _locate(variable) or _describe(variable)
    return _recipes[variable]


def _locate(variable: ContextVar[Any]) -> Any:
    # A module moves to the end of sys.modules when its import ends, so the one that made the variable comes
    # before those that imported it.
    for name, module in sys.modules.copy().items():
        for attribute, value in getattr(module, "__dict__", {}).copy().items():
            if value is variable and modules.importable(name):
                return getattr, (module, attribute)
    return None


def _describe(variable: ContextVar[Any]) -> Any:
    token = _me, next(_serial)
    _variables[token] = variable
    try:
        default = {"default": Context().run(variable.get)}
    except LookupError:
        default = {}
    return _adopt_variable, (token, variable.name, default)


def _adopt_variable(token: _Token, name: str, default: dict[str, Any]) -> ContextVar[Any]:
    if token not in _variables:
        variable = _variables[token] = ContextVar(name, **default)
        _recipes[variable] = _adopt_variable, (token, name, default)
    return _variables[token]
