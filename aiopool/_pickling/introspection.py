"""Serves copied code that finds things without naming them: a class's subclasses, or what annotations name."""

from __future__ import annotations

import contextlib
import re
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from . import copies, modules, script_globals
from .followups import Copied, Step

_RESOLVERS = frozenset({"get_type_hints", "get_annotations"})
WORDS = _RESOLVERS | {"__subclasses__"}  # Code that mentions one needs follow-ups.
_all_subclasses: Callable[[type], list[type]] = type.__subclasses__
IDENTIFIER = re.compile(r"(?<![\w.])[^\W\d]\w*")


def required(copied: Copied) -> Iterator[Step]:
    if "__subclasses__" in copied.mentions:
        for cls in copied.classes:  # Each step adds to them.
            yield Step(_keep_subclasses, (cls, _all_subclasses(cls)))


_subclasses: dict[tuple[str, str], list[type]] = {}  # A class refers to its own only weakly.
_gone: weakref.WeakSet[type] = weakref.WeakSet()  # Copies whose originals the caller no longer lists as subclasses.


def _listed(cls: type) -> list[type]:
    return [subclass for subclass in _all_subclasses(cls) if not (copies.is_copy(subclass) and subclass in _gone)]


def _keep_subclasses(cls: type, subclasses: list[type]) -> None:
    """Make ``cls.__subclasses__()`` list what the original does, in its order."""
    _subclasses[cls.__module__, cls.__qualname__] = subclasses
    _gone.difference_update(filter(copies.is_copy, subclasses))
    if _all_subclasses(cls) != subclasses:
        # Only its death takes a class off that list, and a handle or a cache may keep it alive.
        _gone.update(other for other in _all_subclasses(cls) if copies.is_copy(other) and other not in subclasses)
        if copies.is_copy(cls) and _listed(cls) != _all_subclasses(cls) and "__subclasses__" not in vars(cls):
            type.__setattr__(cls, "__subclasses__", classmethod(_listed))
        for subclass in subclasses:
            with contextlib.suppress(TypeError):
                type.__setattr__(subclass, "__bases__", subclass.__bases__)  # This moves it to the end of the list.


def optional(copied: Copied) -> Iterator[tuple[object, Step]]:
    """Yield the follow-ups that were asked for, and the globals that annotations name in text. Each may add more."""
    done: set[int] = set()
    while True:
        while copied.optional:
            yield copied.optional.pop(0)
        if _RESOLVERS.isdisjoint(copied.mentions):
            return
        if not (left := [owner for owner in (*copied.classes, *copied.annotated) if id(owner) not in done]):
            return
        for owner in left:
            done.add(id(owner))
            scope = modules.namespace(owner.__module__) if isinstance(owner, type) else owner.__globals__
            for name in _names_in_annotations(owner) & scope.keys():
                yield (name, id(scope[name])), Step(_define, (owner, name, scope[name]))


def _names_in_annotations(owner: Any) -> set[str]:
    values: Iterable[object]
    try:
        values = list(owner.__annotations__.values())
        texts = [repr(value) for value in values if not isinstance(value, type)]
    except Exception:
        return set()
    # Since Python 3.14, a copied class's annotations are text even where the original's are not.
    names = {value.__name__ for value in values if isinstance(value, type)}
    return names | {name for text in texts for name in IDENTIFIER.findall(text.replace(".", " "))}


def _define(owner: Any, name: str, value: object) -> None:
    if not isinstance(owner, type):
        if script_globals.is_missing(owner.__globals__, name):
            owner.__globals__[name] = value
    elif owner.__module__ == "__main__" and modules.in_worker():
        modules.namespace("__main__")[name] = value
