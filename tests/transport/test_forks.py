"""A forked descendant keeps its arrays for as long as it lives, and does none of its parent's work."""

import ctypes.util

import pytest

from .scripts import check_script

PRELUDE = """
        import contextlib, resource, time, warnings
        import numpy as np
        from aiopool._shm import heap
        warnings.simplefilter("ignore", DeprecationWarning)

        flags = aiopool.zeros(3, int)
        READY, GO, VERDICT = range(3)

        def wait_for(condition):
            while not condition():
                time.sleep(0.002)

        def daemon(flags, *arrays):
            '''Leave a grandchild without descriptors, which tells whether its arrays still hold ones.'''
            if pid := os.fork():
                os.waitpid(pid, 0)
                return wait_for(lambda: flags[READY])
            os.setsid()
            os.closerange(0, 4096)
            if not os.fork():
                flags[READY], deadline = 1, time.monotonic() + 60
                wait_for(lambda: flags[GO] or time.monotonic() > deadline)
                flags[VERDICT] = 1 if all((array == 1).all() for array in arrays) else -1
            os._exit(0)

        async def overwrite_what_is_free():
            heap.local.unpin()
            results = [await pool.schedule(np.full, 100_000, 2.0) for _ in range(6)]
            for array in [aiopool.empty(100_000) for _ in range(6)]:
                array[:] = 2
            del results, array
            heap.local.trim(0)

        def verdict():
            flags[GO] = 1
            wait_for(lambda: flags[VERDICT])
            return flags[VERDICT] == 1

        def exit_code(pid):
            return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])

        def shared_bytes():
            return pool.stats().shared_bytes

        def mappings():
            with open("/proc/self/maps") as maps:
                return sum("memfd:aiopool" in line for line in maps)
"""


@pytest.mark.parametrize("forker", ["caller", "worker", "worker that dies"])
def test_a_daemon_keeps_its_arrays_until_it_ends(tmp_path, forker):
    source = f"""
        async def main():
            shared, ordinary = await aiopool.share(np.ones(100_000)), await pool.schedule(np.ones, 100_000)
            if {forker!r} == "caller":
                daemon(flags, shared, ordinary)
            else:
                await pool.schedule(daemon, flags, shared, ordinary)
            if {forker!r} == "worker that dies":
                await asyncio.gather(pool.schedule(os._exit, 1), return_exceptions=True)
            del shared, ordinary
            await overwrite_what_is_free()
            assert shared_bytes() >= 1_600_000
            assert verdict()
            await pool.aclose()
            wait_for(lambda: shared_bytes() == flags.nbytes)
    """
    check_script(tmp_path, PRELUDE + source)


def test_a_child_holds_only_what_it_saw_and_only_until_exec(tmp_path):
    source = """
        async def main():
            seen = aiopool.zeros(1000, "B")
            wait, go = os.pipe()
            if not (pid := os.fork()):
                os.dup2(wait, 0)
                wait_for(lambda: flags[GO])
                os.execvp("cat", ["cat"])
            unseen = aiopool.zeros(999, "B")
            del seen, unseen
            assert shared_bytes() == flags.nbytes + 1000
            flags[GO] = 1
            wait_for(lambda: shared_bytes() == flags.nbytes)
            os.close(go)
            assert os.waitpid(pid, 0)[1] == 0
    """
    check_script(tmp_path, PRELUDE + source)


def test_a_fork_with_no_descriptor_to_spare_is_still_safe(tmp_path):
    source = """
        async def main():
            shared, ordinary = await aiopool.share(np.ones(100_000)), await pool.schedule(np.ones, 100_000)
            limits = resource.getrlimit(resource.RLIMIT_NOFILE)
            resource.setrlimit(resource.RLIMIT_NOFILE, (200, limits[1]))
            with contextlib.suppress(OSError):
                while True:
                    os.dup(1)
            daemon(flags, shared, ordinary)
            resource.setrlimit(resource.RLIMIT_NOFILE, limits)
            del shared, ordinary
            await overwrite_what_is_free()
            await pool.aclose()
            assert verdict()
    """
    check_script(tmp_path, PRELUDE + source)


@pytest.mark.parametrize("forker", ["caller", "worker"])
def test_scattered_arrays_cost_a_fork_few_mappings(tmp_path, forker):
    source = f"""
        def make(count, value):
            return [np.full(4096, value) for _ in range(count)]

        def fork_among(arrays):
            del arrays[::4]
            if not (pid := os.fork()):
                for array in arrays:
                    array[0] = -1
                os._exit(0)
            os.waitpid(pid, 0)
            for array in arrays:
                array[1] = 3
            del arrays[::2]
            assert all(array[:3].tolist() == [1, 3, 1] for array in arrays)
            return mappings(), make(500, 5)

        async def main():
            arrays = await pool.schedule(make, 1024, 1)
            count, made = fork_among(arrays) if {forker!r} == "caller" else await pool.schedule(fork_among, arrays)
            for _ in range(2):  # Slots that were private carry data both ways again.
                fresh = await pool.schedule(lambda arrays: [array + 1 for array in arrays], made)
                assert all((array == 6).all() for array in fresh)
            assert max(count, mappings()) < 200
    """
    check_script(tmp_path, PRELUDE + source)


