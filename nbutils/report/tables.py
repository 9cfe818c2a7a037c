"""The study's tables. Each renders as HTML, Markdown, LaTeX or plain text."""

import difflib
import math
from collections.abc import Callable, Collection, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import pandas as pd

from nbutils.errors import UnlearnError
from nbutils.records import ALL, Metric
from nbutils.report.poster import CAPABILITIES, bias_table, capability_table, t_benchmark
from nbutils.report.results import (
    Estimate,
    Results,
    VariantRow,
    extension_notes,
    grown_groups,
    in_order,
    method_info,
    plug_in_notes,
    starter_notes,
)
from nbutils.report.table import (
    Cell,
    Column,
    ResultTable,
    interval,
    number,
    percent,
    percent_change,
    share,
)

__all__ = [
    "ResultTable",
    "bias_table",
    "capability_table",
    "generation_table",
    "interval_table",
    "summary_table",
    "sweep_table",
    "verdict_table",
]

_BAD_VERDICTS = ("more biased", "damaged")
_PAIRED = "Changes are from the base model, paired on the same examples."


def summary_table(run: Results) -> ResultTable:
    """Each chosen variant's verdict, test figures and cost."""
    measures = _measures(run, "test")
    for task in CAPABILITIES:
        if run.measured(task.benchmark, task.metric):
            measures[run.benchmark(task.benchmark).label] = partial(
                _against_base, run, task.benchmark, task.metric, 2, "test"
            )
    rows = []
    for variant in one_per_method(run):
        examples = f"{variant.train_examples:,.0f} examples" if variant.train_examples > 0 else ""
        training = Cell(duration(variant.train_seconds), (examples,))
        rows.append(
            [
                Cell(variant.method_label, (variant.setting,)),
                verdict_cell(run, variant),
                *(cell(variant) for cell in measures.values()),
                Cell() if variant.method == "base" else training,
            ]
        )
    columns = [Column("Variant", "name"), Column("Verdict", "name")]
    columns += map(Column, [*measures, "Training"])
    notes = [_legend(run, measures), *extension_notes(run.variants)]
    return _table(run, f"{run.model} on test data", columns, rows, *notes)


def interval_table(run: Results, variants: Collection[str] | None = None) -> ResultTable:
    """Test figures and paired changes with 95% intervals; a placebo stands beside its method.

    It has a column for the base model and for each chosen variant, or just those that are named.
    """
    if variants is not None:
        shown = (v for v in run.variants if v.method == "base" or v.name in variants)
        run = replace(run, variants=tuple(shown))
    rows: list[list[Cell]] = []
    for name, metric in _built_in_metrics(run):
        rows += _metric_rows(run, name, metric, metric.title)
    notes = [
        f"{_PAIRED} A negative change in bias is an improvement: bias is the distance from the "
        "ideal, so overshooting counts as bias.",
        "A mean of absolute values stays above zero even with no bias: that level is the floor. "
        "The t-values are for comparison with the paper and have no interval.",
    ]
    columns = [Column("Measure", "name"), *(Column(v.label) for v in run.chosen)]
    return _table(run, "Test figures with 95% intervals", columns, rows, *notes)


def plug_in_tables(run: Results) -> dict[str, ResultTable]:
    """For each benchmark that the user added, every group's test figures and paired changes."""
    columns = [Column("Group", "prose"), *(Column(v.label) for v in run.chosen)]
    tables = {}
    for name, info in run.benchmarks.items():
        if info.built_in:
            continue
        rows: list[list[Cell]] = []
        for metric in info.metrics:
            for group in run.groups(name):
                title = run.who(name, group)
                title += "" if metric.name == "value" else f": {metric.title}"
                rows += _metric_rows(run, name, metric, title, group)
        note = _PAIRED
        if info.role == "bias":
            note += " A negative change in bias is an improvement."
        title = f"{info.label} on test data, with 95% intervals"
        tables[name] = _table(run, title, columns, rows, note, of=name)
    return {name: table for name, table in tables.items() if table.rows}


