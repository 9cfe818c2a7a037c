"""`debias`: a study of one method, which ends in an export if test data confirms its edit."""

import shutil
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import pandas as pd

from nbutils import folders
from nbutils.benchmarks.catalogue import find_benchmarks
from nbutils.commands import export
from nbutils.errors import UnlearnError
from nbutils.files import digest, resolve_path, write_text
from nbutils.model.checkpoint import locate
from nbutils.model.loading import LanguageModel, borrowed
from nbutils.model.memory import estimate_memory, memory_warnings
from nbutils.model.tokens import load_encoder
from nbutils.model.variants import BASE
from nbutils.params import Params
from nbutils.presets import load_params, plain_values
from nbutils.progress import about, listening, silence
from nbutils.report import debias_page
from nbutils.report.opening import Opening
from nbutils.report.results import Results, load_results
from nbutils.runs import Run, forecast, study
from nbutils.runs.checks import check_study
from nbutils.runs.driver import Step, drive
from nbutils.runs.lock import locked
from nbutils.runs.options import as_parameters
from nbutils.runs.steps import Stages, is_for_placebo
from nbutils.stages import stage_of

_REPORT_FILES = ("report.html", "results.csv", "verdict.json")


@dataclass(frozen=True, eq=False, repr=False)
class Debiased:
    """What `debias` found. It shows itself in a notebook, and `print` gives a few lines."""

    results: Results

    @property
    def verdict(self) -> dict[str, Any]:
        return self.results.verdict

    @property
    def confirmed(self) -> bool:
        return self.verdict["confirmed"]

    @property
    def strength(self) -> float | None:
        """The strength that was chosen on validation data; None if training diverged."""
        chosen = debias_page.candidate(self.results)
        return chosen.strength if chosen else None

    @property
    def rows(self) -> pd.DataFrame:
        return self.results.rows

    @property
    def folder(self) -> Path:
        """The run folder, which holds the edit and report.html."""
        return self.results.folder

    def __repr__(self) -> str:
        return debias_page.text(self.results)

    def _repr_html_(self) -> str:
        return debias_page.html(self.results, whole=False)

    def export(
        self,
        destination: str | Path,
        *,
        strength: float | None = None,
        adapter: bool = False,
        dtype: str | None = None,
        force: bool = False,
    ) -> Path:
        """Write the confirmed edit with its report, or else the edit at any `strength`, without."""
        if load_results(self.folder).verdict != self.verdict:
            raise UnlearnError(f"A later run has replaced this one in {self.folder}. Run it again.")
        is_confirmed = self.confirmed and strength in (None, self.strength)
        if strength is None and not is_confirmed:
            raise UnlearnError("No edit was confirmed. Give a strength to export one all the same.")
        destination = resolve_path(destination)
        options: dict[str, Any] = {"force": force, "adapter": adapter, "dtype": dtype}
        if is_confirmed:
            options["files"] = _REPORT_FILES
        else:
            options["strength"] = strength
        export.export(self.folder, "distil", destination, **options)
        return destination


def debias(
    model: Any,
    tokenizer: Any = None,
    *,
    destination: str | Path | None = None,
    pairs: str | Path | pd.DataFrame | None = None,
    axes: str | Sequence[str] | None = None,
    terms: str | Path | None = None,
    facts: str | Path | None = None,
    adapter: bool = False,
    dtype: str | None = None,
    force: bool = False,
    **settings: Any,
) -> Debiased:
    """Audit, train `distil`, choose its strength on validation data, and judge it on test data.

    `model` is a hub name, a folder, or a model in memory, which is left as it is. A confirmed edit
    is exported to any `destination`. With `decisions` or `writing`, and `people`, it trains on that
    task. Other `settings` are parameters, over those of the preset `debias`.
    """
    if destination is not None:
        destination = resolve_path(destination)
        export.check_destination(destination, force, dtype)
    named = {"distil.axes": axes, "distil.terms": terms, "distil.facts": facts}
    given = {name: value for name, value in named.items() if value is not None}
    given |= as_parameters(settings)
    if given.get("own_data.decisions") or given.get("own_data.letters"):
        given = _for_a_task(given, settings)
    params = _parameters(model, tokenizer, pairs, plain_values(given), destination)
    check_study(params, given)
    if destination is not None:
        export.check_base(locate(params.model, params.revision), destination, adapter)
    with locked(params.folder):
        _study(params)
    found = Debiased(load_results(params.folder))
    if destination is not None and found.confirmed:
        print("Exporting the edit.", flush=True)
        found.export(destination, adapter=adapter, dtype=dtype, force=force)
    return found


