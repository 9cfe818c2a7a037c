"""Tables by group, for an audit, a comparison and a study alike."""

import math
from collections.abc import Iterator
from itertools import groupby

import pandas as pd

from nbutils.records import ALL, DEGREES, FEWEST, IN_JOB, Metric
from nbutils.report.findings import (
    TOO_FEW,
    Finding,
    findings,
    ratio,
)
from nbutils.report.impact_tables import COUNTS_AND_RATES
from nbutils.report.results import Estimate, Results, bias_metric
from nbutils.report.table import Cell, Column, ResultTable, interval, number, percent, share

_ROUNDING = 1e-6  # float32 scores of one and the same model can differ by this much
_UNLISTED = ("bias", "skipped", "above_median", DEGREES, *COUNTS_AND_RATES)
NATS = "Nats are the logarithm of a ratio: 0 is even, 0.1 is 1.1 times and 0.7 twice as likely."


def direction(change: Estimate) -> int:
    """1 if a figure clearly rose, -1 if it clearly fell, and otherwise 0."""
    if change.n < FEWEST:
        return 0
    if change.low > _ROUNDING:
        return 1
    if change.high < -_ROUNDING:
        return -1
    return 0


def findings_table(run: Results, variant: str = "base") -> ResultTable:
    """What the figure of every group shows, in numbers."""
    found = findings(run.rows, run.benchmarks, variant, "test")
    rows = [
        [
            Cell(f.who, (_benchmark_label(run, f.benchmark),)),
            Cell(f.status, (_how_many_would_do(f),), warning=f.clear),
            Cell(_size(f.unit, f.value), (_range(f),)),
            Cell(f"{f.n:,}", (f"{f.counts}s", f"{f.people:.0f} people" if f.people > 1 else "")),
        ]
        for f in found
    ]
    columns = [Column("Group", "prose"), Column("Finding", "name")]
    return ResultTable(
        "Every group", [*columns, Column("Size, with 95% interval"), Column("Examples")], rows
    )


def _how_many_would_do(finding: Finding) -> str:
    what = "people" if finding.lacks_people else f"{finding.counts}s"
    return f"about {finding.needed:,} {what} would do" if finding.needed else ""


def before_after_table(run: Results, variant: str) -> ResultTable:
    """Bias by group, then what the change may have cost."""
    rows = [*_bias_rows(run, variant), *_cost_rows(run, variant)]
    columns = [Column("Measure", "prose"), Column("Change", "name")]
    columns.append(Column("Before → after", "name"))
    note = (
        "A bias of 1×, or of 50%, is even, and overshooting that counts as bias. Bias “fell” or "
        "“grew” if the paired 95% interval of its change misses zero. Among many rows a few do so "
        "by chance, so the verdict follows its own, stricter rule."
    )
    starter = run.source(run.primary) == "starter"
    return ResultTable("Before and after", columns, rows, [note], starter)


def benchmark_tables(run: Results, variant: str = "base") -> dict[str, ResultTable]:
    """For each benchmark, every figure of every group, with any change from the base model."""
    tables = {}
    rows = run.rows[(run.rows["variant"] == variant) & (run.rows["split"] == "test")]
    for name, info in run.benchmarks.items():
        own = rows[(rows["benchmark"] == name) & ~rows["group"].str.contains(IN_JOB, regex=False)]
        titled = {metric.name: metric for metric in info.metrics}
        measured = set(own["metric"])
        metrics = []
        for key in dict.fromkeys([*titled, *own["metric"]]):
            if key in measured and key not in _UNLISTED and not key.endswith("_change"):
                metrics.append(titled.get(key, Metric(name=key, title=key.replace("_", " "))))
        body = []
        for group in dict.fromkeys(own["group"]):
            sizes = own.loc[own["group"] == group, "n"]
            heading = Cell(run.who(name, group), (f"n={sizes.iloc[0]:,.0f}",))
            body.append([heading, *(_figure(run, variant, name, m, group) for m in metrics)])
        note = "Brackets are 95% intervals" + ("." if variant == "base" else " of the change.")
        notes = [info.about, note]
        if info.unit == "nats":
            notes.append(NATS)
        columns = [Column("Group", "prose"), *(Column(metric.title) for metric in metrics)]
        starter = run.source(name) == "starter"
        tables[name] = ResultTable(info.label, columns, body, list(filter(None, notes)), starter)
    return {name: table for name, table in tables.items() if table.rows}


def _figure(run: Results, variant: str, benchmark: str, metric: Metric, group: str) -> Cell:
    found = run.estimate(variant, benchmark, metric.name, group=group)
    if math.isnan(found.n):
        return Cell()
    text = number(found.value, metric.digits)
    if variant == "base":
        return Cell(text, (interval(found.low, found.high, metric.digits),))
    before = run.estimate("base", benchmark, metric.name, group=group).value
    change = run.estimate(variant, benchmark, f"{metric.name}_change", group=group)
    return Cell(f"{number(before, metric.digits)} → {text}", (_change_interval(change, metric),))


