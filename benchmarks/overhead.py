"""What something adds to a call's time. Each round has its own plain call, since a machine's speed drifts."""

import math
import statistics
from collections.abc import Sequence
from typing import NamedTuple


class Overhead(NamedTuple):
    """As shares of the plain time: the median over rounds, and its 95% interval."""

    median: float
    low: float
    high: float

    def __format__(self, spec: str) -> str:
        median, low, high = (format(share, "+" + (spec or ".1%")) for share in self)
        return f"{median} ({low} to {high})"

    def __str__(self) -> str:
        return format(self)


def overhead(times: Sequence[float], plain: Sequence[float]) -> Overhead:
    ratios = sorted(taken / base - 1 for taken, base in zip(times, plain, strict=True))
    rank = max(0, math.floor((len(ratios) - 1.96 * math.sqrt(len(ratios))) / 2) - 1)
    return Overhead(statistics.median(ratios), ratios[rank], ratios[-1 - rank])
