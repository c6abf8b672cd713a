"""Estimates the memory that a chunk's items or results take, in time that does not grow with their number."""

from __future__ import annotations

import gc
import sys
from collections.abc import Sequence
from itertools import repeat
from time import perf_counter_ns
from types import FrameType, FunctionType, GetSetDescriptorType, MethodDescriptorType, ModuleType
from typing import Any

from .._worker.records import only_atoms

_DEEPEST, _WIDEST = 10, 128  # Levels of a value that are weighed, and objects in one before it is sampled.


def _look_into(value: Any) -> tuple[int, Sequence[Any]]:
    """Return an object's own bytes, and the objects that it holds. A size that Python code computes may be slow."""
    kind: Any = type(value)
    if kind is tuple or kind is list:
        return sys.getsizeof(value), value
    if issubclass(kind, (type, ModuleType, FrameType)):  # They lead to the whole program.
        return 0, ()
    if kind is FunctionType:
        return 0, (value.__closure__, value.__defaults__)
    inner = gc.get_referents(value)
    if issubclass(kind, getattr(sys.modules.get("numpy"), "ndarray", ())):  # It hides from the collector what it holds.
        return value.nbytes, value.flat if value.dtype.kind == "O" else [value.base, *inner]
    if type(getattr(kind, "nbytes", None)) is GetSetDescriptorType:  # A memoryview, a tensor, Arrow data.
        return int(value.nbytes), inner
    return sys.getsizeof(value) if type(kind.__sizeof__) is MethodDescriptorType else 0, inner


def _size_of(value: Any, seen: set[int]) -> float:
    """Estimate the bytes that a value keeps alive, apart from the objects in ``seen``, and add its own to those."""
    total, level = 0.0, [(value, 1.0)]  # Each object, and how many it stands for in a sample.
    for depth in range(_DEEPEST):
        below: list[tuple[Any, float]] = []
        for part, times in level:
            if (kind := type(part)) is int or kind is float or part is None:
                total += 32 * times
            elif not depth or id(part) not in seen:
                seen.add(id(part))
                try:
                    size, inner = (len(part), ()) if kind is str or kind is bytes else _look_into(part)
                    total += size * times
                    if count := len(inner):
                        step = _stride(count)
                        below += zip(inner[::step], repeat(times * step))
                except Exception:  # Such as a released memoryview. A poor estimate must not fail the call.
                    pass
        if not below:
            break
        level = below if (step := _stride(len(below))) == 1 else [(part, times * step) for part, times in below[::step]]
    return total


def _stride(count: int) -> int:
    return 1 if count <= _WIDEST else count // 32 | 1  # Odd, as keys and values alternate.


def weigh(values: list[Any], earlier: Any) -> int:
    """Estimate the bytes of ``values`` from the last and a sample of the others.

    A large value takes long to make, which ends a chunk, so it tends to be the last. What the values have in common
    with an ``earlier`` one, such as the array that they are rows of, is left out.
    """
    step = len(values) // 4 + 1
    # From a random place, or a regular pattern could slip through every time.
    sample, last = values[hash((perf_counter_ns(),)) % step : -1 : step], values[-1]
    if only_atoms(map(type, [last, *sample])):
        return sys.getsizeof(last) + step * sum(map(sys.getsizeof, sample))
    seen: set[int] = set()
    _size_of(earlier, seen)
    return int(_size_of(last, seen) + step * sum(_size_of(value, seen) for value in sample))
