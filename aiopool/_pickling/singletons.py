"""Objects of which each process has its own. A copy of a generator would repeat its numbers on every call, and a copy
of a marker would be mistaken for a value."""

from __future__ import annotations

import sys
from typing import Any

from . import functions, markers

# By the module of their class, which also holds them.
NAMES = {
    "random": ("_inst",),
    "numpy.random.mtrand": ("_rand",),
    "dataclasses": ("MISSING", "KW_ONLY", "_HAS_DEFAULT_FACTORY"),
}


def reducer_for(cls: type) -> Any:
    """Return the reducer for a class that has such an instance, or ``None``."""
    if str(cls.__module__) in NAMES:
        return reduce_singleton
    return markers.reduce_marker if markers.is_marker_class(cls) else None


def reduce_singleton(value: object, packing: object = None) -> Any:
    module = str(type(value).__module__)
    for name in NAMES.get(module, ()):
        if getattr(sys.modules[module], name, None) is value:
            return functions.at_address, (f"{module}:{name}",)
    return NotImplemented
