"""Sends the type hints that pickle only knows by name, and that a class brings in its annotations."""

from __future__ import annotations

import functools
import sys
import typing
from typing import Any

from . import modules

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
