import asyncio
import gc
import os
import signal
import tempfile
import threading
import time

import psutil
import pytest
import uvloop
from hypothesis import settings

import aiopool
from aiopool._shm import heap

from .support import PATIENCE, Gate

# A shell starts a background job with SIGINT ignored, and the programs that we interrupt would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)
settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=60)
settings.load_profile("seeded")


def _eager_loop():
    loop = asyncio.new_event_loop()
    loop.set_task_factory(asyncio.eager_task_factory)
    return loop


LOOPS = {"asyncio": asyncio.new_event_loop, "uvloop": uvloop.new_event_loop, "eager": _eager_loop}


def pytest_addoption(parser):
    parser.addoption("--loops", default="asyncio,uvloop", help="asyncio, uvloop or, from Python 3.12 on, eager")


def pytest_asyncio_loop_factories(config, item):
    return {name: LOOPS[name] for name in config.getoption("loops").split(",")}


def _resources():
    """Everything that a pool could leave behind."""
    found = {f"process {child.pid}" for child in psutil.Process().children(recursive=True)}
    found |= {f"thread {thread.name}" for thread in threading.enumerate()}
    for fd in os.listdir("/proc/self/fd"):
        try:
            found.add(f"descriptor {fd} of {os.readlink(f'/proc/self/fd/{fd}')}")
        except FileNotFoundError:  # The one that listed the folder.
            pass
    with open("/proc/self/maps") as maps:
        found |= {f"segment {line.split()[0]}" for line in maps if "memfd:aiopool" in line}
    return found


@pytest.fixture(scope="session", autouse=True)
def _warm_libuv():
    """libuv keeps a pipe from its first loop on, which is no test's leak."""
    uvloop.run(asyncio.sleep(0))
    gc.freeze()


@pytest.fixture(autouse=True)
def _nothing_left(request):
    before = _resources()
    yield
    if request.node.get_closest_marker("leaves_resources") or getattr(request.node, "has_failed", False):
        return
    deadline = time.monotonic() + PATIENCE / 3
    while (left := _resources() - before) and time.monotonic() < deadline:
        gc.collect()
        heap.local.trim(0)  # What its trim thread would do within seconds.
        time.sleep(0.005)
    assert not left


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    item.has_failed = getattr(item, "has_failed", False) or report.failed  # Its traceback keeps its arrays alive.
    return report


@pytest.fixture(params=["thread", "process"])
def backend(request):
    return request.param


@pytest.fixture
def make_gate(tmp_path):
    gates = []

    def make():
        gates.append(Gate(tempfile.mkdtemp(dir=tmp_path)))
        return gates[-1]

    make.gates = gates
    yield make
    for gate in gates:
        gate.open()


@pytest.fixture
def gate(make_gate):
    return make_gate()


@pytest.fixture
async def make_pool(make_gate):
    """``await make_pool(backend, size, **options)`` gives a started pool of that one kind, closed after the test."""
    pools = []

    async def make(backend, size=2, **options):
        pools.append(
            aiopool.Pool(backend=backend, **{"threads" if backend == "thread" else "processes": size}, **options)
        )
        await pools[-1].start()
        return pools[-1]

    yield make
    for gate in make_gate.gates:
        gate.open()
    for pool in pools:
        await pool.aclose(cancel=True)


@pytest.fixture
async def pool(make_pool, backend):
    """Two workers, of each backend in turn."""
    return await make_pool(backend)


@pytest.fixture
async def processes(make_pool):
    return await make_pool("process")
