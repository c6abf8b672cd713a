"""`map_blocks` gives what `fn` gives on the whole input, in its own type, or refuses by name."""

import array
import functools
import itertools
import subprocess
import sys

import numpy as np
import pytest

import aiopool

from ..support import identity

ROWS = 24
on_threads = pytest.mark.parametrize("kind", ["thread"])


def numbers(*shape):
    return np.random.default_rng(0).random(shape or (ROWS, 4))


@pytest.fixture
def pd():
    return pytest.importorskip("pandas")


@pytest.fixture
def xr():
    return pytest.importorskip("xarray")


@pytest.fixture
def units():
    return pytest.importorskip("astropy.units")


class Tagged(np.ndarray):
    def __array_finalize__(self, source):
        self.tags = getattr(source, "tags", None)


class Bare(np.ndarray):
    """Does not hand its attributes on to its views."""


class Timed(np.ndarray):
    """Has an attribute with an item for each row."""

    def __array_finalize__(self, source):
        self.times = getattr(source, "times", None)

    def __getitem__(self, key):
        view = super().__getitem__(key)
        view.times = self.times[key]
        return view


def dressed(cls, values, **attributes):
    view = values.view(cls)
    vars(view).update(attributes)
    return view


def assert_same(got, expected):
    assert type(got) is type(expected)
    package = type(expected).__module__.partition(".")[0]
    if package == "pandas":
        testing = sys.modules["pandas"].testing
        check = testing.assert_frame_equal if got.ndim == 2 else testing.assert_series_equal
        check(got, expected)
        np.testing.assert_equal(got.attrs, expected.attrs)
    elif package == "xarray":
        sys.modules["xarray"].testing.assert_identical(got, expected)
        assert got.dtype == expected.dtype
    else:
        assert got.dtype == expected.dtype
        assert np.asarray(got).shape == expected.shape
        assert np.ndarray.tolist(np.ma.filled(got)) == np.ndarray.tolist(np.ma.filled(expected))
        for name in "unit", "tags", "gain", "hardmask":
            assert getattr(got, name, None) == getattr(expected, name, None)


async def check(pool, fn, *inputs, block_size=4, **options):
    """Four rows make the blocks of a four-column input square, so that its shape does not tell the axes apart."""
    expected = fn(*[value.copy() for value in inputs])
    assert_same(await pool.map_blocks(fn, *inputs, block_size=block_size, **options), expected)


@pytest.mark.filterwarnings("ignore::PendingDeprecationWarning")
async def test_numpys_subclasses_keep_their_type(pool):
    await check(pool, lambda m: m * np.ones((4, 2), int), np.matrix(np.arange(96).reshape(ROWS, 4)))
    records = np.rec.fromarrays([np.arange(ROWS), numbers(ROWS)], names="id,size")
    await check(pool, identity, records, halo=1)
    await check(pool, lambda block: block.id * block["size"], records)
    await check(pool, lambda m: m + 1, np.ma.array(numbers(), mask=numbers() > 0.5, hard_mask=True, fill_value=-1))
    await check(pool, lambda m: m + 1, np.ma.array(dressed(Tagged, numbers(), tags=["a"]), mask=numbers() > 0.5))


async def test_a_subclass_keeps_its_attributes(pool):
    def scale(block):
        block *= block.tags["gain"]
        block.tags["gain"] += 1
        return block

    def tagged():
        return dressed(Tagged, numbers(), tags={"gain": 3})

    assert_same(await pool.map_blocks(scale, tagged(), halo=1), scale(tagged()))
    both = tagged()
    assert await pool.map_blocks(scale, both, out=both, halo=1) is both
    assert both.tolist() == scale(tagged()).tolist()
    bare = dressed(Bare, numbers(), gain=2)
    assert_same(await pool.map_blocks(identity, bare, halo=1), bare)


async def test_attributes_that_cannot_be_joined_are_refused(pool):
    with pytest.raises(ValueError, match="differ in their attribute tags"):
        await pool.map_blocks(lambda block: dressed(Tagged, block, tags=block[0]), numbers(ROWS))
    timed = dressed(Timed, numbers(ROWS), times=np.arange(ROWS))
    with pytest.raises(TypeError, match="Timed whose attribute times"):
        await pool.map_blocks(identity, timed)
    expected = np.asarray(timed) * timed.times
    await pool.map_blocks(lambda block: np.asarray(block) * block.times, timed, out=np.asarray(timed), halo=1)
    assert np.array_equal(np.asarray(timed), expected)


async def test_a_mask_is_never_dropped(pool):
    def hide(block):
        return np.ma.masked_greater(block, 20) if block.max() > 20 else block

    values = np.arange(ROWS)
    out = np.ma.zeros(ROWS, int)
    assert (await pool.map_blocks(hide, values, out=out)).tolist() == hide(values).tolist()
    for out in None, np.zeros(ROWS, int):
        with pytest.raises(TypeError, match="would lose its mask"):
            await pool.map_blocks(hide, values, out=out)


