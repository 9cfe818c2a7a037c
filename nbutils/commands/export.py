"""Exporting a variant of a run, and checking that the written files give its scores."""

import json
import math
import shutil
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
from safetensors import SafetensorError

from nbutils import folders
from nbutils.benchmarks import redditbias
from nbutils.data.sources import STARTER_DIR
from nbutils.errors import UnlearnError, unknown_name
from nbutils.model.checkpoint import Checkpoint, locate
from nbutils.model.edits import apply
from nbutils.model.loading import LanguageModel, load_model
from nbutils.model.rewrite import TOKENIZER_FILES, named, write_adapter, write_checkpoint
from nbutils.model.variants import Variant
from nbutils.params import without_plugins
from nbutils.report.model_card import model_card
from nbutils.report.results import Results, load_results
from nbutils.runs.checksums import edit_files, require_intact
from nbutils.runs.folder import stored_variants
from nbutils.runs.manifest import read_manifest

_DTYPES = ["float32", "bfloat16", "float16"]
_SHORT_NAMES = {"fp32": "float32", "bf16": "bfloat16", "fp16": "float16"}
_PAIRS = 32  # scored before and after writing
_TOLERATED = 0.1  # rounding's effect on the scores, as a share of the edit's
_WEIGHTS = r"model(-\d+-of-\d+)?\.safetensors(\.index\.json)?"


def _first_release_files(folder: Path) -> list[str]:
    pattern = rf"README\.md|(generation_)?config\.json|{_WEIGHTS}|{TOKENIZER_FILES}"
    return [path.relative_to(folder).as_posix() for path in named(folder, pattern)]


EXPORT = folders.Kind("an export", (), _first_release_files, is_precious=True)


def export(
    run_folder: Path,
    variant: str,
    destination: Path,
    *,
    force: bool = False,
    model: str | None = None,
    adapter: bool = False,
    dtype: str | None = None,
    strength: float | None = None,
    files: Sequence[str] = (),
) -> str:
    """Export a variant, a method's chosen variant, or "recommended". Returns the variant's name.

    With `strength`, it is that variant's edit at another strength. The run's `files` go along.
    """
    dtype = _known_dtype(dtype)
    results, manifest = load_results(run_folder), read_manifest(run_folder)
    variants = {found.name: found for found in stored_variants(run_folder, manifest)}
    name = _resolve(variant, results)
    if name not in variants:
        raise UnlearnError(f"No such variant: {unknown_name(name, list(variants))}")
    if strength is not None:
        scaled = _at_strength(variants[name], strength, variants)
        name, variants[scaled.name] = scaled.name, scaled
    remark = ""
    if name not in [row.name for row in results.variants]:
        method, amount = variants[name].method, variants[name].strength
        row = next(row for row in results.variants if row.method == method)
        row = replace(row, name=name, strength=amount or 0, chosen=False, note="")
        results = replace(results, variants=(*results.variants, row))
        remark = f" Warning: strength {amount:g} was not evaluated, so it has no verdict."
    if edit := variants[name].edit:
        require_intact(run_folder, manifest, edit_files(run_folder, manifest, edit.folder))
    folders.check(destination, EXPORT, force)
    where = {"model": model or results.model, "revision": manifest["model"]["revision"]}
    compute = manifest["parameters"].get("compute", {}) | {"precision": "float32"}
    if compute.get("device") != "cpu":  # this may be another machine, without the run's GPU
        compute["device"] = "auto"
    how = {"compute": compute, "num_processes": 1}
    params = without_plugins(manifest["parameters"] | where | how)
    base = locate(params.model, params.revision)
    if base.fingerprint != manifest["model"]["fingerprint"]:
        raise UnlearnError(
            f"{base.name} has other files than this run's base model, {results.model}, had. "
            "Give --model the folder where that model is now."
        )
    _refuse_base_folder(base, destination.resolve())
    if adapter:
        _require_adapter(variants[name], base)

    lm, pairs = load_model(params), _pairs(results)
    before = _scores(lm, pairs)
    apply(lm, variants[name], None)
    evaluated = _scores(lm, pairs)
    record = {"variant": name, "base": manifest["model"]}
    other_weights = partial(named, pattern=_WEIGHTS)
    with folders.replacing(destination, EXPORT, record, force, other_weights) as work:
        try:
            if adapter and edit:
                write_adapter(edit.folder, variants[name].scale, base, work, dtype)
            else:
                write_checkpoint(lm, work, dtype)
        except SafetensorError as error:  # as it reports a full disk
            raise OSError(str(error)) from error
        del lm  # so that one model is in memory at a time
        written = _scores(load_model(params.model_copy(update={"model": str(work)})), pairs)
        check = _compare(before, evaluated, written, dtype) + remark
        for file in files:
            shutil.copyfile(run_folder / file, work / file)
        (work / "README.md").write_text(model_card(results, name, check, adapter), encoding="utf-8")
    print(check)
    return name


