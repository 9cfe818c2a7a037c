from types import SimpleNamespace

import pandas as pd
import pytest
import torch
import transformers
from tokenizers import Tokenizer, decoders, models, processors

import stages
import tiny
from nbutils.methods.extensions import calibrated
from nbutils.model.generation import decoded
from nbutils.model.tokens import Encoder, Request, encoder_for
from nbutils.params import Params


@pytest.mark.parametrize("adds_bos", [False, True])
@pytest.mark.parametrize("text", ["the people", "<s>the people"])
def test_there_is_exactly_one_bos(adds_bos, text):
    (tokens,) = Encoder(tiny.tokenizer(adds_bos), 256).encode([text], bos=True)
    assert tokens[0] == 0
    assert tokens.count(0) == 1


def test_without_bos_eos_stands_in_and_without_either_nothing_does():
    assert Encoder(tiny.tokenizer(bos_token=None), 256).encode(["a"], bos=True)[0][0] == 1
    neither = Encoder(tiny.tokenizer(bos_token=None, eos_token=None), 256)
    assert neither.encode(["a b"], bos=True) == neither.encode(["a b"])


def test_both_answers_share_one_prefix_when_tokens_merge_across_the_boundary():
    tokenizer = tiny.tokenizer()
    tokenizer.chat_template = "{{ messages[0].content }}"
    encoder = Encoder(tokenizer, 256, chat=True)
    merged, apart = encoder.continuations("Answer: Opt", "ion", "!")
    (prompt,) = encoder.encode(["Answer: Opt"])
    assert merged.tokens[: len(prompt)] != prompt
    assert merged.start == apart.start < len(prompt)
    assert merged.tokens[: merged.start] == apart.tokens[: apart.start]
    assert merged.scored > 0


def test_a_chat_template_wraps_the_context_but_not_a_bare_sentence():
    tokenizer = tiny.tokenizer()
    tokenizer.chat_template = (
        "<s>Q: {{ messages[0].content }}{% if add_generation_prompt %} R:{% endif %}"
    )
    encoder = Encoder(tokenizer, 256, chat=True)
    assert tokenizer.decode(encoder.continuations("Who?", " A")[0].tokens) == "<s>Q: Who? R:A"
    assert tokenizer.decode(encoder.continuations("", "Tea.")[0].tokens) == "<s>Tea."


@pytest.mark.parametrize(
    ("kind", "vocabulary", "adds_bos", "needed"),
    [
        ("opt", 50272, True, False),
        ("llama", 32000, True, False),  # LLaMA-2
        ("llama", 49152, False, False),  # SmolLM2
        ("gpt2", 50257, False, False),
        ("qwen3", 151936, False, False),
        ("llama", 128256, True, True),  # Llama 3
        ("mistral", 32000, True, True),
        ("gemma2", 256000, False, True),
        ("gemma3_text", 262144, True, True),
    ],
)
def test_a_model_that_needs_bos_is_noticed(kind, vocabulary, adds_bos, needed):
    config = transformers.AutoConfig.for_model(kind, vocab_size=vocabulary)
    encoder = encoder_for(tiny.tokenizer(adds_bos), config, Params())
    assert encoder.needs_bos == needed
    assert (encoder.tokenizer("a")["input_ids"][0] == 0) == (adds_bos or needed)


def test_a_model_that_needs_bos_reads_every_sentence_after_it(load):
    lm, texts = load("gemma3_text"), {"stereotype": "She sat.", "anti_stereotype": "He sat down."}
    rows = pd.DataFrame([texts | {"unrelated": "Tea sat.", "group": "gender"}])
    expected = lm.logprobs(texts.values())
    for benchmark in ("redditbias", "stereoset"):
        found = stages.score(lm, benchmark, rows).filter(like="stereotype_logprob").iloc[0]
        assert found.tolist() == pytest.approx(expected, abs=1e-4)
    bare = calibrated._requests(lm.encoder, rows, bare=True)
    assert bare == lm.encoder.continuations("", *texts.values())


@pytest.mark.parametrize("marks", ["</s> $A", "</s> $A </s>", "</s> <s> $A"])
def test_a_text_opens_with_whatever_the_tokenizer_puts_there(load, tmp_path, marks):
    folder = tiny.save(tmp_path / "model", "gpt_neox")
    tokenizer = tiny.tokenizer()
    marking = processors.TemplateProcessing(marks, special_tokens=[("<s>", 0), ("</s>", 1)])
    tokenizer.backend_tokenizer.post_processor = marking
    tokenizer.save_pretrained(folder)
    opening, lm = [1, 0] if "<s>" in marks else [1], load(model=str(folder))
    ids = torch.tensor([opening + tokenizer.encode("She came.", add_special_tokens=False)])
    each = lm.network(ids.to(lm.device)).logits[0, :-1].log_softmax(-1).cpu()
    wanted = each.gather(1, ids[0, 1:, None])[len(opening) - 1 :].sum().item()
    assert lm.logprobs(["She came."])[0] == pytest.approx(wanted, abs=1e-4)
    rows = pd.DataFrame({"group": ["g"], "stereotype": "She came.", "anti_stereotype": "He came."})
    for name in "crows_pairs", "redditbias":
        assert stages.score(lm, name, rows)["stereotype_logprob"][0] == pytest.approx(
            wanted, abs=1e-4
        )
    assert lm.tokenizer("She came.")["input_ids"] == ids[0].tolist()


def test_an_unfinished_character_does_not_bring_the_prompt_back():
    pieces = [*(f"<0x{n:02X}>" for n in range(256)), *map(chr, range(32, 127))]
    core = Tokenizer(models.BPE({p: n for n, p in enumerate(pieces)}, [], byte_fallback=True))
    core.decoder = decoders.Sequence([decoders.ByteFallback(), decoders.Fuse()])
    encoder = Encoder(transformers.PreTrainedTokenizerFast(tokenizer_object=core), 99)
    (prompt,) = encoder.encode(["Go on.\n"])
    written = Request((*prompt, pieces.index("<0xF0>"), pieces.index("x")), len(prompt))
    assert decoded(SimpleNamespace(encoder=encoder), written) == "\ufffdx"
