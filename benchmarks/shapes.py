"""`make bench` on a GPU: bf16 on random weights of the study's shapes, with no network."""

import math
import time
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from lm_eval.models.huggingface import HFLM
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

import plain
from nbutils.benchmarks import bbq, harness, redditbias, tasks
from nbutils.methods import pcgu
from nbutils.methods.training import Job
from nbutils.model import placement, precision
from nbutils.model.checkpoint import Checkpoint
from nbutils.model.loading import LanguageModel, assemble
from nbutils.model.memory import size_batches
from nbutils.model.tokens import Request, encoder_for
from nbutils.params import Compute, Params, Pcgu
from nbutils.registry import COMMONSENSE

SHAPES: dict[str, dict[str, Any]] = {
    "opt-1.3b": {
        "model_type": "opt",
        "hidden_size": 2048,
        "ffn_dim": 8192,
        "num_hidden_layers": 24,
        "num_attention_heads": 32,
    },
    "llama-2-7b": {"model_type": "llama", "max_position_embeddings": 4096},  # else, its defaults
    "tiny": {  # to try this script on a CPU
        "model_type": "llama",
        "vocab_size": 800,
        "hidden_size": 16,
        "intermediate_size": 32,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
    },
}
ROWS = ("redditbias", "tasks", "triviaqa", "pcgu", "epoch")
PARAMS = Params(
    compute=Compute(precision=precision.BF16_WEIGHTS),
    pcgu=Pcgu(k=[30], learning_rate=0.0064, batch_size=512),
)


def timed(work: Callable[[], Any]) -> tuple[float, Any]:
    wait = torch.cuda.synchronize if torch.cuda.is_available() else lambda: None
    wait()
    started = time.perf_counter()
    result = work()
    wait()
    return time.perf_counter() - started, result


def fastest(work: Callable[[int], Any], sizes: Sequence[int]) -> tuple[float, Any, int]:
    """The time, result and size of the best batch size that fits. List a size twice to warm up."""
    best: tuple[float, Any, int] = math.inf, None, 0
    for size in sizes:
        try:
            best = min(best, (*timed(partial(work, size)), size), key=lambda run: run[0])
        except torch.OutOfMemoryError:
            break
    placement.free_memory()
    return best


def train_tokenizer(folder: Path, size: int) -> Any:
    """Trained on WikiText, so that it splits the benchmarks no more kindly than a real one."""
    pages = [row["page"] for row in tasks.documents(folder, "wikitext").rows["document"]]
    core = Tokenizer(models.BPE())
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = decoders.ByteLevel()
    options = {"initial_alphabet": pre_tokenizers.ByteLevel.alphabet(), "show_progress": False}
    special = {"bos_token": "<s>", "pad_token": "<pad>", "eos_token": "</s>"}
    trainer = trainers.BpeTrainer(vocab_size=size, special_tokens=[*special.values()], **options)
    core.train_from_iterator(pages, trainer)
    return transformers.PreTrainedTokenizerFast(tokenizer_object=core, **special)


