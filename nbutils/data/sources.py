"""Finding the data files in a folder, and downloading the ones it lacks."""

from pathlib import Path

from nbutils.data import download
from nbutils.errors import UnlearnError
from nbutils.files import STARTER_DIR, read_json

BUILT_IN_DIR = STARTER_DIR.with_name("builtin")  # used with the starter and the public data alike

_FEW_SHOT = "triviaqa/train.jsonl"
WIKITEXT_HEAD = "wikitext/train_head.txt"  # stands in for the training split

PINS = tuple(
    download.Pin(
        name=f"{source.get('folder', data_set)}/{name}",
        stands_for=f"{source.get('folder', data_set)}/{file.get('stands_for', name)}",
        host=source["host"],
        repository=source["repository"],
        commit=source["commit"],
        path=file["path"],
        checksum=file.get("checksum"),
    )
    for data_set, source in read_json(Path(__file__).with_name("pins.json")).items()
    for name, file in source["files"].items()
)


def require(folder: Path, name: str) -> tuple[Path, ...]:
    """The files that hold `name`, a path inside `folder` such as "bbq/Age.jsonl".

    A file that is there is used as it is, unchecked and with no network access. Otherwise its
    pinned source is downloaded; for a hub data set, that is one or more Parquet files.
    """
    if (folder / name).is_file():
        return (folder / name,)
    parts = [pin for pin in PINS if pin.stands_for == name]
    if not parts:
        raise UnlearnError(f"{folder / name} is missing, and there is no download for it.")
    for pin in parts:
        if (folder / pin.name).is_file():
            continue
        if folder.resolve().is_relative_to(STARTER_DIR):
            raise UnlearnError(
                f"The starter data has no {name}, and nothing is downloaded into {STARTER_DIR}. "
                "Use `data: public` with another data_dir, or reinstall the package."
            )
        download.download(pin, folder / pin.name)
    return tuple(folder / pin.name for pin in parts)


def fetch(folder: Path, *, few_shot: bool = False) -> list[Path]:
    """Complete `folder` for offline use, and list its data files.

    `few_shot` adds TriviaQA's training split, which only few-shot prompts read.
    """
    wanted = {pin.stands_for for pin in PINS}
    if not few_shot:
        wanted.discard(_FEW_SHOT)
    if (folder / WIKITEXT_HEAD).is_file():
        wanted.discard("wikitext/train.jsonl")
        wanted.add(WIKITEXT_HEAD)
    return [path for name in sorted(wanted) for path in require(folder, name)]


def pin_of(path: Path, folder: Path) -> download.Pin | None:
    """The download that a file in `folder` is named after. A stand-in has none."""
    wanted = path.resolve()
    return next((pin for pin in PINS if (folder / pin.name).resolve() == wanted), None)


def matches_upstream(path: Path, folder: Path) -> bool | None:
    """Whether a file in `folder` is exactly its publisher's; None if no checksum is pinned."""
    pin = pin_of(path, folder)
    return download.has_checksum(path, pin.checksum) if pin and pin.checksum else None
