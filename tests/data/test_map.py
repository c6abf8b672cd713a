"""`map`: order, laziness, errors and leaving early."""

import asyncio
import contextvars
import gc
import itertools
import operator
import sys
import weakref

import numpy as np
import pytest

import aiopool

from ..support import identity, until, until_cancelled


async def count_up(limit=None):
    for item in itertools.islice(itertools.count(), limit):
        if item % 7 == 0:
            await asyncio.sleep(0)
        yield item


def fail_on_hundreds(item):
    if item and item % 100 == 0:
        raise KeyError(item)
    return item


async def consume(results, seen):
    async for result in results:
        seen.append(result)


@pytest.mark.parametrize("count", [0, 1, 5000])
async def test_awaiting_and_iterating_give_every_result_in_order(pool, count):
    expected = [-item for item in range(count)]
    assert await pool.map(operator.neg, range(count)) == expected
    assert [result async for result in pool.map(operator.neg, range(count))] == expected
    assert await pool.map(operator.neg, count_up(count)) == expected
    async with pool.map(operator.neg, count_up(count)) as results:
        assert [result async for result in results] == expected


async def test_several_iterables_stop_with_the_shortest(pool):
    assert await pool.map(operator.mul, "abc", itertools.count(1)) == ["a", "bb", "ccc"]
    assert await pool.map(operator.mul, count_up(), "abc") == ["", "b", "cc"]


async def test_items_and_results_are_never_taken_apart(pool):
    items = [(1, 2), None, [], ValueError] * 100
    assert await pool.map(identity, items) == items
    returned = [result async for result in pool.map(KeyError, range(200))]
    assert [error.args for error in returned] == [(item,) for item in range(200)]


async def test_fn_may_be_async(pool):
    async def double(item):
        await asyncio.sleep(0)
        return 2 * item

    assert await pool.map(double, range(100)) == list(range(0, 200, 2))


async def test_unordered_results_overtake_a_slow_item(pool, gate):
    seen = []
    async for pair in pool.map(lambda item: item or gate.hold(item), range(500), ordered=False, with_index=True):
        seen.append(pair)
        if len(seen) == 499:
            gate.open()
    assert seen[-1] == (0, 0)
    assert sorted(seen) == [(item, item) for item in range(500)]


async def test_an_item_does_not_wait_for_the_next_one_of_an_async_source(pool):
    answered = asyncio.Event()

    async def dialogue():
        for item in range(200):
            yield item
            await answered.wait()
            answered.clear()

    seen = []
    async for result in pool.map(identity, dialogue()):
        seen.append(result)
        answered.set()
    assert seen == list(range(200))


@pytest.mark.parametrize("is_async", [False, True])
@pytest.mark.parametrize(("prefetch", "most_ahead"), [(1, 1), (5, 5), (300, 300), (None, 2000)])
async def test_endless_input_is_read_only_a_little_ahead(pool, prefetch, most_ahead, is_async):
    read = 0

    def source():
        nonlocal read
        while True:
            read += 1
            yield read

    async def async_source():
        for item in source():
            yield item

    async with pool.map(identity, async_source() if is_async else source(), prefetch=prefetch) as results:
        async for consumed in results:
            assert read - consumed <= most_ahead
            if consumed == 100:
                break
        await until(lambda: pool.stats().running == 0)
        assert read - consumed <= most_ahead


@pytest.mark.parametrize("large", ["items", "results"])
async def test_few_large_values_are_under_way_at_once(pool, large):
    read, blob = itertools.count(), bytes(1_000_000)
    source = (blob if large == "items" else 0 for _ in read)
    async with pool.map(len if large == "items" else lambda _: bytes(1_000_000), source, ordered=False) as results:
        for _ in range(250):
            await anext(results)
    assert next(read) < 250 + 100


async def test_a_slow_item_does_not_make_the_rest_pile_up(make_pool, gate):
    pool = await make_pool("thread")
    source = itertools.count()
    async with pool.map(lambda item: item or gate.hold(item), source) as results:
        first = asyncio.ensure_future(anext(results))
        await gate.entered()
        await until(lambda: (pool.stats().running, pool.stats().queued) == (1, 0))
        gate.open()
        assert await first == 0
    assert next(source) < 10_000


async def test_a_slow_consumer_holds_no_worker(pool, gate):
    async with pool.map(identity, itertools.count()) as results:
        assert await anext(results) == 0
        others = asyncio.gather(pool.schedule(gate.hold, 1), pool.schedule(gate.hold, 2))
        await gate.entered(2)
        gate.open()
        assert await others == [1, 2]
        assert await anext(results) == 1


async def test_results_are_not_kept_once_handed_on(make_pool):
    pool = await make_pool("thread")
    async with pool.map(np.ones, itertools.repeat(3)) as results:
        first = weakref.ref(await anext(results))
        for _ in range(200):
            await anext(results)
        assert first() is None


async def test_the_first_error_comes_after_the_results_before_it(pool):
    seen = []
    with pytest.raises(KeyError, match="100") as caught:
        await consume(pool.map(fail_on_hundreds, range(1000)), seen)
    assert seen == list(range(100))
    assert caught.traceback[-1].name == "fail_on_hundreds"


@pytest.mark.parametrize("ordered", [True, False])
async def test_an_error_ends_an_endless_map(pool, ordered):
    with pytest.raises(KeyError):
        await pool.map(fail_on_hundreds, itertools.count(), ordered=ordered)
    with pytest.raises(KeyError):
        await consume(pool.map(fail_on_hundreds, count_up(), ordered=ordered), [])


