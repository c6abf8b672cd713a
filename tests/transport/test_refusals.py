"""What cannot work as a copy is refused by name, and what is made to cross processes works."""

import asyncio
import concurrent.futures
import contextlib
import copyreg
import io
import multiprocessing
import os
import queue
import socket
import tempfile
import threading
import types

import anyio
import pytest

import aiopool

from ..support import identity
from .scripts import check_script


def _pipe_file(stack, folder):
    read, write = os.pipe()
    stack.callback(os.close, write)
    return stack.enter_context(open(read))


def _upload(stack, folder):
    return pytest.importorskip("starlette.datastructures").UploadFile(io.BytesIO(b"x"))


def _opened(mode):
    return lambda stack, folder: stack.enter_context(open(folder / "file", mode))


REFUSED = {
    "Connection": lambda stack, folder: [*map(stack.enter_context, multiprocessing.Pipe())][0],  # noqa: RUF015
    "socket": lambda stack, folder: stack.enter_context(socket.socket()),
    "TextIOWrapper.*writing": _opened("w"),
    "TextIOWrapper.*open for writing": _opened("w+"),
    "BufferedWriter": _opened("ab"),
    "TextIOWrapper.*descriptor": _pipe_file,
    "SpooledTemporaryFile": lambda stack, folder: stack.enter_context(tempfile.SpooledTemporaryFile(1000)),  # noqa: SIM115
    "TemporaryFile": lambda stack, folder: stack.enter_context(tempfile.NamedTemporaryFile()),  # noqa: SIM115
    "lock": lambda *_: threading.Lock(),
    "threading.Event": lambda *_: threading.Event(),
    "queue.Queue": lambda *_: queue.Queue(),
    "asyncio.*Queue": lambda *_: asyncio.Queue(),
    "asyncio.*Event": lambda *_: asyncio.Event(),
    "asyncio.*Semaphore": lambda *_: asyncio.Semaphore(),
    "asyncio.*Future": lambda *_: asyncio.get_running_loop().create_future(),
    "concurrent.*Future": lambda *_: concurrent.futures.Future(),
    "anyio.*Event": lambda *_: anyio.Event(),
    "UploadFile": _upload,
    "Request": lambda *_: pytest.importorskip("starlette.requests").Request({"type": "http"}),
}


@pytest.mark.parametrize("name", REFUSED)
async def test_what_reaches_back_into_the_caller_is_refused_at_any_depth(processes, tmp_path, name):
    with contextlib.ExitStack() as stack:
        deep = {"a": [types.SimpleNamespace(it=REFUSED[name](stack, tmp_path))]}
        for call in (
            processes.schedule(len, deep),
            processes.map(lambda _: len(deep), range(3)),
            processes.register(len, deep),
        ):
            with pytest.raises(aiopool.SerializationError, match=name):
                await call


async def test_it_is_refused_as_a_result_too(processes):
    with pytest.raises(aiopool.SerializationError, match=r"Connection cannot go to another process"):
        await processes.schedule(multiprocessing.Pipe)


async def test_files_that_are_data_travel(processes, tmp_path):
    (tmp_path / "text").write_text("one\ntwo\n")
    with open(tmp_path / "text") as text:
        files = text, io.StringIO("three"), io.BytesIO(b"four")
        assert await processes.map(lambda file: file.read(), files) == ["one\ntwo\n", "three", b"four"]


class Renewed(asyncio.Queue):
    def __reduce__(self):
        return Renewed, ()


class Busy(Exception):
    def __init__(self, count):
        super().__init__(count)
        self.lock = threading.Lock()


copyreg.pickle(Busy, lambda error: (Busy, error.args))


def raise_busy():
    raise Busy(3)


async def test_users_own_reducers_come_first(processes, monkeypatch):
    assert type(await processes.schedule(identity, Renewed())) is Renewed
    with pytest.raises(Busy, match="3"):
        await processes.schedule(raise_busy)
    with pytest.raises(aiopool.SerializationError):
        await processes.schedule(identity, asyncio.Event())
    monkeypatch.setitem(copyreg.dispatch_table, asyncio.Event, lambda event: (bool, (event.is_set(),)))
    assert await processes.schedule(identity, asyncio.Event()) is False


def test_manager_proxies_work(tmp_path):
    check_script(
        tmp_path,
        """
        import multiprocessing

        def report(index, queue, table, lock):
            with lock:
                table["inner"].append(index)
            queue.put(index)
            return table

        async def main():
            with manager:
                queue, table, lock = manager.Queue(), manager.dict(inner=manager.list()), manager.Lock()
                tables = await pool.map(functools.partial(report, queue=queue, table=table, lock=lock), range(3))
                assert [queue.get() for _ in tables] == list(tables[0]["inner"]) == [0, 1, 2]

        manager = multiprocessing.get_context("fork").Manager()
        """,
    )


def test_shared_memory_stays_its_owners(tmp_path):
    check_script(
        tmp_path,
        """
        from multiprocessing.shared_memory import SharedMemory
        import psutil

        def write(block):
            block.buf[0] = 7
            made = SharedMemory(create=True, size=16)
            made.buf[0] = 8
            return made.name, psutil.Process().children()

        async def main():
            block = SharedMemory(create=True, size=16)
            async with pool:
                name, trackers = await pool.schedule(write, block)
            assert not trackers
            for again, value in (SharedMemory(block.name), 7), (SharedMemory(name), 8):
                assert again.buf[0] == value
                again.unlink()
        """,
    )
