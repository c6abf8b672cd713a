"""Keeps classes and context variables that travel by value the same object across messages."""

from __future__ import annotations

import functools
import pickle
import sys
import weakref
from contextvars import Context, ContextVar
from typing import Any

from .._imports import late
from . import copies, followups, functions, modules
from .followups import Step
from .modules import Token
from .pack_state import PackState

_tokens: weakref.WeakKeyDictionary[type, Token] = weakref.WeakKeyDictionary()
_classes: weakref.WeakValueDictionary[Token, type] = weakref.WeakValueDictionary()


def reduce_class(cls: type, packing: PackState) -> Any:
    if modules.has_name(cls):
        return NotImplemented
    token = _tokens.get(cls)
    if token is not None and packing.reply and token[0] != modules.process:
        return _known_class, (token, cls.__qualname__)
    blueprints = _blueprints()
    if cls.__module__ != "builtins":
        followups.copied(packing).classes.append(cls)
    if not packing.reply and (plan := blueprints.blueprint(cls, _refer)) is not None:
        live = {name: vars(cls)[name] for name in plan.live}
        if packing.amend is not None:
            packing.amend(id(cls), live)
        contents: Any = plan.needs, plan.fixed, live, False
        if not functions.LEAVES.issuperset(map(id, map(type, live.values()))):
            early = Step(copies.fill_class, (cls, (plan.needs, plan.fixed, copies.essentials(cls, live), False)))
            contents = early, plan.fixed, live, False
        arguments = token or _token(cls), cls.__qualname__, plan.skeleton, plan.bases, plan.primer
        return _adopt_class, arguments, contents, None, None, copies.fill_class
    reduced = blueprints.reduce_by_value(cls)
    if reduced is NotImplemented or len(reduced) == 2:
        return reduced
    make, arguments, state, _, _, fill = reduced
    if packing.amend is not None:
        packing.amend(id(cls), state[0])
    essentials = copies.essentials(cls, state[0])
    # A class's attributes may hold its instances, which need its essentials beforehand.
    first = Step(copies.set_essentials, (cls, essentials)) if essentials else None
    contents = first, (fill, state, ()), {}, packing.reply
    return _adopt_class, (_token(cls), cls.__qualname__, (make, arguments)), contents, None, None, copies.fill_class


@functools.cache
def _blueprints() -> Any:
    with late:
        from . import blueprints  # It brings cloudpickle.

    return blueprints


def _token(cls: type) -> Token:
    token = _tokens.setdefault(cls, modules.new_token())
    _classes[token] = cls
    return token


def _refer(cls: type) -> Any:
    return _known_class, (_token(cls), cls.__qualname__)


def _known_class(token: Token, name: str) -> type:
    if (cls := _classes.get(token)) is None:
        raise LookupError(f"the class {name} that an earlier call sent to the worker no longer exists here")
    return cls


def _adopt_class(token: Token, name: str, skeleton: Any, bases: object = None, primer: bytes = b"") -> type:
    cls = _classes.get(token)
    if cls is None:
        try:
            make, arguments = pickle.loads(skeleton) if type(skeleton) is bytes else skeleton
            with copies.without_hooks(arguments[2]):
                cls = _classes[token] = make(*arguments)
        except Exception as problem:
            raise copies.refusal(name, problem) from problem
        _tokens[cls] = token
        copies.add(cls)
        if primer:
            copies.set_essentials(cls, pickle.loads(primer))
    return cls


# Context variables cannot be pickled, and do not know their module.

_recipes: dict[ContextVar[Any], Any] = {}
_variables: dict[Token, ContextVar[Any]] = {}


def reduce_variable(variable: ContextVar[Any], packing: PackState) -> Any:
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
    token = modules.new_token()
    _variables[token] = variable
    try:
        default = {"default": Context().run(variable.get)}
    except LookupError:
        default = {}
    return _adopt_variable, (token, variable.name, default)


def _adopt_variable(token: Token, name: str, default: dict[str, Any]) -> ContextVar[Any]:
    if token not in _variables:
        variable = _variables[token] = ContextVar(name, **default)
        _recipes[variable] = _adopt_variable, (token, name, default)
    return _variables[token]
