"""A program's own classes, on the way to a job and back."""

import abc
import collections
import dataclasses
import datetime
import enum
import fractions
import functools
import pathlib
import threading
import types
import typing
import uuid

from tests.differential.runner import main
from tests.differential.table import Items, program

T = typing.TypeVar("T")


class Colour(enum.Enum):
    RED = enum.auto()
    GREEN = enum.auto()
    CRIMSON = RED

    def other(self):
        return Colour.GREEN if self is Colour.RED else Colour.RED


class Access(enum.IntFlag):
    READ = 1
    WRITE = 2


class Planet(enum.Enum):
    EARTH = 5.97e24, 6.37e6
    MARS = 6.42e23, 3.39e6

    def __init__(self, mass, radius):
        self.gravity = 6.67e-11 * mass / radius**2


@dataclasses.dataclass(frozen=True, slots=True, order=True)
class Key:
    name: str
    colour: Colour = Colour.RED


@dataclasses.dataclass
class Order(typing.Generic[T]):
    key: Key
    lines: list[T] = dataclasses.field(default_factory=list)
    currency: typing.ClassVar[str] = "EUR"

    @functools.cached_property
    def total(self):
        return sum(self.lines)


class Shape(abc.ABC):
    kinds: typing.ClassVar = {}

    def __init_subclass__(cls, kind):
        Shape.kinds[kind] = cls

    @abc.abstractmethod
    def area(self): ...

    @classmethod
    def of(cls, kind):
        return cls.kinds[kind]()


class Square(Shape, kind="square"):
    def __init__(self):
        super().__init__()
        self.__side = 3

    def area(self):
        return self.__side**2


class Client:
    def __init__(self, name):
        self.name, self.lock = name, threading.Lock()

    def __getstate__(self):
        return {"name": self.name}

    def __setstate__(self, state):
        self.__init__(state["name"])

    def greet(self, n):
        with self.lock:
            return f"{self.name} {n}"


class Settings(dict):
    def __getattr__(self, name):
        try:
            return self[name]
        except KeyError:
            raise AttributeError(name) from None


class Percent(float):
    def __new__(cls, points):
        return super().__new__(cls, points / 100)


class Node:
    def __init__(self, parent=None):
        self.parent, self.children = parent, []
        if parent:
            parent.children.append(self)


Pair = collections.namedtuple("Pair", "left right", defaults=[0])


@program
def enums():
    return Items(lambda colour: {colour: colour.other(), "alias": colour is Colour.CRIMSON}, list(Colour))


@program
def flags_and_enums_with_attributes():
    return Items(lambda planet: (planet, planet.gravity, Access.READ | Access.WRITE, Access(8)), list(Planet))


@program
def dataclass_helpers():
    def amend(order):
        amended = dataclasses.replace(order, lines=[*order.lines, 5])
        return amended, amended.total, dataclasses.asdict(amended), [field.name for field in dataclasses.fields(Order)]

    return Items(amend, [Order(Key("a")), Order[int](Key("b", Colour.GREEN), [1, 2])])


@program
def instances_as_keys_and_in_patterns():
    prices = {Key("a"): 1, Key("b", Colour.GREEN): 2}

    def price(key):
        match key:
            case Key(_, Colour.RED):
                return key, prices[key]
        return key, -prices[key]

    return Items(price, [Key("a"), Key("b", Colour.GREEN)], then=lambda pair: (prices[pair[0]], pair))


@program
def class_defined_in_a_function():
    @dataclasses.dataclass
    class Reading:
        value: int

    return Items(Reading, then=lambda reading: (type(reading) is Reading, reading == Reading(1)))


@program
def abstract_class_with_a_registry():
    return Items(Shape.of, ["square"], then=lambda shape: (shape, shape.area(), Shape.kinds))


@program
def method_of_an_object_that_drops_its_lock():
    return Items(Client("shop").greet)


@program
def containers_and_their_subclasses():
    counts = collections.defaultdict(lambda: Pair(1), a=Pair(2, 3))
    values = [counts, Settings(depth=2), collections.Counter("aab"), collections.deque([1], 2), frozenset([Pair(1)])]
    return Items(lambda value: (value, counts.default_factory(), getattr(value, "maxlen", None)), values)


@program
def number_whose_constructor_converts():
    return Items(lambda rate: 200 * rate, [Percent(50)])


@program
def cycles_and_aliases():
    def grow(root):
        copy = Node()
        return Node(copy), copy, root.children[0].parent is root

    return Items(grow, [Node(Node()).parent])


@program
def values_from_the_standard_library():
    moment = datetime.datetime(2020, 11, 1, 1, 30, fold=1, tzinfo=datetime.timezone(datetime.timedelta(hours=-5)))
    values = [moment, fractions.Fraction(1, 3), uuid.UUID(int=7), pathlib.PurePath("a/b"), range(1, 9, 2), -0.0, 1j]
    values += [types.SimpleNamespace(a=1), types.MappingProxyType({"a": 1}), bytearray(300_000), "\udc80", True]
    return Items(lambda value: value, values)


@program
def object_that_holds_a_lock():
    holder = types.SimpleNamespace(parts={"guard": threading.Lock()})
    return Items(lambda n: n + len(holder.parts), refused="lock")


if __name__ == "__main__":
    main()
