"""What every figure is drawn on: one style, and text that stays legible in any script."""

import base64
import io
import re
import textwrap
from collections.abc import Sequence
from contextlib import suppress
from html import escape
from typing import Any, Self

import matplotlib
import seaborn as sns
import wcwidth
from matplotlib.axis import Axis
from matplotlib.figure import Figure
from matplotlib.font_manager import fontManager
from matplotlib.ft2font import FT2Font
from matplotlib.text import Text
from PIL import Image

from nbutils.report.table import one_line

# Okabe and Ito's colour-blind safe palette, less the yellow that white paper hides.
COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#332288")
GREY = "#666666"
WIDTH = 6.4  # in inches
NARROW = 4.0  # of a report's figures: a phone then shows 9-point text 11 pixels high
_FONT = "DejaVu Sans"  # It comes with matplotlib.
_STYLE = {
    **sns.axes_style("ticks", {"axes.spines.top": False, "axes.spines.right": False}),
    **sns.plotting_context("paper"),
    **{"font.family": _FONT, "legend.frameon": False, "patch.force_edgecolor": False},
    **{"text.parse_math": False, "text.usetex": False, "axes.formatter.use_mathtext": False},
}
styled = matplotlib.rc_context(_STYLE)  # A decorator, which puts the user's settings back.


def look(i: int) -> dict[str, Any]:
    """Return the colour and the marker of a figure's i-th series."""
    return {"color": COLOURS[i % len(COLOURS)], "marker": "soD^PXvh"[i % 8]}


def wrap(text: str, width: int) -> str:
    return textwrap.fill(one_line(text), width)


def clip(text: str, width: int) -> str:
    return one_line(text if len(text) <= width else f"{text[: width - 1]}…")


class Canvas(Figure):
    """A figure that pyplot does not hold, so that it needs no display and is shown only once."""

    def __init__(self, height: float, width: float = WIDTH) -> None:
        super().__init__(figsize=(width, height), layout="constrained", facecolor="white")
        self.key: dict[str, str] = {}  # each name that no font has, and the number in its place

    def finish(self, titles: Sequence[str] = (), notes: Sequence[str] = ()) -> Self:
        """Make room for titles above and notes below, and find a font or a number for all text."""
        for axis in self.findobj(Axis):
            names = [label.get_text() for label in axis.get_ticklabels()]
            shown = [self._numbered(name) for name in names]
            if shown != names:
                axis.set_ticks(axis.get_ticklocs(), shown)
        for text in self.findobj(Text):
            text.set_text(self._numbered(text.get_text()))
        titles = [self._numbered(one_line(title)) for title in titles]
        notes = [self._numbered(one_line(note)) for note in notes]
        if self.key:  # The picture may travel without its key.
            codes = "; ".join(f"{mark} {name!a}" for name, mark in self.key.items())
            notes = [*notes, f"No installed font has these names: {codes}."]
        width, height = self.get_size_inches()
        above = [line for title in titles for line in wcwidth.wrap(title, int(12 * width))]
        below = [line for note in notes for line in wcwidth.wrap(note, int(14 * width))]
        if above:
            self.suptitle("\n".join(above), fontsize=10)
        if below:
            self.supxlabel("\n".join(below), x=0.01, ha="left", fontsize=8.5, color="#444444")
        self.set_figheight(height + 0.18 * len(above) + 0.15 * len(below))
        for text in self.findobj(Text):
            families, _ = _fonts_for(text.get_text())
            if len(families) > 1:
                text.set(fontfamily=families, fontweight="normal")  # Few of these have a bold.
        return self

    def html(self, description: str) -> str:
        """Return the picture, captioned with its key: a browser may have the missing fonts."""
        data = base64.b64encode(_with_few_colours(self._png(200))).decode()
        width = round(130 * self.get_figwidth())
        image = (
            f'<img src="data:image/png;base64,{data}" width="{width}" alt="{escape(description)}">'
        )
        key = "; ".join(f"{mark} <bdi>{escape(name)}</bdi>" for name, mark in self.key.items())
        caption = f"<figcaption>{key}</figcaption>" if key else ""
        return f'<figure class="tex2jax_ignore mathjax_ignore">{image}{caption}</figure>'

    def _repr_html_(self) -> str | None:
        return self.html(self.get_suptitle()) if self.key else None

    def _repr_png_(self) -> bytes:
        # IPython learns to draw figures only once pyplot has started, which it may never do.
        return self._png(130 if self.get_figwidth() < WIDTH else 110)

    def _png(self, dpi: int) -> bytes:
        image = io.BytesIO()
        self.savefig(image, format="png", dpi=dpi, metadata={"Software": None})
        return image.getvalue()

    def _numbered(self, text: str) -> str:
        """The text, with a number in place of each run of words that no font can draw."""

        def mark(words: re.Match[str]) -> str:
            return self.key.setdefault(" ".join(words[0].split()), f"[{len(self.key) + 1}]")

        _, missing = _fonts_for(text)
        if not missing:
            return text
        word = rf"\w*(?:[{re.escape(missing)}]\w*)+"
        return re.sub(rf"{word}(?:\s+{word})*", mark, text)


def _with_few_colours(png: bytes) -> bytes:
    """Return the picture with a palette, in which a chart looks the same at a third of the size."""
    image = io.BytesIO()
    Image.open(io.BytesIO(png)).convert("RGB").quantize(64, Image.Quantize.FASTOCTREE).save(
        image, "png", optimize=True
    )
    return image.getvalue()


def _fonts_for(text: str) -> tuple[list[str], str]:
    """The installed families that a text needs, and the characters that none of them has."""
    families, missing = [_FONT], {c for c in text if not c.isascii()}
    if not missing:
        return families, ""
    # Matplotlib's last resort claims every character, and draws it as a box.
    fonts = (f for f in fontManager.ttflist if f.style == "normal" and "Last Resort" not in f.name)
    for font in sorted(fonts, key=lambda f: (f.name != _FONT, f.weight != 400, f.name)):
        with suppress(OSError, RuntimeError):  # The list of fonts is a cache, and may be stale.
            face = FT2Font(font.fname, face_index=font.index)
            if found := {c for c in missing if face.get_char_index(ord(c))}:
                families.append(font.name)
                missing -= found
        if not missing:
            break
    return list(dict.fromkeys(families)), "".join(missing)
