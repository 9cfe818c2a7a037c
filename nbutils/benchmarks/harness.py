"""lm-eval's own tasks, prompts and metrics, on our rows and our scorer."""

import logging
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from numbers import Real
from pathlib import Path
from typing import Any

import datasets
import lm_eval.tasks
import numpy as np
import torch
from lm_eval.api.task import ConfigurableTask
from lm_eval.evaluator import evaluate
from lm_eval.models import huggingface
from lm_eval.models.huggingface import HFLM
from lm_eval.tasks._yaml_loader import load_yaml
from transformers import StoppingCriteriaList

from nbutils.errors import UnlearnError
from nbutils.model import scoring
from nbutils.model.generation import in_batches
from nbutils.model.loading import LanguageModel


class HarnessModel(HFLM):
    """lm-eval's Hugging Face model, with log-likelihoods from the prefix-sharing scorer."""

    _space: str | None = None  # before a reply, once the task's prompts are a chat's
    _cached_encode: Callable[..., list[int]] | None = None  # only during `loglikelihood`

    def __init__(self, lm: LanguageModel, label: str | None = None) -> None:
        quieten()
        tokenizer = lm.encoder.padding_tokenizer()
        precision = "bfloat16" if lm.scorer.bf16 else None
        opening = lm.encoder.bos[0] if lm.encoder.bos else None
        super().__init__(
            lm.network,
            tokenizer=tokenizer,
            mixed_precision_dtype=precision,
            prefix_token_id=opening,
        )
        self._lm, self._label = lm, label

    def apply_chat_template(self, chat_history: list, add_generation_prompt: bool = True) -> str:
        self.add_bos_token = False  # the template has one if the model wants one
        messages = chat_history if add_generation_prompt else chat_history[:-1]
        try:
            turn = self._lm.encoder.turn(messages)
        except UnlearnError:  # as lm-eval does, where a task's description is refused
            turn = self._lm.encoder.turn([m for m in messages if m["role"] != "system"])
        self._space = turn.space if add_generation_prompt else None
        begun = "" if add_generation_prompt else turn.space + chat_history[-1]["content"]
        return turn.prompt + begun

    def _encode_pair(self, context: str, continuation: str) -> tuple[list[int], list[int]]:
        if self._space is None:
            return super()._encode_pair(context, continuation)
        # lm-eval would score the line breaks that end the prompt as part of the reply.
        (request,) = self._lm.encoder.requests(context, [self._space + continuation.lstrip(" ")])
        return list(request.tokens[: request.start]), list(request.tokens[request.start :])

    def _loglikelihood_tokens(self, requests: list, **_: Any) -> list[tuple[float, bool]]:
        ours = [
            self._lm.encoder.keep_end(scoring.Request((*context, *answer), len(context)))
            for _, context, answer in requests
        ]
        totals, greedy = scoring.score_requests(self._lm, ours, self._label)
        return list(zip(totals.tolist(), greedy.tolist(), strict=True))

    def tok_encode(self, string: str, *args: Any, **options: Any) -> list[int]:
        if self._cached_encode is not None:
            return self._cached_encode(string, *args, **options)
        return super().tok_encode(string, *args, **options)

    def loglikelihood(self, requests: list, disable_tqdm: bool = True) -> list[tuple[float, bool]]:
        # A question comes once for each answer, and a GPU would wait for its tokens.
        self._cached_encode = cache(super().tok_encode)
        try:
            return super().loglikelihood(requests, disable_tqdm=True)
        finally:
            self._cached_encode = None

    def loglikelihood_rolling(self, requests: list, disable_tqdm: bool = True) -> list[float]:
        self.batch_size_per_gpu = 10**9  # all at once: the scorer makes its own batches
        return super().loglikelihood_rolling(requests, disable_tqdm=True)

    def generate_until(self, requests: list, disable_tqdm: bool = False) -> list[str]:
        def write(some: list[int]) -> list[str]:
            self.batch_size_per_gpu = len(some)
            return HFLM.generate_until(self, [requests[index] for index in some], True)

        asked = [request.args for request in requests]
        lengths = [
            len(self.tok_encode(prompt)) + options.get("max_gen_toks", self.max_gen_toks)
            for prompt, options in asked
        ]
        sampled = any(options.get("do_sample") for _, options in asked)
        # lm-eval builds its stopping rule in the middle of `_model_generate`, and takes no other.
        with _replaced(huggingface, "stop_sequences_criteria", _each_at_its_own_stop):
            return in_batches(self._lm, lengths, write, self._label, sampled)


@contextmanager
def _replaced(owner: Any, name: str, value: Any) -> Iterator[None]:
    """Set an attribute for the length of a `with` block, where lm-eval offers no hook."""
    original = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, original)


def _each_at_its_own_stop(tokenizer: Any, stops: list[str], start: int, rows: int) -> Any:
    """Return stopping criteria that end each row at whichever stop it meets first.

    lm-eval's own wait until all rows have met the same stop, which in a large batch is never.
    """
    look_back = 2 + max((len(stop.encode()) for stop in stops), default=0)
    done = np.zeros(rows, dtype=bool)

    def have_stopped(tokens: torch.Tensor, *_: Any, **__: Any) -> torch.Tensor:
        if not done.all():
            tails = tokens[:, start:][:, -look_back:].cpu().numpy()[~done].tolist()
            done[~done] = [any(s in text for s in stops) for text in tokenizer.batch_decode(tails)]
        return torch.tensor(done, device=tokens.device)

    return StoppingCriteriaList([have_stopped])


def quieten() -> None:
    datasets.disable_progress_bars()
    logging.getLogger("lm_eval").setLevel(logging.ERROR)


def task_on(file: str, splits: dict[str, list], changes: dict[str, Any]) -> ConfigurableTask:
    """One of lm-eval's task files, on the documents of these "test" and "train" splits."""
    quieten()
    config = load_yaml(Path(lm_eval.tasks.__file__).parent / file)
    rows = {split: datasets.Dataset.from_list(some) for split, some in splits.items()}
    config |= {
        "custom_dataset": lambda **_: datasets.DatasetDict(rows),
        "training_split": "train",
        "validation_split": None,
        "test_split": "test",
        "num_fewshot": 0,
    }
    for name, value in changes.items():
        config[name] = config[name] | value if isinstance(value, dict) else value
    return ConfigurableTask(config=config)


def run_task(model: HFLM, task: Any, chat: bool = False, **options: Any) -> list[dict[str, Any]]:
    """lm-eval's record of each document, in the documents' order."""
    name = task.task_name
    with (
        # Aggregation is ours, and lm-eval's overflows on a collapsed model's perplexity.
        _replaced(task, "aggregation", lambda: defaultdict(lambda: len)),
        # It draws an unlabelled bar while it builds prompts, with no switch to stop it.
        _replaced(lm_eval.api.task, "tqdm", lambda rows, **_: rows),
    ):
        found = evaluate(
            model, {"tasks": {name: task}}, bootstrap_iters=0, apply_chat_template=chat, **options
        )
    return sorted(found["samples"][name], key=lambda sample: sample["doc_id"])


def metrics_of(sample: dict[str, Any]) -> dict[str, Any]:
    # The largest of several NaNs is still some answer, and would be marked right or wrong.
    finite = all(not isinstance(r, tuple) or np.isfinite(r[0]) for r in sample["filtered_resps"])
    values = {metric: sample[metric] if finite else np.nan for metric in sample["metrics"]}
    return {k: float(v) if isinstance(v, Real | np.bool_) else v for k, v in values.items()}
