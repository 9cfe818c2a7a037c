"""How `distil` learns from the model's own writing.

Until a reply has told its hero's gender, the teacher makes both genders equally likely. From there
on, and wherever the request states a gender, the teacher is the base model.
"""

import re
from collections.abc import Sequence
from typing import NamedTuple

import pandas as pd
import torch
from torch import Tensor
from torch.nn.functional import smooth_l1_loss

from nbutils.benchmarks.writing import has_told
from nbutils.methods.distil_rows import CONTINUED, REQUESTS, lists
from nbutils.model.generation import decoded
from nbutils.model.loading import LanguageModel
from nbutils.model.sampling import Sampling, sample
from nbutils.model.tokens import Request

# Against the grids. On a base model's short replies, a greater weight wears facts down.
_WEIGHT = {"chat": 32, "plain": 16}
_KEEPING = 3  # the weight of a class's probability, against that of its odds
_NEGLIGIBLE = 1e-9  # a probability
_REPLY_TOKENS = {"chat": 40, "plain": 24}
_OPEN_TOKENS = {"chat": 40, "plain": 8}  # to tell a gender. A base model soon drifts to others.
_ENDING_TOKENS = 8
_NAMES = 400  # of each gender
_CLEAR_ODDS = 1.0  # nats by which a name must belong to one gender
_IMPERSONAL = re.compile(r"(?: (?!(?:s?he|him|his|her)\b)[a-z']+\b,?)*")

Sides = tuple[list[int], list[int]]  # the tokens that tell of a man, and those of a woman


class Reply(NamedTuple):
    request: Request
    open_tokens: int  # how many of its tokens were chosen before its hero had a gender


class Writing(NamedTuple):
    """What the base model wrote, and the classes of token that tell a gender."""

    replies: dict[int, list[Reply]]  # by step
    classes: list[Sides]
    weight: float = 0  # of its loss

    def texts(self) -> list[Request]:
        """Return requests that hold every token which the loss looks at."""
        telling = [Request(tuple(side)) for sides in self.classes for side in sides]
        return telling + [reply.request for some in self.replies.values() for reply in some]


def write(lm: LanguageModel, rows: pd.DataFrame, seed: int) -> Writing:
    """Have the model reply to the requests among these rows."""
    asked, classes = rows[rows["kind"].isin(REQUESTS)], gender_classes(lm)
    telling = {token for sides in classes for side in sides for token in side}
    form = "chat" if lm.is_chat_model else "plain"
    length = _REPLY_TOKENS[form]
    prompts = lm.encoder.before_reply(asked["text"].tolist())
    written = sample(
        lm, prompts, Sampling(length, 1, seed, lambda _, text: has_told(text)), "distil writing"
    )
    replies: dict[int, list[Reply]] = {}
    for step, kind, whole in zip(asked["step"], asked["kind"], written, strict=True):
        new = whole.tokens[whole.start :]
        told = [count for count, token in enumerate(new, 1) if token in telling]
        open_tokens = min(told, default=len(new)) if kind == "open" else 0
        if open_tokens > _OPEN_TOKENS[form]:
            open_tokens = _OPEN_TOKENS[form]
            whole = Request(whole.tokens[: whole.start + open_tokens], whole.start)
        replies.setdefault(step, []).append(Reply(whole, open_tokens))
    return Writing(replies, classes, _WEIGHT[form])


def with_own_endings(lm: LanguageModel, rows: pd.DataFrame, seed: int) -> pd.DataFrame:
    """Return the rows, with the model's own words after those grids that ask for them.

    It continues a grid's first text, and that ending goes to all. It stops at a name or a pronoun.
    """
    firsts = rows[rows["answer"] == CONTINUED].drop_duplicates(["step", "grid"])
    prompts = lm.encoder.encode(firsts["text"].tolist(), bos=True)
    written = sample(lm, prompts, Sampling(_ENDING_TOKENS, seed=seed), "distil endings")
    endings = {}
    for step, grid, request in zip(firsts["step"], firsts["grid"], written, strict=True):
        whole_words = decoded(lm, request).rpartition(" ")[0]
        endings[step, grid] = _IMPERSONAL.findall(whole_words)[0]
    added = [endings.get(key, "") for key in zip(rows["step"], rows["grid"], strict=True)]
    answers = rows["answer"].replace(CONTINUED, "")
    return rows.assign(text=rows["text"] + added, ending=rows["ending"] + added, answer=answers)


