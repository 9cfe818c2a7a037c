"""The study's figures."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
import seaborn as sns
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import Patch

from nbutils.records import ALL, family, is_placebo
from nbutils.report.canvas import GREY, NARROW, Canvas, clip, look, styled, wrap
from nbutils.report.group_tables import direction
from nbutils.report.poster import t_benchmark
from nbutils.report.results import Results, in_order, plug_in_notes, starter_notes
from nbutils.report.table import ILLUSTRATION, number, percent, percent_change

__all__ = ["ablation", "group_changes", "tradeoff"]

# Rises in perplexity, in percent, beyond which a point would flatten the others.
_LINEAR_LIMIT, _LOG_LIMIT = 100, 900
_DOTTED: dict[str, Any] = {"color": GREY, "linestyle": ":", "linewidth": 1}
# By direction: bias clearly fell, did not clearly change, or clearly grew.
_CHANGES = {
    -1: ("▼", "#a6cee8", "bias fell"),
    0: ("", "#f0f0f0", "not clear"),
    1: ("▲", "#f5b98c", "bias grew"),
}


@styled
def ablation(run: Results) -> Figure:
    """Validation bias (bars) and perplexity (line) against each method's strength.

    The bars are the paper's t-value, or else the figure that decides.
    """
    title = "Bias and perplexity against strength, on validation data"
    swept = dict.fromkeys(v.method for v in run.variants if v.setting and not is_placebo(v.method))
    if not swept:
        return _finish(Canvas(0.3, NARROW), [run], title, "No method here has a strength to sweep.")
    figure, points = Canvas(2.1 * len(swept), NARROW), _points(run)
    paper = points["t"].notna().any()
    points["bar"] = points["t" if paper else "bias"]
    label = f"{run.benchmark(t_benchmark(run, 'validation')).label} t" if paper else _bias_name(run)
    rows = figure.subfigures(len(swept), squeeze=False)[:, 0]
    for row, method in zip(rows, swept, strict=True):
        bars, line = row.subplots(1, 2)
        sweep = points[points["method"].isin(["base", method])].reset_index(drop=True)
        variants = run.sweep(method)
        _bars(bars, sweep, _looks([run])[method]["color"])
        _perplexity_line(line, sweep)
        ticks, symbol = ["base", *(v.amount for v in variants)], variants[0].info.symbol
        turn = 90 if len(ticks) * max(map(len, ticks)) > 16 else 0
        for axes in bars, line:
            axes.set_xticks(sweep.index, ticks, rotation=turn)
            axes.set(xlabel=symbol if symbol == "strength" else f"strength, {symbol}")
            axes.set(xlim=(-0.6, len(sweep) - 0.4))
            axes.tick_params(labelsize=_font_size(sweep))
        bars.set(ylim=(0, 1.5 * points["bar"].fillna(0).max() or 1), ylabel=wrap(label, 18))
        name = variants[0].method_label
        if any(v.chosen and v.note == "over budget" for v in variants):
            name += " (over budget)"
        row.suptitle(wrap(name, 44), x=0.02, ha="left", fontsize=9, fontweight="bold")
    key = "The hatched bar is the chosen strength, and the dotted line is the base model."
    scales = "Each perplexity panel has its own scale, and a triangle is a value off the scale."
    return _finish(figure, [run], title, key, scales)


@styled
def tradeoff(run: Results, *others: Results) -> Figure:
    """Every variant's validation bias against its change in perplexity, in a panel for each run."""
    runs = [run, *others]
    rows, columns = math.ceil(len(runs) / 2), min(len(runs), 2)
    methods = max(len({v.method for v in shown.variants}) for shown in runs)
    figure = Canvas((4.2 + 0.2 * methods) * rows, NARROW * columns)
    panels = figure.subfigures(rows, columns, squeeze=False)
    notes = ["Bars are paired 95% intervals of the change from the base model."]
    notes += ["A method's markers grow with the strengths that the key lists."]
    for panel, shown in zip(panels.flat, runs, strict=False):
        axes, points = panel.subplots(), _points(shown)
        drawn = np.isfinite(points["bias"]) & (points["cost"] < _LOG_LIMIT)
        key = _tradeoff_panel(axes, shown, points[drawn], _looks(runs))
        names = [wrap(str(handle.get_label()), 48) for handle in key]
        panel.legend(key, names, loc="outside lower center")
        axes.set_title(wrap(shown.model, 40) if others else "")
        if left_out := "; ".join(map(_why_not_drawn, points[~drawn].itertuples())):
            of_model = f" for {shown.model}" if others else ""
            notes.append(f"Not drawn{of_model}: {left_out}.")
    return _finish(figure, runs, "Bias against perplexity, on validation data", *notes)


