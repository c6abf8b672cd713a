"""Lets the proxies of a ``multiprocessing`` manager reach it from a worker."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

from .pack_state import PackState


def reduce_proxy(proxy: Any, packing: PackState) -> Any:
    if packing.remote:  # The key is a secret, and the children of a standard executor have it already.
        return NotImplemented
    rebuild, (make, token, serializer, options) = proxy.__reduce__()
    own_key = None if packing.reply else bytes(sys.modules["multiprocessing"].current_process().authkey)
    return _connect, (own_key, rebuild, (make, token, serializer, options | {"authkey": bytes(proxy._authkey)}))


def _connect(own_key: bytes | None, rebuild: Callable[..., Any], arguments: tuple[Any, ...]) -> Any:
    if own_key is not None:  # As in a child of multiprocessing's. The proxies that a manager hands out use it.
        sys.modules["multiprocessing"].current_process().authkey = own_key
    return rebuild(*arguments)
