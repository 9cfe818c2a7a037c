"""Networks with bf16 weight matrices, and how to edit them without rounding the edit away.

Embeddings, norms, biases and the output layer stay float32, and so does the residual stream.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial, update_wrapper
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from transformers import Cache
from transformers.pytorch_utils import Conv1D

from nbutils.model import placement
from nbutils.params import Compute, Params

BF16_WEIGHTS = "bf16-weights"
_HALF = (torch.bfloat16, torch.float16)
_LINEAR = (torch.nn.Linear, Conv1D)


def resolved(compute: Compute) -> str:
    """Return `compute.precision`, with `auto` replaced by what suits this machine."""
    if compute.precision != "auto":
        return compute.precision
    return BF16_WEIGHTS if placement.is_fast_at_bf16(placement.device_for(compute)) else "float32"


def with_float32_weights(params: Params) -> Params:
    if params.compute.precision == "bf16":
        return params
    compute = params.compute.model_copy(update={"precision": "float32"})
    return params.model_copy(update={"compute": compute})


def half_type(network: Any) -> torch.dtype | None:
    return next((weight.dtype for weight in network.parameters() if weight.dtype in _HALF), None)


def has_bf16_weights(network: Any) -> bool:
    return getattr(network.forward, "func", None) is _call


def to_bf16_weights(network: Any) -> None:
    """Convert the matrices to bf16, in place. A layer keeps its rounding error as a `remainder`."""
    head = network.get_output_embeddings()
    for layer in network.modules():
        is_linear = type(layer) in _LINEAR and layer is not head
        for weight in layer.parameters(recurse=False):
            stored, rounded = weight.data, weight.data.bfloat16()
            is_lossy = stored.dtype == torch.float32 and not torch.equal(stored, rounded.float())
            if is_linear and weight is layer.weight:
                weight.data = rounded
                if is_lossy:
                    layer.forward = _Unmerged(layer, stored - rounded)
            else:
                are_experts = weight.ndim == 3 and "Experts" in type(layer).__name__
                weight.data = rounded if are_experts and not is_lossy else stored.float()
    # Autocast goes inside the network, since users and libraries call it directly too.
    for module in {network, network.base_model}:
        module.forward = _with_autocast(module.forward, network.device.type, True)
    head.forward = _with_autocast(head.forward, network.device.type, False)


def add_exactly(layer: Any, weight: Tensor, change: Tensor, undo: ExitStack) -> bool:
    """Return whether this layer of a bf16 network now computes with `weight + change`.

    If False, the weight is now float32, and the caller must add the change to it. Either way, the
    layer's precision and `forward` are restored when `undo` closes.
    """
    holds_layers = half_type(layer) and weight.dtype == torch.float32  # as a Mamba mixer does
    if weight.ndim < 2 or isinstance(layer, torch.nn.Embedding) or holds_layers:
        return False
    undo.callback(setattr, layer, "forward", layer.forward)
    if weight.dtype == torch.bfloat16 and type(layer) in _LINEAR:
        layer.forward = _Unmerged(layer, change + getattr(layer.forward, "remainder", 0))
        return True
    for each in layer.parameters(recurse=False):
        undo.callback(setattr, each, "data", each.data)
        each.data = each.data.float()
    layer.forward = _with_autocast(layer.forward, weight.device.type, False)
    return False


def float32_weights(network: Any) -> dict[str, Tensor]:
    """Return each weight in float32, by name, for adding updates to.

    A float32 weight is returned itself. A half-precision one gets a float32 copy, which includes
    its remainder and is reused by later calls.
    """
    for layer in network.modules():
        for weight in layer.parameters(recurse=False):
            if weight.dtype in _HALF and not hasattr(weight, "in_float32"):
                weight.in_float32 = weight.data.float()
                if isinstance(layer.forward, _Unmerged):
                    weight.in_float32 += vars(layer).pop("forward").remainder
    return {name: getattr(w, "in_float32", w) for name, w in network.named_parameters()}


def to_float32_weights(network: Any) -> None:
    for name, exact in float32_weights(network).items():
        network.get_parameter(name).data = exact.data


@contextmanager
def bf16_cache() -> Iterator[None]:
    """Store cached keys and values in bf16, within the block.

    Rotary embeddings in float32 make the keys float32, but attention rounds them anyway.
    """
    update = Cache.update

    def rounded(cache: Any, keys: Tensor, values: Tensor, *others: Any, **named: Any) -> Any:
        return update(cache, keys.bfloat16(), values.bfloat16(), *others, **named)

    # On the class, because `generate` makes its own cache, of a kind that depends on the model.
    Cache.update = rounded
    try:
        yield
    finally:
        Cache.update = update


class InFloat32(TorchFunctionMode):
    """Runs any network in float32 without changing it, by upcasting each operation's inputs."""

    def __torch_function__(self, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = _as_float32((args, kwargs or {}))
        with torch._C._DisableAutocast():
            return func(*args, **kwargs)


class _Unmerged:
    """A linear layer's `forward`, with a second matrix for what its bf16 weight cannot hold."""

    def __init__(self, layer: Any, remainder: Tensor) -> None:
        self.layer, self.remainder = layer, remainder.bfloat16()

    def __call__(self, inputs: Tensor) -> Tensor:
        weight, remainder, bias = self.layer.weight, self.remainder, self.layer.bias
        if not isinstance(self.layer, Conv1D):
            weight, remainder = weight.T, remainder.T
        rows = inputs.flatten(0, -2).to(weight)
        # addmm rounds once. Added to a rounded product, the small one would vanish.
        outputs = torch.addmm(rows @ remainder, rows, weight).unflatten(0, inputs.shape[:-1])
        return outputs if bias is None else outputs + bias


def _with_autocast(forward: Callable, device: str, enabled: bool) -> Callable:
    return update_wrapper(partial(_call, forward, device, enabled), forward)


def _call(forward: Callable, device: str, enabled: bool, /, *args: Any, **kwargs: Any) -> Any:
    with torch.autocast(device, torch.bfloat16, enabled=enabled):
        return forward(*(args if enabled else _as_float32(args)), **kwargs)


def _as_float32(values: Any) -> Any:
    if type(values) in (tuple, list):
        return type(values)(map(_as_float32, values))
    if type(values) is dict:
        return {name: _as_float32(value) for name, value in values.items()}
    if isinstance(values, torch.dtype) and values in _HALF:
        return torch.float32
    return values.float() if isinstance(values, Tensor) and values.dtype in _HALF else values
