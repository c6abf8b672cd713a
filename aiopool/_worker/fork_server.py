"""The fork server: a clean, single-threaded process that forks workers, reaps them, and ends them with its owner."""

from __future__ import annotations

import contextlib
import gc
import importlib
import marshal
import os
import select
import signal
import socket
import sys

from .. import _platform
from .._pickling import generators
from .._shm import heap
from . import importlib_bootstrap, protocol, serve, signals, system_jobs  # noqa: F401 (every worker's first job is a system job)
from .forks import ParentOnly
from .protocol import Settings

_OWNER_DIED = getattr(signal, "SIGUSR1", signal.SIGTERM)


def _import(name: str) -> None:
    # If it fails, each worker tries again, and reports the error to the calls that wait for it.
    with contextlib.suppress(BaseException), ParentOnly():
        importlib.import_module(name)


class _ForkServer:
    def __init__(self, channel: socket.socket) -> None:
        self._channel = channel
        self._workers: dict[int, int] = {}  # Worker numbers, by pid.
        self._signals, self._signalled = os.pipe()
        os.set_blocking(self._signalled, False)

    def run(self) -> tuple[int, list[int]] | None:
        """Serve until the owner leaves. In a new worker, returns its index and descriptors."""
        signal.set_wakeup_fd(self._signalled, warn_on_full_buffer=False)
        for signum in signal.SIGCHLD, _OWNER_DIED:
            signal.signal(signum, lambda *_: None)
        _platform.signal_on_parent_death(_OWNER_DIED)
        watch = select.poll()
        watch.register(self._channel, select.POLLIN)
        watch.register(self._signals, select.POLLIN)
        try:
            while True:
                for fd, _ in watch.poll():
                    if fd == self._signals:
                        if _OWNER_DIED in os.read(fd, 4096):
                            return None
                        self._reap()
                    elif (message := protocol.receive(self._channel)) is None:
                        return None
                    elif self._fork(*message):
                        return message[0][2], message[1]
        except ConnectionError:
            return None

    def _fork(self, record: tuple[int, ...], fds: list[int]) -> bool:
        _, number, _, used = record
        for bit, name in enumerate(protocol.INHERITED):
            if used >> bit & 1:
                _import(name)
        gc.freeze()  # A collection in a worker would write to every inherited object, and so copy its page.
        sys.stdout.flush()
        try:
            pid = os.fork()
        except OSError as error:
            protocol.send(self._channel, protocol.FORKED, number, 0, error.errno or 0)
        else:
            if not pid:
                self._become_worker()
                return True
            with contextlib.suppress(OSError):
                os.setpgid(pid, pid)  # The worker does the same. Whoever is first, the group exists from here on.
            self._workers[pid] = number
            protocol.send(self._channel, protocol.FORKED, number, pid)
        for fd in fds:
            os.close(fd)
        return False

    def _become_worker(self) -> None:
        # A group and not a session: Ctrl-C passes it by, yet its nice value still counts against the caller's.
        os.setpgid(0, 0)
        signal.set_wakeup_fd(-1)
        for signum in signal.SIGCHLD, _OWNER_DIED:
            signal.signal(signum, signal.SIG_DFL)
        self._channel.close()
        os.close(self._signals)
        os.close(self._signalled)

    def _reap(self) -> None:
        with contextlib.suppress(ChildProcessError):
            while (ended := os.waitpid(-1, os.WNOHANG))[0]:
                pid, status = ended
                if (number := self._workers.pop(pid, None)) is not None:
                    _platform.kill_group(pid)
                    protocol.send(self._channel, protocol.EXITED, number, os.waitstatus_to_exitcode(status))

    def end_descendants(self) -> None:
        for pid in self._workers:
            _platform.kill_group(pid)
        for pid in self._workers:
            os.waitpid(pid, 0)
        with contextlib.suppress(ChildProcessError):
            while True:  # What left its worker's group has come to us as an orphan, and its own children will.
                if not os.waitpid(-1, os.WNOHANG)[0]:
                    for pid in _platform.child_pids():
                        os.kill(pid, signal.SIGKILL)
                    os.wait()


def main() -> None:
    _platform.signal_on_parent_death(signal.SIGKILL)  # Nothing needs cleaning up yet, and an import may never return.
    _platform.adopt_orphans()
    signal.signal(signal.SIGTTOU, signal.SIG_IGN)  # Our groups are in the terminal's background.
    channel_fd, settings_fd = map(int, sys.argv[1:3])
    with open(settings_fd, "rb") as file:
        file.seek(0)
        settings = Settings(*marshal.load(file))
        if settings.stack_size:
            _platform.limit_stack(settings.stack_size)
    signals.leave_to_owner()  # Only now, as `limit_stack` may start this program again, without the handlers.
    sys.argv[:] = settings.argv
    _platform.tune_thread(f"{settings.name}-fork", settings.cpus, settings.nice)
    if settings.nice is None:
        _platform.give_way_to_wakeups()
    channel = socket.socket(fileno=channel_fd)
    channel.set_inheritable(False)
    heap.sharing = False  # Only the owner may number arenas.
    gc.freeze()  # The collector has been off, as our own imports leave no garbage. The user's may.
    gc.enable()
    sys.dont_write_bytecode = not settings.writes_bytecode
    importlib_bootstrap.learn(settings.modules)
    importlib_bootstrap.install()
    signals.record_changes()
    for name in settings.preload:
        _import(name)
    if settings.preload:
        _platform.stop_openmp_threads()
    reseeders = generators.find_all() if settings.preload else []

    server = _ForkServer(channel)
    if (assignment := server.run()) is None:
        server.end_descendants()
        os._exit(0)
    for reseed in reseeders:
        reseed()
    signals.undo.clear()
    serve.main(assignment[0], settings, assignment[1])
