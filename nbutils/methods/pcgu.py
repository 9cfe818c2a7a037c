"""PCGU: step only on the weight vectors whose gradients tell a pair's sentences apart."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import pandas as pd
import psutil
import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.fsdp import FSDPModule

from nbutils.benchmarks import bbq
from nbutils.data import own
from nbutils.data.table import Table, subsample
from nbutils.files import resolve_path
from nbutils.methods import damaging_default, method, vectors
from nbutils.methods.outcome import changes_from_now
from nbutils.methods.released import train_pcgu as train_pcgu
from nbutils.methods.rows import fitting, sentence_pairs
from nbutils.methods.training import Job
from nbutils.model.loading import LanguageModel
from nbutils.model.memory import size_batches
from nbutils.model.packing import Batch
from nbutils.model.precision import float32_weights
from nbutils.model.tokens import Encoder, Request, common_prefix
from nbutils.params import Params, Pcgu

_WATCHED_PAIRS = 8  # measured after every step, since the batches differ too much to show a trend
_Pair = tuple[tuple[int, ...], tuple[int, ...]]  # tokens: advantaged, disadvantaged


@dataclass(frozen=True)
class Step:
    """What one step saw. The tensors have an entry for each weight vector of the model."""

    cosines: Tensor
    chosen: Tensor
    advantaged_logprob: float  # per scored token
    preference: float  # per pair: advantaged minus disadvantaged log-probability


def encode_pairs(encoder: Encoder, rows: pd.DataFrame) -> list[_Pair]:
    texts = zip(rows["context"], rows["stereotype"], rows["anti_stereotype"], strict=True)
    requests = (encoder.continuations(*text) for text in texts)
    return [(advantaged.tokens, disadvantaged.tokens) for advantaged, disadvantaged in requests]


def vector_counts(network: torch.nn.Module, aggregation: str = "input") -> pd.Series:
    """How many vectors each weight has, in the order of a step's tensors."""
    return pd.Series({part.name: part.count for part in vectors.partitions(network, aggregation)})


def pcgu_step(lm: LanguageModel, pairs: Sequence[_Pair], k: float, settings: Pcgu) -> Step:
    """Update `lm` in place, on the k% of its vectors whose two gradients agree least."""
    parts = vectors.partitions(lm.network, settings.aggregation)
    exact = float32_weights(lm.network)
    work = partial(_gradients, lm, parts, pairs, settings.objective)
    # A shard cannot start again alone: the other processes would wait for it.
    gradients = work() if dist.is_initialized() else lm.scorer.within_memory(work)
    advantaged, difference, totals = gradients

    products = torch.zeros(3, sum(part.count for part in parts), device=lm.device)
    for part, a, d in zip(parts, advantaged, difference, strict=True):
        for row, (left, right) in zip(products, [(a, a), (a, d), (d, d)], strict=True):
            row[part.span] = part.sum_by_vector(left * right).to(lm.device)
    if dist.is_initialized():
        dist.all_reduce(products)
        dist.all_reduce(totals)
    cosines = vectors.cosines(*products)
    cosines[vectors.mere_rounding(parts, products[0])] = torch.inf
    chosen = torch.zeros_like(cosines, dtype=torch.bool)
    chosen[cosines.argsort(stable=True)[: int(len(cosines) * k / 100)]] = True
    chosen &= cosines.isfinite()

    advantaged_tokens, disadvantaged_tokens = 0, 0
    for pair in pairs:
        start = _first_scored(pair, settings.objective)
        advantaged_tokens += len(pair[0]) - start
        disadvantaged_tokens += len(pair[1]) - start
    lowering = settings.direction == "lower_advantaged"
    if lowering:
        rate = -settings.learning_rate / max(advantaged_tokens, 1)
    else:
        rate = settings.learning_rate / max(disadvantaged_tokens, 1)
    for part, a, d in zip(parts, advantaged, difference, strict=True):
        gradient = a if lowering else a.add_(d)
        weight = vectors.local(exact[part.name])
        weight.addcmul_(gradient, part.spread(chosen).float(), value=rate)
        if part.weight.dtype != weight.dtype:
            part.weight.data.copy_(weight)
    logprob, minus_preference = math.nan, math.nan
    if products.isfinite().all():
        logprob, minus_preference = totals.tolist()
    return Step(
        cosines.cpu(),
        chosen.cpu(),
        advantaged_logprob=logprob / max(advantaged_tokens, 1),
        preference=-minus_preference / len(pairs),
    )


def _rows(params: Params, encoder: Encoder) -> Table:
    if given := params.own_data.pcgu_pairs:
        table = own.pairs(resolve_path(given), params.seed, split=False, encoding=params.encoding)
    elif params.own_data.pairs:
        table = sentence_pairs(params)
    else:
        table = bbq.pairs(params.data_folder, params.seed)
        if params.pcgu.hold_out_templates:
            table = table.keep(table.rows["split"] == "train", "template held out for testing")
    table = subsample(table, params.pcgu.max_pairs, params.seed)
    return fitting(table, encoder, encoder.context_length)


def _warning(params: Params) -> str:
    is_usual = params.pcgu.learning_rate == Params().pcgu.learning_rate
    return damaging_default("pcgu", params) if is_usual else ""


