"""Starting workers with ``initializer`` and ``preload``, and recycling them."""

import asyncio
import functools
import io
import os
import signal
import sys
from collections import Counter

import pytest

import aiopool
from aiopool import WorkerDied

from ..support import identity, until
from . import jobs
from .tools import alive, outcomes


async def test_the_initializer_runs_once_in_each_worker_before_start_returns(make_pool, backend, gate):
    pool = await make_pool(backend, initializer=gate.mark)
    assert len(gate.pids) == 2
    assert set(await outcomes([pool.submit(os.getpid) for _ in range(100)])) <= set(gate.pids)
    assert len(gate.pids) == 2


async def test_a_replacement_runs_the_initializer(make_pool, gate):
    pool = await make_pool("process", 1, initializer=gate.mark)
    await outcomes([pool.submit(jobs.vanish)])
    assert await pool.schedule(os.getpid) == gate.pids[1]


@pytest.mark.parametrize(
    ("backend", "fault", "expected"),
    [
        ("thread", jobs.fail, LookupError),
        ("thread", jobs.leave, aiopool.JobError),
        ("process", jobs.fail, LookupError),
        ("process", jobs.leave, aiopool.JobError),
        ("process", jobs.segfault, WorkerDied),
        ("process", jobs.kill_self, WorkerDied),
    ],
)
async def test_waiting_calls_get_the_initializers_error_without_a_storm(tmp_path, backend, fault, expected):
    ledger = tmp_path / "ledger"
    pool = aiopool.Pool(2, 2, backend, initializer=functools.partial(jobs.sign, str(ledger), 0, fault))
    calls = [*(pool.submit(identity, number) for number in range(20)), pool.parallel_for(9, max), pool.map(abs, [1])]
    assert {type(error) for error in await outcomes(calls)} == {expected}
    for _ in range(100):
        assert type(*await outcomes([pool.submit(identity, 1)])) is expected
    await pool.aclose()
    assert len(jobs.signatures(ledger)) <= 12  # Two slots, three early deaths each, and perhaps a second attempt.


async def test_a_failed_start_closes_the_pool_and_a_later_one_can_succeed(backend, tmp_path):
    needed = tmp_path / "model"
    pool = aiopool.Pool(1, 1, backend, initializer=needed.read_text)
    with pytest.raises(FileNotFoundError):
        await pool.__aenter__()
    needed.touch()
    async with pool:
        assert await pool.schedule(identity, 1) == 1


async def test_a_replacement_that_cannot_start_leaves_the_rest_serving(make_pool, tmp_path):
    needed = tmp_path / "model"
    needed.touch()
    pool = await make_pool("process", initializer=needed.read_text)
    needed.unlink()
    await outcomes([pool.submit(jobs.vanish)])
    with pytest.raises(FileNotFoundError):
        await pool.start()
    assert await outcomes([pool.submit(identity, number) for number in range(100)]) == [*range(100)]


async def test_an_initializer_that_does_not_pickle():
    with pytest.raises(aiopool.SerializationError):
        await aiopool.Pool(0, 1, "process", initializer=functools.partial(id, jobs.WhenPickled(jobs.fail))).__aenter__()


async def test_closing_does_not_wait_for_a_stuck_initializer(gate):
    pool = aiopool.Pool(0, 1, "process", initializer=gate.hold)
    call = asyncio.create_task(pool.schedule(identity, 1))
    (pid,) = await gate.entered()
    await pool.aclose(cancel=True)
    with pytest.raises(aiopool.PoolClosed):
        await call
    assert not alive(pid)


