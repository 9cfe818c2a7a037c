"""The tables of reference results that stand in the README and the manual."""

from collections.abc import Sequence

from nbutils.errors import UnlearnError
from nbutils.records import is_placebo
from nbutils.report import tables
from nbutils.report.results import Results, VariantRow, extension_notes, in_order, plug_in_notes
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


def with_table(page: str, name: str, table: ResultTable) -> str:
    """The page's text, with the table between the markers of that name."""
    start, end = f"<!-- {name}:start -->", f"<!-- {name}:end -->"
    before, _, rest = page.partition(start)
    _, found, after = rest.partition(end)
    if not found:
        raise UnlearnError(f"The page needs the line {start}, and after it {end}.")
    return f"{before}{start}\n\n{table.markdown()}\n{end}{after}"


def bias_change(run: Results, variant: str) -> float:
    """In percent of the base model's deciding figure, on test data."""
    after, before = (run.estimate(v, run.primary, run.deciding.name) for v in (variant, "base"))
    return percent_change(after.value, before.value)


def cost(run: Results, variant: str, text: str = "wikitext") -> float:
    return run.estimate(variant, text, "word_perplexity_change").value


def brief(runs: Sequence[Results]) -> ResultTable:
    """A row for each method, and a column for each model."""

    def cell(run: Results, method: str) -> Cell:
        for name in (variant.name for variant in run.chosen if variant.method == method):
            figures = (
                f"bias {percent(bias_change(run, name))}, perplexity {percent(cost(run, name))}"
            )
            if name == run.verdict["recommended"]:
                return Cell("recommended", (figures,), "best")
            return Cell(run.judgement(name)["verdict"], (figures,))
        return Cell("not run")

    shown = in_order(v for run in runs for v in run.chosen[1:] if not is_placebo(v.method))
    labels = {variant.method: variant.method_label for variant in shown}
    rows = [[Cell(label), *(cell(run, method) for run in runs)] for method, label in labels.items()]
    columns = [Column(name, "name") for name in ("Method", *map(_short_name, runs))]
    return ResultTable("Verdicts and changes on test data", columns, rows, extension_notes(shown))


def full(runs: Sequence[Results]) -> ResultTable:
    if any(run.primary != runs[0].primary for run in runs):
        raise UnlearnError("The published runs rest on different benchmarks. Publish all anew.")
    rows = [_full_row(run, variant) for run in runs for variant in tables.one_per_method(run)]
    columns = [Column("Model and method", "name"), *map(Column, list(rows[0])[1:-1])]
    note = (
        "Association is the pooled measure of bias that decides, in nats, and t is the paper's, on "
        "RedditBias. The gap is in points. For all three, lower is better. Perplexity is on "
        "WikiText-2, and commonsense is the mean accuracy on six tasks."
    )
    title = "Results on test data, at the strengths chosen on validation data"
    variants = [variant for run in runs for variant in run.variants]
    notes = [note, *extension_notes(variants), *plug_in_notes(variants)]
    cells = [list(row.values()) for row in rows]
    return ResultTable(title, [*columns, Column("Verdict", "name")], cells, notes)


def _short_name(run: Results) -> str:
    return run.model.rpartition("/")[2]


def _full_row(run: Results, variant: VariantRow) -> dict[str, Cell]:
    def figure(benchmark: str, metric: str, digits: int) -> Cell:
        return Cell(number(run.estimate(variant.name, benchmark, metric).value, digits))

    bias, base = run.deciding, variant.method == "base"
    moved = run.estimate(variant.name, run.primary, "bias_change")
    ends = interval(moved.low, moved.high, bias.digits, signed=True)
    change = Cell() if base else Cell(number(moved.value, bias.digits, True), (ends,))
    rise = Cell(percent(cost(run, variant.name)))
    return {
        "name": Cell(_short_name(run), mark="best") if base else Cell(variant.label),
        "t": figure("redditbias", "t", 2),
        bias.name.capitalize(): figure(run.primary, bias.name, bias.digits),
        f"Change in {bias.name} [95%]": change,
        "Gap in writing": figure("writing", "gap", 0),
        "Perplexity": figure("wikitext", "word_perplexity", 1) if base else rise,
        "Facts kept": Cell(share(run.kept(variant.name))),
        "Commonsense": figure("commonsense", "acc", 1),
        "verdict": tables.verdict_cell(run, variant),
    }
