"""Pickles once the parts of a class that cannot have changed since the last call, so that only the rest travels."""

from __future__ import annotations

import abc
import builtins
import enum
import functools
import io
import itertools
import operator
import sys
import typing
from collections.abc import Callable, Mapping
from types import BuiltinFunctionType, FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

import cloudpickle

from . import copies, enums, functions, hints, markers, modules, stateful

_reduce = cloudpickle.Pickler(io.BytesIO()).reducer_override

_METHODS = FunctionType, BuiltinFunctionType, staticmethod, classmethod, property
_ATOMS = type(None), bool, int, float, str, bytes
_ABC_STATE = "_abc_impl"
# What Python and the libraries that build classes note about one, and never change in place.
_METADATA = ("__dataclass_", "__pydantic_", "__attrs_", "__annotations", "__orig_bases__", "__slot", _ABC_STATE)
_KNOWN_BY_NAME = functions.CACHE_WRAPPER, *hints.KINDS, *hints.PARTS  # Only our own pickler can send them by value.
_ABSENT = object()
_code_of = operator.attrgetter("__code__")
_absences = itertools.repeat(_ABSENT)

_Refer = Callable[[type], Any]  # Reduces a class that the receiver already has.
_Pin = tuple[Mapping[str, Any], str, object]  # A namespace, a name, and what that name stood for.
_Pins = tuple[Mapping[str, Any], tuple[str, ...], tuple[object, ...]]  # The same for several names.


def reduce_by_value(cls: type) -> Any:
    """Reduce a class as cloudpickle does, but keep its slots. Without them its instances would pickle differently."""
    reduced = _reduce(cls)
    if reduced is NotImplemented or len(reduced) == 2:
        return reduced
    if issubclass(cls, enum.Enum):
        return enums.reduce_by_value(cls, reduced)
    make, (meta, name, bases, namespace, *rest), (attributes, _) = reduced[:3]
    namespace["__qualname__"] = cls.__qualname__
    if typing.is_typeddict(cls):  # It lists dict among its bases, which its own metaclass refuses.
        reduced = make, (meta, name, tuple(base for base in bases if base is not dict), namespace, *rest), *reduced[2:]
    if "__annotations__" not in attributes and (annotations := hints.lazy_annotations(cls)):
        attributes["__annotations__"] = annotations
    if not issubclass(cls, tuple) and (slots := vars(cls).get("__slots__")) is not None:  # A named tuple sets its own.
        namespace["__slots__"] = slots
    return reduced


class Blueprint(NamedTuple):
    """The pickled parts of a class, and what must stay as it is for them to be reused."""

    cls: type
    skeleton: bytes  # Makes the empty class.
    bases: tuple[object, ...]  # The user's classes and functions that `skeleton` names. They travel ahead of it.
    primer: bytes  # Its `copies.essentials`, to be set first, as `needs` may hold its instances.
    fixed: bytes  # The attributes that are pickled once.
    needs: tuple[object, ...]  # The same for `fixed`.
    live: tuple[str, ...]  # The attributes that travel on every call.
    names: tuple[str, ...]  # All attributes.
    pins: list[_Pins]
    methods: tuple[FunctionType, ...]
    codes: list[object]  # What `_code_of` gave for each of them.
    abc_token: object

    def is_current(self) -> bool:
        for namespace, names, values in self.pins:
            if not all(map(operator.is_, map(namespace.get, names, _absences), values)):
                return False
        if not all(map(operator.is_, map(_code_of, self.methods), self.codes)):
            return False
        return tuple(vars(self.cls)) == self.names and self.abc_token == abc.get_cache_token()


class _Changeable(Exception):
    """The value may be different by the next call."""


