"""Jobs that call their own pool."""

import asyncio
import operator
import os
import threading

import numpy as np

import aiopool


def place():
    return os.getpid(), threading.get_ident(), aiopool.current_worker_id()


async def _parallel_for(pool, fn):
    seen = []
    await pool.parallel_for(1, lambda start, stop: _keep(seen, fn))
    return seen[0]


async def _with_worker_id(pool, fn):
    seen = []
    await pool.parallel_for_with_worker_id(1, lambda start, stop, worker: _keep(seen, fn))
    return seen[0]


async def _keep(seen, fn):
    seen.append(await fn())
    return [0]


async def _map_blocks(pool, fn):
    seen = []
    await pool.map_blocks(lambda block: _keep(seen, fn), np.zeros(1))
    return seen[0]


async def _map(pool, fn):
    return (await pool.map(lambda item: fn(), [0]))[0]


async def _iterate(pool, fn):
    async with pool.map(lambda item: fn(), [0]) as results:
        return await anext(results)


async def _handle(pool, fn):
    async with await pool.register(lambda state: fn(), setup=int) as handle:
        return await handle()


async def _executor(pool, fn):
    return pool.as_executor().submit(fn).result()


async def _reopening(pool, fn):
    async with pool:
        return await pool.schedule(fn)


CALLS = {
    "schedule": lambda pool, fn: pool.schedule(fn),
    "other backend": lambda pool, fn: pool.schedule(fn, backend="process"),
    "submit": lambda pool, fn: pool.submit(fn),
    "asyncio.run": lambda pool, fn: pool.schedule(lambda: asyncio.run(fn())),
    "parallel_for": _parallel_for,
    "parallel_for_with_worker_id": _with_worker_id,
    "parallel_reduce": lambda pool, fn: pool.parallel_reduce(1, lambda start, stop: fn(), operator.add),
    "map_blocks": _map_blocks,
    "map": _map,
    "async with map": _iterate,
    "register": _handle,
    "offload": lambda pool, fn: pool.offload(fn)(),
    "as_executor": _executor,
    "async with pool": _reopening,
}


async def descend(pool, names):
    """Make each of the named calls inside the one before, and return where each level ran."""
    if not names:
        return [place()]
    return [place(), *await CALLS[names[0]](pool, lambda: descend(pool, names[1:]))]


async def all_paths(pool):
    """Return the three-deep nestings of calls that did not stay on this worker."""
    paths = [(first, second, first) for first in CALLS for second in CALLS]
    return [path for path in paths if await descend(pool, path) != [place()] * 4]


async def serially(pool):
    order = []
    first = pool.submit(order.append, "submitted")
    order.append("after")
    await pool.parallel_for(6, lambda start, stop: order.append(start), block_size=2)
    return first.done(), order, await pool.map(abs, range(-50, 0)), await pool.parallel_reduce(9, max, max)


async def on_other_pools():
    async with aiopool.Pool(2, 2, "process") as fresh:
        return {place(), await fresh.schedule(place), await aiopool.schedule(place, backend="process")}


async def call(pool, *arguments):
    return await pool.schedule(*arguments)
