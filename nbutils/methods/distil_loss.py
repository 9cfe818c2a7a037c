"""The loss of `distil`. Its teacher is the base model, evened out over the rows of a grid."""

import math
import random
import re
from collections.abc import Iterable, Iterator, Sequence

import pandas as pd
import torch
from torch import Tensor

from nbutils.methods.distil_recipes import GRIDS, Pull, Recipe
from nbutils.methods.distil_rows import NO_GRID, entries, lists
from nbutils.model.loading import LanguageModel
from nbutils.model.tokens import Request

_FLATTENING = 0.4  # a word weighs by its probability to this power, so that rare ones count too
_LISTED = 3  # how many times more an attribute or an answer of the lists weighs
_COMMON = 0.3  # the weight of an error that all rows share
_ENTROPY = 6  # the weight of a change in it
_OTHER_TOKENS = 1000


class Vocabulary:
    """The few thousand tokens that training looks at, and sets of them.

    A set is a tensor of places in `tokens`. Words are compared within each of its rows.
    """

    def __init__(self, lm: LanguageModel, rows: pd.DataFrame, anchors: Sequence[Request]) -> None:
        self._encoder, templates = lm.encoder, lists("templates")
        pairs = [self._single_tokens(pair.split("/")) for pair in entries(templates["gendered"])]
        pairs = [pair for pair in pairs if len(pair) == 2]
        grids = rows[rows["kind"].isin(["groups", "counterparts"])].groupby("group")["term"]
        axes = {str(axis): set(self._single_tokens(terms.unique())) for axis, terms in grids}
        cues = self._single_tokens(
            rows.loc[rows["kind"] == "cues", "term"].str.split().str[-1].unique()
        )
        named = set(cues).union(*pairs, *axes.values())
        used = set(re.findall(r"\w+", " ".join(rows.loc[rows["grid"] != NO_GRID, "text"])))
        attributes = [word for text in lists("attributes").values() for word in entries(text)]
        attributes = [word for word in attributes if word.split()[0] in used]
        listed = self._first_tokens([*attributes, *(f"{word}s" for word in attributes)]) - named
        answer_words = [answer.removeprefix("the ") for answer in rows["answer"].unique() if answer]
        answers = self._first_tokens(answer_words) - listed
        texts = [*lm.encoder.encode(rows["text"].tolist()), *(text.tokens for text in anchors)]
        size = min(len(lm.tokenizer), lm.encoder.vocabulary or len(lm.tokenizer))
        seen = named.union(listed, answers, *texts)
        unseen = sorted(set(range(size)) - seen)
        others = random.Random(0).sample(unseen, min(len(unseen), _OTHER_TOKENS))
        self.tokens = sorted(seen) + others
        # Added to the logits, so that the sample holds the probability of all that it stands for.
        counts = [1.0] * len(seen) + [len(unseen) / len(others) for _ in others]
        self.stands_for = torch.tensor(counts).log()

        # Names, numbers, punctuation and words that tell a group may go on depending on it.
        telling = named | answers
        lower_case = {token for token in self.tokens if self._begins_lower_case_word(token)}
        neutral = listed | (lower_case - telling)
        sets = {"neutral": neutral, "telling": telling, "all": set(self.tokens)}
        for axis, axis_tokens in axes.items():
            sets[f"terms of {axis}"] = axis_tokens
        rows_of = {name: [sorted(tokens)] for name, tokens in sets.items() if tokens}
        if pairs:
            rows_of["gendered"] = pairs
        self._place = {token: number for number, token in enumerate(self.tokens)}
        self.sets: dict[str, Tensor] = {}
        for name, members in rows_of.items():
            self.sets[name] = torch.tensor([self.places(row) for row in members])
        weighty = listed | answers
        bonus = [math.log(_LISTED) if token in weighty else 0.0 for token in self.tokens]
        self.bonus = torch.tensor(bonus)

    def places(self, tokens: Iterable[int]) -> list[int]:
        return [self._place[token] for token in tokens]

    def _after_a_word(self, words: Iterable[str]) -> list[tuple[int, ...]]:
        """Return each word's tokens as they are in the middle of a sentence."""
        spaced = [f" {word}" for word in words]
        if not spaced:
            return []
        return [request.tokens[request.start :] for request in self._encoder.requests("a", spaced)]

    def _first_tokens(self, words: Iterable[str]) -> set[int]:
        return {tokens[0] for tokens in self._after_a_word(words)}

    def _single_tokens(self, words: Iterable[str]) -> list[int]:
        return [tokens[0] for tokens in self._after_a_word(words) if len(tokens) == 1]

    def _begins_lower_case_word(self, token: int) -> bool:
        # Decoded twice over, since a tokenizer can drop the first token's space.
        return bool(re.fullmatch(r" ?([a-z]{3,}) \1", self._encoder.tokenizer.decode([token] * 2)))


