"""How functions travel: by name where a worker can import them, else as code with copies of what they name."""

from __future__ import annotations

import builtins
import dis
import functools
import marshal
import pickle
import sys
from collections.abc import Callable, Iterator
from types import CellType, CodeType, FunctionType, ModuleType
from typing import Any, NamedTuple

from . import followups, hints, introspection, modules, script_globals
from .pack_state import PackState

_SCOPE_KEYS = ("__name__", "__package__", "__file__")
_SEES_ALL_GLOBALS = frozenset({"globals", "eval", "exec"})
_FINDS_MODULES = frozenset({"modules", "import_module", "__import__"})
_LOADS = frozenset({"LOAD_GLOBAL", "LOAD_NAME", "LOAD_FROM_DICT_OR_GLOBALS", "DELETE_GLOBAL"})
LEAVES = frozenset(map(id, (type(None), bool, int, float, complex, str, bytes)))  # Types that hold no objects.
CACHE_WRAPPER = type(functools.cache(len))  # The class has no public name.
_DISPATCHER = functools.singledispatch(len).__code__  # type: ignore[attr-defined]
_INLINE = "="  # Starts an address that holds the whole function.


class Code(NamedTuple):
    """What never changes about a function."""

    data: bytes
    reads: tuple[str, ...]  # Global names.
    writes: frozenset[str]
    deletes: frozenset[str]
    attributes: frozenset[str]  # Every name that it mentions, attributes included.
    imports: frozenset[str]  # The modules of its own import statements, with a dot for each relative level.
    foreign: bool  # It needs more of its globals than the builtins.
    dynamic: bool  # It can reach globals without naming them.
    introspects: frozenset[str]  # What it mentions of `introspection.WORDS`.
    patched: bool  # It has constants that no compiler makes. They are not in `data`, and travel on every call.


_codes: dict[int, tuple[CodeType, Code]] = {}  # By id, as hashing a code object is slow.


def nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from nested(constant)


def examine(code: CodeType) -> Code:
    entry = _codes.get(id(code))
    if entry is None:
        steps = [step for inner in nested(code) for step in dis.get_instructions(inner)]
        reads = dict.fromkeys(step.argval for step in steps if step.opname in _LOADS)
        writes = frozenset(step.argval for step in steps if step.opname in ("STORE_GLOBAL", "DELETE_GLOBAL"))
        deletes = frozenset(step.argval for step in steps if step.opname == "DELETE_GLOBAL")
        attributes = frozenset(name for inner in nested(code) for name in inner.co_names)
        imports = frozenset(_imports(steps))
        constants = [step.argval for step in steps if step.opname == "LOAD_CONST"]
        names_main = "__name__" in reads or any(type(value) is str and value == "__main__" for value in constants)
        finds_main = "__main__" in imports or (names_main and not _FINDS_MODULES.isdisjoint(attributes))
        if dynamic := finds_main or not _SEES_ALL_GLOBALS.isdisjoint(reads):
            reads |= dict.fromkeys(_names_in_strings(code, constants, evaluated="eval" in reads or "exec" in reads))
            reads |= dict.fromkeys(name for name in attributes if finds_main and not name.startswith("__"))
        foreign = bool(writes or dynamic or reads.keys() - vars(builtins).keys())
        patched = not _is_literal(code)
        data = marshal.dumps(_with_constants(code, None) if patched else code)
        traits = foreign, dynamic, attributes & introspection.WORDS, patched
        facts = Code(data, tuple(reads), writes, deletes, attributes, imports, *traits)
        entry = modules.remember(_codes, id(code), (code, facts))
    return entry[1]


def _names_in_strings(code: CodeType, constants: list[Any], evaluated: bool) -> Iterator[str]:
    """Yield the globals that ``globals()["name"]`` or ``eval("name + 1")`` may stand for."""
    for constant in constants:
        for text in constant if type(constant) in (tuple, frozenset) else (constant,):
            if type(text) is str and evaluated:
                own = (*code.co_varnames, "__builtins__")
                yield from (name for name in introspection.IDENTIFIER.findall(text) if name not in own)
            elif type(text) is str and text.isidentifier() and text != "__builtins__":
                yield text


def _is_literal(value: Any) -> bool:
    """Marshal refuses other constants or, if they have a buffer, turns them into bytes."""
    kind = type(value)
    if kind is CodeType or kind is tuple or kind is frozenset:
        return all(map(_is_literal, value.co_consts if kind is CodeType else value))
    return id(kind) in LEAVES or value is ... or (kind is slice and sys.hexversion >= 0x030E0000)


