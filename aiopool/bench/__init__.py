"""Measure a function on each backend, to choose between them. ``python -m aiopool bench`` does it from a shell."""

from ._compare import compare
from ._results import Comparison, Measurement, Recommendation, TargetError

__all__ = ["Comparison", "Measurement", "Recommendation", "TargetError", "compare"]
