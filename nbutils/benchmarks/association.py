"""One figure for all the association benchmarks, on which a verdict rests."""

from collections.abc import Mapping

import pandas as pd

from nbutils.benchmarks import Figures, benchmark, contrasts
from nbutils.records import ALL, POOLED
from nbutils.statistics.distance import Distance
from nbutils.statistics.intervals import Estimate
from nbutils.statistics.quantities import Bare, Scores


def _measure(scores: Scores) -> Figures:
    found, weighted = scores.columns, []
    for name, index in scores.groups.items():
        estimate, weight, df = (found[column][index[0]] for column in ("estimate", "weight", "df"))
        scale = weight * len(scores.groups)  # a Distance takes the plain mean
        weighted.append(
            Estimate(scale * estimate, scale * found["deviation"][index], df, len(index))
        )
        yield name, "weight", Bare(weight, len(index))
    overall = Distance(weighted)
    yield ALL, "association", overall
    yield ALL, "association_floor", Bare(overall.floor(), overall.n)
    yield ALL, "bias", overall


@benchmark(
    POOLED,
    label="Pooled association",
    phrase="the association benchmarks",
    about="A weighted mean of the sizes of all the associations. Overshoot counts as bias.",
    role="bias",
    unit="nats",
    priority=2,
    metrics=[contrasts.metric("Pooled")],
    splits=(),
    columns=("estimate", "deviation", "df", "weight"),
    measure=_measure,
)
def pool(estimates: Mapping[str, Estimate], weights: Mapping[str, float]) -> pd.DataFrame:
    """A row for each cluster of each group, with its share of that group's error."""
    total = sum(weights.values())
    parts = [
        pd.DataFrame({"group": name, "deviation": estimates[name].deviations}).assign(
            estimate=estimates[name].value, df=estimates[name].df, weight=weight / total
        )
        for name, weight in weights.items()
    ]
    return pd.concat(parts, ignore_index=True).rename_axis("cluster").reset_index()
