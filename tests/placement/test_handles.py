"""`register` and its handles."""

import asyncio
import gc
import os
import signal
import threading
import weakref

import numpy as np
import pytest

import aiopool
from aiopool import current_worker_id

from ..support import identity, until, until_cancelled
from .rig import occupy


class Model:
    """State that says when it is made and when it is freed."""

    def __init__(self, journal):
        self.calls = 0
        journal.note("made")
        weakref.finalize(self, journal.note, "freed").atexit = False

    def count(self):
        self.calls += 1
        return self.calls

    def run(self, fn, *args):
        return fn(*args)


class NotesItsTravels:
    def __init__(self, journal):
        self.journal = journal

    def __getstate__(self):
        self.journal.note("packed")
        return self.journal

    def __setstate__(self, journal):
        journal.note("unpacked")


@pytest.fixture
def copies(backend):
    """How many states two workers hold."""
    return {"thread": 1, "process": 2}[backend]


def on(handle, worker):
    return handle.options(hint=(worker, worker + 1))


async def test_function_gets_state_then_bound_then_call_arguments(pool):
    handle = await pool.register(lambda *args, **kwargs: (args, kwargs), 1, 2, setup=lambda: None)
    assert await handle() == ((None, 1, 2), {})
    assert await handle(3, self=4, timeout=5) == ((None, 1, 2, 3), {"self": 4, "timeout": 5})


async def test_function_and_setup_may_be_async(pool):
    async def setup():
        return await asyncio.sleep(0, 40)

    async def add(state, number):
        return await asyncio.sleep(0, state + number)

    assert await (await pool.register(add, setup=setup))(2) == 42


async def test_setup_has_run_once_everywhere_when_register_returns(pool, journal, copies):
    handle = await pool.register(Model.count, setup=lambda: Model(journal))
    assert journal.read() == ["made"] * copies
    counts = [await on(handle, worker)() for worker in (0, 1, 0, 1)]
    assert counts == ([1, 2, 3, 4] if copies == 1 else [1, 1, 2, 2])
    assert journal.read() == ["made"] * copies


async def test_bound_arguments_travel_once_a_worker(processes, journal):
    handle = await processes.register(lambda bound, number: number, NotesItsTravels(journal))
    assert await asyncio.gather(*map(handle, range(200))) == list(range(200))
    assert journal.read() == ["packed", "unpacked", "unpacked"]


@pytest.mark.parametrize("length", [4, 1 << 18])
async def test_each_worker_has_its_own_snapshot_and_so_has_a_replacement(processes, length):
    array, closed_over = np.zeros(length), [0]

    def bump(bound):
        bound += 1
        return bound[-1] + closed_over[0]

    handle = await processes.register(bump, array)
    array[:], closed_over[0] = 50, 100
    assert [await on(handle, worker)() for worker in (0, 0, 1)] == [1, 2, 1]
    with pytest.raises(aiopool.WorkerDied):
        await processes.schedule(os._exit, 1, hint=(0, 1))
    processes.bind_loop(0, 1, strict=True)
    assert await handle() == 1


async def test_bound_shared_array_stays_shared(pool):
    shared = aiopool.zeros(3)
    handle = await pool.register(np.ndarray.fill, shared)
    await handle(7)
    assert shared.tolist() == [7, 7, 7]


async def test_workers_load_one_at_a_time_while_the_rest_serve(make_pool, gate):
    pool = await make_pool("process", 3)
    registering = asyncio.create_task(pool.register(identity, setup=gate.hold))
    await gate.entered()
    assert [await pool.schedule(current_worker_id, hint=(at, at + 1)) for at in (1, 2)] == [1, 2]
    assert (len(gate.pids), registering.done()) == (1, False)
    gate.open()
    await registering
    assert len(set(gate.pids)) == len(gate.pids) == 3


async def test_loading_does_not_wait_out_a_backlog(make_pool, backend, make_gate):
    pool, first, backlog = await make_pool(backend, 1), make_gate(), make_gate()
    await occupy(pool, first, [0])
    pool.submit(backlog.hold, priority=1000)
    registering = asyncio.create_task(pool.register(identity))
    await asyncio.sleep(0)
    first.open()
    await registering
    assert await backlog.entered()


