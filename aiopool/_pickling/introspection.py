"""Serves copied code that finds things without naming them: through ``globals()``, ``__main__`` or a base class."""

from __future__ import annotations

import contextlib
import re
import sys
import weakref
from collections.abc import Iterable, Iterator
from types import ModuleType
from typing import Any, NoReturn

from . import modules
from .followups import Copied, Step

_RESOLVERS = frozenset({"get_type_hints", "get_annotations"})
WORDS = _RESOLVERS | {"__subclasses__"}  # Code that mentions one needs follow-ups.
IDENTIFIER = re.compile(r"(?<![\w.])[^\W\d]\w*")


class _LeftOut:
    """Stands for a global of the caller's that did not travel. Any use of it is an error."""

    def __init__(self, name: str) -> None:
        object.__setattr__(self, "name", name)

    def _refuse(self, *args: object, **kwargs: object) -> NoReturn:
        name = object.__getattribute__(self, "name")
        raise NameError(
            f"the global {name!r} was not sent to the worker, as the job reaches it only through globals() or eval. "
            "Name it in the function, or pass it as an argument"
        )


_BINARY = "add sub mul matmul truediv floordiv mod divmod pow lshift rshift and or xor"
_OTHERS = (
    "getattribute setattr call repr str format bool hash eq ne lt le gt ge len iter next contains getitem setitem "
    "delitem int float index round neg pos abs invert enter exit await fspath instancecheck subclasscheck"
)
for _name in (*_OTHERS.split(), *(side + name for name in _BINARY.split() for side in ("", "r"))):
    setattr(_LeftOut, f"__{_name}__", _LeftOut._refuse)


def other_globals(scope: dict[str, Any]) -> dict[str, tuple[Any, ...]]:
    """Return the names in a scope. Those that stand for a constant come with it, as ``is`` cannot be made to raise."""
    return {
        name: (value,) if value is None or type(value) is bool else ()
        for name, value in scope.copy().items()
        if type(name) is str and not name.startswith("__")
    }


def add_other_globals(scope: dict[str, Any], others: dict[str, tuple[Any, ...]]) -> None:
    for name, constant in others.items():
        if name not in scope:
            scope[name] = constant[0] if constant else _LeftOut(name)


_published: weakref.WeakValueDictionary[str, type] = weakref.WeakValueDictionary()


class _Main(ModuleType):
    """A worker's ``__main__``. It shows the copied classes, but keeps none alive until someone asks for them all."""

    def __getattr__(self, name: str) -> type:
        if (cls := _published.get(name)) is None:
            raise AttributeError(f"the worker's __main__ has only the classes that calls brought, and no {name!r}")
        return cls

    @property
    def __dict__(self) -> dict[str, Any]:  # type: ignore[override]
        scope = modules.namespace("__main__")
        scope.update(_published)
        return scope


def publish(cls: type) -> None:
    """Let pickle and ``get_type_hints`` find a copied class. An executor's ``__main__`` is the user's, and stays so."""
    name = cls.__qualname__
    if _published.get(name) is not cls and cls.__module__ == "__main__" and name.isidentifier() and modules.in_worker():
        if type(main := sys.modules["__main__"]) is ModuleType:
            main.__class__ = _Main
        modules.namespace("__main__").pop(name, None)
        _published[name] = cls


def required(copied: Copied) -> Iterator[Step]:
    if "__subclasses__" in copied.mentions:
        for cls in copied.classes:  # Each step adds to them.
            yield Step(_keep_subclasses, (cls, type.__subclasses__(cls)))


_subclasses: dict[tuple[str, str], list[type]] = {}  # A class refers to its own only weakly.


def _keep_subclasses(cls: type, subclasses: list[type]) -> None:
    _subclasses[cls.__module__, cls.__qualname__] = subclasses
    if type.__subclasses__(cls) != subclasses:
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
        owner.__globals__.setdefault(name, value)
    elif owner.__module__ == "__main__" and modules.in_worker():
        modules.namespace("__main__")[name] = value
