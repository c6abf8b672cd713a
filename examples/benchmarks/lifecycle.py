"""Start-up, crash recovery and the cost of waiting."""

import asyncio
import subprocess
import sys
from time import perf_counter

from . import jobs
from .harness import BACKENDS, WORKERS, Row, benchmark, equal_to, require
from .memory import allocations
from .peers import contestants, each, held, installed, our_pool

# Each has `job` and `N`, prints job(5) as soon as it has it, and uses the default loop.
_FIRST_RESULT = {
    "aiopool": """
import asyncio, aiopool
async def main():
    print(await aiopool.Pool(processes=N).schedule(job, 5, backend="process"), flush=True)
asyncio.run(main())""",
    "stdlib": """
import asyncio, concurrent.futures
async def main():
    with concurrent.futures.ProcessPoolExecutor(N) as executor:
        print(await asyncio.get_running_loop().run_in_executor(executor, job, 5), flush=True)
asyncio.run(main())""",
    "anyio": """
import asyncio, anyio.to_process
async def main():
    print(await anyio.to_process.run_sync(job, 5), flush=True)
asyncio.run(main())""",
    "loky": """
import asyncio, loky
async def main():
    print(await asyncio.wrap_future(loky.get_reusable_executor(N).submit(job, 5)), flush=True)
asyncio.run(main())""",
    "pebble": """
import asyncio, pebble
async def main():
    with pebble.ProcessPool(N) as pool:
        print(await asyncio.wrap_future(pool.schedule(job, (5,))), flush=True)
asyncio.run(main())""",
    "joblib": """
import asyncio, joblib
async def main():
    print(*await asyncio.to_thread(joblib.Parallel(N), [joblib.delayed(job)(5)]), flush=True)
asyncio.run(main())""",
}


@benchmark(work=("plain", "numpy"))
async def first_result(bench, work):
    job = {"plain": "spin", "numpy": "small_array"}[work]

    def launch(program):
        source = f"from {jobs.__name__} import {job} as job\nN = {WORKERS}{program}"
        start = perf_counter()
        with subprocess.Popen([sys.executable, "-c", source], stdout=subprocess.PIPE, text=True) as child:
            line = child.stdout.readline()
            elapsed = perf_counter() - start
        equal_to(("10\n", 0))((line, child.returncode))
        return elapsed

    turns = {
        name: lambda program=program: asyncio.to_thread(launch, program)
        for name, program in _FIRST_RESULT.items()
        if name == "stdlib" or installed(name)
    }
    ours, peers, _ = await bench.race(turns.pop("aiopool"), turns, rounds=5, warm_up=False)
    name = f"new interpreter to first process result, {work} job"
    yield Row(name, ours, peers, target=1)
    clean = {peer: figure for peer, figure in peers.items() if peer not in ("stdlib", "pebble")}
    yield Row(f"{name}, against pools that never fork the caller", ours, clean, target=1)


@benchmark
async def crash_recovery(bench):
    def turn(call):
        async def crash_all_then_call():
            # Every worker is up and idle first, so that each crash takes one of them.
            while len(set(await asyncio.gather(*(call(jobs.nap, 0.02) for _ in range(WORKERS))))) < WORKERS:
                pass
            start = perf_counter()
            crashes = await asyncio.gather(*(call(jobs.crash) for _ in range(WORKERS)), return_exceptions=True)
            result = await call(jobs.echo, 7)
            elapsed = perf_counter() - start
            require(all(isinstance(outcome, Exception) for outcome in crashes), f"a crash went unreported: {crashes}")
            equal_to(7)(result)
            return elapsed

        return crash_all_then_call

    # The other peers do not survive a crash.
    async with contestants("process", ["pebble", "anyio"]) as (pool, peers):
        figures = await bench.race(turn(pool.schedule), each(peers, turn), warm_up=False)
    yield Row("crash of every worker to the next result", *figures, target=5, headline=True)


@benchmark(backend=BACKENDS)
async def queued_memory(bench, backend):
    count = bench.size(50_000, 1000)
    async with our_pool(backend) as pool:
        await pool.schedule(jobs.echo, 0)
        async with held(pool.submit):
            with allocations() as peak:
                futures = [pool.submit(jobs.echo, index) for index in range(count)]
                cost = peak() / count
        equal_to(list(range(count)))(await asyncio.gather(*futures))
    yield Row(f"memory of a queued submit, {backend}", cost, {"limit": 1000}, unit="B", at_most=1)
