"""The kinds of array that `map_blocks` can cut and join. Any other is refused, as converting it changes its meaning."""

from __future__ import annotations

from typing import Any

import numpy as np

from .base import Kind
from .dataarrays import DataArrays
from .frames import Frames
from .ndarrays import NDArrays

NDARRAYS = NDArrays()
_KINDS = NDARRAYS, Frames(), DataArrays()
# What becomes an ndarray. A scalar does so only to be told that it has no such axis.
CONVERTED = list, tuple, range, int, float, complex, str, bytes, np.generic, type(None)
_CONVERSIONS = {  # By package.
    "dask": "its .compute()",
    "pandas": "pandas.Series() of it, or its .to_numpy()",
    "polars": "its .to_pandas() or .to_numpy()",
    "pyarrow": "its .to_pandas()",
    "scipy": "its .toarray()",
    "torch": "its .numpy()",
    "xarray": "one DataArray of it, or its .to_dataarray()",
}


def kind_of(value: Any, name: str = "an array") -> Kind:
    """Return the kind of the value that the user knows as ``name``, or raise `TypeError`."""
    for kind in _KINDS:
        if kind.owns(value):
            return kind
    package = str(type(value).__module__).partition(".")[0]
    raise TypeError(
        f"{name} is a {package}.{type(value).__qualname__}, which map_blocks cannot cut and join in its own type. "
        "It takes numpy arrays, lists, pandas' DataFrame and Series, and xarray's DataArray and Variable. "
        f"Use {_CONVERSIONS.get(package, 'numpy.asarray() of it')}, or slice it yourself with map or parallel_for"
    )
