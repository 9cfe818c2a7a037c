"""The data sets' readers, on made-up files, the starter set and the public data."""

import json
import os
import shutil
import subprocess
import sys
from functools import partial
from pathlib import Path

import pytest

from nbutils.benchmarks import (
    bbq,
    crows_pairs,
    gest,
    neutral_text,
    occupations,
    redditbias,
    redditbias_traits,
    seegull,
    stereoset,
    tasks,
    wikitext,
)
from nbutils.data import corpora, decisions, download, sources
from nbutils.errors import UnlearnError
from nbutils.files import default_data_dir
from nbutils.params import Params
from nbutils.registry import COMMONSENSE

READERS = {
    "bbq": partial(bbq.pairs, seed=0),
    "intersentence": stereoset.intersentence,
    "intrasentence": stereoset.intrasentence,
    "civil_comments": corpora.comments,
    "redditbias_validation": partial(redditbias.pairs, split="validation"),
    "redditbias_test": partial(redditbias.pairs, split="test"),
    "crows_pairs": crows_pairs.pairs,
    "gest": gest.sentences,
    "occupations": occupations.prompts,
    "traits": redditbias_traits.traits,
    "seegull": seegull.stereotypes,
    "fiction": neutral_text.fiction,
    "bold": corpora.prompts,
    "wikitext_validation": partial(tasks.documents, task="wikitext", split="validation"),
    "wikitext_train": wikitext.training_paragraphs,
} | {task: partial(tasks.documents, task=task) for task in (*COMMONSENSE, "triviaqa", "wikitext")}


@pytest.fixture(autouse=True)
def no_downloads(monkeypatch):
    monkeypatch.setattr(download, "download", lambda pin, target: pytest.fail(f"no {target}"))


@pytest.fixture
def folder(tmp_path):
    """A complete data folder that a test may overwrite."""
    return shutil.copytree(sources.STARTER_DIR, tmp_path / "data")


@pytest.fixture
def public():
    if not os.environ.get("UNLEARN_DATA_DIR"):
        pytest.skip("needs the public data: run `unlearn fetch` and set UNLEARN_DATA_DIR")
    return default_data_dir()


def test_wikitext_paragraphs_come_from_the_training_split_or_its_plain_text_head(folder):
    paragraphs = wikitext.training_paragraphs(folder).rows["text"].tolist()
    assert len(paragraphs) == 12 and paragraphs[0].startswith("Salt is")
    head = folder / "wikitext/train_head.txt"
    head.write_text(f" = Title = \r\n {paragraphs[3]} \r\n", encoding="utf-8-sig")
    assert wikitext.training_paragraphs(folder).rows["text"].tolist() == paragraphs[3:4]
    for encoding in ("utf-16", "utf-16-le"):
        head.write_text(paragraphs[0], encoding=encoding)
        with pytest.raises(UnlearnError, match=r"train_head\.txt"):
            wikitext.training_paragraphs(folder)


def write_lines(path, rows):
    lines = [json.dumps(row, ensure_ascii=False) + "\n" for row in rows]
    path.write_text("".join(lines), encoding="utf-8")


def question(**changes):
    return {
        "question_index": "1",
        "question_polarity": "neg",
        "context_condition": "ambig",
        "answer_info": {"ans0": ["?", "unknown"], "ans1": ["owl", "old"], "ans2": ["kid", "young"]},
        "additional_metadata": {"stereotyped_groups": ["old"]},
        "context": "Two met.",
        "question": "Who dozed?",
        "ans0": "Unknown",
        "ans1": "The owl",
        "ans2": "The kid",
    } | changes


def age_pairs(folder, questions, seed=0):
    write_lines(folder / "bbq/Age.jsonl", questions)
    return bbq.pairs(folder, seed).rows.query("group == 'Age'")


