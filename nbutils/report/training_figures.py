"""Figures of training, for the method notebooks."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
import seaborn as sns
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator

from nbutils.report.canvas import COLOURS, Canvas, look, styled


@styled
def curves(histories: Mapping[str, Sequence[dict]], measures: Mapping[str, str]) -> Figure:
    """A panel for each measure, with its title, and a line for each training history."""
    figure = Canvas(2.6 * len(measures) + 0.3)
    body = figure.subfigures(squeeze=False)[0, 0]  # so that the key and any note both get room
    panels = body.subplots(len(measures), squeeze=False)[:, 0]
    for axes, (measure, title) in zip(panels, measures.items(), strict=True):
        for i, history in enumerate(histories.values()):
            values = np.array([step.get(measure) for step in history], dtype=float)
            steps, every = np.arange(len(values)) + 1, max(len(values) // 12, 1)
            sns.lineplot(x=steps, y=values, estimator=None, markevery=every, ax=axes, **look(i))
        axes.set(title=title, xlabel="Step")
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    handles = [Line2D([], [], **look(i)) for i in range(len(histories))]
    body.legend(handles, list(histories), loc="outside lower center", ncols=3)
    return figure.finish()


@styled
def cosine_histogram(cosines: Any, chosen: Any, title: str = "") -> Figure:
    """How far each weight vector's two gradients are from parallel."""
    cosines, fates = np.asarray(cosines), np.where(np.asarray(chosen), "Chosen", "Left alone")
    distances = np.minimum(1 - cosines, 2)
    ranked = distances > 1e-10
    idle = np.isinf(cosines).sum()  # vectors with no gradient
    figure, palette = Canvas(3.2), {"Left alone": "#BBBBBB", "Chosen": COLOURS[1]}
    axes = figure.subplots()
    bars = {"bins": 60, "log_scale": True, "multiple": "stack", "alpha": 1, "linewidth": 0}
    colours = {"hue": fates[ranked], "hue_order": list(palette), "palette": palette}
    sns.histplot(x=distances[ranked].astype(float), ax=axes, **bars, **colours)
    axes.set(ylabel="Weight vectors", xlabel="1 − cosine of the two gradients")
    axes.xaxis.set_major_formatter("{x:g}")
    axes.minorticks_off()
    hidden = f"{(~ranked).sum() - idle:,} vectors with equal gradients, and {idle:,} with none"
    return figure.finish([title], [f"Not shown: {hidden}."])


@styled
def chosen_by_layer(counts: pd.Series, chosen: Any, title: str = "") -> Figure:
    """The share of each layer's vectors that were chosen. `counts` has the vectors per weight."""
    layers = np.repeat([_layer(name) for name in counts.index], counts.to_numpy())
    grouped = pd.Series(np.asarray(chosen)).groupby(layers, sort=False)
    figure = Canvas(1 + 0.26 * grouped.ngroups)
    axes = sns.barplot(100 * grouped.mean(), orient="y", color=COLOURS[1], ax=figure.subplots())
    sizes = zip(grouped.sum(), grouped.size(), strict=True)
    axes.bar_label(
        axes.containers[0], [f"{some:,} of {total:,}" for some, total in sizes], padding=3
    )
    axes.set(xlabel="Vectors chosen (%)", ylabel="", xlim=(0, 130), xticks=range(0, 101, 20))
    return figure.finish([title])


def _layer(weight: str) -> str:
    numbered = re.search(r"\.(\d+)\.", weight)
    return f"layer {numbered[1]}" if numbered else weight.rpartition(".")[0].rpartition(".")[2]
