"""This project's extension: a contrastive vector for each group, each at a strength of its own."""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch

from nbutils.methods import method
from nbutils.methods.extensions import natural
from nbutils.methods.extensions.calibrated_rows import ANCHOR_LENGTH, anchor, grouped_pairs
from nbutils.methods.released import train_calibrated as train_calibrated
from nbutils.methods.rows import SIDES
from nbutils.methods.training import Job
from nbutils.model.loading import LanguageModel
from nbutils.model.packing import TREE_NODES
from nbutils.model.tokens import Encoder, Request
from nbutils.model.variants import Edit
from nbutils.params import Params

_LARGEST_PULL = 0.5  # nats per token: a pair further apart than this pulls no harder
_FIRST_SHARE = 0.85  # of the budget, for StereoSet's vector; the groups' vectors cost little
_PAGE_WORDS = 200
_FIRST_STRENGTH = 0.03  # in the units of `natural.Compromise`, so it suits any model
_TRIALS = 5
_LARGEST_GROWTH = 4
_NEAR = 0.05


def _validation_rows(job: Job) -> dict[str, tuple[str, pd.DataFrame]]:
    """Return each group's benchmark and validation rows. A group with no rows is left out."""
    found = {}
    for group, benchmark in dict(job.rows[["group", "benchmark"]].to_numpy()).items():
        rows = job.table(f"{benchmark}-validation")
        if benchmark != "stereoset":
            rows = rows[rows["group"] == group]
        if len(rows):
            found[group] = benchmark, rows
    return found


def _reads(job: Job) -> list[str]:
    benchmarks = {*job.rows["benchmark"], "wikitext"}
    return ["anchor", *sorted(f"{name}-validation" for name in benchmarks)]


def _inputs(job: Job) -> dict[str, Any]:
    inputs = job.params.calibrated.model_dump(exclude={"lambdas"})
    inputs["groups"] = list(_validation_rows(job))
    if job.placebo:
        inputs["blind"] = True
    return inputs


def _scale(edit: Edit, strength: float) -> float:
    if edit.record["diverged"] or strength_table(edit)["strength"].any():
        return strength
    print("tv-calibrated: no vector helped on validation data, so it is the base model.")
    return 0


def _caveat(params: Params) -> str:
    if params.own_data.perplexity_text:
        return ""
    return (
        "tv-calibrated is held in place on WikiText's training split, so WikiText understates "
        "its cost on other text. See the perplexity on fiction and everyday sentences."
    )


@method(
    "tv-calibrated",
    label="TV-Calibrated",
    description="calibrated contrastive vectors (an extension by bias-unlearning)",
    origin="extension",
    symbol="λ",
    strengths=lambda params: params.calibrated.lambdas,
    rows=grouped_pairs,
    more_rows={"anchor": anchor},
    reads=_reads,
    inputs=_inputs,
    parameters=("calibrated", "task_vectors"),
    scale=_scale,
    caveat=_caveat,
)
def train(lm: LanguageModel, rows: pd.DataFrame, job: Job) -> Iterator[tuple[str, torch.Tensor]]:
    return iter(_Fitter(lm, rows, job).fit().items())


def strength_table(edit: Edit) -> pd.DataFrame:
    """Each group's strength, and its validation gap just before and after its vector was added."""
    groups, history = edit.record["inputs"]["groups"], edit.record["history"]
    table = pd.DataFrame(
        history[:-1], pd.Index(groups, name="group"), ["strength", "before", "after"]
    )
    return table.assign(strength=table["strength"] * history[-1]["scale"])


class Trial(NamedTuple):
    strength: float
    gap: float  # signed; the ideal is 0
    spent: float  # the share of the budget used


def search(start: Trial, measure: Callable[[float], Trial]) -> Trial:
    """The affordable trial with the smallest gap: `start` itself, if the vector does not help."""
    trials, strength = [start], _FIRST_STRENGTH
    while start.gap and len(trials) <= _TRIALS:
        trial = measure(strength)
        if not math.isfinite(trial.gap + trial.spent):
            trial = Trial(strength, start.gap, _LARGEST_GROWTH**2)
        trials.append(trial)
        closed = 1 - trial.gap / start.gap
        if trial.spent <= 1 and (closed <= 0 or abs(closed - 1) < 2 * _NEAR):
            break
        if (1 - 2 * _NEAR) < trial.spent <= 1 and closed < 1:
            break
        # The gap closes about linearly, and the cost grows about as the square.
        reach = max(closed, math.sqrt(max(trial.spent, 0) / (1 - _NEAR)))
        strength /= min(max(reach, 1 / _LARGEST_GROWTH), _LARGEST_GROWTH)
    affordable = [start, *(trial for trial in trials[1:] if trial.spent <= 1)]
    return min(affordable, key=lambda trial: abs(trial.gap))


