"""Tests that every cluster must pass. A module that imports them supplies an ``executor`` with two workers."""

import asyncio
import operator

import numpy as np
import pytest

import aiopool

from ..support import identity


@pytest.fixture
async def pool(executor, make_gate):
    pool = aiopool.Pool(executor=executor, backend="executor")
    await pool.start()
    yield pool
    for gate in make_gate.gates:
        gate.open()
    await pool.aclose(cancel=True)


async def test_closures_and_coroutines_run(pool):
    async def add(value):
        await asyncio.sleep(0)
        return value + offset

    offset = 3
    assert await pool.schedule(add, 4) == 7


async def test_an_error_arrives_as_its_own_type(pool):
    with pytest.raises(KeyError, match="missing") as caught:
        await pool.schedule(lambda: {}["missing"])
    assert type(caught.value) is KeyError


async def test_equal_calls_each_run(pool, gate):
    for _ in range(10):
        await pool.schedule(gate.mark)
    assert len(gate.pids) == 10


async def test_map_keeps_order(pool):
    assert await pool.map(operator.mul, range(3000), range(3000)) == [item * item for item in range(3000)]


async def test_map_blocks_sends_each_block_alone(pool):
    def smooth(block):
        assert block.base is None or memoryview(block.base).nbytes == block.nbytes
        return np.convolve(block, [1, 2, 1], "same")

    signal = np.arange(400_000)
    assert np.array_equal(await pool.map_blocks(smooth, signal, halo=1), np.convolve(signal, [1, 2, 1], "same"))


async def test_a_reduction_has_the_same_bits_as_on_threads(pool):
    values = np.random.default_rng(0).standard_normal(100_000)
    call = len(values), lambda start, stop: values[start:stop].sum(), operator.add
    assert await pool.parallel_reduce(*call) == await pool.parallel_reduce(*call, backend="thread")


async def test_a_writable_shared_array_is_refused(pool):
    with pytest.raises(aiopool.SerializationError, match="writes could not come back"):
        await pool.schedule(identity, aiopool.zeros(4))


async def test_a_failed_call_waits_for_its_running_block(pool, make_gate):
    failing, slow, ended = make_gate(), make_gate(), make_gate()

    def body(start, stop):
        if start == 0:
            raise ValueError(failing.hold("first"))
        try:
            slow.hold()
        finally:
            ended.mark()

    call = asyncio.create_task(pool.parallel_for(2, body, block_size=1))
    await failing.entered()
    await slow.entered()
    failing.open()
    await asyncio.wait([call], timeout=0.8)  # Time in which to end too early, and past `kill_grace`.
    assert ended.pids or not call.done()
    slow.open()
    with pytest.raises(ValueError, match="first"):
        await call
    assert len(ended.pids) == 1


async def test_a_handles_calls_run_on_the_loop_of_its_setup(pool):
    async def setup():
        return asyncio.get_running_loop()

    async def same(loop):
        return loop is asyncio.get_running_loop()

    async with await pool.register(same, setup=setup) as handle:
        assert await asyncio.gather(*[handle() for _ in range(10)]) == [True] * 10
