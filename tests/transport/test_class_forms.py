"""Ways of writing a class in a script. A job must find each as a direct call does, from its first call on."""

import sys
import textwrap

import pytest

from .scripts import check_script

FORMS = {
    "its instances in a global set": """
        @dataclass(frozen=True)
        class Point:
            x: int
            def blocked(self): return self in WALLS
        WALLS = {Point(1), Point(2)}
        def job(): return Point(1).blocked()
    """,
    "the same, in a function": """
        def make():
            @dataclass(frozen=True, slots=True)
            class Point:
                x: int
            Point.NAMES = {Point(1): "one"}
            return Point
        Local = make()
        def job(): return Local.NAMES[Local(1)]
    """,
    "its instances with slots": """
        @dataclass(frozen=True, slots=True)
        class Point:
            x: int
            def is_origin(self): return self == ORIGIN
        ORIGIN = Point(0)
        def job(): return Point(0).is_origin()
    """,
    "its instances in a class that it names": """
        @dataclass(frozen=True)
        class Point:
            x: int
            def blocked(self): return self in Board.WALLS
        class Board:
            WALLS = {Point(1)}
        def job(): return Point(1).blocked()
    """,
    "a named tuple's instances": """
        class Step(NamedTuple):
            x: int
            def around(self): return [self.x + step.x for step in STEPS]
        STEPS = [Step(-1), Step(1)]
        def job(): return Step(5).around()
    """,
    "a singleton": """
        class Only:
            instance = None
            def __new__(cls):
                cls.instance = cls.instance or super().__new__(cls)
                return cls.instance
        Only()
        def job(): return Only() is Only.instance
    """,
    "abstract collections": """
        from collections.abc import Mapping, Sequence
        def job(): return isinstance([], Sequence), isinstance({}, Mapping)
    """,
    "hints that pickle by name": """
        Id, P = NewType("Id", int), ParamSpec("P")
        @dataclass
        class Row(Generic[P]):
            key: Id
            def call(self, *args: P.args): return Id(self.key)
        def job(): return Row(1).call(), Id.__supertype__, P.args.__origin__ is P
    """,
    "a cached static method": """
        class Table:
            @staticmethod
            @functools.cache
            def square(x): return x * x
        def job(): return Table.square(3)
    """,
    "typed dicts and annotations": """
        class Base(TypedDict):
            a: int
        class More(Base, total=False):
            b: str
        class Plain:
            c: float
        def job(): return More(a=1), More.__required_keys__, list(More.__annotations__), Plain.__annotations__
    """,
    "members that compare by identity, or have several values": """
        class Kind(enum.Enum):
            A, B = object(), 2
        Kind._value2member_map_["two"] = Kind.B
        def job(): return Kind.A, Kind("two")
    """,
    "a base that checks its subclasses": """
        class Plugin:
            names = []
            def __init_subclass__(cls): cls.names.append(cls.name)
        class Csv(Plugin):
            name = "csv"
        def job(): return list(Csv.names), "__init_subclass__" in vars(Plugin)
    """,
    "nested": """
        class Outer:
            class Inner: pass
        def job(): return Outer.Inner.__qualname__
    """,
}
if sys.version_info >= (3, 12):
    FORMS["type statements"] = """
        type Tree = list[Tree] | int
        type Pair[T] = tuple[T, T]
        def job(): return str(Tree.__value__), str(Pair[int])
    """

_AROUND = """
import enum
from dataclasses import dataclass
from typing import *
{}
async def main():
    assert [await pool.schedule(job), await pool.schedule(job)] == [job()] * 2
"""


@pytest.mark.parametrize("form", FORMS)
def test_a_job_gives_what_a_direct_call_does(tmp_path, form):
    check_script(tmp_path, _AROUND.format(textwrap.dedent(FORMS[form])))
