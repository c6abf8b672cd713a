"""One block of `map_blocks`: giving the function its slices, and trimming the halo from its result."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from .bodies import settle
from .forks import ParentOnly
from .kinds import CONVERTED, NDARRAYS, kind_of
from .kinds.base import Axes, LabelledKind, is_instance
from .output import Output

# When the worker copies an input's slices before fn sees them. Plain numbers pickle quickly.
NEVER, IF_READ_ONLY, ALWAYS = range(3)


def _prepare(given: Any, axis: int, copying: int) -> Any:
    """Return the slice that fn gets."""
    if type(given) is list:  # Its own rows, between the saved rows of its halo.
        given = NDARRAYS.concatenate(given, axis)
    elif copying == ALWAYS or (copying and not all(buffer.flags.writeable for buffer in NDARRAYS.buffers(given))):
        given = kind_of(given).copy(given)
    if type(given) is not np.ndarray and isinstance(given, np.ndarray):
        NDARRAYS.detach_attributes(given)
    return given


def _note_axes(value: Any, axis: int, sources: dict[LabelledKind, Axes]) -> None:
    """Keep the axes of the first slice of each labelled kind, or of a later one if only that has labels."""
    kind = kind_of(value)
    if isinstance(kind, LabelledKind) and (kind not in sources or sources[kind].labels is None):
        sources[kind] = kind.axes(value, axis)


def _convert(result: Any) -> Any:
    if isinstance(result, tuple) and not all(np.isscalar(item) for item in result):
        raise TypeError("fn's result is a tuple, but map_blocks makes one output. Stack its items, or return a list")
    if type(result) is np.memmap:  # What it is joined into has no file.
        return np.asarray(result)
    return np.asanyarray(result) if isinstance(result, CONVERTED) else result


def _labels(kind: LabelledKind, result: Any, axis: int, source: Axes | None) -> tuple[Any, bool]:
    """Return a `Piece`'s ``labels`` and ``relabelled``."""
    if (labels := kind.axes(result, axis).labels) is None:
        return None, False
    if source is None or source.labels is None:
        return labels[:2], True
    counted = _is_range(labels) and (labels.start, labels.step) == (0, 1)
    if labels.equals(source.labels):  # By chance, if the input's own labels start over and fn has reset them.
        return labels[:2], counted and labels.name is None and not _is_range(source.labels)
    columns = [other for other in source.others if is_instance(other, "pandas", "Index")]
    if any(name is not None and name in other for name in labels.names for other in columns):
        return None, True  # As after set_index().
    comparable = not counted and labels.dtype == source.labels.dtype and labels.nlevels == source.labels.nlevels
    if comparable and labels.isin(source.labels).all() and source.labels.isin(labels).all():
        raise ValueError(
            "fn changed the order of its rows, which a block cannot do for the whole. Reorder the joined result instead"
        )
    return labels[:2], True


def _is_range(labels: Any) -> bool:
    return is_instance(labels, "pandas", "RangeIndex")


def compute(
    fn: Callable[..., Any],
    axis: int,
    copying: tuple[int, ...],
    output: Output | None,
    start: int,
    stop: int,
    before: int,
    *inputs: Any,
) -> tuple[Any, ...] | None:
    """Run a block, whose inputs begin ``before`` rows ahead of ``start``.

    Unless the result is stored, returns the fields of a `Piece`, as a plain tuple pickles quickly.
    """
    slices = list(inputs)
    sources: dict[LabelledKind, Axes] = {}
    for position, given in enumerate(inputs):
        when = copying[position]
        if type(given) is not np.ndarray or when == ALWAYS or (when and not given.flags.writeable):
            slices[position] = _prepare(given, axis, when)
            _note_axes(slices[position], axis, sources)
    length = slices[0].shape[axis]  # Before fn can change it.
    with ParentOnly():
        result = settle(fn(*slices))
    if type(result) is not np.ndarray:
        result = _convert(result)
        if isinstance(kind := kind_of(result, "fn's result"), LabelledKind):
            place = kind.find_axis(result, axis, sources.get(kind))
            if place is None or result.shape[place] != length:
                raise _wrong_shape(result, axis, length, ", which lacks the axis that was cut" * (place is None))
            labels = _labels(kind, result, place, sources.get(kind))
            return start, kind.cut(result, place, before, before + stop - start), place, *labels
    if not -result.ndim <= axis < result.ndim or result.shape[axis] != length:
        raise _wrong_shape(result, axis, length)
    result = NDARRAYS.cut(result, axis, before, before + stop - start)
    if output is None or not output.takes_directly(result):
        return start, result, axis % result.ndim
    output.write(start, result)
    return None


def _wrong_shape(result: Any, axis: int, length: int, remark: str = "") -> ValueError:
    return ValueError(
        f"fn must return length {length} along axis {axis}, like its input, not shape {result.shape}{remark}"
    )
