import contextlib
import os
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

from ..support import identity


@pytest.fixture
def bystander(make_gate):
    """``async with bystander(pool)``: a job that runs throughout must finish, and the pool must take the next one."""

    @contextlib.asynccontextmanager
    async def watch(pool):
        gate = make_gate()
        job = pool.submit(gate.hold, "unharmed")
        await gate.entered()
        yield
        assert await pool.schedule(identity, "next") == "next"
        gate.open()
        assert await job == "unharmed"
        assert len(gate.pids) == 1

    return watch


@pytest.fixture
def launch(tmp_path):
    """Start a program in a session of its own, with pipes for its streams. It can import ``tests``."""
    with contextlib.ExitStack() as running:

        def start(source):
            script = tmp_path / "script.py"
            script.write_text(textwrap.dedent(source))
            program = subprocess.Popen(
                [sys.executable, "-u", "-W", "error", script],
                cwd=tmp_path,
                env={**os.environ, "PYTHONPATH": str(Path(__file__).parents[2])},
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                text=True,
                start_new_session=True,
            )
            running.enter_context(program)
            running.callback(program.kill)
            return program

        yield start