@styled
def group_changes(run: Results) -> Figure:
    """Each chosen variant's change in bias on test data, by benchmark and group."""
    title = "Change in bias by group, on test data"
    variants = [v for v in run.chosen[1:] if not v.diverged]
    scored = set(run.rows.query("metric == 'bias_change' and split == 'test'")["benchmark"])
    benchmarks = [name for name in run.benchmarks if name in scored]
    if not variants or not benchmarks:
        return _finish(Canvas(0.3, NARROW), [run], title, "No edit was scored on test data.")
    lines = [(name, group) for name in benchmarks for group in run.groups(name, "bias_change")]
    changes = [
        [run.estimate(v.name, b, "bias_change", group=g) for v in variants] for b, g in lines
    ]
    moves = [[math.nan if math.isnan(c.value) else direction(c) for c in row] for row in changes]
    marks = [[_CHANGES[direction(change)][0] for change in row] for row in changes]
    numbered = len(variants) <= 3  # More leave no room for numbers.
    if numbered:
        for (name, _), row, cells in zip(lines, changes, marks, strict=True):
            digits = run.benchmark(name).bias_digits
            cells[:] = [m + number(c.value, digits, True) for m, c in zip(cells, row, strict=True)]
    names = [run.benchmark(b).label if g == ALL else run.who(b, g) for b, g in lines]
    headings = [wrap(v.label, 12 if numbered else 32) for v in variants]
    above = 0.15 * max(h.count("\n") + 1 if numbered else len(h) / 2.2 for h in headings)
    figure = Canvas(0.6 + above + 0.19 * len(lines), NARROW)
    body = figure.subfigures(squeeze=False)[0, 0]  # so that the key and the notes both get room
    axes, colours = body.subplots(), [colour for _, colour, _ in _CHANGES.values()]
    style = {"cmap": colours, "vmin": -1.5, "vmax": 1.5, "linewidths": 1, "cbar": False}
    style |= {"annot": np.array(marks), "fmt": "", "annot_kws": {"size": 8.5, "color": "black"}}
    sns.heatmap(moves, xticklabels=False, yticklabels=False, ax=axes, **style)
    axes.set_xticks(np.arange(len(variants)) + 0.5, headings, rotation=0 if numbered else 90)
    axes.set_yticks(np.arange(len(lines)) + 0.5, [clip(name, 22) for name in names])
    axes.tick_params(length=0, labeltop=True, labelbottom=False)
    for y, label in enumerate(axes.get_yticklabels()):
        if lines[y][1] == ALL:
            label.set_fontweight("bold")
            axes.axhline(y, color=GREY, linewidth=0.7)
    key = [Patch(color=c, label=f"{mark} {words}".strip()) for mark, c, words in _CHANGES.values()]
    body.legend(handles=key, loc="outside lower center", ncols=3, columnspacing=1)
    note = (
        "A bold row is a whole benchmark. A change is in distance from the ideal, and is marked if "
        "its paired 95% interval misses zero. results.csv has the intervals."
    )
    return _finish(figure, [run], title, note)


