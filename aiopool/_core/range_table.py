"""Splits an index range among runners: who claims which block, and how large it is."""

from __future__ import annotations

from collections.abc import MutableSequence, Sequence
from typing import Any, NamedTuple

# Seconds. Long enough to hide the cost of a claim and a call, and short enough that temporaries stay in the cache.
_BLOCK_TIME = 0.001
_CLAIM_TIME = 8e-6  # What it costs us to claim and size a block.
_OVERHEAD = 0.02  # The share of a call's time that we will spend on having more blocks.
_NOISE = 0.05  # A difference in time smaller than this share may be chance.
_NOTABLE = 100e-6  # A fixed cost for each call above which blocks are kept few.
_FINEST = 256  # The most blocks that a runner's range is cut into for balance alone.
_VICTIMS = 32  # Rows that a thief compares. With all of them, a call would be quadratic in the number of workers.

STOP = 0  # The table's first cell. Once set, nothing more is claimed.
_NEXT, _END, _DONE, _ROW = 1, 2, 3, 3  # Each runner's row.


class CostModel(NamedTuple):
    """What one runner has learned about a body, whose time is modelled as ``fixed + unit * size``."""

    size: int = 1  # Of the next block.
    expected: float = 0.02  # Seconds that the whole range should take one runner.
    fixed: float = 0.0
    unit: float = 0.0
    fits: tuple[float, ...] = ()  # The latest estimates of `fixed`.
    fastest: float = float("inf")  # No call costs less than `fixed`, so this bounds it.
    last_size: int = 0
    last_time: float = 0.0
    blocks: int = 0
    spent: float = 0.0


