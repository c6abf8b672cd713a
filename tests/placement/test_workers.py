"""The options that shape a worker: its name, stack, CPUs, priority, spinning and BLAS threads."""

import ctypes
import os
import resource
import sys
import threading
from pathlib import Path

import psutil
import pytest

import aiopool
from aiopool import _platform

from ..support import run_script, until


async def on_each(pool, fn):
    return [await pool.schedule(fn, hint=(worker, worker + 1)) for worker in range(pool.num_workers())]


def kernel_name():
    return Path("/proc/thread-self/comm").read_text().strip()


async def test_name_shows_in_top_and_in_thread_names_or_ps(make_pool, backend):
    pool = await make_pool(backend, name="resize")
    assert await on_each(pool, kernel_name) == [f"resize-{backend[0]}{worker}" for worker in (0, 1)]
    if backend == "thread":
        assert await on_each(pool, lambda: threading.current_thread().name) == ["resize-thread-0", "resize-thread-1"]
    else:
        assert all("resize" in psutil.Process(pid).cmdline() for pid in await on_each(pool, os.getpid))


@pytest.mark.parametrize("name", ["a name that is far too long for the kernel", "画像の縮小と保存", "-c"])
async def test_awkward_name_still_tells_workers_apart(make_pool, backend, name):
    names = await on_each(await make_pool(backend, name=name), kernel_name)
    assert [(text[:2], text[-1]) for text in names] == [(name[:2], "0"), (name[:2], "1")]


def thread_stack_size():
    libc, attributes, size = ctypes.CDLL(None), ctypes.create_string_buffer(256), ctypes.c_size_t()
    libc.pthread_getattr_np(ctypes.c_ulong(threading.get_ident()), attributes)
    libc.pthread_attr_getstacksize(attributes, ctypes.byref(size))
    libc.pthread_attr_destroy(attributes)
    return size.value


async def test_stack_size_is_the_workers_alone(make_pool, backend):
    before = threading.stack_size(), resource.getrlimit(resource.RLIMIT_STACK)
    pool = await make_pool(backend, stack_size=48 << 20)
    assert await on_each(pool, thread_stack_size) == pytest.approx([48 << 20] * 2, rel=0.02)
    assert (threading.stack_size(), resource.getrlimit(resource.RLIMIT_STACK)) == before


@pytest.mark.skipif(sys.version_info[:2] in [(3, 12), (3, 13)], reason="these limit C recursion by a fixed count")
def test_large_stack_allows_deep_recursion_in_c(tmp_path, backend):
    source = f"""
        import sys
        import aiopool

        def compare_nested(depth):
            sys.setrecursionlimit(2 * depth)
            small, large = 1, 2
            for _ in range(depth):
                small, large = [small], [large]
            return small == large

        async def main():
            async with aiopool.Pool(backend={backend!r}, stack_size=100 << 20, nice=0) as pool:
                print(await pool.schedule(compare_nested, 150_000))

        aiopool.run(main())
    """
    assert run_script(tmp_path, source) == "False\n"


def own_cpus():
    return os.sched_getaffinity(0)


async def test_cpus_pin_the_workers_and_not_the_caller(make_pool, backend):
    before = own_cpus()
    pool = await make_pool(backend, cpus=[max(before)])
    assert await on_each(pool, own_cpus) == [{max(before)}] * 2
    assert own_cpus() == before


def test_pinned_pool_is_sized_by_its_cpus(backend):
    assert aiopool.Pool(backend=backend, cpus={min(own_cpus())}).num_workers() == 1


async def test_numa_node_pins_to_that_nodes_cpus(make_pool, backend, monkeypatch):
    last = max(own_cpus())
    read, cpulist = _platform.read_text, f"{last}-{last + 3},4000"
    monkeypatch.setattr(
        _platform.cpus, "read_text", lambda path: cpulist if path.endswith("/node5/cpulist") else read(path)
    )
    assert await on_each(await make_pool(backend, numa_node=5), own_cpus) == [{last}] * 2


