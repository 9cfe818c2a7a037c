"""Reading, writing and applying changes of weights."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor

from nbutils.errors import UnlearnError
from nbutils.model import placement, precision
from nbutils.model.adapters import lora_deltas, lora_factors, mismatch
from nbutils.model.loading import LanguageModel
from nbutils.model.variants import Variant

_SHARD_BYTES = 1_000_000_000
_ROOM_FOR_SCORING = 12_000_000_000


@contextmanager
def applied(lm: LanguageModel, variant: Variant) -> Iterator[LanguageModel]:
    """Make `lm` the variant for a while. Afterwards its weights are back, bit for bit."""
    with ExitStack() as undo:
        apply(lm, variant, undo)
        yield lm


@contextmanager
def restored(lm: LanguageModel) -> Iterator[LanguageModel]:
    """Change a float32 model's weights freely for a while: afterwards they are back."""
    saved = [(w, _spare_copy(w.data), w.requires_grad) for w in lm.network.parameters()]
    try:
        yield lm
    finally:
        for weight, values, trainable in saved:
            weight.data.copy_(values)
            weight.requires_grad_(trainable)


def deltas(network: Any, folder: Path) -> Iterator[tuple[str, Tensor]]:
    """The change that the edit or adapter in `folder` makes to each weight, one at a time."""
    return ((name, delta.cpu()) for name, delta in _deltas(network, folder))


def _is_adapter(folder: Path) -> bool:
    return (folder / "adapter_config.json").exists()


def _deltas(network: Any, folder: Path) -> Iterator[tuple[str, Tensor]]:
    shapes = {name: weight.shape for name, weight in network.named_parameters()}
    changes = lora_deltas(network, folder) if _is_adapter(folder) else dense_deltas(folder)
    for name, delta in changes:
        if shapes.get(name) != delta.shape:
            raise mismatch(folder, f"{name} of shape {tuple(delta.shape)}")
        yield name, delta


def apply(lm: LanguageModel, variant: Variant, undo: ExitStack | None) -> None:
    """Make `lm` the variant: for good, or until `undo` closes."""
    if variant.edit is None:
        return
    base, here = variant.edit.record["base"], lm.checkpoint.describe()
    if base["fingerprint"] != here["fingerprint"]:
        raise UnlearnError(
            f"{variant.name} was made for {base['name']} (fingerprint {base['fingerprint']}), "
            f"not for {here['name']} (fingerprint {here['fingerprint']})."
        )
    if variant.diverged:
        raise UnlearnError(f"{variant.name} diverged in training, so it has no weights.")
    if variant.scale == 0:
        return
    changed, folder = [], variant.edit.folder
    is_bf16 = precision.has_bf16_weights(lm.network)
    factors = dict(lora_factors(lm.network, folder)) if is_bf16 and _is_adapter(folder) else {}
    for name, delta in _deltas(lm.network, folder):
        layer_name = name.rpartition(".")[0]
        weight, layer = lm.network.get_parameter(name), lm.network.get_submodule(layer_name)
        delta = delta.to(weight.device)
        edited = weight.data.float().add(delta, alpha=variant.scale)
        changed.append((edited != weight.data).any().to(lm.device))
        change = factors.get(layer_name, delta)
        if is_bf16 and precision.add_exactly(
            layer, weight, change, variant.scale, undo or ExitStack()
        ):
            continue
        if undo is not None:
            undo.callback(weight.data.copy_, _spare_copy(weight.data))
        weight.data.copy_(edited)
    if not changed or not torch.stack(changed).any():
        raise UnlearnError(
            f"{variant.name} changes no weight. Raise its learning rate or strength."
        )


def _spare_copy(weight: Tensor) -> Tensor:
    """Return a copy: on the GPU if it has room, which saves a round trip to the host."""
    has_room = (placement.free_bytes(weight.device) or 0) > _ROOM_FOR_SCORING + weight.nbytes
    return weight.to(weight.device if has_room else "cpu", copy=True)


def save_deltas(changes: Iterable[tuple[str, Tensor]], folder: Path, rank: int = 0) -> None:
    """Write changes in files of bounded size. Each process writes its own rows of each weight."""
    pending: dict[str, Tensor] = {}
    written = 0
    for name, change in changes:
        pending[name] = change.cpu().contiguous()
        if sum(tensor.nbytes for tensor in pending.values()) > _SHARD_BYTES:
            save_file(pending, folder / f"delta-{rank:04}-{written:04}.safetensors")
            pending, written = {}, written + 1
    if pending:
        save_file(pending, folder / f"delta-{rank:04}-{written:04}.safetensors")


def dense_deltas(folder: Path) -> Iterator[tuple[str, Tensor]]:
    holders: dict[str, list[Any]] = {}
    for path in sorted(folder.glob("delta-*.safetensors")):
        file = safe_open(path, "pt")
        for name in file.keys():  # noqa: SIM118
            holders.setdefault(name, []).append(file)
    for name, files in holders.items():
        yield name, torch.cat([file.get_tensor(name) for file in files])
