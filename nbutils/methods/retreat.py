"""Noticing that a training is going wrong, and going back to where it was sound."""

import math
from collections.abc import Mapping

import torch
from torch import Tensor

_TOO_FAR = 0.2  # nats a token from the base model. A usable edit ends twenty times closer.
_CUT = 4  # times by which the rate falls at each retreat
_MOST_RETREATS = 5


class Retreat:
    """Keeps the last sound weights and moments. All is in tensors, to be checkpointed."""

    def __init__(self, training: Mapping[str, Tensor]) -> None:
        self._training = training
        self._sound = {name: tensor.clone() for name, tensor in training.items()}
        self._count = torch.tensor(0)
        self.state = {f"{name}/sound": tensor for name, tensor in self._sound.items()}
        self.state["retreats"] = self._count

    @property
    def slowing(self) -> float:
        """The share of the learning rate that is left."""
        return _CUT ** -int(self._count)

    def is_needed(self, measures: Mapping[str, float]) -> bool:
        return measures["drift"] > _TOO_FAR or not math.isfinite(sum(measures.values()))

    def note(self, measures: Mapping[str, float]) -> None:
        """Keep the present weights if they are well inside the limit, so that going back helps."""
        if measures["drift"] < _TOO_FAR / _CUT:
            for name, tensor in self._training.items():
                self._sound[name].copy_(tensor)

    def go_back(self, measures: Mapping[str, float]) -> dict[str, float]:
        """Return the step's measures. Their loss is NaN if it is time to give up."""
        self._count += 1
        for name, tensor in self._training.items():
            tensor.copy_(self._sound[name])
        finite = {name: value for name, value in measures.items() if math.isfinite(value)}
        finite["retreats"] = int(self._count)
        if self._count > _MOST_RETREATS:
            finite["loss"] = math.nan
        return finite
