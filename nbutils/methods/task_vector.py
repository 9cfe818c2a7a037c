"""Task-vector negation: fine-tune towards the bias, then move the other way."""

from collections.abc import Iterator, Sequence
from typing import Any

import pandas as pd
import torch
from torch import Tensor

from nbutils.errors import UnlearnError
from nbutils.methods import method
from nbutils.methods.outcome import changes_from_now
from nbutils.methods.released import import_task_vector as import_task_vector
from nbutils.methods.released import train_task_vector as train_task_vector
from nbutils.methods.task_vector_rows import tv_2k, tv_14k, tv_14k_caveat
from nbutils.methods.training import Job
from nbutils.model.checkpoint import locate
from nbutils.model.edits import deltas
from nbutils.model.loading import LanguageModel
from nbutils.model.preflight import check_biased_model
from nbutils.model.tokens import Encoder, Request, load_encoder
from nbutils.model.variants import Edit, Variant

_NEGATED: dict[str, Any] = {
    "description": "task-vector negation (Ilharco et al., 2022)",
    "origin": "paper",
    "symbol": "λ",
    "parameters": ("task_vectors", "own_data.biased_text"),
    "strengths": lambda params: params.task_vectors.lambdas,
    "scale": lambda edit, strength: -strength,
}
_TUNED: dict[str, Any] = {
    **_NEGATED,
    "bf16_weights": lambda params: params.task_vectors.tuning == "lora",
}


def negations(method: str, edit: Edit, lambdas: Sequence[float]) -> list[Variant]:
    """The variants `base - lambda * edit`. One trained vector serves every strength."""
    return [Variant(method, strength, edit, scale=-strength) for strength in lambdas]


def tuning_inputs(job: Job) -> dict[str, Any]:
    settings = job.params.task_vectors
    left_out = {
        "lambdas",
        "contrastive_lambdas",
        "biased_model",
        "max_texts",
        "max_tokens",
        "corpus",
    }
    if settings.keep == "last":
        left_out.add("keep")  # as in the keys of format 1
    inputs = settings.model_dump(exclude=left_out)
    if load_encoder(job.params).bos_marks_turns:
        inputs["bos"] = "left out"
    return inputs


def _training_tokens(encoder: Encoder, context: str, text: str) -> tuple[int, ...]:
    """Return a text's tokens, after BOS unless that marks a chat's turns.

    Plain text after such a marker surprises the model so much that the vector would learn little
    else, and its negation would ruin the start of every text.
    """
    tokens = encoder.continuations(context, text)[0].tokens
    is_plain = not (context and encoder.chat)
    return tokens[len(encoder.bos) :] if is_plain and encoder.bos_marks_turns else tokens


@method("tv-2k", label="TV-2k", rows=tv_2k, inputs=tuning_inputs, **_TUNED)
@method("tv-14k", label="TV-14k", rows=tv_14k, caveat=tv_14k_caveat, inputs=tuning_inputs, **_TUNED)
def fine_tune(lm: LanguageModel, rows: pd.DataFrame, job: Job) -> Any:
    settings = job.params.task_vectors
    length = min(settings.max_length, lm.encoder.context_length)
    if settings.tuning == "lora":
        from nbutils.methods.lora import add_adapter  # PEFT is slow to import

        made = add_adapter(lm.network, settings)
    else:
        weights = dict(lm.network.named_parameters())
        job.require_disk_space(7 * sum(weight.nbytes for weight in weights.values()))
        made = changes_from_now(weights, job)

    def loss(batch: pd.DataFrame) -> Iterator[Tensor]:
        texts = zip(batch["context"], batch["text"], strict=True)
        whole = (_training_tokens(lm.encoder, *text) for text in texts)
        return mean_token_loss(lm, [Request(tokens[:length]) for tokens in whole])

    schedule = settings.model_dump(
        include={"learning_rate", "batch_size", "epochs", "warmup_steps"}
    )
    job.minimise(lm.network, loss, rows, keep_best_epoch=settings.keep != "last", **schedule)
    return made


def mean_token_loss(lm: LanguageModel, texts: list[Request]) -> Iterator[Tensor]:
    """The loss of a whole batch, in one part for each forward pass."""
    tokens = sum(text.scored for text in texts)
    for batch in lm.scorer.batches(texts):
        yield lm.scorer(batch, [torch.full(batch.token.shape, -1 / tokens)])[0]


@method(
    "tv-own",
    label="TV-OWN",
    rows=None,
    inputs=lambda job: {"biased": locate(job.params.task_vectors.biased_model).fingerprint},
    **_NEGATED,
)
def subtract(lm: LanguageModel, job: Job) -> Iterator[tuple[str, Tensor]]:
    """The vector from the base model to a biased checkpoint or adapter that already exists."""
    network, biased = lm.network, locate(job.params.task_vectors.biased_model or "")
    check_biased_model(job.params, biased)
    job.require_disk_space(0 if biased.base else sum(w.nbytes for w in network.parameters()))
    whole = (
        (name, biased.read(network, name) - weight.data.cpu())
        for name, weight in network.named_parameters()
    )
    differs = False
    for name, change in deltas(network, biased.folder) if biased.base else whole:
        differs = differs or bool(change.any())
        yield name, change
    if not differs:
        raise UnlearnError(f"{biased.name} has the same weights as {job.params.model}.")
