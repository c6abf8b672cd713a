"""Workers run the caller's code."""

import asyncio
import importlib
import os
import sys
from pathlib import Path

import pytest

import aiopool

from .scripts import check_script

SOURCE = "def version(*_): return {!r}\n"


@pytest.fixture(autouse=True)
def _no_bytecode(monkeypatch):
    """Python itself would mistake two edits of one size within a second."""
    monkeypatch.setattr(sys, "dont_write_bytecode", True)


def edit(module, version):
    Path(module.__file__).write_text(SOURCE.format(version))


async def on_each(pool, fn):
    return await asyncio.gather(*(pool.schedule(fn, hint=(worker, worker + 1)) for worker in range(2)))


async def crash(pool):
    with pytest.raises(aiopool.WorkerDied):
        await pool.schedule(os._exit, 1)
    await pool.start()


@pytest.mark.parametrize("preload", [False, True])
async def test_after_a_reload_the_next_job_runs_the_new_code(make_pool, make_module, preload):
    module = make_module(SOURCE.format(0))
    user = make_module(f"import {module.__name__} as inner\ndef job(*_): return inner.version()")
    pool = await make_pool("process", preload=[user.__name__] * preload)
    async with await pool.register(user.job) as handle:
        for version in range(1, 4):
            old = module.version
            edit(module, version)
            importlib.reload(module)
            assert await on_each(pool, user.job) == await pool.map(module.version, "ab") == [version] * 2
            assert await handle() == version
            assert await pool.schedule(old) == version - 1


async def test_a_module_that_is_imported_afresh_counts_as_reloaded(processes, make_module):
    module = make_module(SOURCE.format("old"))
    await on_each(processes, module.version)
    edit(module, "new")
    del sys.modules[module.__name__]
    assert await on_each(processes, importlib.import_module(module.__name__).version) == ["new"] * 2


async def test_a_reload_spares_the_workers_and_calls_that_have_not_used_the_module(processes, make_module):
    module = make_module(SOURCE.format("old"))
    before = {*await on_each(processes, os.getpid)}
    async for pid in processes.map(lambda _: os.getpid(), range(20), prefetch=1):
        importlib.reload(module)
        assert pid in before
    assert processes.stats().restarts == 0


async def test_an_edit_without_a_reload_reaches_no_worker(processes, make_module):
    module = make_module(SOURCE.format("old"))
    await processes.schedule(abs, 1)
    edit(module, "new")
    await crash(processes)
    assert await on_each(processes, module.version) == ["old"] * 2


async def test_a_reload_that_fails_leaves_the_old_code(processes, make_module):
    module = make_module(SOURCE.format("old"))
    await on_each(processes, module.version)
    Path(module.__file__).write_text("def (")
    with pytest.raises(SyntaxError):
        importlib.reload(module)
    assert await on_each(processes, module.version) == ["old"] * 2


async def test_a_file_that_changed_before_the_pool_saw_it_is_refused(processes, make_module):
    module = make_module(SOURCE.format("old"))
    edit(module, "new")
    with pytest.raises(aiopool.SerializationError, match=r"has changed since the caller imported.*importlib\.reload"):
        await processes.schedule(module.version)
    importlib.reload(module)
    assert await processes.schedule(module.version) == "new"


async def test_one_call_never_runs_two_versions(processes, make_module):
    module = make_module(SOURCE.format("old"))
    with pytest.raises(aiopool.SerializationError, match="was reloaded during the call"):
        async with processes.map(module.version, range(100), prefetch=2) as results:
            async for result in results:
                assert result == "old"
                edit(module, "new")
                importlib.reload(module)
    assert await processes.schedule(module.version) == "new"


def test_an_installed_package_that_was_replaced_is_refused(tmp_path):
    (tmp_path / "site-packages").mkdir()
    (tmp_path / "site-packages/library.py").write_text(SOURCE.format(1))
    check_script(
        tmp_path,
        """
        sys.path.append(os.path.abspath("site-packages"))
        import library

        async def main():
            await pool.start()
            with open(library.__file__, "a") as file:
                file.write("version = None")
            [error] = await asyncio.gather(pool.schedule(library.version), return_exceptions=True)
            assert "has changed since the caller imported library" in str(error), error
        """,
    )


def test_autoreload_reaches_the_workers(tmp_path, monkeypatch):
    pytest.importorskip("IPython")
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path))
    (tmp_path / "lib.py").write_text(SOURCE.format(0) + "def job(): return version()")
    check_script(
        tmp_path,
        """
        import pathlib, time
        from IPython.core.interactiveshell import InteractiveShell
        from traitlets.config import Config

        shell = InteractiveShell.instance(config=Config({"HistoryManager": {"enabled": False}}))
        shell.user_ns.update(aiopool=aiopool, pool=pool)
        shell.run_cell("%load_ext autoreload\\n%autoreload 2\\nimport lib").raise_error()
        file = pathlib.Path("lib.py")
        for version in range(3):
            shell.run_cell("both = lib.job(), aiopool.run(pool.schedule(lib.job))").raise_error()
            assert shell.user_ns["both"] == (version, version), shell.user_ns["both"]
            file.write_text(file.read_text().replace(str(version), str(version + 1)))
            os.utime(file, (time.time() + 2 * version + 2,) * 2)

        async def main(): pass
        """,
    )


async def test_an_edit_before_the_pool_saw_the_module_is_undone_by_its_bytecode(processes, make_module, monkeypatch):
    monkeypatch.setattr(sys, "dont_write_bytecode", False)
    module = make_module("LIMIT = 1\ndef limit(): return LIMIT")
    Path(module.__file__).write_text("LIMIT = 22\ndef limit(): return LIMIT")
    assert await processes.schedule(module.limit) == 1


async def test_a_reload_on_another_thread_is_noticed_when_it_ends(processes, make_module, gate):
    module = make_module(SOURCE.format("old"))
    await on_each(processes, module.version)
    module.gate = gate
    Path(module.__file__).write_text("'gate' in globals() and gate.hold()\n" + SOURCE.format("new"))
    reloading = asyncio.create_task(asyncio.to_thread(importlib.reload, module))
    await gate.entered()
    assert await on_each(processes, module.version) == ["old"] * 2
    gate.open()
    await reloading
    assert await on_each(processes, module.version) == ["new"] * 2


async def test_a_job_that_loads_a_module_anew_reads_the_file(processes, make_module, monkeypatch):
    module = make_module(SOURCE.format(1))
    name = module.__name__
    await processes.schedule(module.version)
    edit(module, 2)
    assert await processes.schedule(lambda: importlib.reload(importlib.import_module(name)).version()) == 2
    edit(module, 3)
    with monkeypatch.context() as patch:
        patch.delitem(sys.modules, name)
        assert await on_each(processes, lambda: importlib.import_module(name).version()) == [3, 3]


async def test_an_edit_in_the_middle_of_a_workers_import_is_not_read(make_pool, make_module):
    module = make_module(SOURCE.format("old"))
    name, file = module.__name__, module.__file__

    def edit_after_the_first_read():
        def watch(frame, event, result):
            if event == "return" and result == SOURCE.format("old").encode():
                sys.setprofile(None)
                Path(file).write_text(SOURCE.format("new"))

        sys.setprofile(watch)
        return importlib.import_module(name).version()

    pool = await make_pool("process", 1)
    assert await pool.schedule(edit_after_the_first_read) == "old"
    assert "new" in Path(file).read_text()
