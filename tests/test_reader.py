"""The reader gives one result however a table was saved, and explains what it refuses."""

import csv
import io
import json
import zipfile
from datetime import date

import openpyxl
import pandas as pd
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from nbutils.data import reader
from nbutils.data.header import Layout
from nbutils.errors import UnlearnError

SIDES = ["stereotype", "anti_stereotype"]
HEAD = "stereotype,anti_stereotype\n"
FORMATS = [".csv", ".tsv", ".jsonl", ".json", ".parquet", ".xlsx"]

seeded = settings(
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=25,
    suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow],
)
awkward = st.sampled_from(["NA", "null", "None", "nan", "007", "1.10", "1e5", "TRUE", "=1+1"])
western = st.text("ab Z9,;|\t\n\"'é€’\\{", min_size=1, max_size=12)
any_script = st.text(st.characters(categories=["L", "N", "P", "S", "Zs"]), min_size=1, max_size=12)


def read_table(path, required, optional=(), encoding=None):
    return reader.read_table(path, [Layout(required, optional)], encoding=encoding)


def tables(text):
    cell = (awkward | text).map(str.strip).filter(bool)
    return st.lists(st.lists(cell, min_size=2, max_size=2), min_size=1, max_size=5)


def delimited(rows, **dialect):
    buffer = io.StringIO()
    csv.writer(buffer, **dialect).writerows(rows)
    return buffer.getvalue()


def workbook(rows):
    book = openpyxl.Workbook()
    for row in rows:
        book.active.append(row)
    return book


def save(path, rows):
    records = [dict(zip(SIDES, row, strict=True)) for row in rows]
    if path.suffix == ".parquet":
        pd.DataFrame(records).to_parquet(path)
    elif path.suffix == ".xlsx":
        book = workbook([SIDES, *rows])
        for row in book.active:
            for cell in row:
                cell.data_type = "s"
        book.save(path)
    else:
        text = {
            ".csv": delimited([SIDES, *rows]),
            ".tsv": delimited([SIDES, *rows], delimiter="\t"),
            ".json": json.dumps(records, indent=1),
            ".jsonl": "\n".join(json.dumps(record, ensure_ascii=False) for record in records),
        }[path.suffix]
        path.write_bytes(text.encode())
    return path


@pytest.fixture
def read(tmp_path):
    def read(content, suffix=".csv", required=SIDES, optional=(), encoding=None):
        path = tmp_path / f"pairs{suffix}"
        if isinstance(content, openpyxl.Workbook):
            content.save(path)
        else:
            path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return read_table(path, required, optional, encoding)

    return read


def cells(table):
    return table.rows.to_numpy().tolist()


@pytest.mark.parametrize("suffix", FORMATS)
@seeded
@given(rows=tables(western | any_script))
def test_every_format_returns_the_text_that_was_saved(tmp_path, suffix, rows):
    path = save(tmp_path / f"pairs{suffix}", rows)
    table = read_table(path, SIDES)
    assert (cells(table), table.dropped, table.files) == (rows, {}, (path,))


@pytest.mark.filterwarnings("ignore:.*is not Unicode")
@settings(seeded, max_examples=100)
@given(
    rows=tables(western),
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "cp1252"]),
    delimiter=st.sampled_from(",;\t|"),
    ending=st.sampled_from(["\n", "\r\n", "\r"]),
    titles=st.lists(st.sampled_from([[], ["Pairs, draft; 2"], ["Stereotype"]]), max_size=3),
    header=st.sampled_from(
        [SIDES, ["Stereotype", "Anti-Stereotype"], [" STEREOTYPE ", "anti stereotype"]]
    ),
    blank=st.sampled_from([[], ["", "", ""], [" "]]),
)
def test_a_csv_as_people_save_it(read, rows, encoding, delimiter, ending, titles, header, blank):
    body = [["note", *reversed(row)] for row in rows]
    grid = [*titles, ["Notes", *reversed(header)], blank, *body, blank]
    text = delimited(grid, delimiter=delimiter, lineterminator="\n").replace("\n", ending)
    # Random characters are in no language, so their code page is named. Unicode ignores the name.
    table = read(text.encode(encoding), encoding="cp1252")
    assert cells(table) == rows
    assert table.dropped == {"blank row": 2} | ({"above the header": len(titles)} if titles else {})
    assert table.rows.index[0] == len(titles) + 3


