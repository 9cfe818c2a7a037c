"""Running the notebooks through papermill, with live output, in this Python environment."""

import logging
import os
import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from nbutils.errors import UnlearnError
from nbutils.files import file_sha256, read_json, resolve_path, write_json
from nbutils.params import PUBLIC_DECISIONS, Params
from nbutils.presets import bundled
from nbutils.progress import EVENTS_FILE, relayed
from nbutils.runs.checksums import describe_damage
from nbutils.runs.driver import drive, study_steps
from nbutils.runs.lock import HELD_FOR_US, locked
from nbutils.runs.manifest import read_manifest, stale_stages
from nbutils.stages import STAGES, is_switched_on

_KERNEL_OPTIONS = [
    "--HistoryManager.enabled=False",
    "--log-level=CRITICAL",
    # A kernel that is shutting down may close a socket under tornado, which logs a traceback.
    "--IPKernelApp.exec_lines=import logging; logging.getLogger('tornado').setLevel('CRITICAL')",
]


def stages_named(names: Sequence[str]) -> list[str]:
    """The stages that `--only` names, by number or by name, in their proper order."""
    chosen = set()
    for name in names:
        stem = Path(name).stem
        found = {
            key
            for key, stage in STAGES.items()
            if stem in (key, stage.notebook) or stem.zfill(2) == stage.notebook[:2]
        }
        if not found:
            known = ", ".join(stage.notebook for stage in STAGES.values())
            raise UnlearnError(f"--only {name} names no notebook. They are: {known}.")
        chosen |= found
    return [stage for stage in STAGES if stage in chosen]


def run_notebooks(params: Params, only: Sequence[str]) -> None:
    """Run the stages in `only`, or else every stage that is not finished and current."""
    _check_inputs(params)
    print(params.describe(), flush=True)
    for stage in only:
        if not is_switched_on(stage, params):
            print(f"{STAGES[stage].notebook}: not among the methods, skipped", flush=True)
    with locked(params.folder), _own_kernel(params.folder) as events:
        drive(study_steps(params, partial(_run_notebook, params, events, bool(only)), only))


def _run_notebook(params: Params, events: Path, even_if_current: bool, stage: str) -> None:
    source = _source(STAGES[stage].notebook)
    # Notebook 01 always runs: it is what notices a changed model or data file.
    if not even_if_current and stage != "data" and _is_current(stage, source, params):
        print(f"{source.stem}: up to date", flush=True)
        return
    with relayed(events):
        _execute(source, params)
    manifest = read_manifest(params.folder)
    if stage in manifest["stages"]:
        manifest["stages"][stage]["notebook_sha256"] = file_sha256(source)
        write_json(params.folder / "manifest.json", manifest)


def is_up_to_date(stage: str, params: Params) -> bool:
    """Whether the folder holds this stage's results, made with these parameters."""
    manifest = read_manifest(params.folder)
    stale = stale_stages(manifest, params.folder, params)
    return stage in manifest["stages"] and stage not in stale


def _check_inputs(params: Params) -> None:
    for role, path in params.own_data:
        if path and path != PUBLIC_DECISIONS and not resolve_path(path).is_file():
            raise UnlearnError(f"own_data.{role}: there is no file {resolve_path(path)}.")


def _source(name: str) -> Path:
    """The project's own copy of a notebook, if it has one, else the shipped one."""
    own = resolve_path(f"notebooks/{name}.ipynb")
    return own if own.exists() else bundled("notebooks") / f"{name}.ipynb"


def _is_current(stage: str, source: Path, params: Params) -> bool:
    manifest = read_manifest(params.folder)
    stale = stale_stages(manifest, params.folder, params)
    if lost := stale.get(stage):
        print(f"{describe_damage(params.folder, lost)} {STAGES[stage].notebook} makes it again.")
    record = None if stage in stale else manifest["stages"].get(stage)
    return bool(record and record.get("notebook_sha256") == file_sha256(source))


def _execute(source: Path, params: Params) -> None:
    import papermill
    from nbclient.exceptions import DeadKernelError

    # After Ctrl-C, asyncio would print the traceback of the cell whose kernel was stopped.
    for name in ("papermill", "asyncio"):
        logging.getLogger(name).setLevel(logging.CRITICAL)
    finished = params.folder / "notebooks" / source.name
    unfinished = finished.with_suffix(".unfinished.ipynb")
    finished.parent.mkdir(exist_ok=True)
    try:
        papermill.execute_notebook(
            source,
            unfinished,
            parameters=params.model_dump(mode="json"),
            kernel_name="python3",
            start_timeout=600,  # imports from a busy shared disk can outlast the default minute
            cwd=resolve_path("."),
            progress_bar=False,
            request_save_on_cell_execute=False,
            stdout_file=sys.stdout,
            stderr_file=sys.stderr,
            coalesce_streams=True,
        )
    except papermill.PapermillExecutionError as error:
        if error.ename == "UnlearnError":
            raise UnlearnError(error.evalue) from None
        raise UnlearnError(
            f"{source.stem} failed with {error.ename}: {error.evalue}\n"
            f"The traceback is in {unfinished}. The same command carries on from here."
        ) from None
    except DeadKernelError:
        raise UnlearnError(
            f"The kernel of {source.stem} died, most often for lack of memory. "
            "The same command carries on from the last checkpoint."
        ) from None
    _forget_machine_paths(unfinished, finished)


def _forget_machine_paths(unfinished: Path, finished: Path) -> None:
    notebook = read_json(unfinished)
    for key in ("input_path", "output_path"):
        notebook["metadata"]["papermill"].pop(key, None)
    write_json(finished, notebook)
    unfinished.unlink()


@contextmanager
def _own_kernel(folder: Path) -> Iterator[Path]:
    """Make the kernel `python3` mean this interpreter, whatever else is registered by that name.

    Yields the file to which that kernel writes its progress.
    """
    with tempfile.TemporaryDirectory() as temporary:
        events = Path(temporary, "progress.jsonl")
        command = [sys.executable, "-m", "ipykernel_launcher", "-f", "{connection_file}"]
        spec = {
            "argv": [*command, *_KERNEL_OPTIONS],
            "display_name": "Python 3",
            "language": "python",
            "env": {HELD_FOR_US: str(folder), EVENTS_FILE: str(events)},
        }
        write_json(Path(temporary, "kernels", "python3", "kernel.json"), spec)
        earlier = os.environ.get("JUPYTER_PATH")
        os.environ["JUPYTER_PATH"] = temporary
        try:
            yield events
        finally:
            del os.environ["JUPYTER_PATH"]
            if earlier is not None:
                os.environ["JUPYTER_PATH"] = earlier
