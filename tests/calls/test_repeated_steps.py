"""A `parallel_for` that is called again and again, and BLAS beside worker threads."""

import asyncio
import os
import time

import numpy as np
import pytest
import threadpoolctl

import aiopool
from aiopool._core.range_table import CostModel
from aiopool._parallel.history import History

from ..support import until, until_cancelled

pytestmark = pytest.mark.quick


def play(costs, skewed=False, workers=2):
    """Return the number of blocks chosen for calls with these costs, and the time that splitting lost in all."""
    history, choices, lost = History(), [], 0.0
    for cost in costs:
        choices.append(blocks := history.split(workers))
        if blocks:
            times = [cost] if skewed else [cost / blocks] * blocks
            history.note_split(times)
            lost += max(times) - cost / workers
        else:
            history.note_adaptive(CostModel(spent=cost / workers + 150e-6), workers)
    return choices, lost


@pytest.mark.parametrize(("cost", "blocks"), [(20e-6, 1), (600e-6, 3), (0.004, 8), (0.1, 0)])
def test_a_steady_step_gets_the_workers_that_it_is_worth(cost, blocks):
    choices, _ = play([cost] * 20, workers=8)
    assert choices[:4] == [0] * 4
    assert choices[10:] == [blocks] * 10


@pytest.mark.parametrize(("costs", "skewed"), [([20e-6] * 9 + [0.1], False), ([0.004], True)])
def test_splitting_an_irregular_body_loses_little(costs, skewed):
    costs = costs * (20_000 // len(costs))
    assert play(costs, skewed=skewed)[1] < 0.05 * sum(costs)


@pytest.fixture
def always_split(monkeypatch):
    monkeypatch.setattr(History, "split", lambda history, workers: workers)
    monkeypatch.setattr(History, "note_split", lambda history, times: None)


def note(start, stop, worker_id, counts, stops):
    assert worker_id == aiopool.current_worker_id()
    counts[start:stop] += 1
    stops[start] = stop


async def test_repeated_calls_cover_the_range_once_and_come_to_be_one_share(pool):
    counts, stops, calls = aiopool.zeros(50, int), aiopool.zeros(50, int), 0
    while np.flatnonzero(stops).tolist() != [0, 3]:  # A small block, and then the rest.
        stops[:] = 0
        await pool.parallel_for_with_worker_id(50, note, counts, stops)
        calls += 1
        assert counts.tolist() == [calls] * 50
    assert pool.stats().completed == calls


@pytest.mark.parametrize("total", [1, 2, 7])
async def test_a_split_covers_the_range_once(pool, always_split, total):
    counts, stops = aiopool.zeros((2, total), int)
    await pool.parallel_for_with_worker_id(total, note, counts, stops)
    assert counts.tolist() == [1] * total
    assert np.count_nonzero(stops) == min(total, 4)


def hold_or_note(start, stop, gates, counts):
    if gates and start:
        gates[0].hold()
    elif gates:
        time.sleep(0.02)  # Far more than its history allows the first block.
    counts[start:stop] += 1


async def test_a_call_that_turns_slow_is_shared_out_again(pool, gate, monkeypatch):
    counts = aiopool.zeros(1000, int)
    for _ in range(10):
        await pool.parallel_for(1000, hold_or_note, [], counts)
    monkeypatch.setattr(History, "split", lambda history, workers: setattr(history, "work", 20e-6) or 1)
    call = asyncio.create_task(pool.parallel_for(1000, hold_or_note, [gate], counts))
    await gate.entered(2)
    gate.open()
    await call
    assert counts.tolist() == [11] * 1000


async def test_a_split_raises_its_first_error_once_no_block_runs(pool, always_split, gate):
    def body(start, stop):
        if start:
            until_cancelled(gate)
        else:
            while not gate.pids:
                pass
            raise KeyError("first")

    with pytest.raises(KeyError, match="first"):
        await pool.parallel_for(2, body, kill_grace=30)
    assert len(gate.pids) == 2


async def test_a_split_times_out(pool, always_split, gate):
    with pytest.raises(aiopool.JobTimeout):
        await pool.parallel_for(2, lambda start, stop: until_cancelled(gate), timeout=0.02)
    await until(lambda: not pool.stats().running)


async def test_a_split_loses_no_write(processes, always_split):
    with pytest.raises(ValueError, match=r"read-only|aiopool\.share"):
        await processes.parallel_for(4, lambda start, stop, out: np.add.at(out, [start], 1), np.zeros(4))


def blas_threads():
    return {library["num_threads"] for library in threadpoolctl.threadpool_info() if library["user_api"] == "blas"}


@pytest.mark.leaves_resources
@pytest.mark.parametrize("fails", [False, True])
async def test_blas_shares_the_cpus_only_while_several_threads_run_blocks(make_pool, fails):
    cpus, seen = aiopool.Pool().num_workers(), []

    def body(block):
        seen.append(blas_threads())
        return block[:0] if fails else block

    pool = await make_pool("thread", cpus + 1)
    with threadpoolctl.threadpool_limits(3):
        try:
            await pool.map_blocks(body, np.ones(cpus + 1), block_size=1)
        except ValueError:
            assert fails
        assert set().union(*seen[: 1 if fails else None]) == {1}  # The first error lifts the limit.
        assert blas_threads() == {3}
        await pool.parallel_for(1, lambda start, stop: seen.append(blas_threads()))
        assert seen[-1] == {3}
    with threadpoolctl.threadpool_limits(2):  # We have left control of the library to whoever wants it next.
        assert blas_threads() == {2}


async def test_brief_thread_jobs_see_every_cpu_that_the_pool_may_use(make_pool):
    pool = await make_pool("thread")
    assert {frozenset(await pool.schedule(os.sched_getaffinity, 0)) for _ in range(3000)} == {
        frozenset(os.sched_getaffinity(0))
    }
