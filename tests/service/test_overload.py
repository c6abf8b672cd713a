import asyncio
import functools

import numpy as np
import pytest

from aiopool import Overloaded

from ..support import identity

MANY_ITEM_CALLS = {
    "parallel_for": lambda pool, fn, **options: pool.parallel_for(40, lambda *_: fn(), block_size=1, **options),
    "parallel_reduce": lambda pool, fn, **options: pool.parallel_reduce(
        40, lambda *_: fn(1), int.__add__, block_size=1, **options
    ),
    "map_blocks": lambda pool, fn, **options: pool.map_blocks(fn, np.ones(40), block_size=1, **options),
    "map": lambda pool, fn, **options: pool.map(fn, range(40), prefetch=2, **options),
}


@pytest.fixture(params=MANY_ITEM_CALLS)
def many(request):
    """``many(pool, fn, **options)`` starts a task whose call runs ``fn`` 40 times."""

    async def call(*args, **options):
        return await MANY_ITEM_CALLS[request.param](*args, **options)

    return lambda *args, **options: asyncio.create_task(call(*args, **options))


@pytest.fixture
def blocked(make_pool, backend, gate):
    """``await blocked(**options)`` gives a pool whose only worker is held at the gate."""

    async def make(**options):
        pool = await make_pool(backend, 1, **options)
        pool.submit(gate.hold)
        await gate.entered()
        return pool

    return make


def note(path, word):
    with path.open("a") as file:
        file.write(f"{word} ")


async def test_higher_priority_goes_first_and_equals_keep_their_order(blocked, gate, tmp_path):
    pool, order = await blocked(), tmp_path / "order"
    priorities = {"a": 0, "b": -1, "c": 5, "d": 0, "e": 5, "f": 10**30, "g": -7, "h": 1}
    jobs = [pool.submit(note, order, word, priority=priority) for word, priority in priorities.items()]
    jobs.append(pool.submit(note, order, "i"))
    gate.open()
    await asyncio.gather(*jobs)
    assert "".join(order.read_text().split()) == "fcehadibg"


async def test_an_urgent_job_overtakes_a_batch_that_was_sent(make_pool, backend, gate, tmp_path):
    pool, order = await make_pool(backend, 1), tmp_path / "order"

    def step(word):
        return gate.hold() if word == "hold" else word and note(order, word)

    await asyncio.gather(*(pool.submit(step, "") for _ in range(300)))  # Now it is known to be short.
    jobs = [pool.submit(step, word) for word in ["", "hold", *["bulk"] * 50]]
    await gate.entered()
    jobs.append(pool.submit(step, "urgent", priority=1))
    gate.open()
    await asyncio.gather(*jobs)
    assert order.read_text().split() == ["urgent", *["bulk"] * 50]


async def test_an_urgent_many_item_call_starts_before_earlier_jobs(blocked, gate, tmp_path, many):
    pool, order = await blocked(), tmp_path / "order"
    earlier = pool.submit(note, order, "earlier")
    urgent = many(pool, lambda value=None: note(order, "urgent") or value, priority=1)
    await asyncio.sleep(0)
    gate.open()
    await asyncio.gather(earlier, urgent)
    assert order.read_text().split()[0] == "urgent"


@pytest.mark.parametrize("limit", [0, 1, 2, 7])
async def test_exactly_max_pending_calls_wait_and_the_next_is_refused_at_once(blocked, gate, limit):
    pool = await blocked(max_pending=limit)
    admitted = [pool.submit(identity, number) for number in range(limit)]
    with pytest.raises(Overloaded, match="max_pending"):
        pool.submit(gate.mark)
    with pytest.raises(Overloaded, match="max_pending"):
        pool.schedule(gate.mark, priority=9).send(None)  # It does not suspend even once.
    assert (pool.stats().queued, pool.stats().rejected) == (limit, 2)
    gate.open()
    assert await asyncio.gather(*admitted) == list(range(limit))
    await pool.aclose()
    assert len(gate.pids) == 1


async def test_a_cancelled_call_gives_its_place_back(blocked, gate):
    pool = await blocked(max_pending=1)
    for _ in range(2000):
        pool.submit(gate.mark).cancel()
    last = pool.submit(identity, 7)
    gate.open()
    assert (await last, len(gate.pids)) == (7, 1)


async def test_a_pool_that_has_not_started_takes_a_call_for_each_worker(make_pool, backend, gate):
    pool = await make_pool(backend, 2, max_pending=0)
    for _ in range(100):
        assert await asyncio.gather(pool.submit(identity, 1), pool.submit(identity, 2)) == [1, 2]
    cold = type(pool)(2, 2, backend, max_pending=0)
    try:
        jobs = [cold.submit(gate.hold, 7) for _ in range(2)]
        with pytest.raises(Overloaded):
            cold.submit(identity, 0)
        gate.open()
        assert await asyncio.gather(*jobs) == [7, 7]
    finally:
        gate.open()
        await cold.aclose()