class Sizer:
    """Chooses one runner's block sizes from the time that its earlier blocks took."""

    def __init__(self, cost_model: Sequence[Any], share: int, crowding: float = 1) -> None:
        """``crowding`` is how many times its fixed cost each block costs the call, through waits for the GIL."""
        self._share, self._crowding = share, crowding
        (self._size, self.expected, self._fixed, self._unit, self._fits) = cost_model[:5]
        (self._fastest, self._last_size, self._last_time, self._blocks, self.spent) = cost_model[5:]

    def cost_model(self) -> tuple[Any, ...]:
        """Return the fields of a `CostModel`, as a plain tuple because that pickles quickly."""
        model = self._size, self.expected, self._fixed, self._unit, self._fits
        return *model, self._fastest, self._last_size, self._last_time, self._blocks, self.spent

    def observe(self, size: int, seconds: float) -> None:
        self._blocks += 1
        self.spent += seconds
        self._fastest = min(self._fastest, seconds)
        before = self._last_size
        if before and not before < 2 * size < 4 * before:
            fit = (self._last_time * size - seconds * before) / (size - before)
            self._fits = (*self._fits[-2:], max(fit, 0.0))
            self._fixed = sorted(self._fits)[(len(self._fits) - 1) // 2]
        self._last_size, self._last_time = size, seconds
        self._fixed = fixed = min(self._fixed, self._fastest)
        self._unit = max(seconds - fixed, _NOISE * seconds, 1e-9) / size

        wanted = max(_BLOCK_TIME, fixed / _OVERHEAD) / self._unit
        # Cheap units may be followed by costly ones, so no block covers much of the range unless cuts cost too much.
        # A small fixed cost is lost in the noise of the fits, but shows in the time of the smallest block.
        small = min(self._fastest, 2 * _CLAIM_TIME) * self._crowding
        cuts = max(self.expected, self.spent) * _OVERHEAD / (max(fixed, small) + _CLAIM_TIME)
        wanted = min(wanted, self._share / min(max(cuts, 1), _FINEST) + 1)
        # Each step up costs a call, so take long steps once two estimates agree that calls are costly.
        growth = 512 if fixed > _NOTABLE and len(self._fits) > 1 else 8
        growth = max(growth, int(2 * _BLOCK_TIME / max(seconds, 1e-5)))  # Safe even if none of that time was fixed.
        self._size = max(1, int(min(wanted, max(size * growth, self._size))))
        if fixed <= _NOTABLE:  # Blocks of one size get the same temporaries back from malloc, still in the cache.
            self._size = 1 << self._size.bit_length() - 1
        # One slow unit and one costly call look alike. Only a block of two tells them apart, so keep trying one.
        if self._size == 1 and self._blocks & (self._blocks - 1) == 0 and self._share > 8:
            self._size = 2

    def block(self, left: int) -> int:
        """Return how many of the ``left`` units in this runner's range to claim."""
        size = self._size
        if self._fixed > _NOTABLE:
            return left if left < 1.5 * size else size
        if left * self._unit > _NOTABLE:
            return min(size, (left + 1) // 2)  # Leave something to steal.
        return min(size, left)

    def steal(self, left: int) -> int:
        """Return how many of a victim's ``left`` units to take from its back."""
        if self._fixed <= _NOTABLE:
            self._size = self._size // 8 + 1  # The units over there may cost more.
        elif left * self._unit < 2 * self._fixed:
            return left
        return (left + 1) // 2


def first_cost_model(previous: CostModel | None, cost_per_unit: float | None) -> CostModel:
    """Return where a call starts, given how the last one with this body and range ended."""
    cost_model = CostModel()
    if cost_per_unit:
        cost_model = CostModel(size=max(1, int(min(_BLOCK_TIME * 1e9 / cost_per_unit, 2.0**62))))
    if previous is None:
        return cost_model
    if previous.fixed > _NOTABLE and len(previous.fits) > 1:  # Learning that again would cost several calls.
        return CostModel(previous.size, previous.spent, previous.fixed, previous.unit, (previous.fixed, previous.fixed))
    return CostModel(cost_model.size, previous.spent)


def table_length(runners: int) -> int:
    return 1 + _ROW * runners


def equal_ranges(total: int, count: int) -> list[tuple[int, int]]:
    return [(total * index // count, total * (index + 1) // count) for index in range(count)]


def fill_table(cells: MutableSequence[int], ranges: Sequence[tuple[int, int]]) -> None:
    """Give the first runners these ranges. The others begin by stealing."""
    cells[STOP] = 0
    for runner in range(len(cells) // _ROW):
        row = runner * _ROW
        cells[row + _NEXT], cells[row + _END] = ranges[runner] if runner < len(ranges) else (0, 0)
        cells[row + _DONE] = 0


def claim(
    cells: MutableSequence[int], runner: int, done: int, sizer: Sizer | None, leaving: bool
) -> tuple[int, int, bool]:
    """Record ``done`` more units and claim the runner's next block: one unit without a sizer, none at the end.

    Owners take from the front of their range and thieves from the back. The last item says which this was.
    The caller holds the table's lock.
    """
    row = runner * _ROW
    cells[row + _DONE] += done
    if leaving or cells[STOP]:
        return 0, 0, False
    start, end = cells[row + _NEXT], cells[row + _END]
    if stolen := start == end:
        step = _ROW * (len(cells) // (_ROW * _VICTIMS) + 1)
        for shift in range(0, step, _ROW):  # Each set of rows in turn, from one that changes with every block.
            rows = range((row + shift + _ROW * cells[row + _DONE]) % step, len(cells) - 1, step)
            left, victim = max([(cells[at + _END] - cells[at + _NEXT], at) for at in rows])
            if left:
                break
        else:
            return 0, 0, False
        end = cells[victim + _END]
        start = cells[victim + _END] = end - (sizer.steal(left) if sizer else (left + 1) // 2)
        cells[row + _END] = end
    stop = cells[row + _NEXT] = start + (sizer.block(end - start) if sizer else 1)
    return start, stop, stolen


def units_done(cells: MutableSequence[int]) -> int:
    return sum(cells[_DONE::_ROW])
