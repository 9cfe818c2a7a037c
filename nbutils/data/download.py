"""Downloading one pinned file: whole and verified, or not at all."""

import hashlib
import logging
import re
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

import huggingface_hub as hub
from tqdm import tqdm

from nbutils.errors import UnlearnError
from nbutils.files import atomic, file_sha256
from nbutils.progress import bar_stream

GITHUB = "https://raw.githubusercontent.com"
WAITS = (1, 4)  # seconds before each retry, unless the server asks for more
LONGEST_WAIT = 300
TIMEOUT = 30  # seconds of silence from the server

# A mirror's address may hold a password, and the one that it redirects to a signature.
_CREDENTIALS = re.compile(r"(?<=://)[^/\s]*@|\?\S+=\S*")


@dataclass(frozen=True)
class Pin:
    name: str  # where the download goes, inside a data folder
    stands_for: str  # what readers ask for; a file of that name makes the download needless
    host: str  # "github" or "hub"
    repository: str
    commit: str
    path: str  # inside the repository
    checksum: str | None  # None: the one that the hub publishes for this commit

    @property
    def url(self) -> str:
        if self.host == "github":
            return f"{GITHUB}/{self.repository}/{self.commit}/{self.path}"
        return hub.hf_hub_url(self.repository, self.path, repo_type="dataset", revision=self.commit)


class _UnverifiedError(Exception):
    """What arrived cannot be shown to be the pinned file."""


def has_checksum(path: Path, checksum: str) -> bool:
    """Compare with a SHA-256 (64 digits) or a git blob id (40 digits)."""
    if len(checksum) == 64:
        return file_sha256(path) == checksum
    header = b"blob %d\0" % path.stat().st_size
    with path.open("rb") as file:
        blob = hashlib.file_digest(file, lambda: hashlib.sha1(header, usedforsecurity=False))
    return blob.hexdigest() == checksum


def download(pin: Pin, target: Path) -> None:
    # Neither library retries a wrong checksum, and pooch cannot check a git blob id.
    for wait in (*WAITS, None):
        try:
            with atomic(target) as partial:
                fetch = _from_hub if pin.host == "hub" else _from_github
                checksum = fetch(pin, partial)
                if not has_checksum(partial, checksum):
                    raise _UnverifiedError(f"what arrived does not have the checksum {checksum}")
            return
        # requests and the hub's client share no base class for network errors.
        except Exception as error:
            cause, is_permanent = _diagnose(error)
            if is_permanent or wait is None:
                raise _failure(pin, target, cause) from None  # the error may quote a credential
            time.sleep(max(wait, _retry_after(error)))


def _from_github(pin: Pin, partial: Path) -> str:
    """Download to `partial`, and return the checksum that it must have."""
    import pooch  # slow to import, and seldom needed

    # pooch sets the real total, but ignores a bar whose total is zero.
    bar = tqdm(total=1, desc=pin.name, unit="B", unit_scale=True, file=bar_stream())
    with partial.open("wb") as file, bar:
        get = pooch.HTTPDownloader(progressbar=bar, chunk_size=1 << 16, timeout=TIMEOUT)
        get(pin.url, file, None)
    return str(pin.checksum)


def _from_hub(pin: Pin, partial: Path) -> str:
    """Download to `partial`, and return the checksum that it must have."""
    for logger in ("huggingface_hub.file_download", "huggingface_hub.utils._http"):
        logging.getLogger(logger).addFilter(_hide_credentials)
    # Not into the hub's cache, which would keep a second copy.
    with tempfile.TemporaryDirectory(prefix=partial.name, dir=partial.parent) as folder:
        arrived = hub.hf_hub_download(
            pin.repository, pin.path, repo_type="dataset", revision=pin.commit, local_dir=folder
        )
        Path(arrived).replace(partial)
    # The hub's ETag is the SHA-256 of a large file, and the git blob id of a small one.
    checksum = pin.checksum or hub.get_hf_file_metadata(pin.url, retry_on_errors=True).etag or ""
    if not re.fullmatch("[0-9a-f]{40}|[0-9a-f]{64}", checksum):
        raise _UnverifiedError("the server publishes no checksum for it")
    return checksum


def _hide_credentials(record: logging.LogRecord) -> bool:
    record.msg, record.args = _CREDENTIALS.sub("", record.getMessage()), ()
    return True


def _diagnose(error: BaseException) -> tuple[str, bool]:
    """The cause in a few words, and whether to give up."""
    from huggingface_hub import errors  # slow to import

    if isinstance(error, errors.LocalEntryNotFoundError) and error.__cause__:
        return _diagnose(error.__cause__)[0], True  # the hub's client has made its own retries
    if isinstance(error, errors.OfflineModeIsEnabled):
        return "HF_HUB_OFFLINE is set", True
    if isinstance(error, errors.FileMetadataError):
        return "the server publishes no checksum, commit or size for it", True
    if isinstance(error, _UnverifiedError):
        return str(error), False
    status = getattr(getattr(error, "response", None), "status_code", 0)
    if status in (401, 403) and isinstance(error, errors.HfHubHTTPError):
        return f"the server answered HTTP {status}. If it wants a token, set HF_TOKEN", True
    if status >= 400:
        return f"the server answered HTTP {status}", status < 500 and status not in (408, 429)
    if isinstance(error, OSError) and error.strerror:
        return f"it cannot be written ({error.strerror})", True
    return f"the connection failed ({type(error).__name__})", False


def _retry_after(error: Exception) -> int:
    seconds = getattr(getattr(error, "response", None), "headers", {}).get("Retry-After", "")
    return min(int(seconds), LONGEST_WAIT) if seconds.isdecimal() else 0


def _failure(pin: Pin, target: Path, cause: str) -> UnlearnError:
    return UnlearnError(
        f"Could not download {pin.name}: {cause}.\n"
        f"To supply it by hand, download\n  {_CREDENTIALS.sub('', pin.url)}\n"
        f"and save it as\n  {target.absolute()}\n"
        "Or run `unlearn fetch --data-dir DIR` on a connected machine, and set data_dir to a "
        "copy of DIR."
    )
