"""Record a release in a new folder here: its names, commands, presets, notebooks and results.

Run it with the release installed: `python tests/released/freeze.py CHECKOUT FOLDER`.
"""

import json
import os
import re
import shutil
import sys
import tempfile
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))

import peft
import torch
from safetensors.torch import load_file, save_file

import nbutils
import surface
import tiny
from nbutils.cli import main
from nbutils.presets import load_params
from nbutils.report.results import load_results

STUDY = """\
preset: params/smoke.yaml
model: model
output_dir: run
methods: [pcgu, tv-14k, tv-2k, dpo, tv-contrastive, tv-calibrated, distil]
placebo: [tv-2k, distil]
compute: {device: cpu, precision: float32}
pcgu: {k: [20]}
task_vectors: {biased_model: biased, learning_rate: 0.01}
task_vectors.lambdas: [1]
evaluation.benchmarks:
  [gest, occupations, redditbias_traits, seegull, redditbias, stereoset, wikitext, everyday, piqa]
"""
ON_THE_CPU = ["data=starter", "compute.device=cpu", "compute.precision=float32"]
SMALL_DEBIAS = [
    *("distil.steps=2", "distil.strengths=0.5,1", "evaluation.benchmarks=gest,seegull,wikitext"),
    *("evaluation.wikitext_tokens=200", "generation.prompts=0", "generation.max_new_tokens=4"),
]


def write(path: Path, value: object) -> None:
    path.write_text(json.dumps(value, indent=1, ensure_ascii=False) + "\n", encoding="utf-8")


def freeze_interfaces(checkout: Path) -> None:
    manual = (checkout / "docs/code.md").read_text("utf-8").partition("## Public names")[2]
    rows = re.findall(r"(?m)^\| `([\w.]+)` \| (.*) \|$", manual.partition("\n## ")[0])
    names = [f"{module}.{name}" for module, some in rows for name in re.findall(r"`(\w+)`", some)]
    names += [*nbutils.__all__, "commands.debias.Debiased"]
    write(Path("names.json"), {name: surface.describe(name) for name in names})
    write(Path("commands.json"), surface.commands())
    shutil.copytree(checkout / "params", "params")
    presets = sorted(Path("params").iterdir())
    write(Path("params.json"), {p.name: load_params(p).model_dump(mode="json") for p in presets})
    notebooks = {}
    for path in sorted(checkout.glob("notebooks/*.ipynb")):
        cells = json.loads(path.read_text("utf-8"))["cells"]
        notebooks[path.stem] = ["".join(c["source"]) for c in cells if c["cell_type"] == "code"]
    write(Path("notebooks.json"), notebooks)


def freeze_run() -> None:
    tiny.save(Path("model"), "llama")
    adapted = peft.get_peft_model(tiny.network("llama"), peft.LoraConfig(init_lora_weights=False))
    adapted.peft_config["default"].base_model_name_or_path = "model"
    adapted.save_pretrained("biased", save_embedding_layers=False)
    Path("biased/README.md").unlink()
    Path("study.yaml").write_text(STUDY)
    assert main(["run", "study.yaml"]) == 0
    shutil.rmtree("run/notebooks")
    Path("run/.lock").unlink(missing_ok=True)
    base, changed = load_file("model/model.safetensors"), {}
    for variant in load_results(Path("run")).variants[1:]:
        with tempfile.TemporaryDirectory() as folder:
            assert main(["export", "run", variant.name, folder]) == 0
            for name, weight in load_file(f"{folder}/model.safetensors").items():
                if not torch.equal(weight, base[name]):
                    changed[f"{variant.name}/{name}"] = weight
    save_file(changed, "exported.safetensors")


def freeze_commands() -> None:
    """The folders that the other commands leave, and the calls that made them."""
    calls = [
        ["audit", "model", "--out", "audit", "--limit", "12"],
        ["compare", "model", "biased", "--out", "compare", "--benchmarks", "gest", "--limit", "3"],
        ["debias", "model", "debiased", "--work-dir", "debias"],
    ]
    for call in calls:
        for setting in ON_THE_CPU + (SMALL_DEBIAS if call[0] == "debias" else []):
            call += ["--set", setting]
        assert main(call) in (0, 3)  # a random model has no bias for `debias` to confirm a fall of
    assert main(["export", "debias", "distil", "adapter", "--adapter"]) == 0
    config = json.loads(Path("adapter/adapter_config.json").read_text("utf-8"))
    write(Path("adapter/adapter_config.json"), config | {"base_model_name_or_path": "model"})
    write(Path("calls.json"), calls)
    for lock in Path().rglob(".lock"):
        lock.unlink()


if __name__ == "__main__":
    checkout, folder = (Path(argument).resolve() for argument in sys.argv[1:])
    folder.mkdir()
    os.chdir(folder)
    freeze_interfaces(checkout)
    freeze_run()
    freeze_commands()
