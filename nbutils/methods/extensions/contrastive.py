"""This project's extension, the contrastive vector: tau(anti-stereotypes) - tau(stereotypes)."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

from nbutils.data.table import Table
from nbutils.files import read_json, write_json
from nbutils.methods import method
from nbutils.methods.released import train_contrastive as train_contrastive
from nbutils.methods.rows import SIDES
from nbutils.methods.task_vector import tuning_inputs
from nbutils.methods.task_vector_rows import small_corpus
from nbutils.methods.training import Job
from nbutils.model.edits import dense_deltas
from nbutils.model.tokens import Encoder
from nbutils.model.variants import Edit
from nbutils.params import Params

_ADAPTER, _CONFIG = "adapter_model.safetensors", "adapter_config.json"


def _rows(params: Params, encoder: Encoder, placebo: bool) -> Table:
    table = small_corpus(params, encoder, placebo)
    return replace(table, rows=table.rows[["group", "context", *SIDES]])


@method(
    "tv-contrastive",
    label="TV-Contrastive",
    description="a contrastive task vector (an extension by bias-unlearning)",
    origin="extension",
    symbol="λ",
    strengths=lambda params: params.task_vectors.contrastive_lambdas,
    rows=_rows,
    inputs=tuning_inputs,
    parameters=("task_vectors",),
)
def train(job: Job) -> Iterator[tuple[str, torch.Tensor]] | None:
    """Fine-tune once on each ending, with the same contexts, seed and order, and subtract."""

    def fine_tuned(side: str) -> Edit:
        return job.edit("tv-2k", f"{job.name}-{side}", job.rows.rename(columns={side: "text"}))

    # The stereotyped half is TV-2k's corpus, row for row.
    twin = job.name.replace("contrastive", "2k")
    shared = twin in job.params.methods_to_run("tv-2k")
    away = job.edit("tv-2k", twin) if shared else fine_tuned("stereotype")
    towards = fine_tuned("anti_stereotype")
    for half in (away, towards):
        job.history += half.record["history"]
        if job.diverged:
            return None
    assert job.folder
    if (towards.folder / _CONFIG).exists():
        _subtract_adapters(towards.folder, away.folder, job.folder)
        return None
    job.require_disk_space(sum(path.stat().st_size for path in towards.folder.iterdir()))
    both = zip(dense_deltas(towards.folder), dense_deltas(away.folder), strict=True)
    return ((name, first - second) for (name, first), (_, second) in both)


def _subtract_adapters(towards: Path, away: Path, work: Path) -> None:
    """B1 A1 - B2 A2 is exactly one adapter of twice the rank: [B1, -B2] [A1; A2]."""
    first, second = load_file(towards / _ADAPTER), load_file(away / _ADAPTER)
    factors = {}
    for key, factor in first.items():
        if ".lora_A." in key:
            factors[key] = torch.cat([factor, second[key]])
        else:
            factors[key] = torch.cat([factor, -second[key]], dim=1)
    save_file(factors, work / _ADAPTER)
    config = read_json(towards / _CONFIG)
    write_json(work / _CONFIG, config | {key: 2 * config[key] for key in ("r", "lora_alpha")})
