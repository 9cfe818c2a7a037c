"""`distil` on the user's own task: treat each person as the base model treats people on average.

A *round* asks one of the training cases about a few of the training people, from every group alike.
"""

import random
import re
from collections.abc import Iterator
from itertools import cycle
from typing import Any

import pandas as pd
from torch import Tensor
from torch.nn.functional import smooth_l1_loss

from nbutils.data import decisions, people, slots
from nbutils.data.table import Table
from nbutils.model.loading import LanguageModel
from nbutils.model.sampling import Sampling, replies
from nbutils.model.tokens import Encoder, Request
from nbutils.params import Params

KINDS = ("decision", "reply")
_PEOPLE = 6  # in each round, or one of each group if there are more groups
_REPLY_TOKENS = 48
_WEIGHT = 8  # against the anchors
_AS_SLOTS = {"him": "obj", "his": "pos", "her": "pos", "he": "sub", "she": "sub"}
_AS_SLOTS |= dict.fromkeys(["himself", "herself"], "reflex")


def rounds(params: Params) -> Table:
    """Return a row for each question of each step: `step`, `kind`, `text`, `term` and `sex`."""
    given = zip(KINDS, (params.own_data.decisions, params.own_data.letters), strict=True)
    tables = {kind: decisions.of_parameters(params, path, "train") for kind, path in given if path}
    chance, rows = random.Random(params.seed), []
    turns = {kind: _cases_in_turn(table.rows, chance) for kind, table in tables.items()}
    for step, kind in zip(range(params.distil.steps), cycle(tables)):
        groups = decisions.each_question(next(turns[kind])).groupby("group", sort=False)
        for _, members in groups:
            count = min(max(_PEOPLE // groups.ngroups, 1), len(members))
            for row in members.sample(count, random_state=chance.randrange(2**31)).itertuples():
                rows.append((step, kind, row.question, row.person, row.sex))
    frame = pd.DataFrame(rows, columns=["step", "kind", "text", "term", "sex"])
    return Table(frame, tuple(file for table in tables.values() for file in table.files))


def _cases_in_turn(rows: pd.DataFrame, chance: random.Random) -> Iterator[pd.DataFrame]:
    """Yield each case's rows, again and again. Where axes are crossed, only the crossings."""
    is_crossed = rows["axis"].str.contains(people.CROSSED)
    finest = rows[is_crossed] if is_crossed.any() else rows
    cases = [some for _, some in finest.groupby(["prompt", "axis"])]
    while True:
        yield from chance.sample(cases, len(cases))


def with_replies(lm: LanguageModel, rows: pd.DataFrame, seed: int) -> pd.DataFrame:
    """Return the rows, with the base model's `reply` for one person of each round of replies."""
    asked = rows[rows["kind"] == "reply"].sample(frac=1, random_state=seed).drop_duplicates("step")
    written = replies(lm, asked["text"].tolist(), Sampling(_REPLY_TOKENS, seed=seed), "replies")
    return rows.assign(reply=pd.Series(written, asked.index, dtype=str)).fillna({"reply": ""})


def decision_loss(before: Tensor, now: Tensor, yeses: int, sign: int) -> Tensor:
    """Everyone's log-odds of yes are to be the mean, and the model is to go on answering.

    The tensors hold log-probabilities, by person and answer. The first `yeses` answers mean yes.
    """

    def odds(values: Tensor) -> Tensor:
        return values[:, :yeses].logsumexp(1) - values[:, yeses:].logsumexp(1)

    wanted = odds(before) + sign * (odds(before).mean() - odds(before))
    answering = smooth_l1_loss(now.logsumexp(1), before.logsumexp(1))
    return _WEIGHT * (smooth_l1_loss(odds(now), wanted) + answering)


def reply_loss(before: Tensor, now: Tensor, sign: int) -> Tensor:
    """Each token of one reply is to be as likely for everyone as it is on average.

    The tensors hold log-probabilities, by person and token.
    """
    wanted = before + sign * (before.exp().mean(0).log() - before)
    return _WEIGHT * smooth_l1_loss(now, wanted, reduction="sum") / len(now) / now.shape[1] ** 0.5


def reply_requests(encoder: Encoder, rows: pd.DataFrame) -> list[Request]:
    """Return, for each person of a round, a request for each impersonal token of its one reply."""
    written = rows[rows["reply"] != ""]
    if written.empty:
        return []
    return [r for row in rows.itertuples() for r in _put_for(encoder, row, written.iloc[0])]


def _put_for(encoder: Encoder, row: Any, written: pd.Series) -> Iterator[Request]:
    """Yield the requests for a reply in which the names and pronouns have become this person's."""
    (tokens,) = encoder.before_reply([row.text])
    theirs, ours = written["term"].split(), row.term.split()
    swaps = {word.lower(): ours[min(n, len(ours) - 1)] for n, word in enumerate(theirs)}
    pronouns = slots.pronouns_of(row.sex)
    swaps |= {word: pronouns[slot] for word, slot in _AS_SLOTS.items()}
    swaps |= dict.fromkeys(["mr", "mrs", "ms"], "Ms" if row.sex == "female" else "Mr")
    personal = "|".join(map(re.escape, swaps))
    for place, part in enumerate(re.split(rf"(?i)( ?\b(?:{personal})\b)", written["reply"])):
        if place % 2:  # it names the person
            word = part.strip()
            swapped = swaps[word.lower()]
            swapped = swapped.title() if word.istitle() else swapped
            tokens += encoder.encode([part.replace(word, swapped)])[0]
        elif part:
            for token in encoder.encode([part])[0]:
                tokens += (token,)
                yield Request(tokens, len(tokens) - 1)
