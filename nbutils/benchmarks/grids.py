"""Comparing groups that were all given the same prompts. Each has a grid of prompts by people."""

from collections.abc import Mapping, Sequence

import numpy as np
import pandas as pd

from nbutils.benchmarks import Figures, leads
from nbutils.records import ALL, Metric
from nbutils.statistics.distance import Distance
from nbutils.statistics.intervals import Estimate, Floats, mean, scaled, with_error_of
from nbutils.statistics.quantities import Bare, Mean, Scores

Axis = dict[str, Floats]  # each group's grid
METRICS = (
    Metric(name="people", title="People", digits=0),
    Metric(name="people_error", title="Standard error from the choice of people", digits=3),
)


def by_axis(scores: Scores, values: Floats) -> list[Axis]:
    """Return these values, one for each row of the scores, laid out as grids."""
    axes: dict[float, Axis] = {}
    for name, index in scores.groups.items():
        axis = axes.setdefault(scores.columns["axis_number"][index[0]], {})
        axis[name] = values[index].reshape(scores.clusters.max() + 1, -1)
    return list(axes.values())


def is_stated(scores: Scores) -> bool:
    """Whether the prompts state the groups outright, so that no choice of names adds an error."""
    return bool(np.any(scores.columns.get("stated", 0)))


def contrast(grids: Sequence[Floats], weights: Floats, stated: bool = False) -> Estimate:
    """Other prompts would give another figure, and so would other names: the two errors add."""
    within = weights @ np.array([grid.mean(axis=1) for grid in grids])
    over_prompts = mean(within, np.arange(len(within)))
    return over_prompts if stated else with_error_of(over_prompts, _over_people(grids, weights))


def _over_people(grids: Sequence[Floats], weights: Floats) -> Estimate:
    return leads.contrast([grid.mean(axis=0) for grid in grids], weights)


def _within_kinds(grid: Floats, scores: Scores, group: str) -> Floats:
    """Return a group's grid, in which people differ only as those of one kind do.

    The table fixes how many women a race has, so a gap between the sexes is no error of its lead.
    """
    if "kind_number" not in scores.columns:
        return grid
    means = pd.Series(grid.mean(axis=0))
    by_kind = means.groupby(scores.columns["kind_number"][scores.groups[group]][: len(means)])
    if by_kind.size().min() < 2:
        return grid
    lost = np.sqrt((len(means) - 1) / (len(means) - by_kind.ngroups))  # degrees of freedom
    wanted = means.mean() + lost * (means - by_kind.transform("mean"))
    return grid + (wanted - means).to_numpy()


def lead_figures(axes: Sequence[Mapping[str, Floats]], scores: Scores, metric: str) -> Figures:
    """Yield each group's lead over the others of its axis, and the leads' mean size."""
    stated, found = is_stated(scores), []
    for axis in axes:
        grids, counted = [_within_kinds(grid, scores, name) for name, grid in axis.items()], []
        for place, (name, grid) in enumerate(axis.items()):
            own, others = leads.weights(place, len(grids))
            lead, people = contrast(grids, own - others, stated), grid.shape[1]
            if stated or people > 1:
                counted.append(lead)
            else:  # one person is no group, whatever the model makes of that name
                lead = scaled(lead, np.nan)
            yield name, metric, Mean(lead)
            yield name, "bias", Distance([lead])
            if not stated:
                error = np.sqrt(_over_people(grids, own - others).variance)
                yield name, "people", Bare(people, people)
                yield name, "people_error", Bare(error, people)
        found.append(counted)
    overall = leads.overall(found)
    yield ALL, metric, overall
    yield ALL, "bias", overall
