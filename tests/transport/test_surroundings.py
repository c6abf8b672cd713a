"""A job finds the caller's directory, path, environment and streams, and random state of its own."""

import asyncio
import contextlib
import io
import os
import random
import subprocess
import sys

import numpy as np
import pytest

from ..support import PATIENCE, run_script


def place():
    return os.getcwd(), sys.path, os.environ.get("AIOPOOL_TEST_VALUE")


async def test_directory_path_and_environment_follow_the_caller(make_pool, tmp_path, monkeypatch):
    pool = await make_pool("process", 1)
    for change in (
        lambda: monkeypatch.chdir(tmp_path),
        lambda: monkeypatch.syspath_prepend(tmp_path),
        lambda: monkeypatch.setenv("AIOPOOL_TEST_VALUE", "é \udcff"),
        lambda: monkeypatch.setenv("AIOPOOL_TEST_VALUE", ""),
        lambda: monkeypatch.delenv("AIOPOOL_TEST_VALUE"),
        monkeypatch.undo,
    ):
        change()
        assert await pool.schedule(place) == place()


async def test_what_a_job_changes_does_not_reach_the_next(make_pool, tmp_path):
    def wander():
        os.chdir(tmp_path)
        sys.path.append("nowhere")
        os.environ["AIOPOOL_TEST_VALUE"] = "left over"

    pool = await make_pool("process", 1)
    results = await asyncio.gather(*(pool.submit(fn) for _ in range(20) for fn in (wander, place)))
    assert results == [None, place()] * 20


async def test_a_module_written_after_the_workers_started_is_found(processes, make_module):
    for value in range(3):
        assert await processes.schedule(make_module(f"def job(): return {value}").job) == value


def test_a_module_of_a_directory_that_the_caller_has_left_still_works(tmp_path):
    (tmp_path / "local.py").write_text("def job(): return 1")
    program = """if True:
        import os, aiopool, local
        async def main():
            for _ in range(2):
                async with aiopool.Pool(processes=1, backend="process") as pool:
                    print(await pool.schedule(local.job))
                os.chdir("/")
        aiopool.run(main())
    """
    output = subprocess.check_output([sys.executable, "-c", program], cwd=tmp_path, timeout=PATIENCE)
    assert output.split() == [b"1", b"1"]


@pytest.mark.parametrize("preload", [[], ["random", "numpy.random"]])
async def test_each_worker_has_its_own_random_state(make_pool, gate, preload):
    pool = await make_pool("process", 3, preload=preload)
    jobs = [pool.submit(lambda: gate.hold((random.random(), np.random.random()))) for _ in range(3)]
    await gate.entered(3)
    gate.open()
    assert len({number for pair in await asyncio.gather(*jobs) for number in pair}) == 6


async def test_prints_reach_replaced_streams_before_the_result(processes):
    def speak():
        print("héllo", end="")
        print("oops", file=sys.stderr)

    with contextlib.redirect_stdout(io.StringIO()) as out, contextlib.redirect_stderr(io.StringIO()) as err:
        await processes.schedule(speak)
    assert (out.getvalue(), err.getvalue()) == ("héllo", "oops\n")


def test_prints_reach_the_real_stream_once(tmp_path):
    script = """
        import os, aiopool
        def speak():
            print("python", end=" ", flush=True)
            os.write(1, b"descriptor ")
            print("unflushed", end=" ")
        async def main():
            await aiopool.schedule(speak, backend="process")
            print("caller")
        aiopool.run(main())
    """
    assert run_script(tmp_path, script) == "python descriptor unflushed caller\n"


def test_a_job_cannot_read_the_callers_input():
    program = """if True:
        import sys, aiopool
        print(repr(aiopool.run(aiopool.schedule(lambda: sys.stdin.read(), backend="process"))), sys.stdin.read())
    """
    assert subprocess.check_output([sys.executable, "-c", program], input=b"mine", timeout=PATIENCE) == b"'' mine\n"


async def test_functions_of_the_global_generators_draw_from_the_workers_own(processes):
    for draw in random.random, random.gauss, np.random.rand:
        numbers = [await processes.schedule(draw) for _ in range(5)]
        numbers += await processes.map(lambda _, draw=draw: draw(), range(100))
        assert len(set(numbers)) == 105
    assert await processes.schedule(random.Random(1).random) == random.Random(1).random()
    assert await processes.schedule(np.random.RandomState(1).rand) == np.random.RandomState(1).rand()


async def test_a_stream_that_a_job_replaces_is_back_for_the_next(make_pool):
    class Mute:
        write, fileno = len, lambda self: 1

    pool = await make_pool("process", 1)
    await pool.schedule(lambda: setattr(sys, "stdout", Mute()))
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        await pool.schedule(print, "heard")
    assert printed.getvalue() == "heard\n"


@pytest.mark.parametrize("buffer", ["buffer", "detach()"])
def test_a_job_may_wrap_a_stream_anew(tmp_path, buffer):
    source = f"""
        import gc, io, sys
        import aiopool

        def rewrap():
            sys.stdout = io.TextIOWrapper(sys.stdout.{buffer}, encoding="utf-8")

        async def main():
            async with aiopool.Pool(0, 1, "process") as pool:
                await pool.schedule(rewrap)
                await pool.schedule(gc.collect)
                await pool.schedule(print, "first")
                print("second", flush=True)

        aiopool.run(main())
    """
    assert run_script(tmp_path, source) == "first\nsecond\n"


async def test_a_worker_has_the_callers_arguments_however_many(make_pool, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["script.py", *map(str, range(100_000))])
    pool = await make_pool("process", 1, stack_size=16 << 20)
    assert await pool.schedule(lambda: sys.argv) == sys.argv
