"""Training functions of the first release, which keep working. Today's is `run.train`."""

from typing import Any

from nbutils.methods.training import Job
from nbutils.model.variants import Edit, Variant


def train_pcgu(run: Any, method: str, k: float) -> Variant:
    return Variant(method, k, run.edit("pcgu", Job(run.params, method, strength=k)))


def train_dpo(run: Any, method: str) -> Variant:
    return Variant(method, None, run.edit("dpo", Job(run.params, method)))


def train_task_vector(run: Any, method: str) -> Edit:
    return run.edit("tv-2k", Job(run.params, method))


def import_task_vector(run: Any, biased_model: str) -> Edit:
    settings = run.params.task_vectors.model_copy(update={"biased_model": biased_model})
    params = run.params.model_copy(update={"task_vectors": settings})
    return run.edit("tv-own", Job(params, "tv-own"))


def train_contrastive(run: Any) -> list[Variant]:
    return run.train("tv-contrastive")


def train_calibrated(run: Any) -> list[Variant]:
    return run.train("tv-calibrated")
