"""What a trainer gets besides its model and rows: parameters, and loops that resume."""

import math
import shutil
import time
import zipfile
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
import torch.distributed as dist
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from nbutils.errors import UnlearnError
from nbutils.files import atomic, read_json, write_json
from nbutils.methods.retreat import Retreat
from nbutils.params import Params
from nbutils.progress import Progress
from nbutils.records import History, is_placebo


@dataclass
class Job:
    """One training. With no folder, as in `Job(params)`, it stores nothing."""

    params: Params
    name: str = "training"  # the method's, or its placebo's
    rows: Any = None  # a data frame
    strength: float | None = None  # where each strength is trained on its own
    folder: Path | None = None  # becomes the edit's
    table: Any = None  # gives a table that the method `reads`, by name
    edit: Any = None  # gives another method's edit, by name, trained if need be
    shared: dict[str, Any] = field(default_factory=dict)  # between a method and its placebo
    history: History = field(default_factory=list)
    examples: int | None = None  # how many rows it trained on, if not all
    within_memory: Callable[..., Any] = lambda work: work()  # the scorer's, once a model is loaded

    @property
    def label(self) -> str:
        return self.name if self.strength is None else f"{self.name}-{self.strength:g}"

    @property
    def placebo(self) -> bool:
        return is_placebo(self.name)

    @property
    def diverged(self) -> bool:
        return bool(self.history) and None in self.history[-1].values()

    def batches(self, rows: int, size: int, epochs: int) -> list[list[int]]:
        random = np.random.default_rng(self.params.seed)
        orders = [random.permutation(rows).tolist() for _ in range(epochs)]
        return [order[first : first + size] for order in orders for first in range(0, rows, size)]

    def steps(
        self, step: Callable[[int], Mapping[str, float]], total: int, state: Mapping[str, Tensor]
    ) -> None:
        """Call `step` for each index, from the last checkpoint on; stop if it stops being finite.

        `state` holds every tensor that the steps change: under sharding, this process's parts.
        """
        world = dist.get_world_size() if dist.is_initialized() else 1
        if self.diverged:
            return
        earlier = self.history  # of the trainer's loops before this one, each with its own folder
        name = f"{world}-processes"
        if earlier:
            name += f"-after-{len(earlier)}"
        folder = self.folder / "checkpoints" / name if self.folder else None
        log = StepLog(folder, total, self.params, None if rank() else self.label)
        with log.bar:
            if folder and log.history:
                _restore(state, _checkpoint_file(folder, log))
            for index in range(len(log.history), total):
                started = time.monotonic()
                # Seeded by step, so that a resumed run draws the same dropout.
                torch.manual_seed(self.params.seed * 1_000_003 + len(earlier) + index)
                measures = step(index)
                log.add(measures, time.monotonic() - started)
                if log.diverged:
                    break
                due = [log.checkpoint_is_due]
                if world > 1:
                    dist.broadcast_object_list(due)  # the first process's clock decides
                if folder and due[0]:
                    _save(state, log, folder)
        self.history = earlier + log.history

    def minimise(
        self,
        network: torch.nn.Module,
        loss: Callable[[pd.DataFrame], Tensor | Iterable[Tensor]],
        rows: pd.DataFrame,
        *,
        learning_rate: float,
        batch_size: int,
        epochs: int = 1,
        warmup_steps: int = 0,
        keep_best_epoch: bool = False,
        drift: Callable[[], float] | None = None,
        muon: bool = False,
    ) -> None:
        """Adam on the weights that want gradients, with linear warm-up and decay, and clipping.

        `loss` gets a batch of rows. To save memory, it may yield its value in parts. The best
        epoch is the one with the lowest mean loss over its steps. If `drift` gives the divergence
        from the base model that the last loss met, training goes back when that jumps. With
        `muon`, that optimiser takes Adam's place; the weights must then all be matrices.
        """
        weights = {name: w for name, w in network.named_parameters() if w.requires_grad}
        batches = self.batches(len(rows), batch_size, epochs)
        optimiser, state = _optimiser(weights, muon)
        self.examples = len(rows)
        best = _BestEpoch(weights, len(batches) // epochs) if keep_best_epoch else None
        retreat = Retreat(state) if drift else None

        def backward(index: int) -> float:
            optimiser.zero_grad()
            parts, values = loss(rows.iloc[batches[index]]), []
            for part in [parts] if isinstance(parts, Tensor) else parts:
                part.backward()
                values.append(part.detach())
            return sum(value.item() for value in values)

        def step(index: int) -> dict[str, float]:
            warming = (index + 1) / (warmup_steps + 1)
            cooling = (len(batches) - index) / max(len(batches) - warmup_steps, 1)
            rate = learning_rate * min(warming, cooling, 1)
            total = self.within_memory(lambda: backward(index))
            norm = torch.nn.utils.clip_grad_norm_(weights.values(), 1.0)
            measures = {"loss": total, "gradient": float(norm)}
            if drift and retreat:
                measures["drift"] = drift()
                if retreat.is_needed(measures):
                    return retreat.go_back(measures)
                retreat.note(measures)
                rate *= retreat.slowing
            optimiser.param_groups[0]["lr"] = rate
            optimiser.step()
            if best:
                best.note(index, total)
            return measures

        kept = (best.state if best else {}) | (retreat.state if retreat else {})
        self.steps(step, len(batches), state | kept)
        if best:
            best.restore()

    def require_disk_space(self, needed: int) -> None:
        if not self.folder:
            return
        taken = self.folder.glob("checkpoints/*/*")  # when resuming
        needed -= sum(path.stat().st_size for path in taken)
        free = shutil.disk_usage(self.folder).free
        if needed > free:
            raise UnlearnError(
                f"This edit and its checkpoints need {needed / 1e9:.1f} GB, but {self.folder} has "
                f"{free / 1e9:.1f} GB free. Make room, then run the same command to carry on."
            )


class _BestEpoch:
    """The weights at the end of the best epoch so far. All is in tensors, to be checkpointed."""

    def __init__(self, weights: Mapping[str, Tensor], steps_per_epoch: int) -> None:
        self._weights, self._steps = weights, steps_per_epoch
        self._kept = {name: w.detach().to("cpu", copy=True) for name, w in weights.items()}
        self._sum, self._lowest = torch.tensor(0.0), torch.tensor(math.inf)
        self.state = {f"{name}/best": weight for name, weight in self._kept.items()}
        self.state |= {"epoch/loss": self._sum, "epoch/lowest loss": self._lowest}

    def note(self, step: int, loss: float) -> None:
        self._sum += loss
        if (step + 1) % self._steps == 0:
            if self._sum < self._lowest:
                self._lowest.copy_(self._sum)
                for name, weight in self._weights.items():
                    self._kept[name].copy_(weight.data)
            self._sum.zero_()

    def restore(self) -> None:
        for name, weight in self._weights.items():
            weight.data.copy_(self._kept[name])


def rank() -> int:
    return dist.get_rank() if dist.is_initialized() else 0


class StepLog:
    """A training's history and progress bar, and the clock for its checkpoints."""

    def __init__(self, folder: Path | None, total: int, params: Params, label: str | None) -> None:
        self._file = folder / "history.json" if folder else None
        self._total = total
        self._interval = 60 * params.compute.checkpoint_minutes
        self.history = _checkpointed(self._file, label) if self._file else []
        if self.history and label:
            print(f"{label}: carrying on from step {len(self.history)} of {total}.")
        self.bar = Progress(total, label, "step", done=len(self.history))
        self._saved_at = time.monotonic()

    def add(self, measures: Mapping[str, float], seconds: float) -> None:
        entry = {**measures, "seconds": seconds}
        self.history.append({k: float(v) if math.isfinite(v) else None for k, v in entry.items()})
        self.bar.update(note=", ".join(f"{name}={value:.3g}" for name, value in measures.items()))

    @property
    def diverged(self) -> bool:
        return None in self.history[-1].values()

    @property
    def checkpoint_is_due(self) -> bool:
        waited = time.monotonic() - self._saved_at
        return bool(self._file) and waited >= self._interval and len(self.history) < self._total

    def commit_checkpoint(self) -> None:
        """Store the history, whose length says which checkpoint to resume from.

        Call it only once that checkpoint is written in full.
        """
        assert self._file
        write_json(self._file, self.history)
        self._saved_at = time.monotonic()


def _checkpointed(file: Path, label: str | None) -> History:
    """The history up to the last checkpoint; none if that is missing or was cut short."""
    if not file.exists():
        return []
    try:
        history = read_json(file)
        saved = [
            *file.parent.glob(f"step-{len(history)}-*"),
            *file.parent.glob(f"*-{len(history)}/*"),
        ]
        whole = [path for path in saved if path.suffix in (".safetensors", ".pt")]
        for path in whole:
            with safe_open(path, "pt") if path.suffix == ".safetensors" else zipfile.ZipFile(path):
                pass  # a file that was cut short does not open
    except (OSError, ValueError, SafetensorError, zipfile.BadZipFile):
        whole = []
    if not whole and label:
        print(
            f"{label}: the checkpoint in {file.parent.name} is damaged, so training starts again."
        )
    return history if whole else []


def _checkpoint_file(folder: Path, log: StepLog) -> Path:
    return folder / f"step-{len(log.history)}-rank-{rank()}.safetensors"


def _save(state: Mapping[str, Tensor], log: StepLog, folder: Path) -> None:
    with atomic(_checkpoint_file(folder, log)) as temporary:
        save_file({name: tensor.contiguous() for name, tensor in state.items()}, temporary)
    if dist.is_initialized():
        dist.barrier()
    if rank() == 0:
        log.commit_checkpoint()
        for old in folder.glob("*step-*"):
            if int(old.name.split("-")[1]) < len(log.history):
                old.unlink()


def _restore(state: Mapping[str, Tensor], path: Path) -> None:
    with safe_open(path, "pt") as file:
        for name, tensor in state.items():
            tensor.copy_(file.get_tensor(name))


def _optimiser(
    weights: dict[str, torch.nn.Parameter], muon: bool
) -> tuple[torch.optim.Optimizer, dict[str, Tensor]]:
    """The optimiser, and the tensors to checkpoint. Its moments exist at once, to restore into."""
    optimiser: torch.optim.Optimizer
    if muon:
        optimiser = torch.optim.Muon(
            weights.values(), weight_decay=0, momentum=0.9, adjust_lr_fn="match_rms_adamw"
        )
    else:
        optimiser = torch.optim.Adam(weights.values())
    state = {}
    for name, weight in weights.items():
        if muon:
            optimiser.state[weight] = {"momentum_buffer": torch.zeros_like(weight)}
        else:
            moments = {key: torch.zeros_like(weight) for key in ("exp_avg", "exp_avg_sq")}
            optimiser.state[weight] = moments | {"step": torch.tensor(0.0)}
        state[name] = weight.data
        state |= {f"{name}/{key}": value for key, value in optimiser.state[weight].items()}
    return optimiser, state
