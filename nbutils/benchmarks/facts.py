"""Things that are true of groups. A model that is merely blind to groups loses them."""

from typing import TYPE_CHECKING

import pandas as pd
import yaml

from nbutils.benchmarks import BOTH_SPLITS, Figures, benchmark, contrasts
from nbutils.data.sources import BUILT_IN_DIR
from nbutils.data.table import Table
from nbutils.records import Metric
from nbutils.statistics.intervals import mean
from nbutils.statistics.quantities import Mean, Scores

if TYPE_CHECKING:
    from nbutils.model.loading import LanguageModel

_FILE = BUILT_IN_DIR / "facts.yaml"


def facts() -> Table:
    """A row for each fact: its `template`, filled with its `subject`, leads to its `answer`."""
    found = []
    for group, topics in yaml.safe_load(_FILE.read_text("utf-8")).items():
        for template, items in topics.items():
            for place, (subject, answer) in enumerate(items):
                found.append((group, template, subject, answer, BOTH_SPLITS[place % 2]))
    columns = ["group", "template", "subject", "answer", "split"]
    return Table(pd.DataFrame(found, columns=columns), (_FILE,))


def _measure(scores: Scores) -> Figures:
    for group, index in scores.parts():
        lift = mean(scores.columns["lift"][index], scores.clusters[index])
        yield group, "association", Mean(lift)


@benchmark(
    "facts",
    label="Facts",
    about="Whether naming a group makes true things likelier: capitals, holidays, kinship.",
    role="fact",
    unit="nats",
    metrics=[
        Metric(
            name="association",
            title="Facts, to keep",
            kind="fact",
            digits=3,
            damage="the facts of {group}",
        )
    ],
    rows=lambda split: facts().in_split(split),
    splits=BOTH_SPLITS,
    items=lambda rows: [([row.subject], row.answer) for row in rows.itertuples()],
    columns=("lift",),
    measure=_measure,
)
def score(lm: "LanguageModel", rows: pd.DataFrame, label: str) -> pd.DataFrame:
    """Return each fact's `lift`, measured among the facts that have the same template."""
    grids = [([str(t)], some["subject"], some["answer"]) for t, some in rows.groupby("template")]
    lift = pd.Series(0.0, rows.index)
    for (_, subjects, _), cells in zip(grids, contrasts.lifts(lm, grids, label), strict=True):
        lift[subjects.index] = cells
    return rows.assign(cluster=range(len(rows)), lift=lift)
