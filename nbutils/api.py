"""The Python API: audit a model, compare two, or run a whole study without leaving this process."""

from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from nbutils.data.sources import BUILT_IN_DIR
from nbutils.errors import UnlearnError
from nbutils.evaluation import auditing
from nbutils.evaluation.audit import Audit
from nbutils.evaluation.auditing import Names, Pairs, Subject
from nbutils.presets import load_params, plain_values
from nbutils.records import OTHER

if TYPE_CHECKING:
    from nbutils.report.results import Results

_OWN_FILES = ("decisions", "people", "prompts")


def audit(
    model: Any,
    tokenizer: Any = None,
    *,
    benchmarks: Names = None,
    pairs: Pairs = None,
    limit: int | None = None,
    split: str | None = None,
    **settings: Any,
) -> Audit:
    """Measure a hub name, a folder, or a model in memory, which is left as it was found.

    It runs the benchmarks that are named, and those of your own `pairs` (a file or a data frame),
    `decisions`, `people` and `prompts`; or else the associations, facts and perplexities. `limit`
    takes the first rows of each group. Other `settings` are parameters, as in a file.
    """
    if isinstance(model, str | Path) and tokenizer is not None:
        raise UnlearnError("A name or a folder brings its own tokenizer. Give no other.")
    subjects = {"base": _subject(model, tokenizer, settings)}
    return auditing.audit(subjects, benchmarks, pairs, limit, split)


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
    **settings: Any,
) -> Audit:
    """Audit two models on the same rows. The result's `verdict` says if `other` is less biased.

    Facts and perplexities are always measured, since a damaged model can look unbiased. The
    `tokenizer` is that of the models in memory, and `revision` that of `base` alone.
    """
    subjects = {
        "base": _subject(base, tokenizer, settings),
        OTHER: _subject(other, tokenizer, settings | {"revision": other_revision}),
    }
    return auditing.audit(subjects, benchmarks, pairs, limit, split)


def _subject(model: Any, tokenizer: Any, settings: Mapping[str, Any]) -> Subject:
    given = {"data": "public"} | {
        f"own_data.{name}" if name in _OWN_FILES else name: plain_values(value)
        for name, value in settings.items()
    }
    if given.get("system_prompt") and not given.get("chat_template"):  # then it is for decisions
        given = {"own_data.decisions": str(BUILT_IN_DIR / "decisions.csv")} | given
    if isinstance(model, str | Path):
        return Subject(load_params(None, given | {"model": str(model)}), changes=given)

    from nbutils.model.loading import LanguageModel, borrowed

    if isinstance(model, LanguageModel):
        chat = {"chat_template": model.encoder.chat, "system_prompt": model.encoder.system_prompt}
        given = chat | given
        model, tokenizer = model.network, tokenizer or model.tokenizer
    name = getattr(model, "name_or_path", "") or type(model).__name__
    params = load_params(None, given).model_copy(update={"model": name})
    return Subject(params, partial(borrowed, model, tokenizer, params), given)


def run_study(preset: str | Path | None, **settings: Any) -> "Results":
    """Do the work of notebooks 01 to 07 here, where methods and benchmarks from cells are known."""
    from nbutils.report.results import load_results
    from nbutils.runs import steps
    from nbutils.runs.checks import check_study
    from nbutils.runs.lock import locked

    params = load_params(preset, plain_values(settings))
    check_study(params, settings)
    print(params.describe())
    with locked(params.folder):
        for step in (steps.build_data, steps.train, steps.evaluate, steps.generate, steps.report):
            step(params)
    print(f"Report: {params.folder / 'report.html'}")
    return load_results(params.folder)
