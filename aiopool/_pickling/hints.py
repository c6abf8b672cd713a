"""Sends type hints: those that pickle only knows by name, and the annotations of copied classes and functions."""

from __future__ import annotations

import contextlib
import functools
import pickle
import sys
import typing
import weakref
from types import FunctionType, SimpleNamespace
from typing import Any, NamedTuple

from . import followups, modules
from .pack_state import PackState

_LONGEST_PICKLE = 4096  # Bytes. A longer annotation holds data, not just names.
_LONGEST_TEXT = 500
_ALIAS = getattr(typing, "TypeAliasType", None)  # From Python 3.12.
KINDS: tuple[type, ...] = (typing.NewType, typing.ParamSpec, typing.TypeVarTuple, *filter(None, [_ALIAS]))
PARTS = typing.ParamSpecArgs, typing.ParamSpecKwargs


def reduce_hint(hint: Any, packing: object) -> Any:
    kind = type(hint)
    if kind in PARTS:
        return getattr, (hint.__origin__, "args" if kind is typing.ParamSpecArgs else "kwargs")
    if modules.importable(hint.__module__) and getattr(sys.modules[hint.__module__], hint.__name__, None) is hint:
        return NotImplemented
    if kind is typing.NewType:
        return kind, (hint.__name__, hint.__supertype__), vars(hint)
    if kind is not _ALIAS:
        return kind, (hint.__name__,)
    if hint.__type_params__:
        return functools.partial(kind, type_params=hint.__type_params__), (hint.__name__, hint.__value__)
    box: list[Any] = []  # It is filled in a second step, as an alias may refer to itself.
    return _alias, (hint.__name__, box), (box, hint.__value__), None, None, _fill_alias


def _alias(name: str, box: list[Any]) -> Any:
    scope = {"__name__": "__main__", "_box": box}
    name = name if name.isidentifier() else "Alias"
    exec(f"type {name} = _box[0]", scope)  # Only the statement makes an alias whose value is looked up later.
    return scope[name]


def _fill_alias(alias: Any, state: tuple[list[Any], Any]) -> None:
    state[0].append(state[1])


def lazy_annotations(cls: type) -> dict[str, Any] | None:
    """Return the annotations that Python 3.14 has not evaluated yet: built-in classes as such, and the rest as text."""
    if sys.hexversion < 0x030E0000 or (annotate := getattr(cls, "__annotate__", None)) is None:
        return None
    annotationlib = modules.load("annotationlib")
    texts: dict[str, Any] = annotationlib.call_annotate_function(annotate, annotationlib.Format.STRING)
    try:
        return texts | {name: kind for name, kind in annotate(1).items() if _is_light(kind)}
    except NameError:
        return texts


def _is_light(annotation: object) -> bool:
    return type(annotation) is str or (type(annotation) is type and annotation.__module__ == "builtins")


# A copied function's annotations. One that cannot travel, or only at a price, arrives as its text.


class _Plan(NamedTuple):
    data: bytes  # For each annotation, its text and, if that is made only of importable things, its pickle.
    live: dict[str, str]  # The texts of the others, which are pickled on each call.


# With the names and ids of the annotations. Holding those would keep the class of an annotated method alive.
_plans: weakref.WeakKeyDictionary[FunctionType, tuple[tuple[object, ...], _Plan]] = weakref.WeakKeyDictionary()
_latest: dict[int, tuple[dict[str, Any], _Plan]] = {}  # By the id of the code, for the next closure of one ``def``.


def pack_annotations(fn: FunctionType, packing: PackState) -> bytes | None:
    """Return what `read_annotations` needs, and arrange for the annotations that it lacks to follow."""
    if parameters := getattr(fn, "__type_params__", None):
        step = followups.Step(setattr, (fn, "__type_params__", parameters))
        followups.copied(packing).optional.append((id(fn.__code__), step))
    annotations: dict[str, Any] | None
    try:
        if not (annotations := fn.__annotations__):
            return None
        look: tuple[object, ...] = (*annotations, *map(id, annotations.values()))
    except Exception:  # From Python 3.14 they are evaluated here, and may name what only type checkers import.
        annotations, look = None, ()
    known, plan = _plans.get(fn, (None, None))
    if plan is None or known != look:
        plan = _plan(id(fn.__code__), annotations or _unevaluated(fn))
        _plans[fn] = look, plan
    notes = followups.copied(packing)
    notes.annotated.append(fn)
    for name, text in plan.live.items():
        if (key := (id(fn.__code__), text)) not in followups.refused:
            notes.optional.append((key, followups.Step(_annotate, (fn, name, fn.__annotations__[name]))))
    return plan.data


def _unevaluated(fn: Any) -> dict[str, Any]:
    with contextlib.suppress(Exception):
        annotationlib = modules.load("annotationlib")
        return dict(annotationlib.get_annotations(fn, format=annotationlib.Format.STRING))
    return {}


def _plan(key: int, annotations: dict[str, Any]) -> _Plan:
    with contextlib.suppress(Exception):  # Comparing runs the user's code.
        if key in _latest and (latest := _latest[key])[0] == annotations:
            return latest[1]
    parts = {name: (_text(value), _by_name(value)) for name, value in annotations.items()}
    plan = _Plan(pickle.dumps(parts), {name: text for name, (text, data) in parts.items() if data is None})
    if not plan.live:
        modules.remember(_latest, key, (dict(annotations), plan))
    return plan


def _text(value: object) -> str:
    with contextlib.suppress(Exception):
        return value.__qualname__ if isinstance(value, type) else repr(value)[:_LONGEST_TEXT]
    return type(value).__qualname__


class _NamePickler(pickle.Pickler):
    def reducer_override(self, obj: Any) -> Any:
        home = getattr(obj, "__module__", None) or type(obj).__module__
        if type(obj) is object or hasattr(type(obj), "__array_interface__") or not modules.importable(home):
            raise pickle.PicklingError
        return NotImplemented


def _by_name(value: object) -> bytes | None:
    data = bytearray()

    def write(part: bytes) -> None:
        if len(data) + len(part) > _LONGEST_PICKLE:
            raise pickle.PicklingError
        data.extend(part)

    try:
        _NamePickler(SimpleNamespace(write=write), 5).dump(value)
    except Exception:
        return None
    return bytes(data)


@functools.lru_cache(modules.CACHE_SIZE)
def read_annotations(data: bytes) -> dict[str, Any]:
    annotations = {}
    for name, (text, pickled) in pickle.loads(data).items():
        annotations[name] = text
        if pickled is not None:
            with contextlib.suppress(Exception), modules.importing():
                annotations[name] = pickle.loads(pickled)
    return annotations


def _annotate(fn: FunctionType, name: str, value: object) -> None:
    fn.__annotations__[name] = value


modules.on_forget += _plans.clear, _latest.clear, read_annotations.cache_clear
