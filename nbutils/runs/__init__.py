"""The run folder, through which the notebooks talk to each other."""

from typing import TYPE_CHECKING

from nbutils import registry
from nbutils.errors import UnlearnError
from nbutils.model.variants import Edit, Variant
from nbutils.runs.folder import StageFolder
from nbutils.stages import methods_of

if TYPE_CHECKING:
    from nbutils.benchmarks import Benchmark
    from nbutils.methods.training import Job


class Run(StageFolder):
    """One stage's view of a run folder: it reads tables, trains edits and stores results.

    Opening one moves nothing. Earlier results make room only once the stage has something new.
    """

    @property
    def methods(self) -> list[str]:
        """The methods that this stage is to train, without their placebos."""
        return methods_of(self.stage, self.params)

    def benchmarks(self) -> list["Benchmark"]:
        from nbutils.benchmarks.catalogue import find_benchmarks  # slow to import

        return find_benchmarks(self.params.every_benchmark)

    def train(self, *methods: str) -> list[Variant]:
        """Return the variants of these methods, or else of all this stage's, with their placebos.

        A built-in method that is switched off gives none. Nothing is trained twice.
        """
        from nbutils.runs.edit_store import stored_variants_of  # slow to import

        for name in methods:
            if name not in self.params.methods and name not in registry.BUILT_IN_METHODS:
                raise UnlearnError(f"Add {name} to `methods`, here and in notebook 01.")
        return [v for name in methods or self.methods for v in stored_variants_of(self, name)]

    def edit(self, method: str, job: "Job") -> Edit:
        """Return the edit that a method makes of one job: the stored one, or else a new one."""
        from nbutils.runs.edit_store import stored_edit

        return stored_edit(self, method, job)