async def test_replacement_loads_before_it_takes_a_call(make_pool, journal):
    pool = await make_pool("process", 1)
    handle = await pool.register(Model.run, setup=lambda: Model(journal))
    with pytest.raises(aiopool.WorkerDied):
        await handle(os._exit, 1)
    await pool.schedule(journal.note, "call")
    assert journal.read() == ["made", "made", "call"]
    assert await handle(identity, 7) == 7


async def test_recycled_worker_loads_too(make_pool, journal):
    pool = await make_pool("process", 1, max_jobs_per_worker=2)
    handle = await pool.register(Model.count, setup=lambda: Model(journal))
    assert [await handle() for _ in range(5)] == [1, 2, 1, 2, 1]


async def test_worker_that_is_replaced_during_register_loads_too(processes, gate, journal):
    pid = await processes.schedule(os.getpid, hint=(0, 1))
    setup = lambda: gate.hold() if current_worker_id() else journal.note("loaded")  # noqa: E731
    registering = asyncio.create_task(processes.register(identity, setup=setup))
    await gate.entered()
    os.kill(pid, signal.SIGKILL)
    await until(lambda: journal.read() == ["loaded"] * 2)
    gate.open()
    await registering


async def test_failed_setup_raises_and_harms_no_other_handle(pool, journal, copies):
    healthy = await pool.register(Model.count, setup=lambda: Model(journal))

    def fail_on_the_last_worker():
        if current_worker_id() == copies - 1:
            raise KeyError("no weights")
        return Model(journal)

    with pytest.raises(KeyError, match="no weights"):
        await pool.register(identity, setup=fail_on_the_last_worker)
    await until(lambda: journal.read().count("freed") == copies - 1)
    for worker, count in enumerate([1, 3 - copies]):
        pool.bind_loop(worker, worker + 1, strict=True)  # A hint would not wait for one that is still tidying up.
        assert await healthy() == count
    assert pool.stats().restarts == 0


async def test_setup_that_crashes_costs_one_restart(processes):
    healthy = await processes.register(identity, setup=lambda: 7)
    with pytest.raises(aiopool.WorkerDied):
        await processes.register(identity, setup=lambda: os._exit(1))
    await processes.start()
    assert await asyncio.gather(*(healthy() for _ in range(10))) == [7] * 10
    assert processes.stats().restarts == 1


async def test_setup_that_fails_in_a_replacement_fails_that_handles_calls_until_it_works(make_pool, tmp_path):
    pool, weights = await make_pool("process", 1), tmp_path / "weights"
    weights.write_text("old")
    handle = await pool.register(identity, setup=weights.read_text)
    weights.unlink()
    with pytest.raises(aiopool.WorkerDied):
        await pool.schedule(os._exit, 1)
    with pytest.raises(FileNotFoundError):
        await handle()
    weights.write_text("new")
    assert await handle() == "new"


async def test_a_replacement_that_cannot_load_gets_no_calls_until_a_retry_works(
    processes, tmp_path, caplog, monkeypatch
):
    monkeypatch.setattr("aiopool._backends.process.loader._FIRST_RETRY", 0.01)
    (weights := tmp_path / "weights").write_text("old")
    handle = await processes.register(identity, setup=weights.read_text)
    weights.unlink()
    with pytest.raises(aiopool.WorkerDied):
        await processes.schedule(os._exit, 1, hint=(0, 1))
    assert await asyncio.gather(*(call() for call in [handle, on(handle, 0)] * 20)) == ["old"] * 40

    def failures():
        return [record for record in caplog.records if "could not load" in record.msg]

    await until(lambda: len(failures()) >= 3)
    assert [record.args[-1] for record in failures()[:3]] == [0.01, 0.02, 0.04]
    assert type(failures()[0].exc_info[1]) is FileNotFoundError
    assert await processes.schedule(current_worker_id, hint=(0, 1)) in (0, 1)
    (tmp_path / "new").write_text("new")
    (tmp_path / "new").rename(weights)
    while await on(handle, 0)() != "new":
        await asyncio.sleep(0.005)


async def test_cancelled_register_leaves_nothing_loaded(processes, gate, journal):
    setup = lambda: until_cancelled(gate) if current_worker_id() else Model(journal)  # noqa: E731
    registering = asyncio.create_task(processes.register(identity, setup=setup))
    await gate.entered()
    registering.cancel()
    await asyncio.wait([registering])
    await until(lambda: journal.read() == ["made", "freed"])


async def test_what_will_not_pickle_fails_register(processes):
    with pytest.raises(aiopool.SerializationError):
        await processes.register(identity, threading.Lock())
    assert await (await processes.register(lambda lock: lock.locked(), setup=lambda: threading.Lock()))() is False


