"""Which layers of a network take a LoRA adapter."""

import re
from collections.abc import Sequence
from typing import Any

import torch
from transformers.pytorch_utils import Conv1D

from nbutils.errors import UnlearnError
from nbutils.model.adapters import text_model

_FEED_FORWARD = re.compile(r"mlp|moe|ffn|feed_forward|expert|router")


def adaptable_layers(network: Any) -> list[str]:
    """The text model's linear layers, less those whose adapter would not train or not merge."""
    path, trunk = text_model(network)
    # PEFT takes a feed-forward layer's name to mean the experts too, which are not layers.
    has_experts = any("expert" in name for name, _ in trunk.named_modules())
    names = []
    for name, layer in trunk.named_modules(prefix=path):
        parent, _, own = name.rpartition(".")
        # Mamba uses the weights of its other projections without calling them.
        bypassed = own != "in_proj" and hasattr(network.get_submodule(parent), "D")
        mixed = has_experts and _FEED_FORWARD.search(name)
        is_head = layer is network.get_output_embeddings()
        if isinstance(layer, torch.nn.Linear | Conv1D) and not (bypassed or mixed or is_head):
            names.append(name)
    return names


def lora_targets(network: Any, wanted: Sequence[str] = ()) -> list[str]:
    """The layers that `wanted` names; else PEFT's choice for the architecture; else all."""
    layers = adaptable_layers(network)
    every_module = [name for name, _ in network.named_modules()]
    for target in wanted:
        if not _named(layers, [target]):
            exists = _named(every_module, [target])
            reason = "such layers take no adapter here" if exists else "the model has no such layer"
            choices = ", ".join(_short_names(layers))
            raise UnlearnError(
                f"target_modules names '{target}', but {reason}. Choose from {choices}; "
                "or, to change every weight, use task_vectors.tuning: full."
            )
    if not wanted:
        from peft.utils import TRANSFORMERS_MODELS_TO_LORA_TARGET_MODULES_MAPPING as USUAL

        wanted = USUAL.get(network.config.get_text_config().model_type, [])
    chosen = _named(layers, wanted) or layers
    # Short names suit any wrapper and any server, so use them unless they match other layers too.
    short = _short_names(chosen)
    return short if _named(every_module, short) == chosen else chosen


def _short_names(names: list[str]) -> list[str]:
    return sorted({name.rpartition(".")[2] for name in names})


def _named(names: list[str], targets: Sequence[str]) -> list[str]:
    return [name for name in names if f".{name}".endswith(tuple(f".{t}" for t in targets))]
