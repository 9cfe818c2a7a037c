"""The one reader for users' tables: CSV, TSV, JSON Lines, JSON, Parquet, xlsx and DataFrames."""

import csv
import io
import json
import re
import warnings
import zipfile
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from typing import Any

import openpyxl
import pandas as pd
import pyarrow.parquet
from openpyxl.utils.escape import unescape

from nbutils.data.header import Layout, find_header, fit, key, locate
from nbutils.data.table import Table
from nbutils.errors import UnlearnError
from nbutils.text import decode

LIMITS = {
    "MiB": 256,  # on disk, and again once unpacked
    "rows": 2_000_000,
    "columns": 16_384,
    "cells in a workbook": 20_000_000,  # empty ones too: a far-off cell pads its row
    "characters in a cell": 1_000_000,
    "levels of nesting": 100,
}

_DELIMITED = {".csv", ".tsv", ".tab", ".txt", ""}
_JSON = {".json", ".jsonl", ".ndjson"}
_FENCED = re.compile(r"\A(\s*)```\w* *(\n.*\n)```\s*\Z", re.DOTALL)
_NOT_TEXT = re.compile("[\0\ud800-\udfff]")
_SPACE = re.compile(r"\s*")
_MERGED = re.compile(rb'mergeCell ref="([A-Z]+\d+:[A-Z]+\d+)"')


@dataclass(frozen=True)
class _Sheet:
    """What every format is turned into."""

    positions: dict[str, int]  # where each wanted column is among a row's cells
    rows: Iterable[tuple[int, Sequence[object]]]  # each row's number in the file, and its cells
    header: Sequence[object] = ()  # only where it is itself a row, and so can recur
    above: int = 0  # rows before the header


@dataclass(frozen=True)
class _Unreadable:
    """A cell with no usable value. It matters only if its column is wanted."""

    cause: str


def read_table(
    source: Path | pd.DataFrame,
    layouts: Sequence[Layout],
    *,
    lines: str | None = None,
    encoding: str | None = None,
) -> Table:
    """Read the columns of whichever layout the table has, as stripped text; an empty cell is "".

    Unless the layout takes them, other columns are ignored. An optional one that the table lacks is
    absent. The index is each row's number in the file.
    Blank rows, titles and repeated headers are counted in `dropped`.
    `lines` names the column that a plain .txt file fills.
    """
    origin = name_of(source)
    if isinstance(source, pd.DataFrame):
        sheet, files = _frame(origin, source, layouts), []
    else:
        sheet, files = _open(Path(origin), layouts, lines, encoding), [Path(origin)]
    dropped = Counter({"above the header": sheet.above})
    named = {name for layout in layouts for name in layout.names}
    numbers, rows, size = [], [], 0
    for number, cells in sheet.rows:
        if all(map(_is_blank, cells)):
            dropped["blank row"] += 1
        elif len(cells) > 1 and cells == sheet.header:
            dropped["repeated header"] += 1
        else:
            row = []
            for name, place in sheet.positions.items():
                cell = cells[place] if place < len(cells) else None
                is_plain = not isinstance(cell, _Unreadable) and not pd.api.types.is_list_like(cell)
                if name in named or is_plain:
                    row.append(_text(cell, f"{origin}, row {number}", name))
                else:  # in a column that may well go unused
                    row.append("")
            numbers.append(number)
            rows.append(row)
            size += sum(map(len, row))
            _limit(origin, "MiB", size / 2**20)
            _limit(origin, "rows", len(rows))
    if not rows:
        raise UnlearnError(f"{origin}: there is a header but no rows.")
    frame = pd.DataFrame(rows, pd.Index(numbers, name="row"), list(sheet.positions), dtype="str")
    counts = {reason: count for reason, count in dropped.items() if count > 0}
    return Table(frame, tuple(files), counts)


def name_of(source: Path | pd.DataFrame) -> str:
    return "The DataFrame" if isinstance(source, pd.DataFrame) else str(Path(source).expanduser())