async def test_max_pending_covers_both_backends_together(make_pool, gate):
    pool = await make_pool("thread", 1, processes=1, max_pending=9)
    for backend in "thread", "process":
        pool.submit(gate.hold, backend=backend)
    await gate.entered(2)
    for _ in range(9):
        pool.submit(int, backend="process")
    with pytest.raises(Overloaded):
        pool.submit(int, backend="thread")


async def test_handles_offloaded_functions_and_executors_are_refused_too(make_pool, backend, gate):
    pool = await make_pool(backend, 1, max_pending=0)
    handle = await pool.register(gate.mark)
    pool.submit(gate.hold)
    for call in handle, pool.offload(gate.mark), pool.as_executor().submit:
        with pytest.raises(Overloaded):
            await call(int)


async def test_a_many_item_call_is_refused_whole(blocked, gate, many):
    pool = await blocked(max_pending=0)
    with pytest.raises(Overloaded, match="max_pending"):
        await many(pool, gate.mark)
    assert (len(gate.pids), pool.stats().rejected) == (1, 1)


async def test_a_waiting_many_item_call_counts_once(blocked, gate, many):
    pool = await blocked(max_pending=2)
    call = many(pool, gate.mark)
    await asyncio.sleep(0)
    single = pool.submit(int)
    assert pool.stats().queued == 2
    gate.open()
    await asyncio.gather(call, single)
    assert len(gate.pids) == 1 + 40


async def test_a_many_item_call_is_never_refused_midway(make_pool, backend, gate, many):
    pool = await make_pool(backend, 1, max_pending=2)
    call = many(pool, gate.hold, queue_timeout=0.3)
    await gate.entered()
    expiring = pool.submit(int, queue_timeout=0.35)
    with pytest.raises(Overloaded):
        await expiring
    refused = 0
    while not call.done():  # The queue is full whenever the call has more to hand out.
        try:
            pool.submit(int)
        except Overloaded:
            refused += 1
            gate.open()
            await asyncio.sleep(0.001)
    await call
    assert refused
    assert len(gate.pids) == 40


@pytest.mark.parametrize("seconds", [0, 0.02])
async def test_queue_timeout_fires_while_the_worker_is_still_busy_and_the_job_never_runs(blocked, gate, seconds):
    pool = await blocked()
    patient = pool.submit(identity, 7, queue_timeout=600)
    with pytest.raises(Overloaded, match="queue_timeout"):
        await pool.schedule(gate.mark, queue_timeout=seconds)
    assert (pool.stats().queued, pool.stats().rejected) == (1, 1)
    gate.open()
    assert await patient == 7
    assert len(gate.pids) == 1


async def test_queue_timeout_of_a_many_item_call(blocked, gate, many):
    pool = await blocked()
    with pytest.raises(Overloaded, match="queue_timeout"):
        await many(pool, gate.mark, queue_timeout=0.02)
    assert (pool.stats().queued, pool.stats().rejected) == (0, 1)
    gate.open()
    await pool.aclose()
    assert len(gate.pids) == 1


async def test_a_queue_timeout_of_zero_takes_a_free_worker(pool, many):
    for number in range(50):
        assert await pool.schedule(identity, number, queue_timeout=0) == number
    await many(pool, lambda value=None: value, queue_timeout=0)


async def test_queue_timeout_does_not_count_running(pool, gate):
    running = [pool.submit(gate.hold, 7, queue_timeout=0.01) for _ in range(2)]
    with pytest.raises(Overloaded):
        await pool.schedule(int, queue_timeout=0.05)
    gate.open()
    assert await asyncio.gather(*running) == [7, 7]


async def test_in_a_race_with_queue_timeout_a_job_either_runs_or_is_refused(pool, tmp_path):
    ran = tmp_path / "ran"
    call = functools.partial(pool.submit, note, ran)
    jobs = [call(number, queue_timeout=number % 30 / 1000) for number in range(2000)]
    outcomes = await asyncio.gather(*jobs, return_exceptions=True)
    assert all(outcome is None or isinstance(outcome, Overloaded) for outcome in outcomes)
    returned = [number for number, outcome in enumerate(outcomes) if outcome is None]
    assert sorted(map(int, ran.read_text().split())) == returned
    assert (pool.stats().completed, pool.stats().rejected) == (len(returned), 2000 - len(returned))


async def test_a_maps_queue_timeout_leaves_out_the_wait_for_its_input(blocked, gate):
    pool = await blocked()

    async def late():
        await asyncio.sleep(1.1)  # Longer than the limit.
        yield -1
        gate.open()

    assert await pool.map(abs, late(), queue_timeout=1) == [1]
