"""Which workers serve which loop."""

import asyncio

import pytest

import aiopool
from aiopool import current_worker_id

from ..support import until
from .rig import held_id, occupy


async def spread(pool, gate, count):
    """Return the workers that ``count`` jobs at once go to, in the order of the calls."""
    futures = [pool.submit(held_id, gate) for _ in range(count)]
    await gate.entered(count)
    gate.open()
    return await asyncio.gather(*futures)


def note_block(start, stop, journal):
    journal.note(current_worker_id())


async def test_one_loop_alone_uses_every_worker(four, gate):
    assert await spread(four, gate, 4) == [0, 1, 2, 3]


async def test_homes_rebalance_as_loops_come_and_go(four, make_loop, make_gate):
    await four.schedule(int)
    second, third = make_loop(), make_loop()
    assert await second.wait(spread(four, make_gate(), 2)) == [2, 3]
    assert await spread(four, make_gate(), 2) == [0, 1]

    assert await third.wait(spread(four, make_gate(), 2)) == [2, 3]
    assert await second.wait(four.schedule(current_worker_id)) == 1
    assert await four.schedule(current_worker_id) == 0

    second.close()
    fourth = make_loop()
    assert await fourth.wait(spread(four, make_gate(), 2)) == [2, 3]
    assert await third.wait(four.schedule(current_worker_id)) == 1


async def test_home_of_a_closed_loop_goes_back_to_the_others(four, make_loop):
    first = make_loop()
    await first.wait(four.schedule(int))
    assert await four.schedule(current_worker_id) == 2
    first.close()
    assert await four.schedule(current_worker_id) == 0
    assert four.stats().steals == 0


async def test_a_loop_overflows_its_home(four, make_loop, gate):
    await four.schedule(int)
    assert await make_loop().wait(spread(four, gate, 4)) == [2, 3, 0, 1]
    assert four.stats().steals == 2


async def test_more_loops_than_workers_are_all_served(pool, make_loop):
    loops = [make_loop() for _ in range(5)]
    results = await asyncio.gather(*(loop.wait(pool.map(abs, range(-50, 0))) for loop in loops))
    assert results == [list(range(50, 0, -1))] * 5


async def test_an_earlier_flood_cannot_starve_another_loop(pool, make_loop, make_gate, journal):
    first, rest, flooder = make_gate(), make_gate(), make_loop()
    await flooder.wait(occupy(pool, first, [0, 1]))
    await flooder.call(lambda: [pool.submit(rest.hold) for _ in range(500)])
    short = [pool.submit(journal.note, "short") for _ in range(5)]
    first.open()
    assert await asyncio.gather(*short) == [1] * 5
    assert pool.stats().queued >= 498


async def test_loops_that_share_a_home_take_turns(make_pool, backend, make_loop, gate, journal):
    pool, other = await make_pool(backend, 1), make_loop()
    await occupy(pool, gate, [0])
    # A queue_timeout keeps jobs out of batches, so that a turn is one job on processes too.
    ours = [pool.submit(journal.note, "ours", queue_timeout=60) for _ in range(3)]
    await other.call(lambda: [pool.submit(journal.note, "theirs", queue_timeout=60) for _ in range(3)])
    gate.open()
    await asyncio.gather(*ours)
    await until(lambda: len(journal.read()) == 6)
    assert journal.read() in (["ours", "theirs"] * 3, ["theirs", "ours"] * 3)


async def test_bound_loop_starts_at_home_and_overflows(four, gate):
    four.bind_loop(1, 3)
    assert await spread(four, gate, 4) == [1, 2, 0, 3]


async def test_binding_stays_as_loops_come_and_go(four, make_loop, make_gate):
    four.bind_loop(0, 3)
    for _ in range(2):
        other = make_loop()
        assert await other.wait(four.schedule(current_worker_id)) == 3
        assert await spread(four, make_gate(), 3) == [0, 1, 2]
        other.close()


async def test_strict_loops_stay_apart(four, make_loop):
    async def workers_used(start, limit):
        four.bind_loop(start, limit, strict=True)
        used = await asyncio.gather(*(four.submit(current_worker_id) for _ in range(500)))
        used += await asyncio.gather(*(four.submit(current_worker_id, affinity=key) for key in range(8)))
        used += await asyncio.gather(*(four.submit(current_worker_id, hint=(at, at + 1)) for at in range(4)))
        used += await four.map(lambda item: current_worker_id(), range(500), priority=1)
        used += await four.parallel_reduce(64, lambda start, stop: [current_worker_id()], list.__add__)
        async with await four.register(current_worker_id) as handle:
            used += await asyncio.gather(*(handle() for _ in range(20)))
        return set(used)

    assert await asyncio.gather(workers_used(0, 1), make_loop().wait(workers_used(2, 4))) == [{0}, {2, 3}]


async def test_strict_parallel_for_stays_at_home(four, journal):
    four.bind_loop(1, 3, strict=True)
    await four.parallel_for(40, note_block, journal, block_size=1)
    assert len(journal.read()) == 40
    assert set(journal.read()) <= {"1", "2"}


async def test_strict_work_waits_while_other_workers_idle_until_the_wall_goes(pool, gate):
    pool.bind_loop(0, 1, strict=True)
    await occupy(pool, gate, [0])
    with pytest.raises(aiopool.Overloaded):
        await pool.schedule(current_worker_id, queue_timeout=0.05)
    waiting = pool.submit(current_worker_id)
    pool.bind_loop(0, 1)
    assert await waiting == 1


async def test_strict_home_still_serves_other_loops(pool, make_loop, gate):
    pool.bind_loop(0, 1, strict=True)
    assert await make_loop().wait(spread(pool, gate, 2)) == [1, 0]


async def test_each_backend_has_its_own_homes():
    async with aiopool.Pool(threads=2, processes=3) as pool:
        pool.bind_loop(2, 3, backend="process")
        assert await pool.schedule(current_worker_id, backend="process") == 2
        assert await pool.schedule(current_worker_id) == 0


async def test_binding_before_the_workers_start(backend):
    pool = aiopool.Pool(2, 2, backend)
    pool.bind_loop(1, 2, strict=True)
    try:
        assert set(await asyncio.gather(*(pool.submit(current_worker_id) for _ in range(20)))) == {1}
    finally:
        await pool.aclose()


async def test_bad_binding_is_refused_by_name_and_changes_nothing(pool):
    pool.bind_loop(1, 2, strict=True)
    for span in (-1, 1), (1, 1), (2, 1), (0, 3):
        with pytest.raises(ValueError, match="bind_loop"):
            pool.bind_loop(*span)
    with pytest.raises(TypeError, match="start of bind_loop"):
        pool.bind_loop(0.0, 1)
    with pytest.raises(ValueError, match="backend"):
        pool.bind_loop(0, 1, backend="fibre")
    with pytest.raises(RuntimeError, match="bind_loop needs a running event loop"):
        await asyncio.to_thread(pool.bind_loop, 0, 1)
    assert await pool.schedule(current_worker_id, hint=(0, 1)) == 1
