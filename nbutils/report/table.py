"""A table of results, as HTML, Markdown, LaTeX or plain text. All text is escaped here."""

import math
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from html import escape
from pathlib import Path
from typing import Any, Literal

import pandas as pd
import wcwidth
from tabulate import tabulate

ILLUSTRATION = "Illustration only: computed on the small starter data, so not a finding."
TERMINAL_WIDTH = 100
Mark = Literal["", "best", "second"]


def number(value: float | None, digits: int = 2, signed: bool = False) -> str:
    if value is None or math.isnan(value):
        return "n/a"
    sign = "+" if signed else ""
    if abs(value) >= 1e5:
        return f"{value:{sign}.1e}".replace("e+0", "e").replace("e+", "e")
    return f"{value:{sign}z.{digits}f}"


def interval(low: float | None, high: float | None, digits: int = 2, signed: bool = False) -> str:
    ends = number(low, digits, signed), number(high, digits, signed)
    return "" if "n/a" in ends else f"[{ends[0]}, {ends[1]}]"


def percent_change(value: float, base: float) -> float:
    return 100 * (value / base - 1) if base else math.nan


def percent(change: float) -> str:
    return "" if math.isnan(change) else f"{number(change, 1, signed=True)}%"


def share(value: float) -> str:
    return "n/a" if math.isnan(value) else f"{number(value, 0)}%"


@dataclass(frozen=True)
class Cell:
    """A figure or phrase, with smaller lines beneath it. A warning must also be said in words."""

    text: str = ""
    details: tuple[str, ...] = ()
    mark: Mark = ""
    warning: bool = False

    def __post_init__(self) -> None:
        object.__setattr__(self, "details", tuple(line for line in self.details if line))

    def _lines(
        self, as_text: Callable[[str], str], best: str, second: str, detail: str = "%s"
    ) -> list[str]:
        shape = {"": "%s", "best": best, "second": second}[self.mark]
        return [shape % as_text(self.text), *(detail % as_text(line) for line in self.details)]


@dataclass(frozen=True)
class Column:
    """Neighbours with the same `group` share a heading. Names and prose are set flush left."""

    name: str
    kind: Literal["number", "name", "prose"] = "number"
    group: str = ""

    @property
    def heading(self) -> str:
        return f"{self.group}: {self.name}" if self.group else self.name


