"""A function may return the same buffer again and again, however its items are batched."""

import numbers
import operator
import threading
from fractions import Fraction

import numpy as np
import pytest

_own = threading.local()


def scratch(length):
    if not hasattr(_own, "buffer"):
        _own.buffer = np.zeros(100_000)
    return _own.buffer[:length]


def fill(value, length=1):
    buffer = scratch(length)
    buffer[:] = value
    return buffer


def refill(container, key, value):
    container[key] = value
    return container


class Total(numbers.Number):
    def set(self, value):
        self.value = value
        return self


# Each returns something that holds its argument, and says how to read that back.
SHAPES = {
    "array": (fill, lambda result: result[0]),
    "large array": (lambda item: fill(item, 10_000), lambda result: result[-1]),
    "array in a tuple": (lambda item: (..., fill(item)), lambda result: result[1][0]),
    "list": (lambda item: refill(vars(_own).setdefault("list", [0]), 0, item), operator.itemgetter(0)),
    "dict": (lambda item: refill(vars(_own).setdefault("dict", {}), "k", item), operator.itemgetter("k")),
    "list in a dict": (lambda item: {"k": SHAPES["list"][0](item)}, lambda result: result["k"][0]),
    "number": (Fraction, int),
    "mutable number": (lambda item: vars(_own).setdefault("total", Total()).set(item), operator.attrgetter("value")),
}
copying = pytest.mark.parametrize("kind", ["process", "process executor"])


@copying
@pytest.mark.parametrize("iterated", [False, True])
async def test_each_result_of_a_map_is_as_its_item_left_it(pool, iterated):
    for name, (fn, read) in SHAPES.items():
        mapped = pool.map(fn, range(500))
        results = [result async for result in mapped] if iterated else await mapped
        assert list(map(read, results)) == list(range(500)), name


@copying
async def test_each_block_of_a_reduction_is_too(pool):
    total = await pool.parallel_reduce(500, lambda start, stop: fill(start), operator.add, block_size=1)
    assert total.tolist() == [sum(range(500))]


async def test_each_block_of_an_array_is_too(pool):
    values = np.arange(10_000.0)
    doubled = await pool.map_blocks(lambda x: np.multiply(x, 2, out=scratch(len(x))), values, block_size=50)
    assert np.array_equal(doubled, 2 * values)


@pytest.mark.parametrize("kind", ["thread"])
async def test_so_is_a_block_that_ends_before_the_first(pool):
    others_done = threading.Event()

    def double(x):
        if x[0] == 0:
            assert others_done.wait(30)
        elif x[0] == 7:
            others_done.set()
        return fill(2 * x[0])

    assert (await pool.map_blocks(double, np.arange(8.0), block_size=1)).tolist() == list(range(0, 16, 2))


def _where():
    return threading.current_thread() is threading.main_thread()


class TellsWhereItIsUnpickled:
    def __reduce__(self):
        return _where, ()


@copying
async def test_a_large_result_in_mid_chunk_is_unpickled_off_the_loop(pool):
    def fn(item):
        return [TellsWhereItIsUnpickled(), bytes(1 << 20)] if item % 1000 == 999 else item

    assert [result[0] for result in (await pool.map(fn, range(5000)))[999::1000]] == [False] * 5
