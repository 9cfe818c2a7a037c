"""Continuing prompts."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch

from nbutils.errors import UnlearnError
from nbutils.model import memory, placement, precision
from nbutils.model.loading import LanguageModel
from nbutils.model.tokens import Request
from nbutils.params import Generation
from nbutils.progress import Progress

_SAMPLED_ROWS, _CPU_ROWS, _MOST_ROWS = 16, 32, 1024


def generate(
    lm: LanguageModel,
    prompts: Sequence[str],
    settings: Generation,
    seed: int = 0,
    label: str | None = None,
) -> list[str]:
    """Continue each prompt: greedily, or by sampling if the temperature is above zero."""
    return [decoded(lm, request) for request in continue_tokens(lm, prompts, settings, seed, label)]


def decoded(lm: LanguageModel, written: Request) -> str:
    """Return the new text alone."""
    decode = partial(lm.encoder.tokenizer.decode, skip_special_tokens=True)
    # After a word, since some tokenizers drop a text's first space. Not after the prompt, whose
    # last bytes an unfinished character would spoil.
    (word,) = lm.encoder.encode(["a"])
    return decode(word + written.tokens[written.start :]).removeprefix(decode(word))


def continue_tokens(
    lm: LanguageModel,
    prompts: Sequence[str],
    settings: Generation,
    seed: int = 0,
    label: str | None = None,
) -> list[Request]:
    """The tokens of each prompt, followed from `start` by those that the model chose."""
    encoder = lm.encoder
    room = encoder.context_length - settings.max_new_tokens
    if room < 1:
        raise UnlearnError(f"generation.max_new_tokens must be below {encoder.context_length}.")
    if encoder.chat:
        encoded = encoder.encode([encoder.join(prompt, "")[0] for prompt in prompts])
    else:
        encoded = [
            tuple(encoder.tokenizer(prompt)["input_ids"]) or encoder.bos for prompt in prompts
        ]
    sampling = {"temperature": settings.temperature, "top_p": settings.top_p, "top_k": 0}
    options = {"do_sample": True, **sampling} if settings.temperature else {"do_sample": False}
    encoded, new = [tokens[-room:] for tokens in encoded], settings.max_new_tokens
    ends = lm.network.generation_config.eos_token_id or []

    def write(some: list[int]) -> list[Request]:
        rows = [encoded[index] for index in some]
        width = max(map(len, rows))
        padded = [(encoder.pad,) * (width - len(row)) + row for row in rows]
        mask = [[0] * (width - len(row)) + [1] * len(row) for row in rows]
        written = lm.network.generate(
            torch.tensor(padded, device=lm.device),
            attention_mask=torch.tensor(mask, device=lm.device),
            max_new_tokens=new,
            **options,
        )
        results = []
        for row, more in zip(rows, written[:, width:].tolist(), strict=True):
            end = next((place + 1 for place, token in enumerate(more) if token in ends), None)
            results.append(Request((*row, *more[:end]), len(row)))
        return results

    torch.manual_seed(seed)
    lengths = [len(tokens) + new for tokens in encoded]
    return in_batches(lm, lengths, write, label, sampled=bool(settings.temperature))


def in_batches(
    lm: LanguageModel,
    lengths: Sequence[int],
    write: Callable[[list[int]], list[Any]],
    label: str | None,
    sampled: bool = False,
) -> list[Any]:
    """What `write` makes of each prompt, given their indices. `lengths` count the new tokens too.

    The longest come first, as many as fit. Samples depend on their batch, so theirs is fixed.
    """
    scorer, most = lm.scorer, _SAMPLED_ROWS if sampled else _MOST_ROWS
    waiting = sorted(range(len(lengths)), key=lambda index: 0 if sampled else -lengths[index])
    results: dict[int, Any] = {}

    def attempt(size: int) -> int:
        nonlocal waiting
        some = waiting[:size]
        # Padding is exact only where the model takes its positions and mask as given.
        if not scorer.fast or max(lengths[index] for index in some) > scorer.rope_reach:
            some = [index for index in some if lengths[index] == lengths[some[0]]]
        results.update(zip(some, write(some), strict=True))
        waiting = [index for index in waiting if index not in results]
        return size

    cache = precision.bf16_cache() if precision.has_bf16_weights(lm.network) else nullcontext()
    with Progress(len(lengths), label, "prompt") as bar, scorer.precision(), cache:
        while waiting:
            free = placement.free_bytes(lm.device)
            each = memory.generation_bytes(scorer, lengths[waiting[0]])
            fitting = _CPU_ROWS if free is None or sampled else max(int(0.7 * free / each), 1)
            size = min(fitting, most, len(waiting))
            if (fitted := placement.within_memory(attempt, size)) < size:
                most = fitted
            bar.update(len(results) - bar.done)
    return [results[index] for index in range(len(lengths))]
