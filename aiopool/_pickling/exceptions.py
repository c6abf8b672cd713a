"""How exceptions travel: with their attributes, chain, notes and traceback, and without calling ``__init__``."""

from __future__ import annotations

import contextlib
import copyreg
import functools
import pickle
import traceback
from collections.abc import Callable
from types import FrameType, FunctionType, TracebackType
from typing import Any, NamedTuple

from .._errors import JobError, describe
from .pack_state import TooHeavy

# Attributes that live in C and that the built-in reducers leave out.
_HIDDEN = {
    OSError: ("errno", "strerror", "filename", "filename2"),
    SyntaxError: ("msg", "filename", "lineno", "offset", "text", "end_lineno", "end_offset"),
    AttributeError: ("name",),
    NameError: ("name",),
}


class Raised:
    """Marks an exception as something that was raised, not returned. It always survives the trip."""

    __slots__ = ("error",)

    def __init__(self, error: BaseException) -> None:
        self.error = error


def unwrap(outcome: Any) -> Any:
    """Return a result, or raise what was `Raised`."""
    if type(outcome) is Raised:
        raise outcome.error
    return outcome


class _Link(NamedTuple):
    """One exception of a chain or group. Each is pickled by itself, so that a bad one spoils no other."""

    data: bytes | str  # The pickle, or why there is none.
    text: str
    frames: list[tuple[str, str, int]]
    notes: list[str]
    cause: int | None
    context: int | None
    suppress_context: bool
    members: list[int] | None
    attributes: bytes | str | None  # For a class with a reducer of its own, which seldom knows of those added later.
    args: bytes | str | None  # Likewise, and for a subclass of a group. Rebuilding those calls for other arguments.


def _builtin_base(cls: type[BaseException]) -> Any:
    """Return the built-in class whose reducer ``cls`` inherits, or ``None`` if it has its own."""
    base: Any = next(kind for kind in cls.__mro__ if kind.__module__ == "builtins" and issubclass(kind, BaseException))
    if cls in copyreg.dispatch_table:
        return None
    return base if cls.__reduce__ is base.__reduce__ and cls.__reduce_ex__ is base.__reduce_ex__ else None


def reduce_exception(error: BaseException, packing: object) -> Any:
    cls = type(error)
    if (base := _builtin_base(cls)) is None:
        return NotImplemented
    _, arguments, *extra = base.__reduce__(error)
    if cls.__getstate__ is not base.__getstate__:
        return _make, (cls, base, arguments), error.__getstate__()
    state = dict(extra[0] or {}) if extra else {}
    if isinstance(own := object.__getstate__(error), tuple):
        state.update(own[1])  # Its __slots__.
    for kind, names in _HIDDEN.items():
        if isinstance(error, kind):
            state.update({name: value for name in names if (value := getattr(error, name)) is not None})
    if cls is base and not state and arguments is error.args:  # Pickle's own way loses nothing, and is quicker.
        return NotImplemented
    return _make, (cls, base, arguments), {**state, "args": error.args}, None, None, _fill


def _make(cls: type[BaseException], base: Any, arguments: tuple[Any, ...]) -> BaseException:
    error: BaseException = base.__new__(cls, *arguments)
    base.__init__(error, *arguments)
    return error


def _fill(error: BaseException, state: dict[str, Any]) -> None:
    for name, value in state.items():
        try:
            object.__setattr__(error, name, value)
        except AttributeError:  # A read-only property hides it.
            vars(error)[name] = value


def reduce_raised(raised: Raised, dumps: Callable[[object], bytes]) -> Any:
    errors = [raised.error]
    positions = {id(raised.error): 0}

    def position(error: BaseException) -> int:
        if id(error) not in positions:
            positions[id(error)] = len(errors)
            errors.append(error)
        return positions[id(error)]

    links = []
    for error in errors:  # It grows as we go.
        subject: object = error
        members = None
        if isinstance(error, BaseExceptionGroup):
            members = [position(member) for member in error.exceptions]
            subject = type(error), error.message, vars(error)
        own_reducer = _builtin_base(type(error)) is None  # It may exist just to leave out what will not pickle.
        attributes = _attempt(dumps, vars(error)) if own_reducer and vars(error) else None
        data = _attempt(dumps, subject)
        own_args = own_reducer or (members and type(error).__module__ != "builtins")
        args = _attempt(dumps, error.args) if own_args else None
        steps = traceback.walk_tb(error.__traceback__)
        frames = [(frame.f_code.co_filename, frame.f_code.co_name, line or 0) for frame, line in steps]
        notes = [note for note in vars(error).get("__notes__") or () if isinstance(note, str)]
        cause, context = (None if other is None else position(other) for other in (error.__cause__, error.__context__))
        chain = cause, context, error.__suppress_context__
        links.append((data, describe(error), frames, notes, *chain, members, attributes, args))
    return _restore, (links,)


def _attempt(dumps: Callable[[object], bytes], value: object) -> bytes | str:
    """Return a pickle, or why there is none."""
    try:
        return dumps(value)
    except TooHeavy:
        raise
    except BaseException as problem:
        return describe(problem)


def _restore(fields: list[Any]) -> Raised:
    links = [_Link(*link) for link in fields]
    errors: dict[int, BaseException] = {}

    def build(position: int) -> BaseException:
        if position not in errors:
            link = links[position]
            errors[position] = _rebuild(link, None if link.members is None else [*map(build, link.members)])
        return errors[position]

    for position, link in enumerate(links):
        cause, context = (None if other is None else build(other) for other in (link.cause, link.context))
        chain = {"__cause__": cause, "__context__": context, "__suppress_context__": link.suppress_context}
        _fill(build(position), {**chain, "__traceback__": _traceback(link.frames)})
        if link.notes:
            _fill(errors[position], {"__notes__": link.notes})
    raised = Raised(errors[0])
    errors.clear()  # `build` refers to itself, and would keep them until the next collection.
    return raised


def _rebuild(link: _Link, members: list[BaseException] | None) -> BaseException:
    reason = link.data
    if isinstance(link.data, bytes):
        try:
            error = pickle.loads(link.data)
            if members is not None:
                cls, message, attributes = error
                error = _make(cls, BaseExceptionGroup, (message, members))
                _fill(error, attributes)
            if isinstance(error, BaseException):
                if isinstance(link.attributes, bytes):
                    with contextlib.suppress(Exception):
                        vars(error).update(pickle.loads(link.attributes) | vars(error))
                if isinstance(link.args, bytes):
                    with contextlib.suppress(Exception):
                        error.args = pickle.loads(link.args)
                return error
            reason = f"it came back as a {type(error).__qualname__}"
        except BaseException as problem:
            reason = describe(problem)
    return JobError(f"The job raised {link.text} (which could not be rebuilt here: {reason!s})")


def _traceback(frames: list[tuple[str, str, int]]) -> TracebackType | None:
    """Return a real traceback through the worker's files and lines, which every tool knows how to show."""
    result = None
    for file, name, line in reversed(frames):
        # Instruction 0 has a line and no columns. With -1, IPython would search for the instruction for ever.
        result = TracebackType(result, _frame(file, name, line), 0, line)
    return result


def _blank() -> Any:
    yield


@functools.lru_cache(1024)
def _frame(file: str, name: str, line: int) -> FrameType:
    # The frame of a generator that never ran has no caller, so it keeps nothing alive.
    code = _blank.__code__.replace(co_filename=file, co_name=name, co_qualname=name, co_firstlineno=line)
    frame: FrameType = FunctionType(code, {})().gi_frame
    return frame
