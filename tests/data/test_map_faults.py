"""A fault in a chunk of `map` costs only its own item."""

import itertools
import os
import signal
import threading

import numpy as np
import pytest

import aiopool
from aiopool._worker.records import Journal

from ..support import identity

COUNT = 3000
BAD = (2000, 2001, 2500)  # Late enough to share a chunk with others.


def die():
    os.kill(os.getpid(), signal.SIGKILL)


class Arrives:
    """Calls a function where it is unpickled."""

    def __init__(self, *call):
        self.call = call

    def __reduce__(self):
        return self.call[0], self.call[1:]


class DiesLeaving:
    def __reduce__(self):
        die()


# What stands in for a bad item, what fn does for it, and the error.
FAULTS = {
    "item will not pickle": (threading.Lock, None, aiopool.SerializationError),
    "item will not unpickle": (lambda: Arrives(int, "x"), None, aiopool.SerializationError),
    "item kills its worker": (lambda: Arrives(die), None, aiopool.WorkerDied),
    "fn kills its worker": (None, die, aiopool.WorkerDied),
    "result will not pickle": (None, threading.Lock, aiopool.SerializationError),
    "result kills its worker": (None, DiesLeaving, aiopool.WorkerDied),
    "result will not unpickle": (None, lambda: Arrives(int, "x"), aiopool.SerializationError),
}


def faulty(name):
    """Return a function, its items, the expected error, and how often each item has run."""
    make_item, misbehave, error = FAULTS[name]
    runs = aiopool.zeros(COUNT, int)

    def fn(item):
        runs[item] += 1
        return misbehave() if item in BAD else item

    return fn, [make_item() if make_item and item in BAD else item for item in range(COUNT)], error, runs


@pytest.mark.parametrize("fault", FAULTS)
async def test_every_other_item_runs_once_and_returns(processes, fault):
    fn, items, error, runs = faulty(fault)
    results = await processes.map(fn, items, return_exceptions=True)
    assert {index: type(result) for index, result in enumerate(results) if result != index} == dict.fromkeys(BAD, error)
    assert runs.tolist() == [int(type(item) is int) for item in items]


@pytest.mark.parametrize("fault", FAULTS)
async def test_a_consumer_gets_every_result_before_the_fault(processes, fault):
    fn, items, error, runs = faulty(fault)
    seen = []
    with pytest.raises(error):
        async with processes.map(fn, items) as results:
            async for result in results:
                seen.append(result)
    assert seen == list(range(BAD[0]))
    assert runs.max() == 1


@pytest.mark.parametrize("fault", FAULTS)
async def test_an_awaited_map_raises_the_fault_and_repeats_nothing(processes, fault):
    fn, items, error, runs = faulty(fault)
    with pytest.raises(error):
        await processes.map(fn, items)
    assert runs.max() == 1


async def test_forced_serialization_isolates_faults_too(make_pool):
    pool = await make_pool("thread", force_serialization=True)
    fn, items, error, _ = faulty("result will not pickle")
    results = await pool.map(fn, items, return_exceptions=True)
    assert tuple(index for index, result in enumerate(results) if isinstance(result, error)) == BAD


@pytest.mark.parametrize("kind", ["process executor"])
async def test_on_an_executor_return_exceptions_isolates_what_will_not_pickle(pool):
    items = [*range(200), threading.Lock(), *range(201, 300)]
    results = await pool.map(lambda item: threading.Lock() if item == 250 else item, items, return_exceptions=True)
    failures = {index: type(result) for index, result in enumerate(results) if result != index}
    assert failures == dict.fromkeys((200, 250), aiopool.SerializationError)


async def test_small_items_still_share_jobs(processes, tmp_path):
    with processes.trace(tmp_path / "trace.json"):
        assert await processes.map(identity, range(20_000), return_exceptions=True) == list(range(20_000))
    assert 0 < (tmp_path / "trace.json").read_text().count("identity") < 5000


async def test_results_of_any_size_arrive_between_small_ones(processes):
    shared = aiopool.zeros(8)

    def make(item):
        sizes = {100: 20_000, 200: 40_000, 300: 500_000}
        if item % 400 == 399:
            return shared[2:]
        return bytes(sizes.get(item % 400, 900)) if item % 800 < 400 else np.full(sizes.get(item % 400, 1), item)

    async for item, result in processes.map(make, range(1600), with_index=True):
        expected = make(item)
        assert type(result) is type(expected)
        assert result == expected if type(result) is bytes else np.array_equal(result, expected)
        assert item % 400 != 399 or np.shares_memory(result, shared)


async def test_without_memory_for_a_journal_items_go_alone(processes, monkeypatch):
    refusals = itertools.count()

    def refuse():
        raise MemoryError(next(refusals))

    monkeypatch.setattr(Journal, "allocate", refuse)
    assert await processes.map(identity, range(500), return_exceptions=True) == list(range(500))
    assert next(refusals) > 0


@pytest.mark.parametrize("size", [5, 5000, 500_000])
async def test_an_items_error_keeps_its_type_at_any_size_and_names_its_index(pool, size):
    def check(index):
        if index % 100 == 50:
            raise ValueError(np.arange(size)) from KeyError(bytes(size))

    errors = (await pool.map(check, range(300), return_exceptions=True))[50::100]
    with pytest.raises(ValueError) as caught:
        await pool.map(check, range(100))
    for index, error in zip((50, 150, 250, 50), (*errors, caught.value), strict=True):
        assert (type(error), len(error.args[0]), error.__cause__.args) == (ValueError, size, (bytes(size),))
        assert error.__notes__ == [f"Raised by item {index} of aiopool's map."]


@pytest.mark.parametrize("fault", ["crash", "item", "result"])
async def test_a_fault_in_an_awaited_map_names_its_item(processes, fault):
    def job(item):
        if item == 777:
            return os._exit(1) if fault == "crash" else (item for item in ())
        return item

    items = [(item for item in ()) if (fault, index) == ("item", 777) else index for index in range(2000)]
    with pytest.raises(aiopool.WorkerDied if fault == "crash" else aiopool.SerializationError) as caught:
        await processes.map(job, items)
    assert caught.value.__notes__ == ["Raised by item 777 of aiopool's map."]
