import asyncio
import importlib
import sys
import textwrap
import uuid

import pytest

import aiopool
from aiopool._pickling import modules


@pytest.fixture
def drive():
    """``drive(lambda pool: coroutine)`` runs a call on a process pool from sync code, such as a property test."""
    pool = aiopool.Pool(processes=2, backend="process")
    with asyncio.Runner() as runner:
        yield lambda call: runner.run(call(pool))
        runner.run(pool.aclose())


@pytest.fixture
def make_module(tmp_path, monkeypatch):
    """``make_module(source)`` writes and imports a module that workers can import too."""
    monkeypatch.syspath_prepend(tmp_path)
    names = []

    def make(source):
        names.append(f"made_{uuid.uuid4().hex}")
        (tmp_path / f"{names[-1]}.py").write_text(textwrap.dedent(source))
        importlib.invalidate_caches()
        return importlib.import_module(names[-1])

    yield make
    for name in names:
        vars(sys.modules.pop(name)).clear()
    # What is known about a module's functions is kept for good, as real modules never go.
    modules.forget()
