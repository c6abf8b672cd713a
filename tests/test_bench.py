"""`python -m aiopool`, `aiopool.bench`, and the harness of the project's benchmarks. No figure is judged here."""

import asyncio
import json
import os
import subprocess
import sys
import time
from importlib.util import find_spec
from pathlib import Path

import pytest

from aiopool.bench import Measurement, TargetError, compare
from aiopool.bench._advice import recommend
from aiopool.bench.timing import LoopLag, interleave, percentile, time_calls
from aiopool.bench.units import quantity

from .support import run_script

ROOT = Path(__file__).parents[1]
BRIEFLY = ("--seconds", "0.2", "--workers", "1,2")
needs_matplotlib = pytest.mark.skipif(not find_spec("matplotlib"), reason="needs the plot extra")

USERS_MODULE = """
import sys, threading, time
import numpy as np

constant = 3

def nap(seconds=0.001):
    time.sleep(seconds)

async def nap_async():
    nap()

def broken():
    raise KeyError("the user's own words")

def leaves():
    sys.exit(3)

def locked(lock):
    nap()

def make_lock():
    return threading.Lock()

def scale(start, stop, src, dst):
    dst[start:stop] = src[start:stop] * 2
    time.sleep((stop - start) * 2e-6)

async def make_arrays():
    return np.arange(1000.0), np.zeros(1000)
"""


def python(*arguments, cwd, **environment):
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(command, cwd=cwd, env=os.environ | environment, capture_output=True, text=True, timeout=100)


@pytest.fixture
def project(tmp_path):
    (tmp_path / "work.py").write_text(USERS_MODULE)
    (tmp_path / "needy.py").write_text("import a_missing_dependency")
    return tmp_path


def bench(project, *arguments):
    """Return what a successful run printed, and its JSON."""
    done = python("-m", "aiopool", "bench", *arguments, *BRIEFLY, "--json", "out.json", cwd=project)
    assert done.returncode == 0, done.stderr
    return done, json.loads((project / "out.json").read_text())


# Timing.


def test_percentile_is_the_nearest_rank():
    samples = range(100, 0, -1)
    assert [percentile(samples, percent) for percent in (0, 50, 99, 100)] == [1, 50, 99, 100]
    assert percentile([7], 99) == 7
    with pytest.raises(ValueError, match="empty"):
        percentile([], 50)
    with pytest.raises(ValueError, match="percent"):
        percentile([1], 101)


@pytest.mark.parametrize(
    ("value", "unit", "text"),
    [
        (0.00099996, "s", "1 ms"),
        (2.341e-5, "s", "23.4 µs"),
        (0, "s", "0 s"),
        (123456, "/s", "123,000/s"),
        (2e9, "B", "2 GB"),
    ],
)
def test_quantity(value, unit, text):
    assert quantity(value, unit) == text


async def test_interleave_rotates_who_goes_first():
    order = []

    def contender(name):
        async def turn():
            order.append(name)
            return len(order)

        return turn

    results = await interleave({name: contender(name) for name in "abc"}, 3)
    assert "".join(order) == "abcbcacab"
    assert results == {"a": [1, 6, 8], "b": [2, 4, 9], "c": [3, 5, 7]}


async def test_time_calls_keeps_calls_in_flight_and_checks_each():
    barrier, seen = asyncio.Barrier(3), []
    times = await time_calls(barrier.wait, 0, concurrency=3, check=seen.append)
    assert len(times) == 3
    assert sorted(seen) == [0, 1, 2]


async def test_time_calls_raises_the_error_itself_and_cancels_the_other_callers():
    never, failed = asyncio.Future(), asyncio.Future()
    failed.set_exception(KeyError("first"))
    with pytest.raises(KeyError, match="first"):
        await time_calls(iter([never, failed]).__next__, 60, concurrency=2)
    assert never.cancelled()


async def test_loop_lag_sees_a_stall_that_lasts_to_the_end():
    with LoopLag(0.001) as lag:
        time.sleep(0.03)
    assert max(lag.samples) >= 0.029


# The recommendation.


def measured(backend, throughput, workers=2, lag=0.0005, **fields):
    runner = "serial" if backend == "inline" else "aiopool"
    return Measurement(runner, backend, workers, throughput=throughput, p50=1 / throughput, loop_lag_p50=lag, **fields)