async def test_a_quantity_keeps_its_unit(make_pool, backend, units):
    pool = await make_pool(backend)
    lengths = numbers() * units.km
    await check(pool, lambda q: q**2, lengths, halo=1)
    await check(pool, lambda q: q.to_value("m"), lengths)
    await check(pool, identity, lengths[:0])
    metres = units.Quantity(aiopool.zeros((ROWS, 4)), "m", copy=False)
    assert_same(await pool.map_blocks(identity, lengths, out=metres), lengths.to("m"))
    expected = lengths + 1 * units.m
    assert_same(await pool.map_blocks(lambda q: q + 1 * q.unit / 1000, lengths, out=lengths, halo=1), expected)
    with pytest.raises(TypeError, match="would lose its unit"):
        await pool.map_blocks(identity, lengths, out=np.empty((ROWS, 4)))
    with pytest.raises(ValueError, match="differ in their attribute _unit"):
        await pool.map_blocks(lambda q: q.to("m") if q[0].value else q, np.arange(ROWS) * units.km)


async def test_a_frame_gives_what_the_whole_would(pool, pd):
    for index in [
        None,
        pd.date_range("2020", periods=ROWS, tz="UTC", name="day"),
        np.random.default_rng(0).permutation(ROWS) / 2,
        np.arange(ROWS) % 4,
        pd.MultiIndex.from_product([list("abc"), range(8)], names=["letter", "number"]),
    ]:
        frame = pd.DataFrame(np.where(numbers() > 0.1, numbers(), np.nan), index=index)
        frame.attrs["source"] = ["test"]
        await check_frame(pool, frame)


async def check_frame(pool, frame):
    await check(pool, lambda d: d.std(axis=1), frame)
    await check(pool, lambda d: d.to_numpy().argmax(1), frame)
    await check(pool, lambda d: d.reset_index(drop=True), frame, halo=1)
    await check(pool, lambda d: d.reset_index(drop=True), frame)
    await check(pool, lambda d: d.diff(), frame, halo=1, block_size=1)
    await check(pool, lambda d: d.T, frame)
    await check(pool, lambda d: d.sum(axis=0), frame.T, axis=1)
    await check(pool, lambda d: d * 2, frame.T, axis=-1, halo=1)
    await check(pool, lambda d, s, a: d[0] + s * a, frame, frame[1], numbers(ROWS))
    await check(pool, lambda s: s.rename("other").to_frame(), frame[2], axis=-1)
    await check(pool, lambda d: d.sum(axis=1), frame.iloc[:0])


async def test_pandas_dtypes_come_through(pool, pd):
    frame = pd.DataFrame(
        {
            "hour": np.arange(ROWS) % 4,
            "kind": pd.Categorical(list("abc") * 8, list("cbaz")),
            "count": pd.array([1, None] * 12, "Int8"),
            "name": [f"n{row}" for row in range(ROWS)],
            "any": pd.Series(["a"] * 12 + [None] * 12, dtype=object),
            "when": pd.date_range("2020", periods=ROWS, tz="UTC"),
        }
    )
    await check(pool, identity, frame, halo=1)
    await check(pool, identity, frame, axis=1, block_size=2)
    for column in "hour", "kind", "name", "when", ["kind", "hour"]:
        await check(pool, lambda d, column=column: d.set_index(column), frame)
        await check(pool, lambda d, column=column: d[column], frame)


async def test_a_default_index_counts_on_through_the_blocks(pool, pd):
    def table(block):
        return pd.DataFrame(block, columns=list("abcd"))

    for halo, block_size in (0, 1), (0, 5), (2, 1), (2, 5), (0, 0):
        await check(pool, table, numbers(), halo=halo, block_size=block_size)


@on_threads
async def test_frames_that_do_not_belong_together_are_refused(pool, pd):
    frame, words = pd.DataFrame(numbers()), pd.Series(list("aabb") * 3 + list("ccdd") * 3)
    for fn, inputs, error, text in [
        (pd.get_dummies, [words], ValueError, "differ in their columns"),
        (lambda s: s.astype("category"), [words], TypeError, r"categories \['c', 'd'\]"),
        (lambda s: s.where(s < 20), [pd.Series(range(ROWS))], TypeError, "float64 .* but int64"),
        (lambda s: s.rename(s.iloc[0]), [words], ValueError, "differ in their name"),
        (lambda s: s if s.index[0] else s.to_numpy(), [words], TypeError, "differ in their type"),
        (lambda d: d.sum(axis=0), [frame], ValueError, "lacks the axis that was cut"),
        (lambda d: d.sort_values(0), [frame], ValueError, "order of its rows"),
        (lambda a: pd.Series(a, np.arange(len(a))), [numbers(ROWS)], ValueError, "labelled every block"),
        (lambda a: pd.DataFrame({"id": a}).set_index("id"), [np.arange(ROWS) % 4], ValueError, "labelled every block"),
        (lambda a, b: a + b, [frame, frame[::-1]], ValueError, r"arrays\[1\] and arrays\[0\] have different labels"),
    ]:
        with pytest.raises(error, match=text):
            await pool.map_blocks(fn, *inputs, block_size=4)


