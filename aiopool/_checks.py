"""Checks on single arguments. Each error names the argument."""

from __future__ import annotations

import math
import numbers
import operator
from typing import Any


def _brief(number: int) -> str:
    """Python refuses to print an integer of thousands of digits."""
    return str(number) if abs(number) < 10**30 else f"about {'-' * (number < 0)}10**{math.log10(abs(number)):.0f}"


def integer(name: str, value: Any, least: int | None = None, most: int | None = None) -> int:
    try:
        if isinstance(value, bool):
            raise TypeError
        number = operator.index(value)
    except TypeError:
        raise TypeError(f"{name} must be an integer, not {value!r}") from None
    if least is not None and number < least:
        raise ValueError(f"{name} must be at least {least}, not {_brief(number)}")
    if most is not None and number > most:
        raise ValueError(f"{name} must be at most {most}, not {_brief(number)}")
    return number


def optional_integer(name: str, value: Any, least: int | None = None, most: int | None = None) -> int | None:
    return None if value is None else integer(name, value, least, most)


def amount(name: str, value: Any) -> float:
    """Check a duration or a cost."""
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"{name} must be a number, not {value!r}")
    try:
        number = float(value)
    except OverflowError:
        raise ValueError(f"{name} is too large for a float. For no limit, use math.inf") from None
    if not number >= 0:
        raise ValueError(f"{name} must be 0 or more, not {value!r}")
    return number


def optional_amount(name: str, value: Any) -> float | None:
    return None if value is None else amount(name, value)


def function(name: str, value: Any) -> Any:
    if not callable(value):
        advice = " Pass the function and its arguments, without calling it." if hasattr(value, "__await__") else ""
        raise TypeError(f"{name} must be callable, not a {type(value).__qualname__}.{advice}")
    return value


def worker_range(name: str, value: Any, size: int | None = None) -> tuple[int, int]:
    """Check a ``(start, limit)`` pair of worker numbers."""
    try:
        start, limit = value
    except (TypeError, ValueError):
        raise TypeError(f"{name} must be a (start, limit) pair, not {value!r}") from None
    start, limit = integer(f"the start of {name}", start), integer(f"the limit of {name}", limit)
    if not 0 <= start < limit or (size is not None and limit > size):
        bound = "" if size is None else f" <= {size}, the number of workers"
        raise ValueError(f"{name} must have 0 <= start < limit{bound}; got ({start}, {limit})")
    return start, limit
