"""Serves copied code that reaches its globals without naming them: through ``globals()``, ``eval`` or ``__main__``."""

from __future__ import annotations

import dis
import sys
import weakref
from types import FrameType, ModuleType
from typing import Any, NoReturn

from . import modules

_NOT_READS = ("STORE_", "DELETE_", "CONTAINS_OP")  # Instructions that look a name up without needing its value.


class _LeftOut:
    """Stands for a global that did not travel, where code iterates over the globals. Any use of it is an error."""

    def __init__(self, name: str) -> None:
        object.__setattr__(self, "name", name)

    def _refuse(self, *args: object, **kwargs: object) -> NoReturn:
        raise NameError(
            f"the global {object.__getattribute__(self, 'name')!r} was not sent to the worker, as the job reaches it "
            "only through globals(), eval or __main__. Name it in the function, or pass it as an argument"
        )


_BINARY = "add sub mul matmul truediv floordiv mod divmod pow lshift rshift and or xor"
_OTHERS = (
    "getattribute setattr call repr str format bool hash eq ne lt le gt ge len iter next contains getitem setitem "
    "delitem int float index round neg pos abs invert enter exit await fspath instancecheck subclasscheck"
)
for _name in (*_OTHERS.split(), *(side + name for name in _BINARY.split() for side in ("", "r"))):
    setattr(_LeftOut, f"__{_name}__", _LeftOut._refuse)


class _LeftOutName(str):
    """The key of a `_LeftOut`. A dict compares keys to look one up, so the error comes before ``is`` or ``type()``."""

    scope: dict[str, Any]
    __hash__ = str.__hash__

    def __eq__(self, other: object) -> bool:
        if (equal := str.__eq__(self, other)) is True and type(value := self.scope.get(self)) is _LeftOut:
            frame: Any = modules.calling_frame()
            ours = str(frame.f_globals.get("__name__")).startswith("aiopool.")
            if not ours and not dis.opname[frame.f_code.co_code[frame.f_lasti]].startswith(_NOT_READS):
                _LeftOut._refuse(value)
        return equal

    def __reduce__(self) -> Any:
        return str, (str(self),)


def is_missing(scope: dict[str, Any], name: str) -> bool:
    return name not in scope or type(scope[name]) is _LeftOut


def other_globals(scope: dict[str, Any], sent: tuple[str, ...]) -> dict[str, tuple[Any, ...]]:
    """Return the rest of the names in a scope. One that stands for ``None`` or a bool comes with its value."""
    return {
        name: (value,) if value is None or type(value) is bool else ()
        for name, value in scope.copy().items()
        if isinstance(name, str) and not name.startswith("__") and name not in sent
    }


def add_other_globals(scope: dict[str, Any], others: dict[str, tuple[Any, ...]]) -> None:
    for name, constant in others.items():
        if constant:
            scope.setdefault(name, constant[0])
        elif name not in scope:
            key = _LeftOutName(name)
            key.scope, scope[key] = scope, _LeftOut(name)
    _take_over_main()


_published: weakref.WeakValueDictionary[str, type] = weakref.WeakValueDictionary()


def _script_scope(frame: FrameType | None) -> dict[str, Any]:
    """Return a frame's globals if they are a copy of the script's, and otherwise an empty dict."""
    scope = {} if frame is None else frame.f_globals
    return scope if scope.get("__name__") == "__main__" and scope is not modules.namespace("__main__") else {}


class _Main(ModuleType):
    """A worker's ``__main__``. The script's functions see their own globals in it, and all code the copied classes.

    It keeps no class alive until someone asks for its whole ``__dict__``.
    """

    def __getattribute__(self, name: str) -> Any:
        own, cls = _script_scope(modules.calling_frame()), _published.get(name)
        if name == "__dict__":
            if not own:
                (own := modules.namespace("__main__")).update(_published)
            return own
        if not is_missing(own, name):
            return own[name]
        if cls is not None:
            return cls
        if name in own:
            _LeftOut._refuse(own[name])
        if own and not name.startswith("__"):
            raise AttributeError(name)  # The script does not see what the fork server has imported.
        return super().__getattribute__(name)

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(f"the worker's __main__ has only what calls brought, and no {name!r}")

    def __setattr__(self, name: str, value: object) -> None:
        (_script_scope(modules.calling_frame()) or modules.namespace("__main__"))[name] = value


def _take_over_main() -> None:
    """An executor's ``__main__`` is the user's, and stays so."""
    if modules.in_worker() and type(main := sys.modules["__main__"]) is ModuleType:
        main.__class__ = _Main


def publish(cls: type) -> None:
    """Let pickle and ``get_type_hints`` find a copied class."""
    name = cls.__qualname__
    if _published.get(name) is not cls and cls.__module__ == "__main__" and name.isidentifier() and modules.in_worker():
        _take_over_main()
        modules.namespace("__main__").pop(name, None)
        _published[name] = cls
