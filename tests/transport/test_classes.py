"""Classes that a worker cannot import stay one class, follow the caller, and are never changed by a result."""

import collections
import dataclasses
import enum
import gc
import textwrap
import weakref

import pytest

from ..support import identity
from .scripts import check_script

ZOO = """
import abc, collections, dataclasses, enum, math, typing

T = typing.TypeVar("T")

class Colour(enum.Enum):
    RED = 1
    BLUE = (2, 3)
    def shout(self):
        return self.name + "!"

class Access(enum.IntFlag):
    READ = 1
    WRITE = 2

class Shape(abc.ABC):
    @abc.abstractmethod
    def area(self): ...
    def __eq__(self, other):
        return type(self) is type(other) and self.area() == other.area()

class Circle(Shape):
    def __init__(self, radius):
        super().__init__()
        self.radius = radius
    def area(self):
        return math.pi * self.radius**2
    @functools.cached_property
    def diameter(self):
        return 2 * self.radius
    @property
    def doubled(self):
        return Circle(self.diameter)
    @classmethod
    def unit(cls):
        return cls(1)

@dataclasses.dataclass(frozen=True, order=True)
class Point:
    x: int
    colour: Colour = Colour.RED
    tags: list = dataclasses.field(default_factory=list)
    @dataclasses.dataclass(slots=True)
    class Inner:
        y: int = 0

@dataclasses.dataclass
class Box(typing.Generic[T]):
    item: T
    parent: "Box | None" = None

class Pair(typing.NamedTuple):
    left: int
    right: Colour = Colour.BLUE

class Meta(type):
    def describe(cls):
        return cls.__name__

class Special(int, metaclass=Meta):
    pass

class Failure(Exception):
    pass

Row = collections.namedtuple("Row", "a b")

def make():
    return [Colour.BLUE, Access.READ | Access.WRITE, Circle.unit().doubled, Point(1), Point.Inner(2),
            Box(Point(2), Box(1)), Pair(1), Special(3), Row(1, 2)]

def use(values):
    assert values == make()
    assert dataclasses.asdict(Point(1)) == {"x": 1, "colour": Colour.RED, "tags": []}
    assert dataclasses.replace(values[3], x=0) < values[3]
    return values, values[0].shout(), Special.describe(), repr(values[3]), values[6]._replace(left=5)

def fail():
    raise Failure(Point(1))
"""


def test_classes_of_main_come_back_as_themselves_and_unchanged(tmp_path):
    main = """
    async def main():
        classes = [type(value) for value in make()]
        def members():
            return [{k: id(v) for k, v in vars(cls).items() if callable(v)} for cls in classes]
        before = members()
        for _ in range(3):
            for value in make():
                assert await pool.schedule(lambda value: value, value) == value
            made = await pool.schedule(make)
            assert (made, [type(value) for value in made]) == (make(), classes)
            assert await pool.schedule(use, make()) == use(make())
            [error] = await asyncio.gather(pool.schedule(fail), return_exceptions=True)
            assert (type(error), error.args) == (Failure, (Point(1),))
            await pool.schedule(__import__("gc").collect)
        assert members() == before
    """
    check_script(tmp_path, ZOO + textwrap.dedent(main))


def test_every_change_to_a_class_of_main_reaches_the_next_call(tmp_path):
    check_script(
        tmp_path,
        """
        import abc, math
        from math import floor as rounded
        scale, library = 1, math

        class Helper:
            value = 1

        class Base(abc.ABC):
            def inherited(self):
                return 1

        class Thing(Base):
            number, items = 1, [1]
            def plain(self):
                return 1
            def scaled(self):
                return scale
            def pinned(self):
                return rounded(1.5), library.__name__, Helper.value, abs(-1)
            def defaulted(self, items=[1]):
                return items
            def report(self):
                methods = self.plain, self.scaled, self.pinned, self.defaulted, self.inherited
                found = [method() for method in methods]
                return found, self.number, self.items, hasattr(self, "added"), isinstance(1, Base)

        def spoil(thing):
            type(thing).number = -1
            thing.items.append(-1)
            return thing

        async def main():
            for change in (
                "Thing.number = 2", "Thing.items.append(2)", "Thing.plain = lambda self: 2", "scale = 2",
                "rounded = math.ceil", "library = os", "Helper.value = 2", "class Helper: value = 3", "abs = str",
                "Thing.defaulted.__defaults__[0].append(2)", "Thing.added = 1", "Base.inherited = lambda self: 2",
                "Base.register(int)", "Thing.plain.__code__ = (lambda self: 3).__code__",
                "del Thing.added", "del Thing.plain; Base.plain = lambda self: 4",
            ):
                before = repr(Thing().report())
                await pool.schedule(spoil, Thing())
                assert repr(await pool.schedule(Thing().report)) == repr(Thing().report()) == before, change
                exec(change, globals())
                assert repr(await pool.schedule(Thing().report)) == repr(Thing().report()) != before, change
        """,
    )


