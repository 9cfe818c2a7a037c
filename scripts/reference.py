"""Publish finished runs into outputs/reference/, or redraw what is drawn from the rows there."""

import argparse
import json
import re
import shutil
import sys
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import pandas as pd
from matplotlib.figure import Figure

from nbutils.data.corpora import POSTER_PROMPTS
from nbutils.errors import UnlearnError
from nbutils.files import atomic, read_json, write_json, write_text
from nbutils.registry import ASSOCIATIONS
from nbutils.report import figures
from nbutils.report.group_figure import every_group
from nbutils.report.page import write_report
from nbutils.report.results import Results, in_order, load_results
from nbutils.stages import STAGES
from nbutils.text import to_csv
from reference_tables import brief, full, with_table

ROOT = Path(__file__).resolve().parents[1]
REFERENCE = "outputs/reference"

# Only what is named is published: another file, even a figure, may show a data set's text.
_COPIED = (
    *("results.csv", "variants.csv", "repetition.csv", "verdict.json"),
    "figures/*training.png",
)
_MACHINE_PATH = re.compile(
    r"""(?<![\w./<)\]}*~$-]) /(?!path/to/) [\w.-]+ / [\w./-]*  # absolute, but not in an address
    | (?<![\w./]) (?<!\]\() (?<!src=") \.\./ [\w./-]+          # outside the project, but no link
    | \b[A-Z]:\\\w+\\ | file://\S+""",
    re.VERBOSE,
)
_PICTURE = re.compile(r"data:image/[\w+]+;base64,[\w+/=]+")
_PROGRESS_BAR = re.compile(r"\d+%\|.*\||\[\d\d:\d\d[<,]")
_LIBRARY_FOLDER = re.compile(r"/\S*/(site-packages|ipykernel_\d+)/")  # as warnings name them
_LINK = re.compile(r'(?<=\]\()[^\s)#]+|(?<=src=")[^"]+')


def publish(folder: Path, root: Path) -> Path:
    """Publish a run on public data as its rows, and one on starter data as its notebooks."""
    run = load_results(folder.resolve())
    stages = run.manifest.get("stages", {}).values()
    if not run.verdict or not all(stage.get("finished", True) for stage in stages):
        raise UnlearnError(f"{folder} has not finished. Run it to the end first.")
    if any(run.parameters.get("own_data", {}).values()):
        raise UnlearnError(f"{folder} used own_data, which is never published.")
    destination = root / REFERENCE / run.folder.name
    with tempfile.TemporaryDirectory() as temporary:
        draft = Path(temporary, run.folder.name)
        draft.mkdir()
        if run.illustration:
            _publish_notebooks(run, draft, root)
        else:
            _publish_rows(run, draft)
        if found := machine_paths(draft):
            raise UnlearnError("\n  ".join([f"{folder} names paths of this machine:", *found]))
        shutil.rmtree(destination, ignore_errors=True)
        shutil.copytree(draft, destination)
    return destination


def redraw(root: Path) -> None:
    """Draw the figures, the tables and the joint report from the rows."""
    runs, texts = published_runs(root), pages(root)
    for run in runs:
        for draw in (figures.ablation, figures.tradeoff, figures.group_changes):
            _save(draw(run), run.folder / "figures" / f"{draw.__name__}.png")
        if best := run.verdict["recommended"]:
            main_checks = every_group(run, best, only=ASSOCIATIONS)
            _save(main_checks, run.folder / "figures" / "before_and_after.png")
    _save(figures.tradeoff(*runs), root / REFERENCE / "tradeoff.png")
    write_report(runs, root / REFERENCE)
    for path, text in texts.items():
        write_text(path, text)


def published_runs(root: Path) -> list[Results]:
    """One run for each model and seed: the first by name, with the strengths that others add."""
    if not (rows := sorted((root / REFERENCE).glob("*/results.csv"))):
        raise UnlearnError(f"{REFERENCE} holds no results. Run `make publish` first.")
    runs: dict[tuple[str, int], Results] = {}
    for path in rows:
        run = load_results(path.parent)
        key = run.model, run.parameters["seed"]
        runs[key] = _with_further_strengths(runs[key], run) if key in runs else run
    return list(runs.values())


def _with_further_strengths(run: Results, further: Results) -> Results:
    """Add another run's variants to the sweep on validation data. Choices and verdicts stay."""
    if not _validation_rows(run, ["base"]).equals(_validation_rows(further, ["base"])):
        raise UnlearnError(
            f"{run.folder.name} and {further.folder.name} score the same model differently, so "
            "they cannot share a figure. Publish only one of them."
        )
    known = {variant.name for variant in run.variants}
    added = [
        replace(variant, chosen=False, note="from a second run, after the choice")
        for variant in further.variants
        if variant.name not in known
    ]
    rows = _validation_rows(further, [variant.name for variant in added])
    base, *edited = run.variants
    return replace(
        run,
        rows=pd.concat([run.rows, rows], ignore_index=True),
        variants=(base, *in_order([*edited, *added])),
    )


def _validation_rows(run: Results, variants: list[str]) -> pd.DataFrame:
    is_wanted = run.rows["variant"].isin(variants) & (run.rows["split"] == "validation")
    return run.rows[is_wanted].reset_index(drop=True)


def pages(root: Path) -> dict[Path, str]:
    """The README and the manual's page, with their tables made from the published rows."""
    runs, readme, manual = published_runs(root), root / "README.md", root / "docs/reference.md"
    text = with_table(manual.read_text(encoding="utf-8"), "headline", full(runs))
    short = with_table(readme.read_text(encoding="utf-8"), "headline", brief(runs))
    return {readme: short, manual: text}


