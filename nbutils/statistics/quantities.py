"""The kinds of figure that a benchmark reports: each gives its interval and its paired change."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from nbutils.records import ALL
from nbutils.statistics.intervals import Estimate, Floats, Interval, difference, interval

Index = NDArray[np.intp]


@dataclass(frozen=True)
class Scores:
    """What figures are made of: the rows that could be scored. What is not finite is NaN."""

    columns: dict[str, Floats]
    clusters: Index
    groups: dict[str, Index]
    drop_outliers: bool = False
    jobs: dict[str, Index] = field(default_factory=dict)  # the rows of each, if they name one

    def parts(self) -> Iterator[tuple[str, Index]]:
        """Each group's rows, then all of them."""
        yield from ((name, index) for name, index in self.groups.items() if name != ALL)
        yield ALL, np.arange(len(self.clusters))


class Figure(Protocol):
    @property
    def n(self) -> int: ...

    def interval(self, level: float) -> Interval: ...

    def change(self, base: Any, level: float) -> Interval:
        """The change from `base`: the same figure for another model, on the same rows."""


@dataclass(frozen=True)
class Bare:
    """A number that is reported without an interval."""

    value: float
    n: int

    def interval(self, level: float) -> Interval:
        return Interval(self.value)

    def change(self, base: "Bare", level: float) -> Interval:
        return Interval(self.value - base.value)


@dataclass(frozen=True)
class Mean:
    """A signed mean or a share, which cannot leave the range from `least` to `most`."""

    estimate: Estimate
    least: float = -np.inf
    most: float = np.inf

    @property
    def n(self) -> int:
        return self.estimate.n

    def interval(self, level: float) -> Interval:
        return interval(self.estimate, level).clip(self.least, self.most)

    def change(self, base: "Mean", level: float) -> Interval:
        span = self.most - self.least
        return difference(self.estimate, base.estimate, level).clip(-span, span)


@dataclass(frozen=True)
class Perplexity:
    """The exponential of a mean loss. Its change is in percent."""

    loss: Estimate

    @property
    def n(self) -> int:
        return self.loss.n

    def interval(self, level: float) -> Interval:
        return Interval(*np.exp(interval(self.loss, level))).clip(1, np.inf)

    def change(self, base: "Perplexity", level: float) -> Interval:
        return Interval(*100 * np.expm1(difference(self.loss, base.loss, level)))
