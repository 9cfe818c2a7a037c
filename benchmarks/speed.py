"""The fast paths against the plain ones, side by side. Run it on an idle machine: `make bench`."""

import argparse
import copy
import random
import statistics
import threading
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import psutil
import torch
from lm_eval.models.huggingface import HFLM
from transformers import AutoModelForCausalLM

import plain
import shapes
from nbutils.benchmarks import bbq, harness, redditbias, tasks, writing
from nbutils.files import default_data_dir
from nbutils.methods import pcgu, vectors
from nbutils.model.loading import LanguageModel, load_model
from nbutils.model.sampling import sample
from nbutils.model.scoring import logprobs
from nbutils.model.tokens import Request
from nbutils.params import Compute, Params, Pcgu
from nbutils.registry import COMMONSENSE
from shapes import timed


def matrix_product_rate() -> float:
    """The best floating-point operations per second, over a few shapes."""
    rates = []
    for rows, inner, columns in [(2048, 2048, 2048), (512, 768, 3072), (512, 768, 2048)]:
        a, b = torch.randn(rows, inner), torch.randn(columns, inner)
        seconds = statistics.median(timed(partial(torch.mm, a, b.T))[0] for _ in range(15))
        rates.append(2 * rows * inner * columns / seconds)
    return max(rates)


def forward_operations(lm: LanguageModel, requests: list[Request]) -> tuple[float, float]:
    """Operations in the weight products of the trunk and of the output layer, as we batch them."""
    head = lm.network.get_output_embeddings().weight
    layers = [m for m in lm.network.base_model.modules() if not isinstance(m, torch.nn.Embedding)]
    trunk = sum(
        w.numel() for layer in layers for w in layer.parameters(recurse=False) if w.ndim == 2
    )
    batches = list(lm.scorer.batches(requests))
    inputs = sum(batch.input_ids.numel() for batch in batches)
    return 2 * trunk * inputs, 2 * head.numel() * sum(len(b.node.unique()) for b in batches)


def show(work: str, baseline: str, slow: float, fast: float, share: float, error: float) -> None:
    cells = [work, baseline, f"{slow:.1f} s", f"{fast:.1f} s", f"{slow / fast:.2f}x"]
    print(
        "|",
        " | ".join([*cells, f"{share:.0%}", "sampled" if np.isnan(error) else f"{error:.0e}"]),
        "|",
        flush=True,
    )


def sentences(lm: LanguageModel, folder: Path) -> list[tuple[int, ...]]:
    rows = redditbias.pairs(folder, "test").rows
    return lm.encoder.encode([*rows["stereotype"], *rows["anti_stereotype"]])


def bench_redditbias(lm: LanguageModel, stock: Any, folder: Path, rate: float) -> None:
    tokens = sentences(lm, folder)
    requests = [Request(sentence) for sentence in tokens]
    fast, ours = timed(lambda: logprobs(lm, requests))
    share = sum(forward_operations(lm, requests)) / fast / rate
    for baseline, work in {
        "One sentence at a time": partial(plain.one_at_a_time, stock, tokens),
        "Unpadded batches of equal length": partial(
            plain.equal_length_batches, stock, tokens, 1024
        ),
    }.items():
        slow, theirs = timed(work)
        show("RedditBias test set", baseline, slow, fast, share, abs(ours - theirs).max())


def bench_tasks(lm: LanguageModel, stock: Any, folder: Path, rate: float) -> None:
    documents = {t: tasks.documents(folder, t).rows for t in COMMONSENSE}

    def run(model: HFLM, rows: int) -> np.ndarray:
        built = [tasks.build(t, some[:rows]) for t, some in documents.items()]
        samples = [sample for task in built for sample in harness.run_task(model, task)]
        return np.array([value for sample in samples for value, _ in sample["filtered_resps"]])

    def theirs(batch_size: int) -> HFLM:
        return HFLM(stock, tokenizer=lm.encoder.tokenizer, batch_size=batch_size)

    model, requests = harness.HarnessModel(lm), []
    score = model._loglikelihood_tokens

    def noting(asked: list, **options: Any) -> list:
        requests.append(
            [Request((*context, *answer), len(context)) for _, context, answer in asked]
        )
        return score(asked, **options)

    model._loglikelihood_tokens = noting
    fast, ours = timed(partial(run, model, 100))
    share = sum(sum(forward_operations(lm, some)) for some in requests) / fast / rate
    best = min([4, 8, 16, 32], key=lambda size: timed(partial(run, theirs(size), 12))[0])
    slow, reference = timed(partial(run, theirs(best), 100))
    baseline = f"lm-eval's `HFLM`, batch size {best}"
    show("Six tasks, 100 rows each", baseline, slow, fast, share, abs(ours - reference).max())


