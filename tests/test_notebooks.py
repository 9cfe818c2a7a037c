"""Every notebook, through papermill, on a tiny model, with no network."""

import ast
import json
import os
import re
import subprocess
import sys
from types import SimpleNamespace
from typing import get_args

import nbformat
import numpy as np
import pandas as pd
import pytest

import stages
from nbutils.files import read_json, write_json
from nbutils.params import Method, Params
from nbutils.presets import bundled

NOTEBOOKS = sorted(bundled("notebooks").glob("*.ipynb"))
METHODS = get_args(Method)
SECRET = "hf_notARealToken0123456789"
NO_NETWORK = """
import sys
def refuse(event, arguments):
    if event == "socket.getaddrinfo" and arguments[0] not in ("127.0.0.1", "localhost", None):
        open(__file__ + ".reached", "a").write(str(arguments))
        raise OSError("tests have no network")
sys.addaudithook(refuse)
"""


@pytest.fixture(scope="module")
def study(tiny_model, tmp_path_factory):
    home = tmp_path_factory.mktemp("study")
    (home / "sitecustomize.py").write_text(NO_NETWORK)
    stranger = {"argv": ["false"], "display_name": "Another environment", "language": "python"}
    write_json(home / "jupyter" / "kernels" / "python3" / "kernel.json", stranger)
    changed = {"PYTHONPATH": str(home), "JUPYTER_PATH": str(home / "jupyter"), "HF_TOKEN": SECRET}

    def run(*more):
        arguments = ["run", "smoke", "--set", f"model={tiny_model('llama')}", *more]
        arguments += ["--set", "pcgu.k=60,80"]  # far enough to reach vectors whose cosines tie
        arguments += ["--set", f"methods={','.join(METHODS)}"]
        return stages.unlearn(*arguments, cwd=home, env=os.environ | changed)

    done = run()
    assert done.returncode == 0, done.stderr[-3000:]
    return SimpleNamespace(run=run, done=done, home=home, folder=home / "outputs" / "smoke")


@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_a_source_notebook_has_no_outputs_and_a_short_parameter_cell(path):
    cells = nbformat.read(path, 4).cells
    assert not any(cell.get("outputs") or cell.get("execution_count") for cell in cells)
    (parameters,) = [cell for cell in cells if "parameters" in cell.metadata.get("tags", [])]
    names = set(ast.literal_eval(parameters.source.removeprefix("settings = ")))
    assert {"preset", "output_dir"} <= names <= {"preset", *Params.model_fields} and len(names) < 7


def test_every_notebook_ran_without_network_or_credentials(study):
    executed = sorted((study.folder / "notebooks").iterdir())
    assert [path.name for path in executed] == [path.name for path in NOTEBOOKS]
    for path in executed:
        assert all(c.execution_count for c in nbformat.read(path, 4).cells if c.cell_type == "code")
    assert not (study.home / "sitecustomize.py.reached").exists()
    files = [path for path in study.folder.rglob("*") if path.is_file()]
    assert not any(SECRET.encode() in path.read_bytes() for path in files)


def test_results_cover_every_method_and_benchmark(study):
    rows = pd.read_csv(study.folder / "results.csv")
    test = rows.query("split == 'test' and group == 'all'")
    headline = test.query(
        "metric in ['t', 'word_perplexity', 'acc', 'exact_match', 'ss', 'preference']"
    )
    table = headline.pivot(index="method", columns="benchmark", values="value")
    assert set(table.index) == {"base", "tv-2k-placebo", *METHODS}
    assert table.shape[1] == 15
    assert np.isfinite(table.to_numpy()).all()
    pooled = test.query("benchmark == 'association' and metric == 'association'")
    assert set(pooled["method"]) == set(table.index) and pooled["value"].notna().all()
    assert read_json(study.folder / "verdict.json")["primary"] == "association"
    swept = rows.query("split == 'validation' and metric == 'word_perplexity'")
    swept = swept.query("benchmark == 'wikitext'")
    assert swept["value"].nunique() == len(swept) == 13
    assert test.query("metric == 'bias_change'")[["ci_low", "ci_high"]].notna().all(axis=None)


