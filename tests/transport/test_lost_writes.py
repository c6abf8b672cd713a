"""A job's write arrives, or is an error."""

import functools
import os
import tempfile
import types

import numpy as np
import pytest

import aiopool

from ..support import identity, until_cancelled

lost = functools.partial(pytest.raises, ValueError, match=r"would be lost.*aiopool\.share")


def fill(start, stop, out):
    out[start:stop] = 1


def make_memmap(tmp_path):
    return np.lib.format.open_memmap(tmp_path / "file.npy", "w+", float, (6, 4))


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


@pytest.mark.parametrize(
    "view",
    [identity, np.asarray, np.transpose, lambda a: a[::-2, 1], np.ma.array, lambda a: np.asarray(memoryview(a))],
)
async def test_a_memmap_and_its_views_go_by_reference(processes, tmp_path, view):
    mapped = make_memmap(tmp_path)
    expected = np.zeros(mapped.shape)
    view(expected)[...] = 1
    await processes.parallel_for(len(view(mapped)), fill, view(mapped))
    assert (mapped == expected).all()
    back = await processes.schedule(identity, view(mapped))
    back[...] = 2
    assert type(back) is type(view(mapped)) and (mapped == 2 * expected).all()


async def test_a_memmap_keeps_its_attributes_and_its_overlaps(processes, tmp_path):
    mapped = make_memmap(tmp_path)

    def describe(one, other):
        one.flush()
        return os.fspath(one.filename), one.offset, np.shares_memory(one, other), other.flags.writeable

    read_only = mapped[1:]
    read_only.flags.writeable = False
    assert await processes.schedule(describe, mapped, read_only) == describe(mapped, read_only)


async def test_a_memmap_costs_nothing_for_its_size(processes, tmp_path):
    huge = np.memmap(tmp_path / "huge", np.uint8, "w+", shape=1 << 40)
    await processes.schedule(fill, len(huge) - 1, len(huge), huge)
    assert huge[-1] == 1


async def test_a_copy_on_write_memmap_is_an_ordinary_array(processes, tmp_path):
    mapped = make_memmap(tmp_path)
    private = np.load(mapped.filename, "c")
    private[0] = 5
    assert await processes.schedule(lambda a: (a.sum(), a.fill(1)), private) == (20, None)
    assert not mapped.any()


async def test_a_memmap_is_its_own_file_whatever_became_of_the_name(processes, tmp_path):
    mapped = make_memmap(tmp_path)
    os.unlink(mapped.filename)
    np.save(mapped.filename, np.zeros(mapped.shape))
    with tempfile.TemporaryFile() as file:
        for array in mapped, np.memmap(file, float, "w+", shape=6):
            await processes.schedule(fill, 0, 6, array)
            assert array.all()
    assert not np.load(mapped.filename).any()


async def test_a_job_may_return_a_memmap_of_a_file_that_goes_with_it(processes):
    def job():
        with tempfile.NamedTemporaryFile() as file:
            return np.memmap(file.name, float, "w+", shape=3)

    assert (await processes.schedule(job)).tolist() == [0, 0, 0]


async def test_a_cancelled_job_is_waited_for_while_it_can_write_to_a_memmap(processes, tmp_path, gate):
    mapped = make_memmap(tmp_path)

    def job(out):
        until_cancelled(gate)
        out[...] = 1

    with pytest.raises(aiopool.JobTimeout):
        await processes.schedule(job, mapped, timeout=0.05, kill_grace=30)
    assert mapped.all()


ORDINARY = {
    "small": lambda: np.zeros(8),
    "large": lambda: np.zeros(100_000),
    "strided": lambda: np.zeros((20_000, 3), order="F")[::2],
    "objects": lambda: np.zeros(8, object),
    "masked": lambda: np.ma.zeros(8),
}