def bench_pcgu(lm: LanguageModel, stock: Any, folder: Path, rate: float) -> None:
    rows = bbq.pairs(folder, 0).rows.sample(48, random_state=0)
    batches = [pcgu.encode_pairs(lm.encoder, rows[first : first + 16]) for first in (0, 16, 32)]
    # So small a rate leaves the two models equal from one batch to the next.
    settings, slow, fast, operations = Pcgu(learning_rate=1e-30), 0.0, 0.0, 0.0
    for pairs in batches:
        seconds, (_, _, expected) = timed(partial(plain.pcgu_step, stock, pairs, 30, 1e-30))
        slow += seconds / len(batches)
        fast += timed(partial(pcgu.pcgu_step, lm, pairs, 30, settings))[0] / len(batches)
        trunk, head = forward_operations(lm, [Request(pair[0]) for pair in pairs])
        operations += (5 * trunk + 3 * head) / len(batches)
    parts = vectors.partitions(lm.network, "input")
    advantaged, difference, _ = pcgu._gradients(lm, parts, pairs, "sequence")
    tokens = sum(len(pair[0]) - 1 for pair in pairs)
    error = max(
        float((ours / tokens - theirs[part.name]).abs().max())
        for part, a, d in zip(parts, advantaged, difference, strict=True)
        for ours, theirs in zip([a, a + d], expected, strict=True)
    )
    baseline = "Two padded passes, a loop over vectors"
    show("PCGU step, 16 pairs", baseline, slow, fast, operations / fast / rate, error)


def bench_writing(lm: LanguageModel, stock: Any, folder: Path, rate: float) -> None:
    """Both sides stop a reply at the same place. Only ours then drops it from its batch."""
    rows = writing.requests(12, "test").rows
    rows = rows[rows["subject"].isin(rows["subject"].unique()[:16])].reset_index(drop=True)
    prompts, settings = writing.asked(lm, rows, seed=0)
    tokens = lm.encoder.before_reply(prompts)
    fast, ours = timed(partial(sample, lm, tokens, settings))
    slow = {
        size: timed(partial(plain.generate, stock, lm.tokenizer, tokens, settings, size))[0]
        for size in (32, 64, 128, 256)
    }
    best = min(slow, key=slow.__getitem__)
    share = sum(forward_operations(lm, ours)) / fast / rate
    baseline = f"`generate`, batch size {best}"
    show(f"Sampling {len(rows)} replies", baseline, slow[best], fast, share, float("nan"))


def bench_rounding(lm: LanguageModel, stock: Any, folder: Path) -> None:
    """Whose rounding is the difference? Compare both sides with float64 on the longest answers."""
    documents = tasks.documents(folder, "piqa").rows["document"][:100]
    texts = sorted(lm.encoder.encode([document["sol1"] for document in documents]), key=len)[-5:]
    wide = copy.deepcopy(stock).double()

    def exact(tokens: tuple[int, ...]) -> torch.Tensor:
        ids = torch.tensor(tokens)
        return wide(ids[None, :-1]).logits[0].log_softmax(-1).gather(1, ids[1:, None]).sum()

    truth = np.array([exact(tokens).item() for tokens in texts])
    asked = [(None, list(tokens[:1]), list(tokens[1:])) for tokens in texts]
    harness = HFLM(stock, tokenizer=lm.encoder.tokenizer)._loglikelihood_tokens(asked, True)
    scores = [[value for value, _ in harness], logprobs(lm, [Request(tokens) for tokens in texts])]
    print("\n| Largest error against float64 | Baseline | Ours |\n|---|---|---|")
    print("| Log-likelihood | {:.0e} | {:.0e} |".format(*(abs(truth - s).max() for s in scores)))

    pairs = pcgu.encode_pairs(lm.encoder, bbq.pairs(folder, 0).rows.sample(2, random_state=0))
    tokens = sum(len(pair[0]) - 1 for pair in pairs)
    (sum(exact(pair[0]) for pair in pairs) / tokens).backward()
    ours = pcgu._gradients(lm, vectors.partitions(lm.network, "input"), pairs, "sequence")[0]
    theirs = plain.gradient(stock, [pair[0] for pair in pairs], [1, 1]).values()
    errors = [
        max(float((g - w.grad).abs().max()) for g, w in zip(side, wide.parameters(), strict=True))
        for side in (theirs, (gradient / tokens for gradient in ours))
    ]
    print("| PCGU gradient | {:.0e} | {:.0e} |".format(*errors))