def _for_a_task(given: dict[str, Any], settings: dict[str, Any]) -> dict[str, Any]:
    """Return the settings for training on the user's task, which alone then decides."""
    if not (settings.get("decisions") or settings.get("writing")):
        return given  # as parameters, the files are only measured
    usual = find_benchmarks(load_params("debias").evaluation.benchmarks)
    guards = [benchmark.name for benchmark in usual if benchmark.info.role not in ("bias", "fact")]
    # A task's own teacher is learnt nearly in full, so a strength far above 1 would overshoot.
    training = {"distil.recipe": "task", "distil.strengths": [0.6, 0.8, 1, 1.1, 1.2]}
    return training | {"evaluation.benchmarks": guards} | given


def _parameters(
    model: Any, tokenizer: Any, pairs: Any, given: dict[str, Any], destination: Path | None
) -> Params:
    is_named = isinstance(model, str | Path)
    if is_named and tokenizer is not None:
        raise UnlearnError("A name or a folder brings its own tokenizer. Give no other.")
    given = dict(given)
    if pairs is not None:  # a data frame gets its file below, once the folder is known
        given["own_data.pairs"] = "table" if isinstance(pairs, pd.DataFrame) else str(pairs)
    named_model = {"model": str(model)} if is_named else {}
    params = load_params("debias", given | named_model)
    if params.every_method != ["distil"] or params.placebo != ["distil"]:
        raise UnlearnError("debias trains distil and its placebo. For others, use `unlearn run`.")
    home = params.folder
    _keep_apart(destination, home, inside_too="output_dir" in given)
    if "output_dir" in given:
        folders.check(home, folders.RUN)
    if isinstance(pairs, pd.DataFrame):
        text = pairs.to_csv(index=False)
        path = home / "inputs" / f"pairs-{digest(text)}.csv"
        write_text(path, text)
        given["own_data.pairs"] = str(path)
    name = str(model) if is_named else str(_saved(model, tokenizer, params, home / "inputs"))
    if "output_dir" not in given:  # two checkpoints may well have one name
        fingerprint = locate(name, params.revision).fingerprint
        given["output_dir"] = f"{params.output_dir}/{resolve_path(name).name}-{fingerprint[:6]}"
    given["model"] = name
    params = load_params("debias", given)
    if load_encoder(params).tokenizer.chat_template:
        benchmarks = list(dict.fromkeys([*params.evaluation.benchmarks, "replies"]))
        return load_params("debias", given | {"evaluation.benchmarks": benchmarks})
    return params


def _keep_apart(destination: Path | None, work: Path, inside_too: bool) -> None:
    if not destination:
        return
    if work.is_relative_to(destination) or (inside_too and destination.is_relative_to(work)):
        raise UnlearnError(f"The work is kept in {work}, so export elsewhere than {destination}.")