def test_a_child_frees_nothing_of_the_threads_that_it_lacks(tmp_path):
    source = """
        import threading

        def hold(local):
            local.array = aiopool.zeros(100_000)  # The child drops this before any fork hook runs.
            local.array[:] = flags[READY] = 1
            wait_for(lambda: flags[GO])
            flags[VERDICT] = 1 if local.array.all() else -1

        async def main():
            threading.Thread(target=hold, args=[threading.local()]).start()
            wait_for(lambda: flags[READY])
            freed = []
            for arena in heap.segments.arenas.values():
                arena.on_free = freed.append
            if not (pid := os.fork()):
                os._exit(len(freed))
            status = os.waitpid(pid, 0)[1]
            assert verdict() and status == 0
    """
    check_script(tmp_path, PRELUDE + source)


@pytest.mark.parametrize("reused", [False, True])
def test_a_daemon_cannot_send_a_shared_array_whose_descriptor_it_has_closed(tmp_path, reused):
    source = f"""
        async def in_daemon(shared, ordinary):
            error, = await asyncio.gather(pool.schedule(np.sum, shared), return_exceptions=True)
            assert type(error) is aiopool.SerializationError and "aiopool.share" in str(error)
            assert await pool.map(np.sum, [await aiopool.share(shared), ordinary]) == [100_000] * 2
            assert pool.stats().restarts == 0

        def daemonize(*arrays):
            if pid := os.fork():
                return exit_code(pid)
            os.closerange(3, 4096)
            for _ in range({64 * reused}):
                os.ftruncate(os.open("other", os.O_RDWR | os.O_CREAT), 1 << 26)
            asyncio.run(in_daemon(*arrays))
            os._exit(7)

        async def main():
            shared, ordinary = await aiopool.share(np.ones(100_000)), await pool.schedule(np.ones, 100_000)
            assert await aiopool.schedule(daemonize, shared, ordinary) == 7
    """
    check_script(tmp_path, PRELUDE + source)


def test_a_daemons_stray_output_reaches_no_array(tmp_path):
    source = """
        async def main():
            if not (pid := os.fork()):
                os.closerange(0, 4096)
                arrays = [aiopool.zeros(length) for length in (10, 100, 1000)]
                for fd in range(3):
                    with contextlib.suppress(OSError):
                        os.write(fd, b"stray")
                os._exit(any(array.any() for array in arrays))
            assert exit_code(pid) == 0
    """
    check_script(tmp_path, PRELUDE + source)


def test_a_child_that_a_block_forks_writes_no_output(tmp_path, backend):
    source = f"""
        def block(rows):
            if not (pid := os.fork()):
                return rows - 1
            assert exit_code(pid) == 0 and out.min() == 0
            return rows + 1

        out = aiopool.zeros(4)

        async def main():
            await pool.map_blocks(block, np.zeros(4), out=out, block_size=2, backend={backend!r})
            assert out.tolist() == [1] * 4
    """
    check_script(tmp_path, PRELUDE + source)


def test_a_child_that_preload_forks_is_no_second_fork_server(tmp_path):
    (tmp_path / "forking.py").write_text("import os\nstatus = (pid := os.fork()) and os.waitpid(pid, 0)[1]")
    source = """
        async def main():
            async with aiopool.Pool(0, 1, "process", preload=["forking"]) as pool:
                assert await pool.schedule(lambda: sys.modules["forking"].pid) > 0
    """
    check_script(tmp_path, PRELUDE + source)


@pytest.mark.skipif(not ctypes.util.find_library("gomp"), reason="needs libgomp")
def test_openmp_works_after_preload_has_used_it(tmp_path):
    (tmp_path / "warmed.py").write_text(
        "import ctypes\n"
        "def team():\n"
        "    members = []\n"
        "    body = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(members.append)\n"
        "    ctypes.CDLL('libgomp.so.1').GOMP_parallel(body, None, 2, 0)\n"
        "    return len(members)\n"
        "first = team()\n"
    )
    source = """
        def teams():
            import warmed
            return warmed.first, warmed.team()

        async def main():
            async with aiopool.Pool(0, 1, "process", preload=["warmed"], max_intra_op_parallelism=2) as pool:
                assert await pool.schedule(teams, timeout=20) == (2, 2)
    """
    check_script(tmp_path, source)


def test_a_child_that_an_initializer_or_an_executors_job_forks_exits(tmp_path, backend):
    source = f"""
        from concurrent.futures import ThreadPoolExecutor

        counts = aiopool.zeros(1, int)

        def fork():
            if pid := os.fork():
                counts[0] += 1 + exit_code(pid)

        async def main():
            sizes = (1, 0) if {backend!r} == "thread" else (0, 1)
            options = dict(initializer=fork, process_initializer=fork, executor=ThreadPoolExecutor(1))
            async with aiopool.Pool(*sizes, {backend!r}, **options) as pool:
                await pool.schedule(fork, backend="executor")
            assert counts[0] == 2 + sizes[1]
    """
    check_script(tmp_path, PRELUDE + source)


@pytest.mark.parametrize("leave", ["return", "sys.exit(0)", "return os.closerange(3, 4096)"])
def test_a_child_of_an_async_job_leaves_the_loop_to_its_parent(tmp_path, backend, leave):
    source = f"""
        import socket

        async def job(runs):
            async def count():
                runs[0] += 1

            ours, theirs = socket.socketpair()
            reader, writer = await asyncio.open_connection(sock=ours)
            task = asyncio.create_task(count())
            if not (pid := os.fork()):
                warnings.simplefilter("ignore", ResourceWarning)
                writer.close()
                {leave}
            assert exit_code(pid) == 0
            with theirs, contextlib.closing(writer):
                theirs.send(b"x")
                await task
                return await asyncio.wait_for(reader.read(1), 20)

        async def main():
            runs = aiopool.zeros(1, int)
            assert (await pool.schedule(job, runs, backend={backend!r}), runs[0]) == (b"x", 1)
    """
    check_script(tmp_path, PRELUDE + source)
