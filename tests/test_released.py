"""What was written or stored with a release keeps working. Never edit the files in released/."""

import html
import json
import re
import shutil
from collections import Counter
from pathlib import Path

import pandas as pd
import pytest
import torch
from safetensors.torch import load_file

import surface
from nbutils.cli import main
from nbutils.presets import load_params
from nbutils.runs import Run

FIRST, SECOND = RELEASES = [Path(__file__).parent / "released" / n for n in ("0435dc8", "4e578c2")]

# The one edit that was corrected: the first release tuned this placebo on the true signal.
CORRECTED = "tv-calibrated-placebo"


def frozen(release, name):
    return json.loads((release / f"{name}.json").read_text("utf-8"))


def variants_of(release):
    return pd.read_csv(release / "run/variants.csv")["variant"].tolist()


def every(name):
    """Each entry of this file, in each release."""
    return [
        pytest.param(release, key, then, id=f"{release.name}-{key}")
        for release in RELEASES
        for key, then in frozen(release, name).items()
    ]


each_release = pytest.mark.parametrize("release", RELEASES, ids=lambda release: release.name)


def without_address(text):
    return re.sub(" at 0x[0-9a-f]+", "", str(text))


def assert_takes_the_same_calls(now, then):
    if then and then[-1][1] == "VAR_KEYWORD":  # a new keyword has to stand before that one
        assert now[-1][1] == "VAR_KEYWORD"
        now, then = now[:-1], then[:-1]
    for (name, kind, default), old in zip(now[: len(then)], then, strict=True):
        assert [name if old[0] else None, kind] == old[:2]
        assert old[2] is None or without_address(old[2]) == without_address(default)
    assert all(default or kind.startswith("VAR") for _, kind, default in now[len(then) :])


def assert_holds(now, then):
    """New settings may have joined, but each released one has its value."""
    for name, value in then.items():
        if isinstance(value, dict) and value:
            assert_holds(now[name], value)
        elif (name, value, now[name]) == ("precision", "float32", "auto"):
            # The one default that changed. A stated precision stays as stated, and `auto` is
            # float32 wherever bf16 is slow: test_precision.py holds both.
            continue
        else:
            assert now[name] == value, name


@pytest.fixture
def copy(release, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(release, tmp_path / "release"))
    return Path("run")


@pytest.mark.parametrize(("release", "name", "then"), every("names"))
def test_a_public_name_keeps_its_signature(release, name, then):
    now = surface.describe(name)
    assert now.keys() == then.keys() and now.get("value") == then.get("value")
    assert_takes_the_same_calls(now.get("call", []), then.get("call", []))
    for member, signature in then.get("members", {}).items():
        assert_takes_the_same_calls(now["members"][member], signature)
    for listed in ("attributes", "choices"):
        assert set(then.get(listed, [])) <= set(now.get(listed, []))
    assert_holds(now.get("defaults"), then.get("defaults", {}))


@pytest.mark.parametrize(("release", "name", "then"), every("commands"))
def test_a_command_keeps_its_arguments(release, name, then):
    now = surface.commands()[name]
    assert now["positional"] == then["positional"]
    assert {flag: now["options"][flag] for flag in then["options"]} == then["options"]
    assert not any(required for _, _, required, _ in now["options"].values())


@pytest.mark.parametrize(("release", "name", "then"), every("params"))
def test_a_parameter_file_keeps_its_meaning(release, name, then, monkeypatch):
    monkeypatch.chdir(release)
    assert_holds(load_params(Path("params", name)).model_dump(mode="json"), then)


@each_release
def test_the_stored_run_gives_its_report_without_its_model(copy):
    shutil.rmtree("model")
    assert main(["report", "run", "--output", "again"]) == 0
    stored = sorted(copy.glob("tables/*.md"))
    assert len(stored) == 6
    for path in stored:
        then, now = (figures_in(folder / "tables" / path.name) for folder in (copy, Path("again")))
        assert not then - now and (then or path.stem == "capability"), path.name
    page = html.unescape(Path("again/report.html").read_text("utf-8"))
    assert json.loads((copy / "verdict.json").read_text("utf-8"))["summary"] in page
    assert page.count("<img") >= 3


def figures_in(path):
    """Wording and layout may improve, but every number must still be there."""
    return Counter(re.findall(r"[-+]?\d+\.\d+", path.read_text("utf-8")))


