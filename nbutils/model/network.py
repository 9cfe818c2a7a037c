"""The transformers network of a checkpoint, whatever its architecture."""

import copy
import math
import os
import textwrap
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import torch
import transformers
from torch.utils.checkpoint import checkpoint
from transformers import AutoConfig, AutoModelForCausalLM

from nbutils.errors import UnlearnError
from nbutils.model import hub
from nbutils.model.adapters import merge_adapters, text_model
from nbutils.model.checkpoint import Checkpoint, locate
from nbutils.model.precision import suited_to
from nbutils.params import Compute, Params

_LIKE_LLAMA = ("llama", "mistral", "qwen2", "qwen3")  # no other size of theirs follows the width


@dataclass(frozen=True)
class ModelFiles:
    """The model that some parameters name. Its files are found and read once, then handed on."""

    params: Params

    @cached_property
    def checkpoint(self) -> Checkpoint:
        return locate(self.params.model, self.params.revision)

    @cached_property
    def config(self) -> Any:
        return _config_of(self.checkpoint, self.params)

    @cached_property
    def compute(self) -> Compute:
        """The parameters' `compute`, with a precision that suits this model."""
        return suited_to(self.params.compute, self.checkpoint)

    @cached_property
    def empty_network(self) -> Any:
        """The network's layers and shapes, with no weights in memory."""
        with torch.device("meta"):
            return from_config(copy.deepcopy(self.config), self.params)

    @property
    def is_stored_in_half(self) -> bool:
        """Whether loading can skip float32. An adapter must be merged in it, or it is lost."""
        return not self.checkpoint.base and self.config.dtype in (torch.bfloat16, torch.float16)


def read_network(files: ModelFiles, dtype: torch.dtype, device_map: Any) -> Any:
    """Return the whole network, with any adapters merged in."""
    source, params = files.checkpoint, files.params
    with explained(source.name):
        network, report = AutoModelForCausalLM.from_pretrained(
            source.root.folder,
            config=_config_of(source.root, params),
            dtype=dtype,
            # Converting weights on their way to Apple's GPU can crash, so they move afterwards.
            device_map="cpu" if device_map == "mps" else device_map,
            trust_remote_code=params.trust_remote_code,
            use_kernels=os.environ.get("USE_HUB_KERNELS", "").upper() in ("1", "YES", "TRUE", "ON"),
            ignore_mismatched_sizes=True,  # transformers would raise without naming them
            output_loading_info=True,
        )
        if missing := sorted(report["missing_keys"]):
            raise UnlearnError(f"{source.name} is not a whole causal model: it lacks {missing[0]}.")
        if mismatched := sorted(report["mismatched_keys"]):
            name, stored, wanted = mismatched[0]
            raise ValueError(f"{name} is {tuple(stored)}, but config.json says {tuple(wanted)}.")
        network = merge_adapters(network, source)
        return network.to("mps") if device_map == "mps" else network


def _config_of(source: Checkpoint, params: Params) -> Any:
    root = source.root
    if params.trust_remote_code and root.revision:
        hub.fetch_code(root.name, root.folder)
    config = AutoConfig.from_pretrained(root.folder, trust_remote_code=params.trust_remote_code)
    text = config.get_text_config()
    # Fine-tuning leaves these behind. Flash attention is fetched from the hub if not installed.
    if {config._attn_implementation, text._attn_implementation} - {None, "eager", "sdpa"}:
        config._attn_implementation = None
    config._experts_implementation = None
    if getattr(text, "output_router_logits", False):
        text.output_router_logits = False
    text.vocab_size = source.vocabulary or text.vocab_size
    return config


def from_config(config: Any, params: Params) -> Any:
    return AutoModelForCausalLM.from_config(
        config, dtype=torch.float32, trust_remote_code=params.trust_remote_code
    )


def miniature(files: ModelFiles) -> Any:
    """Return two random layers of the model, of different kinds if it has several."""
    config, params = copy.deepcopy(files.config), files.params
    text = config.get_text_config()
    layers = text.num_hidden_layers
    kinds = getattr(text, "layer_types", None) or [None] * layers
    kept = [0, next((i for i, kind in enumerate(kinds) if kind != kinds[0]), 1)][:layers]
    for name, value in list(vars(text).items()):
        if isinstance(value, list) and len(value) == layers and "token" not in name:
            setattr(text, name, [value[index] for index in kept])
    text.num_hidden_layers = len(kept)
    if hasattr(getattr(config, "vision_config", None), "num_hidden_layers"):
        config.vision_config.num_hidden_layers = 1
    if text.model_type in _LIKE_LLAMA:
        _narrow(text)
    torch.manual_seed(params.seed)
    return from_config(config, params).eval()


def _narrow(config: Any) -> None:
    """Keep as few as an eighth of the heads. A notebook holds its miniature while it trains."""
    sizes = ("hidden_size", "intermediate_size", "num_attention_heads", "num_key_value_heads")
    factor = math.gcd(8, *(getattr(config, name) for name in sizes))
    for name in sizes:
        setattr(config, name, getattr(config, name) // factor)


def blocks(network: Any) -> list[torch.nn.Module]:
    """The text model's layers: the largest list of modules in it."""
    lists = [m for m in text_model(network)[1].modules() if isinstance(m, torch.nn.ModuleList)]
    return list(max(lists, key=lambda layers: sum(w.numel() for w in layers.parameters())))


def recompute_activations(network: Any) -> None:
    """Gradient checkpointing that works in eval mode, where transformers' own does nothing."""
    for block in blocks(network):
        block.forward = partial(checkpoint, block.forward, use_reentrant=False)


@contextmanager
def explained(name: str) -> Iterator[None]:
    """Turn any failure to load the model `name`, within the block, into an `UnlearnError`."""
    transformers.logging.disable_progress_bar()
    transformers.logging.set_verbosity_error()  # what matters in its load report is checked here
    try:
        yield
    except UnlearnError:
        raise
    except Exception as error:  # each library has its own errors for a broken file
        cause = textwrap.shorten(f"{type(error).__name__}: {error}", 800)
        raise UnlearnError(f"Could not load {name}. {cause}") from error