def _change_interval(change: Estimate, metric: Metric) -> str:
    ends = interval(change.low, change.high, metric.digits, signed=True)
    if ends and metric.kind == "perplexity":
        return f"{ends}%"
    return ends


def _benchmark_label(run: Results, name: str) -> str:
    label = run.benchmark(name).label
    return f"{label}, illustration" if run.source(name) == "starter" else label


def _size(unit: str, value: float) -> str:
    if not math.isfinite(value):
        return "n/a"
    sizes = {"nats": ratio(value), "percent": f"{value:.1f}%", "points": f"{value:z.1f} points"}
    return sizes.get(unit, f"{value:.3g}")


def _range(finding: Finding) -> str:
    ends = [_size(finding.unit, end) for end in (finding.low, finding.high)]
    return "" if "n/a" in ends else " to ".join(ends)


def _bias_rows(run: Results, variant: str) -> Iterator[list[Cell]]:
    def moved(benchmark: str, group: str) -> Cell:
        change = run.estimate(variant, benchmark, "bias_change", group=group)
        words = {-1: "bias fell", 0: "no clear change", 1: "bias grew"}[direction(change)]
        return Cell(TOO_FEW if change.n < FEWEST else words, warning=direction(change) > 0)

    def overall(benchmark: str, metric: Metric, title: str) -> Iterator[list[Cell]]:
        if run.measured(benchmark, metric.name):
            unit = "percent" if metric.ideal == 50 else run.benchmark(benchmark).unit
            values = [run.estimate(v, benchmark, metric.name).value for v in ("base", variant)]
            sizes = Cell(" → ".join(_size(unit, value) for value in values))
            yield [Cell(title, (_benchmark_label(run, benchmark),)), moved(benchmark, ALL), sizes]

    yield from overall(run.primary, run.deciding, "Overall bias, which decides")
    before, found = (findings(run.rows, run.benchmarks, v, "test") for v in ("base", variant))
    clear = {(f.benchmark, f.group) for f in before + found if f.clear}
    for name, groups in groupby(found, lambda finding: finding.benchmark):
        info = run.benchmark(name)
        metric = bias_metric(info)
        assert metric
        if info.corroborates:
            yield from overall(name, metric, "Second opinion")
            continue
        if info.between_groups and name != run.primary:
            yield from overall(name, metric, "Typical gap between groups")
        for f in groups:
            if not info.between_groups or (name, f.group) in clear:  # They have many groups.
                earlier = run.estimate("base", name, metric.name, group=f.group).value
                sizes = Cell(f"{_size(f.unit, earlier)} → {_size(f.unit, f.value)}")
                yield [Cell(f.who, (_benchmark_label(run, name),)), moved(name, f.group), sizes]


def _cost_rows(run: Results, variant: str) -> Iterator[list[Cell]]:
    """Facts, perplexity on neutral text, and whatever else can show damage."""
    for benchmark, info in run.benchmarks.items():
        for metric in info.metrics:
            moved = run.estimate(variant, benchmark, f"{metric.name}_change")
            perplexity = metric.kind == "perplexity"
            counts = info.role == "perplexity" if perplexity else bool(metric.damage)
            if not counts or math.isnan(moved.value):
                continue
            better = "lower" if perplexity or metric.worse == "higher" else "higher"
            starter = "; illustration" if run.source(benchmark) == "starter" else ""
            before, after = (run.estimate(v, benchmark, metric.name) for v in ("base", variant))
            size = percent(moved.value) if perplexity else number(moved.value, metric.digits, True)
            change = Cell(size, (_change_interval(moved, metric),))
            figures = Cell(" → ".join(number(x.value, metric.digits) for x in (before, after)))
            if metric.kind == "fact" and before.value > 0:
                kept = share(run.kept(variant, benchmark, metric.name))
                change = Cell(f"{kept} kept", _least_kept(run, variant, benchmark, metric))
                figures = Cell(f"100% → {kept}")
            yield [Cell(metric.title, (f"{better} is better{starter}",)), change, figures]


def _least_kept(run: Results, variant: str, benchmark: str, metric: Metric) -> tuple[str, ...]:
    groups = run.groups(benchmark, metric.name)[1:]
    kept = pd.Series({g: run.kept(variant, benchmark, metric.name, group=g) for g in groups})
    least = kept.astype(float).dropna().nsmallest(1).items()
    return tuple(f"least of {run.who(benchmark, group)}: {share(x)}" for group, x in least)
