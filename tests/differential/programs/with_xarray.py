"""Programs that use xarray."""

import numpy as np
import xarray as xr

from tests.differential.runner import main
from tests.differential.table import Blocks, Items, program


def temperatures():
    values = np.where(np.arange(36) % 7, np.arange(36.0), np.nan).reshape(12, 3)
    coords = {"day": np.arange(12), "site": ["a", "b", "c"], "height": ("site", [1, 2, 3])}
    return xr.DataArray(values, coords, ["day", "site"], "temperature", {"units": "K"})


@program
def selections_from_a_dataset():
    data = temperatures().to_dataset()
    return Items(lambda site: data.sel(site=site).mean(keep_attrs=True), "ac")


@program
def blocks_of_a_data_array():
    return Blocks(lambda a: a.mean("site", keep_attrs=True), [temperatures()], {"block_size": 5})


if __name__ == "__main__":
    main()
