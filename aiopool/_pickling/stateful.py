"""Finds the reducers of objects that must be looked at on every call: arrays, generators, proxies and refused ones."""

from __future__ import annotations

import functools
import importlib
import sys
from collections.abc import Callable
from typing import Any

from .._imports import late
from . import generators, refusals
from .pack_state import PackState

# By the module and name of a class that we do not import, or of a base: our module that has its reducer, and its name.
FOREIGN = {
    ("numpy", "ndarray"): ("arrays", "reduce_array"),
    ("numpy", "void"): ("arrays", "reduce_row"),
    ("torch", "Tensor"): ("tensors", "reduce_tensor"),
    ("torch.storage", "TypedStorage"): ("tensors", "reduce_storage"),
    ("torch.storage", "UntypedStorage"): ("tensors", "reduce_storage"),
    ("multiprocessing.managers", "BaseProxy"): ("stateful", "reduce_proxy"),
}


def name_of(cls: type) -> tuple[str, str]:
    return str(cls.__module__), cls.__name__


def reducer_for(cls: type) -> Callable[[Any, PackState], Any] | None:
    for name in map(name_of, cls.__mro__):
        if name in generators.KINDS:
            return functools.partial(generators.reduce_generator, name)
        if name in FOREIGN:
            with late:  # It may import numpy.
                module = importlib.import_module(f"{__package__}.{FOREIGN[name][0]}")
            return getattr(module, FOREIGN[name][1])  # type: ignore[no-any-return]
    return refusals.reducer_for(cls)


def reduce_proxy(proxy: Any, packing: PackState) -> Any:
    """Let the proxy of a ``multiprocessing`` manager reach it from a worker."""
    if packing.remote:  # The key is a secret, and the children of a standard executor have it already.
        return NotImplemented
    rebuild, (make, token, serializer, options) = proxy.__reduce__()
    own_key = None if packing.reply else bytes(sys.modules["multiprocessing"].current_process().authkey)
    return _connect, (own_key, rebuild, (make, token, serializer, options | {"authkey": bytes(proxy._authkey)}))


def _connect(own_key: bytes | None, rebuild: Callable[..., Any], arguments: tuple[Any, ...]) -> Any:
    if own_key is not None:  # As in a child of multiprocessing's. The proxies that a manager hands out use it.
        sys.modules["multiprocessing"].current_process().authkey = own_key
    return rebuild(*arguments)
