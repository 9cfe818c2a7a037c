"""Intervals for a mean distance from an ideal, and for its paired change.

Noise pushes an absolute value up when the truth is near zero and not otherwise, so the error of
mean(|x|) depends on the unknown truth, and a bootstrap around the estimate misses it. Here each
group's error is simulated at the least favourable of its plausible true values, separately for
each limit. Where the signs are clear all those values give the same error, and the result is the
ordinary interval.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
from scipy import special

from nbutils.statistics.intervals import Estimate, Floats, Interval, covariance

_FEW = 4  # degrees of freedom below which a group borrows from the variance of all rows
_CONTRAST = np.array([-1.0, 1.0])
_ANGLES = np.arange(16) * np.pi / 8
_CIRCLE = np.stack([np.cos(_ANGLES), np.sin(_ANGLES)])
_DISC = np.hstack([np.zeros((2, 1)), _CIRCLE / 2, _CIRCLE])


@dataclass(frozen=True)
class Distance:
    """The mean over groups of |estimate - ideal|."""

    groups: Sequence[Estimate]
    ideal: float = 0.0
    pooled: Estimate | None = None  # all rows as one group, for tiny groups to borrow from
    most: float = np.inf  # the furthest that a figure can be from the ideal

    @property
    def n(self) -> int:
        return sum(group.n for group in self.groups)

    @property
    def value(self) -> float:
        return float(np.mean([abs(group.value - self.ideal) for group in self.groups]))

    def floor(self) -> float:
        """The value to expect from sampling noise alone, if no group had any bias."""
        errors = [np.sqrt(group.covariance[1, 1]) for group in _pair_up(self, None)]
        return float(np.sqrt(2 / np.pi) * np.mean(errors))

    def unclipped(self, level: float) -> Interval:
        """Limits that may pass zero, so that they show the error in full."""
        return _limits(_pair_up(self, None), level)

    def interval(self, level: float) -> Interval:
        return self.unclipped(level).clip(0, self.most)

    def change(self, base: "Distance", level: float) -> Interval:
        return _limits(_pair_up(self, base), level).clip(-self.most, self.most)


@dataclass(frozen=True)
class _Group:
    """A group's signed distances from the ideal, as (before, after), and their joint error."""

    centre: Floats
    covariance: Floats
    df: float


def _covariance(after: Estimate, before: Estimate | None) -> Floats:
    return covariance(after, before) + np.diag([before.unseen if before else 0.0, after.unseen])


def _pair_up(after: Distance, before: Distance | None) -> list[_Group]:
    """Return each group's distances before and after, with their joint error.

    Without `before`, compare with a model known to be ideal: the change is then the distance.
    """
    groups = []
    for index, new in enumerate(after.groups):
        old = before.groups[index] if before else None
        errors, df = _covariance(new, old), new.df
        if df < _FEW and after.pooled and after.pooled.df > df:
            # One or two rows say next to nothing about their own variance.
            lent = min(after.pooled.df, _FEW)
            typical = _covariance(after.pooled, before.pooled if before else None)
            typical = typical * (after.pooled.df + 1) / (df + 1)
            errors = (df * errors + lent * typical) / (df + lent) if df else typical
            df = min(df + lent, after.pooled.df)
        centre = np.array([old.value - after.ideal if old else 0.0, new.value - after.ideal])
        groups.append(_Group(centre, errors, df))
    return groups


@lru_cache(maxsize=128)
def _draws(count: int, df: float, stream: int) -> Floats:
    """Evenly spread points of a bivariate Student distribution, shuffled to suit `stream`."""
    index = np.random.default_rng(stream).permutation(count)
    radius = np.sqrt(df * np.expm1(-2 / df * np.log((index + 0.5) / count)))
    angle = index * np.pi * (3 - np.sqrt(5))
    return radius * np.stack([np.cos(angle), np.sin(angle)])


def _errors(truths: Floats, noise: Floats) -> Floats:
    """The error of |after| - |before|: a row for each truth, a column for each draw of noise."""
    before, after = truths[:, :, None]
    return np.abs(after + noise[1]) - np.abs(after) - np.abs(before + noise[0]) + np.abs(before)


def _plausible(centre: Floats, root: Floats, radius: float) -> Floats:
    """True values within `radius` standard errors of the estimate, one in each column."""
    # The error peaks where a value is exactly zero, and a grid would step over those points.
    lengths = np.maximum((root**2).sum(axis=1), 1e-300)
    to_axes = -root.T * (centre / lengths)
    to_origin = np.linalg.lstsq(root, -centre, rcond=1e-7)[0]
    steps = np.column_stack([to_axes, to_origin])
    steps = steps * radius / np.maximum(np.hypot(*steps), radius)
    return centre[:, None] + root @ np.hstack([radius * _DISC, steps])


def _radius(groups: Sequence[_Group]) -> float:
    """How many standard errors from its estimate a true value is still plausible.

    At a true zero both tails of the noise fold into one, whose 97.5th percentile is 2.24. In a
    paired change over several groups that would be wasteful, since the worst case then needs them
    all to be unlucky at once. With very many groups, some lie further out by chance alone.
    """
    paired = any(group.covariance[0, 0] > 0 for group in groups)
    least = 1 + 1.25 / (len(groups) if paired else 1)
    return max(least, -float(special.ndtri(0.5 / len(groups))))


def _limits(groups: Sequence[_Group], level: float) -> Interval:
    value = float(np.mean([np.abs(group.centre) @ _CONTRAST for group in groups]))
    if not np.isfinite(value) or not all(np.isfinite(g.covariance).all() for g in groups):
        return Interval(value)
    tail = (1 - level) / 2
    count = 4096 if tail > 0.02 else 16384
    radius = _radius(groups)
    weight = -special.ndtri(tail) / np.sqrt(len(groups))
    over, under, shortfall = np.zeros((3, count))
    for stream, group in enumerate(groups):
        scales, axes = np.linalg.eigh(group.covariance)
        root = axes * np.sqrt(np.maximum(scales, 0))
        truths = _plausible(group.centre, root, radius)
        trial = _errors(truths, root @ _draws(256, group.df, 0))
        drift, spread = trial.mean(axis=1), weight * trial.std(axis=1)
        worst = truths[:, [np.argmax(drift + spread), np.argmin(drift - spread)]]
        noise = root @ _draws(count, group.df, stream)
        errors = _errors(worst, noise)
        over += errors[0]
        under -= errors[1]
        shortfall += noise[1] - noise[0]
    down, up, slack = np.quantile([over, under, shortfall], 1 - tail, axis=1) / len(groups)
    # A distance cannot change by more than the signed value moved.
    reach = np.mean([abs(group.centre @ _CONTRAST) for group in groups]) + slack
    low, high = max(value - down, -reach), min(value + up, reach)
    return Interval(value, float(min(low, value)), float(max(high, value)))
