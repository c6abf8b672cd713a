"""The arrays that a registered function takes and returns."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from . import checks


@dataclass(frozen=True, init=False)
class ArraySpec:
    """The dtype and shape of an array, for `Pool.register`. A length of ``None`` or -1 matches any."""

    dtype: np.dtype[Any]
    shape: tuple[int | None, ...]

    def __init__(self, dtype: DTypeLike, shape: int | Iterable[int | None]) -> None:
        lengths = shape if isinstance(shape, Iterable) else [shape]
        checked = (checks.optional_integer("shape", length, -1) for length in lengths)
        object.__setattr__(self, "dtype", np.dtype(dtype))
        object.__setattr__(self, "shape", tuple(None if length == -1 else length for length in checked))

    @property
    def nbytes(self) -> int:
        """The size of such an array; 0 if a length is open."""
        return self.dtype.itemsize * math.prod(length or 0 for length in self.shape)


def check_specs(name: str, specs: Any) -> list[ArraySpec]:
    if not isinstance(specs, list | tuple) or not all(isinstance(spec, ArraySpec) for spec in specs):
        raise TypeError(f"{name} must be a list of ArraySpec, not {specs!r}")
    return list(specs)


def check_arrays(name: str, specs: Sequence[ArraySpec], values: Iterable[Any]) -> None:
    """Match the arrays among ``values`` with the specs, in order."""
    arrays = [value for value in values if isinstance(value, np.ndarray)]
    if len(arrays) != len(specs):
        raise TypeError(f"{name} declares {len(specs)} numpy array(s), but there are {len(arrays)}")
    for position, (spec, array) in enumerate(zip(specs, arrays, strict=True)):
        if array.dtype != spec.dtype:
            raise TypeError(f"{name}[{position}] must have dtype {spec.dtype}, not {array.dtype}")
        pairs = zip(spec.shape, array.shape, strict=False)
        if array.ndim != len(spec.shape) or any(wanted not in (None, length) for wanted, length in pairs):
            raise ValueError(f"{name}[{position}] must have shape {spec.shape}, not {array.shape}")