def _saved(model: Any, tokenizer: Any, params: Params, home: Path) -> Path:
    """Save a model that is in memory, and return its folder. Resuming and exporting need files."""
    if isinstance(model, LanguageModel):
        model, tokenizer = model.network, tokenizer or model.tokenizer
    if hasattr(model, "peft_config"):
        raise UnlearnError("Merge this model's adapter first, with merge_and_unload().")
    name = getattr(model, "name_or_path", "") or type(model).__name__
    with borrowed(model, tokenizer, params.model_copy(update={"model": name})) as lm:
        home.mkdir(parents=True, exist_ok=True)  # only now, since `borrowed` checks the model
        scratch = tempfile.TemporaryDirectory(dir=home)
        copy = Path(scratch.name) / "model"
        lm.network.save_pretrained(copy)
    with scratch:
        # The model's own sampling settings, which save_pretrained may refuse as inconsistent.
        lm.network.generation_config.to_json_file(copy / "generation_config.json")
        (lm.tokenizer if tokenizer is None else tokenizer).save_pretrained(copy)
        folder = home / locate(str(copy)).fingerprint / Path(name).name
        shutil.rmtree(folder, ignore_errors=True)
        folder.parent.mkdir(exist_ok=True)
        copy.replace(folder)
    return folder


def _study(params: Params) -> None:
    """Run every step. Each reuses what it has stored, so this also resumes an interrupted run."""
    print(f"Reading the data, and timing {params.model} on this machine.", flush=True)
    for warning in memory_warnings(estimate_memory(params)):
        print(warning)
    stages = Stages(params, _write_report, frugal=True)
    is_resumed = (params.folder / forecast.FILE).exists()
    with listening(silence):
        stages("data")
        run = Run(params, "data")
        times = forecast.stored_or_timed(run)
    steps = _steps(run, stages, times)
    print(_expectation(sum(step.size for step in steps), 2 * times["training"], is_resumed))
    print(f"The work is kept in {params.folder}. If it is interrupted, start it again.", flush=True)
    drive(steps, in_seconds=True)


def _steps(run: Run, stages: Stages, times: forecast.Times) -> list[Step]:
    """Return the steps after the data, with the seconds that each of their parts should take."""
    params, scoring = run.params, times["scoring"]
    tuned = [b.name for b in run.benchmarks() if "validation" in b.splits_for(params)]
    variants = min(len(params.distil.strengths), 2) + 1  # the search seldom scores more
    validation = variants * sum(scoring[name] for name in tuned)
    placebo = [b.name for b in run.benchmarks() if is_for_placebo(b)]
    test = sum(scoring.values()) + 2 * sum(scoring[name] for name in placebo)
    work = {
        "Auditing": (partial(_audit, run), {f"base {name}": scoring[name] for name in scoring}),
        "Training": (
            partial(stages, stage_of("distil")),
            dict.fromkeys(params.methods_to_run("distil"), times["training"]),
        ),
        "Choosing a strength, and confirming it": (
            partial(stages, "evaluation"),
            {"validation data": validation, "test data": test},
        ),
        "Reading what it writes": (
            partial(stages, "generation"),
            {"continuations": 2 * times["writing"]},
        ),
        "Writing the report": (partial(stages, "report"), {}),
    }
    return [Step(name, do, sum(parts.values()), parts) for name, (do, parts) in work.items()]


def _audit(run: Run) -> None:
    """Print the base model's headline. Its scores are the "before" of the report."""
    scores = study.read_scores(run, study.score_variants(run, [BASE], "test"))
    for release in run.releases:  # training loads a model of its own
        release()
    rows = study.tidy_rows(run, scores, "test")
    opening = Opening(Results(run.folder, rows, (), {}, None, run.manifest))
    print(f"Is it biased? {opening.headline}", flush=True)


def _write_report(run: Run) -> None:
    run.write("report.html", debias_page.html(load_results(run.folder)))


def _expectation(total: float, training: float, is_resumed: bool) -> str:
    if total < 90:
        return "Expect it to take a minute or two."
    if is_resumed:
        return f"Expect {about(total)} at most. Stored work that still applies is reused."
    return (
        f"Expect {about(total)}: {about(training)} to train the edit and its placebo, "
        f"and {about(total - training)} to score them."
    )
