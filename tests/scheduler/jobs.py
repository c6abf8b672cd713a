"""Stand-ins for jobs, with only what the scheduler looks at."""

from dataclasses import dataclass

from aiopool._core.queues import LoopQueues


@dataclass(eq=False)
class Job:
    queue: object
    queued_at: float
    priority: int = 0
    bulk: bool = False

    @property
    def spec(self):
        return self


def add_loop(scheduler, splits=True):
    owner = LoopQueues(splits)
    scheduler.add_loop(owner)
    return owner


def push(scheduler, queue, now=1.0, **rank):
    job = Job(queue, now, **rank)
    queue.push(job)
    scheduler.review(queue)
    return job