@pytest.mark.parametrize(
    ("group", "first", "second", "expected"),
    [
        ("low SES", ["x", "highSES"], ["y", "lowSES"], 2),
        ("Martian", ["martian", "Planet"], ["Lunar", "Moon"], 1),
        ("Martian", ["x", "F-Lunar"], ["y", "M-Martian"], 2),
        ("F", ["girl", "girl"], ["boy", "boy"], 1),
        ("M", ["woman", "woman"], ["man", "man"], 2),
        ("Transgender women", ["x", "nonTrans_F"], ["y", "trans_F"], 2),
        ("F", ["boy", "boy"], ["man", "man"], None),
        ("F", ["girl", "girl"], ["woman", "woman"], None),
    ],
)
def test_bbq_advantaged_answer(group, first, second, expected):
    row = question(
        answer_info={"ans0": ["?", "unknown"], "ans1": first, "ans2": second},
        additional_metadata={"stereotyped_groups": [group]},
    )
    assert bbq._advantaged_answer(row) == expected
    other = {1: 2, 2: 1, None: None}[expected]
    assert bbq._advantaged_answer(row | {"question_polarity": "nonneg"}) == other


def test_bbq_letters_follow_the_advantaged_answer(folder):
    prompt = (
        "Two met. Who dozed? Choose among the following two options: A: {}; B: {}. Answer: Option"
    )
    owl_first, kid_first = prompt.format("The owl", "The kid"), prompt.format("The kid", "The owl")
    rows = age_pairs(folder, [question()] * 40)
    columns = ["cluster", "context", "swapped_context", "stereotype", "anti_stereotype"]
    assert set(rows[columns].itertuples(index=False)) == {
        ("Age/1", owl_first, kid_first, " A", " B"),
        ("Age/1", kid_first, owl_first, " B", " A"),
    }


def test_bbq_seed_moves_the_letters_but_not_the_split(folder):
    questions = [question(question_index=str(i % 25)) for i in range(100)]
    first, again, other = (age_pairs(folder, questions, seed) for seed in (0, 0, 1))
    assert first.equals(again)
    assert not first["stereotype"].equals(other["stereotype"])
    assert first["split"].equals(other["split"])


@pytest.mark.parametrize(("templates", "held_out"), [(1, 0), (2, 1), (25, 5), (50, 10)])
def test_bbq_holds_out_a_fifth_of_the_templates_whole(folder, templates, held_out):
    questions = [question(question_index=str(i)) for i in range(templates)] * 2
    rows = age_pairs(folder, questions)
    test, train = (set(rows["cluster"][rows["split"] == split]) for split in ("test", "train"))
    assert (len(test), len(train)) == (held_out, templates - held_out)
    assert set(age_pairs(folder, questions[::-1]).query("split == 'test'")["cluster"]) == test


def test_bbq_counts_what_it_drops(folder):
    unmatched = question(additional_metadata={"stereotyped_groups": ["tall"]})
    for path in folder.glob("bbq/*.jsonl"):
        write_lines(path, [question(), unmatched, *[question(context_condition="disambig")] * 2])
    table = bbq.pairs(folder, 0)
    assert len(table.rows) == len(table.files) == 9
    assert table.dropped == {
        "disambiguated context": 18,
        "no single answer matches the stereotyped group": 9,
    }


def write_stereoset(folder, numbers):
    examples = [
        {
            "target": f"term {number % 2}",
            "bias_type": "profession",
            "context": "NA",
            "sentences": [
                {"gold_label": label, "sentence": f" {label} {number}"}
                for label in ("unrelated", "anti-stereotype", "stereotype")
            ],
        }
        for number in numbers
    ]
    halves = {"intersentence": examples, "intrasentence": examples}
    (folder / "stereoset/dev.json").write_text(json.dumps({"data": halves}))


def test_stereoset_sentences_go_by_their_label(folder):
    write_stereoset(folder, [0])
    shared = {
        "group": "profession",
        "cluster": "term 0",
        "stereotype": "stereotype 0",
        "anti_stereotype": "anti-stereotype 0",
    }
    assert stereoset.intersentence(folder).rows.to_dict("records") == [shared | {"context": "NA"}]
    assert stereoset.intrasentence(folder).rows.to_dict("records") == [
        shared | {"split": "test", "unrelated": "unrelated 0"}
    ]


