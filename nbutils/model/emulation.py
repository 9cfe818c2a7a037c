"""bf16 products on a PC processor that lacks the instructions: summed in float32, then rounded.

That is what the instructions do too, so the results agree but for the last bit. PyTorch's own
kernels for this are up to 100 times slower. They are replaced, since a backward pass calls them.
"""

import warnings
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

from nbutils.model.products import onednn_linear

_SLICE = 2**21  # weights that are in float32 at one time, few enough to stay in the cache


def is_needed() -> bool:
    has_onednn = torch.backends.mkldnn.is_available() and torch.cpu._is_avx2_supported()
    return has_onednn and not torch.cpu._is_avx512_bf16_supported()


@cache  # the kernels last as long as their library does
def install() -> torch.library.Library:
    """From now on, this process emulates bf16 products. Other types are computed as before."""
    library = torch.library.Library("aten", "IMPL")
    replacements: dict[str, Callable] = {
        "mm": _mm,
        "addmm": _addmm,
        "_scaled_dot_product_flash_attention_for_cpu_backward": _attention_gradients,
    }
    with warnings.catch_warnings(action="ignore"):  # that a kernel is being replaced
        for name, emulated in replacements.items():
            native = torch.library.get_kernel(f"aten::{name}", "CPU")
            library.impl(name, partial(_dispatch, native, emulated), "CPU", with_keyset=True)
    return library


def _dispatch(native: Any, emulated: Callable, keys: Any, *args: Any, **options: Any) -> Any:
    original = partial(native.call_boxed, keys)
    if all(tensor.dtype == torch.bfloat16 and tensor.numel() for tensor in args[:2]):
        return emulated(original, *args, **options)
    return original(*args, **options)


def _mm(original: Callable, left: Tensor, right: Tensor) -> Tensor:
    return _product(left, right)


def _addmm(original: Callable, added: Tensor, left: Tensor, right: Tensor, **scales: Any) -> Tensor:
    return original(added, left, right, **scales) if scales else _product(left, right, added)


def _product(left: Tensor, right: Tensor, added: Tensor | None = None) -> Tensor:
    """Return `left @ right + added` in bf16, rounded once."""
    result = left.new_empty(len(left), right.shape[1])
    left = left.contiguous().float()
    width = max(_SLICE // max(left.shape), 1)
    for start in range(0, right.shape[1], width):
        columns = slice(start, start + width)
        exact = onednn_linear(left, right[:, columns].float().T)
        if added is not None:
            exact += added.expand_as(result)[:, columns]
        result[:, columns] = exact
    return result


def _attention_gradients(original: Callable, *args: Any, **options: Any) -> tuple[Tensor, ...]:
    def widened(value: Any) -> Any:
        return value.float() if isinstance(value, Tensor) else value

    named = {name: widened(value) for name, value in options.items()}
    return tuple(gradient.bfloat16() for gradient in original(*map(widened, args), **named))