SERIAL = measured("inline", 100, workers=1)


@pytest.mark.parametrize(
    ("measurements", "backend"),
    [
        ([SERIAL, measured("thread", 100), measured("process", 190)], "process"),
        ([SERIAL, measured("thread", 190), measured("process", 200)], "thread"),
        ([SERIAL, measured("thread", 100, lag=0.005), measured("process", 90)], "process"),
        ([SERIAL, measured("thread", 100, lag=0.005), measured("process", 10)], "thread"),
        ([SERIAL, measured("thread", 90), measured("process", 200, error="no")], "thread"),
        ([SERIAL, measured("thread", 90, error="no"), measured("process", 200, error="no")], "inline"),
        ([measured("inline", 1e6, workers=1), measured("thread", 1e5), measured("process", 5e4)], "inline"),
    ],
    ids=["faster", "tie", "stalled loop", "too dear to unstall", "one works", "none works", "tiny"],
)
def test_recommended_backend(measurements, backend):
    assert recommend("f", None, False, False, measurements).backend == backend


@pytest.mark.parametrize(
    ("rival", "code"),
    [
        (measured("thread", 210, block_size=5), 'await aiopool.parallel_for(50, f, *args, backend="thread")'),
        (
            measured("thread", 300, block_size=5),
            'await aiopool.parallel_for(50, f, *args, block_size=5, backend="thread")',
        ),
        (
            measured("thread", 300, workers=1),
            'pool = aiopool.Pool(threads=1)\nawait pool.parallel_for(50, f, *args, backend="thread")',
        ),
    ],
)
def test_the_code_leaves_the_defaults_only_for_a_clear_gain(rival, code):
    assert recommend("f", 50, True, False, [SERIAL, measured("thread", 200), rival]).code == code


# compare().


@pytest.mark.parametrize(
    ("options", "error", "word"),
    [
        ({"total": 0}, ValueError, "total"),
        ({"total": 1.5}, TypeError, "total"),
        ({"concurrency": 0}, ValueError, "concurrency"),
        ({"workers": []}, ValueError, "workers"),
        ({"workers": 2}, TypeError, "workers"),
        ({"seconds": float("nan")}, ValueError, "seconds"),
    ],
)
async def test_compare_refuses_a_bad_option_by_name(options, error, word):
    with pytest.raises(error, match=word):
        await compare(print, **options)


async def test_compare_gives_the_functions_error_as_the_cause():
    with pytest.raises(TargetError, match="ZeroDivisionError") as caught:
        await compare(divmod, 1, 0)
    assert isinstance(caught.value.__cause__, ZeroDivisionError)


def test_compare_from_a_script_runs_a_lambda_that_the_stdlib_cannot_send(project):
    script = """
import json, time, aiopool
if __name__ == "__main__":
    found = aiopool.run(aiopool.bench.compare(lambda t: time.sleep(t), 0.001, workers=[2], seconds=0.2))
    print(json.dumps(found.to_dict()))
"""
    done = python("-c", script, cwd=project)
    assert done.returncode == 0, done.stderr
    measurements = json.loads(done.stdout)["measurements"]
    assert len(measurements) == 5
    assert [(m["runner"], m["backend"]) for m in measurements if m["error"]] == [("stdlib", "process")]


def test_importing_aiopool_does_not_load_the_bench(project):
    done = python(
        "-c", "import sys, aiopool; print({'aiopool.bench', 'tqdm', 'matplotlib'} & set(sys.modules))", cwd=project
    )
    assert done.stdout == "set()\n", done.stderr


# The commands.


@pytest.mark.parametrize("target", ["work:nap", "work.py:nap_async"])
def test_bench_measures_every_runner_and_prints_the_code(project, target):
    done, found = bench(project, target, "--concurrency", "3")
    assert [(m["runner"], m["backend"], m["workers"]) for m in found["measurements"]] == [
        ("serial", "inline", 1),
        *[
            (runner, backend, workers)
            for backend in ("thread", "process")
            for runner, workers in (("aiopool", 1), ("aiopool", 2), ("stdlib", 2))
        ],
    ]
    for m in found["measurements"]:
        assert m["error"] is None
        assert 0.001 <= m["p50"] <= m["p99"]  # The function really ran: it sleeps for that long.
        assert 0 < m["throughput"] <= 1000 * m["workers"]
    assert found["concurrency"] == 3
    assert f'backend="{found["recommended"]["backend"]}"' in done.stdout
    assert "loop lag" in done.stdout
    assert "%|" in done.stderr