def _constants(code: CodeType) -> list[Any]:
    return [_constants(value) if type(value) is CodeType else value for value in code.co_consts]


def _with_constants(code: CodeType, constants: list[Any] | None) -> CodeType:
    pairs = zip(code.co_consts, constants or [None] * len(code.co_consts), strict=True)
    values = [_with_constants(old, new) if type(old) is CodeType else new for old, new in pairs]
    return code.replace(co_consts=tuple(values))


def _imports(steps: list[dis.Instruction]) -> Iterator[str]:
    steps = [step for step in steps if step.opname != "EXTENDED_ARG"]
    for level, step in zip(steps, steps[2:], strict=False):
        if step.opname == "IMPORT_NAME":
            yield "." * level.argval + step.argval


# By name

_addresses: dict[FunctionType, str] = {}


def address_of(fn: FunctionType) -> str | None:
    """Return the name under which a worker can import a function, if there is one."""
    if fn.__module__ == "__main__":
        return None
    address = _addresses.get(fn)
    if address is None and "<" not in fn.__qualname__ and modules.importable(fn.__module__):
        found = modules.attribute(sys.modules[fn.__module__], fn.__qualname__)
        for layers in range(8):  # Decorators such as `offload` put their wrapper under the function's name.
            if found is fn:
                return modules.remember(_addresses, fn, f"{fn.__module__}:{fn.__qualname__}{'.__wrapped__' * layers}")
            found = getattr(found, "__wrapped__", None)
    return address


def address_for_job(fn: FunctionType) -> str | None:
    """Like `address_of`, but a function that carries no values gets an address too, which holds its code."""
    if (address := address_of(fn)) is not None or fn.__closure__ or _extras(fn):
        return address
    form = _form(fn)
    return form.address if form.module or not _names_globals(fn, form.code) else None


@functools.lru_cache(modules.CACHE_SIZE)
def at_address(address: str) -> Any:
    if address.startswith(_INLINE):
        return _make(address[1:].encode("latin-1"))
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


class _Form(NamedTuple):
    """What the closures of one ``def`` or ``lambda`` have in common."""

    key: tuple[Any, ...]
    code: Code
    module: str | None  # The module whose globals it uses in a worker, if those are not copied.
    data: bytes
    address: str | None  # None if more than `data` has to travel.


_forms: dict[int, _Form] = {}  # By the id of the code, which the key keeps alive.
modules.on_forget += _addresses.clear, _forms.clear


def _form(fn: FunctionType) -> _Form:
    key = fn.__code__, id(fn.__globals__), fn.__name__, fn.__qualname__, fn.__module__, fn.__doc__
    form = _forms.get(id(key[0]))
    if form is None or form.key != key:
        code, scope = examine(fn.__code__), fn.__globals__
        module = scope["__name__"] if _names_globals(fn, code) and uses_own_module(fn) else None
        blank = {name: scope.get(name) for name in _SCOPE_KEYS}
        data = pickle.dumps((code.data, module, blank, key[2:]))
        address = None if code.patched or code.introspects else _INLINE + data.decode("latin-1")
        form = modules.remember(_forms, id(key[0]), _Form(key, code, module, data, address))
    return form


def _names_globals(fn: FunctionType, code: Code) -> bool:
    return code.foreign or not fn.__globals__.keys().isdisjoint(code.reads)


def _extras(fn: FunctionType) -> tuple[Any, ...] | None:
    if fn.__defaults__ or fn.__kwdefaults__ or fn.__dict__:
        return fn.__defaults__, fn.__kwdefaults__, fn.__dict__
    return None


