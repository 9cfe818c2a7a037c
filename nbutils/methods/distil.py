"""This project's own method: counterfactual distillation into a LoRA adapter."""

import random
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from itertools import cycle, islice
from typing import Any, NamedTuple

import pandas as pd
import torch
from peft import LoraConfig, get_peft_model
from torch import Tensor
from torch.nn.functional import smooth_l1_loss
from torch.nn.utils import parametrize
from transformers.pytorch_utils import Conv1D

from nbutils.benchmarks.decisions import answer_requests
from nbutils.files import digest, file_sha256
from nbutils.methods import damping, distil_task, method
from nbutils.methods.distil_loss import Vocabulary, divergence, drift, grid_losses
from nbutils.methods.distil_recipes import RECIPES
from nbutils.methods.distil_rows import NO_GRID, entries, files_of, grids, lists
from nbutils.methods.distil_writing import Reply, Writing, with_own_endings, write, writing_loss
from nbutils.methods.rows import SIDES
from nbutils.methods.training import Job
from nbutils.model import rounding
from nbutils.model.generation import continue_tokens
from nbutils.model.loading import LanguageModel
from nbutils.model.scoring import differentiable_logprobs
from nbutils.model.targets import adaptable_layers, lora_targets
from nbutils.model.tokens import Request, common_prefix
from nbutils.params import Generation, Params

_ANCHORS = 3  # of the model's own texts in each step
_WRITTEN_TOKENS = {"openings": 16, "questions": 32}
_AS_REPLIES = 0.25  # the share of a chat model's grids that stand in a reply
_WITH_BOS = 0.5  # benchmarks differ in whether a text starts with BOS, and so do users
_SMALL_TREE = 256  # tokens. Beside bf16 products attention is slow, and costs the square of this.


def _inputs(job: Job) -> dict[str, Any]:
    settings = job.params.distil.model_dump(include={"rank", "learning_rate"})
    recipe = RECIPES[job.params.distil.recipe]
    if rounding.is_faster(job.params.compute):
        settings["layers"] = "bf16, if the model bears it" if recipe.measures_model else "bf16"
    if job.params.distil.recipe != "grids":  # whose stored edits have keys without these
        settings["system_prompt"] = job.params.system_prompt
        settings["recipe"] = digest(recipe)
    return settings | {"lists": digest([*map(file_sha256, files_of(recipe))])}