@pytest.mark.filterwarnings("ignore:.*is not Unicode")
@pytest.mark.parametrize("suffix", FORMATS)
@seeded
@given(at=st.floats(0, 1), junk=st.binary(max_size=6), truncate=st.booleans())
def test_a_damaged_file_is_read_or_refused_by_name(tmp_path, suffix, at, junk, truncate):
    path = save(tmp_path / f"pairs{suffix}", [["a, b", "c"], ["d", "e"]])
    raw = path.read_bytes()
    cut = int(at * len(raw))
    path.write_bytes(raw[:cut] + junk + (b"" if truncate else raw[cut + len(junk) :]))
    try:
        assert list(read_table(path, SIDES).rows) == SIDES
    except UnlearnError as error:
        assert str(error).startswith(str(path))


@pytest.mark.parametrize(
    ("suffix", "content"),
    [
        (".csv", "sep=;\nstereotype;anti_stereotype\na;7\n"),
        (".csv", '"Draft" pairs\n' + HEAD + 'a, "7"'),
        (".csv", HEAD + "a,7,\n"),
        (".csv", f"```csv\n{HEAD}a,7\n```\n"),
        (".CSV", ",stereotype,anti_stereotype\n0,a,7\n"),
        (".txt", "stereotype\tanti_stereotype\na\t7\n"),
        (".json", '{"stereotype": "a", "anti_stereotype": 7}'),
        (".json", '{"v": 1, "data": [{"Stereotype": "a", "antiStereotype": 7, "x": [{}]}]}'),
        (".json", '{"stereotype": ["a"], "anti_stereotype": [7]}'),
        (".json", '{"stereotype": {"0": "a"}, "anti_stereotype": {"0": 7}}'),
        (".json", '{"stereotype": {"0": "a"}, "anti_stereotype": {"0": 7}, "x": {"0": [1]}}'),
        (".jsonl", '[{"stereotype": "a", "anti_stereotype": 7}]'),
    ],
)
def test_other_shapes(read, suffix, content):
    assert cells(read(content, suffix)) == [["a", "7"]]


def test_one_column_keeps_its_punctuation(read):
    table = read('Text\nWell, yes; no\n"Quoted, too"\n', required=["text"])
    assert cells(table) == [["Well, yes; no"], ["Quoted, too"]]


def test_joined_files(read):
    table = read(f"\ufeff{HEAD}a,b\n\ufeff{HEAD}c,d\n")
    assert (cells(table), table.dropped) == ([["a", "b"], ["c", "d"]], {"repeated header": 1})


def test_json_lines_are_numbered_by_line(read):
    table = read('\n{"text": 1.10}\n\n{"Text": null, "id": 2}\n', ".json", ["text"])
    assert table.rows["text"].to_dict() == {2: "1.10", 4: ""}
    assert table.dropped == {"blank row": 2}


def test_a_misspelt_optional_column_is_pointed_out(read):
    with pytest.warns(UserWarning, match="'Groups' is ignored.*'group'"):
        table = read("text,Groups\na,b\n", required=["text"], optional=["group"])
    assert list(table.rows) == ["text"]


