"""The peers, each behind the same call, ``await call(fn, *args)``, with ``WORKERS`` workers.

One that is not installed is left out. Process pools use their own default start method. joblib has no call for a single
job, so it races where there is a batch of work, or a large array for its memory mapping.
"""

import asyncio
import multiprocessing.pool
import os
import tempfile
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import AsyncExitStack, ExitStack, asynccontextmanager, contextmanager
from functools import partial
from importlib.util import find_spec

import anyio.to_process
import anyio.to_thread

import aiopool

from . import jobs
from .harness import WORKERS


def installed(package):
    return find_spec(package) is not None


def stdlib_executor(backend):
    return (ThreadPoolExecutor if backend == "thread" else ProcessPoolExecutor)(WORKERS)


def multiprocessing_pool(backend):
    return (multiprocessing.pool.ThreadPool if backend == "thread" else multiprocessing.Pool)(WORKERS)


def pebble_pool(backend, stack):
    import pebble

    pool = (pebble.ThreadPool if backend == "thread" else pebble.ProcessPool)(WORKERS)
    stack.callback(pool.join)
    stack.callback(pool.stop)
    return pool


def joblib_parallel(backend, **options):
    """Return a ``joblib.Parallel``, which keeps its workers inside ``with``."""
    import joblib

    return joblib.Parallel(WORKERS, backend="threading" if backend == "thread" else "loky", **options)


def joblib_starmap(backend, stack):
    """Return ``await starmap(fn, argument_tuples)`` on joblib. It blocks, so it runs on a thread."""
    parallel = stack.enter_context(joblib_parallel(backend))
    return lambda fn, calls: asyncio.to_thread(parallel, ((fn, args, {}) for args in calls))


def imap(pool, fn, items, chunk_size):
    return asyncio.to_thread(lambda: list(pool.imap(fn, items, chunk_size)))


@contextmanager
def mappers(backend, chunk_sizes):
    """Yield the peers that have a map, each as ``await call(fn, items)``. joblib chooses its own chunks."""
    with ExitStack() as stack:
        pool, executor = map(stack.enter_context, (multiprocessing_pool(backend), stdlib_executor(backend)))
        executor.submit(jobs.echo, 0).result()

        def on_executor(fn, items, size):
            return asyncio.to_thread(lambda: list(executor.map(fn, items, chunksize=size)))

        calls = {f"Pool.imap, chunks of {size:,}": partial(imap, pool, chunk_size=size) for size in chunk_sizes}
        for size in chunk_sizes if backend == "process" else [1]:  # Threads ignore it.
            calls[f"stdlib, chunks of {size:,}"] = partial(on_executor, size=size)
        if installed("joblib"):
            starmap = joblib_starmap(backend, stack)
            calls["joblib"] = lambda fn, items: starmap(fn, zip(items))
        yield calls


def _stdlib(backend, stack):
    return partial(asyncio.get_running_loop().run_in_executor, stack.enter_context(stdlib_executor(backend)))


def _multiprocessing(backend, stack):
    pool = stack.enter_context(multiprocessing_pool(backend))
    loop = asyncio.get_running_loop()

    def call(fn, *args):
        future = loop.create_future()
        pool.apply_async(
            fn,
            args,
            callback=partial(loop.call_soon_threadsafe, future.set_result),
            error_callback=partial(loop.call_soon_threadsafe, future.set_exception),
        )
        return future

    return call


def _pebble(backend, stack):
    pool = pebble_pool(backend, stack)
    return lambda fn, *args, **options: asyncio.wrap_future(pool.schedule(fn, args, **options))


def _loky(backend, stack):
    import loky

    executor = stack.enter_context(loky.get_reusable_executor(WORKERS, timeout=None))
    return partial(asyncio.get_running_loop().run_in_executor, executor)


def _anyio(backend, stack):
    module = anyio.to_thread if backend == "thread" else anyio.to_process
    return partial(module.run_sync, limiter=anyio.CapacityLimiter(WORKERS))


# Those that fork come first, so that their workers inherit little from the others.
_PEERS = {"stdlib": _stdlib, "multiprocessing": _multiprocessing, "pebble": _pebble, "loky": _loky, "anyio": _anyio}


async def _warm(call):
    await asyncio.gather(*(call(jobs.nap, 0.002) for _ in range(WORKERS)))


@asynccontextmanager
async def open_peers(backend, only=tuple(_PEERS)):
    """Yield the started peers of that kind: ``{name: call}``."""
    async with AsyncExitStack() as stack:
        calls = {}
        for name, start in _PEERS.items():
            if name in only and (name == "stdlib" or installed(name)) and (name, backend) != ("loky", "thread"):
                calls[name] = start(backend, stack)
                await _warm(calls[name])
        yield calls


def our_pool(backend, **options):
    return aiopool.Pool(backend=backend, **{"threads" if backend == "thread" else "processes": WORKERS}, **options)


@asynccontextmanager
async def contestants(backend, only=tuple(_PEERS)):
    """Yield ``(pool, peers)``: our pool at its defaults, with ``backend`` as its own, and `open_peers`."""
    async with open_peers(backend, only) as peers, our_pool(backend) as pool:
        await _warm(pool.schedule)
        yield pool, peers


@asynccontextmanager
async def held(submit):
    """Keep every worker busy for the block, so that whatever it submits stays queued."""
    with tempfile.NamedTemporaryFile() as gate:
        blockers = asyncio.gather(*[submit(jobs.hold, gate.name) for _ in range(WORKERS)])
        while os.path.getsize(gate.name) < WORKERS and not blockers.done():
            await asyncio.sleep(0.001)
        yield
    await blockers


def each(peers, turn):
    """Return ``turn(call)`` for every peer, by name."""
    return {name: turn(call) for name, call in peers.items()}


def apart(figures):
    """Return the figures of the peers that a loop can await as they are, and that of multiprocessing."""
    awaitable = dict(figures)
    return awaitable, {"multiprocessing": awaitable.pop("multiprocessing")}


def fan_out(call, fn, count):
    """Start ``fn(i)`` for each ``i`` below ``count`` at once, and return an awaitable of the results."""
    return asyncio.gather(*[call(fn, index) for index in range(count)])


def in_chunks(call, total, chunks, fn, *args):
    """What users write without ``parallel_for``: gather ``fn(start, stop, *args)`` over equal chunks."""
    return asyncio.gather(*[call(fn, start, stop, *args) for start, stop in edges(total, chunks)])


def edges(total, chunks):
    return [(total * index // chunks, total * (index + 1) // chunks) for index in range(chunks)]
