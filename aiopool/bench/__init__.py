"""Measure a function on each backend, to choose between them. ``python -m aiopool bench`` does it from a shell."""

from ._compare import Comparison, compare
from ._results import Measurement, Recommendation, TargetError

__all__ = ["Comparison", "Measurement", "Recommendation", "TargetError", "compare"]
