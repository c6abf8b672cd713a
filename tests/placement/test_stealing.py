"""The order in which a free worker looks for work, and how hints and affinity steer it."""

import asyncio

import numpy as np
import pytest

from aiopool import current_worker_id

from ..support import until
from .rig import held_id, occupy


async def order_served_by_worker_0(pool, make_gate, journal):
    """Queue a job for each worker, free worker 0 alone, and return whose jobs it ran, in order."""
    first, rest, before = make_gate(), make_gate(), len(journal.read())
    held = await occupy(pool, first, [0]) + await occupy(pool, rest, [1, 2, 3])
    jobs = [pool.submit(journal.note, worker, hint=(worker, worker + 1)) for worker in (3, 2, 1, 0)]
    first.open()
    assert await asyncio.gather(*jobs) == [0] * 4
    rest.open()
    await asyncio.gather(*held)
    return [int(word) for word in journal.read()[before:]]


@pytest.mark.parametrize("neighbour", [1, 2, 3])
async def test_own_work_then_the_partition_then_anywhere(four, backend, make_gate, journal, neighbour):
    four.set_steal_partitions([(neighbour, neighbour + 1)] + [(0, 4)] * 3)
    assert (await order_served_by_worker_0(four, make_gate, journal))[:2] == [0, neighbour]
    assert four.stats().by_worker[f"{backend}-0"].steals == 3


async def test_homes_are_the_default_partitions(four, make_loop, make_gate, journal):
    four.bind_loop(2, 4)
    await make_loop().call(four.bind_loop, 0, 2)
    await four.schedule(int, hint=(3, 4))
    assert (await order_served_by_worker_0(four, make_gate, journal))[:2] == [0, 1]


async def test_partitions_stay_as_loops_come_and_go_and_the_pool_reopens(four, make_loop, make_gate, journal):
    four.set_steal_partitions(np.array([(3, 4)] * 4))
    other = make_loop()
    await other.wait(four.schedule(int))
    assert (await order_served_by_worker_0(four, make_gate, journal))[:2] == [0, 3]
    other.close()
    assert (await order_served_by_worker_0(four, make_gate, journal))[:2] == [0, 3]
    await four.aclose()
    await four.start()
    assert (await order_served_by_worker_0(four, make_gate, journal))[:2] == [0, 3]


async def test_idle_worker_of_the_partition_is_woken_first(four, gate):
    four.set_steal_partitions([(0, 2), (0, 2), (2, 4), (2, 4)])
    await occupy(four, gate, [2])
    assert await four.schedule(current_worker_id, hint=(2, 3)) == 3


async def test_bad_partitions_are_refused_by_name_and_change_nothing(four, make_gate, journal):
    four.set_steal_partitions([(2, 3)] * 4)
    good = [(1, 2)] * 3
    for pairs in good, good * 2, [*good, (2, 2)], [*good, (-1, 2)], [*good, (0, 5)]:
        with pytest.raises(ValueError, match="pairs"):
            four.set_steal_partitions(pairs)
    for pairs in None, [*good, 1], [*good, (0, 1, 2)], [*good, (0, 1.0)]:
        with pytest.raises(TypeError, match="pairs"):
            four.set_steal_partitions(pairs)
    assert (await order_served_by_worker_0(four, make_gate, journal))[:2] == [0, 2]


async def test_hint_chooses_among_idle_workers(four):
    for worker in 2, 0, 3, 1, 1:
        assert await four.schedule(current_worker_id, hint=(worker, worker + 1)) == worker
    assert await four.schedule(current_worker_id, hint=[np.int64(2), np.int64(4)]) == 2
    assert four.stats().steals == 0


async def test_hint_fills_its_range_and_is_no_wall(four, gate):
    futures = [four.submit(held_id, gate, hint=(2, 4)) for _ in range(3)]
    await gate.entered(3)
    gate.open()
    assert await asyncio.gather(*futures) == [2, 3, 0]


async def test_hint_steers_many_item_calls(four, journal):
    narrow = {"hint": (2, 3), "max_parallelism": 1}
    await four.parallel_for(5, lambda start, stop: journal.note(current_worker_id()), **narrow)
    assert set(journal.read()) == {"2"}
    assert set(await four.map(lambda item: current_worker_id(), range(50), **narrow)) == {2}


async def test_equal_affinities_meet_on_one_worker_from_any_loop(four, make_loop):
    other = make_loop()
    for make_key in (lambda: "".join(["us", "er"])), (lambda: bytes(3)), (lambda: 10**30), (lambda: ("a", bytes(1))):
        workers = {await four.schedule(current_worker_id, affinity=make_key()) for _ in range(10)}
        assert workers == {await other.wait(four.schedule(current_worker_id, affinity=make_key()))}
    by_int, by_numpy = [await four.schedule(current_worker_id, affinity=key) for key in (7, np.int32(7))]
    assert by_int == by_numpy


@pytest.mark.parametrize("make_key", [int, str, lambda number: (number, "x")], ids=["int", "str", "tuple"])
async def test_affinities_spread_over_the_workers(four, make_key):
    assert {await four.schedule(current_worker_id, affinity=make_key(key)) for key in range(100)} == {0, 1, 2, 3}


async def test_affinity_chooses_within_a_hint(four):
    assert {await four.schedule(current_worker_id, affinity=key, hint=(1, 3)) for key in range(20)} == {1, 2}


async def test_affinity_is_no_wall(pool, gate):
    held = pool.submit(held_id, gate, affinity="key")
    await gate.entered()
    thief = await pool.schedule(current_worker_id, affinity="key")
    gate.open()
    assert {thief, await held} == {0, 1}
    await until(lambda: pool.stats().steals == 1)


async def test_bad_hint_or_affinity_is_refused_by_name_and_nothing_runs(pool, journal):
    for hint in (0, 3), (1, 1), (-1, 1):
        with pytest.raises(ValueError, match="hint"):
            pool.submit(journal.note, "ran", hint=hint)
    for hint in 1, (0, 1, 2), (0.0, 1.0):
        with pytest.raises(TypeError, match="hint"):
            pool.submit(journal.note, "ran", hint=hint)
    for affinity in 1.0, [1], ([],), object():
        with pytest.raises(TypeError, match="affinity"):
            pool.submit(journal.note, "ran", affinity=affinity)
    await pool.aclose()
    assert journal.read() == []
