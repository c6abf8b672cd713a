"""What a script's functions and classes bring along: annotations, caches, markers, and what they find by looking."""

import sys
import textwrap

import pytest

from .scripts import check_script

_REFUSED = """
async def refused(*call):
    [error] = await asyncio.gather(pool.schedule(*call), return_exceptions=True)
    assert isinstance(error, Exception), error
    return str(error)
"""


def check(folder, source):
    check_script(folder, _REFUSED + textwrap.dedent(source))


def test_annotations_travel(tmp_path):
    check(
        tmp_path,
        """
        import pathlib, typing
        T = typing.TypeVar("T")

        class Point:
            scale = 1

        def command(path: pathlib.Path, sizes: list[int], point: Point | None, item: T, text: "Later") -> None: ...

        def parser(kind):
            def parse(x: kind): ...
            return parse

        async def main():
            for fn in command, parser(int), parser(str), parser(Point), parser(list[Point]), parser(int):
                for padding in b"", bytes(100_000):
                    assert await pool.schedule(lambda fn, _: fn.__annotations__, fn, padding) == fn.__annotations__
                assert (await pool.schedule(lambda fn: fn, fn)).__annotations__ == fn.__annotations__
            for Point.scale in 2, 3:
                assert await pool.schedule(lambda fn: fn.__annotations__["x"].scale, parser(Point)) == Point.scale
        """,
    )


def test_an_annotation_that_cannot_travel_cheaply_arrives_as_text(tmp_path):
    check(
        tmp_path,
        """
        import threading
        from typing import Annotated
        MODEL = bytes(1 << 20)

        def get_model():
            return MODEL

        class Locked:
            lock = threading.Lock()

        class Fine:
            pass

        class Meta(type):
            def __new__(meta, name, bases, body, *, table):
                return super().__new__(meta, name, bases, body)

        class Row(metaclass=Meta, table="rows"):
            pass

        def job(a: Annotated[int, get_model], b: Locked, c: Fine, d: Row, e: int):
            return job.__annotations__

        async def main():
            for _ in range(2):
                found = await pool.schedule(job, *range(5))
                assert "get_model" in found.pop("a")
                assert found == {"b": "Locked", "c": Fine, "d": "Row", "e": int}
            Fine.lock = threading.Lock()
            assert (await pool.schedule(job, *range(5)))["c"] == "Fine"
        """,
    )


@pytest.mark.skipif(sys.version_info < (3, 14), reason="Annotations are evaluated at once.")
def test_type_parameters_and_unevaluated_annotations(tmp_path):
    check(
        tmp_path,
        """
        def first[T](items: list[T]) -> T: ...
        def checked(x: OnlyForTypeCheckers): ...

        async def main():
            assert await pool.schedule(lambda: first.__type_params__ == (first.__annotations__["return"],))
            assert await pool.schedule(lambda: checked.__annotations__) == {"x": "OnlyForTypeCheckers"}
        """,
    )


def test_what_cloudpickle_carries(tmp_path):
    check(
        tmp_path,
        """
        import cloudpickle, enum, math, pickle, types

        class Base(str, enum.Enum): ...

        class Colour(enum.Enum):
            RED = 1

        def subclass():
            class Size(Base):
                BIG = "big"
            return Size.BIG.value, Size.BIG.upper()

        class Plain(types.ModuleType):
            def hello(self): return self.__name__

        class Reduced(Plain):
            def __reduce__(self): return Reduced, ("reduced",)

        X = 1
        def delete():
            global X
            del X
            return "X" in globals()

        def constant(): return "old"

        async def main():
            assert await pool.schedule(subclass) == ("big", "BIG")
            assert pickle.loads(await pool.schedule(cloudpickle.dumps, Colour.RED)) is Colour.RED
            assert await pool.map(lambda module: module.hello(), [Plain("a"), Reduced("b")]) == ["a", "reduced"]
            assert await pool.schedule(delete) is False
            code = constant.__code__
            for new in math.sqrt, bytearray(b"a"), Colour.RED:
                constant.__code__ = code.replace(co_consts=tuple(new if c == "old" else c for c in code.co_consts))
                assert repr(await pool.schedule(constant)) == repr(new)
        """,
    )


def test_cloudpickles_registry_is_followed(tmp_path):
    (tmp_path / "package").mkdir()
    (tmp_path / "package/__init__.py").touch()
    (tmp_path / "package/settings.py").write_text(
        "VALUE = 'old'\ndef read(): return VALUE\nclass Reader:\n    def read(self): return VALUE\n"
    )
    check(
        tmp_path,
        """
        import cloudpickle, package.settings as settings, package

        class Mine(settings.Reader):
            pass

        async def read():
            jobs = settings.read, Mine().read, lambda: settings.VALUE
            return {await pool.schedule(job) for job in jobs}

        async def main():
            settings.VALUE = "new"
            for module in package, settings:
                assert await read() == {"old"}
                cloudpickle.register_pickle_by_value(module)
                assert await read() == {"new"}
                cloudpickle.unregister_pickle_by_value(module)
            assert await read() == {"old"}
        """,
    )


