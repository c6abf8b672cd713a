"""numpy arrays and their subclasses, as blocks."""

from __future__ import annotations

from typing import Any

import numpy as np

from ..._pickling.arrays import FILL_VALUE, MASK, MASKED_FIELDS, Array
from .base import Kind, is_instance, same

# What numpy's own subclasses keep in an instance. It describes that one view, or is dealt with by name.
_INTERNAL = {np.matrix: {"_getitem"}, np.memmap: {"_mmap", "filename", "offset", "mode"}}


def is_masked(array: Any) -> bool:
    return is_instance(array, "numpy.ma", "MaskedArray") or is_instance(array, "astropy.utils.masked", "Masked")


def _attributes(array: Array) -> dict[str, Any]:
    attributes = dict(getattr(array, "__dict__", ()))
    internal = set(MASKED_FIELDS) if is_masked(array) else set()
    for cls, names in _INTERNAL.items():
        if isinstance(array, cls) or getattr(array, "baseclass", None) is cls:
            internal |= names
    if is_instance(attributes.get("info"), "astropy.utils.data_info", "DataInfo"):  # Made by the first look at it.
        internal.add("info")
    return {name: value for name, value in attributes.items() if name not in internal}


def _inherit(array: Array, source: Array) -> Array:
    """Give a view or a copy the attributes that its class does not hand on, for lack of ``__array_finalize__``."""
    if type(source) is not np.ndarray and type(array) is type(source):
        for name, value in _attributes(source).items():
            vars(array).setdefault(name, value)
    return array


def _copy_containers(value: Any, depth: int = 4) -> Any:
    if depth and type(value) is dict:
        return {key: _copy_containers(item, depth - 1) for key, item in value.items()}
    if depth and type(value) is list:
        return [_copy_containers(item, depth - 1) for item in value]
    return value.copy() if isinstance(value, dict | list | set) else value


class NDArrays(Kind):
    def owns(self, value: Any) -> bool:
        return isinstance(value, np.ndarray)

    def cut(self, value: Array, axis: int, start: int, stop: int) -> Array:
        view = value[(slice(None),) * (axis % value.ndim) + (slice(start, stop),)]
        return view if type(value) is np.ndarray else _inherit(view, value)

    def copy(self, value: Array) -> Array:
        return _inherit(value.copy("K"), value)

    def buffers(self, value: Array) -> list[Array]:
        if type(value) is np.ndarray:
            return [value]
        mask = getattr(value, MASK, None) if is_masked(value) else None
        return [np.ndarray.view(part, np.ndarray) for part in (value, mask) if isinstance(part, np.ndarray)]

    def traits(self, value: Array, axis: int) -> dict[str, Any]:
        return {f"attribute {name}": attribute for name, attribute in _attributes(value).items()}

    def read_only(self, value: Array) -> Array:
        view = _inherit(value.view(), value)
        view.flags.writeable = False
        for mask in self.buffers(view)[1:]:
            vars(view)[MASK] = self.read_only(mask)
        return view

    def detach_attributes(self, value: Array) -> None:
        """Give a slice dicts and lists of its own, in place of those that it shares with every other slice."""
        for name, attribute in _attributes(value).items():
            vars(value)[name] = _copy_containers(attribute)

    def empty_like(self, model: Array, axis: int, length: int) -> Array:
        """Return an array with the model's type, dtype and attributes, but another length. Its mask is soft."""
        shape = list(model.shape)
        shape[axis] = length
        if type(model) is np.ndarray:
            return np.empty(shape, model.dtype)
        if not isinstance(model, np.ma.MaskedArray):
            return _inherit(np.empty_like(model, order="C", shape=shape), model)
        masked: Any = np.empty_like(model, order="C", shape=shape)
        vars(masked)[MASK] = np.zeros(shape, np.ma.make_mask_descr(model.dtype))
        vars(masked)[FILL_VALUE] = vars(model)[FILL_VALUE]
        return _inherit(masked.soften_mask(), model)

    def restore_hard_mask(self, value: Any, model: Any) -> None:
        if type(model) is not np.ndarray and isinstance(model, np.ma.MaskedArray) and model.hardmask:
            value.harden_mask()

    def follows_rows(self, value: Array, axis: int) -> str | None:
        """Return the name of an attribute that slicing changes. Only its class would know how to join that."""
        emptied = _attributes(self.cut(value, axis, 0, 0))
        return next((name for name, item in _attributes(value).items() if not same(item, emptied.get(name))), None)

    def concatenate(self, parts: list[Array], axis: int) -> Array:
        """Join slices of one array. ``np.concatenate`` would drop their type, and make the byte order native."""
        joined, start = self.empty_like(parts[0], axis, sum(part.shape[axis] for part in parts)), 0
        for part in parts:
            self.cut(joined, axis, start, start + part.shape[axis])[...] = part
            start += part.shape[axis]
        self.restore_hard_mask(joined, parts[0])
        return joined
