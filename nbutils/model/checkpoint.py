"""A model's files: finding them, fingerprinting them, and reading one tensor at a time."""

import copy
import re
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from nbutils.errors import UnlearnError
from nbutils.files import digest, read_json, remembered_sha256, resolve_path
from nbutils.model import hub
from nbutils.records import ModelRecord

if TYPE_CHECKING:
    import torch

_EMBEDDING = re.compile(
    r"\.(embed_tokens|embed_in|wte|word_embeddings|lm_head)\.((?!lora_)\w+\.)*weight$"
)
_DEFINING_FILES = ("*config.json", "tokenizer.*", "vocab.*", "merges.txt", "chat_template.*")


@dataclass(frozen=True)
class Checkpoint:
    """A folder of weights. With a `base`, it is a PEFT adapter on that checkpoint."""

    name: str
    folder: Path
    revision: str | None = None
    base: "Checkpoint | None" = None

    @property
    def root(self) -> "Checkpoint":
        return self.base.root if self.base else self

    @cached_property
    def fingerprint(self) -> str:
        """A digest of the files' content, which survives a move and changes with retraining."""
        small = {path for pattern in _DEFINING_FILES for path in self.folder.glob(pattern)}
        small.discard(self.folder / "generation_config.json")
        hashes = [remembered_sha256(path) for path in _weight_files(self.folder) + sorted(small)]
        return digest([hashes, self.base.fingerprint if self.base else None])

    @property
    def weight_files(self) -> list[Path]:
        return _weight_files(self.folder)

    def describe(self) -> ModelRecord:
        return {"name": self.name, "revision": self.revision, "fingerprint": self.fingerprint}

    @property
    def vocabulary(self) -> int | None:
        """The number of embeddings that an adapter brings: it may have added tokens."""
        if not self.base:
            return None
        sizes = (_shape(t)[0] for key, t in self._tensors.items() if _EMBEDDING.search(key))
        return next(sizes, self.base.vocabulary)

    def read(self, network: Any, name: str, rows: slice = slice(None)) -> "torch.Tensor":
        """Some rows of one of `network`'s weights or buffers, as stored here, in float32."""
        wanted, sources = network.get_parameter_or_buffer(name), self._sources(network)
        twins = [key for key, p in network.named_parameters(remove_duplicate=False) if p is wanted]
        known = [key for key in (name, *twins) if key in sources]
        if not known:
            raise UnlearnError(f"{self.name} does not fit the model: it has no weight {name}.")
        first, converter, parts = sources[known[0]]
        stored = self._tensors[parts[0][0]]
        if converter:  # as when experts that are stored one by one become one weight
            converter = copy.deepcopy(converter)
            for key, pattern in parts:
                converter.add_tensor(first, key, pattern, self._tensors[key][...])
            stored = converter.convert(first, model=network, config=network.config)[known[0]]
            stored = stored[0] if isinstance(stored, list) else stored
        if _shape(stored) != tuple(wanted.shape):
            raise UnlearnError(
                f"{self.name} does not fit the model: {name} has shape {_shape(stored)}, "
                f"not {tuple(wanted.shape)}."
            )
        return stored[rows if wanted.ndim else ...].float()

    def _sources(self, network: Any) -> dict[str, Any]:
        """Return, for each weight, the stored tensors that transformers builds it from, and how."""
        from transformers import core_model_loading as loading
        from transformers.conversion_mapping import get_model_conversion_mapping

        # Cached for each class of network. It goes through `vars`, as the dataclass is frozen.
        sources = vars(self).setdefault(f"_sources_{type(network).__name__}", {})
        if sources:
            return sources
        steps = get_model_conversion_mapping(network)
        renamings = [step for step in steps if isinstance(step, loading.WeightRenaming)]
        converters = [step for step in steps if isinstance(step, loading.WeightConverter)]
        prefix, weights = network.base_model_prefix, network.state_dict()
        for key in sorted(self._tensors, key=loading.dot_natural_key):
            first, pattern = loading.rename_source_key(key, renamings, converters, prefix, weights)
            if first not in weights and key in weights:
                first, pattern = key, None
            converter = next((c for c in converters if pattern in c.source_patterns), None)
            targets = converter.target_patterns if converter else [first]
            for target in targets:
                name = first.replace(targets[0], target)
                _, _, parts = sources.setdefault(name, (first, converter, []))
                parts.append((key, pattern))
        return sources

    @cached_property
    def _tensors(self) -> dict[str, Any]:
        """Every stored tensor, memory-mapped and not yet read."""
        import zipfile

        import torch
        from safetensors import safe_open

        tensors: dict[str, Any] = {}
        for path in _weight_files(self.folder):
            if path.suffix == ".safetensors":
                file = safe_open(path, "pt")
                tensors |= {key: file.get_slice(key) for key in file.keys()}  # noqa: SIM118
            else:
                tensors |= torch.load(path, "cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
        return tensors


def _shape(stored: Any) -> tuple[int, ...]:
    return tuple(stored.get_shape() if hasattr(stored, "get_shape") else stored.shape)


def locate(name: str, revision: str | None = None) -> Checkpoint:
    """Find a model or adapter by folder or hub name, downloading it if need be."""
    folder = resolve_path(name)
    if folder.is_dir():
        revision = None
    elif folder.exists() or name.startswith((".", "/", "~")) or name.count("/") > 1:
        raise UnlearnError(f"The model '{name}' is not a folder (looked for {folder}).")
    else:
        folder = _download(name, revision)
        revision = folder.name
    _refuse_quantized(name, folder)
    if not _is_complete(folder):
        raise UnlearnError(
            f"{folder} is not a whole model: it needs config.json and every weights file "
            "(or adapter_config.json and adapter_model.safetensors), as save_pretrained writes."
        )
    if not _weight_files(folder)[0].name.startswith("adapter_"):
        return Checkpoint(name, folder, revision)
    adapter = read_json(folder / "adapter_config.json")
    base = adapter.get("base_model_name_or_path")
    advice = f"Set base_model_name_or_path in {folder / 'adapter_config.json'} to its base model."
    if not base or resolve_path(base) == folder:
        raise UnlearnError(advice)
    try:
        return Checkpoint(name, folder, revision, locate(base, adapter.get("revision")))
    except UnlearnError as error:
        raise UnlearnError(f"{name} is an adapter for {base}. {error} {advice}") from None


def _download(name: str, revision: str | None) -> Path:
    # A cached copy comes first: it needs no network, and cannot change between two notebooks.
    if (cached := hub.cached(name, revision)) and _is_complete(cached):
        if not any(cached.glob("[tav]*.json")):  # neither a tokenizer nor an adapter
            with suppress(UnlearnError):
                hub.fetch_small_files(name, cached.name)
        return cached
    folder = hub.fetch_small_files(name, revision)
    _refuse_quantized(name, folder)
    hub.fetch_weights(name, revision, is_adapter=(folder / "adapter_config.json").exists())
    return folder


def _refuse_quantized(name: str, folder: Path) -> None:
    try:
        config = read_json(folder / "config.json") if (folder / "config.json").exists() else {}
    except ValueError as error:
        raise UnlearnError(f"Could not load {name}: its config.json is broken ({error}).") from None
    parts = [config, config.get("text_config") or {}]
    marked = any(part.get(key) for part in parts for key in ("quantization_config", "quantization"))
    if marked or any(folder.glob("*quant*_config.json")):
        raise UnlearnError(
            f"{name} is quantized, and an edit is too small to survive in such weights. Use the "
            "unquantized model that it was made from, and quantize the export afterwards."
        )


def _weight_files(folder: Path) -> list[Path]:
    for single in hub.WEIGHTS:
        index = folder / f"{single}.index.json"
        if (folder / single).exists():
            return [folder / single]
        if index.exists():
            shards = [folder / name for name in hub.shards(index)]
            if all(shard.exists() for shard in shards):
                return shards
    return []


def _is_complete(folder: Path) -> bool:
    weights = _weight_files(folder)
    is_adapter = any(path.name.startswith("adapter_") for path in weights)
    config = "adapter_config.json" if is_adapter else "config.json"
    return bool(weights) and (folder / config).exists()
