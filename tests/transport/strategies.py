"""Arrays of every dtype and layout."""

import numpy as np
from hypothesis import strategies as st
from hypothesis.extra import numpy as npst

PADDED = np.dtype([("flag", "u1"), ("at", "M8[ms]"), ("xy", ">f4", (2,))], align=True)

dtypes = st.one_of(
    npst.scalar_dtypes(),
    npst.byte_string_dtypes(min_len=1),
    npst.unicode_string_dtypes(min_len=1),
    npst.nested_dtypes(max_leaves=3, max_itemsize=64).filter(lambda dtype: dtype.itemsize and not dtype.shape),
    st.sampled_from([PADDED, np.dtype("V5"), np.dtype(np.longdouble), np.dtype("i4", metadata={"unit": "m"})]),
)
# On both sides of the sizes at which an array leaves the pipe, and the event loop.
shapes = npst.array_shapes(min_dims=0, max_dims=3, min_side=0, max_side=5) | st.sampled_from([(9001,), (300, 250)])

LAYOUTS = {
    "whole": lambda a: a,
    "transposed": lambda a: a.T,
    "reversed": lambda a: np.flip(a) if a.ndim else a,
    "strided": lambda a: a[1::2] if a.ndim else a,
    "inner": lambda a: a[..., 1:-1] if a.ndim else a,
    "new axis": lambda a: a[None],
    "broadcast": lambda a: np.broadcast_to(a, (2, *a.shape)),
    "field": lambda a: a[a.dtype.names[-1]] if a.dtype.names else a,
    "read-only": lambda a: read_only(a),
}
layouts = st.lists(st.sampled_from(sorted(LAYOUTS)), max_size=3)


def read_only(array):
    view = array.view()
    view.flags.writeable = False
    return view


def laid_out(array, steps):
    for step in steps:
        array = LAYOUTS[step](array)
    return array


def noise(shape, dtype):
    """An ordinary array of arbitrary bytes."""
    array = np.empty(shape, dtype)
    if array.nbytes:
        array.reshape(-1).view("u1")[:] = np.random.default_rng(array.nbytes).integers(256, size=array.nbytes)
    return array


def contents(array):
    """What a copy must preserve: everything but the layout and the padding."""
    if array.dtype.names:
        return array.dtype, array.shape, [contents(array[name]) for name in array.dtype.names]
    return array.dtype, array.dtype.metadata, array.shape, array.tobytes()
