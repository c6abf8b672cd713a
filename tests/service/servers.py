"""Runs a real server on loopback, and checks that it leaves nothing behind."""

import asyncio
import contextlib
import os
import re
import signal
import sys
from pathlib import Path

import psutil
import pytest

from ..support import PATIENCE, until

ROOT = Path(__file__).resolve().parents[2]
one_loop = pytest.mark.asyncio(loop_factories=["asyncio"])  # For tests whose own loop only plays the client.


class Server:
    def __init__(self, process, log_path):
        self.process, self._log_path = process, log_path
        self._family = set()

    @property
    def log(self):
        return self._log_path.read_text()

    async def logged(self, pattern, count=1):
        """Wait until the log matches that many times, and return the first match."""

        def matches():
            found = re.findall(pattern, self.log)
            assert len(found) >= count or self.process.poll() is None, self.log
            return found[:1] if len(found) >= count else None

        return (await until(matches))[0]

    def note_family(self):
        """Remember the server's descendants, as an orphan cannot be traced back to it."""
        with contextlib.suppress(psutil.NoSuchProcess):
            self._family.update(self.process.children(recursive=True))

    def survivors(self):
        return [process for process in self._family if is_alive(process.pid) and process.is_running()]

    async def stop(self, signum=signal.SIGTERM):
        """Signal the server, and return its exit status once it and all its descendants have ended."""
        self.note_family()
        self.process.send_signal(signum)
        return await self.ended()

    async def ended(self):
        await until(lambda: self.process.poll() is not None and not self.survivors())
        return self.process.returncode

    def kill(self):
        self.note_family()
        for process in self.process, *self.survivors():
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        self.process.wait()


def is_alive(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def uvicorn(app, *flags):
    pytest.importorskip("uvicorn")
    return "uvicorn", app, "--host", "127.0.0.1", "--port", "0", "--no-access-log", *flags


@contextlib.asynccontextmanager
async def serving(folder, command, *, starts=1, **environment):
    """Yield a `Server` with a ``client``. Unless the test has ended it, it must then end cleanly on SIGTERM."""
    httpx = pytest.importorskip("httpx")
    pytest.importorskip("fastapi")
    (temporary := folder / "tmp").mkdir()
    environment = {**os.environ, "AIOPOOL_PROCESSES": "2", "TMPDIR": str(temporary), **environment}
    with (folder / "server.log").open("w") as log:
        options = {"cwd": ROOT, "env": environment, "stdout": log, "stderr": log, "start_new_session": True}
        server = Server(psutil.Popen([sys.executable, "-m", *command], **options), Path(log.name))
    try:
        await server.logged("Application startup complete", starts)
        server.port = int(await server.logged(r"http://127\.0\.0\.1:([1-9]\d*)"))
        limits = httpx.Limits(max_keepalive_connections=0)  # So that requests spread over a server's workers.
        options = {"timeout": PATIENCE, "limits": limits, "trust_env": False, "verify": False}
        async with httpx.AsyncClient(base_url=f"http://127.0.0.1:{server.port}", **options) as server.client:
            yield server
        if server.process.poll() is None:
            assert await server.stop() in (0, -signal.SIGTERM)  # uvicorn raises the signal again once it is done.
            assert "Application shutdown complete" in server.log
            assert not re.search("Traceback|ERROR|Warning", server.log), server.log
        assert not list(temporary.iterdir())
    finally:
        server.kill()


@contextlib.asynccontextmanager
async def leaving(server, path, body=b""):
    """Send a POST, and hang up at the end of the block."""
    _, writer = await asyncio.open_connection("127.0.0.1", server.port)
    writer.write(f"POST {path} HTTP/1.1\r\nHost: test\r\nContent-Length: {len(body)}\r\n\r\n".encode() + body)
    try:
        yield
    finally:
        writer.close()
        await writer.wait_closed()
