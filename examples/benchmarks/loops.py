"""Loops over ranges and arrays."""

import asyncio
import sys
from contextlib import ExitStack
from functools import partial
from itertools import chain

import numpy as np

import aiopool

from . import jobs
from .arrays import floats, same_array
from .harness import BACKENDS, WORKERS, Row, Skip, benchmark, equal_to
from .peers import contestants, each, edges, in_chunks, installed, joblib_starmap, our_pool


def filled_with(out, expected):
    """Return a check that ``out`` holds ``expected``. It wipes ``out``, so that no turn passes on another's work."""

    def check(_):
        same_array(expected)(out)
        out[:] = -1

    return check


@benchmark(backend=BACKENDS)
async def empty(bench, backend):
    def turn(call):
        return bench.timed(lambda: in_chunks(call, 8, 8, jobs.no_op_block), expect=[None] * 8)

    async with contestants(backend) as (pool, peers):
        ours = bench.timed(lambda: pool.parallel_for(8, jobs.no_op_block, block_size=1))
        figure, others, _ = await bench.race(ours, each(peers, turn), rounds=11)
    name = f"empty parallel_for of 8 blocks, {backend}"
    executors = {peer: others.pop(peer) for peer in ("stdlib", "loky") if peer in others}
    yield Row(name, figure, executors, target={"thread": 2, "process": 6}[backend])
    yield Row(f"{name}, against other pools", figure, others, target=1)


@benchmark
async def numpy_expression(bench):
    source = floats(8 * bench.size(16_000_000, 100_000))
    out = np.full_like(source, -1)
    timed = partial(bench.timed, check=filled_with(out, jobs.expression(source)))
    work = jobs.expression_block, source, out

    # At milliseconds a chunk, the thread pools do not differ; the count of chunks does.
    async with contestants("thread", ["stdlib"]) as (pool, peers):
        ours = timed(lambda: pool.parallel_for(len(source), *work))

        def chunked(count):
            return timed(lambda: in_chunks(peers["stdlib"], len(source), count, *work))

        naive = await bench.race(ours, {"stdlib, a chunk a thread": chunked(WORKERS)}, rounds=5)
        counts = (8, 32, 64, 128, 256, 512, 1024)
        tuned = await bench.race(ours, {f"stdlib, {count} chunks": chunked(count) for count in counts}, warm_up=False)
    yield Row("numpy expression, 16M floats", *naive, target=2, headline=True)
    yield Row("numpy expression, 16M floats, against hand tuning", *tuned, target=1)


@benchmark
async def map_blocks(bench):
    source = floats(8 * bench.size(16_000_000, 100_000))
    timed = partial(bench.timed, check=same_array(jobs.expression(source)))
    peers = {"plain numpy": timed(lambda: asyncio.to_thread(jobs.expression, source))}
    if installed("dask"):
        import dask.array

        lazy = dask.array.from_array(source, name=False)  # With a name, it would hash the data.
        peers["dask.array"] = timed(
            lambda: asyncio.to_thread(jobs.expression(lazy).compute, scheduler="threads", num_workers=WORKERS)
        )
    async with our_pool("thread") as pool:
        ours, figures, _ = await bench.race(timed(lambda: pool.map_blocks(jobs.expression, source)), peers, rounds=5)
    for peer, figure in figures.items():
        target = {"plain numpy": 2.5, "dask.array": 2}[peer]
        name = f"map_blocks on threads, 16M floats, against {peer}"
        yield Row(name, ours, {peer: figure}, target=target, headline=peer == "dask.array")


def _python_loop(bench, shape):
    """Return the item count, and the results that the items must give."""
    count = bench.size(80_000, 400)
    return count, [jobs.spun(jobs.steps_of(shape, index, count)) for index in range(count)]


@benchmark(shape=("even", "skewed", "fixed_cost"))
async def pure_python(bench, shape):
    count, expected = _python_loop(bench, shape)
    counts = bench.size({"even": (2, 8, 32), "skewed": (32, 128, 512), "fixed_cost": (2, 4, 8)}[shape], (2,))

    def turn(call):
        return bench.timed(call, check=lambda parts: equal_to(expected)(list(chain.from_iterable(parts))))

    async with contestants("process", ["stdlib", "anyio"]) as (pool, peers):
        with ExitStack() as stack:
            rivals = {
                f"{name}, {chunks} chunks": turn(
                    partial(in_chunks, call, count, chunks, jobs.python_items, shape, count)
                )
                for name, call in peers.items()
                for chunks in counts
            }
            if installed("joblib"):
                starmap = joblib_starmap("process", stack)
                await starmap(jobs.nap, [(0.01,)] * WORKERS)
                calls = [(start, stop, shape, count) for start, stop in edges(count, counts[len(counts) // 2])]
                rivals[f"joblib, {len(calls)} chunks"] = turn(partial(starmap, jobs.python_items, calls))
            out = aiopool.zeros(count, np.int64)
            ours = bench.timed(
                lambda: pool.parallel_for(count, jobs.python_block, shape, count, out), check=filled_with(out, expected)
            )
            figures = await bench.race(ours, rivals, rounds=5, warm_up=False)
    yield Row(f"pure-Python loop in processes, {shape.replace('_', ' ')}", *figures, target=0.9)


@benchmark
async def free_threaded(bench):
    if sys.version_info < (3, 13) or sys._is_gil_enabled():
        raise Skip("needs a free-threaded Python")
    count, expected = _python_loop(bench, "even")
    out = np.zeros(count, np.int64)
    timed = partial(bench.timed, check=filled_with(out, expected))
    work = "even", count, out
    async with our_pool("thread") as pool:
        figures = await bench.race(
            timed(lambda: pool.parallel_for(count, jobs.python_block, *work)),
            {"serial": timed(lambda: asyncio.to_thread(jobs.python_block, 0, count, *work))},
        )
    yield Row("pure-Python loop on threads, no GIL", *figures, target=1.8)
