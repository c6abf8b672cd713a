"""A `KeyboardInterrupt` at each point of a call where Python can raise one."""

import asyncio
import contextlib
import gc
import os
import sys

import pytest

import aiopool

from ..support import PATIENCE

PACKAGE = os.path.dirname(aiopool.__file__)


async def schedule(pool):
    await pool.schedule(str.upper, "text")


async def fan_out(pool):
    futures = [pool.submit(abs, number) for number in range(6)]
    futures[4].cancel()
    await asyncio.wait(futures)


async def parallel_for(pool):
    await pool.parallel_for(4, max, block_size=1)


async def iterate(pool):
    async with pool.map(abs, range(4)) as results:
        async for _ in results:
            pass


async def handle(pool):
    async with await pool.register(max, 1) as function:
        await function(2)


async def executor(pool):
    await asyncio.wrap_future(pool.as_executor().submit(abs, 1))


class Interrupter:
    """Raises at the first point that it has not raised at before: a function's start, or the return of a C call."""

    def __init__(self):
        self.tried, self.point = set(), None

    def __call__(self, frame, event, argument):
        if event in ("call", "c_return") and frame.f_code.co_filename.startswith(PACKAGE):
            caller = frame.f_back  # A lock's exit is another point for each of its users.
            point = frame.f_code.co_filename, frame.f_lineno, frame.f_lasti, event, caller and caller.f_code.co_name
            if point not in self.tried:
                self.tried.add(point)
                self.point = point
                raise KeyboardInterrupt


async def cancel_other_tasks():
    others = asyncio.all_tasks() - {asyncio.current_task()}
    for task in others:
        task.cancel()
    await asyncio.gather(*others, return_exceptions=True)


async def twice(call, pool):
    """A loop's first call takes another path than its later ones."""
    await call(pool)
    await call(pool)


def ends(loop, coroutine):
    task = loop.create_task(coroutine)
    task.add_done_callback(lambda _: loop.stop())
    deadline = loop.call_later(PATIENCE, loop.stop)
    loop.run_forever()
    deadline.cancel()
    return task.done() and task.result() is None


def interrupt_and_close(pool, call, interrupter):
    """Returns whether there was a point left to interrupt."""
    interrupter.point = None
    with contextlib.closing(asyncio.new_event_loop()) as loop:
        loop.set_exception_handler(lambda loop, context: None)
        loop.run_until_complete(pool.start())
        task = loop.create_task(twice(call, pool))
        with contextlib.suppress(KeyboardInterrupt):
            try:
                sys.setprofile(interrupter)
                loop.run_until_complete(asyncio.wait([task]))
            finally:
                sys.setprofile(None)
        steps = [cancel_other_tasks(), pool.aclose(cancel=True)]  # The order of asyncio.run.
        if len(interrupter.tried) % 2:  # A program that catches the interrupt may close first.
            steps.reverse()
        assert all(ends(loop, step) for step in steps), interrupter.point
    return interrupter.point is not None


# An interrupt can land between making a coroutine or opening a descriptor and taking care of it, or in a finalizer.
@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning", "ignore::RuntimeWarning")
@pytest.mark.leaves_resources
@pytest.mark.timeout(600)
def test_tasks_can_be_cancelled_and_the_pool_closed(backend, monkeypatch):
    monkeypatch.setattr("aiopool._core.supervisor.TICK", 0.001)
    monkeypatch.setattr("aiopool._core.futures._RECHECK", 0.001)
    interrupter = Interrupter()
    for call in schedule, fan_out, parallel_for, iterate, handle, executor:
        before = len(interrupter.tried)
        while interrupt_and_close(aiopool.Pool(2, 2, backend), call, interrupter):
            pass
        assert len(interrupter.tried) > before
    gc.collect()