@pytest.mark.parametrize(("release", "variant"), [(r, v) for r in RELEASES for v in variants_of(r)])
def test_the_stored_run_exports_the_same_weights(copy, variant):
    assert main(["export", "run", variant, "out"]) == 0
    changed = {
        key.removeprefix(f"{variant}/"): weight
        for key, weight in load_file("exported.safetensors").items()
        if key.startswith(f"{variant}/")
    }
    assert bool(changed) == (variant != "base")
    expected = load_file("model/model.safetensors") | changed
    torch.testing.assert_close(load_file("out/model.safetensors"), expected, rtol=0, atol=1e-6)


@each_release
def test_a_later_notebook_opens_the_stored_run_as_it_is(copy, release):
    run = Run(load_params("study.yaml"), "report")
    assert [variant.name for variant in run.variants()] == variants_of(release)
    assert len(run.manifest["stages"]) == 7 and not (copy / "superseded").exists()


def run_released_notebooks(release):
    for cells in frozen(release, "notebooks").values():
        namespace = {}
        for cell in cells:
            exec(
                re.sub(r"preset = (None|\"quickstart\")", "preset = 'study.yaml'", cell), namespace
            )


def results(folder):
    rows = pd.read_csv(folder / "results.csv")
    return rows.set_index(["variant", "split", "benchmark", "group", "metric"]).sort_index()


@each_release
def test_the_released_notebooks_carry_on_from_the_stored_edits(copy, release):
    edits = {path: path.read_bytes() for path in copy.glob("edits/*/*")}
    shutil.rmtree(copy / "scores")
    run_released_notebooks(release)
    assert {path: path.read_bytes() for path in edits} == edits
    new = {path.parent.name for path in copy.glob("edits/*/*") if path not in edits}
    assert [name.rpartition("-")[0] for name in new] == ([CORRECTED] if release == FIRST else [])
    then = results(release / "run").drop(f"{CORRECTED}-1", level="variant", errors="ignore")
    then = then.drop(["seegull", "association"], level="benchmark", errors="ignore")  # corrected
    # Also corrected: a distance from 50% cannot move by more than 50 points.
    bounded = then.eval("metric == 'bias_change' and benchmark != 'redditbias'")
    then.loc[bounded, ["ci_low", "ci_high"]] = then[["ci_low", "ci_high"]].clip(-50, 50)
    pd.testing.assert_frame_equal(results(copy).loc[then.index], then, rtol=1e-3, atol=1e-3)


@each_release
def test_the_released_notebooks_train_the_same_edits_from_scratch(copy, release):
    shutil.rmtree(copy)
    run_released_notebooks(release)
    stored = sorted((release / "run").glob("edits/*/*.safetensors"))
    assert len(stored) >= 9
    for path in (path for path in stored if not path.parent.name.startswith(CORRECTED)):
        then, now = load_file(path), load_file(path.relative_to(release))
        # Another processor rounds differently, which can move a vector across PCGU's threshold.
        then, now = (torch.cat([side[key].flatten() for key in then]) for side in (then, now))
        assert (now - then).norm() < 0.05 * then.norm(), path.parent.name


@pytest.mark.parametrize("release", [SECOND])
def test_a_stored_debias_folder_still_reports_and_exports(copy):
    assert main(["report", "debias", "--output", "again"]) == 0
    assert main(["export", "debias", "distil", "mine", "--adapter"]) == 0
    then, now = (load_file(f"{f}/adapter_model.safetensors") for f in ("adapter", "mine"))
    torch.testing.assert_close(now, then, rtol=0, atol=0)
    assert main(["export", "debias", "distil", "adapter", "--adapter", "--force"]) == 0


@pytest.mark.parametrize("release", [SECOND])
@pytest.mark.parametrize("call", frozen(SECOND, "calls"), ids=lambda call: call[0])
def test_a_released_command_runs_again_over_its_stored_folder(copy, release, call):
    folder = Path(call[0])
    edits = {path: path.read_bytes() for path in folder.glob("edits/*/*")}
    if call[0] == "debias":  # its preset has a later recipe, which trains an edit of its own
        assert main(call) == 3
        call = [*call, "--set", "distil.recipe=grids"]
    assert main(call) == (3 if call[0] == "debias" else 0)
    assert {path: path.read_bytes() for path in edits} == edits
    then, now = (results(home / folder).query("benchmark == 'gest'") for home in (release, Path()))
    assert len(then)
    pd.testing.assert_frame_equal(now.loc[then.index], then, rtol=1e-3, atol=1e-3)
