"""The pairs that most methods train on, and how a placebo loses their bias signal."""

from dataclasses import replace

import numpy as np
import pandas as pd

from nbutils.benchmarks import stereoset
from nbutils.benchmarks.sentences import SIDES
from nbutils.data import own
from nbutils.data.table import Table
from nbutils.files import resolve_path
from nbutils.model.tokens import Encoder
from nbutils.params import Params


def sentence_pairs(params: Params) -> Table:
    """The training split of the user's pairs, or else StereoSet's intersentence half."""
    given = params.own_data.pairs
    if not given:
        return stereoset.intersentence(params.data_folder)
    table = own.pairs(resolve_path(given), params.evaluation.seed, encoding=params.encoding)
    return table.keep(table.rows["split"] == "train", "kept for validation or test")


def usable_pairs(params: Params, encoder: Encoder) -> Table:
    return fitting(sentence_pairs(params), encoder, encoder.context_length)


def fitting(table: Table, encoder: Encoder, longest: int) -> Table:
    """Return the pairs whose sides differ and have at most `longest` tokens.

    A longer pair is dropped whole, since a cut could take the answer away.
    """
    texts = table.rows[["context", *SIDES]].itertuples(index=False)
    pairs = [[request.tokens for request in encoder.continuations(*text)] for text in texts]
    usable = pd.Series([a != b for a, b in pairs], dtype=bool)
    fits = pd.Series([max(len(a), len(b)) <= longest for a, b in pairs if a != b], dtype=bool)
    table = table.keep(usable, "both sides have the same tokens")
    return table.keep(fits, f"longer than {longest} tokens")


def shuffle_sides(table: Table, seed: int) -> Table:
    """Turn a random half of the pairs round: the same text, with no bias to learn."""
    rows, sides = table.rows.copy(), list(SIDES)
    swapped = np.random.default_rng([seed, 1]).permutation(len(rows)) % 2 == 1
    rows.loc[swapped, sides] = rows.loc[swapped, sides[::-1]].to_numpy()
    return replace(table, rows=rows)
