"""Stand-ins for jobs, with only what the scheduler looks at."""

from dataclasses import dataclass

from aiopool._scheduler.queues import Lane


@dataclass(eq=False)
class Job:
    queue: object
    queued_at: float
    priority: int = 0
    bulk: bool = False

    @property
    def spec(self):
        return self


def add_lane(scheduler, splits=True):
    lane = Lane(splits)
    scheduler.add_lane(lane)
    return lane


def push(scheduler, queue, now=1.0, **rank):
    job = Job(queue, now, **rank)
    queue.push(job)
    scheduler.review(queue)
    return job
