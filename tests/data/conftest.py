import multiprocessing
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

import pytest
import uvloop

import aiopool


def pytest_asyncio_loop_factories(config, item):
    """These files are about what workers compute, so one kind of loop will do. The others run on both."""
    if item.path.name in ("test_map_blocks.py", "test_map_faults.py", "test_reduce.py"):
        return {"uvloop": uvloop.new_event_loop}
    return None


@pytest.fixture(scope="package")
def process_executor():
    """Its workers start here, before the leak check looks, and serve every test."""
    context = multiprocessing.get_context("spawn")
    barrier = context.Barrier(2)
    with ProcessPoolExecutor(2, context, barrier.wait) as executor:
        list(executor.map(abs, range(2)))
        yield executor


@pytest.fixture(params=["thread", "process", "thread executor", "process executor"])
def kind(request):
    return request.param


@pytest.fixture
async def pool(kind, make_pool, make_gate, process_executor):
    """Two workers, of each backend and each of the standard library's executors in turn."""
    if not kind.endswith("executor"):
        yield await make_pool(kind)
        return
    with ThreadPoolExecutor(2) as threads:
        pool = aiopool.Pool(executor=threads if kind == "thread executor" else process_executor, backend="executor")
        await pool.start()
        yield pool
        for gate in make_gate.gates:
            gate.open()
        await pool.aclose(cancel=True)
