"""Float32 matrix products through oneDNN, on a CPU with AVX-512.

PyTorch gives them to MKL, which leaves those instructions unused on AMD's processors, and so takes
twice as long. The oneDNN call has no gradient, so this is for scoring and sampling.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

_SMALLEST = 100_000  # weights, below which the call costs more than it saves


def _is_usable() -> bool:
    has_it = torch.backends.mkldnn.is_available() and torch.cpu._is_avx512_supported()
    return has_it and not torch.is_grad_enabled()


def linear(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Return what `torch.nn.functional.linear` does."""
    is_plain = all(
        type(each) in (Tensor, torch.nn.Parameter) and each.is_cpu and each.dtype == torch.float32
        for each in (inputs, weight)
    )
    is_large = weight.ndim == 2 and weight.numel() >= _SMALLEST and inputs.numel() > 0
    if is_plain and is_large and _is_usable() and not torch.is_autocast_enabled("cpu"):
        return onednn_linear(inputs, weight, bias)
    return functional.linear(inputs, weight, bias)


def onednn_linear(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise(inputs, weight, bias, "none", [], "")


def in_layers(device: torch.device) -> AbstractContextManager:
    """Within the block, a network's own layers multiply by `linear`."""
    return _Redirection() if device.type == "cpu" and _is_usable() else nullcontext()


class _Redirection(TorchFunctionMode):
    def __torch_function__(self, func: Callable, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is functional.linear and not kwargs:
            return linear(*args)
        if func is torch.addmm and not kwargs and args[0].ndim == 1:  # as GPT-2's layers call it
            bias, inputs, weight = args
            return linear(inputs, weight.T, bias)
        return func(*args, **(kwargs or {}))
