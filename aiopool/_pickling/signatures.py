"""Sends a copied function's annotations. One that cannot travel, or only at a price, arrives as its text."""

from __future__ import annotations

import contextlib
import functools
import pickle
import weakref
from types import FunctionType, SimpleNamespace
from typing import Any, NamedTuple

from . import followups, modules
from .pack_state import PackState

_LONGEST_PICKLE = 4096  # Bytes. Anything longer holds data, not just names.
_LONGEST_TEXT = 500


class _Plan(NamedTuple):
    data: bytes  # For each annotation, its text and, if that is made only of importable things, its pickle.
    live: dict[str, str]  # The texts of the others, which are pickled on each call.


# With the names and ids of the annotations. Holding those would keep the class of an annotated method alive.
_plans: weakref.WeakKeyDictionary[FunctionType, tuple[tuple[object, ...], _Plan]] = weakref.WeakKeyDictionary()
_latest: dict[int, tuple[dict[str, Any], _Plan]] = {}  # By the id of the code, for the next closure of one ``def``.


def pack(fn: FunctionType, packing: PackState) -> bytes | None:
    """Return what `read` needs, and arrange for the annotations that it lacks to follow."""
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
def read(data: bytes) -> dict[str, Any]:
    annotations = {}
    for name, (text, pickled) in pickle.loads(data).items():
        annotations[name] = text
        if pickled is not None:
            with contextlib.suppress(Exception), modules.importing():
                annotations[name] = pickle.loads(pickled)
    return annotations


def _annotate(fn: FunctionType, name: str, value: object) -> None:
    fn.__annotations__[name] = value


modules.on_forget += _plans.clear, _latest.clear, read.cache_clear
