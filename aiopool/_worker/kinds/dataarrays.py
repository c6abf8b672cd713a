"""xarray's DataArray and Variable, as blocks."""

from __future__ import annotations

import sys
from typing import Any

import numpy as np

from ..._pickling.arrays import Array
from .base import Axes, LabelledKind, Piece, is_instance, refuse_repeated_labels


def _coordinates(value: Any) -> dict[Any, Any]:
    return dict(value.coords.variables) if is_instance(value, "xarray", "DataArray") else {}


class DataArrays(LabelledKind):
    def owns(self, value: Any) -> bool:
        return is_instance(value, "xarray", "DataArray", "Variable")

    def cut(self, value: Any, axis: int, start: int, stop: int) -> Any:
        return value.isel({value.dims[axis]: slice(start, stop)})

    def copy(self, value: Any) -> Any:
        return value.copy(deep=True)

    def buffers(self, value: Any) -> list[Array]:
        # The public `data` would read a file's variable whole.
        own = value.variable if is_instance(value, "xarray", "DataArray") else value
        held = [variable._data for variable in (own, *_coordinates(value).values())]
        return [data for data in held if isinstance(data, np.ndarray)]

    def to_numpy(self, value: Any) -> Array:
        return super().to_numpy(value.data)

    def traits(self, value: Any, axis: int) -> dict[str, Any]:
        name = value.name if is_instance(value, "xarray", "DataArray") else None
        traits = {"dims": value.dims, "name": name, "attrs": value.attrs}
        traits["sizes"] = {dim: size for dim, size in value.sizes.items() if dim != value.dims[axis]}
        for key, variable in _coordinates(value).items():
            traits[f"coordinate {key!r}"] = variable.dims if value.dims[axis] in variable.dims else variable
            traits[f"attrs of coordinate {key!r}"] = variable.attrs
        return traits

    def dtypes(self, value: Any, axis: int) -> list[tuple[str, Any]]:
        coordinates = sorted((f"coordinate {key!r}", variable) for key, variable in _coordinates(value).items())
        return [(name, variable.dtype) for name, variable in (("the values", value), *coordinates)]

    def axes(self, value: Any, axis: int) -> Axes:
        dim = value.dims[axis]
        labels = value.indexes.get(dim) if dim in _coordinates(value) else None
        return Axes(dim, tuple(other for other in value.dims if other != dim), labels)

    def check_aligned(self, inputs: dict[str, Any], axis: int) -> None:
        axes = {name: self.axes(value, axis) for name, value in inputs.items()}
        (first_name, first), *rest = axes.items()
        for name, other in rest:
            if other.cut != first.cut:
                raise ValueError(
                    f"axis {axis} is {other.cut!r} in {name} but {first.cut!r} in {first_name}, and xarray pairs "
                    "dimensions by name. Use .transpose() or .rename() first, or pass one's .values"
                )
        labelled = [(name, other.labels) for name, other in axes.items() if other.labels is not None]
        for name, labels in labelled[1:]:
            if not labels.equals(labelled[0][1]):
                raise ValueError(
                    f"{name} and {labelled[0][0]} have different labels along {first.cut!r}. xarray would pair their "
                    "rows by label, but blocks are cut by position. Use xarray.align() first, or pass one's .values"
                )

    def find_axis(self, result: Any, axis: int, source: Axes | None) -> int | None:
        if source is not None and source.cut in result.dims:
            return int(result.dims.index(source.cut))
        if not -result.ndim <= axis < result.ndim or (source is not None and result.dims[axis] in source.others):
            return None
        return int(axis % result.ndim)

    def join(self, pieces: list[Piece], length: int) -> Any:
        first, values = pieces[0].value, [piece.value for piece in pieces]
        if len(pieces) == 1:
            return first
        refuse_repeated_labels(pieces)
        dim = first.dims[pieces[0].axis]
        if not is_instance(first, "xarray", "DataArray"):
            return type(first).concat(values, dim)
        # What does not run along the dimension is known to agree, so the first block's will do.
        rest = {"coords": "minimal", "compat": "override", "join": "override", "combine_attrs": "override"}
        return sys.modules["xarray"].concat(values, dim, **rest)
