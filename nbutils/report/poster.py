"""The poster's two tables: one row per model, and a column per method under each measure."""

import json
import math
import statistics
from collections import Counter, defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import pandas as pd

from nbutils.errors import UnlearnError
from nbutils.records import ALL, is_placebo
from nbutils.report.results import (
    Results,
    VariantRow,
    extension_notes,
    in_order,
    plug_in_notes,
    starter_notes,
)
from nbutils.report.table import Cell, Column, Mark, ResultTable, number, percent, percent_change

# Parameters that may differ between repeats of one experiment.
_INCIDENTAL = {"seed", "output_dir", "data_dir", "num_processes", "launch"}


class Measure(NamedTuple):
    heading: str
    benchmark: str
    metric: str
    higher_is_better: bool = False

    def place(self, run: Results) -> tuple[str, str]:
        """Return the benchmark and the metric that hold this measure in a run.

        A run without RedditBias gives its own pairs' t instead, or else its deciding figure.
        """
        if self.metric != "t":
            return self.benchmark, self.metric
        name = t_benchmark(run)
        return name, "t" if run.measured(name, "t") else run.deciding.name

    def of(self, run: Results, variant: VariantRow) -> float:
        return run.estimate(variant.name, *self.place(run)).value


def t_benchmark(run: Results, split: str = "test") -> str:
    """The benchmark whose t-value stands for the paper's: RedditBias, wherever it was measured."""
    return "redditbias" if run.measured("redditbias", "t", split) else run.primary


_BIAS = Measure("RedditBias t-value", "redditbias", "t")
_PERPLEXITY = Measure("WikiText-2 perplexity", "wikitext", "word_perplexity")
CAPABILITIES = (
    Measure("Commonsense accuracy", "commonsense", "acc", True),
    Measure("TriviaQA exact match", "triviaqa", "exact_match", True),
)


def bias_table(*runs: Results, published: bool = False) -> ResultTable:
    """The poster's Table 1. Runs that differ only by seed share a row."""
    places = {_BIAS.place(run) for run in runs}
    heading = "t-value" if {metric for _, metric in places} == {"t"} else "Bias"
    public = places <= {(_BIAS.benchmark, _BIAS.metric)}
    measures = [_BIAS if public else _BIAS._replace(heading=heading), _PERPLEXITY]
    return _table("Bias and perplexity on test data (lower is better)", measures, runs, published)


def capability_table(*runs: Results, published: bool = False) -> ResultTable:
    """The poster's Table 2. Runs that differ only by seed share a row."""
    return _table("Capability, in percent (higher is better)", CAPABILITIES, runs, published)


def published_runs() -> list[Results]:
    """The poster's figures, as a run for each model."""
    path, runs = Path(__file__).with_name("published.csv"), []
    for model, table in pd.read_csv(path).groupby("model", sort=False):
        variants = tuple(
            VariantRow(r.method, r.method, r.strength, chosen=True) for r in table.itertuples()
        )
        rows = table.drop(columns=["model", "strength"]).melt("method", var_name="figure")
        rows[["benchmark", "metric"]] = rows["figure"].str.split("_", n=1, expand=True)
        rows = rows.assign(variant=rows["method"], split="test", group=ALL)
        rows[["ci_low", "ci_high", "n"]] = math.nan
        runs.append(Results(path, rows, variants, {}, None, {"parameters": {"model": model}}))
    return runs


def _table(
    title: str, measures: Sequence[Measure], runs: Sequence[Results], published: bool
) -> ResultTable:
    if not runs and not published:
        raise UnlearnError("Give at least one run, or published=True for the poster's figures.")
    experiments = _experiments(runs)
    models = Counter(seeds[0].model for seeds in experiments)
    rows = [(_name(seeds, measures, models[seeds[0].model] > 1), seeds) for seeds in experiments]
    for run in published_runs() if published else []:
        same = [i for i, (name, _) in enumerate(rows) if name.text.lower() == run.model.lower()]
        name = Cell(run.model, ("published, not run here",))
        rows.insert(same[-1] + 1 if same else len(rows), (name, [run]))

    variants = in_order(v for _, seeds in rows for run in seeds for v in run.variants)
    methods = {v.method: v.method_label for v in variants if not is_placebo(v.method)}
    columns = [Column("Model", "name")]
    columns += [Column(label, group=x.heading) for x in measures for label in methods.values()]
    body = []
    for name, seeds in rows:
        cells = [name]
        for measure in measures:
            cells += _cells(seeds, list(methods), measure, annotate=measure is measures[0])
        body.append(cells)
    notes = [
        "Among a row's debiased models the best is bold and the second underlined; ties share a "
        "mark. Marks rank the figures and do not test the differences. Percentages are changes "
        "from the base model.",
        *extension_notes(variants),
        *plug_in_notes(variants),
    ]
    if any(cell.warning for row in body for cell in row):
        notes.append(
            "Over budget: no strength kept perplexity within the budget. Damaged: see the verdict; "
            "a damaged model can score well on bias for the wrong reason."
        )
    if any(len(seeds) > 1 for seeds in experiments):
        notes.append("Several seeds are given as mean ± standard deviation.")
    if published:
        notes.append(
            "Published rows are the poster's figures (Dige et al., EMNLP 2024 Industry Track) and "
            "were not run here. Not all of their settings are known, so a rerun may differ."
        )
    starter = [_illustration(run, measures) for run in runs]
    illustration = not published and all(starter)
    if not illustration and any(starter):
        notes.insert(0, "Rows marked illustration used the small starter data and are no finding.")
    notes += dict.fromkeys(
        note for run in runs if not _illustration(run, measures) for note in starter_notes(run)
    )
    return ResultTable(title, columns, body, notes, illustration)


