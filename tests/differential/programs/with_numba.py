"""Programs that use numba."""

import numba
import numpy as np

import aiopool
from tests.differential.runner import main
from tests.differential.table import Blocks, Items, Ranges, program


@numba.njit
def square(x):
    return x * x


@numba.njit(nogil=True)
def fill(start, stop, out):
    for index in range(start, stop):
        out[index] = square(index)


@numba.vectorize(["float64(float64)"])
def halve(x):
    return x / 2


@program
def compiled_function():
    return Items(square)


@program
def compiled_loop_over_a_shared_array():
    out = aiopool.zeros(50)
    return Ranges(fill, 50, (out,), written=lambda: out)


@program
def compiled_ufunc_in_blocks():
    return Blocks(halve, [np.arange(50.0)], {"block_size": 9})


if __name__ == "__main__":
    main()
