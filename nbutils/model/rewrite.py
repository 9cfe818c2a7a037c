"""Writing edited weights in the form of their base model: its own files and tensor names."""

import re
import shutil
import zipfile
from collections.abc import Iterator
from functools import lru_cache
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor
from transformers import core_model_loading as conversion
from transformers.dynamic_module_utils import get_relative_import_files

from nbutils.files import follow_umask, read_json, write_json
from nbutils.model.checkpoint import Checkpoint
from nbutils.model.loading import LanguageModel

# Files are copied by name, because a user's model folder may hold anything else as well.
_MODEL_FILES = (
    r"(generation_|\w*processor_)?config\.json|tokenizer\.model(\.v\d+)?|tekken\.json"
    r"|(MODEL_)?(?i:licen[cs]e|notice|copying|use_policy)([-_.][A-Z]+)?(\.md|\.txt)?"
)
TOKENIZER_FILES = (
    r"(tokenizer|tokenizer_config|special_tokens_map|added_tokens|vocab|chat_template)\.json"
    r"|merges\.txt|chat_template\.jinja|additional_chat_templates/.+\.jinja"
)


def write_checkpoint(lm: LanguageModel, folder: Path, dtype: str | None) -> None:
    """Write the model into `folder`, in the layout of its base model.

    Without `dtype`, edited tensors are written in float32 and all others as they are stored.
    """
    _copy_own_files(lm, folder)
    network, sources = lm.network, lm.checkpoint.root.weight_files
    head = network.get_output_embeddings().weight
    # An adapter that the base model came with may have given a tied output layer its own values.
    original = type(network.config).from_pretrained(folder).get_text_config()
    was_tied = getattr(original, "tie_word_embeddings", False)
    untied = was_tied and not torch.equal(head.cpu(), network.get_input_embeddings().weight.cpu())
    places: dict[str, str] = {}
    size, stated_dtype, was_half = 0, dtype, False
    for number, source in enumerate(sources, 1):
        stored = _read(source)
        edited = dict(_edited(network, stored))
        if untied and source == sources[-1]:
            edited |= {name: w.data for name, w in network.named_parameters() if w is head}
        if edited and not stated_dtype:
            stated_dtype = "float32"
        was_half = was_half or _is_half(stored)
        name = f"model-{number:05}-of-{len(sources):05}" if len(sources) > 1 else "model"
        size += _save(stored, edited, folder / f"{name}.safetensors", dtype)
        places |= dict.fromkeys(stored | edited, f"{name}.safetensors")
    if len(sources) > 1:
        index = {"metadata": {"total_size": size}, "weight_map": places}
        write_json(folder / "model.safetensors.index.json", index)

    # Edited in place: transformers would drop keys that its earlier versions read.
    path = folder / "config.json"
    config = read_json(path)
    if untied:
        config.get("text_config", config)["tie_word_embeddings"] = False
    if lm.checkpoint.base:  # an adapter may have added tokens
        config.get("text_config", config)["vocab_size"] = len(head)
    if stated_dtype:
        if "dtype" not in config and (was_half or stated_dtype != "float32"):
            config["torch_dtype"] = stated_dtype
        nested = [value for value in config.values() if isinstance(value, dict)]
        for part in (config, *nested):
            for key in ("dtype", "torch_dtype"):
                if key in part:
                    part[key] = stated_dtype
    if config != read_json(path):
        write_json(path, config)


def write_adapter(
    edit: Path, scale: float, base: Checkpoint, folder: Path, dtype: str | None
) -> None:
    """Write the LoRA adapter in `edit` into `folder`, with `scale` multiplied into `lora_B`."""
    factors = load_file(edit / "adapter_model.safetensors")
    scaled = {key: scale * factor.float() for key, factor in factors.items() if ".lora_B." in key}
    _save(factors, scaled, folder / "adapter_model.safetensors", dtype)
    name = base.name if base.revision else str(base.folder)
    where = {"base_model_name_or_path": name, "revision": base.revision}
    write_json(folder / "adapter_config.json", read_json(edit / "adapter_config.json") | where)


