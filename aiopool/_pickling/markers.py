"""Keeps the identity of a marker such as ``UNSET = object()``. A copy of one would be mistaken for a value.

The global random generators go by name too, as a copy of one would repeat its numbers on every call.
"""

from __future__ import annotations

import contextlib
import itertools
import re
import sys
from collections.abc import Iterator
from types import FunctionType, MemberDescriptorType
from typing import Any

from . import functions, modules
from .pack_state import PackState

_MARKER_NAME = re.compile("sentinel|marker|missing|unset|undefined|not_?(set|given)|no_?(default|value)", re.I)
_LABEL = re.compile("_*(name|label|repr|tag|text|doc|description|module|module_name)_*")
_HOOKS = {"__eq__", "__reduce__", "__reduce_ex__", "__getstate__", "__setstate__", "__getnewargs__", "__getattr__"}
_HARMLESS = re.compile(
    "__(init|new|repr|str|bool|hash|copy|deepcopy|replace|setattr|delattr|r?or|len|iter|annotate(_func)?)__"
)
_HEAP_TYPE = 1 << 9  # Py_TPFLAGS_HEAPTYPE: the class is not built in.
_INDEXED = -1  # The key in `PackState.memo` that says that the index is up to date.

_Place = tuple[str, str]  # A module, and the name of a global.
_Token = tuple[bytes, _Place, int]  # The process that has the original, where, and a serial number.
_State = dict[str, Any]

# Objects of which each process has its own, by the module of their class, which also holds them.
SINGLETONS = {
    "random": ("_inst",),
    "numpy.random.mtrand": ("_rand",),
    "dataclasses": ("MISSING", "KW_ONLY", "_HAS_DEFAULT_FACTORY"),
}


def reducer_for(cls: type) -> Any:
    """Return the reducer for a class whose instances may be markers or singletons, or ``None``."""
    if str(cls.__module__) in SINGLETONS:
        return reduce_singleton
    return reduce_marker if is_marker_class(cls) else None


def reduce_singleton(value: object, packing: object = None) -> Any:
    module = str(type(value).__module__)
    for name in SINGLETONS.get(module, ()):
        if getattr(sys.modules[module], name, None) is value:
            return functions.at_address, (f"{module}:{name}",)
    return NotImplemented


def _has_marker_name(cls: type) -> bool:
    return any(_MARKER_NAME.search(base.__name__) for base in cls.__mro__)


def is_marker_class(cls: type) -> bool:
    """Return whether instances compare by identity, and seem to do nothing but be themselves."""
    bases = cls.__mro__[:-1]
    if not all(base.__flags__ & _HEAP_TYPE and _HOOKS.isdisjoint(vars(base)) for base in bases):
        return False
    return _has_marker_name(cls) or all(_suits_marker(*item) for base in bases for item in vars(base).items())


def _suits_marker(name: object, value: object) -> bool:
    name = str(name)
    if type(value) is FunctionType and name == "__init__":
        code = value.__code__
        words = {*code.co_names, *code.co_varnames[1:]} - {"super", "object", "__init__", "__setattr__"}
        return all(map(_LABEL.fullmatch, words))
    if type(value) is MemberDescriptorType:
        return bool(_LABEL.fullmatch(name))
    return bool(_HARMLESS.fullmatch(name)) if type(value) is FunctionType else name.startswith("_")


def _state(value: object) -> _State | None:
    """Return a marker's attributes, or ``None`` if it holds more than a marker would."""
    state: Any = None if type(value) is object else value.__reduce_ex__(2)[2]
    state = (state[0] or {}) | state[1] if type(state) is tuple else state or {}
    if not functions.LEAVES.issuperset(map(id, map(type, state.values()))):
        return None
    return state if all(map(_LABEL.fullmatch, state)) or _has_marker_name(type(value)) else None


# Where markers live. The index holds ids, so it keeps nothing alive, and each hit is checked.

_places: dict[int, _Place] = {}
_indexed: dict[str, tuple[object, list[int]]] = {}  # By module: how it looked, and the ids that it added to _places.
_watched: list[str] = []  # The modules that may gain markers although nothing new is imported.
_module_count = 0


def _forget() -> None:
    global _module_count
    _module_count = 0
    _indexed.clear()
    _places.clear()


