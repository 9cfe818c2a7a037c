"""The plain versions of the fast paths. They define what is right, for tests and benchmarks."""

from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy
from torch.nn.utils.rnn import pad_sequence
from transformers.pytorch_utils import Conv1D

Tokens = Sequence[int]


@torch.no_grad()
def one_at_a_time(network: Any, sentences: Sequence[Tokens]) -> list[float]:
    """Each sentence's log-probability, from the model's own loss, as the paper's authors do it."""
    rows = (torch.tensor([tokens], device=network.device) for tokens in sentences)
    return [-network(ids, labels=ids).loss.item() * (ids.shape[1] - 1) for ids in rows]


@torch.no_grad()
def equal_length_batches(network: Any, sentences: Sequence[Tokens], tokens: int) -> list[float]:
    totals = [0.0] * len(sentences)
    order = sorted(range(len(sentences)), key=lambda index: len(sentences[index]))
    for length, group in groupby(order, key=lambda index: len(sentences[index])):
        members, size = list(group), max(tokens // length, 1)
        for first in range(0, len(members), size):
            some = members[first : first + size]
            ids = torch.tensor([sentences[index] for index in some], device=network.device)
            logprobs = network(ids[:, :-1], use_cache=False).logits.log_softmax(-1)
            sums = logprobs.gather(2, ids[:, 1:, None]).sum((1, 2))
            for index, total in zip(some, sums.tolist(), strict=True):
                totals[index] = total
    return totals


@torch.no_grad()
def padded_batches(network: Any, sentences: Sequence[Tokens], size: int) -> list[float]:
    """Sorted by length and padded on the right, where causal attention needs no mask."""
    order, sums = sorted(range(len(sentences)), key=lambda index: -len(sentences[index])), []
    for first in range(0, len(order), size):
        rows = [sentences[index] for index in order[first : first + size]]
        padded = [[*row, *[-100] * (len(rows[0]) - len(row))] for row in rows]
        labels = torch.tensor(padded, device=network.device)
        logits = network(labels[:, :-1].clamp(min=0), use_cache=False).logits.flatten(0, 1)
        losses = cross_entropy(logits.float(), labels[:, 1:].flatten(), reduction="none")
        sums.append(-losses.view(len(rows), -1).sum(1))
    return torch.cat(sums).cpu()[torch.tensor(order).argsort()].tolist()


def gradient(network: Any, sentences: Sequence[Tokens], starts: Sequence[int]) -> dict[str, Tensor]:
    """The gradient of the mean log-likelihood of a padded batch, each sentence from its start."""
    rows = [torch.tensor(tokens, device=network.device) for tokens in sentences]
    labels = pad_sequence(rows, batch_first=True, padding_value=-100)
    ids, mask = labels.clamp(min=0), (labels >= 0).long()
    for row, start in zip(labels, starts, strict=True):
        row[:start] = -100
    loss = network(ids, attention_mask=mask, labels=labels, use_cache=False).loss
    weights = dict(network.named_parameters())
    return dict(zip(weights, torch.autograd.grad(-loss, list(weights.values())), strict=True))


def pcgu_step(
    network: Any,
    pairs: Sequence[tuple[Tokens, Tokens]],
    k: float,
    rate: float,
    aggregation: str = "input",
    objective: str = "sequence",
    direction: str = "lower_advantaged",
) -> tuple[Tensor, Tensor, list[dict[str, Tensor]]]:
    """Two padded passes, then a loop over vectors. Returns cosines, choices and both gradients."""
    starts = [1 if objective == "sequence" else _first_difference(*pair) for pair in pairs]
    gradients = [gradient(network, [pair[side] for pair in pairs], starts) for side in (0, 1)]
    weights = {name: weight.data for name, weight in network.named_parameters()}
    everything = [vectors(network, tensors, aggregation) for tensors in (weights, *gradients)]
    triples = list(zip(*everything, strict=True))
    cosines = []
    for _, a, b in triples:
        lengths = float(a.norm()) * float(b.norm())
        cosines.append(float(a @ b) / lengths if lengths else float("inf"))
    chosen = torch.zeros(len(cosines), dtype=torch.bool)
    for index in sorted(range(len(cosines)), key=cosines.__getitem__)[
        : int(len(cosines) * k / 100)
    ]:
        weight, a, b = triples[index]
        if cosines[index] != float("inf"):
            weight += -rate * a if direction == "lower_advantaged" else rate * b
            chosen[index] = True
    return torch.tensor(cosines, dtype=torch.float64), chosen, gradients


def vectorised_step(
    network: Any, pairs: Sequence[tuple[Tokens, Tokens]], k: float, rate: float
) -> Tensor:
    """`pcgu_step` by whole weights, for `torch.nn.Linear` layers. Returns the choices."""
    first, second = (gradient(network, side, [1] * len(pairs)) for side in zip(*pairs, strict=True))
    parts = []
    for a, b in zip(first.values(), second.values(), strict=True):
        lengths = [torch.linalg.vector_norm(x, dim=-1, dtype=torch.float32) for x in (a, b)]
        parts.append(((a * b).sum(-1, dtype=torch.float32) / lengths[0] / lengths[1]).reshape(-1))
    cosines = torch.cat(parts).nan_to_num(torch.inf, torch.inf)
    chosen = torch.zeros_like(cosines, dtype=torch.bool)
    chosen[cosines.argsort()[: int(len(cosines) * k / 100)]] = True
    chosen &= cosines.isfinite()
    masks = chosen.split([len(part) for part in parts])
    for weight, a, mask in zip(network.parameters(), first.values(), masks, strict=True):
        weight.data.addcmul_(a, (mask[:, None] if a.ndim == 2 else mask).to(a.dtype), value=-rate)
    return chosen


def vectors(network: Any, tensors: dict[str, Tensor], aggregation: str) -> Iterator[Tensor]:
    for name, tensor in tensors.items():
        if tensor.ndim == 1:
            yield tensor
            continue
        if tensor.ndim == 3 and tensor.shape[1] > 1:
            for expert in tensor:
                yield from expert if aggregation == "input" else expert.T
            continue
        is_conv = isinstance(network.get_submodule(name.rpartition(".")[0]), Conv1D)
        as_linear = tensor.T if is_conv else tensor
        yield from as_linear if aggregation == "input" else as_linear.T


def _first_difference(first: Tokens, second: Tokens) -> int:
    return next(i for i, (a, b) in enumerate(zip(first, second, strict=False)) if a != b)


def generate(
    network: Any, tokenizer: Any, prompts: list[tuple[int, ...]], settings: Any, size: int
) -> None:
    """Sample with transformers, in left-padded batches of similar length."""
    order = sorted(range(len(prompts)), key=lambda row: (len(prompts[row]), prompts[row]))
    for first in range(0, len(order), size):
        rows = order[first : first + size]
        width, pad = max(len(prompts[row]) for row in rows), tokenizer.eos_token_id
        padded = [(pad,) * (width - len(prompts[row])) + prompts[row] for row in rows]
        mask = [[0] * (width - len(prompts[row])) + [1] * len(prompts[row]) for row in rows]

        def is_done(ids: torch.Tensor, _: Any, rows: list[int] = rows, start: int = width) -> Any:
            texts = tokenizer.batch_decode(ids[:, start:])
            return torch.tensor(list(map(settings.is_done, rows, texts)))

        network.generate(
            torch.tensor(padded),
            attention_mask=torch.tensor(mask),
            do_sample=True,
            temperature=settings.temperature,
            top_k=0,
            max_new_tokens=settings.most_tokens,
            pad_token_id=pad,
            stopping_criteria=[is_done],
        )