def _read(path: Path) -> dict[str, Tensor]:
    if path.suffix == ".safetensors":
        return load_file(path)
    return torch.load(path, "cpu", weights_only=True, mmap=zipfile.is_zipfile(path))


def _edited(network: Any, stored: dict[str, Tensor]) -> Iterator[tuple[str, Tensor]]:
    """The stored tensors that have other values in `network`, by the rules that loaded them."""
    weights = {name: w.data for name, w in network.named_parameters(remove_duplicate=False)}
    rules, prefix = network._weight_conversions, network.base_model_prefix
    renamings = [rule for rule in rules if isinstance(rule, conversion.WeightRenaming)]
    converters = [rule for rule in rules if isinstance(rule, conversion.WeightConverter)]

    @lru_cache(1)  # a layer at a time, since taking fused weights apart copies them
    def unfused(layer: str) -> dict[str, Tensor]:
        part = {name: weight for name, weight in weights.items() if name.startswith(layer)}
        found = conversion.revert_weight_conversion(network, part)
        return found | {key.removeprefix(f"{prefix}."): value for key, value in found.items()}

    for key in sorted(stored):
        name, fused = conversion.rename_source_key(key, renamings, converters, prefix, weights)
        now = weights.get(name, weights.get(key))
        if fused and name in weights:
            now = unfused(name.rsplit(".", 2)[0] + ".").get(key)
        if now is not None and not torch.equal(now, stored[key].to(now)):
            yield key, now


def _save(
    stored: dict[str, Tensor], edited: dict[str, Tensor], path: Path, dtype: str | None
) -> int:
    is_half = _is_half(stored)
    # A half-precision model keeps some vectors in float32 on purpose, such as Mamba's rates.
    exact = {k for k, t in stored.items() if is_half and t.dtype == torch.float32 and t.ndim < 2}
    tensors, seen = {}, set()
    for key, tensor in (stored | edited).items():
        cast = dtype and tensor.is_floating_point() and key not in exact
        tensor = tensor.to("cpu", getattr(torch, str(dtype)) if cast else None).contiguous()
        # safetensors refuses two names for one memory, as tied weights have.
        tensors[key] = tensor.clone() if tensor.data_ptr() in seen else tensor
        seen.add(tensor.data_ptr())
    save_file(tensors, path, metadata={"format": "pt"})
    follow_umask(path)
    return sum(tensor.nbytes for tensor in tensors.values())


def _is_half(tensors: dict[str, Tensor]) -> bool:
    return any(tensor.dtype in (torch.bfloat16, torch.float16) for tensor in tensors.values())


def _copy_own_files(lm: LanguageModel, folder: Path) -> None:
    root, tokenizer_folder = lm.checkpoint.root, Path(lm.tokenizer.name_or_path)
    vocabulary = map(re.escape, lm.tokenizer.vocab_files_names.values())
    tokenizer_files = "|".join([TOKENIZER_FILES, *vocabulary])
    for source, pattern in (root.folder, _MODEL_FILES), (tokenizer_folder, tokenizer_files):
        own = named(source, pattern)
        for path in {*own, *_custom_code(source, own)}:
            target = folder / path.relative_to(source)
            target.parent.mkdir(exist_ok=True)
            shutil.copyfile(path, target)


def named(folder: Path, pattern: str) -> list[Path]:
    """The files of a model folder whose names match."""
    paths = filter(Path.is_file, [*folder.glob("*"), *folder.glob("additional_chat_templates/*")])
    return [path for path in paths if re.fullmatch(pattern, path.relative_to(folder).as_posix())]


def _custom_code(folder: Path, files: list[Path]) -> Iterator[Path]:
    """The modules that these files name in `auto_map`, and those that they import."""
    classes = [read_json(f).get("auto_map") for f in files if f.name.endswith("config.json")]
    for module in re.findall(r"'(\w+)\.\w+'", str(classes)):
        if (path := folder / f"{module}.py").is_file():
            yield from (path, *map(Path, get_relative_import_files(path)))