async def test_cancelled_call_finishes_if_there_is_a_setup(make_pool, make_gate, journal):
    pool, kept, lost = await make_pool("process", kill_grace=0), make_gate(), make_gate()
    with_setup = await pool.register(lambda state: journal.note(kept.hold("finished")), setup=int)
    without = await pool.register(lambda: journal.note(lost.hold("went on")))
    calls = [asyncio.create_task(handle()) for handle in (with_setup, without)]
    await kept.entered()
    await lost.entered()
    for call in calls:
        call.cancel()
    await asyncio.wait(calls)
    await until(lambda: pool.stats().cancelled)  # The other's grace has run out, so this one's would have.
    kept.open()
    await until(lambda: journal.read() == ["finished"])


@pytest.mark.parametrize("cancelled", [False, True])
async def test_a_timeout_stops_it_all_the_same(make_pool, gate, cancelled, caplog):
    pool = await make_pool("process", 1, kill_grace=0)
    handle = await pool.register(lambda state: gate.hold(), setup=int, timeout=0.5)
    call = asyncio.create_task(handle())
    await gate.entered()
    if cancelled:
        call.cancel()
    await asyncio.gather(call, return_exceptions=True)
    assert await pool.schedule(abs, -1) == 1
    await until(lambda: "outran its timeout on process-0" in caplog.text)


async def test_kill_grace_overrides_that(processes, gate):
    handle = await processes.register(lambda state: gate.hold(), setup=int)
    with pytest.raises(aiopool.JobTimeout):
        await handle.options(kill_grace=0, timeout=0.01)()
    await until(lambda: not processes.stats().running)


async def test_stored_options_apply_and_options_makes_a_new_handle(pool, gate):
    handle = await pool.register(lambda hold: hold(current_worker_id()), hint=(1, 2))
    impatient = handle.options(timeout=0.01)
    assert [await each(identity) for each in (handle, on(handle, 0), handle.options(priority=1))] == [1, 0, 1]
    with pytest.raises(aiopool.JobTimeout):
        await impatient(gate.hold)


async def test_bad_registration_or_option_is_refused_by_name(pool, backend, journal):
    setup = lambda: Model(journal)  # noqa: E731
    for error, name, fn, options in [
        (TypeError, "fn", 7, {}),
        (TypeError, "setup", identity, {"setup": 7}),
        (TypeError, "functools.partial", identity, {"setup": setup, "colour": 1}),
        (TypeError, "max_parallelism", identity, {"setup": setup, "max_parallelism": 1}),
        (ValueError, "hint", identity, {"setup": setup, "hint": (0, 9)}),
        (ValueError, "backend", identity, {"setup": setup, "backend": ""}),
        (TypeError, "inputs", identity, {"setup": setup, "inputs": [(float, 3)]}),
        (TypeError, "outputs", identity, {"setup": setup, "outputs": aiopool.ArraySpec(float, 3)}),
    ]:
        with pytest.raises(error, match=name):
            await pool.register(fn, **options)
    assert journal.read() == []
    handle = await pool.register(identity)
    with pytest.raises(ValueError, match="timeout"):
        handle.options(timeout=-1)
    with pytest.raises(ValueError, match="backend"):
        handle.options(backend="process" if backend == "thread" else "thread")


async def test_release_frees_the_state_and_a_later_call_is_an_error(pool, journal, copies):
    async with await pool.register(Model.count, setup=lambda: Model(journal)) as handle:
        derived = handle.options(priority=1)
        await derived()
    assert journal.read() == ["made"] * copies + ["freed"] * copies
    await handle.release()
    for each in handle, derived, handle.options():
        with pytest.raises(aiopool.PoolError, match=r"Model\.count has been released"):
            await each()


async def test_release_lets_running_and_queued_calls_end(pool, gate, journal, copies):
    handle = await pool.register(Model.run, setup=lambda: Model(journal))
    calls = [asyncio.create_task(handle(gate.hold, number)) for number in range(5)]
    await gate.entered(2)
    await handle.release()
    assert journal.read() == ["made"] * copies
    gate.open()
    assert await asyncio.gather(*calls) == list(range(5))
    await until(lambda: journal.read() == ["made"] * copies + ["freed"] * copies)


