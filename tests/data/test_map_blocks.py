"""`map_blocks` against plain numpy."""

import asyncio
import tracemalloc

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import aiopool

from ..support import identity


def window_sum(array, axis, reach):
    """Each row plus its neighbours up to ``reach`` away, where there are any."""
    rows = np.moveaxis(array, axis, 0)
    total = rows.copy()
    for shift in range(1, reach + 1):
        total[shift:] += rows[:-shift]
        total[:-shift] += rows[shift:]
    return np.moveaxis(total, 0, axis)


@st.composite
def cases(draw):
    shape = draw(st.lists(st.integers(0, 9), min_size=1, max_size=3))
    return {
        "shape": shape,
        "axis": draw(st.integers(-len(shape), len(shape) - 1)),
        "halo": draw(st.integers(0, 4)),
        "block_size": draw(st.none() | st.integers(0, 5)),
        "layout": draw(st.sampled_from(["plain", "fortran", "reversed", "shared"])),
        "target": draw(st.sampled_from(["new", "given", "shared", "input", "flipped input"])),
    }


async def check_case(pool, shape, axis, halo, block_size, layout, target):
    array = np.random.default_rng(0).integers(0, 1000, shape)
    if layout == "shared":
        array = await aiopool.share(array)
    elif layout != "plain":
        array = np.asfortranarray(array) if layout == "fortran" else np.flip(array)
    expected = window_sum(array, axis, halo) + 1
    outs = {"given": np.empty(shape), "shared": aiopool.empty(shape), "input": array, "flipped input": np.flip(array)}
    out = outs.get(target)
    result = await pool.map_blocks(
        lambda block: window_sum(block, axis, halo) + 1, array, out=out, axis=axis, halo=halo, block_size=block_size
    )
    assert result is out or (out is None and result.dtype == expected.dtype)
    assert np.array_equal(result, expected)


async def test_any_axis_halo_layout_and_output_give_numpys_answer(pool):
    loop = asyncio.get_running_loop()

    @given(cases())
    def check(case):
        asyncio.run_coroutine_threadsafe(check_case(pool, **case), loop).result()

    await asyncio.to_thread(check)


@pytest.mark.parametrize("in_place", [False, True])
async def test_a_large_array_with_a_halo(pool, in_place):
    array = np.arange(1_000_000).reshape(2000, 500)
    expected = window_sum(array, 0, 2)
    result = await pool.map_blocks(
        lambda block: window_sum(block, 0, 2), array, halo=2, out=array if in_place else None
    )
    assert np.array_equal(result, expected)


async def test_inputs_and_output_may_differ_in_other_axes_and_dtype(pool):
    image, limits = np.random.default_rng(0).random((300, 20, 3)), np.linspace(0, 1, 300)
    result = await pool.map_blocks(lambda pixels, limit: pixels.mean(2) > limit[:, None], image, limits)
    assert result.dtype == bool
    assert np.array_equal(result, image.mean(2) > limits[:, None])


async def test_an_empty_input_gives_the_shape_and_dtype_that_fn_would(pool):
    result = await pool.map_blocks(lambda block: block[:, :2].astype("f4"), np.empty((0, 5)))
    assert (result.shape, result.dtype) == ((0, 2), "f4")


@pytest.mark.parametrize(
    "array",
    [
        np.array([{"a": item} for item in range(40)]),
        np.arange(40).astype("M8[D]"),
        np.arange(40, dtype=">i4"),
        np.array([(item, "ab") for item in range(40)], "i2,U2"),
        np.ma.masked_greater(np.arange(40), 25),
    ],
    ids=["objects", "dates", "big-endian", "records", "masked"],
)
async def test_unusual_arrays_reach_fn_as_they_are(pool, array):
    def check(block):
        assert (type(block), block.dtype) == (type(array), array.dtype)
        return block

    assert (await pool.map_blocks(check, array)).tolist() == array.tolist()
    copy = array.copy()
    assert (await pool.map_blocks(check, copy, out=copy, halo=1)).tolist() == array.tolist()


async def test_lists_and_async_functions_work(pool):
    async def double(block):
        await asyncio.sleep(0)
        return [2 * item for item in block]

    assert (await pool.map_blocks(double, [1, 2, 3])).tolist() == [2, 4, 6]


