import asyncio
import itertools
import json
import os
import time

import pytest

import aiopool

from ..support import identity


@pytest.fixture
def path(tmp_path):
    return tmp_path / "trace.json"


def events(path, phase):
    """Return a trace's events of one phase, each with the name of its row."""
    everything = json.loads(path.read_text())["traceEvents"]
    rows = {event["tid"]: event["args"]["name"] for event in everything if event["name"] == "thread_name"}
    return [{**event, "row": rows.get(event["tid"])} for event in everything if event["ph"] == phase]


async def test_every_job_is_a_slice_on_its_workers_row(pool, backend, path):
    await pool.schedule(int)
    with pool.trace(path):
        workers = await asyncio.gather(*(pool.submit(aiopool.current_worker_id) for _ in range(500)))
    await pool.schedule(int)
    slices = events(path, "X")
    assert sorted(event["row"] for event in slices) == [f"{backend}-{worker}" for worker in sorted(workers)]
    for one, other in itertools.pairwise(sorted(slices, key=lambda event: (event["tid"], event["ts"]))):
        assert one["tid"] != other["tid"] or one["ts"] + one["dur"] <= other["ts"] + 0.01


async def test_times_are_microseconds_from_the_start_and_idle_workers_have_rows(pool, backend, path):
    start = time.perf_counter()
    with pool.trace(path):
        await pool.schedule(time.sleep, 0.02)
    [event] = events(path, "X")
    assert 0 <= event["ts"] <= event["ts"] + 20_000 <= event["ts"] + event["dur"] <= (time.perf_counter() - start) * 1e6
    assert [row["args"]["name"] for row in events(path, "M")] == ["aiopool", f"{backend}-0", f"{backend}-1"]


async def test_a_stolen_job_is_marked(pool, backend, gate, path):
    with pool.trace(path):
        held = pool.submit(gate.hold, hint=(0, 1))
        await gate.entered()
        await pool.schedule(int, hint=(0, 1))
        gate.open()
        await held
    [steal], [stolen] = events(path, "i"), [event for event in events(path, "X") if event["args"]["stolen"]]
    assert (steal["name"], steal["row"], steal["ts"]) == ("steal", f"{backend}-1", stolen["ts"])
    assert stolen["name"] == "builtins.int"


async def test_a_stolen_range_is_marked_and_counted(pool, gate, path):
    def body(start, stop):
        if start == 0:  # Its owner stays here until the other worker has stolen the rest of its range.
            gate.hold()
        else:
            gate.mark()

    with pool.trace(path):
        call = asyncio.create_task(pool.parallel_for(8, body, block_size=1))
        await gate.entered(8)
        gate.open()
        await call
    steals, slices = events(path, "i"), events(path, "X")
    assert len(steals) == pool.stats().steals > 0
    for steal in steals:
        assert any(e["row"] == steal["row"] and e["ts"] <= steal["ts"] <= e["ts"] + e["dur"] for e in slices)


async def test_it_is_written_when_the_block_fails_and_shows_a_job_that_crashed(processes, path):
    with pytest.raises(aiopool.WorkerDied), processes.trace(path):
        await processes.schedule(os._exit, 1)
    assert [event["name"] for event in events(path, "X")] == ["posix._exit"]


async def test_it_spans_the_start_and_a_reopening_of_the_pool(path):
    pool = aiopool.Pool(threads=1, processes=1)
    with pool.trace(path):
        async with pool:
            await pool.schedule(int, backend="process")
        async with pool:
            await pool.map(identity, [1])
    assert [event["row"] for event in events(path, "X")] == ["process-0", "thread-0"]


async def test_traces_can_overlap(pool, path, tmp_path):
    with pool.trace(path):
        await pool.schedule(int)
        with pool.trace(tmp_path / "inner.json"):
            await pool.schedule(float)
        await pool.schedule(str)
    assert [event["name"] for event in events(tmp_path / "inner.json", "X")] == ["builtins.float"]
    assert len(events(path, "X")) == 3


async def test_names_stay_text(make_pool, path):
    def job():
        pass

    job.__qualname__ = '"}]\\\n\udc80é'
    pool = await make_pool("thread")
    with pool.trace(path):
        await pool.schedule(job)
    assert events(path, "X")[0]["name"] == f"{__name__}.{job.__qualname__}"


def test_a_bad_path_fails_before_the_work(tmp_path):
    with pytest.raises(FileNotFoundError, match="nowhere"), aiopool.Pool().trace(tmp_path / "nowhere" / "trace.json"):
        pytest.fail("the block ran")
