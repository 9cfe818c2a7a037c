"""Parameters that are wrong only for a certain model, refused before any training."""

from typing import Any

from nbutils.errors import UnlearnError
from nbutils.model.adapters import lora_deltas
from nbutils.model.checkpoint import Checkpoint, locate
from nbutils.model.network import ModelFiles, explained
from nbutils.model.targets import lora_targets
from nbutils.model.tokens import Encoder
from nbutils.params import Params

_SHAPE = ("model_type", "num_hidden_layers", "hidden_size", "num_attention_heads", "vocab_size")


def check_against_model(params: Params, encoder: Encoder) -> None:
    with explained(params.model):
        network = ModelFiles(params).empty_network
    if targets := [*params.task_vectors.target_modules, *params.dpo.target_modules]:
        lora_targets(network, targets)
    encoder.encode([encoder.tokenizer.eos_token or ""], bos=True)  # both need their embeddings
    if encoder.chat:
        _check_room_for_replies(params, encoder)
    lengths = {
        "generation.max_new_tokens": params.generation.max_new_tokens,
        "evaluation.triviaqa_answer_tokens": params.evaluation.triviaqa_answer_tokens,
    }
    for name, tokens in lengths.items():
        if tokens >= encoder.context_length:
            raise UnlearnError(f"{name} must be below the context of {encoder.context_length}.")
    if params.task_vectors.biased_model:
        check_biased_model(params, locate(params.task_vectors.biased_model))
    if "pcgu" in params.methods:
        check_shardable(params)


def _check_room_for_replies(params: Params, encoder: Encoder) -> None:
    """Refuse a system prompt so long that it leaves a method no tokens to learn from."""
    opening = len(encoder.encode([encoder.turn().prompt])[0])
    for name, longest, methods in [
        ("task_vectors", params.task_vectors.max_length, ("tv-2k", "tv-14k", "tv-contrastive")),
        ("dpo", params.dpo.max_length, ("dpo",)),
    ]:
        if opening >= longest and params.methods_to_run(*methods):
            raise UnlearnError(
                f"The chat takes {opening} tokens before a reply begins. Raise {name}.max_length."
            )


def check_shardable(params: Params) -> None:
    if params.num_processes > 1 and locate(params.model, params.revision).base:
        raise UnlearnError("Sharding needs a whole checkpoint: merge the adapter into its base.")


def check_biased_model(params: Params, biased: Checkpoint) -> None:
    network = ModelFiles(params).empty_network
    if biased.base:
        if biased.base.fingerprint != locate(params.model, params.revision).fingerprint:
            raise UnlearnError(
                f"{biased.name} is an adapter for {biased.base.name}, not for {params.model}."
            )
        with explained(biased.name):
            next(lora_deltas(network, biased.folder), None)
        return
    with explained(biased.name):
        named = params.model_copy(update={"model": biased.name, "revision": None})
        other = ModelFiles(named).empty_network
    ours, theirs = _architecture(network), _architecture(other)
    for name, wanted in ours.items():
        found = theirs.get(name, "absent")
        if found != wanted:
            raise UnlearnError(
                f"{biased.name} is not a fine-tuned {params.model}: its {name} is {found}, "
                f"not {wanted}."
            )


def _architecture(network: Any) -> dict[str, Any]:
    """Return what fine-tuning leaves unchanged: the config's sizes, and each weight's shape."""
    config = network.config.get_text_config()
    sizes = {name: getattr(config, name, None) for name in _SHAPE}
    shapes = {name: tuple(weight.shape) for name, weight in network.named_parameters()}
    return sizes | shapes
