"""Promises about many decisions in a row, which no single step can show."""

from collections import Counter
from types import SimpleNamespace

import pytest

from aiopool._core.queues import PATIENCE
from aiopool._core.scheduler import Scheduler

from .jobs import add_loop, push


def make(workers, loops):
    scheduler = Scheduler(workers)
    return scheduler, *(scheduler.queue(add_loop(scheduler)) for _ in range(loops))


def test_loops_that_share_a_worker_take_turns():
    scheduler, *queues = make(1, 3)
    for queue in queues:
        for _ in range(4):
            push(scheduler, queue)
    assert [scheduler.take(0, 1.0).queue for _ in range(12)] == queues * 4


def test_priority_gives_a_loop_nothing_over_another():
    scheduler, pushy, modest = make(1, 2)
    for _ in range(3):
        push(scheduler, pushy, priority=9)
        push(scheduler, modest, priority=-9)
    assert [scheduler.take(0, 1.0).queue for _ in range(6)] == [pushy, modest] * 3


def test_single_jobs_go_ahead_of_bulk_without_starving_it():
    scheduler, queue = make(1, 1)
    part = push(scheduler, queue, bulk=True)
    singles = [push(scheduler, queue) for _ in range(3)]
    assert [scheduler.take(0, 1 + PATIENCE * late) for late in (0, 0.5, 1.5, 1.5)] == [*singles[:2], part, singles[2]]


def test_cancelled_bulk_leaves_no_turn_to_later_bulk():
    scheduler, queue = make(1, 1)
    push(scheduler, queue, bulk=True)
    push(scheduler, queue)
    scheduler.take(0, 1.0)
    scheduler.keep(lambda job: False)
    push(scheduler, queue, now=9.0, bulk=True)
    single = push(scheduler, queue, now=9.0)
    assert scheduler.take(0, 9.0) is single


@pytest.mark.parametrize("stuck", [1, 2, 3])
def test_short_job_whose_home_is_stuck_cuts_into_another_loops_bulk(stuck):
    scheduler, *queues = make(4, 4)
    for queue in queues:
        for _ in range(10 if queue is not queues[stuck] else 0):
            push(scheduler, queue, bulk=True)
    short = push(scheduler, queues[stuck])
    assert {scheduler.take(0, 1.0).queue for _ in queues} == {queues[0]}
    assert short in [scheduler.take(0, 1 + 2 * PATIENCE) for _ in queues]


def test_overdue_flood_gets_a_fifth_of_another_loops_home():
    scheduler, ours, theirs = make(2, 2)
    for _ in range(1000):
        push(scheduler, ours, bulk=True)
        push(scheduler, theirs, now=0.5)
    served = Counter(scheduler.take(0, 1 + step / 1024).queue for step in range(1000))
    assert served[theirs] == 200


def test_closed_loops_leave_no_queue_behind():
    scheduler = Scheduler(4)
    for _ in range(100):
        owner = add_loop(scheduler)
        push(scheduler, scheduler.queue(owner, hint=0b10))
        scheduler.remove_loop(owner)
    assert scheduler.take(1, 1.0) is None
    assert scheduler.queue(add_loop(scheduler)).bit == 1


def test_many_item_calls_take_turns_and_batch_apart():
    scheduler, queue = make(1, 1)
    long, short = (SimpleNamespace(priority=0, bulk=True) for _ in range(2))
    for spec in [long] * 10 + [short] * 2:
        queue.push(SimpleNamespace(spec=spec, queued_at=1.0))
    scheduler.review(queue)
    first = scheduler.take(0, 1.0)
    batch = scheduler.take_more(queue, first, 3, lambda job: True, 1.0)
    assert [job.spec is long for job in (first, *batch)] == [True] * 4
    scheduler.give_back(queue, batch)
    assert [scheduler.take(0, 1.0).spec is short for _ in range(5)] == [True, False, True, False, False]


def test_short_many_item_call_whose_home_is_stuck_cuts_in_too():
    scheduler, ours, theirs = make(2, 2)
    for _ in range(3):
        push(scheduler, ours, bulk=True)
    part = push(scheduler, theirs, bulk=True)
    assert scheduler.take(0, 1.0) is not part
    assert scheduler.take(0, 1 + 2 * PATIENCE) is part
