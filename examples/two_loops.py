"""Two event loops share one pool: one answers requests, and the other floods the pool with batch work.

Each loop has home workers that serve it first, so the flood cannot starve the requests even if neither loop asks for
anything. Binding the batch loop strictly keeps one worker free for them as well, so that they wait for no batch job.
"""

import asyncio
import statistics
import threading
import time

import aiopool

WORKERS, REQUESTS, BATCH_JOBS = 2, 50, 10_000


def crunch(size):
    return sum(number * number for number in range(size)), aiopool.current_worker_id()


async def flood(pool, strict, queued, stop):
    """The batch loop. Returns the workers that it used, and how many of its jobs were still waiting at the end."""
    if strict:
        pool.bind_loop(1, WORKERS, strict=True)
    jobs = [pool.submit(crunch, 100_000) for _ in range(BATCH_JOBS)]
    await jobs[0]
    queued.set()
    await asyncio.to_thread(stop.wait)
    workers = {job.result()[1] for job in jobs if job.done()}
    return workers, sum(job.cancel() for job in reversed(jobs))


async def answer_requests(pool):
    """The latency-critical loop. Returns how many milliseconds each request took."""
    latencies = []
    for _ in range(REQUESTS):
        start = time.perf_counter()
        await pool.schedule(crunch, 100)
        latencies.append(1000 * (time.perf_counter() - start))
        await asyncio.sleep(0.002)
    return latencies


async def main(strict):
    async with aiopool.Pool(processes=WORKERS, backend="process") as pool:
        queued, stop = threading.Event(), threading.Event()
        batch = asyncio.create_task(asyncio.to_thread(aiopool.run, flood(pool, strict, queued, stop)))
        try:
            await asyncio.to_thread(queued.wait)
            latencies = await answer_requests(pool)
        finally:
            stop.set()
        workers, waiting = await batch
    print("strict binding" if strict else "automatic homes")
    print(f"  {len(latencies)} requests: median {statistics.median(latencies):.2f} ms, worst {max(latencies):.2f} ms")
    print(f"  the flood ran on workers {sorted(workers)} and still had {waiting} jobs to go")


if __name__ == "__main__":
    aiopool.run(main(strict=False))
    aiopool.run(main(strict=True))
