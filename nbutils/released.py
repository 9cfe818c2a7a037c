"""Import paths of earlier releases, which keep working. Nothing in the package uses them."""

import sys
from importlib import import_module
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

_MOVED = {
    "debiasing": "commands.debias",
    "edits": "model.edits",
    "memory": "model.memory",
    "models": "model.loading",
    "preflight": "model.preflight",
    "scoring": "model.scoring",
    "tokens": "model.tokens",
    "variants": "model.variants",
    "data.bbq": "benchmarks.bbq",
    "data.bold": "data.corpora",
    "data.civil_comments": "data.corpora",
    "data.construction": "runs.construction",
    "data.crows_pairs": "benchmarks.crows_pairs",
    "data.redditbias": "benchmarks.redditbias",
    "data.stereoset": "benchmarks.stereoset",
    "data.tasks": "benchmarks.tasks",
    "evaluation.audit": "report.audit",
    "evaluation.generation": "runs.generation",
    "evaluation.study": "runs.study",
    "methods.calibrated": "methods.extensions.calibrated",
    "methods.contrastive": "methods.extensions.contrastive",
}


class MovedModules:
    """Makes importing a module by its old name give the module itself."""

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        package, _, old = name.partition(".")
        return ModuleSpec(name, self) if package == "nbutils" and old in _MOVED else None  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        new = _MOVED[module.__name__.removeprefix("nbutils.")]
        sys.modules[module.__name__] = import_module(f"nbutils.{new}")