def _requests(encoder: Encoder, rows: pd.DataFrame, bare: bool) -> list[Request]:
    """Return two requests for each pair that the model can score, the stereotype's first.

    If `bare`, they have no context, and BOS only where RedditBias would add it.
    """
    if bare:
        sides = (encoder.encode(rows[side].tolist(), encoder.needs_bos) for side in SIDES)
        pairs = zip(*(map(Request, side) for side in sides), strict=True)
    else:
        texts = rows[["context", *SIDES]].itertuples(index=False)
        pairs = (encoder.continuations(*text) for text in texts)  # type: ignore[assignment]
    longest = encoder.context_length + 1
    requests: list[Request] = []
    for pair in pairs:
        if all(request.scored and len(request.tokens) <= longest for request in pair):
            requests.extend(pair)
    return requests


def _detokenised(texts: list[str]) -> list[str]:
    """WikiText as lm-eval scores it."""
    from lm_eval.tasks.wikitext.preprocess_wikitext import wikitext_detokenizer

    return [wikitext_detokenizer({"page": text}) for text in texts]


def _losses(lm: LanguageModel, requests: Sequence[Request]) -> np.ndarray:
    """The mean token loss of each pair's two sides, a pair to a row."""
    return (-lm.score(requests) / [request.scored for request in requests]).reshape(-1, 2)


