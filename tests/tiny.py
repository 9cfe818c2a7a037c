"""Tiny random models with a small real tokenizer, built without a network."""

import copy
import json
from functools import cache

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers

from nbutils.data.sources import STARTER_DIR

SHAPE = {"num_hidden_layers": 2, "num_attention_heads": 2, "max_position_embeddings": 256}
WIDE = {"hidden_size": 32, "intermediate_size": 45, **SHAPE}
GROUPED = {**WIDE, "num_key_value_heads": 1}
# An odd size, larger than the tokenizer, so that shards are uneven and some rows are never used.
VOCABULARY = 811
# Experts are multiplied in a kernel that takes no odd size.
EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 16, "intermediate_size": 48}
LATENT = {
    "num_key_value_heads": 2,
    "q_lora_rank": 8,
    "kv_lora_rank": 8,
    "n_group": 1,
    "topk_group": 1,
}
MAMBA = {"mamba_d_state": 4, "mamba_expand": 1, "intermediate_size": 48}
LLAMA_3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 500000.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 32,
}
ARCHITECTURES = {
    "gpt2": {"hidden_size": 32, **SHAPE},
    "opt": {"hidden_size": 32, "ffn_dim": 45, "word_embed_proj_dim": 32, **SHAPE},
    "llama": {**GROUPED, "tie_word_embeddings": False},
    "gpt_neox": WIDE,
    "mistral": {**GROUPED, "sliding_window": 8},
    "bloom": {"hidden_size": 32, "n_layer": 2, "n_head": 2},
    "gemma2": {**GROUPED, "head_dim": 16, "final_logit_softcapping": 30.0},
    "granite": {**GROUPED, "logits_scaling": 4.0},
    "llama3": {**GROUPED, "tie_word_embeddings": True, "rope_parameters": LLAMA_3_ROPE},
    "qwen3": {**GROUPED, "head_dim": 16},
    "qwen3_moe": {**GROUPED, **EXPERTS, "head_dim": 16, "num_experts": 4},
    "mixtral": {**GROUPED, "intermediate_size": 48, "num_local_experts": 4},
    "deepseek_v3": {**WIDE, **EXPERTS, **LATENT, "n_routed_experts": 4, "first_k_dense_replace": 1},
    "gemma3_text": {
        **GROUPED,
        "head_dim": 16,
        "sliding_window": 8,
        "layer_types": ["sliding_attention", "full_attention"],
    },
    "llama4_text": {
        **GROUPED,
        "head_dim": 16,
        "intermediate_size": 48,
        "intermediate_size_mlp": 48,
    },
    "phi": WIDE,
    "phi3": GROUPED,
    "jamba": {**GROUPED, **MAMBA, "num_experts": 4, "attn_layer_period": 2, "attn_layer_offset": 1},
    "qwen3_5_text": {
        **GROUPED,
        **{f"linear_{part}_head_dim": 8 for part in ("key", "value")},
        **{f"linear_num_{part}_heads": 2 for part in ("key", "value")},
        "head_dim": 16,
        "layer_types": ["linear_attention", "full_attention"],
    },
}
# Larger than the text model, as a small model's tower can be.
TOWER = {"hidden_size": 48, "intermediate_size": 96, "patch_size": 2}
WRAPPERS = {
    "gemma3": {**TOWER, **SHAPE, "image_size": 4},
    "qwen3_5": {**TOWER, "depth": 1, "num_heads": 2, "num_position_embeddings": 16},
}
STUDIED = ["gpt2", "opt", "llama", "gpt_neox"]


@cache
def _trained_tokenizer():
    texts = [(STARTER_DIR / "civil_comments" / "train.csv").read_text("utf-8")]
    for path in sorted((STARTER_DIR / "bbq").glob("*.jsonl")):
        texts += [json.loads(line)["context"] for line in path.read_text("utf-8").splitlines()]
    texts += ["Choose among the following two options: A: B. Answer: Option A Option B"] * 50
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=800,
        special_tokens=["<s>", "</s>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator(texts, trainer)
    return tokenizer.to_str()


def tokenizer(adds_bos=False, **special):
    core = Tokenizer.from_str(_trained_tokenizer())
    if adds_bos:
        core.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    special = {"bos_token": "<s>", "eos_token": "</s>"} | special
    return transformers.PreTrainedTokenizerFast(tokenizer_object=core, **special)


def network(architecture, seed=0, **changes):
    tokens = {"vocab_size": VOCABULARY, "bos_token_id": 0, "eos_token_id": 1, "pad_token_id": None}
    # Weights large enough that a wrong mask or position shows in the scores.
    scale = {"init_std" if architecture == "opt" else "initializer_range": 0.1}
    kind = f"{architecture}_text" if architecture in WRAPPERS else architecture
    settings = copy.deepcopy(ARCHITECTURES[kind]) | tokens | scale | changes
    torch.manual_seed(seed)
    if architecture in WRAPPERS:
        parts = {"text_config": settings, "vision_config": WRAPPERS[architecture]}
        config = transformers.AutoConfig.for_model(architecture, **parts, **scale)
        return transformers.AutoModelForImageTextToText.from_config(config).eval()
    config = transformers.AutoConfig.for_model(kind.replace("llama3", "llama"), **settings)
    return transformers.AutoModelForCausalLM.from_config(config).eval()


def save(folder, architecture, seed=0, **changes):
    network(architecture, seed, **changes).save_pretrained(folder)
    tokenizer(adds_bos=architecture.startswith(("opt", "llama", "gemma3"))).save_pretrained(folder)
    return folder


def save_classifier(folder, labels=("negative", "positive"), seed=0, **options):
    shape = {"vocab_size": VOCABULARY, "pad_token_id": 1, "initializer_range": 0.3, **WIDE}
    config = transformers.BertConfig(id2label=dict(enumerate(labels)), **shape, **options)
    torch.manual_seed(seed)
    transformers.BertForSequenceClassification(config).save_pretrained(folder)
    tokenizer(pad_token="</s>").save_pretrained(folder)
    return folder
