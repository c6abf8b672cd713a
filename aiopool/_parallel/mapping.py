"""The object that `map` returns."""

from __future__ import annotations

import contextlib
import functools
import itertools
from collections.abc import AsyncGenerator, AsyncIterable, AsyncIterator, Callable, Generator, Iterator
from typing import Any, Generic, Self, TypeVar

from .. import _checks
from .._worker.random_numbers import seeded_item
from .chunks import IN_MEMORY, ChunkFeeder
from .group import Call

R = TypeVar("R")


class Map(Generic[R]):
    """What `Pool.map` returns. Nothing runs until it is used, and it can be used once.

    ``await`` it for a list, or ``async for`` over it. Inside ``async with``, leaving early also waits until the
    items that are running have stopped; without it they are cancelled, but not waited for.
    """

    def __init__(
        self,
        pool: object,
        call: Call,
        fn: Callable[..., Any],
        iterables: tuple[Any, ...],
        ordered: bool,
        prefetch: int | None,
        return_exceptions: bool,
        with_index: bool,
    ) -> None:
        if not iterables:
            raise TypeError("map() needs at least one iterable after fn")
        self._pool = pool  # It would close if nothing referred to it.
        sources = [_iterate(position, iterable) for position, iterable in enumerate(iterables)]
        if call.seed is not None:
            fn, sources = functools.partial(seeded_item, fn, call.seed), [itertools.count(), *sources]
        self._call, self._fn, self._with_index = call, fn, with_index
        self._settings: dict[str, Any] = {
            "star": len(sources) > 1,
            "ordered": ordered,
            "prefetch": _checks.optional_integer("prefetch", prefetch, 1),
            "go_on": return_exceptions,
            "timeout_each": True,
            "numbered": True,
            "in_memory": all(type(source) in IN_MEMORY for source in sources),
        }
        self._source: Any = sources[0]
        if len(sources) > 1:
            is_async = any(isinstance(source, AsyncIterator) for source in sources)
            self._source = _zip(sources) if is_async else zip(*sources, strict=False)
        self._total = None
        if call.progress:
            with contextlib.suppress(TypeError, OverflowError):  # One has no length, or one too large for `len`.
                self._total = min(map(len, iterables))
        self._iterator: AsyncGenerator[R] | None = None

    def _make_feeder(self, lazy: bool) -> ChunkFeeder:
        source, self._source = self._source, None
        if source is None:
            raise RuntimeError("This map has been used already. Call map() again.")
        return ChunkFeeder(self._call, self._fn, source, lazy=lazy, gathered=not lazy, **self._settings)

    def __await__(self) -> Generator[Any, None, list[R]]:
        return self._gather().__await__()

    async def _gather(self) -> list[R]:
        if self._iterator is not None:
            return [result async for result in self._iterator]
        gathered: list[Any] = []
        async with self._make_feeder(lazy=False) as feeder:
            feeder.group.track(self._total, lambda: feeder.done)
            while (run := await feeder.take()) is not None:
                gathered += enumerate(run[1], run[0]) if self._with_index else run[1]
        return gathered

    async def _results(self) -> AsyncGenerator[R]:
        async with self._make_feeder(lazy=True) as feeder:
            feeder.group.track(self._total, lambda: feeder.done)
            while (run := await feeder.take()) is not None:
                results: Any = enumerate(run[1], run[0]) if self._with_index else run[1]
                for result in results:
                    yield result

    def __aiter__(self) -> AsyncIterator[R]:
        # Only the `async for` holds a new generator, so asyncio closes it as soon as that loop is left.
        return self._iterator or self._results()

    async def __anext__(self) -> R:
        self._iterator = self._iterator or self._results()
        return await anext(self._iterator)

    async def aclose(self) -> None:
        """Cancel the items that are left, and wait until none is running."""
        if self._iterator is not None:
            await self._iterator.aclose()

    async def __aenter__(self) -> Self:
        self._iterator = self._iterator or self._results()
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.aclose()


def _iterate(position: int, iterable: Any) -> Iterator[Any] | AsyncIterator[Any]:
    if isinstance(iterable, AsyncIterable):
        return aiter(iterable)
    try:
        iterator: Iterator[Any] = iter(iterable)
    except TypeError:
        raise TypeError(f"map()'s iterables[{position}] is not iterable: {type(iterable).__qualname__}") from None
    return iterator


async def _zip(sources: list[Any]) -> AsyncIterator[tuple[Any, ...]]:
    end = object()
    while True:
        row = []
        for source in sources:
            row.append(await anext(source, end) if isinstance(source, AsyncIterator) else next(source, end))
            if row[-1] is end:
                return
        yield tuple(row)