def test_bench_range_sweeps_blocks_and_shares_the_arrays_that_the_body_writes(project):
    _, found = bench(project, "work:scale", "--setup", "work:make_arrays", "--range", "1000")
    assert not any(m["error"] for m in found["measurements"])
    for backend in ("thread", "process"):
        ours = [m for m in found["measurements"] if (m["runner"], m["backend"]) == ("aiopool", backend)]
        assert {m["block_size"] for m in ours} >= {None, 500, 125}
        assert {m["shared_arrays"] for m in ours} == {backend == "process"}
    assert "parallel_for(1000, scale, *args" in found["recommended"]["code"]


def test_bench_names_what_will_not_pickle_and_recommends_threads(project):
    done, found = bench(project, "work:locked", "--setup", "work:make_lock")
    [line] = [line for line in done.stdout.splitlines() if line.startswith("aiopool process")]
    assert "_thread.lock cannot go to another process" in line
    assert found["recommended"]["backend"] == "thread"


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("work", "module:function"),
        ("nowhere:nap", "no module named 'nowhere'"),
        ("needy:nap", "importing needy raised ModuleNotFoundError: No module named 'a_missing_dependency'"),
        ("work:absent", "work has no 'absent'"),
        ("work:constant", "not callable"),
        ("work:broken", "the user's own words"),
        ("work:leaves", "sys.exit(3)"),
        ("work:locked", "--setup"),
        ("work:nap --range 5", "cannot call nap(start, stop)"),
        ("work:nap --setup work:broken", "--setup work:broken raised KeyError"),
        ("work:nap --range -1", "--range"),
        ("work:nap --json no/such/out.json", "cannot write"),
        pytest.param("work:nap --plot out.txt", "must end in", marks=needs_matplotlib),
    ],
)
def test_bench_names_the_cause_of_a_failure(project, arguments, words):
    done = python("-m", "aiopool", "bench", *arguments.split(), cwd=project)
    assert done.returncode in (1, 2)
    assert words in done.stderr
    assert "Traceback" not in done.stderr
    assert not done.stdout


def test_a_plot_without_matplotlib_is_refused_before_the_run(project):
    (project / "matplotlib.py").write_text("raise ModuleNotFoundError(name='matplotlib')")
    done = python("-m", "aiopool", "bench", "work:broken", "--plot", "out.png", cwd=project)
    assert done.returncode == 2
    assert "`plot` extra" in done.stderr


@needs_matplotlib
def test_bench_plots_scaling_latency_and_block_sizes(project):
    bench(project, "work:scale", "--setup", "work:make_arrays", "--range", "1000", "--plot", "out.svg")
    picture = (project / "out.svg").read_text()
    assert all(title in picture for title in ("Scaling", "Latency", "Block size"))


def test_info_gives_each_fact_and_where_a_size_came_from(project):
    done = python("-m", "aiopool", "info", cwd=project, AIOPOOL_THREADS="7")
    facts = {line[:15].strip(): line[15:] for line in done.stdout.splitlines()}
    assert facts["threads"].startswith("7 (")
    assert "AIOPOOL_THREADS" in facts["threads"]
    assert 1 <= int(facts["CPUs"].split()[0]) <= os.cpu_count()
    assert facts["event loop"].startswith("uvloop")
    assert facts["GIL"].startswith("on" if getattr(sys, "_is_gil_enabled", lambda: True)() else "off")
    assert facts["shared memory"]


def test_info_names_a_malformed_variable(project):
    done = python("-m", "aiopool", "info", cwd=project, AIOPOOL_PROCESSES="many")
    assert done.returncode == 1
    assert done.stderr.startswith("error: ")
    assert "AIOPOOL_PROCESSES" in done.stderr


# The project's own benchmarks.