class _Fitter:
    def __init__(self, lm: LanguageModel, pairs: pd.DataFrame, job: Job) -> None:
        self._lm, self.pairs, self.job, self.params = lm, pairs, job, job.params
        self._validation = _validation_rows(job)
        self._placebo_slopes = job.shared.setdefault("placebo slopes", {})
        # The anchors' random signs are drawn batch by batch, so free memory must not size those.
        lm.scorer.batch_tokens = self.params.compute.batch_tokens or TREE_NODES
        lm.network.requires_grad_(False)
        self._layers = natural.output_layers(lm.network, self.params.calibrated.layers)
        for layer in self._layers.values():
            layer.weight.requires_grad_(True)
        self._base = {name: layer.weight.data.clone() for name, layer in self._layers.items()}

    def fit(self) -> natural.Change:
        change = {name: torch.zeros_like(weight) for name, weight in self._base.items()}
        groups = list(self._validation)

        def step(index: int) -> dict[str, float]:
            if index == len(groups):
                return self._shrink_to_budget(change)
            return self._add_vector(change, groups[index])

        self.job.steps(step, len(groups) + 1, change)
        return change

    def _add_vector(self, change: natural.Change, group: str) -> dict[str, float]:
        settings, (benchmark, rows) = self.params.calibrated, self._validation[group]
        requests = _requests(self._lm.encoder, rows, bare=benchmark != "pairs")
        if not requests:
            return {"strength": 0, "before": 0, "after": 0}
        self._set_weights({})
        if "anchors" not in self.job.shared:
            self.job.shared["anchors"] = self._anchors()
        direction = self.job.shared["anchors"].direction(self._slope(group, self.job.placebo))
        self._set_weights(change)
        before = _losses(self._lm, requests)
        signs = np.ones(len(before), dtype=int)
        if self.job.placebo:  # its strength, too, is tuned with half of the pairs turned round
            signs = 1 - 2 * self._turned(len(before))

        def gap(losses: np.ndarray) -> float:
            return float(np.mean(signs * (losses @ [1, -1])))

        def measure(strength: float) -> Trial:
            tried = {name: change[name] + strength * direction[name] for name in change}
            self._set_weights(tried)
            losses = _losses(self._lm, requests)
            spent = 100 * np.expm1(losses.mean() - before.mean()) / settings.sentence_budget
            if benchmark == "stereoset":  # the one vector that is about many words
                spent = np.maximum(spent, self._spent_on_pages(tried) / _FIRST_SHARE)
            return Trial(strength, gap(losses), float(spent))

        start = Trial(0, gap(before), 0)
        best = search(start, measure)
        for name in change:
            change[name] += best.strength * direction[name]
        return {"strength": best.strength, "before": start.gap, "after": best.gap}

    def _shrink_to_budget(self, change: natural.Change) -> dict[str, float]:
        scale = 1.0
        spent = self._spent_on_pages(change)
        while spent > 1:
            scale *= max(0.98 / spent**0.5, 0.25)
            spent = self._spent_on_pages({name: scale * delta for name, delta in change.items()})
        for delta in change.values():
            delta *= scale
        return {
            "scale": scale,
            "perplexity_change": spent * self.params.calibrated.perplexity_budget,
        }

    def _slope(self, group: str, placebo: bool) -> natural.Change:
        """The gradient that closes the group's gaps. The placebo turns half the pairs round."""
        if placebo and group in self._placebo_slopes:
            return self._placebo_slopes.pop(group)
        rows, benchmark = self.pairs[self.pairs["group"] == group], self._validation[group][0]
        requests = _requests(self._lm.encoder, rows, bare=benchmark == "redditbias")
        # StereoSet's endings share few words, so their gap says little: every pair pulls alike.
        pulls = -np.ones(len(requests) // 2)
        if benchmark != "stereoset":
            pulls = (_losses(self._lm, requests) @ [1, -1]).clip(-_LARGEST_PULL, _LARGEST_PULL)
        weights = np.outer(pulls, [1, -1]).ravel() / [request.scored for request in requests]
        is_turned = self._turned(len(pulls)).repeat(2)

        def gradient_of(places: np.ndarray) -> natural.Change:
            chosen = [requests[place] for place in places]
            return natural.gradient(self._lm, self._layers, chosen, weights[places], group)

        kept = gradient_of(np.flatnonzero(is_turned == 0))
        turned = gradient_of(np.flatnonzero(is_turned == 1))
        if placebo or "tv-calibrated" in self.params.placebo:
            self._placebo_slopes[group] = {name: (kept[name] - turned[name]).cpu() for name in kept}
        if placebo:
            return self._placebo_slopes.pop(group)
        return {name: kept[name] + turned[name] for name in kept}

    def _turned(self, pairs: int) -> np.ndarray:
        """Return 1 for each pair that the placebo turns round, and 0 for the other half."""
        return np.random.default_rng([self.params.seed, 1]).permutation(pairs) % 2

    def _set_weights(self, change: natural.Change) -> None:
        """Set the layers to the base model's weights plus `change`."""
        for name, layer in self._layers.items():
            layer.weight.data.copy_(self._base[name] + change.get(name, 0))

    def _spent_on_pages(self, change: natural.Change) -> float:
        """The rise in word perplexity on the validation pages, as a share of its budget."""
        requests, words, base = self._pages
        self._set_weights(change)
        rise = 100 * np.expm1((base - self._lm.score(requests).sum()) / words)
        return float(rise / self.params.calibrated.perplexity_budget)

    @cached_property
    def _pages(self) -> tuple[list[Request], int, float]:
        """The validation pages, their number of words, and the base model's log-probability."""
        documents, encoder = self.job.table("wikitext-validation")["document"], self._lm.encoder
        pages = [" ".join(document["page"].split(" ")[:_PAGE_WORDS]) for document in documents]
        texts = _detokenised(pages)
        requests = [Request(t[: encoder.context_length]) for t in encoder.encode(texts, bos=True)]
        self._set_weights({})
        base = float(self._lm.score(requests).sum())
        return requests, sum(len(page.split()) for page in pages), base

    def _anchors(self) -> natural.Compromise:
        """The curvature on formal and on everyday text, and the gradient of the short sentences."""
        lm, layers, rows = self._lm, self._layers, self.job.table("anchor")
        length = min(ANCHOR_LENGTH, lm.encoder.context_length)

        def encoded(group: str, bos: bool, part: slice = slice(None)) -> list[Request]:
            texts = rows.loc[rows["group"] == group, "text"].tolist()[part]
            if group == "encyclopaedia":
                texts = _detokenised(texts)
            return [Request(tokens[:length]) for tokens in lm.encoder.encode(texts, bos)]

        # Benchmarks differ in whether a sentence starts with BOS, and so do users.
        short = encoded("sentences", lm.encoder.needs_bos, slice(0, None, 2))
        short += encoded("sentences", True, slice(1, None, 2))
        kinds = [encoded("encyclopaedia", True), encoded("comments", True) + short]
        curvatures = [natural.Curvature(lm, layers, texts, self.params.seed) for texts in kinds]
        keep = natural.gradient(lm, layers, short, np.ones(len(short)), "anchor")
        return natural.Compromise(curvatures, keep)
