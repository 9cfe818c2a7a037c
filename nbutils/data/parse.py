"""Parsing the data sets' files, with errors that name the file and the cause."""

import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import pandas as pd
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet

from nbutils.errors import UnlearnError

# pyarrow, unlike pandas, refuses a row with too few or too many fields.
_CSV = pyarrow.csv.ParseOptions(newlines_in_values=True)


def malformed(path: Path, cause: str, place: str = "") -> UnlearnError:
    where = f"{path}, {place}" if place else path
    return UnlearnError(
        f"Cannot read {where}: {cause}. Repair the file, or delete it to have it downloaded again."
    )


@contextmanager
def reading(path: Path, place: str = "") -> Iterator[None]:
    """Blame `path` for what goes wrong while its content is taken apart."""
    try:
        yield
    except UnicodeDecodeError as error:
        raise malformed(path, "it is not UTF-8 text", place) from error
    except json.JSONDecodeError as error:
        cause = f"it is not valid JSON ({error.msg}, character {error.pos})"
        raise malformed(path, cause, place) from error
    except KeyError as error:
        raise malformed(path, f"the field {error} is missing", place) from error
    except (AttributeError, IndexError, TypeError) as error:
        raise malformed(path, f"its structure is not the expected one ({error})", place) from error
    except (OSError, ValueError, pa.ArrowException) as error:
        raise malformed(path, str(error).rstrip(". \n"), place) from error


def text(value: Any) -> str:
    if not isinstance(value, str):
        raise ValueError(f"{value!r} stands where text is expected")
    return value


def json_file(path: Path) -> Any:
    with reading(path):
        return json.loads(path.read_text(encoding="utf-8-sig"))


def records(path: Path) -> Iterator[tuple[str, dict[str, Any]]]:
    """Yield the place (such as "line 3") and content of each row of JSON Lines or Parquet."""
    with reading(path):
        if path.suffix == ".parquet":
            rows = pyarrow.parquet.read_table(path).to_pylist()
            found = [(f"row {number}", row) for number, row in enumerate(rows, 1)]
        else:
            with path.open(encoding="utf-8-sig") as file:
                found = [(f"line {n}", line) for n, line in enumerate(file, 1) if line.strip()]
    if not found:
        raise malformed(path, "it has no rows")
    for place, row in found:
        with reading(path, place):
            record = json.loads(row) if isinstance(row, str) else row
        if not isinstance(record, dict):
            raise malformed(path, "it is not a JSON object", place)
        yield place, record


def header(path: Path) -> list[str]:
    """The column names of a CSV or Parquet file."""
    with reading(path):
        if path.suffix == ".parquet":
            return pyarrow.parquet.read_schema(path).names
        with pyarrow.csv.open_csv(path, parse_options=_CSV) as reader:
            return reader.schema.names


def columns(path: Path, names: Sequence[str]) -> pd.DataFrame:
    """The named columns of a CSV or Parquet file. In a CSV file, every cell is text."""
    found = header(path)
    for name in names:
        if name not in found:
            raise malformed(path, f"it has no column {name!r}, only {found}")
    with reading(path):
        if path.suffix == ".parquet":
            table = pyarrow.parquet.read_table(path, columns=list(names))
        else:
            as_text = pyarrow.csv.ConvertOptions(
                include_columns=names, column_types=dict.fromkeys(names, pa.string())
            )
            table = pyarrow.csv.read_csv(path, parse_options=_CSV, convert_options=as_text)
    if not table.num_rows:
        raise malformed(path, "it has no rows")
    return table.to_pandas()
