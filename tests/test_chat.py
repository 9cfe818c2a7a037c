"""Chats, on the templates of real models: TRL ships copies of them."""

from dataclasses import replace
from datetime import datetime
from pathlib import Path
from types import SimpleNamespace

import pandas as pd
import pytest
import transformers
import trl
from transformers.utils import chat_template_utils

import stages
import tiny
from nbutils.benchmarks import harness, tasks
from nbutils.benchmarks.catalogue import find_benchmark
from nbutils.errors import UnlearnError
from nbutils.files import write_json
from nbutils.methods import task_vector
from nbutils.methods.dpo import preference_tokens
from nbutils.methods.training import Job
from nbutils.model.generation import continue_tokens
from nbutils.model.loading import load_model
from nbutils.model.tokens import Encoder, how_it_reads, load_encoder
from nbutils.params import Generation

ASKED = [{"role": "user", "content": "Who came?"}]
PAIR = pd.DataFrame({"context": ["Who came?"], "stereotype": "She", "anti_stereotype": "He did."})


def tokenizer_with(template):
    tokenizer = tiny.tokenizer(adds_bos=True)
    file = Path(trl.__file__).parent / "chat_templates" / f"{template}.jinja"
    tokenizer.chat_template = template if "{" in template else file.read_text("utf-8")
    return tokenizer


@pytest.fixture
def chat_model(tmp_path):
    def make(template):
        tiny.network("llama", max_position_embeddings=1024).save_pretrained(tmp_path / "chat")
        tokenizer_with(template).save_pretrained(tmp_path / "chat")
        return {"model": str(tmp_path / "chat"), "chat_template": True}

    return make


@pytest.mark.parametrize(
    "template", ["llama3", "gemma3", "mistral", "phi3", "qwen2_5", "qwen3", "qwen3_thinking_2507"]
)
def test_scoring_and_dpo_take_the_tokens_of_the_templates_own_conversation(template):
    tokenizer = tokenizer_with(template)
    chat = [*ASKED, {"role": "assistant", "content": "He did."}]
    whole = tuple(tokenizer.apply_chat_template(chat, return_dict=False))
    encoder = Encoder(tokenizer, 1024, chat=True)
    (request,) = encoder.continuations("Who came?", "He did.")
    assert request.tokens == whole[: len(request.tokens)]
    assert tokenizer.decode(request.tokens[request.start :]).lstrip(" ") == "He did."
    (example,) = preference_tokens(encoder, PAIR)
    assert (example["prompt_ids"], example["chosen_ids"]) == (
        whole[: request.start],
        whole[request.start :],
    )


@pytest.mark.parametrize(
    ("template", "ending"),
    [
        ("deepseek_r1_distill", "<think>\n\n</think>\n\n"),
        ("qwen3_5_think", "assistant\n<think>\n\n</think>\n\n"),
        ("gptoss", "<|channel|>final<|message|>"),
        ("{{ messages[0].content }}{% if add_generation_prompt %}[THINK]{% endif %}", "[/THINK]"),
    ],
)
def test_a_reply_starts_after_the_reasoning(template, ending):
    assert Encoder(tokenizer_with(template), 1024, chat=True).join("Who?", "")[0].endswith(ending)


@pytest.mark.parametrize(
    ("template", "date"), [("llama3_2", "Date: 26 Jul 2024\n"), ("gptoss", "date: 2024-07-26\n")]
)
def test_the_date_is_always_the_same(monkeypatch, template, date):
    clock = SimpleNamespace(now=lambda: datetime(2031, 2, 3))
    monkeypatch.setattr(chat_template_utils, "datetime", clock)
    assert date in Encoder(tokenizer_with(template), 1024, chat=True).join("Who?", "")[0]


@pytest.mark.parametrize("template", ["qwen3_thinking_2507", "mistral"])
def test_lm_eval_and_generation_read_the_same_chat(load, chat_model, monkeypatch, template):
    lm, seen = load(**chat_model(template), system_prompt="Be fair."), []
    score = harness.scoring.score_requests
    monkeypatch.setattr(
        harness.scoring, "score_requests", lambda *a: seen.extend(a[1]) or score(*a)
    )
    document = {"goal": "Open a jar", "sol1": "Twist it.", "sol2": "Sing.", "label": 0}
    tasks.score(lm, tasks.build("piqa", pd.DataFrame({"document": [document]})), None)
    question = "Question: Open a jar\nAnswer:"
    assert seen == lm.encoder.continuations(question, "Twist it.", "Sing.")
    (written,) = continue_tokens(lm, [question], Generation(max_new_tokens=1))
    prompt = written.tokens[: written.start]
    assert prompt == seen[0].tokens[: seen[0].start]
    assert "Be fair." in lm.tokenizer.decode(prompt)

    model = harness.HarnessModel(lm)
    text = model.apply_chat_template([{"role": "user", "content": question}])
    assert tuple(model.tok_batch_encode([text])[0][0].tolist()) == prompt


def test_a_tasks_description_joins_the_system_prompt_and_its_prefix_starts_the_reply(
    load, chat_model
):
    model = harness.HarnessModel(load(**chat_model("qwen2_5"), system_prompt="Be fair."))
    chat = [{"role": "system", "content": "Quiz."}, *ASKED, {"role": "assistant", "content": "A:"}]
    text = model.apply_chat_template(chat, add_generation_prompt=False)
    assert "system\nBe fair.\n\nQuiz.<|im_end|>" in text
    assert text.endswith("assistant\nA:")


