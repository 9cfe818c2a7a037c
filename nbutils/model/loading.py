"""Loading a causal language model, in the precision asked for, onto the devices at hand."""

import copy
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from transformers.activations import NewGELUActivation

from nbutils.errors import UnlearnError
from nbutils.model import emulation, memory, precision, scoring
from nbutils.model.checkpoint import Checkpoint
from nbutils.model.forward import Scorer, fast_path_is_exact
from nbutils.model.network import ModelFiles, miniature, read_network
from nbutils.model.placement import check_machine, free_memory
from nbutils.model.tokens import Encoder, Request, encoder_for, encoder_of, load_encoder
from nbutils.params import Compute, Params
from nbutils.progress import remark

_LARGEST_DEMONSTRATION = 200_000_000


@dataclass(frozen=True, repr=False)
class LanguageModel:
    network: Any  # the transformers model
    encoder: Encoder
    scorer: Scorer
    checkpoint: Checkpoint

    @property
    def device(self) -> torch.device:
        return self.network.get_input_embeddings().weight.device

    @property
    def tokenizer(self) -> Any:
        return self.encoder.tokenizer

    @property
    def is_chat_model(self) -> bool:
        return bool(self.tokenizer.chat_template)

    def logprobs(self, texts: Iterable[str], contexts: Iterable[str] | None = None) -> np.ndarray:
        """The total log-probability of each text, as a sentence or after its context."""
        return scoring.logprobs(self, self._requests(texts, contexts))

    def differentiable_logprobs(
        self, texts: Iterable[str], contexts: Iterable[str] | None = None
    ) -> torch.Tensor:
        """The same as a tensor with gradients, to build a loss from."""
        return scoring.differentiable_logprobs(self, self._requests(texts, contexts))

    def score(self, requests: Sequence[Request], label: str | None = None) -> np.ndarray:
        """The total log-probability of each request's scored tokens."""
        return scoring.logprobs(self, requests, label)

    def _requests(self, texts: Iterable[str], contexts: Iterable[str] | None) -> list[Request]:
        if isinstance(texts, str) or isinstance(contexts, str):
            raise UnlearnError("Give texts and contexts as lists, even if there is only one.")
        texts = list(texts)
        if contexts is None:
            contexts = [""] * len(texts)
        pairs = zip(contexts, texts, strict=True)
        return [self.encoder.continuations(context, text)[0] for context, text in pairs]

    def __repr__(self) -> str:
        size = sum(weight.numel() for weight in self.network.parameters()) / 1e6
        path = "fast" if self.scorer.fast else "plain"
        return f"{self.checkpoint.name}: {size:,.0f}M weights on {self.device}, {path} scoring"


def load_model(params: Params, stage: str = "evaluation") -> LanguageModel:
    """The model that `params` names, spread over several GPUs only if that stage needs them."""
    return load_files(ModelFiles(params), stage=stage)


def load_files(
    files: ModelFiles, encoder: Encoder | None = None, stage: str = "evaluation"
) -> LanguageModel:
    """Like `load_model`, for files that are already located, and perhaps a loaded tokenizer."""
    params = files.params
    check_machine(params, [stage])
    source, encoder = files.checkpoint, encoder or encoder_of(files)
    free_memory()
    # cuDNN's attention builds a new graph for each shape, and ours hardly ever repeat.
    torch.backends.cuda.enable_cudnn_sdp(False)
    half = precision.resolved(files.compute) == precision.BF16_WEIGHTS
    dtype = files.config.dtype if half and files.is_stored_in_half else torch.float32
    network = read_network(files, dtype, memory.device_map(files, stage))
    if any(weight.is_meta for weight in network.parameters()):
        raise UnlearnError(f"{source.name} does not fit on these GPUs. Use more of them.")
    if half:
        precision.to_bf16_weights(network)
    return assemble(network, encoder, source, files.compute)


