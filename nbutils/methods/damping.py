"""Shaping an adapter's steps to the model in front of it, from a few of that model's own texts.

All text has some directions in common, and an adapter that works along those changes the model
everywhere. Layers and models also differ tenfold in how far a change moves the predictions.
"""

from collections.abc import Sequence
from itertools import cycle, islice

import torch
from peft.tuners.lora import LoraLayer
from torch import Tensor
from torch.nn.utils import parametrize

from nbutils.model.loading import LanguageModel
from nbutils.model.scoring import differentiable_logprobs
from nbutils.model.tokens import Request

_DAMPED = 64  # directions
_TEXTS, _TOKENS = 64, 24
_SENSITIVITY = 0.314  # of the whole adapter, once it is scaled. This sets the size of a step.


class Damping(torch.nn.Module):
    """Shrinks a matrix's rows along the directions in which a sample of vectors is largest."""

    def __init__(self, sample: Tensor) -> None:
        super().__init__()
        with torch.autocast("cpu", enabled=False):
            count = max(min(_DAMPED, min(sample.shape) // 4), 1)
            _, sizes, directions = torch.svd_lowrank(sample.float().cpu(), count)
        self.directions = directions.to(sample.device)
        self.cuts = (1 - sizes[-1] / sizes).nan_to_num().to(sample.device)

    def forward(self, weight: Tensor) -> Tensor:
        with torch.autocast(weight.device.type, enabled=False):
            return weight - (weight @ self.directions * self.cuts) @ self.directions.T


class _OutputDamping(Damping):
    """The same for a matrix's columns, which are what it writes."""

    def forward(self, weight: Tensor) -> Tensor:
        return super().forward(weight.T).T


class _Scaled(torch.nn.Module):
    def __init__(self, scale: float) -> None:
        super().__init__()
        self.scale = scale

    def forward(self, weight: Tensor) -> Tensor:
        return self.scale * weight


def _adapted_layers(lm: LanguageModel) -> list[LoraLayer]:
    return [layer for layer in lm.network.modules() if isinstance(layer, LoraLayer)]


@torch.no_grad()
def damp_inputs(lm: LanguageModel, texts: Sequence[Request]) -> None:
    """Keep each adapter from reading what these texts' inputs to its layer have in common."""
    dampings = {}

    def note(factor: torch.nn.Module, inputs: tuple[Tensor, ...]) -> None:
        dampings[factor] = Damping(inputs[0].flatten(0, -2))

    factors = [layer.lora_A["default"] for layer in _adapted_layers(lm)]
    hooks = [factor.register_forward_pre_hook(note) for factor in factors]
    tokens = [list(islice(cycle(text.tokens), _TOKENS)) for text in texts[:_TEXTS]]
    with lm.scorer.precision():
        lm.network.base_model(input_ids=torch.tensor(tokens, device=lm.device), use_cache=False)
    for hook in hooks:
        hook.remove()
    for factor, damping in dampings.items():
        parametrize.register_parametrization(factor, "weight", damping)


def even_out_steps(lm: LanguageModel, texts: Sequence[Request], damp_outputs: bool) -> None:
    """Scale each adapter so that a step moves the predictions of any model equally far.

    The texts are the model's own, so the squared gradient of their log-probability is the
    divergence that a small change causes (the Fisher information). With `damp_outputs`, an adapter
    also writes less along the directions in which that gradient is largest.
    """
    factors = [layer.lora_B["default"] for layer in _adapted_layers(lm)]
    # For each batch: the mean square of what a factor reads, and the gradient of what it writes.
    inputs: dict[torch.nn.Module, list[Tensor]] = {factor: [] for factor in factors}
    slopes: dict[torch.nn.Module, list[Tensor]] = {factor: [] for factor in factors}

    def note(factor: torch.nn.Module, given: tuple[Tensor, ...], output: Tensor) -> None:
        def note_slope(slope: Tensor) -> None:
            slopes[factor].append(slope.flatten(0, -2))

        inputs[factor].append(given[0].detach().float().square().mean())
        if output.requires_grad:
            output.register_hook(note_slope)

    hooks = [factor.register_forward_hook(note) for factor in factors]
    for first in range(0, len(texts), 8):
        some = [lm.encoder.keep_end(text) for text in texts[first : first + 8]]
        differentiable_logprobs(lm, some).sum().backward()
    for hook in hooks:
        hook.remove()
    lm.network.zero_grad()
    for factor in filter(slopes.get, factors):
        batches = [slope.float() for slope in slopes.pop(factor)]
        if damp_outputs:
            damping = _OutputDamping(torch.cat(batches))
            parametrize.register_parametrization(factor, "weight", damping)
            batches = [damping(slope.T).T for slope in batches]
        steepness = torch.stack([slope.square().sum(-1).mean() for slope in batches]).mean()
        squared = float(torch.stack(inputs[factor]).mean() * steepness)
        # The layers' divergences add up, so each gets an equal share of the whole.
        scale = _SENSITIVITY / (squared * len(factors)) ** 0.5 if squared > 0 else 1.0
        parametrize.register_parametrization(factor, "weight", _Scaled(scale))


def multiply_in(lm: LanguageModel) -> None:
    """Multiply all damping and scaling into the adapters' weights, which leaves plain LoRA."""
    for layer in _adapted_layers(lm):
        for factor in layer.lora_A["default"], layer.lora_B["default"]:
            if parametrize.is_parametrized(factor):
                parametrize.remove_parametrizations(factor, "weight")
                factor.weight.data = factor.weight.data.contiguous()
