"""Interleavings and accidents inside the pool itself, each forced."""

import asyncio
import functools
import os
import sys
import threading

import pytest

import aiopool
from aiopool._core.slots import Slots

from .support import run_script, until, until_cancelled

pytestmark = pytest.mark.quick


def fail_by_turns(first, second):
    """Worker 0 fails at once, and worker 1 when its gate opens."""
    (second.hold if aiopool.current_worker_id() else first.mark)()
    raise ConnectionError("no database")


async def test_workers_that_fail_to_start_by_turns_still_fail_the_call(backend, make_gate, monkeypatch):
    first, second = make_gate(), make_gate()
    monkeypatch.setattr("aiopool._core.slots._RETRY_AFTER", 0.05)
    pool = aiopool.Pool(2, 2, backend, initializer=functools.partial(fail_by_turns, first, second))
    call = pool.submit(abs, 1)
    await first.entered()
    await second.entered()
    await asyncio.wait([call], timeout=0.2)  # Several pauses long: time enough for a wrong restart of worker 0.
    second.open()
    with pytest.raises(ConnectionError):
        await call
    await pool.aclose()
    assert len(first.pids) == 1


async def test_closing_cancels_a_job_that_a_thread_is_just_taking_up(make_pool, make_gate):
    pool = await make_pool("thread", 1)
    first, second = make_gate(), make_gate()
    claimed, resume = threading.Event(), threading.Event()

    def pause_after_claim(frame, event, called):
        if event == "c_return" and frame.f_code.co_name == "claim" and called.__name__ == "remove":
            sys.setprofile(None)
            claimed.set()
            resume.wait()

    def arm():
        first.hold()
        sys.setprofile(pause_after_claim)

    _, missed = pool.submit(arm), pool.submit(until_cancelled, second)
    first.open()
    await until(claimed.is_set)
    closing = asyncio.create_task(pool.aclose(cancel=True))
    await asyncio.sleep(0)
    resume.set()
    await closing
    assert missed.cancelled()
    assert not second.pids


@pytest.mark.parametrize("leave", [sys.exit, pytest.fail])
async def test_a_callback_that_exits_costs_no_other_job(make_pool, backend, gate, caplog, leave):
    executor = (await make_pool(backend, 1)).as_executor()
    executor.submit(gate.hold).add_done_callback(lambda _: leave("early"))
    rest = [executor.submit(abs, -number) for number in range(5)]
    gate.open()
    assert await asyncio.gather(*map(asyncio.wrap_future, rest)) == [0, 1, 2, 3, 4]
    await until(lambda: "callback" in caplog.text)
    caplog.clear()


async def test_a_lock_that_ctrl_c_left_held_does_not_keep_the_pool_from_closing(make_pool, backend):
    pool = await make_pool(backend, 1)
    pool._runtime.dispatcher(backend).lock.__enter__()
    await pool.aclose()
    with pytest.raises(aiopool.PoolClosed):
        await pool.schedule(abs, 1)


def hold_block(start, stop, gate):
    gate.hold()


async def test_cancelling_every_task_does_not_end_a_call_before_its_blocks(make_pool, gate):
    pool = await make_pool("thread")
    others = asyncio.all_tasks()
    call = asyncio.create_task(pool.parallel_for(2, hold_block, gate, block_size=1))
    await gate.entered(2)
    for _ in range(20):
        for task in asyncio.all_tasks() - others:
            task.cancel()
        await asyncio.sleep(0)
    assert not call.done()
    gate.open()
    await asyncio.wait([call])
    assert call.cancelled()


def test_a_dead_worker_does_not_kill_a_caller_that_dies_of_sigpipe(tmp_path):
    program = """
        import asyncio, os, signal, threading, aiopool, psutil

        async def main():
            async with aiopool.Pool(processes=1, backend="process") as pool:
                worker = psutil.Process(await pool.schedule(os.getpid))
                held, resume = threading.Event(), threading.Event()
                pool._runtime.supervisor.defer(lambda: (held.set(), resume.wait()))  # It must not hear of the death.
                held.wait()
                worker.kill()
                worker.wait()
                call = pool.submit(len, bytes(100_000))
                resume.set()
                print(await call)

        signal.signal(signal.SIGPIPE, signal.SIG_DFL)
        asyncio.run(main())
    """
    assert run_script(tmp_path, program) == "100000\n"


async def test_a_worker_that_is_interrupted_in_an_import_is_replaced(make_pool, gate, tmp_path, monkeypatch):
    (tmp_path / "endless.py").write_text("import builtins\nbuiltins.gate.hold()\n")
    monkeypatch.syspath_prepend(tmp_path)
    pool = await make_pool("process", 1, kill_grace=0.5)

    def load():
        import builtins

        builtins.gate = gate
        import endless  # noqa: F401

    job = pool.submit(load)
    [interrupted] = await gate.entered()
    job.cancel()
    assert await pool.schedule(os.getpid) != interrupted


async def test_a_worker_that_is_just_coming_up_counts_as_free(gate, monkeypatch):
    arrived, up, resume = Slots.mark_up, threading.Event(), threading.Event()

    def pause_once_up(slots, slot):
        arrived(slots, slot)
        up.set()
        resume.wait(0.2)  # The second call waits for our lock, unless it wrongly does without.

    first_call_queued = threading.Event()
    monkeypatch.setattr(Slots, "mark_up", pause_once_up)
    pool = aiopool.Pool(2, max_pending=0, initializer=first_call_queued.wait)
    try:
        first = pool.submit(gate.hold, 1)
        first_call_queued.set()
        up.wait()
        second = pool.submit(gate.hold, 2)
    finally:
        resume.set()
        gate.open()
        await pool.aclose()
    assert await asyncio.gather(first, second) == [1, 2]


@pytest.mark.parametrize("importer", ["aiopool.zeros", "jobs.submit(numpy.ones, 3).result()"])
def test_a_fork_waits_for_an_import_of_ours_on_another_thread(tmp_path, importer):
    source = f"""
        import os, signal, threading, time, warnings
        import aiopool, numpy

        warnings.simplefilter("ignore", DeprecationWarning)
        importing, forking = threading.Event(), threading.Event()

        def pause_in_mid_import(frame, event, argument):
            if frame.f_globals["__name__"] == "aiopool._pickling.arrays" and not importing.is_set():
                importing.set()
                forking.wait()
                time.sleep(0.2)  # Time in which to fork too early.

        threading.setprofile(pause_in_mid_import)
        jobs = aiopool.Pool(0, 1, "process").as_executor()
        os.register_at_fork(before=forking.set)
        threading.Thread(target=lambda: {importer}).start()
        importing.wait()
        if not (child := os.fork()):
            signal.alarm(20)
            os._exit(len(aiopool.zeros(7)))
        print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
    """
    assert run_script(tmp_path, source) == "7\n"
