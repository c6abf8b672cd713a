"""Lets a ``functools.cache`` function that cannot be imported keep its entries in each worker between calls."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable
from types import FunctionType
from typing import Any, cast

from .. import _locks
from . import functions, generators, modules
from .modules import Token
from .pack_state import PackState

_MOST_KEPT = 128  # Caches in a worker. A guess at more than a script has; it bounds those that are made on the fly.
_MOST_OWNERS = 16  # Objects that a cached method may keep alive, if only their identity tells them apart.

_OWN_ATTRIBUTES = "cache_clear", "cache_parameters", "__wrapped__", *functools.WRAPPER_ASSIGNMENTS

_tokens: weakref.WeakKeyDictionary[Any, Token] = weakref.WeakKeyDictionary()  # Of originals and copies.
_originals: weakref.WeakValueDictionary[Token, Any] = weakref.WeakValueDictionary()


class _Clear:
    """Replaces an original's ``cache_clear``, to count the calls."""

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
        self._count += misses < self._misses  # Someone took the real method before we replaced it.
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
    attributes = {name: value for name, value in vars(wrapper).items() if name not in _OWN_ATTRIBUTES}
    parameters = wrapper.cache_parameters()
    if packing.reply:
        return _returned, (_tokens.get(wrapper), parameters), (fn, attributes, None), None, None, _fill
    if wrapper not in _clears:
        token = _tokens[wrapper] = modules.new_token()
        _originals[token] = wrapper
        clear = _clears[wrapper] = _Clear(wrapper)
        own = vars(wrapper).get("cache_clear")
        if own is None or type(own) is _Clear:
            wrapper.cache_clear = clear
    token, clears = _tokens[wrapper], _clears[wrapper].count(wrapper)
    state = fn, attributes, (token, clears)
    if packing.snapshot:  # A handle has a cache of its own, as its globals are not those of other calls.
        return _blank, (parameters,), state, None, None, _fill
    alive = None
    if len(_originals) <= _MOST_KEPT:
        alive = modules.new_token()[1], [reference.key[1] for reference in _originals.valuerefs()]
    return _adopt, (token, parameters, clears, alive), state, None, None, _fill


def _import(address: str, fn: FunctionType) -> Any:
    return functions.at_address(address)


class _Copy:
    def __init__(self, parameters: dict[str, Any]) -> None:
        self.wrapper = _blank(parameters)
        self.clears = 0
        self.reused = False


_copies: dict[Token, _Copy] = {}  # Under _lock. The one that was brought last comes last.
_lock = _locks.new()  # An executor's worker may have several threads.
# For each copy: what it calls on a miss, and the ids of the objects that it was called on.
_targets: weakref.WeakKeyDictionary[Any, tuple[weakref.ref[Any], set[int]]] = weakref.WeakKeyDictionary()


def _blank(parameters: dict[str, Any]) -> Any:
    target = functools.partial(print)  # Its function can be replaced, and it adds no frame to a recursion.
    wrapper = functools.lru_cache(**parameters)(target)
    _targets[wrapper] = weakref.ref(target), set()
    return wrapper


def _returned(token: Token | None, parameters: dict[str, Any]) -> Any:
    return (token and _originals.get(token)) or _blank(parameters)


def _adopt(token: Token, parameters: dict[str, Any], clears: int, alive: tuple[int, list[int]] | None) -> Any:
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
    owners = _targets[copy.wrapper][1]
    if clears > copy.clears or len(owners) > _MOST_OWNERS:
        copy.clears = max(clears, copy.clears)
        copy.wrapper.cache_clear()
        owners.clear()
    return copy.wrapper


def _fill(wrapper: Any, state: tuple[Callable[..., Any], dict[str, Any], object]) -> None:
    """Point a copy at the function that this call brought, with its fresh globals."""
    if (entry := _targets.get(wrapper)) is None or wrapper in _clears:
        return
    fn, attributes, original = state
    vars(wrapper).update(attributes)
    functools.update_wrapper(wrapper, fn, updated=())
    is_method = type(fn) is FunctionType and fn.__code__.co_varnames[:1] == ("self",)
    target: Any = entry[0]()
    direct = (_call_method, (fn, entry[1]), None, None) if is_method else (fn, (), None, None)
    target.__setstate__(direct if original is None else (_call_watched, (entry[0], direct, original, fn), None, None))


def _call_watched(reference: Any, direct: Any, original: object, fn: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Fill a miss, and look for random generators in the value."""
    target = reference()
    watched = _call_watched, (reference, direct, original, fn), None, None
    target.__setstate__(direct)  # So that a recursion goes as deep as it would in the caller.
    try:
        value = direct[0](*direct[1], *args, **kwargs)
    finally:
        if target.args is direct[1]:  # Else another thread's call has brought a newer function.
            target.__setstate__(watched)
    if id(type(value)) not in functions.LEAVES:
        generators.guard_made(value, original, getattr(fn, "__qualname__", type(fn).__name__))
    return value


def _call_method(fn: Callable[..., Any], owners: set[int], /, *args: Any, **kwargs: Any) -> Any:
    """Each call brings a new copy of ``self``. Unless that equals the last one, its entries only pile up."""
    if args and cast(Any, type(args[0])).__hash__ is object.__hash__:
        owners.add(id(args[0]))
    return fn(*args, **kwargs)
