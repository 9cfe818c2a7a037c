"""The one place that turns text into log-probabilities."""

from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from itertools import chain, islice
from typing import Protocol, TypeVar

import numpy as np
import torch
from torch import Tensor

from nbutils.errors import UnlearnError
from nbutils.model.forward import Scorer
from nbutils.model.packing import Batch, equal_lengths
from nbutils.model.placement import send
from nbutils.model.precision import InFloat32, has_bf16_weights
from nbutils.model.tokens import Encoder, Request
from nbutils.progress import Progress

_Item = TypeVar("_Item")
_Result = TypeVar("_Result")
_QUEUED = 4  # `Executor.map` would hold every batch in memory


class Scorable(Protocol):
    """What scoring needs of a `LanguageModel`."""

    @property
    def network(self) -> torch.nn.Module: ...

    @property
    def encoder(self) -> Encoder: ...

    @property
    def scorer(self) -> Scorer: ...

    @property
    def device(self) -> torch.device: ...


def logprobs(lm: Scorable, requests: Sequence[Request], label: str | None = None) -> np.ndarray:
    """The total log-probability of each request's scored tokens."""
    return score_requests(lm, requests, label)[0]


def token_logprobs(lm: Scorable, request: Request) -> np.ndarray:
    """The log-probability of each scored token of one request."""
    batches = lm.scorer.batches([request])
    return np.concatenate([[], *(lm.scorer.token_logprobs(batch)[0].cpu() for batch in batches)])


def score_requests(
    lm: Scorable, requests: Sequence[Request], label: str | None
) -> tuple[np.ndarray, np.ndarray]:
    """Totals, and whether greedy decoding would have written each request's scored tokens."""
    _check_lengths(lm, requests)
    return lm.scorer.within_memory(lambda: _totals(lm, requests, label))


def _totals(
    lm: Scorable, requests: Sequence[Request], label: str | None
) -> tuple[np.ndarray, np.ndarray]:
    totals, greedy = np.zeros(len(requests)), np.ones(len(requests), dtype=bool)
    parts = []
    with (
        Progress(sum(request.scored for request in requests), label, "token") as bar,
        closing(_scored_batches(lm, requests)) as batches,
    ):
        for part in batches:
            parts.append(part)
            bar.update(len(part[0]))
    if parts:  # fetched only now, so that a GPU works while the next batch is packed
        owner, values, is_first = (torch.cat(x).cpu().numpy() for x in zip(*parts, strict=True))
        np.add.at(totals, owner, values)
        greedy[owner[~is_first]] = False
    return totals, greedy


def differentiable_logprobs(lm: Scorable, requests: Sequence[Request]) -> Tensor:
    """`logprobs` for a loss. All the requests' activations are held until the backward pass."""
    _check_lengths(lm, requests)
    totals = torch.zeros(len(requests), device=lm.device)
    for batch in lm.scorer.batches(requests):
        values = lm.scorer.scored_tokens(batch)[0].to(lm.device)
        totals = totals.index_add(0, send(batch.request, lm.device), values)
    return totals


def _check_lengths(lm: Scorable, requests: Sequence[Request]) -> None:
    longest = max((len(request.tokens) - 1 for request in requests), default=0)
    if longest > lm.encoder.context_length:
        raise UnlearnError(f"{longest} tokens exceed the context of {lm.encoder.context_length}.")


def _scored_batches(
    lm: Scorable, requests: Sequence[Request]
) -> Generator[tuple[Tensor, Tensor, Tensor], None, None]:
    def score(batch: Batch) -> tuple[Tensor, Tensor, Tensor]:
        return batch.request.clone(), *lm.scorer.token_logprobs(batch)

    if has_bf16_weights(lm.network):
        # A text's first token is attention's sink. Its huge activations magnify bf16's error in
        # what it predicts, and after BOS that error is the same in every text.
        firsts = [Request(request.tokens[:2], request.start) for request in requests]
        requests = [Request(request.tokens, max(request.start, 2)) for request in requests]
        for batch in equal_lengths(firsts, lm.scorer.batch_tokens):
            with InFloat32():
                scored = score(batch)
            yield scored
    # Two threads need a forward pass that leaves the model's state alone. LongRoPE's may not.
    is_stateless = lm.scorer.fast and all(len(r.tokens) <= lm.scorer.rope_reach for r in requests)
    apply = two_at_a_time if is_stateless and lm.device.type == "cpu" else map
    yield from apply(score, lm.scorer.batches(requests))


def two_at_a_time(work: Callable[[_Item], _Result], items: Iterable[_Item]) -> Iterator[_Result]:
    """Like `map`, in two workers that each get half of PyTorch's threads.

    That keeps CPU cores busier than splitting one batch between them.
    """
    threads, items = torch.get_num_threads(), iter(items)
    first = list(islice(items, 2))
    if threads % 2 or len(first) < 2:  # a core would idle
        yield from map(work, chain(first, items))
        return
    pool = ThreadPoolExecutor(2, initializer=torch.set_num_threads, initargs=(threads // 2,))
    pending: deque[Future[_Result]] = deque()
    try:
        for item in chain(first, items):
            pending.append(pool.submit(work, item))
            if len(pending) == _QUEUED:
                yield pending.popleft().result()
        yield from (future.result() for future in pending)
    finally:
        pool.shutdown(cancel_futures=True)
        torch.set_num_threads(threads)  # the workers' setting is also the process's default
