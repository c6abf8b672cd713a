"""Shared memory stays within the limits of a container and of the address space."""

import pytest

from aiopool import _platform

from .scripts import check_script

MB = 1 << 20
CGROUP_FILES = {
    "v1": ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_cache {0}\ntotal_inactive_file {1}"),
    "v2": ("memory.max", "memory.current", "file {0}\ninactive_file {1}"),
}

PRELUDE = """
        import pathlib, resource
        import numpy as np
        from aiopool import _platform
        from aiopool._shm import heap, segments
        MB = 1 << 20

        def resident():
            return sum(os.fstat(arena.fd).st_blocks * 512 for arena in segments.arenas.values())

        def enter_container(limit):
            '''Pretend to be in one that holds nothing but our shared memory.'''
            read = _platform.memory.read_text
            files = {"box/memory.max": lambda: limit, "box/memory.current": resident}
            _platform.memory.cgroups = lambda controller: ["box"]
            _platform.memory.read_text = lambda path: str(files[path]()) if path in files else read(path)

        def exhaust(make):
            held = []
            try:
                while len(held) < 2000:
                    held.append(make())
            except MemoryError as error:
                return sum(array.nbytes for array in held), str(error)
"""


@pytest.mark.parametrize("version", CGROUP_FILES)
def test_a_containers_usage_counts_but_its_cache_does_not(tmp_path, monkeypatch, version):
    limit, usage, stat = CGROUP_FILES[version]
    (tmp_path / limit).write_text(str(100 * MB))
    (tmp_path / usage).write_text(str(90 * MB))
    (tmp_path / "memory.stat").write_text(stat.format(70 * MB, 30 * MB))  # The other 40 MB are shared memory.
    monkeypatch.setattr(_platform.memory, "cgroups", lambda controller: [tmp_path])
    assert _platform.available_memory() == 40 * MB


@pytest.mark.parametrize("written", [False, True])
@pytest.mark.parametrize("nbytes", [100_000, 20 * MB])
def test_arrays_past_a_containers_limit_are_refused(tmp_path, nbytes, written):
    source = f"""
        def make():
            array = aiopool.empty({nbytes}, "B")
            array[: {nbytes * written}] = 1
            return array

        async def main():
            enter_container(100 * MB)
            total, message = exhaust(make)
            assert 70 * MB < total < 100 * MB and "container" in message
    """
    check_script(tmp_path, PRELUDE + source)


def test_freed_arrays_leave_a_container_most_of_its_memory_at_once(tmp_path):
    source = """
        async def main():
            enter_container(100 * MB)
            arrays = [await aiopool.share(np.ones(4 * MB, "B")) for _ in range(18)]
            del arrays
            assert resident() <= 25 * MB
    """
    check_script(tmp_path, PRELUDE + source)


def test_freed_arrays_are_bounded_in_bytes_without_a_container(tmp_path):
    source = """
        async def main():
            heap._MOST_WARM, heap._KEEP_WARM = 16 * MB, 1e6
            arrays = [await aiopool.share(np.ones(4 * MB, "B")) for _ in range(10)]
            del arrays
            while resident() > 16 * MB:
                await asyncio.sleep(0.002)
    """
    check_script(tmp_path, PRELUDE + source)


LIMIT_ADDRESS_SPACE = """
        used = int(pathlib.Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
        resource.setrlimit(resource.RLIMIT_AS, (used + 1024 * MB, resource.RLIM_INFINITY))
"""


@pytest.mark.parametrize("nbytes", [MB + 1, 17_000_000, 270 * MB])
def test_most_of_a_limited_address_space_is_usable(tmp_path, nbytes):
    source = f"""
        async def main():
            total, message = exhaust(lambda: aiopool.empty({nbytes}, "B"))
            assert total > 750 * MB and "ulimit -v" in message
            aiopool.empty(600 * MB, "B")  # What the others took is free for another size.
    """
    check_script(tmp_path, PRELUDE + LIMIT_ADDRESS_SPACE + source)


def test_growing_results_fit_their_slots_in_a_limited_address_space(tmp_path):
    source = """
        async def main():
            lengths = range(MB + 1, 2 * MB, 100_000)
            results = [await pool.schedule(np.full, length, length % 251, "B") for length in lengths]
            assert [(len(a), a.min(), a.max()) for a in results] == [(n, n % 251, n % 251) for n in lengths]
    """
    check_script(tmp_path, PRELUDE + LIMIT_ADDRESS_SPACE + source)


def test_a_huge_prefetch_stays_within_a_container(tmp_path):
    source = """
        def items():
            for count in range(100):
                assert count < len(results) + 20, "read too far ahead"
                yield np.ones(4 * MB, "B")

        results = []

        async def main():
            enter_container(200 * MB)
            async for result in pool.map(np.negative, items(), prefetch=10**400):
                results.append(len(result))
                while pool.stats().running or pool.stats().queued:
                    await asyncio.sleep(0.001)
            assert len(results) == 100
    """
    check_script(tmp_path, PRELUDE + source)
