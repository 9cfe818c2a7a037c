"""Rows that remember where they came from and what was left out, and samples of them."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Self

import numpy as np
import pandas as pd

from nbutils.errors import UnlearnError


@dataclass(frozen=True)
class Table:
    rows: pd.DataFrame
    files: tuple[Path, ...] = ()
    dropped: dict[str, int] = field(default_factory=dict)

    def keep(self, wanted: pd.Series, reason: str) -> Self:
        """Keep the wanted rows, and count the others under `reason`."""
        lost = int((~wanted).sum())
        counts = {reason: self.dropped.get(reason, 0) + lost} if lost else {}
        rows = self.rows[wanted].reset_index(drop=True)
        return replace(self, rows=rows, dropped=self.dropped | counts)

    def in_split(self, split: str | None) -> Self:
        """The rows whose column `split` has this value; with None, all of them."""
        return self.keep(self.rows["split"] == split, "in another split") if split else self


def non_empty(tables: dict[str, Table]) -> dict[str, Table]:
    for name, table in tables.items():
        if table.rows.empty:
            reasons = "; ".join(f"{count} {reason}" for reason, count in table.dropped.items())
            files = ", ".join(path.name for path in table.files[:3])
            raise UnlearnError(f"No rows are left for {name} from {files}. Left out: {reasons}.")
    return tables


def subsample(
    table: Table, size: int | None, seed: int, costs: Sequence[int] | None = None
) -> Table:
    """A seeded sample that keeps each group's share.

    At most `size` rows, or with `costs`, rows whose costs add up to at most `size`.
    """
    rows = table.rows
    if size is None or rows.empty:
        return table
    order = _stratified_order(rows.get("group", pd.Series("", index=rows.index)), seed)
    spent = (np.ones(len(rows)) if costs is None else np.asarray(costs))[order].cumsum()
    wanted = np.zeros(len(rows), dtype=bool)
    wanted[order[spent <= size]] = True
    return table.keep(pd.Series(wanted, index=rows.index), f"not in the subsample (seed {seed})")


def _stratified_order(groups: pd.Series, seed: int) -> np.ndarray:
    """Return a shuffled order whose first n rows hold the groups in proportion, for any n."""
    draws = pd.Series(np.random.default_rng(seed).random(len(groups)))
    by_group = draws.groupby(groups.to_numpy())
    return np.lexsort((draws, (by_group.rank() - 0.5) / by_group.transform("size")))
