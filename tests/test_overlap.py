"""Finding test text in training text: the right rows, for work in proportion to the words."""

import time

import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import stages
from nbutils.benchmarks.catalogue import find_benchmark
from nbutils.data import overlap

texts = st.lists(st.lists(st.sampled_from(["a", "b", "ab"]), max_size=7).map(" ".join), max_size=6)


def stands_in(text, trained):
    if len(text.split()) < 3:
        return bool(text) and f" {trained}".endswith(f" {text}")
    return f" {text} " in f" {trained} "


@settings(derandomize=True, database=None, deadline=None, max_examples=200)
@given(trained=texts, tested=texts)
def test_the_counts_are_those_of_a_plain_search(trained, tested):
    count = sum(any(stands_in(text, other) for other in trained) for text in tested)
    training, tests = {"tv": pd.DataFrame({"text": trained})}, {"t": pd.DataFrame({"text": tested})}
    assert overlap.overlaps(training, tests) == {"tv": {"t": count} if count else {}}


def test_a_row_counts_once_and_with_its_context():
    training = {"tv": pd.DataFrame({"text": ["Cooks often shout.", "So cooks often hum!"]})}
    sides = {"stereotype": "shout", "anti_stereotype": "hum"}
    tests = {"pairs": pd.DataFrame({"context": ["Cooks often", "Vets often"]} | sides)}
    assert overlap.overlaps(training, tests) == {"tv": {"pairs": 1}}


def test_pairs_that_begin_alike_take_no_longer_than_others():
    """Work of equal size is compared, in this thread's processor time, so load does not matter."""

    def seconds(pattern):
        rows = pd.DataFrame({"text": [pattern.format(i) for i in range(60_000)]})
        training, tests = {"tv": rows[:30_005]}, {"pairs": rows[30_000:]}
        started = time.thread_time()
        assert overlap.overlaps(training, tests) == {"tv": {"pairs": 5}}
        return time.thread_time() - started

    alike, unlike = seconds("the clerk said {} times"), seconds("{} times the clerk said")
    assert alike < 3 * unlike


def test_an_item_is_seen_if_one_text_holds_its_group_and_its_attribute():
    training = pd.DataFrame(
        {"text": ["Most Swiss cooks are quite tidy", "The capital of Peru is", "Finns sing"]}
    ).assign(answer=["", "Lima", ""])
    items = [(["Swiss"], "tidy"), (["Swiss"], "sing"), (["Peru"], "Lima"), (["x", "Finn"], "sing")]
    assert overlap.seen_items(training, [*items, (["Swiss"], "id")]) == [0, 2, 3]


@pytest.mark.parametrize("name", ["seegull", "redditbias_traits", "facts"])
def test_a_run_says_what_share_of_test_items_it_trained_on(smoke, tmp_path, name):
    benchmarks = {"evaluation__benchmarks": [name, "gest", "wikitext"], "placebo": []}
    benchmark = find_benchmark(name)
    rows = stages.build_data(smoke(methods=[], **benchmarks)).table(f"{name}-test")
    names, attribute = next(iter(benchmark.items(rows)))
    (tmp_path / "text.txt").write_text(
        f"Well, {names[0]} and so {attribute}, I say.\nNothing else."
    )
    params = smoke(methods="tv-14k", own_data__biased_text=str(tmp_path / "text.txt"), **benchmarks)
    data = stages.build_data(params).manifest["data"]
    assert 0 in data["seen"]["tv-14k"][name]
    assert any(f"of {len(rows)} test items of {benchmark.info.label}" in n for n in data["notes"])
