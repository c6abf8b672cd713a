"""No job silently repeats another's random numbers."""

import asyncio
import functools
import gc
import itertools
import operator
import random
import secrets
import types
import weakref

import numpy as np
import pytest

import aiopool


def _with_spare_normal():
    generator = np.random.RandomState(0)
    generator.standard_normal()
    return generator


def _torch_generator():
    return pytest.importorskip("torch").Generator()


def _torch_draw(generator):
    import torch

    return torch.rand(1, generator=generator).item()


GENERATORS = {
    "Generator": (np.random.default_rng, lambda generator: generator.random()),
    "Philox": (lambda: np.random.Generator(np.random.Philox()), lambda generator: generator.random()),
    "spawning": (np.random.default_rng, lambda generator: generator.spawn(1)[0].random()),
    "RandomState": (np.random.RandomState, lambda generator: generator.rand()),
    "a spare normal": (_with_spare_normal, lambda generator: generator.standard_normal()),
    "Random": (random.Random, lambda generator: generator.random()),
    "torch": (_torch_generator, _torch_draw),
}
refused = functools.partial(pytest.raises, aiopool.SerializationError, match=r"aiopool\.rng\(\)")


@pytest.mark.parametrize("kind", GENERATORS)
async def test_drawing_from_a_copy_that_others_get_is_an_error(processes, kind):
    make, draw = GENERATORS[kind]
    deep = {"a": [types.SimpleNamespace(generator=make())]}

    def job(*_):
        return draw(deep["a"][0].generator)

    async with await processes.register(job) as handle:
        for call in (
            processes.map(job, range(4)),
            processes.map(draw, itertools.repeat(make(), 4)),
            processes.parallel_for(4, job),
            processes.parallel_reduce(4, job, max),
            processes.map_blocks(lambda rows: rows + job(), np.ones(4)),
            handle(),
        ):
            with refused():
                await call
        assert await processes.map(lambda n: n * len(deep), range(3)) == [0, 1, 2]

    first = await processes.schedule(job)
    with refused():
        await processes.schedule(job)
    assert job() == first
    assert await processes.schedule(job) == job()


async def test_of_jobs_at_once_only_one_may_draw(processes):
    generator = np.random.default_rng(0)
    jobs = [processes.submit(generator.random) for _ in range(20)]
    outcomes = await asyncio.gather(*jobs, return_exceptions=True)
    assert [outcome for outcome in outcomes if type(outcome) is not aiopool.SerializationError] == [generator.random()]


async def test_generators_that_are_only_equal_may_each_be_drawn_from(processes):
    expected = np.random.default_rng(0).random()
    for _ in range(3):
        assert await processes.schedule(np.random.default_rng(0).random) == expected
    generators = [np.random.default_rng(0) for _ in range(300)]
    assert [result async for result in processes.map(lambda rng: rng.random(), generators)] == [expected] * 300


async def test_only_the_item_or_call_that_draws_fails(processes):
    generator = np.random.RandomState(0)

    def job(n):
        return generator.rand() if n == 700 else n

    results = await processes.map(job, range(1000), return_exceptions=True)
    assert type(results.pop(700)) is aiopool.SerializationError
    assert results == [*range(700), *range(701, 1000)]
    async with await processes.register(job, hint=(0, 1)) as handle:
        with refused():
            await handle(700)
        assert await handle(1) == 1


async def test_a_generator_that_the_initializer_keeps_is_common_to_all_jobs(make_pool, make_module):
    module = make_module("def keep(given):\n global rng\n rng = given\n rng.random()\ndef draw(): return rng.random()")
    pool = await make_pool("process", initializer=functools.partial(module.keep, np.random.default_rng()))
    assert await pool.schedule(abs, -1) == 1
    with refused():
        await pool.schedule(module.draw)


async def test_the_system_generator_has_no_state_to_repeat(processes):
    assert len(set(await processes.map(functools.partial(secrets.randbits), [64] * 20))) == 20


async def test_generators_that_were_sent_are_not_kept(processes):
    first = random.Random()
    await processes.schedule(first.random)
    first = weakref.ref(first)
    await processes.map(lambda generator: generator.random(), (random.Random() for _ in range(3000)))
    gc.collect()
    assert first() is None