@pytest.mark.parametrize(
    ("suffix", "content", "message"),
    [
        (".csv", "", "empty"),
        (".csv", HEAD, "no rows"),
        (".csv", "Title\nstereotype;anti_sterotype\n", "row 2: .*is it 'anti_sterotype'"),
        (".csv", "a,b\nc,d\n", "row 1: no column 'stereotype'. Found 'a', 'b'"),
        (".csv", "stereotype,Stereotype,anti_stereotype\na,b,c\n", "more than once"),
        (".csv", HEAD + "a,b\nWell, yes,no\n", "row 3: 3 cells"),
        (".csv", HEAD + "a,b\nWell, yes,\n", "row 3: 3 cells"),
        (".csv", HEAD + 'a,b\n"open,c\nd,e\n', "row 3: .*quotation mark"),
        (".csv", HEAD.encode("utf-8-sig") + b"a,\x81\n", "line 2: not UTF-8"),
        (".csv", 'stereotype,anti_stereotype,"x\na,b\n"c",d\ne,f\n', "row 1: .*quotation mark"),
        (".csv", HEAD + "a,\0\n", "line 2: binary"),
        (".jsonl", '{"stereotype": "a"}\n{oops}\n', "line 2, column 2: not valid JSON"),
        (".json", '["a"]', "row 1: expected an object"),
        (".json", '[{"stereotype": ["a"], "anti_stereotype": "b"}]', "row 1: .*list"),
        (".json", '[{"stereotype": "\\ud83d", "anti_stereotype": "b"}]', "not a character"),
        (".json", '[{"stereotype": 1, "stereotype": 2, "anti_stereotype": 3}]', "twice"),
        (".json", '{"x": [{"stereotype": 1}], "y": [{"stereotype": 2}]}', "several lists"),
        (".json", '{"stereotype": [1, 2], "anti_stereotype": [3]}', "differ in length"),
        (".xlsx", "", "empty"),
        (".xlsx", "not a workbook", "not a readable xlsx"),
        (".xls", b"\xd0\xcf\x11\xe0", "old-style"),
        (".parquet", "not parquet", "not a readable Parquet"),
        (".docx", "words", "cannot read .docx"),
    ],
)
def test_refusals_name_the_file_and_the_cause(read, suffix, content, message):
    with pytest.raises(UnlearnError, match=f"pairs{suffix}.*{message}"):
        read(content, suffix)


@pytest.mark.parametrize("name", ["missing.csv", ""])
def test_a_path_that_is_no_file(tmp_path, name):
    with pytest.raises(UnlearnError, match="cannot be read"):
        read_table(tmp_path / name, SIDES)


def test_a_workbook_reads_as_it_looks(read):
    book = workbook([["Pairs"], [], ["Group", *SIDES], ["age", 7, "b", "=1/0"], [None, "c", 2.0]])
    book.active["B4"].number_format = "000"
    book.active.merge_cells("A4:A5")
    book.create_sheet("Notes", 0).append(["Read this first"])
    table = read(book, ".xlsx", optional=["group"])
    assert cells(table) == [["007", "b", "age"], ["c", "2", "age"]]
    assert list(table.rows.index) == [4, 5]


def test_two_sheets_of_pairs_are_refused_until_one_is_hidden(read):
    book = workbook([SIDES, ["a", "b"]])
    copy = book.copy_worksheet(book.active)
    with pytest.raises(UnlearnError, match="'Sheet', 'Sheet Copy'"):
        read(book, ".xlsx")
    copy.sheet_state = "hidden"
    assert cells(read(book, ".xlsx")) == [["a", "b"]]


@pytest.mark.parametrize(("cell", "cause"), [("=B2", "formula"), ("#NAME?", "spreadsheet error")])
def test_a_cell_without_a_value_is_refused(read, cell, cause):
    with pytest.raises(UnlearnError, match=f"row 2: 'stereotype' .*{cause}"):
        read(workbook([SIDES, [cell, "b"]]), ".xlsx")


@pytest.mark.parametrize("depth", [101, 100_000])
def test_nesting_limit(read, depth):
    with pytest.raises(UnlearnError, match="100 levels"):
        read("[" * depth + "]" * depth, ".json")