modules.on_forget.append(_forget)


def _at(place: _Place) -> object:
    return modules.namespace(place[0]).get(place[1])


def _place_of(value: object) -> _Place | None:
    place = _places.get(id(value))
    return place if place is not None and _at(place) is value else None


def _update_index() -> None:
    global _module_count, _watched
    names, kinds = _watched, dict[int, bool]()
    if _module_count != len(sys.modules):
        # A module moves to the end of sys.modules when its import ends, so the one that made a marker comes before
        # those that imported it. Only the script is out of order.
        everything = sys.modules.copy()
        names = [name for name in everything if type(name) is str and name not in ("__main__", "__mp_main__")]
        names.append("__main__")
        _module_count = len(everything)
    for name in names:
        scope = modules.namespace(name)
        look = id(scope), len(scope), id(scope.get("__spec__"))  # A reload replaces the spec.
        known, added = _indexed.get(name, (None, []))
        if look != known or name == "__main__":
            for key in added:
                if _places.get(key, "?")[0] == name:
                    _places.pop(key, None)
            _indexed[name] = look, list(_index(name, scope, kinds))
    if names is not _watched:
        _watched = list(filter(_may_change, names))


def _may_change(name: str) -> bool:
    scope = modules.namespace(name)
    if name == "__main__" or getattr(scope.get("__spec__"), "_initializing", False):
        return True
    has_markers = name in _indexed and _indexed[name][1]  # A reload makes new ones.
    return bool(has_markers) and not modules.is_standard(name) and "-packages" not in str(scope.get("__file__"))


_COMMON = functions.LEAVES | frozenset(map(id, (FunctionType, type, type(sys), dict, list, tuple)))  # Never markers.


def _index(module: str, scope: dict[str, Any], kinds: dict[int, bool]) -> Iterator[int]:
    for name, value in scope.copy().items():
        if (key := id(type(value))) in _COMMON:
            continue
        if key not in kinds:
            kinds[key] = is_marker_class(type(value))
        if kinds[key] and ((place := _place_of(value)) is None or place[0] == "__main__" != module):
            _places[id(value)] = module, name
            yield id(value)


# The markers of modules that a worker cannot import. There is one for each name, so rebinding it frees the old one.

_serial = itertools.count()
_held: dict[tuple[bytes, _Place], tuple[_Token, object]] = {}
_tokens: dict[int, _Token] = {}  # By the id of what _held keeps alive.


def _hold(token: _Token, value: object) -> _Token:
    if (old := _held.get(token[:2])) is not None and _tokens.get(id(old[1])) == old[0]:
        _tokens.pop(id(old[1]), None)
    _held[token[:2]], _tokens[id(value)] = (token, value), token
    return token


def reduce_marker(value: object, packing: PackState) -> Any:
    token = _tokens.get(id(value))
    if token is not None and token[0] == modules.process and _at(token[1]) is not value:
        token = None
    place = None if token else _place_of(value)
    if not token and (place is None or place[0] == "__main__") and _INDEXED not in packing.memo:
        packing.memo[_INDEXED] = True
        _update_index()
        place = _place_of(value)
    if not (token or place) or (state := _state(value)) is None:
        return NotImplemented
    if place is not None:
        if modules.importable(place[0]):
            return _import, (place, type(value), state, packing.reply)
        token = _hold((modules.process, place, next(_serial)), value)
    return _adopt, (token, type(value), state)


def _copy(cls: type, state: _State) -> object:
    value: object = object.__new__(cls)
    for name, item in state.items():
        object.__setattr__(value, name, item)
    return value


def _matches(value: object, cls: type, state: _State) -> bool:
    return type(value) is cls and _state(value) == state


def _import(place: _Place, cls: type, state: _State, reply: bool) -> object:
    if not reply:  # The caller has nothing to compare it with, unless it has imported the module itself.
        with contextlib.suppress(Exception):
            modules.load(place[0])
    own = _at(place)
    return own if _matches(own, cls, state) else _copy(cls, state)


def _adopt(token: _Token, cls: type, state: _State) -> object:
    known, value = _held.get(token[:2], (None, None))
    if known != token or not _matches(value, cls, state):
        value = _copy(cls, state)
        if token[0] != modules.process and (known is None or known <= token):
            _hold(token, value)
    return value
