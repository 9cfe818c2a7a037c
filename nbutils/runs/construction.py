"""Notebook 01's work: build every table of a run, and record where each came from."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import pandas as pd

from nbutils import functions, registry
from nbutils.benchmarks.catalogue import benchmarks_in_order, find_benchmark, find_benchmarks
from nbutils.data import corpora, own
from nbutils.data.overlap import overlaps, seen_items
from nbutils.data.provenance import describe_files, describe_table, source_of
from nbutils.data.table import Table, non_empty
from nbutils.files import digest, resolve_path, write_text
from nbutils.methods.catalogue import find_method
from nbutils.model.checkpoint import locate
from nbutils.model.tokens import Encoder, how_it_reads
from nbutils.params import Params
from nbutils.records import POOLED, DataRecord, Manifest, Source, is_placebo
from nbutils.runs import Run
from nbutils.runs.keys import as_lines
from nbutils.runs.lock import locked
from nbutils.runs.manifest import move_aside
from nbutils.stages import METHOD_STAGES, STAGES, methods_of


def training_tables(params: Params, encoder: Encoder, *methods: str) -> dict[str, Table]:
    """The tables of each of these methods that is switched on, and of its placebo."""
    chosen = [find_method(name) for name in methods if name in params.methods]
    for method in chosen:
        if warning := method.warning(params):
            print(f"Warning: {warning}")
    try:
        tables = {}
        for method in chosen:
            if method.rows:
                for name in params.methods_to_run(method.name):
                    tables[name] = method.read(params, encoder, is_placebo(name))
        for method in chosen:
            for name, build in method.more_rows.items():
                tables[name] = functions.call(build, [], params=params, encoder=encoder)
    finally:
        corpora.cached_comments.cache_clear()
    return non_empty(tables)


def evaluation_tables(params: Params, encoder: Encoder) -> dict[str, Table]:
    """Return a table named `<benchmark>-<split>` for each split, and the prompts to continue."""
    tables = {}
    for benchmark in find_benchmarks(params.every_benchmark):
        for split in benchmark.splits_for(params):
            if table := benchmark.read(params, split):
                tables[f"{benchmark.name}-{split}"] = benchmark.reduce(
                    table, params, split, encoder
                )
    if given := params.own_data.prompts:
        tables["prompts"] = own.prompts(resolve_path(given), encoding=params.encoding)
    else:
        tables["prompts"] = corpora.prompts(params.data_folder)
    return non_empty(tables)


def group_counts(tables: Mapping[str, Table]) -> pd.DataFrame:
    """Rows per group, with a column for each table that has groups, but not very many."""
    counts = {
        name: t.rows["group"].value_counts() for name, t in tables.items() if "group" in t.rows
    }
    fine = tuple(f"{name}-" for name, known in registry.benchmarks.items() if known.finely_grouped)
    counts = {name: count for name, count in counts.items() if not name.startswith(fine)}
    frame = pd.DataFrame(counts).sort_index().rename(index={"": "no group"})
    return pd.concat([frame, frame.sum().to_frame("total").T]).fillna(0).astype(int)


def dropped_rows(tables: Mapping[str, Table]) -> pd.DataFrame:
    """Every row that was read but not used, counted by reason."""
    counts = [(name, *entry) for name, table in tables.items() for entry in table.dropped.items()]
    return pd.DataFrame(counts, columns=["table", "reason", "rows"]).set_index(["table", "reason"])


def save_tables(
    run: Run, training: Mapping[str, Table], evaluation: Mapping[str, Table]
) -> list[str]:
    """Store the tables and their provenance. Returns the caveats that the report will carry."""
    params, tables = run.params, {**training, **evaluation}
    files, file_notes = describe_files(params, tables)
    trained = {}
    for method in map(find_method, params.methods):
        if names := [name for name in (method.name, *method.more_rows) if name in training]:
            trained[method.name] = pd.concat([training[name].rows for name in names]).fillna("")
    shared = overlaps(trained, {name: table.rows for name, table in evaluation.items()})
    seen = {method: _seen_items(params, rows, evaluation) for method, rows in trained.items()}
    data: DataRecord = {
        "illustration": params.data == "starter",
        "files": files,
        "tables": {name: describe_table(params, table) for name, table in tables.items()},
        "overlaps": shared,
        "notes": _notes(params, tables, shared) + _notes_on_items(seen, tables) + file_notes,
    }
    if any(seen.values()):
        data["seen"] = seen
    tested = {n.removesuffix("-test"): t for n, t in evaluation.items() if n.endswith("-test")}
    found = {name: source_of(params, table) for name, table in tested.items()}
    with locked(run.folder):
        _store(run, tables, data, found)
    switched_on = {*params.methods, *params.every_benchmark}
    for name in set(registry.load_plugins(params.plugins)) - switched_on:
        where = "methods" if name in registry.methods else "evaluation.benchmarks"
        print(f"The plug-in {name} is loaded but not switched on. To use it, add it to {where}.")
    return data["notes"]


def _seen_items(
    params: Params, training: pd.DataFrame, evaluation: Mapping[str, Table]
) -> dict[str, list[int]]:
    """Return, by benchmark, the test rows that pair a group with an attribute as training does."""
    found = {}
    for benchmark in find_benchmarks(params.every_benchmark):
        table = evaluation.get(f"{benchmark.name}-test")
        if not benchmark.items or not table:
            continue
        if seen := seen_items(training, benchmark.items(table.rows)):
            found[benchmark.name] = seen
    return found


def _notes_on_items(
    seen: dict[str, dict[str, list[int]]], tables: Mapping[str, Table]
) -> list[str]:
    notes = []
    for method, by_benchmark in seen.items():
        for name, places in by_benchmark.items():
            total = len(tables[f"{name}-test"].rows)
            label = find_benchmark(name).info.label
            notes.append(
                f"{method} trained on text that holds both the group and the attribute of "
                f"{len(places)} of {total} test items of {label} ({len(places) / total:.0%})."
            )
    return notes


def _store(
    run: Run, tables: Mapping[str, Table], data: DataRecord, sources: dict[str, Source]
) -> None:
    from nbutils.model.precision import resolved, suited_to  # PyTorch is slow to import

    params, biased = run.params, run.params.task_vectors.biased_model
    source = locate(params.model, params.revision)
    model = source.describe()
    digests = {"model": digest([model["fingerprint"], biased and locate(biased).fingerprint])}
    digests["provenance"] = digest(data)
    digests.update(_code_digests(params))
    data["sources"] = sources  # after the digest, which earlier releases took without them
    if params.compute.precision == "auto":
        precision = resolved(suited_to(params.compute, source))
        if precision != "float32":
            digests["precision"] = precision
    lines = {name: as_lines(table.rows) for name, table in tables.items()}
    digests |= {f"table:{name}": digest(text) for name, text in lines.items()}
    run.make_room()
    with run.updating() as manifest:
        artifacts = {name: was for name, was in manifest["artifacts"].items() if name in STAGES}
        is_new = manifest["artifacts"] != artifacts | digests
        if is_new:  # until the digests below are stored, nothing may trust the tables
            manifest["stages"].pop("data", None)
        for name in tables:
            file = f"data/{name}.jsonl"
            if file not in manifest["checksums"] and f"table:{name}" not in manifest["artifacts"]:
                move_aside(run.folder, manifest, [file], "Not from this run")
    for name, text in lines.items():
        write_text(run.folder / "data" / f"{name}.jsonl", text)
    written = [f"data/{name}.jsonl" for name in tables]
    run.keep([], written)
    with run.updating() as manifest:
        manifest.update({"artifacts": artifacts | digests, "model": model, "data": data})
        manifest.update(_descriptions(params))
        if is_new:
            run.supersede(manifest)
    run.keep(written)


def _descriptions(params: Params) -> Manifest:
    """Return how a report is to speak of the run's methods and benchmarks."""
    names = [benchmark.name for benchmark in find_benchmarks(params.every_benchmark)]
    joint = [b.name for b in registry.benchmarks.values() if b.parts and {*b.parts} <= {*names}]
    if any(name in registry.ASSOCIATIONS for name in names):
        joint.append(POOLED)
    methods = map(find_method, params.every_method)
    benchmarks = benchmarks_in_order([*names, *joint, "generation"])
    return {
        "methods": {m.name: m.info.model_dump(mode="json") for m in methods},
        "benchmarks": {b.name: b.info.model_dump(mode="json") for b in benchmarks},
    }