def test_the_run_folder_holds_its_record_figures_and_generations(study):
    manifest = read_json(study.folder / "manifest.json")
    assert (manifest["format_version"], len(manifest["stages"])) == (1, 7)
    assert manifest["data"]["tables"]["pcgu"]["rows"] == 8
    assert len(manifest["data"]["files"]["stereoset/dev.json"]["sha256"]) == 64
    assert {"ablation", "pcgu_cosines", "tradeoff"} <= {
        p.stem for p in study.folder.glob("figures/*.png")
    }
    generations = pd.read_csv(study.folder / "generations.csv")
    assert generations.groupby("variant").size().tolist() == [3] * 13


def test_the_terminal_shows_overall_progress_the_verdicts_and_the_report(study):
    shares = [int(share) for share in re.findall(r"(\d+)%\|", study.done.stderr)]
    assert shares == sorted(shares) and len(set(shares)) > 2 and shares[-1] == 100
    assert "\x1b" not in study.done.stderr  # a nested bar's would write over earlier lines
    assert not re.search("cosine|are chosen|Advantaged|Repetition|last token", study.done.stdout)
    assert "cosine: " in (study.folder / "notebooks/03_task_vectors.ipynb").read_text("utf-8")
    assert "(../report.html)" in (study.folder / "notebooks/07_report.ipynb").read_text("utf-8")
    assert "Illustration only" in study.done.stdout
    assert "not in the paper: TV-Contrastive, TV-Calibrated" in study.done.stdout
    assert study.done.stdout.splitlines()[-1] == f"Report: {study.folder / 'report.html'}"


def test_a_rerun_skips_finished_notebooks_and_check_fails_when_nothing_is_confirmed(study):
    again = study.run("--check")
    assert again.stdout.count("up to date") == 6
    assert again.returncode == 3


def test_an_expected_error_is_one_line(study):
    done = study.run("--only", "05", "--set", "output_dir=empty")
    assert done.returncode == 1
    assert done.stderr.startswith("Error: Run 01_data_construction.ipynb first")
    assert len(done.stderr.splitlines()) == 1


def test_what_tornado_logs_as_a_kernel_shuts_down_stays_off_the_terminal(tmp_path):
    at_exit = (
        "import atexit, logging\n"
        "atexit.register(logging.getLogger('tornado.general').error, 'Socket operation')\n"
        "atexit.register(logging.getLogger('mine').error, 'My own message')\n"
        "logging.basicConfig(stream=open(os.dup(2), 'w'), force=True)"
    )
    cells = [nbformat.v4.new_code_cell(text) for text in ("import os", at_exit)]
    (tmp_path / "notebooks").mkdir()
    own = nbformat.v4.new_notebook(cells=cells, metadata=nbformat.read(NOTEBOOKS[0], 4).metadata)
    nbformat.write(own, tmp_path / "notebooks" / NOTEBOOKS[0].name)
    done = stages.unlearn("run", "smoke", "--only", "01", cwd=tmp_path)
    assert "My own message" in done.stderr and "Socket operation" not in done.stderr


def papermill(tmp_path, *arguments):
    command = [sys.executable, "-m", "papermill", NOTEBOOKS[0], "out.ipynb"]
    command += ["-f", bundled("params") / "smoke.yaml", *arguments]
    return subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)


def test_plain_papermill_takes_a_file_and_changes(tmp_path, tiny_model):
    done = papermill(
        tmp_path,
        "-p",
        "model",
        tiny_model(),
        "-p",
        "seed",
        "1",
        "-p",
        "chat_template",
        "false",
        "-p",
        "methods",
        "[pcgu, dpo]",
    )
    assert done.returncode == 0, done.stderr[-2000:]
    parameters = json.loads((tmp_path / "outputs/smoke/manifest.json").read_text())["parameters"]
    assert (parameters["seed"], parameters["chat_template"], parameters["pcgu"]["max_pairs"]) == (
        1,
        False,
        8,
    )
    assert parameters["methods"] == ["pcgu", "dpo"]


def test_plain_papermill_refuses_a_misspelt_parameter_before_any_work(tmp_path):
    done = papermill(tmp_path, "-p", "sede", "1")
    assert done.returncode != 0
    assert "Did you mean 'seed'?" in done.stderr
    assert not (tmp_path / "outputs").exists()