def _points(run: Results, split: str = "validation") -> pd.DataFrame:
    """A row for each variant, the base model first. `cost` is the percent rise in perplexity."""

    def figures(benchmark: str, metric: str) -> pd.DataFrame:
        return pd.DataFrame([run.estimate(v.name, benchmark, metric, split) for v in run.variants])

    points = pd.DataFrame([(v, v.method) for v in run.variants], columns=["variant", "method"])
    points["t"] = figures(t_benchmark(run, split), "t")["value"].replace(math.inf, math.nan)
    points["bias"] = sizes = figures(run.primary, run.deciding.name)["value"]
    # Paired, because a variant's own interval is mostly noise that all variants share.
    points[["low", "high"]] = sizes[0] + figures(run.primary, "bias_change")[["low", "high"]]
    points["perplexity"] = values = figures(run.perplexity_benchmark, "word_perplexity")["value"]
    points["cost"] = [percent_change(value, float(values[0])) for value in values]
    costs = figures(run.perplexity_benchmark, "word_perplexity_change")
    return points.assign(cost_low=costs["low"], cost_high=costs["high"])


def _bars(axes: Axes, sweep: pd.DataFrame, colour: str) -> None:
    sns.barplot(sweep["bar"].fillna(0), color=colour, alpha=0.5, errorbar=None, ax=axes)
    axes.axhline(sweep["bar"][0], **_DOTTED)
    for (x, point), bar in zip(sweep.iterrows(), axes.patches, strict=True):
        if x == 0:
            bar.set_facecolor(GREY)
        elif point.variant.chosen:
            bar.set(hatch="//", edgecolor="black")
        if math.isnan(point.bar):
            _label(
                axes, "diverged" if point.variant.diverged else "no score", x, 0, _font_size(sweep)
            )
        else:
            _label(axes, number(point.bar), x, point.bar, _font_size(sweep))


def _perplexity_line(axes: Axes, sweep: pd.DataFrame) -> None:
    base = sweep["perplexity"][0]
    if not math.isfinite(base):
        axes.set_axis_off()
        return
    shown = sweep["perplexity"].where(sweep["cost"] <= _LINEAR_LIMIT)
    low, high = shown.min(), max(shown.max(), 1.02 * base)  # Do not magnify a trifling change.
    top = high + 0.2 * (high - low)
    axes.plot(shown, "ko-")  # Unlike seaborn's, this line breaks at a collapse.
    axes.axhline(base, **_DOTTED)
    for x, point in sweep[1:].iterrows():
        if point.cost > _LINEAR_LIMIT:
            axes.plot(x, top, "k^", markerfacecolor="white")
            _label(axes, number(point.perplexity, 0), x, top, _font_size(sweep))
        elif not math.isnan(point.cost):
            _label(axes, percent(point.cost), x, point.perplexity, _font_size(sweep))
    axes.set(ylabel="Perplexity", ylim=(low - 0.1 * (high - low), top + 0.75 * (high - low)))


def _tradeoff_panel(axes: Axes, run: Results, points: pd.DataFrame, looks: dict) -> list[Any]:
    """Draw one run, and return what its key should explain."""
    metrics = run.deciding.name, f"{run.deciding.name}_floor"
    base, floor = (run.estimate("base", run.primary, metric, "validation") for metric in metrics)
    axes.axhline(base.value, **_DOTTED)
    key: list[Any] = axes.plot(0, base.value, "k*", markersize=13, zorder=5, label="Base")
    edited = points[points["method"] != "base"]
    key += [
        _curve(axes, sweep, looks[family(m)]) for m, sweep in edited.groupby("method", sort=False)
    ]
    chosen = edited.loc[[v.chosen for v in edited["variant"]]]
    key += axes.plot(chosen["cost"], chosen["bias"], "ko", ms=14, mfc="none", label="chosen (*)")
    if math.isfinite(run.budget):
        label = f"perplexity budget (+{run.budget:g}%)"
        key.append(axes.axvline(run.budget, color="k", linestyle="--", linewidth=1, label=label))
    low, high = axes.get_ylim()
    top = floor.value
    if math.isfinite(top):
        key.append(
            axes.axhspan(0, top, color="0.9", zorder=0, label="floor: the level with no bias")
        )
        low, high = min(low, top - 0.1 * abs(high - top)), max(high, 1.05 * top)
    axes.set_ylim(max(low, 0), high)
    axes.set_ylabel(wrap(f"{_bias_name(run)} (lower is less biased)", 44))

    label = f"Change in {run.benchmark(run.perplexity_benchmark).label} perplexity"
    low, high = axes.dataLim.intervalx
    if high > 30:  # Linear near zero, where choices are made.
        axes.set_xscale("symlog", linthresh=5, linscale=1)
        axes.set_xticks([-20, -5, 0, 5, 20, 100, 500])
        axes.minorticks_off()
        axes.set_xlim(min(1.3 * low, low - 0.5), 1.4 * high)
        label += "\n(logarithmic beyond 5%)"
    else:
        axes.locator_params("x", nbins=5)
    axes.xaxis.set_major_formatter(lambda x, _: f"{x:+g}%" if abs(x) > 1e-9 else "0")
    axes.set_xlabel(label)
    return key


