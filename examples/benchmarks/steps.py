"""Short parallel steps, repeated."""

from functools import partial

import numpy as np
from threadpoolctl import threadpool_limits

import aiopool

from . import workloads
from .arrays import floats, same_array
from .harness import BACKENDS, Row, benchmark
from .peers import in_chunks, open_peers, our_pool

TARGETS = {64: 2, 256: 1.3, 512: 1, 1024: 1}  # On threads, by the grid's side.


@benchmark(backend=BACKENDS)
async def stencil(bench, backend):
    async with open_peers("thread", ["stdlib"]) as peers, our_pool(backend) as pool:
        for side, target in TARGETS.items():
            old, new = aiopool.zeros((2, side, side)) if backend == "process" else np.zeros((2, side, side))
            old[:] = floats(8 * side * side).reshape(side, side)
            workloads.stencil(0, side - 2, old, expected := np.zeros_like(old))

            def turn(step, new=new, expected=expected):
                timed = bench.timed(step, check=lambda _: None)

                async def checked():  # After a turn, as a check after each step would keep the workers cold.
                    new[:] = 0
                    seconds = await timed()
                    same_array(expected)(new)
                    return seconds

                return checked

            ours = turn(partial(pool.parallel_for, side - 2, workloads.stencil, old, new))
            halves = turn(partial(in_chunks, peers["stdlib"], side - 2, 2, workloads.stencil, old, new))
            figures = await bench.race(ours, {"stdlib threads, two halves": halves}, rounds=9)
            name = f"stencil step on a {side} x {side} grid, {backend}"
            yield Row(name, *figures, target=target if backend == "thread" else 1, headline=side == 512)


@benchmark
async def matrix_product(bench):
    rows, weights = floats(8 * 256 * bench.size(40_000, 100)).reshape(-1, 256), floats(8 * 256**2).reshape(256, 256)
    expected = rows @ weights

    def check(result):
        np.testing.assert_allclose(result[::97], expected[::97])

    async def limited():
        with threadpool_limits(1):
            return await ours()

    async with our_pool("thread") as pool:
        ours = bench.timed(lambda: pool.map_blocks(lambda block: block @ weights, rows), check=check, seconds=0.3)
        figures = await bench.race(ours, {"BLAS limited to one thread": limited})
    yield Row("matrix product through map_blocks on threads", *figures, target=0.95)