def load_demonstration_model(params: Params) -> LanguageModel:
    """The model for a notebook's worked example: itself if small, else a random miniature.

    It is on the CPU, so that a notebook can keep it without taking room on a GPU.
    """
    on_cpu = params.compute.model_copy(update={"device": "cpu"})
    params = params.model_copy(update={"compute": on_cpu})
    params = precision.with_float32_weights(params)  # the examples change weights in place
    files = ModelFiles(params)
    size = sum(weight.numel() for weight in files.empty_network.parameters())
    if params.num_processes == 1 and size <= _LARGEST_DEMONSTRATION:
        return load_files(files)
    remark("The worked example uses two layers of this architecture, with random weights.")
    source = Checkpoint("a random miniature", files.checkpoint.root.folder)
    return assemble(miniature(files), encoder_of(files), source, params.compute)


@contextmanager
def borrowed(network: Any, tokenizer: Any, params: Params) -> Iterator[LanguageModel]:
    """A user's model in memory, on its own device and in its own precision. It is left as found."""
    if not hasattr(network, "modules"):
        raise UnlearnError(f"Give a name, a folder or a model, not a {type(network).__name__}.")
    modes = {layer: layer.training for layer in network.modules()}
    network = getattr(network, "_orig_mod", network)  # what torch.compile wraps
    if hasattr(network, "get_base_model"):  # a PEFT model: its adapters sit inside that one
        if network.active_peft_config.is_prompt_learning:
            raise UnlearnError("An adapter that learns a prompt cannot be scored. Use LoRA.")
        network = network.get_base_model()
    if not isinstance(network, transformers.GenerationMixin) or network.config.is_encoder_decoder:
        raise UnlearnError(
            f"{type(network).__name__} is not a causal language model. "
            "Load it with transformers.AutoModelForCausalLM."
        )
    if tokenizer is None and not network.name_or_path:
        raise UnlearnError("This model was not loaded from any files, so give its tokenizer too.")
    tokenizer = load_encoder(params).tokenizer if tokenizer is None else copy.deepcopy(tokenizer)
    encoder = encoder_for(tokenizer, network.config.get_text_config(), params)
    sampling = network.generation_config
    try:
        yield _wrap(network, encoder, Checkpoint(params.model, Path()), params.compute)
    finally:
        network.generation_config = sampling
        for layer, training in modes.items():
            layer.training = training


def assemble(
    network: Any, encoder: Encoder, source: Checkpoint, compute: Compute, fast: bool | None = None
) -> LanguageModel:
    _fuse_gelu(network)
    return _wrap(network, encoder, source, compute, fast)


def _wrap(
    network: Any, encoder: Encoder, source: Checkpoint, compute: Compute, fast: bool | None = None
) -> LanguageModel:
    network.eval()
    # A checkpoint's own sampling settings would make "greedy" mean something else for each model.
    network.generation_config = transformers.GenerationConfig(
        eos_token_id=_end_tokens(network, encoder) or None, pad_token_id=encoder.pad
    )
    sliced = False
    if fast is None:
        fast = fast_path_is_exact(network)
        sliced = fast or fast_path_is_exact(network, trees=False)
    # An empty network is about to be sharded, in float32: there, autocast is the way to bf16.
    is_sharded = network.device.type == "meta"
    bf16 = precision.resolved(compute) != "float32" if is_sharded else compute.precision == "bf16"
    scorer = Scorer(network, fast, memory.default_batch_tokens(compute), bf16, sliced)
    if (bf16 or scorer.half_type) and network.device.type == "cpu" and emulation.is_needed():
        emulation.install()
    memory.size_batches(scorer, compute)
    return LanguageModel(network, encoder, scorer, source)


def _end_tokens(network: Any, encoder: Encoder) -> list[int]:
    """Return every token that ends a text or a turn. A chat model's files often disagree on it."""
    named = network.generation_config.eos_token_id
    ends = [*(named if isinstance(named, list) else [named]), encoder.tokenizer.eos_token_id]
    if encoder.chat:
        ends += encoder.end_of_turn()
    return sorted({token for token in ends if token is not None})


def _fuse_gelu(network: Any) -> None:
    """Replace GPT-2's activation, which takes eight operations, with PyTorch's equivalent."""
    for name, layer in list(network.named_modules()):
        if isinstance(layer, NewGELUActivation):
            network.set_submodule(name, torch.nn.GELU(approximate="tanh"))
