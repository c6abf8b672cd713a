"""Each way to run a piece of work on a pool, beside the serial code that it stands for."""

import asyncio
import inspect
import operator

import aiopool

from .describe import COPY, abridge, describe
from .table import Blocks, Items, Ranges

# Promise 4: these arrive as the cause of a JobError.
_CONTROL_FLOW = StopIteration, StopAsyncIteration, GeneratorExit, SystemExit, KeyboardInterrupt, asyncio.CancelledError


def calls_that_fit(work):
    """``{name: (serial, pooled)}``, to be awaited as ``serial(work)`` and ``pooled(work, pool, backend)``."""
    match work:
        case Blocks():
            return {"map_blocks": (_whole_arrays, _map_blocks)}
        case Ranges():
            return {
                "parallel_for": (_whole_range, _parallel_for),
                "parallel_for_with_worker_id": (_whole_range, _parallel_for_with_worker_id),
            }
        case Items():
            return _calls_for_items(work)


def expected_refusal(work, call):
    """The words with which processes must refuse this call, if they must."""
    if isinstance(work, Items) and call.startswith("parallel_"):
        return work.refused or work.refused_in_ranges
    return work.refused


def _calls_for_items(work):
    calls = {
        "schedule": (_loop, _schedule),
        "submit": (_loop, _submit),
        "map, awaited": (_loop, _map_awaited),
        "map, iterated": (_loop, _map_iterated),
        "map, return_exceptions": (_loop_keeping_errors, _map_keeping_errors),
        "register": (_loop, _register),
        "as_executor": (_loop, _as_executor),
    }
    if inspect.iscoroutinefunction(work.fn):
        return calls
    if inspect.isfunction(work.fn):
        calls["offload"] = _loop, _offload
    return calls | {
        "parallel_reduce": (_loop, _parallel_reduce),
        "parallel_for": (_loop_describing, _describing_with(_parallel_for)),
        "parallel_for_with_worker_id": (_loop_describing, _describing_with(_parallel_for_with_worker_id)),
    }


async def _call(fn, *args):
    try:
        return await fn(*args) if inspect.iscoroutinefunction(fn) else fn(*args)
    except _CONTROL_FLOW as error:
        raise aiopool.JobError from error


async def _loop(work):
    return [work.then(await _call(work.fn, item)) for item in work.items]


async def _loop_keeping_errors(work):
    results = []
    for item in work.items:
        try:
            results.append(work.then(await _call(work.fn, item)))
        except Exception as error:
            results.append(error)
    return results


async def _loop_describing(work):
    return [_describe_anywhere(await _call(work.fn, item)) for item in work.items]


async def _whole_range(work):
    work.fn(0, work.total, *work.args)


async def _whole_arrays(work):
    return work.then(work.fn(*work.arrays))


async def _schedule(work, pool, backend):
    return [work.then(await pool.schedule(work.fn, item, backend=backend)) for item in work.items]


async def _submit(work, pool, backend):
    futures = [pool.submit(work.fn, item, backend=backend) for item in work.items]
    await asyncio.gather(*futures, return_exceptions=True)
    return [work.then(future.result()) for future in futures]


async def _map_awaited(work, pool, backend):
    return [work.then(result) for result in await pool.map(work.fn, work.items, backend=backend)]


async def _map_iterated(work, pool, backend):
    async with pool.map(work.fn, iter(work.items), backend=backend) as results:
        return [work.then(result) async for result in results]


async def _map_keeping_errors(work, pool, backend):
    results = await pool.map(work.fn, work.items, return_exceptions=True, backend=backend)
    return [result if isinstance(result, Exception) else work.then(result) for result in results]


async def _register(work, pool, backend):
    handle = await pool.register(work.fn, backend=backend)
    try:
        return [work.then(await handle(item)) for item in work.items]
    finally:
        await handle.release()


async def _offload(work, pool, backend):
    offloaded = pool.offload(backend=backend)(work.fn)
    return [work.then(await offloaded(item)) for item in work.items]


async def _as_executor(work, pool, backend):
    def blocking():
        with pool.as_executor(backend) as executor:
            return list(executor.map(work.fn, work.items))

    return [work.then(result) for result in await asyncio.to_thread(blocking)]


async def _parallel_reduce(work, pool, backend):
    args = len(work.items), _collect, operator.add, work.fn, work.items
    return [work.then(result) for result in await pool.parallel_reduce(*args, block_size=1, backend=backend)]


async def _parallel_for(work, pool, backend):
    return await pool.parallel_for(work.total, work.fn, *work.args, backend=backend)


async def _parallel_for_with_worker_id(work, pool, backend):
    return await pool.parallel_for_with_worker_id(work.total, _drop_worker_id, work.fn, *work.args, backend=backend)


async def _map_blocks(work, pool, backend):
    return work.then(await pool.map_blocks(work.fn, *work.arrays, backend=backend, **work.options))


def _describing_with(call):
    """A call over a range returns nothing, so its blocks write a description of each result to a shared array."""

    async def pooled(work, pool, backend):
        texts = aiopool.zeros(len(work.items), "U400")
        await call(Ranges(_describe_into, len(texts), (work.fn, work.items, texts)), pool, backend)
        return texts.tolist()

    return pooled


def _collect(start, stop, fn, items):
    return [fn(item) for item in items[start:stop]]


def _describe_into(start, stop, fn, items, texts):
    for index in range(start, stop):
        texts[index] = _describe_anywhere(fn(items[index]))


def _describe_anywhere(value):
    return abridge(describe(value).replace(COPY, ""))  # A worker has only copies of a script's classes.


def _drop_worker_id(start, stop, worker_id, fn, *args):
    fn(start, stop, *args)
