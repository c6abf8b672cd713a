"""With ``force_serialization``, a thread job meets what it would meet in a process. Each test runs on both."""

import operator
import os
import threading

import numpy as np
import pytest

import aiopool

from ..support import identity


@pytest.fixture
async def pool(make_pool, backend):
    return await make_pool(backend, force_serialization=True)


class WillNotUnpickle:
    def __reduce__(self):
        return operator.truediv, (1, 0)


async def test_thread_job_stays_in_this_process(pool, backend):
    assert (await pool.schedule(os.getpid) == os.getpid()) == (backend == "thread")


async def test_arguments_closures_and_results_are_copies(pool):
    items, closed_over, array = [], [], np.zeros(1 << 18)

    def mutate(items, array):
        items.append(1)
        closed_over.append(1)
        array += 1
        return array

    assert (await pool.schedule(mutate, items, array)).all()
    assert (items, closed_over, array.any()) == ([], [], False)


@pytest.mark.parametrize("make", [threading.Lock, WillNotUnpickle])
async def test_what_will_not_travel_is_a_serialization_error(pool, make):
    calls = [
        lambda: pool.schedule(identity, make()),
        lambda: pool.schedule(lambda: make()),
        lambda: pool.map(identity, [make()]),
        lambda: pool.parallel_for(2, slice, make()),
        lambda: pool.register(identity, make()),
    ]
    for call in calls:
        with pytest.raises(aiopool.SerializationError):
            await call()
    assert await pool.schedule(identity, 7) == 7


async def test_error_arrives_as_its_own_type(pool):
    with pytest.raises(KeyError, match="missing"):
        await pool.schedule(operator.getitem, {}, "missing")


async def test_parallel_for_writes_to_shared_arrays_only(pool):
    def fill(start, stop, array):
        array[start:stop] = 1

    shared = aiopool.zeros(100)
    await pool.parallel_for(100, fill, shared)
    assert shared.all()
    with pytest.raises(ValueError, match=r"aiopool\.share"):
        await pool.parallel_for(100, fill, np.zeros(100))


async def test_many_item_calls_give_their_usual_results(pool):
    assert await pool.map(abs, range(-5, 0)) == [5, 4, 3, 2, 1]
    assert await pool.parallel_reduce(100, lambda start, stop: stop - start, operator.add) == 100
    assert (await pool.map_blocks(np.negative, np.arange(9), block_size=2)).tolist() == list(range(0, -9, -1))


async def test_random_generator_is_refused(pool):
    with pytest.raises(aiopool.SerializationError, match=r"aiopool\.rng"):
        await pool.parallel_for(2, lambda start, stop, rng: rng.random(), np.random.default_rng(0))


async def test_handle_keeps_a_snapshot_and_its_state(pool):
    def extend(state, bound):
        state += bound
        return state

    bound = [1]
    handle = await pool.register(extend, bound, setup=list, hint=(0, 1))
    bound[0] = 2
    assert [await handle(), await handle()] == [[1], [1, 1]]