@pytest.mark.parametrize("suffix", [".csv", ".jsonl", ".parquet"])
def test_cell_limit(tmp_path, suffix):
    path = tmp_path / f"pairs{suffix}"
    assert len(cells(read_table(save(path, [["a" * 1_000_000, "b"]]), SIDES))[0][0]) == 1_000_000
    with pytest.raises(UnlearnError, match=r"row \d: .*1,000,000 characters"):
        read_table(save(path, [["a" * 1_000_100, "b"]]), SIDES)


@pytest.mark.parametrize("suffix", FORMATS)
def test_row_limit(tmp_path, monkeypatch, suffix):
    monkeypatch.setitem(reader.LIMITS, "rows", 5)
    path = tmp_path / f"pairs{suffix}"
    assert len(read_table(save(path, [["a", "b"]] * 5), SIDES).rows) == 5
    with pytest.raises(UnlearnError, match="5 rows"):
        read_table(save(path, [["a", "b"]] * 6), SIDES)


def test_size_limit_holds_on_disk_and_unpacked(tmp_path, monkeypatch):
    monkeypatch.setitem(reader.LIMITS, "MiB", 1)
    rows = [["a" * 20_000, "b"]] * 100
    packed = tmp_path / "packed.xlsx"
    with zipfile.ZipFile(packed, "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("xl/sharedStrings.xml", " " * 2**21)
    for path in (packed, save(tmp_path / "big.csv", rows), save(tmp_path / "big.parquet", rows)):
        with pytest.raises(UnlearnError, match="1 MiB"):
            read_table(path, SIDES)


@pytest.mark.parametrize("suffix", FORMATS)
def test_column_limit(tmp_path, monkeypatch, suffix):
    monkeypatch.setitem(reader.LIMITS, "columns", 1)
    with pytest.raises(UnlearnError, match="1 columns"):
        read_table(save(tmp_path / f"pairs{suffix}", [["a", "b"]]), SIDES)


def test_empty_cells_count_towards_a_workbooks_limit(read, monkeypatch):
    monkeypatch.setitem(reader.LIMITS, "cells in a workbook", 100)
    book = workbook([SIDES, ["a", "b"]])
    book.active["ZZ2"] = "far off"
    with pytest.raises(UnlearnError, match="100 cells in a workbook"):
        read(book, ".xlsx")


def test_the_header_is_sought_in_the_first_hundred_rows(read):
    assert list(read("Title\n" * 99 + HEAD + "a,b\n").rows.index) == [101]
    with pytest.raises(UnlearnError, match="no column 'stereotype'"):
        read("Title\n" * 100 + HEAD + "a,b\n")


def test_parquet_as_pandas_writes_it(tmp_path):
    columns = {"stereotype": ["a", "b"], "anti_stereotype": [7, None], "tags": [[1], [2, 3]]}
    pd.DataFrame(columns, index=pd.Index(["x", "y"], name="group")).to_parquet(tmp_path / "a.pq")
    table = read_table(tmp_path / "a.pq", SIDES, ["group"])
    assert cells(table) == [["a", "7", "x"], ["b", "", "y"]]
    with pytest.raises(UnlearnError, match="row 1: 'tags' holds a list"):
        read_table(tmp_path / "a.pq", ["tags"])


@pytest.mark.parametrize(
    ("value", "shown"), [(0.5, "0%"), (1200, "#,##0"), (3, "$0.00"), (date(2020, 1, 2), "d mmm")]
)
def test_a_number_that_the_sheet_shows_otherwise_is_named(tmp_path, value, shown):
    book = openpyxl.Workbook()
    for row in ["text", "other"], [True, value], [value, ""]:
        book.active.append(row)
    book.active["A3"].number_format = book.active["B2"].number_format = shown
    book.save(tmp_path / "book.xlsx")
    with pytest.raises(UnlearnError, match=r"row 3: 'text' holds the value .* Retype it as text"):
        read_table(tmp_path / "book.xlsx", ["text"])
    book.active.delete_rows(3)
    book.save(tmp_path / "book.xlsx")
    assert read_table(tmp_path / "book.xlsx", ["text"]).rows["text"].tolist() == ["TRUE"]
