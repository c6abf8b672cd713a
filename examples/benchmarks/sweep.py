"""The rest of the API, on inputs that nothing was tuned to."""

import asyncio
import math
import operator
import pickle
import sys
from contextlib import ExitStack
from functools import partial
from time import perf_counter

import cloudpickle
import numpy as np

from . import jobs
from .arrays import MB, floats, same_array
from .harness import BACKENDS, Row, benchmark, equal_to, require
from .latency import on_another_loop
from .maps import iterate
from .peers import (
    contestants,
    each,
    fan_out,
    held,
    imap,
    in_chunks,
    installed,
    joblib_starmap,
    multiprocessing_pool,
    our_pool,
    stdlib_executor,
)

SHORT = 0.02  # Seconds in a turn.

sweep = benchmark(backend=BACKENDS)


async def race(bench, name, pool, ours, peers, *, unit="s", plain=None, rounds=5, warm_up=True):
    """Every row here has one target, to lose to no peer. Our plain call is a no-op round trip unless given."""
    plain = plain or bench.timed(lambda: pool.schedule(jobs.echo, 7), expect=7, seconds=SHORT)
    figures = await bench.race(ours, peers, plain=plain, rounds=rounds, unit=unit, warm_up=warm_up)
    return Row(name, *figures, unit=unit, target=1)


def through_cloudpickle(call):
    """What a peer's users write to send a function or a class that plain pickle refuses."""

    async def wrapped(fn, *args):
        return pickle.loads(await call(jobs.run_cloudpickled, cloudpickle.dumps((fn, args))))

    return wrapped


async def error_of(call, *args):
    try:
        await call(*args)
    except ValueError as error:
        return error.args


@sweep
async def callables(bench, backend):
    amount = 3

    def closure(value):
        return value + amount

    def turn(fn, argument, expected):
        return lambda call: bench.timed(lambda: call(fn, argument), expect=expected, seconds=SHORT)

    async with contestants(backend) as (pool, peers):
        by_value = peers
        if backend == "process":
            by_value = {f"{name} and cloudpickle": through_cloudpickle(peers[name]) for name in ("stdlib", "anyio")}
            by_value |= {name: call for name, call in peers.items() if name == "loky"}
        model = sys.modules["__main__"].ScriptModel(3)
        # The class is at the top level of the main script, so the peers' workers find it by name.
        for name, make, rivals in (
            ("lambda", turn(lambda value: value + 3, 4, 7), by_value),
            ("closure", turn(closure, 4, 7), by_value),
            ("bound method", turn(jobs.Adder(3).add, 4, 7), peers),
            ("instance of a __main__ class", turn(jobs.echo, model, model), peers),
        ):
            yield await race(bench, f"{name}, {backend}", pool, make(pool.schedule), each(rivals, make))

        make = turn(jobs.echo_async, 7, 7)
        on_a_loop = each(peers, lambda call: make(partial(call, jobs.run_async)))
        yield await race(bench, f"async def job, {backend}", pool, make(pool.schedule), on_a_loop)

        def raising(call):
            return turn(jobs.fail, 7, (7,))(partial(error_of, call))

        yield await race(bench, f"job that raises, {backend}", pool, raising(pool.schedule), each(peers, raising))


