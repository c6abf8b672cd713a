"""Very large payloads, and running out of descriptors or memory."""

import asyncio
import os
import threading

import numpy as np
import psutil
import pytest

import aiopool

from ..support import run_script

OVER_2_GIB = (1 << 31) + 4096


@pytest.mark.skipif(psutil.virtual_memory().available < 12 << 30, reason="needs 12 GiB of free memory")
def test_a_payload_over_2_gib():
    async def main():
        async with aiopool.Pool(0, 1, "process") as pool:
            array = np.zeros(OVER_2_GIB, "B")
            array[-1] = 7
            array = await pool.schedule(lambda array: array, array)
            assert (len(array), array[-1]) == (OVER_2_GIB, 7)
            del array
            assert await pool.schedule(len, bytes(OVER_2_GIB)) == OVER_2_GIB

    asyncio.run(main())


async def test_more_shared_memory_than_the_machine_has(processes, bystander):
    async with bystander(processes):
        with pytest.raises(MemoryError, match="No shared memory"):
            aiopool.empty(1 << 44, "B")
        with pytest.raises(MemoryError, match="No shared memory"):
            await processes.schedule(aiopool.empty, 1 << 44, "B")


PRELUDE = """
        import asyncio, contextlib, os, resource
        import numpy as np
        import aiopool

        def limit(kind, value):
            before, undo = resource.getrlimit(kind), contextlib.ExitStack()
            resource.setrlimit(kind, (value, before[1]))
            undo.callback(resource.setrlimit, kind, before)
            return undo

        def descriptors(spare):
            os.close(lowest := os.dup(0))
            return limit(resource.RLIMIT_NOFILE, lowest + spare)

        def address_space():
            with open("/proc/self/statm") as sizes:
                return limit(resource.RLIMIT_AS, int(sizes.read().split()[0]) * resource.getpagesize() + (100 << 20))

        async def attempt(call):
            try:
                await call
            except (aiopool.PoolError, MemoryError, OSError) as error:
                return f"{type(error).__name__}: {error}"
"""


@pytest.mark.parametrize(("shortage", "text"), [("descriptors(0)", "ulimit -n"), ("address_space()", "memory")])
def test_an_owner_with_no_room_for_a_buffer(tmp_path, shortage, text):
    source = f"""{PRELUDE}
        async def main():
            async with aiopool.Pool(0, 1, "process") as pool:
                array = np.zeros(200 << 20, "B")
                await pool.schedule(len, array[:1])  # Imports need descriptors too.
                with {shortage}:
                    print(await attempt(pool.schedule(len, array)))
                    print(await attempt(pool.schedule(np.zeros, 200 << 20, "B")))
                    assert await pool.schedule(abs, -1) == 1
                assert await pool.schedule(len, array) == len(array)
                assert pool.stats().restarts == 0

        asyncio.run(main())
    """
    lines = run_script(tmp_path, source).splitlines()
    assert ["No shared memory" in line and text in line for line in lines] == [True, True], lines


@pytest.mark.parametrize("shortage", ["descriptors(0)", "address_space()"])
def test_a_worker_with_no_room_for_a_buffer(tmp_path, shortage):
    source = f"""{PRELUDE}
        def use_up():
            {shortage}

        async def main():
            async with aiopool.Pool(0, 1, "process") as pool:
                array = np.zeros(200 << 20, "B")
                await pool.schedule(use_up)
                print(await attempt(pool.schedule(len, array)))
                assert await pool.schedule(len, array) == len(array)

        asyncio.run(main())
    """
    assert "no descriptor or address space" in run_script(tmp_path, source)


def test_a_start_fails_cleanly_at_every_descriptor_that_it_needs(tmp_path):
    source = f"""{PRELUDE}
        import aiopool._backends.process.backend

        async def main():
            pool, failures = aiopool.Pool(0, 1, "process"), 0
            before = len(os.listdir("/proc/self/fd"))
            for spare in range(40):
                with descriptors(spare):
                    problem = await attempt(pool.start())
                await pool.aclose()
                if problem is None:
                    break
                assert "open files" in problem, problem
                failures += 1
                assert len(os.listdir("/proc/self/fd")) <= before + 2  # An arena and a poller are closed later.
            print(failures > 5, problem)

        asyncio.run(main())
    """
    assert run_script(tmp_path, source) == "True None\n"


def test_a_crash_with_no_descriptor_for_a_replacement(tmp_path):
    source = f"""{PRELUDE}
        async def main():
            async with aiopool.Pool(0, 1, "process") as pool:
                await pool.schedule(int)
                with limit(resource.RLIMIT_NOFILE, 3):
                    print(await attempt(pool.schedule(os._exit, 1)))
                    print(await attempt(pool.schedule(int)))
                await pool.start()
                print(await pool.schedule(abs, -1))

        asyncio.run(main())
    """
    died, refused, recovered = run_script(tmp_path, source).splitlines()
    assert died.startswith("WorkerDied")
    assert "Too many open files" in refused
    assert recovered == "1"


