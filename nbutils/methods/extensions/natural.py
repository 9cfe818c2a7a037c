"""Natural gradients: the change of a few layers that does the most while moving the model least.

How far a change moves the model's predictions is approximated, layer by layer, from the second
moments of the layer's inputs and of its output gradients (K-FAC; Martens and Grosse, 2015).
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers.pytorch_utils import Conv1D

from nbutils.errors import UnlearnError
from nbutils.model.loading import LanguageModel
from nbutils.model.network import blocks
from nbutils.model.tokens import Request
from nbutils.progress import Progress

Change = dict[str, Tensor]  # by the name of a weight
# Shares of the mean eigenvalue. They keep a step out of directions that the anchor barely shows.
_INPUT_DAMPING, _OUTPUT_DAMPING = 0.2, 0.1


def output_layers(network: Any, count: int) -> dict[str, Any]:
    """Return the layers to edit, by weight name: one from each of `count` evenly spread blocks.

    It is the block's last layer that writes to the residual stream.
    """
    names = {layer: name for name, layer in network.named_modules()}
    every, width = blocks(network), network.config.get_text_config().hidden_size
    layers = {}
    for index in np.unique(np.linspace(len(every) - 1, 0, count).round().astype(int)):
        writers = [layer for layer in every[index].modules() if _output_width(layer) == width]
        if writers:
            layers[f"{names[writers[-1]]}.weight"] = writers[-1]
    if not layers:
        raise UnlearnError("tv-calibrated finds no linear layer to edit in this model's blocks.")
    return layers


def _output_width(layer: Any) -> int | None:
    return layer.nf if isinstance(layer, Conv1D) else getattr(layer, "out_features", None)


def gradient(
    lm: LanguageModel,
    layers: dict[str, Any],
    requests: Sequence[Request],
    weights: np.ndarray,
    label: str | None,
) -> Change:
    """The gradient of the weighted sum of the requests' log-probabilities."""
    by_request = torch.tensor(weights, dtype=torch.float32)
    return lm.scorer.within_memory(
        lambda: _backward(lm, layers, requests, lambda batch: by_request[batch.request], label)
    )


def _backward(
    lm: LanguageModel,
    layers: dict[str, Any],
    requests: Sequence[Request],
    weigh: Any,
    label: str | None,
) -> Change:
    for layer in layers.values():
        layer.weight.grad = torch.zeros_like(layer.weight)
    with Progress(sum(request.scored for request in requests), label, "token") as bar:
        for batch in lm.scorer.batches(requests):
            lm.scorer(batch, [weigh(batch)])[0].backward()
            bar.update(len(batch.token))
    return {name: layer.weight.grad for name, layer in layers.items()}


class Curvature:
    """Which changes of the layers would move the model's predictions on the anchor text."""

    def __init__(
        self, lm: LanguageModel, layers: dict[str, Any], anchor: Sequence[Request], seed: int
    ) -> None:
        moments: dict[Any, list[Any]] = {layer: [0, 0] for layer in layers.values()}

        def watch(layer: Any, inputs: tuple[Tensor, ...], output: Tensor) -> None:
            # Added on the way back, which happens once even when activations are recomputed.
            def add(output_gradient: Tensor) -> None:
                for side, values in enumerate((inputs[0].detach(), output_gradient)):
                    rows = values.flatten(0, -2).float()
                    moments[layer][side] += rows.T @ rows

            output.register_hook(add)

        # With random signs, different tokens' gradients add up in their squares alone.
        random = torch.Generator().manual_seed(seed)

        def signs(batch: Any) -> Tensor:
            return torch.randint(2, batch.token.shape, generator=random) * 2.0 - 1

        hooks = [layer.register_forward_hook(watch) for layer in layers.values()]
        try:
            _backward(lm, layers, anchor, signs, "anchor")
        finally:
            for hook in hooks:
                hook.remove()
        tokens, self._inverses = sum(request.scored for request in anchor), {}
        for name, layer in layers.items():
            inputs, outputs = (moment / tokens for moment in moments.pop(layer))
            sides = _inverse(outputs, _OUTPUT_DAMPING), _inverse(inputs, _INPUT_DAMPING)
            self._inverses[name] = sides[::-1] if isinstance(layer, Conv1D) else sides

    def direction(self, slope: Change) -> Change:
        """The natural gradient: of all changes that gain as much, the one that moves the least."""
        return {
            name: left @ slope[name].to(left.device) @ right
            for name, (left, right) in self._inverses.items()
        }


def dot(first: Change, second: Change) -> float:
    return sum(
        float((value * second[name].to(value.device)).sum()) for name, value in first.items()
    )


class Compromise:
    """The mean of several curvatures' natural gradients, at right angles to the gradient `keep`.

    One anchor alone would leave its own kind of text in place by moving every other kind.
    """

    def __init__(self, curvatures: Sequence[Curvature], keep: Change) -> None:
        self._curvatures, self._keep = curvatures, keep
        self._keep_direction = self._blend(keep)

    def direction(self, slope: Change) -> Change:
        """Return the step for `slope`. On any model, its length by the curvatures is about one."""
        step = self._blend(slope)
        share = dot(step, self._keep) / max(dot(self._keep_direction, self._keep), 1e-30)
        return {name: step[name] - share * self._keep_direction[name] for name in step}

    def _blend(self, slope: Change) -> Change:
        steps = [curvature.direction(slope) for curvature in self._curvatures]
        gains = np.array([max(dot(step, slope), 1e-30) for step in steps])
        # Each step is scaled to the same gain, that of the costliest at unit length.
        scales = (gains.min() ** 0.5 / gains / len(steps)).tolist()
        scaled = list(zip(scales, steps, strict=True))
        return {name: torch.stack([x * step[name] for x, step in scaled]).sum(0) for name in slope}


def _inverse(moment: Tensor, damping: float) -> Tensor:
    moment.diagonal().add_(damping * moment.diagonal().mean() + 1e-20)
    return torch.cholesky_inverse(torch.linalg.cholesky(moment.cpu())).to(moment.device)
