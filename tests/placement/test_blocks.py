"""Worker ids, fixed blocks, and how many workers run at once."""

import asyncio
import time

import numpy as np
import pytest

import aiopool
from aiopool import current_worker_id

from ..support import PATIENCE
from .rig import occupy


def meet(arrived):
    """A barrier for as many workers as the shared array has cells."""
    if arrived is not None:
        arrived[current_worker_id()] = 1
        deadline = time.monotonic() + PATIENCE
        while not arrived.all():
            assert time.monotonic() < deadline, f"only these workers came: {arrived}"
            time.sleep(0.005)
    return current_worker_id()


@pytest.mark.parametrize("size", [1, 2, 7, 30])
async def test_as_many_jobs_as_workers_all_run_at_once(make_pool, backend, size):
    pool = await make_pool(backend, size, nice=0)
    for quick_jobs in 0, 100 * size:  # After many quick calls, the pool takes `meet` for one that is worth batching.
        arrived = aiopool.zeros(size, np.int8)
        quick = [pool.submit(meet, None) for _ in range(quick_jobs)]
        waiting = [pool.submit(meet, arrived) for _ in range(size)]
        quick += [pool.submit(meet, None) for _ in range(quick_jobs)]
        assert sorted(await asyncio.gather(*waiting)) == list(range(size))
        await asyncio.gather(*quick)


@pytest.mark.parametrize("size", [3, 30])
async def test_as_many_blocks_or_items_as_workers_all_run_at_once(make_pool, backend, size):
    pool = await make_pool(backend, size, nice=0)
    for block_size in 1, None:
        arrived = aiopool.zeros(size, np.int8)
        await pool.parallel_for(size, lambda start, stop, cells: meet(cells), arrived, block_size=block_size)
        assert arrived.all()
    assert sorted(await pool.map(meet, [aiopool.zeros(size, np.int8)] * size)) == list(range(size))


def note_first_block(start, stop, worker_id, firsts, arrived):
    if not arrived[worker_id]:
        firsts[worker_id] = start
        meet(arrived)  # Nobody may finish and steal before everybody has begun.


@pytest.mark.parametrize("block_size", [None, 10])
async def test_repeated_parallel_for_starts_each_worker_on_the_same_range(four, make_loop, block_size):
    async def first_blocks():
        firsts, arrived = aiopool.zeros(4, int), aiopool.zeros(4, np.int8)
        await four.parallel_for_with_worker_id(400, note_first_block, firsts, arrived, block_size=block_size)
        return firsts.tolist()

    for _ in range(3):
        assert await first_blocks() == [0, 100, 200, 300]
        await four.schedule(int, hint=(2, 3))
    assert await make_loop().wait(first_blocks()) == [0, 100, 200, 300]


def use_scratch(start, stop, worker_id, scratch, owners):
    assert worker_id == current_worker_id()
    assert not scratch[worker_id]
    scratch[worker_id] = 1
    time.sleep(0)  # Lets in any other block that has this id.
    owners[start:stop] = worker_id + 1
    scratch[worker_id] = 0


async def test_an_id_belongs_to_one_block_at_a_time_even_across_calls(four):
    scratch, owners = aiopool.zeros(four.num_workers(), int), aiopool.zeros((3, 300), int)
    calls = [four.parallel_for_with_worker_id(300, use_scratch, scratch, row, block_size=1) for row in owners]
    await asyncio.gather(*calls)
    assert set(owners.flat) <= {1, 2, 3, 4}


async def test_the_caller_has_no_id_and_runs_no_block(pool, journal):
    await pool.parallel_for(1, lambda start, stop: journal.note(current_worker_id()))
    assert journal.read() == ["0"]
    assert current_worker_id() is None


async def test_each_backend_has_its_own_size():
    pool = aiopool.Pool(threads=3, processes=5, backend="process")
    assert [pool.num_workers(backend) for backend in (None, "thread", "process", "executor")] == [5, 3, 5, 0]
    with pytest.raises(ValueError, match="backend"):
        pool.num_workers("fibre")


@pytest.mark.parametrize("size", [1, 3])
async def test_num_shards_counts_the_blocks_that_block_size_makes(make_pool, backend, journal, size):
    pool = await make_pool(backend, size)
    cases = {
        (0, 4): [],
        (0, 0): [],
        (7, 0): ["0:7"],
        (7, 9): ["0:7"],
        (8, 4): ["0:4", "4:8"],
        (9, 4): ["0:4", "4:8", "8:9"],
        (3, 1): ["0:1", "1:2", "2:3"],
    }
    for (total, block_size), blocks in cases.items():
        before = len(journal.read())
        await pool.parallel_for(total, lambda start, stop: journal.note(f"{start}:{stop}"), block_size=block_size)
        assert sorted(journal.read()[before:]) == blocks
        assert pool.num_shards(total, block_size=block_size) == len(blocks)


def test_num_shards_is_exact_for_huge_ranges_and_refuses_bad_ones():
    assert aiopool.num_shards(2**62 + 1, block_size=np.int8(2)) == 2**61 + 1
    for error, total, block_size, name in [
        (ValueError, -1, 1, "total"),
        (TypeError, 1.5, 1, "total"),
        (ValueError, 1, -1, "block_size"),
        (TypeError, 1, None, "block_size"),
    ]:
        with pytest.raises(error, match=name):
            aiopool.num_shards(total, block_size=block_size)


MANY_ITEM_CALLS = {
    "parallel_for": lambda pool, body, **options: pool.parallel_for(20, body, **options),
    "with_worker_id": lambda pool, body, **options: pool.parallel_for_with_worker_id(20, body, **options),
    "parallel_reduce": lambda pool, body, **options: pool.parallel_reduce(20, body, min, **options),
    "map": lambda pool, body, **options: pool.map(body, range(20), **options),
    "map_blocks": lambda pool, body, **options: pool.map_blocks(body, np.ones(20), block_size=1, **options),
}


@pytest.mark.parametrize("call", MANY_ITEM_CALLS.values(), ids=MANY_ITEM_CALLS)
async def test_max_parallelism_leaves_the_other_workers_free(four, make_gate, call):
    blocks, others = make_gate(), make_gate()

    async def capped():
        await call(four, lambda first, *rest: blocks.hold(first), max_parallelism=2)

    running = asyncio.create_task(capped())
    await blocks.entered(2)
    await occupy(four, others, [2, 3])
    assert len(blocks.pids) == 2
    blocks.open()
    await running
    with pytest.raises(ValueError, match="max_parallelism"):
        await call(four, print, max_parallelism=0)