def test_a_cache_keeps_its_entries_until_it_is_cleared(tmp_path):
    check(
        tmp_path,
        """
        import dataclasses
        offset = 0

        def _load(key):
            return os.urandom(8), key + offset

        def make():
            return functools.lru_cache(4)(lambda key: _load(key))

        @dataclasses.dataclass(frozen=True)
        class Table:
            @functools.cache
            def load(self, key):
                return _load(key)

        @functools.cache
        def fib(n):
            return n if n < 2 else fib(n - 1) + fib(n - 2)

        async def main():
            global offset
            for load in functools.cache(_load), make(), make(), Table().load:
                offset = 0
                first = await pool.schedule(load, 1)
                handle = await pool.register(load)
                assert await handle(1) == await handle(1) != first
                offset = 10
                assert await pool.schedule(lambda: load(1)) == first
                assert (await pool.schedule(load, 2))[1] == 12
                assert (await handle(3))[1] == 3
                load.cache_clear()
                assert (await pool.schedule(load, 1))[1] == 11
            assert await pool.schedule(fib, 30) == 832040
            assert await pool.schedule(lambda: fib.cache_info().currsize) == 31
            assert await pool.schedule(lambda: fib) is fib and fib.cache_info().currsize == 0
            assert (await pool.schedule(make))(1)[1] == 11
        """,
    )


def test_caches_do_not_pile_up(tmp_path):
    check(
        tmp_path,
        """
        class Entry:
            @functools.cache
            def method(self):
                return 1

        def count():
            import gc
            gc.collect()
            return sum(type(value).__name__ == "Entry" for value in gc.get_objects())

        def fill(load):
            load()

        async def main():
            for _ in range(5):
                await pool.schedule(fill, functools.cache(lambda: Entry()))
            assert await pool.schedule(count) <= 2
            held = [functools.cache(lambda: Entry()) for _ in range(200)]
            await pool.map(fill, held)
            assert await pool.schedule(count) <= 128
            held.clear()
            for _ in range(50):
                await pool.schedule(Entry().method)
            assert await pool.schedule(count) <= 20
        """,
    )


MARKS = """
class Sentinel:
    def __init__(self, name): self.name = name
class Nothing:
    def __bool__(self): return False
class Config:
    def __init__(self): self.level = 1
BARE, NAMED, NOTHING, CONFIG = object(), Sentinel("named"), Nothing(), Config()
"""


@pytest.mark.parametrize("source", ["from marks import *", MARKS], ids=["module", "script"])
def test_markers_keep_their_identity(tmp_path, source):
    (tmp_path / "marks.py").write_text(MARKS)
    main = """
    def spoil(config):
        config.level += 1
        return config.level

    async def main():
        for position, marker in enumerate([BARE, NAMED, NOTHING]):
            def is_it(value=marker):
                return value is marker is [BARE, NAMED, NOTHING][position]

            handle = await pool.register(is_it)
            assert await pool.schedule(is_it) and await handle(marker)
            assert await pool.map(is_it, [marker, object()]) == [True, False]
            assert await pool.schedule(lambda: marker) is marker
        assert [await pool.schedule(spoil, CONFIG) for _ in range(2)] == [2, 2]
        assert await pool.schedule(lambda: CONFIG) is not CONFIG
        NAMED.name = "changed"
        assert await pool.schedule(lambda: NAMED.name) == "changed"
    """
    check(tmp_path, source + textwrap.dedent(main))


UNCOPIABLE = {
    "structure": """
        import ctypes
        class Odd(ctypes.Structure):
            _fields_ = [("x", ctypes.c_int)]
    """,
    "property": """
        class Lazy(property): pass
        class Odd:
            x = Lazy(lambda self: 1)
    """,
    "body": """
        class Meta(type):
            def __init__(cls, name, bases, body): cls.size = len(body["fields"])
        class Odd(metaclass=Meta):
            fields = "ab"
    """,
    "keywords": """
        class Meta(type):
            def __new__(meta, name, bases, body, *, table): return super().__new__(meta, name, bases, body)
        class Odd(metaclass=Meta, table="rows"): pass
    """,
    "attribute": """
        class Fine: pass
        class Odd:
            first, numbers = Fine, (n for n in "abc")
    """,
}