@on_threads
async def test_a_frame_over_a_reused_buffer_is_kept_as_it_was(pool, pd):
    scratch = np.empty(4)
    result = await pool.map_blocks(
        lambda a: pd.Series(np.negative(a, out=scratch), copy=False), numbers(ROWS), block_size=4, max_parallelism=1
    )
    assert_same(result, pd.Series(-numbers(ROWS)))


async def test_labelled_slices_may_be_changed_and_overwritten(pool, pd, xr):
    def step(block):
        block -= 0.5
        return block.shift(1) if hasattr(block, "iloc") else block.shift(dim_0=1)

    for wrap, shared in itertools.product([functools.partial(pd.DataFrame, copy=False), xr.DataArray], [False, True]):
        values = await aiopool.share(numbers()) if shared else numbers()
        await check(pool, step, wrap(values), halo=1)
        assert np.array_equal(values, numbers())
        assert await pool.map_blocks(step, wrap(values), out=values, halo=1) is values
        assert np.array_equal(values, step(wrap(numbers())), equal_nan=True)


@pytest.fixture
def cube(xr):
    coords = {"t": ("t", np.arange(ROWS) * 2, {"unit": "s"}), "x": list("abcd"), "run": 7, "w": ("t", numbers(ROWS))}
    values = np.where(numbers() > 0.1, numbers(), np.nan)
    return xr.DataArray(values, coords, ("t", "x"), "heat", {"scale": np.ones(2)})


async def test_a_data_array_gives_what_the_whole_would(pool, cube, xr):
    await check(pool, identity, cube, halo=1)
    await check(pool, lambda d: d.mean("x"), cube)
    await check(pool, lambda d: d.max("t"), cube, axis=1, block_size=1)
    await check(pool, lambda d: d.T, cube, halo=1)
    await check(pool, lambda d: d.expand_dims(z=2), cube)
    await check(pool, lambda d: d.rename(t="time"), cube)
    await check(pool, lambda d, w: d * w, cube, cube.w)
    await check(pool, lambda d: d.to_pandas(), cube)
    await check(pool, lambda d: d.T * 2, cube.variable)
    await check(pool, lambda d: d.mean("x"), cube[:0])
    await check(pool, xr.DataArray, numbers())


@on_threads
async def test_data_arrays_that_do_not_belong_together_are_refused(pool, cube):
    for fn, inputs, text in [
        (lambda d: d.mean("t"), [cube], "lacks the axis that was cut"),
        (lambda d: d.assign_coords(run=d.t.values[0]), [cube], "differ in their coordinate 'run'"),
        (lambda d: d.assign_attrs(top=float(d.max())), [cube], "differ in their attrs"),
        (lambda d: d.sortby("w"), [cube], "order of its rows"),
        (lambda a, b: a + b, [cube, cube[::-1]], "different labels along 't'"),
        (lambda a, b: a + b, [cube[:4], cube[:4].T], r"'x' in arrays\[1\]"),
    ]:
        with pytest.raises(ValueError, match=text):
            await pool.map_blocks(fn, *inputs, block_size=4)
    with pytest.raises(ValueError, match="moved the axis"):
        await pool.map_blocks(lambda d: d.T, cube, out=np.empty((ROWS, 4)), block_size=4)


@on_threads
@pytest.mark.parametrize(
    ("module", "make", "name"),
    [
        ("array", lambda _, values: array.array("d", values), "array.array"),
        ("pandas", lambda pd, values: pd.Index(values), "pandas.Index"),
        ("pandas", lambda pd, values: pd.Categorical(values), "pandas.Categorical"),
        ("xarray", lambda xr, values: xr.Dataset({"a": ("x", values)}), "xarray.Dataset"),
        ("scipy.sparse", lambda sparse, values: sparse.csr_array(values[:, None]), "scipy.csr_array"),
    ],
)
async def test_any_other_type_is_refused_by_name(pool, module, make, name):
    library, values = pytest.importorskip(module), numbers(ROWS)
    with pytest.raises(TypeError, match=rf"arrays\[1\] is a {name}, .* Use "):
        await pool.map_blocks(np.add, values, make(library, values))
    with pytest.raises(TypeError, match=f"fn's result is a {name}"):
        await pool.map_blocks(lambda block: make(library, block), values)


@on_threads
async def test_sequences_become_ndarrays_but_a_tuple_of_arrays_is_refused(pool):
    for values in range(100_000), (1, 2, 3):
        assert_same(await pool.map_blocks(lambda block: tuple(block.tolist()), values), np.asarray(values))
    with pytest.raises(TypeError, match="result is a tuple"):
        await pool.map_blocks(lambda block: (block, block), numbers(), block_size=2)


def test_no_optional_library_is_imported():
    program = (
        "import sys, numpy, aiopool\n"
        "aiopool.run(aiopool.map_blocks(abs, numpy.ma.ones(99), halo=1))\n"
        "assert not {'pandas', 'xarray', 'astropy'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", program], check=True)
