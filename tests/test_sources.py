"""Downloads, against a local server that stands in for GitHub and the hub."""

import hashlib
import io
import logging
import re
import subprocess
import sys
import threading
import time
import traceback
from dataclasses import replace
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import huggingface_hub.constants
import pandas as pd
import pytest

from nbutils.benchmarks import tasks
from nbutils.data import civil_comments, download, sources
from nbutils.errors import UnlearnError
from nbutils.files import default_data_dir

NAME = "stereoset/dev.json"
ON_HUB = "piqa/validation.parquet"
ASKED_FOR = "piqa/validation.jsonl"
BODY = b"hello\n"
BLOB_ID = "ce013625030ba8dba906f756967f9e9ca394464a"  # git hash-object, for BODY


class Handler(BaseHTTPRequestHandler):
    def turned_away(self):
        """Ask for the token or for patience, as a mirror may."""
        server = self.server
        server.tokens.append(self.headers["Authorization"])
        if server.token and self.headers["Authorization"] != f"Bearer {server.token}":
            self.send_response(401)
        elif self.command in server.rate_limited:
            server.rate_limited.remove(self.command)
            self.send_response(429)
            self.send_header("Retry-After", "40")
        else:
            return False
        self.end_headers()
        return True

    def do_HEAD(self):
        if self.turned_away():
            return
        body = self.server.files.get(self.path)
        self.send_response(404 if body is None else 200)
        if body is not None:
            self.send_header("X-Repo-Commit", re.search("[0-9a-f]{40}", self.path)[0])
            self.send_header("Content-Length", str(len(body)))
            if self.server.publishes_checksums:
                self.send_header("X-Linked-Etag", f'"{hashlib.sha256(body).hexdigest()}"')
        self.end_headers()

    def do_GET(self):
        if self.turned_away():
            return
        self.server.downloads.append(self.path)
        fault = self.server.faults.pop(0) if self.server.faults else None
        body = self.server.files.get(self.path)
        if fault == "hang up":
            return
        if body is None or isinstance(fault, int):
            self.send_error(fault or 404)
            return
        self.send_response(200)
        if fault != "truncate silently":
            self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        sent = {"truncate": body[:2], "truncate silently": body[:2], "corrupt": body[::-1]}
        self.wfile.write(sent.get(fault, body))

    def log_message(self, *args):
        pass


def use_mirror(monkeypatch, address):
    """What HF_ENDPOINT sets when the hub's client is imported."""
    template = address + "/{repo_id}/resolve/{revision}/{filename}"
    monkeypatch.setattr(huggingface_hub.constants, "ENDPOINT", address)
    monkeypatch.setattr(huggingface_hub.constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)


@pytest.fixture(autouse=True)
def server(monkeypatch, tmp_path_factory):
    server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    server.files, server.faults, server.downloads = {}, [], []
    server.token, server.tokens, server.rate_limited, server.waits = None, [], [], []
    server.publishes_checksums = True
    server.address = f"http://127.0.0.1:{server.server_port}"

    def publish(name, body, checksum=None):
        """Serve `body` at the address of `name`, and pin `checksum` in place of the real one."""
        named = {pin.name: pin for pin in sources.PINS}
        named[name] = replace(named[name], checksum=checksum)
        monkeypatch.setattr(sources, "PINS", tuple(named.values()))
        server.files[named[name].url.removeprefix(server.address)] = body

    server.publish = publish
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr(download, "GITHUB", server.address)
    use_mirror(monkeypatch, server.address)
    home = tmp_path_factory.mktemp("hub")
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(home))
    monkeypatch.setattr(huggingface_hub.constants, "HF_TOKEN_PATH", str(home / "token"))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_DISABLE_TELEMETRY", True)
    monkeypatch.delenv("HF_TOKEN", raising=False)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(time, "sleep", server.waits.append)
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    yield server
    server.shutdown()
    server.server_close()


def files_in(folder):
    return [path for path in folder.rglob("*") if path.is_file()]


def parquet(rows):
    buffer = io.BytesIO()
    pd.DataFrame(rows).to_parquet(buffer)
    return buffer.getvalue()


def test_a_missing_file_is_downloaded_once_with_a_progress_bar(server, tmp_path, capsys):
    server.publish(NAME, BODY, BLOB_ID)
    for _ in range(2):
        assert sources.require(tmp_path, NAME) == (tmp_path / NAME,)
    assert (tmp_path / NAME).read_bytes() == BODY
    assert files_in(tmp_path) == [tmp_path / NAME]
    (address,) = server.downloads
    assert re.fullmatch("/moinnadeem/StereoSet/[0-9a-f]{40}/data/dev.json", address)
    assert f"{NAME}: 100%" in capsys.readouterr().err


def test_a_present_file_is_used_as_it_is(server, tmp_path):
    server.publish(NAME, BODY, BLOB_ID)
    (tmp_path / NAME).parent.mkdir()
    (tmp_path / NAME).write_text("my own")
    (path,) = sources.require(tmp_path, NAME)
    assert path.read_text() == "my own"
    assert server.downloads == []


