"""What a function brings along to a worker, and what stays the worker's."""

import functools
import importlib.util
import operator
import sys

import numpy as np
import pytest

import aiopool

from .scripts import check_script


class Doubler:
    def __call__(self, x):
        return 2 * x

    def method(self, x):
        return 2 * x

    @classmethod
    def on_class(cls, x):
        return 2 * x


def decorated(fn):
    @functools.wraps(fn)
    def wrapper(x):
        return 2 * fn(x)

    return wrapper


@decorated
def doubled(x):
    return x


async def test_any_callable_will_do(pool):
    instance = Doubler()
    for fn in (
        lambda x: 2 * x,
        lambda x, by=2, *, more=0: by * x + more,
        instance,
        instance.method,
        Doubler.on_class,
        doubled,
        decorated(abs),
        functools.partial(operator.mul, 2),
        functools.lru_cache(lambda x: 2 * x),
        (2).__mul__,
        np.poly1d([2, 0]),
    ):
        assert await pool.schedule(fn, 4) == 8


async def test_closures_are_copied_on_every_call(make_pool):
    pool = await make_pool("process", 1)
    count, items = 0, []

    def bump():
        nonlocal count
        count += 1

    def job():
        bump()
        items.append("worker")
        return count, items

    assert await pool.schedule(job) == await pool.schedule(job) == (1, ["worker"])
    count = 10
    items.append("caller")
    assert await pool.schedule(job) == (11, ["caller", "worker"])
    assert (count, items) == (10, ["caller"])


async def test_closures_of_one_lambda_keep_their_own_values(processes):
    def closure(n):
        return lambda m=-n: (n, m)

    jobs = [processes.submit(closure(n)) for n in range(200)]
    assert [await job for job in jobs] == [(n, -n) for n in range(200)]


async def test_functions_may_refer_to_themselves_and_come_back(processes):
    def even(n):
        return n == 0 or odd(n - 1)

    def odd(n):
        return n != 0 and even(n - 1)

    assert await processes.schedule(even, 10)
    assert (await processes.schedule(lambda n: lambda m: odd(n + m), 3))(4)


async def test_a_function_keeps_its_name_doc_and_attributes(processes):
    def job(x: int) -> str:
        """Doc."""

    def describe(fn):
        return fn.__name__, fn.__qualname__, fn.__module__, fn.__doc__, fn.__annotations__, vars(fn)

    assert await processes.schedule(describe, job) == describe(job)
    job.__name__, job.extra = "renamed", [1]
    assert await processes.schedule(describe, job) == describe(job)


def test_globals_of_main_are_copied_on_every_call(tmp_path):
    check_script(
        tmp_path,
        """
        import threading, xml.dom.minidom

        UNRELATED = threading.Lock()
        factor, seen = 2, []

        def helper(x):
            return x * factor

        def job(x):
            global factor
            factor += 1
            seen.append(x)
            return [helper(item) for item in seen]

        def late():
            return LATE, abs(-1)

        async def main():
            global factor, helper, LATE, abs
            assert await pool.schedule(job, 1) == await pool.schedule(job, 1) == [3]
            assert (factor, seen) == (2, [])
            factor = 10
            seen.append(2)
            assert await pool.schedule(job, 1) == [22, 11]
            helper = str
            assert await pool.schedule(job, 1) == ["2", "1"]
            assert await pool.schedule(lambda: xml.dom.minidom.parseString("<a/>").firstChild.tagName) == "a"
            [error] = await asyncio.gather(pool.schedule(late), return_exceptions=True)
            assert type(error) is NameError
            builtin_only = lambda: abs(-1)
            assert await pool.schedule(builtin_only) == 1
            LATE, abs = 1, str
            assert await pool.schedule(late) == (1, "-1")
            assert await pool.schedule(builtin_only) == "-1"
        """,
    )


def test_globals_that_the_initializer_assigns_stay_the_workers(tmp_path):
    check_script(
        tmp_path,
        """
        import threading
        model, calls, setting = None, 0, "old"

        def load():
            global model, calls, lock
            model, calls, lock = {"pid": os.getpid()}, 0, threading.Lock()

        def predict():
            global calls
            with lock:
                calls += 1
            return model["pid"] == os.getpid(), calls, setting

        class Client:
            def count(self):
                return calls

        async def main():
            global setting
            async with aiopool.Pool(processes=1, backend="process", initializer=load) as pool:
                assert await pool.schedule(predict) == (True, 1, "old")
                assert await pool.schedule(Client().count) == 1
                setting = "new"
                assert await pool.schedule(predict) == (True, 2, "new")
                assert await pool.schedule(Client().count) == 2
            assert (model, calls) == (None, 0)
        """,
    )


COUNTER = """
calls = []
class Point:
    def count(self):
        return count()
def count():
    calls.append(1)
    return len(calls)
later = lambda: count()
"""


