"""The real claims and block sizes of `parallel_for`, on a simulated clock and bodies whose cost is a formula."""

import heapq
import random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from aiopool._core import range_table


def simulate(total, cost, runners=2, memory=None, noise=0.0, seed=0):
    """Return the call's duration, its blocks, and the cost_model that the next call would remember."""
    jitter = random.Random(seed)
    cells = [0] * range_table.table_length(runners)
    range_table.fill_table(cells, range_table.equal_ranges(total, runners))
    sizers = [range_table.Sizer(range_table.first_cost_model(memory, None), total // runners) for _ in range(runners)]
    free = [(0.0, runner, 0) for runner in range(runners)]
    blocks = []
    while free:
        now, runner, done = heapq.heappop(free)
        start, stop, _ = range_table.claim(cells, runner, done, sizers[runner], leaving=False)
        if start < stop:
            seconds = cost(start, stop) * (1 + noise * jitter.random())
            sizers[runner].observe(stop - start, seconds)
            blocks.append((start, stop, seconds))
            heapq.heappush(free, (now + seconds + 4e-6, runner, stop - start))
    assert range_table.units_done(cells) == total
    return now, blocks, range_table.CostModel(*max(sizers, key=lambda sizer: sizer.spent).cost_model())


def heavy_between(low, high, light, heavy):
    return lambda start, stop: 1e-6 + light * (stop - start) + heavy * max(min(stop, high) - max(start, low), 0)


@given(st.integers(1, 10**7), st.integers(1, 9), st.floats(0, 0.01), st.floats(0, 1e-6), st.integers())
def test_blocks_cover_the_range_once_whatever_the_times(total, runners, fixed, unit, seed):
    _, blocks, _ = simulate(total, lambda a, b: fixed + unit * (b - a), min(runners, total), noise=3, seed=seed)
    edges = sorted(block[:2] for block in blocks)
    assert [start for start, _ in edges] == [0, *(stop for _, stop in edges[:-1])]
    assert edges[-1][1] == total


@pytest.mark.parametrize("runners", [2, 16])
@pytest.mark.parametrize(
    ("total", "cost"),
    [
        pytest.param(10**6, heavy_between(0, 0, 1e-6, 0), id="even"),
        pytest.param(2000, heavy_between(0, 0, 5e-3, 0), id="slow units"),
        pytest.param(10**5, heavy_between(0, 5000, 1e-7, 2e-4), id="heavy head"),
        pytest.param(10**5, heavy_between(95_000, 10**5, 1e-7, 2e-4), id="heavy tail"),
        pytest.param(10**5, heavy_between(30_000, 35_000, 1e-7, 2e-4), id="heavy middle"),
        pytest.param(10**4, lambda a, b: 1e-6 + (b**3 - a**3) * 1e-12, id="cubic"),
    ],
)
def test_a_repeated_call_is_close_to_ideal(total, cost, runners):
    *_, memory = simulate(total, cost, runners, noise=0.05)
    seconds, _, _ = simulate(total, cost, runners, memory, noise=0.05)
    assert cost(0, total) / runners / seconds > 0.88


@pytest.mark.parametrize("seed", range(20))
@pytest.mark.parametrize("fixed", [0.0005, 0.005, 0.05])
def test_a_large_fixed_cost_is_paid_a_few_times_and_then_remembered(fixed, seed):
    def cost(start, stop):
        return fixed + 1e-5 * (stop - start)

    _, blocks, memory = simulate(10**5, cost, noise=0.05, seed=seed)
    assert len(blocks) * fixed < 0.05 + 16 * fixed
    seconds, _, _ = simulate(10**5, cost, memory=memory, noise=0.05, seed=seed)
    assert cost(0, 10**5 // 2) / seconds > 0.88


def test_one_slow_moment_does_not_shrink_dear_calls_to_single_units():
    calls = iter(range(10**6))
    _, blocks, _ = simulate(10**5, lambda a, b: 0.005 + 1e-6 * (b - a) + 0.05 * (next(calls) in (2, 3)))
    assert len(blocks) < 40


def test_slow_units_are_not_taken_for_a_fixed_cost():
    _, blocks, _ = simulate(1000, lambda a, b: 0.01 * (b - a), noise=0.05)
    assert max(seconds for *_, seconds in blocks) < 0.1


def test_a_first_guess_sets_the_first_block():
    assert (
        range_table.first_cost_model(None, cost_per_unit=1000).size
        > 100 * range_table.first_cost_model(None, cost_per_unit=None).size
    )