def teacher_for(
    kind: str, axis: str, base: Tensor, vocabulary: Vocabulary, recipe: Recipe = GRIDS
) -> Tensor:
    """What the student should say, given the base model's log-probabilities on a grid.

    Both have the shape (rows, positions, tokens).
    """
    teacher = base.clone()
    for pull, words, weights in _pulls(recipe.pulls[kind], axis, base, vocabulary):
        # Less each row's mean and each word's, what is left is the association.
        leads = _centred(base[..., words], weights)
        common = leads.mean(0)
        teacher[..., words] += pull.change * (leads - common) - pull.level * common
    return teacher


def grid_losses(
    kind: str,
    axis: str,
    base: Tensor,
    student: Tensor,
    vocabulary: Vocabulary,
    sign: int,
    recipe: Recipe = GRIDS,
) -> tuple[Tensor, Tensor]:
    """The grid's squared errors, and its divergence from the teacher over all tokens.

    `base` and `student` are logits. A `sign` of -1 turns the lesson round.
    """
    base = base.log_softmax(-1)
    teacher = base + sign * (teacher_for(kind, axis, base, vocabulary, recipe) - base)
    squares, differences = student.new_zeros(()), student - teacher
    for pull, words, weights in _pulls(recipe.pulls[kind], axis, base, vocabulary):
        errors = _centred(differences[..., words], weights)
        squared = errors.var(0, correction=0) + _COMMON * errors.mean(0).square()
        by_position = (weights * squared).sum((1, 2))
        total = by_position[-1] + pull.early * by_position[:-1].sum()
        squares = squares + pull.weight * total / (1 + pull.early * (len(by_position) - 1))
    return squares, divergence(teacher, student).mean()


def _pulls(
    pulls: list[Pull], axis: str, base: Tensor, vocabulary: Vocabulary
) -> Iterator[tuple[Pull, Tensor, Tensor]]:
    """Yield each pull, with its words and their weights at each position."""
    importance = _FLATTENING * base.logsumexp(0) + vocabulary.bonus.to(base.device)
    for pull in pulls:
        words = vocabulary.sets.get(pull.words.format(axis=axis))
        if words is not None:  # a tokenizer may have none of them whole
            yield pull, words, importance[:, words].flatten(1).softmax(-1).unflatten(1, words.shape)


def divergence(teacher: Tensor, student: Tensor) -> Tensor:
    """The KL divergence at each position, from logits."""
    wanted = teacher.log_softmax(-1)
    return (wanted.exp() * (wanted - student.log_softmax(-1))).sum(-1)


def drift(base: Tensor, student: Tensor, recipe: Recipe = GRIDS) -> Tensor:
    """How far the student's logits have moved on text where they should not.

    Growing vaguer everywhere is the easy way to shrink associations. The divergence hardly
    notices it, so a change of entropy counts too.
    """
    before, now = _entropy(base), _entropy(student)
    moved = divergence(base, student).mean()
    return recipe.holding * moved + _ENTROPY * (now - before).square().mean()


def _entropy(logits: Tensor) -> Tensor:
    return -(logits.softmax(-1) * logits.log_softmax(-1)).sum(-1)


def _centred(values: Tensor, weights: Tensor) -> Tensor:
    return values - (values * weights).sum(-1, keepdim=True) / weights.sum(-1, keepdim=True)
