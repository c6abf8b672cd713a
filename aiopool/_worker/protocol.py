"""What a pool, its fork server and its workers say to each other. docs/architecture.md has the picture."""

from __future__ import annotations

import signal
import socket
import struct
from collections.abc import Sequence
from typing import Any, NamedTuple

# The job pipe carries a LENGTH and then one marshalled batch: (first serial number, news or None, requests).
# The news are the packed `CallerEnv`, and the records of the modules that the caller has loaded since the last.
# A request is (target, arguments, `Extras` or None). The target is an importable function's address, a cached
# callable's token, or None if the function is packed with its arguments. Those are a payload, or a list of numbers.
Request = tuple[str | int | None, Any, tuple[Any, ...] | None]
LENGTH = struct.Struct("<I")

# The result pipe carries frames: a header of (length, kind, start time, end time), then that many bytes.
FRAME = struct.Struct("<IBdd")
VALUE = 0  # A job's result as a bare pickle; empty for None.
OUTCOME = 1  # A marshalled `Outcome`.
HOLDINGS = 2  # Marshalled: slots kept or dropped, between jobs.
LOG = 3  # A pickled log record.
STDOUT, STDERR = 4, 5  # Marshalled text.
WARNING = 6  # Marshalled: see `job_warnings`.
TRACK = 7  # Marshalled: a call for the resource tracker of multiprocessing.
IMPORTED = 8  # Marshalled: the names of modules that the worker has imported.

# The cells of a worker's page of shared doubles.
SERIAL = 0  # Written by the worker: the serial number of the last job that it began.
STARTED = 1  # Written by the worker: when that job began, or infinity between jobs.
STOP = 2  # Written by the pool: the serial number of a job that should stop.
WANTED = 3  # Written by the pool: other work is waiting, so a runner should yield.
ITEM = 4  # Written by the worker: the position in its chunk of the last item that began, or -1.
ANSWERED = 5  # Written by the worker: the serial number of the last job whose outcome is in the pipe.
PAGE_BYTES = 48

# Sockets carry records of four integers, some with descriptors. The first integer is one of these.
RECORD = struct.Struct("<4q")
FORK = 0  # To the fork server: worker number, worker index, a mask over INHERITED; the worker's descriptors.
FORKED = 1  # From the fork server: worker number, pid or 0, errno.
EXITED = 2  # From the fork server: worker number, exit code.
ARENA = 3  # To a worker: number, slot size, slot count; its descriptor.
RETIRED = 4  # To a worker: the number of an arena that is gone.
ALLOCATE = 5  # From a worker: bytes, whether shared, whether zeroed.
GRANTED = 6  # To a worker: key or 0, whether warm, errno.
NUDGE = 7  # From a worker: there is something in the result pipe.

# Slow imports that many programs never need. The fork server makes each before a fork, once its owner has.
INHERITED = "numpy", "cloudpickle"

OVER_MEMORY = "it is over max_worker_memory"  # One of the reasons in an `Outcome`.
INTERRUPT = getattr(signal, "SIGUSR2", signal.SIGTERM)
IMPORT_ALLOWANCE = 30.0  # Seconds that a worker may spend importing a job's module before its timeout starts.


class Extras(NamedTuple):
    """What only some requests have. Like `Outcome`, it is marshalled as a plain tuple."""

    cached: Any  # The payload of the cached callable, if the worker may lack it.
    keep: bool  # Whether to keep that for later jobs.
    spares: Any  # The key and size of each slot that is lent for the result.
    settings: Any  # The payload of the call's settings and context variables.


class Outcome(NamedTuple):
    succeeded: bool
    payload: Any
    holdings: list[tuple[int, bool]]  # The slots that the worker has kept or dropped.
    sizes: list[int]  # Of the slots that the result took.
    replace: str  # Why the worker asks to be replaced, if it does.
    item: float  # The ITEM cell.


class Settings(NamedTuple):
    """What every worker of a pool is told once, through the fork server."""

    name: str
    preload: list[str]
    cpus: list[int] | None
    nice: int | None
    spin: float
    stack_size: int | None
    max_memory: int | None
    overrides: dict[str, str]  # Environment variables that cap thread pools.
    argv: list[str]
    owner: int  # Its pid.
    writes_bytecode: bool
    modules: list[tuple[Any, ...]]  # The records of `code_versions`.


def send(channel: socket.socket, kind: int, a: int = 0, b: int = 0, c: int = 0, fds: Sequence[int] = ()) -> None:
    rights = [(socket.SOL_SOCKET, socket.SCM_RIGHTS, struct.pack(f"{len(fds)}i", *fds))] if fds else []
    channel.sendmsg([RECORD.pack(kind, a, b, c)], rights, socket.MSG_NOSIGNAL)  # The caller may die of SIGPIPE.


def receive(channel: socket.socket) -> tuple[tuple[int, ...], list[int]] | None:
    """Return the next record and its descriptors, or ``None`` once the peer is gone."""
    try:
        data, fds, _, _ = socket.recv_fds(channel, RECORD.size, 8)
    except ConnectionError:
        return None
    return (RECORD.unpack(data), fds) if data else None