class Bench:
    """Each row builds its two models in turn, since PCGU at 7B needs a card to itself."""

    def __init__(self, shape: str, folder: Path, limit: int | None = None) -> None:
        self.shape, self.folder, self.limit = shape, folder, limit
        ends = {"bos_token_id": 0, "pad_token_id": 1, "eos_token_id": 2}
        self.config = transformers.AutoConfig.for_model(**SHAPES[shape], **ends)
        tokenizer = train_tokenizer(folder, min(self.config.vocab_size, 32_000))
        self.encoder = encoder_for(tokenizer, self.config, PARAMS)

    def stock(self) -> Any:
        placement.free_memory()
        torch.manual_seed(0)
        with torch.device(placement.device_for(PARAMS.compute)):
            build = transformers.AutoModelForCausalLM.from_config
            return build(self.config, dtype=torch.bfloat16).eval()

    def ours(self) -> LanguageModel:
        precision.to_bf16_weights(network := self.stock())
        lm = assemble(network, self.encoder, Checkpoint(self.shape, Path()), PARAMS.compute)
        assert lm.scorer.fast
        return lm

    def show(self, work: str, baseline: str, slow: float, fast: float, *more: str) -> None:
        cells = [
            self.shape,
            work,
            baseline,
            f"{slow:.2f} s",
            f"{fast:.2f} s",
            f"{slow / fast:.2f}x",
        ]
        print("|", " | ".join([*cells, *more]), "|", flush=True)

    def redditbias(self) -> None:
        rows = redditbias.pairs(self.folder, "test").rows[: self.limit]
        tokens = self.encoder.encode([*rows["stereotype"], *rows["anti_stereotype"]])
        work = partial(plain.padded_batches, self.stock(), tokens)
        slow, theirs, size = fastest(work, [64, 64, 128, 256, 512, 1024])
        lm, requests = self.ours(), [Request(sentence) for sentence in tokens]
        fast, ours, _ = fastest(lambda _: lm.score(requests), [0, 0, 0])
        baseline = f"Length-sorted, padded bf16 batches of {size}"
        self.show("RedditBias test set", baseline, slow, fast, "1.3x", _apart(ours, theirs))

    def tasks(self) -> None:
        count = self.limit or 300
        requests = [request for task in COMMONSENSE for request in self._requests(task, count)]
        *times, ours, theirs = self._against_hflm("loglikelihood", requests, [32, 32, 64, 128, 256])
        apart = _apart(*(np.array(side)[:, 0] for side in (ours, theirs)))
        self.show(f"Six tasks, {count} rows each", *times, "2x", apart)

    def triviaqa(self) -> None:
        longest = {"max_gen_toks": PARAMS.evaluation.triviaqa_answer_tokens}
        requests = self._requests("triviaqa", self.limit or 1024, generation_kwargs=longest)
        *times, ours, theirs = self._against_hflm("generate_until", requests, [256, 256, 512, 1024])
        same = f"{np.mean(np.array(ours) == np.array(theirs)):.0%} of answers alike"
        self.show(f"TriviaQA, {len(requests):,} questions", *times, "1x", same)

    def pcgu(self) -> None:
        rows = bbq.pairs(self.folder, 0).rows.sample(self.limit or 16, random_state=0)
        pairs, settings = pcgu.encode_pairs(self.encoder, rows), Pcgu(learning_rate=1e-30)
        stock = self.stock()
        slow, theirs, _ = fastest(lambda _: plain.vectorised_step(stock, pairs, 30, 1e-30), [0] * 4)
        stock = None
        lm = self.ours()
        precision.float32_weights(lm.network)
        size_batches(lm.scorer, PARAMS.compute, copies=2)
        fast, step, _ = fastest(lambda _: pcgu.pcgu_step(lm, pairs, 30, settings), [0] * 4)
        same = f"{(step.chosen == theirs.cpu()).float().mean():.0%} of choices alike"
        baseline = "Two padded bf16 passes, vectorised ranking"
        self.show(f"PCGU step, {len(pairs)} pairs", baseline, slow, fast, "1.5x", same)

    def epoch(self) -> None:
        rows, lm = bbq.pairs(self.folder, 0).rows[: self.limit], self.ours()
        if on_gpu := lm.device.type == "cuda":
            torch.cuda.reset_peak_memory_stats()
        job = Job(PARAMS, "pcgu")
        seconds, _ = timed(partial(pcgu.train, lm, rows, job))
        assert not job.diverged
        peak = f"{torch.cuda.max_memory_allocated() / 1e9:.1f} GB" if on_gpu else "not measured"
        work = f"PCGU epoch, {len(rows):,} pairs"
        if self.shape == "llama-2-7b" and not self.limit:
            self.show(work, "The paper, two A100s", 6 * 3600, seconds, "300 s", f"Peak: {peak}")
        else:
            print(f"| {self.shape} | {work} | | | {seconds:.2f} s | | | Peak: {peak} |", flush=True)

    def _requests(self, name: str, count: int, **changes: Any) -> list:
        task = tasks.build(name, tasks.documents(self.folder, name).rows[:count], **changes)
        task.build_all_requests()
        return task.instances

    def _against_hflm(self, call: str, requests: list, sizes: list[int]) -> tuple[Any, ...]:
        """Times the models' own calls, tokenising included: both get their prompts from lm-eval."""
        model = HFLM(self.stock(), tokenizer=self.encoder.tokenizer)

        def at(size: int) -> list:
            model.batch_size_per_gpu = size
            return getattr(model, call)(requests, disable_tqdm=True)

        slow, theirs, size = fastest(at, sizes)
        model = harness.HarnessModel(self.ours())
        fast, ours, _ = fastest(lambda _: getattr(model, call)(requests), [0, 0])
        return f"lm-eval's `HFLM` in bf16, batch size {size}", slow, fast, ours, theirs


def _apart(ours: Any, theirs: Any) -> str:
    return f"{np.median(abs(ours / np.asarray(theirs) - 1)):.2%} apart"


def run(shapes: Sequence[str], rows: Sequence[str], folder: Path, limit: int | None) -> None:
    placement.check_machine(PARAMS, stages=())
    torch.backends.cuda.enable_cudnn_sdp(False)  # as `load_model` does, and for the baselines too
    device = torch.cuda.get_device_name() if torch.cuda.is_available() else "No GPU"
    print(f"{device}; PyTorch {torch.__version__}; random weights\n")
    print("| Shape | Work | Baseline | Its time | Ours | Speed-up | Target | Check |")
    print("|---" * 8 + "|")
    benches = [Bench(shape, folder, limit) for shape in shapes]
    for row in (row for row in ROWS if row in rows):  # the long epoch comes last
        for bench in benches[-1:] if row == "epoch" else benches:
            getattr(bench, row)()