@sweep
async def options(bench, backend):
    def turn(call):
        return bench.timed(call, expect=7, seconds=SHORT)

    async def within_a_minute(call):
        async with asyncio.timeout(60):
            return await call(jobs.echo, 7)

    async with contestants(backend) as (pool, peers):
        ordinary = each(peers, lambda call: turn(partial(call, jobs.echo, 7)))  # No peer has priorities or handles.
        timed_out = each(peers, lambda call: turn(partial(within_a_minute, call)))
        handle = await pool.register(jobs.echo)
        offloaded = pool.offload()(jobs.echo)
        for name, ours, rivals in (
            ("call with timeout", lambda: pool.schedule(jobs.echo, 7, timeout=60), timed_out),
            ("call with priority", lambda: pool.schedule(jobs.echo, 7, priority=1), ordinary),
            ("call with affinity", lambda: pool.schedule(jobs.echo, 7, affinity="key"), ordinary),
            ("offload", lambda: offloaded(7), ordinary),
            ("handle", lambda: handle(7), ordinary),
        ):
            yield await race(bench, f"{name}, {backend}", pool, turn(ours), rivals)

        count = bench.size(2000, 50)

        def rate(call):
            return bench.rate(lambda: fan_out(call, jobs.echo, count), count, expect=list(range(count)), seconds=0)

        rivals = each(peers, rate)
        for name, call in (
            ("timeout", partial(pool.submit, timeout=60)),
            ("mixed priorities", lambda fn, index: pool.submit(fn, index, priority=index % 5)),
        ):
            name = f"fan-out with {name}, {backend}"
            yield await race(
                bench, name, pool, rate(call), rivals, unit="/s", plain=rate(pool.submit), rounds=3, warm_up=False
            )


def frame(rows):
    import pandas as pd

    numbers = np.arange(rows)
    return pd.DataFrame(
        {
            "id": numbers,
            "price": floats(8 * rows),
            "when": numbers.astype("datetime64[s]"),
            "tag": (numbers % 100).astype(str),
        }
    )


def payload(kind, scale):
    """Return a name, a value of ``scale`` times the usual size, and a check that a result is that value."""
    if kind == "bytes":
        value = floats(int(8 * MB * scale)).tobytes()
        return f"{len(value) / MB:g} MB of bytes", value, lambda result: require(result == value, "other bytes")
    if kind == "dataframe":
        value = frame(int(200_000 * scale))
        return f"DataFrame of {len(value):,} rows", value, lambda result: require(value.equals(result), "another frame")
    rows = floats(128 * int(1000 * scale)).reshape(-1, 16)
    return f"{len(rows):,} small arrays", [row.copy() for row in rows], same_array(rows)


PAYLOADS = ["bytes", "small_arrays"] + ["dataframe"] * installed("pandas")


@sweep
async def payloads(bench, backend):
    async with contestants(backend) as (pool, peers):
        for kind in PAYLOADS:
            name, value, check = payload(kind, bench.size(1, 0.01))

            def turn(call, value=value, check=check):
                return bench.timed(lambda: call(jobs.echo, value), check=check, seconds=SHORT)

            yield await race(bench, f"{name} there and back, {backend}", pool, turn(pool.schedule), each(peers, turn))


async def cancel_queued(submit, count):
    """Queue ``count`` jobs behind busy workers. Return the time to cancel them all and get another job's result."""
    async with held(submit):
        futures = [submit(jobs.echo, index) for index in range(count)]
        start = perf_counter()
        for future in futures:
            future.cancel()
        await asyncio.sleep(0)  # The futures' callbacks pass the cancellations on.
    equal_to(7)(await submit(jobs.echo, 7))
    elapsed = perf_counter() - start
    require(all(future.cancelled() for future in futures), "a queued job was not cancelled")
    return elapsed


@sweep
async def cancelling(bench, backend):
    count = bench.size(100_000, 500)
    async with contestants(backend, ["stdlib"]) as (pool, peers):

        def turn(submit):
            return partial(cancel_queued, submit, count)

        run_them = bench.timed(lambda: fan_out(pool.submit, jobs.echo, count), expect=list(range(count)))
        name = f"cancelling {count:,} queued jobs, {backend}"
        yield await race(
            bench, name, pool, turn(pool.submit), each(peers, turn), plain=run_them, rounds=1, warm_up=False
        )


@sweep
async def two_loops(bench, backend):
    count = bench.size(2000, 50)

    def turn(call, loops=2):
        async def busy():
            return await fan_out(call, jobs.echo, count)

        def all_loops():
            return asyncio.gather(*(on_another_loop(bench, busy) for _ in range(loops)))

        return bench.rate(all_loops, loops * count, expect=[list(range(count))] * loops)

    with stdlib_executor(backend) as executor:
        executor.submit(jobs.echo, 0).result()
        peers = {"stdlib": turn(lambda fn, *args: asyncio.wrap_future(executor.submit(fn, *args)))}
        async with our_pool(backend) as pool:
            name, one_loop = f"two busy loops, {backend}", turn(pool.submit, loops=1)
            yield await race(
                bench, name, pool, turn(pool.submit), peers, unit="/s", plain=one_loop, rounds=3, warm_up=False
            )


