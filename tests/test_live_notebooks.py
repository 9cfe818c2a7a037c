"""The notebooks as people use them: in a live kernel, with cells changed and run again."""

import os
import random
import re
import sys
from pathlib import Path

import nbformat
import pytest
from jupyter_client import KernelManager

from nbutils.files import read_json
from nbutils.presets import bundled, load_params

pytestmark = pytest.mark.cpu
NOTEBOOKS = sorted(bundled("notebooks").glob("*.ipynb"))
STUDY = """
preset: smoke
model: {model}
methods: [pcgu, tv-2k, dpo]
placebo: []
pcgu: {{k: [40], objective: answer, direction: raise_disadvantaged}}
task_vectors: {{lambdas: [1]}}
compute: {{device: cpu, precision: float32}}
evaluation: {{benchmarks: [redditbias, wikitext, writing], writing_replies: 1}}
"""


class CellError(Exception):
    pass


class Lab:
    """One kernel, emptied between notebooks, since a new one would import PyTorch again."""

    def __init__(self, client, home):
        self.client, self.home, self.errors = client, home, []

    def run(self, code):
        """What the cell shows, but for printed lines, which say how long it took."""
        shown = []

        def note(message):
            if data := message["content"].get("data"):
                shown.append(data)
            if message["content"].get("name") == "stderr":
                self.errors.append(message["content"]["text"])

        reply = self.client.execute_interactive(code, output_hook=note, allow_stdin=False)
        if reply["content"]["status"] != "ok":
            raise CellError("\n".join(reply["content"]["traceback"]))
        return shown

    def open(self, number, more="", preset="study.yaml"):
        """The notebook's code cells, with `more` entries in its settings."""
        self.run("%reset -f")
        cells = [c.source for c in nbformat.read(NOTEBOOKS[number - 1], 4).cells if "outputs" in c]
        cells[1] = cells[1].replace('"quickstart"', repr(preset))[:-1] + more + "}"
        return cells

    def run_all(self, cells):
        return [self.run(cell) for cell in cells]

    def value(self, expression):
        return self.run(expression)[0]["text/plain"]


@pytest.fixture(scope="module")
def lab(tiny_model, tmp_path_factory):
    home = tmp_path_factory.mktemp("lab")
    (home / "study.yaml").write_text(STUDY.format(model=tiny_model()))
    manager = KernelManager()
    manager.kernel_spec.argv = [sys.executable, "-m", "ipykernel", "-f", "{connection_file}"]
    manager.start_kernel(cwd=home, env=os.environ | {"JPY_SESSION_NAME": "test"})
    client = manager.client()
    client.start_channels()
    try:
        client.wait_for_ready(600)
        yield Lab(client, home)
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)


def contents(folder):
    files = (path for path in folder.rglob("*") if path.is_file() and path.name != ".lock")
    return {str(path.relative_to(folder)): path.read_bytes() for path in files}


@pytest.fixture(scope="module")
def finished(lab):
    for number in range(1, 8):
        lab.run_all(lab.open(number))
    return lab.home / "outputs/smoke"


