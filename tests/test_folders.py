"""The one rule for folders: a command replaces only what its own kind of command wrote."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import nbutils
from nbutils import folders
from nbutils.cli import main
from nbutils.commands.export import EXPORT
from nbutils.errors import UnlearnError

STORED = Path(__file__).parent / "released" / "4e578c2"
QUICK = "--set data=starter --limit 4 --benchmarks"
COMMANDS = {
    "audit": f"audit model {QUICK} gest --out",
    "compare": f"compare model biased {QUICK} gest --out",
    "report": "report run --output",
    "export": "export run dpo",
    "run": "run study.yaml --only 01 --set output_dir=",
    "debias": "debias model elsewhere --set data=starter --work-dir",
}


@pytest.fixture(autouse=True)
def in_a_copy(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(STORED, tmp_path / "home"))


def unlearn(command, folder):
    return main(f"{COMMANDS[command]} {folder}".replace("= ", "=").split())


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in Path(folder).rglob("*")}


@pytest.fixture
def no_work(monkeypatch):
    monkeypatch.setattr("nbutils.model.loading.read_network", lambda *_: pytest.fail("work began"))


@pytest.mark.parametrize("command", COMMANDS)
def test_a_users_own_files_stop_a_command_before_any_work(command, no_work, capsys):
    Path("mine").mkdir()
    for name in "report.html", "results.csv", "verdict.json":
        Path("mine", name).write_text("my own")
    before = contents("mine")
    assert unlearn(command, "mine") == 1
    assert contents("mine") == before and "mine" in capsys.readouterr().err


@pytest.mark.parametrize("command", COMMANDS)
def test_a_folder_that_cannot_be_made_stops_a_command_before_any_work(command, no_work, capsys):
    assert unlearn(command, "study.yaml/inside") == 1
    assert "study.yaml is a file" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("command", "folder"),
    [
        *(("audit", folder) for folder in ("adapter", "run", "debias")),
        *(("report", folder) for folder in ("adapter", "audit", "debias")),
        *(("debias", folder) for folder in ("adapter", "audit")),
        ("export", "audit"),
    ],
)
def test_another_kind_of_commands_folder_is_refused(command, folder, no_work):
    before = contents(folder)
    assert unlearn(command, folder) == 1
    assert contents(folder) == before


def test_an_audit_replaces_all_of_an_earlier_one_and_nothing_else():
    for name in "compare/notes.txt", "compare/scores/mine.csv":
        Path(name).write_text("my own")
    for benchmark in "gest", "occupations":  # over a released comparison, then over today's audit
        nbutils.audit("model", benchmarks=benchmark, data="starter", limit=4).save("compare")
        scores = {path.stem for path in Path("compare/scores").iterdir()}
        assert scores == {benchmark, "facts", "mine"}
    assert Path("compare/notes.txt").exists() and not Path("compare/verdict.json").exists()
    Path("compare/results.csv").write_text("now my own")
    assert unlearn("audit", "compare") == 1
    assert Path("compare/results.csv").read_text() == "now my own"


def test_a_file_put_into_a_run_folder_is_moved_aside_and_not_replaced():
    from nbutils.presets import load_params
    from nbutils.runs import Run

    Path("run/notes.csv").write_text("my own")
    Run(load_params("study.yaml"), "report").output("notes.csv").write_text("the run's")
    assert [path.read_text() for path in Path("run").glob("superseded/*/notes.csv")] == ["my own"]


def test_of_two_exports_to_one_folder_the_second_is_refused(capsys):
    with folders.replacing(Path("out").resolve(), EXPORT) as new:
        (new / "model.safetensors").write_text("the first")
        assert unlearn("export", "out") == 1
        assert "Another command is writing" in capsys.readouterr().err
    assert Path("out/model.safetensors").read_text() == "the first"
    with pytest.raises(UnlearnError, match="Add --force"), folders.replacing(Path("out"), EXPORT):
        pass


KILLED = """
import os, pathlib, sys
from nbutils import folders
rename, left = pathlib.Path.replace, int(sys.argv[1])
def replace(path, target):
    global left
    left -= not path.name.endswith(".partial")
    return rename(path, target) if left >= 0 else os._exit(9)
pathlib.Path.replace = replace
kind = folders.Kind("an export", (), is_precious=True)
with folders.replacing(pathlib.Path(sys.argv[2]).resolve(), kind, force=True) as new:
    for name in "README.md", "model.safetensors":
        (new / name).write_text("half")
"""


@pytest.mark.parametrize("renames", [0, 1, 2, 5])
def test_after_a_kill_among_the_renames_nothing_is_lost_and_a_rerun_finishes(renames):
    before = contents("adapter")
    for folder, made in ("adapter", renames), ("out", min(renames, 2)):
        assert subprocess.run([sys.executable, "-c", KILLED, str(made), folder]).returncode == 9
    folders.check(Path("adapter"), EXPORT, force=True)
    assert contents("adapter") == before
    assert unlearn("export", "out") == 0
    assert Path("out/model.safetensors").stat().st_size > 1000
