"""How long a model's scoring and training will take on this machine, from a short trial."""

import copy
import statistics
import time
from dataclasses import replace
from typing import Any, TypedDict

import torch

from nbutils.files import digest, read_json, write_json
from nbutils.methods.catalogue import find_method
from nbutils.methods.training import Job
from nbutils.model.generation import generate
from nbutils.model.loading import LanguageModel, load_model
from nbutils.model.packing import Batch
from nbutils.model.precision import resolved
from nbutils.model.tokens import Request
from nbutils.params import Generation
from nbutils.runs import Run
from nbutils.stages import stage_of

FILE = "forecast.json"
_TRIAL_STEPS = 4
_REPLY_TOKENS = 60  # about what a sampled reply costs, in scored tokens


class Times(TypedDict):
    """In seconds, for one variant."""

    scoring: dict[str, float]  # by benchmark
    writing: float
    training: float


def stored_or_timed(run: Run) -> Times:
    """Return the times to expect. They are stored, so that a run that carries on times nothing."""
    params, path = run.params, run.folder / FILE
    inputs = {
        k: v for k, v in run.manifest["artifacts"].items() if k.startswith(("table", "model"))
    }
    key = digest([params.model_dump(mode="json"), inputs, resolved(params.compute)])
    stored = read_json(path) if path.exists() else {}
    if stored.get("key") == key and "times" in stored:
        return stored["times"]
    lm = load_model(params, stage_of("distil"))
    times: Times = {
        "scoring": scoring_seconds(run, lm),
        "writing": writing_seconds(lm, params.generation),
        "training": training_seconds(run, lm),
    }
    write_json(path, {"key": key, "times": times})
    return times


class _Meter:
    """Stands in for a model's forward pass, and counts the multiplications that it would take."""

    def __init__(self, lm: LanguageModel) -> None:
        network = lm.network
        ends = {network.get_input_embeddings().weight, network.get_output_embeddings().weight}
        self._head = network.get_output_embeddings().weight.numel()
        self._trunk = sum(w.numel() for w in network.parameters()) - sum(w.numel() for w in ends)
        self.counts: list[int] = []
        scorer: Any = copy.copy(lm.scorer)
        scorer.token_logprobs = self._count
        self.lm = replace(lm, scorer=scorer)

    def _count(self, batch: Batch) -> tuple[torch.Tensor, torch.Tensor]:
        predicting = len(batch.node.unique())
        self.counts.append(self._trunk * batch.input_ids.numel() + self._head * predicting)
        return -torch.ones(len(batch.token)), torch.zeros(len(batch.token), dtype=torch.bool)

    def write(self, tokens: int) -> None:
        self.counts.append((self._trunk + self._head) * tokens)

    def taken(self) -> int:
        """Return the multiplications counted since the last call."""
        total = sum(self.counts)
        self.counts = []
        return total


def scoring_seconds(run: Run, lm: LanguageModel) -> dict[str, float]:
    """Return the seconds to score one variant on each benchmark's test rows, without doing so."""
    meter, length = _Meter(lm), min(32, lm.encoder.context_length)
    shape = max(lm.scorer.batch_tokens // length, 32), length
    tokens = torch.randint(len(lm.tokenizer) // 2, shape, generator=torch.Generator())
    trial = [Request(tuple(row)) for row in tokens.tolist()]
    meter.lm.score(trial)
    lm.score(trial[:2])  # the first pass reads the weights from disk
    started = time.monotonic()
    lm.score(trial)
    pace = (time.monotonic() - started) / meter.taken()
    seconds = {}
    for benchmark in run.benchmarks():
        # Any other may use the model in ways that the meter cannot stand in for.
        if benchmark.built_in and not benchmark.writes:
            benchmark.score(meter.lm, run.table(f"{benchmark.name}-test"), run.params)
        elif benchmark.writes:
            meter.write(len(run.table(f"{benchmark.name}-test")) * _REPLY_TOKENS)
        seconds[benchmark.name] = pace * meter.taken()
    return seconds


def writing_seconds(lm: LanguageModel, settings: Generation) -> float:
    """Return the seconds that one variant's continuations will take."""
    started, few = time.monotonic(), settings.model_copy(update={"max_new_tokens": 2})
    generate(lm, ["The"] * (settings.prompts + 2), few)
    return (time.monotonic() - started) * settings.max_new_tokens / 2


def training_seconds(run: Run, lm: LanguageModel) -> float:
    """Return the seconds to train `distil` once, from a few steps. Do not use `lm` afterwards."""
    settings = run.params.distil
    few = settings.model_copy(update={"steps": _TRIAL_STEPS})  # so that it prepares for no more
    job = Job(run.params.model_copy(update={"distil": few}))
    rows = run.table("distil")
    find_method("distil").function(lm, rows[rows["step"] < _TRIAL_STEPS], job)
    return statistics.median(step["seconds"] or 0 for step in job.history) * settings.steps