@pytest.mark.parametrize("preload", [False, True])
async def test_workers_do_not_share_what_an_import_has_seeded(make_pool, make_module, preload):
    module = make_module(
        """
        import random, numpy as np
        random.seed(0), np.random.seed(0)
        own = {"deep": [random.Random(), np.random.RandomState(), np.random.default_rng()]}
        def draw():
            return [source.random() for source in (random, np.random, *own["deep"], own["deep"][-1].spawn(1)[0])]
        """
    )
    pool = await make_pool("process", preload=[module.__name__] * preload)
    draws = [await pool.schedule(module.draw, hint=(worker, worker + 1)) for worker in range(2)]
    assert len({*draws[0], *draws[1]}) == 12


async def test_workers_do_not_share_torchs_generators(make_pool, make_module):
    pytest.importorskip("torch")
    module = make_module(
        """
        import torch
        own = {"deep": (torch.Generator(),)}
        def draw(): return torch.rand(1).item(), torch.rand(1, generator=own["deep"][0]).item()
        """
    )
    pool = await make_pool("process", preload=[module.__name__])
    draws = [await pool.schedule(module.draw, hint=(worker, worker + 1)) for worker in range(2)]
    assert len({*draws[0], *draws[1]}) == 4


async def test_each_job_and_item_has_a_generator_of_its_own(pool):
    def job(*_):
        assert aiopool.rng() is aiopool.rng()
        return aiopool.rng()

    generators = [await pool.schedule(job) for _ in range(5)] + await pool.map(job, range(500))
    assert len({generator.random() for generator in generators}) == len(set(map(id, generators))) == 505
    assert aiopool.rng().random() != aiopool.rng().random()


def seeded(position):
    return np.random.default_rng(np.random.SeedSequence(42, spawn_key=(position,)))


@pytest.mark.parametrize("workers", [1, 3])
async def test_with_a_seed_numbers_depend_on_the_position_alone(make_pool, backend, workers):
    pool = await make_pool(backend, workers)

    async def letters():
        for letter in "abc":
            yield letter

    def draw(*_):
        return aiopool.rng().random()

    def fill(start, stop, *rest):
        rest[-1][start:stop] = aiopool.rng().random(stop - start)

    expected = [seeded(index).random() for index in range(300)]
    assert await pool.map(draw, range(300), seed=42) == expected
    assert await pool.map(draw, letters(), "xyz", seed=42) == expected[:3]
    assert await pool.map(draw, range(3)) != expected[:3]
    assert await pool.parallel_reduce(3, lambda *_: [draw()], operator.add, seed=42) == expected[:3]
    blocks = np.concatenate([seeded(start).random(10) for start in range(0, 1280, 10)])
    for call in pool.parallel_for, pool.parallel_for_with_worker_id:
        await call(1280, fill, out := aiopool.zeros(1280), seed=42)
        assert (out == blocks).all()
    noisy = await pool.map_blocks(lambda rows: aiopool.rng().random(len(rows)), np.ones(1280), block_size=10, seed=42)
    assert (noisy == blocks).all()


async def test_a_bad_seed_is_named(pool):
    with pytest.raises(ValueError, match="seed must be at least 0"):
        await pool.map(abs, [1], seed=-1)
    with pytest.raises(TypeError, match="seed must be an integer"):
        await pool.parallel_for(1, max, seed=1.0)
    with pytest.raises(TypeError, match="'seed' is an option of many-item calls only"):
        await pool.schedule(abs, 1, seed=1)


async def test_imports_draw_apart_from_jobs(make_pool, make_module):
    seeder = make_module("import numpy as np\nnp.random.seed(0)\ndef draw(): return np.random.rand()")
    table = make_module("import numpy as np\nNUMBER = np.random.rand()")
    name = table.__name__

    def job():
        np.random.seed(1)
        return __import__(name).NUMBER, np.random.rand()

    pool = await make_pool("process", 1)
    assert await pool.schedule(seeder.draw) != table.NUMBER
    assert await pool.schedule(job) == job()