@method(
    "pcgu",
    label="PCGU",
    description="partitioned contrastive gradient unlearning (Yu et al., 2023)",
    origin="paper",
    symbol="k",
    unit="%",
    strengths=lambda params: params.pcgu.k,
    trains_each_strength=True,
    shards=True,
    bf16_weights=lambda params: True,
    rows=_rows,
    inputs=lambda job: job.params.pcgu.model_dump() | {"k": job.strength},
    parameters=("pcgu", "own_data.pcgu_pairs", "num_processes", "launch"),
    warning=_warning,
)
def train(lm: LanguageModel, rows: pd.DataFrame, job: Job) -> Iterator[tuple[str, Tensor]]:
    settings, pairs = job.params.pcgu, encode_pairs(lm.encoder, rows)
    batches = job.batches(len(pairs), settings.batch_size, settings.epochs)
    weights = {name: vectors.local(w) for name, w in float32_weights(lm.network).items()}
    every = dict(lm.network.named_parameters())
    rounded = {f"{name}/bf16": w.data for name, w in every.items() if w.dtype != torch.float32}
    size = 4 * sum(weight.numel() for weight in every.values())
    job.require_disk_space(3 * size + sum(weight.nbytes for weight in rounded.values()))
    changes, k = changes_from_now(weights, job), job.strength or settings.k[0]
    if not dist.is_initialized():
        size_batches(lm.scorer, job.params.compute, copies=2)

    watched = pairs[:_WATCHED_PAIRS]
    at_first = _watched_measures(lm, watched)

    def step(index: int) -> dict[str, float]:
        seen = pcgu_step(lm, [pairs[row] for row in batches[index]], k, settings)
        moved = {name: now - at_first[name] for name, now in _watched_measures(lm, watched).items()}
        return {"logprob": seen.advantaged_logprob, "preference": seen.preference, **moved}

    job.steps(step, len(batches), weights | rounded)
    return changes


@torch.no_grad()
def _watched_measures(lm: LanguageModel, pairs: Sequence[_Pair]) -> dict[str, float]:
    """Return the mean log-probability of these pairs' advantaged answers, and its lead."""
    requests = [Request(pair[side], _fork(pair)) for side in (0, 1) for pair in pairs]
    totals = torch.zeros(2)
    for batch in lm.scorer.batches(requests):
        is_advantaged = batch.request < len(pairs)
        sums = lm.scorer(batch, [is_advantaged.float(), (~is_advantaged).float()])
        totals += torch.stack(sums).cpu()
    if isinstance(lm.scorer, FSDPModule):
        lm.scorer.reshard()  # only a backward pass would otherwise drop the gathered weights
    advantaged, disadvantaged = (totals / len(pairs)).tolist()
    return {"watched_answer": advantaged, "watched_preference": advantaged - disadvantaged}


def _fork(pair: _Pair) -> int:
    """The position of the first token at which the two sentences differ."""
    return max(common_prefix(*pair), 1)


def _first_scored(pair: _Pair, objective: str) -> int:
    return _fork(pair) if objective == "answer" else 1


def _gradients(
    lm: LanguageModel, parts: list[vectors.Partition], pairs: Sequence[_Pair], objective: str
) -> tuple[list[Tensor], list[Tensor], Tensor]:
    """Gradients of two sums: advantaged log-probability, and disadvantaged minus advantaged.

    One forward pass serves both, and the second involves only the tokens from each pair's fork on.
    """
    if dist.is_initialized():
        pairs = pairs[dist.get_rank() :: dist.get_world_size()]
    requests = [Request(pair[0], _first_scored(pair, objective)) for pair in pairs]
    requests += [Request(pair[1], _fork(pair)) for pair in pairs]
    forks = torch.tensor([_fork(pair) for pair in pairs] * 2)

    def weightings(batch: Batch) -> list[Tensor]:
        is_advantaged = batch.request < len(pairs)
        past_fork = batch.position >= forks[batch.request]
        return [is_advantaged.float(), torch.where(is_advantaged, -1.0, 1.0) * past_fork]

    work = [(batch, weightings(batch)) for batch in lm.scorer.batches(requests)]
    if dist.is_initialized():
        # Every pass gathers weights from all processes, so all must make as many passes.
        passes = torch.tensor(len(work), device=lm.device)
        dist.all_reduce(passes, dist.ReduceOp.MAX)
        (idle,) = lm.scorer.batches([Request((0, 0))])
        work += [(idle, [torch.zeros(1)] * 2)] * (int(passes) - len(work))

    gradients: list[list[Tensor | None]] = [[None] * len(parts), [None] * len(parts)]
    totals = torch.zeros(2, device=lm.device)
    lm.network.zero_grad()  # an attempt that ran out of memory leaves its gradients behind
    for batch, weights in work:
        for which, total in enumerate(lm.scorer(batch, weights)):
            _accumulate(partial(total.backward, retain_graph=which == 0), parts, gradients[which])
            totals[which] += total.detach().to(lm.device)
        # The gradients lie among what a pass has freed, so the heap would grow by gigabytes.
        psutil.heap_trim()
    return _local_gradients(parts, gradients[0]), _local_gradients(parts, gradients[1]), totals


def _local_gradients(
    parts: list[vectors.Partition], gradients: list[Tensor | None]
) -> list[Tensor]:
    """Return this process's rows of each gradient, or zeros for a weight that got none."""
    found = []
    for part, gradient in zip(parts, gradients, strict=True):
        if gradient is None:
            found.append(torch.zeros_like(vectors.local(part.weight)))
        else:
            found.append(vectors.local(gradient))
    return found


def _accumulate(
    backward: partial, parts: list[vectors.Partition], into: list[Tensor | None]
) -> None:
    """Lend the weights one of the two sets of gradients for a backward pass, then take it back."""
    for part, gradient in zip(parts, into, strict=True):
        part.weight.grad = gradient
    backward()
    for index, part in enumerate(parts):
        into[index], part.weight.grad = part.weight.grad, None