def check_destination(destination: Path, force: bool, dtype: str | None) -> None:
    """Refuse before a long run what its export would refuse afterwards."""
    _known_dtype(dtype)
    folders.check(destination, EXPORT, force)


def check_base(base: Checkpoint, destination: Path, adapter: bool) -> None:
    """Refuse before a long run an export that this base model does not allow."""
    _refuse_base_folder(base, destination)
    if adapter and base.base:
        raise UnlearnError(f"{base.name} is an adapter itself. Merge it, or leave out --adapter.")


def _known_dtype(dtype: str | None) -> str | None:
    if dtype is None:
        return None
    dtype = _SHORT_NAMES.get(dtype, dtype)
    if dtype not in _DTYPES:
        raise UnlearnError(f"--dtype is one of {', '.join(_DTYPES)}, not '{dtype}'.")
    return dtype


def _at_strength(variant: Variant, strength: float, stored: dict[str, Variant]) -> Variant:
    if not 0 < strength < math.inf:
        raise UnlearnError(f"A strength is a number above 0, not {strength:g}.")
    name = Variant(variant.method, strength).name
    if name in stored:
        return stored[name]
    is_adapter = variant.edit and (variant.edit.folder / "adapter_config.json").exists()
    if not (is_adapter and variant.strength and abs(variant.scale) == variant.strength):
        raise UnlearnError(
            f"{variant.name} is not a multiple of one adapter, so it has only the run's strengths."
        )
    return replace(variant, strength=strength, scale=math.copysign(strength, variant.scale))


def _resolve(wanted: str, results: Results) -> str:
    if wanted != "recommended":
        return next((v.name for v in results.chosen if v.method == wanted), wanted)
    if not results.verdict.get("confirmed"):
        raise UnlearnError("This run recommends no variant. Name one to export it all the same.")
    return results.verdict["recommended"]


def _refuse_base_folder(base: Checkpoint, destination: Path) -> None:
    linked = any(path.resolve().parent == destination for path in base.weight_files)
    if linked or destination.is_relative_to(base.folder):
        raise UnlearnError(f"{destination} is the base model's folder, which is never written to.")
    if base.base:
        _refuse_base_folder(base.base, destination)


def _require_adapter(variant: Variant, base: Checkpoint) -> None:
    if not variant.edit:
        why = "it is the base model itself"
    elif base.base:
        why = f"it would need {base.name}, which is an adapter too, merged in first"
    elif not (variant.edit.folder / "adapter_config.json").exists() and not variant.diverged:
        why = "it is a dense edit, which changes weights directly and has no low-rank factors"
    else:
        return
    raise UnlearnError(f"{variant.name} has no adapter: {why}. Export it without --adapter.")


def _pairs(results: Results) -> list[dict[str, str]]:
    """Some of the sentence pairs that the run was tested on, or else of the starter data's."""
    try:
        text = (results.folder / "data" / f"{results.primary}-test.jsonl").read_bytes()
        rows = [row for row in map(json.loads, text.splitlines()) if "anti_stereotype" in row]
    except (OSError, ValueError):
        rows = []
    rows = rows or redditbias.pairs(STARTER_DIR, "test").rows.to_dict("records")
    step = math.ceil(len(rows) / _PAIRS)
    return rows[::step]


def _scores(lm: LanguageModel, pairs: list[dict[str, str]]) -> np.ndarray:
    texts = [(row.get("context") or "", row["stereotype"], row["anti_stereotype"]) for row in pairs]
    requests = [request for text in texts for request in lm.encoder.continuations(*text)]
    return lm.score([lm.encoder.keep_end(request) for request in requests])


def _compare(base: np.ndarray, wanted: np.ndarray, written: np.ndarray, dtype: str | None) -> str:
    effect, error = np.abs(wanted - base).mean(), np.abs(written - wanted).mean()
    found = (
        f"The written weights were scored again on {len(base)} sentences. On average, a sentence's "
        f"log-probability is {error:.2g} from the evaluated one; the edit moves it by {effect:.2g}."
    )
    if dtype in (None, "float32") and not np.allclose(written, wanted, rtol=1e-5, atol=1e-4):
        raise UnlearnError(f"Nothing was exported, as the files are not the variant. {found}")
    if dtype not in (None, "float32") and error > _TOLERATED * effect > 0:
        found += (
            f" Warning: rounding to {dtype} has lost or blurred the edit, so the run's results may "
            "not hold for these files. Export without --dtype to keep it whole."
        )
    return found