async def test_return_exceptions_puts_each_error_in_its_place(pool):
    results = await pool.map(fail_on_hundreds, range(350), return_exceptions=True, with_index=True)
    assert [(index, result.args) for index, result in results if result != index] == [
        (index, (index,)) for index in (100, 200, 300)
    ]


async def test_stop_iteration_from_fn_does_not_end_the_map_quietly(pool):
    with pytest.raises(aiopool.JobError) as caught:
        await consume(pool.map(lambda item: next(iter(())), range(3)), [])
    assert isinstance(caught.value.__cause__, StopIteration)


@pytest.mark.parametrize("is_async", [False, True])
@pytest.mark.parametrize("options", [{}, {"ordered": False}, {"return_exceptions": True}], ids=str)
async def test_an_error_of_the_input_reaches_the_consumer_after_the_items_before_it(pool, is_async, options):
    def source():
        yield from range(150)
        raise OSError("the disk is gone")

    async def async_source():
        for item in source():
            yield item

    seen, make = [], async_source if is_async else source
    with pytest.raises(OSError, match="disk"):
        await consume(pool.map(identity, make(), **options), seen)
    assert sorted(seen) == list(range(150))
    with pytest.raises(OSError, match="disk"):
        await pool.map(identity, make(), **options)


async def test_a_timeout_is_for_each_item(make_pool, backend, gate):
    pool = await make_pool(backend)
    items = range(-200, 200)
    results = await pool.map(lambda item: item or until_cancelled(gate), items, timeout=0.5, return_exceptions=True)
    assert isinstance(results.pop(200), aiopool.JobTimeout)
    assert results == [item for item in items if item]


async def test_leaving_a_bare_loop_cancels_the_rest(make_pool, backend, gate):
    pool = await make_pool(backend)
    async for _ in pool.map(lambda item: item and until_cancelled(gate), itertools.count()):
        await gate.entered(2)
        break
    await gate.entered(4)
    await until(lambda: pool.stats().running == 0)
    assert len(gate.pids) == 4


async def test_leaving_stops_reading_an_async_source(pool):
    closed = asyncio.Event()

    async def source():
        try:
            yield 1
            await asyncio.Event().wait()
        finally:
            closed.set()

    async with pool.map(identity, source()) as results:
        assert await anext(results) == 1
    assert closed.is_set()


async def test_closing_the_pool_reaches_a_paused_consumer(pool):
    async with pool.map(identity, itertools.count()) as results:
        await anext(results)
        await pool.aclose()
        with pytest.raises(aiopool.PoolClosed):
            await consume(results, [])


async def test_max_parallelism_keeps_a_worker_free(pool, gate):
    mapped = asyncio.ensure_future(pool.map(gate.hold, range(10), max_parallelism=1))
    await gate.entered()
    assert await pool.schedule(identity, 7) == 7
    assert len(gate.pids) == 1
    gate.open()
    assert await mapped == list(range(10))


async def test_threads_see_the_callers_context(make_pool):
    variable = contextvars.ContextVar("variable")
    variable.set("mine")
    assert set(await (await make_pool("thread")).map(lambda _: variable.get(), range(100))) == {"mine"}


@pytest.mark.skipif("t" in sys.abiflags, reason="what a sleeping thread made is freed only by a collection")
async def test_a_failed_map_frees_its_items_without_the_collector(make_pool):
    pool = await make_pool("thread")
    items = [np.zeros(1)]
    reference = weakref.ref(items[0])
    gc.disable()
    try:
        [error] = await pool.map(lambda item: item[5], items, return_exceptions=True)
        assert isinstance(error, IndexError)
        del items, error
        await until(lambda: reference() is None)
    finally:
        gc.enable()


async def test_a_map_inside_a_job_runs_inline(make_pool, backend):
    pool = await make_pool(backend, 1)
    inner = pool if backend == "thread" else aiopool

    async def outer(count):
        return await inner.map(abs, range(count)), [item async for item in inner.map(abs, range(count))]

    assert await pool.map(outer, [0, 300]) == [([], []), (list(range(300)),) * 2]


async def test_a_map_is_used_once(pool):
    results = pool.map(identity, range(3))
    await results
    with pytest.raises(RuntimeError, match="used already"):
        await results


@pytest.mark.parametrize(
    ("arguments", "options", "error", "text"),
    [
        ((abs,), {}, TypeError, "at least one iterable"),
        ((abs, [], 3), {}, TypeError, r"iterables\[1\]"),
        (([], abs), {}, TypeError, "fn"),
        ((abs, []), {"prefetch": 0}, ValueError, "prefetch"),
        ((abs, []), {"max_parallelism": 0}, ValueError, "max_parallelism"),
        ((abs, []), {"progress": "yes"}, TypeError, "progress"),
        ((abs, []), {"chunksize": 8}, TypeError, "functools.partial"),
    ],
)
def test_a_bad_argument_is_refused_at_once_by_name(arguments, options, error, text):
    with pytest.raises(error, match=text):
        aiopool.Pool().map(*arguments, **options)


async def test_a_generator_that_comes_with_every_item_is_refused(processes):
    rng = np.random.default_rng(0)
    with pytest.raises(aiopool.SerializationError, match=r"aiopool\.rng"):
        await processes.map(lambda item, rng: rng.random(), range(100), itertools.repeat(rng))
    assert len(set(await processes.map(lambda rng: rng.random(), rng.spawn(100)))) == 100
