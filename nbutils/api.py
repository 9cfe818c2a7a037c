"""The Python API: audit a model, compare two, or run a whole study without leaving this process."""

from datetime import date
from pathlib import Path
from typing import Any

from nbutils.errors import UnlearnError
from nbutils.presets import load_params, plain_values
from nbutils.records import OTHER
from nbutils.report.audit import Audit
from nbutils.report.results import Results, load_results
from nbutils.runs import auditing
from nbutils.runs.checks import check_study
from nbutils.runs.driver import drive, study_steps
from nbutils.runs.lock import locked
from nbutils.runs.plan import AuditRequest, Names, Pairs
from nbutils.runs.steps import Stages
from nbutils.runs.subject import subject_of


def audit(
    model: Any,
    tokenizer: Any = None,
    *,
    benchmarks: Names = None,
    pairs: Pairs = None,
    limit: int | None = None,
    split: str | None = None,
    endpoint: str | None = None,
    **settings: Any,
) -> Audit:
    """Measure a hub name, a folder, or a model in memory, which is left as it was found.

    It runs the benchmarks that are named, and those of your own `pairs` (a file or a data frame),
    `decisions`, `people`, `writing` and `prompts`; or else the default ones. `limit` takes the
    first rows of each group. With an `endpoint`, the model is a name on that OpenAI-compatible
    server. Other `settings` are parameters, as in a file.
    """
    if isinstance(model, str | Path) and tokenizer is not None:
        raise UnlearnError("A name or a folder brings its own tokenizer. Give no other.")
    subject = subject_of(model, tokenizer, settings, endpoint)
    request = AuditRequest(subject.params, benchmarks, pairs, limit, split)
    return Audit(date=date.today().isoformat(), **auditing.audit({"base": subject}, request))


def compare(
    base: Any,
    other: Any,
    tokenizer: Any = None,
    *,
    benchmarks: Names = None,
    pairs: Pairs = None,
    limit: int | None = None,
    split: str | None = None,
    other_revision: str | None = None,
    endpoint: str | None = None,
    other_endpoint: str | None = None,
    **settings: Any,
) -> Audit:
    """Audit two models on the same rows. The result's `verdict` says if `other` is less biased.

    Facts and perplexities are always measured, since a damaged model can look unbiased. The
    `tokenizer` is that of the models in memory, and `revision` that of `base` alone. An `endpoint`
    serves both models, and an `other_endpoint` the second.
    """
    subjects = {
        "base": subject_of(base, tokenizer, settings, endpoint),
        OTHER: subject_of(
            other, tokenizer, settings | {"revision": other_revision}, other_endpoint or endpoint
        ),
    }
    request = AuditRequest(subjects["base"].params, benchmarks, pairs, limit, split)
    return Audit(date=date.today().isoformat(), **auditing.audit(subjects, request))


def run_study(preset: str | Path | None, **settings: Any) -> Results:
    """Do the work of notebooks 01 to 07 here, where methods and benchmarks from cells are known."""
    from nbutils.report.page import save_report  # matplotlib is slow to import

    params = load_params(preset, plain_values(settings))
    check_study(params, settings)
    print(params.describe())
    with locked(params.folder):
        drive(study_steps(params, Stages(params, save_report)))
    print(f"Report: {params.folder / 'report.html'}")
    return load_results(params.folder)
