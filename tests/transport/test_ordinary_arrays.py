"""Every other array behaves as a private copy, at every size."""

import asyncio
import threading

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings

import aiopool

from ..support import identity
from .scripts import check_script
from .strategies import contents, dtypes, laid_out, layouts, noise, shapes

one_pool = settings(suppress_health_check=[HealthCheck.function_scoped_fixture], max_examples=60)
LENGTHS = [1, 4095, 4096, 40_000, 600_000]  # Of floats.
_kept = []


class Measured(np.ndarray):
    unit = None


class SelfPickling(np.ndarray):
    """The recipe from numpy's guide to subclassing."""

    def __reduce__(self):
        make, arguments, state = super().__reduce__()
        return make, arguments, (state, self.unit)

    def __setstate__(self, state):
        super().__setstate__(state[0])
        self.unit = state[1]


def with_unit(cls, length):
    array = np.arange(length).view(cls)
    array.unit = "m"
    return array


KINDS = {
    "masked": lambda n: np.ma.array(np.arange(n), mask=np.arange(n) % 3 == 1, fill_value=-7, hard_mask=True)[::-1],
    "unmasked": lambda n: np.ma.array(np.arange(n)),
    "masked records": lambda n: np.ma.array(np.ones(n, "i4,f8"), mask=[(False, True)] * n),
    "records": lambda n: np.rec.fromarrays([np.arange(n), np.ones(n)], names="a,b"),
    "subclass": lambda n: with_unit(Measured, n),
    "self-pickling": lambda n: with_unit(SelfPickling, n),
    "objects": lambda n: np.array([{"i": i} for i in range(n)])[::2],
    "object field": lambda n: np.array([(i, str(i)) for i in range(n)], "i4,O"),
    "strings": lambda n: np.arange(n).astype(np.dtypes.StringDType()),
}


def portrait(array):
    extras = [repr(getattr(array, name, None)) for name in ("unit", "fill_value", "hardmask")]
    return type(array), array.dtype, array.tolist(), extras


@one_pool
@given(shapes, dtypes, layouts)
def test_any_array_arrives_as_a_writable_copy_in_both_directions(drive, shape, dtype, steps):
    source = laid_out(noise(shape, dtype), steps)
    before = contents(source)

    def job(array):
        seen = contents(array), aiopool.is_shared(array), array.flags.aligned
        array[...] = np.zeros((), array.dtype)
        return seen, laid_out(noise(shape, dtype), steps)

    seen, result = drive(lambda pool: pool.schedule(job, source))
    assert seen == (before, False, True)
    assert contents(result) == contents(source) == before
    assert (type(result), result.flags.writeable, aiopool.is_shared(result)) == (np.ndarray, True, False)
    assert result.flags.f_contiguous or not source.flags.f_contiguous


def write_in_parallel_for(drive, array):
    def body(start, stop, a):
        a[...] = a

    # Sharing would not help an array that is read-only here too.
    advice = r"\n.*aiopool\.share.*map_blocks" if array.flags.writeable else "$"
    with pytest.raises(ValueError, match=f"read-only{advice}"):
        drive(lambda pool: pool.parallel_for(2, body, array))


@one_pool
@given(shapes, dtypes, layouts)
def test_any_array_is_read_only_in_parallel_for(drive, shape, dtype, steps):
    source = laid_out(noise(shape, dtype), steps)
    expected, was_writable = contents(source), source.flags.writeable

    def body(start, stop):
        assert contents(source) == expected

    drive(lambda pool: pool.parallel_for(2, body))
    write_in_parallel_for(drive, source)
    assert source.flags.writeable == was_writable


@pytest.mark.parametrize("kind", KINDS)
def test_special_kinds_keep_what_makes_them_special(drive, kind):
    for length in 6, 5000:
        source = KINDS[kind](length)
        back = drive(lambda pool, source=source: pool.schedule(identity, source))
        assert portrait(back) == portrait(source)
        assert back.flags.writeable
        write_in_parallel_for(drive, source)


async def test_masked_constant_scalars_and_identity_survive(processes):
    array = np.ones(10_000)
    masked, scalar, first, second = await processes.schedule(identity, (np.ma.masked, np.float32(2), array, array))
    assert masked is np.ma.masked
    assert (type(scalar), scalar) == (np.float32, 2)
    assert first is second