async def test_blocks_do_not_depend_on_the_workers(pool, make_pool):
    def lengths(block):
        return np.full(len(block), len(block))

    array = np.zeros(300_001)
    here, alone = await pool.map_blocks(lengths, array), await (await make_pool("thread", 1)).map_blocks(lengths, array)
    assert np.array_equal(here, alone)
    assert here[0] < len(array)
    assert (await pool.map_blocks(lengths, np.zeros(7), block_size=3)).tolist() == [3] * 6 + [1]


async def test_a_memmap_is_never_loaded_whole(make_pool, backend, tmp_path):
    pool = await make_pool(backend)
    source = np.memmap(tmp_path / "sparse", "f8", "w+", shape=(4096, 8192))
    source[::512, 0] = 1
    seen = []
    tracemalloc.start()
    try:
        sums = await pool.map_blocks(
            lambda block: block.sum(1), source, progress=lambda *_: seen.append(pool.stats().shared_bytes)
        )
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert np.flatnonzero(sums).tolist() == list(range(0, 4096, 512))
    assert peak + max(seen) < source.nbytes / 4


async def test_a_memmap_may_be_rewritten_in_place(pool, tmp_path):
    array = np.memmap(tmp_path / "data", "i8", "w+", shape=50_000)
    array[:] = np.arange(50_000)
    await pool.map_blocks(lambda block: window_sum(block, 0, 1), array, out=array, halo=1)
    assert np.array_equal(np.fromfile(tmp_path / "data", "i8"), window_sum(np.arange(50_000), 0, 1))


@pytest.mark.parametrize(
    ("fn", "out", "error", "text"),
    [
        (lambda block: block[1:], None, ValueError, "must return length 5"),
        (lambda block: block.sum(), None, ValueError, "must return length 5"),
        (lambda block: None, None, ValueError, "must return length 5"),
        (lambda block: block[:, None], np.empty((10, 3)), ValueError, r"out needs \(5, 3\)"),
        (lambda block: block / 2, np.empty(10, int), TypeError, "float64 .* cannot be cast safely"),
        (lambda block: block * 100, np.empty(10, "i1"), TypeError, "cannot be cast safely"),
        (lambda block: block / 2 if block[0] else block, None, TypeError, "first block's result"),
    ],
)
async def test_a_result_that_does_not_fit_is_an_error(pool, fn, out, error, text):
    with pytest.raises(error, match=text):
        await pool.map_blocks(fn, np.arange(10), out=out, block_size=5)


@pytest.mark.parametrize(
    ("arrays", "options", "error", "text"),
    [
        ([], {}, TypeError, "at least one array"),
        ([np.ones(4), np.ones(5)], {}, ValueError, r"arrays\[1\] has length 5 but arrays\[0\] has 4"),
        ([np.ones(4), 2.0], {}, ValueError, r"axis 0 is out of range for arrays\[1\]"),
        ([np.ones(4)], {"out": np.ones(5)}, ValueError, "out has length 5"),
        ([np.ones(4)], {"out": [0] * 4}, TypeError, "out must be"),
        ([np.ones(4)], {"out": np.broadcast_to(0.0, 4)}, ValueError, "out is read-only"),
        ([np.ones(4)], {"axis": 1}, ValueError, "axis 1"),
        ([np.ones(4)], {"halo": -1}, ValueError, "halo"),
        ([np.ones(4)], {"block_size": 1.5}, TypeError, "block_size"),
    ],
)
async def test_a_bad_argument_is_refused_by_name(arrays, options, error, text):
    with pytest.raises(error, match=text):
        await aiopool.Pool().map_blocks(identity, *arrays, **options)


@pytest.mark.parametrize("kind", ["thread"])
async def test_no_slice_is_narrower_than_the_stencil(pool):
    def smooth(block):
        return np.convolve(block, np.ones(5), "same")

    for length in [*range(5, 70), 257, 2**21 + 1]:
        values = np.arange(float(length))
        assert np.array_equal(await pool.map_blocks(smooth, values, halo=2), smooth(values))


