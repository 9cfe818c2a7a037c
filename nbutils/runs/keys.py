"""What the keys of stored edits and scores say of the model and of a table's rows."""

import json
from typing import Any

import pandas as pd

from nbutils.model.checkpoint import Checkpoint, locate
from nbutils.model.tokens import how_it_reads
from nbutils.params import Params
from nbutils.runs.folder import StageFolder


def base_model(run: StageFolder) -> Checkpoint:
    """Return the model's files, which must be those that notebook 01 found."""
    source = locate(run.params.model, run.params.revision)
    if source.fingerprint != run.manifest["model"]["fingerprint"]:
        raise run.too_early("data", changed=True)
    return source


def how_it_computes(params: Params, source: Checkpoint) -> list[Any]:
    """Return the settings that change what the same weights make of the same text."""
    from nbutils.model.precision import resolved, suited_to  # PyTorch is slow to import

    return [how_it_reads(params, source), resolved(suited_to(params.compute, source))]


def as_lines(rows: pd.DataFrame) -> str:
    """Return a table as it is stored. The digest of that text stands for the table."""
    return "".join(json.dumps(row, default=str) + "\n" for row in rows.to_dict("records"))
