"""Memory as the kernel and the allocator see it."""

import gc
import tracemalloc
from contextlib import contextmanager


def family_bytes():
    """The memory of this process and its descendants. A page that several of them share counts once."""
    import psutil

    me = psutil.Process()
    return sum(process.memory_full_info().pss for process in (me, *me.children(recursive=True)))


@contextmanager
def allocations():
    """Yield a function that returns the most bytes that Python and numpy have held since the block began."""
    gc.collect()
    tracemalloc.start()
    try:
        yield lambda: tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
