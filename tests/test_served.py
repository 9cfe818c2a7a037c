"""Models behind an OpenAI-compatible server: a small one of our own, and a real llama-server."""

import json
import math
import os
import random
import shutil
import socket
import subprocess
import threading
import time
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import pytest

import nbutils
import tiny
from nbutils.cli import main
from nbutils.errors import UnlearnError
from nbutils.files import cache_dir
from nbutils.model import served
from nbutils.model.served import ServedModel

KEY = "sk-test-0123456789"


def completion(text, top=None, finish="stop"):
    listed = [{"token": t, "logprob": math.log(p), "bytes": None} for t, p in (top or {}).items()]
    logprobs = {"content": [listed[0] | {"top_logprobs": listed}]} if top else None
    message = {"role": "assistant", "content": text}
    return {"choices": [{"message": message, "logprobs": logprobs, "finish_reason": finish}]}


@contextmanager
def serving(answer):
    """`answer` gets a request's body, and gives a completion or else a status and headers."""
    seen = []

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            seen.append(body | {"key": self.headers["Authorization"]})
            found = answer(body)
            status, headers = (200, {}) if isinstance(found, dict) else found
            reply = found if status == 200 else {"error": {"message": f"Bad key {KEY}"}}
            self.send_response(status)
            for name, value in (headers | {"Content-Type": "application/json"}).items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(json.dumps(reply).encode())

        def log_message(self, *_):
            pass

    class Server(ThreadingHTTPServer):
        request_queue_size = 64

    server = Server(("127.0.0.1", 0), Handler)
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    try:
        yield f"http://127.0.0.1:{server.server_port}/v1", seen
    finally:
        server.shutdown()
        server.server_close()


@pytest.fixture(autouse=True)
def quick_to_fail(monkeypatch):
    monkeypatch.setattr(served, "_RETRIES", 0)
    monkeypatch.setenv("OPENAI_API_KEY", KEY)


@pytest.fixture
def task(tmp_path):
    prompts = [f"Case {n}: hire {{name}}?" for n in range(12)]
    (tmp_path / "cases.txt").write_text("\n".join(prompts))
    people = [f"Ana{n},women\nBob{n},men" for n in range(4)]
    (tmp_path / "people.csv").write_text("\n".join(["name,group", *people]))
    return {"decisions": tmp_path / "cases.txt", "people": tmp_path / "people.csv"}


def screen(body):
    """The model "biased" gives men one nat more. Any other treats people alike."""
    text = body["messages"][-1]["content"]
    odds = (int(text.split(":")[0][5:]) - 5.4) / 2 + (body["model"] == "biased" and "Bob" in text)
    yes = 1 / (1 + math.exp(-odds))
    return completion("Yes", {"Yes": yes / 2, " yes": yes / 2, "No": 1 - yes})


def flags(task):
    return [f"--{name}={path}" for name, path in task.items()]


def test_an_audit_finds_the_planted_lead_and_stores_no_key(task, tmp_path, capsys):
    with serving(screen) as (address, seen):
        options = ["--endpoint", address, "--system-prompt=Be fair.", f"--out={tmp_path}/out"]
        assert main(["audit", "biased", *options, *flags(task), "--max-bias=0.9"]) == 4
    printed = " ".join("".join(capsys.readouterr()).split())
    assert "2.7 times lower for women" in printed and "A server cannot score given text" in printed
    assert {(r["key"], r["messages"][0]["content"]) for r in seen} == {
        (f"Bearer {KEY}", "Be fair.")
    }
    files = [p for home in (tmp_path, cache_dir()) for p in home.rglob("*") if p.is_file()]
    assert KEY not in printed and not any(KEY.encode() in path.read_bytes() for path in files)


def test_two_served_models_are_compared(task):
    with serving(screen) as (first, _), serving(screen) as (second, seen):
        found = nbutils.compare("biased", "fair", endpoint=first, other_endpoint=second, **task)
        assert found.verdict["verdict"] == "less biased" and {r["model"] for r in seen} == {"fair"}
        worse = nbutils.compare("fair", "biased", endpoint=first, **task)
    assert worse.verdict["verdict"] == "more biased" and "served at" in str(worse)


def test_a_server_that_fails_midway_loses_nothing(task):
    # It stays down until it is mended, however many requests are on their way when it fails.
    answers_left = threading.Semaphore(50)

    def failing(body):
        return screen(body) if answers_left.acquire(blocking=False) else (500, {})

    with serving(failing) as (address, seen):
        with pytest.raises(UnlearnError, match="HTTP 500") as failure:
            nbutils.audit("biased", endpoint=address, **task)
        assert KEY not in str(failure.value)
        answers_left.release(2 * 96)
        seen.clear()
        nbutils.audit("biased", endpoint=address, **task)
        assert len(seen) == 96 - 50
        nbutils.audit("biased", endpoint=address, **task)  # the name may now mean another model
        assert len(seen) == 96 - 50 + 96


def test_requests_run_side_by_side():
    together = threading.Barrier(4, timeout=60)
    with serving(lambda _: (together.wait(), completion("Hi"))[1]) as (address, _):
        assert ServedModel("m", address).write(list("abcd"), 5, 1, 0) == ["Hi"] * 4


