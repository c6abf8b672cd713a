"""Mixed jobs from several loops, under random kills, stops, forks, closes, cancellations and timeouts.

    python examples/benchmarks/chaos.py --jobs 1000000 --seed 1

Every job signs a ledger as it starts. The exit status is 1 if a job was lost, ran twice, got another job's result or
suffered another job's fault, if an array changed under its holder, if a timeout or a close hung, or if memory or
descriptors grew. The seed fixes the jobs and faults, not their timing. It signals only its own descendants.
"""

import argparse
import asyncio
import contextlib
import faulthandler
import functools
import gc
import itertools
import logging
import os
import random
import signal
import sys
import tempfile
import threading
import time
import warnings
from collections import Counter, deque
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import psutil
import uvloop

import aiopool

ROUNDS = 10  # Each has new loops, and ends with a look at memory and descriptors.
CLOSING_ROUNDS = 2  # Only the first ones close the pool, as that would wipe out what it has leaked.
PATIENCE = 60  # Seconds without an outcome after which a job counts as lost.
GRACE = 0.01
JOBS_PER_KILL = 1000
JOBS_PER_STOP = 4000
JOBS_PER_CLOSE = 5000
JOBS_PER_FORK = 5000  # In the caller.
CHILD_LIFE = 0.3  # Seconds for which a forked child watches its arrays, while their memory is in demand.
CLOSES = {}, {"cancel": True}, {"timeout": 0.005}
MEMORY_SLACK = 24 << 20  # Bytes by which allocators may wander.
DESCRIPTOR_SLACK = 4

# How often each kind of job is drawn.
THREAD_KINDS = {"quick": 970, "raise": 10, "nap": 5, "async": 10, "polite": 2, "fork": 0.2}
PROCESS_KINDS = THREAD_KINDS | {"array": 6, "shared": 3, "unpicklable": 2, "crash": 0.5, "stubborn": 0.3, "deaf": 0.3}
WITH_ARRAY = {"array", "shared", "fork", "inherited"}  # The caller forks with the result of the last.
ENDLESS = {"polite", "stubborn", "deaf"}
RAISES = {"raise": LookupError, "unpicklable": aiopool.SerializationError}
RAN, MAYBE, NEVER = 1, 2, 3  # What a job's outcome says about it. 0 is no outcome.


def sign(ledger, start, stop):
    with open(ledger, "ab", buffering=0) as file:
        file.write(b"".join(number.to_bytes(4, "little") for number in range(start, stop)))


def job(ledger, number, kind):
    sign(ledger, number, number + 1)
    if kind == "raise":
        raise LookupError(number)
    if kind == "unpicklable":
        return threading.Lock()
    if kind == "async":
        return asyncio.sleep(0, number)
    if kind == "nap":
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


def pattern(number):
    """Return an array that no other number gives, of a size that goes through the pipe or through shared memory."""
    return np.arange(number, number + (500, 10_000, 50_000)[number % 3])


def intact(array, number):
    return np.array_equal(array, pattern(number))


def shared_pattern(number):
    array = aiopool.empty(len(content := pattern(number)), content.dtype)
    array[:] = content
    return array


def array_job(ledger, number, kind, array):
    sign(ledger, number, number + 1)
    if not intact(array, number):
        raise ValueError("its argument arrived changed")
    if kind == "fork":
        fork_and_watch(ledger, [array], number, close_descriptors=number % 4 < 2)
    elif kind == "shared":
        array += 3
    return pattern(number + 3)


def fork_and_watch(ledger, arrays, number, close_descriptors):
    """Fork a child that checks these arrays after its parent has dropped them. It reports in a file."""
    who = f"a child of {'the caller' if aiopool.current_worker_id() is None else 'a job'}"
    who += " that closed its descriptors" * close_descriptors

    def report(text):
        with open(f"{ledger}.children", "a") as file:
            file.write(f"{text}\n")

    def reap():
        # SIGKILL is how a child ends with its worker.
        if (code := os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])) not in (0, -signal.SIGKILL):
            report(f"{who} ended with {code}")

    warnings.filterwarnings("ignore", ".*fork", DeprecationWarning)
    if pid := os.fork():
        threading.Thread(target=reap, name="reaper", daemon=True).start()
        return
    try:
        gc.disable()  # Its parent's garbage may own descriptors.
        if close_descriptors:
            os.closerange(3, 4096)
        time.sleep(CHILD_LIFE)
        report("ok" if all(intact(array, number) for array in arrays) else f"{who} saw an inherited array change")
        os._exit(0)
    finally:
        os._exit(1)