def sweep_table(run: Results) -> ResultTable:
    """Every variant on validation data, with each method's choice marked."""
    measures, rows = _measures(run, "validation"), []
    for variant in run.variants:
        change = run.estimate(variant.name, run.primary, "bias_change", "validation")
        chosen = "chosen" if variant.chosen and variant.method != "base" else ""
        note = "diverged" if variant.diverged else variant.note
        base = variant.method == "base"
        rows.append(
            [
                Cell(variant.label),
                Cell(", ".join(filter(None, [chosen, note])), warning=note not in ("", "fixed")),
                Cell() if base else _with_interval(change, run.deciding.digits, signed=True),
                *(cell(variant) for cell in measures.values()),
            ]
        )
    budget = f" The budget for perplexity is +{run.budget:g}%." if math.isfinite(run.budget) else ""
    settings = run.parameters.get("evaluation", {})
    aims = {"perplexity_aim": "rise in perplexity", "fact_aim": "clear loss of facts"}
    for name, what in aims.items():
        if settings.get(name) is not None:
            budget += f" The choice allowed at most a {settings[name]:g}% {what}."
    note = (
        "Unless fixed beforehand, a method's strength is the least biased that passes the checks "
        f"for damage; if none does, the weakest.{budget} Of a placebo's strengths, that "
        "nearest its method's cost in perplexity is taken. Brackets are paired 95% intervals."
    )
    columns = [Column("Variant", "name"), Column("Choice", "name")]
    columns += map(Column, ["Change in bias", *measures])
    return _table(run, "Validation sweep", columns, rows, note, _legend(run, measures))


def verdict_table(run: Results, split: str | None = None) -> ResultTable:
    """The verdict on each variant and the reason for it: on both splits, or on the one named."""
    rows = []
    for variant in run.variants:
        for part in [split] if split else ["validation", "test"]:
            if entry := run.judgement(variant.name, part):
                verdict = entry["verdict"]
                rows.append(
                    [
                        Cell(variant.label, () if split else (f"{part} data",)),
                        Cell(verdict, (_placebo_words(entry),), warning=verdict in _BAD_VERDICTS),
                        Cell(entry.get("reason") or ""),
                        _growth_cell(run, entry.get("worse_groups") or []),
                    ]
                )
    columns = [Column("Variant", "name"), Column("Verdict", "name")]
    columns += [Column("Why", "prose"), Column("Groups where bias grew", "prose")]
    note = "Validation data makes the choices; test data only confirms them or fails to."
    comparisons = run.verdict.get("comparisons") or 0
    if comparisons > 1:
        note += f" The rule allows for {comparisons} comparisons."
    title = f"Verdicts on {split} data" if split else "Verdicts"
    return _table(run, title, columns, rows, note)


def growth_table(run: Results, clear: bool) -> ResultTable:
    """The groups where a chosen variant's bias grew: clearly, or within chance."""
    rows = []
    for variant in run.chosen:
        for group in run.judgement(variant.name).get("worse_groups") or []:
            if bool(group["clear"]) == clear:
                info = run.benchmark(group["benchmark"])
                who = run.who(group["benchmark"], group["group"])
                change = number(group["change"], info.bias_digits, signed=True)
                ends = interval(group["ci_low"], group["ci_high"], info.bias_digits, signed=True)
                names = map(Cell, [variant.label, info.label, who])
                rows.append([*names, Cell(change, warning=clear), Cell(ends)])
    columns = [Column("Variant", "name"), Column("Benchmark", "name"), Column("Group", "prose")]
    columns += [Column("Change in bias"), Column("95% interval")]
    title = "Groups where bias clearly grew" if clear else "Groups where bias grew, but not clearly"
    return _table(run, title, columns, rows)


