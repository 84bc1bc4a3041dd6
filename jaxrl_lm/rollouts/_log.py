"""The numbers that programs and judges log during a step."""

import math
from collections.abc import Iterable, Mapping


class RolloutLog:
    """Means and sums by name. Any thread may add to them, and their order does not matter."""

    def __init__(self) -> None:
        self.means: dict[str, list[float]] = {}
        self.sums: dict[str, list[int]] = {}

    def add(self, name: str, *values: float) -> None:
        self.means.setdefault(name, []).extend(values)

    def count(self, name: str, *numbers: int) -> None:
        self.sums.setdefault(name, []).extend(numbers)

    def include(self, means: Mapping[str, Iterable[float]], sums: Mapping[str, Iterable[int]]) -> None:
        for name, values in means.items():
            self.add(name, *values)
        for name, numbers in sums.items():
            self.count(name, *numbers)

    def summary(self) -> dict[str, float]:
        sums: dict[str, float] = {name: sum(numbers) for name, numbers in self.sums.items()}
        return dict(sorted((sums | {name: mean(values) for name, values in self.means.items()}).items()))


def mean(values: Iterable[float]) -> float:
    """A mean that leaves out NaN, and whose rounding does not depend on the order."""
    known = sorted(x for x in values if not math.isnan(x))
    return sum(known) / len(known) if known else math.nan