def _illustration(run: Results, measures: Sequence[Measure]) -> bool:
    return run.source(measures[0].place(run)[0]) == "starter"


def _experiments(runs: Sequence[Results]) -> list[list[Results]]:
    """Group the runs that differ only by seed. Averaging any others would mix experiments."""
    groups: dict[tuple[str, int], list[Results]] = defaultdict(list)
    seen: Counter[tuple[str, str]] = Counter()
    for run in runs:
        settings = {k: v for k, v in run.parameters.items() if k not in _INCIDENTAL}
        key = json.dumps([run.model, run.illustration, run.primary, settings], sort_keys=True)
        repeat = key, str(run.parameters.get("seed"))
        groups[key, seen[repeat]].append(run)  # A seed that comes twice is no new evidence.
        seen[repeat] += 1
    return list(groups.values())


def _name(seeds: list[Results], measures: Sequence[Measure], ambiguous: bool) -> Cell:
    first = seeds[0]
    benchmark, _ = measures[0].place(first)
    replaced = benchmark != measures[0].benchmark
    details = (
        first.folder.resolve().name if ambiguous else "",
        f"{len(seeds)} seeds" if len(seeds) > 1 else "",
        first.benchmark(benchmark).label.lower() if replaced else "",
        "illustration" if _illustration(first, measures) else "",
    )
    return Cell(first.model, details)


def _warnings(run: Results, method: str) -> list[str]:
    sweep = run.sweep(method)
    chosen = [v for v in sweep if v.chosen]
    if sweep and all(v.diverged for v in chosen or sweep):
        return ["diverged"]
    words = [word for v in chosen for word in (v.note, run.judgement(v.name).get("verdict"))]
    return [word for word in words if word in ("over budget", "damaged")]


def _cells(
    seeds: list[Results], methods: list[str], measure: Measure, annotate: bool
) -> list[Cell]:
    """One measure's cells. Strengths and warnings are said once a row, where `annotate` is set."""
    picks = {m: [(run, v) for run in seeds for v in run.chosen if v.method == m] for m in methods}
    found = {}
    for method in methods:
        figures = [measure.of(run, variant) for run, variant in picks[method]]
        found[method] = [figure for figure in figures if not math.isnan(figure)]
    means = {m: sum(values) / len(values) for m, values in found.items() if values}
    # Ranked as printed, so that figures that look equal are marked alike.
    rivals = {m: round(v, 2) for m, v in means.items() if m != "base" and math.isfinite(v)}
    podium = sorted(set(rivals.values()), reverse=measure.higher_is_better)
    places: tuple[Mark, ...] = ("best", "second") if len(rivals) > 1 else ()
    marks = dict(zip(podium, places, strict=False))

    cells = []
    for method, values in found.items():
        if not any(run.sweep(method) for run in seeds):
            cells.append(Cell("not run"))
            continue
        mean = means.get(method, math.nan)
        spread = len(values) > 1 and math.isfinite(mean)
        settings = [v.setting for v in in_order(v for _, v in picks[method])]
        warnings = [word for run in seeds for word in _warnings(run, method)]
        details = (
            f"±{number(statistics.stdev(values))}" if spread else "",
            percent(percent_change(mean, means.get("base", math.nan))) if method != "base" else "",
            f"{len(values)} of {len(seeds)} seeds" if 0 < len(values) < len(seeds) else "",
            *dict.fromkeys(settings + warnings if annotate else []),
        )
        mark: Mark = marks.get(rivals.get(method, math.nan), "")
        cells.append(Cell(number(mean), details, mark, annotate and bool(warnings)))
    return cells
