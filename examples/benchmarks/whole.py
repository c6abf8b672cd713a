"""Whole jobs."""

import asyncio
import io
import random
from contextlib import AsyncExitStack, asynccontextmanager
from functools import partial

import numpy as np

from . import workloads
from .arrays import same_array
from .harness import BACKENDS, Row, Skip, benchmark, equal_to, require
from .peers import contestants, in_chunks, installed, mappers, our_pool


@asynccontextmanager
async def mapping(bench, fn, items, check, chunk_sizes):
    """Yield our turns by backend, and every peer's on threads and in processes at each chunk size."""
    turn = partial(bench.timed, check=check, seconds=0)
    async with AsyncExitStack() as stack:
        peers, ours = {}, {}
        for backend in reversed(BACKENDS):  # Fork before there are threads.
            for name, call in stack.enter_context(mappers(backend, chunk_sizes)).items():
                peers[f"{backend} {name}"] = turn(partial(call, fn, items))
        for backend in BACKENDS:
            ours[backend] = turn(partial((await stack.enter_async_context(our_pool(backend))).map, fn, items))
        yield ours, peers


async def race_maps(bench, name, backend, *work):
    async with mapping(bench, *work) as (ours, peers):
        return Row(name, *await bench.race(ours[backend], peers), target=1, headline=True)


def needs(package):
    if not installed(package):
        raise Skip(f"needs {package}")


@benchmark
async def parse_log(bench):
    pick = random.Random(0).randrange
    lines = [
        f"10.{pick(256)}.{pick(256)}.{pick(256)} - user{pick(500)} [04/Jan/2027:{pick(24):02}:{pick(60):02}:07 +0000] "
        f'"{("GET", "POST")[pick(2)]} /items/{pick(9999)}?page={pick(9)}&sort=price HTTP/1.1" 200 {pick(50_000)}'
        for _ in range(bench.size(50_000, 200))
    ]
    work = workloads.parse_line, lines, equal_to(list(map(workloads.parse_line, lines))), (500, 5000)
    yield await race_maps(bench, "parse a log of 50,000 lines into records", "process", *work)


@benchmark
async def thumbnails(bench):
    needs("PIL")
    from PIL import Image

    rng, photos = np.random.default_rng(0), []
    for _ in range(bench.size(40, 2)):
        width = int(rng.integers(800, 2400))
        picture = Image.fromarray(rng.integers(256, size=(60, 80, 3), dtype="B")).resize((width, width * 3 // 4))
        picture.save(file := io.BytesIO(), "JPEG")
        photos.append(file.getvalue())
    work = workloads.thumbnail, photos, equal_to(list(map(workloads.thumbnail, photos))), (1, 5)
    yield await race_maps(bench, "40 thumbnails with Pillow", "thread", *work)


@benchmark
async def group_by(bench):
    needs("pandas")
    import pandas as pd

    rng, rows = np.random.default_rng(0), bench.size(2_000_000, 2000)
    sales = pd.DataFrame(
        {"shop": rng.integers(bench.size(64, 2), size=rows), "day": rng.integers(365, size=rows)}
        | {column: rng.random(rows) for column in ("price", "cost", "units")}
    )
    shops = [frame for _, frame in sales.groupby("shop")]
    serial = pd.concat(map(workloads.daily_margin, shops))

    def check(parts):
        require(pd.concat(parts).equals(serial), "another frame")

    work = workloads.daily_margin, shops, check, (1, 8)
    yield await race_maps(bench, "a pandas group-by over 2M rows", "thread", *work)


@benchmark
async def solver(bench):
    side, steps = bench.size(600, 20), bench.size(100, 3)

    def turn(step):
        async def solve():
            old, new = np.zeros((2, side, side))
            old[0] = new[0] = 1
            for _ in range(steps):
                await step(old, new)
                old, new = new, old
            return old

        return solve

    async def serially(old, new):
        workloads.stencil(0, side - 2, old, new)

    timed = partial(bench.timed, check=same_array(await turn(serially)()), seconds=0)
    async with contestants("thread") as (pool, peers):
        rivals = {
            f"{name}, {chunks} chunks": timed(turn(partial(in_chunks, call, side - 2, chunks, workloads.stencil)))
            for name, call in peers.items()
            for chunks in (1, 2, 8)
        }
        figures = await bench.race(timed(turn(partial(pool.parallel_for, side - 2, workloads.stencil))), rivals)
    yield Row("100 steps of a Jacobi solver on a 600 x 600 grid", *figures, target=1, headline=True)


@benchmark
async def monte_carlo(bench):
    seeds = range(bench.size(4000, 20))
    serial = await asyncio.to_thread(lambda: list(map(workloads.price_path, seeds)))
    work = workloads.price_path, seeds, same_array(serial), (50, 500)
    yield await race_maps(bench, "4,000 Monte Carlo price paths", "process", *work)
