"""What a job is told when it writes to its copy of an array, where the caller would expect to see that write."""

from __future__ import annotations

import re

from .._errors import add_note, describe

_ADVICE = (
    "In parallel_for and parallel_reduce, ordinary arrays reach other processes as read-only copies. To write to one, "
    "make it with aiopool.share or aiopool.empty, or return the result with map_blocks."
)
# numpy, numba, Cython, pybind11 and Python itself each have their own words for it.
_REFUSAL = re.compile(r"read-?only|read-write|writ(e)?able|not acceptable", re.IGNORECASE)
_SUBJECT = re.compile(r"\b(array|buffer|assignment destination|memory(view)?|bytes-like|base|object)\b", re.IGNORECASE)


def lost_write() -> ValueError:
    """Return the error for a write that took no notice of the flag, as those of ``np.add.at`` and torch do."""
    return ValueError(f"An array was written to during the call, and the write would be lost. {_ADVICE}")


def lost_memmap_write() -> ValueError:
    return ValueError(
        "The job wrote to a np.memmap whose file its worker cannot reach, so it had a copy and the write would be "
        "lost. Map a named file and use backend='process', or return the result."
    )


def explain_read_only(error: Exception) -> None:
    """Add a note to an error that is about writing to a read-only array."""
    text = describe(error)
    if not isinstance(error, OSError) and _REFUSAL.search(text) and _SUBJECT.search(text) and _ADVICE not in text:
        add_note(error, _ADVICE)
