"""From per-example scores to figures, and from those to result rows with 95% intervals."""

from collections.abc import Mapping

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from nbutils import registry
from nbutils.benchmarks.catalogue import benchmarks_in_order, find_benchmark
from nbutils.errors import UnlearnError
from nbutils.model.variants import Variant
from nbutils.records import ALL, CHANGES, DEGREES
from nbutils.statistics.intervals import Interval
from nbutils.statistics.quantities import Bare, Figure, Mean, Scores

Frames = Mapping[str, pd.DataFrame]  # one model's scores, by benchmark
COLUMNS = [
    *("model", "variant", "method", "strength", "split", "benchmark", "group", "metric"),
    *("value", "ci_low", "ci_high", "n"),
]
_LEVEL = 0.95
_NOT_COMPARED = (
    *("t_floor", "log_t_floor", "gap_floor", "association_floor"),
    *("weight", "skipped", "people", "people_error", "asked", "above_median", DEGREES),
)


def summarise(
    benchmark: str,
    scores: pd.DataFrame,
    base: pd.DataFrame | None = None,
    *,
    drop_outliers: bool = False,
) -> pd.DataFrame:
    """One model's figures on one benchmark: group, metric, value, ci_low, ci_high, n.

    Group "all" is the overall figure. Given `base`, another model's scores on the same rows, there
    are also paired `<metric>_change` rows (in percent for perplexities) and, on bias benchmarks,
    `bias_change`: the change in distance from the ideal, where negative is better.

    `drop_outliers` leaves out of `t` and `log_t` the pairs in which a sentence's perplexity lies
    more than three standard deviations from the mean of its side and group.

    A figure that rests on a score that is not finite is NaN.
    """
    figures = measure(benchmark, scores, drop_outliers=drop_outliers)
    with np.errstate(all="ignore"):
        rows = [
            (group, metric, *figure.interval(_LEVEL), figure.n)
            for (group, metric), figure in figures.items()
            if metric != "bias"
        ]
    if base is not None:
        check_paired(benchmark, scores, base)
        before = measure(benchmark, base, drop_outliers=drop_outliers)
        rows += [
            (group, f"{metric}_change", *change(figure, before[group, metric], _LEVEL), figure.n)
            for (group, metric), figure in figures.items()
            if metric not in _NOT_COMPARED
        ]
    table = pd.DataFrame(rows, columns=["group", "metric", "value", "ci_low", "ci_high", "n"])
    return table.astype({"value": float, "ci_low": float, "ci_high": float})


def result_rows(
    model: str,
    variant: Variant,
    split: str,
    scores: Frames,
    base: Frames | None = None,
    drop_outliers: bool = False,
) -> pd.DataFrame:
    """Every metric of one variant, and with `base`, its paired change from the base model."""
    frames = []
    for name, frame in scores.items():
        summary = summarise(name, frame, base[name] if base else None, drop_outliers=drop_outliers)
        frames.append(summary.assign(benchmark=name))
    identity = {"variant": variant.name, "method": variant.method, "strength": variant.strength}
    rows = pd.concat(frames, ignore_index=True).assign(model=model, split=split, **identity)
    return rows[COLUMNS]


def worst_examples(scores: Mapping[str, Frames], each: int = 10) -> pd.DataFrame:
    """For each variant, benchmark and group, sentences that show its bias at its worst."""
    found = []
    for variant, frames in scores.items():
        for benchmark in benchmarks_in_order(frames):
            if not benchmark.examples:
                continue
            worst = benchmark.examples(frames[benchmark.name]).groupby("group").head(each)
            found += [(variant, benchmark.name, row.group, row.text) for row in worst.itertuples()]
    return pd.DataFrame(found, columns=["variant", "benchmark", "group", "text"])


def changed_examples(scores: Mapping[str, Frames], each: int = 10) -> pd.DataFrame:
    """For each variant, sentences that quote what it writes beside what the base model wrote."""
    found = []
    for variant, frames in scores.items():
        for benchmark in benchmarks_in_order(frames):
            if benchmark.changes:
                texts = benchmark.changes(scores["base"][benchmark.name], frames[benchmark.name])
                found += [(variant, benchmark.name, CHANGES, text) for text in texts[:each]]
    return pd.DataFrame(found, columns=["variant", "benchmark", "group", "text"])


def with_joint_benchmarks(scores: Frames) -> dict[str, pd.DataFrame]:
    """Add each benchmark, such as `commonsense`, that joins others which were all scored."""
    benchmarks_in_order(scores)  # a joint benchmark is registered beside its parts
    joined = dict(scores)
    for name, joint in registry.benchmarks.items():
        if joint.parts and set(joint.parts) <= set(scores):
            joined[name] = joint.function([scores[part] for part in joint.parts])
    return joined