class _FixedPickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Pickles a value, and notes what has to stay as it is for the pickle to stay right."""

    def __init__(self, value: object, refer: _Refer) -> None:
        file = io.BytesIO()
        super().__init__(file, 5)
        self._refer = refer
        self.needs: dict[int, object] = {}
        self.pins: list[_Pin] = []
        self.methods: list[FunctionType] = []
        self.dump(value)
        self.data = file.getvalue()

    def reducer_override(self, obj: Any) -> Any:
        if isinstance(obj, type | FunctionType) and modules.has_name(obj):
            if not modules.is_library(obj.__module__):
                self.needs[id(obj)] = obj
            return NotImplemented
        reduced = super().reducer_override(obj)
        if isinstance(obj, type) and reduced is not NotImplemented and len(reduced) > 2:
            self.needs[id(obj)] = obj
            return self._refer(obj)
        if isinstance(obj, FunctionType):
            self._pin(obj)
            self.methods.append(obj)
        elif (singleton := markers.reduce_singleton(obj)) is not NotImplemented:
            return singleton
        elif _may_change(obj):
            raise _Changeable
        return reduced

    def _pin(self, fn: FunctionType) -> None:
        scope, code = fn.__globals__, functions.examine(fn.__code__)
        home = str(scope.get("__name__"))
        if home in sys.stdlib_module_names or home.startswith("namedtuple_"):
            return
        if code.dynamic or code.introspects or code.patched or getattr(fn, "__type_params__", None):
            raise _Changeable  # cloudpickle would lose what these need.
        held = functions.bound_values(fn)
        generated = fn.__code__.co_qualname.startswith("__create_fn__")  # By dataclasses.
        if not generated and not all(type(value) in _ATOMS or isinstance(value, type) for value in held):
            raise _Changeable
        own_cells = not generated and set(fn.__code__.co_freevars) - {"__class__"}
        if code.writes or own_cells or functions.uses_own_module(fn) or not all(map(modules.is_library, code.imports)):
            raise _Changeable
        if vars(fn).keys() - {"__isabstractmethod__", "__override__"}:
            raise _Changeable
        for name in code.reads:
            value = scope.get(name, _ABSENT)
            if not (name in vars(builtins) if value is _ABSENT else _is_constant(value)):
                raise _Changeable
            self.pins.append((scope, name, value))


def _may_change(value: Any) -> bool:
    """Return whether something that a class refers to may change, or may be compared by identity with a global."""
    kind = type(value)
    if stateful.reducer_for(kind) or (kind.__module__ != "dataclasses" and markers.is_marker_class(kind)):
        return True
    if kind is MethodType or kind is BuiltinFunctionType:
        return not (value.__self__ is None or isinstance(value.__self__, ModuleType | type))
    if kind in _KNOWN_BY_NAME:
        return kind in hints.PARTS or not modules.importable(value.__module__)
    if kind is functools.partial or hasattr(kind, "__array_interface__"):
        return True
    return not (issubclass(kind, type | enum.Enum) or modules.is_library(kind.__module__))


def _is_constant(value: object) -> bool:
    """Return whether a global is the same for as long as its name is not bound again."""
    if isinstance(value, ModuleType):
        return modules.is_library(value.__name__)
    return isinstance(value, type | BuiltinFunctionType) and isinstance(getattr(value, "__self__", sys), ModuleType)


def _may_be_fixed(cls: type, name: str, value: object) -> bool:
    if name == "__new__" and not issubclass(cls, tuple | enum.Enum):
        return False  # A singleton's needs the attribute that holds its instance, so it must not arrive ahead of that.
    if isinstance(value, _METHODS) or name.startswith(_METADATA):
        return True
    special = name.startswith("_") and name.endswith("_")
    return special and (type(value) in (*_ATOMS, tuple, frozenset) or issubclass(cls, enum.Enum))


def _make_blueprint(cls: type, refer: _Refer) -> Blueprint | None:
    reduced = reduce_by_value(cls)
    if reduced is NotImplemented or len(reduced) == 2:
        return None
    make, arguments, (attributes, slots), _, _, fill = reduced

    def is_fixed(value: object) -> bool:
        try:
            _FixedPickler(value, refer)
        except Exception:  # It travels on every call, where an error is reported.
            return False
        return True

    fixed = {name: value for name, value in attributes.items() if _may_be_fixed(cls, name, value) and is_fixed(value)}
    live = tuple(name for name in attributes if name not in fixed)
    if _ABC_STATE in live or not vars(cls).keys() >= set(live) or not is_fixed(arguments):
        return None
    skeleton = _FixedPickler((make, arguments), refer)
    body = _FixedPickler((fill, (fixed, slots), live), refer)
    own = vars(cls)
    scopes: dict[int, tuple[Mapping[str, Any], dict[str, object]]] = {}
    for scope, name, value in [*body.pins, *((own, name, own[name]) for name in own if name not in live)]:
        scopes.setdefault(id(scope), (scope, {}))[1][name] = value
    pins = [(scope, tuple(pinned), tuple(pinned.values())) for scope, pinned in scopes.values()]
    body.needs.pop(id(cls), None)
    bases, needs = tuple(skeleton.needs.values()), tuple(body.needs.values())
    essentials = copies.essentials(cls, fixed) if needs else {}
    early = {name: value for name, value in essentials.items() if _FixedPickler(value, refer).needs.keys() <= {id(cls)}}
    primer = _FixedPickler(early, refer).data if early else b""
    checks = tuple(own), pins, tuple(body.methods), list(map(_code_of, body.methods)), abc.get_cache_token()
    return Blueprint(cls, skeleton.data, bases, primer, body.data, needs, live, *checks)


_latest: dict[tuple[str, str], Blueprint] = {}  # By name, so that a class that is defined again replaces the old one.
modules.on_forget.append(_latest.clear)


def blueprint(cls: type, refer: _Refer) -> Blueprint | None:
    """Return how to send a class that a worker cannot import, or ``None`` if all of it has to travel."""
    key = cls.__module__, cls.__qualname__
    plan = _latest.get(key)
    if plan is not None and plan.cls is cls and plan.is_current():
        return plan
    # Only a class that its module keeps alive anyway: its blueprint would keep its arrays too.
    if modules.attribute(sys.modules.get(key[0]), key[1]) is not cls or (plan := _make_blueprint(cls, refer)) is None:
        return None
    _latest[key] = plan
    return plan