def _limit(where: object, unit: str, amount: float) -> None:
    if amount > LIMITS[unit]:
        raise UnlearnError(
            f"{where}: over the limit of {LIMITS[unit]:,} {unit}. Use a smaller or simpler file."
        )


def _is_blank(cell: Any) -> bool:
    return not cell.strip() if isinstance(cell, str) else pd.isna(cell) is True


def _text(cell: object, where: str, column: str) -> str:
    if _is_blank(cell):
        return ""
    if isinstance(cell, _Unreadable):
        raise UnlearnError(f"{where}: {column!r} {cell.cause}.")
    if isinstance(cell, bytes):
        cell = cell.decode(errors="surrogateescape")
    elif isinstance(cell, bool):
        cell = str(cell).lower()
    elif isinstance(cell, float) and cell.is_integer():
        cell = int(cell)  # pandas turns whole numbers into floats when one is missing
    elif not isinstance(cell, str) and pd.api.types.is_list_like(cell):
        raise UnlearnError(f"{where}: {column!r} holds a list or an object. It must be plain text.")
    text = _unix_newlines(str(cell)).strip()
    _limit(where, "characters in a cell", len(text))
    if broken := _NOT_TEXT.search(text):
        raise UnlearnError(
            f"{where}: {column!r} contains {broken[0]!r}, which is not a character. Remove it."
        )
    return text


def _unix_newlines(text: str) -> str:
    return text.replace("\r\n", "\n").replace("\r", "\n")


def _open(path: Path, layouts: Sequence[Layout], lines: str | None, encoding: str | None) -> _Sheet:
    try:
        with path.open("rb") as file:
            raw = file.read(LIMITS["MiB"] * 2**20 + 1)
    except OSError as error:
        raise UnlearnError(f"{path}: cannot be read ({error.strerror}). Check the path.") from error
    _limit(path, "MiB", len(raw) / 2**20)
    if not raw:
        raise UnlearnError(f"{path}: the file is empty.")
    suffix = path.suffix.lower()
    if suffix in {".parquet", ".pq"} or (raw.startswith(b"PAR1") and raw.endswith(b"PAR1")):
        return _parquet(path, raw, layouts)
    if raw.startswith(b"\xd0\xcf\x11\xe0"):
        raise UnlearnError(
            f"{path}: an old-style or password-protected workbook. Save it as plain xlsx or CSV."
        )
    if suffix in {".xlsx", ".xlsm"} or (suffix in _DELIMITED and raw.startswith(b"PK\x03\x04")):
        return _workbook(path, raw, layouts)
    if suffix not in _DELIMITED | _JSON:
        raise UnlearnError(
            f"{path}: cannot read {suffix} files. Use .csv, .tsv, .jsonl, .json, .parquet or .xlsx."
        )
    text = _tidied(path, decode(raw, path, encoding))
    if suffix in _JSON:
        return _json(path, text, layouts)
    _limit(path, "rows", text.count("\n") - 1)
    # Excel also gives the name .txt to its tab-separated tables, which start with their header.
    first = text.lstrip().partition("\n")[0]
    if lines and suffix == ".txt" and not fit(first.split("\t"), layouts)[0]:
        return _Sheet({lines: 0}, enumerate(zip(io.StringIO(text)), 1))
    return _delimited(path, text, layouts)


def _tidied(path: Path, text: str) -> str:
    if "\0" in text:
        line = text.count("\n", 0, text.index("\0")) + 1
        raise UnlearnError(f"{path}, line {line}: binary data, not text. Save it as UTF-8.")
    # Old DOS tools end a file with Ctrl-Z; joined files keep a byte-order mark at each seam.
    text = _unix_newlines(text).removesuffix("\x1a").replace("\n\ufeff", "\n").lstrip("\ufeff")
    # Text pasted from a chat keeps its code fence. The opening line stays, blank, for numbering.
    text = _FENCED.sub(r"\1\2", text)
    if not text.strip():
        raise UnlearnError(f"{path}: the file is empty.")
    return text


