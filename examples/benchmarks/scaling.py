"""Ten times the size: time, and the caller's peak memory."""

import operator
from functools import partial

from . import jobs
from .arrays import floats, same_array
from .harness import BACKENDS, Row, benchmark, equal_to
from .memory import allocations
from .peers import fan_out, our_pool
from .sweep import PAYLOADS, cancel_queued, iterate, payload

# Ten times the data falls out of the CPU's caches and into fresh pages, and meets more garbage collections.
TIME_LIMIT, MEMORY_LIMIT = 20, 12


def _calls(pool, scale):
    count = int(3000 * scale)
    expected = equal_to(list(range(count)))
    yield "schedule fan-out", partial(fan_out, pool.schedule, jobs.echo, count), expected
    yield "submit fan-out", partial(fan_out, pool.submit, jobs.echo, count), expected
    with_timeout = partial(pool.submit, timeout=60)
    yield "fan-out with timeout", partial(fan_out, with_timeout, jobs.echo, count), expected
    yield "queueing and cancelling", partial(cancel_queued, pool.submit, count), lambda _: None  # It checks itself.


def _items(pool, scale):
    items = range(int(20_000 * scale))
    yield "map", partial(pool.map, jobs.echo, items), equal_to(list(items))
    yield "async for over map", lambda: iterate(pool.map(jobs.echo, items)), equal_to(list(items))
    total = int(100_000 * scale)
    reduce = partial(pool.parallel_reduce, total, jobs.python_sum, operator.add)
    yield "parallel_reduce", reduce, equal_to(jobs.python_sum(0, total))
    source = floats(8 * int(1_000_000 * scale))
    yield "map_blocks", partial(pool.map_blocks, jobs.expression, source), same_array(jobs.expression(source))


def _payloads(pool, scale):
    for kind in PAYLOADS:
        _, value, check = payload(kind, scale / 2)
        yield f"{kind.replace('_', ' ')} there and back", partial(pool.schedule, jobs.echo, value), check


async def _peak(call, check):
    with allocations() as peak:
        result = await call()
        most = peak()
    check(result)
    return max(most, 100_000)  # Less than this is the noise of bookkeeping.


async def _rows(bench, backend, cases):
    scale = bench.size(1, 0.01)
    async with our_pool(backend) as pool:
        for (name, *small), (_, *large) in zip(cases(pool, scale), cases(pool, 10 * scale), strict=True):
            turns = [bench.timed(call, check=check, seconds=0.02) for call, check in (large, small)]
            figures = await bench.race(turns[0], {"a tenth the size": turns[1]}, rounds=3, warm_up=False)
            yield Row(f"{name}, {backend}: time", *figures, at_most=TIME_LIMIT)
            peaks = await _peak(*large), {"a tenth the size": await _peak(*small)}
            yield Row(f"{name}, {backend}: memory", *peaks, unit="B", at_most=MEMORY_LIMIT)


@benchmark(backend=BACKENDS)
def calls(bench, backend):
    return _rows(bench, backend, _calls)


@benchmark(backend=BACKENDS)
def items(bench, backend):
    return _rows(bench, backend, _items)


@benchmark(backend=["process"])  # A thread gets the caller's own object, whatever its size.
def payloads(bench, backend):
    return _rows(bench, backend, _payloads)
