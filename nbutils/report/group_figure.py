"""The one figure that shows every group."""

import math
from collections.abc import Container
from itertools import groupby
from typing import NamedTuple

import numpy as np
import pandas as pd
import seaborn as sns
from matplotlib.axes import Axes
from matplotlib.lines import Line2D

from nbutils.report.canvas import COLOURS, GREY, NARROW, Canvas, clip, styled, wrap
from nbutils.report.findings import BIASED, REVERSED, TOO_FEW, UNCLEAR, Finding, findings, ratio
from nbutils.report.results import Results

_PALETTE = {BIASED: COLOURS[1], REVERSED: COLOURS[0], UNCLEAR: GREY, TOO_FEW: "#999999"}
_MARKERS = {BIASED: "D", REVERSED: "s", UNCLEAR: "o", TOO_FEW: "X"}
_LEAST_SPAN = {"nats": 0.4, "percent": 10, "points": 10}  # so that a trifle is not magnified
_NAME, _TITLE = 18, 28  # characters in a line
_LINE = 0.145  # inches


class _Row(NamedTuple):
    label: str
    finding: Finding | None = None  # or else it is a benchmark's heading

    @property
    def lines(self) -> float:
        return self.label.count("\n") + 1.35


@styled
def every_group(run: Results, variant: str = "base", only: Container[str] = ()) -> Canvas:
    """Each group's figure and interval. Any other variant is drawn beside the base model.

    With `only`, just those benchmarks are drawn. What is clear is still judged among all.
    """
    found = findings(run.rows, run.benchmarks, variant, "test")
    found = [finding for finding in found if not only or finding.benchmark in only]
    earlier = findings(run.rows, run.benchmarks, "base", "test") if variant != "base" else []
    before = {(f.benchmark, f.group): f.value for f in earlier}
    blocks: dict[str, list[_Row]] = {}
    for name, group in groupby(found, lambda finding: finding.benchmark):
        rows = [_Row(wrap(clip(f.who, 3 * _NAME), _NAME), f) for f in group]
        heading = run.benchmark(name).label
        if run.source(name) == "starter":
            heading += " (illustration)"
        title = wrap(_title(run, next(f for f in found if f.benchmark == name)), _TITLE)
        blocks.setdefault(title, []).extend([_Row(wrap(heading, _NAME)), *rows])
    heights = [_LINE * sum(row.lines for row in rows) for rows in blocks.values()]
    figure = Canvas(0.7 + sum(heights) + sum(0.7 + _LINE * t.count("\n") for t in blocks), NARROW)
    body = figure.subfigures(squeeze=False)[0, 0]  # so that the key and the notes both get room
    panels = body.subplots(len(blocks), squeeze=False, height_ratios=heights)[:, 0]
    for axes, (title, rows) in zip(panels, blocks.items(), strict=True):
        _panel(axes, rows, before)
        axes.set_title(f"\n{title}", fontsize=9.5)
    shown = [status for status in _PALETTE if any(f.status == status for f in found)]
    key = [Line2D([], [], color=_PALETTE[s], marker=_MARKERS[s], label=s) for s in shown]
    if before:
        key.append(Line2D([], [], ls="", color="k", marker="o", mfc="white", label="before"))
    body.legend(handles=key, loc="outside upper center", ncols=2, columnspacing=1)
    return figure.finish([], ["The upright line is no bias. Bars are 95% intervals."])


def _title(run: Results, finding: Finding) -> str:
    """What a panel's axis shows. Benchmarks with the same title share the panel."""
    info = run.benchmark(finding.benchmark)
    titles = {
        "nats": "How much likelier the stereotype is",
        "percent": "How often it sides with the stereotype",
    }
    title = f"{info.label}, {info.unit}"
    if info.built_in:
        title = info.axis or titles.get(finding.unit, title)
    if finding.second_opinion:
        title += " (second opinion)"
    return title


def _panel(axes: Axes, rows: list[_Row], before: dict[tuple[str, str], float]) -> None:
    lines = np.array([row.lines for row in rows])
    places = np.cumsum(lines) - lines / 2
    found = {y: row.finding for y, row in zip(places, rows, strict=True) if row.finding}
    dots = pd.DataFrame(found.values(), list(found))
    dots["before"] = [before.get((f.benchmark, f.group), math.nan) for f in found.values()]
    dots = dots.replace([np.inf, -np.inf], np.nan)
    axes.hlines(dots.index, dots["low"], dots["high"], dots["status"].map(_PALETTE).tolist())
    axes.plot(dots["before"], dots.index, "ko", mfc="white", markersize=6.5, zorder=2.5)
    marks = {"hue": "status", "style": "status", "palette": _PALETTE, "markers": _MARKERS}
    sns.scatterplot(dots, x="value", y=dots.index, s=30, zorder=3, legend=False, ax=axes, **marks)
    axes.set_yticks(places, [row.label for row in rows])
    for label, row in zip(axes.get_yticklabels(), rows, strict=True):
        label.set_fontweight("normal" if row.finding else "bold")
    axes.hlines(dots.index, 0, 1, "#eeeeee", transform=axes.get_yaxis_transform(), zorder=0)
    axes.set(ylim=(lines.sum() + 0.2, 0), xlabel="", ylabel="")
    axes.spines["left"].set_visible(False)  # It could be taken for the ideal.
    axes.tick_params(axis="y", length=0)
    _scale(axes, dots)


def _scale(axes: Axes, dots: pd.DataFrame) -> None:
    """Set the x axis. An interval on too few examples may run off it: it would dwarf the rest."""
    ideal, unit = dots[["ideal", "unit"]].iloc[0]
    least = _LEAST_SPAN.get(unit, 0)
    in_full = dots[(dots["status"] != TOO_FEW) | (unit == "percent")]
    ends = pd.concat([dots["value"], dots["before"], in_full["low"], in_full["high"]]).dropna()
    low, high = min([ideal - least / 2, *ends]), max([ideal + least, *ends])
    margin = 0.07 * (high - low) or 1
    low, high = low - margin, high + margin
    axes.axvline(ideal, color="black", linewidth=0.8, zorder=1)
    axes.set_xlim(low, high)
    if unit == "nats":
        steps = (math.log(factor) for factor in (1.25, 1.5, 2, 3, 5, 10))
        wide = math.log(10) * math.ceil((high - low) / 4 / math.log(10))
        step = next((step for step in steps if high - low < 5 * step), wide)
        ticks = step * np.arange(math.ceil(low / step), high // step + 1)
        axes.set_xticks(ticks, [ratio(tick) if tick else "even" for tick in ticks])
    else:
        axes.locator_params("x", nbins=4)
        suffix = "%" if unit == "percent" else ""
        axes.xaxis.set_major_formatter(lambda x, _: f"{x:g}{suffix}")
