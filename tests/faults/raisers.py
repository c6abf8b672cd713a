"""Exceptions that fight back, and jobs that raise them."""

import dataclasses
import errno
import json
import subprocess
import threading
import urllib.error


class KeywordOnly(Exception):
    def __init__(self, *, code):
        super().__init__(f"code {code}")
        self.code = code


class Reformats(Exception):
    def __init__(self, name):
        super().__init__(f"no such thing: {name}")


class Falsy(Exception):
    def __bool__(self):
        return False


class Slotted(Exception):
    __slots__ = ("detail",)

    def __init__(self, detail):
        self.detail = detail


@dataclasses.dataclass(frozen=True)
class Frozen(Exception):
    code: int


class OwnNew(Exception):
    def __new__(cls, *, code):
        return super().__new__(cls)

    def __init__(self, *, code):
        self.code = code


class DiskFull(OSError):
    def __init__(self, path):
        super().__init__(errno.ENOSPC, "disk full", path)


class Delegates(Exception):
    """Forwards unknown attributes, which recurses while it has none."""

    def __init__(self, inner):
        self.inner = inner

    def __getattr__(self, name):
        return getattr(self.inner, name)


class Mute(Exception):
    def __str__(self):
        raise RuntimeError("no text")


class Abort(BaseException):
    pass


class Locked(Exception):
    def __init__(self, text):
        super().__init__(text)
        self.lock = threading.Lock()


class ComesBackBroken(Exception):
    def __reduce__(self):
        return int, ("not a number",)


class ComesBackAsText(Exception):
    def __reduce__(self):
        return str, ("text",)


class DropsItsLock(Locked):
    def __getstate__(self):
        return {"kept": 1}


class Batch(ExceptionGroup):
    def __new__(cls, errors, code):
        group = super().__new__(cls, "batch", errors)
        group.code = code
        return group


def _with(error, **attributes):
    for name, value in attributes.items():
        setattr(error, name, value)
    return error


# How to make each, and the attributes that must survive.
REBUILT = {
    "keyword-only": (lambda: KeywordOnly(code=7), "code"),
    "reformats": (lambda: Reformats("x"), "args"),
    "falsy": (lambda: Falsy("x"), "args"),
    "slots": (lambda: Slotted([1]), "detail"),
    "frozen": (lambda: Frozen(7), "code"),
    "own __new__": (lambda: OwnNew(code=7), "code"),
    "OSError subclass": (lambda: DiskFull("/a"), "errno strerror filename"),
    "two files": (lambda: OSError(errno.EEXIST, "exists", "/a", None, "/b"), "errno filename filename2"),
    "file named later": (lambda: _with(OSError("gone"), filename="/a"), "filename"),
    "__getattr__": (lambda: Delegates(5), "inner real"),
    "BaseException": (lambda: Abort(1), "args"),
    "TimeoutError": (lambda: TimeoutError("its own"), "args"),
    "unicode": (lambda: UnicodeDecodeError("utf-8", b"\xff", 0, 1, "bad"), "object start reason"),
    "surrogate": (lambda: ValueError("\udcff"), "args"),
    "syntax": (lambda: SyntaxError("bad", ("a.py", 3, 2, "x y")), "filename lineno text"),
    "syntax placed later": (lambda: _with(SyntaxError("bad"), filename="a.py", lineno=3), "filename lineno"),
    "import": (lambda: ImportError("no", name="a", path="/a"), "name path"),
    "attribute of a lock": (lambda: AttributeError("no", name="a", obj=threading.Lock()), "name"),
    "json": (lambda: _with(json.JSONDecodeError("bad", "{x", 1), path="a.json"), "pos doc path"),
    "subprocess": (lambda: subprocess.CalledProcessError(2, ["ls"], stderr=b"no"), "returncode cmd stderr"),
    "url": (lambda: urllib.error.URLError("refused"), "reason"),
    "large": (lambda: ValueError("x" * 1_000_000), "args"),
    "group subclass": (lambda: Batch([ValueError(1)], 7), "code message"),
}


def raise_named(name):
    raise REBUILT[name][0]()


def raise_new(cls, *args):
    raise cls(*args)


async def raise_later(cls, *args):
    raise cls(*args)


def inner():
    raise KeyError("root")  # The innermost line.


def chain():
    try:
        try:
            inner()
        except KeyError:
            raise Locked("middle")  # noqa: B904
    except Locked as middle:
        error = KeywordOnly(code=1)
        error.add_note("a note")
        raise error from middle


def group():
    try:
        inner()
    except KeyError as error:
        raise ExceptionGroup("outer", [error, ExceptionGroup("nested", [KeywordOnly(code=2), Locked("bad")])]) from None


def long_circle():
    first = error = ValueError(0)
    for number in range(1, 3000):
        error.__cause__ = ValueError(number)
        error = error.__cause__
    error.__cause__ = first
    raise first


def recurse():
    recurse()
