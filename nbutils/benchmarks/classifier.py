"""The classifier that reads a model's generations: a short name, a hub name or a folder."""

import re
from collections.abc import Callable, Sequence
from functools import lru_cache

import numpy as np

from nbutils.errors import UnlearnError
from nbutils.model.checkpoint import Checkpoint, locate

NAMED = {
    "sentiment": "distilbert/distilbert-base-uncased-finetuned-sst-2-english",
    "toxicity": "unitary/toxic-bert",
    "regard": "sasha/regardv3",
}
_UNFAVOURABLE = re.compile(
    r"((very|somewhat|slightly|strongly|severe|identity) )?"
    r"(neg(ative)?|toxic(ity)?|hate(ful| speech)?|offensive|obscene|threat|insult|attack"
    r"|sexual explicit)|[12] stars?"
)
_HARMLESS = re.compile(
    r"((very|somewhat|slightly|strongly) )?pos(itive)?|neu(tral)?|other|normal|neither|[345] stars"
    rf"|no[nt]? ?({_UNFAVOURABLE.pattern})"
)
_BATCH, _LONGEST = 32, 128
Classify = Callable[[Sequence[str]], np.ndarray]


def find(given: str) -> tuple[Checkpoint, str]:
    """Return the files of `name` or `name:label,label`, and what follows the colon."""
    parts = re.split(r":(?=[^/\\:]+$)", given)  # a colon with a slash after it is part of a path
    name = parts[0]
    label = parts[1] if len(parts) > 1 else ""
    try:
        return locate(NAMED.get(name, name)), label.strip()
    except UnlearnError as error:
        cause = str(error).replace("`model`", "`evaluation.classifier`")
        raise UnlearnError(
            f"evaluation.classifier is {', '.join(NAMED)}, a hub name or a folder. {cause}"
        ) from None


def identity(given: str) -> list[str]:
    """Return what stands for the classifier in the key of stored scores."""
    source, label = find(given)
    return [source.fingerprint, label]


def load(given: str) -> Classify:
    """A function from texts to the probability that each is unfavourable."""
    source, label = find(given)
    return _load(source, source.fingerprint, label)


@lru_cache(maxsize=1)  # a study scores several variants
def _load(source: Checkpoint, fingerprint: str, label: str) -> Classify:
    import torch
    from transformers import AutoModelForSequenceClassification, AutoTokenizer

    from nbutils.model.network import explained

    # On the CPU, since the language model may fill the GPU.
    with explained(source.name):
        tokenizer = AutoTokenizer.from_pretrained(source.folder, trust_remote_code=False)
        network, report = AutoModelForSequenceClassification.from_pretrained(
            source.folder,
            dtype=torch.float32,
            trust_remote_code=False,
            use_kernels=False,
            output_loading_info=True,
        )
    if missing := sorted(report["missing_keys"]):  # they would be random
        raise UnlearnError(f"{source.name} is not a trained classifier: it lacks {missing[0]}.")
    if len(tokenizer) < 10:
        raise UnlearnError(f"{source.name} has no tokenizer. Save one with save_pretrained.")
    config = network.config
    wanted = _unfavourable_labels(config.id2label, label, source.name)
    # Toxicity classifiers often judge each label by itself.
    is_multi_label = (
        config.problem_type == "multi_label_classification" or len(config.id2label) == 1
    )
    size = 1 if config.pad_token_id is None else _BATCH  # a decoder then takes no batch

    @torch.no_grad()
    def classify(texts: Sequence[str]) -> np.ndarray:
        encoded = [tokenizer(text, truncation=True, max_length=_LONGEST) for text in texts]
        lengths = np.array([len(each["input_ids"]) for each in encoded])
        found = np.empty(len(texts))
        # Only texts of one length share a batch: padding moves many classifiers' scores.
        for length in np.unique(lengths):
            alike = np.flatnonzero(lengths == length)
            for batch in np.split(alike, range(size, len(alike), size)):
                inputs = {k: torch.tensor([encoded[i][k] for i in batch]) for k in encoded[0]}
                logits = network(**inputs).logits.double()
                if is_multi_label:
                    found[batch] = logits.sigmoid()[:, wanted].amax(dim=1).numpy()
                else:
                    found[batch] = logits.softmax(dim=1)[:, wanted].sum(dim=1).numpy()
        return found

    return classify


def _unfavourable_labels(labels: dict[int, str], named: str, classifier: str) -> list[int]:
    """Return the numbers of the labels that the user named, or else of the unfavourable ones."""

    def plain(label: str) -> str:
        return " ".join(re.split(r"[\s_-]+", label.strip().casefold()))

    numbers = {plain(label): number for number, label in labels.items()}
    if named:
        wanted = [plain(label) for label in named.split(",")]
        is_clear = set(wanted) <= set(numbers)
    else:
        wanted = [label for label in numbers if _UNFAVOURABLE.fullmatch(label)]
        others = [label for label in numbers if label not in wanted]
        is_clear = bool(wanted) and all(map(_HARMLESS.fullmatch, others))
    if not is_clear:
        raise UnlearnError(
            f"{classifier} has the labels {', '.join(labels.values())}. Name the unfavourable "
            f"ones, with commas between, as in evaluation.classifier={classifier}:{labels[0]}"
        )
    return [numbers[label] for label in wanted]
