"""Adapters on disk: merged into a network, or read as changes of its weights."""

import math
import re
from collections.abc import Iterable, Iterator
from itertools import dropwhile
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors.torch import load_file
from torch import Tensor
from transformers.pytorch_utils import Conv1D

from nbutils.errors import UnlearnError
from nbutils.files import read_json
from nbutils.model.checkpoint import Checkpoint

_LORA_KEY = re.compile(r"base_model\.model\.(.+)\.lora_([AB])\.weight")
# What may stand before a layer's name, depending on what wrapped the model in training.
_WRAPPERS = {"base_model", "model", "language_model", "module", "pretrained_model"}
_INSERTS = {"default", "modules_to_save", "_orig_mod"}  # and anywhere inside it


def text_model(network: Any) -> tuple[str, Any]:
    """The name and module of the trunk that reads text, which may stand beside a vision tower."""
    is_wrapper = network.config.get_text_config() is not network.config
    trunk = network.get_decoder() if is_wrapper else network.base_model
    return next(found for found in network.named_modules() if found[1] is trunk)


def mismatch(folder: Path, what: str) -> UnlearnError:
    return UnlearnError(f"{folder} was made for another model: this one has no {what}.")


def is_plain_lora(config: dict[str, Any], keys: Iterable[str]) -> bool:
    # Other initialisations move the base weights as well, which the adapter does not record.
    plain_start = config.get("init_lora_weights", True) in (True, False, "gaussian")
    return config.get("peft_type") == "LORA" and plain_start and all(map(_LORA_KEY.fullmatch, keys))


class LowRank(NamedTuple):
    """An adapter's change of a layer: it adds `inputs @ down.T @ up.T * scale` to the outputs."""

    down: Tensor
    up: Tensor
    scale: float


def lora_deltas(network: Any, folder: Path) -> Iterator[tuple[str, Tensor]]:
    for name, (down, up, scale) in lora_factors(network, folder):
        delta = up @ down * scale
        is_transposed = isinstance(network.get_submodule(name), Conv1D)
        yield f"{name}.weight", delta.T if is_transposed else delta


def lora_factors(network: Any, folder: Path) -> Iterator[tuple[str, LowRank]]:
    """Yield the name of each layer that the adapter in `folder` changes, and its change."""
    config = read_json(folder / "adapter_config.json")
    factors = _read_weights(network, folder)
    if not is_plain_lora(config, factors):
        raise UnlearnError(
            f"{folder} is more than a plain LoRA adapter. Merge it with PEFT's merge_and_unload(), "
            "and give the saved checkpoint instead."
        )
    layers, names = dict(network.named_modules()), _adapted_layers(factors)
    if unknown := [name for name in names if not hasattr(layers.get(name), "weight")]:
        raise mismatch(folder, f"linear layer {unknown[0]}")
    for name in names:
        down = factors[f"base_model.model.{name}.lora_A.weight"].float()
        up = factors[f"base_model.model.{name}.lora_B.weight"].float()
        patterns = (config.get("alpha_pattern") or {}).items()
        own_alphas = (alpha for key, alpha in patterns if re.fullmatch(rf"(.*\.)?({key})", name))
        alpha = next(own_alphas, config["lora_alpha"])
        rank = math.sqrt(len(down)) if config.get("use_rslora") else len(down)
        weight = layers[name].weight
        if weight.is_cuda:  # the factors are far smaller to send than their product
            down, up = down.to(weight.device), up.to(weight.device)
        yield name, LowRank(down, up, alpha / rank)


def merge_adapters(network: Any, source: Checkpoint) -> Any:
    """The network with `source` merged in, after any adapters that `source` stands on."""
    if source.base is None:
        return network
    from peft import PeftConfig, PeftModel, set_peft_model_state_dict

    network = merge_adapters(network, source.base)
    config = PeftConfig.from_pretrained(source.folder)
    weights = _read_weights(network, source.folder)
    if config.is_prompt_learning or config.is_adaption_prompt:
        raise UnlearnError(f"{source.name} is a kind of adapter that cannot be merged in weights.")
    if source.vocabulary:
        network.resize_token_embeddings(source.vocabulary, mean_resizing=False)
    names, layers = _adapted_layers(weights), dict(network.named_modules())
    if names and set(names) <= set(layers) and not getattr(config, "target_parameters", None):
        # Its own patterns may be written for another wrapper.
        config.target_modules, config.layers_to_transform = set(names), None
    adapted = PeftModel(network, config)
    report = set_peft_model_state_dict(adapted, weights)
    lacking = [key for key in report.missing_keys if adapted.base_model.prefix in key]
    unused = [key for key in report.unexpected_keys if "head.token_adapter" not in key]  # if tied
    unmatched = unused or lacking
    if unmatched:
        raise UnlearnError(
            f"{source.name} does not fit {source.base.name}: only one of them has {unmatched[0]}. "
            "Correct its base_model_name_or_path, or merge it where it was trained."
        )
    _untie_if_adapted(network)
    merged = adapted.merge_and_unload().requires_grad_(True)
    vars(merged).pop("peft_config", None)
    if merged.get_input_embeddings().weight is not merged.get_output_embeddings().weight:
        merged.config.tie_word_embeddings = False
    return merged


def _untie_if_adapted(network: Any) -> None:
    """An adapter on one of two tied layers would be merged into both."""
    ends = network.get_input_embeddings(), network.get_output_embeddings()
    if any(hasattr(layer, "lora_A") for layer in ends):
        head = getattr(ends[1], "base_layer", ends[1])
        head.weight = torch.nn.Parameter(head.weight.detach().clone())


def _adapted_layers(weights: Iterable[str]) -> list[str]:
    paths = (key.partition(".lora_")[0] for key in weights if ".lora_" in key)
    return sorted({path.removeprefix("base_model.model.") for path in paths})


def _read_weights(network: Any, folder: Path) -> dict[str, Tensor]:
    """An adapter's tensors, named as if it had been trained on this very network."""
    if (file := folder / "adapter_model.safetensors").exists():
        weights = load_file(file)
    else:
        weights = torch.load(folder / "adapter_model.bin", "cpu", weights_only=True)
    path, trunk = text_model(network)
    wrappers = _WRAPPERS | set(path.split("."))
    trunk_children = dict(trunk.named_children())

    def renamed(key: str) -> str:
        parts = [part for part in key.split(".") if part not in _INSERTS]
        rest = list(dropwhile(lambda part: part in wrappers, parts))
        if path and rest[0] in trunk_children:
            return ".".join(["base_model.model", path, *rest])
        if hasattr(network, rest[0]):
            return ".".join(["base_model.model", *rest])
        return ".".join(parts)

    return {renamed(key): weight for key, weight in weights.items()}
