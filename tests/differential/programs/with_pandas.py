"""Programs that use pandas."""

import numpy as np
import pandas as pd

from tests.differential.runner import main
from tests.differential.table import Blocks, Items, program


def sales(rows=12):
    numbers = np.arange(rows)
    columns = {
        "shop": pd.Categorical.from_codes(numbers % 2, ["north", "south", "closed"], ordered=True),
        "count": pd.array(np.where(numbers % 5, numbers, np.nan), "Int64"),
        "price": np.where(numbers % 7, numbers / 4, np.nan),
        "code": [f"c{n % 3}" for n in numbers],
    }
    frame = pd.DataFrame(columns, pd.date_range("2020-01-01", periods=rows, freq="h", tz="UTC", name="when"))
    frame.attrs["source"] = "till"
    return frame


@program
def groups_of_a_frame():
    groups = [group for _, group in sales().groupby("shop", observed=True)]
    return Items(lambda group: group.assign(share=lambda d: d.price / d.price.sum()), groups)


@program
def large_frame_changed_in_place():
    def clip(frame):
        frame.loc[frame.x > 5, "x"] = 0
        return frame

    return Items(clip, [pd.DataFrame({"x": np.arange(40_000.0)})], refused_in_ranges="aiopool.share", then=clip)


@program
def missing_values_and_a_missing_column():
    frame = pd.DataFrame({"count": pd.array([None], "Int64"), "when": [pd.NaT]})
    return Items(lambda name: [frame[name][0] is na for na in (pd.NA, pd.NaT)], ["count", "cost", "when"], raises=True)


@program
def blocks_of_a_frame():
    return Blocks(lambda d: d.assign(total=d["count"] * d.price, code=d.code.str.upper()), [sales()], {"block_size": 5})


@program
def rolling_window():
    return Blocks(lambda s: s.rolling(3, min_periods=1).max(), [sales(30).price], {"halo": 2, "block_size": 7})


if __name__ == "__main__":
    main()