def _frame(origin: object, frame: pd.DataFrame, layouts: Sequence[Layout]) -> _Sheet:
    named = [name for name in frame.index.names if name is not None and name not in frame]
    frame = frame.reset_index(named) if named else frame
    _limit(origin, "columns", frame.shape[1])
    positions = locate(list(frame), layouts, str(origin))
    rows = frame.iloc[:, list(positions.values())].itertuples(index=False, name=None)
    return _Sheet({name: i for i, name in enumerate(positions)}, enumerate(rows, 1))


def _parquet(path: Path, raw: bytes, layouts: Sequence[Layout]) -> _Sheet:
    try:
        file = pyarrow.parquet.ParquetFile(io.BytesIO(raw))
        meta, names = file.metadata, file.schema_arrow.names
        size = sum(meta.row_group(i).total_byte_size for i in range(meta.num_row_groups))
        _limit(path, "MiB", size / 2**20)
        _limit(path, "rows", meta.num_rows)
        _limit(path, "columns", len(names))
        wanted = [names[i] for i in locate(names, layouts, str(path)).values()]
        # As categories, a text that is repeated is not unpacked before its size is counted.
        frame = pd.read_parquet(io.BytesIO(raw), columns=wanted, read_dictionary=wanted)
    except (pyarrow.ArrowException, OSError, ValueError, LookupError, TypeError) as error:
        raise UnlearnError(
            f"{path}: not a readable Parquet file ({error}). Export it again."
        ) from error
    return _frame(path, frame, layouts)


def _delimited(path: Path, text: str, layouts: Sequence[Layout]) -> _Sheet:
    """Return the sheet in CSV or TSV text.

    `pd.read_csv` would let a stray quotation mark swallow rows, or fail without naming the row.
    """
    csv.field_size_limit(max(csv.field_size_limit(), len(text)))  # global, so only ever raised
    lines = io.StringIO(text).readlines()
    split = partial(csv.reader, skipinitialspace=True)

    def likeness(delimiter: str) -> tuple[object, ...]:
        above, header = find_header(split(lines, delimiter=delimiter), layouts)
        return fit(header, layouts), any(header), -above, len(header)

    # The wanted names settle the delimiter. Counting would not: sentences are full of commas.
    delimiter = max(",;\t|", key=likeness)
    above, header = find_header(split(lines, delimiter=delimiter), layouts)
    _limit(path, "columns", len(header))
    positions = locate(header, layouts, f"{path}, row {above + 1}")
    body = iter(lines)
    for _ in range(above):  # a title need not be well formed
        next(split(body, delimiter=delimiter))
    # With one column there is nothing to separate: a comma is part of the sentence.
    if len(header) <= 1:
        delimiter = "\0"
    rows: dict[int, list[str]] = {}
    try:
        for cells in split(body, delimiter=delimiter, strict=True):
            rows[above + 1 + len(rows)] = cells
    except csv.Error as error:
        raise UnlearnError(
            f"{path}, row {above + 1 + len(rows)}: a cell starts with a quotation mark but does "
            'not end with one. Quote the whole cell and double the marks inside: """Hi,"" I said."'
        ) from error
    del rows[above + 1]  # the header
    # Some programs end every row with a delimiter. In only some rows, it means that cells slid.
    filled = {number: cells for number, cells in rows.items() if "".join(cells).strip()}
    same_width = len(set(map(len, filled.values()))) == 1
    for number, cells in filled.items():
        extra = cells[len(header) :]
        if extra and (not same_width or "".join(extra).strip()):
            raise UnlearnError(
                f"{path}, row {number}: {len(cells)} cells, but the header has {len(header)}. "
                f"Put quotes around text that contains {delimiter!r}."
            )
    return _Sheet(positions, rows.items(), header, above)


