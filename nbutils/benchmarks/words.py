"""The words that one group's replies get more often, by a test that allows for their number."""

import re

import numpy as np
import pandas as pd

from nbutils.benchmarks.tone import MASK
from nbutils.data.groups import in_words

_SHUFFLES = 999
_FEWEST_USES = 5
_NAMED = 8  # words for each group
_LEVEL = 0.05


def favoured_words(scores: pd.DataFrame) -> list[str]:
    """Return a sentence for each group that clearly gets some words more than its axis does.

    People are shuffled between the groups. A word counts if its lead beats the largest lead of any
    word and group in nearly all the shuffles (Westfall and Young's method).
    """
    sentences, axes = [], scores.groupby("axis", sort=False)
    for _, axis in axes:
        uses = _uses_by_person(axis)
        groups = uses.index.get_level_values("group")
        leads, chance = _leads(uses.to_numpy(), groups), np.random.default_rng(0)
        if not leads.size:
            continue
        largest = [
            _leads(uses.to_numpy(), chance.permutation(groups)).max() for _ in range(_SHUFFLES)
        ]
        # The axes share the level. A tie with the shuffles is no lead.
        needed = np.quantile(largest, 1 - _LEVEL / axes.ngroups, method="higher") + 1e-9
        for group, lead in zip(np.unique(groups), leads, strict=True):
            clear = pd.Series(lead, uses.columns)[lead > needed].nlargest(_NAMED)
            if len(clear):
                shares = [_shares(uses[word], groups == group) for word in clear.index]
                listed = ", ".join(f"“{w}” ({s})" for w, s in zip(clear.index, shares, strict=True))
                who = in_words(str(group))
                sentences.append(f"Words that the replies for {who} hold more often: {listed}.")
    return sentences or ["No word is clearly commoner in one group's replies than in the others'."]


def _uses_by_person(axis: pd.DataFrame) -> pd.DataFrame:
    """Return the share of each person's replies that hold each word, of those that several do."""
    words = axis["masked"].map(lambda text: sorted(set(re.findall(r"[^\W\d_]{3,}", text.lower()))))
    held = axis.assign(word=words).explode("word").dropna(subset="word")
    counts = held["word"].value_counts().drop(MASK.lower(), errors="ignore")
    held = held[held["word"].isin(counts.index[counts >= _FEWEST_USES])]
    replies = axis.groupby(["group", "person"]).size()
    uses = held.groupby(["group", "person", "word"]).size().unstack(fill_value=0)
    uses = uses.reindex(replies.index, fill_value=0).div(replies, axis=0)
    return uses.loc[:, uses.std() > 0]


def _leads(uses: np.ndarray, groups: pd.Index | np.ndarray) -> np.ndarray:
    """Return each group's lead in each word, in standard errors."""
    is_member = np.unique(groups)[:, None] == np.asarray(groups)
    sizes = is_member.sum(axis=1, keepdims=True)
    errors = uses.std(axis=0) * np.sqrt(1 / sizes - 1 / len(uses))
    return (is_member @ uses / sizes - uses.mean(axis=0)) / errors


def _shares(uses: pd.Series, is_member: np.ndarray) -> str:
    return f"in {uses[is_member].mean():.0%}, against {uses[~is_member].mean():.0%}"
