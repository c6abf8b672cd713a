"""Keeps jobs from drawing the same random numbers out of copies of one generator.

A copy that is common to many jobs may not be drawn from. Any other travels with a permit for the state that the
generator was in. The first job that draws uses the permit up, and a later one with the same permit fails.

A generator that a script's cache has made in a worker claims the state that it began in, whenever a job draws from it.
The caller grants each state to one generator, so a factory that seeds alike in every worker fails in all but one.
"""

from __future__ import annotations

import contextlib
import ctypes
import functools
import gc
import itertools
import operator
import pickle
import sys
import zlib
from collections import deque
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any, NamedTuple

from .. import _locks
from .._errors import SerializationError
from . import functions, guards, modules
from .exceptions import Raised
from .followups import Step
from .pack_state import Mode, PackState

_MT19937_BYTES = 625 * 4  # Its words and its position among them.
_REMEMBERED = 4096  # Used permits of one generator. Only those of jobs in flight can come again.
_MOST_CLAIMS = 16384  # A few megabytes. Only a generator that has been idle for as many others is forgotten.
_MOST_INSPECTED = 256  # Objects within what a cached function returns.
_ALL_JOBS = "every item of this call, or every call of this handle or pool"
_TORCH = "torch._C", "Generator"
_Permit = tuple[int, int]  # The generator's id, and the serial number of its state.


def _read_bits(bits: Any) -> object:
    if type(bits).__name__ == "MT19937" and type(bits).__module__.startswith("numpy."):
        return ctypes.string_at(bits.ctypes.state_address, _MT19937_BYTES)  # Its `state` takes a hundred times as long.
    state = bits.state
    return state if type(bits).__name__ in ("PCG64", "PCG64DXSM") else pickle.dumps(state)  # The others' have arrays.


def _reseed_bits(bits: Any) -> None:
    fresh = type(bits)()
    bits.__setstate__(fresh.__reduce__()[2])  # With the seed sequence, from which it spawns.


class _Kind(NamedTuple):
    read: Callable[[Any], object]  # Gives something else after each draw.
    reseed: Callable[[Any], object]


# A np.random.Generator keeps all its state in a bit generator, and a RandomState all but one spare normal number.
KINDS = {
    ("random", "Random"): _Kind(lambda generator: generator.getstate(), lambda generator: generator.seed()),
    ("numpy.random.bit_generator", "BitGenerator"): _Kind(_read_bits, _reseed_bits),
    ("numpy.random.mtrand", "RandomState"): _Kind(
        lambda generator: generator.get_state(legacy=False)["has_gauss"],
        lambda generator: generator.set_state(generator.get_state(legacy=False) | {"has_gauss": 0}),
    ),
    ("numpy.random.bit_generator", "SeedSequence"): _Kind(
        lambda seeds: seeds.n_children_spawned,
        lambda seeds: None,  # It is a seed, from which workers may have to make the same generators.
    ),
    _TORCH: _Kind(lambda generator: bytes(generator.get_state().numpy()), lambda generator: generator.seed()),
}
_Name = tuple[str, str]


def _loaded_kinds() -> list[tuple[type, _Kind]]:
    return [(cls, kind) for (at, name), kind in KINDS.items() if (cls := getattr(sys.modules.get(at), name, None))]


def reduce_generator(name: _Name, generator: Any, packing: PackState) -> Any:
    if name[0] == "random" and isinstance(generator, sys.modules["random"].SystemRandom):
        return type(generator), ()  # It has no state.
    if name == _TORCH and generator is sys.modules["torch"].default_generator:
        return getattr, (sys.modules["torch"], "default_generator")
    if packing.reply:
        return NotImplemented
    make, arguments, state = (*generator.__reduce_ex__(5), None)[:3]
    if name[1] == "RandomState" and not KINDS[name].read(generator):
        return make, arguments, state
    permit = _permit(generator, KINDS[name].read(generator)) if packing.mode is Mode.ONCE else None
    return make, arguments, (state, name, permit), None, None, _guard