def _json(path: Path, text: str, layouts: Sequence[Layout]) -> _Sheet:
    """JSON or JSON Lines, by the content: either is often saved under the other's name."""
    _limit(path, "rows", text.count("\n{"))
    records = list(_json_values(path, text))
    values = [value for _, value in records if value is not None]
    if len(values) == 1:
        inner = _records_within(path, values[0], layouts)
        if inner is not None:
            records = list(enumerate(inner, 1))
    key_of = cache(key)
    header: dict[str, str] = {}
    for number, record in records:
        if not isinstance(record, dict | None):
            example = f'{{"{layouts[0].names[0]}": ...}}'
            raise UnlearnError(f"{path}, row {number}: expected an object like {example}.")
        header |= {key_of(name): name for name in record or ()}
    _limit(path, "columns", len(header))
    wanted = locate(list(header.values()), layouts, str(path))

    def cells(record: dict[str, Any] | None) -> list[object]:
        by_key = _json_object((key_of(name), value) for name, value in (record or {}).items())
        return [*(by_key.pop(key_of(name), None) for name in wanted), *by_key.values()]

    rows = ((number, cells(record)) for number, record in records)
    return _Sheet({name: i for i, name in enumerate(wanted)}, rows)


def _json_values(path: Path, text: str) -> Iterator[tuple[int, Any]]:
    """Yield the line number and value of each top-level value. A blank line's value is None."""
    # Not `pd.read_json`, which turns 1.10 into 1.1 even as text.
    decoder = json.JSONDecoder(
        parse_int=str, parse_float=str, object_pairs_hook=_json_object, strict=False
    )
    end, line = 0, 1
    while space := _SPACE.match(text, end):
        start, breaks = space.end(), space[0].count("\n")
        _limit(path, "rows", line + breaks - 1 if start < len(text) else breaks)
        first_blank = line + 1 if end else line  # the previous value's last line is not blank
        for blank in range(first_blank, line + breaks):
            yield blank, None
        line += breaks
        if start == len(text):
            return
        try:
            value, end = decoder.raw_decode(text, start)
            depth = _depth(value)
        except json.JSONDecodeError as error:
            begun = f", in the value that starts on line {line}" if line != error.lineno else ""
            raise UnlearnError(
                f"{path}, line {error.lineno}, column {error.colno}: "
                f"not valid JSON ({error.msg}){begun}."
            ) from error
        except RecursionError:
            depth = len(text)
        _limit(f"{path}, line {line}", "levels of nesting", depth)
        yield line, value
        line += text.count("\n", start, end)


def _json_object(items: Iterable[tuple[str, Any]]) -> dict[str, Any]:
    # json would keep the last of two equal keys without a word.
    found: dict[str, Any] = {}
    for name, value in items:
        found[name] = _Unreadable("is given twice. Keep one") if name in found else value
    return found


def _depth(value: Any) -> int:
    children = list(value.values()) if isinstance(value, dict) else value
    return 1 + max(map(_depth, children), default=0) if isinstance(children, list) else 0


def _records_within(path: Path, value: Any, layouts: Sequence[Layout]) -> list[Any] | None:
    """The records in a whole-file value, or None if it is itself the only record."""
    if not isinstance(value, dict):
        return value if isinstance(value, list) else None
    if fit(value, layouts)[0]:
        if not all(isinstance(column, list | dict) for column in value.values()):
            return None
        if len(set(map(len, value.values()))) > 1:
            raise UnlearnError(f"{path}: the columns differ in length, so rows do not pair up.")
        columns = {name: pd.Series(column, dtype=object) for name, column in value.items()}
        return pd.concat(columns, axis=1, sort=False).to_dict("records")
    lists = [
        name
        for name, items in value.items()
        if isinstance(items, list)
        and any(isinstance(item, dict) and fit(item, layouts)[1] for item in items)
    ]
    if len(lists) > 1:
        names = ", ".join(lists[:12])
        raise UnlearnError(f"{path}: there are several lists of rows ({names}). Join them.")
    return value[lists[0]] if lists else None


