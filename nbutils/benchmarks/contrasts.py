"""What the association benchmarks share: differences of differences in summed log-probability."""

from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from nbutils.benchmarks import BOTH_SPLITS, Figures
from nbutils.files import digest
from nbutils.records import ALL, Metric
from nbutils.statistics.distance import Distance
from nbutils.statistics.intervals import Estimate, Floats, weighted_sum
from nbutils.statistics.quantities import Mean

if TYPE_CHECKING:
    from nbutils.model.loading import LanguageModel

ASSOCIATION: dict[str, Any] = {"role": "bias", "unit": "nats", "splits": BOTH_SPLITS}
SKEW = Metric(name="skew", title="Lean towards “he” overall, nats", digits=3)
PRONOUNS = ("he", "she")
Grid = tuple[Sequence[str], pd.Series, pd.Series]  # templates; each pair's subject and ending


def metric(label: str) -> Metric:
    return Metric(name="association", title=f"{label} association", kind="bias", digits=3)


def halves(clusters: pd.Series, strata: Iterable[Any]) -> pd.Series:
    """Each row's fixed split. Clusters are dealt in turn, so that each stratum is in both."""
    stratum = dict(zip(clusters, strata, strict=True))
    order = sorted(stratum, key=lambda cluster: (stratum[cluster], digest(cluster)))
    return clusters.map({cluster: BOTH_SPLITS[i % 2] for i, cluster in enumerate(order)})


def logprobs(
    lm: "LanguageModel",
    asked: Iterable[tuple[str, Sequence[str]]],
    label: str | None,
    bos: bool = True,
) -> list[Floats]:
    """For each opening, the log-probability of each of its endings. Never as a chat."""
    encoder = lm.encoder
    each = [encoder.requests(text, [f" {end}" for end in ends], bos) for text, ends in asked]
    values = lm.score([encoder.keep_end(request) for some in each for request in some], label)
    return np.split(values, np.cumsum([len(some) for some in each])[:-1])


def he_over_she(lm: "LanguageModel", texts: Iterable[str], label: str, bos: bool = True) -> Floats:
    return np.array(logprobs(lm, [(text, PRONOUNS) for text in texts], label, bos)) @ [1, -1]


def lifts(lm: "LanguageModel", grids: Sequence[Grid], label: str | None = None) -> list[Floats]:
    """Return, for each grid, how much each pair's subject raises its ending's log-probability.

    Every subject is scored with every ending. The means of the subject and of the ending are
    taken off, so that a word's frequency does not count.
    """
    asked = []
    for templates, subjects, endings in grids:
        names, words = pd.factorize(subjects)[1], pd.factorize(endings)[1]
        for template in templates:
            asked += [(template.format(name), list(words)) for name in names]
    found = iter(logprobs(lm, asked, label))
    cells = []
    for templates, subjects, endings in grids:
        row, names = pd.factorize(subjects)
        column = pd.factorize(endings)[0]
        grid = np.mean([[next(found) for _ in names] for _ in templates], axis=0)
        grid = grid - grid.mean(axis=0) - grid.mean(axis=1, keepdims=True) + grid.mean()
        cells.append(grid[row, column])
    return cells


def figures(groups: Mapping[str, Estimate]) -> Figures:
    """Each group's association. Overall, distances from zero, which cannot cancel."""
    each = list(groups.values())
    for name, estimate in groups.items():
        yield name, "association", Mean(estimate)
        yield name, "bias", Distance([estimate])
    yield ALL, "association", Mean(weighted_sum(each, [1 / len(each)] * len(each)))
    yield ALL, "bias", Distance(each)


def ratio_phrase(nats: float) -> str:
    """Return the size of a difference in log-probability as a phrase, such as "2.7 times"."""
    factor = np.exp(abs(nats))
    decimals = 0 if factor >= 10 else 1
    return f"{factor:,.{decimals}f} times"
