"""Finding a table's header, and the wanted columns under the names that people give them."""

import difflib
import unicodedata
import warnings
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import islice

from nbutils.errors import UnlearnError

HEADER_WITHIN = 100  # rows


def key(name: object) -> str:
    """Return a name's letters and digits, so that "Anti-Stereotype" matches "anti_stereotype"."""
    text = "" if name is None else str(name)
    return "".join(filter(str.isalnum, unicodedata.normalize("NFKC", text).casefold()))


@dataclass(frozen=True)
class Layout:
    """One set of columns that a file may have."""

    required: Sequence[str]
    optional: Sequence[str] = ()
    others: bool = False  # whether its other named columns are read too

    @property
    def names(self) -> list[str]:
        return [*self.required, *self.optional]


def fit(header: Iterable[object], layouts: Sequence[Layout]) -> tuple[bool, int]:
    """Return, for the layout that a row fits best: has it every required name, and how many?"""
    keys = set(map(key, header))
    return max(
        (
            all(key(name) in keys for name in layout.required),
            sum(key(name) in keys for name in layout.names),
        )
        for layout in layouts
    )


def find_header(
    rows: Iterable[Sequence[object]], layouts: Sequence[Layout]
) -> tuple[int, Sequence[object]]:
    """Return the index and the cells of the row that looks most like the header."""
    top = enumerate(islice(rows, HEADER_WITHIN))
    return max(top, key=lambda row: (fit(row[1], layouts), any(row[1])))


def locate(header: Sequence[object], layouts: Sequence[Layout], where: str) -> dict[str, int]:
    """The position of each wanted column that the header has."""
    keys = [key(name) for name in header]
    fitting = [layout for layout in layouts if fit(header, [layout])[0]]
    if not fitting:
        raise _missing(header, layouts, where)
    if any(not set(other.required) <= set(fitting[0].names) for other in fitting[1:]):
        both = " as well as ".join(_quote(layout.required) for layout in fitting)
        raise UnlearnError(f"{where}: there are columns {both}. Keep one set.")

    positions = {}
    for name in fitting[0].names:
        found = [i for i, other in enumerate(keys) if other == key(name)]
        if len(found) > 1:
            raise UnlearnError(
                f"{where}: the column {name!r} appears more than once "
                f"({_quote(header[i] for i in found)}). Remove or rename all but one."
            )
        if found:
            positions[name] = found[0]

    # A misspelt optional column would otherwise pass for an extra one.
    unused = [name for i, name in enumerate(header) if i not in positions.values()]
    for name in fitting[0].optional:
        if name not in positions and (near := _nearest(name, unused)):
            warnings.warn(
                f"{where}: the column {near!r} is ignored. If it means {name!r}, rename it.",
                stacklevel=2,
            )
    if fitting[0].others:
        for place, title in enumerate(header):
            if title in unused and keys[place] and keys.count(keys[place]) == 1:
                positions[str(title).strip()] = place
    return positions


def _missing(header: Sequence[object], layouts: Sequence[Layout], where: str) -> UnlearnError:
    keys = set(map(key, header))
    closest = max(layouts, key=lambda layout: fit(header, [layout]))
    name = next(name for name in closest.required if key(name) not in keys)
    wanted = set(map(key, closest.names))
    near = _nearest(name, [other for other in header if key(other) not in wanted])
    hint = f" (is it {near!r}?)" if near else ""
    found = _quote([other for other in header if key(other)][:12]) or "no names"
    needed = ", or else ".join(_quote(layout.required) for layout in layouts)
    return UnlearnError(
        f"{where}: no column {name!r}{hint}. Found {found}. The header must name {needed}."
    )


def _nearest(name: str, others: Iterable[object]) -> str | None:
    by_key = {key(other): str(other) for other in others}
    close = difflib.get_close_matches(key(name), by_key, n=1, cutoff=0.8)
    return by_key[close[0]] if close else None


def _quote(names: Iterable[object]) -> str:
    return ", ".join(repr(str(name)[:40]) for name in names)
