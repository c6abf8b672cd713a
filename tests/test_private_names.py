"""The private names of Python and of libraries that aiopool relies on. A release that changes one fails here."""

import asyncio
import collections
import concurrent.futures
import ctypes
import dataclasses
import enum
import functools
import importlib
import importlib.util
import logging
import os
import pkgutil
import platform
import sys
import threading
import warnings

import cloudpickle
import numpy as np
import pytest

from aiopool._api import executor
from aiopool._pickling import arrays, enums, generators, markers, refusals
from aiopool._worker.kinds import ndarrays

from .support import run_script

NAMES = [
    "_frozen_importlib:_find_and_load",
    "_locale:setlocale",
    "asyncio:_enter_task",
    "asyncio:_get_running_loop",
    "asyncio:_leave_task",
    "asyncio:_set_running_loop",
    "cloudpickle.cloudpickle:_lookup_class_or_track",
    "os:_exit",
    "subprocess:_args_from_interpreter_flags",
    "sys:_getframe",
    *(["sys:_is_gil_enabled"] if sys.version_info >= (3, 13) else []),
    *(["warnings:_get_filters"] if sys.version_info >= (3, 14) else []),
    *(f"{module}:{name}" for module, names in markers.SINGLETONS.items() for name in names),
    *(f"{module}:{name}" for module, name in generators.KINDS if not module.startswith("torch")),
]
REFUSED = [
    "_asyncio:Future",
    "_queue:SimpleQueue",
    "_socket:socket",
    "_thread:LockType",
    "_thread:RLock",
    "asyncio.mixins:_LoopBoundMixin",
    "multiprocessing.connection:_ConnectionBase",
    "multiprocessing.heap:BufferWrapper",
    "multiprocessing.sharedctypes:SynchronizedBase",
    "multiprocessing.synchronize:SemLock",
    "tempfile:_TemporaryFileWrapper",
]
# These libraries start threads or take long to load, so each is checked in a process of its own.
LIBRARIES = {
    "torch": """
        assert (torch.Generator.__module__, torch.Generator.__name__) == ("torch._C", "Generator")
        storage = torch.ones(2).untyped_storage()
        typed = torch.TypedStorage(wrap_storage=storage, dtype=torch.float32, _internal=True)
        assert typed._untyped_storage is storage
    """,
    "pandas": """
        frame = pandas.DataFrame({"a": [1.0]}, index=[7])
        assert type(frame._mgr.blocks[0].values) is type(frame.index._data) is numpy.ndarray
        nullable, dates = pandas.array([1, None]), pandas.to_datetime(["2020-01-01"]).array
        assert type(nullable._data) is type(nullable._mask) is type(dates._ndarray) is numpy.ndarray
        assert "_name" in pandas.Series._metadata
    """,
    "xarray": """
        data = numpy.ones(2)
        assert xarray.Variable("x", data)._data is data
    """,
    "astropy": """
        from astropy.utils.masked import Masked
        assert Masked(numpy.ones(1), mask=[True])._mask.tolist() == [True]
    """,
}


@pytest.mark.parametrize("name", NAMES)
def test_the_name_exists(name):
    pkgutil.resolve_name(name)


@pytest.mark.parametrize("name", REFUSED)
def test_the_refused_class_is_still_known_by_its_name(name):
    cls = pkgutil.resolve_name(name)
    assert (cls.__module__.partition(".")[0], cls.__name__) in refusals._REASONS


@pytest.mark.parametrize("library", LIBRARIES)
def test_array_libraries(tmp_path, library):
    if importlib.util.find_spec(library) is None:
        pytest.skip(f"{library} is not installed")
    run_script(tmp_path, f"\n        import numpy, {library}{LIBRARIES[library]}")


def test_locks():
    lock = threading.RLock()
    with lock:
        assert lock._is_owned()
    assert not lock._is_owned()
    assert hasattr(lock, "_at_fork_reinit") == hasattr(os, "fork")


def test_event_loops_and_executors():
    with asyncio.Runner(loop_factory=asyncio.SelectorEventLoop) as runner:
        loop = runner.get_loop()
        assert (loop._default_executor, loop._thread_id) == (None, None)
        loop._thread_id = 1
        assert loop.is_running()
        loop._thread_id = None
    assert concurrent.futures.ThreadPoolExecutor(3)._max_workers == 3


def test_futures():
    future = concurrent.futures.Future()
    ours = executor._FutureJob(None)
    assert vars(future).keys() <= vars(ours).keys()
    assert future._state == ours._state
    future.set_result(7)
    assert (future._state, future._result, future._exception) == ("FINISHED", 7, None)


