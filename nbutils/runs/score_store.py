"""Scores are made once. Each file is named by a key of everything that decides it.

A run keeps its scores in its own folder. Those of an unedited model on a built-in benchmark also
go to the user's cache, where an audit, a comparison and any other run can find them.
"""

from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext, suppress
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pandas as pd

from nbutils.benchmarks import Benchmark
from nbutils.files import atomic, cache_dir, digest, file_sha256
from nbutils.model.variants import Variant
from nbutils.params import Params
from nbutils.runs.checksums import damaged
from nbutils.runs.folder import StageFolder
from nbutils.runs.keys import base_model, how_it_computes
from nbutils.runs.lock import locked

if TYPE_CHECKING:
    from nbutils.model.loading import LanguageModel


@dataclass(frozen=True)
class Measurement:
    inputs: list[Any]  # what it depends on, besides the model
    make: Callable[["LanguageModel"], pd.DataFrame]
    shared_as: str = ""  # its name in the user's cache, if it may go there

    @classmethod
    def of(
        cls,
        benchmark: Benchmark,
        params: Params,
        table_digests: Sequence[str],
        make: Callable[["LanguageModel"], pd.DataFrame],
    ) -> "Measurement":
        # A plug-in may read files of its own, of which no key knows.
        name = f"{benchmark.name}-{params.evaluation.seed}" if benchmark.built_in else ""
        return cls([*table_digests, *benchmark.key(params)], make, name)

    def cached_or_made(self, model: list[Any], lm: Callable[[], "LanguageModel"]) -> pd.DataFrame:
        """Return an unedited model's scores. `model` is its key, and `lm` loads it if need be."""
        if not (self.shared_as and model):
            return self.make(lm())
        key = digest([model, self.inputs])
        path = cache_dir() / "scores" / f"{self.shared_as}-{key}.parquet"
        with suppress(OSError, ValueError):  # absent or damaged
            return pd.read_parquet(path)
        scores = self.make(lm())
        with suppress(OSError):  # the cache only saves time
            _write(scores, path)
        return scores


class ScoreStore:
    """A run's scores. It loads the model, and applies an edit, only if something is missing."""

    def __init__(self, run: StageFolder) -> None:
        from nbutils.model import precision, rounding

        source = base_model(run)
        self._may_round = rounding.is_faster(precision.suited_to(run.params.compute, source))
        self.run, self._model = run, [source.fingerprint, *how_it_computes(run.params, source)]

    @cached_property
    def lm(self) -> "LanguageModel":
        from nbutils.model import rounding
        from nbutils.model.loading import load_model

        lm = load_model(self.run.params)
        # Before any edit, so that all variants are scored alike.
        self._bears_rounding = self._may_round and rounding.bears_rounding(lm)
        return lm

    def measure(
        self, variant: Variant, wanted: Mapping[str, Measurement], rough: bool = False
    ) -> dict[str, str]:
        """Return, for each measurement, its file of scores, relative to the run folder.

        If `rough`, they are made in bf16 where that is faster and the model bears it.
        """
        if rough and self._may_round:
            wanted = {name: self._rough(one) for name, one in wanted.items()}
        # The record differs whenever an edit is trained anew, even under the same name.
        edit = variant.edit and [file_sha256(variant.edit.folder / "edit.json"), variant.scale]
        files = {
            name: f"scores/{variant.name}/{name}-{digest([self._model, edit, one.inputs])}.parquet"
            for name, one in wanted.items()
        }
        lost = damaged(self.run.folder, self.run.manifest, files.values())
        missing = {files[name]: wanted[name] for name in files if files[name] in lost}
        if missing:
            with locked(self.run.folder):
                self._make(variant, missing)
        return files

    def _rough(self, exact: Measurement) -> Measurement:
        from nbutils.model.rounding import rounded

        def make(lm: "LanguageModel") -> pd.DataFrame:
            with rounded(lm) if self._bears_rounding else nullcontext():
                return exact.make(lm)

        return replace(exact, inputs=[*exact.inputs, "bf16, if the model bears it"], make=make)

    def _make(self, variant: Variant, missing: Mapping[str, Measurement]) -> None:
        from nbutils.model.edits import applied

        if variant.edit is None:
            for file, measurement in missing.items():
                self._store(measurement.cached_or_made(self._model, lambda: self.lm), file)
            return
        with applied(self.lm, variant):
            for file, measurement in missing.items():
                self._store(measurement.make(self.lm), file)

    def _store(self, scores: pd.DataFrame, file: str) -> None:
        _write(scores, self.run.folder / file)
        self.run.keep([], [file])


def _write(scores: pd.DataFrame, path: Path) -> None:
    with atomic(path) as temporary:
        scores.to_parquet(temporary)
