"""What all many-item calls share: how they end, how they give way, and progress."""

import asyncio
import operator
import threading
import time

import anyio
import numpy as np
import pytest

import aiopool

from ..support import identity, run_script, until, until_cancelled


async def with_parallel_for(pool, count, visit, **options):
    await pool.parallel_for(count, lambda start, stop: visit(start), block_size=1, **options)


async def with_parallel_reduce(pool, count, visit, **options):
    await pool.parallel_reduce(
        count, lambda start, stop: visit(start), operator.is_, initial=0, block_size=1, **options
    )


async def with_map_blocks(pool, count, visit, **options):
    await pool.map_blocks(lambda block: [visit(item) for item in block], np.arange(count), block_size=1, **options)


async def with_awaited_map(pool, count, visit, **options):
    await pool.map(visit, range(count), **options)


async def with_iterated_map(pool, count, visit, **options):
    async with pool.map(visit, range(count), ordered=False, **options) as results:
        async for _ in results:
            pass


@pytest.fixture(params=[with_parallel_for, with_parallel_reduce, with_map_blocks, with_awaited_map, with_iterated_map])
def visit_all(request):
    """``await visit_all(pool, count, visit)`` calls ``visit`` on each index, through each call in turn."""
    return request.param


async def breathe(pool):
    """Let the loop and a worker go round, which is time for a call to end too early."""
    for _ in range(3):
        await pool.schedule(identity, None)


async def test_the_first_error_is_raised_itself_once_no_block_runs(pool, visit_all, make_gate):
    failing, slow, ended = make_gate(), make_gate(), make_gate()

    def visit(index):
        if index == 0:
            raise KeyError(failing.hold("first"))
        ended.mark(slow.hold())
        raise ValueError("second")

    call = asyncio.create_task(visit_all(pool, 2, visit, kill_grace=60))
    await failing.entered()
    await slow.entered()
    failing.open()
    await breathe(pool)
    assert not call.done()
    slow.open()
    with pytest.raises(KeyError, match="first"):
        await call
    assert len(ended.pids) == 1


@pytest.mark.parametrize("scope", ["asyncio", "anyio"])
async def test_a_cancelled_call_ends_when_no_block_runs_or_will(pool, visit_all, make_gate, scope):
    held, ended = make_gate(), make_gate()
    cancel_scope = anyio.CancelScope()

    async def run():
        with cancel_scope:
            await visit_all(pool, 1000, lambda index: ended.mark(held.hold()), kill_grace=60)

    call = asyncio.create_task(run())
    await held.entered(2)
    (call if scope == "asyncio" else cancel_scope).cancel()
    await until(lambda: pool.stats().queued == 0)
    for _ in range(10):
        await asyncio.sleep(0)
    assert not call.done()
    held.open()
    await asyncio.wait([call])
    assert call.cancelled() or cancel_scope.cancelled_caught
    assert len(ended.pids) == 2
    await breathe(pool)
    assert len(held.pids) == 2


@pytest.mark.parametrize("kind", ["thread", "process", "thread executor"])
async def test_a_timeout_reaches_the_running_block(pool, visit_all, gate):
    with pytest.raises(aiopool.JobTimeout):
        await visit_all(pool, 100, lambda index: until_cancelled(gate), timeout=0.1, kill_grace=60)
    assert len(gate.pids) % 2 == 0


async def test_a_call_that_waits_out_its_queue_timeout_never_runs(pool, visit_all, make_gate):
    busy, ran = make_gate(), make_gate()
    blockers = asyncio.gather(pool.submit(busy.hold), pool.submit(busy.hold))
    await busy.entered(2)
    with pytest.raises(aiopool.Overloaded):
        await visit_all(pool, 10, ran.mark, queue_timeout=0.01)
    busy.open()
    await blockers
    await breathe(pool)
    assert ran.pids == []


async def test_a_short_job_waits_only_for_the_block_in_hand(pool, visit_all, make_gate):
    first, later = make_gate(), make_gate()

    def visit(index):
        (later if len(first.pids) >= 2 else first).hold()
        time.sleep(0.002)  # A runner keeps its worker for a millisecond at least.

    call = asyncio.create_task(visit_all(pool, 20, visit))
    await first.entered(2)
    short = pool.submit(identity, 7)
    first.open()
    await until(short.done)  # Any further block holds its worker for good.
    later.open()
    await call


async def test_progress_rises_on_the_loop_and_ends_at_the_total(pool, visit_all, gate):
    reports = []

    def report(done, total):
        reports.append((done, total, threading.get_ident()))
        gate.open()

    await visit_all(pool, 2000, lambda index: gate.hold() if index == 1999 else None, progress=report)
    counts = [done for done, _, _ in reports]
    assert counts == sorted(set(counts))
    assert 2 <= len(counts) < 500
    assert counts[-1] == 2000
    assert {(total, thread) for _, total, thread in reports} == {(2000, threading.get_ident())}


@pytest.mark.parametrize("kind", ["thread"])
async def test_progress_of_nothing_is_complete(pool, visit_all):
    reports = []
    await visit_all(pool, 0, identity, progress=lambda *report: reports.append(report))
    assert reports == [(0, 0)]


async def test_progress_learns_an_unknown_total_at_the_end(pool, gate):
    reports = []

    def report(done, total):
        reports.append((done, total))
        gate.open()

    await pool.map(lambda item: item or gate.hold(), iter(range(5)), progress=report)
    assert reports[0][1] is None
    assert reports[-1] == (5, 5)


@pytest.mark.parametrize("kind", ["thread", "process"])
async def test_an_error_in_progress_ends_the_call(pool, visit_all, gate):
    with pytest.raises(ZeroDivisionError):
        await visit_all(pool, 2, lambda index: until_cancelled(gate) if index else None, progress=lambda *_: 1 / 0)


@pytest.mark.parametrize("kind", ["thread"])
async def test_a_failed_call_never_reports_completion(pool, visit_all):
    reports = []
    with pytest.raises(ZeroDivisionError):
        await visit_all(pool, 50, lambda index: 1 / (49 - int(index)), progress=lambda *report: reports.append(report))
    assert (50, 50) not in reports


@pytest.mark.parametrize("kind", ["thread"])
async def test_an_async_progress_callback_is_refused(pool, visit_all, gate):
    async def report(done, total):
        pass

    with pytest.raises(TypeError, match="progress"):
        await visit_all(pool, 5, gate.mark, progress=report)
    assert gate.pids == []


def test_progress_true_draws_a_bar(tmp_path):
    source = """
        import sys, aiopool
        sys.stderr = sys.stdout

        async def main():
            await aiopool.map(abs, range(321), progress=True)
            await aiopool.parallel_for(654, max, progress=True)

        aiopool.run(main())
    """
    output = run_script(tmp_path, source)
    assert "321/321" in output
    assert "654/654" in output