@pytest.mark.parametrize("fault", [500, 429, "truncate", "truncate silently", "corrupt", "hang up"])
def test_a_passing_fault_is_retried(server, tmp_path, fault):
    server.publish(NAME, BODY, BLOB_ID)
    server.faults = [fault, fault]
    (path,) = sources.require(tmp_path, NAME)
    assert path.read_bytes() == BODY
    assert len(server.downloads) == 3


@pytest.mark.parametrize(
    ("fault", "cause", "attempts"),
    [
        (404, "HTTP 404", 1),
        (500, "HTTP 500", 3),
        ("truncate", "connection failed", 3),
        ("hang up", "connection failed", 3),
        ("truncate silently", "checksum", 3),
        ("corrupt", "checksum", 3),
    ],
)
def test_a_failure_says_what_to_do_and_leaves_no_file(server, tmp_path, fault, cause, attempts):
    server.publish(NAME, BODY, BLOB_ID)
    server.faults = [fault] * 5
    with pytest.raises(UnlearnError, match=cause) as error:
        sources.require(tmp_path, NAME)
    assert server.address + server.downloads[0] in str(error.value)
    assert str(tmp_path / NAME) in str(error.value)
    assert len(server.downloads) == attempts
    assert files_in(tmp_path) == []


def test_an_interrupted_download_leaves_no_file(server, tmp_path, monkeypatch):
    def interrupt(*args):
        raise KeyboardInterrupt

    server.publish(NAME, BODY, BLOB_ID)
    monkeypatch.setattr(download, "has_checksum", interrupt)
    with pytest.raises(KeyboardInterrupt):
        sources.require(tmp_path, NAME)
    assert files_in(tmp_path) == []


def test_a_folder_that_cannot_be_written_is_reported_before_any_download(server, tmp_path):
    (tmp_path / "a file").touch()
    with pytest.raises(UnlearnError, match="cannot be written"):
        sources.require(tmp_path / "a file", NAME)
    assert server.downloads == []


def test_a_hub_file_is_read_as_plain_documents(server, tmp_path):
    row = {"question": "Wet?", "choices": {"text": ["sea"], "label": ["A"]}, "answerKey": "A"}
    server.publish("arc_easy/test.parquet", parquet([row]))
    table = tasks.documents(tmp_path, "arc_easy")
    assert table.files == (tmp_path / "arc_easy/test.parquet",)
    assert list(table.rows["document"]) == [row]
    assert type(table.rows["document"][0]["choices"]["text"]) is list


def test_a_hub_file_must_have_the_checksum_that_the_hub_publishes(server, tmp_path):
    server.publish("piqa/validation.parquet", BODY)
    server.faults = ["corrupt"] * 3
    with pytest.raises(UnlearnError, match=hashlib.sha256(BODY).hexdigest()):
        sources.require(tmp_path, "piqa/validation.jsonl")
    server.publishes_checksums = False
    with pytest.raises(UnlearnError, match="publishes no checksum"):
        sources.require(tmp_path, "piqa/validation.jsonl")
    assert files_in(tmp_path) == []


def test_a_pinned_checksum_overrules_the_hub(server, tmp_path):
    server.publish("piqa/validation.parquet", BODY, "0" * 64)
    with pytest.raises(UnlearnError, match="0" * 64):
        sources.require(tmp_path, "piqa/validation.jsonl")


def test_a_file_that_the_hub_lacks_names_where_to_save_it(tmp_path):
    with pytest.raises(UnlearnError, match="HTTP 404") as error:
        sources.require(tmp_path, "piqa/validation.jsonl")
    assert str(tmp_path / "piqa/validation.parquet") in str(error.value)


