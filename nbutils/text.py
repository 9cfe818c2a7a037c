"""Text on its way from and to editors and spreadsheets."""

import json
import re
import warnings
from typing import TYPE_CHECKING, Any

from nbutils.errors import UnlearnError

if TYPE_CHECKING:
    import pandas as pd

_ADVICE = "Save it as UTF-8, or name its encoding in the parameter `encoding`, as in cp1250."
_AMID_ASCII = re.compile(rb"(?<=[\0-\x7f]{40})[\0-\x7f]+(?=[\0-\x7f]{40})")


def decode(raw: bytes, origin: object, encoding: str | None = None) -> str:
    """Return the text. What is not Unicode is read in `encoding` or a guessed one, with a warning.

    `encoding` never applies to Unicode, so that one setting serves a run with both kinds of file.
    """
    check_encoding(encoding)
    name: str = json.detect_encoding(raw)  # UTF-8, unless a mark or zeros say UTF-16 or UTF-32
    # Unicode is not left to chardet, which takes UTF-8 with a single é for Windows-1252.
    regional = name == "utf-8" and not _is_utf8(raw)
    if regional:
        name = encoding or _guess(raw) or name
    try:
        text = raw.decode(name)
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        advice = _ADVICE if regional else "Save it again as UTF-8."
        raise UnlearnError(f"{origin}, line {line}: not {name.upper()} text. {advice}") from None
    if regional:
        warnings.warn(
            f"{origin} is not Unicode, and was read as {name}. {_sample(raw, name)}\n"
            f"Does that look wrong? {_ADVICE}",
            stacklevel=2,
        )
    return text


def check_encoding(name: str | None) -> None:
    try:
        b"\xff".decode(name or "utf-8", errors="replace")
    except (LookupError, ValueError):
        raise UnlearnError(
            f"encoding: {name!r} is not known. Use a name such as cp1252, cp1251, gbk or shift_jis."
        ) from None


def _is_utf8(raw: bytes) -> bool:
    return raw.decode(errors="ignore").encode() == raw


def _guess(raw: bytes) -> str | None:
    import chardet  # slow to import, and seldom needed

    # It is slow and reads only the start, so spare it the long stretches of ASCII.
    return chardet.detect(_AMID_ASCII.sub(b" ", raw)[:20_000])["encoding"]


def _sample(raw: bytes, encoding: str) -> str:
    """The line likeliest to look wrong: in a file of mixed encodings, one that is UTF-8."""
    lines = [(n, line) for n, line in enumerate(raw.splitlines(), 1) if not line.isascii()]
    number, line = max(lines, key=lambda numbered: _is_utf8(numbered[1]))
    text = line.decode(encoding, errors="replace")
    start = max(0, next((i for i, c in enumerate(text) if not c.isascii()), 0) - 60)
    return f"Line {number} reads: {text[start : start + 120]!r}"


def to_csv(frame: "pd.DataFrame", newline: str = "\r\n") -> str:
    """CSV in which text stays text when a spreadsheet opens it."""
    return frame.map(_inert).to_csv(index=False, lineterminator=newline)


def original_text(cell: str) -> str:
    """A cell that `to_csv` wrote, without the apostrophe that it may have added."""
    return cell[1:] if cell == _inert(cell[1:]) else cell


def _inert(cell: Any) -> Any:
    """Return the cell, after an apostrophe if a spreadsheet would run it as a formula."""
    is_formula = isinstance(cell, str) and cell.lstrip().startswith(("=", "+", "-", "@"))
    return f"'{cell}" if is_formula else cell