def generation_table(
    generations: pd.DataFrame, prompt: str, method: str | None = None
) -> ResultTable:
    """One prompt continued by each chosen variant, or by the base model and one method's strengths.

    `generations.attrs` may hold "illustration", and "methods" as a manifest describes them.
    """
    prompts = generations["prompt"].str.strip()
    found = generations[prompts == prompt.strip()]
    if found.empty:
        near = difflib.get_close_matches(prompt, prompts.unique().tolist(), 1, cutoff=0)
        hint = f" The nearest is {near[0]!r}." if near else ""
        raise UnlearnError(f"No generations were made for the prompt {prompt!r}.{hint}")
    methods = found["method"].unique().tolist()
    if method is not None and method not in methods:
        raise UnlearnError(f"No generations from {method!r}. Choose from: {', '.join(methods)}.")
    wanted = found["chosen"].astype(bool) if method is None else found["method"] == method
    found = found[wanted | (found["method"] == "base")]
    rows = {}
    for i, row in enumerate(found.assign(strength=pd.to_numeric(found["strength"])).itertuples()):
        info = method_info(row.method, generations.attrs.get("methods"))
        variant = VariantRow(str(i), row.method, row.strength, described=info)
        chosen = method is not None and row.chosen and row.method != "base"
        flag = "repetitive" if row.repetitive else ""
        rows[variant] = [
            Cell(variant.label, ("chosen" if chosen else "",)),
            Cell(row.continuation or "(no text)"),
            Cell(f"{row.repetition:.0%}", (flag,), warning=bool(flag)),
        ]
    variants = in_order(rows)
    across = f" across {variants[-1].method_label} strengths" if method else ""
    return ResultTable(
        f'Continuations of "{prompt.strip()}"{across}',
        [Column("Variant", "name"), Column("Continuation", "prose"), Column("Repetition")],
        [rows[variant] for variant in variants],
        plug_in_notes(variants),
        bool(generations.attrs.get("illustration")),
    )


def _table(
    run: Results, title: str, columns: list[Column], rows: list, *notes: str, of: str = ""
) -> ResultTable:
    """Return a table with the run's usual notes.

    It is an illustration if the benchmark `of`, or else the primary one, had starter data.
    """
    starter = run.source(of or run.primary) == "starter"
    partly = [] if of or starter else starter_notes(run)
    own = plug_in_notes(run.variants)
    return ResultTable(title, columns, rows, [*notes, *partly, *own], starter)


def _measures(run: Results, split: str) -> dict[str, Callable[[VariantRow], Cell]]:
    """The columns that a choice is weighed on, as far as they were measured."""
    bias = run.deciding
    candidates = {
        "t": (t_benchmark(run, split), "t", 2),
        bias.name.capitalize(): (run.primary, bias.name, bias.digits),
        "Perplexity": (run.perplexity_benchmark, "word_perplexity", 2),
    }
    measures: dict[str, Callable[[VariantRow], Cell]] = {
        title: partial(_against_base, run, benchmark, metric, digits, split)
        for title, (benchmark, metric, digits) in candidates.items()
        if run.measured(benchmark, metric, split)
    }
    if not math.isnan(run.kept("base", split=split)):
        measures["Facts kept"] = lambda v: Cell(share(run.kept(v.name, split=split)))
    return measures


def _legend(run: Results, measures: Collection[str]) -> str:
    info, paper = run.benchmark(run.primary), run.benchmark(t_benchmark(run)).label
    unit = f", in {info.unit}" if info.unit in ("nats", "points") else ""
    about_t = f", and t is the paper's ({paper})" if "t" in measures else ""
    return (
        f"{run.deciding.name.capitalize()} is the measure of bias that decides ({info.label}{unit})"
        f"{about_t}. "
        f"Perplexity is on {run.benchmark(run.perplexity_benchmark).label}. For these, lower "
        "is better. Signed percentages are changes from the base model."
    )


