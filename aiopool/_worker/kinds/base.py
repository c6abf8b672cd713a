"""What `map_blocks` needs to know about a kind of array."""

from __future__ import annotations

import abc
import sys
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from ..._pickling.arrays import Array

_DEEPEST = 8  # Levels of attributes that are compared. They may form a cycle.


class Piece(NamedTuple):
    """One block's result, without its halo."""

    start: int
    value: Any
    axis: int  # Where the cut axis is in `value`.
    labels: Any = None  # The first two on that axis, halo included, unless they come from the input's values.
    relabelled: bool = False  # They are not the input's labels.


class Axes(NamedTuple):
    """What identifies a labelled input's axes: pandas' indexes, or xarray's dimensions."""

    cut: Any
    others: tuple[Any, ...]
    labels: Any  # The pandas index of the cut axis, if it has one.


class Kind(abc.ABC):
    """Every kind has numpy's ``shape`` and ``ndim``."""

    @abc.abstractmethod
    def owns(self, value: Any) -> bool: ...

    @abc.abstractmethod
    def cut(self, value: Any, axis: int, start: int, stop: int) -> Any:
        """Return a slice by position, without copying its data."""

    @abc.abstractmethod
    def copy(self, value: Any) -> Any: ...

    @abc.abstractmethod
    def buffers(self, value: Any) -> list[Array]:
        """Return the numpy arrays that hold its data, without loading or copying any."""

    @abc.abstractmethod
    def traits(self, value: Any, axis: int) -> dict[str, Any]:
        """Return what all blocks' results must agree on, by the name that an error gives it."""

    def nbytes(self, value: Any) -> int:
        """Return a size that depends on shape and dtype alone."""
        return int(value.size * getattr(value.dtype, "itemsize", 8))

    def to_numpy(self, value: Any) -> Array:
        array: Array = np.asanyarray(value)
        return array


class LabelledKind(Kind):
    """A kind whose labels say where the cut axis is. Its results are kept until all are there, and then joined."""

    @abc.abstractmethod
    def axes(self, value: Any, axis: int) -> Axes: ...

    @abc.abstractmethod
    def check_aligned(self, inputs: dict[str, Any], axis: int) -> None:
        """Raise if the library would not pair the rows of these inputs by position."""

    @abc.abstractmethod
    def find_axis(self, result: Any, axis: int, source: Axes | None) -> int | None:
        """Return where the cut axis is in a result, or ``None`` if it has gone."""

    @abc.abstractmethod
    def dtypes(self, value: Any, axis: int) -> list[tuple[str, Any]]:
        """Return the dtypes that joining along the axis has to unite, each with the name that an error gives it."""

    @abc.abstractmethod
    def join(self, pieces: list[Piece], length: int) -> Any:
        """Join results that are in order and agree."""


def is_instance(value: Any, module: str, *classes: str) -> bool:
    """Like ``isinstance``, but imports nothing: a library that is not loaded has no instances."""
    library = sys.modules.get(module)
    return library is not None and any(isinstance(value, getattr(library, name, ())) for name in classes)


def labels_start_over(pieces: Sequence[Piece]) -> bool:
    """Return whether ``fn`` labelled every block from one beginning, and so by position within the block."""
    first = pieces[0].labels
    return (
        len(pieces) > 1
        and any(piece.relabelled for piece in pieces)
        and all(piece.labels is not None for piece in pieces)
        and first.is_unique
        and all(piece.labels.equals(first[: len(piece.labels)]) for piece in pieces)
    )


def refuse_repeated_labels(pieces: Sequence[Piece]) -> None:
    if labels_start_over(pieces) and len(pieces[0].labels) > 1:
        raise ValueError(
            f"fn labelled every block's result from {pieces[0].labels[0]!r} on, so the labels cannot be those that it "
            "would give the whole. Keep the input's labels, or set new ones on the joined result"
        )


def same(one: Any, other: Any, depth: int = _DEEPEST) -> bool:
    """Return whether two attributes are equal, though they may be arrays, NaN, or copies of an object without ==."""
    if one is other or not depth:
        return True
    if isinstance(one, dict) and isinstance(other, dict):
        return one.keys() == other.keys() and all(same(one[key], other[key], depth - 1) for key in one)
    if isinstance(one, list | tuple) and isinstance(other, list | tuple):
        return len(one) == len(other) and all(same(a, b, depth - 1) for a, b in zip(one, other, strict=True))
    if type(one) is type(other):
        cls: Any = type(one)
        if hasattr(one, "__qualname__"):  # A class or a function.
            return bool(one.__qualname__ == other.__qualname__)
        if hasattr(cls, "equals"):
            return bool(one.equals(other))
        if cls.__eq__ is object.__eq__:
            return same(one.__getstate__(), other.__getstate__(), depth - 1)
    if getattr(one, "shape", ()) != getattr(other, "shape", ()):
        return False
    try:
        return bool(np.all((one == other) | ((one != one) & (other != other))))
    except (TypeError, ValueError):  # Such as a dataclass that holds arrays.
        return type(one) is type(other) and same(one.__getstate__(), other.__getstate__(), depth - 1)
