"""Estimates that know their sampling error, and the intervals of signed figures."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy import special

Floats = NDArray[np.float64]


class Interval(NamedTuple):
    """A value and its limits, which are NaN where the data cannot give any."""

    value: float
    low: float = np.nan
    high: float = np.nan

    def clip(self, least: float, most: float) -> "Interval":
        return Interval(*(float(x) for x in np.clip(self, least, most)))

    def minus(self, other: "Interval") -> "Interval":
        """The difference of two figures whose errors are not negatively correlated."""
        value = self.value - other.value
        return Interval(
            value,
            value - np.hypot(self.value - self.low, other.high - other.value),
            value + np.hypot(self.high - self.value, other.value - other.low),
        )


@dataclass(frozen=True)
class Estimate:
    """A figure with one jackknife deviation per cluster.

    The squared deviations sum to the variance. Two models scored on the same rows have deviations
    that line up, which is all that a paired comparison needs.
    """

    value: float
    deviations: Floats
    df: float
    n: int
    is_share: bool = False  # a percentage of yes/no outcomes
    unseen: float = 0.0  # variance for flips that the sample is too small to show
    # For a comparison of groups: the deviations if all groups had the same spread. A group in
    # which a rare event happens not to occur shows none of its own, so the larger variance counts.
    pooled: Floats | None = None

    @property
    def variance(self) -> float:
        return float(covariance(self, None)[1, 1])

    @property
    def trials(self) -> float:
        """How many independent yes/no outcomes would give a share this variance."""
        clusters = len(self.deviations)
        if not self.variance > 1e-18:
            return clusters
        trials = self.value * (100 - self.value) / self.variance * clusters / (clusters - 1)
        return float(np.clip(trials, 1, self.n))

    def as_share(self) -> "Estimate":
        # Two models that agree on 12 rows have not been shown to be equal, so a comparison of
        # shares counts three more disagreements than it saw, half of them from each side.
        unseen = 1.5 * (100 / (self.trials + 2)) ** 2
        return replace(self, value=float(np.clip(self.value, 0, 100)), is_share=True, unseen=unseen)


def covariance(after: Estimate, before: Estimate | None) -> Floats:
    """Return the 2 x 2 covariance of (before, after). With no `before`, that has no error."""
    candidates = [(after.deviations, before.deviations if before else None)]
    if after.pooled is not None:
        candidates.append((after.pooled, before.pooled if before else None))
    matrices = []
    for new, old in candidates:
        both = np.stack([np.zeros_like(new) if old is None else old, new])
        matrices.append(both @ both.T)
    return max(matrices, key=_variance_of_difference)


def _variance_of_difference(matrix: Floats) -> float:
    return max(float(matrix[0, 0] + matrix[1, 1] - 2 * matrix[0, 1]), 0.0)


def ratio(top: Floats, bottom: Floats, clusters: NDArray[np.intp]) -> Estimate:
    """sum(top) / sum(bottom), with the error from leaving out one cluster at a time."""
    codes = np.unique(clusters, return_inverse=True)[1]
    tops, bottoms = np.bincount(codes, top), np.bincount(codes, bottom)
    count = len(tops)
    value = float(tops.sum() / bottoms.sum()) if bottoms.sum() > 0 else np.nan
    if count < 2:
        return Estimate(value, np.full(1, np.nan), 0.0, len(top))
    without = (tops.sum() - tops) / (bottoms.sum() - bottoms)
    deviations = (without.mean() - without) * np.sqrt((count - 1) / count)
    # A few large clusters carry less information than their number suggests.
    effective = bottoms.sum() ** 2 / (bottoms @ bottoms)
    return Estimate(value, deviations, max(float(effective) - 1, 1.0), len(top))


def mean(values: Floats, clusters: NDArray[np.intp]) -> Estimate:
    return ratio(values, np.ones(len(values)), clusters)


def share(outcomes: Floats, clusters: NDArray[np.intp], *, by_cluster: bool = False) -> Estimate:
    """The percentage of successes; `by_cluster` gives every cluster the same weight."""
    weights = 1 / np.bincount(clusters)[clusters] if by_cluster else np.ones(len(outcomes))
    return ratio(100 * outcomes * weights, weights, clusters).as_share()


def scaled(estimate: Estimate, factor: float) -> Estimate:
    """Return the same figure with `factor` times the error."""
    pooled = None if estimate.pooled is None else factor * estimate.pooled
    return replace(estimate, deviations=factor * estimate.deviations, pooled=pooled)


def with_error_of(estimate: Estimate, other: Estimate) -> Estimate:
    """Return `estimate` with a second, independent error added to its own."""
    parts = estimate, other
    return replace(
        estimate,
        deviations=np.concatenate([part.deviations for part in parts]),
        pooled=np.concatenate([p.deviations if p.pooled is None else p.pooled for p in parts]),
        df=min(estimate.df, other.df),
    )


def weighted_sum(parts: Sequence[Estimate], weights: Sequence[float]) -> Estimate:
    """Return the weighted sum of independent estimates, with the least of their `df`."""
    return Estimate(
        float(np.dot(weights, [part.value for part in parts])),
        np.concatenate([w * part.deviations for w, part in zip(weights, parts, strict=True)]),
        min(part.df for part in parts),
        sum(part.n for part in parts),
    )


def jackknife(
    statistics: Callable[[NDArray[np.bool_]], Floats], clusters: NDArray[np.intp]
) -> list[Estimate]:
    """Return an estimate of each statistic, with its error from leaving out one cluster at a time.

    `statistics` gets a mask of the rows to keep, and returns their figures.
    """
    values, each = statistics(np.ones(len(clusters), bool)), np.unique(clusters)
    without = np.array([statistics(clusters != cluster) for cluster in each]).T
    deviations = (without.mean(axis=1, keepdims=True) - without) * np.sqrt(1 - 1 / len(each))
    df = max(len(each) - len(values), 1)
    return [Estimate(v, d, df, len(clusters)) for v, d in zip(values, deviations, strict=True)]


def mean_share(parts: Sequence[Estimate]) -> Estimate:
    """The unweighted mean of independent shares."""
    sizes = np.array([part.df + 1 for part in parts])
    return Estimate(
        float(np.mean([part.value for part in parts])),
        np.concatenate([part.deviations for part in parts]) / len(parts),
        float((1 / sizes).sum() ** 2 / (1 / sizes**2 / np.maximum(sizes - 1, 1)).sum()),
        sum(part.n for part in parts),
    ).as_share()


def _critical(df: float, level: float) -> float:
    return float(special.stdtrit(df, (1 + level) / 2))


def _around(value: float, variance: float, df: float, level: float) -> Interval:
    margin = _critical(df, level) * np.sqrt(variance)
    return Interval(value, value - margin, value + margin)


def interval(estimate: Estimate, level: float) -> Interval:
    """Student's interval; for a share, Clopper and Pearson's at the effective sample size."""
    if not estimate.is_share or np.isnan(estimate.variance):
        return _around(estimate.value, estimate.variance, estimate.df, level)
    # Korn and Graubard's allowance for a variance that was estimated from few clusters.
    allowance = _critical(estimate.n - 1, level) / _critical(estimate.df, level)
    trials = estimate.trials * min(allowance, 1) ** 2
    hits, misses = trials * estimate.value / 100, trials * (1 - estimate.value / 100)
    low = special.betaincinv(hits, misses + 1, (1 - level) / 2) if hits > 0 else 0.0
    high = special.betaincinv(hits + 1, misses, (1 + level) / 2) if misses > 0 else 1.0
    return Interval(estimate.value, 100 * low, 100 * high)


def difference(after: Estimate, before: Estimate, level: float) -> Interval:
    """The paired interval of after minus before."""
    pooled = None
    if after.pooled is not None and before.pooled is not None:
        pooled = after.pooled - before.pooled
    moved = replace(after, deviations=after.deviations - before.deviations, pooled=pooled)
    variance = moved.variance + after.unseen + before.unseen
    return _around(after.value - before.value, variance, after.df, level)
