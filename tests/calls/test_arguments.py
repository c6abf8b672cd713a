"""A bad argument is refused at once, by name."""

import asyncio
import functools
import subprocess
import sys

import pytest

import aiopool


@pytest.mark.parametrize(
    ("name", "value", "error"),
    [
        ("backend", "gpu", ValueError),
        ("backend", "executor", ValueError),
        ("backend", "process", ValueError),
        ("timeout", -1, ValueError),
        ("timeout", float("nan"), ValueError),
        ("queue_timeout", "1", TypeError),
        ("priority", 1.5, TypeError),
        ("hint", (1, 1), ValueError),
        ("hint", 3, TypeError),
        ("affinity", [1], TypeError),
        ("kill_grace", True, TypeError),
        ("max_parallelism", 0.5, TypeError),
        ("block_size", 2.0, TypeError),
        ("cost_per_unit", "1", TypeError),
    ],
)
async def test_bad_options(name, value, error):
    pool = aiopool.Pool(processes=0)
    with pytest.raises(error, match=name if value != "process" else value):
        pool.submit(print, **{name: value})
    with pytest.raises(error, match=name if value != "process" else value):
        await pool.parallel_for(0, print, **{name: value})
    await pool.aclose()


async def test_bad_functions_ranges_and_keywords(make_pool):
    pool, coroutine = await make_pool("thread"), asyncio.sleep(0)
    for total, error in (-1, ValueError), (1 << 63, ValueError), (2.0, TypeError), (True, TypeError), (None, TypeError):
        with pytest.raises(error, match="total"):
            await pool.parallel_for(total, print)
    with pytest.raises(ValueError, match="block_size"):
        await pool.parallel_for(1, print, block_size=-1)
    with pytest.raises(TypeError, match=r"'base'.*functools\.partial"):
        await pool.schedule(int, "7", base=8)
    with pytest.raises(TypeError, match=r"fn must be callable.*without calling it"):
        await pool.schedule(coroutine)
    coroutine.close()


@pytest.mark.parametrize(
    ("name", "value", "error"),
    [
        ("threads", -1, ValueError),
        ("processes", 1.0, TypeError),
        ("backend", "gpu", ValueError),
        ("name", 3, TypeError),
        ("workers", 2, TypeError),
        ("initializer", "load", TypeError),
        ("preload", "numpy", TypeError),
        ("max_pending", -1, ValueError),
        ("low_latency", "no", TypeError),
        ("max_intra_op_parallelism", 0, ValueError),
        ("context_vars", ["id"], TypeError),
        ("executor", object(), TypeError),
    ],
)
def test_bad_pool_options(name, value, error):
    with pytest.raises(error, match=name):
        aiopool.Pool(**{name: value})


TYPED = """
from typing import assert_type
import aiopool
def parse(text: str, base: int) -> list[int]: return []
async def fetch(text: str) -> bytes: return b""
def body(start: int, stop: int, scale: float) -> None: ...
async def main(pool: aiopool.Pool) -> None:
    assert_type(await aiopool.schedule(parse, "7", 8), list[int])
    assert_type(await pool.schedule(fetch, "7", backend="process"), bytes)
    assert_type(await pool.submit(parse, "7", 8), list[int])
    await aiopool.parallel_for(3, body, 2.0, block_size=1)
    await aiopool.schedule(parse, 7, 8)  # wrong
    await pool.schedule(parse, "7")  # wrong
    await pool.schedule(fetch, "7", backend="gpu")  # wrong
    await pool.parallel_for(3, body, "2")  # wrong
"""


def test_a_type_checker_infers_results_and_flags_wrong_arguments(tmp_path, pytestconfig):
    pytest.importorskip("mypy")
    (tmp_path / "typed.py").write_text(TYPED)
    command = [sys.executable, "-m", "mypy", "--follow-imports=silent", str(tmp_path / "typed.py")]
    done = subprocess.run(command, cwd=pytestconfig.rootpath, capture_output=True, text=True, check=False)
    flagged = {int(line.split(":")[1]) for line in done.stdout.splitlines() if ": error:" in line}
    assert flagged == {n for n, line in enumerate(TYPED.splitlines(), 1) if line.endswith("# wrong")}, done.stdout


@pytest.mark.parametrize("name, good, bad", [("priority", 2, 2.0), ("timeout", 1, True), ("hint", (0, 1), (0, 1.0))])
async def test_a_bad_option_is_refused_after_an_equal_good_one(pool, name, good, bad):
    assert await pool.schedule(abs, -1, **{name: good}) == 1
    with pytest.raises(TypeError, match=name):
        await pool.schedule(abs, -1, **{name: bad})


async def test_a_generator_as_a_body_is_refused_however_it_is_wrapped(pool):
    def lazy(start, stop, out):
        yield

    class Lazy:
        async def __call__(self, start, stop):
            yield

    for body in functools.partial(lazy, out=[]), lambda *block: lazy(*block, []), Lazy():
        with pytest.raises(TypeError, match="fn must not be a generator"):
            await pool.parallel_for(4, body)
