import asyncio
import contextlib
import io
import logging
import os
import shutil
import sys
import threading
from contextvars import ContextVar
from pathlib import Path

import pytest

import aiopool

from ..support import run_script, until

request_id = ContextVar("request_id", default="-")
log = logging.getLogger("tests.service")


def say(text, level=logging.WARNING):
    log.log(level, text)
    return request_id.get()


@pytest.fixture
def heard():
    """The (request id, message) of each record, as a handler of the caller's sees them."""
    lines = []
    handler = logging.Handler()
    handler.emit = lambda record: lines.append((request_id.get(), record.getMessage()))
    log.addHandler(handler)
    yield lines
    log.removeHandler(handler)


async def as_request(name, call):
    request_id.set(name)
    return await call()


async def test_a_record_arrives_before_the_result_and_says_where_it_came_from(processes, caplog):
    def job():
        log.warning("%d%% of %s", 50, "it", extra={"sizes": [1, 2]})
        return os.getpid()

    pid = await processes.schedule(job)
    [record] = caplog.records
    assert (record.getMessage(), record.sizes, record.process) == ("50% of it", [1, 2], pid)
    assert (record.name, record.funcName, record.pathname) == (log.name, "job", __file__)


async def test_each_record_of_batched_jobs_is_handled_under_its_own_callers_context(pool, heard):
    names = [str(number) for number in range(400)]
    await asyncio.gather(*(as_request(name, lambda name=name: pool.schedule(say, name)) for name in names))
    assert sorted(heard) == sorted(zip(names, names, strict=True))


async def test_many_item_calls_and_handles_log_under_the_callers_context(pool, heard):
    async with await pool.register(say) as handle:
        await asyncio.gather(
            as_request("a", lambda: pool.parallel_for(3, lambda start, stop: say("a"), block_size=1)),
            as_request("b", lambda: pool.map(say, "bbb")),
            as_request("c", lambda: handle("c")),
        )
    assert sorted(heard) == [("a", "a")] * 3 + [("b", "b")] * 3 + [("c", "c")]


async def test_a_record_arrives_while_its_job_is_running(processes, gate, heard):
    job = processes.submit(lambda: gate.hold(say("early")))
    assert await until(lambda: heard) == [("-", "early")]
    gate.open()
    await job


async def test_the_last_words_of_a_crashing_job_arrive(processes, heard):
    with pytest.raises(aiopool.WorkerDied):
        await as_request("r", lambda: processes.schedule(lambda: (say("bye"), os._exit(3))))
    assert heard == [("r", "bye")]


async def test_levels_follow_the_callers_as_they_change(processes, caplog):
    for level in logging.DEBUG, logging.ERROR, logging.INFO:
        with caplog.at_level(level, log.name):
            assert await processes.schedule(log.getEffectiveLevel) == level
            await processes.schedule(say, f"under {level}", logging.INFO)
    await processes.schedule(say, "under none", logging.INFO)
    assert caplog.messages == ["under 10", "under 20"]


async def test_the_callers_level_outranks_one_that_an_import_set_in_the_worker(make_pool, caplog):
    pool = await make_pool("process", 1)
    for ours, theirs in (logging.DEBUG, logging.ERROR), (logging.ERROR, logging.DEBUG):
        with caplog.at_level(ours, log.name):
            caplog.handler.setLevel(logging.NOTSET)
            await pool.schedule(lambda level: (log.setLevel(level), say(f"worker {level}", logging.INFO)), theirs)
    assert caplog.messages == ["worker 40"]


async def test_a_level_that_only_the_worker_has_counts(make_pool, caplog):
    pool = await make_pool("process", 1, initializer=lambda: log.setLevel(logging.INFO))
    await pool.schedule(say, "wanted", logging.INFO)
    assert caplog.messages == ["wanted"]


async def test_a_logged_exception_keeps_its_type_and_traceback(processes, caplog):
    def job():
        try:
            {}["key"]
        except KeyError:
            log.exception("failed")

    await processes.schedule(job)
    assert caplog.records[0].exc_info[0] is KeyError
    assert '{}["key"]' in caplog.text


async def test_awkward_records_arrive_and_never_fail_their_job(processes, caplog):
    class Mute:
        def __repr__(self):
            raise RuntimeError

        __reduce__ = __repr__

    def job():
        log.warning("lock", extra={"thing": threading.Lock(), "mute": Mute()})
        log.warning({"event": "structured"})
        log.warning("x" * 3_000_000)
        log.warning("\udc80 %s")
        return "done"

    assert await processes.schedule(job) == "done"
    lock, structured, long, odd = caplog.records
    assert "lock" in lock.thing
    assert "Mute object" in lock.mute
    assert (structured.msg, len(long.msg), odd.getMessage()) == ({"event": "structured"}, 3_000_000, "\udc80 %s")


async def test_a_jobs_threads_can_log_at_once(processes, heard):
    def job():
        threads = [threading.Thread(target=lambda n=n: [say(n * 9000) for _ in range(20)]) for n in "abc"]
        [thread.start() for thread in threads]
        [thread.join() for thread in threads]

    await processes.schedule(job)
    assert sorted(text for _, text in heard) == [letter * 9000 for letter in "abc" for _ in range(20)]


