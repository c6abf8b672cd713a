"""Sends an enum by value. cloudpickle keeps only names and values, and loses aliases and what members carry."""

from __future__ import annotations

import enum
import operator
from collections.abc import Callable
from typing import Any

from . import modules

_BOOKKEEPING = frozenset({"_value_", "_name_", "__objclass__", "_sort_order_", "_inverted_"})
_CARRIED = "what its members carry"  # A key among the class's attributes that no real one can have.
_SYNONYMS = "other values of its members"  # So does this.
_PLAIN = frozenset({int, str, float, bytes})
_mixed_in = operator.attrgetter("_member_type_")
_by_value = operator.attrgetter("_value2member_map_")


def reduce_member(member: Any, packing: object) -> Any:
    """Pickle finds a member by its value, but a copy of that may not be equal to it."""
    cls: Any = type(member)
    own_way = cls.__reduce_ex__ is not enum.Enum.__reduce_ex__ and modules.has_name(cls)
    if type(member._value_) in _PLAIN or own_way or cls.__members__.get(member._name_) is not member:
        return NotImplemented
    return operator.getitem, (cls, member._name_)


def reduce_by_value(cls: Any, reduced: Any) -> Any:
    """Amend cloudpickle's reduction of an enum."""
    attributes, slots = reduced[2]
    attributes = {name: value for name, value in attributes.items() if name not in cls.__members__}
    carried = {
        name: {key: value for key, value in vars(member).items() if key not in _BOOKKEEPING}
        for name, member in cls.__members__.items()
    }
    if any(carried.values()):
        attributes[_CARRIED] = carried
    known = [(value, member) for value, member in _by_value(cls).items() if member._name_ in cls.__members__]
    if synonyms := [(value, member._name_) for value, member in known if value != member._value_]:
        attributes[_SYNONYMS] = synonyms
    members = {name: (member._value_, _contents(member)) for name, member in cls.__members__.items()}
    outline = type(cls), cls.__name__, cls.__bases__, cls.__module__, cls.__qualname__, members, reduced[1][5]
    return _make, outline, (attributes, (slots, reduced[5])), None, None, _fill


def _contents(member: Any) -> tuple[Any, ...]:
    """Return the arguments that make the part of a member which its mixed-in type holds."""
    kind = _mixed_in(type(member))
    if hasattr(kind, "__getnewargs__"):
        return tuple(kind.__getnewargs__(member))
    return () if kind.__reduce__ is object.__reduce__ else tuple(kind.__reduce__(member)[1])


def _make(
    meta: Any, name: str, bases: tuple[type, ...], module: str, qualname: str, members: dict[str, Any], tracker: str
) -> Any:
    def new(cls: Any, key: Any) -> Any:
        value, contents = members[key if type(key) is str else key[0]]  # A tuple's members get theirs in a tuple.
        member = _mixed_in(cls).__new__(cls, *contents)
        member._value_ = value
        return member

    namespace = meta.__prepare__(name, bases)
    own = {"__module__": module, "__qualname__": qualname, "__new__": new, "__init__": lambda *_: None}
    for key, value in (own | {key: key for key in members}).items():
        namespace[key] = value
    cls = meta(name, bases, namespace)
    for temporary in "__init__", "__new_member__", "_new_member_", "_use_args_":  # A subclass would inherit them.
        if temporary in vars(cls):
            delattr(cls, temporary)
    # As for other classes, so that what a job pickles with cloudpickle loads as the caller's class.
    return modules.load("cloudpickle.cloudpickle")._lookup_class_or_track(tracker, cls)


def _fill(cls: Any, state: tuple[dict[str, Any], tuple[Any, Callable[..., object]]]) -> None:
    attributes, (slots, fill) = dict(state[0]), state[1]
    for name, carried in attributes.pop(_CARRIED, {}).items():
        vars(cls[name]).update(carried)
    _by_value(cls).update({value: cls[name] for value, name in attributes.pop(_SYNONYMS, ())})
    fill(cls, (attributes, slots))
