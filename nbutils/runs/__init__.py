"""The run folder, through which the notebooks talk to each other."""

import json
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from nbutils import registry
from nbutils.errors import UnlearnError
from nbutils.files import atomic, digest, file_sha256, write_json
from nbutils.model.variants import BASE, Edit, Variant
from nbutils.params import Params
from nbutils.progress import announce
from nbutils.records import Manifest, StageRecord, VariantRecord
from nbutils.runs.checks import check_study
from nbutils.runs.checksums import describe_damage, edit_files, note_checksums
from nbutils.runs.lock import held_until_finished, locked
from nbutils.runs.manifest import (
    describe_machine,
    move_aside,
    note_parameters,
    read_manifest,
    retire_stale_stages,
    stale_stages,
)
from nbutils.runs.stages import (
    METHOD_STAGES,
    STAGES,
    is_switched_on,
    methods_of,
    settings_digest,
    watched,
)

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.figure import Figure

    from nbutils.benchmarks import Benchmark


# Later stages are redone when a file of these kinds changes: results, and edits' records.
_HASHED = (".csv", ".json")


class Run:
    """One stage's view of a run folder. It notes what the stage reads and writes.

    Opening one moves nothing. Earlier results make room only once the stage has something new.
    """

    def __init__(self, params: Params, stage: str) -> None:
        check_study(params)
        self.params, self.stage, self.folder = params, stage, params.folder
        self._started = time.monotonic()
        self._files: set[str] = set()
        self._kept: set[str] = set()
        self.releases: list[Callable[[], object]] = []  # `finish` calls these, to drop models
        self._waiting: dict[str, Figure] = {}  # figures, until the old ones have made room
        self.changes: dict[str, Any] = {}  # settings that a notebook hands on to the later ones
        needs = [need for need in STAGES[stage].needs if is_switched_on(need, params)]
        with self.updating() as manifest:
            stale = stale_stages(manifest, self.folder, params)
            self._check(needs, manifest, stale)
            if not stale:
                note_parameters(manifest, params)
        self._outdated = stage in stale
        self._repeats = not self._outdated and stage in manifest["artifacts"]
        inputs = ["model", *(need for need in needs if need != "data")] if needs else []
        inputs += [name for name in watched(stage) if name in manifest["artifacts"]]
        self._read: dict[str, str | None] = {name: manifest["artifacts"][name] for name in inputs}

    def _check(self, needs: list[str], manifest: Manifest, stale: dict[str, str | None]) -> None:
        for need in needs:
            record = manifest["stages"].get(need)
            if not record or not record["finished"]:
                raise self.too_early(need, changed=False)
            if record["settings"] != settings_digest(need, self.params):
                raise self.too_early(need, changed=True)
        for need in (need for need in needs if need in stale):
            for stage, file in stale.items():
                if file:
                    raise self._lost(stage, file)
            raise self.too_early(need, changed=True)

    def __repr__(self) -> str:
        what = f"Run of {self.params.model} on {self.params.data} data, in {self._shown_folder}"
        return f"{what}\n{self.params.describe()}"

    @property
    def manifest(self) -> Manifest:
        return read_manifest(self.folder)

    @property
    def methods(self) -> list[str]:
        """The methods that this stage is to train, without their placebos."""
        return methods_of(self.stage, self.params)

    def benchmarks(self) -> list["Benchmark"]:
        return registry.find_benchmarks(self.params.every_benchmark)

    def train(self, *methods: str) -> list[Variant]:
        """The variants of these methods, or else of all this stage's, and of their placebos.

        A built-in method that is switched off gives none. Nothing is trained twice.
        """
        from nbutils.runs.cache import stored_variants_of

        for name in {*methods} - {*self.params.methods, *registry.BUILT_IN_METHODS}:
            raise UnlearnError(f"Add {name} to `methods`, here and in notebook 01.")
        return [v for name in methods or self.methods for v in stored_variants_of(self, name)]

    def table(self, name: str) -> "pd.DataFrame":
        """A table that notebook 01 built."""
        import pandas as pd

        wanted, file = self.table_digest(name), f"data/{name}.jsonl"
        path = self.folder / file
        if not path.is_file() or digest(text := path.read_text("utf-8", "replace")) != wanted:
            raise self._lost("data", file)
        return pd.DataFrame([json.loads(line) for line in text.splitlines()])

    def variants(self) -> list[Variant]:
        """The base model, and every variant that the method notebooks made."""
        return stored_variants(self.folder, self.manifest)

    def save_figure(self, figure: "Figure", name: str) -> "Figure":
        if self._outdated:  # a worked example's figure is no reason to give up a report
            self._waiting[name] = figure
            return figure
        with atomic(self.output(f"figures/{name}.png")) as temporary:
            figure.savefig(temporary, format="png", dpi=130, bbox_inches="tight")
        return figure

    def finish(self, variants: Sequence[Variant] = ()) -> None:
        """Mark this stage as done, and hand its variants on to the later ones."""
        made: list[VariantRecord] = [
            {
                "method": variant.method,
                "strength": variant.strength,
                "scale": variant.scale,
                "edit": variant.edit.folder.relative_to(self.folder).as_posix(),
            }
            for variant in variants
            if variant.edit
        ]
        # As they are now: an edit that a user made may have been replaced in its folder.
        edits = {
            file for v in made for file in edit_files(self.folder, {}, self.folder / v["edit"])
        }
        self._kept |= edits
        self.make_room()
        while self._waiting:
            name, figure = self._waiting.popitem()
            self.save_figure(figure, name)
        record = self._record()
        record.update({"variants": made, "finished": True})
        texts = [name for name in record["files"] + record["kept"] if name.endswith(_HASHED)]
        contents = [file_sha256(self.folder / name) for name in texts]
        seconds, machine = round(time.monotonic() - self._started, 1), describe_machine()
        with self.updating() as manifest:
            note_checksums(self.folder, manifest, [*record["files"], *edits])
            unnoted = self._kept - manifest["checksums"].keys()
            note_checksums(self.folder, manifest, unnoted)
            extra = {"seconds": seconds, "changes": self.changes} | machine
            manifest["stages"][self.stage] = record | extra  # type: ignore[assignment]
            earlier = manifest["artifacts"].get(self.stage)
            manifest["artifacts"][self.stage] = digest([record, contents])
            if self.stage != "report":  # it may be written elsewhere, long after
                manifest.update(machine)  # type: ignore[typeddict-item]
            if manifest["artifacts"][self.stage] != earlier:
                self.supersede(manifest)
        held_until_finished.close()
        for release in self.releases:
            release()
        if placement := sys.modules.get("nbutils.model.placement"):  # else no model was loaded
            placement.free_memory()
        announce(f"{STAGES[self.stage].notebook} finished in {seconds:.0f} s.")

    def make_room(self) -> None:
        """Call before writing a result. If the stage only repeats itself, nothing has to move."""
        if not self._repeats:
            with self.updating() as manifest:
                self.supersede(manifest)

    def supersede(self, manifest: Manifest) -> None:
        """Make these parameters the folder's, and move aside all that is out of date under them."""
        retire_stale_stages(manifest, self.folder, self.params)
        note_parameters(manifest, self.params)
        self._outdated, self._repeats = False, True

    @property
    def _shown_folder(self) -> str:
        return self.params.output_dir or f"outputs/{self.folder.name}"

    def too_early(self, need: str, changed: bool) -> UnlearnError:
        why = "last ran with other parameters or inputs" if changed else "has not finished"
        return UnlearnError(
            f"Run {STAGES[need].notebook}.ipynb first, with the same parameters: "
            f"it {why} in {self._shown_folder}."
        )

    def _lost(self, stage: str, file: str) -> UnlearnError:
        damage = describe_damage(self.folder, file)
        return UnlearnError(f"{damage} Run {STAGES[stage].notebook}.ipynb again first.")

    @contextmanager
    def updating(self) -> Iterator[Manifest]:
        with locked(self.folder):
            manifest = self.manifest
            yield manifest
            write_json(self.folder / "manifest.json", manifest)

    def _record(self) -> StageRecord:
        return {
            "finished": False,
            "settings": settings_digest(self.stage, self.params),
            "read": self._read,
            "files": sorted(self._files),
            "kept": sorted(self._kept),
            "variants": [],
        }

    def output(self, name: str) -> Path:
        """The path for a result, which is moved aside once it is out of date."""
        self.make_room()
        self._files.add(name)
        # Noted at once: a stage that never finishes must not leave results that nothing owns.
        with self.updating() as manifest:
            if not any(name in record["files"] for record in manifest["stages"].values()):
                move_aside(self.folder, manifest, [name], "Not from this run")
            manifest.get("checksums", {}).pop(name, None)
            known, record = manifest["stages"].get(self.stage), self._record()
            if known and known["settings"] == record["settings"]:
                known["files"] = sorted(self._files.union(known["files"]))
                known["read"] |= self._read
            else:
                record["files"] = sorted(self._files.union(known["files"] if known else []))
                manifest["stages"][self.stage] = record
        return self.folder / name

    def table_digest(self, name: str) -> str:
        found = self.manifest["artifacts"].get(f"table:{name}")
        if found is None:
            raise UnlearnError(f"This run has no table '{name}'. Notebook 01 lists its tables.")
        self._read[f"table:{name}"] = found
        return found

    def keep(self, names: Iterable[str], written: Iterable[str] = ()) -> None:
        """Note files that this stage rests on, and the checksums of those just written."""
        self._kept.update(names)
        if written:
            with self.updating() as manifest:
                note_checksums(self.folder, manifest, written)


def stored_variants(folder: Path, manifest: Manifest) -> list[Variant]:
    return [BASE] + [
        Variant(made["method"], made["strength"], Edit(folder / made["edit"]), made["scale"])
        for stage in METHOD_STAGES
        if stage in manifest["stages"]
        for made in manifest["stages"][stage].get("variants", [])
    ]
