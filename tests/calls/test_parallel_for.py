"""`parallel_for`."""

import asyncio
import time

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import aiopool

pytestmark = pytest.mark.quick

one_pool = settings(suppress_health_check=[HealthCheck.function_scoped_fixture])


@pytest.fixture(params=[1, 3])
def blocks_of(request, backend):
    """Run a `parallel_for`, check that it covered each index once, and return its blocks."""
    pool = aiopool.Pool(threads=request.param, processes=request.param, backend=backend)

    def body(start, stop, counts, stops):
        assert (type(start), type(stop)) == (int, int)
        assert 0 <= start < stop <= len(counts)
        counts[start:stop] += 1
        stops[start] = stop
        return (unpicklable for unpicklable in ())

    def run(total, **options):
        counts, stops = aiopool.zeros(total, int), aiopool.zeros(total, int)
        assert runner.run(pool.parallel_for(total, body, counts, stops, **options)) is None
        assert np.all(counts == 1)
        return [(start, stops[start]) for start in np.flatnonzero(stops)]

    with asyncio.Runner() as runner:
        yield run
        runner.run(pool.aclose())


@one_pool
@given(st.integers(0, 50) | st.integers(0, 100_000), st.none() | st.floats(0, 1e12), st.none() | st.integers(1, 4))
def test_blocks_cover_the_range_exactly_once(blocks_of, total, cost, limit):
    blocks = blocks_of(np.int64(total), cost_per_unit=cost, max_parallelism=limit)
    assert sum(stop - start for start, stop in blocks) == total


@one_pool
@given(st.integers(0, 500), st.integers(0, 20) | st.integers(0, 1 << 70))
def test_block_size_fixes_the_blocks(blocks_of, total, size):
    step = size or total or 1
    assert blocks_of(total, block_size=size) == [(at, min(at + step, total)) for at in range(0, total, step)]


async def test_a_huge_range_of_cheap_units_ends(pool):
    covered = aiopool.zeros(2, int)

    async def body(start, stop):
        await asyncio.sleep(0)
        covered[aiopool.current_worker_id()] += stop - start

    await pool.parallel_for(1 << 50, body)
    assert covered.sum() == 1 << 50


async def test_calls_at_once_do_not_mix(pool):
    counts = aiopool.zeros((20, 1000), int)
    await asyncio.gather(*(pool.parallel_for(1000, lambda a, b, row: row[a:b].__iadd__(1), row) for row in counts))
    assert np.all(counts == 1)


async def test_the_range_of_a_stuck_worker_is_stolen_while_the_loop_is_blocked(pool, gate):
    done = aiopool.zeros(200, bool)

    def body(start, stop):
        if start == 0:
            gate.hold()
        done[start] = True

    task = asyncio.create_task(pool.parallel_for(200, body, block_size=1))
    await gate.entered()
    while not done[1:].all():
        time.sleep(0.002)
    assert not task.done()
    gate.open()
    await task
    assert done.all()


async def test_a_short_job_waits_only_for_the_block_in_hand(pool, gate):
    def body(start, stop):
        gate.mark()
        time.sleep(0.002)

    task = asyncio.create_task(pool.parallel_for(10**9, body, block_size=1))
    await gate.entered(4)
    for _ in range(5):
        assert await pool.schedule(abs, -1) == 1
    await gate.entered(len(gate.pids) + 4)
    task.cancel()
    with pytest.raises(asyncio.CancelledError):
        await task


async def test_the_first_error_ends_the_call(pool):
    with pytest.raises(ZeroDivisionError):
        await pool.parallel_for(10**12, lambda start, stop: 1 / (start - 3), block_size=1)
