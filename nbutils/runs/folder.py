"""One stage's files in a run folder, and its record in the manifest.

The record follows from the stage's settings and files alone. Each file is noted in the manifest as
it is written, so it does not matter which cells a kernel has run, or how often.
"""

import json
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from io import BytesIO
from pathlib import Path
from typing import TYPE_CHECKING, Any

from nbutils.errors import UnlearnError
from nbutils.files import atomic, digest, read_json, write_json
from nbutils.folders import MANIFEST
from nbutils.model.variants import BASE, Edit, Variant
from nbutils.params import Params
from nbutils.progress import announce
from nbutils.records import Manifest, StageRecord, VariantRecord
from nbutils.runs.checks import check_study
from nbutils.runs.checksums import describe_damage, edit_files, note_checksums, product_of
from nbutils.runs.lock import held_until_finished, locked
from nbutils.runs.manifest import (
    describe_machine,
    move_aside,
    note_parameters,
    read_manifest,
    retire_stale_stages,
    stale_stages,
)
from nbutils.stages import (
    METHOD_STAGES,
    STAGES,
    is_switched_on,
    reads_table,
    settings_digest,
    watched,
)

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.figure import Figure


class StageFolder:
    def __init__(self, params: Params, stage: str) -> None:
        check_study(params)
        self.params, self.stage, self.folder = params, stage, params.folder
        self.releases: list[Callable[[], object]] = []  # `finish` calls these, to drop models
        self.changes: dict[str, Any] = {}  # settings that a notebook hands on to the later ones
        self._started, self._has_room = time.monotonic(), False
        self._waiting: dict[str, Figure] = {}  # figures, until the old ones have made room
        self._needs = [need for need in STAGES[stage].needs if is_switched_on(need, params)]
        with self.updating() as manifest:
            stale = stale_stages(manifest, self.folder, params)
            self._check_needs(manifest, stale)
            if not stale:
                note_parameters(manifest, params)
        # As they are now, so that a change made from elsewhere meanwhile is noticed afterwards.
        self._artifacts = dict(manifest["artifacts"])

    def _check_needs(self, manifest: Manifest, stale: dict[str, str | None]) -> None:
        for need in self._needs:
            record = manifest["stages"].get(need)
            if not record or not record["finished"]:
                raise self.too_early(need, changed=False)
            if record["settings"] != settings_digest(need, self.params):
                raise self.too_early(need, changed=True)
        outdated = [need for need in self._needs if need in stale]
        lost = [(stage, file) for stage, file in stale.items() if file]
        if outdated and lost:
            raise self._lost_file_error(*lost[0])
        if outdated:
            raise self.too_early(outdated[0], changed=True)

    def __repr__(self) -> str:
        what = f"Run of {self.params.model} on {self.params.data} data, in {self._shown_folder}"
        return f"{what}\n{self.params.describe()}"

    @property
    def manifest(self) -> Manifest:
        return read_manifest(self.folder)

    def table(self, name: str) -> "pd.DataFrame":
        """Return a table that notebook 01 built."""
        import pandas as pd

        wanted, file = self.table_digest(name), f"data/{name}.jsonl"
        path = self.folder / file
        text = path.read_text("utf-8", "replace") if path.is_file() else ""
        if digest(text) != wanted:
            raise self._lost_file_error("data", file)
        return pd.DataFrame([json.loads(line) for line in text.splitlines()])

    def table_digest(self, name: str) -> str:
        found = self.manifest["artifacts"].get(f"table:{name}")
        if found is None:
            raise UnlearnError(f"This run has no table '{name}'. Notebook 01 lists its tables.")
        return found

    def variants(self) -> list[Variant]:
        """Return the base model, and every variant that the method notebooks made."""
        return stored_variants(self.folder, self.manifest)

    def write(self, name: str, content: str | bytes) -> None:
        """Store a result, which is moved aside once it is out of date."""
        content = content.encode() if isinstance(content, str) else content
        with atomic(self.output(name)) as temporary:
            temporary.write_bytes(content)
        self.keep([], [name])

    def output(self, name: str) -> Path:
        """Return the path for a result that the caller will write."""
        self.make_room()
        with self.updating() as manifest:
            if not any(name in record["files"] for record in manifest["stages"].values()):
                move_aside(self.folder, manifest, [name], "Not from this run")
            manifest["checksums"].pop(name, None)
            # At once: a stage that never finishes must not leave results that nothing owns.
            record = self._record_in(manifest)
            record["files"] = sorted({*record["files"], name})
        return self.folder / name

    def keep(self, names: Iterable[str], written: Iterable[str] = ()) -> None:
        """Note files that this stage rests on, and the checksums of those just written."""
        names = set(names)
        if names:
            self.make_room()
        with self.updating() as manifest:
            note_checksums(self.folder, manifest, written)
            if names:
                record = self._record_in(manifest)
                record["kept"] = sorted(names.union(record["kept"]))

    def save_figure(self, figure: "Figure", name: str) -> "Figure":
        if not self._has_room and self._is_outdated(self.manifest):
            self._waiting[name] = figure  # an example's figure is no reason to give up a report
        else:
            figure.savefig(image := BytesIO(), format="png", dpi=130, bbox_inches="tight")
            self.write(f"figures/{name}.png", image.getvalue())
        return figure

    def finish(self, variants: Sequence[Variant] = ()) -> None:
        """Mark this stage as done, and hand its variants on to the later ones."""
        self.make_room()
        while self._waiting:
            name, figure = self._waiting.popitem()
            self.save_figure(figure, name)
        seconds = round(time.monotonic() - self._started, 1)
        with self.updating() as manifest:
            record = self._record_in(manifest)
            if self.stage in METHOD_STAGES:
                self._note_variants(manifest, record, variants)
            unnoted = set(record["files"] + record["kept"]) - manifest["checksums"].keys()
            note_checksums(self.folder, manifest, unnoted)
            record.update({"finished": True, "changes": self.changes})
            product = product_of(record, self.folder, manifest)
            if product != record.get("product") or self.stage not in manifest["artifacts"]:
                self._note_new_product(manifest, record, product, seconds)
        self._has_room = False  # by the next time, another notebook may have changed the folder
        self._release_lock_and_models()
        announce(f"{STAGES[self.stage].notebook} finished in {seconds:.0f} s.")

    def _note_variants(
        self, manifest: Manifest, record: StageRecord, variants: Sequence[Variant]
    ) -> None:
        made: list[VariantRecord] = []
        files, trained_on = set(), set()
        for variant in variants:
            if variant.edit:
                folder = variant.edit.folder.relative_to(self.folder).as_posix()
                made.append(
                    {
                        "method": variant.method,
                        "strength": variant.strength,
                        "scale": variant.scale,
                        "edit": folder,
                    }
                )
                files.update(edit_files(self.folder, {}, variant.edit.folder))
                inputs = variant.edit.record.get("inputs", {})  # a user may have made the edit
                trained_on.update([inputs.get("table"), *inputs.get("tables", [])])
        # As they are now: an edit that a user made may have been replaced in its folder.
        note_checksums(self.folder, manifest, files)
        others = {name for name in record["kept"] if not name.startswith("edits/")}
        record.update({"variants": made, "kept": sorted(files | others)})
        record["read"] |= {name: was for name, was in self._artifacts.items() if was in trained_on}

    def _note_new_product(
        self, manifest: Manifest, record: StageRecord, product: str, seconds: float
    ) -> None:
        """Give the stage a new digest, which puts the stages that read the old one out of date."""
        machine: Any = describe_machine()
        record.update({"product": product, "seconds": seconds, **machine})  # type: ignore[typeddict-item]
        manifest["artifacts"][self.stage] = product
        if self.stage != "report":  # it may be written elsewhere, long after
            manifest.update(machine)
        self.supersede(manifest)

    def _release_lock_and_models(self) -> None:
        held_until_finished.close()
        for release in self.releases:
            release()
        if placement := sys.modules.get("nbutils.model.placement"):  # else no model was loaded
            placement.free_memory()

    def make_room(self) -> None:
        """Move outdated results aside before one is written. A stage that is current moves none."""
        if self._has_room:  # a result may now be noted that its writer has yet to write
            return
        with self.updating() as manifest:
            if self.stage not in manifest["stages"] or self._is_outdated(manifest):
                self.supersede(manifest)
        self._has_room = True

    def _is_outdated(self, manifest: Manifest) -> bool:
        return self.stage in stale_stages(manifest, self.folder, self.params)

    def supersede(self, manifest: Manifest) -> None:
        """Make these parameters the folder's, and move aside all that is out of date under them."""
        retire_stale_stages(manifest, self.folder, self.params)
        note_parameters(manifest, self.params)

    @contextmanager
    def updating(self) -> Iterator[Manifest]:
        """Yield the manifest, and store it afterwards if it has changed."""
        with locked(self.folder):
            manifest, path = self.manifest, self.folder / MANIFEST
            yield manifest
            if not path.exists() or manifest != read_json(path):
                manifest["checksums"] = dict(sorted(manifest["checksums"].items()))
                write_json(path, manifest)

    def _record_in(self, manifest: Manifest) -> StageRecord:
        """Return this stage's record, which is begun if there is none."""
        if self.stage not in manifest["stages"]:
            manifest["stages"][self.stage] = {
                "finished": False,
                "settings": settings_digest(self.stage, self.params),
                "read": {name: was for name, was in self._artifacts.items() if self._reads(name)},
                "files": [],
                "kept": [],
                "variants": [],
            }
        return manifest["stages"][self.stage]

    def _reads(self, artifact: str) -> bool:
        if artifact.startswith("table:"):
            return reads_table(self.stage, artifact.removeprefix("table:"), self.params)
        if artifact in watched(self.stage):
            return True
        if artifact == "model":
            return bool(self._needs)
        return artifact in self._needs and artifact != "data"  # of that, only some tables matter

    def too_early(self, need: str, changed: bool) -> UnlearnError:
        why = "last ran with other parameters or inputs" if changed else "has not finished"
        return UnlearnError(
            f"Run {STAGES[need].notebook}.ipynb first, with the same parameters: "
            f"it {why} in {self._shown_folder}."
        )

    def _lost_file_error(self, stage: str, file: str) -> UnlearnError:
        damage = describe_damage(self.folder, file)
        return UnlearnError(f"{damage} Run {STAGES[stage].notebook}.ipynb again first.")

    @property
    def _shown_folder(self) -> str:
        return self.params.output_dir or f"outputs/{self.folder.name}"


def stored_variants(folder: Path, manifest: Manifest) -> list[Variant]:
    variants = [BASE]
    for stage in METHOD_STAGES:
        if stage not in manifest["stages"]:
            continue
        for made in manifest["stages"][stage]["variants"]:
            edit = Edit(folder / made["edit"])
            variants.append(Variant(made["method"], made["strength"], edit, made["scale"]))
    return variants
