"""Promise 4: a job's exception arrives as itself, and never as control flow."""

import asyncio
import pickle
import traceback

import pytest

import aiopool
from aiopool import JobError

from . import raisers
from .jobs import Ignoring
from .raisers import KeywordOnly, raise_new
from .tools import outcomes

CONTROL_FLOW = [StopIteration, StopAsyncIteration, GeneratorExit, SystemExit, KeyboardInterrupt, asyncio.CancelledError]


async def error_of(pool, *call):
    job = pool.submit(*call)
    await asyncio.wait([job])
    return job.exception()


def shown(error):
    return "".join(traceback.format_exception(error))


async def test_type_text_and_attributes_survive(pool, bystander, subtests):
    async with bystander(pool):
        for name, (make, attributes) in raisers.REBUILT.items():
            with subtests.test(name):
                error, original = await error_of(pool, raisers.raise_named, name), make()
                assert (type(error), str(error)) == (type(original), str(original))
                for attribute in attributes.split():
                    assert getattr(error, attribute) == getattr(original, attribute)


async def test_a_falsy_exception_is_raised_by_every_call(pool):
    def fail(*ignored, falsy=raisers.Falsy):
        raise falsy

    handle = await pool.register(fail)
    for call in (
        lambda: pool.schedule(fail),
        lambda: pool.parallel_for(10, fail),
        lambda: pool.parallel_reduce(10, fail, max),
        lambda: pool.map_blocks(fail, [1, 2, 3]),
        lambda: pool.map(fail, range(10)),
        lambda: anext(aiter(pool.map(fail, range(1)))),
        lambda: pool.register(print, setup=fail),
        lambda: asyncio.to_thread(lambda: [pool.as_executor().submit(fail).exception()]),
        handle,
    ):
        try:
            (error,) = await call()
        except raisers.Falsy as raised:
            error = raised
        assert type(error) is raisers.Falsy


async def test_an_exception_without_text(pool):
    assert type(await error_of(pool, raise_new, raisers.Mute)) is raisers.Mute


async def test_one_that_cannot_be_rebuilt_is_a_job_error_with_its_text(processes, bystander):
    async with bystander(processes):
        for cls in raisers.Locked, raisers.ComesBackBroken, raisers.ComesBackAsText:
            with pytest.raises(JobError, match=f"{cls.__name__}: the text") as caught:
                await processes.schedule(raise_new, cls, "the text")
            assert "in raise_new" in shown(caught.value)


async def test_getstate_decides_what_travels(processes):
    error = await error_of(processes, raise_new, raisers.DropsItsLock, "the text")
    assert (type(error), str(error), vars(error)) == (raisers.DropsItsLock, "the text", {"kept": 1})


async def test_chain_notes_and_traceback(pool):
    with pytest.raises(KeywordOnly) as caught:
        await pool.schedule(raisers.chain)
    error = caught.value
    assert error.__notes__ == ["a note"]
    assert "middle" in str(error.__cause__)
    assert type(error.__cause__.__context__) is KeyError
    assert "raise error from middle" in shown(error)
    assert "# The innermost line." in shown(error)


async def test_a_bad_member_does_not_spoil_its_group(processes):
    error = await error_of(processes, raisers.group)
    first, nested = error.exceptions
    assert (type(error), error.message, error.__suppress_context__) == (ExceptionGroup, "outer", True)
    assert "in inner" in shown(first)
    assert [type(member) for member in nested.exceptions] == [KeywordOnly, JobError]


async def test_a_long_circular_chain(processes):
    first = error = await error_of(processes, raisers.long_circle)
    for number in range(3000):
        assert error.args == (number,)
        error = error.__cause__
    assert error is first


async def test_endless_recursion(pool):
    error = await error_of(pool, raisers.recurse)
    assert type(error) is RecursionError
    assert "in recurse" in shown(error)


async def test_a_returned_exception_is_a_result(pool):
    assert (await pool.schedule(StopIteration, 5)).value == 5


async def test_control_flow_arrives_as_the_cause_of_a_job_error(pool, bystander):
    async with bystander(pool):
        for cls in CONTROL_FLOW:
            fail = Ignoring(raise_new, cls, "why")
            calls = [
                pool.schedule(fail),
                pool.submit(fail),
                pool.parallel_for(4, fail),
                pool.parallel_reduce(4, fail, max),
                pool.map_blocks(fail, [1, 2]),
                pool.map(fail, range(4)),
            ]
            if cls is not StopIteration:  # Python itself turns that into a RuntimeError in a coroutine.
                calls.append(pool.schedule(raisers.raise_later, cls, "why"))
            for error in await outcomes(calls):
                assert (type(error), type(error.__cause__), error.__cause__.args) == (JobError, cls, ("why",))
    for cls in CONTROL_FLOW:  # It needs every worker, so there is no bystander.
        with pytest.raises(JobError, match=cls.__name__):
            await pool.register(print, setup=Ignoring(raise_new, cls))


def test_the_error_types():
    for name in "WorkerDied", "JobTimeout", "Overloaded", "PoolClosed", "SerializationError", "JobError":
        assert issubclass(getattr(aiopool, name), aiopool.PoolError)
    assert issubclass(aiopool.JobTimeout, TimeoutError)
    copy = pickle.loads(pickle.dumps(aiopool.WorkerDied("text", 12, -9)))
    assert (str(copy), copy.pid, copy.exitcode) == ("text", 12, -9)