@pytest.mark.parametrize("form", UNCOPIABLE)
def test_a_class_that_cannot_be_copied_is_named(tmp_path, form):
    main = """
    async def main():
        for call in [lambda: Odd()], [id, Odd()]:
            text = await refused(*call)
            assert "the class Odd" in text and "into a module" in text, text
    """
    check(tmp_path, textwrap.dedent(UNCOPIABLE[form]) + textwrap.dedent(main))


def test_globals_that_code_does_not_name(tmp_path):
    check(
        tmp_path,
        """
        import threading
        RATE, OTHER, LOCK = 2, [3], threading.Lock()

        class Reader:
            def read(self):
                return globals().get("RATE", 0)

        async def main():
            assert await pool.schedule(lambda: (globals().get("RATE", 0), globals().get("NONE", 0))) == (2, 0)
            assert await pool.schedule(lambda: eval("RATE + OTHER[0]")) == 5
            assert await pool.schedule(Reader().read) == 2
            for job in lambda name: globals().get(name, 0), lambda name: eval(name + "[0]"):
                assert "'OTHER' was not sent" in await refused(job, "OTHER")
        """,
    )


def test_a_job_finds_its_classes_in_main(tmp_path):
    check(
        tmp_path,
        """
        import dataclasses, pathlib, pickle, typing

        class Leaf:
            pass

        @dataclasses.dataclass
        class Node:
            parent: "Node | None" = None

        class Tree:
            path: "pathlib.Path"
            leaves: list["Leaf"]

        def grow(leaf: "Leaf"): ...

        async def main():
            assert pickle.loads(await pool.schedule(pickle.dumps, Node())) == Node()
            assert await pool.schedule(typing.get_type_hints, Node) == typing.get_type_hints(Node)
            for owner in grow, Tree:
                assert await pool.schedule(lambda: typing.get_type_hints(owner)) == typing.get_type_hints(owner)
        """,
    )


def test_subclasses_come_along_for_code_that_asks(tmp_path):
    check(
        tmp_path,
        """
        class Base:
            @classmethod
            def names(cls):
                return [cls.__name__, *(name for child in cls.__subclasses__() for name in child.names())]

        class First(Base): pass
        class Second(Base): pass
        class Deep(First): pass

        class Quiet: pass
        class Child(Quiet): pass

        async def main():
            assert await pool.schedule(lambda _: Base.names(), Second()) == Base.names()
            assert await pool.schedule(lambda cls: cls.__subclasses__(), Quiet) == [Child]
        """,
    )


def test_a_generator_is_never_pickled_once_with_its_class(tmp_path):
    check(
        tmp_path,
        """
        import dataclasses, random
        RNG = random.Random(0)

        @dataclasses.dataclass
        class Walk:
            rng: random.Random = RNG

        async def main():
            for _ in range(2):
                assert await pool.schedule(lambda: Walk().rng.getstate()) == RNG.getstate()
                RNG.random()
        """,
    )


@pytest.mark.skipif(sys.platform != "linux", reason="The executor's workers are forked.")
def test_a_borrowed_executor_keeps_its_own_main(tmp_path):
    check(
        tmp_path,
        """
        import concurrent.futures, enum, multiprocessing, types
        UNSET = object()

        class Colour(enum.Enum):
            RED = 1

        @functools.cache
        def load():
            return os.urandom(8)

        def job(colour: Colour, value=UNSET):
            main = sys.modules["__main__"]
            return colour, value, load(), type(main) is types.ModuleType, hasattr(main, "Late")

        executor = concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("fork"))
        executor.submit(int).result()

        class Late:
            pass

        async def main():
            with executor:
                async with aiopool.Pool(executor=executor, backend="executor") as borrowed:
                    first, second = [await borrowed.schedule(lambda _: job(Colour.RED), Late()) for _ in range(2)]
            assert first == second == (Colour.RED, UNSET, first[2], True, False)
        """,
    )


def test_a_handle_has_its_own_cache_and_shares_the_initializers_globals(tmp_path):
    check_script(
        tmp_path,
        """
        RATE = 1

        def begin():
            global calls
            calls = 0

        @functools.cache
        def price(count):
            return RATE * count

        price.unit = "EUR"

        def job(count):
            global calls
            calls += 1
            return price(count), price.unit, calls

        async def main():
            global RATE
            async with aiopool.Pool(0, 1, "process", initializer=begin) as pool:
                handle = await pool.register(job)
                RATE = 5
                assert await pool.schedule(job, 1) == (5, "EUR", 1)
                assert await handle(2) == (2, "EUR", 2)
                assert await pool.schedule(job, 2) == (10, "EUR", 3)
        """,
    )


