"""Shared arrays and their views travel by reference."""

import functools
import types

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from numpy.lib.stride_tricks import as_strided, sliding_window_view

import aiopool

from ..support import identity
from .strategies import contents, dtypes, laid_out, layouts, noise, read_only, shapes

pytestmark = pytest.mark.quick

one_pool = settings(suppress_health_check=[HealthCheck.function_scoped_fixture], max_examples=60)


def placement(array):
    return array.ctypes.data if array.size else None, array.shape, array.strides, array.dtype, array.flags.writeable


def fill(array, value):
    array[...] = value


@given(shapes, dtypes)
def test_empty_and_zeros_match_numpy(shape, dtype):
    for order in "CF":
        model = np.zeros(shape, dtype, order)
        aiopool.empty(shape, dtype, order)[...] = noise(shape, dtype)  # So that the next one is recycled and dirty.
        array = aiopool.zeros(shape, dtype, order)
        assert type(array) is np.ndarray
        assert aiopool.is_shared(array)
        assert contents(array) == contents(model)
        assert (array.flags.writeable, array.flags.aligned, array.flags[order]) == (True, True, True)


@pytest.mark.parametrize("shape", [3, np.int8(3), (2, np.uint64(3)), [2, 0], (), np.array([2, 3]), np.array(4)])
@pytest.mark.parametrize("dtype", [float, "U", "S", "(2,3)i2", None])
def test_shapes_and_dtypes_are_read_as_numpy_reads_them(shape, dtype):
    assert contents(aiopool.zeros(shape, dtype)) == contents(np.zeros(shape, dtype))


@pytest.mark.parametrize("make", [aiopool.empty, aiopool.zeros])
@pytest.mark.parametrize(
    ("args", "error", "words"),
    [
        ((-1,), ValueError, "shape"),
        (((2, 1.5),), TypeError, "shape"),
        ((None,), TypeError, "shape"),
        ((3, object), TypeError, "Python objects"),
        ((3, [("a", "O")]), TypeError, "Python objects"),
        ((3, np.dtypes.StringDType()), TypeError, "Python objects"),
        ((3, "nonsense"), TypeError, "nonsense"),
        ((3, float, "X"), ValueError, "order"),
        ((1 << 50,), MemoryError, "No shared memory"),
        ((10**30,), MemoryError, "No shared memory"),
    ],
)
def test_bad_requests_are_refused(make, args, error, words):
    with pytest.raises(error, match=words):
        make(*args)


@one_pool
@given(shapes, dtypes, layouts)
def test_share_copies_once(drive, shape, dtype, steps):
    source = laid_out(noise(shape, dtype), steps)
    copy = drive(lambda _: aiopool.share(source))
    assert contents(copy) == contents(source)
    assert (type(copy), copy.flags.writeable) == (np.ndarray, True)
    assert (aiopool.is_shared(copy), aiopool.is_shared(source)) == (True, False)


async def test_share_takes_lists_and_copies_what_is_already_shared():
    first = await aiopool.share([[1, 2], [3, 4]])
    second = await aiopool.share(first)
    assert second.tolist() == [[1, 2], [3, 4]]
    assert not np.shares_memory(first, second)


async def test_share_refuses_what_it_would_spoil():
    with pytest.raises(TypeError, match="mask"):
        await aiopool.share(np.ma.array([1, 2], mask=[True, False]))
    with pytest.raises(TypeError, match="Python objects"):
        await aiopool.share([{}, {}])


def test_only_views_are_shared():
    array = aiopool.zeros(8)
    for other in array.copy(), array + 1, array[[0, 1]], array[0], np.frombuffer(bytes(8)), [1], None:
        assert not aiopool.is_shared(other)


@one_pool
@given(shapes, dtypes, layouts)
def test_any_view_goes_and_comes_back_by_reference(drive, shape, dtype, steps):
    array = aiopool.empty(shape, dtype)
    array[...] = noise(shape, dtype)
    view = laid_out(array, steps)
    seen, back = drive(lambda pool: pool.schedule(lambda a: (contents(a), a), view))
    assert seen == contents(view)
    assert placement(back) == placement(view)
    assert aiopool.is_shared(back)
    cut_there = drive(lambda pool: pool.schedule(laid_out, array, steps))
    assert placement(cut_there) == placement(view)


