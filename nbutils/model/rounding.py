"""Computing a float32 model's layers in bf16 for a while, which some CPUs do much faster."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

import torch
from torch import Tensor
from transformers.pytorch_utils import Conv1D

from nbutils.model.loading import LanguageModel
from nbutils.model.placement import multiplies_in_bf16
from nbutils.model.precision import resolved
from nbutils.model.targets import adaptable_layers
from nbutils.model.tokens import Request
from nbutils.params import Compute

_BEARABLE = 0.003  # nats a token, which is a third of what an edit aims to cost
_TRIAL = "The river rose in the night, and by morning she had moved all the books upstairs."


def is_faster(compute: Compute) -> bool:
    """Whether the precision is ours to choose, and this is a CPU that is fast at bf16."""
    if compute.precision != "auto" or resolved(compute) != "float32":
        return False
    return multiplies_in_bf16(compute)


@contextmanager
def rounded(lm: LanguageModel) -> Iterator[None]:
    """Within the block, the large products are in bf16. The weights themselves stay as they are.

    All else stays float32, since a CPU's bf16 attention is slow.
    """
    layers = [lm.network.get_submodule(name) for name in adaptable_layers(lm.network)]
    layers = [layer for layer in layers if type(layer) in (torch.nn.Linear, Conv1D)]
    for layer in layers:
        matrix = layer.weight.detach().bfloat16()
        matrix = matrix.T.contiguous() if isinstance(layer, Conv1D) else matrix
        layer.forward = partial(_rounded_linear, matrix, layer.bias)
    lm.scorer.half_type = torch.bfloat16  # for the output layer
    try:
        yield
    finally:
        lm.scorer.half_type = None
        for layer in layers:
            del layer.forward


def _rounded_linear(matrix: Tensor, bias: Tensor | None, inputs: Tensor) -> Tensor:
    outputs = torch.nn.functional.linear(inputs.bfloat16(), matrix).float()
    return outputs if bias is None else outputs + bias


@torch.no_grad()
def bears_rounding(lm: LanguageModel) -> bool:
    """Whether rounding leaves the model's predictions nearly as they are. Pythia's it does not."""
    (tokens,) = lm.encoder.encode([_TRIAL], bos=True)
    text = lm.encoder.keep_end(Request(tokens))
    (batch,) = lm.scorer.batches([text])
    every_token = list(range(lm.network.get_output_embeddings().weight.shape[0]))
    exact = lm.scorer.logits_among(every_token)(batch).log_softmax(-1)
    with rounded(lm):
        rough = lm.scorer.logits_among(every_token)(batch).log_softmax(-1)
    return bool((exact.exp() * (exact - rough)).sum(-1).mean() < _BEARABLE)
