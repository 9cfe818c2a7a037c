"""The README of an exported model: method, data, results and limits."""

import yaml

from nbutils.report import tables
from nbutils.report.group_tables import before_after_table
from nbutils.report.results import Results, extension_notes, plug_in_notes
from nbutils.report.table import markdown_text
from nbutils.report.view import View

_LIMITS = """\
- The benchmarks are in English and cover a few groups. A better score on them does not show that
  the model is fair or safe in your use of it, and it can still write offensive text.
- Loading or quantizing the weights in a lower precision can round a small edit away.
- The base model's licence still applies, as may those of the training data.
"""


def model_card(run: Results, name: str, check: str = "", adapter: bool = False) -> str:
    variant = next(v for v in run.variants if v.name == name)
    library = "peft" if adapter else "transformers"
    header = {"base_model": run.model, "library_name": library, "tags": ["bias-unlearning"]}
    method = markdown_text(variant.info.description or variant.info.label)
    placebo = ""
    if variant.control_for:
        placebo = " This is a placebo, trained with the bias signal removed."
    adapter_note = ""
    if adapter:
        adapter_note = (
            "This is a PEFT adapter with its sign and strength built in: load it as it is."
        )
    view = View(run, name if name != "base" and run.judgement(name) else None)
    shown = [before_after_table(run, name)] if view.variant else []
    shown += [tables.verdict_table(run), tables.interval_table(run)]
    shown += [*tables.plug_in_tables(run).values(), tables.sweep_table(run)]
    judged = run.judgement(name) or run.judgement(name, "validation")
    data = run.manifest["data"]
    files = data["tables"].get(variant.method, {}).get("files", [])
    training = "This run trained nothing for it."
    if files:
        file_names = ", ".join(map(_code, files))
        training = f"{variant.train_examples:,.0f} training examples from {file_names}."
    sections = [
        f"---\n{yaml.safe_dump(header)}---",
        f"# {markdown_text(variant.label)}",
        adapter_note,
        check,
        "## Method",
        f"{_code(run.model)} (fingerprint `{run.manifest['model']['fingerprint']}`), "
        f"edited by {method}, with seed {run.parameters['seed']}.{placebo}",
        *map(markdown_text, extension_notes([variant]) + plug_in_notes([variant])),
        "## Data",
        training,
        "\n".join(f"- {_code(note)}" if "<" in note else f"- {note}" for note in data["notes"]),
        "## Results",
        f"Verdict on {judged['split']} data: **{judged['verdict']}**." if judged else "",
        "\n".join(f"- {title}: {markdown_text(figures)}" for title, figures in view.changes),
        *(f"Caution: {markdown_text(caution)}" for caution in view.cautions),
        *(table.markdown() for table in shown),
        "## Limits",
        _LIMITS,
    ]
    return "\n\n".join(section for section in sections if section)


def _code(text: str) -> str:
    return "`" + " ".join(text.replace("`", "'").split()) + "`"