@sweep
async def blocks(bench, backend):
    async with contestants(backend, ("stdlib", "anyio")) as (pool, peers):

        def versus(name, ours, plain, by_hand, check):
            """Race against ``await by_hand(call, chunks)`` on each peer, in a few chunks and in many."""
            turn = partial(bench.timed, check=check, seconds=SHORT)
            rivals = {
                f"{peer}, {chunks} chunks": turn(partial(by_hand, call, chunks))
                for peer, call in peers.items()
                for chunks in (2, 32)
            }
            return race(bench, f"{name}, {backend}", pool, turn(ours), rivals, plain=turn(plain), rounds=3)

        total = bench.size(1_000_000, 1000)
        source = floats(8 * bench.size(4_000_000, 1000))
        source_sum = jobs.expression_sum(source)

        async def sum_ranges(call, chunks):
            return sum(await in_chunks(call, total, chunks, jobs.python_sum))

        async def over_slices(fn, join, call, chunks):
            return join(await asyncio.gather(*(call(fn, part) for part in np.array_split(source, chunks))))

        yield await versus(
            "parallel_reduce, pure Python",
            lambda: pool.parallel_reduce(total, jobs.python_sum, operator.add),
            lambda: pool.schedule(jobs.python_sum, 0, total),
            sum_ranges,
            equal_to(jobs.python_sum(0, total)),
        )
        yield await versus(
            "parallel_reduce, 4M floats",
            lambda: pool.parallel_reduce(len(source), jobs.sum_block, operator.add, source),
            lambda: pool.schedule(jobs.expression_sum, source),
            partial(over_slices, jobs.expression_sum, sum),
            lambda result: require(math.isclose(result, source_sum), "another sum"),
        )
        yield await versus(
            "map_blocks, 4M floats",
            lambda: pool.map_blocks(jobs.expression, source),
            lambda: pool.schedule(jobs.expression, source),
            partial(over_slices, jobs.expression, np.concatenate),
            same_array(jobs.expression(source)),
        )


@sweep
async def maps(bench, backend):
    items = range(bench.size(20_000, 200))
    rate = partial(bench.rate, count=len(items), seconds=SHORT)
    with multiprocessing_pool(backend) as rival, ExitStack() as stack:
        starmap = joblib_starmap(backend, stack) if installed("joblib") and backend == "process" else None

        def rivals(fn, check):
            # Neither can be iterated from a loop, nor return exceptions: they get a list, and a job that catches.
            turns = {"Pool.imap, chunks of 500": rate(partial(imap, rival, fn, items, 500), check=check)}
            return turns | ({"joblib": rate(lambda: starmap(fn, zip(items)), check=check)} if starmap else {})

        def some_failed(results):
            found = [(type(result), *result.args) if isinstance(result, Exception) else result for result in results]
            equal_to([item if item % 100 else (ValueError, item) for item in items])(found)

        async def async_items():
            for item in items:
                yield item

        in_order = equal_to(list(items))
        async with our_pool(backend) as pool:
            plain = rate(lambda: pool.map(jobs.echo, items), check=in_order)
            for name, call, check, fn in (
                ("async for over map", lambda: iterate(pool.map(jobs.echo, items)), in_order, jobs.echo),
                ("map over async input", lambda: pool.map(jobs.echo, async_items()), in_order, jobs.echo),
                (
                    "map with return_exceptions, 1% raise",
                    lambda: pool.map(jobs.fail_rarely, items, return_exceptions=True),
                    some_failed,
                    jobs.catch_rarely,
                ),
            ):
                ours = rate(call, check=check)
                yield await race(
                    bench,
                    f"{name}, {backend}",
                    pool,
                    ours,
                    rivals(fn, check),
                    unit="/s",
                    plain=plain,
                    rounds=3,
                    warm_up=False,
                )