def test_pydantic_models_of_main(tmp_path):
    pytest.importorskip("pydantic")
    check_script(
        tmp_path,
        """
        import pydantic
        limit = 10

        class Item(pydantic.BaseModel):
            price: float
            @pydantic.field_validator("price")
            @classmethod
            def capped(cls, price):
                return min(price, limit)

        class Order(pydantic.BaseModel):
            items: list[Item] = []

        def parse(text):
            return Order.model_validate_json(text)

        async def main():
            global limit
            validator, text = Order.__pydantic_validator__, '{"items": [{"price": 50}]}'
            for limit in 10, 10, 20:
                order = await pool.schedule(parse, text)
                assert order == Order(items=[Item(price=limit)])
                assert await pool.schedule(Order.model_dump, order) == {"items": [{"price": limit}]}
            assert Order.__pydantic_validator__ is validator
        """,
    )


async def test_local_classes_keep_their_identity_and_their_closures(processes):
    log = []

    class Mode(enum.Enum):
        ON = 1

    @dataclasses.dataclass
    class Event:
        mode: Mode

        def note(self):
            log.append(self)
            return self

    event = await processes.schedule(Event(Mode.ON).note)
    assert (type(event), event.mode, log) == (Event, Mode.ON, [])
    event.note()
    assert log == [event]


async def test_a_class_made_by_a_worker_serves_another_worker(make_pool):
    def make():
        class Made:
            def answer(self):
                return 42

        return Made()

    first, second = await make_pool("process", 1), await make_pool("process", 1)
    made = await first.schedule(make)
    assert await second.schedule(made.answer) == made.answer() == 42
    for pool in first, second:
        assert type(await pool.schedule(identity, made)) is type(made)


async def test_sending_a_local_class_does_not_keep_it_alive(processes):
    class Passing:
        def method(self):
            return __class__

    await processes.schedule(id, Passing())
    reference = weakref.ref(Passing)
    del Passing
    gc.collect()
    assert reference() is None


def test_a_handle_keeps_its_classes_whatever_other_calls_bring(tmp_path):
    check_script(
        tmp_path,
        """
        class Model:
            weights, scale, calls = None, 1, 0

            @classmethod
            def load(cls, weights):
                cls.weights = weights
                return cls()

            def describe(self, other=None):
                Model.calls += 1
                return self.weights, self.scale, self.calls, hasattr(self, "extra"), isinstance(other, Model)

        async def main():
            first = await pool.register(Model.describe, setup=lambda: Model.load("first"))
            assert await first() == ("first", 1, 1, False, False)
            Model.scale, Model.extra = 50, lambda self: None
            second = await pool.register(Model.describe, setup=lambda: Model.load("second"))
            for calls in 1, 2:
                assert await pool.schedule(Model().describe) == (None, 50, 1, True, False)
                assert await first(Model()) == ("first", 1, calls + 1, False, True)
                assert await second() == ("second", 50, calls, True, False)
        """,
    )


def test_a_class_attribute_that_the_initializer_assigns_stays(tmp_path):
    check_script(
        tmp_path,
        """
        class Model:
            weights, scale = None, 1

        def load():
            Model.weights = "loaded"

        async def main():
            async with aiopool.Pool(0, 1, "process", initializer=load) as own:
                Model.scale = 2
                assert await own.schedule(lambda: (Model.weights, Model.scale)) == ("loaded", 2)
        """,
    )


def test_a_method_that_a_handle_or_job_replaces_is_back_for_the_next_call(tmp_path):
    check_script(
        tmp_path,
        """
        class Model:
            def predict(self):
                return "plain"

        def patch():
            Model.predict = lambda self: "patched"

        async def main():
            handle = await pool.register(lambda state: Model().predict(), setup=patch)
            for _ in range(2):
                assert await pool.schedule(lambda: Model().predict()) == "plain"
                assert await handle() == "patched"
            await pool.schedule(patch)
            assert await pool.schedule(lambda: Model().predict()) == "plain"
        """,
    )