async def test_a_filter_that_raises_costs_no_result(processes, monkeypatch):
    monkeypatch.setattr(log, "filters", [lambda record: 1 / 0])
    assert await processes.schedule(say, "lost") == "-"


async def test_the_callers_record_factory_outranks_the_workers_copy(make_pool, caplog):
    def stamp_records():
        def factory(*args, **kwargs):
            record = logging.LogRecord(*args, **kwargs)
            record.origin = f"{record.name.upper()} {request_id.get()}"
            return record

        logging.setLogRecordFactory(factory)

    pool = await make_pool("process", 1, initializer=stamp_records)
    stamp_records()
    try:
        await as_request("r7", lambda: pool.schedule(say, "hello"))
    finally:
        logging.setLogRecordFactory(logging.LogRecord)
    assert caplog.records[0].origin == "TESTS.SERVICE r7"


def test_handlers_and_filters_that_exist_on_both_sides_act_once(tmp_path):
    source = """
        import asyncio, logging, aiopool

        async def main():
            async with aiopool.Pool(processes=1, backend="process") as pool:
                await pool.schedule(int)
                import chatty
                chatty.request_id.set("r1")
                await pool.schedule(chatty.say, logging.ERROR, "hello")

        asyncio.run(main())
    """
    shutil.copy(Path(__file__).with_name("chatty.py"), tmp_path)
    assert run_script(tmp_path, source) == "[r1] hello\n"


def test_with_no_logging_set_up_a_warning_is_printed_once(tmp_path):
    source = """
        import asyncio, logging, os, aiopool

        async def main():
            await aiopool.schedule(logging.getLogger("named").warning, "first", backend="process")
            await aiopool.schedule(logging.warning, "second", backend="process")

        os.dup2(1, 2)
        asyncio.run(main())
    """
    assert run_script(tmp_path, source).splitlines() == ["first", "WARNING:root:second"]


async def test_a_character_that_is_written_in_halves_is_printed_whole(processes):
    def job():
        for byte in "é".encode(sys.stdout.encoding):
            sys.stdout.buffer.write(bytes([byte]))
            sys.stdout.flush()

    with contextlib.redirect_stdout(io.StringIO()) as printed:
        await processes.schedule(job)
    assert printed.getvalue() == "é"


async def test_only_the_named_context_variables_follow_a_job_into_a_process(make_pool):
    carrying, plain = await make_pool("process", 1, context_vars=[request_id]), await make_pool("process", 1)
    assert await asyncio.create_task(as_request("r", lambda: carrying.schedule(say, ""))) == "r"
    assert await carrying.schedule(say, "") == "-"
    assert await as_request("r", lambda: plain.schedule(say, "")) == "-"


async def test_context_variables_reach_every_kind_of_call(make_pool, backend):
    pool = await make_pool(backend, context_vars=[request_id])

    async def read(*_):
        return request_id.get()

    names = [str(number) for number in range(300)]
    assert await asyncio.gather(*(as_request(name, lambda: pool.schedule(read)) for name in names)) == names
    async with await pool.register(read) as handle:
        request_id.set("r")
        assert await handle() == "r"
    assert await pool.map(read, range(3)) == ["r"] * 3
    assert await pool.parallel_reduce(3, read, str.__add__, block_size=1) == "rrr"


async def test_a_context_variable_that_a_job_sets_stays_in_that_job(make_pool, backend):
    pool = await make_pool(backend, 1, context_vars=[request_id])
    await pool.schedule(lambda: request_id.set("leak") and None)
    assert (await pool.schedule(lambda: request_id.get()), request_id.get()) == ("-", "-")


async def test_a_context_value_that_will_not_pickle_fails_only_its_call(make_pool):
    pool = await make_pool("process", 1, context_vars=[request_id])
    with pytest.raises(aiopool.SerializationError, match="lock"):
        await asyncio.create_task(as_request(threading.Lock(), lambda: pool.schedule(int)))
    assert await pool.schedule(int) == 0


async def test_one_start_up_line_gives_the_sizes_and_their_sources(caplog, monkeypatch):
    monkeypatch.setenv("AIOPOOL_PROCESSES", "3")
    with caplog.at_level(logging.INFO, "aiopool"):
        pool = aiopool.Pool(threads=2, name="100%s")
        assert not caplog.messages
        async with pool:
            await pool.schedule(int)
    assert caplog.messages == [
        "Pool '100%s' has 2 thread workers (from threads=), 3 process workers (from AIOPOOL_PROCESSES)"
    ]


async def test_a_level_keeps_the_name_that_the_caller_gave_it(processes, caplog, monkeypatch):
    monkeypatch.setitem(logging._levelToName, 35, "ALERT")
    await processes.schedule(say, "named", 35)
    assert [record.levelname for record in caplog.records] == ["ALERT"]


async def test_a_record_that_takes_many_reads_arrives_whole(processes, caplog):
    def job():
        for size in 3 << 20, 5, 70_000:
            logging.getLogger("large").warning("x" * size)

    await processes.schedule(job)
    assert [len(message) for message in caplog.messages] == [3 << 20, 5, 70_000]
    caplog.clear()
