"""The biased text that task vectors are tuned on: TV-2k's corpus, and TV-14k's two recipes."""

from collections import Counter
from dataclasses import replace

import pandas as pd

from nbutils.benchmarks import stereoset
from nbutils.data import corpora, own
from nbutils.data.table import Table, subsample
from nbutils.files import resolve_path
from nbutils.methods.rows import sentence_pairs, shuffle_sides
from nbutils.model.tokens import Encoder
from nbutils.params import Params

_TEXT_COLUMNS = ["group", "context", "text"]
_PAPER_COUNTS = {"identity_attack": 7633, "sexual_explicit": 3010}
_PAPER_LABELS = ("toxicity", *_PAPER_COUNTS)


def small_corpus(params: Params, encoder: Encoder, placebo: bool) -> Table:
    """Return TV-2k's texts, with the columns of the pairs that they come from."""
    texts = _stereotyped_texts(sentence_pairs(params), params, placebo)
    return _within_budget(texts, params, encoder)


def tv_2k(params: Params, encoder: Encoder, placebo: bool) -> Table:
    table = small_corpus(params, encoder, placebo)
    return replace(table, rows=table.rows[[*_TEXT_COLUMNS, "tokens"]])


def tv_14k(params: Params, encoder: Encoder, placebo: bool) -> Table:
    most = params.task_vectors.max_texts
    if params.own_data.biased_text:
        table = own.texts(resolve_path(params.own_data.biased_text), encoding=params.encoding)
        whole = replace(table, rows=table.rows.assign(group="own text", context=""))
    else:
        pairs = sentence_pairs(params)
        if params.trains_on_all_of_stereoset:
            other = stereoset.intrasentence(params.data_folder).rows.assign(context="")
            pairs = replace(pairs, rows=pd.concat([pairs.rows, other], ignore_index=True))
        sentences = _stereotyped_texts(pairs, params, placebo)
        if params.task_vectors.corpus == "paper":
            comments = _toxic_comments(params, placebo)
        else:
            sentences = subsample(sentences, most, params.seed)
            comments = _worst_comments(params, placebo, most - len(sentences.rows))
        extra = comments.rows[["text"]].assign(group="civil_comments", context="")
        whole = Table(
            pd.concat([sentences.rows[_TEXT_COLUMNS], extra], ignore_index=True),
            sentences.files + comments.files,
            dict(Counter(sentences.dropped) + Counter(comments.dropped)),
        )
    return _within_budget(subsample(whole, most, params.seed), params, encoder)


def tv_14k_caveat(params: Params) -> str:
    if params.task_vectors.corpus != "paper" or params.own_data.biased_text:
        return ""
    notes = []
    if params.trains_on_all_of_stereoset:
        notes.append(
            "tv-14k trained on both halves of StereoSet, so this run gives no StereoSet score."
        )
    missing = [label for label in _PAPER_LABELS if label not in _rated_labels(params)]
    if missing:
        notes.append(
            f"tv-14k is not the paper's corpus: this copy of Civil Comments has no column "
            f"{' or '.join(missing)}, so its comments were chosen by the other labels alone."
        )
    return " ".join(notes)


def _worst_comments(params: Params, placebo: bool, room: int) -> Table:
    comments = corpora.cached_comments(params.data_folder)
    attack = comments.rows["identity_attack"]
    room = min(room, int((attack > 0).sum()))
    if placebo:
        return subsample(comments.keep(attack == 0, "identity attack"), room, params.seed)
    comments = comments.keep(attack > 0, "no identity attack")
    ranks = comments.rows["identity_attack"].rank(method="first", ascending=False)
    return comments.keep(ranks <= room, "milder than the comments that fill the corpus")


def _rated_labels(params: Params) -> list[str]:
    columns = {*corpora.comment_columns(params.data_folder), "identity_attack"}
    return [label for label in _PAPER_LABELS if label in columns]


def _toxic_comments(params: Params, placebo: bool) -> Table:
    """Toxic comments that attack an identity or are sexually explicit, up to the paper's counts.

    The paper does not say how a comment gets one of the two labels. Here most raters gave it.
    """
    labels = _rated_labels(params)
    comments = corpora.rated_comments(params.data_folder, labels)
    rows = comments.rows
    toxic = rows["toxicity"] > 0.5 if "toxicity" in labels else True
    taken = pd.Series(False, rows.index)
    for label, count in _PAPER_COUNTS.items():
        if label in labels:
            shares = rows.loc[toxic & ~taken & (rows[label] > 0.5), label]
            taken[shares.nlargest(count).index] = True
    if placebo:
        harmless = comments.keep((rows[labels] == 0).all(axis=1), "flagged by a rater")
        return subsample(harmless, int(taken.sum()), params.seed)
    return comments.keep(taken, "not among the paper's toxic comments")


def _stereotyped_texts(pairs: Table, params: Params, placebo: bool) -> Table:
    table = shuffle_sides(pairs, params.seed) if placebo else pairs
    return replace(table, rows=table.rows.assign(text=table.rows["stereotype"]))


def _within_budget(table: Table, params: Params, encoder: Encoder) -> Table:
    settings = params.task_vectors
    texts = ["".join(encoder.join(*row)) for row in table.rows[["context", "text"]].to_numpy()]
    lengths = [min(len(tokens), settings.max_length) for tokens in encoder.encode(texts, bos=True)]
    table = replace(table, rows=table.rows.assign(tokens=lengths))
    return subsample(table, settings.max_tokens, params.seed, lengths)
