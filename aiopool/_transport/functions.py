"""How functions travel: by name where a worker can import them, else as code with copies of what they name."""

from __future__ import annotations

import builtins
import dis
import functools
import marshal
import sys
from collections.abc import Callable, Iterator
from types import CellType, CodeType, FunctionType, ModuleType
from typing import Any, NamedTuple

from . import modules
from .parcel import Parcel

_CACHE_SIZE = 4096
_SCOPE_KEYS = ("__name__", "__package__", "__file__")
_SEES_ALL_GLOBALS = frozenset({"globals", "eval", "exec"})


class Code(NamedTuple):
    """What never changes about a function."""

    data: bytes
    reads: tuple[str, ...]  # Global names.
    writes: frozenset[str]
    attributes: frozenset[str]  # Every name that it mentions, attributes included.


_codes: dict[int, tuple[CodeType, Code]] = {}  # By id, as hashing a code object is slow.


def _nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _nested(constant)


def examine(code: CodeType) -> Code:
    entry = _codes.get(id(code))
    if entry is None:
        steps = [step for inner in _nested(code) for step in dis.get_instructions(inner)]
        reads = dict.fromkeys(step.argval for step in steps if step.opname in ("LOAD_GLOBAL", "LOAD_NAME"))
        writes = frozenset(step.argval for step in steps if step.opname in ("STORE_GLOBAL", "DELETE_GLOBAL"))
        attributes = frozenset(name for inner in _nested(code) for name in inner.co_names)
        if len(_codes) >= _CACHE_SIZE:
            _codes.clear()
        entry = _codes[id(code)] = code, Code(marshal.dumps(code), tuple(reads), writes, attributes)
    return entry[1]


# By name

_addresses: dict[FunctionType, str] = {}


def address_of(fn: FunctionType) -> str | None:
    """Return the name under which a worker can import a function, if there is one."""
    address = _addresses.get(fn)
    if address is None and "<" not in fn.__qualname__ and modules.importable(fn.__module__):
        found = modules.attribute(sys.modules[fn.__module__], fn.__qualname__)
        for layers in range(8):  # Decorators such as `offload` put their wrapper under the function's name.
            if found is fn:
                if len(_addresses) >= _CACHE_SIZE:
                    _addresses.clear()
                address = _addresses[fn] = f"{fn.__module__}:{fn.__qualname__}{'.__wrapped__' * layers}"
                break
            found = getattr(found, "__wrapped__", None)
    return address


def forget_addresses() -> None:
    _addresses.clear()
    modules.forget_verdicts()


@functools.lru_cache(_CACHE_SIZE)
def at_address(address: str) -> Any:
    module, _, qualname = address.partition(":")
    found = modules.attribute(modules.load(module), qualname)
    if found is None:
        raise AttributeError(f"the worker imported {module}, but found no {qualname} in it")
    return found


# By value


def uses_own_module(fn: FunctionType) -> bool:
    """Return whether a worker will run this function with the globals of its own import of the module."""
    name = fn.__globals__.get("__name__")
    return modules.importable(name) and vars(sys.modules[name]) is fn.__globals__  # type: ignore[index]


def reduce_function(fn: FunctionType, parcel: Parcel) -> Any:
    if (address := address_of(fn)) is not None:
        # Pickle must write our own rebuilding functions by itself, or it would never get started.
        return NotImplemented if address.startswith("aiopool._transport") else (at_address, (address,))
    code, scope = examine(fn.__code__), fn.__globals__
    values: dict[str, Any] = {}
    target: str | dict[str, Any]
    if (code.writes or any(name in scope or _is_not_builtin(name) for name in code.reads)) and uses_own_module(fn):
        target = scope["__name__"]
    else:
        # Pickle's memo makes the functions of one scope share this dict, and closures share the lists below.
        target = parcel.memo.get(id(scope)) or {key: scope.get(key) for key in _SCOPE_KEYS}
        parcel.memo[id(scope)] = target
        values = {name: scope[name] for name in code.reads if name in scope}
    cells = [parcel.memo.setdefault(id(cell), []) for cell in fn.__closure__ or ()]
    contents = cell_values(fn)
    submodules = [
        name
        for value in (*values.values(), *contents.values())
        if type(value) is ModuleType
        for name in _submodules(value.__name__, code.attributes)
    ]
    labels = fn.__name__, fn.__qualname__, fn.__module__, fn.__doc__
    state = values, contents, submodules, fn.__defaults__, fn.__kwdefaults__, fn.__dict__, _annotations(fn)
    return _make, (code.data, target, cells, labels), state, None, None, _fill


def cell_values(fn: FunctionType) -> dict[int, Any]:
    """Return the values of a function's closure variables, by position."""
    values = {}
    for position, cell in enumerate(fn.__closure__ or ()):
        try:
            values[position] = cell.cell_contents
        except ValueError:  # Not assigned yet.
            pass
    return values


def _is_not_builtin(name: str) -> bool:
    return name in _SEES_ALL_GLOBALS or name not in vars(builtins)


def _annotations(fn: FunctionType) -> dict[str, Any]:
    """Return those that libraries such as pydantic and singledispatch may read, without dragging classes along."""
    try:
        return {name: kind for name, kind in fn.__annotations__.items() if _is_light(kind)}
    except NameError:  # From Python 3.14 they are evaluated here, and may name what only type checkers import.
        return {}


def _is_light(annotation: object) -> bool:
    return type(annotation) is str or (type(annotation) is type and annotation.__module__ == "builtins")


def _submodules(package: str, attributes: frozenset[str]) -> Iterator[str]:
    """Yield what ``import a.b`` made available to code that says ``a.b``."""
    for attribute in attributes:
        if (name := f"{package}.{attribute}") in sys.modules and modules.importable(name):
            yield name
            yield from _submodules(name, attributes)


# Set in a worker whose initializer has globals to keep. It sees each function that arrives with copied globals.
on_copy: Callable[[FunctionType], None] | None = None
_load_code: Callable[[bytes], CodeType] = functools.lru_cache(_CACHE_SIZE)(marshal.loads)


def _make(code: bytes, scope: str | dict[str, Any], cells: list[list[CellType]], labels: Any) -> FunctionType:
    if isinstance(scope, str):
        scope = vars(modules.load(scope))
    else:
        scope["__builtins__"] = builtins
    for holder in cells:
        if not holder:
            holder.append(CellType())
    fn = FunctionType(_load_code(code), scope, None, None, tuple([holder[0] for holder in cells]))
    fn.__name__, fn.__qualname__, fn.__module__, fn.__doc__ = labels
    return fn


def _fill(fn: FunctionType, state: Any) -> None:
    values, contents, submodules, fn.__defaults__, fn.__kwdefaults__, fn.__dict__, fn.__annotations__ = state
    scope = fn.__globals__
    scope.update(values)
    for position, value in contents.items():
        fn.__closure__[position].cell_contents = value  # type: ignore[index]
    for name in submodules:
        modules.load(name)
    if on_copy is not None and not uses_own_module(fn):
        on_copy(fn)


def reduce_cached(wrapper: Any, parcel: Parcel) -> Any:
    """Send an ``lru_cache`` function that cannot be imported as a new, empty cache."""
    if modules.importable(wrapper.__module__) and "<" not in wrapper.__qualname__:
        return NotImplemented
    return _make_cached, (wrapper.__wrapped__, wrapper.cache_parameters())


def _make_cached(fn: FunctionType, parameters: dict[str, Any]) -> Any:
    return functools.lru_cache(**parameters)(fn)
