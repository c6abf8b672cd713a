"""Many items."""

import json
import random
from contextlib import ExitStack
from functools import partial

from . import jobs, workloads
from .arrays import same_array
from .harness import WORKERS, Row, Skip, benchmark, equal_to, require
from .memory import family_bytes
from .peers import imap, installed, joblib_starmap, mappers, multiprocessing_pool, our_pool


@benchmark
async def tiny_items(bench):
    items = range(bench.size(100_000, 500))
    rate = partial(bench.rate, count=len(items), expect=list(items))
    name = f"process map of {len(items):,} tiny items"
    with multiprocessing_pool("process") as rival, ExitStack() as stack:
        async with our_pool("process") as pool:
            ours = rate(lambda: pool.map(jobs.echo, items))
            chunked = {
                f"Pool.imap, chunks of {size:,}": rate(partial(imap, rival, jobs.echo, items, size))
                for size in (100, 1000, 5000, 25_000)
            }
            figures = await bench.race(ours, chunked, unit="/s")
            yield Row(f"{name}, against hand tuning", *figures, unit="/s", target=0.7)
            if installed("joblib"):
                starmap = joblib_starmap("process", stack)
                await starmap(jobs.nap, [(0.01,)] * WORKERS)
                peers = {"joblib": rate(lambda: starmap(jobs.echo, zip(items)))}
                figures = await bench.race(ours, peers, rounds=3, unit="/s", warm_up=False)
                yield Row(name, *figures, unit="/s", target=3)


def json_lines(count):
    rng = random.Random(0)
    people = (
        {
            "id": index,
            "name": f"user{index}",
            "score": rng.random(),
            "tags": rng.sample(WORDS, 3),
            "home": {"zip": index},
        }
        for index in range(count)
    )
    return list(map(json.dumps, people))


def texts(count):
    rng = random.Random(0)
    return [" ".join(rng.choices(WORDS, k=200)) for _ in range(count)]


WORDS = [f"word{number}" for number in range(500)]
# The function, what makes its items, how many, and the target of the awaited call.
OBJECTS = {
    "dicts": (json.loads, json_lines, 50_000, 1.5),
    "dataclasses": (workloads.to_person, json_lines, 50_000, 1.5),
    "arrays": (workloads.features, range, 50_000, 2),
    "Counters": (workloads.count_words, texts, 10_000, 1),  # Here the workers' CPU is the limit.
}


async def iterate(results):
    return [result async for result in results]


@benchmark(kind=tuple(OBJECTS))
async def objects(bench, kind):
    fn, make_items, count, target = OBJECTS[kind]
    items = make_items(bench.size(count, 200))
    turn = partial(bench.timed, check=(same_array if kind == "arrays" else equal_to)(list(map(fn, items))), seconds=0)
    with mappers("process", (500, 5000)) as calls:
        peers = {name: turn(partial(call, fn, items)) for name, call in calls.items() if "stdlib" not in name}
        async with our_pool("process") as pool:
            name = f"process map to {count:,} {kind}"
            figures = await bench.race(turn(lambda: pool.map(fn, items)), peers, rounds=5)
            yield Row(name, *figures, target=target, headline=kind == "dicts")
            best = min((peer for peer in peers if "imap" in peer), key=figures[1].get)
            # ``plain`` lets both of our calls share one race.
            iterated, others, tolerant = await bench.race(
                turn(lambda: iterate(pool.map(fn, items))),
                {best: peers[best]},
                plain=turn(lambda: pool.map(fn, items, return_exceptions=True)),
                rounds=5,
                warm_up=False,
            )
            yield Row(f"{name}, iterated", iterated, others, target=1)
            yield Row(f"{name}, with return_exceptions", tolerant, others, target=1)


@benchmark
async def uneven_items(bench):
    # Each item is busy for a time by the clock, so the ideal is known: their sum over the workers.
    rng = random.Random(0)
    costs = [10e-6 * 1000 ** rng.random() for _ in range(bench.size(700, 20))]
    async with our_pool("process") as pool:
        turn = bench.timed(lambda: pool.map(jobs.burn, costs), expect=costs)
        ours, _, _ = await bench.race(turn, {}, rounds=5, warm_up=False)
    yield Row("process map, item costs from 10 µs to 10 ms", ours, {"ideal": sum(costs) / WORKERS}, target=0.9)


@benchmark
async def flat_memory(bench):
    if not installed("psutil"):
        raise Skip("needs psutil")

    async def peak(count):
        most = total = 0
        step = count // 10
        async for item in pool.map(jobs.echo, range(count)):
            total += item
            if item % step == step - 1:
                most = max(most, family_bytes())
        require(total == jobs.spun(count), "items were lost or repeated")
        return most

    count = bench.size(1_000_000, 1000)
    async with our_pool("process") as pool:
        small, large = await peak(count), await peak(10 * count)
    yield Row("memory of map at 10M items, all processes", large, {"at 1M items": small}, unit="B", at_most=1.1)