@pytest.fixture
def module(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    return tmp_path / "preloaded.py"


async def test_preload_imports_once_before_workers_fork(make_pool, module, tmp_path):
    module.write_text(f"import os\nwith open({str(tmp_path / 'ledger')!r}, 'a') as f: print(os.getpid(), file=f)")
    pool = await make_pool("process", preload=["preloaded"], max_jobs_per_worker=1)
    for _ in range(4):
        assert await pool.schedule(lambda: "preloaded" in sys.modules)
    assert jobs.signatures(tmp_path / "ledger") == [await pool.schedule(os.getppid)]
    assert "preloaded" not in sys.modules


@pytest.mark.parametrize(
    ("source", "expected"),
    [("import not_there", ModuleNotFoundError), ("1 / 0", ZeroDivisionError), ("import os; os._exit(4)", WorkerDied)],
)
async def test_waiting_calls_get_the_error_of_a_preload(module, source, expected):
    module.write_text(source)
    pool = aiopool.Pool(0, 2, "process", preload=["preloaded"])
    assert {type(error) for error in await outcomes([pool.submit(identity, 1) for _ in range(5)])} == {expected}
    await pool.aclose()


async def test_closing_does_not_wait_for_a_stuck_preload(module, tmp_path):
    module.write_text(f"import time\nopen({str(tmp_path / 'began')!r}, 'w').close()\ntime.sleep(3600)")
    pool = aiopool.Pool(0, 1, "process", preload=["preloaded"])
    job = pool.submit(identity, 1)
    await until((tmp_path / "began").exists)
    await pool.aclose(cancel=True)
    await asyncio.wait([job])
    assert job.cancelled()


@pytest.mark.parametrize("most", [1, 7])
async def test_max_jobs_per_worker(make_pool, most):
    pool = await make_pool("process", 1, max_jobs_per_worker=most)
    pids = Counter(await outcomes([pool.submit(os.getpid) for _ in range(4 * most)]))
    assert [*pids.values()] == [most] * 4
    await until(lambda: not any(map(alive, pids)))


async def test_recycling_loses_no_block_and_no_handle(make_pool):
    pool, array = await make_pool("process", max_jobs_per_worker=2), aiopool.zeros(1000)
    handle = await pool.register(max, setup=int)

    def add(start, stop, array):
        array[start:stop] += 1

    for number in range(3):
        await pool.parallel_for(1000, add, array)
        assert await pool.map(abs, range(20)) == [*range(20)]
        assert await handle(number) == number
    assert (array == 3).all()


async def test_max_worker_memory_recycles_between_jobs(make_pool):
    def hoard(size):
        sys.hoard = b"x" * size
        return os.getpid()

    pool = await make_pool("process", 1, max_worker_memory=150 << 20)
    pids = await outcomes([pool.submit(hoard, (200 << 20) * (number == 300)) for number in range(400)])
    assert [*Counter(pids).values()] == [301, 99]


async def test_max_worker_memory_does_not_count_shared_arrays(make_pool):
    pool, array = await make_pool("process", 1, max_worker_memory=150 << 20), aiopool.empty(200 << 20, "B")
    pid = await pool.schedule(os.getpid)
    await pool.schedule(lambda array: array.fill(1), array)
    assert await pool.schedule(os.getpid) == pid


async def test_a_limit_that_no_worker_can_meet_still_makes_progress(make_pool, caplog):
    pool = await make_pool("process", 1, max_worker_memory=1)
    assert len(set(await outcomes([pool.submit(os.getpid) for _ in range(4)]))) == 4
    assert caplog.text.count("after job 1: it is over max_worker_memory") == 1


async def test_workers_that_die_young_do_not_fail_calls(make_pool):
    pool = await make_pool("process", 1)
    for _ in range(5):
        pid = await pool.schedule(os.getpid)
        os.kill(pid, signal.SIGKILL)
        await until(lambda: not alive(pid))  # noqa: B023
    assert await pool.schedule(identity, 1) == 1


async def test_max_worker_memory_counts_ordinary_arrays_that_a_worker_keeps(make_pool):
    pool, array = await make_pool("process", 1, max_worker_memory=150 << 20), aiopool.zeros(200 << 20, "B").copy()
    pid = await pool.schedule(lambda array: os.getpid(), array)
    assert await pool.schedule(lambda array: setattr(sys, "hoard", array) or os.getpid(), array) == pid
    assert await pool.schedule(os.getpid) != pid


async def test_a_child_that_a_job_forks_exits_as_a_program_would(processes):
    def status(ending, *args):
        if not (pid := os.fork()):
            sys.stderr = io.StringIO()
            return ending(*args)
        return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])

    endings = [(sys.exit, 3), (sys.exit,), (sys.exit, "why"), (divmod, 1, 0), (abs, 1)]
    assert [await processes.schedule(status, *ending) for ending in endings] == [3, 0, 1, 1, 0]


def die_if_asked(path):
    if path.exists():
        path.unlink()
        os.kill(os.getpid(), signal.SIGKILL)


async def test_kills_during_a_start_do_not_add_up_over_healthy_workers(make_pool, tmp_path):
    initializer = functools.partial(die_if_asked, tmp_path / "die")
    pool = await make_pool("process", 1, max_jobs_per_worker=1, initializer=initializer)
    for _ in range(4):
        await pool.schedule((tmp_path / "die").touch)
        assert await pool.schedule(abs, -1) == 1


async def test_an_async_initializer_that_failed_is_tried_again(backend, tmp_path, monkeypatch):
    monkeypatch.setattr("aiopool._core.slots._RETRY_AFTER", 0)

    async def connect():
        (tmp_path / "database").read_text()

    pool = aiopool.Pool(1, 1, backend, initializer=connect)
    with pytest.raises(FileNotFoundError):
        await pool.start()
    (tmp_path / "database").touch()
    async with pool:
        assert await pool.schedule(abs, -1) == 1
