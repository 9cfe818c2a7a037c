"""The one place that turns text into log-probabilities."""

from collections.abc import Generator, Sequence
from contextlib import closing

import numpy as np
from torch import Tensor

from nbutils._packing import Batch, Request
from nbutils._progress import progress
from nbutils._threads import two_at_a_time
from nbutils.errors import UnlearnError
from nbutils.models import LanguageModel

__all__ = ["Request", "logprobs", "token_logprobs"]


def logprobs(
    lm: LanguageModel, requests: Sequence[Request], label: str | None = None
) -> np.ndarray:
    """The total log-probability of each request's scored tokens."""
    return _score(lm, requests, label)[0]


def token_logprobs(lm: LanguageModel, request: Request) -> np.ndarray:
    """The log-probability of each scored token of one request."""
    batches = lm._scorer.batches([request])
    return np.concatenate([[], *(lm._scorer.token_logprobs(batch)[0] for batch in batches)])


def _score(
    lm: LanguageModel, requests: Sequence[Request], label: str | None
) -> tuple[np.ndarray, np.ndarray]:
    """Totals, and whether greedy decoding would have written each request's scored tokens."""
    longest = max((len(request.tokens) - 1 for request in requests), default=0)
    if longest > lm.encoder.context_length:
        raise UnlearnError(f"{longest} tokens exceed the context of {lm.encoder.context_length}.")
    totals, greedy = np.zeros(len(requests)), np.ones(len(requests), dtype=bool)
    scored = closing(_scored_batches(lm, requests))
    with progress(sum(r.scored for r in requests), label, "token") as bar, scored as batches:
        for batch, values, first_choice in batches:
            np.add.at(totals, batch.request.numpy(), values.numpy())
            greedy[batch.request[~first_choice].numpy()] = False
            bar.update(len(values))
    return totals, greedy


def _scored_batches(
    lm: LanguageModel, requests: Sequence[Request]
) -> Generator[tuple[Batch, Tensor, Tensor], None, None]:
    def score(batch: Batch) -> tuple[Batch, Tensor, Tensor]:
        return batch, *lm._scorer.token_logprobs(batch)

    # Off the fast path, a forward pass may change the model's state, as dynamic RoPE does.
    apply = two_at_a_time if lm._scorer.fast and lm.device.type == "cpu" else map
    yield from apply(score, lm._scorer.batches(requests))
