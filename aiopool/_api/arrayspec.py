"""The arrays that a registered function takes and returns."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from .. import _checks
from .._pickling.pack_state import SLOT_THRESHOLD


@dataclass(frozen=True, init=False)
class ArraySpec:
    """The dtype and shape of an array, for `Pool.register`. A length of ``None`` or -1 matches any."""

    dtype: np.dtype[Any]
    shape: tuple[int | None, ...]

    def __init__(self, dtype: DTypeLike, shape: int | Iterable[int | None]) -> None:
        try:
            dtype = np.dtype(dtype)
        except TypeError as problem:
            raise TypeError(f"dtype must be a numpy dtype, not {dtype!r}") from problem
        lengths = shape if isinstance(shape, Iterable) else [_checks.integer("shape", shape)]
        checked = (_checks.optional_integer("shape", length, -1) for length in lengths)
        object.__setattr__(self, "dtype", dtype)
        object.__setattr__(self, "shape", tuple(None if length == -1 else length for length in checked))

    @property
    def nbytes(self) -> int:
        """The size of such an array; 0 if a length is open."""
        return self.dtype.itemsize * math.prod(length or 0 for length in self.shape)


class Declared:
    """One side of a registered function: its ``inputs`` or its ``outputs``."""

    def __init__(self, side: str, specs: Any, function: str) -> None:
        if not isinstance(specs, list | tuple) or not all(isinstance(spec, ArraySpec) for spec in specs):
            raise TypeError(f"{side} must be a list of ArraySpec, not {specs!r}")
        self._side, self._function = side, function
        self._specs: list[ArraySpec] = list(specs)
        self.slot_sizes = [spec.nbytes for spec in specs if spec.nbytes >= SLOT_THRESHOLD]

    def check(self, values: Any) -> None:
        """Match the arrays in a tuple, list or dict, or a lone array, with the specs, in order."""
        if not isinstance(values, tuple | list):
            values = values.values() if isinstance(values, dict) else [values]
        arrays: list[Any] = [value for value in values if isinstance(value, np.ndarray)]
        if len(arrays) < len(self._specs):  # What `a.sum()` returns has the shape (), but is no ndarray.
            arrays = [value for value in values if isinstance(value, np.ndarray | np.generic)]
        if len(arrays) != len(self._specs):
            raise TypeError(
                f"{self._side} of {self._function} declares {len(self._specs)} numpy array(s), but got {len(arrays)}"
            )
        for position, (spec, array) in enumerate(zip(self._specs, arrays, strict=True)):
            if array.dtype != spec.dtype:
                raise TypeError(f"{self._name(position)} must have dtype {spec.dtype}, not {array.dtype}")
            if array.shape != spec.shape and not _fits(array.shape, spec.shape):
                raise ValueError(f"{self._name(position)} must have shape {spec.shape}, not {array.shape}")

    def _name(self, position: int) -> str:
        return f"{self._side}[{position}] of {self._function}"


def _fits(shape: tuple[int, ...], pattern: tuple[int | None, ...]) -> bool:
    pairs = zip(pattern, shape, strict=True)
    return len(shape) == len(pattern) and all(wanted in (None, length) for wanted, length in pairs)
