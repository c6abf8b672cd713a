"""The caller's settings follow a job, and a job's warnings reach the caller."""

import decimal
import functools
import locale
import logging
import os
import pickle
import sys
import time
import warnings

import numpy as np
import pytest

from aiopool._env.warning_filters import in_effect

from .scripts import check_script


def rounded(*_):
    return decimal.Decimal("2.665").quantize(decimal.Decimal("0.01"))


async def test_decimal_and_numpy_settings_are_those_of_the_call(make_pool, backend):
    pool = await make_pool(backend, 1)
    jobs = []
    for rounding in [decimal.ROUND_UP, decimal.ROUND_DOWN] * 50:
        with decimal.localcontext(rounding=rounding):
            jobs.append(pool.submit(rounded))
    assert [str(await job) for job in jobs] == ["2.67", "2.66"] * 50
    with np.errstate(divide="raise"), pytest.raises(FloatingPointError):
        await pool.map(np.log, [0.0])
    with np.errstate(divide="ignore"), np.printoptions(precision=1):
        assert await pool.schedule(lambda: str(np.log([0, 2]))) == "[-inf  0.7]"
    assert await pool.schedule(lambda: (rounded(), np.geterr())) == (rounded(), np.geterr())


async def test_decimals_default_context_follows_the_caller(pool, monkeypatch):
    monkeypatch.setattr(decimal.DefaultContext, "prec", 3)
    assert await pool.schedule(lambda: decimal.Context().prec) == 3


def interpreter():
    return sys.getrecursionlimit(), sys.get_int_max_str_digits(), locale.setlocale(locale.LC_ALL), time.ctime(0)


def change(recursion, digits, language, zone):
    sys.setrecursionlimit(recursion)
    sys.set_int_max_str_digits(digits)
    locale.setlocale(locale.LC_ALL, language)
    os.environ["TZ"] = zone
    time.tzset()


async def test_interpreter_settings_are_the_callers_as_of_dispatch(make_pool, monkeypatch):
    pool, before = await make_pool("process", 1), interpreter()
    monkeypatch.setenv("TZ", "UTC")
    try:
        for settings in (5000, 0, "C", "JST-9"), (4000, 700, "C.UTF-8", "EST5"):
            change(*settings)
            assert await pool.schedule(interpreter) == interpreter()
            await pool.schedule(change, 3000, 800, "POSIX", "CET-1")
            assert await pool.schedule(interpreter) == interpreter()
    finally:
        change(*before[:3], "")
        monkeypatch.undo()
        time.tzset()


async def test_what_the_initializer_sets_stays(make_pool):
    def prepare():
        sys.setrecursionlimit(4321)
        warnings.simplefilter("ignore", Careful)
        decimal.getcontext().prec = 5

    def job():
        warn()
        found = sys.getrecursionlimit(), decimal.getcontext().prec
        decimal.getcontext().prec = 6
        return found

    pool = await make_pool("process", 1, process_initializer=prepare)
    assert [await pool.schedule(job) for _ in range(2)] == [(4321, 5)] * 2


class Careful(UserWarning):
    pass


def warn(*_):
    for _ in range(3):
        warnings.warn(Careful("careful"), stacklevel=1)


@pytest.mark.parametrize("action, count", [("always", 30), ("default", 1), ("module", 1), ("ignore", 0)])
async def test_warnings_are_issued_as_often_as_on_a_thread(make_pool, backend, action, count):
    pool = await make_pool(backend, 1 if backend == "thread" else 2)
    for _ in range(2):
        with warnings.catch_warnings(record=True, action=action) as caught:
            await pool.schedule(warn)
            await pool.map(warn, range(9))
        assert [(found.category, str(found.message), found.filename) for found in caught] == [
            (Careful, "careful", __file__)
        ] * count


async def test_an_error_filter_raises_inside_the_job(pool):
    def job():
        try:
            warn()
        except Careful:
            return "raised"

    with warnings.catch_warnings(action="ignore"):
        assert await pool.schedule(job) is None
        warnings.filterwarnings("error", "care", UserWarning)
        assert await pool.schedule(job) == "raised"


async def test_filters_of_any_form_arrive_and_can_be_pickled_on(processes):
    def job():
        filters = pickle.loads(pickle.dumps(in_effect()))
        return [issubclass(kind, filters[0][2]) for kind in (Careful, FutureWarning, UserWarning)]

    with warnings.catch_warnings():
        warnings.simplefilter("ignore", Careful | FutureWarning)
        assert await processes.schedule(job) == job() == [True, True, False]


async def test_a_jobs_own_filters_come_first(pool):
    def job(action):
        with warnings.catch_warnings(action=action):
            warn()

    with warnings.catch_warnings(record=True, action="error") as caught:
        await pool.schedule(job, "ignore")
        await pool.schedule(job, "always")
    assert len(caught) == 3


async def test_a_workers_import_repeats_neither_warnings_nor_settings(processes, make_module):
    with warnings.catch_warnings(action="ignore"), decimal.localcontext():
        module = make_module(
            """
            import decimal, warnings
            warnings.warn("on import")
            warnings.simplefilter("ignore")
            decimal.getcontext().prec = 3
            def precision(): return decimal.getcontext().prec
            """
        )
    with decimal.localcontext(prec=4):
        assert await processes.schedule(module.precision) == 4
    assert await processes.schedule(module.precision) == module.precision() == 28
    with pytest.raises(Careful):
        await processes.schedule(warn)


def test_filters_import_nothing_and_may_name_a_scripts_class(tmp_path):
    check_script(
        tmp_path,
        """
        import sqlite3, tarfile, warnings

        class Mine(UserWarning): pass
        warnings.filters.insert(0, ("ignore", None, sqlite3.Warning, None, 0))
        warnings.simplefilter("ignore", Mine)

        async def main():
            await pool.schedule(lambda: warnings.warn("mine", Mine))
            assert not await pool.schedule(lambda: "sqlite3" in sys.modules)
        """,
    )


async def test_a_module_chooses_the_class_of_its_logger(processes, make_module, caplog):
    module = make_module(
        """
        import logging
        class Chatty(logging.Logger): pass
        logging.setLoggerClass(Chatty)
        log = logging.getLogger(__name__)
        logging.setLoggerClass(logging.Logger)
        log.setLevel(logging.ERROR)
        def job():
            logging.getLogger("unmade.child").debug("heard")
            return type(log).__name__
        """
    )
    caplog.set_level(logging.DEBUG, "unmade")
    assert await processes.schedule(module.job) == "Chatty"
    assert caplog.messages == ["heard"]


def test_prints_follow_a_descriptor_that_the_caller_has_replaced(tmp_path):
    check_script(
        tmp_path,
        """
        async def main():
            await pool.start()
            kept = os.dup(1)
            with open("log", "w") as log:
                os.dup2(log.fileno(), 1)
            await pool.schedule(print, "moved")
            sys.stdout.flush()
            os.dup2(kept, 1)
        """,
    )
    assert (tmp_path / "log").read_text() == "moved\n"


async def test_process_initializer_runs_in_processes_only_and_second(make_pool, backend, tmp_path):
    def note(text):
        with open(tmp_path / "log", "a") as log:
            log.write(text)

    await make_pool(
        backend, 1, initializer=functools.partial(note, "a"), process_initializer=functools.partial(note, "b")
    )
    assert (tmp_path / "log").read_text() == {"thread": "a", "process": "ab"}[backend]
