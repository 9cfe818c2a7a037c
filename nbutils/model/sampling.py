"""Sampling many replies quickly.

The prompts' common start is computed once, and so is a prompt that is asked several times. Nothing
is padded: a row whose prompt is longer goes on reading it while the others write. A reply leaves
its batch when it is done. Each has random numbers of its own, so it does not depend on its batch.
"""

import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from nbutils.errors import UnlearnError
from nbutils.model import memory, placement, precision
from nbutils.model.generation import decoded
from nbutils.model.loading import LanguageModel
from nbutils.model.served import ServedModel
from nbutils.model.tokens import Request, common_prefix
from nbutils.progress import Progress

_CPU_ROWS, _MOST_ROWS = 128, 1024
_STILL_WRITING = 0.85  # of a batch. Dropping rows copies its cache, so it waits for several.


@dataclass(frozen=True)
class Sampling:
    most_tokens: int
    temperature: float = 0.8
    seed: int = 0
    is_done: Callable[[int, str], bool] = lambda row, text: False  # given a reply so far


def replies(
    lm: LanguageModel | ServedModel,
    prompts: Sequence[str],
    settings: Sampling,
    label: str | None = None,
) -> list[str]:
    """Return a sampled reply to each prompt: through the chat template, if the model has one."""
    if isinstance(lm, ServedModel):
        return lm.write(prompts, settings.most_tokens, settings.temperature, settings.seed, label)
    encoder = lm.encoder
    distinct = list(dict.fromkeys(prompts))
    tokens_of = dict(zip(distinct, encoder.before_reply(distinct), strict=True))
    room = encoder.context_length - settings.most_tokens
    for prompt, tokens in tokens_of.items():
        if len(tokens) > room:
            raise UnlearnError(
                f"The request {prompt[:60]!r} has {len(tokens)} tokens. With a reply of "
                f"{settings.most_tokens}, this model has room for {room}. Shorten one of them."
            )
    written = sample(lm, [tokens_of[prompt] for prompt in prompts], settings, label)
    return [decoded(lm, request) for request in written]


@torch.no_grad()
def sample(
    lm: LanguageModel,
    prompts: Sequence[tuple[int, ...]],
    settings: Sampling,
    label: str | None = None,
) -> list[Request]:
    """Return each prompt's tokens, followed from `start` by those that the model chose."""
    waiting = sorted(range(len(prompts)), key=lambda row: (len(prompts[row]), prompts[row]))
    written: dict[int, Request] = {}
    size = _batch_size(lm, max(map(len, prompts), default=0) + settings.most_tokens)

    def write_next(rows: int) -> int:
        some = waiting[len(written) :][:rows]
        batch = _Batch(lm, {row: prompts[row] for row in some}, settings)
        written.update(batch.write())
        return rows

    with (
        Progress(len(prompts), label, "reply") as bar,
        lm.scorer.precision(),
        precision.bf16_cache(lm.network),
    ):
        while len(written) < len(prompts):
            size = placement.within_memory(write_next, size)
            bar.update(len(written) - bar.done)
    return [written[row] for row in range(len(prompts))]


def _batch_size(lm: LanguageModel, length: int) -> int:
    each, free = memory.generation_bytes(lm.scorer, length), placement.free_bytes(lm.device)
    if free is None:
        return max(min(_CPU_ROWS, int(4e9 // each)), 1)
    return max(min(_MOST_ROWS, int(0.7 * free // each)), 1)


class _Batch:
    """Rows that advance together, one position at a time."""

    def __init__(
        self, lm: LanguageModel, prompts: dict[int, tuple[int, ...]], settings: Sampling
    ) -> None:
        self._lm, self._prompts, self._settings = lm, prompts, settings
        self._chances = {row: np.random.default_rng([settings.seed, row]) for row in prompts}
        self._ends = set(lm.network.generation_config.eos_token_id or [])
        if lm.is_chat_model:
            self._ends.update(lm.encoder.end_of_turn())
        self._cache: Any = None
        takes = inspect.signature(type(lm.network).forward).parameters
        self._options = {"logits_to_keep": 1} if "logits_to_keep" in takes else {}

    def write(self) -> dict[int, Request]:
        place = min(map(len, self._prompts.values()))
        logits = self._read_openings(place)
        texts = {row: list(prompt) for row, prompt in self._prompts.items()}
        active, done = list(texts), set()
        while True:
            numbers = [self._number(row) if len(texts[row]) == place else 0 for row in active]
            for row, token in zip(active, self._drawn(logits, numbers), strict=True):
                if row not in done and len(texts[row]) == place:  # else it is still reading
                    texts[row].append(token)
                    if self._is_done(row, texts[row]):
                        done.add(row)
            going_on = [index for index, row in enumerate(active) if row not in done]
            if not going_on:
                return {r: Request(tuple(texts[r]), len(self._prompts[r])) for r in texts}
            if len(going_on) <= _STILL_WRITING * len(active):
                self._select(going_on)
                active = [active[index] for index in going_on]
            logits = self._forward([texts[row][: place + 1][-1:] for row in active])
            place += 1

    def _read_openings(self, length: int) -> torch.Tensor:
        """Read each prompt's first `length` tokens. Returns every row's logits for the next."""
        openings = sorted({prompt[:length] for prompt in self._prompts.values()})
        shared = min(common_prefix(openings[0], openings[-1]), length - 1)
        # Some architectures take only one token at a time once they have a cache.
        if shared < 2 or not self._lm.scorer.fast:
            shared = 0
        if shared:
            self._forward([openings[0][:shared]])
            self._select([0] * len(openings))
        logits = self._forward([opening[shared:] for opening in openings])
        places = [openings.index(prompt[:length]) for prompt in self._prompts.values()]
        self._select(places)
        return logits[places]

    def _forward(self, tokens: Sequence[Sequence[int]]) -> torch.Tensor:
        inputs = torch.tensor(tokens, device=self._lm.device)
        found = self._lm.network(inputs, cache=self._cache, use_cache=True, **self._options)
        self._cache = found.cache
        return found.logits[:, -1].float()

    def _select(self, rows: list[int]) -> None:
        self._cache.reorder_cache(torch.tensor(rows, device=self._lm.device))

    def _number(self, row: int) -> float:
        return self._chances[row].random()

    def _drawn(self, logits: torch.Tensor, numbers: list[float]) -> list[int]:
        """Return the token at which the running total of each row's chances passes its number."""
        totals = logits.div_(self._settings.temperature).softmax(-1).cumsum_(-1)
        if not totals[:, -1].isfinite().all():
            raise FloatingPointError("The model's scores are not finite.")
        wanted = totals.new_tensor(numbers)[:, None] * totals[:, -1:]
        return torch.searchsorted(totals, wanted).clamp(max=totals.shape[1] - 1)[:, 0].tolist()

    def _is_done(self, row: int, tokens: list[int]) -> bool:
        reply = tokens[len(self._prompts[row]) :]
        if reply[-1] in self._ends or len(reply) == self._settings.most_tokens:
            return True
        return self._settings.is_done(row, self._lm.tokenizer.decode(reply))
