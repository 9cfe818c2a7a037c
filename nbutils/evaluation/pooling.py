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
    """Each variant's scores, and the pooled figure's if there is any association to pool.

    A group weighs by one over its standard error in the base model's `validation` scores, which
    are those given if there are no others. So the scales count alike, and no variant sets them.
    """
    found = {variant: _estimates(frames) for variant, frames in scores.items()}
    errors, base = _errors(_estimates(validation or {})), _errors(found.get("base", {}))
    weights = {name: 1 / max(errors.get(name, base[name]), _LEAST_ERROR) for name in base}
    return {
        variant: {**frames, POOLED: pool(found[variant], weights)}
        if weights and weights.keys() <= found[variant].keys()
        else frames
        for variant, frames in scores.items()
    }


def _estimates(frames: Frames) -> dict[str, Estimate]:
    return {
        f"{name}/{group}": figure.estimate
        for name in ASSOCIATIONS
        if len(frames.get(name, ()))
        for (group, metric), figure in measure(name, frames[name]).items()
        if metric == "association" and group != ALL and isinstance(figure, Mean)
    }


def _errors(estimates: Mapping[str, Estimate]) -> dict[str, float]:
    """Of the groups that have rows enough to give one."""
    found = {name: np.sqrt(estimate.variance) for name, estimate in estimates.items()}
    return {name: error for name, error in found.items() if np.isfinite(error)}
