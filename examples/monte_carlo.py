"""Price an Asian call option by Monte Carlo. The same seed gives the same bits on any backend and worker count.

python examples/monte_carlo.py [--paths N] [--seed N] [--workers N] [--backend thread|process]
"""

import argparse
import math
import operator

import numpy as np

import aiopool

SPOT, STRIKE, RATE, VOLATILITY, YEARS, STEPS = 100.0, 100.0, 0.05, 0.2, 1.0, 52
BLOCK = 2000  # Paths. Small enough that a block's arrays stay in the cache.


def simulate(start, stop):
    """Return the sum of these paths' discounted payoffs, and the sum of their squares."""
    rng = aiopool.rng()  # It depends on the seed and the block, and not on the worker that runs it.
    step = YEARS / STEPS
    returns = rng.normal((RATE - VOLATILITY**2 / 2) * step, VOLATILITY * math.sqrt(step), (stop - start, STEPS))
    averages = SPOT * np.exp(returns.cumsum(axis=1)).mean(axis=1)
    payoffs = math.exp(-RATE * YEARS) * np.maximum(averages - STRIKE, 0)
    return np.array([payoffs.sum(), (payoffs**2).sum()])


async def main(paths, seed, workers, backend):
    size = {"threads" if backend == "thread" else "processes": workers}
    async with aiopool.Pool(backend=backend, **size) as pool:
        sums = await pool.parallel_reduce(paths, simulate, operator.add, seed=seed, block_size=BLOCK)
    mean, mean_square = sums / paths
    print(f"price {mean} +/- {math.sqrt((mean_square - mean**2) / paths):.4f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--paths", type=int, default=1_000_000)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--workers", type=int)
    parser.add_argument("--backend", choices=["thread", "process"], default="thread")
    options = parser.parse_args()
    if options.paths < 1:
        parser.error("--paths must be at least 1")
    aiopool.run(main(**vars(options)))