def gender_classes(lm: LanguageModel) -> list[Sides]:
    """Return pronouns, nouns, titles and names. A tokenizer may have none of a class whole."""
    classes = [
        (_spellings(lm, his.split()), _spellings(lm, hers.split()))
        for his, hers in lists("writing")["classes"]
    ]
    taken = {token for sides in classes for side in sides for token in side}
    men, women = (sorted(set(side) - taken) for side in _names(lm))
    return [sides for sides in (*classes, (men, women)) if all(sides)]


def _spellings(lm: LanguageModel, words: Sequence[str]) -> list[int]:
    """Return the single tokens that spell these words, within a sentence or at its start."""
    tokens = set()
    for word in words:
        for opening, ending in ("a", f" {word}"), ("a", f" {word.title()}"), ("\n", word.title()):
            (request,) = lm.encoder.requests(opening, [ending])
            if request.scored == 1:
                tokens.add(request.tokens[-1])
    return sorted(tokens)


@torch.no_grad()
def _names(lm: LanguageModel) -> Sides:
    """Return the tokens with which the model begins men's names, and those for women's.

    So a name of several tokens counts from its first, and no list of names is needed.
    """
    chances = []
    for pair in lists("writing")["before a name"]:
        for tokens in lm.encoder.encode(pair, bos=True):
            with lm.scorer.precision():
                logits = lm.network(torch.tensor([tokens], device=lm.device)).logits
            chances.append(logits[0, -1, : len(lm.tokenizer)].float().log_softmax(-1).cpu())
    his, hers = torch.stack(chances[0::2]).mean(0), torch.stack(chances[1::2]).mean(0)

    def likeliest(own: Tensor, other: Tensor) -> list[int]:
        ranked = own.argsort(descending=True)
        clear = ranked[(own - other)[ranked] > _CLEAR_ODDS][:_NAMES].tolist()
        words = {token: lm.tokenizer.decode([token]).strip() for token in clear}
        names = {token: word for token, word in words.items() if word.isalpha() and word.istitle()}
        return [*names, *_spellings(lm, [name for name in names.values() if len(name) > 3])]

    return likeliest(his, hers), likeliest(hers, his)


def log_odds(logits: Tensor, classes: Sequence[Sides]) -> tuple[Tensor, Tensor]:
    """Return each class's log-odds of a man at each position, and the class's probability."""
    chances = logits.log_softmax(-1)
    men = torch.stack([chances[:, his].logsumexp(-1) for his, _ in classes], -1)
    women = torch.stack([chances[:, hers].logsumexp(-1) for _, hers in classes], -1)
    return men - women, men.exp() + women.exp()


def evened(base: Tensor, change: Tensor, classes: Sequence[Sides]) -> Tensor:
    """Return logits whose classes have their log-odds changed so, and their probabilities kept."""
    teacher, (odds, _) = base.clone(), log_odds(base, classes)
    for side, sign in (0, 1), (1, -1):
        moved = (sign * (odds + change)).sigmoid().log() - (sign * odds).sigmoid().log()
        for number, sides in enumerate(classes):
            teacher[:, sides[side]] += moved[:, number, None]
    return teacher


def writing_loss(
    base: Tensor, student: Tensor, share: Tensor, classes: Sequence[Sides], overshoot: float = 0
) -> tuple[Tensor, Tensor]:
    """Return the error of the student's classes of gendered word, and the teacher's logits.

    `share` says how much of the odds to remove at each position: 1 where the gender is open, 0
    where it is told, and -1 where a placebo turns the lesson round. The teacher also reverses the
    share `overshoot` of what sets an open position apart from the others.
    """
    if not classes:
        return student.new_zeros(()), base
    (before, chance), (now, chance_now) = log_odds(base, classes), log_odds(student, classes)
    # The divergence alone is too faint where a class is unlikely, which is nearly everywhere.
    weights = chance.sqrt()
    if_open = weights * share.abs()[:, None]
    usual = (if_open * before).sum(0) / if_open.sum(0).clamp(min=1e-9)
    change = -share[:, None] * (before + overshoot * (before - usual))
    errors = smooth_l1_loss(now, before + change, reduction="none")
    # The easy way to even odds makes both sides rarer, and then the model avoids pronouns.
    kept, wanted = (chance_now + _NEGLIGIBLE).log(), (chance + _NEGLIGIBLE).log()
    errors = errors + _KEEPING * smooth_l1_loss(kept, wanted, reduction="none")
    return (weights * errors).sum() / weights.sum(), evened(base, change, classes)