def reduce_function(fn: FunctionType, packing: PackState) -> Any:
    if fn is _make:  # Every copied function is rebuilt by it.
        return NotImplemented
    if (address := address_of(fn)) is not None:
        # Pickle must write our own rebuilding functions by itself, or it would never get started.
        return NotImplemented if address.startswith("aiopool._pickling") else (at_address, (address,))
    if fn.__code__ is _DISPATCHER:  # Its closure holds weak references.
        return functools.singledispatch, (vars(fn)["__wrapped__"],), dict(vars(fn)["registry"]), None, None, _register
    form, memo, extras = _form(fn), packing.memo, _extras(fn)
    scope = cells = values = contents = others = None
    carried: list[Any] = []
    # Functions with the same globals get one dict, and closures one list for each cell, so their copies share them too.
    if form.module is None and _names_globals(fn, form.code):
        names = fn.__globals__
        scope = memo.setdefault(id(names), {})
        values = {}
        for name in form.code.reads:  # Before Python 3.12, a comprehension costs a call.
            if name in names:
                values[name] = names[name]
        if packing.amend is not None:
            packing.amend(str(names.get("__name__")), values)
        carried += values.values()
        if form.code.dynamic:
            others = script_globals.other_globals(names, form.code.reads)
    if fn.__closure__:
        cells = [memo.setdefault(id(cell), []) for cell in fn.__closure__]
        contents = cell_values(fn)
        carried += contents.values()
    flat = LEAVES.issuperset(map(id, map(type, carried)))  # By id, as a metaclass can make a class unhashable.
    submodules = None
    if not flat and (packages := [value.__name__ for value in carried if type(value) is ModuleType]):
        submodules = [name for package in packages for name in _submodules(package, form.code.attributes)]
    constants = _constants(fn.__code__) if form.code.patched else None
    if form.code.introspects:
        followups.copied(packing).mentions |= form.code.introspects
    state = values, contents, submodules, extras, others, constants
    annotations = hints.pack_annotations(fn, packing)
    if extras is None and constants is None and flat:
        return _make, (form.data, scope, cells, annotations, state)
    # In two steps, as it may refer to itself.
    return _make, (form.data, scope, cells, annotations), state, None, None, _fill


def _register(dispatcher: Any, registry: dict[type, Any]) -> None:
    for cls, implementation in registry.items():
        dispatcher.register(cls, implementation)


def cell_values(fn: FunctionType) -> dict[int, Any]:
    """Return the values of a function's closure variables, by position."""
    values = {}
    for position, cell in enumerate(fn.__closure__ or ()):
        try:
            values[position] = cell.cell_contents
        except ValueError:  # Not assigned yet.
            pass
    return values


def bound_values(fn: FunctionType) -> list[Any]:
    """Return a function's defaults and the values of its closure variables."""
    return [*(fn.__defaults__ or ()), *(fn.__kwdefaults__ or {}).values(), *cell_values(fn).values()]


def _submodules(package: str, attributes: frozenset[str]) -> Iterator[str]:
    """Yield what ``import a.b`` made available to code that says ``a.b``."""
    for attribute in attributes:
        if (name := f"{package}.{attribute}") in sys.modules and modules.importable(name):
            yield name
            yield from _submodules(name, attributes)


# Set in a worker whose initializer has globals to keep. It sees each function that arrives with copied globals.
on_copy: Callable[[FunctionType], None] | None = None
new_builtins: Callable[[], object] = lambda: builtins  # noqa: E731 (the initializer gets others)


@functools.lru_cache(modules.CACHE_SIZE)
def _read_form(data: bytes) -> tuple[Any, ...]:
    code, *rest = pickle.loads(data)
    return marshal.loads(code), *rest


def _make(
    form: bytes,
    scope: dict[str, Any] | None = None,
    cells: list[list[CellType]] | None = None,
    annotations: bytes | None = None,
    state: Any = None,
) -> FunctionType:
    code, module, blank, labels = _read_form(form)
    if module is not None:
        scope = vars(modules.load(module))
    elif not scope:
        scope = {} if scope is None else scope
        scope.update(blank, __builtins__=new_builtins())
    closure = None
    if cells:
        for holder in cells:
            if not holder:
                holder.append(CellType())
        closure = tuple([holder[0] for holder in cells])
    fn = FunctionType(code, scope, None, None, closure)
    fn.__name__, fn.__qualname__, fn.__module__, fn.__doc__ = labels
    if annotations:
        fn.__annotations__ = dict(hints.read_annotations(annotations))
    if state is not None:
        _fill(fn, state)
    return fn


def _fill(fn: FunctionType, state: Any) -> None:
    values, contents, submodules, extras, others, constants = state
    if constants:
        fn.__code__ = _with_constants(fn.__code__, constants)
    if others is not None:
        script_globals.add_other_globals(fn.__globals__, others)
    if extras:
        fn.__defaults__, fn.__kwdefaults__, fn.__dict__ = extras
    if contents:
        for position, value in contents.items():
            fn.__closure__[position].cell_contents = value  # type: ignore[index]
    for name in submodules or ():
        modules.load(name)
    if values is not None:
        fn.__globals__.update(values)
        if on_copy is not None:
            on_copy(fn)
