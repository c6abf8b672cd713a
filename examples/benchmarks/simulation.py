"""The scheduler, simulated with 64 workers and 8 loops.

The decisions are made by the real code; only the workers and the clock are imaginary. "Ideal" is a bound that no
schedule can beat: all the work spread perfectly, and no job ending sooner than its arrival plus its cost.
"""

import heapq
import itertools
import random
from dataclasses import dataclass
from time import perf_counter

from aiopool._core.queues import LoopQueues
from aiopool._core.scheduler import Scheduler

from .harness import Row, benchmark, require

WORKERS, FEW_WORKERS, LOOPS = 64, 4, 8
MEAN_COST = 0.002  # Seconds that a job takes.
LOCK_TIME = 5e-6  # Seconds for which each decision keeps all others waiting.


@dataclass(slots=True, eq=False)
class Job:
    loop: int
    cost: float
    queued_at: float = 0.0
    hint: int = 0
    priority: int = 0
    bulk: bool = False

    @property
    def spec(self):
        return self


def zipf(rng, choices, count):
    return rng.choices(range(choices), [1 / rank**1.5 for rank in range(1, choices + 1)], k=count)


def one_loop_floods(rng, workers, count):
    loops = rng.choices(range(LOOPS), [9 * (LOOPS - 1)] + [1] * (LOOPS - 1), k=count)
    return [Job(loop, rng.expovariate(1 / MEAN_COST)) for loop in loops]


def costs_vary_1000_fold(rng, workers, count):
    return [Job(loop, MEAN_COST / 145 * 1000 ** rng.random()) for loop in zipf(rng, LOOPS, count)]


def few_hot_affinities(rng, workers, count):
    pairs = zip(zipf(rng, LOOPS, count), zipf(rng, workers, count), strict=True)
    return [Job(loop, rng.expovariate(1 / MEAN_COST), hint=1 << worker) for loop, worker in pairs]


def loops_burst_in_turn(rng, workers, count):
    """Each burst would keep every worker busy until the next."""
    burst = 5 * workers
    loops = zipf(rng, LOOPS, count // burst + 1)
    return [Job(loops[at // burst], rng.expovariate(1 / MEAN_COST), at // burst * 5 * MEAN_COST) for at in range(count)]


LOADS = {
    load.__name__: load for load in (one_loop_floods, costs_vary_1000_fold, few_hot_affinities, loops_burst_in_turn)
}


class Desk:
    """Calls the scheduler as a dispatcher does."""

    def __init__(self, workers):
        self.scheduler = Scheduler(workers)
        self.loops = [LoopQueues(splits=True) for _ in range(LOOPS)]
        for owner in self.loops:
            self.scheduler.add_loop(owner)
        for worker in range(workers):
            self.scheduler.take(worker, 0.0)

    def queue(self, job):
        return self.scheduler.queue(self.loops[job.loop], job.hint)

    def decide(self, event, now):
        """Take a new job, or the number of a worker that is free. Returns the worker and job that start, if any."""
        if type(event) is int:
            return event, self.scheduler.take(event, now)
        queue = self.queue(event)
        if not queue.listed and (worker := self.scheduler.place(queue)) is not None:
            return worker, event
        queue.push(event)
        self.scheduler.review(queue)
        worker = self.scheduler.match()
        return worker, None if worker is None else self.scheduler.take(worker, now)


def simulate(jobs, workers):
    """Return when the last job ends, and the decisions that were asked for."""
    desk, order = Desk(workers), itertools.count()
    unsent = [iter([job for job in jobs if job.loop == loop]) for loop in range(LOOPS)]
    events, started, asked, now = [], [], [], 0.0

    def send_next(loop):
        """A loop is one thread, so it asks for the lock for one job at a time."""
        if (job := next(unsent[loop], None)) is not None:
            heapq.heappush(events, (max(job.queued_at, now), next(order), job))

    for loop in range(LOOPS):
        send_next(loop)
    while events:
        due, _, event = heapq.heappop(events)
        now = max(now, due) + LOCK_TIME
        asked.append((event, now))
        worker, job = desk.decide(event, now)
        if type(event) is Job:
            send_next(event.loop)
        if job is not None:
            started.append(job)
            heapq.heappush(events, (now + job.cost, next(order), worker))
    require(len(started) == len(jobs) and set(started) == set(jobs), "a job was lost or ran twice")
    return now, asked


def ideal(jobs, workers):
    bound = later_work = 0.0
    for job in sorted(jobs, key=lambda job: -job.queued_at):
        later_work += job.cost
        bound = max(bound, job.queued_at + max(job.cost, later_work / workers))
    return bound


def replay(jobs, workers):
    """Return a turn that times a simulation's decisions alone."""
    _, asked = simulate(jobs, workers)

    async def seconds_each():
        desk = Desk(workers)
        for job in jobs:
            desk.queue(job)  # A queue is made once in a loop's life.
        start = perf_counter()
        for event, now in asked:
            desk.decide(event, now)
        return (perf_counter() - start) / len(asked)

    return seconds_each


def share_of_ideal(name, bound, actual):
    return Row(f"{name}: use of {WORKERS} workers", 100 * bound / actual, {"ideal": 100.0}, unit="%", target=0.9)


@benchmark(load=LOADS)
async def jobs(bench, load):
    name, count = load.replace("_", " "), bench.size(40_000, 2000)
    many, few = (LOADS[load](random.Random(0), workers, count) for workers in (WORKERS, FEW_WORKERS))
    yield share_of_ideal(name, ideal(many, WORKERS), simulate(many, WORKERS)[0])
    figures = await bench.race(replay(many, WORKERS), {f"{FEW_WORKERS} workers": replay(few, FEW_WORKERS)}, rounds=5)
    yield Row(f"{name}: a decision", *figures, at_most=2)
