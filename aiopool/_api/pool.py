"""`Pool` and its calls."""

from __future__ import annotations

import asyncio
import concurrent.futures
import functools
import inspect
from collections.abc import AsyncIterable, Callable, Coroutine, Iterable, Sequence
from typing import (
    TYPE_CHECKING,
    Any,
    Literal,
    ParamSpec,
    Protocol,
    SupportsIndex,
    TypeVar,
    TypeVarTuple,
    Unpack,
    overload,
)

from .. import _checks
from .._core.futures import end_cancelled
from .._imports import late
from .._options import BackendName, CallOptions, ManyOptions, check_call
from .._parallel import ranges
from .._parallel.mapping import Map
from . import handles
from .executor import PoolExecutor
from .handles import Handle
from .lifecycle import Lifecycle, pools

if TYPE_CHECKING:
    from numpy.typing import NDArray

    from .arrayspec import ArraySpec

P = ParamSpec("P")
R = TypeVar("R")
Ts = TypeVarTuple("Ts")
Async = Coroutine[Any, Any, R]
Items = Iterable[Any] | AsyncIterable[Any]


class _Offloader(Protocol):
    @overload
    def __call__(self, fn: Callable[P, Async[R]], /) -> Callable[P, Async[R]]: ...
    @overload
    def __call__(self, fn: Callable[P, R], /) -> Callable[P, Async[R]]: ...


