"""Running a trainer, and storing whatever it made as an edit: an adapter, or changes of weights."""

import shutil
import time
from collections.abc import Iterator, Mapping
from dataclasses import FrozenInstanceError
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
import transformers
from torch import Tensor

from nbutils import functions
from nbutils.errors import UnlearnError
from nbutils.methods import Method
from nbutils.methods.training import Job, rank
from nbutils.model import precision
from nbutils.model.adapters import is_plain_lora
from nbutils.model.edits import dense_deltas, save_deltas
from nbutils.model.loading import LanguageModel, load_model
from nbutils.model.memory import size_batches
from nbutils.model.network import ModelFiles, recompute_activations
from nbutils.params import Params
from nbutils.stages import stage_of


def fit(method: Method, job: Job, lm: LanguageModel | None = None) -> None:
    """Train, and leave the edit in `job.folder`. A model is loaded if the trainer asks for one."""
    assert job.folder
    params = job.params
    if not method.bf16_weights(params):
        params = precision.with_float32_weights(params)
    if lm is None and functions.takes_in_turn(method.function, "job"):
        lm = load_model(params, stage_of(method.name))
        size_batches(lm.scorer, params.compute, copies=0)
        job.within_memory = lm.scorer.within_memory
    if lm and params.compute.gradient_checkpointing:
        recompute_activations(lm.network)
    transformers.set_seed(params.seed)
    started, settings = time.monotonic(), method.own_settings(params)
    watched = list(lm.network.parameters()) if lm and not method.built_in else []
    untrained = _checksums(watched)
    try:
        made = functions.call(method.function, [lm, job.rows], job=job, **settings)
    except FrozenInstanceError as error:
        raise UnlearnError(f"{job.name}: {error}. Return the new model instead.") from error
    if not job.history and job.rows is not None:
        job.history.append({"seconds": time.monotonic() - started})
    if job.diverged:
        return
    if isinstance(made, Iterator):
        save_deltas(made, job.folder, rank())
    elif lm is not None:
        trained = made if isinstance(made, torch.nn.Module) else lm.network
        _save_model(trained, job, params, job.folder, _checksums(watched) != untrained)


def changes_from_now(weights: Mapping[str, Tensor], job: Job) -> Iterator[tuple[str, Tensor]]:
    """Return how each weight has changed since this call, lazily, as a trainer may.

    The weights as they are now wait on disk, since a large model's would not fit in memory too.
    """
    scratch = TemporaryDirectory()  # for a job with no folder
    folder = (job.folder or Path(scratch.name)) / "checkpoints" / f"untrained-{rank()}"
    shutil.rmtree(folder, ignore_errors=True)  # an earlier try may have had other shards
    folder.mkdir(parents=True)
    save_deltas(((name, weight.detach()) for name, weight in weights.items()), folder)

    def changes() -> Iterator[tuple[str, Tensor]]:
        with scratch:
            for name, before in dense_deltas(folder):
                yield name, weights[name].detach().cpu() - before

    return changes()


def _checksums(weights: list[Any]) -> list[int]:
    return [int(weight.detach().flatten().view(torch.int16).sum()) for weight in weights]


def _save_model(trained: Any, job: Job, params: Params, folder: Path, base_changed: bool) -> None:
    from peft import PeftModel

    if not all(weight.isfinite().all() for weight in trained.parameters()):
        job.history[-1]["weights"] = None
        return
    if (
        isinstance(trained, PeftModel)
        and not base_changed
        and _save_adapter(trained, params.model, folder)
    ):
        return
    precision.to_float32_weights(trained)  # merging into bf16 would round an adapter away
    if isinstance(trained, PeftModel):
        trained = trained.merge_and_unload()
    # Loaded again, since a copy made beforehand would be wasted on every adapter.
    alike = {"device": "cpu", "precision": precision.resolved(ModelFiles(params).compute)}
    on_cpu = params.compute.model_copy(update=alike)
    base = load_model(params.model_copy(update={"compute": on_cpu})).network
    precision.to_float32_weights(base)
    before = {name: weight.detach() for name, weight in base.named_parameters()}
    now = dict(_with_adapters_merged(trained).named_parameters())
    for name in now | before:
        if name not in now or name not in before or now[name].shape != before[name].shape:
            raise UnlearnError(
                f"{job.name} added, removed or resized the weight {name}. A method may change only "
                "the values of a model's weights."
            )
    changes = ((name, weight.detach().cpu() - before.pop(name)) for name, weight in now.items())
    save_deltas(((name, delta) for name, delta in changes if delta.any()), folder)
    if not any(folder.glob("delta-*")):
        raise UnlearnError(
            f"{job.name} changed no weight. Change lm.network in place, or return a PEFT model."
        )


def _save_adapter(adapted: Any, base_name: str, folder: Path) -> bool:
    """Save in PEFT's format if it is plain LoRA, naming the base model as the user did."""
    from peft import get_peft_model_state_dict
    from safetensors.torch import save_file

    config, name = adapted.active_peft_config, adapted.active_adapter
    factors = get_peft_model_state_dict(adapted, adapter_name=name, save_embedding_layers=False)
    others = [n for n, w in adapted.named_parameters() if w.requires_grad and ".lora_" not in n]
    if others or not is_plain_lora(config.to_dict(), factors):
        return False
    config.base_model_name_or_path, config.inference_mode = base_name, True
    config.save_pretrained(folder)
    save_file(factors, folder / "adapter_model.safetensors")
    return True


def _with_adapters_merged(network: Any) -> Any:
    """Return the network with any PEFT layers in it merged.

    PEFT puts its layers inside the network, also when a trainer does not return its model.
    """
    from peft.tuners.tuners_utils import BaseTunerLayer

    for name, layer in list(network.named_modules()):
        if isinstance(layer, BaseTunerLayer):
            layer.merge()
            network.set_submodule(name, layer.get_base_layer())
    return network
