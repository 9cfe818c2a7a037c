import time

import pytest

from nbutils import notebook
from nbutils.errors import UnlearnError
from nbutils.files import resolve_path
from nbutils.presets import bundled, load_params
from nbutils.runs.checks import check_study

PRESETS = sorted(path.stem for path in bundled("params").glob("*.yaml"))


@pytest.mark.parametrize("preset", [name for name in PRESETS if name != "paper"])
def test_every_preset_is_valid_and_has_its_own_folder(preset):
    assert load_params(preset).output_dir == f"outputs/{preset}"


def test_a_published_preset_has_the_authors_settings():
    params = load_params("llama-2-7b")
    assert params.pcgu.learning_rate == pytest.approx(2e-4 * 512 / 16)
    assert params.pcgu.k == [20, 25, 30, 35, 40]
    assert params.evaluation.fixed_strengths == {"pcgu": 30, "tv-14k": 0.6, "tv-2k": 0.6}
    assert params.pcgu.max_pairs is params.evaluation.task_rows is None


def test_text_from_a_command_line_is_converted():
    changes = {"chat_template": "false", "pcgu": "{k: [30, 20]}", "dpo.learning_rate": "1e-5"}
    params = load_params(
        "smoke", changes | {"task_vectors.lambdas": "[0.5, 2]", "methods": "dpo,pcgu"}
    )
    assert params.chat_template is False
    assert (params.pcgu.k, params.task_vectors.lambdas) == ([20, 30], [0.5, 2])
    assert (params.dpo.learning_rate, params.methods) == (1e-5, ["dpo", "pcgu"])
    assert params.pcgu.max_pairs == 8  # a block adds to the preset's, and does not replace it


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"sede": 1}, "Did you mean 'seed'"),
        (
            {"pcgu.learningrate": 1},
            "pcgu: 'learningrate' is not known. Did you mean 'learning_rate'",
        ),
        ({"pcgu.k": 0.2}, "in percent.*write 20"),
        ({"pcgu.k": []}, "pcgu.k"),
        ({"pcgu.k": 101}, "less than or equal to 100"),
        ({"dpo.learning_rate": "nan"}, "finite"),
        ({"dpo.steps": True}, "not a switch"),
        ({"data": "pubic"}, "'starter' or 'public'"),
        ({"evaluation.fixed_strengths.pcgu": 33}, "not in its sweep"),
        ({"evaluation.benchmarks": "piqa"}, "needs wikitext"),
        ({"methods": "pgcu"}, "Did you mean 'pcgu'.*`plugins`"),
        ({"num_processes": 3, "launch.nodes": 2}, "multiple of"),
    ],
)
def test_bad_parameters_name_their_cause(changes, message):
    with pytest.raises(UnlearnError, match=message):
        check_study(load_params("smoke", changes))


@pytest.mark.parametrize(
    "changes",
    [
        {"model": "https://me:s3cret@host/m"},
        {"launch.prefix": "env,HF_TOKEN=s3cret"},
        {"token": "s3cret"},
    ],
)
def test_credentials_are_refused_and_not_repeated(changes):
    with pytest.raises(UnlearnError) as refusal:
        check_study(load_params("smoke", changes))
    assert "s3cret" not in str(refusal.value)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_a_parameter_file_as_windows_saves_it(tmp_path, encoding):
    text = "preset: smoke\r\n\r\noutput_dir: café\r\ndpo:\r\n  learning_rate:\xa01e-5\r\n"
    (tmp_path / "mine.yaml").write_bytes(text.encode(encoding))
    expected = load_params("smoke", {"output_dir": "café", "dpo.learning_rate": 1e-5})
    assert load_params(tmp_path / "mine.yaml") == expected


BOMB = "a0: &a0 [x, x]\n" + "".join(f"a{i}: &a{i} [*a{i - 1}, *a{i - 1}]\n" for i in range(1, 60))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("seed: 1\nmodel: a\nseed: 2", "line 3: 'seed' is given twice"),
        ("pcgu:\n\tk: 20", "line 2: not valid YAML"),
        ("", "should hold lines"),
        ("preset: mine.yaml", "names itself"),
        ("preset: quikstart", "Did you mean 'quickstart'"),
        ("seed: !!python/object/apply:os.getpid []", "not valid YAML"),
        ("a: &a [*a]", "expands to more than"),
        (BOMB, "expands to more than"),
        ("a: " + "[" * 50_000, "nested more than"),
        ("#" * 2_000_000, "too large"),
    ],
    ids=lambda value: value[:12],
)
def test_a_bad_parameter_file_is_refused_quickly(tmp_path, text, message):
    (tmp_path / "mine.yaml").write_text(text)
    started = time.process_time()
    with pytest.raises(UnlearnError, match=message):
        load_params(tmp_path / "mine.yaml")
    assert time.process_time() - started < 3


def test_a_relative_path_means_the_same_from_the_notebooks_folder(tmp_path, monkeypatch):
    (tmp_path / "notebooks").mkdir()
    (tmp_path / "notebooks" / "01_data_construction.ipynb").touch()
    for start in (tmp_path, tmp_path / "notebooks"):
        monkeypatch.chdir(start)
        assert resolve_path("outputs/a") == tmp_path / "outputs" / "a"


def test_a_notebook_defaults_to_the_quickstart_and_its_cell_can_be_run_again(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("JPY_SESSION_NAME", "01.ipynb")
    namespace = {"earlier": 1}
    notebook.watch_parameters(namespace)
    namespace |= {"preset": None, "model": None, "seed": 3, "_i1": "history"}
    assert notebook.open_run("data", namespace).params == load_params("quickstart", {"seed": 3})
    assert notebook.open_run("data", namespace | {"later": 2}).params.seed == 3
