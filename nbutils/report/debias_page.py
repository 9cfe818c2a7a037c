"""What `debias` found, before and after: a page, a notebook's display, or a terminal's lines."""

from pathlib import Path

from nbutils.report import advice, tables
from nbutils.report.opening import identify
from nbutils.report.results import Results, VariantRow
from nbutils.report.table import wrapped
from nbutils.report.view import View
from nbutils.runs.options import task_options

DIVERGED = (
    "Training diverged: the model's predictions on ordinary text kept jumping, or stopped being "
    "finite. Try a lower distil.learning_rate, or compute.precision=float32."
)


def candidate(run: Results) -> VariantRow | None:
    """The variant that test data judged. There is none if training diverged."""
    return next((variant for variant in run.chosen if variant.method == "distil"), None)


def text(run: Results) -> str:
    view = _view(run)
    lines = [f"- {title}: {figures}" for title, figures in view.changes]
    warnings = [f"Caution: {caution}" for caution in view.cautions]
    return wrapped(_headline(run), _obstacle(run), *lines, *warnings)


def _view(run: Results) -> View:
    variant, pairs = candidate(run), run.parameters.get("own_data", {}).get("pairs")
    return View(run, variant.name if variant else None, task_options(run.parameters, pairs))


def html(run: Results, whole: bool = True) -> str:
    """One self-contained page or, to stand in a notebook, the page without its detail."""
    from nbutils.report.page import report_section
    from nbutils.report.render import render

    variant = candidate(run)
    fingerprint = identify(run.manifest["model"]["fingerprint"])
    return render(
        "debias",
        title=f"Debiasing {Path(run.model).name}: before and after",
        identity=f"Base model: {run.model}. {fingerprint} Judged {run.verdict['date']}.",
        headline=_headline(run),
        obstacle=_obstacle(run),
        view=_view(run),
        variant=variant,
        section=whole and report_section(run, run.model),
        run=run,
        tables=tables,
    )


def _headline(run: Results) -> str:
    if pick := advice.recommended(run):
        return f"Confirmed on test data: the edit lowers bias, at strength {pick.amount}."
    return "No edit was confirmed. Keep the base model."


def _obstacle(run: Results) -> str:
    variant = candidate(run)
    if not variant:
        return DIVERGED
    why = run.judgement(variant.name)["obstacle"]
    if not why:
        return ""
    return f"The best candidate, at strength {variant.amount}, was ruled out. {why}"