def _curve(axes: Axes, sweep: pd.DataFrame, style: dict[str, Any]) -> Line2D:
    """Draw a method's sweep, and return its line.

    The line's label lists the strengths, which would overlap if they stood beside the points.
    """
    first, *rest = sweep["variant"]
    amounts = ", ".join(f"{v.amount}*" if v.chosen else v.amount for v in sweep["variant"])
    label = first.method_label + (f": {first.info.symbol}={amounts}" if first.setting else "")
    colour = style["color"]
    face, dashes = ("white", "--") if is_placebo(first.method) else (colour, "-")
    common = {"data": sweep, "x": "cost", "y": "bias", "legend": False, "ax": axes, **style}
    sns.lineplot(sort=False, estimator=None, **common)
    line = axes.lines[-1]
    line.set(label=label, linestyle=dashes if rest else "", mfc=face, mec=colour, markersize=5)
    sizes = np.linspace(28, 75, len(sweep))
    sns.scatterplot(s=sizes, facecolor=face, edgecolor=colour, linewidth=1, zorder=3, **common)
    for point in sweep.itertuples():
        axes.plot([point.cost] * 2, [point.low, point.high], color=colour, alpha=0.45)
        axes.plot([point.cost_low, point.cost_high], [point.bias] * 2, color=colour, alpha=0.45)
    return line


def _why_not_drawn(point: Any) -> str:
    if point.variant.diverged or math.isnan(point.cost):
        return f"{point.variant.label} {'diverged' if point.variant.diverged else 'has no score'}"
    figures = f"perplexity {percent(point.cost)}, bias {number(point.bias, 4)}"
    return f"{point.variant.label} collapsed: {figures}"


def _bias_name(run: Results) -> str:
    label, metric = run.benchmark(run.primary).label, run.deciding.name
    return label if metric in label.lower() else f"{label} {metric}"


def _finish(figure: Canvas, runs: Sequence[Results], title: str, *notes: str) -> Canvas:
    if len(runs) == 1:
        title = f"{runs[0].model}: {title[0].lower()}{title[1:]}"
    starter = any(run.source(run.primary) == "starter" for run in runs)
    titles, all_notes = [title], list(notes)
    if starter:
        titles.append(ILLUSTRATION)
    else:
        for run in runs:
            all_notes += starter_notes(run)
    all_notes += plug_in_notes(variant for run in runs for variant in run.variants)
    return figure.finish(titles, all_notes)


def _looks(runs: Sequence[Results]) -> dict[str, dict[str, Any]]:
    """A colour and a marker for each method, which its placebo shares."""
    variants = in_order(variant for run in runs for variant in run.variants[1:])
    families = dict.fromkeys(family(variant.method) for variant in variants)
    return {name: look(i) for i, name in enumerate(families)}


def _label(axes: Axes, text: str, x: float, y: float, size: float) -> None:
    """Write a label vertically, because a phone has no room for labels side by side."""
    backing = {"facecolor": "white", "edgecolor": "none", "pad": 0.5, "alpha": 0.8}
    place: dict[str, Any] = {"textcoords": "offset points", "ha": "center", "va": "bottom"}
    axes.annotate(text, (x, y), (0, 4), rotation=90, fontsize=size, bbox=backing, **place)


def _font_size(sweep: pd.DataFrame) -> float:
    """Return the size of a sweep's labels, which shrinks as the sweep gets longer."""
    return min(8.5, 75 / len(sweep))
