"""A FastAPI service under wrk.

The peers run the same handlers as plain ``def``, on a stdlib process pool and on anyio's. Ours also use what those
lack: ``queue_timeout`` and ``cancel_on_disconnect``.
"""

import asyncio
import time
import timeit
from contextlib import AsyncExitStack
from functools import partial
from importlib.util import find_spec

from . import jobs
from .harness import WORKERS, Row, Skip, benchmark, require
from .service_load import DEADLINE, serving

if not (find_spec("fastapi") and find_spec("uvicorn")):
    raise Skip("needs fastapi and uvicorn")

PROCESS_PEERS = ("stdlib", "anyio")
PEERS = ("sync def", *PROCESS_PEERS)
JOB = 0.05  # Seconds of pure Python in a heavy request.
WAVE = 0.1  # Seconds between the waves of clients in an overload.


def heavy_request():
    """Return the path of a request that takes this machine ``JOB`` seconds, and its answer."""
    sample = 200_000
    cost = min(timeit.repeat(partial(jobs.spin, sample), timer=time.thread_time, number=1, repeat=9))
    steps = round(sample * JOB / cost)
    return f"/heavy?steps={steps}", str(jobs.spun(steps))


async def race(bench, peers, warm_up, turn, **options):
    """Race ``turn(server)`` on our server and on each peer's."""
    async with AsyncExitStack() as stack:
        turns = {}
        for name in "aiopool", *peers:
            turns[name] = partial(turn, await stack.enter_async_context(serving(name, bench.loop, warm_up)))
        return await bench.race(turns.pop("aiopool"), turns, rounds=3, warm_up=False, **options)


@benchmark
async def health(bench):
    seconds, (path, answer) = bench.size(4, 1), heavy_request()

    async def p99(server):
        heavy, probes = await asyncio.gather(
            server.wrk(path, answer, connections=2 * WORKERS, seconds=seconds),
            server.wrk("/health", '"ok"', connections=2, seconds=seconds, pause=5),
        )
        require(heavy.right and probes.right, "the server answered nothing")
        await server.ask(path)
        return probes.p99

    figures = await race(bench, PEERS, path, p99)
    yield Row("/health p99 while heavy requests fill every core", *figures, target=3)


@benchmark
async def array(bench):
    async def rate(server):
        report = await server.wrk("/array", "true", connections=2 * WORKERS, seconds=bench.size(2, 1))
        await server.ask("/array")
        return report.right / report.seconds

    figures = await race(bench, PROCESS_PEERS, "/array", rate, unit="/s")
    yield Row("requests that send 8 MB to a process and back", *figures, unit="/s", target=3, headline=True)


@benchmark
async def overload(bench):
    waves, clients = bench.size(100, 4), round(3 * WORKERS / JOB * WAVE)
    path, answer = heavy_request()
    rates, memory = {}, {}

    async def wave(server, number):
        """wrk never gives up on a request. So each wave is a run of its own, which hangs up at the deadline."""
        await asyncio.sleep(number * WAVE)
        options = {"connections": clients, "most": clients, "seconds": DEADLINE, "timeout": DEADLINE}
        report = await server.wrk(path, answer, **options)
        return max(report.right - report.late, 0)

    async def memory_at(server, share):
        await asyncio.sleep(share * waves * WAVE)
        return sum(member.memory_full_info().pss for member in server.family())

    for name in "aiopool", *PEERS:
        async with serving(name, bench.loop, path) as server:
            load = asyncio.gather(*(wave(server, number) for number in range(waves)))
            answers, *memory[name] = await asyncio.gather(load, memory_at(server, 0.3), memory_at(server, 1))
        rates[name] = sum(answers) / (waves * WAVE)
    name = "answers within 1 s at three times capacity"
    yield Row(name, rates.pop("aiopool"), rates, unit="/s", target=2, headline=True)
    early, late = memory["aiopool"]
    yield Row("memory at the end of that overload", late, {"early in it": early}, unit="B", at_most=1.05)
