"""Has the caller's resource tracker look after a job's ``SharedMemory``, as it would for a child of its own.

A tracker that a worker started would unlink every block that the worker had opened, as soon as the worker ended.
"""

from __future__ import annotations

import functools
import marshal
from collections.abc import Callable
from typing import Any

from . import protocol
from .channel import Channel

MODULE = "multiprocessing.resource_tracker"


def forward(channel: Channel, module: Any) -> None:
    for action in "register", "unregister":
        setattr(module, action, functools.partial(_tell, channel, action, getattr(module, action)))


def _tell(channel: Channel, action: str, here: Callable[[str, str], None], name: str, rtype: str) -> None:
    if rtype != "shared_memory":
        here(name, rtype)
    elif not channel.results.closed:  # A forked child of the job's has no way to the caller.
        channel.tell(protocol.TRACK, marshal.dumps((action, name, rtype)))
