"""Whole programs: the default pool, `run`, and what a pool costs the machine."""

import os

import pytest

from ..support import PATIENCE, run_script


def test_a_script_needs_no_guard_and_the_default_pool_starts_on_first_use(tmp_path):
    script = """
        import asyncio, os, sys, threading
        import psutil
        import aiopool
        print("imported")
        aiopool.Pool(), aiopool.schedule
        assert threading.active_count() == 1 and not psutil.Process().children()
        os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
        os.environ["AIOPOOL_THREADS"] = "3"

        async def main():
            pid = await aiopool.schedule(lambda: os.getpid(), backend="process")
            assert pid != await aiopool.submit(os.getpid)
            print(type(asyncio.get_running_loop()).__module__.partition(".")[0])
            return pid

        pids = {aiopool.run(main()), asyncio.run(main())}
        sys.modules["uvloop"] = None
        pids.add(aiopool.run(main()))
        print(len(pids), aiopool.num_workers(), aiopool.num_workers("process"))
    """
    assert run_script(tmp_path, script).split() == ["imported", "uvloop", "asyncio", "asyncio", "1", "3", "1"]


@pytest.mark.parametrize("cap", [1, 2])
async def test_blas_threads_are_capped(make_pool, monkeypatch, cap):
    def blas_threads():
        import numpy  # noqa: F401
        import threadpoolctl

        return {library["num_threads"] for library in threadpoolctl.threadpool_info()}

    monkeypatch.setenv("OPENBLAS_NUM_THREADS", "8")
    pool = await make_pool("process", 1, **({"max_intra_op_parallelism": cap} if cap > 1 else {}))
    assert await pool.schedule(blas_threads) == {min(cap, len(os.sched_getaffinity(0)))}
    assert os.environ["OPENBLAS_NUM_THREADS"] == "8"


def test_an_idle_pool_never_wakes(tmp_path):
    script = f"""
        import asyncio, glob, threading, time
        import psutil
        import aiopool

        def wake_ups():
            pids = [process.pid for process in (psutil.Process(), *psutil.Process().children(recursive=True))]
            tasks = [int(path.split("/")[-1]) for pid in pids for path in glob.glob(f"/proc/{{pid}}/task/*")]
            try:
                return [psutil.Process(task).num_ctx_switches() for task in tasks if task != threading.get_native_id()]
            except psutil.NoSuchProcess:
                return object()

        async def main():
            async with aiopool.Pool(threads=2, processes=2) as pool:
                for backend in "thread", "process":
                    await asyncio.gather(*(pool.schedule(abs, n, backend=backend, timeout=60) for n in range(100)))
                    await pool.parallel_for(100, max, backend=backend)
                deadline, before = time.monotonic() + {PATIENCE}, None
                while before != (before := wake_ups()):
                    assert time.monotonic() < deadline
                    await asyncio.sleep(1.2)
                print(len(before) >= 5)

        aiopool.run(main())
    """
    assert run_script(tmp_path, script) == "True\n"


def test_the_calls_of_other_posix_systems_work(tmp_path, monkeypatch):
    """Workers import sitecustomize too, so every process takes the paths for systems that are not Linux."""
    (tmp_path / "sitecustomize.py").write_text(
        "import ctypes, selectors, sys\nsys.platform = 'freebsd14'\nimport aiopool._platform\nsys.platform = 'linux'\n"
    )
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    script = """
        import asyncio, os
        import numpy as np
        import aiopool

        async def main():
            async with aiopool.Pool(processes=2, backend="process", max_worker_memory=1 << 40) as pool:
                for _ in range(2):
                    array = aiopool.zeros(100_000)
                    await pool.parallel_for(len(array), lambda start, stop: array[start:stop].__iadd__(1))
                    assert (await pool.schedule(np.negative, array) == -1).all()
                [error] = await asyncio.gather(pool.schedule(os._exit, 3), return_exceptions=True)
                print(error.exitcode, aiopool._platform.LINUX, await pool.schedule(lambda: aiopool._platform.LINUX))

        aiopool.run(main())
    """
    assert run_script(tmp_path, script) == "3 False False\n"


def test_without_posix_threads_work_and_processes_are_refused(tmp_path):
    script = """
        import asyncio, ctypes, os, signal, sys
        import anyio, cloudpickle, numpy
        os.name, sys.platform, sys.modules["fcntl"] = "nt", "win32", None
        del os.fork, os.register_at_fork, signal.SIGUSR1, signal.SIGUSR2, signal.SIGKILL
        import aiopool._platform
        os.name, sys.platform = "posix", "linux"

        async def main():
            array = aiopool.zeros(1000)
            await aiopool.parallel_for(1000, lambda start, stop: array[start:stop].fill(1))
            print(await aiopool.schedule(sum, await aiopool.share(array)))
            try:
                await aiopool.schedule(abs, 1, backend="process")
            except ValueError as error:
                print(error)

        asyncio.run(main())
    """
    total, refusal = run_script(tmp_path, script).splitlines()
    assert total == "1000.0"
    assert "POSIX" in refusal