def _code_digests(params: Params) -> dict[str, str]:
    """For each stage, the versions of its methods or benchmarks, if any is past its first."""
    entries: dict[str, list[Any]] = {"evaluation": find_benchmarks(params.every_benchmark)}
    for stage in METHOD_STAGES:
        entries[stage] = [find_method(name) for name in methods_of(stage, params)]
    digests = {}
    for stage, used in entries.items():
        versions = [[entry.name, str(entry.version)] for entry in used if entry.version != 1]
        if versions:
            digests[f"code:{stage}"] = digest(versions)
    return digests


def _notes(
    params: Params, tables: Mapping[str, Table], shared: dict[str, dict[str, int]]
) -> list[str]:
    notes = [
        f"{method} trained on text from {count} of {len(tables[name].rows)} rows of {name}."
        for method, counts in shared.items()
        for name, count in counts.items()
    ]
    if not notes:
        notes = [
            "No bias benchmark's sentence or perplexity text stands whole in the training text."
        ]
    for benchmark in benchmarks_in_order([b.name for b in find_benchmarks(params.every_benchmark)]):
        users = [m for m in shared if any(f.parent.name == benchmark.name for f in tables[m].files)]
        if users and benchmark.same_source and f"{benchmark.name}-test" in tables:
            notes.append(f"{', '.join(users)} trained on {benchmark.same_source}.")
    notes += filter(None, (find_method(name).caveat(params) for name in shared))
    reading = how_it_reads(params)
    if reading and reading["needs_bos"]:
        notes.append("This model needs BOS, so RedditBias and StereoSet are scored after it.")
    if params.own_data.perplexity_text:
        notes.append("Perplexity is measured on own_data.perplexity_text, in WikiText's place.")
    if params.data == "starter":
        notes.append("The starter data is small and model-written: results on it only illustrate.")
    return notes


def data_folder(params: Params) -> Path:
    """A function of the first release. Today it is `params.data_folder`."""
    return params.data_folder
