"""The attributes of classes that were rebuilt in this process. There is one copy of each, whichever call brought it."""

from __future__ import annotations

import contextlib
import pickle
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from .._errors import describe
from . import script_globals

_Attributes = dict[str, Any]
_ABSENT = object()
_HOOK = "__init_subclass__"


class _Fixed(NamedTuple):
    """The part of a class that seldom changes, such as its methods."""

    data: bytes | None  # As it came.
    names: set[str]  # Of all attributes that the caller's class had then.
    ids: dict[str, int]  # Of what it became. A method refers to its class, and would keep that alive.


class _Copy:
    def __init__(self) -> None:
        self.fixed = _Fixed(None, set(), {})
        self.kept: set[str] = set()  # Those that the initializer assigned.
        self.holder: Callable[[], _Snapshot | None] = lambda: None  # Whose attributes it has now, if a snapshot's.

    def save_for_holder(self, cls: type) -> None:
        """Save the attributes for the snapshot that they belong to, if any, as they are about to be replaced."""
        if (holder := self.holder()) is not None:
            holder.saved[cls] = dict(vars(cls)), self.fixed
            self.holder = lambda: None


class _Loading(threading.local):
    classes: list[type] | None = None
    steps: list[Callable[[], object]] | None = None


_copies: weakref.WeakKeyDictionary[type, _Copy] = weakref.WeakKeyDictionary()
_loading = _Loading()


def refusal(name: str, problem: Exception) -> TypeError:
    return TypeError(
        f"the class {name} cannot be copied to another process ({describe(problem)}). "
        "Move it into a module that workers can import"
    )


def add(cls: type) -> None:
    _copies[cls] = _Copy()


def is_copy(cls: type) -> bool:
    return type(cls).__hash__ is not None and cls in _copies


@contextlib.contextmanager
def without_hooks(bases: tuple[type, ...]) -> Iterator[None]:
    """Keep copied bases from seeing a subclass that is still empty. What they did to the original comes with it."""
    copied = {parent for base in bases for parent in getattr(base, "__mro__", ()) if parent in _copies}
    hooks = [(parent, vars(parent)[_HOOK]) for parent in copied if _HOOK in vars(parent)]
    for parent, _ in hooks:
        type.__delattr__(parent, _HOOK)
    try:
        yield
    finally:
        for parent, hook in hooks:
            type.__setattr__(parent, _HOOK, hook)


def essentials(cls: type, attributes: _Attributes) -> _Attributes:
    """Return the methods that rebuild an instance and put it in a set."""
    names = ["__setstate__", "__dataclass_fields__", "__hash__", "__eq__"]
    if issubclass(cls, tuple):
        names.append("__new__")
    return {name: attributes[name] for name in names if name in attributes}


def set_essentials(cls: type, attributes: _Attributes) -> None:
    """Give a new class its `essentials` ahead of `fill_class`."""
    if (copy := _copies.get(cls)) is not None and copy.fixed.data is None:
        for name, value in attributes.items():
            setattr(cls, name, value)


def fill_class(cls: type, contents: Any) -> None:
    """Give a class its attributes. A call refreshes the worker's copy; a result never changes the caller's."""
    _, fixed, live, reply = contents  # The first is only there to be unpickled ahead of the rest.
    if (copy := _copies.get(cls)) is None or (reply and copy.fixed.data is not None):
        return
    try:
        _refresh(cls, copy, fixed, live)
    except Exception as problem:
        raise refusal(cls.__qualname__, problem) from problem
    script_globals.publish(cls)


def _refresh(cls: type, copy: _Copy, fixed: Any, live: _Attributes) -> None:
    copy.save_for_holder(cls)
    if _loading.classes is not None:
        _loading.classes.append(cls)
    own = vars(cls)
    kept = {name: own[name] for name in copy.kept if name in own}
    data, names, ids = copy.fixed
    if data != fixed or [*map(id, map(own.get, ids))] != [*ids.values()]:
        fill, state, live_names = pickle.loads(fixed) if type(fixed) is bytes else fixed
        for name in (names - {*state[0], *live_names}) & own.keys():
            delattr(cls, name)
        fill(cls, state)
        ids = {name: id(own[name]) for name in state[0] if name in own and name not in kept}
        copy.fixed = _Fixed(fixed if type(fixed) is bytes else b"", {*state[0], *live_names}, ids)
    for name, value in (live | kept).items():
        setattr(cls, name, value)


@contextlib.contextmanager
def keeping_assigned() -> Iterator[list[tuple[type, set[str]]]]:
    """Keep later calls from overwriting the class attributes that an initializer assigns, and list them at the end."""
    before = [(cls, copy, dict(vars(cls))) for cls, copy in _copies.items()]
    assigned: list[tuple[type, set[str]]] = []
    yield assigned
    for cls, copy, old in before:
        copy.kept = {name for name, value in vars(cls).items() if old.get(name, _ABSENT) is not value}
        assigned += [(cls, copy.kept)] if copy.kept else []


class _Snapshot:
    """A callable that finds its classes as it last left them, whatever other calls have brought since."""

    def __init__(self, fn: Callable[..., Any], classes: list[type], steps: list[Callable[[], object]]) -> None:
        self._fn, self._steps = fn, steps
        self._classes = [(cls, _copies[cls]) for cls in dict.fromkeys(classes)]
        self.saved: dict[type, tuple[_Attributes, _Fixed]] = {}  # For those that it does not hold.
        for _, copy in self._classes:
            copy.holder = weakref.ref(self)

    def __call__(self, *args: Any) -> Any:
        for cls, copy in self._classes if self.saved else ():
            if (saved := self.saved.pop(cls, None)) is not None:
                self._restore(cls, copy, *saved)
        for step in self._steps:
            step()
        return self._fn(*args)

    def _restore(self, cls: type, copy: _Copy, attributes: _Attributes, fixed: _Fixed) -> None:
        copy.save_for_holder(cls)
        own = vars(cls)
        for name in (copy.fixed.names - attributes.keys()) & own.keys():
            type.__delattr__(cls, name)
        for name, value in attributes.items():
            if own.get(name, _ABSENT) is not value:
                type.__setattr__(cls, name, value)  # An enum would refuse.
        copy.fixed, copy.holder = fixed, weakref.ref(self)


def repeat_for_snapshot(step: Callable[[], object]) -> None:
    """If a snapshot is being unpacked, have it take this step before each call, as other calls undo it."""
    if _loading.steps is not None:
        _loading.steps.append(step)


def snapshot(unpack: Callable[[], Callable[..., Any]]) -> Callable[..., Any]:
    """Unpack a callable that this worker is to keep."""
    classes = _loading.classes = []
    steps = _loading.steps = []
    try:
        fn = unpack()
    finally:
        _loading.classes = _loading.steps = None
    return _Snapshot(fn, classes, steps) if classes or steps else fn
