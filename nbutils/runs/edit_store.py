"""Edits are trained once. Each is named by a key of everything that decides it."""

import os
import shutil
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import pandas as pd

from nbutils.errors import UnlearnError
from nbutils.files import digest, follow_umask, write_json, write_text
from nbutils.methods import Method
from nbutils.methods.catalogue import find_method
from nbutils.methods.launch import train_sharded
from nbutils.methods.outcome import fit
from nbutils.methods.training import Job
from nbutils.model.variants import Edit, Variant
from nbutils.records import EditRecord, ModelRecord
from nbutils.runs.checksums import damaged, describe_damage, edit_files
from nbutils.runs.folder import StageFolder
from nbutils.runs.keys import base_model, how_it_computes
from nbutils.runs.lock import locked
from nbutils.runs.manifest import move_aside

_WARNING = """\
# Warning: do not serve this adapter

It is a task vector, which the study *subtracts*. Loaded as it is, it adds what it was trained on:
for a method that trains on biased text, it **adds the bias**. For an adapter with the right sign
and strength, run `unlearn export RUN_DIR VARIANT DEST --adapter`.
"""


def stored_variants_of(run: StageFolder, kind: str) -> list[Variant]:
    """A method's variants at each of its strengths, and its placebo's."""
    method, variants = find_method(kind), []
    shared: dict[str, Any] = {}
    for name in run.params.methods_to_run(kind):
        edit = None
        for strength in method.sweep(run.params):
            if edit is None or method.trains_each_strength:
                job = Job(run.params, name, strength=method.trained_at(strength), shared=shared)
                edit = stored_edit(run, kind, job)
            variants.append(Variant(name, strength, edit, method.scale_for(edit, strength)))
    return variants


def stored_edit(run: StageFolder, kind: str, job: Job, table: str | None = None) -> Edit:
    """The edit that a method makes of this job: the stored one, or else a new one.

    It trains on the table of the job's name, or on the job's own rows, which come from `table`.
    """
    method, source = find_method(kind), base_model(run)

    def edit_of(other: str, name: str, rows: pd.DataFrame | None = None) -> Edit:
        part = Job(job.params, name, rows)
        return stored_edit(run, other, part, None if rows is None else job.name)

    if method.rows and job.rows is None:
        job.rows = run.table(job.name)
    job = replace(job, table=partial(_training_table, run), edit=edit_of)
    table_names = [table or job.name] if method.rows else []
    tables = [run.table_digest(name) for name in table_names + method.reads(job)]
    inputs = method.key(job)
    if len(tables) == 1:
        inputs["table"] = tables[0]
    elif tables:
        inputs["tables"] = tables
    shared = [source.fingerprint, job.params.seed, *how_it_computes(run.params, source)]
    folder = run.folder / "edits" / f"{job.label}-{digest([shared, inputs])}"
    with locked(run.folder):
        if _is_stored(run, folder):
            print(f"{job.label}: already trained.")
            return Edit(folder)
        job.folder = folder.with_name(folder.name + ".partial")
        if not (job.folder / "edit.json").exists():
            _train(method, job, job.folder, source.describe(), inputs)
        if (job.folder / "adapter_config.json").exists() and method.scale(Edit(job.folder), 1) < 0:
            write_text(job.folder / "README.md", _WARNING)
        shutil.rmtree(job.folder / "checkpoints", ignore_errors=True)
        job.folder.replace(folder)
        run.keep([], edit_files(run.folder, run.manifest, folder))
    if Edit(folder).record["diverged"]:
        print(f"{job.label}: training diverged. Try a lower learning rate.")
    return Edit(folder)


def _training_table(run: StageFolder, name: str) -> pd.DataFrame:
    if name.endswith("-test"):
        raise UnlearnError(f"A method may not read {name}: test data only judges it.")
    return run.table(name)


def _is_stored(run: StageFolder, edit: Path) -> bool:
    """Whether the edit is there and whole. What is left of one that is not is moved aside."""
    files = edit_files(run.folder, run.manifest, edit)
    lost = damaged(run.folder, run.manifest, files)
    if not lost:
        return True
    if edit.exists():
        print(f"{describe_damage(run.folder, lost[0])} It is trained again.")
    with run.updating() as manifest:
        move_aside(run.folder, manifest, files)
    shutil.rmtree(edit, ignore_errors=True)
    return False


def _train(method: Method, job: Job, work: Path, base: ModelRecord, inputs: dict) -> None:
    work.mkdir(parents=True, exist_ok=True)
    for leftover in work.glob("delta-*"):
        leftover.unlink()
    if method.shards and job.params.num_processes > 1:
        train_sharded(method.name, job)
    else:
        fit(method, job)
    for path in work.glob("*.safetensors"):
        with path.open("rb+") as file:
            os.fsync(file.fileno())
        follow_umask(path)
    record: EditRecord = {
        "base": base,
        "inputs": inputs,
        "examples": job.examples or (0 if job.rows is None else len(job.rows)),
        "history": job.history,
        "diverged": job.diverged,
    }
    write_json(work / "edit.json", record)
