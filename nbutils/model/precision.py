"""Networks with bf16 weight matrices, and how to edit them without rounding the edit away.

Embeddings, norms, biases and the output layer stay float32, and so does the residual stream.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial, reduce, update_wrapper
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from transformers import Cache
from transformers.pytorch_utils import Conv1D

from nbutils.files import read_json
from nbutils.model import placement
from nbutils.model.adapters import LowRank
from nbutils.model.checkpoint import Checkpoint
from nbutils.params import Compute, Params

BF16_WEIGHTS = "bf16-weights"
_HALF = (torch.bfloat16, torch.float16)
_LINEAR = (torch.nn.Linear, Conv1D)
_LARGE_BYTES = 1e9  # of weights. In a smaller model, much of the time goes to other work.


def resolved(compute: Compute) -> str:
    """Return `compute.precision`, with `auto` replaced by what suits this machine."""
    if compute.precision != "auto":
        return compute.precision
    return BF16_WEIGHTS if placement.is_fast_at_bf16(placement.device_for(compute)) else "float32"


def suited_to(compute: Compute, source: Checkpoint) -> Compute:
    """Return `compute`, with `auto` set to bf16 weights if this model gains by them on this CPU.

    AVX-512 BF16 doubles the speed of large products alone. A model that is published in bf16 bears
    it, since not one of its weights is rounded.
    """
    if not placement.multiplies_in_bf16(compute) or compute.precision != "auto" or source.base:
        return compute
    config = read_json(source.folder / "config.json")
    is_in_bf16 = "bfloat16" in (config.get("dtype"), config.get("torch_dtype"))
    is_large = sum(path.stat().st_size for path in source.weight_files) >= _LARGE_BYTES
    if is_in_bf16 and is_large:
        return compute.model_copy(update={"precision": BF16_WEIGHTS})
    return compute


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


def add_exactly(
    layer: Any, weight: Tensor, change: Tensor | LowRank, scale: float, undo: ExitStack
) -> bool:
    """Return whether this layer of a bf16 network now computes with `weight + scale * change`.

    If False, the weight is now float32, and the caller must add the change to it. Either way, the
    layer's precision and `forward` are restored when `undo` closes.
    """
    holds_layers = half_type(layer) and weight.dtype == torch.float32  # as a Mamba mixer does
    if weight.ndim < 2 or isinstance(layer, torch.nn.Embedding) or holds_layers:
        return False
    undo.callback(setattr, layer, "forward", layer.forward)
    if weight.dtype == torch.bfloat16 and type(layer) in _LINEAR:
        earlier = layer.forward.remainder() if isinstance(layer.forward, _Unmerged) else None
        if isinstance(change, LowRank):
            factors = change.down.T, change.up.T * (change.scale * scale)
            layer.forward = _Unmerged(layer, earlier, factors)
        else:
            dense = scale * change
            layer.forward = _Unmerged(layer, dense if earlier is None else dense + earlier)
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
                    weight.in_float32 += vars(layer).pop("forward").remainder()
    return {name: getattr(w, "in_float32", w) for name, w in network.named_parameters()}


def to_float32_weights(network: Any) -> None:
    for name, exact in float32_weights(network).items():
        network.get_parameter(name).data = exact.data


@contextmanager
def bf16_cache(network: Any) -> Iterator[None]:
    """Within the block, a network with bf16 weights caches its keys and values in bf16.

    Rotary embeddings in float32 make the keys float32, but attention rounds them anyway.
    """
    if not has_bf16_weights(network):
        yield
        return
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
    """A linear layer's `forward`, with further matrices for what its bf16 weight cannot hold.

    A `dense` one doubles the layer's work. An adapter's two thin `factors` add next to nothing.
    """

    def __init__(self, layer: Any, dense: Tensor | None, factors: Sequence[Tensor] = ()) -> None:
        self._layer = layer
        terms = [] if dense is None else [[self._turned(dense)]]
        if factors:
            terms.append(list(factors))
        # The inputs go through each term's matrices in turn.
        self._terms = [[matrix.to(layer.weight) for matrix in term] for term in terms]

    def remainder(self) -> Tensor:
        """Return all that is added to the weight, as one matrix."""
        products = [reduce(torch.matmul, term) for term in self._terms]
        return self._turned(reduce(torch.add, products))

    def _turned(self, matrix: Tensor) -> Tensor:
        """Turn a matrix from the way the layer stores it to inputs by outputs, or back."""
        return matrix if isinstance(self._layer, Conv1D) else matrix.T

    def __call__(self, inputs: Tensor) -> Tensor:
        weight, bias = self._turned(self._layer.weight), self._layer.bias
        rows = inputs.flatten(0, -2).to(weight)
        small = reduce(torch.add, [reduce(torch.matmul, term, rows) for term in self._terms])
        # addmm rounds once. Added to a rounded product, the small one would vanish.
        outputs = torch.addmm(small, rows, weight).unflatten(0, inputs.shape[:-1])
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
