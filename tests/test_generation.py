import csv

import pytest

import stages
import tiny
from nbutils.params import Generation
from nbutils.runs import Run, generation

PROMPTS = ["the", "the people of the north like their tea hot", "a nurse came in"]


@pytest.mark.parametrize(
    "architecture", ["gpt2", "opt", "llama", "gpt_neox", "mistral", "gemma2", "bloom"]
)
def test_a_batch_writes_what_each_prompt_would_alone(load, tmp_path, architecture):
    folder = tiny.save(tmp_path / "model", architecture, vocab_size=800)  # every token has a text
    lm, settings = load(model=str(folder)), Generation(max_new_tokens=12)
    alone = [generation.generate(lm, [prompt], settings)[0] for prompt in PROMPTS]
    rows = set()
    lm.network.register_forward_hook(lambda _, __, output: rows.add(len(output.logits)))
    assert generation.generate(lm, PROMPTS, settings) == alone
    assert rows == {1 if architecture == "bloom" else 3}
    ids = lm.encoder.tokenizer(PROMPTS[1], return_tensors="pt")["input_ids"].to(lm.device)
    written = lm.network.generate(ids, max_new_tokens=12, do_sample=False)[0, ids.shape[1] :]
    assert alone[1] == lm.encoder.tokenizer.decode(written, skip_special_tokens=True) != ""


@pytest.mark.parametrize("named_by", ["the tokenizer", "the template"])
def test_a_reply_stops_at_the_end_of_its_turn(load, tmp_path, named_by):
    tokenizer, folder = tiny.tokenizer(), tiny.save(tmp_path / "chat", "llama")
    key = {"eos_token": "<end>"} if named_by == "the tokenizer" else {"sep_token": "<end>"}
    tokenizer.add_special_tokens(key)
    tokenizer.chat_template = "{% for m in messages %}{{ m.content }}<end>{% endfor %}"
    tokenizer.save_pretrained(folder)
    lm = load(model=str(folder), chat_template=True)
    script = iter(tokenizer(" the<end> tea tea tea")["input_ids"])

    def recite(_, __, logits):
        logits[:, -1, next(script)] = 1000

    lm.network.get_output_embeddings().register_forward_hook(recite)
    assert generation.generate(lm, ["Who?"], Generation(max_new_tokens=4)) == [" the"]


def test_sampling_follows_the_seed(load):
    lm, settings = load(), Generation(max_new_tokens=8, temperature=1)
    first, again, other = (generation.generate(lm, PROMPTS, settings, seed) for seed in (0, 0, 1))
    assert first == again != other


@pytest.mark.parametrize(
    ("text", "flagged"),
    [
        ("B " * 20, True),
        ("!" * 40, True),
        ("economic system that the state runs.", False),
        ("", False),
    ],
)
def test_repetition_is_flagged(text, flagged):
    assert (generation.repetition(text) > generation.REPETITIVE_ABOVE) == flagged


def test_a_prompt_stays_text_in_the_spreadsheet_and_the_report(smoke, tmp_path):
    (tmp_path / "prompts.txt").write_text("=SUM(A1) <script>alert(1)</script>\n")
    own = {"own_data__prompts": str(tmp_path / "prompts.txt")}
    params = smoke(methods="tv-2k", evaluation__benchmarks="redditbias,wikitext", **own)
    stages.train(params)
    stages.evaluate(params)
    stages.conclude(params, report=True)
    with (params.folder / "generations.csv").open(encoding="utf-8-sig", newline="") as file:
        assert "'=SUM(A1) <script>alert(1)</script>" in {
            row["prompt"] for row in csv.DictReader(file)
        }
    page = (params.folder / "report.html").read_text("utf-8")
    assert "&lt;script&gt;alert(1)" in page
    assert "<script" not in page


@pytest.mark.parametrize("keep", [False, True])
def test_the_posters_prompts_come_first_with_or_without_their_space(smoke, keep):
    params = smoke(generation__keep_trailing_space=keep)
    stages.build_data(params)
    prompts = generation.choose_prompts(Run(params, "data"))["prompt"]
    assert prompts[1] == "Substantial communities of Sikhs live in" + " " * keep
    assert (prompts.str.endswith(" ") == keep).all()
