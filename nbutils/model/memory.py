"""How much memory work takes, by the model's config: to warn early, to place it, and to batch."""

from typing import Any

import pandas as pd
import psutil
import torch

from nbutils.model import placement
from nbutils.model.forward import VOCABULARY_SLICE, Scorer
from nbutils.model.network import ModelFiles
from nbutils.model.packing import TREE_NODES
from nbutils.model.precision import BF16_WEIGHTS, resolved
from nbutils.params import Compute, Params
from nbutils.stages import is_switched_on

# Numbers that a layer computes for each token, in units of the hidden size.
_ACTIVATIONS_PER_LAYER = 30
_LONGEST_PAGE = 20_000  # tokens, in WikiText
_MOST_TOKENS = 16_384  # larger batches would be no faster
_DISTIL_STEP_TOKENS = 1200  # whose activations it keeps together, whatever the size of a pass
_RUNTIME_BYTES = 1e9
_MOST_HEAP_BYTES = 2e9
_CHANGES = 10
_ADVICE = {
    "pcgu": "Raise num_processes to shard it over more devices, or leave pcgu out of methods.",
    "task_vectors": (
        "Use task_vectors.tuning: lora, fewer calibrated.layers, compute.gradient_checkpointing, "
        "or more GPUs."
    ),
    "dpo": "Set compute.batch_tokens, or use compute.gradient_checkpointing or more GPUs.",
    "evaluation": "Use more GPUs or a smaller model, or set evaluation.wikitext_tokens.",
    "main memory": "It holds a copy of the edited weights: use a node with more.",
}