async def test_a_mask_and_its_fill_value_come_through(pool):
    values = np.arange(1000.0)
    out = np.ma.array(aiopool.zeros(1000), mask=np.zeros(1000, bool))
    await pool.map_blocks(lambda block: np.ma.masked_greater(block, 900), values, out=out)
    assert out.mask.tolist() == (values > 900).tolist()
    for dtype, fill_value in (float, -9999), (np.int8, None), (np.uint8, 7):
        masked = np.ma.array(np.ones(1000, dtype), mask=values > 900, fill_value=fill_value)
        doubled = await pool.map_blocks(lambda block: block + block, masked)
        assert np.array_equal(doubled.astype(float).filled(), (masked + masked).astype(float).filled())


@pytest.mark.parametrize("shift", [0, 3])
async def test_two_maps_of_one_file_are_the_same_data(pool, tmp_path, shift):
    values, path = np.arange(1000) ** 2, tmp_path / "values"
    values.tofile(path)
    source = np.lib.stride_tricks.as_strided(np.memmap(path, values.dtype, "r"), (1000 - shift,))
    (tmp_path / "link").hardlink_to(path)
    out = np.memmap(tmp_path / "link", values.dtype, "r+", offset=shift * values.itemsize)
    await pool.map_blocks(lambda block: window_sum(block, 0, 1), source, out=out, halo=1)
    assert np.array_equal(out, window_sum(values[: 1000 - shift], 0, 1))


def centre_then_sum(block):
    block -= 7
    return window_sum(block, 0, 2)


@pytest.fixture(params=["ordinary", "shared", "memmap", "masked"])
def make_values(request, tmp_path):
    """Makes a writable array in each kind of memory. A fixture's own value would outlive the check for leaks."""

    async def make():
        values = np.random.default_rng(0).integers(0, 1000, 200)
        if request.param == "memmap":
            values.tofile(tmp_path / "values")
            return np.memmap(tmp_path / "values", values.dtype, "r+")
        if request.param == "masked":
            return np.ma.masked_greater(await aiopool.share(values), 990, copy=False)
        return await aiopool.share(values) if request.param == "shared" else values

    return make


async def test_fn_may_change_slices_that_other_blocks_overlap(pool, make_values):
    def difference(left, right):
        right -= left
        left[...] = 0
        return right

    values = await make_values()
    original = values.copy()
    result = await pool.map_blocks(centre_then_sum, values, halo=2)
    assert result.tolist() == centre_then_sum(original.copy()).tolist()
    result = await pool.map_blocks(difference, values[:-1], values[1:])
    assert result.tolist() == (original[1:] - original[:-1]).tolist()
    result = await pool.map_blocks(difference, values, values[::-1])
    assert result.tolist() == (original[::-1] - original).tolist()
    assert values.tolist() == original.tolist()


async def test_fn_may_change_slices_that_out_overlaps(pool, make_values):
    def negate(block):
        block *= -1
        return block

    values = await make_values()
    for fn, source, out, halo in [
        (centre_then_sum, values, values, 2),
        (centre_then_sum, values[:-3], values[3:], 2),
        (negate, values, values, 0),
        (negate, values[:-1], values[1:], 0),
    ]:
        expected = fn(source.copy())
        await pool.map_blocks(fn, source, out=out, halo=halo)
        assert out.tolist() == expected.tolist()


async def test_fn_may_change_a_slice_without_a_halo(pool, make_values):
    values = await make_values()
    expected = (values + 1).tolist()
    assert (await pool.map_blocks(lambda block: np.add(block, 1, out=block), values)).tolist() == expected


async def test_fn_may_change_windows_that_overlap_each_other(pool):
    def total(windows):
        sums = windows.sum(1)
        windows[...] = 0
        return sums

    windows = np.lib.stride_tricks.sliding_window_view(np.arange(100), 3, writeable=True)
    expected = windows.sum(1)
    assert np.array_equal(await pool.map_blocks(total, windows), expected)


@pytest.mark.parametrize("kind", ["thread"])
async def test_threads_copy_no_slice_that_is_safe_as_it_is(pool):
    def are_views(*blocks):
        return np.full(len(blocks[0]), all(np.shares_memory(block, points) for block in blocks))

    points = np.zeros((100, 2))
    assert (await pool.map_blocks(are_views, points[:, 0], points[:, 1], points)).all()
    assert (await pool.map_blocks(are_views, np.broadcast_to(points, points.shape), halo=1)).all()
