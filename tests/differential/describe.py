"""Turns a value into text, such that two values have the same text only if a program could not tell them apart."""

import enum
import re
import sys
import types
import zlib
from collections import deque

import numpy as np

import aiopool

COPY = " (a copy of the class)"
OWN_NOTE = "Note:"  # Starts the notes that programs add. The pool adds others, such as the item's index.


def describe(value, parents=()):
    if id(value) in parents:
        return f"<cycle {parents[::-1].index(id(value))} up>"
    if isinstance(value, type):
        return f"class {_name(value)}"
    parts = _parts(value)
    if isinstance(parts, str):
        return f"{_name(type(value))}({parts})"
    return f"{_name(type(value))}({', '.join(describe(part, (*parents, id(value))) for part in parts)})"


def abridge(text):
    return text if len(text) <= 400 else f"{text[:380]}... crc {zlib.crc32(text.encode()):x}"


def _name(cls):
    found = sys.modules.get(cls.__module__)
    for word in cls.__qualname__.split("."):
        found = getattr(found, word, None)
    name = cls.__qualname__ if cls.__module__ == "builtins" else f"{cls.__module__}.{cls.__qualname__}"
    is_copy = found is not cls and (isinstance(found, type) or cls.__module__ == "__main__") and "<" not in name
    return name + COPY * is_copy


def _parts(value):
    """The text of a simple value, or else the values that it is made of."""
    match value:
        case enum.Enum():
            return [value.name, value.value, value is type(value)(value.value)]
        case BaseException():
            return _error_parts(value)
        case np.ndarray():
            return _array_parts(value)
        case types.FunctionType():
            return value.__qualname__
        case int() | float() | complex() | str() | bytes() | bytearray():
            return abridge(repr(value))
        case dict():
            return [*value.items(), *_attributes(value).items()]
        case list() | tuple() | deque():
            return [*value, *_attributes(value).items()]
        case set() | frozenset():
            return ", ".join(sorted(map(describe, value)))
    if (parts := _library_parts(value)) is not None:
        return parts
    if type(value).__repr__ is object.__repr__ or type(value).__module__.startswith(("__main__", "tests.")):
        return sorted(_attributes(value).items())
    return re.sub(r" at 0x[0-9a-f]+", "", repr(value))


def _attributes(value):
    slots = [name for cls in type(value).__mro__ for name in vars(cls).get("__slots__", ()) if name[0] != "_"]
    return {name: getattr(value, name) for name in slots if hasattr(value, name)} | getattr(value, "__dict__", {})


def _error_parts(error):
    if type(error) is aiopool.JobError and error.__cause__ is not None:  # Its wording is the pool's to choose.
        return [error.__cause__]
    attributes = _attributes(error)
    notes = [note for note in attributes.pop("__notes__", ()) if note.startswith(OWN_NOTE)]
    for name in "errno", "filename", "filename2", "lineno", "offset", "name", "path", "reason", "code", "exceptions":
        if hasattr(error, name):  # Built-in errors keep these outside their __dict__.
            attributes[name] = getattr(error, name)
    return [str(error), error.args, dict(sorted(attributes.items())), notes, error.__cause__]


def _array_parts(array):
    plain = np.asarray(array)
    if plain.size <= 32 or plain.dtype.kind in "OTV":
        contents = plain.tolist()
    else:
        contents = f"crc {zlib.crc32(plain.tobytes()):x}"
    extras = {name: getattr(array, name) for name in ("mask", "fill_value", "unit", "label") if hasattr(array, name)}
    return [f"{array.dtype!r} {array.shape}", contents, extras]


def _library_parts(value):
    """For the types whose ``repr`` rounds or leaves things out."""
    match type(value).__module__.partition(".")[0], type(value).__name__:
        case "pandas", "DataFrame":
            return [value.columns, value.attrs, *(column for _, column in value.items())]
        case "pandas", "Series":
            return [value.name, repr(value.dtype), value.index, value.to_numpy(), value.attrs]
        case "pandas", name if name.endswith("Index"):
            return [list(value.names), repr(value.dtype), value.to_numpy()]
        case "xarray", "DataArray" | "Dataset":
            return [value.to_dict(data="array")]
        case "scipy", _ if hasattr(value, "toarray"):
            return [value.nnz, value.toarray()]
        case "astropy", "Table" | "QTable":
            return [dict(value.columns), dict(value.meta)]
        case "torch", "Tensor" | "Parameter":
            return [str(value.dtype), value.requires_grad, value.detach().to_dense().tolist()]
    return None
