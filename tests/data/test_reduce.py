"""`parallel_reduce`: a left fold over fixed blocks."""

import operator
import threading

import numpy as np
import pytest


def edges(start, stop):
    return [(start, stop)]


@pytest.mark.parametrize("total", [1, 127, 1000, 10**9 + 7])
async def test_blocks_cover_the_range_in_order(pool, total):
    blocks = await pool.parallel_reduce(total, edges, operator.iadd)
    assert [start for start, _ in blocks] == [0, *(stop for _, stop in blocks[:-1])]
    assert blocks[-1][1] == total
    assert all(start < stop for start, stop in blocks)


async def test_the_fold_goes_from_the_left_whichever_block_ends_first(pool, gate, make_gate):
    last = make_gate()

    def name(start, stop):
        if start == 0:
            gate.hold()
        return last.mark(f"{start}-{stop}") if stop == 7 else f"{start}-{stop}"

    def release(done, total):
        if last.pids:
            gate.open()

    folded = await pool.parallel_reduce(7, name, "({} {})".format, initial="x", block_size=3, progress=release)
    assert folded == "(((x 0-3) 3-6) 6-7)"


async def test_the_bits_are_the_same_on_any_number_of_workers(pool, make_pool):
    rng = np.random.default_rng(0)
    values = rng.standard_normal(200_001) * 10.0 ** rng.integers(-8, 8, 200_001)
    call = len(values), lambda start, stop, array: array[start:stop].sum(), operator.add, values
    pools = [pool, await make_pool("thread", 1), await make_pool("thread", 7)]
    sums = {(await each.parallel_reduce(*call)).hex() for each in pools}
    assert len(sums) == 1
    assert (await pool.parallel_reduce(*call, block_size=999)).hex() not in sums  # So the order does matter.


async def test_an_empty_range_gives_initial_and_needs_one(pool):
    assert await pool.parallel_reduce(0, pytest.fail, pytest.fail, initial=None) is None
    with pytest.raises(ValueError, match="initial"):
        await pool.parallel_reduce(0, edges, operator.add)


async def test_one_block_needs_no_combining(pool):
    assert await pool.parallel_reduce(9, edges, None.__eq__, block_size=0) == [(0, 9)]


async def test_combine_runs_on_the_loop_and_its_error_ends_the_call(pool):
    def combine(left, right):
        raise LookupError(threading.get_ident())

    with pytest.raises(LookupError, match=str(threading.get_ident())):
        await pool.parallel_reduce(1000, edges, combine)


async def test_combine_must_be_callable(pool):
    with pytest.raises(TypeError, match="combine"):
        await pool.parallel_reduce(10, edges, 0)


@pytest.mark.parametrize("kind", ["process", "process executor"])
async def test_a_write_to_an_ordinary_array_says_what_to_do(pool):
    with pytest.raises(ValueError, match=r"aiopool\.share"):
        await pool.parallel_reduce(10, lambda start, stop, array: array.fill(1), max, np.zeros(10))


async def test_callables_whose_bodies_would_never_run_are_refused(pool):
    def body(start, stop):
        yield

    async def combine(left, right):
        return left

    with pytest.raises(TypeError, match="fn must not be a generator"):
        await pool.parallel_for(10, body)
    with pytest.raises(TypeError, match="combine"):
        await pool.parallel_reduce(10, max, combine)
