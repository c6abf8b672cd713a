"""Starts the servers of the service benchmarks, and drives them with wrk. All of it stays on loopback."""

import asyncio
import contextlib
import shutil
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import psutil

from .harness import Skip, require

DEADLINE = 1  # Seconds. The shortest run that wrk can make.


class Report(NamedTuple):
    right: float  # Answers.
    refused: float
    wrong: float
    late: float  # Answers of any kind that took longer than the timeout.
    seconds: float
    p99: float


class Server(NamedTuple):
    process: psutil.Process
    port: int

    async def wrk(self, path, expected, *, connections, seconds, pause=0, most=10**9, timeout=60):
        """Load the server, and check each answer. A connection waits ``pause`` milliseconds before each request."""
        options = "-t1", f"-c{connections}", f"-d{seconds}s", f"--timeout={timeout}s"
        script = "-s", Path(__file__).with_name("service.lua")
        arguments = f"http://127.0.0.1:{self.port}{path}", "--", expected, str(pause), str(most)
        wrk = await asyncio.create_subprocess_exec("wrk", *options, *script, *arguments, stdout=subprocess.PIPE)
        output, _ = await wrk.communicate()
        require(wrk.returncode == 0, f"wrk failed: {output.decode()}")
        report = Report(*map(float, output.splitlines()[-1].split()))
        require(not report.wrong, f"{report.wrong:g} requests for {path} failed or got a wrong answer")
        return report

    async def ask(self, path):
        """Make one request, which waits its turn behind what the server still has to do."""
        reader, writer = await asyncio.open_connection("127.0.0.1", self.port)
        with contextlib.closing(writer):
            writer.write(f"GET {path} HTTP/1.1\r\nHost: localhost\r\n\r\n".encode())
            require((await reader.readline()).startswith(b"HTTP/1.1 200"), f"the request for {path} failed")

    def family(self):
        return [self.process, *self.process.children(recursive=True)]


@contextlib.asynccontextmanager
async def serving(contestant, loop, warm_up):
    """Yield a `Server` whose workers have all served the path ``warm_up``."""
    if shutil.which("wrk") is None:
        raise Skip("needs wrk")
    command = sys.executable, "-m", f"{__package__}.service_app", contestant, loop
    with psutil.Popen(command, stdout=subprocess.PIPE) as process:
        try:
            server = Server(process, int(await asyncio.to_thread(process.stdout.readline)))
            await asyncio.gather(*(server.ask(warm_up) for _ in range(4)))
            yield server
        finally:
            for member in [process, *process.children(recursive=True)]:  # A peer would first work off its backlog.
                with contextlib.suppress(psutil.NoSuchProcess):
                    member.kill()