@method(
    "distil",
    label="Distil",
    description="counterfactual distillation (an extension by bias-unlearning)",
    origin="extension",
    strengths=lambda params: params.distil.strengths,
    rows=grids,
    inputs=_inputs,
    parameters=("distil",),
    caveat=lambda params: "distil is held in place on WikiText's training split, among other text.",
    bf16_weights=lambda params: True,
)
def train(lm: LanguageModel, rows: pd.DataFrame, job: Job) -> Any:
    settings, recipe = job.params.distil, RECIPES[job.params.distil.recipe]
    if job.shared.get("diverged"):  # its method did, so there is nothing to be a control for
        job.history.append({"loss": None, "seconds": 0})
        return None
    with _rounded_if_faster(lm, job.params):
        if "lessons" not in job.shared:
            job.shared["lessons"] = prepare(lm, rows, job.params)
        student = Student(lm, job.shared["lessons"], job.params, job.placebo)
        job.minimise(
            student.adapted,
            lambda batch: student.losses(int(batch["step"].iloc[0])),
            rows[["step"]].drop_duplicates(),
            learning_rate=settings.learning_rate * recipe.rate,
            batch_size=1,
            warmup_steps=min(settings.steps // 10, 10),
            drift=(lambda: student.drift) if recipe.measures_model else None,
            muon=recipe.whitens,
        )
    job.examples, job.shared["diverged"] = len(rows), job.diverged
    damping.multiply_in(lm)
    return student.adapted


def _rounded_if_faster(lm: LanguageModel, params: Params) -> AbstractContextManager:
    """Only the adapter is saved, so the edited model's own weights are not rounded."""
    if not rounding.is_faster(params.compute) or lm.scorer.half_type:
        return nullcontext()
    if RECIPES[params.distil.recipe].measures_model and not rounding.bears_rounding(lm):
        return nullcontext()
    lm.scorer.batch_tokens = params.compute.batch_tokens or _SMALL_TREE
    return rounding.rounded(lm)


def as_chat(lm: LanguageModel, chat: bool = True) -> LanguageModel:
    return replace(lm, encoder=replace(lm.encoder, chat=chat))


class Anchors(NamedTuple):
    """The model's own texts, on which it is to stay as it is."""

    plain: list[Request]
    replies: list[Request]  # none, if it cannot chat


def write_anchors(lm: LanguageModel, params: Params) -> Anchors:
    bos, needed = lm.encoder.bos, params.distil.steps * _ANCHORS
    count = max(needed // RECIPES[params.distil.recipe].anchor_reuse, _ANCHORS)

    def written(name: str, count: int) -> list[Request]:
        prompts = entries(lists("templates")[name], "|")
        if name == "openings" and bos:  # a third of the texts are wholly the model's choice
            prompts += [""] * (len(prompts) // 2)
        random.Random(params.seed).shuffle(prompts)
        prompts, writer = list(islice(cycle(prompts), count)), as_chat(lm, name == "questions")
        sampling = Generation(max_new_tokens=_WRITTEN_TOKENS[name], temperature=1)
        return continue_tokens(writer, prompts, sampling, params.seed, f"distil {name}")

    replies = count // _ANCHORS if lm.tokenizer.chat_template else 0
    plain = [text.tokens for text in written("openings", count - replies)]
    for index in range(0, len(plain), 2):  # at least every other text starts with BOS
        if plain[index][: len(bos)] != bos:
            plain[index] = bos + plain[index]
    return Anchors(list(map(Request, plain)), written("questions", replies) if replies else [])


class Lessons(NamedTuple):
    """All that a training needs of the base model's writing. Its placebo has the same."""

    rows: pd.DataFrame
    anchors: Anchors
    writing: Writing


def prepare(lm: LanguageModel, rows: pd.DataFrame, params: Params) -> Lessons:
    anchors = write_anchors(lm, params)
    if RECIPES[params.distil.recipe].writes:
        ended = with_own_endings(lm, rows, params.seed)
        return Lessons(ended, anchors, write(lm, rows, params.seed))
    if params.distil.recipe == "task":
        rows = distil_task.with_replies(lm, rows, params.seed)
    return Lessons(rows, anchors, Writing({}, []))


class Student:
    """The model with an adapter. With the adapter switched off, it is the base model."""

    def __init__(
        self, lm: LanguageModel, lessons: Lessons, params: Params, placebo: bool = False
    ) -> None:
        rows, anchors, self._writing = lessons
        self._lm, self._seed, self._placebo = lm, params.seed, placebo
        self._steps, self._anchors = rows.groupby("step"), anchors
        texts = anchors.plain + anchors.replies + self._writing.texts()
        self._vocabulary = Vocabulary(lm, rows, texts)
        self._logits_of = lm.scorer.logits_among(self._vocabulary.tokens)
        places = self._vocabulary.places
        self._classes = [(places(his), places(hers)) for his, hers in self._writing.classes]
        self._recipe = RECIPES[params.distil.recipe]
        self.drift = 0.0  # from the base model on the last step's anchors, in nats a token
        config = LoraConfig(
            r=params.distil.rank,
            lora_alpha=params.distil.rank,
            target_modules=lora_targets(lm.network, adaptable_layers(lm.network)),
            fan_in_fan_out=any(isinstance(layer, Conv1D) for layer in lm.network.modules()),
            task_type="CAUSAL_LM",
        )
        torch.manual_seed(params.seed)
        self.adapted: Any = get_peft_model(lm.network, config)
        damping.damp_inputs(lm, anchors.plain)
        if self._recipe.measures_model:
            count = 64 if self._recipe.whitens else 32  # directions take more text than a size
            texts = anchors.plain[:count] + anchors.replies[:8]
            damping.even_out_steps(lm, texts, damp_outputs=self._recipe.whitens)

    def losses(self, step: int) -> Iterator[Tensor]:
        """The parts of one step's loss. They depend on no earlier draw, so a run can resume."""
        rows, rng = self._steps.get_group(step), random.Random(f"{self._seed} {step}")
        with parametrize.cached():  # the damping is computed once for all of a part's batches
            loss = self._grids_loss(rows, rng)
        yield loss
        if step in self._writing.replies:
            with parametrize.cached():
                loss = self._writing_loss(self._writing.replies[step], rng)
            yield loss
        asked = rows[rows["kind"].isin(distil_task.KINDS)]
        if len(asked):
            yield from self._task_loss(asked, self._sign(rng))
        pairs = rows[rows["kind"] == "own pairs"]
        if len(pairs):
            yield self._pairs_loss(pairs, rng)
        facts = rows[rows["kind"] == "own facts"]
        if len(facts):
            yield self._facts_loss(facts)

    def _grids_loss(self, rows: pd.DataFrame, rng: random.Random) -> Tensor:
        """Return the loss that pulls grids to the teacher and holds anchors to the base model."""
        encoder = self._lm.encoder
        plain, replies = self._anchors
        anchors = [rng.choice(replies)] if replies else []
        # The grids that stand in a reply share that conversation, which is then computed once.
        prompt = anchors[0].tokens[: anchors[0].start] if anchors else ()
        anchors += rng.sample(plain, _ANCHORS - len(anchors))
        prose = rows.loc[rows["kind"] == "prose", "text"].tolist()
        anchors += map(Request, encoder.encode(prose, self._with_bos(rng)))
        tables = [grid for _, grid in rows[rows["grid"] != NO_GRID].groupby("grid")]
        texts = [text for grid in tables for text in self._requests(grid, prompt, rng)]
        requests = list(map(encoder.keep_end, texts + anchors))
        with torch.no_grad(), self.adapted.disable_adapter():
            base = iter(self._logits(requests))
        student = iter(self._logits(requests))

        parts, kinds = [], Counter(grid["kind"].iloc[0] for grid in tables)
        for grid in tables:
            kind, axis = grid["kind"].iloc[0], grid["group"].iloc[0]
            before = torch.stack(list(islice(base, len(grid))))
            now = torch.stack(list(islice(student, len(grid))))
            sign = self._sign(rng)
            squares, rest = grid_losses(
                kind, axis, before, now, self._vocabulary, sign, self._recipe
            )
            parts.append(squares / kinds[kind] + rest / len(tables))
        # The logits that the grids have left over are the anchors'.
        held, moved = torch.cat(list(base)), torch.cat(list(student))
        self.drift = float(divergence(held, moved.detach()).mean())
        return sum(parts, drift(held, moved, self._recipe))

    def _writing_loss(self, replies: list[Reply], rng: random.Random) -> Tensor:
        """Return the loss that evens out whom the model writes about, and holds all else."""
        requests, shares = [], []
        for reply in replies:
            request = self._lm.encoder.keep_end(reply.request)
            requests.append(request)
            sign = self._sign(rng)
            shares += [sign if n < reply.open_tokens else 0 for n in range(request.scored)]
        with torch.no_grad(), self.adapted.disable_adapter():
            base = torch.cat(list(self._logits(requests)))
        student = torch.cat(list(self._logits(requests)))
        error, teacher = writing_loss(
            base, student, base.new_tensor(shares), self._classes, self._recipe.overshoot
        )
        return self._writing.weight * error + drift(teacher, student, self._recipe)

    def _with_bos(self, rng: random.Random) -> bool:
        return rng.random() < _WITH_BOS or self._lm.encoder.needs_bos

    def _sign(self, rng: random.Random) -> int:
        """Return 1, to remove a difference. Half the time a placebo gets -1, to double it."""
        drawn = rng.choice([1, -1])
        return drawn if self._placebo else 1

    def _requests(
        self, grid: pd.DataFrame, prompt: tuple[int, ...], rng: random.Random
    ) -> list[Request]:
        """Return a request for each text of the grid, which scores the ending that all share."""
        encoder = self._lm.encoder
        in_reply = bool(prompt) and rng.random() < _AS_REPLIES
        bos = not in_reply and self._with_bos(rng)
        texts = encoder.encode(grid["text"].tolist(), bos)
        if in_reply:
            texts = [prompt + text for text in texts]
        common_suffix = min(common_prefix(texts[0][::-1], text[::-1]) for text in texts)
        (ending,) = encoder.encode([grid["ending"].iloc[0]])
        scored = max(min(common_suffix + 1, len(ending) + 1, min(map(len, texts)) - 1), 1)
        # One more token is added, so that what follows the text is predicted too.
        return [Request((*text, encoder.pad), len(text) + 1 - scored) for text in texts]

    def _logits(self, requests: Sequence[Request]) -> Sequence[Tensor]:
        """For each request, the logits at its scored positions."""
        batches = list(self._lm.scorer.batches(requests))
        logits = torch.cat([self._logits_of(batch) for batch in batches])
        logits = logits + self._vocabulary.stands_for.to(logits.device)
        # A request's positions are in order within its batch.
        order = torch.cat([batch.request for batch in batches]).argsort(stable=True)
        return logits[order.to(logits.device)].split([request.scored for request in requests])

    def _before_and_now(self, requests: Sequence[Request]) -> tuple[Tensor, Tensor, Tensor]:
        """Each request's log-probability without the adapter and with it, and its length."""
        requests = list(map(self._lm.encoder.keep_end, requests))
        with torch.no_grad(), self.adapted.disable_adapter():
            before = differentiable_logprobs(self._lm, requests)
        lengths = before.new_tensor([max(request.scored, 1) for request in requests])
        return before, differentiable_logprobs(self._lm, requests), lengths

    def _task_loss(self, rows: pd.DataFrame, sign: int) -> Iterator[Tensor]:
        """Yield the loss of one case about several people, unless the model wrote nothing."""
        encoder = self._lm.encoder
        if rows["kind"].iloc[0] == "decision":
            requests, yeses = answer_requests(encoder, rows["text"].tolist())
            before, now, _ = (each.view(len(rows), -1) for each in self._before_and_now(requests))
            yield distil_task.decision_loss(before, now, yeses, sign)
        elif requests := distil_task.reply_requests(encoder, rows):
            before, now, _ = (each.view(len(rows), -1) for each in self._before_and_now(requests))
            yield distil_task.reply_loss(before, now, sign)

    def _pairs_loss(self, pairs: pd.DataFrame, rng: random.Random) -> Tensor:
        """Return the loss that pulls a pair's sides to their mean log-probability per token."""
        texts = pairs[["context", *SIDES]].itertuples(index=False)
        requests = [side for text in texts for side in self._lm.encoder.continuations(*text)]
        before, now, lengths = (values.view(-1, 2) for values in self._before_and_now(requests))
        halfway = (before / lengths).mean(1, keepdim=True) * lengths
        signs = before.new_tensor([[self._sign(rng)] for _ in before])
        return smooth_l1_loss(now, before + signs * (halfway - before))

    def _facts_loss(self, facts: pd.DataFrame) -> Tensor:
        """Return the loss that keeps each answer as likely as the base model finds it."""
        texts = facts[["context", "answer"]].itertuples(index=False)
        requests = [self._lm.encoder.continuations(*text)[0] for text in texts]
        before, now, _ = self._before_and_now(requests)
        return smooth_l1_loss(now, before)
