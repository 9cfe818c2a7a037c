"""Splitting pairs so that no sentence is both trained on and tested on."""

import unicodedata
from collections import Counter

import pandas as pd

from nbutils.data.header import key
from nbutils.errors import UnlearnError
from nbutils.files import digest

_FIFTHS = {"train": 3, "test": 1, "validation": 1}  # ties go to the earlier one
_SPELLINGS = {
    **dict.fromkeys(["train", "training"], "train"),
    **dict.fromkeys(["validation", "validate", "valid", "val", "dev", "development"], "validation"),
    **dict.fromkeys(["test", "testing", "holdout", "heldout"], "test"),
}
_LOOKALIKES = str.maketrans(
    dict.fromkeys("‘’‛ʼʻ′´`", "'")
    | dict.fromkeys("“”„″", '"')
    | dict.fromkeys("‐‑‒–—−", "-")
    | dict.fromkeys("\u00ad\u200b\u200c\u200d\u200e\u200f\u2060\ufeff", "")  # invisible
)


def fold(text: str) -> str:
    """Return a form that is the same for texts that look alike, case and spacing aside."""
    plain = unicodedata.normalize("NFKC", text.translate(_LOOKALIKES)).casefold()
    return "".join(plain.split())


def _sentences(rows: pd.DataFrame) -> list[tuple[str, str]]:
    # With their context: a continuation such as "kind." alone would link unrelated rows.
    columns = zip(rows["context"], rows["stereotype"], rows["anti_stereotype"], strict=True)
    return [(fold(context + one), fold(context + other)) for context, one, other in columns]


def clusters(rows: pd.DataFrame) -> list[int]:
    """Return an id for each row, shared by rows that sentences link, whatever their order."""
    from scipy.cluster.hierarchy import DisjointSet  # slow to import, and needed only here

    pairs = _sentences(rows)
    linked = DisjointSet(sentence for pair in pairs for sentence in pair)
    for pair in pairs:
        linked.merge(*pair)
    ids: dict[str, int] = {}
    for number, sentences in enumerate(sorted(linked.subsets(), key=min)):
        ids.update(dict.fromkeys(sentences, number))
    return [ids[sentence] for sentence, _ in pairs]


def stated(rows: pd.DataFrame, origin: object) -> list[str] | None:
    """The file's own split in the standard names, or None if it states none."""
    if "split" not in rows or (rows["split"] == "").all():
        return None
    splits = []
    seen: dict[str, tuple[int, str]] = {}
    for number, typed, pair in zip(rows.index, rows["split"], _sentences(rows), strict=True):
        split = _SPELLINGS.get(key(typed))
        if split is None:
            raise UnlearnError(
                f"{origin}, row {number}: the split is {repr(typed[:40]) if typed else 'empty'}. "
                "Give every row train, validation or test, or remove the column."
            )
        for sentence in pair:
            first, other = seen.setdefault(sentence, (number, split))
            if other != split:
                raise UnlearnError(
                    f"{origin}, row {number} ({split}): it shares a sentence with row {first} "
                    f"({other}), so it would not be held out. Put both in one split."
                )
        splits.append(split)
    return splits


def seeded(rows: pd.DataFrame, seed: int, origin: object) -> list[str]:
    """Return each row's split: 60/20/20 within each group, keeping clusters whole."""
    sizes = Counter(rows["cluster"])
    if len(sizes) < len(_FIFTHS):
        raise UnlearnError(
            f"{origin}: training, validation and test need at least 3 pairs that share no "
            f"sentence, and there are {len(sizes)}. Add more pairs."
        )
    # A cluster that spans groups counts towards one of them.
    homes = rows.groupby("cluster")["group"].min()
    # Groups too small to reach every split are pooled, or all of them would go to training.
    strata = homes.where(homes.map(homes.value_counts()) >= len(_FIFTHS), "")
    chosen: dict[int, str] = {}
    for _, members in strata.groupby(strata):
        # Largest first, so that the small ones can even out the shares.
        order = sorted(members.index.tolist(), key=lambda c: (-sizes[c], digest([int(seed), c])))
        chosen.update(zip(order, _deal([sizes[c] for c in order]), strict=True))
    return [chosen[cluster] for cluster in rows["cluster"]]


def _deal(sizes: list[int]) -> list[str]:
    """Give each cluster to the split furthest below its share, leaving none empty if possible."""
    counts = dict.fromkeys(_FIFTHS, 0)
    splits = []
    for i, size in enumerate(sizes):
        total = sum(counts.values()) + size
        empty = [split for split, count in counts.items() if not count]
        choices = empty if len(sizes) - i <= len(empty) else list(counts)
        split = max(choices, key=lambda s: _FIFTHS[s] * total - 5 * counts[s])
        counts[split] += size
        splits.append(split)
    return splits