@dataclass(frozen=True, repr=False)
class ResultTable:
    """Shows itself in a notebook; `print` gives plain text."""

    title: str
    columns: Sequence[Column]
    rows: Sequence[Sequence[Cell]]
    notes: Sequence[str] = ()
    illustration: bool = False

    def __repr__(self) -> str:
        return self.text()

    def _repr_html_(self) -> str:
        # The classes stop Jupyter from reading two dollar signs as mathematics.
        return f'<div class="tex2jax_ignore mathjax_ignore"><style>{CSS}</style>{self.html()}</div>'

    def html(self) -> str:
        """The table without its style sheet, which a page needs only once."""

        def box(i: int, content: str, warning: bool = False) -> str:
            column = self.columns[i]
            classes: str = column.kind
            if i > 0 and column.group != self.columns[i - 1].group:
                classes += " divide"
            if warning:
                classes += " warning"
            style = (
                f' style="min-width: {self._prose_width(i)}em"' if column.kind == "prose" else ""
            )
            heading = escape(one_line(column.heading))
            return f'<div class="{classes}" data-heading="{heading}"{style}>{content}</div>'

        def cell(i: int, cell: Cell) -> str:
            lines = cell._lines(_html, "<b>%s</b>", "<u>%s</u>", "<small>%s</small>")
            return box(i, "".join(lines), cell.warning) if any(lines) else ""

        names = [box(i, _html_heading(column.name)) for i, column in enumerate(self.columns)]
        table = self._styler(cell, names, _html).to_html(exclude_styles=True)
        caveat = f" <em>{ILLUSTRATION}</em>" if self.illustration else ""
        notes = "".join(f'<p class="note">{_html(note)}</p>' for note in self.notes)
        return (
            f'<div class="result-table"><p><strong>{_html(self.title)}.</strong>{caveat}</p>'
            f'<div class="scroll" tabindex="0">{table}</div>{notes}</div>'
        )

    def markdown(self) -> str:
        """A GitHub-flavoured table."""
        rows = [
            ["<br>".join(c._lines(markdown_text, "**%s**", "<ins>%s</ins>")) for c in row]
            for row in self.rows
        ]
        headings = [markdown_text(column.heading) for column in self.columns]
        body = _tabulate(rows, headings, self.columns, "pipe")
        parts = [f"**{markdown_text(self._caption)}**", body, *map(markdown_text, self.notes)]
        return "\n\n".join(parts) + "\n"

    def latex(self) -> str:
        """A `table` float that needs the booktabs and graphicx packages."""
        shapes = [
            {"number": "r", "name": "l", "prose": f"p{{{self._prose_width(i)}em}}"}[column.kind]
            for i, column in enumerate(self.columns)
        ]

        def cell(i: int, cell: Cell) -> str:
            lines = cell._lines(_latex, r"\textbf{%s}", r"\underline{%s}", r"{\scriptsize %s}")
            if self.columns[i].kind == "prose" or not cell.details:
                return r"\newline ".join(lines)
            stack = r"\\".join(lines)
            return rf"\begin{{tabular}}[t]{{@{{}}{shapes[i]}@{{}}}}{stack}\end{{tabular}}"

        styler = self._styler(cell, [_latex(column.name) for column in self.columns], _latex)
        body = styler.to_latex(column_format="".join(shapes), hrules=True, multicol_align="c")
        return _FLOAT % (_latex(self._caption), body.strip(), _latex(" ".join(self.notes)))

    def text(self, width: int = 110) -> str:
        """Aligned plain text. Columns that do not fit in `width` continue in a further block."""
        notes = [plain(note) for note in self.notes]
        if any(cell.mark for row in self.rows for cell in row):
            notes.append("In plain text, *x* stands for bold and _x_ for underlined.")
        caption = _fill([plain(self._caption)], width)
        return "\n\n".join([caption, *self._text_blocks(width), _fill(notes, width)]).rstrip()

    @property
    def _caption(self) -> str:
        return f"{self.title}. {ILLUSTRATION}" if self.illustration else f"{self.title}."

    def _prose_width(self, column: int) -> int:
        """Return a column's width in ems: enough that long text is not a tall, thin strip."""
        longest = max((len(row[column].text) for row in self.rows), default=0)
        return min(max(longest // 3, 8), 22)

    def _styler(
        self, cell: Callable[[int, Cell], str], names: list[str], as_text: Callable[[str], str]
    ) -> Any:
        groups = [as_text(column.group) for column in self.columns]
        columns = pd.MultiIndex.from_arrays([groups, names]) if any(groups) else names
        rows = [[cell(*placed) for placed in enumerate(row)] for row in self.rows]
        return pd.DataFrame(rows, columns=columns).style.hide()

    def _text_blocks(self, width: int) -> Iterator[str]:
        """A block for each upper heading, or several if need be. Each repeats the first column."""
        rows = [[cell._lines(plain, "*%s*", "_%s_") for cell in row] for row in self.rows]
        names = [plain(column.name) for column in self.columns]
        least, most = [], []  # of each column; tabulate pads a heading by 2, and columns by 2 more
        for i, (column, name) in enumerate(zip(self.columns, names, strict=True)):
            body = max((wcwidth.width(line) for row in rows for line in row[i]), default=1)
            word = max(map(wcwidth.width, name.split()), default=1)
            least.append(max(min(word, 16) + 2, body if column.kind == "number" else min(body, 16)))
            most.append(max(wcwidth.width(name) + 2, body, least[i]))

        blocks = [[0]]
        for i in range(1, len(names)):
            full = sum(least[j] + 2 for j in blocks[-1]) + least[i] > width
            if i > 1 and (full or self.columns[i].group != self.columns[i - 1].group):
                blocks.append([0])
            blocks[-1].append(i)
        for block in blocks:
            widths = {i: most[i] for i in block}
            for _ in range(sum(widths.values()) + 2 * len(block) - 2 - width):
                if loose := [i for i in block if widths[i] > least[i]]:
                    widths[max(loose, key=widths.__getitem__)] -= 1
            grid = [[_fill(row[i], widths[i]) for i in block] for row in rows]
            headings = [_fill([names[i]], widths[i] - 2) for i in block]
            table = _tabulate(grid, headings, [self.columns[i] for i in block], "simple")
            yield f"{plain(self.columns[block[-1]].group)}\n{table}".lstrip("\n")


def _tabulate(
    rows: list[list[str]], headings: list[str], columns: Sequence[Column], style: str
) -> str:
    sides = ["right" if column.kind == "number" else "left" for column in columns] if rows else None
    return tabulate(rows, headings, style, disable_numparse=True, colalign=sides)


def _fill(lines: list[str], width: int) -> str:
    """Wrap by a terminal's cells, of which a Chinese character takes two."""
    return "\n".join(part for line in lines for part in wcwidth.wrap(line, width))


def is_our_page(path: Path) -> bool:
    """Whether a file is a report of any release. All of them have the tables' style sheet."""
    return path.is_file() and b".result-table .scroll {" in path.read_bytes()


def wrapped(*paragraphs: str) -> str:
    """Return the paragraphs that are not empty, as lines for a terminal."""
    lines = []
    for text in filter(None, paragraphs):
        indent = "  " if text.startswith("- ") else ""
        lines += wcwidth.wrap(
            plain(text), TERMINAL_WIDTH, subsequent_indent=indent, break_on_hyphens=False
        )
    return "\n".join(lines)


def one_line(text: str) -> str:
    """Show line breaks, and drop control codes that would drive a terminal or reorder text."""
    text = re.sub(r"\r\n|[\n\r\x85\u2028\u2029]", "↵", text).replace("\t", " ")
    return re.sub(r"[\x00-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]", "?", text)


def _html(text: str) -> str:
    return escape(one_line(text))


def _html_heading(text: str) -> str:
    """May wrap between words, but not at the hyphen of a short name such as TV-14k."""
    return re.sub(r"(?<!\S)\S{1,4}-\S{1,4}(?!\S)", r"<span>\g<0></span>", _html(text))


def markdown_text(text: str) -> str:
    return re.sub(r"([\\`*_\[\]|~$])", r"\\\1", escape(one_line(text), quote=False))


def _latex(text: str) -> str:
    def other_script(letters: re.Match[str]) -> str:
        """XeLaTeX and LuaLaTeX get the letters. pdfLaTeX would stop, so it gets their codes."""
        codes = " ".join(f"U+{ord(letter):04X}" for letter in letters[0])
        return rf"\ifdefined\Umathchar {letters[0]}\else({codes})\fi{{}}"

    text = re.sub(r"(?<![\w-])-(?=\d)", "$-$", one_line(text).translate(_LATEX))
    return re.sub(r"[^\x00-\u017f–—‘’“”…]+", other_script, text)


def plain(text: str) -> str:
    return one_line(text).translate(_ASCII)


# Not every console has these.
_ASCII = str.maketrans(
    {"λ": "lambda", "±": "+/-", "↵": r"\n", "×": "x", "→": "->", "“": '"', "”": '"'}
)
_LATEX = str.maketrans(
    {character: f"\\{character}" for character in "&%$#_{}"}
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"}
    | {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}"}
    | {
        "×": r"$\times$",
        "→": r"$\rightarrow$",
        "λ": r"$\lambda$",
        "±": r"$\pm$",
        "↵": r"$\hookleftarrow$",
    }
    | {"[": "{[}", "*": "{*}"}  # At the start of a row they would extend the line break before.
)
_FLOAT = r"""%% Needs \usepackage{booktabs,graphicx}
\begin{table}
\centering\small
\caption{%s}\smallskip
\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%%
%s}
\par\smallskip\raggedright\footnotesize %s
\end{table}
"""
# Colours are translucent or inherited, to suit light and dark notebook themes alike.
CSS = """
.result-table { margin: 1.2em 0; }
.result-table .scroll { overflow-x: auto; }
.result-table table { border-collapse: collapse; table-layout: auto; margin: .4em 0;
  font-size: .9em; font-variant-numeric: tabular-nums; }
.result-table table th, .result-table table td { padding: .35em .6em; vertical-align: top;
  border-bottom: 1px solid #8885; max-width: none; }
.result-table table th { vertical-align: bottom; border-bottom-color: #888; }
.result-table table .number { text-align: right; white-space: nowrap; }
.result-table table .name { text-align: left; white-space: nowrap; }
.result-table table .prose { text-align: left; overflow-wrap: anywhere; }
.result-table table th .number { white-space: normal; }
.result-table table th[colspan] { text-align: center; }
.result-table table th[colspan], .result-table :has(> .divide) { border-left: 1px solid #8885; }
.result-table table td:has(> .warning) { background: #e69f0033; }
.result-table th span { white-space: nowrap; }
.result-table small { display: block; font-size: .85em; opacity: .8; }
.result-table p { margin: .2em 0; }
.result-table .note { font-size: .85em; opacity: .8; }
/* On a phone each row becomes a card, so that nothing hides behind a sideways scroll. */
@media screen and (max-width: 46rem) {
  .result-table thead, .result-table table td:empty { display: none; }
  .result-table table, .result-table tbody { display: block; }
  .result-table table tr { display: grid; grid-template-columns: 1fr 1fr; padding: .4em 0;
    border-bottom: 1px solid #8885; }
  .result-table table tr td { border: 0; padding: .15em .3em; min-width: 0; }
  .result-table td:first-child, .result-table td:has(> .prose) { grid-column: 1 / -1; }
  .result-table td:first-child { font-weight: 600; }
  .result-table td:first-child small { display: inline; margin-left: .5em; font-weight: 400; }
  .result-table table td > div[class] { text-align: left; white-space: normal;
    min-width: 0 !important; overflow-wrap: anywhere; }
  .result-table td + td > div::before { content: attr(data-heading); display: block;
    font-size: .8em; opacity: .8; }
}
"""