def test_warning_registry():
    scope = {"__name__": "warns", "warnings": warnings}
    with warnings.catch_warnings(record=True, action="default"):
        exec("warnings.warn('once')", scope)
    assert ("once", UserWarning, 1) in scope["__warningregistry__"]


def test_logging():
    handler, logger = logging.NullHandler(), logging.getLogger("private names")
    assert logging._handlerList[-1]() is handler
    assert logging.root.manager.loggerDict[logger.name] is logger
    logger.isEnabledFor(logging.INFO)
    assert logger._cache
    logging.getLogger("another name").setLevel(logging.NOTSET)
    assert not logger._cache


def test_imports(tmp_path, monkeypatch):
    source = "import importlib\nstate = vars(__spec__).get('_initializing'), __name__ in importlib._RELOADING"
    (tmp_path / "watches_itself.py").write_text(source)
    monkeypatch.syspath_prepend(tmp_path)
    try:
        module = importlib.import_module("watches_itself")
        assert module.state == (True, False)
        assert importlib.reload(module).state[1]
    finally:
        sys.modules.pop("watches_itself", None)


def test_process_settings(monkeypatch):
    monkeypatch.setenv("PRIVATE_NAMES", "1")
    assert os.environ.encodekey("PRIVATE_NAMES") in os.environ._data
    assert isinstance(getattr(warnings, "_get_filters", lambda: warnings.filters)(), list)
    if platform.libc_ver()[0] == "glibc":
        ctypes.c_int.in_dll(ctypes.CDLL(None), "_nl_msg_cat_cntr")


def test_enums():
    class Size(int, enum.Enum):
        BIG = 1

    assert (Size._member_type_, Size._value2member_map_) == (int, {1: Size.BIG})
    assert vars(Size.BIG).keys() <= enums._BOOKKEEPING
    assert {"_new_member_", "_use_args_"} <= vars(Size).keys()


def test_generated_parts_of_classes():
    assert "_abc_impl" in vars(os.PathLike)
    assert dataclasses.make_dataclass("Point", ["x"]).__init__.__code__.co_qualname.startswith("__create_fn__")
    assert collections.namedtuple("Pair", "a b").__new__.__globals__["__name__"].startswith("namedtuple_")
    assert os.PathLike.__flags__ & markers._HEAP_TYPE and not int.__flags__ & markers._HEAP_TYPE
    slot = functools.partial(print)
    slot.__setstate__((abs, (-1,), None, None))
    assert slot() == 1


def test_cloudpickle():
    class Colour(enum.Enum):
        RED = 1

    internals = cloudpickle.cloudpickle
    assert cloudpickle.list_registry_pickle_by_value() == internals._PICKLE_BY_VALUE_MODULES
    with open(os.devnull, "wb") as file:
        _, arguments, (_, _), _, _, _ = cloudpickle.Pickler(file).reducer_override(Colour)
    assert internals._lookup_class_or_track(arguments[5], type("Other", (), {})) is Colour


def test_numpy(tmp_path):
    masked = np.ma.array([1, 2], mask=[True, False], fill_value=9)
    assert vars(masked).keys() == arrays.MASKED_FIELDS
    assert (vars(masked)[arrays.MASK].tolist(), vars(masked)[arrays.FILL_VALUE]) == ([True, False], 9)
    with warnings.catch_warnings(action="ignore"):
        samples = np.matrix([[1]]), np.memmap(tmp_path / "file", mode="w+", shape=1)
    assert {type(sample): set(vars(sample)) for sample in samples} == ndarrays._INTERNAL
    array = np.ones(3)[1:]
    assert (arrays._address(array), arrays.is_writeable(array)) == (array.ctypes.data, True)
    bits = np.random.MT19937(0)
    state = bits.state["state"]
    assert generators._read_bits(bits) == state["key"].tobytes() + np.intc(state["pos"]).tobytes()


def test_multiprocessing_proxies(tmp_path):
    source = """
        import multiprocessing
        if __name__ == "__main__":
            with multiprocessing.Manager() as manager:
                assert manager.list()._authkey == multiprocessing.current_process().authkey
    """
    run_script(tmp_path, source)


async def test_starlette():
    async def receive():
        return {"type": "http.request", "body": b"text"}

    request = pytest.importorskip("starlette.requests").Request({"type": "http"})
    request._receive = receive
    assert request.receive is receive and not request._stream_consumed
    assert await request.body() == b"text" and request._stream_consumed
