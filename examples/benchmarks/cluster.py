"""Ray."""

import asyncio
import json
import sys
import tempfile

from . import cluster_isolation, jobs
from .arrays import MB, floats, same_array
from .harness import WORKERS, Row, Skip, benchmark
from .peers import installed, our_pool
from .runner import ROOT


@benchmark
async def local_ray(bench):
    if not installed("ray"):
        raise Skip("needs ray")
    for row in await _measure(bench) if cluster_isolation.inside() else _measure_in_a_namespace(bench):
        yield row


def _measure_in_a_namespace(bench):
    if (obstacle := cluster_isolation.obstacle()) is not None:
        raise Skip(obstacle)
    with tempfile.NamedTemporaryFile("r") as output:
        settings = "cluster.local_ray", bench.loop, "quick" if bench.quick else "full", output.name
        cluster_isolation.run([sys.executable, "-m", f"{__package__}.child", *settings], cwd=ROOT).check_returncode()
        return [Row(**fields) for fields in json.load(output)["rows"]]


async def _measure(bench):
    import ray

    with ray.init(num_cpus=WORKERS, include_dashboard=False, logging_level="error"):
        echo, double, nap = map(ray.remote, (jobs.echo, jobs.double, jobs.nap))
        await asyncio.gather(*[nap.remote(0.5) for _ in range(WORKERS)])
        async with our_pool("process") as pool:
            rows = [await _round_trip(bench, pool, echo), await _large_array(bench, pool, double)]
        return [await _small_items(bench, echo), *rows]


async def _small_items(bench, echo):
    import ray

    import aiopool.ray

    items = range(bench.size(10_000, 100))

    def task_each():
        return asyncio.to_thread(lambda: ray.get([echo.remote(item) for item in items]))

    with aiopool.ray.RayExecutor() as executor:
        async with aiopool.Pool(executor=executor, backend="executor") as pool:
            calls = lambda: pool.map(jobs.echo, items), task_each
            ours, theirs = (bench.rate(call, len(items), expect=list(items)) for call in calls)
            figures = await bench.race(ours, {"one Ray task an item": theirs}, rounds=3, unit="/s")
    return Row(f"map of {len(items):,} small items on Ray", *figures, unit="/s", target=10)


async def _round_trip(bench, pool, echo):
    calls = lambda: pool.schedule(jobs.echo, 7), lambda: echo.remote(7)
    ours, theirs = (bench.timed(call, expect=7, seconds=0.2) for call in calls)
    return Row("process round trip, against local Ray", *await bench.race(ours, {"Ray": theirs}), target=20)


async def _large_array(bench, pool, double):
    source = floats(bench.size(64 * MB, MB))
    calls = lambda: pool.schedule(jobs.double, source), lambda: double.remote(source)
    ours, theirs = (bench.timed(call, check=same_array(source * 2), seconds=0.5) for call in calls)
    figures = await bench.race(ours, {"Ray": theirs})
    return Row("64 MB array into a process and back, against local Ray", *figures, target=1)
