"""Sends the views of a ``np.memmap`` as a path to its file."""

from __future__ import annotations

import mmap
import os
import weakref
from typing import Any, NamedTuple

import numpy as np

from .. import _platform
from .followups import Step
from .pack_state import PackState


class _File(NamedTuple):
    path: str
    identity: tuple[int, int]  # Its device and inode.

    def is_there(self) -> bool:
        return _file_at(self.path) == self


_files: weakref.WeakKeyDictionary[mmap.mmap, _File | None] = weakref.WeakKeyDictionary()
# What has been mapped for views that arrived. Each mapping takes a descriptor, and a map may return thousands of rows.
_roots: weakref.WeakValueDictionary[tuple[_File, str, int, int], Any] = weakref.WeakValueDictionary()


def _file_at(path: Any) -> _File | None:
    try:
        status = os.stat(path)
    except (OSError, TypeError):
        return None
    return _File(os.fspath(path), (status.st_dev, status.st_ino))


def root_of(array: Any) -> Any:
    """Return the whole ``np.memmap`` that an array is a view of, unless writes to that stay in memory."""
    while array is not None:
        # as_strided and memoryviews stand in the chain of bases with objects of their own.
        base = array.obj if type(array) is memoryview else getattr(array, "base", None)
        if isinstance(base, mmap.mmap):
            return array if isinstance(array, np.memmap) and array.mode != "c" else None
        array = base
    return None


def map_again(address: int, nbytes: int) -> Any:
    """Return a ``np.memmap`` of the bytes at an address, if they are those of a file and that can be reached."""
    mapping = _platform.mapping_at(address)
    if mapping is None or not mapping.shared or (file := _file_at(mapping.reachable_path())) is None:
        return None
    return _map(*file, "r+" if mapping.writable else "r", mapping.offset, nbytes)


def _file_of(root: Any) -> _File | None:
    known = _files.get(root.base)
    if known is None or not known.is_there():
        if _platform.LINUX:  # The name that it was opened under may be another file's by now.
            mapping = _platform.mapping_at(root.ctypes.data)
            _files[root.base] = known = _file_at(mapping and mapping.reachable_path())
        else:
            known = _files.setdefault(root.base, _file_at(root.filename))
    return known if known is not None and known.is_there() else None


def refer(root: Any, packing: PackState) -> Step | None:
    """Return what unpickles as a new mapping of the same bytes, if the receiver can reach their file."""
    if id(root) not in packing.memo:  # Views share one mapping, so that numpy can still tell where they overlap.
        if packing.remote or not root.nbytes or (file := _file_of(root)) is None:
            return None
        if packing.reply and _platform.is_our_descriptor(file.path):  # It closes when the job's result is dropped.
            return None
        mode = "r" if root.mode == "r" else "r+"
        packing.memo[id(root)] = root, Step(_map, (*file, mode, root.offset, root.nbytes))
    reference: Step = packing.memo[id(root)][1]
    return reference


def _map(path: str, identity: tuple[int, int], mode: Any, offset: int, nbytes: int) -> Any:
    if not (file := _File(path, identity)).is_there():
        raise FileNotFoundError(f"the file of a np.memmap, {path}, was deleted or replaced while the array was sent")
    root: Any = _roots.get(key := (file, mode, offset, nbytes))
    if root is None:
        root = _roots.setdefault(key, np.memmap(path, np.uint8, mode, offset, nbytes))
        _files[root.base] = file
    return root
