"""Mixed jobs from several loops, under random kills, cancellations and timeouts.

    python examples/benchmarks/chaos.py --jobs 1000000 --seed 1

Every job signs a ledger as it starts. The exit status is 1 if a job was lost, ran twice, got another job's result or
suffered another job's fault, or if memory or descriptors grew. The seed fixes the jobs and faults, not their timing.
"""

import argparse
import asyncio
import contextlib
import faulthandler
import functools
import gc
import logging
import os
import random
import signal
import sys
import tempfile
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import uvloop

import aiopool

ROUNDS = 10  # Each has new loops, and ends with a look at memory and descriptors.
PATIENCE = 60  # Seconds without an outcome after which a job counts as lost.
GRACE = 0.01
JOBS_PER_KILL = 400
MEMORY_SLACK = 24 << 20  # Bytes by which allocators may wander.
DESCRIPTOR_SLACK = 4

# How often each kind of job is drawn.
THREAD_KINDS = {"quick": 970, "raise": 10, "nap": 5, "async": 10, "polite": 2}
PROCESS_KINDS = THREAD_KINDS | {"array": 6, "shared": 3, "unpicklable": 2, "crash": 0.5, "stubborn": 0.3, "deaf": 0.3}
ENDLESS = {"polite", "stubborn", "deaf"}
RAISES = {"raise": LookupError, "unpicklable": aiopool.SerializationError}
RAN, MAYBE, NEVER = 1, 2, 3  # What a job's outcome says about it. 0 is no outcome.


def sign(ledger, start, stop):
    with open(ledger, "ab", buffering=0) as file:
        file.write(b"".join(number.to_bytes(4, "little") for number in range(start, stop)))


def job(ledger, number, kind, array=None):
    sign(ledger, number, number + 1)
    if kind == "raise":
        raise LookupError(number)
    if kind == "unpicklable":
        return threading.Lock()
    if kind == "async":
        return asyncio.sleep(0, number)
    if kind == "array":
        return array + number
    if kind == "shared":
        array[:] = number
    elif kind == "nap":
        time.sleep(0.003)
    elif kind == "crash":
        os._exit(17)
    elif kind == "stubborn":
        time.sleep(3600)
    while kind == "polite" and not aiopool.cancelled():
        time.sleep(0.001)
    while kind == "deaf":
        with contextlib.suppress(BaseException):
            time.sleep(3600)
    return number


def sign_block(start, stop, ledger, first):
    sign(ledger, first + start, first + stop)


