"""Programs that use astropy."""

import numpy as np
from astropy import table, units

from tests.differential.runner import main
from tests.differential.table import Blocks, Items, program

SPEED = 3 * units.km / units.s


@program
def quantities():
    return Items(lambda time: (SPEED * time).to(units.m), [2 * units.s, np.arange(40_000.0) * units.h])


@program
def units_that_do_not_convert():
    return Items(SPEED.to, [units.m / units.s, units.kg], raises=True)


@program
def tables_with_units_and_masks():
    columns = {"distance": [1.0, 2.0, 3.0] * units.pc, "flag": table.MaskedColumn([1, 2, 3], mask=[0, 1, 0])}
    return Items(lambda stars: stars[1:], [kind(columns, meta={"epoch": 2000}) for kind in (table.Table, table.QTable)])


@program
def blocks_of_a_quantity():
    return Blocks(lambda distance: (distance / SPEED).to(units.s), [np.arange(20.0) * units.m], {"block_size": 7})


if __name__ == "__main__":
    main()
