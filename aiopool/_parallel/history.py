"""What `parallel_for` remembers of a body's calls over one range, so that a short step is not measured every time."""

from __future__ import annotations

import math

from .._core.range_table import CostModel

_LONGEST_SHARE = 0.004  # Seconds. A call with more work than this for each worker always adapts its blocks.
_WORTH_A_WORKER = 250e-6  # Seconds of work that pay for waking one more worker, and for sharing the GIL with it.
_SAVING = 100e-6  # Seconds that a call saves by not adapting, outside its blocks.
_MOST_CREDIT = 0.02  # Seconds. It covers a worker that is descheduled now and then.


class History:
    """Decides between adaptive blocks and an even split, which has one share for each worker that is worth waking.

    A split is a bet that the call is like the last. What it saves is credited and what it loses is debited, and
    there is no split without credit. So a body whose work is uneven soon stops being split.
    """

    def __init__(self) -> None:
        self.cost_model: CostModel | None = None  # From the last adaptive call, of the runner that did most.
        self.work = math.inf  # Seconds that all blocks of the last call took.
        self._credit = -3.5 * _SAVING

    def split(self, workers: int) -> int:
        """Return the number of equal shares for the next call, or 0 if it should adapt its blocks."""
        if self._credit < 0 or self.work > _LONGEST_SHARE * workers:
            return 0
        return min(1 + int(self.work / _WORTH_A_WORKER), workers)

    def note_adaptive(self, cost_model: CostModel, runners: int) -> None:
        self.cost_model, self.work = cost_model, cost_model.spent * runners
        self._credit = min(self._credit + _SAVING, _MOST_CREDIT)

    def note_split(self, times: list[float]) -> None:
        assert self.cost_model is not None
        self.work = sum(times)
        self._credit = min(self._credit + _SAVING + self.cost_model.spent - max(times), _MOST_CREDIT)