async def test_an_imported_module_has_its_own_globals_in_a_worker(make_module, make_pool):
    pool, module = await make_pool("process", 1), make_module(COUNTER)
    module.calls += [1] * 10
    assert [await pool.schedule(fn) for fn in (module.count, module.later, module.Point().count)] == [1, 2, 3]


@pytest.mark.parametrize("listed", [True, False])
@pytest.mark.parametrize("name", ["plugin_from_a_path", "colorsys"])
async def test_a_module_that_cannot_be_imported_by_name_is_copied(processes, tmp_path, monkeypatch, name, listed):
    (tmp_path / "plugin.py").write_text(COUNTER)
    spec = importlib.util.spec_from_file_location(name, tmp_path / "plugin.py")
    module = importlib.util.module_from_spec(spec)
    if listed:
        monkeypatch.setitem(sys.modules, name, module)
    spec.loader.exec_module(module)
    for expected in 1, 2:
        for fn in module.count, module.later, module.Point().count, lambda: module.count():
            assert await processes.schedule(fn) == expected
        module.calls.append(1)
    assert type(await processes.schedule(module.Point)) is module.Point


async def test_what_cannot_be_sent_is_named(processes):
    with pytest.raises(aiopool.SerializationError, match="__main__ module itself"):
        await processes.schedule(id, sys.modules["__main__"])


def test_slow_imports_wait_until_they_are_needed_and_later_workers_inherit_them(tmp_path):
    check_script(
        tmp_path,
        """
        def state():
            import gc, sys
            return "cloudpickle" in sys.modules, "numpy" in sys.modules, gc.isenabled()

        class Local:
            pass

        async def main():
            assert await pool.schedule(state) == state() == (False, False, True)
            assert list(await pool.schedule(lambda: {1: 2}.keys())) == [1]
            assert type(await pool.schedule(Local)) is Local
            await asyncio.gather(pool.schedule(os._exit, 1), return_exceptions=True)
            assert await pool.schedule(state) == (True, False, True)
        """,
    )


def test_a_bound_method_is_the_function_that_was_bound(tmp_path):
    check_script(
        tmp_path,
        """
        class Base:
            def name(self, ending):
                return "base" + ending

            @classmethod
            def kind(cls):
                return cls.__name__

        class Derived(Base):
            def name(self, ending):
                return super().name(ending).upper()

        async def main():
            assert await pool.schedule(Derived().name, "!") == "BASE!"
            assert await pool.schedule(super(Derived, Derived()).name, "?") == "base?"
            assert await pool.schedule(Derived.kind) == "Derived"
        """,
    )


def test_a_generic_function_of_a_script_travels(tmp_path):
    check_script(
        tmp_path,
        """
        @functools.singledispatch
        def show(value):
            return "thing"

        @show.register
        def _(value: list):
            return [show(item) for item in value]

        class Doubler:
            @functools.singledispatchmethod
            def double(self, value):
                return 2 * value

            @double.register
            def _(self, value: str):
                return "text"

        async def main():
            show(item for item in ())  # Its cache now holds a type that has no name.
            assert await pool.schedule(show, [1, [2]]) == ["thing", ["thing"]]
            assert await pool.map(lambda value: Doubler().double(value), [2, "a"]) == [4, "text"]
        """,
    )


def test_what_the_initializer_assigned_on_our_threads_is_not_sent(tmp_path):
    check_script(
        tmp_path,
        """
        import threading

        lock = None

        def connect():
            global lock, late
            if lock is None:
                lock = threading.Lock()
            late = lock

        class Database:
            open = staticmethod(connect)

        level = 1

        def prepare():
            global level
            Database.open()
            if not level:
                level = 3

        def use():
            return late is lock and not lock.locked()

        async def main():
            both = aiopool.Pool(1, 1, initializer=prepare)
            assert await both.schedule(use)
            globals()["level"] = 2
            assert await both.schedule(lambda: level, backend="process") == 2
            for _ in range(2):
                async with both, await both.register(use, backend="process") as handle:
                    assert await both.schedule(use, backend="process") and await handle()
        """,
    )


def test_a_worker_keeps_just_what_its_initializer_assigned(tmp_path):
    check_script(
        tmp_path,
        """
        import threading
        count, level = 0, 1

        class Database:
            connection = None

        def connect():
            global count, level
            count = 0
            if not level:
                level = 3
            if Database.connection is None:
                Database.connection = threading.Lock()
            globals_of_mine = connect.__globals__
            globals_of_mine["lo" + "ck"] = threading.Lock()

        def job():
            global count
            count += 1
            return count, level, Database.connection.locked(), lock.locked()

        async def main():
            global level
            async with aiopool.Pool(2, 1, "process", initializer=connect) as both:
                assert await both.schedule(job) == (1, 1, False, False)
                level = 2
                assert await both.schedule(job) == (2, 2, False, False)
                await asyncio.gather(both.schedule(os._exit, 1), return_exceptions=True)
                assert await both.schedule(job) == (1, 2, False, False)
        """,
    )
