"""What `parallel_for` remembers of a body's calls over one range, so that a short step is not measured every time."""

from __future__ import annotations

import math

from .._core.range_table import CostModel

_LONGEST_BLOCK = 0.004  # Seconds. A call with more work than this for each worker always adapts its blocks.
_WORTH_A_WORKER = 250e-6  # Seconds of work that pay for waking one more worker, and for sharing the GIL with it.
_SAVING = 50e-6  # Seconds: the least that a call saves by not adapting.
_MOST_CREDIT = 0.01  # Seconds. It covers a worker that is descheduled now and then.


class History:
    """Decides between adaptive blocks and an even split, which has one block for each worker that is worth waking.

    A split is a bet that the call is like the last. What it saves is credited and what it loses is debited, and
    there is no split without credit. So a body that is uneven, or now and then far slower, soon stops being split.
    """

    def __init__(self) -> None:
        self.cost_model: CostModel | None = None  # From the last adaptive call, of the runner that did most.
        self._work = math.inf  # Seconds that all blocks of the last call took.
        self._credit = -3.5 * _SAVING
        self._numbers: object = None  # Those among the last call's arguments.
        self._numbers_vary = False

    def split(self, numbers: object, workers: int) -> int:
        """Return the number of equal blocks for the next call, or 0 if it should adapt them."""
        varied, self._numbers_vary = self._numbers_vary, numbers != self._numbers
        self._numbers = numbers
        # A step counter changes every time. A number that changes out of the blue may well set the cost.
        if self._credit < 0 or self._work > _LONGEST_BLOCK * workers or (self._numbers_vary and not varied):
            return 0
        return min(1 + int(self._work / _WORTH_A_WORKER), workers)

    def note_adaptive(self, cost_model: CostModel, runners: int) -> None:
        self.cost_model, self._work = cost_model, cost_model.spent * runners
        self._credit = min(self._credit + _SAVING, _MOST_CREDIT)

    def note_split(self, times: list[float]) -> None:
        assert self.cost_model is not None
        self._work = sum(times)
        self._credit = min(self._credit + _SAVING + self.cost_model.spent - max(times), _MOST_CREDIT)
