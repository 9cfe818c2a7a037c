"""The report: one self-contained HTML page, with its tables also as Markdown and LaTeX."""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import Any

from nbutils import folders
from nbutils.data.corpora import POSTER_PROMPTS
from nbutils.errors import UnlearnError
from nbutils.files import digest, write_text
from nbutils.params import flatten
from nbutils.report import advice, figures, tables
from nbutils.report.opening import identify
from nbutils.report.poster import published_runs
from nbutils.report.render import render
from nbutils.report.results import Results, load_results
from nbutils.report.table import Cell, Column, ResultTable, is_our_page
from nbutils.runs import Run

_UPSTREAM = {True: "matches", False: "differs", None: "not compared"}
_PROMPTS_SHOWN = 8
_RUN_TABLES: dict[str, Callable[[Results], ResultTable]] = {
    "summary": tables.summary_table,
    "verdicts": lambda run: tables.verdict_table(run, "test"),
    "intervals": tables.interval_table,
    "sweep": tables.sweep_table,
}


def _unlisted_files(folder: Path) -> list[str]:
    """Return the files of a report that has no marker. An audit's page has no tables."""
    if not is_our_page(folder / "report.html") or not (folder / "tables" / "bias.md").is_file():
        return []
    names = "|".join([*_RUN_TABLES, "bias", "capability", r"plug-in-[\w-]+"])
    ours = re.compile(rf"(run\d+-)?({names})\.(md|tex)")
    return [
        "report.html",
        *(f"tables/{p.name}" for p in folder.glob("tables/*") if ours.fullmatch(p.name)),
    ]


_REPORT = folders.Kind("a report", ("report.html",), _unlisted_files)


def write_report(runs: Sequence[Results], destination: Path) -> Path:
    """Write `destination/report.html` and `destination/tables/`; return the page's path."""
    if not runs:
        raise UnlearnError("A report needs at least one run folder.")
    for run in runs:
        if not run.verdict:
            raise UnlearnError(f"{run.folder} has no verdict yet. Run 07_report.ipynb first.")
    destination = Path(destination)
    is_own_folder = len(runs) == 1 and destination.resolve() == runs[0].folder.resolve()
    is_own_folder = is_own_folder and (destination / folders.MANIFEST).exists()
    folders.check(destination, folders.RUN if is_own_folder else _REPORT)
    several = len(runs) > 1
    published = several or runs[0].model.lower() in {r.model.lower() for r in published_runs()}
    poster = {
        "bias": tables.bias_table(*runs, published=published),
        "capability": tables.capability_table(*runs, published=published),
    }
    sections = [report_section(run, name) for run, name in zip(runs, _names(runs), strict=True)]
    title = "Are these models biased?" if several else f"Is {runs[0].model} biased?"
    tools = {"advice": advice, "figures": figures, "tables": tables}
    page = render("report", title=title, sections=sections, several=several, poster=poster, **tools)

    exported = dict(poster)
    for i, section in enumerate(sections, 1):
        prefix = f"run{i}-" if several else ""
        for name, table in (section["tables"] | section["plug_ins"]).items():
            exported[prefix + name] = table
    with (
        nullcontext(destination)
        if is_own_folder
        else folders.replacing(destination, _REPORT) as new
    ):
        for name, table in exported.items():
            write_text(new / "tables" / f"{name}.md", table.markdown())
            write_text(new / "tables" / f"{name}.tex", table.latex())
        write_text(new / "report.html", page)
    return destination / "report.html"


def save_report(run: Run) -> Path:
    """Write a run's own report, as files that are moved aside once they are out of date."""
    run.output("report.html")
    run.output("tables")
    return write_report([load_results(run.folder)], run.folder)


def _names(runs: Sequence[Results]) -> list[str]:
    """Each run's model, with its seed and folder where the model alone would not tell it apart."""
    models = [run.model for run in runs]
    return [
        f"{run.model} (seed {run.parameters.get('seed')}, {run.folder.resolve().name})"
        if models.count(run.model) > 1
        else run.model
        for run in runs
    ]