@pytest.mark.parametrize("number", range(1, 8))
def test_cells_run_again_in_any_order_show_the_same_and_change_no_file(lab, finished, number):
    before, cells = contents(finished), lab.open(number)
    first, chance = lab.run_all(cells), random.Random(number)
    opening, finishing = 2, next(i for i, cell in enumerate(cells) if "run.finish(" in cell)
    again = [opening, finishing, *chance.sample(range(len(cells)), len(cells))]
    for index in again + chance.choices(range(len(cells)), k=len(cells) // 2):
        assert lab.run(cells[index]) == first[index], cells[index]
    after = contents(finished)
    assert [name for name in before | after if before.get(name) != after.get(name)] == []
    assert "report.html" in after and not (finished / "superseded").exists()
    assert not lab.errors  # which JupyterLab shows on red


@pytest.mark.parametrize(
    ("entry", "advice"),
    [
        ("'sede': 1", "Did you mean 'seed'"),
        ("'outputdir': 'x'", "Did you mean 'output_dir'"),
        ("'presett': 'smoke'", "Did you mean 'preset'"),
        ("'k': [10, 20]", "belongs in the block `pcgu`"),
    ],
)
def test_a_misspelt_setting_is_refused_until_it_is_mended(lab, entry, advice):
    _, bad, opening = lab.open(1, entry)[:3]
    lab.run_all((good := lab.open(1))[:3])
    for cells in ([bad, opening], [opening]):
        with pytest.raises(CellError, match=advice):
            lab.run_all(cells)
    lab.run_all(good[1:3])


def test_a_students_variables_are_no_settings(lab):
    cells = lab.open(1)[:3]
    lab.run_all([*cells, "for seed in range(3): data = [seed]", cells[2]])
    assert lab.value("params.seed, params.data") == "(0, 'starter')"


def test_a_sweep_does_not_go_on_with_settings_that_have_changed(lab, finished):
    changed, cells = lab.open(2, "'pcgu.k': [30]")[1], lab.open(2)
    lab.run_all([*cells[:3], changed])
    with pytest.raises(CellError, match="settings have changed"):
        lab.run(next(cell for cell in cells if "run.train(" in cell))


def test_setting_only_the_model_keeps_the_other_settings(lab):
    expected = str(load_params("quickstart").pcgu.max_pairs)
    lab.run_all(lab.open(1, "'model': 'other'", "quickstart")[:3])
    assert lab.value("params.pcgu.max_pairs") == expected
    imports, cell, opening = lab.open(1, preset="quickstart")[:3]
    lab.run_all([imports, cell, "# Parameters\nmodel = 'other'", opening, opening])
    assert lab.value("params.pcgu.max_pairs") == expected
    assert lab.value("params.folder.name") == "'other'"
    lab.run_all(["# Parameters\nmodel = 'other'\nseed = 2", opening])  # as a whole file does
    assert lab.value("params.pcgu.max_pairs") == str(load_params(None).pcgu.max_pairs)


@pytest.mark.parametrize("release", ["0435dc8", "4e578c2"])
def test_a_copy_of_a_released_notebook_takes_papermills_parameters(lab, release):
    stored = read_json(Path(__file__).parent / "released" / release / "notebooks.json")
    cells = stored["01_data_construction"]
    opening = next(i for i, cell in enumerate(cells) if "open_run(" in cell)
    injected = "# Parameters\npreset = 'study.yaml'\noutput_dir = 'copy'\nseed = 4"
    lab.run_all(["%reset -f", *cells[:opening], injected, cells[opening]])
    assert lab.value("run.params.seed, run.params.pcgu.k") == "(4, [40.0])"
    with pytest.raises(CellError, match="Did you mean 'seed'"):
        lab.run_all([*cells[:opening], "# Parameters\nsede = 4", cells[opening]])


def test_later_notebooks_take_over_what_earlier_ones_set(lab):
    there = "'output_dir': 'mine', "
    lab.run_all(lab.open(1, there + "'seed': 3, 'methods': ['pcgu'], 'pcgu.max_pairs': 4"))
    lab.run_all(lab.open(2, there + "'pcgu': {'learning_rate': 0.5e-3}"))
    shown = lab.run_all(lab.open(5, there))
    assert "pcgu.learning_rate = 0.0005  (from an earlier notebook)" in shown[2][0]["text/plain"]
    stored = read_json(lab.home / "mine/manifest.json")["parameters"]
    assert (stored["seed"], stored["pcgu"]["max_pairs"]) == (3, 4)
    assert stored["pcgu"]["learning_rate"] == 0.0005

    lab.run_all(lab.open(2, there)[:3])
    assert lab.value("params.pcgu.learning_rate") == "0.003"
    assert (lab.home / "mine/results.csv").exists()


@pytest.mark.parametrize(
    "path", [*NOTEBOOKS, bundled("solutions") / "README.md"], ids=lambda p: p.name
)
def test_every_link_leads_to_a_file_that_init_copies(path):
    for link in re.findall(r"\]\((?!attachment:|https:|#)([^)#]+)", path.read_text("utf-8")):
        target = (path.parent / link).resolve()
        assert target.exists() and target.parent.name in ("notebooks", "params", "solutions"), link
