"""TRL's DPO trainer: offline, on our own tokens, and with a limit on the tokens of one pass."""

from typing import Any

import torch
from torch import Tensor
from trl import DPOTrainer

_Batch = dict[str, Tensor]  # the chosen rows and then the rejected ones, padded on the right


class Trainer(DPOTrainer):
    def __init__(self, batch_tokens: int | None, **settings: Any) -> None:
        super().__init__(**settings)
        self._batch_tokens, self._passes = batch_tokens, 1

    def training_step(self, model: Any, batch: _Batch, *others: Any) -> Tensor:
        parts = passes(batch, self._batch_tokens) if self._batch_tokens else [batch]
        self._passes, step = len(parts), super().training_step
        return torch.stack([step(model, part, *others) for part in parts]).sum()

    def compute_loss(self, *args: Any, **options: Any) -> Tensor:
        return super().compute_loss(*args, **options) / self._passes

    def _send_telemetry(self) -> None:
        """TRL reports each training run to the hub. A run on local files needs no network."""

    def _prepare_dataset(self, dataset: Any, *_: Any, **__: Any) -> Any:
        return dataset  # it is in tokens already


def passes(batch: _Batch, most_tokens: int) -> list[_Batch]:
    """Return the batch in parts of at most so many tokens, or else of one pair.

    Pairs of like length go together, which saves most of the padding. All parts have as many pairs,
    so that the mean of their means is the batch's.
    """
    lengths = batch["attention_mask"].sum(1).view(2, -1).amax(0)
    pairs = len(lengths)
    fitting = most_tokens // (2 * int(lengths.max()))
    size = max((size for size in range(1, fitting + 1) if pairs % size == 0), default=1)
    parts = []
    for some in lengths.argsort(stable=True).split(size):
        rows, width = torch.cat([some, some + pairs]), int(lengths[some].max())
        parts.append({name: values[rows, :width] for name, values in batch.items()})
    return parts