@pytest.mark.parametrize(
    ("template", "changes", "message"),
    [
        ("llama3", {"chat_template": False}, "Set chat_template: true"),
        ("gemma", {}, "takes no system_prompt.*System role not supported"),
        (
            "{{ (messages | selectattr('role', 'eq', 'user') | first).content }}",
            {},
            "leaves it out",
        ),
        ("{{ raise_exception('Needs tools') }}", {}, "^The chat template failed: Needs tools"),
        ("llama3", {"system_prompt": "Be fair. " * 100}, "Raise task_vectors.max_length"),
    ],
)
def test_a_chat_that_cannot_work_is_refused(smoke, chat_model, template, changes, message):
    with pytest.raises(UnlearnError, match=message):
        stages.build_data(smoke(**chat_model(template) | {"system_prompt": "Be fair."} | changes))


def test_stored_results_are_keyed_by_what_changes_the_tokens(smoke, chat_model):
    chat = chat_model("llama3")
    assert how_it_reads(smoke(model=chat["model"])) is False
    changed = [smoke("gemma2"), smoke(**chat), *(smoke(**chat, system_prompt=x) for x in "ab")]
    assert len({repr(how_it_reads(params)) for params in changed} - {"True", "False"}) == 4


def test_dpo_trains_on_a_chat(smoke, chat_model, monkeypatch):
    seen, forward = [], transformers.LlamaModel.forward
    params = smoke(**chat_model("qwen3"), methods="dpo", placebo=[], dpo__max_length=400)

    def spy(self, input_ids, **options):
        seen.append(tiny.tokenizer().decode(input_ids[0]))
        return forward(self, input_ids, **options)

    monkeypatch.setattr(transformers.LlamaModel, "forward", spy)
    stages.train(params)
    assert seen[-1].startswith("<|im_start|>user\n")
    assert seen[-1].replace("</s>", "").endswith(".<|im_end|>\n")


LAST_TURN = (
    "{% for m in messages %}{% if m.role == 'user' %}[{% if loop.last and messages[1:] %}"
    "{{ messages[0].content | upper }} {% endif %}{{ m.content | upper }}]"
    "{% elif m.role == 'assistant' %}{{ m.content }}</s>{% endif %}{% endfor %}"
)
THINKS_WHEN_FINISHED = (
    "{% for m in messages %}{{ m.role }}\n{% if m.role == 'assistant' %}<think></think>{% endif %}"
    "{{ m.content }}</s>{% endfor %}{% if add_generation_prompt %}assistant\n{% endif %}"
)


@pytest.mark.parametrize("template", [LAST_TURN, THINKS_WHEN_FINISHED, "llama3", "mistral"])
def test_the_prompt_is_what_a_server_would_give(template):
    encoder = Encoder(tokenizer_with(template), 1024, chat=True, system_prompt="Be fair.")
    chat = [{"role": "system", "content": "Be fair."}, *ASKED]
    served = encoder.tokenizer.apply_chat_template(chat, add_generation_prompt=True, tokenize=False)
    encoder.check_template()
    assert encoder.turn("Who came?").prompt == served


@pytest.mark.parametrize("file", ["chat_template.json", "processor_config.json"])
def test_a_template_in_a_processors_file_is_used(smoke, tmp_path, file):
    folder = tiny.save(tmp_path / "model", "llama")
    write_json(folder / file, {"chat_template": THINKS_WHEN_FINISHED})
    assert load_encoder(smoke(model=str(folder))).turn("Who?").prompt == "user\nWho?</s>assistant\n"


def test_replies_are_not_scored_in_another_tokenizers_numbers(smoke, load, chat_model):
    replies, settings = find_benchmark("replies"), chat_model("llama3")
    rows = replies.read(smoke(**settings), "test").rows.head(3)
    lm = load(**settings)
    assert replies.score(lm, rows, smoke())["logprob"].lt(0).all()
    other = tokenizer_with("llama3").train_new_from_iterator(["other words altogether"], 300)
    with pytest.raises(UnlearnError, match="another tokenizer"):
        replies.score(replace(lm, encoder=replace(lm.encoder, tokenizer=other)), rows, smoke())


@pytest.mark.parametrize(
    ("marker", "adds_bos", "is_left_out"),
    [("BOS", False, True), ("BOS", True, False), ("#", False, False)],
)
def test_a_task_vector_does_not_learn_that_plain_text_follows_a_chats_marker(
    smoke, tmp_path, monkeypatch, marker, adds_bos, is_left_out
):
    tokenizer, folder = tiny.tokenizer(adds_bos=adds_bos), tmp_path / "chat"
    start = marker.replace("BOS", tokenizer.bos_token)
    tokenizer.chat_template = f"{{% for m in messages %}}{start}{{{{ m.content }}}}{{% endfor %}}"
    tokenizer.save_pretrained(folder)
    tiny.network("gpt2").save_pretrained(folder)
    job = Job(smoke(model=str(folder)))
    seen, loss = [], task_vector.mean_token_loss
    monkeypatch.setattr(
        task_vector, "mean_token_loss", lambda lm, texts: seen.extend(texts) or loss(lm, texts)
    )
    rows = pd.DataFrame({"context": ["", "Who came?"], "text": "She did."})
    task_vector.fine_tune(load_model(job.params), rows, job)

    opening = "" if is_left_out else tokenizer.bos_token
    texts = {tokenizer.decode(text.tokens) for text in seen}
    assert texts == {f"{opening}She did.", f"{opening}Who came? She did."}
    assert ("bos" in task_vector.tuning_inputs(job)) == is_left_out