async def test_a_large_argument_travels_with_no_thread_to_spare(processes, monkeypatch):
    def refuse(thread):
        raise RuntimeError("can't start new thread")

    with monkeypatch.context() as patch:
        patch.setattr(threading.Thread, "start", refuse)
        assert await processes.schedule(len, bytes(1 << 20)) == 1 << 20


def test_absurd_sizes_are_refused_by_name(monkeypatch):
    for keyword in "threads", "processes":
        with pytest.raises(ValueError, match=f"{keyword} must be at most"):
            aiopool.Pool(**{keyword: 10**6})
    with pytest.raises(ValueError, match="kill_grace is too large"):
        aiopool.Pool(kill_grace=10**400)
    with pytest.raises(ValueError, match="stack_size must be at most"):
        aiopool.Pool(stack_size=10**400)
    monkeypatch.setenv("AIOPOOL_THREADS", "1000000")
    with pytest.raises(ValueError, match="AIOPOOL_THREADS must be at most"):
        aiopool.Pool()


async def test_absurd_arguments_are_refused_by_name_or_harmless(pool):
    with pytest.raises(ValueError, match=r"total must be at most \d+, not about 10\*\*5000"):
        await pool.parallel_for(10**5000, max)
    for shape in 10**5000, (1 << 40, 1 << 40):
        with pytest.raises(MemoryError, match="this shape"):
            await pool.schedule(aiopool.empty, shape)
    async with pool.map(abs, range(10**400), prefetch=10**400, progress=lambda done, total: None) as results:
        assert await anext(results) == 0


async def test_declared_arrays_that_cannot_fit_are_a_memory_error(processes):
    with pytest.raises(MemoryError, match="No shared memory"):
        await processes.register(len, inputs=[aiopool.ArraySpec("B", 1 << 50)])


def test_a_pool_leaves_the_program_its_descriptors(tmp_path):
    source = f"""{PRELUDE}
        import aiopool._platform

        os.environ.pop("AIOPOOL_PROCESSES", None)
        os.sched_getaffinity = lambda pid: set(range(100))
        aiopool._platform.cpus.cpu_quota = lambda: 100

        async def main():
            limit(resource.RLIMIT_NOFILE, 280)
            print(aiopool.Pool().num_workers("process"))
            try:
                await aiopool.Pool(0, 40, "process").start()
            except ValueError as error:
                print("ulimit -n" in str(error))
            async with aiopool.Pool(0, 30, "process") as pool:
                print(len({{await pool.schedule(os.getpid, hint=(n, n + 1)) for n in range(30)}}))
                with contextlib.suppress(ValueError):  # It would fit, but for the first.
                    await aiopool.Pool(0, 10, "process").start()
                for file in [open(os.devnull) for _ in range(30)]:
                    file.close()

        asyncio.run(main())
    """
    assert run_script(tmp_path, source) == "16\nTrue\n30\n"


def test_more_workers_start_than_the_fork_servers_socket_holds_requests_for(tmp_path):
    source = f"""{PRELUDE}
        import socket

        def small(pair=socket.socketpair):
            ends = pair()
            for end in ends:
                end.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 8192)
            return ends

        async def main():
            socket.socketpair = small
            async with aiopool.Pool(0, 80, "process") as pool:
                print(await pool.schedule(abs, -1))

        asyncio.run(main())
    """
    assert run_script(tmp_path, source) == "1\n"


@pytest.mark.skipif(os.uname().machine not in ("x86_64", "aarch64"), reason="needs the number of a system call")
def test_threads_work_under_a_filter_that_kills_for_setting_an_affinity(tmp_path):
    source = """
        import asyncio, ctypes, os, struct, time, aiopool

        number = {"x86_64": 203, "aarch64": 122}[os.uname().machine]
        load, jump_if_equal, answer, kill, allow = 0x20, 0x15, 6, 0x80000000, 0x7FFF0000
        steps = (load, 0, 0, 0), (jump_if_equal, 0, 1, number), (answer, 0, 0, kill), (answer, 0, 0, allow)
        program = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in steps))
        prctl, word = ctypes.CDLL(None).prctl, ctypes.c_ulong
        no_new_privileges, seccomp = 38, 22
        assert not prctl(no_new_privileges, word(1), word(0), word(0), word(0))
        assert not prctl(seccomp, word(2), struct.pack("HP", len(steps), ctypes.addressof(program)), word(0), word(0))

        async def main():
            async with aiopool.Pool(threads=len(os.sched_getaffinity(0)) + 1) as pool:
                await pool.parallel_for(1000, lambda start, stop: time.sleep((stop - start) * 1e-4))
                print(sum([await pool.schedule(abs, -1) for _ in range(2000)]))

        asyncio.run(main())
    """
    assert run_script(tmp_path, source) == "2000\n"