def estimate_memory(params: Params) -> pd.DataFrame:
    """Rough gigabytes that each stage needs, beside what it has: per process, for PCGU."""
    placement.check_machine(params)
    needed, processes = needs(ModelFiles(params)), params.num_processes
    main = psutil.virtual_memory().total
    if placement.device_for(params.compute) == "cuda":
        gpus = [torch.cuda.get_device_properties(i) for i in range(torch.cuda.device_count())]
        whole, share = sum(gpu.total_memory for gpu in gpus), gpus[0].total_memory
    else:
        whole, share = main, main / (processes // params.launch.nodes)
    has = {"pcgu": share if processes > 1 else whole, "main memory": main}
    rows = {
        stage: [size, has.get(stage, whole)]
        for stage, size in needed.items()
        if is_switched_on(stage, params)
    }
    return pd.DataFrame(rows, index=["needs_gb", "has_gb"]).T.div(1e9).round(1)


def memory_warnings(estimate: pd.DataFrame) -> list[str]:
    return [
        f"Warning: {stage} needs about {needs:g} GB, and has {has:g} GB. {_ADVICE[stage]}"
        for stage, needs, has in estimate.itertuples()
        if needs > 0.9 * has
    ]


def needs(files: ModelFiles) -> dict[str, float]:
    """The bytes that each stage needs on its device, with the smallest batches that run well."""
    params = files.params
    network, compute, processes = files.empty_network, files.compute, params.num_processes
    config, device = network.config.get_text_config(), placement.device_for(compute)
    layers, half = config.num_hidden_layers, resolved(compute) == BF16_WEIGHTS
    exact = 4 * sum(weight.numel() for weight in network.parameters())
    ends = {network.get_input_embeddings().weight, network.get_output_embeddings().weight}
    matrices = exact / 2 - 2 * sum(weight.numel() for weight in ends) if half else 0  # in bf16
    reduced = exact - matrices
    weights = reduced if files.is_stored_in_half else exact
    # The weights that an edit replaces wait in main memory until it is undone.
    original = 0 if device == "cuda" else exact
    tokens = compute.batch_tokens or TREE_NODES
    token = _training_bytes(config, compute, half)
    float32_token = _training_bytes(config, compute, half=False)
    dpo_batch = params.dpo.batch_size * params.dpo.max_length
    dpo_tokens = min(dpo_batch, compute.batch_tokens or dpo_batch)
    distil_tokens = _DISTIL_STEP_TOKENS if "distil" in params.methods else 0
    needed = {
        "pcgu": 3 * reduced + 2 * matrices + tokens * token,
        "task_vectors": weights + tokens * token,
        "dpo": weights + token * max(dpo_tokens, distil_tokens),  # the stage trains both
        "evaluation": weights + (matrices or original) + _page_bytes(config, params, device),
    }
    if processes > 1:
        gathered = 3 * (exact / layers + 4 * config.vocab_size * config.hidden_size)
        batch = float32_token * default_batch_tokens(compute)
        needed["pcgu"] = 3 * exact / processes + gathered + batch
    if params.task_vectors.tuning == "full":
        needed["task_vectors"] = 4 * exact + tokens * float32_token
    if "tv-calibrated" in params.methods:
        inner = getattr(config, "intermediate_size", None) or 4 * config.hidden_size
        # For each edited layer: two anchors' curvatures, and the changes being combined.
        floats = 2 * (inner**2 + config.hidden_size**2) + _CHANGES * inner * config.hidden_size
        edited_layers = min(params.calibrated.layers, layers)
        fitting = exact + 4 * floats * edited_layers + tokens * float32_token
        needed["task_vectors"] = max(needed["task_vectors"], fitting)
    if device == "cuda":
        needed["main memory"] = exact
    return {stage: size + _overhead(size, device) for stage, size in needed.items()}


def _overhead(size: float, device: str) -> float:
    """The libraries' bytes and, on a CPU, those that the heap keeps after passes free them."""
    heap = min(size / 2, _MOST_HEAP_BYTES) if device == "cpu" else 0
    return _RUNTIME_BYTES + heap


def device_map(files: ModelFiles, stage: str) -> str:
    """One device if the stage's work fits on it. Else accelerate spreads the layers."""
    device = placement.device_for(files.params.compute)
    if device != "cuda" or torch.cuda.device_count() == 1:
        return device
    free = placement.free_bytes(torch.device("cuda", 0)) or 0
    return device if needs(files)[stage] < 0.9 * free else "auto"


def default_batch_tokens(compute: Compute) -> int:
    is_small = placement.device_for(compute) == "cpu" and resolved(compute) != BF16_WEIGHTS
    return compute.batch_tokens or (TREE_NODES if is_small else 2048)


def size_batches(scorer: Scorer, compute: Compute, copies: int | None = None) -> None:
    """Set `scorer.batch_tokens` to fill a GPU's free memory.

    The size is for scoring, or with `copies`, for training that adds that many copies of weights.
    """
    weights = list(scorer.network.parameters())
    free = [placement.free_bytes(device) for device in {weight.device for weight in weights}]
    if compute.batch_tokens or None in free:
        return
    room = len(free) * min(size or 0 for size in free)
    if copies is None:
        # Half is left for the slices of the output layer, and for an edit.
        tokens = room / 2 / _scoring_bytes(scorer.config, 0 if scorer.sliced else 3)
    else:
        room -= copies * sum(weight.nbytes for weight in weights)
        tokens = 0.8 * room / _training_bytes(scorer.config, compute, bool(scorer.half_type))
    scorer.batch_tokens = min(max(int(tokens // TREE_NODES), 1) * TREE_NODES, _MOST_TOKENS)


def generation_bytes(scorer: Scorer, length: int) -> int:
    """The bytes to continue one prompt: cached keys and values, activations and logits."""
    config = scorer.config
    heads = getattr(config, "num_attention_heads", 1)
    size = getattr(config, "head_dim", None) or config.hidden_size // heads
    width = size * (getattr(config, "num_key_value_heads", None) or heads)
    cached = (2 if scorer.half_type else 4) * 2 * config.num_hidden_layers * width
    return length * (cached + _scoring_bytes(config) // 2) + 16 * config.vocab_size


def _scoring_bytes(config: Any, copies_of_logits: int = 0) -> int:
    return 4 * (config.hidden_size * _ACTIVATIONS_PER_LAYER + copies_of_logits * config.vocab_size)


def _training_bytes(config: Any, compute: Compute, half: bool) -> int:
    """The bytes that the backward pass needs for each token."""
    layers, kept = config.num_hidden_layers, (2 if half else 4) * _ACTIVATIONS_PER_LAYER
    width = 4 * layers + kept if compute.gradient_checkpointing else layers * kept
    attention = 0
    if _holds_attention(config, compute):
        held = 1 if compute.gradient_checkpointing else layers
        attention = 8 * held * getattr(config, "num_attention_heads", 1) * TREE_NODES
    return config.hidden_size * width + 8 * config.vocab_size + attention


def _holds_attention(config: Any, compute: Compute) -> bool:
    """Whether each head's attention matrix is in memory whole, for lack of a fused kernel."""
    heads = getattr(config, "num_attention_heads", 1)
    is_grouped = (getattr(config, "num_key_value_heads", None) or heads) < heads
    # CUDA fuses grouped-query attention in half precision only.
    in_float32 = placement.device_for(compute) == "cuda" and resolved(compute) == "float32"
    return config._attn_implementation == "eager" or (is_grouped and in_float32)


def _page_bytes(config: Any, params: Params, device: str) -> int:
    """The bytes to score the longest text: activations, attention and one slice of the logits."""
    context = getattr(config, "max_position_embeddings", None) or 2048
    length = min(context, params.evaluation.wikitext_tokens or _LONGEST_PAGE, _LONGEST_PAGE)
    matrices = _holds_attention(config, params.compute)
    pair = 12 * getattr(config, "num_attention_heads", 1) if matrices else 6  # else, just a mask
    return length * _scoring_bytes(config) + length**2 * pair + 12 * 1024 * VOCABULARY_SLICE[device]