async def test_numa_node_of_this_machine(make_pool, backend):
    cpus = {int(cpu.name[3:]) for cpu in Path("/sys/devices/system/node/node0").glob("cpu[0-9]*")} & own_cpus()
    if not cpus:
        pytest.skip("this system shows no NUMA node 0")
    assert await on_each(await make_pool(backend, numa_node=0), own_cpus) == [cpus] * 2


def niceness():
    return os.getpriority(os.PRIO_PROCESS, threading.get_native_id())


@pytest.mark.parametrize("nice", [0, 3])
async def test_nice_lowers_the_workers_and_not_the_caller(make_pool, backend, nice):
    before = niceness()
    assert await on_each(await make_pool(backend, nice=nice), niceness) == [min(before + nice, 19)] * 2
    assert niceness() == before


async def test_by_default_workers_keep_their_share_of_the_cpu(make_pool, backend):
    assert max(await on_each(await make_pool(backend), niceness)) <= niceness() + 2


async def test_replacement_worker_has_the_same_settings(make_pool):
    pool = await make_pool("process", 1, name="same", cpus=[max(own_cpus())], nice=2, stack_size=20 << 20)

    def settings():
        return kernel_name(), own_cpus(), niceness(), resource.getrlimit(resource.RLIMIT_STACK)

    before = await pool.schedule(settings)
    with pytest.raises(aiopool.WorkerDied):
        await pool.schedule(os._exit, 1)
    assert await pool.schedule(settings) == before


def count_pauses(journal):
    """Note each time that this worker gives way to others while it spins."""
    _platform.pause = os.sched_yield = lambda: journal.note("spun")


@pytest.mark.parametrize("low_latency", [True, False])
async def test_low_latency_spins_and_then_sleeps(make_pool, backend, journal, monkeypatch, low_latency):
    monkeypatch.setattr(_platform, "pause", _platform.pause)
    monkeypatch.setattr(os, "sched_yield", os.sched_yield)
    pool = await make_pool(backend, 1, low_latency=low_latency)
    await pool.schedule(count_pauses, journal)
    worker = psutil.Process(await pool.schedule(threading.get_native_id))
    for _ in range(2000 if low_latency else 20):  # A worker that loses its CPU for 100 µs skips its spin.
        await pool.schedule(int)
        await until(lambda: worker.status() == psutil.STATUS_SLEEPING)
        if journal.read():
            break
    assert bool(journal.read()) == low_latency


def blas_threads():
    import numpy  # noqa: F401
    import threadpoolctl

    return {library["num_threads"] for library in threadpoolctl.threadpool_info()}, os.environ["OMP_NUM_THREADS"]


@pytest.mark.parametrize("limit", [None, 2])
async def test_max_intra_op_parallelism_caps_blas_in_workers_alone(make_pool, monkeypatch, limit):
    monkeypatch.setenv("OMP_NUM_THREADS", "7")
    before = blas_threads()
    pool = await make_pool("process", **({"max_intra_op_parallelism": limit} if limit else {}))
    assert await pool.schedule(blas_threads) == ({min(limit or 1, len(own_cpus()))}, str(limit or 1))
    assert blas_threads() == before


@pytest.mark.parametrize(
    ("error", "name", "value"),
    [
        (ValueError, "cpus", [100_000]),
        (ValueError, "cpus", [-1]),
        (ValueError, "cpus", []),
        (TypeError, "cpus", 0),
        (TypeError, "cpus", "0-1"),
        (TypeError, "cpus", [0.0]),
        (ValueError, "numa_node", 100_000),
        (ValueError, "numa_node", -1),
        (TypeError, "numa_node", "0"),
        (ValueError, "stack_size", 1000),
        (ValueError, "stack_size", -1),
        (TypeError, "stack_size", "8M"),
        (ValueError, "nice", 20),
        (TypeError, "nice", 1.5),
        (ValueError, "max_intra_op_parallelism", 0),
        (TypeError, "name", None),
        (TypeError, "name", "nul\0"),
    ],
)
def test_bad_worker_option_is_refused_by_name(error, name, value):
    with pytest.raises(error, match=name):
        aiopool.Pool(**{name: value})
