"""Downloading a model's files by name, since a mirror of the hub may give no listing."""

import re
from contextlib import suppress
from pathlib import Path

from nbutils.errors import UnlearnError
from nbutils.files import read_json

_MODEL_WEIGHTS = ("model.safetensors", "pytorch_model.bin")
WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin", *_MODEL_WEIGHTS)
_CONFIGS = ("config.json", "adapter_config.json")
_SMALL_FILE = re.compile(
    r"(additional_chat_templates/)?[^/]*\.(json|txt|model|jinja|tiktoken)"
    r"|(?i:licen[cs]e|notice|use_policy)[^/]*"
)
_USUAL_FILES = """
    generation_config.json tokenizer_config.json tokenizer.json tokenizer.model spiece.model
    tiktoken.model tekken.json vocab.json vocab.txt merges.txt special_tokens_map.json
    added_tokens.json chat_template.jinja chat_template.json preprocessor_config.json
    processor_config.json video_preprocessor_config.json quantize_config.json
    LICENSE LICENSE.txt LICENSE.md NOTICE USE_POLICY.md
"""


def cached(name: str, revision: str | None) -> Path | None:
    from huggingface_hub import try_to_load_from_cache

    for file in _CONFIGS:
        with suppress(ValueError):  # not a name that the hub allows
            if isinstance(path := try_to_load_from_cache(name, file, revision=revision), str):
                return Path(path).parent
    return None


def fetch_small_files(name: str, revision: str | None) -> Path:
    """Return the model's folder, after downloading its configs, tokenizer and licence into it."""
    from huggingface_hub import list_repo_files

    failure = None
    try:
        files = list(filter(_SMALL_FILE.fullmatch, list_repo_files(name, revision=revision)))
    except Exception as error:
        files, failure = [], error
    configs = [path for file in _CONFIGS if (path := _fetch(name, revision, file, failure))]
    if not configs:
        raise _explained(name, revision, failure)
    for file in files or _USUAL_FILES.split():
        _fetch(name, revision, file)
    return configs[0].parent


def fetch_weights(name: str, revision: str | None, is_adapter: bool) -> None:
    for single in WEIGHTS if is_adapter else _MODEL_WEIGHTS:
        if _fetch(name, revision, single):
            return
        index = _fetch(name, revision, f"{single}.index.json")
        if index and all(_fetch(name, revision, shard) for shard in shards(index)):
            return


def shards(index: Path) -> list[str]:
    return sorted({*read_json(index)["weight_map"].values()})


def fetch_code(name: str, folder: Path) -> None:
    """Download the modules that a model's configs name, and those that they import."""
    from transformers.dynamic_module_utils import get_relative_imports

    classes = str([read_json(path).get("auto_map") for path in folder.glob("*config.json")])
    modules = re.findall(r"'(\w+)\.\w+'", classes)
    for module in modules:  # the list grows as imports are found
        if path := _fetch(name, folder.name, f"{module}.py"):
            modules += set(get_relative_imports(path)) - set(modules)


def _fetch(
    name: str, revision: str | None, file: str, earlier: Exception | None = None
) -> Path | None:
    """One file, or None if the model has no such file."""
    from huggingface_hub import errors, hf_hub_download

    try:
        return Path(hf_hub_download(name, file, revision=revision))
    except errors.LocalEntryNotFoundError as error:
        # A mirror says that a file is absent by its status alone.
        response = getattr(error.__cause__, "response", None)
        if getattr(response, "status_code", 0) not in (403, 404):
            raise _explained(name, revision, earlier or error) from None
    except errors.EntryNotFoundError:
        pass
    except Exception as error:
        raise _explained(name, revision, error) from None
    return None


def _explained(name: str, revision: str | None, error: Exception | None) -> UnlearnError:
    """Return an error for the user, without the hub's own message, which may quote credentials."""
    from huggingface_hub import errors

    if error is None:
        return UnlearnError(f"{name} has no config.json. For GGUF files, use their original model.")
    if isinstance(error, errors.GatedRepoError):
        return UnlearnError(
            f"{name} is gated. Accept its licence on its Hugging Face page, then run "
            "`hf auth login` or set HF_TOKEN."
        )
    if isinstance(error, errors.RevisionNotFoundError):
        return UnlearnError(f"{name} has no revision '{revision}'.")
    if isinstance(error, errors.RepositoryNotFoundError | errors.HFValidationError):
        return UnlearnError(
            f"'{name}' is neither a folder nor a model on the Hugging Face hub. Check the "
            "spelling; for a private model, run `hf auth login` or set HF_TOKEN."
        )
    return UnlearnError(
        f"'{name}' is not a folder, and downloading it failed ({type(error).__name__}). Check "
        "the name, the network and the disk. For a gated model, accept its licence and run "
        "`hf auth login`. Offline, copy the model here and set `model` to its folder."
    )