class Chaos:
    def __init__(self, pool, ledger, jobs):
        self.pool, self.ledger = pool, ledger
        self.verdicts = np.full(jobs, 0, np.uint8)
        self.lock = threading.Lock()  # For the rest.
        self.outcomes = Counter()
        self.killed = set()  # By `kill_at_random`.
        self.mourned = set()  # The processes that a job's `WorkerDied` has named.
        self.problems = []

    def note(self, numbers, verdict, outcome):
        with self.lock:
            self.verdicts[numbers.start : numbers.stop] = verdict
            self.outcomes[outcome] += len(numbers)

    def judge_failure(self, numbers, kind, error, options, cancelled=False):
        verdict, fair = MAYBE, False
        if isinstance(error, asyncio.CancelledError):
            fair = cancelled
        elif isinstance(error, aiopool.JobTimeout):
            fair = "timeout" in options
        elif isinstance(error, aiopool.Overloaded):
            verdict, fair = NEVER, "queue_timeout" in options
        elif isinstance(error, aiopool.WorkerDied):
            with self.lock:
                fair = (kind == "crash" or error.pid in self.killed) and error.pid not in self.mourned
                self.mourned.add(error.pid)
        elif kind in RAISES:
            verdict, fair = RAN, type(error) is RAISES[kind] and (kind != "raise" or error.args == (numbers.start,))
        if not fair:
            self.problems.append(
                f"job {numbers.start} ({kind}, {options}) failed through no fault of its own: {error!r}"
            )
        self.note(numbers, verdict, type(error).__name__)

    async def single(self, number, kind, options, cancel_after):
        array = np.zeros(50_000) if kind == "array" else aiopool.zeros(2000) if kind == "shared" else None
        task = asyncio.current_task()
        timer = cancel_after is not None and task.get_loop().call_later(cancel_after, task.cancel)
        call = self.pool.schedule if number % 2 else self.pool.submit
        try:
            result = await call(job, self.ledger, number, kind, array, **options)
        except BaseException as error:
            self.judge_failure(range(number, number + 1), kind, error, options, bool(timer))
        else:
            if kind in ENDLESS or not np.all(result == number) or (kind == "shared" and not np.all(array == number)):
                self.problems.append(f"job {number} ({kind}) returned {result!r}")
            self.note(range(number, number + 1), RAN, "returned")
        finally:
            if timer:
                timer.cancel()

    async def many(self, numbers, kind, options, cancel_after):
        try:
            async with asyncio.timeout(cancel_after):
                if kind == "parallel_for":
                    await self.pool.parallel_for(len(numbers), sign_block, self.ledger, numbers.start, **options)
                elif await self.pool.map(functools.partial(job, self.ledger, kind="quick"), numbers, **options) != [
                    *numbers
                ]:
                    self.problems.append(f"a map over {numbers} returned other results")
        except BaseException as error:
            failure = asyncio.CancelledError() if type(error) is TimeoutError else error
            self.judge_failure(numbers, kind, failure, options, cancel_after is not None)
        else:
            self.note(numbers, RAN, "returned")

    def draw_options(self, rng, backend, calm):
        options, cancel_after = {"backend": backend}, None
        if not calm and rng.random() < 0.2:
            match rng.choice(["timeout", "queue_timeout", "priority", "affinity", "cancel", "cancel"]):
                case "cancel":
                    cancel_after = rng.choice([0, 0.001, 0.01, 0.05]) * rng.random()
                case "priority" | "affinity" as option:
                    options[option] = rng.randrange(-1, 3)
                case option:
                    options[option] = rng.choice([0.001, 0.02, 5])
        return options, cancel_after

    def draw_burst(self, rng, numbers):
        backend = rng.choice(["thread", "process", "process", "process"])
        if rng.random() < 0.15:
            return [self.many(numbers, rng.choice(["map", "parallel_for"]), *self.draw_options(rng, backend, False))]
        kinds, calm = THREAD_KINDS if backend == "thread" else PROCESS_KINDS, rng.random() < 0.5
        calls = []
        for number, kind in zip(numbers, rng.choices([*kinds], kinds.values(), k=len(numbers)), strict=True):
            options, cancel_after = self.draw_options(rng, backend, calm)
            if kind in ENDLESS and cancel_after is None:
                options["timeout"] = 0.002
            calls.append(self.single(number, kind, options, cancel_after))
        return calls

    async def flood(self, rng, numbers):
        while numbers:
            size = rng.choice([1, 2, 10, 100, 500])
            tasks = [asyncio.create_task(call) for call in self.draw_burst(rng, numbers[:size])]
            numbers = numbers[size:]
            if rng.random() < 0.02:
                await asyncio.sleep(0)
                time.sleep(0.03)  # A loop that stops reading its results.
            if lost := (await asyncio.wait(tasks, timeout=PATIENCE))[1]:
                print(f"FAILED: {len(lost)} calls got no outcome in {PATIENCE} s. {self.pool.stats()}", flush=True)
                faulthandler.dump_traceback()
                os._exit(1)  # A pool that has lost a job may not close.

    def kill_at_random(self, rng, done):
        due = 0  # In outcomes and not in seconds, or a slow machine would do nothing but replace workers.
        while not done.wait(rng.uniform(0, 0.02)):
            with self.lock:
                ended = self.outcomes.total()
            if ended < due:
                continue
            due = ended + rng.expovariate(1 / JOBS_PER_KILL)
            with contextlib.suppress(psutil.NoSuchProcess, IndexError):
                template = rng.choice(psutil.Process().children())
                victim = template if rng.random() < 0.02 else rng.choice(template.children())
                with self.lock:
                    self.killed.add(victim.pid)
                victim.send_signal(signal.SIGKILL)

    def play_round(self, rng, numbers, loops):
        self.mourned.clear()  # The system reuses process ids.
        done, share = threading.Event(), -(-len(numbers) // loops)
        with ThreadPoolExecutor(loops + 1) as threads:
            killer = threads.submit(self.kill_at_random, random.Random(rng.random()), done)
            floods = [
                threads.submit(
                    uvloop.run if at % 2 else asyncio.run,
                    self.flood(random.Random(rng.random()), numbers[at * share : (at + 1) * share]),
                )
                for at in range(loops)
            ]
            try:
                for flood in floods:
                    flood.result()
            finally:
                done.set()
            killer.result()

    def audit(self):
        runs = np.bincount(np.fromfile(self.ledger, "<u4"), minlength=len(self.verdicts))
        for text, wrong in {
            "got no outcome": self.verdicts == 0,
            "ran twice": runs > 1,
            "ended without having run": (self.verdicts == RAN) & (runs == 0),
            "ran although they were refused": (self.verdicts == NEVER) & (runs > 0),
        }.items():
            if wrong.any():
                self.problems.append(f"{wrong.sum()} jobs {text}, such as {np.flatnonzero(wrong)[:5]}")


class Alarm(logging.Handler):
    """An error that the pool or a loop can only log is a problem too."""

    def __init__(self, problems):
        super().__init__(logging.ERROR)
        self.problems = problems

    def emit(self, record):
        self.problems.append(self.format(record))


def footprint(pool):
    """Return the bytes and descriptors of this process, once cancelled jobs have ended and all workers are up."""
    deadline = time.monotonic() + PATIENCE
    while (stats := pool.stats()).running + stats.queued and time.monotonic() < deadline:
        time.sleep(0.01)
    asyncio.run(pool.start())
    time.sleep(0.05)
    gc.collect()
    memory = psutil.Process().memory_info()
    # Arenas of shared memory come and go with the load, so they are counted by the bytes in use.
    descriptors = 0
    for fd in os.listdir("/proc/self/fd"):
        with contextlib.suppress(FileNotFoundError):
            descriptors += "memfd:" not in os.readlink(f"/proc/self/fd/{fd}")
    return memory.rss - memory.shared + pool.stats().shared_bytes, descriptors


async def warm_up(pool):
    """Have each thread make its own loop now. Its three descriptors would look like a leak if they came later."""
    await pool.start()
    for worker in range(pool.num_workers("thread")):
        await pool.schedule(asyncio.sleep, 0, backend="thread", hint=(worker, worker + 1))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--jobs", type=int, default=1_000_000)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--loops", type=int, default=3)
    parser.add_argument("--workers", type=int, default=3, help="of each kind")
    parser.add_argument("--max-jobs-per-worker", type=int)
    settings = parser.parse_args()
    if settings.jobs < ROUNDS or min(settings.loops, settings.workers) < 1:
        parser.error(f"--jobs must be at least {ROUNDS}, and --loops and --workers at least 1")

    rng, began, footprints = random.Random(settings.seed), time.monotonic(), []
    pool = aiopool.Pool(
        settings.workers, settings.workers, kill_grace=GRACE, max_jobs_per_worker=settings.max_jobs_per_worker
    )
    with tempfile.NamedTemporaryFile() as ledger:
        chaos = Chaos(pool, ledger.name, settings.jobs)
        logging.root.addHandler(Alarm(chaos.problems))
        asyncio.run(warm_up(pool))
        for at in range(ROUNDS):
            numbers = range(settings.jobs * at // ROUNDS, settings.jobs * (at + 1) // ROUNDS)
            chaos.play_round(rng, numbers, settings.loops)
            footprints.append(footprint(pool))
            memory, descriptors = footprints[-1]
            print(f"{numbers.stop:>10,} jobs {memory / 1e6:7.1f} MB {descriptors:4} descriptors", flush=True)
        restarts = pool.stats().restarts
        asyncio.run(pool.aclose())
        chaos.audit()

    # A leak raises the floor, where a worker in the middle of being replaced only raises one sample.
    growth = np.min(footprints[-3:], axis=0) - np.max(footprints[:3], axis=0)
    for grown, slack, unit in zip(growth, (MEMORY_SLACK, DESCRIPTOR_SLACK), ("bytes", "descriptors"), strict=True):
        if grown > slack:
            chaos.problems.append(f"the process grew by {grown:,} {unit}")
    if left := psutil.Process().children(recursive=True):
        chaos.problems.append(f"processes are left: {left}")
    print(", ".join(f"{count:,} {outcome}" for outcome, count in chaos.outcomes.most_common()))
    print(f"{len(chaos.killed):,} kills and {restarts:,} restarts in {time.monotonic() - began:.0f} s")
    for problem in chaos.problems[:20]:
        print("FAILED:", problem)
    if not chaos.problems:
        print("No job was lost or ran twice, and nothing grew.")
    return 1 if chaos.problems else 0


if __name__ == "__main__":
    sys.exit(main())