def fork_servers():
    """Return our children, other than those that `fork_and_watch` made."""
    found, me = [], psutil.Process()
    for child in me.children():
        with contextlib.suppress(psutil.NoSuchProcess):
            if child.cmdline() not in ([], me.cmdline()):
                found.append(child)
    return found


def draw_victim(rng, server_share):
    """Return a worker or, that often, the fork server. ``None`` if there is none just now."""
    with contextlib.suppress(psutil.NoSuchProcess, IndexError):
        server = rng.choice(fork_servers())
        return server if rng.random() < server_share else rng.choice(server.children())


def send(process, number):
    with contextlib.suppress(psutil.NoSuchProcess):  # psutil also notices if the id has gone to another process.
        process.send_signal(number)


def sign_block(start, stop, ledger, first):
    sign(ledger, first + start, first + stop)


class Chaos:
    def __init__(self, pool, ledger, jobs, without, patience):
        self.pool, self.ledger, self.without, self.patience = pool, ledger, without, patience
        self.verdicts = np.full(jobs, 0, np.uint8)
        self.open = threading.Event()  # Clear from the start of a close until the pool has reopened.
        self.open.set()
        self.kept = deque(maxlen=8)  # Recent arrays that jobs returned, with the numbers of their patterns.
        self.closes = []  # The options of each `aclose` that has begun.
        self.reopened = self.stops = self.restarts = 0
        self.lock = threading.Lock()  # For the rest.
        self.outcomes = Counter()
        self.killed = set()  # By `disturb`.
        self.mourned = set()  # The processes that a job's `WorkerDied` has named.
        self.problems = []

    def note(self, numbers, verdict, outcome):
        with self.lock:
            self.verdicts[numbers.start : numbers.stop] = verdict
            self.outcomes[outcome] += len(numbers)

    def judge_failure(self, numbers, kind, error, options, cancelled, reopened, accepted=False):
        """``reopened`` is how many closes were over when the call began."""
        verdict, fair, closes = MAYBE, False, self.closes[reopened:]
        if isinstance(error, asyncio.CancelledError):
            fair = cancelled or any(closes)
        elif isinstance(error, aiopool.PoolClosed):
            # A plain close may refuse a call, but has to finish one that it has accepted.
            verdict, fair = (MAYBE, True) if any(closes) else (NEVER, bool(closes) and not accepted)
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

    def check_result(self, number, kind, array, result):
        if kind not in WITH_ARRAY:
            if kind in ENDLESS or result != number:
                self.problems.append(f"job {number} ({kind}) returned {result!r}")
            return
        if not intact(result, number + 3):
            self.problems.append(f"job {number} ({kind}) returned a wrong array")
        if not intact(array, number + 3 * (kind == "shared")):
            self.problems.append(f"job {number} ({kind}) left a wrong array in its argument")
        with self.lock:
            self.kept.append((result, number + 3))
            if not intact(*self.kept[0]):
                self.problems.append(f"the result of job {self.kept[0][1] - 3} changed while it was kept")

    async def single(self, number, kind, options, cancel_after):
        array = shared_pattern(number) if kind == "shared" else pattern(number) if kind in WITH_ARRAY else None
        call = (job, self.ledger, number, kind) if array is None else (array_job, self.ledger, number, kind, array)
        task, reopened, accepted = asyncio.current_task(), self.reopened, False
        timer = cancel_after is not None and task.get_loop().call_later(cancel_after, task.cancel)
        try:
            outcome = (self.pool.schedule if number % 2 else self.pool.submit)(*call, **options)
            accepted = not number % 2
            result = await outcome
        except BaseException as error:
            self.judge_failure(range(number, number + 1), kind, error, options, bool(timer), reopened, accepted)
        else:
            self.check_result(number, kind, array, result)
            self.note(range(number, number + 1), RAN, "returned")
            if kind == "inherited":
                fork_and_watch(self.ledger, [result, shared_pattern(number + 3)], number + 3, number % 4 < 2)
        finally:
            if timer:
                timer.cancel()

    async def many(self, numbers, kind, options, cancel_after):
        reopened = self.reopened
        try:
            async with asyncio.timeout(cancel_after):
                if kind == "parallel_for":
                    await self.pool.parallel_for(len(numbers), sign_block, self.ledger, numbers.start, **options)
                elif kind == "map of arrays":
                    fn = functools.partial(array_job, self.ledger)
                    results = await self.pool.map(
                        fn, numbers, itertools.repeat("array"), map(pattern, numbers), **options
                    )
                    if not all(intact(result, number + 3) for number, result in zip(numbers, results, strict=True)):
                        self.problems.append(f"a map over {numbers} returned a wrong array")
                elif await self.pool.map(functools.partial(job, self.ledger, kind="quick"), numbers, **options) != [
                    *numbers
                ]:
                    self.problems.append(f"a map over {numbers} returned other results")
        except BaseException as error:
            failure = asyncio.CancelledError() if type(error) is TimeoutError else error
            self.judge_failure(numbers, kind, failure, options, cancel_after is not None, reopened)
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
        if rng.random() < 0.3:
            kind = rng.choice(["map of arrays" if len(numbers) <= 10 else "map", "map", "parallel_for", "parallel_for"])
            return [self.many(numbers, kind, *self.draw_options(rng, backend, False))]
        kinds, calm = THREAD_KINDS if backend == "thread" else PROCESS_KINDS, rng.random() < 0.5
        calls = []
        for number, kind in zip(numbers, rng.choices([*kinds], kinds.values(), k=len(numbers)), strict=True):
            options, cancel_after = self.draw_options(rng, backend, calm)
            if kind == "fork" and "forks" in self.without:
                kind = "quick"
            if kind in ENDLESS and cancel_after is None:
                options["timeout"] = 0.002
            calls.append(self.single(number, kind, options, cancel_after))
        return calls

    async def flood(self, rng, numbers):
        fork_at = numbers.start
        while numbers:
            if not self.open.is_set():  # Or most jobs would only be refused.
                await asyncio.to_thread(self.open.wait)
            if numbers.start >= fork_at and "forks" not in self.without:
                fork_at += rng.expovariate(1 / JOBS_PER_FORK)
                size, calls = 1, [self.single(numbers.start, "inherited", {"backend": "process"}, None)]
            else:
                size = rng.choice([1, 2, 10, 100, 500])
                calls = self.draw_burst(rng, numbers[:size])
            tasks, numbers = [asyncio.create_task(call) for call in calls], numbers[size:]
            if rng.random() < 0.02:
                await asyncio.sleep(0)
                time.sleep(0.03)  # A loop that stops reading its results.
            if lost := (await asyncio.wait(tasks, timeout=PATIENCE))[1]:
                self.give_up(f"{len(lost)} calls got no outcome in {PATIENCE} s")

    def give_up(self, problem):
        """End at once, as a pool that has lost a job may not close."""
        print(*(f"FAILED: {text}" for text in [*self.problems[:20], problem]), self.pool.stats(), sep="\n", flush=True)
        faulthandler.dump_traceback()
        for process in psutil.Process().children(recursive=True):
            send(process, signal.SIGKILL)
        os._exit(1)

    async def close(self, options, patience=PATIENCE):
        self.restarts += self.pool.stats().restarts
        self.closes.append(options)
        closing = asyncio.ensure_future(self.pool.aclose(**options))
        if (await asyncio.wait([closing], timeout=patience))[1]:
            self.give_up(f"aclose({options}) did not end in {patience} s")
        await closing
        if left := fork_servers():
            self.problems.append(f"aclose({options}) left processes: {left}")

    def reopen(self, options):
        self.open.clear()
        try:
            asyncio.run(self.close(options, self.patience))
            asyncio.run(self.pool.start())
            self.reopened += 1
        finally:
            self.open.set()

    def disturb(self, rng, done, close_at):
        """Kill and stop processes until the round is done, and close the pool at each count of outcomes given."""
        kill_at = stop_at = 0  # In outcomes and not in seconds, or a slow machine would only replace workers.
        timers = []
        while not done.wait(rng.uniform(0, 0.02)) or close_at:
            with self.lock:
                ended = self.outcomes.total()
            if close_at and (ended >= close_at[0] or done.is_set()):
                del close_at[0]
                self.reopen(CLOSES[len(self.closes) % len(CLOSES)])
                continue
            if ended >= stop_at and "stops" not in self.without and (victim := draw_victim(rng, 0.3)):
                stop_at = ended + rng.expovariate(1 / JOBS_PER_STOP)
                send(victim, signal.SIGSTOP)
                self.stops += 1
                timers.append(threading.Timer(rng.choice([0.002, 0.03, 0.2]), send, (victim, signal.SIGCONT)))
                timers[-1].start()
            if ended >= kill_at and "kills" not in self.without and (victim := draw_victim(rng, 0.02)):
                kill_at = ended + rng.expovariate(1 / JOBS_PER_KILL)
                with self.lock:
                    self.killed.add(victim.pid)
                send(victim, signal.SIGKILL)
        for timer in timers:
            timer.join()

    async def stay_stopped(self):
        """Check what has to end even if no SIGCONT comes. It closes the pool."""

        async def ends(what, victims, call):
            for victim in victims:
                send(victim, signal.SIGSTOP)
            task = asyncio.ensure_future(call)
            if (await asyncio.wait([task], timeout=self.patience))[1]:
                self.problems.append(f"{what} did not end in {self.patience} s")
            for victim in victims:
                send(victim, signal.SIGCONT)
            with contextlib.suppress(aiopool.JobTimeout):
                await asyncio.wait_for(task, PATIENCE)

        workers = [worker for server in fork_servers() for worker in server.children()]
        await ends(
            "a job with a timeout on a stopped worker",
            workers,
            self.pool.schedule(abs, 1, backend="process", timeout=0.05),
        )
        await ends("aclose(cancel=True) with a stopped fork server", fork_servers(), self.close({"cancel": True}))

    def play_round(self, rng, numbers, loops, closing):
        self.mourned.clear()  # The system reuses process ids.
        done, share = threading.Event(), -(-len(numbers) // loops)
        close_at = sorted(rng.choices(numbers, k=max(2, len(numbers) // JOBS_PER_CLOSE))) if closing else []
        with ThreadPoolExecutor(loops + 1) as threads:
            disturber = threads.submit(self.disturb, random.Random(rng.random()), done, close_at)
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
            disturber.result()
        self.problems += [
            f"the result of job {at - 3} changed while it was kept" for kept, at in self.kept if not intact(kept, at)
        ]
        self.kept.clear()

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
    for thread in threading.enumerate():
        if thread.name == "reaper":
            thread.join()
    asyncio.run(warm_up(pool))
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
    parser.add_argument("--without", nargs="+", default=[], choices=["kills", "forks", "stops", "closes"])
    parser.add_argument("--patience", type=float, default=15, help="seconds to wait for a close or a timeout")
    settings = parser.parse_args()
    if settings.jobs < ROUNDS or min(settings.loops, settings.workers) < 1:
        parser.error(f"--jobs must be at least {ROUNDS}, and --loops and --workers at least 1")

    rng, began, footprints = random.Random(settings.seed), time.monotonic(), []
    pool = aiopool.Pool(
        settings.workers,
        settings.workers,
        kill_grace=GRACE,
        max_jobs_per_worker=settings.max_jobs_per_worker,
        preload=["numpy"],  # Or importing it in each new worker takes most of the run.
    )
    with tempfile.TemporaryDirectory() as folder:
        ledger, reports = Path(folder, "ledger"), Path(folder, "ledger.children")
        ledger.touch()
        reports.touch()
        chaos = Chaos(pool, str(ledger), settings.jobs, settings.without, settings.patience)
        logging.root.addHandler(Alarm(chaos.problems))
        asyncio.run(warm_up(pool))
        for at in range(ROUNDS):
            numbers = range(settings.jobs * at // ROUNDS, settings.jobs * (at + 1) // ROUNDS)
            chaos.play_round(rng, numbers, settings.loops, at < CLOSING_ROUNDS and "closes" not in settings.without)
            footprints.append(footprint(pool))
            memory, descriptors = footprints[-1]
            print(f"{numbers.stop:>10,} jobs {memory / 1e6:7.1f} MB {descriptors:4} descriptors", flush=True)
        asyncio.run(chaos.close({}) if "stops" in settings.without else chaos.stay_stopped())
        chaos.audit()
        children = Counter(reports.read_text().splitlines())
        chaos.problems += [f"{count} times, {text}" for text, count in children.items() if text != "ok"]

    # A leak raises the floor, where a worker in the middle of being replaced only raises one sample.
    growth = np.min(footprints[-3:], axis=0) - np.max(footprints[:3], axis=0)
    for grown, slack, unit in zip(growth, (MEMORY_SLACK, DESCRIPTOR_SLACK), ("bytes", "descriptors"), strict=True):
        if grown > slack:
            chaos.problems.append(f"the process grew by {grown:,} {unit}")
    if left := psutil.Process().children(recursive=True):
        chaos.problems.append(f"processes are left: {left}")
    print(", ".join(f"{count:,} {outcome}" for outcome, count in chaos.outcomes.most_common()))
    faults = f"{len(chaos.killed):,} kills, {chaos.stops:,} stops, {children.total():,} forks, {chaos.reopened} closes"
    print(f"{faults} and {chaos.restarts:,} restarts in {time.monotonic() - began:.0f} s")
    for problem in chaos.problems[:20]:
        print("FAILED:", problem)
    if not chaos.problems:
        print("No job was lost or ran twice, no array changed, and nothing grew.")
    return 1 if chaos.problems else 0


if __name__ == "__main__":
    sys.exit(main())
