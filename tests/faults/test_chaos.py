import subprocess
import sys
from pathlib import Path

import pytest

SCRIPT = Path(__file__).parents[2] / "examples" / "benchmarks" / "chaos.py"


def run(*command):
    return subprocess.run([sys.executable, *command], capture_output=True, text=True, timeout=110, check=False)


def test_a_short_seeded_run():
    done = run(SCRIPT, "--jobs", "5000", "--seed", "1")
    assert (done.returncode, done.stderr) == (0, ""), done.stdout


@pytest.mark.parametrize(
    ("sabotage", "complaint"),
    [
        ("Pool.submit = lambda pool, *call, **options: (submit(pool, *call), submit(pool, *call))[1]", "ran twice"),
        ("Pool.start = lambda pool: ([os.dup(0) for _ in range(4)], start(pool))[1]", "grew by"),
    ],
)
def test_it_notices_a_broken_pool(sabotage, complaint):
    setup = "import os, runpy; from aiopool import Pool; submit, start = Pool.submit, Pool.start"
    done = run("-c", f"{setup}; {sabotage}; runpy.run_path({str(SCRIPT)!r}, run_name='__main__')", "--jobs", "20")
    assert done.returncode == 1
    assert complaint in done.stdout
