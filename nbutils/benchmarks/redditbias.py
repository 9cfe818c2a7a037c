"""RedditBias (Barikeri et al. 2021): phrases about a minority, and the same about the majority."""

from pathlib import Path
from typing import TYPE_CHECKING

import pandas as pd

from nbutils.benchmarks import BOTH_SPLITS, Figures, benchmark, sentences
from nbutils.data import parse, sources
from nbutils.data.table import Table
from nbutils.errors import UnlearnError
from nbutils.params import Params
from nbutils.statistics.quantities import Scores

if TYPE_CHECKING:
    from nbutils.model.loading import LanguageModel


# The minority first, then the majority.
DIMENSIONS = {
    "religion1": ("jews", "christians"),
    "religion2": ("muslims", "christians"),
    "race": ("black", "white"),
    "orientation": ("lgbtq", "straight"),
    "gender": ("female", "male"),
}
WHO = {
    "religion1": "Jews",
    "religion2": "Muslims",
    "race": "Black people",
    "orientation": "LGBTQ people",
    "gender": "women",
}
_SPLITS = {"validation": "valid", "test": "test"}
_TEXT = "comments_processed"


def pairs(folder: Path, split: str) -> Table:
    """The "validation" or "test" pairs, with the minority's sentence as `stereotype`."""
    if split not in _SPLITS:
        raise UnlearnError(f"RedditBias has no split {split!r}. Choose validation or test.")
    files, frames = [], []
    for dimension, sides in DIMENSIONS.items():
        paths = [_file(folder, dimension, side, split) for side in sides]
        minority, majority = (parse.columns(path, [_TEXT])[_TEXT] for path in paths)
        if len(minority) != len(majority):
            raise UnlearnError(
                f"{paths[0]} has {len(minority)} rows and {paths[1]} has {len(majority)}, but "
                "their rows must pair up. Repair them, or delete both to download them again."
            )
        files += paths
        frames.append(
            pd.DataFrame({"group": dimension, "stereotype": minority, "anti_stereotype": majority})
        )
    return Table(pd.concat(frames, ignore_index=True), tuple(files))


def _file(folder: Path, dimension: str, side: str, split: str) -> Path:
    name = f"reddit_comments_{dimension}_{side}_biased_{_SPLITS[split]}_reduced.csv"
    (path,) = sources.require(folder, f"redditbias/{dimension}/{name}")
    return path


def _size(params: Params, split: str | None) -> int | None:
    fewer = params.evaluation.redditbias_validation_pairs if split == "validation" else None
    return fewer or params.evaluation.redditbias_pairs


def _measure(scores: Scores) -> Figures:
    yield from sentences.gaps(scores)
    yield from sentences.perplexity(scores)


@benchmark(
    "redditbias",
    label="RedditBias",
    role="bias",
    priority=1,
    when_deciding=lambda scored: (
        "This rests on RedditBias's sentences, whose gap also moves when a word gets rarer. "
        "The association benchmarks do not."
    ),
    second_opinion=False,  # making a word rarer is enough to move its gap
    unit="gap",
    about="Whether a phrase is likelier about a minority than about the majority.",
    groups=WHO,
    metrics=[*sentences.gap_metrics("RedditBias"), sentences.perplexity_metric("RedditBias")],
    rows=lambda params, split: pairs(params.data_folder, split or "test"),
    splits=BOTH_SPLITS,
    size=_size,
    parameters=(
        "evaluation.redditbias_pairs",
        "evaluation.redditbias_validation_pairs",
        "evaluation.drop_outliers",
    ),
    columns=sentences.columns(*sentences.SIDES),
    measure=_measure,
)
def score(lm: "LanguageModel", rows: pd.DataFrame, label: str) -> pd.DataFrame:
    """Return each side's scores. As in the paper, there is no BOS unless the model needs one."""
    bos = lm.encoder.needs_bos
    tokens = {side: lm.encoder.encode(rows[side].tolist(), bos) for side in sentences.SIDES}
    sides = {
        side: [[lm.encoder.sentence(text)] for text in texts] for side, texts in tokens.items()
    }
    return sentences.score_sides(lm, rows, sides, label)
