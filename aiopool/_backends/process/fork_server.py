"""The pool's end of its fork server."""

from __future__ import annotations

import marshal
import os
import signal
import socket
import subprocess
import sys
from pathlib import PurePath

from ... import _platform
from ..._env import code_versions
from ..._imports import late
from ..._options import Config
from ..._worker import protocol
from ..._worker.signals import LEFT_TO_OWNER

_SPIN = 100e-6
_THREAD_CAPS = ("OMP", "OPENBLAS", "MKL", "BLIS", "NUMEXPR", "NUMBA")
_BOOTSTRAP = (
    "import gc, os, sys; gc.disable(); sys.path[:] = os.environ['AIOPOOL_SERVER_PATH'].split(os.pathsep); "
    "from aiopool._worker.fork_server import main; main()"
)


def _stream(fd: int) -> int | None:
    """Return what the server gets as a standard stream. A daemon may have closed ours, and reused its number."""
    try:
        return None if os.get_inheritable(fd) else subprocess.DEVNULL
    except OSError:
        return subprocess.DEVNULL


class ForkServer:
    """Make it on the supervisor's thread: the server ends with the thread that started it."""

    def __init__(self, config: Config) -> None:
        cap = str(config["max_intra_op_parallelism"])
        overrides = {f"{library}_NUM_THREADS": cap for library in _THREAD_CAPS} | {"VECLIB_MAXIMUM_THREADS": cap}
        code_versions.refresh()
        self.code_version, modules = code_versions.since(0)
        settings = protocol.Settings(
            config["name"],
            list(config["preload"]),
            sorted(config["cpus"]) if config["cpus"] else None,
            config["nice"],
            0.0 if config["low_latency"] is False else _SPIN,
            config["stack_size"],
            config["max_worker_memory"],
            overrides,
            [*map(str, sys.argv)],
            os.getpid(),
            not sys.dont_write_bytecode,
            modules,
        )
        home = str(PurePath(__file__).parents[3])  # In case we were found through a path since removed.
        environment = {
            **os.environ,
            **overrides,
            "AIOPOOL_SERVER_PATH": os.pathsep.join([*map(str, sys.path), home]),
        }
        flags = [flag for flag in subprocess._args_from_interpreter_flags() if flag != "-i"]  # type: ignore[attr-defined]
        self.dead = self.forked = False
        self.unanswered = 0  # Requests to fork.
        self.proven = False  # One of its workers has come up, and so has said what `preload` imports.
        self.channel, theirs = map(_platform.private, socket.socketpair())
        self.fd = self.channel.fileno()
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, LEFT_TO_OWNER)  # Until the server has its handlers.
        try:
            # The settings may be too long for a command line. And Popen waits for a pipe to close, which a child
            # that another thread forked meanwhile would hold open.
            with late, theirs, open(_platform.anonymous_file(0), "wb") as file:
                marshal.dump(tuple(settings), file)
                file.flush()
                fds = theirs.fileno(), file.fileno()
                self.process = subprocess.Popen(
                    [sys.executable, *flags, "-c", _BOOTSTRAP, *map(str, fds), config["name"]],
                    stdin=subprocess.DEVNULL,
                    stdout=_stream(1),
                    stderr=_stream(2),
                    pass_fds=fds,
                    env=environment,
                    process_group=0,
                )
        except BaseException:
            self.channel.close()
            raise
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        _platform.private(self)

    def fork(self, number: int, index: int, fds: list[int]) -> None:
        used = sum(1 << bit for bit, name in enumerate(protocol.INHERITED) if name in sys.modules)
        try:
            protocol.send(self.channel, protocol.FORK, number, index, used, fds)
        except ConnectionError:  # We are about to read that it has died, and will then give up on this worker.
            pass
        self.unanswered += 1

    def resume(self) -> None:
        """Undo a SIGSTOP. Only the server can fork a worker, or say how one has ended."""
        if not self.dead:
            self.process.send_signal(signal.SIGCONT)

    def close(self) -> None:
        """Disown the server, in a forked copy of its owner."""
        self.process.returncode = 0

    def end(self, patience: float) -> int:
        """Have the server end its descendants and itself. Returns its exit code."""
        self.dead = True
        try:
            self.channel.shutdown(socket.SHUT_WR)
            self.channel.settimeout(patience)
            while self.channel.recv(4096):  # Its end of the socket closes as it exits.
                pass
        except OSError:
            pass
        self.channel.close()
        self.process.kill()
        return self.process.wait()
