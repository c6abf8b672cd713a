"""A forked descendant keeps its arrays for as long as it lives, and no longer."""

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
            heap.unpin()
            results = [await pool.schedule(np.full, 100_000, 2.0) for _ in range(6)]
            for array in [aiopool.empty(100_000) for _ in range(6)]:
                array[:] = 2
            del results, array
            heap.local.trim(0)

        def verdict():
            flags[GO] = 1
            wait_for(lambda: flags[VERDICT])
            return flags[VERDICT] == 1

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
