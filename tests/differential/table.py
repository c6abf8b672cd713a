"""What an entry in the table of programs can say."""

import contextlib
import inspect
from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass, field


@dataclass
class Work:
    """A function and what to expect of it. By default, the outcome is the serial one on every backend."""

    fn: Callable
    _: KW_ONLY
    then: Callable = lambda value: value  # What the caller goes on to do with each result.
    written: Callable = lambda: None  # Reads, in the caller, whatever the work writes to.
    raises: bool = False  # Whether the serial run ends in an error.
    refused: str | None = None  # Words in the error with which processes must refuse it.


@dataclass
class Items(Work):
    """``fn(item)`` for each item. At most one item may raise, as which error comes first is otherwise a race."""

    items: Sequence = (0, 1, 2)
    # The same as `refused`, for the calls over a range alone. There every block gets all of the items, read-only.
    refused_in_ranges: str | None = None


@dataclass
class Ranges(Work):
    """``fn(start, stop, *args)`` over ``range(total)``."""

    total: int
    args: tuple = ()


@dataclass
class Blocks(Work):
    """``fn(*arrays)``, which ``map_blocks`` computes a slice at a time."""

    arrays: Sequence
    options: dict = field(default_factory=dict)


def program(build):
    """Enter a function that returns its ``Work``, or yields it from inside its settings. Each run builds it afresh."""
    if inspect.isgeneratorfunction(build):
        return Program(contextlib.contextmanager(build))
    return Program(lambda: contextlib.nullcontext(build()))


@dataclass
class Program:
    build: Callable
