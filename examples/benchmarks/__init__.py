"""aiopool against its peers. From the top of the checkout: ``python -m examples.benchmarks --help``.

A group is a module named in ``harness.GROUPS``. The first line of its docstring is its title, and it holds async
generators that yield rows::

    @benchmark(backend=BACKENDS)              # Makes calls.round_trip.thread and calls.round_trip.process.
    async def round_trip(bench, backend):
        async with contestants(backend) as (pool, peers):
            def turn(call):                   # An async function that returns one figure.
                return bench.timed(lambda: call(jobs.echo, 7), expect=7)

            figures = await bench.race(turn(pool.schedule), {name: turn(call) for name, call in peers.items()})
        yield Row(f"{backend} round trip", *figures, target=2)

Each benchmark runs in an interpreter of its own. A figure that was measured some other way fits as well:
``Row("requests", 900.0, {"anyio": 250.0}, unit="/s", target=3)``. Raise ``Skip`` where a benchmark cannot run.
"""
