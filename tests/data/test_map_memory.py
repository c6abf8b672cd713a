"""What `map` and `parallel_reduce` hold for their own speed is bounded in bytes."""

import asyncio
import dataclasses
import itertools
import types

import numpy as np
import pytest

from aiopool._parallel.weighing import weigh

from ..support import until

MB = 1 << 20
SMALL = 30_000  # Items: enough for chunks to reach their full size.


@pytest.fixture(params=["thread", "process"])
def kind(request):
    """Executors are fed by the same code."""
    return request.param


@dataclasses.dataclass
class Box:
    content: object


def large():
    return b"x" * (4 * MB)


def pretend_free(monkeypatch, nbytes):
    """Only for the feeder's budget. The heap goes on seeing the real amount."""
    monkeypatch.setattr("aiopool._parallel.chunks._platform", types.SimpleNamespace(available_memory=lambda: nbytes))


async def stalled(pool, running):
    """Wait until the pool has nothing to do, apart from jobs at a gate."""
    before = None

    def unchanged():
        nonlocal before
        stats = pool.stats()
        previous, before = before, (stats.running, stats.queued, stats.completed)
        return previous == before and before[:2] == (running, 0)

    await until(unchanged)


async def as_async(items):
    for item in items:
        yield item


@pytest.mark.parametrize(
    "wrap",
    [
        lambda data: data,
        lambda data: (1, {"key": [Box(data)]}),
        lambda data: {**dict.fromkeys(range(50)), "data": data},
        lambda data: [data[at : at + 1024] for at in range(0, len(data), 1024)],
        lambda data: np.frombuffer(data, "B")[:1],
        lambda data: np.array([data, None], object),
        lambda data: np.ma.array(np.frombuffer(data, "B").copy()),
        lambda data: lambda: data,
        lambda data: [Box({"key": [data[at : at + MB // 32]]}) for at in range(0, len(data), MB // 32)],
        bytearray,
        memoryview,
    ],
)
def test_a_large_value_is_found_wherever_it_sits(wrap):
    assert 3 * MB < weigh([wrap(large())], None) < 13 * MB


def test_what_values_have_in_common_is_left_out():
    rows = list(np.zeros((10_000, 100)))
    assert weigh(rows[1:101], rows[0]) < MB


def test_a_value_that_cannot_be_weighed_is_no_error():
    view, cycle = memoryview(b""), []
    view.release()
    cycle += cycle, view
    assert weigh([cycle], None) < MB


@pytest.mark.parametrize("awaited", [False, True])
@pytest.mark.parametrize("convert", [iter, as_async])
async def test_items_that_turn_large_are_not_read_far_ahead(pool, gate, convert, awaited):
    ahead = 0

    def source():
        nonlocal ahead
        yield from itertools.repeat(None, SMALL)
        for index in range(100):
            ahead = max(ahead, index - len(gate.pids))
            yield {"box": Box(large())}

    results = pool.map(lambda item: item and gate.mark(), convert(source()))
    assert len(await results if awaited else [result async for result in results]) == SMALL + 100
    assert ahead < 50


@pytest.mark.parametrize(
    ("kind", "ordered"), [*itertools.product(["thread", "process"], [True, False]), ("process executor", True)]
)
async def test_results_that_turn_large_do_not_pile_up(pool, gate, ordered):
    def work(index):
        return index >= SMALL and gate.mark((index, np.ones(4 * MB, "B")[::2]))

    taken = ahead = 0
    async for result in pool.map(work, range(SMALL + 150), ordered=ordered):
        if result:
            taken += 1
            ahead = max(ahead, len(gate.pids) - taken)
            if taken % 50 == 1:
                await stalled(pool, 0)
    assert taken == 150
    assert ahead < 50


@pytest.mark.parametrize("call", ["map", "parallel_reduce"])
@pytest.mark.parametrize(("memory", "size", "most"), [(1 << 40, 4 * MB, 16), (32 * MB, MB, 8)])
async def test_results_do_not_pile_up_behind_a_slow_item(pool, make_gate, monkeypatch, call, memory, size, most):
    pretend_free(monkeypatch, memory)
    slow, others = make_gate(), make_gate()

    def work(index, _stop=None):
        return others.mark(Box(b"x" * size)) if index else slow.hold()

    async def run():
        if call == "map":
            return sum([1 async for _ in pool.map(work, range(100))])
        return await pool.parallel_reduce(100, work, lambda count, _: count + 1, initial=0, block_size=1)

    task = asyncio.ensure_future(run())
    await others.entered(3)
    await stalled(pool, 1)
    made = len(others.pids)
    slow.open()
    assert await task == 100
    assert made <= most


async def test_huge_items_still_reach_every_worker(make_pool, backend, gate, monkeypatch):
    pretend_free(monkeypatch, 16 * MB)
    pool = await make_pool(backend, 4)
    mapped = asyncio.gather(pool.map(lambda item: gate.hold(len(item)), (large() for _ in range(12))))
    await gate.entered(4)
    gate.open()
    assert await mapped == [[4 * MB] * 12]


async def test_prefetch_overrides_the_budget_for_each_worker(pool, gate, monkeypatch):
    monkeypatch.setattr("aiopool._parallel.chunks._BYTES_PER_WORKER", MB)
    async with pool.map(lambda _: gate.mark(large()), itertools.count(), prefetch=12) as results:
        await anext(results)
        await gate.entered(12)
        await stalled(pool, 0)
        assert len(gate.pids) == 12


async def test_a_list_that_turns_large_is_not_copied_at_once(processes, gate):
    items = [np.zeros(0)] * SMALL + [np.zeros(4 * MB, "B") for _ in range(100)]
    task = asyncio.ensure_future(processes.map(lambda item: len(item) and gate.hold(), items))
    await gate.entered(2)
    held = processes.stats().shared_bytes
    gate.open()
    await task
    assert held < 200 * MB