def benchmarks(*arguments):
    return python("-m", "examples.benchmarks", *arguments, cwd=ROOT)


def saved_run(path, name, *rows):
    environment = {"python": "CPython", "loop": "uvloop", "quick": False, "machine": "a machine", "packages": {}}
    path.write_text(json.dumps([{"name": name, "title": "Title", "environment": environment, "rows": rows}]))
    return path


@pytest.mark.parametrize("loop", ["asyncio", "uvloop"])
def test_a_benchmark_is_picked_by_name_and_races_the_peers(tmp_path, loop):
    done = benchmarks(
        "calls.round_trip", "--skip", "thread", "--quick", "--loop", loop, "--json", tmp_path / "run.json"
    )
    assert done.returncode == 0, done.stdout + done.stderr
    [record] = json.loads((tmp_path / "run.json").read_text())
    assert (record["name"], record["environment"]["loop"]) == ("calls.round_trip.process", loop)
    assert record["rows"][0]["peers"].keys() >= {"stdlib", "anyio", "multiprocessing"}


def test_a_wrong_result_fails_a_benchmark():
    script = """
import asyncio
from examples.benchmarks.harness import Bench
asyncio.run(Bench(True, "asyncio").timed(lambda: asyncio.sleep(0, 8), expect=7)())
"""
    assert "WrongResult: expected 7, got 8" in python("-c", script, cwd=ROOT).stderr


def test_an_unknown_benchmark_is_refused():
    assert "no benchmark matches 'nonsense'" in benchmarks("nonsense").stderr


def test_runs_merge_into_the_marked_part_of_a_page(tmp_path):
    rate = {"name": "rate", "ours": 90, "peers": {"slow": 10, "fast": 30}, "unit": "/s", "target": 4}
    wait = {"name": "a|b", "ours": 1, "peers": {"slow": 9, "fast": 3}, "target": 2}
    cost = {"name": "cost", "ours": 3, "peers": {"no-op": 1}, "at_most": 2}
    runs = [
        saved_run(tmp_path / "old.json", "calls.one", {**rate, "name": "stale"}),
        saved_run(tmp_path / "other.json", "maps.two", wait, cost),
        saved_run(tmp_path / "new.json", "calls.one", rate),
    ]
    page = tmp_path / "page.md"
    page.write_text("before\n<!-- benchmarks:start -->\nstale\n<!-- benchmarks:end -->\nafter\n")
    done = benchmarks("--load", *runs, "--markdown", page, "--strict")
    assert done.returncode == 1
    assert "1 met, 2 missed" in done.stdout
    lines = page.read_text().splitlines()
    assert (lines[0], lines[-1]) == ("before", "after")
    assert "stale" not in page.read_text()
    assert [line for line in lines if line.startswith("|")][2:] == [
        "| rate | 90/s | 30/s (fast) | 3x | ≥ 4x | MISSED |",
        r"| a\|b | 1 s | 3 s (fast) | 3x | ≥ 2x | met |",
        "| cost | 3 s | 1 s (no-op) | 3x | ≤ 2x | MISSED |",
    ]


@needs_matplotlib
def test_the_chart_shows_the_headline_rows_alone(tmp_path):
    row = {"ours": 1, "peers": {"a peer": 5}}
    run = saved_run(
        tmp_path / "run.json", "calls.one", {"name": "shown", "headline": True, **row}, {"name": "left out", **row}
    )
    assert benchmarks("--load", run, "--chart", tmp_path / "chart.svg").returncode == 0
    picture = (tmp_path / "chart.svg").read_text()
    assert "shown" in picture
    assert "5x  a peer" in picture
    assert "left out" not in picture


def test_a_coroutine_behind_a_plain_wrapper_is_awaited(tmp_path):
    source = """
        import asyncio, threading, warnings
        from aiopool.bench import compare

        async def work():
            pass

        if __name__ == "__main__":
            warnings.simplefilter("ignore", DeprecationWarning)  # The stdlib's pool forks.
            comparison = asyncio.run(compare(lambda: work(), workers=[1], seconds=0.1))
            print(comparison.recommended.code.split()[0], threading.active_count())
    """
    assert run_script(tmp_path, source) == "await 1\n"