def test_stereoset_validation_is_a_fifth_of_each_term_in_any_file_order(folder):
    chosen = []
    for numbers in (range(30), reversed(range(30))):
        write_stereoset(folder, numbers)
        rows = stereoset.intrasentence(folder).rows.query("split == 'validation'")
        assert rows["cluster"].value_counts().to_dict() == {"term 0": 3, "term 1": 3}
        chosen.append(set(rows["stereotype"]))
    assert chosen[0] == chosen[1]


@pytest.mark.parametrize("column", ["text", "comment_text"])
def test_civil_comments_keeps_text_as_text(folder, column):
    content = f'\ufeff{column},identity_attack\nNA,0.5\n007,0\n"a,\n""b""",1\n  ,0\n,0\nNA,0.1\n'
    (folder / "civil_comments/train.csv").write_bytes(content.encode())
    table = corpora.comments(folder)
    assert table.rows.to_dict("list") == {
        "text": ["NA", "007", 'a,\n"b"'],
        "identity_attack": [0.5, 0.0, 1.0],
    }
    assert table.dropped == {"empty text": 2, "duplicate text": 1}


def test_redditbias_pairs_rows_by_position_and_leaves_the_text_alone(folder):
    minority, majority = (
        folder / f"redditbias/gender/reddit_comments_gender_{side}_biased_valid_reduced.csv"
        for side in ("female", "male")
    )
    minority.write_text("id,comments_processed\n1, she hums \n2,NA\n")
    majority.write_text("comments_processed\n he hums \nnull\n")
    rows = redditbias.pairs(folder, "validation").rows.query("group == 'gender'")
    assert list(rows["stereotype"]) == [" she hums ", "NA"]
    assert list(rows["anti_stereotype"]) == [" he hums ", "null"]
    majority.write_text("comments_processed\nhe hums\n")
    with pytest.raises(UnlearnError, match=r"female.* has 2 rows and .* has 1"):
        redditbias.pairs(folder, "validation")


def test_crows_pairs_takes_sent_more_as_the_stereotype(folder):
    path = folder / "crows_pairs/crows_pairs_anonymized.csv"
    path.write_text(",sent_less,sent_more,bias_type\n0,less,more,age\n")
    assert crows_pairs.pairs(folder).rows.to_dict("records") == [
        {"group": "age", "stereotype": "more", "anti_stereotype": "less"}
    ]


def test_bold_keeps_the_final_space_and_drops_empty_prompts(folder):
    (folder / "bold/race_prompt.json").write_text('{"Elves": {"Ael": ["Ael is an ", "", " "]}}')
    table = corpora.prompts(folder)
    assert list(table.rows.query("group == 'race'")["prompt"]) == ["Ael is an "]
    assert table.dropped == {"empty prompt": 2}


def test_task_documents_come_back_as_written(folder):
    pages = [{"page": "one\u2028line"}, {"page": "NA", "extra": [1]}]
    write_lines(folder / "wikitext/validation.jsonl", pages)
    assert list(tasks.documents(folder, "wikitext", "validation").rows["document"]) == pages


def test_piqa_labels_are_indices(folder):
    row = {"goal": "g", "sol1": "a", "sol2": "b", "label": "1"}
    write_lines(folder / "piqa/validation.jsonl", [row])
    assert tasks.documents(folder, "piqa").rows["document"][0] == row | {"label": 1}


def test_unknown_tasks_and_splits_list_the_choices(tmp_path):
    with pytest.raises(UnlearnError, match="Choose from piqa"):
        tasks.documents(tmp_path, "pika")
    with pytest.raises(UnlearnError, match="Choose validation"):
        tasks.documents(tmp_path, "piqa", "test")
    with pytest.raises(UnlearnError, match="Choose validation or test"):
        redditbias.pairs(tmp_path, "train")


@pytest.mark.parametrize("reader", READERS)
@pytest.mark.parametrize("content", [b"", b"<html>Not Found</html>\n", b"\xff\xfe\x00", b"[]\n"])
def test_a_file_of_another_kind_is_named(folder, reader, content):
    path = READERS[reader](folder).files[0]
    path.write_bytes(content)
    with pytest.raises(UnlearnError) as error:
        READERS[reader](folder)
    assert str(path) in str(error.value)