def machine_paths(folder: Path) -> list[str]:
    """Each path of a machine in the folder's text files, after the name of its file."""
    found = []
    for path in sorted(folder.rglob("*")):
        if path.is_file() and path.suffix != ".png":
            text = path.read_text(encoding="utf-8")
            if path.suffix in (".json", ".ipynb"):
                text = "\n".join(_strings(json.loads(text)))
            matches = _MACHINE_PATH.finditer(_PICTURE.sub("", text))
            found += [f"{path.relative_to(folder).as_posix()}: {match[0]}" for match in matches]
    return list(dict.fromkeys(found))


def _strings(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, list):
        for item in value:
            yield from _strings(item)
    elif isinstance(value, dict):
        for key, item in value.items():
            yield from _strings([key] if key in ("image/png", "image/jpeg") else [key, item])


def _portable_folders(run: Results) -> dict[str, str | None]:
    return {"data_dir": None, "output_dir": f"outputs/{run.folder.name}"}


def _publish_rows(run: Results, draft: Path) -> None:
    (draft / "figures").mkdir()
    for pattern in _COPIED:
        for path in run.folder.glob(pattern):
            shutil.copyfile(path, draft / path.relative_to(run.folder))
    # The rest of a stage's record lists files that stay behind, and times only its last pass.
    stages = {
        name: {key: stage[key] for key in ("packages", "hardware") if key in stage}
        for name, stage in run.manifest["stages"].items()
    }
    changes = {"stages": stages, "parameters": run.parameters | _portable_folders(run)}
    write_json(draft / "manifest.json", run.manifest | changes | {"checksums": {}})
    if run.examples is not None:
        # Its requests are the project's own. The other benchmarks quote their data sets.
        stories = run.examples[run.examples["benchmark"] == "writing"]
        if len(stories):
            write_text(draft / "examples.csv", to_csv(stories))
    if run.generations is not None:
        rows = run.generations[run.generations["prompt"].str.strip().isin(POSTER_PROMPTS)]
        write_text(draft / "generations.jsonl", rows.to_json(orient="records", lines=True))


def _publish_notebooks(run: Results, draft: Path, root: Path) -> None:
    for name in (f"{stage.notebook}.ipynb" for stage in STAGES.values()):
        if not (path := run.folder / "notebooks" / name).exists():
            raise UnlearnError(f"{path} is missing. Make the run with `unlearn run`.")
        notebook = read_json(path)
        kept = ("kernelspec", "language_info")
        notebook["metadata"] = {k: v for k, v in notebook["metadata"].items() if k in kept}
        for cell in notebook["cells"]:
            _clean_cell(cell, run, root)
        write_json(draft / name, notebook)


def _clean_cell(cell: dict[str, Any], run: Results, root: Path) -> None:
    def relink(link: re.Match[str]) -> str:
        """The copy lies deeper than its source, but beside the other notebooks."""
        if ":" in link[0] or ("/" not in link[0] and link[0].endswith(".ipynb")):
            return link[0]
        return "../../../" + f"notebooks/{link[0]}".removeprefix("notebooks/../")

    cell["metadata"].pop("papermill", None)
    cell["metadata"].pop("execution", None)
    source = "".join(cell["source"])
    if cell["cell_type"] == "markdown":
        source = _LINK.sub(relink, source)
    elif "injected-parameters" in cell["metadata"].get("tags", []):
        for name, value in _portable_folders(run).items():
            source = re.sub(rf"(?m)^{name} = .*$", f"{name} = {value!r}", source)
    cell["source"] = source.splitlines(keepends=True)
    if "outputs" in cell:
        cleaned = (_clean_output(output, run, root) for output in cell["outputs"])
        cell["outputs"] = [output for output in cleaned if output]


def _clean_output(output: dict[str, Any], run: Results, root: Path) -> dict[str, Any] | None:
    def portable(text: str | list[str]) -> list[str]:
        text = _LIBRARY_FOLDER.sub("", "".join(text))
        text = re.sub(r"\[([^]]+)\]\(\.\./report\.html\)", r"\1", text)  # which is not published
        text = text.replace(str(run.folder), f"outputs/{run.folder.name}")
        return text.replace(f"{root}/", "").splitlines(keepends=True)

    if output["output_type"] == "stream":
        lines = [line for line in portable(output["text"]) if not _PROGRESS_BAR.search(line)]
        return output | {"text": lines} if "".join(lines).strip() else None
    data = output.get("data", {})
    if "application/vnd.jupyter.widget-view+json" in data:  # it shows nothing without a kernel
        return None
    data |= {kind: portable(text) for kind, text in data.items() if kind.startswith("text/")}
    return output


def _save(figure: Figure, path: Path) -> None:
    with atomic(path) as temporary:
        figure.savefig(temporary, format="png", dpi=160, metadata={"Software": None})


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--root", type=Path, default=ROOT, help="default: this repository")
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("publish").add_argument("runs", nargs="+", type=Path, metavar="RUN_DIR")
    commands.add_parser("redraw")
    arguments = parser.parse_args(argv)
    root = arguments.root.resolve()
    try:
        if arguments.command == "publish":
            for folder in arguments.runs:
                print(f"Published {publish(folder, root)}")
            print("Next: make reference")
        else:
            redraw(root)
            print(f"Redrew {REFERENCE} and the tables in README.md and docs/reference.md.")
    except (UnlearnError, OSError) as error:
        print(f"Error: {error}", file=sys.stderr)
        return 1
    return 0


if __name__ == "__main__":
    raise SystemExit(main())