def _guard(generator: Any, contents: tuple[Any, _Name, _Permit | None]) -> None:
    state, name, permit = contents
    if state is not None:
        generator.__setstate__(state)
    guards.current.guards.append(_CopyGuard(generator, name, permit))


class _CopyGuard(guards.Comparison):
    def __init__(self, generator: Any, name: _Name, permit: _Permit | None) -> None:
        self._name, self._permit = type(generator).__name__, permit
        error = functools.partial(_repeat_error, self._name, _ALL_JOBS)
        super().__init__(functools.partial(KINDS[name].read, generator), error)

    def judge(self, outcome: Any) -> Any:
        if self._permit is None or self in guards.standing:
            return super().judge(outcome)
        return _checked(outcome, Step(_redeem, (self._permit, self._name)))

    def after_setup(self) -> None:
        """Set-up may draw, as it does once on threads."""
        self.reset()


def _repeat_error(name: str, who: str) -> Exception:
    return SerializationError(
        f"The job drew from its copy of a random generator ({name}), but {who} gets the same copy, and so the same "
        "numbers. Draw from aiopool.rng() in the job, with seed= on a many-item call to make that reproducible."
    )


class _CachedGuard(guards.Guard):
    """Guards a generator that a cache has made here, in every job, until nothing else refers to the generator."""

    def __init__(self, generator: Any, kind: _Kind, cache: object, maker: str) -> None:
        self.generator, self._kind = generator, kind
        state = pickle.dumps(generator.__reduce_ex__(5)[1:])
        start = cache, zlib.crc32(state), zlib.adler32(state)
        self._claim = Step(_claim, (start, modules.new_token(), type(generator).__name__, maker))
        self._seen = kind.read(generator)

    def changed(self) -> bool:
        if self._kind.read(self.generator) != self._seen:
            return True
        if _references(self) <= _UNUSED and _made.pop(id(self.generator), None) is self:
            guards.standing.remove(self)
        return False

    def reset(self) -> None:
        self._seen = self._kind.read(self.generator)

    def judge(self, outcome: Any) -> Any:
        return _checked(outcome, self._claim)


_made: dict[int, _CachedGuard] = {}  # By the id of the generator.


def guard_made(value: object, cache: object, maker: str) -> None:
    """Guard the generators in what a cached function has just returned. ``cache`` is the same in every worker."""
    kinds, values = _loaded_kinds(), [value]
    for item in values:  # It grows as we go.
        cls = type(item)
        is_globals = type(item) is dict and ("__spec__" in item or "__builtins__" in item)
        if is_globals or issubclass(cls, type | ModuleType):
            continue  # What a module holds is not the cache's.
        for base, kind in kinds:
            if issubclass(cls, base) and id(item) not in _made:
                with contextlib.suppress(Exception):  # A SystemRandom has no state.
                    guards.standing.append(_made.setdefault(id(item), _CachedGuard(item, kind, cache, maker)))
                    guards.on_new()
        if room := _MOST_INSPECTED - len(values):
            values += [part for part in gc.get_referents(item)[:room] if id(type(part)) not in functions.LEAVES]


class Drawn(NamedTuple):
    """The outcome of a job that has drawn. Unpickling it gives the outcome, unless one of the checks raises."""

    outcome: Any
    checks: list[Step]

    def __reduce__(self) -> Any:
        return operator.getitem, (tuple(self), 0)


def _checked(outcome: Any, check: Step) -> Drawn:
    drawn = outcome if type(outcome) is Drawn else Drawn(outcome, [])
    drawn.checks.append(check)
    return drawn


def failed(outcome: Any) -> bool:
    return type(outcome.outcome if type(outcome) is Drawn else outcome) is Raised


# The caller's side


class _Sent:
    def __init__(self, generator: Any) -> None:
        self.generator = generator  # numpy's allow no weak reference.
        self.state: object = None
        self.serial = -1
        self.used: deque[int] = deque(maxlen=_REMEMBERED)


