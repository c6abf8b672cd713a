"""pandas' DataFrame and Series, as blocks."""

from __future__ import annotations

import sys
from typing import Any

import numpy as np

from ..._pickling.arrays import Array
from .base import Axes, LabelledKind, Piece, is_instance, labels_start_over, refuse_repeated_labels

_AXIS_NAMES = "index", "columns"


class Frames(LabelledKind):
    def owns(self, value: Any) -> bool:
        return is_instance(value, "pandas", "DataFrame", "Series")

    def cut(self, value: Any, axis: int, start: int, stop: int) -> Any:
        return value.iloc[:, start:stop] if axis % value.ndim else value.iloc[start:stop]

    def copy(self, value: Any) -> Any:
        copy = value.copy()
        # A frame's copy shares each index's lookup table, which pandas fills on first use without a lock.
        for name, labels in zip(_AXIS_NAMES, value.axes, strict=False):
            setattr(copy, name, labels.copy(deep=True))
        return copy

    def buffers(self, value: Any) -> list[Array]:
        # Every public way to a frame's arrays may copy them. An extension array keeps its own under these names.
        holders = [block.values for block in value._mgr.blocks] + [getattr(axis, "_data", None) for axis in value.axes]
        inner = [getattr(holder, name, None) for holder in holders for name in ("_ndarray", "_data", "_mask")]
        return [array for array in holders + inner if isinstance(array, np.ndarray)]

    def nbytes(self, value: Any) -> int:
        dtypes = [value.dtype] if value.ndim == 1 else value.dtypes
        return len(value) * sum(getattr(dtype, "itemsize", 8) for dtype in dtypes)

    def traits(self, value: Any, axis: int) -> dict[str, Any]:
        traits = {name.lstrip("_"): getattr(value, name, None) for name in ("attrs", *value._metadata)}
        traits["axis names"] = [list(labels.names) for labels in value.axes]
        if value.ndim == 2:
            traits[_AXIS_NAMES[1 - axis]] = value.axes[1 - axis]
        return traits

    def dtypes(self, value: Any, axis: int) -> list[tuple[str, Any]]:
        labels = [(f"the {_AXIS_NAMES[axis]}", value.axes[axis].dtype)]
        if value.ndim == 1:
            return [*labels, ("the values", value.dtype)]
        return labels + ([] if axis else [(f"column {name!r}", dtype) for name, dtype in value.dtypes.items()])

    def axes(self, value: Any, axis: int) -> Axes:
        others = list(value.axes)
        labels = others.pop(axis)
        return Axes(labels, tuple(others), labels)

    def check_aligned(self, inputs: dict[str, Any], axis: int) -> None:
        (first_name, first), *rest = inputs.items()
        for name, value in rest:
            if not value.axes[axis].equals(first.axes[axis]):
                raise ValueError(
                    f"{name} and {first_name} have different labels along axis {axis}. pandas would pair their rows by "
                    "label, but blocks are cut by position. Use .align() first, or pass one's .to_numpy()"
                )

    def find_axis(self, result: Any, axis: int, source: Axes | None) -> int | None:
        usual: int | None = axis % result.ndim if -result.ndim <= axis < result.ndim else None
        if source is None:
            return usual
        places = sorted(range(result.ndim), key=lambda place: place != usual)
        # Identity first: the default labels of a square block's two axes are equal.
        for place in places:
            if result.axes[place].is_(source.cut):
                return place
        places = [place for place in places if not any(result.axes[place].is_(other) for other in source.others)]
        if usual in places and result.shape[usual] == len(source.cut):
            return usual
        return next((place for place in places if result.axes[place].equals(source.cut)), None)

    def join(self, pieces: list[Piece], length: int) -> Any:
        pandas, first, axis = sys.modules["pandas"], pieces[0].value, pieces[0].axis
        if len(pieces) == 1:
            return first
        counted = labels_start_over(pieces) and all(isinstance(piece.labels, pandas.RangeIndex) for piece in pieces)
        # set_index() makes a named RangeIndex of a column that happens to count up, and that count does start over.
        if not counted or pieces[0].labels.name is not None:
            refuse_repeated_labels(pieces)
        attrs = first.attrs
        for piece in pieces:
            piece.value.attrs = {}  # concat compares them with ==, which fails on arrays.
        joined = pandas.concat([piece.value for piece in pieces], axis=axis).__finalize__(first)
        joined.attrs = attrs
        if counted:  # On the whole, the count would have gone on.
            start, step, name = pieces[0].labels.start, pieces[0].labels.step, pieces[0].labels.name
            setattr(joined, _AXIS_NAMES[axis], pandas.RangeIndex(start, start + length * step, step, name=name))
        return joined