async def test_release_frees_the_state_that_a_cancelled_call_was_using(pool, gate, journal, copies):
    handle = await pool.register(Model.run, setup=lambda: Model(journal))
    call = asyncio.create_task(handle(gate.hold))
    await gate.entered()
    call.cancel()
    await asyncio.wait([call])
    await handle.release()
    gate.open()
    await until(lambda: journal.read() == ["made"] * copies + ["freed"] * copies)


async def test_release_frees_bound_arrays_and_a_replacement_does_not_load(processes, journal):
    before = processes.stats().shared_bytes
    handle = await processes.register(lambda state, array: array.size, np.ones(1 << 18), setup=lambda: Model(journal))
    assert await handle() == 1 << 18
    await handle.release()
    await until(lambda: processes.stats().shared_bytes <= before + 4096)
    with pytest.raises(aiopool.WorkerDied):
        await processes.schedule(os._exit, 1, hint=(0, 1))
    processes.bind_loop(0, 1, strict=True)
    await processes.schedule(int)
    assert journal.read().count("made") == 2


async def test_forgotten_handle_is_released(pool, journal, copies):
    await pool.register(Model.count, setup=lambda: Model(journal))
    await until(lambda: gc.collect() >= 0 and journal.read().count("freed") == copies)


@pytest.mark.parametrize("derive", [False, True])
async def test_handle_outlives_a_reopening(pool, journal, copies, derive):
    handle = await pool.register(Model.run, setup=lambda: Model(journal))
    await pool.aclose()
    with pytest.raises(aiopool.PoolClosed):
        await handle(int)
    await pool.start()
    freed = journal.read().count("freed")
    assert await (on(handle, 1) if derive else handle)(identity, 7) == 7
    await until(lambda: journal.read().count("made") == 3 * copies - 2)  # Threads keep theirs.
    await handle.release()
    await until(lambda: journal.read().count("freed") == freed + copies)


async def test_handle_serves_other_loops(pool, make_loop):
    handle = await pool.register(identity)
    assert await asyncio.gather(handle(1), make_loop().wait(handle(2))) == [1, 2]


async def test_handle_inside_a_job_runs_inline(make_pool, backend):
    pool = await make_pool(backend, 1)

    async def nest():
        async with await pool.register(pow, setup=lambda: 2) as handle:
            return await handle(5)

    assert await pool.schedule(nest) == 32


async def test_calls_are_counted_under_the_functions_name_and_loading_is_not(pool):
    handle = await pool.register(identity)
    await handle(1)
    assert pool.stats().completed == pool.stats().by_function["tests.support.identity"].completed == 1


def load_unless(path):
    if path.exists():
        raise ConnectionError("no weights")


@pytest.fixture
async def half_loaded(processes, tmp_path, monkeypatch):
    """A handle that worker 0 fails to load, until the file that comes with it is removed."""
    monkeypatch.setattr("aiopool._backends.process.loader._LONGEST_RETRY", 0.01)
    monkeypatch.setattr("aiopool._backends.process.loader._FIRST_RETRY", 0.01)
    handle = await processes.register(lambda state: current_worker_id(), setup=lambda: load_unless(tmp_path / "broken"))
    (tmp_path / "broken").touch()
    with pytest.raises(aiopool.WorkerDied):
        await processes.schedule(os._exit, 1, hint=(0, 1))
    await processes.start()
    return handle, tmp_path / "broken"


async def test_a_call_starts_at_once_on_the_worker_that_has_its_handle(half_loaded):
    assert await half_loaded[0].options(queue_timeout=0)() == 1


async def test_a_waiting_call_moves_to_a_worker_that_has_loaded_at_last(processes, half_loaded, gate):
    handle, broken = half_loaded
    processes.submit(gate.hold, hint=(1, 2))
    await gate.entered()
    call = asyncio.create_task(handle())
    await until(lambda: processes.stats().queued)
    broken.unlink()
    assert await call == 0


async def test_a_reopened_pool_loads_a_handle_outside_its_timeout(make_pool, make_gate, tmp_path):
    pool, gate = await make_pool("process", 1), make_gate()
    handle = await pool.register(identity, setup=lambda: (tmp_path / "slow").exists() and gate.hold(7), timeout=0.2)
    await pool.aclose()
    (tmp_path / "slow").touch()
    await pool.start()
    call = asyncio.create_task(handle())
    await gate.entered()
    await asyncio.wait([call], timeout=0.4)  # Time in which to end too early.
    gate.open()
    assert await call == 7
