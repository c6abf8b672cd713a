"""The output of `map_blocks`: checking that the blocks' results belong together, and putting them together."""

from __future__ import annotations

import reprlib
from typing import Any

import numpy as np

from .._pickling.arrays import Array
from .kinds import NDARRAYS, kind_of
from .kinds.base import LabelledKind, Piece, is_instance, same
from .kinds.ndarrays import is_masked

_brief = reprlib.Repr()
_brief.maxother = 120


def _fits(dtype: Any, first: Any) -> bool:
    """Return whether joining leaves a labelled result with its first block's dtype, and with every value."""
    if isinstance(dtype, np.dtype) and isinstance(first, np.dtype):
        if dtype.kind == first.kind and dtype.kind in "SU":  # Joining finds the width.
            return True
        related = dtype.kind == first.kind or (dtype.kind in "iuf" and first.kind in "iufc")
        return related and np.can_cast(dtype, first)
    # Unordered categories compare equal in any order.
    categories = getattr(dtype, "categories", None), getattr(first, "categories", None)
    return type(dtype) is type(first) and dtype == first and same(*categories)


def _describe(dtype: Any) -> str:
    return f"categories {_brief.repr(list(dtype.categories))}" if hasattr(dtype, "categories") else str(dtype)


def _lost_in(array: Array, result: Any) -> str | None:
    """Return the part of a result that assigning it to an array would drop without a word."""
    masks = [] if is_masked(array) else NDARRAYS.buffers(result)[1:]
    if any(np.ascontiguousarray(mask).view("u1").any() for mask in masks):
        return "mask"
    has_unit = is_instance(result, "astropy.units", "Quantity") and result.unit != ""
    return "unit" if has_unit and not is_instance(array, "astropy.units", "Quantity") else None


class Output:
    """Where results go. `begin` is called once, before any `store`. Any thread may store."""

    def __init__(self, out: Array | None, axis: int, length: int) -> None:
        self._array, self._axis, self._length = out, axis, length
        self.chosen = out is not None
        self.begun = False
        self._first: Piece  # Emptied: it serves for comparison.
        self._traits: dict[str, Any] = {}
        self._pieces: list[Piece] = []  # Labelled results, unless they go to `out`.

    def begin(self, piece: Piece) -> None:
        """Take the first block's result, or with ``out`` any block's, as the one that the others must match."""
        value, axis = piece.value, piece.axis
        kind = kind_of(value)
        if kind is NDARRAYS and not self.chosen:
            if type(value) is not np.ndarray and (name := NDARRAYS.follows_rows(value, axis)):
                raise TypeError(
                    f"fn's result is a {type(value).__qualname__} whose attribute {name} changes when it is sliced, so "
                    "map_blocks cannot join it. Return numpy.asarray() of it"
                )
            self._array = NDARRAYS.empty_like(value, axis, self._length)
        self._first = Piece(piece.start, kind.copy(kind.cut(value, axis, 0, 0)), axis)
        self._traits = {} if type(value) is np.ndarray else kind.traits(self._first.value, axis)
        self.begun = True

    def takes_directly(self, result: Array) -> bool:
        """Return whether a result has nothing to be compared but its shape and dtype, so that `write` will do."""
        return type(result) is np.ndarray and (self.chosen or type(self._array) is np.ndarray)

    def keeps(self, piece: Piece) -> bool:
        """Return whether `store` would hold on to the result itself."""
        return not self.chosen and not isinstance(piece.value, np.ndarray)

    def store(self, piece: Piece) -> None:
        if self.takes_directly(piece.value):
            self.write(piece.start, piece.value)
            return
        kind = kind_of(piece.value)
        self._compare(piece)
        if isinstance(kind, LabelledKind) and not self.chosen:
            self._compare_dtypes(kind, piece)
            self._pieces.append(piece)
            return
        result = kind.to_numpy(piece.value)
        if not -result.ndim <= self._axis < result.ndim or piece.axis != self._axis % result.ndim:
            raise ValueError(f"fn moved the axis that was cut to {piece.axis}, but out has it at {self._axis}")
        assert self._array is not None
        if lost := _lost_in(self._array, result):
            raise TypeError(
                f"fn returned a {type(result).__qualname__} for the block at {piece.start}, but {self._target} is a "
                f"{type(self._array).__qualname__}, which would lose its {lost}. Use one type for both"
            )
        self.write(piece.start, result)

    def write(self, start: int, result: Array) -> None:
        assert self._array is not None
        place = NDARRAYS.cut(self._array, self._axis, start, start + result.shape[self._axis])
        if place.shape != result.shape:
            raise ValueError(
                f"fn returned shape {result.shape} for the block at {start}, but {self._target} needs {place.shape}"
            )
        # Rounding to a narrower float is what `out` asks for. Wrapping an integer or cutting a string is not.
        casting: Any = "same_kind" if self.chosen and place.dtype.kind in "fc" else "safe"
        if not np.can_cast(result.dtype, place.dtype, casting):
            raise TypeError(
                f"fn returned {result.dtype} for the block at {start}, which cannot be cast safely to the "
                f"{place.dtype} of {self._target}"
            )
        place[...] = result

    @property
    def must_join(self) -> bool:
        return bool(self._pieces)

    def finish(self) -> Any:
        if self._pieces:
            kind = kind_of(self._first.value)
            assert isinstance(kind, LabelledKind)
            pieces, self._pieces = sorted(self._pieces, key=lambda piece: piece.start), []
            return kind.join(pieces, self._length)
        if not self.chosen:
            NDARRAYS.restore_hard_mask(self._array, self._first.value)
        return self._array

    @property
    def _target(self) -> str:
        return "out" if self.chosen else "the first block's result"

    def _compare(self, piece: Piece) -> None:
        first, value = self._first, piece.value
        if type(value) is not type(first.value):
            types = {type(value), type(first.value)}
            if np.ndarray in types and (self.chosen or types == {np.ndarray, np.ma.MaskedArray}):
                return  # `_lost_in` decides.
            raise TypeError(self._disagreement(piece, "type", *(type(x).__qualname__ for x in (value, first.value))))
        if piece.axis != first.axis:
            raise ValueError(self._disagreement(piece, "place for the axis that was cut", piece.axis, first.axis))
        kind = kind_of(value)
        traits = kind.traits(kind.cut(value, piece.axis, 0, 0) if kind is NDARRAYS else value, piece.axis)
        for name in {**self._traits, **traits}:
            ours, theirs = traits.get(name), self._traits.get(name)
            if not same(ours, theirs):
                raise ValueError(self._disagreement(piece, name, _brief.repr(ours), _brief.repr(theirs)))

    def _compare_dtypes(self, kind: LabelledKind, piece: Piece) -> None:
        expected = kind.dtypes(self._first.value, piece.axis)
        for (name, dtype), (_, first) in zip(kind.dtypes(piece.value, piece.axis), expected, strict=True):
            if not _fits(dtype, first):
                text = self._disagreement(piece, f"dtype for {name}", _describe(dtype), _describe(first))
                raise TypeError(f"{text}, as with .astype()")

    def _disagreement(self, piece: Piece, what: str, ours: object, theirs: object) -> str:
        return (
            f"fn's results differ in their {what}: {ours} for the block at {piece.start}, but {theirs} for the block "
            f"at {self._first.start}. Make fn give every block the same"
        )