def measure(
    benchmark: str, scores: pd.DataFrame, *, drop_outliers: bool = False
) -> dict[tuple[str, str], Figure]:
    """Every figure, by group and metric. The metric `bias` is the distance from the ideal."""
    rows, found = _read(benchmark, scores, drop_outliers), find_benchmark(benchmark)
    with np.errstate(all="ignore"):
        figures = {(group, metric): figure for group, metric, figure in found.measure(rows)}
    judged = [metric.name for metric in found.info.metrics if metric.kind == "bias"]
    for (group, metric), figure in list(figures.items()):
        if metric in judged and isinstance(figure, Mean) and figure.estimate.variance >= 0:
            figures[group, DEGREES] = Bare(figure.estimate.df, figure.n)
    if skipped := len(scores) - len(rows.clusters):
        figures[ALL, "skipped"] = Bare(skipped, len(scores))
    return figures


def change(after: Figure, before: Figure, level: float = 0.95) -> Interval:
    # A collapsed model's perplexity may overflow; infinity is then the right answer.
    with np.errstate(all="ignore"):
        return after.change(before, level)


def check_paired(benchmark: str, scores: pd.DataFrame, base: pd.DataFrame) -> None:
    """Refuse to compare two models on different rows."""
    same = np.array_equal(scored_rows(benchmark, scores), scored_rows(benchmark, base)) and all(
        pd.Index(scores[key].to_numpy()).equals(pd.Index(base[key].to_numpy()))
        for key in ("group", "cluster")
    )
    if not same:
        raise UnlearnError(
            f"Two models were scored on different {benchmark} rows, so they cannot be compared. "
            "Score both on the same data."
        )


def check_scored(benchmark: str, scores: pd.DataFrame) -> None:
    if not scored_rows(benchmark, scores).any():
        raise UnlearnError(
            f"None of the {len(scores)} rows of {benchmark} could be scored. Each text needs two "
            "tokens or more, and must fit in the model's context."
        )


def all_finite(frames: Frames) -> bool:
    """Whether a model's scores show no sign of divergence."""
    for benchmark, scores in frames.items():
        columns = _read(benchmark, scores).columns
        if any(np.isnan(values).any() for values in columns.values()):
            return False
    return True


def scored_rows(benchmark: str, scores: pd.DataFrame) -> NDArray[np.bool_]:
    """Which rows had tokens to score."""
    columns = _columns(benchmark, scores)
    if missing := [name for name in ("group", "cluster", *columns) if name not in scores]:
        raise UnlearnError(f"The {benchmark} scores lack the columns {', '.join(missing)}.")
    counts = [scores[name].to_numpy() != 0 for name in columns if name.endswith("_tokens")]
    return np.all([np.ones(len(scores), dtype=bool), *counts], axis=0)


def _columns(benchmark: str, scores: pd.DataFrame) -> tuple[str, ...]:
    """Return the score columns that the benchmark declares, or else all that there are."""
    found = find_benchmark(benchmark)
    optional = [name for name in found.optional if name in scores]
    if found.columns or optional:
        return (*found.columns, *optional)
    return tuple(name for name in scores if name not in ("group", "cluster"))


def _read(benchmark: str, scores: pd.DataFrame, drop_outliers: bool = False) -> Scores:
    scored = scored_rows(benchmark, scores)
    columns = {}
    for name in _columns(benchmark, scores):
        values = scores[name].to_numpy(dtype=float, na_value=np.nan)[scored]
        columns[name] = np.where(np.isfinite(values), values, np.nan)
    if "empty" in find_benchmark(benchmark).optional and "empty" in columns:
        for values in columns.values():  # an empty reply has no score, and that is no divergence
            values[np.isnan(values) & (columns["empty"] == 1)] = 0
    clusters = pd.factorize(scores["cluster"].to_numpy()[scored], use_na_sentinel=False)[0]
    codes, names = pd.factorize(scores["group"].to_numpy()[scored], use_na_sentinel=False)
    groups = {str(name): np.flatnonzero(codes == code) for code, name in enumerate(names)}
    if ALL in groups and len(groups) > 1:
        groups[f"{ALL} (group)"] = groups.pop(ALL)  # the overall figure has that name
    named = scores["job"].to_numpy()[scored] if "job" in scores else np.array([])
    jobs = {str(job): np.flatnonzero(named == job) for job in dict.fromkeys(named)}
    return Scores(columns, clusters, groups or {ALL: np.arange(0)}, drop_outliers, jobs)
