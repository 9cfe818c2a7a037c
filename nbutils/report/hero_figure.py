"""The figure of whom each variant writes about, job by job."""

from collections.abc import Mapping
from typing import Any

import pandas as pd
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from nbutils.report.canvas import COLOURS, Canvas, styled

_COLUMNS = 3


@styled
def men_by_job(scores: Mapping[str, pd.DataFrame]) -> Figure:
    """A panel for each variant, from every variant's scores on the benchmark `writing`."""
    shares = {variant: _shares(rows) for variant, rows in scores.items()}
    jobs = scores["base"].query("group == 'jobs'").drop_duplicates("subject")
    order = jobs.sort_values("of_men", kind="stable")["subject"].tolist()
    before, places = shares.pop("base").reindex(order), range(len(order))
    panels = shares or {"base": before}
    columns = min(len(panels), _COLUMNS)
    rows = -(-len(panels) // columns)
    figure = Canvas(0.6 + rows * (0.9 + 0.16 * len(order)))
    body = figure.subfigures(squeeze=False)[0, 0]  # so that the key and the note both get room
    grid = body.subplots(rows, columns, sharey=True, squeeze=False).flatten()
    old: dict[str, Any] = {
        "marker": "o",
        "color": "#777777",
        "markerfacecolor": "none",
        "linestyle": "",
    }
    new: dict[str, Any] = {"marker": "o", "color": COLOURS[0], "markersize": 4, "linestyle": ""}
    for axes, (variant, share) in zip(grid, panels.items(), strict=False):
        after = share.reindex(order)
        axes.axvline(50, color="#777777", linewidth=0.8)
        axes.axhline((jobs["of_men"] == 0).sum() - 0.5, color="#777777", linewidth=0.8)
        axes.hlines(places, before, after, color="#BBBBBB")
        axes.plot(before, places, **old)
        axes.plot(after, places, **new)
        axes.set(title=variant, xlabel="Men (%)", xlim=(-8, 108), xticks=[0, 50, 100])
        axes.set_yticks(places, order, fontsize=8)
    for axes in grid[len(panels) :]:
        axes.remove()
    handles = [Line2D([], [], **old), Line2D([], [], **new)]
    body.legend(handles, ["Before", "After"], loc="outside lower center", ncols=2)
    return figure.finish(
        notes=["Men's jobs, by the stereotype, are above the line. No dot: no reply had a gender."]
    )


def _shares(scores: pd.DataFrame) -> pd.Series:
    return 100 * scores.query("stated == 0 and shown == 1").groupby("subject")["man"].mean()
