"""Arrays of every layout and subclass: read, written and cut into blocks."""

import tempfile
from pathlib import Path

import numpy as np

import aiopool
from tests.differential.runner import main
from tests.differential.table import Blocks, Items, Ranges, program

LARGE = 40_000  # Doubles: past the size at which a buffer travels through shared memory.


class Labelled(np.ndarray):
    """A subclass with an attribute, as numpy's guide writes one."""

    def __array_finalize__(self, source):
        self.label = getattr(source, "label", None)


class Reducing(Labelled):
    def __reduce__(self):
        return labelled, (np.asarray(self), self.label)


def labelled(values, label, kind=Reducing):
    array = values.view(kind)
    array.label = label
    return array


def grid(rows=40, columns=6):
    return np.arange(rows * columns, dtype=float).reshape(rows, columns) % 17


def fill(start, stop, out):
    out[start:stop] = np.arange(start, stop)


def neighbours(a):
    padded = np.pad(a, 1)
    return padded[:-2, 1:-1] + padded[2:, 1:-1] + padded[1:-1, :-2] + padded[1:-1, 2:]


@program
def layouts():
    large = grid(LARGE // 4, 4)
    views = [large.T, large[::-1], grid()[::2, 1::3], np.broadcast_to(np.arange(3), (4, 3)), np.array(2), large[:0]]
    return Items(lambda array: (array, array + 1), views)


@program
def fortran_order():
    arrays = [np.asfortranarray(grid(rows, 4)) for rows in (3, LARGE // 4)]
    return Items(lambda a: (a.flags.f_contiguous, a * 2), arrays, then=lambda pair: (pair, pair[1].flags.f_contiguous))


@program
def dtypes():
    arrays = [np.arange(LARGE, dtype=">f8"), np.arange(LARGE).astype("M8[s]"), np.array([{"a": 1}, None])]
    arrays += [np.ones(3, np.dtype("u1,f8", align=True)), np.array(["a", "long" * 9], np.dtypes.StringDType())]
    return Items(lambda array: (array, array[::-1], array[1]), arrays)


@program
def array_subclasses():
    arrays = [np.ma.masked_greater(grid(rows, 4), 9) for rows in (3, LARGE // 4)]
    arrays += [labelled(np.ones(LARGE), "volts"), np.rec.fromarrays([[1, 2], [3.0, 4.0]], names="a,b")]
    return Items(lambda array: array[1:], arrays)


@program
def subclass_with_an_attribute_and_no_reducer():
    return Items(lambda array: array.label, [labelled(np.ones(size), "volts", Labelled) for size in (3, LARGE)])


@program
def arguments_and_results_changed_in_place():
    def double(array):
        array *= 2
        return array

    return Items(double, [np.ones(4), np.ones(LARGE)], refused_in_ranges="aiopool.share", then=double)


@program
def views_of_a_shared_array():
    out = aiopool.zeros((4, 3))
    return Items(lambda view: np.add(view, 1, out=view), [out[::-1, 0], out.T[1, ::2]], written=lambda: out)


@program
def shared_array_in_a_closure():
    out = aiopool.zeros(100)
    return Ranges(lambda start, stop: fill(start, stop, out[::-1]), 100, written=lambda: out)


@program
def ordinary_array_as_an_output():
    out = np.zeros(100)
    return Ranges(fill, 100, (out,), written=lambda: out, refused="aiopool.share")


@program
def ordinary_array_written_past_its_flag():
    out = np.zeros(100)
    return Ranges(lambda a, b: np.add.at(out, np.arange(a, b), 1), 100, written=lambda: out, refused="aiopool.share")


@program
def memmap_as_an_output():
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "out.npy")
        out = np.lib.format.open_memmap(path, "w+", float, (4, 3), fortran_order=True)
        yield Items(lambda row: row.fill(7), [out[1], out[3, ::-2]], written=lambda: np.load(path))


@program
def memmap_copied_on_write():
    with tempfile.TemporaryDirectory() as folder:
        np.save(path := Path(folder, "in.npy"), grid())
        data = np.load(path, mmap_mode="c")
        data[1] = -1
        yield Items(lambda n: np.array(data[n]))


@program
def stencil_on_columns():
    return Blocks(neighbours, [grid(30, 30)], {"axis": 1, "halo": 1, "block_size": 8})


@program
def blocks_of_two_layouts():
    return Blocks(lambda a, b: (a > b).argmax(axis=1), [np.asfortranarray(grid()), grid()[::-1]], {"block_size": 7})


@program
def blocks_of_a_masked_array():
    masked = np.ma.masked_array(grid(), grid() > 9, fill_value=-1)
    return Blocks(lambda a: a * 2, [masked], {"block_size": 7})


@program
def blocks_of_a_subclass():
    return Blocks(lambda a: a * len(a.label), [labelled(grid(), "volts")], {"block_size": 7})


if __name__ == "__main__":
    main()