@pytest.mark.parametrize("kind", ORDINARY)
async def test_a_write_that_gets_past_the_flag_is_an_error(processes, kind):
    def scatter(start, stop, out):
        out = np.asarray(out)
        view = types.SimpleNamespace(__array_interface__=out.__array_interface__ | {"data": (out.ctypes.data, False)})
        np.asarray(view)[start:stop] = 1

    array = ORDINARY[kind]()
    await processes.parallel_for(8, lambda start, stop, a: a.sum(), array)
    with lost():
        await processes.parallel_for(8, scatter, array)
    with lost():
        await processes.parallel_reduce(8, scatter, lambda a, b: None, array)


@pytest.mark.parametrize("size", [8, 100_000])
async def test_ufunc_at_is_an_error(processes, size):
    with pytest.raises(ValueError, match=r"aiopool\.share"):
        await processes.parallel_for(8, lambda start, stop, out: np.add.at(out, [start], 1), np.zeros(size))


async def test_padding_and_nans_are_no_writes(processes):
    padded = np.frombuffer(bytearray(os.urandom(160_000)), np.dtype("u1,f8", align=True))
    await processes.parallel_for(8, lambda *_: None, padded, padded[::2], np.full(10_000, np.nan))


@pytest.mark.parametrize(
    "text, applies",
    [
        ("Cannot modify readonly array of type: readonly array(float64, 1d, C)", True),
        ("buffer source array is read-only", True),
        ("array is not writeable", True),
        ("database is read-only", False),
        ("the array is too short", False),
    ],
)
async def test_the_advice_is_a_note_and_only_where_it_applies(processes, text, applies):
    def complain(*_):
        raise RuntimeError(text)

    for array, advised in (np.zeros(2), applies), (aiopool.zeros(2), False):
        with pytest.raises(RuntimeError) as caught:
            await processes.parallel_for(1, complain, array)
        assert caught.value.args == (text,)
        assert ("aiopool.share" in "".join(getattr(caught.value, "__notes__", ()))) == advised


async def test_a_tensor_over_shared_memory_goes_by_reference(processes, torch, tmp_path):
    mapped = make_memmap(tmp_path)
    for tensor in torch.from_numpy(aiopool.zeros((6, 4))), torch.from_numpy(mapped), torch.zeros(6, 4).share_memory_():
        await processes.parallel_for(4, fill, tensor.T[:, 1::2])
        assert tensor.sum(1).tolist() == [0, 4] * 3
        if not tensor.is_shared():
            (await processes.schedule(identity, tensor[0])).fill_(2)
            assert tensor[0].tolist() == [2] * 4


@pytest.mark.parametrize("size", [8, 100_000])
async def test_an_ordinary_tensor_is_a_private_copy(processes, torch, size):
    tensor = torch.arange(size, dtype=torch.bfloat16)
    assert torch.equal(await processes.schedule(lambda t: t.mul_(2), tensor), 2 * tensor)
    assert (await processes.schedule(identity, tensor[:3])).untyped_storage().nbytes() == 6
    with lost():
        await processes.parallel_for(8, fill, tensor)
    assert tensor[0] == 0


async def test_what_torch_knows_of_a_tensor_travels(processes, torch):
    model = torch.nn.Linear(200, 200)
    sparse = torch.eye(3).to_sparse()
    again, sparse_again, empty = await processes.schedule(identity, (model, sparse, torch.empty(0, 3)))
    assert type(again.weight) is torch.nn.Parameter and again.weight.requires_grad
    assert torch.equal(again.weight, model.weight) and torch.equal(sparse_again.to_dense(), torch.eye(3))
    assert empty.shape == (0, 3)


async def test_rows_of_a_memmap_that_come_back_share_one_mapping(processes, tmp_path):
    mapped = make_memmap(tmp_path)
    rows = await processes.map(lambda index: mapped[index % 6], range(200))
    assert len({row.ctypes.data for row in rows}) == 6


async def test_masking_an_array_that_has_no_mask_yet_is_an_error(processes):
    def hide(start, stop, array):
        array[start:stop] = np.ma.masked

    with lost():
        await processes.parallel_for(4, hide, np.ma.array(aiopool.zeros(4)))