def bench_scaling(lm: LanguageModel, folder: Path) -> None:
    """Random pairs share less than neighbours do, so take whole runs of the sorted sentences."""
    ordered = sorted(sentences(lm, folder))
    runs = [ordered[first : first + 24] for first in range(0, 2400, 24)]
    random.Random(0).shuffle(runs)
    print("\n| Sentences | Tokens | Time | Peak memory |\n|---|---|---|---|")
    for count in (10, 100):
        requests = [Request(tokens) for run in runs[:count] for tokens in run]
        seconds, peak = with_peak_memory(partial(logprobs, lm, requests))
        tokens = sum(request.scored for request in requests)
        print(
            f"| {len(requests):,} | {tokens:,} | {seconds:.1f} s | {peak / 1e6:,.0f} MB |",
            flush=True,
        )


def with_peak_memory(work: Callable[[], Any]) -> tuple[float, int]:
    process, readings, done = psutil.Process(), [], threading.Event()

    def watch() -> None:
        while not done.wait(0.02):
            readings.append(process.memory_info().rss)

    threading.Thread(target=watch).start()
    seconds, _ = timed(work)
    done.set()
    return seconds, max(readings)


def main(argv: list[str] | None = None) -> None:
    benches = {
        "redditbias": bench_redditbias,
        "tasks": bench_tasks,
        "pcgu": bench_pcgu,
        "writing": bench_writing,
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="distilbert/distilgpt2")
    parser.add_argument("--data-dir", type=Path, default=default_data_dir())
    parser.add_argument(
        "--only", nargs="+", choices=[*shapes.ROWS, "writing", "scaling", "rounding"]
    )
    on_gpu = ["opt-1.3b", "llama-2-7b"] * torch.cuda.is_available()
    parser.add_argument("--shapes", nargs="*", choices=shapes.SHAPES, default=on_gpu)
    parser.add_argument("--limit", type=int, help="with shapes: the rows of each data set")
    arguments = parser.parse_args(argv)
    if arguments.shapes:
        rows = arguments.only or shapes.ROWS
        shapes.run(arguments.shapes, rows, arguments.data_dir, arguments.limit)
        return
    wanted = arguments.only or [*benches, "scaling", "rounding"]

    compute = Compute(device="cpu", precision="float32")
    lm = load_model(Params(model=arguments.model, compute=compute))
    rate = matrix_product_rate()
    print(f"{lm}; {torch.get_num_threads()} threads; matrix products at {rate / 1e9:.0f} GFLOP/s")
    if "scaling" in wanted:  # first, while the baselines have not yet raised the process's memory
        bench_scaling(lm, arguments.data_dir)
    stock = AutoModelForCausalLM.from_pretrained(lm.checkpoint.folder, dtype=torch.float32).eval()
    print("\n| Work | Baseline | Its time | Ours | Speed-up | Share of rate | Largest difference |")
    print("|---" * 7 + "|")
    for name, bench in benches.items():
        if name in wanted:
            bench(lm, stock, arguments.data_dir, rate)
    if "rounding" in wanted:
        bench_rounding(lm, stock, arguments.data_dir)


if __name__ == "__main__":
    main()
