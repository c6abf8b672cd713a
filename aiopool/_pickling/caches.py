"""Lets a ``functools.cache`` function that cannot be imported keep its entries in each worker between calls."""

from __future__ import annotations

import functools
import itertools
import threading
import weakref
from collections.abc import Callable
from types import FunctionType
from typing import Any, cast

from . import functions, modules
from .pack_state import PackState

_MOST_KEPT = 128  # Caches in a worker. A guess at more than a script has; it bounds those that are made on the fly.
_MOST_OWNERS = 16  # Objects that a cached method may keep alive, if only their identity tells them apart.

_OWN_ATTRIBUTES = "cache_clear", "cache_parameters", "__wrapped__", *functools.WRAPPER_ASSIGNMENTS
_Token = tuple[bytes, int]  # The process that has the original, and a serial number.

_serial = itertools.count()
_tokens: weakref.WeakKeyDictionary[Any, _Token] = weakref.WeakKeyDictionary()  # Of originals and copies.
_originals: weakref.WeakValueDictionary[_Token, Any] = weakref.WeakValueDictionary()


class _Clear:
    """Stands in for an original's ``cache_clear``, to count the calls."""

    def __init__(self, wrapper: Any) -> None:
        self.wrapper = weakref.ref(wrapper)  # A cycle would keep a redefined function, and so its copies, alive.
        self._count = 0
        self._misses = 0

    def __call__(self) -> None:
        if (wrapper := self.wrapper()) is not None:
            type(wrapper).cache_clear(wrapper)
        self._count, self._misses = self._count + 1, 0

    def count(self, wrapper: Any) -> int:
        misses: int = wrapper.cache_info().misses
        self._count += misses < self._misses  # Someone took the real method before we stood in for it.
        self._misses = misses
        return self._count

    def __reduce__(self) -> Any:
        return getattr, (self.wrapper(), "cache_clear")  # ``functools.wraps`` copies it to other functions.


_clears: weakref.WeakKeyDictionary[Any, _Clear] = weakref.WeakKeyDictionary()


def reduce_cached(wrapper: Any, packing: PackState) -> Any:
    fn = wrapper.__wrapped__
    if hasattr(wrapper, "__qualname__") and modules.has_name(wrapper):
        if type(fn) is FunctionType and not modules.is_library(wrapper.__module__) and functions.address_of(fn):
            # The function goes along to be checked for shared globals.
            return _import, (f"{wrapper.__module__}:{wrapper.__qualname__}", fn)
        return NotImplemented
    # The function follows in a second step, as it may refer to its wrapper.
    state = fn, {name: value for name, value in vars(wrapper).items() if name not in _OWN_ATTRIBUTES}
    if (
        packing.reply or packing.snapshot
    ):  # A handle has a cache of its own, as its globals are not those of other calls.
        original = _tokens.get(wrapper) if packing.reply else None
        return _returned, (original, wrapper.cache_parameters()), state, None, None, _fill
    if wrapper not in _clears:
        token = _tokens[wrapper] = modules.process, next(_serial)
        _originals[token] = wrapper
        clear = _clears[wrapper] = _Clear(wrapper)
        own = vars(wrapper).get("cache_clear")
        if own is None or type(own) is _Clear:
            wrapper.cache_clear = clear
    alive = None
    if len(_originals) <= _MOST_KEPT:
        alive = next(_serial), [reference.key[1] for reference in _originals.valuerefs()]
    arguments = _tokens[wrapper], wrapper.cache_parameters(), _clears[wrapper].count(wrapper), alive
    return _adopt, arguments, state, None, None, _fill


def _import(address: str, fn: FunctionType) -> Any:
    return functions.at_address(address)


class _Copy:
    def __init__(self, parameters: dict[str, Any]) -> None:
        self.wrapper = _blank(parameters)
        self.clears = 0
        self.reused = False


_copies: dict[_Token, _Copy] = {}  # Under _lock. The one that was brought last comes last.
_lock = threading.RLock()  # An executor's worker may have several threads.
# For each copy: what it calls on a miss, and the ids of the objects that it was called on.
_slots: weakref.WeakKeyDictionary[Any, tuple[weakref.ref[Any], set[int]]] = weakref.WeakKeyDictionary()


def _blank(parameters: dict[str, Any]) -> Any:
    slot = functools.partial(print)  # Its function can be replaced, and it adds no frame to a recursion.
    wrapper = functools.lru_cache(**parameters)(slot)
    _slots[wrapper] = weakref.ref(slot), set()
    return wrapper


def _returned(token: _Token | None, parameters: dict[str, Any]) -> Any:
    return (token and _originals.get(token)) or _blank(parameters)


def _adopt(token: _Token, parameters: dict[str, Any], clears: int, alive: tuple[int, list[int]] | None) -> Any:
    with _lock:
        if (copy := _copies.pop(token, None)) is None:
            copy = _Copy(parameters)
            _tokens[copy.wrapper] = token
        else:
            copy.reused = True
        if alive is not None:
            now, serials = alive  # Calls overtake each other, and an older one knows nothing of newer caches.
            for gone in [key for key in _copies if key[0] == token[0] and key[1] < now and key[1] not in serials]:
                _copies.pop(gone).wrapper.cache_clear()  # A recursive one would wait for the collector.
        if len(_copies) >= _MOST_KEPT:
            del _copies[min(_copies, key=lambda key: _copies[key].reused)]
        _copies[token] = copy
    owners = _slots[copy.wrapper][1]
    if clears > copy.clears or len(owners) > _MOST_OWNERS:
        copy.clears = max(clears, copy.clears)
        copy.wrapper.cache_clear()
        owners.clear()
    return copy.wrapper


def _fill(wrapper: Any, state: tuple[Callable[..., Any], dict[str, Any]]) -> None:
    """Point a copy at the function that this call brought, with its fresh globals."""
    if (entry := _slots.get(wrapper)) is None or wrapper in _clears:
        return
    fn, attributes = state
    vars(wrapper).update(attributes)
    functools.update_wrapper(wrapper, fn, updated=())
    is_method = type(fn) is FunctionType and fn.__code__.co_varnames[:1] == ("self",)
    call = (_call_method, (fn, entry[1])) if is_method else (fn, ())
    entry[0]().__setstate__((*call, None, None))  # type: ignore[union-attr]


def _call_method(fn: Callable[..., Any], owners: set[int], /, *args: Any, **kwargs: Any) -> Any:
    """Each call brings a new copy of ``self``. Unless that equals the last one, its entries only pile up."""
    if args and cast(Any, type(args[0])).__hash__ is object.__hash__:
        owners.add(id(args[0]))
    return fn(*args, **kwargs)
