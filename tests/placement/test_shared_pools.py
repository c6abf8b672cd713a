"""`Pool.shared`."""

import asyncio
import os
from concurrent.futures import ThreadPoolExecutor

import pytest

import aiopool
from aiopool import Pool


async def test_one_pool_for_each_container_and_name():
    async with Pool.shared("a") as a, Pool.shared("b") as b, Pool.shared("a", container="other") as other:
        assert len({a, b, other}) == 3
        assert (Pool.shared("a", ""), Pool.shared("a", "other"), a.name) == (a, other, "a")


async def test_threads_that_ask_at_once_get_one_pool():
    with ThreadPoolExecutor(8) as threads:
        [pool] = set(threads.map(Pool.shared, ["raced"] * 64))
    await pool.aclose()


async def test_options_that_come_to_the_same_agree():
    cpu = min(os.sched_getaffinity(0))
    async with Pool.shared("agreed", cpus=[cpu], preload=["json"]) as pool:
        assert Pool.shared("agreed", cpus=range(cpu, cpu + 1), preload=("json",), threads=1, kill_grace=0.25) is pool


@pytest.mark.parametrize(
    ("option", "value"),
    [("threads", 3), ("backend", "process"), ("max_intra_op_parallelism", 2), ("initializer", int), ("nice", 1)],
)
async def test_conflicting_option_is_refused_by_name_and_changes_nothing(option, value):
    async with Pool.shared("contested", threads=2) as pool:
        with pytest.raises(ValueError, match=f"'contested' exists with {option}="):
            Pool.shared("contested", **{option: value})
        assert (Pool.shared("contested"), pool.num_workers(), await pool.schedule(int)) == (pool, 2, 0)


async def test_bad_arguments_are_refused_by_name_and_take_no_name():
    for name, arguments, options in [("name", [[]], {}), ("container", ["x", 1], {}), ("colour", ["x"], {"colour": 1})]:
        with pytest.raises(TypeError, match=name):
            Pool.shared(*arguments, **options)
    async with Pool.shared("x", threads=1):
        with pytest.raises(TypeError, match="colour"):
            Pool.shared("x", colour=1)


async def test_it_closes_with_its_last_user_and_frees_the_name(backend, make_loop):
    other = make_loop()
    async with Pool.shared("counted", backend=backend) as pool:
        await other.wait(Pool.shared("counted").__aenter__())
        pid = await pool.schedule(os.getpid, hint=(0, 1))
    assert await other.wait(pool.schedule(os.getpid, hint=(0, 1))) == pid
    await other.wait(pool.__aexit__(None, None, None))
    with pytest.raises(aiopool.PoolClosed):
        await pool.schedule(int)
    async with Pool.shared("counted", threads=5) as successor:
        assert successor.num_workers() == 5


async def test_entering_while_the_last_user_leaves_reopens_it_under_its_name(gate):
    pool = Pool.shared("returning")

    async def visit(fn):
        async with pool:
            return pool.submit(fn)

    leaving = asyncio.create_task(visit(gate.hold))
    await gate.entered()
    entering = asyncio.create_task(visit(int))
    await asyncio.sleep(0)
    same = Pool.shared("returning") is pool
    gate.open()
    assert (same, await (await leaving), await (await entering)) == (True, None, 0)


async def test_loops_enter_and_leave_at_will(make_loop):
    async def visit():
        total = 0
        for _ in range(40):
            async with Pool.shared("busy", threads=1) as pool:
                total += await pool.schedule(int, 1)
        return total

    assert await asyncio.gather(*(make_loop().wait(visit()) for _ in range(3))) == [40] * 3
