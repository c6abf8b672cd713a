"""Runners claim blocks from one table in any order, at any cost_model, and may leave and come back."""

from itertools import pairwise

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, rule

from aiopool._core import range_table

pytestmark = pytest.mark.quick

runners = st.integers(0, 7)


class Machine(RuleBasedStateMachine):
    @initialize(
        total=st.integers(1, 200) | st.integers(1, 10**12),
        count=st.integers(1, 8),
        adaptive=st.booleans(),
        guess=st.none() | st.floats(1e-3, 1e10),
    )
    def start(self, total, count, adaptive, guess):
        self.total, self.count = total, min(count, total)
        self.cells = [-1] * range_table.table_length(self.count)  # Tables are reused.
        range_table.fill_table(self.cells, range_table.equal_ranges(total, self.count))
        self.share = self.total // self.count
        cost_model = range_table.first_cost_model(None, guess)
        self.sizers = [range_table.Sizer(cost_model, self.share) if adaptive else None for _ in range(self.count)]
        self.in_hand = [0] * self.count
        self.blocks = []
        self.unclaimed = self.total

    def claim(self, runner, leaving=False):
        done, self.in_hand[runner] = self.in_hand[runner], 0
        return range_table.claim(self.cells, runner, done, self.sizers[runner], leaving)[:2]

    @rule(runner=runners, fixed=st.sampled_from([0, 1e-6, 1e-2]), unit=st.sampled_from([0, 1e-9, 1e-6, 1e-3]))
    def run_a_block(self, runner, fixed, unit):
        runner %= self.count
        start, stop = self.claim(runner)
        assert (start < stop) == (self.unclaimed > 0)
        if start < stop:
            self.blocks.append((start, stop))
            self.in_hand[runner] = stop - start
            self.unclaimed -= stop - start
            if self.sizers[runner] is None:
                assert stop == start + 1
            else:
                self.sizers[runner].observe(stop - start, fixed + unit * (stop - start))

    @rule(runner=runners)
    def yield_to_another_job(self, runner):
        runner %= self.count
        assert self.claim(runner, leaving=True) == (0, 0)
        if self.sizers[runner] is not None:
            self.sizers[runner] = range_table.Sizer(self.sizers[runner].cost_model(), self.share)

    @rule(runner=runners)
    def nothing_is_claimed_after_a_stop(self, runner):
        self.cells[range_table.STOP] = 1
        assert self.claim(runner % self.count) == (0, 0)
        self.cells[range_table.STOP] = 0

    @invariant()
    def blocks_and_what_is_left_tile_the_range(self):
        left = [(start, end) for start, end in zip(self.cells[1::3], self.cells[2::3], strict=True) if start != end]
        tiles = sorted(self.blocks + left)
        assert (tiles[0][0], tiles[-1][1]) == (0, self.total)
        assert all(start < end for start, end in tiles)
        assert all(before[1] == after[0] for before, after in pairwise(tiles))

    @invariant()
    def progress_counts_what_has_ended(self):
        assert range_table.units_done(self.cells) == self.total - self.unclaimed - sum(self.in_hand)


TestClaims = Machine.TestCase
TestClaims.settings = settings(stateful_step_count=80)


def test_a_thief_among_many_runners_finds_everything_and_reads_few_rows():
    class Counted(list):
        reads = 0

        def __getitem__(self, index):
            self.reads += 1
            return super().__getitem__(index)

    cells, claimed = Counted([0] * range_table.table_length(1000)), []
    range_table.fill_table(cells, range_table.equal_ranges(4000, 1000))
    while (block := range_table.claim(cells, 0, 1, None, False))[1]:
        claimed.append(block[0])
    assert sorted(claimed) == list(range(4000))
    assert cells.reads < 200 * 4000
