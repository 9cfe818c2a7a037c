"""Helpers for the bias-unlearning notebooks. docs/code.md shows how the package is laid out."""

import os
import sys
from importlib import import_module
from typing import TYPE_CHECKING, Any

from nbutils.released import MovedModules

if TYPE_CHECKING:
    from nbutils.api import audit, compare, run_study
    from nbutils.benchmarks import benchmark
    from nbutils.commands.debias import debias
    from nbutils.methods import method

__version__ = "0.1.0"
__all__ = ["audit", "benchmark", "compare", "debias", "method", "run_study"]

# Gradients are allocated anew at every step. With huge pages, Linux hands them out much faster.
os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
# PyTorch's threads otherwise spin while they wait, which is ruinous when a core is also busy.
os.environ.setdefault("GOMP_SPINCOUNT", "10000")
# oneDNN and PyTorch each keep code for 1,024 shapes of product. Ours seldom repeat, and what is
# kept lies scattered over the heap, where it holds on to gigabytes.
os.environ.setdefault("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "128")
os.environ.setdefault("LRU_CACHE_CAPACITY", "128")
# On a GPU, transformers otherwise downloads code whenever it, PEFT or TRL loads a model.
os.environ.setdefault("USE_HUB_KERNELS", "NO")

sys.meta_path.append(MovedModules())


def __getattr__(name: str) -> Any:
    """Import on first use, so that the command starts quickly."""
    if name not in __all__:
        raise AttributeError(f"module 'nbutils' has no attribute {name!r}")
    home = {"method": "methods", "benchmark": "benchmarks", "debias": "commands.debias"}.get(
        name, "api"
    )
    return getattr(import_module(f"nbutils.{home}"), name)