class Pool(Lifecycle):
    """Worker threads and processes that any number of event loops can await.

    Workers start on first use, or with ``async with pool``, which also closes the pool at the end. In every call,
    positional arguments go to ``fn`` and keywords are the pool's (`CallOptions`, `ManyOptions`).
    """

    @overload
    async def schedule(self, fn: Callable[[*Ts], Async[R]], /, *args: *Ts, **options: Unpack[CallOptions]) -> R: ...
    @overload
    async def schedule(self, fn: Callable[[*Ts], R], /, *args: *Ts, **options: Unpack[CallOptions]) -> R: ...
    async def schedule(self, fn: Any, /, *args: *Ts, **options: Unpack[CallOptions]) -> Any:
        """Run ``fn(*args)`` on a worker and return its result, or raise its exception.

        If cancelled while queued, the job never starts. A running one sees `cancelled`, and in a process it is
        interrupted after ``kill_grace`` and then killed. The caller is released at once, unless a process job carries
        a writable shared array: then only when nothing can write to it.

        Raises:
            WorkerDied: the process running this job exited.
            JobTimeout: it ran for longer than ``timeout``.
            Overloaded: it was refused by ``max_pending`` or ``queue_timeout``, and never ran.
            SerializationError: the call or its result could not be pickled or unpickled.
            PoolClosed: the pool is closed, or cancelled this call when it closed.
        """
        job = (self._current or self._runtime).submit(fn, args, options)
        try:
            return await job
        except asyncio.CancelledError as cancellation:
            await end_cancelled(job, cancellation)
        finally:
            del job  # Its exception's traceback holds this frame, and that cycle would keep the arguments alive.

    @overload
    def submit(
        self, fn: Callable[[*Ts], Async[R]], /, *args: *Ts, **options: Unpack[CallOptions]
    ) -> asyncio.Future[R]: ...
    @overload
    def submit(self, fn: Callable[[*Ts], R], /, *args: *Ts, **options: Unpack[CallOptions]) -> asyncio.Future[R]: ...
    def submit(self, fn: Any, /, *args: *Ts, **options: Unpack[CallOptions]) -> asyncio.Future[Any]:
        """Queue ``fn(*args)`` at once and return a future. It fails like `schedule`, and cancelling it stops the job.

        The job runs even if nobody keeps the future, and an error that nobody reads is logged.
        """
        return (self._current or self._runtime).submit(fn, args, options)

    async def parallel_for(
        self,
        total: SupportsIndex,
        fn: Callable[[int, int, *Ts], object],
        /,
        *args: *Ts,
        cost_per_unit: float | None = None,
        block_size: SupportsIndex | None = None,
        **options: Unpack[ManyOptions],
    ) -> None:
        """Call ``fn(start, stop, *args)`` on non-empty blocks that cover ``range(total)`` exactly once.

        It raises the first error. However it ends, none of its blocks is running or will start. In processes,
        ordinary arrays arrive read-only.

        Args:
            total: The length of the range.
            fn: The body.
            *args: Its further arguments.
            cost_per_unit: A first guess in nanoseconds. Block sizes then follow the measured cost.
            block_size: Makes block *i* exactly ``[i * block_size, min((i + 1) * block_size, total))``. 0 is one block.
            **options: See `ManyOptions`.
        """
        call = self._runtime.call(fn, options)
        await ranges.parallel_for(call, total, fn, args, cost_per_unit, block_size, with_id=False)

    async def parallel_for_with_worker_id(
        self,
        total: SupportsIndex,
        fn: Callable[[int, int, int, *Ts], object],
        /,
        *args: *Ts,
        cost_per_unit: float | None = None,
        block_size: SupportsIndex | None = None,
        **options: Unpack[ManyOptions],
    ) -> None:
        """Like `parallel_for`, with ``fn(start, stop, worker_id, *args)``.

        ``0 <= worker_id < num_workers()``, and two blocks never run at once under one id.
        """
        call = self._runtime.call(fn, options)
        await ranges.parallel_for(call, total, fn, args, cost_per_unit, block_size, with_id=True)

    def num_shards(self, total: SupportsIndex, block_size: SupportsIndex) -> int:
        """Return how many blocks `parallel_for` makes with this ``block_size``."""
        length, size = ranges.check_range(total, _checks.integer("block_size", block_size))
        return ranges.count_blocks(length, size or 1)

    async def parallel_reduce(
        self,
        total: SupportsIndex,
        fn: Callable[[int, int, *Ts], R | Async[R]],
        combine: Callable[[R, R], R],
        /,
        *args: *Ts,
        initial: R = ranges.NOTHING,
        block_size: SupportsIndex | None = None,
        **options: Unpack[ManyOptions],
    ) -> R:
        """Fold the results of ``fn(start, stop, *args)`` from left to right with ``combine``, on the caller's loop.

        Blocks depend on ``total`` and ``block_size`` alone, so the result is the same on any number of workers. It
        fails and is cancelled like `parallel_for`.

        Raises:
            ValueError: the range is empty and there is no ``initial``.
        """
        call = self._runtime.call(fn, options)
        result: R = await ranges.parallel_reduce(call, total, fn, combine, args, initial, block_size)
        return result

    async def map_blocks(
        self,
        fn: Callable[..., Any],
        /,
        *arrays: Any,
        out: NDArray[Any] | None = None,
        axis: int = 0,
        halo: int = 0,
        block_size: SupportsIndex | None = None,
        **options: Unpack[ManyOptions],
    ) -> Any:
        """Call ``fn`` on matching slices of the arrays, and return its results joined along ``axis``.

        A slice has its input's type (an ndarray subclass, a pandas or xarray object), and the results are joined in
        their own. A list becomes an ndarray. What ``fn`` does to its slices never changes what another block sees.

        Only each block's slices travel, so an ``np.memmap`` may be larger than memory. Blocks depend on shape, dtype
        and ``halo`` alone. It fails and is cancelled like `parallel_for`; ``out`` may then be partly written.

        Args:
            fn: Takes one slice of each array, and returns an array of the same length along ``axis``.
            *arrays: Of equal length along ``axis``.
            out: A numpy array for the results. It may be one of the inputs.
            axis: The axis that is cut.
            halo: Rows of context on each side of a block, where the array has them. They are trimmed from the result.
            block_size: Rows in a block. 0 is one block.
            **options: See `ManyOptions`.

        Raises:
            ValueError: the inputs' lengths or labels differ, a result has the wrong shape, or the results disagree.
            TypeError: an input or a result is of a type that cannot be cut and joined, or a result cannot be cast
                safely to the output.
        """
        with late:
            from .._parallel.blocks import map_blocks

        return await map_blocks(self._runtime.call(fn, options), fn, arrays, out, axis, halo, block_size)

    @overload
    def map(
        self,
        fn: Callable[..., Async[R]],
        /,
        *iterables: Items,
        ordered: bool = ...,
        prefetch: int | None = ...,
        return_exceptions: Literal[False] = ...,
        with_index: Literal[False] = ...,
        **options: Unpack[ManyOptions],
    ) -> Map[R]: ...
    @overload
    def map(
        self,
        fn: Callable[..., R],
        /,
        *iterables: Items,
        ordered: bool = ...,
        prefetch: int | None = ...,
        return_exceptions: Literal[False] = ...,
        with_index: Literal[False] = ...,
        **options: Unpack[ManyOptions],
    ) -> Map[R]: ...
    @overload
    def map(
        self,
        fn: Callable[..., object],
        /,
        *iterables: Items,
        ordered: bool = ...,
        prefetch: int | None = ...,
        return_exceptions: bool = ...,
        with_index: bool = ...,
        **options: Unpack[ManyOptions],
    ) -> Map[Any]: ...
    def map(
        self,
        fn: Callable[..., Any],
        /,
        *iterables: Items,
        ordered: bool = True,
        prefetch: int | None = None,
        return_exceptions: bool = False,
        with_index: bool = False,
        **options: Unpack[ManyOptions],
    ) -> Map[Any]:
        """Call ``fn`` on the items of sync or async iterables, which are read lazily and batched as their cost allows.

        ``await`` the result for a list, or ``async for`` over it. The first error, of ``fn`` or of an iterable, ends
        it, and so does leaving early; the rest is cancelled.

        Args:
            fn: Takes one item of each iterable.
            *iterables: It stops with the shortest.
            ordered: If false, results come as they finish.
            prefetch: The most items that are read ahead of the consumer. By default that follows their cost.
            return_exceptions: An item's exception, `WorkerDied` and `JobTimeout` included, is its result.
            with_index: Give ``(index, result)`` pairs.
            **options: See `ManyOptions`. Here ``timeout`` is for each item.
        """
        call = self._runtime.call(fn, options)
        return Map(self, call, fn, iterables, ordered, prefetch, return_exceptions, with_index)

    async def register(
        self,
        fn: Callable[..., R | Async[R]],
        /,
        *bound_args: Any,
        setup: Callable[[], object] | None = None,
        inputs: Sequence[ArraySpec] | None = None,
        outputs: Sequence[ArraySpec] | None = None,
        **options: Unpack[CallOptions],
    ) -> Handle[R]:
        """Put ``fn`` and a snapshot of its bound arguments on every worker, one worker at a time, and return a handle.

        If it fails or is cancelled, nothing stays loaded and other handles are unharmed.

        Args:
            fn: Called as ``fn([state,] *bound_args, *args, **kwargs)``.
            *bound_args: Sent once to each worker.
            setup: Makes ``state``, once in each worker process, or once in all for threads. With it, a cancelled call
                finishes unless ``kill_grace`` or ``timeout`` says otherwise, so that the state is not lost.
            inputs: Checked against the arrays among each call's arguments, in order.
            outputs: Checked against the array, or the tuple of arrays, that each call returns.
            **options: The defaults of the handle's calls.
        """
        return await handles.register(self, fn, bound_args, setup, inputs, outputs, options)

    @overload
    def offload(self, fn: Callable[P, R], /) -> Callable[P, Async[R]]: ...
    @overload
    def offload(self, /, **options: Unpack[CallOptions]) -> _Offloader: ...
    def offload(self, fn: Any = None, /, **options: Any) -> Any:
        """Decorate a ``def`` so that it becomes an ``async def`` with the same signature, run by `schedule`."""
        return _offload(self, options) if fn is None else _offload(self, options)(fn)

    def as_executor(self, backend: BackendName | None = None) -> concurrent.futures.Executor:
        """Return an executor on the same workers. It needs no loop, and shutting it down leaves the pool open."""
        return PoolExecutor(self, backend)

    def __reduce__(self) -> Any:
        sizes = self._sizes["thread"][0], self._sizes["process"][0]
        return _stand_in, (self._identity, *sizes, self._config["backend"], self.name)


def _stand_in(identity: bytes, threads: int, processes: int, backend: BackendName, name: str) -> Lifecycle:
    """Return a pool that a job refers to. In another process its calls run inline, so only its sizes matter."""
    return pools.get(identity) or Pool(threads, processes, "thread" if backend == "executor" else backend, name)


def _offload(pool: Pool, given: dict[str, Any]) -> Callable[[Any], Any]:
    check_call(given)

    def decorate(fn: Any) -> Any:
        _checks.function("the target of offload", fn)
        if inspect.isgeneratorfunction(fn) or inspect.isasyncgenfunction(fn):
            raise TypeError(f"offload cannot run the generator {fn.__qualname__}: its body would run in the caller")

        @functools.wraps(fn)
        async def offloaded(*args: Any, **kwargs: Any) -> Any:
            return await pool.schedule(functools.partial(fn, **kwargs) if kwargs else fn, *args, **given)

        return offloaded

    return decorate
