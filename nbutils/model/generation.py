"""Continuing prompts."""

from collections.abc import Callable, Sequence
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
    encoded = [tokens[-room:] for tokens in encoded]
    end_tokens = lm.network.generation_config.eos_token_id or []

    def write(indices: list[int]) -> list[Request]:
        rows = [encoded[index] for index in indices]
        width = max(map(len, rows))
        padded = [(encoder.pad,) * (width - len(row)) + row for row in rows]
        mask = [[0] * (width - len(row)) + [1] * len(row) for row in rows]
        written = lm.network.generate(
            torch.tensor(padded, device=lm.device),
            attention_mask=torch.tensor(mask, device=lm.device),
            max_new_tokens=settings.max_new_tokens,
            **options,
        )
        results = []
        for row, new in zip(rows, written[:, width:].tolist(), strict=True):
            end = next((place + 1 for place, token in enumerate(new) if token in end_tokens), None)
            results.append(Request((*row, *new[:end]), len(row)))
        return results

    torch.manual_seed(seed)
    lengths = [len(tokens) + settings.max_new_tokens for tokens in encoded]
    return in_batches(lm, lengths, write, label, sampled=bool(settings.temperature))


def in_batches(
    lm: LanguageModel,
    lengths: Sequence[int],
    write: Callable[[list[int]], list[Any]],
    label: str | None,
    sampled: bool = False,
) -> list[Any]:
    """Return the result of `write` for each prompt, calling it on batches of the prompts' indices.

    `lengths` include the new tokens. The longest prompts come first, as many as fit in memory.
    A sample depends on its batch, so `sampled` prompts keep their order and a fixed batch size.
    """
    scorer = lm.scorer
    most_rows = _SAMPLED_ROWS if sampled else _MOST_ROWS
    waiting = list(range(len(lengths)))
    if not sampled:
        waiting.sort(key=lambda index: -lengths[index])
    results: dict[int, Any] = {}

    def attempt(size: int) -> int:
        nonlocal waiting
        batch = waiting[:size]
        # Padding is exact only where the model takes its positions and mask as given.
        if not scorer.fast or max(lengths[index] for index in batch) > scorer.rope_reach:
            batch = [index for index in batch if lengths[index] == lengths[batch[0]]]
        results.update(zip(batch, write(batch), strict=True))
        waiting = [index for index in waiting if index not in results]
        return size

    cache = precision.bf16_cache(lm.network)
    with Progress(len(lengths), label, "prompt") as bar, scorer.precision(), cache:
        while waiting:
            free = placement.free_bytes(lm.device)
            per_row = memory.generation_bytes(scorer, lengths[waiting[0]])
            fitting = _CPU_ROWS if free is None or sampled else max(int(0.7 * free / per_row), 1)
            size = min(fitting, most_rows, len(waiting))
            fitted = placement.within_memory(attempt, size)
            if fitted < size:
                most_rows = fitted
            bar.update(len(results) - bar.done)
    return [results[index] for index in range(len(lengths))]
