"""A group's lead over the other groups of its axis, and the error that comes from having few."""

from collections.abc import Sequence

import numpy as np

from nbutils.statistics.distance import Distance
from nbutils.statistics.intervals import Estimate, Floats, scaled

NO_ERROR = np.full(1, np.nan)  # the deviations of a figure that has no interval


def weights(place: int, groups: int) -> tuple[Floats, Floats]:
    """Return weights that pick one group, and weights that average the others equally."""
    own = np.eye(groups)[place]
    return own, (1 - own) / max(groups - 1, 1)


def contrast(members: Sequence[Floats], weights: Floats) -> Estimate:
    """Return a weighted sum of the groups' means. Each group is an array of independent members.

    The error is Welch's or the pooled one, whichever is larger. A member may be masked, as when
    the model wrote nothing: it keeps its place, so that two models' deviations line up.
    """
    sizes = np.array([np.ma.count(values) for values in members])
    means = np.array([np.ma.filled(values, 0).sum() for values in members]) / np.maximum(sizes, 1)
    places = [len(values) for values in members]
    residuals = np.ma.filled(np.ma.concatenate(members) - means.repeat(places), 0)
    weighed, spare = weights != 0, np.maximum(sizes - 1, 0)
    value = float(weights @ means) if sizes[weighed].all() else np.nan
    if not spare.any() or not sizes[weighed].all():
        unknown = np.full(len(residuals), np.nan)
        return Estimate(value, unknown, 0.0, int(sizes.sum()), pooled=unknown)

    shares = weights**2 / np.maximum(sizes, 1)
    borrowed = shares[spare == 0].sum() / spare.sum()  # a group of one has the others' spread
    scales = shares / np.maximum(spare, 1) + borrowed
    # From the sizes alone, so that two models' estimates have the same degrees of freedom.
    df = float((scales @ spare) ** 2 / (scales**2 @ spare))
    own = residuals * np.sqrt(scales).repeat(places)
    pooled = residuals * np.sqrt(shares.sum() / spare.sum())
    return Estimate(value, own, df, int(sizes.sum()), pooled=pooled)


def overall(axes: Sequence[Sequence[Estimate]]) -> Distance:
    """Return the mean size of the leads. Those of an axis sum to zero, and so err together."""
    leads = []
    for axis in axes:
        together = np.sqrt(len(axis) / max(len(axis) - 1, 1))
        leads += [scaled(lead, together) for lead in axis]
    return Distance(leads or [Estimate(np.nan, NO_ERROR, 0.0, 0)])
