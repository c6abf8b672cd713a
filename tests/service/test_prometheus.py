import asyncio
import os

import pytest

import aiopool

pytest.importorskip("prometheus_client")

from prometheus_client import CollectorRegistry, generate_latest
from prometheus_client.parser import text_string_to_metric_families

from aiopool.prometheus import PoolCollector


def scraper(*pools, **options):
    """Return a function that scrapes through the text format: ``{(metric, *label values, by label name): value}``."""
    registry = CollectorRegistry()
    registry.register(PoolCollector(*pools, **options))

    def scrape():
        families = text_string_to_metric_families(generate_latest(registry).decode())
        samples = [sample for family in families for sample in family.samples]
        return {(s.name, *(value for _, value in sorted(s.labels.items()))): s.value for s in samples}

    return scrape


def named(name):
    def job():
        pass

    job.__module__, job.__qualname__ = "m", name
    return job


async def test_metrics_follow_the_pool(make_pool, backend, gate):
    pool = await make_pool(backend, 1, max_pending=2, name="web")
    scrape = scraper(pool)
    assert scrape()["aiopool_completed_total", backend, "web"] == 0
    jobs = [pool.submit(gate.hold), pool.submit(int), pool.submit(int, "x")]
    await gate.entered()
    with pytest.raises(aiopool.Overloaded):
        pool.submit(int)
    figures = scrape()
    assert [figures[f"aiopool_{name}", backend, "web"] for name in ("queued", "running", "workers")] == [2, 1, 1]
    gate.open()
    await asyncio.gather(*jobs, return_exceptions=True)
    figures, stats = scrape(), pool.stats()
    for name, total, of_int in ("completed", 2, 1), ("failed", 1, 1), ("rejected", 1, 1), ("cancelled", 0, 0):
        assert figures[f"aiopool_{name}_total", backend, "web"] == total
        assert figures[f"aiopool_function_{name}_total", "builtins.int", "web"] == of_int
    assert figures["aiopool_run_seconds_total", backend, "web"] == stats.run_time > 0
    assert figures["aiopool_wait_seconds_total", backend, "web"] == stats.wait_time > 0
    assert figures["aiopool_shared_bytes",] == stats.shared_bytes


async def test_function_labels_are_bounded_and_never_move(make_pool):
    pool = await make_pool("thread")
    scrape = scraper(pool, max_functions=2)
    for name in "ab":
        await pool.schedule(named(name), hint=(1, 2))
    scrape()
    for name in [*map(str, range(100)), "a"]:
        await pool.schedule(named(name), hint=(0, 1))
    completed = {key[1]: value for key, value in scrape().items() if key[0] == "aiopool_function_completed_total"}
    assert completed == {"m.a": 2, "m.b": 1, "(other)": 100}


@pytest.mark.parametrize(("text", "shown"), [('"} 1\nforged{a="\\', '"} 1\nforged{a="\\'), ("\udc80é", "\\udc80é")])
async def test_names_stay_text(make_pool, text, shown):
    pool = await make_pool("thread", name='p"}\\')
    await pool.schedule(named(text))
    assert scraper(pool)()["aiopool_function_completed_total", f"m.{shown}", 'p"}\\'] == 1


def test_a_scrape_starts_nothing_and_shows_the_backends_that_are_on():
    figures = scraper(aiopool.Pool(3, 0, name="a"), aiopool.Pool(0, 5, "process", "b"), pid_label=True)()
    workers = {key[1:]: value for key, value in figures.items() if key[0] == "aiopool_workers"}
    assert workers == {("thread", str(os.getpid()), "a"): 3, ("process", str(os.getpid()), "b"): 5}


def test_the_default_is_the_default_pool():
    assert scraper()()["aiopool_workers", "thread", "aiopool"] == aiopool.num_workers()


def test_bad_arguments_are_refused_by_name():
    with pytest.raises(ValueError, match="different names"):
        PoolCollector(aiopool.Pool(), aiopool.Pool())
    with pytest.raises(TypeError, match="pools must"):
        PoolCollector([aiopool.Pool()])
    with pytest.raises(ValueError, match="max_functions"):
        PoolCollector(max_functions=-1)
    with pytest.raises(TypeError, match="max_functions"):
        PoolCollector(max_functions="9")