def test_what_a_class_refers_to_is_as_it_is_at_each_call(tmp_path):
    check_script(
        tmp_path,
        """
        import dataclasses, random
        from dataclasses import dataclass, field

        class Marker:
            pass

        DEFAULTS, UNSET, MARKER = {"rate": 1}, object(), Marker()

        @dataclass
        class Row:
            needed: int
            copied: dict = field(default_factory=DEFAULTS.copy)

        @dataclass
        class Partly:
            made: dict = field(default_factory=functools.partial(dict, DEFAULTS))

        @dataclass
        class Patch:
            name: object = UNSET

        @dataclass
        class Marked:
            mark: object = MARKER

        @dataclass
        class Particle:
            x: float = field(default_factory=random.random)

        class Table:
            lookup = DEFAULTS.get

        def read():
            rates = Row(0).copied["rate"], Partly().made["rate"], Table.lookup("rate")
            missing = dataclasses.fields(Row)[0].default is dataclasses.MISSING
            return rates, Patch().name is UNSET, Marked().mark is MARKER, missing

        async def main():
            for rate in 1, 2:
                DEFAULTS["rate"] = rate
                assert await pool.schedule(read) == read() == ((rate,) * 3, True, True, True)
            drawn = await pool.map(lambda _: Particle().x, range(50))
            await asyncio.gather(pool.schedule(os._exit, 1), return_exceptions=True)
            assert len({*drawn, *await pool.map(lambda _: Particle().x, range(50))}) == 100
        """,
    )


def test_enums_keep_their_aliases_and_what_their_members_carry(tmp_path):
    check_script(
        tmp_path,
        """
        import collections, dataclasses, datetime, enum

        class Planet(enum.Enum):
            EARTH = 6.0, 2.0
            TERRA = 6.0, 2.0
            MARS = 1.0, 1.0

            def __init__(self, mass, radius):
                self.mass = mass

        Planet.EARTH.neighbour = Planet.MARS

        class Unit(bytes, enum.Enum):
            def __new__(cls, value, raw):
                member = bytes.__new__(cls, raw)
                member._value_ = value
                return member

            A = 1, b"abc"

        class Access(enum.IntFlag):
            NONE, READ, WRITE, ALL = 0, 1, 2, 3

        class Day(datetime.date, enum.Enum):
            FIRST = 2000, 1, 2

        class Corner(collections.namedtuple("Point", "x y"), enum.Enum):
            TOP = 0, 1

        class Pair(tuple, enum.Enum):
            ONE = 1, 2

        class Colour(enum.StrEnum):
            RED = enum.auto()

        @dataclasses.dataclass
        class Size:
            width: int

        class Paper(Size, enum.Enum):
            A4 = 210

        def read():
            planets = Planet.EARTH.mass, Planet["TERRA"], Planet.EARTH.neighbour, list(Planet), Planet((1.0, 1.0))
            flags = Access.ALL, ~Access.READ, Access(0).name, Access(9), list(Access), Access.READ + 1
            mixed = b"" + Unit.A, Unit(1), Day.FIRST.day, Corner.TOP.y, [*Pair.ONE], f"{Colour.RED}", Paper.A4.width
            return planets, flags, mixed

        async def main():
            for mass in 6.0, 7.0:
                Planet.EARTH.mass = mass
                assert await pool.schedule(read) == read()
        """,
    )


def test_a_class_of_a_lazily_loaded_module_goes_by_name(tmp_path):
    check_script(
        tmp_path,
        """
        import numpy as np

        async def main():
            table = np.ones(3, [("x", float)]).view(np.recarray)
            first, back = await pool.schedule(lambda table: (table[0].x, table), table)
            assert (first, type(back)) == (1, np.recarray)
        """,
    )


def test_a_worker_frees_a_class_that_nothing_uses(tmp_path):
    check_script(
        tmp_path,
        """
        class Model:
            def __init__(self):
                super().__init__()

        def count():
            import gc
            gc.collect()
            return sum(type(value) is type and value.__name__ in ("Model", "Local") for value in gc.get_objects())

        async def main():
            for _ in range(3):
                class Local(Model):
                    def __init__(self):
                        super().__init__()

                await pool.schedule(Local)
            await pool.schedule(count)  # A base goes with the collection after its subclasses'.
            assert await pool.schedule(count) == 0
        """,
    )


class Symbol(str):
    known = {}  # noqa: RUF012

    def __new__(cls, name):
        return cls.known.setdefault(name, super().__new__(cls, name))


class Doubled(collections.namedtuple("Doubled", "x y")):
    def __new__(cls, x):
        return super().__new__(cls, x, 2 * x)


class Opaque(enum.Enum):
    ONLY = object()


async def test_values_whose_constructor_does_not_take_them_back_arrive_as_they_were(processes):
    symbol, doubled, member = await processes.schedule(lambda *values: values, Symbol("a"), Doubled(2), Opaque.ONLY)
    assert symbol is Symbol("a") and member is Opaque.ONLY
    assert (type(doubled), doubled) == (Doubled, (2, 4))
