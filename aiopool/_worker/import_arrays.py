"""Fails a job that touches a shared array which this worker made as it imported a module, as that is not the caller's.

Such arrays lie in regions of their own. Between imports, blank pages stand in for a region, and the kernel knows
whether any of them has been read or written, by whatever way a job got there.
"""

from __future__ import annotations

import bisect
import ctypes
import mmap
import os
from typing import Any

from .. import _platform
from .._errors import SerializationError
from .._pickling import guards

_SMALLEST_REGION = 16 << 20  # Bytes of address space.


class _Region(guards.Guard):
    def __init__(self, size: int) -> None:
        self.pid, self.size, self.used = os.getpid(), size, 0
        self._fd = _platform.anonymous_file(size)  # What imports have written stays here, for later imports to read.
        self._address = _platform.map_file(self._fd, 0, size)
        self._starts: list[int] = []  # The first page of each array.
        self._makers: list[str] = []  # The module that made it.
        self._blank = False
        self._touched: int | None = None  # A page that the job had touched before it went on to import something.

    def add(self, nbytes: int, maker: str) -> Any:
        buffer = (ctypes.c_ubyte * nbytes).from_address(self._address + self.used)
        self._starts.append(self.used // mmap.PAGESIZE)
        self._makers.append(maker)
        self.used += nbytes
        return buffer

    def reveal(self) -> None:
        self.changed()
        _platform.map_file(self._fd, 0, self.size, at=self._address)
        self._blank = False

    def hide(self) -> None:
        _platform.map_blank(self._address, self.size)
        self._blank = _platform.first_touched_page(self._address, self.used) is None  # gVisor says that all pages are.

    def changed(self) -> bool:
        if self._touched is None and self._blank:
            self._touched = _platform.first_touched_page(self._address, self.used)
        return self._touched is not None

    def reset(self) -> None:
        self._touched = None
        self.hide()

    def error(self) -> Exception:
        maker = self._makers[bisect.bisect(self._starts, self._touched or 0) - 1]
        return SerializationError(
            f"The job names the shared array that {maker} makes as it is imported. A worker imports that module for "
            "itself, so the job did not have the caller's array. Pass the array as an argument."
        )


_regions: list[_Region] = []


def allocate(nbytes: int, maker: str) -> Any:
    """Return zeroed memory for an array that an import is making."""
    nbytes = -(-max(nbytes, 1) // mmap.PAGESIZE) * mmap.PAGESIZE
    region = _regions[-1] if _regions else None
    if region is None or region.pid != os.getpid() or region.used + nbytes > region.size:
        region = _Region(max(nbytes, _SMALLEST_REGION))
        _regions.append(region)
        guards.standing.append(region)
    return region.add(nbytes, maker)


def reveal() -> None:
    for region in _regions:
        region.reveal()


def hide() -> None:
    for region in _regions:
        region.hide()