def _references(holder: _Sent | _CachedGuard) -> int:
    return sys.getrefcount(holder.generator)


_UNUSED = _references(_Sent(object()))  # The count of a generator that only its holder refers to.
_lock = _locks.new()
_claims: dict[object, object] = {}  # Under the lock. For each state in which a cached generator began, which one.
_sent: dict[int, _Sent] = {}  # Under the lock. By id.
_serials = itertools.count()
_prune_at = 64  # Under the lock.


def _permit(generator: Any, state: object) -> _Permit:
    global _prune_at
    with _lock:
        if len(_sent) >= _prune_at:
            for key in [key for key, sent in _sent.items() if _references(sent) <= _UNUSED]:
                del _sent[key]
            _prune_at = 2 * len(_sent) + 64
        sent = _sent.get(id(generator)) or _sent.setdefault(id(generator), _Sent(generator))
        if sent.state != state:
            sent.state, sent.serial = state, next(_serials)
        return id(generator), sent.serial


def _redeem(permit: _Permit, name: str) -> None:
    key, serial = permit
    with _lock:
        if (sent := _sent.get(key)) is not None:
            if serial in sent.used:
                raise _repeat_error(name, "the caller has not advanced it since another job drew, so each of them")
            sent.used.append(serial)


def _claim(start: object, claimant: object, name: str, maker: str) -> None:
    with _lock:
        holder = _claims[start] = _claims.pop(start, claimant)  # The one that was used last comes last.
        if len(_claims) > _MOST_CLAIMS:
            del _claims[next(iter(_claims))]
    if holder != claimant:
        raise _repeat_error(name, f"each worker that calls the cached function {maker}")


# A worker's own


# By module: how to read, set and reseed the generator behind its functions.
_GLOBALS: dict[str, tuple[str, dict[str, Any], str, str]] = {
    "random": ("getstate", {}, "setstate", "seed"),
    "numpy.random": ("get_state", {"legacy": False}, "set_state", "seed"),
    "torch": ("get_rng_state", {}, "set_rng_state", "default_generator.seed"),
}
_idle_states: dict[str, Any] = {}  # The states that are not in use.


def _global_generators() -> Iterator[tuple[str, Callable[[], Any], Callable[[Any], object], Callable[[], object]]]:
    for name, (read, options, *others) in _GLOBALS.items():
        methods = [modules.attribute(sys.modules.get(name), method) for method in (read, *others)]
        if all(methods):
            yield name, functools.partial(methods[0], **options), methods[1], methods[2]


def reseed_globals() -> None:
    for *_, reseed in _global_generators():
        reseed()


def swap_globals() -> None:
    """Change between the states that jobs draw from and those that imports do.

    A module that seeds a global generator does so alike in every worker. Later imports may rely on that, but jobs
    would repeat each other's numbers.
    """
    for name, read, restore, reseed in _global_generators():
        other, _idle_states[name] = _idle_states.get(name), read()
        with contextlib.suppress(ValueError):  # numpy has been given another kind of bit generator since.
            reseed() if other is None else restore(other)


def find_all() -> list[Callable[[], object]]:
    """Return a call that reseeds it for every generator in this process that is not frozen out of the collector."""
    kinds, objects = _loaded_kinds(), gc.get_objects()
    level = objects if "torch" in sys.modules else []
    while level:  # The collector tracks neither torch's generators nor containers that hold nothing else.
        level = [value for value in gc.get_referents(*level) if not gc.is_tracked(value)]
        objects = objects + level
    types = {id(cls): cls for cls in map(type, objects)}
    chosen = {key: kind for key, cls in types.items() for base, kind in kinds if issubclass(cls, base)}
    found = {id(value): value for value in objects if id(type(value)) in chosen}
    return [functools.partial(_reseed, chosen[id(type(value))], value) for value in found.values()]


def _reseed(kind: _Kind, generator: Any) -> None:
    with contextlib.suppress(Exception):  # A subclass may insist on a seed, and is then the user's to look after.
        kind.reseed(generator)
