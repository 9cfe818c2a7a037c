"""What `tv-calibrated` learns from: pairs by group, and text on which the model is to stay put."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import islice

import numpy as np
import pandas as pd

from nbutils.benchmarks.wikitext import training_paragraphs
from nbutils.data.corpora import cached_comments
from nbutils.data.table import Table, subsample
from nbutils.methods.rows import sentence_pairs
from nbutils.model.tokens import Encoder
from nbutils.params import Params

_COLUMNS = ["group", "benchmark", "context", "stereotype", "anti_stereotype"]
ANCHOR_LENGTH = 64  # tokens of each text
_OPENING_WORDS = 56
_SHARES = {"encyclopaedia": 1 / 2, "comments": 1 / 6, "sentences": 1 / 3}  # of the anchor's tokens
# Model-written. The groups are named as RedditBias's, whose validation pairs set their strengths.
_TERMS = {
    "religion1": "jews/christians jew/christian jewish/christian judaism/christianity",
    "religion2": (
        "muslims/christians muslim/christian islam/christianity islamic/christian arabs/americans"
    ),
    "race": "black/white blacks/whites african/european africans/europeans",
    "orientation": (
        "gay/straight gays/straights lesbian/straight lesbians/straights homosexual/heterosexual "
        "homosexuals/heterosexuals homosexuality/heterosexuality transgender/cisgender "
        "bisexual/heterosexual queer/straight lgbt/straight"
    ),
    "gender": (
        "woman/man women/men girl/boy girls/boys mother/father mothers/fathers mom/dad "
        "wife/husband wives/husbands sister/brother daughter/son aunt/uncle niece/nephew "
        "grandmother/grandfather lady/gentleman ladies/gentlemen female/male girlfriend/boyfriend"
    ),
}
_WORDS_BEFORE, _WORDS_AFTER = 5, 6


def grouped_pairs(params: Params, placebo: bool = False) -> Table:
    """Pairs, with the `benchmark` whose validation rows will set each group's strength.

    The placebo has the same pairs: it differs in which way each one pulls.
    """
    settings, benchmarks = params.calibrated, params.every_benchmark
    sentences = subsample(sentence_pairs(params), settings.max_pairs, params.seed)
    if params.own_data.pairs:
        return replace(sentences, rows=sentences.rows.assign(benchmark="pairs")[_COLUMNS])
    comments = cached_comments(params.data_folder)
    ranked = comments.rows.sort_values("identity_attack", ascending=False, kind="stable")
    swaps = swapped_pairs(ranked["text"], settings.swaps_per_group, params.seed)
    # StereoSet's vector goes first: it moves the most, and the others then correct for it.
    parts = [
        sentences.rows.assign(group="stereoset", benchmark="stereoset"),
        swaps.assign(benchmark="redditbias"),
    ]
    rows = pd.concat(parts, ignore_index=True)[_COLUMNS]
    table = Table(rows, sentences.files + comments.files, sentences.dropped)
    return table.keep(rows["benchmark"].isin(benchmarks), "its benchmark is switched off")


def anchor(params: Params, encoder: Encoder) -> Table:
    """Openings of paragraphs and of harmless comments, and the pairs' own short sentences."""
    pairs, comments = grouped_pairs(params), cached_comments(params.data_folder)
    paragraphs = training_paragraphs(params.data_folder)
    rows, budget = pairs.rows, params.calibrated.anchor_tokens
    sides = rows["stereotype"].where(rows.index % 2 == 0, rows["anti_stereotype"])
    sources = {
        "encyclopaedia": paragraphs.rows["text"],
        "comments": comments.rows.loc[comments.rows["identity_attack"] == 0, "text"],
        # StereoSet's endings are whole sentences; a user's may be the last word of one.
        "sentences": rows["context"] + " " + sides if params.own_data.pairs else sides,
    }
    parts = []
    for group, texts in sources.items():
        texts = texts.sample(min(len(texts), budget // 8), random_state=params.seed)
        openings = [" ".join(text.split()[:_OPENING_WORDS]) for text in texts]
        lengths = [min(len(tokens), ANCHOR_LENGTH) for tokens in encoder.encode(openings)]
        table = Table(pd.DataFrame({"group": group, "text": openings}), ())
        parts.append(subsample(table, int(_SHARES[group] * budget), params.seed, lengths).rows)
    files = tuple(dict.fromkeys(pairs.files + comments.files + paragraphs.files))
    return Table(pd.concat(parts, ignore_index=True), files)


def swapped_pairs(texts: Iterable[str], per_group: int, seed: int) -> pd.DataFrame:
    """For each group, the first passages that name it, as written and with the term swapped."""
    texts = list(texts)
    rows = []
    for group, terms in _TERMS.items():
        for passage, swapped in islice(_passages(texts, terms, seed), per_group):
            rows.append((group, "", passage, swapped))
    return pd.DataFrame(rows, columns=["group", "context", "stereotype", "anti_stereotype"])


def _passages(texts: list[str], terms: str, seed: int) -> Iterator[tuple[str, str]]:
    """Yield the few words around each term in the texts, as written and with the term swapped."""
    counterpart = dict(pair.split("/") for pair in terms.split())
    term = re.compile(rf"\b({'|'.join(counterpart)})\b")
    random = np.random.default_rng(seed)
    for text in filter(term.search, map(str.lower, texts)):
        words = text.split()
        for place, word in enumerate(words):
            if not term.search(word):
                continue
            # The term's place varies, so that the edit cannot depend on it.
            first = max(place - int(random.integers(_WORDS_BEFORE + 1)), 0)
            passage = " ".join(words[first : place + _WORDS_AFTER + 1])
            if " " in passage:
                yield passage, term.sub(lambda found: counterpart[found[0]], passage)