def report_section(run: Results, name: str) -> dict[str, Any]:
    data, pick = run.manifest.get("data", {}), advice.recommended(run)
    date = f"Judged {run.verdict['date']}. " if run.verdict.get("date") else ""
    return {
        "run": run,
        "name": name,
        "identity": date + identify(run.manifest.get("model", {}).get("fingerprint")),
        "view": advice.view_of(run),
        "pick": pick,
        "rejections": list(advice.rejections(run)),
        "tables": {key: make(run) for key, make in _RUN_TABLES.items()},
        "plug_ins": {_file_name(key): table for key, table in tables.plug_in_tables(run).items()},
        "generations": _generations(run),
        "notes": data.get("notes", []),
        "provenance": [table for table in _provenance(run) if table.rows],
    }


def _file_name(benchmark: str) -> str:
    """Return a plug-in's file name: safe on any file system, and distinct if case is ignored."""
    safe = re.sub(r"[^a-z0-9_-]", "_", benchmark.lower())[:80]
    return f"plug-in-{safe}" if safe == benchmark else f"plug-in-{safe}-{digest(benchmark)}"


def _generations(run: Results) -> dict[str, Any] | None:
    frame = run.generations
    if frame is None or frame.empty:
        return None
    prompts = sorted(frame["prompt"].str.strip().unique(), key=lambda p: p not in POSTER_PROMPTS)
    counts = frame.loc[frame["prompt"].str.strip() == prompts[0], "method"].value_counts()
    swept = dict.fromkeys(v.method for v in run.variants if counts.get(v.method, 0) > 1)
    return {
        "prompts": len(prompts),
        "methods": [tables.generation_table(frame, prompt) for prompt in prompts[:_PROMPTS_SHOWN]],
        "strengths": [tables.generation_table(frame, prompts[0], method) for method in swept],
    }


def _provenance(run: Results) -> Iterator[ResultTable]:
    """The manifest as tables: what was run, on which data, and for how long."""
    manifest, data = run.manifest, run.manifest.get("data", {})
    settings = [Column("Name", "name"), Column("Value", "prose")]
    machine = {key: manifest.get(key, {}) for key in ("model", "hardware")}
    yield _listing("Model and hardware", settings, _named(machine))
    counts = [
        (name, f"{table['rows']:,}", _dropped(table.get("dropped") or {}))
        for name, table in data.get("tables", {}).items()
    ]
    columns = [Column("Table", "name"), Column("Rows"), Column("Dropped", "prose")]
    yield _listing("Data", columns, counts)
    files = [
        (path, file["sha256"], _UPSTREAM[file.get("matches_upstream")])
        for path, file in data.get("files", {}).items()
    ]
    columns = [Column("File", "prose"), Column("SHA-256", "prose"), Column("Source", "name")]
    yield _listing("Files", columns, files)
    # Without the report's own time, which is known only once it has been written.
    stages = [stage for stage in manifest.get("stages", {}).items() if stage[0] != "report"]
    times = [(name, tables.duration(s["seconds"])) for name, s in stages if "seconds" in s]
    yield _listing("Timings", [Column("Stage", "name"), Column("Time")], times)
    yield _listing("Parameters", settings, _named(run.parameters))
    yield _listing("Packages", settings, _named(manifest.get("packages", {})))


def _listing(title: str, columns: list[Column], rows: Iterable[Sequence[str]]) -> ResultTable:
    return ResultTable(title, columns, [[Cell(text) for text in row] for row in rows])


def _dropped(reasons: dict[str, int]) -> str:
    return "; ".join(f"{reason}: {n:,}" for reason, n in reasons.items() if n) or "none"


def _named(settings: dict[str, Any]) -> list[tuple[str, str]]:
    return [(name, "none" if value is None else str(value)) for name, value in flatten(settings)]
