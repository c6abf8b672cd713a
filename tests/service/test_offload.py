import asyncio
import inspect
import os
import subprocess
import sys
import threading
from dataclasses import dataclass

import pytest

import aiopool

from ..support import run_script, until_cancelled
from .servers import ROOT

module_pool = aiopool.Pool(threads=1, processes=1, backend="process")
unpicklable = threading.Lock()
calls = 0


@module_pool.offload()
def count(step: int = 1, *, timeout: str = "mine") -> tuple:
    """Count in the worker's own module."""
    global calls
    with unpicklable:
        calls += step
    return calls, timeout, os.getpid()


@module_pool.offload
def factorial(n):
    return n * asyncio.run(factorial(n - 1)) if n else 1


@dataclass
class Scaler:
    factor: int

    @module_pool.offload()
    def scale(self, value, *, plus=0):
        return self.factor * value + plus

    @classmethod
    @module_pool.offload()
    def of(cls, factor):
        return cls(factor)

    @staticmethod
    @module_pool.offload()
    def negate(value):
        with unpicklable:
            return -value


@pytest.fixture
async def opened():
    async with module_pool:
        yield


def test_it_is_an_async_def_with_the_same_signature():
    assert inspect.iscoroutinefunction(count)
    assert str(inspect.signature(count)) == "(step: int = 1, *, timeout: str = 'mine') -> tuple"
    assert (count.__name__, count.__module__, count.__doc__) == ("count", __name__, "Count in the worker's own module.")


async def test_it_travels_by_name_and_keywords_are_the_functions(opened):
    assert (await count())[:2] == (1, "mine")
    total, timeout, pid = await count(step=5, timeout="given")
    assert (total, timeout, calls) == (6, "given", 0)
    assert pid != os.getpid()
    assert module_pool.stats().by_function[f"{__name__}.count"].completed == 2


async def test_methods(opened):
    assert await Scaler(3).scale(5, plus=1) == 16
    assert await Scaler.of(4) == Scaler(4)
    assert await Scaler.negate(value=2) == -2


async def test_it_can_call_itself_and_be_given_to_the_pool(opened):
    assert await factorial(1) == 1
    assert await module_pool.map(Scaler(2).scale, [1, 2]) == [2, 4]


async def test_closures_async_defs_and_any_keyword(pool):
    offset = 10

    @pool.offload()
    async def job(*args, **kwargs):
        await asyncio.sleep(0)
        return sum(args) + offset, kwargs, aiopool.current_worker_id() in (0, 1)

    keywords = {"fn": 1, "self": 2, "func": 3, "backend": 4, "priority": 5}
    assert await job(1, 2, **keywords) == (13, keywords, True)


async def test_its_options_apply_and_errors_keep_their_type(pool, gate):
    with pytest.raises(aiopool.JobTimeout, match="until_cancelled"):
        await pool.offload(timeout=0.02)(until_cancelled)(gate=gate)
    with pytest.raises(ZeroDivisionError):
        await pool.offload(lambda: 1 / 0)()


def test_mistakes_are_refused_when_decorating():
    with pytest.raises(TypeError, match="timeuot"):
        aiopool.offload(timeuot=1)
    with pytest.raises(ValueError, match="gpu"):
        aiopool.offload(backend="gpu")
    with pytest.raises(TypeError, match="callable"):
        aiopool.offload("process")
    with pytest.raises(TypeError, match="generator"):
        aiopool.offload(lambda: (yield))


def test_at_module_level_in_a_script_it_leaves_other_globals_behind(tmp_path):
    source = """
        import os, threading, aiopool

        lock, OFFSET = threading.Lock(), 1

        @aiopool.offload(backend="process")
        def inner(value):
            return value + OFFSET

        class Outer:
            @aiopool.offload(backend="process")
            async def run(self, value):
                return await inner(value=value), os.getpid()

        value, pid = aiopool.run(Outer().run(1))
        print(value, pid != os.getpid())
    """
    assert run_script(tmp_path, source) == "2 True\n"


def test_a_type_checker_sees_the_signature(tmp_path):
    pytest.importorskip("mypy")
    source = """
import aiopool

class Model:
    @aiopool.offload(backend="process")
    def score(self, text: str, *, boost: int = 0) -> float:
        return 1.0

async def main() -> None:
    reveal_type(await Model().score("a", boost=1))
    await Model().score("a", boost="much")
"""
    (script := tmp_path / "script.py").write_text(source)
    command = [sys.executable, "-m", "mypy", "--cache-dir", tmp_path, "--follow-imports=silent", script]
    report = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=False).stdout.splitlines()
    assert "Revealed type" in report[0]
    assert report[0].endswith('float"')
    assert 'Argument "boost"' in report[1]


async def test_what_a_handler_acts_on_is_refused_where_it_would_be_a_copy(pool, backend):
    fastapi = pytest.importorskip("fastapi")
    handler = pool.offload(lambda part: type(part))
    for part in fastapi.Response(), fastapi.BackgroundTasks(), fastapi.Request({"type": "http"}):
        if backend == "thread":
            assert await handler(part=part) is type(part)
        else:
            with pytest.raises(aiopool.SerializationError, match=f"{type(part).__name__} cannot go.*async def"):
                await handler(part=part)