def test_a_handles_cache_is_part_of_its_snapshot(tmp_path):
    check(
        tmp_path,
        """
        load = functools.cache(lambda: os.urandom(8))

        async def main():
            handle = await pool.register(load)
            first = await handle()
            load.cache_clear()
            assert await handle() == first != await (await pool.register(load))()
        """,
    )


@pytest.mark.parametrize(
    "factory",
    [
        "numpy.random.default_rng(seed).random",
        "numpy.random.RandomState(seed).random",
        "random.Random(seed).random",
        "(lambda held: lambda: held['rng'].random())({'rng': random.Random(seed)})",
    ],
)
def test_workers_do_not_repeat_the_numbers_of_a_cached_generator(tmp_path, factory):
    check(
        tmp_path,
        f"""
        import numpy, random

        @functools.cache
        def source(seed):
            return {factory}

        def draw(seed):
            return source(seed)()

        async def main():
            alone = source.__wrapped__(0)
            expected = [alone() for _ in range(4)]
            async with aiopool.Pool(0, 1, "process") as other:
                assert [await other.schedule(draw, 0), *await other.map(draw, [0] * 3)] == expected
                assert await pool.schedule(lambda: callable(source(0)))
                for _ in range(2):
                    text = await refused(draw, 0)
                    assert "function source" in text and "aiopool.rng()" in text, text
                [error] = await pool.map(await pool.register(draw), [0], return_exceptions=True)
                assert isinstance(error, aiopool.SerializationError)
                assert await pool.schedule(draw, None) != await other.schedule(draw, None)
                source.cache_clear()
                assert await pool.schedule(draw, 0) == expected[0]
        """,
    )


def test_a_cache_recurses_as_deep_as_in_the_caller_and_lets_go_of_generators(tmp_path):
    check(
        tmp_path,
        """
        import random, weakref

        @functools.cache
        def depth(n):
            return n and depth(n - 1) + 1

        @functools.lru_cache(1)
        def source(seed):
            return random.Random(seed)

        def watch(seed):
            vars(os).setdefault("watched", []).append(weakref.ref(source(seed)))
            return sum(reference() is not None for reference in os.watched)

        async def main():
            assert await pool.schedule(depth, 400) == depth(400)
            assert max([await pool.schedule(watch, seed) for seed in range(6)]) <= 2
        """,
    )


def test_a_global_that_was_left_out_is_refused_where_it_is_looked_up(tmp_path):
    check(
        tmp_path,
        """
        OTHER = [3]

        def assign():
            global OTHER
            OTHER = 5

        def replace(name):
            found = name in globals()
            globals()[name] = 4
            return found, globals()[name]

        async def main():
            for job in (
                lambda name: type(globals()[name]),
                lambda name: globals().get(name) is None,
                lambda name: type(eval(name)),
                lambda name: getattr(sys.modules["__main__"], name, None),
                lambda name: vars(sys.modules[__name__]).get(name),
            ):
                assert "'OTHER' was not sent" in await refused(job, "OTHER")
            assert await pool.schedule(replace, "OTHER") == (True, 4)
            assert await pool.schedule(lambda name: (assign(), globals()[name]), "OTHER") == (None, 5)
            assert await pool.schedule(lambda name, _: globals()[name], "OTHER", lambda: OTHER) == [3]
            assert "OTHER" in await pool.schedule(lambda: list(globals()))
        """,
    )


def test_a_scripts_function_finds_its_globals_in_main(tmp_path):
    check(
        tmp_path,
        """
        RATE = 2

        def imported():
            import __main__
            __main__.RATE += 1
            return RATE

        async def main():
            global RATE
            for RATE in 2, 3:
                assert await pool.schedule(lambda: getattr(sys.modules["__main__"], "RATE", 0)) == RATE
                assert await pool.schedule(lambda: sys.modules[__name__].RATE) == RATE
                assert await pool.schedule(imported) == RATE + 1
            for name in "absent", "gc":
                assert await pool.schedule(lambda: getattr(sys.modules["__main__"], name, 7)) == 7
        """,
    )


def test_subclasses_are_those_that_the_caller_has_now(tmp_path):
    check(
        tmp_path,
        """
        import gc

        class Base: pass
        class Kept(Base): pass

        def names():
            return [cls.__name__ for cls in Base.__subclasses__()]

        def with_its_own():
            class Local(Base): pass
            return names()

        async def main():
            for name in "First", "Second":
                made = type(name, (Base,), {})
                await pool.schedule(lambda cls: vars(os).setdefault("held", []).append(cls), made)
                assert await pool.schedule(names) == names() == ["Kept", name]
                del made
                gc.collect()
                assert await pool.schedule(names) == names() == ["Kept"]
            assert await pool.schedule(with_its_own) == ["Kept", "Local"]
        """,
    )
