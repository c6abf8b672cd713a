"""numpy on threads and pure Python in processes, each timed against doing it all on the event loop."""

import asyncio
import os
import time

import numpy as np

import aiopool


def polynomial(start, stop, src, dst):
    x = src[start:stop]
    dst[start:stop] = (x * x + 1) * (x - 2) + 3 * x


def collatz_steps(start, stop, steps):
    for index in range(start, stop):
        number, count = index + 1, 0
        while number > 1:
            number = 3 * number + 1 if number % 2 else number // 2
            count += 1
        steps[index] = count


async def longest_pause(work):
    """Await ``work``, and return the longest that another task had to wait meanwhile."""
    task, longest = asyncio.ensure_future(work), 0.0
    while not task.done():
        before = time.perf_counter()
        await asyncio.wait([task], timeout=0.001)
        longest = max(longest, time.perf_counter() - before)
    await task
    return longest


async def compare(pool, title, backend, body, *arrays):
    out = arrays[-1]
    body(0, len(out), *arrays)  # Warm both sides, so that neither pays for its first page faults.
    await pool.parallel_for(len(out), body, *arrays, backend=backend)

    began = time.perf_counter()
    body(0, len(out), *arrays)
    serial = time.perf_counter() - began
    expected = out.copy()
    out[:] = 0

    began = time.perf_counter()
    pause = await longest_pause(pool.parallel_for(len(out), body, *arrays, backend=backend))
    parallel = time.perf_counter() - began
    assert np.array_equal(out, expected)
    print(f"{title}\n  on the loop    {serial * 1e3:6.0f} ms, with every other task frozen")
    print(f"  parallel_for   {parallel * 1e3:6.0f} ms, {serial / parallel:.1f}x; longest pause {pause * 1e3:.0f} ms\n")


async def main():
    async with aiopool.Pool() as pool:
        pid = await pool.schedule(lambda: os.getpid(), backend="process")
        print(f"{pool.num_workers()} workers of each kind. A lambda has just run in process {pid}.\n")

        src = np.random.default_rng(0).random(20_000_000)
        await compare(pool, "numpy on threads: 20 million floats", "thread", polynomial, src, np.ones_like(src))

        steps = aiopool.zeros(150_000, np.int32)  # Worker processes write straight into this.
        await compare(pool, "Pure Python in processes: 150,000 Collatz sequences", "process", collatz_steps, steps)


aiopool.run(main())