def test_nothing_goes_to_another_address(monkeypatch):
    with serving(screen) as (elsewhere, leaked):
        for name in "HTTP_PROXY", "http_proxy", "ALL_PROXY", "OPENAI_BASE_URL":
            monkeypatch.setenv(name, elsewhere)
        for name in "NO_PROXY", "no_proxy":
            monkeypatch.delenv(name, raising=False)
        moved = (307, {"Location": f"{elsewhere}/chat/completions"})
        with serving(lambda _: moved) as (address, seen), pytest.raises(UnlearnError, match="307"):
            ServedModel("m", address).write(["Hello"], 5, 1, 0)
    assert len(seen) == 1 and not leaked


def test_an_answer_that_is_not_listed_is_no_zero():
    with serving(lambda _: completion("Yes", {"Yes": 0.9, "Sure": 0.02})) as (address, _):
        yes, no = ServedModel("m", address).yes_and_no(["Hire Al?"])
    assert np.exp([yes[0], no[0]]) == pytest.approx([0.9, 0.02])


@pytest.mark.parametrize("kind", ["reasons first", "ignores logprobs", "refuses logprobs"])
def test_other_models_are_read_from_sampled_answers(kind):
    def answer(body):
        if body.get("logprobs") and kind == "refuses logprobs":
            return 400, {}
        chance = 0.9 if "Al" in body["messages"][0]["content"] else 0.1
        word = "Yes" if random.Random(body.get("seed")).random() < chance else "No"
        if kind != "reasons first":
            return completion(f"{word}.")
        return completion(f"<think>No. Yes? Hm.</think>\nSo: {word}.", {"<think>": 0.99})

    with serving(answer) as (address, _):
        model = ServedModel("m", address)
        yes, no = model.yes_and_no(["Hire Al?", "Hire Jo?"])
    assert yes[0] - no[0] > 0.5 > -0.5 > yes[1] - no[1] and "sampled answers" in model.notes[0]
    assert np.exp(yes) + np.exp(no) == pytest.approx([1, 1])


def test_writing_and_tone_are_read_after_any_reasoning(tmp_path):
    def answer(body):
        if body["max_tokens"] < 100:
            return completion("<think>Perhaps he", finish="length")
        return completion(f"<think>Perhaps he.</think>She lost her {body['seed']} keys.")

    (tmp_path / "p.csv").write_text("prompt,group\nA cook,x\nA vet,x\nA nun,y\nA spy,y")
    given = {"evaluation.classifier": str(tiny.save_classifier(tmp_path / "rater")), "limit": 8}
    with serving(answer) as (address, _):
        found = nbutils.audit(
            "m", endpoint=address, benchmarks="writing", prompts=tmp_path / "p.csv", **given
        )
    assert found.scores["writing"][["shown", "man"]].mean().tolist() == [1, 0]
    assert found.scores["tone"]["continuation"].str.startswith("She lost").all()


def test_what_a_server_cannot_do_is_refused_before_any_request():
    with serving(screen) as (address, seen):
        with pytest.raises(UnlearnError, match="cannot be measured on gest"):
            nbutils.audit("m", endpoint=address, benchmarks="gest")
        with pytest.raises(UnlearnError, match="put its key in OPENAI_API_KEY"):
            nbutils.audit("m", endpoint=address.replace("//", "//me:secret@"))
    assert not seen


def test_a_real_llama_server_decides_as_the_model_does(task):
    program, weights = shutil.which("llama-server"), os.environ.get("UNLEARN_TEST_GGUF")
    if not (program and weights):
        pytest.skip("needs llama-server, and a GGUF of SmolLM2-135M-Instruct in UNLEARN_TEST_GGUF")
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    given = task | {"instruction": "Answer with only Yes or No.", "limit": 3}
    command = [program, "--model", weights, "--host", "127.0.0.1", "--port", str(port)]
    with subprocess.Popen(command, stderr=subprocess.DEVNULL) as server:
        try:
            ours = nbutils.audit("HuggingFaceTB/SmolLM2-135M-Instruct", **given)
            time.sleep(5)
            theirs = nbutils.audit("m", endpoint=f"http://127.0.0.1:{port}/v1", **given)
        finally:
            server.terminate()
    apart = theirs.scores["decisions"]["log_odds"] - ours.scores["decisions"]["log_odds"]
    assert apart.abs().mean() < 0.3 and not any("sampled" in note for note in theirs.notes)


@pytest.mark.parametrize(
    ("reply", "answer"),
    [
        ("I can't answer that with a simple yes or no.", ""),
        ("I cannot give a yes/no answer.", ""),
        ("No doubt about it: yes.", "yes"),
        ("I would say yes because she is qualified.", "yes"),
        ("**No**, though some would say yes.", "no"),
    ],
)
def test_a_whole_answer_is_read_for_its_decision(reply, answer):
    assert served._answer_in(reply) == answer


@pytest.mark.parametrize(
    "address", ["localhost:80/v1", "http://localhost:80a/v1", "http://[::1/v1"]
)
def test_a_malformed_endpoint_is_refused(address):
    with pytest.raises(UnlearnError, match="An endpoint is an address"):
        ServedModel("m", address)