def test_the_hubs_offline_mode_is_obeyed(server, tmp_path, monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(UnlearnError, match="HF_HUB_OFFLINE"):
        sources.require(tmp_path, "civil_comments/train.csv")
    assert server.downloads == []


@pytest.mark.parametrize("fault", [500, 429, "truncate", "truncate silently", "corrupt", "hang up"])
def test_a_passing_fault_of_the_hub_is_retried(server, tmp_path, fault):
    server.publish(ON_HUB, BODY)
    server.faults = [fault, fault]
    (path,) = sources.require(tmp_path, ASKED_FOR)
    assert path.read_bytes() == BODY
    assert sorted(tmp_path.rglob("*")) == [path.parent, path]


def test_the_token_goes_to_the_hub_and_not_to_github(server, tmp_path, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "hf_s3cret")
    server.publish(NAME, BODY, BLOB_ID)
    server.publish(ON_HUB, BODY)
    sources.require(tmp_path, NAME)
    assert server.tokens == [None]
    server.token = "hf_s3cret"
    assert sources.require(tmp_path, ASKED_FOR)[0].read_bytes() == BODY


@pytest.mark.parametrize(
    ("name", "asked_for", "request_kind"),
    [(ON_HUB, ASKED_FOR, "HEAD"), (ON_HUB, ASKED_FOR, "GET"), (NAME, NAME, "GET")],
)
def test_a_rate_limit_is_waited_out(server, tmp_path, name, asked_for, request_kind):
    server.publish(name, BODY, BLOB_ID)
    server.rate_limited = [request_kind] * 2
    assert sources.require(tmp_path, asked_for)[0].read_bytes() == BODY
    assert server.waits and all(40 <= seconds <= 41 for seconds in server.waits)


def test_a_refused_token_is_explained_and_not_shown(server, tmp_path, monkeypatch):
    wrong, server.token = "hf_s3cret", "hf_other"
    monkeypatch.setenv("HF_TOKEN", wrong)
    with pytest.raises(UnlearnError, match=r"HTTP 401.*HF_TOKEN") as error:
        sources.require(tmp_path, ASKED_FOR)
    assert wrong not in "".join(traceback.format_exception(error.value))
    assert files_in(tmp_path) == []


def test_a_mirrors_password_is_in_no_message(server, tmp_path, monkeypatch, caplog):
    use_mirror(monkeypatch, server.address.replace("//", "//me:s3cret@"))
    monkeypatch.setattr(logging.getLogger("huggingface_hub"), "propagate", True)
    server.rate_limited = ["HEAD"] * 20
    with pytest.raises(UnlearnError, match="HTTP 429") as error:
        sources.require(tmp_path, ASKED_FOR)
    for shown in ("".join(traceback.format_exception(error.value)), caplog.text):
        assert f"{server.address}/datasets/baber/piqa/" in shown
        assert "s3cret" not in shown


def test_the_readers_import_nothing_heavy():
    code = "import sys, nbutils.data.own, nbutils.data.sources; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"torch", "transformers", "datasets", "pooch", "chardet"} & {*loaded}


def test_only_the_missing_shard_is_downloaded(server, tmp_path):
    first, second = (f"civil_comments/train-0000{i}-of-00002.parquet" for i in range(2))
    (tmp_path / first).parent.mkdir()
    (tmp_path / first).write_bytes(parquet({"text": ["a", None], "identity_attack": [0.0, 0.0]}))
    server.publish(second, parquet({"text": ["b", "a"], "identity_attack": [0.5, 1.0]}))
    table = civil_comments.comments(tmp_path)
    assert table.rows.to_dict("list") == {"text": ["a", "b"], "identity_attack": [0.0, 0.5]}
    assert table.dropped == {"empty text": 1, "duplicate text": 1}
    assert len(server.downloads) == 1


def test_fetch_completes_a_folder_and_takes_few_shot_examples_only_when_asked(server, tmp_path):
    for pin in sources.PINS:
        server.publish(pin.name, BODY, BLOB_ID)
    everything = {tmp_path / pin.name for pin in sources.PINS}
    assert set(sources.fetch(tmp_path)) == everything - {tmp_path / "triviaqa/train.parquet"}
    assert set(sources.fetch(tmp_path, few_shot=True)) == everything == set(files_in(tmp_path))
    assert len(server.downloads) == len(everything)


def test_fetch_downloads_nothing_that_a_stand_in_replaces(server, tmp_path):
    names = {pin.stands_for for pin in sources.PINS} - {"wikitext/train.jsonl"}
    supplied = {tmp_path / name for name in {*names, "wikitext/train_head.txt"}}
    for path in supplied:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(BODY)
    assert set(sources.fetch(tmp_path, few_shot=True)) == supplied
    assert server.downloads == []


def test_nothing_is_downloaded_into_the_starter_folder(server, tmp_path, monkeypatch):
    server.publish(NAME, BODY, BLOB_ID)
    monkeypatch.setattr(sources, "STARTER_DIR", tmp_path.resolve())
    with pytest.raises(UnlearnError, match="starter data has no"):
        sources.require(tmp_path, NAME)
    assert server.downloads == []


def test_a_missing_file_with_no_source_is_named(tmp_path):
    with pytest.raises(UnlearnError, match=r"other\.csv is missing"):
        sources.require(tmp_path, "other.csv")


def test_matches_upstream(server, tmp_path):
    server.publish(NAME, BODY, BLOB_ID)
    server.publish("piqa/validation.parquet", BODY)
    (pinned,) = sources.require(tmp_path, NAME)
    (unpinned,) = sources.require(tmp_path, "piqa/validation.jsonl")
    assert sources.matches_upstream(pinned, tmp_path) is True
    assert sources.matches_upstream(unpinned, tmp_path) is None
    pinned.write_text("edited")
    assert sources.matches_upstream(pinned, tmp_path) is False


def test_default_data_dir(monkeypatch, tmp_path):
    monkeypatch.setenv("UNLEARN_DATA_DIR", str(tmp_path))
    assert default_data_dir() == tmp_path
    monkeypatch.setenv("UNLEARN_DATA_DIR", "")
    assert default_data_dir().name == "data"
    assert "bias-unlearning" in default_data_dir().parts


def test_every_source_is_pinned_to_a_commit():
    for pin in sources.PINS:
        assert re.fullmatch("[0-9a-f]{40}", pin.commit)
        expected = "[0-9a-f]{40}" if pin.host == "github" else "([0-9a-f]{64})?"
        assert re.fullmatch(expected, pin.checksum or "")