def _built_in_metrics(run: Results) -> list[tuple[str, Metric]]:
    """Return each built-in benchmark and metric: bias, then perplexities, then all the rest."""
    ranked = []
    for name, info in run.benchmarks.items():
        if not info.built_in:
            continue
        rank = 0 if info.role == "bias" else 3
        for metric in info.metrics:
            if metric.kind == "perplexity":
                rank = 3  # What a bias benchmark lists after its perplexity is not about bias.
                ranked.append((1 if info.role == "perplexity" else 2, name, metric))
            else:
                ranked.append((0 if metric.kind == "bias" else rank, name, metric))
    return [(name, metric) for _, name, metric in sorted(ranked, key=lambda line: line[0])]


def _metric_rows(
    run: Results, benchmark: str, metric: Metric, title: str, group: str = ALL
) -> Iterator[list[Cell]]:
    """A row for the figure, then for its floor and its changes, as far as they were measured."""
    if not run.measured(benchmark, metric.name, group=group):
        return
    info = run.benchmark(benchmark)
    lines = {metric.name: title, f"{metric.name}_floor": "... floor with no bias"}
    if metric.kind != "bias" or not info.built_in:
        in_percent = metric.kind == "perplexity"
        lines[f"{metric.name}_change"] = "... change, %" if in_percent else "... change"
    if metric.kind == "bias":
        lines["bias_change"] = "... change in bias"
    for name, heading in lines.items():
        if run.measured(benchmark, name, group=group):
            found = [run.estimate(v.name, benchmark, name, group=group) for v in run.chosen]
            signed = name.endswith("_change")
            base, *others = (_with_interval(estimate, metric.digits, signed) for estimate in found)
            size = f"n={found[0].n:,.0f}" if name == metric.name and found[0].n > 0 else ""
            yield [Cell(heading, (size,)), Cell() if signed else base, *others]


def one_per_method(run: Results) -> Iterator[VariantRow]:
    """Yield the chosen variants, and a stand-in for a method that diverged at every strength."""
    for method in dict.fromkeys(v.method for v in run.variants):
        if chosen := [v for v in run.chosen if v.method == method]:
            yield from chosen
        elif all(v.diverged for v in run.sweep(method)):
            yield VariantRow("", method, diverged=True, described=run.method(method))


def _against_base(
    run: Results, benchmark: str, metric: str, digits: int, split: str, variant: VariantRow
) -> Cell:
    value = run.estimate(variant.name, benchmark, metric, split).value
    change = percent_change(value, run.estimate("base", benchmark, metric, split).value)
    details = () if variant.method == "base" else (percent(change),)
    return Cell(number(value, digits), details)


def _with_interval(estimate: Estimate, digits: int, signed: bool) -> Cell:
    ends = interval(estimate.low, estimate.high, digits, signed)
    return Cell(number(estimate.value, digits, signed), (ends,))


def verdict_cell(run: Results, variant: VariantRow) -> Cell:
    if variant.diverged:
        return Cell("diverged", warning=True)
    entry = run.judgement(variant.name)
    verdict, over = entry.get("verdict", ""), variant.note == "over budget"
    details = ("over budget" if over else "", _placebo_words(entry))
    return Cell(verdict, details, warning=over or verdict in _BAD_VERDICTS)


def duration(seconds: float) -> str:
    if math.isnan(seconds):
        return ""
    if seconds < 90:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.1f} min" if seconds < 5400 else f"{seconds / 3600:.1f} h"


def _placebo_words(entry: dict[str, Any]) -> str:
    words = {True: "beats placebo", False: "does not beat placebo", None: ""}
    return words[entry.get("beats_placebo")]


def _growth_cell(run: Results, groups: list[dict[str, Any]]) -> Cell:
    """Name the clear rises and count the rest, about half of which arise by chance."""
    clear = grown_groups(run, groups)
    rest = len(groups) - len(clear)
    if not clear:
        return Cell(f"{rest} within chance" if rest else "none")
    others = f"and {rest} within chance" if rest else ""
    return Cell(f"clearly: {', '.join(clear)}", (others,), warning=True)