@one_pool
@given(shapes, dtypes, layouts)
def test_a_write_changes_the_view_and_nothing_else(drive, shape, dtype, steps):
    array, model = aiopool.zeros(shape, dtype), np.zeros(shape, dtype)
    view = laid_out(array, steps)
    values = noise(view.shape, view.dtype)
    if view.flags.writeable:
        drive(lambda pool: pool.schedule(fill, view, values))
        fill(laid_out(model, steps), values)
    else:
        with pytest.raises(ValueError, match="read-only"):
            drive(lambda pool: pool.schedule(fill, view, values))
    assert contents(array) == contents(model)


class Tagged(np.ndarray):
    pass


@pytest.mark.parametrize(
    "cut",
    [
        lambda a: as_strided(a[1:], (3,), (16,)),
        lambda a: sliding_window_view(a, 3, writeable=True),
        lambda a: np.frombuffer(memoryview(a), offset=8),
        lambda a: np.ctypeslib.as_array(np.ctypeslib.as_ctypes(a)),
        lambda a: np.from_dlpack(a[2:]),
        lambda a: np.broadcast_arrays(a, np.zeros((2, 8)))[0],
        lambda a: a.view("u1")[3:27].view("f8"),
        lambda a: a.view("c16").imag,
        lambda a: a[3, ...],
        lambda a: a.view(Tagged),
        lambda a: a.view([("x", "f8")]).view(np.recarray),
        lambda a: np.ma.array(a, mask=np.arange(8) > 5),
    ],
)
def test_views_made_in_unusual_ways_are_found(drive, cut):
    view = cut(aiopool.zeros(8))
    back = drive(lambda pool: pool.schedule(identity, view))
    assert aiopool.is_shared(view)
    assert (type(back), back.ctypes.data, back.strides) == (type(view), view.ctypes.data, view.strides)


async def test_a_shared_mask_is_written_too(processes):
    masked = np.ma.array(aiopool.zeros(3), mask=aiopool.zeros(3, bool))

    def hide(array):
        array[0], array[1] = 5, np.ma.masked

    await processes.schedule(hide, masked)
    assert masked.tolist() == [5, None, 0]


async def test_it_is_found_wherever_it_sits(processes):
    array = aiopool.zeros(6)
    boxed = np.empty(1, object)
    boxed[0] = array[5:]

    class Holder:
        on_class = array[4:5]

    def job(nested, holder, objects, default=array[1:2], *, keyword):
        for part in array[:1], default, keyword, nested["a"][0].view, holder.on_class, objects[0]:
            part += 1

    nested = {"a": [types.SimpleNamespace(view=array[3:4])]}
    await processes.schedule(functools.partial(job, keyword=array[2:3]), nested, Holder(), boxed)
    assert array.tolist() == [1] * 6


async def test_a_job_sees_writes_made_while_it_runs(processes, gate):
    array = aiopool.zeros(1)
    job = processes.submit(lambda a: gate.hold(a)[0], read_only(array))
    await gate.entered()
    array[0] = 7
    gate.open()
    assert await job == 7


@pytest.mark.parametrize("length", [0, 5, 1_000_000])
async def test_an_array_made_by_a_worker_outlives_its_pool_and_serves_another(make_pool, length):
    first, second = await make_pool("process", 1), await make_pool("process", 1)
    array = await first.schedule(aiopool.zeros, length)
    await first.aclose()
    await second.schedule(fill, array, 3)
    assert aiopool.is_shared(array)
    assert np.array_equal(array, np.full(length, 3))


async def test_an_error_can_carry_one(processes):
    array = aiopool.zeros(4)

    def fail():
        raise KeyError(array[1:])

    with pytest.raises(KeyError) as caught:
        await processes.schedule(fail)
    assert placement(caught.value.args[0]) == placement(array[1:])
    del caught


async def test_a_row_of_a_structured_array_is_a_view_too(processes):
    def move(row):
        row["x"] += 1
        return row

    shared, ordinary = aiopool.zeros(100, [("x", float), ("y", int)]), np.zeros(100, [("x", float)])
    rows = await processes.map(move, shared)
    rows[7]["y"] = 5
    assert (shared["x"].tolist(), shared["y"][7]) == ([1] * 100, 5)
    await processes.map(move, ordinary)
    assert not ordinary["x"].any()
