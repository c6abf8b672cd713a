"""Shared memory goes when its last view does, and costs few descriptors."""

import asyncio
import contextlib
import gc
import io
import logging
import os
import threading
import time
import warnings
import weakref

import numpy as np
import pytest

import aiopool

from ..support import run_script, until, until_cancelled
from .scripts import check_script

SIZE = 24 << 20
_kept = []


def resident():
    """Return the bytes that the system has given to this process's shared files."""
    total = 0
    for fd in os.listdir("/proc/self/fd"):
        try:
            if "memfd:aiopool" in os.readlink(f"/proc/self/fd/{fd}"):
                total += os.stat(f"/proc/self/fd/{fd}").st_blocks * 512
        except FileNotFoundError:
            pass
    return total


def test_memory_goes_back_to_the_system_without_any_further_call(drive):
    async def scenario(pool):
        before = resident()
        array = await aiopool.share(np.ones(SIZE, "u1"))
        result = await pool.schedule(np.copy, array)
        assert resident() >= 2 * SIZE
        del array, result
        await until(lambda: resident() < before + SIZE // 10)

    drive(scenario)


@pytest.mark.parametrize("ending", ["dropped", "died"])
async def test_a_workers_view_keeps_the_memory_and_no_longer(make_pool, ending):
    pool = await make_pool("process", 1)
    gc.collect()
    before = pool.stats().shared_bytes
    await pool.schedule(lambda a: _kept.append(a[5:]), await aiopool.share(np.ones(100_000)))
    for _ in range(3):
        aiopool.empty(100_000).fill(2)
    assert pool.stats().shared_bytes == before + 800_000
    assert await pool.schedule(lambda: _kept[0].max()) == 1
    if ending == "dropped":
        await pool.schedule(lambda: _kept.clear())
    else:
        with pytest.raises(aiopool.WorkerDied):
            await pool.schedule(os._exit, 1)
    await until(lambda: pool.stats().shared_bytes == before)


async def test_buffers_are_recycled(processes):
    array = np.ones(100_000)
    addresses = {(await processes.schedule(np.negative, array)).ctypes.data for _ in range(50)}
    assert len(addresses) < 10


def test_ten_thousand_live_arrays_need_few_descriptors(tmp_path):
    check_script(
        tmp_path,
        """
        import resource
        import numpy as np
        resource.setrlimit(resource.RLIMIT_NOFILE, (1024, 1024))

        def number(arrays):
            for i, array in enumerate(arrays):
                array[-1] = i

        async def main():
            arrays = [aiopool.zeros(1 << (i % 16)) for i in range(10_000)]
            await pool.schedule(number, arrays)
            assert [array[-1] for array in arrays] == list(range(10_000))
            results = await asyncio.gather(*(pool.submit(np.full, 4096, i) for i in range(1500)))
            assert [result[-1] for result in results] == list(range(1500))
        """,
    )


def test_an_array_that_goes_with_the_interpreters_modules_goes_quietly(tmp_path):
    source = """
        import os, sys, warnings
        import aiopool

        def fork_with_an_array():
            array = aiopool.zeros(100_000)
            if not os.fork():
                os._exit(int(array[0]))
            print(os.wait()[1])

        warnings.simplefilter("ignore", DeprecationWarning)
        fork_with_an_array()
        sys.kept = sys.modules.copy()  # Modules that outlive their last collection have their globals set to None.
    """
    assert run_script(tmp_path, source) == "0\n"


async def test_a_call_that_timed_out_keeps_no_array(pool, gate):
    before = pool.stats().shared_bytes
    gc.disable()
    try:
        with pytest.raises(aiopool.JobTimeout):
            await pool.parallel_for(
                1, lambda start, stop, array: until_cancelled(gate), aiopool.zeros(SIZE, "B"), timeout=0.01
            )
        await until(lambda: pool.stats().shared_bytes == before)
    finally:
        gc.enable()


def test_zeros_reuses_a_freed_slot_and_clears_it():
    addresses = set()
    for _ in range(20):
        array = aiopool.zeros(300_000)
        assert not array.any()
        array[:] = 1
        addresses.add(array.ctypes.data)
        del array
    assert len(addresses) <= 2  # The trim thread may take one meanwhile.


async def test_a_view_that_a_jobs_thread_drops_later_goes_without_another_job(make_pool, gate, make_gate):
    pool, collected = await make_pool("process", 1), make_gate()
    gc.collect()
    before = pool.stats().shared_bytes

    def job(array):
        threading.Thread(target=gate.hold, args=[array], daemon=True).start()
        gc.disable()
        gc.callbacks.append(lambda *_: collected.mark())

    await pool.schedule(job, aiopool.zeros(100_000))
    await collected.entered(2)  # The idle worker has looked once, and found the view in use.
    assert pool.stats().shared_bytes == before + 800_000
    gate.open()
    await until(lambda: pool.stats().shared_bytes == before)


async def test_an_idle_pool_keeps_no_closed_loop(pool):
    async def use():
        await pool.schedule(int)
        return weakref.ref(asyncio.get_running_loop())

    loops = [await asyncio.to_thread(asyncio.run, use()) for _ in range(3)]
    await until(lambda: gc.collect() >= 0 and not any(loop() for loop in loops))


@pytest.mark.parametrize(
    "emit", [print, logging.getLogger("long").warning, warnings.warn], ids=["print", "log", "warn"]
)
async def test_a_long_message_takes_linear_time(processes, monkeypatch, emit):
    heard = io.StringIO()
    monkeypatch.setattr(logging.getLogger("long"), "handlers", [logging.StreamHandler(heard)])
    monkeypatch.setattr(logging.getLogger("long"), "propagate", False)
    with contextlib.redirect_stdout(heard), warnings.catch_warnings():
        warnings.simplefilter("always")
        warnings.showwarning = lambda message, *_: heard.write(str(message))
        began = time.process_time()
        await processes.schedule(lambda: emit("x" * (64 << 20)))
    assert time.process_time() - began < 8  # A third of a second, or 24 if each read copies all before it.
    assert heard.tell() >= 64 << 20


async def test_a_failed_item_keeps_no_array_in_its_worker(make_pool):
    pool = await make_pool("process", 1)
    await pool.schedule(lambda: setattr(gc, "collect", gc.disable() or int))
    gc.collect()
    before = pool.stats().shared_bytes
    await pool.map(lambda array: 1 / 0, [aiopool.zeros(100_000)], return_exceptions=True)
    await until(lambda: pool.stats().shared_bytes == before)
