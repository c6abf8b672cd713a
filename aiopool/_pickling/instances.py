"""Fixes two cases in which pickle's own way of rebuilding an instance runs the user's code on the wrong thing."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from .pack_state import PackState

_IMMUTABLE: tuple[Any, ...] = int, float, complex, str, bytes, tuple
_HOOKS = "__reduce__", "__reduce_ex__", "__getnewargs_ex__", "__setstate__"


def reducer_for(cls: type) -> Callable[[Any, PackState], Any] | None:
    bases = cls.__mro__[:-1]
    if any(hook in vars(base) for base in bases for hook in _HOOKS):
        return None
    # The first of the two that a class defines. If that is `__new__`, pickle calls it with what it has already made.
    first = next((set(vars(base)) for base in bases if {"__new__", "__getnewargs__"} & set(vars(base))), set[str]())
    if issubclass(cls, _IMMUTABLE) and "__getnewargs__" not in first:
        return _reduce_immutable
    return _reduce_delegate if any("__getattr__" in vars(base) for base in bases) else None


def _reduce_immutable(value: Any, packing: PackState) -> Any:
    _, (cls, *arguments), state, *_ = value.__reduce_ex__(5)
    base = next(base for base in _IMMUTABLE if issubclass(cls, base))
    return _make_immutable, (cls, arguments, base, *base.__getnewargs__(value)), state


def _make_immutable(cls: Any, arguments: list[Any], base: Any, *contents: Any) -> Any:
    try:
        value = cls.__new__(cls, *arguments)  # It may keep one instance for each value.
        if base.__getnewargs__(value) == contents:
            return value
    except Exception:
        pass
    return base.__new__(cls, *contents)


def _reduce_delegate(value: Any, packing: PackState) -> Any:
    """Pickle asks the empty instance for ``__setstate__``, and a ``__getattr__`` that delegates recurses."""
    return *value.__reduce_ex__(5), _set_state


def _set_state(value: Any, state: Any) -> None:
    attributes, slots = state if type(state) is tuple else (state, {})
    if attributes:
        object.__getattribute__(value, "__dict__").update(attributes)
    for name, item in slots.items():
        object.__setattr__(value, name, item)