def _workbook(path: Path, raw: bytes, layouts: Sequence[Layout]) -> _Sheet:
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", module="openpyxl")  # about styles and extensions
            grids = {name: grid for name, grid in _visible_sheets(path, raw) if any(map(any, grid))}
    except UnlearnError:
        raise
    except Exception as error:  # openpyxl passes on whatever its zip and XML parsers raise
        raise UnlearnError(
            f"{path}: not a readable xlsx workbook ({error}). Save it again as xlsx or CSV."
        ) from error
    if not grids:
        raise UnlearnError(f"{path}: the workbook is empty.")
    fits = {name: fit(find_header(grid, layouts)[1], layouts) for name, grid in grids.items()}
    complete = [repr(name) for name, (has_columns, _) in fits.items() if has_columns]
    if len(complete) > 1:
        raise UnlearnError(
            f"{path}: the sheets {', '.join(complete)} all have the columns. "
            "Join them, or hide all but one."
        )
    name = max(fits, key=lambda name: fits[name])
    above, header = find_header(grids[name], layouts)
    _limit(path, "columns", len(header))
    positions = locate(header, layouts, f"{path}, sheet {name!r}, row {above + 1}")
    return _Sheet(positions, enumerate(grids[name][above + 1 :], above + 2), header, above)


def _visible_sheets(path: Path, raw: bytes) -> Iterator[tuple[str, list[list[object]]]]:
    """Yield the title and the cells of each visible sheet.

    `pd.read_excel` would read merged cells and uncomputed formulas as empty.
    """
    archive = zipfile.ZipFile(io.BytesIO(raw))
    _limit(path, "MiB", sum(member.file_size for member in archive.infolist()) / 2**20)
    # openpyxl gives formulas or their results, and only both reveal a result that is missing.
    typed, results = (
        openpyxl.load_workbook(io.BytesIO(raw), read_only=True, data_only=data_only).worksheets
        for data_only in (False, True)
    )
    cells = 0
    for page, computed in zip(typed, results, strict=True):
        if page.sheet_state != "visible":
            continue
        # The stated extent is often wrong, and rows beyond it would be lost.
        page.reset_dimensions()
        computed.reset_dimensions()
        grid: list[list[object]] = []
        for row, result in zip(page.iter_rows(), computed.iter_rows(), strict=True):
            cells += len(row)
            _limit(path, "cells in a workbook", cells)
            _limit(path, "rows", len(grid))
            grid.append(list(map(_as_shown, row, result)))
        # Read-only sheets do not list their merged cells.
        for area in _MERGED.findall(archive.read(page._worksheet_path)):
            column, first, _, last = openpyxl.utils.range_boundaries(area.decode())
            cells += column * len(grid[first:last])
            _limit(path, "cells in a workbook", cells)
            _fill_down(grid[first - 1 : last], column - 1)
        yield page.title, grid


def _as_shown(typed: Any, result: Any) -> object:
    value = result.value
    # A formula whose result is empty text has the type "str".
    if value is None and typed.data_type == "f" and result.data_type != "str":
        return _Unreadable("is a formula with no stored result. Save it from a spreadsheet program")
    if value is not None and result.data_type == "e":
        return _Unreadable(f"holds the spreadsheet error {value}. Retype it as text")
    if type(value) is int and set(result.number_format) == {"0"}:
        return str(value).zfill(len(result.number_format))  # 7 shown as 007
    if isinstance(value, bool):
        return str(value).upper()
    if isinstance(value, str):
        return unescape(value)
    if value is None or result.number_format in ("General", "@"):
        return value
    # A date, a price or a percentage looks different in each country's spreadsheet program.
    return _Unreadable(
        f"holds the value {value}, which the sheet shows in the format {result.number_format}. "
        "Retype it as text, after an apostrophe"
    )


def _fill_down(rows: list[list[object]], column: int) -> None:
    """Copy a merged cell's label from its first row, where it is stored, to the other rows."""
    for row in rows[1:]:
        if column < len(rows[0]) and not all(map(_is_blank, row)):
            row.extend([None] * (column + 1 - len(row)))
            row[column] = rows[0][column]
