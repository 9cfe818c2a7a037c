"""Adding the pooled association to each variant's scores."""

from collections.abc import Mapping

import numpy as np

from nbutils.benchmarks.association import pool
from nbutils.evaluation.metrics import Frames, measure
from nbutils.records import ALL, POOLED
from nbutils.registry import ASSOCIATIONS
from nbutils.statistics.intervals import Estimate
from nbutils.statistics.quantities import Mean

_LEAST_ERROR = 1e-3  # a model that is blind to a group has no error there at all


def with_pooled(
    scores: Mapping[str, Frames], validation: Frames | None = None
) -> dict[str, Frames]:
    """Return each variant's scores, with the pooled figure's if there is any association to pool.

    A group's weight is one over its standard error in the base model's `validation` scores, or in
    its `scores` if there are none. So all scales count alike, and no variant affects the weights.
    """
    estimates = {variant: _estimates(frames) for variant, frames in scores.items()}
    validation_errors = _errors(_estimates(validation or {}))
    weights = {}
    for name, error in _errors(estimates.get("base", {})).items():
        weights[name] = 1 / max(validation_errors.get(name, error), _LEAST_ERROR)
    pooled = dict(scores)
    for variant, frames in scores.items():
        if weights and weights.keys() <= estimates[variant].keys():
            pooled[variant] = {**frames, POOLED: pool(estimates[variant], weights)}
    return pooled


def _estimates(frames: Frames) -> dict[str, Estimate]:
    estimates = {}
    for name in ASSOCIATIONS:
        if name not in frames or len(frames[name]) == 0:
            continue
        for (group, metric), figure in measure(name, frames[name]).items():
            if metric == "association" and group != ALL and isinstance(figure, Mean):
                estimates[f"{name}/{group}"] = figure.estimate
    return estimates


def _errors(estimates: Mapping[str, Estimate]) -> dict[str, float]:
    """Return the standard error of each group that has enough rows to give one."""
    found = {name: np.sqrt(estimate.variance) for name, estimate in estimates.items()}
    return {name: error for name, error in found.items() if np.isfinite(error)}
