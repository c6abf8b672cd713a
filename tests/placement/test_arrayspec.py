"""Declared inputs and outputs."""

import asyncio

import numpy as np
import pytest

import aiopool
from aiopool import ArraySpec
from aiopool._shm import heap

from ..support import identity, until

IMAGE = ArraySpec(np.float32, (512, 1024))


def test_spec_is_a_value():
    assert ArraySpec("f4", [-1, np.int8(3)]) == ArraySpec(np.float32, (None, 3))
    assert len({ArraySpec(int, 3), ArraySpec(int, (3,)), ArraySpec(float, 3)}) == 2
    assert (IMAGE.nbytes, ArraySpec(float, ()).nbytes, ArraySpec(float, (None, 3)).nbytes) == (2 << 20, 8, 0)


def test_bad_spec_is_refused_by_name():
    with pytest.raises(TypeError, match="dtype"):
        ArraySpec("colour", 3)
    with pytest.raises(ValueError, match="shape"):
        ArraySpec(float, (3, -2))
    for shape in None, 1.5, "3", (1.5,):
        with pytest.raises(TypeError, match="shape"):
            ArraySpec(float, shape)


async def test_wrong_input_is_refused_by_name_and_never_runs(pool, journal):
    def scale(rows, factor, weights):
        journal.note("ran")
        return rows @ weights * factor

    handle = await pool.register(scale, inputs=[ArraySpec(float, (None, 3)), ArraySpec(float, 3)])
    rows, weights = np.ones((2, 3)), np.ones(3)
    for error, message, arguments in [
        (TypeError, r"inputs\[0\] of .*scale must have dtype float64, not float32", (rows.astype("f4"), 2, weights)),
        (TypeError, r"inputs\[1\] .* dtype float64, not >f8", (rows, 2, weights.astype(">f8"))),
        (ValueError, r"inputs\[0\] .* shape \(None, 3\), not \(3, 2\)", (rows.T, 2, weights)),
        (ValueError, r"inputs\[0\] .* shape \(None, 3\), not \(3,\)", (weights, 2, weights)),
        (TypeError, r"inputs .* 2 numpy array\(s\), but got 1", (rows, 2, [1, 1, 1])),
        (TypeError, r"inputs .* but got 3", (rows, weights, weights)),
    ]:
        with pytest.raises(error, match=message):
            await handle(*arguments)
    assert journal.read() == []
    assert (await handle(rows, np.float64(2), weights=weights)).tolist() == [6, 6]
    assert (await handle(np.ones((0, 3)), 2, weights)).shape == (0,)


async def test_outputs_are_checked_in_any_container(pool):
    handle = await pool.register(identity, outputs=[ArraySpec(int, 2), ArraySpec(float, ())])
    pair, total = np.arange(2), np.ones(3).sum()
    for good in (pair, total), [pair, "label", np.array(total)], {"pair": pair, "total": total}:
        assert type(await handle(good)) is type(good)
    for error, bad in (TypeError, None), (TypeError, pair), (TypeError, (pair, pair)), (ValueError, (pair[:1], total)):
        with pytest.raises(error, match="outputs"):
            await handle(bad)


async def test_results_stay_valid_after_later_calls_and_release(pool):
    handle = await pool.register(np.negative, inputs=[IMAGE], outputs=[IMAGE])
    images = [np.full(IMAGE.shape, number, IMAGE.dtype) for number in range(12)]
    results = [await handle(image) for image in images[:6]] + await asyncio.gather(*map(handle, images[6:]))
    await handle.release()
    await pool.aclose()
    heap.local.trim(0)
    for image, result in zip(images, results, strict=True):
        np.testing.assert_array_equal(result, -image)
        assert result.flags.writeable
        assert not aiopool.is_shared(result)


async def test_input_that_a_worker_keeps_is_not_overwritten(make_pool):
    def keep(kept, image):
        kept.append(image)
        return [each[0, 0] for each in kept]

    handle = await (await make_pool("process", 1)).register(keep, setup=list, inputs=[IMAGE])
    for number in range(4):
        assert await handle(np.full(IMAGE.shape, number, IMAGE.dtype)) == list(range(number + 1))


def warm_images():
    """Return how many image-sized slots keep their pages, once all that is merely idle has been given back."""
    heap.local.trim(0)
    slots = [heap.allocate(IMAGE.nbytes) for _ in range(6)]
    return sum(warm for _, warm in slots)


@pytest.mark.parametrize("end", ["release", "close", "forget"])
async def test_buffers_are_set_aside_beforehand_and_given_back(processes, end):
    assert warm_images() == 0
    handle = await processes.register(np.negative, inputs=[IMAGE], outputs=[IMAGE])
    assert warm_images() == 2 * processes.num_workers()
    if end == "forget":
        del handle
    else:
        await (handle.release() if end == "release" else processes.aclose())
    await until(lambda: warm_images() == 0)
