import subprocess
import sys
from pathlib import Path

import pytest

SCRIPT = Path(__file__).parents[2] / "examples" / "benchmarks" / "chaos.py"
FAULTS = {"kills", "forks", "stops", "closes"}

SETUP = """
import asyncio, os, runpy, sys, numpy as np, psutil, aiopool
from aiopool import Pool
submit, schedule, start, aclose, fork = Pool.submit, Pool.schedule, Pool.start, Pool.aclose, os.fork
"""
# Each breaks the pool in one way. Beside it are the faults that show it, and what the script must then say.
SABOTAGES = {
    "repeats": (
        "Pool.submit = lambda pool, *call, **options: (submit(pool, *call), submit(pool, *call))[1]",
        set(),
        ["ran twice"],
    ),
    "leaks": ("Pool.start = lambda pool: ([os.dup(0) for _ in range(4)], start(pool))[1]", set(), ["grew by"]),
    "corrupts": (
        """
returned = []
async def corrupting(pool, *call, **options):
    if not isinstance(call[-1], np.ndarray):
        return await schedule(pool, *call, **options)
    if len(returned) == 2:
        returned.append(np.zeros(1))
        call[-1][-1] = 0
    returned.append(result := await schedule(pool, *call, **options))
    result[-1] = call[-1][-1] = 0
    return result
Pool.schedule = Pool.submit = corrupting
""",
        {"forks"},
        ["returned a wrong array", "wrong array in its argument", "arrived changed", "changed while it was kept"],
    ),
    "corrupts a map": (
        """
async def reversing(pool, *call, map=Pool.map, **options):
    return [result[::-1] if np.ndim(result) else result for result in await map(pool, *call, **options)]
Pool.map = reversing
sys.argv += "--jobs", "600"
""",
        set(),
        [") returned a wrong array"],
    ),
    "never closes": ("Pool.aclose = lambda pool, **options: asyncio.Event().wait()", {"closes"}, ["did not end"]),
    "reuses what a child holds": (
        """
def reusing():
    if pid := fork():
        sys._getframe(1).f_locals["arrays"][-1][-1] = 0
    return pid
os.fork = reusing
""",
        {"forks"},
        ["saw an inherited array change"],
    ),
    "crashes a child": ("os.fork = lambda: fork() or os._exit(9)", {"forks"}, ["ended with 9"]),
    "waits for stopped processes": (
        """
async def continued():
    while any(child.status() == "stopped" for child in psutil.Process().children(recursive=True)):
        await asyncio.sleep(0.01)
def waiting(method):
    async def wait(*call, **options):
        await asyncio.sleep(0.1 * (abs in call or "cancel" in options))
        await continued()
        return await method(*call, **options)
    return wait
Pool.schedule, Pool.aclose = waiting(schedule), waiting(aclose)
""",
        {"stops"},
        ["on a stopped worker did not end", "with a stopped fork server did not end"],
    ),
    "drops accepted jobs, and does not close": (
        """
async def dropped():
    raise aiopool.PoolClosed
Pool.submit, Pool.aclose = lambda *call, **options: dropped(), lambda pool, **options: asyncio.sleep(0)
""",
        {"closes"},
        ["no fault of its own: PoolClosed", "left processes"],
    ),
}


def run(*command):
    return subprocess.run([sys.executable, *command], capture_output=True, text=True, timeout=110, check=False)


def test_a_short_seeded_run():
    done = run(SCRIPT, "--jobs", "5000", "--seed", "1")
    assert (done.returncode, done.stderr) == (0, ""), done.stdout


@pytest.mark.parametrize("name", SABOTAGES)
def test_it_notices_a_broken_pool(name):
    sabotage, faults, complaints = SABOTAGES[name]
    program = f"{SETUP}\n{sabotage}\nrunpy.run_path({str(SCRIPT)!r}, run_name='__main__')"
    done = run("-c", program, "--jobs", "10", "--workers", "1", "--patience", "0.05", "--without", *FAULTS - faults)
    assert done.returncode == 1
    assert [complaint for complaint in complaints if complaint not in done.stdout] == [], done.stdout + done.stderr