@pytest.mark.parametrize("length", LENGTHS)
async def test_what_a_worker_keeps_never_changes(make_pool, length):
    pool = await make_pool("process", 1)

    def keep(array):
        _kept.append(array[::-1])
        return array

    for value in range(6):
        result = await pool.schedule(keep, np.full(length, value, float))
        result[:] = -1
        await pool.schedule(np.negative, result)
        await pool.parallel_for(1, lambda start, stop, a: _kept.append(a), np.full(length, value, float))
    seen = await pool.schedule(lambda: [np.unique(array).tolist() for array in _kept])
    assert seen == [[value] for value in range(6) for _ in range(2)]


@pytest.mark.parametrize("length", LENGTHS)
async def test_a_result_never_changes_while_a_view_of_it_is_left(processes, length):
    views = []
    for value in range(0, 24, 4):
        results = await asyncio.gather(*(processes.schedule(np.full, length, float(value + i)) for i in range(4)))
        views += [memoryview(result[-1:]) for result in results]
        await processes.schedule(lambda a: a.fill(-1), results[0])
    assert [view[0] for view in views] == list(range(24))


async def test_large_arrays_are_not_copied_on_the_loop(processes, monkeypatch):
    copiers, copyto = [], np.copyto

    def spy(target, source):
        copiers.append(threading.current_thread())
        copyto(target, source)

    monkeypatch.setattr(np, "copyto", spy)
    large = np.ones(33_000)
    await aiopool.share(large)
    await processes.schedule(len, large)
    await processes.parallel_for(2, lambda start, stop: large)
    assert len(copiers) == 3
    assert threading.current_thread() not in copiers


def test_a_fork_keeps_ordinary_arrays_private_and_shared_ones_shared(tmp_path):
    check_script(
        tmp_path,
        f"""
        import warnings
        import numpy as np
        warnings.filterwarnings("ignore", ".*fork", DeprecationWarning)

        def child_cannot_write(array):
            if not (pid := os.fork()):
                array[:] = -1
                os._exit(0)
            os.waitpid(pid, 0)
            return (array == 1).all()

        async def main():
            for length in {LENGTHS}:
                assert await pool.schedule(child_cannot_write, np.ones(length))
                written, dropped = [await pool.schedule(np.ones, length) for _ in range(2)]
                shared = aiopool.zeros(length)
                assert child_cannot_write(written)
                wait, go = os.pipe()
                if not (pid := os.fork()):
                    os.read(wait, 1)
                    shared[:] = 5
                    os._exit(int((written != 1).any() or (dropped != 1).any()))
                written[:] = 2
                del dropped
                for _ in range(4):
                    assert (await pool.schedule(np.negative, written) == -2).all()
                os.write(go, b"x")
                assert os.waitpid(pid, 0)[1] == 0
                assert (shared == 5).all()
        """,
    )


@pytest.mark.leaves_resources
@pytest.mark.parametrize("rows", [3, 50_000])
def test_pandas_frames_are_private_copies(drive, rows):
    pd = pytest.importorskip("pandas")
    numbers = np.arange(rows)
    frame = pd.DataFrame(
        {
            "float": numbers / 2,
            "text": numbers.astype(str),
            "when": pd.date_range("2020", periods=rows, freq="s", tz="UTC"),
            "kind": pd.Categorical(numbers % 3),
            "nullable": pd.array([None, *numbers[1:]], "Int64"),
        }
    )
    original = frame.copy()

    def edit(frame):
        frame.loc[0, "float"] = -1
        return frame

    result = drive(lambda pool: pool.schedule(edit, frame))
    drive(lambda pool: pool.schedule(identity, frame[::-1]))
    assert result.loc[0, "float"] == -1
    result.loc[0, "float"] = 0
    pd.testing.assert_frame_equal(result, original)
    pd.testing.assert_frame_equal(frame, original)


@pytest.mark.leaves_resources
def test_arrow_tables_go_through_shared_memory_and_stay_intact(drive):
    pa = pytest.importorskip("pyarrow")
    tables = [pa.table({"n": np.arange(100_000) + i, "s": pa.array([str(i), None] * 50_000)}) for i in range(4)]
    results = [drive(lambda pool, table=table: pool.schedule(identity, table)) for table in tables]
    assert results == tables

    async def in_use(pool):
        return pool.stats().shared_bytes

    assert drive(in_use) >= 4 * 800_000
