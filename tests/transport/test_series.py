"""A chunk's results, pickled one at a time with their common names written once."""

import collections
import dataclasses
import datetime
import enum
import gc
import os
import pickle
import sys

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import aiopool
from aiopool._pickling import series


@dataclasses.dataclass
class Point:
    x: object
    label: str = "point"


class Colour(enum.Enum):
    RED = 1


def round_trip(values):
    writer, reader = series.Writer(remote=False), series.Reader()
    records = pickle.loads(pickle.dumps([writer.dumps(value) for value in values]))
    return records, [reader.loads(record) for record in records]


leaves = st.sampled_from([None, 1, 2.5, "text", b"\x93", Point, Colour.RED, abs, np.float64(2), datetime.date.min])
values = st.recursive(leaves, lambda inner: st.lists(inner) | st.builds(Point, inner) | st.tuples(inner), max_leaves=8)


@given(st.lists(values, max_size=8))
def test_any_values_come_back_equal(values):
    assert round_trip(values)[1] == values


def test_a_class_is_named_only_in_the_first_values():
    records, _ = round_trip([Point(number) for number in range(5)])
    assert [b"Point" in record[1] for record in records] == [True, True, False, False, False]


def test_a_value_keeps_its_own_aliases_and_cycles_and_shares_nothing_mutable():
    common = [0]

    def values():
        for common[0] in range(5):
            value = Point([common, common])
            value.x.append(value)
            yield value

    for number, value in enumerate(round_trip(values())[1]):
        assert value.x[0] == [number] and value.x[0] is value.x[1] and value.x[2] is value


def only_here(item):
    """Most results are of a class that the caller cannot import."""
    sys.path.append(os.environ["ONLY_IN_WORKERS"])
    import only_in_workers

    return only_in_workers.Thing() if item % 10 else collections.OrderedDict(item=item)


async def test_a_name_that_the_caller_lacks_fails_only_the_results_that_use_it(processes, tmp_path, monkeypatch):
    (tmp_path / "only_in_workers.py").write_text("class Thing: pass")
    monkeypatch.setenv("ONLY_IN_WORKERS", str(tmp_path))
    results = await processes.map(only_here, range(2000), return_exceptions=True)
    assert results[::10] == [{"item": item} for item in range(0, 2000, 10)]
    del results[::10]
    assert {type(result) for result in results} == {aiopool.SerializationError}


@pytest.mark.parametrize("enabled", [True, False])
async def test_a_large_result_leaves_the_collector_as_it_was(processes, enabled):
    try:
        (gc.enable if enabled else gc.disable)()
        assert len(await processes.schedule(list, range(10_000))) == 10_000
        assert gc.isenabled() == enabled
    finally:
        gc.enable()