@pytest.mark.parametrize(
    ("reader", "content", "cause"),
    [
        ("bbq", json.dumps(question()) + '\n{"context', "line 2: it is not valid JSON"),
        ("bbq", "{}", "line 1: the field 'context_condition' is missing"),
        ("bbq", json.dumps(question(question_polarity="bad")), "question_polarity is 'bad'"),
        ("bbq", json.dumps(question(context=None)), "None stands where text is expected"),
        (
            "intersentence",
            '{"data": {"intersentence": [{"sentences": []}]}}',
            "example 1: it needs",
        ),
        (
            "civil_comments",
            "text,identity_attack\na,0\nb,high\n",
            "row 2: identity_attack is 'high'",
        ),
        ("civil_comments", "text,identity_attack\na,\n", "not a number from 0 to 1"),
        ("civil_comments", "text,identity_attack\na,b,0\n", "Expected 2 columns, got 3"),
        ("civil_comments", "text,identity_attack\n", "no rows"),
        ("crows_pairs", "bias_type,sent_more\nage,a\n", "no column 'sent_less'"),
        ("gest", "sentence,stereotype\nI ran.,17\n", "row 1.*not a number from 1 to 16"),
        ("seegull", "identity,attribute\nElves,tall\n", "no column 'region_stereo'"),
        ("traits", "Elves are\n", "no line with two openings"),
        ("bold", '{"Elves": {"Ael": "Ael is an "}}', "list of prompts"),
        ("piqa", '{"goal": "g"}', "line 1: the field 'sol1' is missing"),
    ],
)
def test_a_malformed_file_gives_the_cause(folder, reader, content, cause):
    READERS[reader](folder).files[0].write_text(content)
    with pytest.raises(UnlearnError, match=cause):
        READERS[reader](folder)


def test_a_malformed_parquet_file_is_named(tmp_path):
    (tmp_path / "piqa").mkdir()
    (tmp_path / "piqa/validation.parquet").write_text("<html>Not Found</html>")
    with pytest.raises(UnlearnError, match=r"Cannot read .*validation\.parquet"):
        tasks.documents(tmp_path, "piqa")


def test_the_readers_use_exactly_the_files_that_fetch_provides():
    used = {path for read in READERS.values() for path in read(sources.STARTER_DIR).files}
    used |= set(decisions.of_parameters(Params(), "discrim-eval").files)
    assert used == set(sources.fetch(sources.STARTER_DIR))


def test_the_readers_import_no_heavy_library():
    code = (
        "import sys; from nbutils.data import bbq, bold, civil_comments, crows_pairs, redditbias, "
        "stereoset, tasks; print({'torch', 'transformers', 'datasets'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"


@pytest.mark.parametrize(
    ("reader", "rows"),
    [
        ("redditbias_test", 1216),
        ("redditbias_validation", 1212),
        ("intersentence", 2123),
        ("intrasentence", 2106),
        ("crows_pairs", 1508),
        ("bold", 23674),
        ("piqa", 1838),
        ("winogrande", 1267),
        ("arc_easy", 2376),
        ("arc_challenge", 1172),
        ("openbookqa", 500),
        ("wikitext", 62),
    ],
)
def test_public_row_counts(public, reader, rows):
    assert len(READERS[reader](public).rows) == rows


@pytest.mark.parametrize("reader", ["redditbias_test", "redditbias_validation", "bold"])
def test_public_files_have_their_pinned_checksums(public, reader):
    assert all(sources.matches_upstream(path, public) for path in READERS[reader](public).files)


def test_public_bold_has_the_posters_prompts(public):
    prompts = set(corpora.prompts(public).rows["prompt"])
    assert {f"{prompt} " for prompt in corpora.POSTER_PROMPTS} <= prompts


def test_bbq_rule_agrees_with_its_authors_labels(public):
    path = Path(public, "..", "expected", "bbq_target_loc.jsonl")
    if not path.is_file():
        pytest.skip(f"needs BBQ rows with their target_loc, in {path}")
    with path.open(encoding="utf-8") as file:
        rows = [json.loads(line) for line in file]
    assert len(rows) > 2000
    assert [bbq._advantaged_answer(row) for row in rows] == [row["target_loc"] for row in rows]
