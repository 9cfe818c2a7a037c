"""The devices at hand: which to use, whether they work, and keeping within their memory."""

import gc
import os
import re
import shutil
from collections.abc import Callable, Container
from contextlib import AbstractContextManager, nullcontext
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import TypeVar

import psutil
import torch

from nbutils.errors import UnlearnError
from nbutils.params import Compute, Params

_Result = TypeVar("_Result")
_DRIVER_FILES = ("/dev/nvidiactl", "/usr/lib/wsl/lib/nvidia-smi")
_WINDOWS_DRIVER = "System32/nvcuda.dll"
_say_once = cache(print)
_OTHER_BUILD = (
    "Install a build that suits it (see pytorch.org/get-started), or set compute.device: cpu."
)


def device_for(compute: Compute) -> str:
    present = {"cuda": torch.cuda.is_available(), "mps": torch.mps.is_available(), "cpu": True}
    if compute.device == "auto":
        return next(name for name, found in present.items() if found)
    if not present[compute.device]:
        raise UnlearnError(f"compute.device is {compute.device}, but PyTorch finds no such device.")
    return compute.device


def is_fast_at_bf16(device: str) -> bool:
    if device == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return device == "cpu" and torch.cpu._is_amx_tile_supported() and torch.cpu._init_amx()


def multiplies_in_bf16(compute: Compute) -> bool:
    """Whether the device is a CPU with AVX-512's bf16 instructions."""
    return device_for(compute) == "cpu" and torch.cpu._is_avx512_bf16_supported()


def check_machine(params: Params, stages: Container[str] = ("dpo",)) -> None:
    """Warn or raise, before any work, if this PyTorch or these stages cannot use the GPU."""
    if params.compute.device not in ("auto", "cuda"):
        return
    if not torch.cuda.is_available():
        hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
        if hidden or not _has_nvidia_driver():
            return
        cuda = torch.version.cuda
        why = f"needs a driver for CUDA {cuda} (see nvidia-smi)" if cuda else "is built for CPUs"
        message = f"This machine has an NVIDIA GPU, but PyTorch {torch.__version__} {why}."
        if params.compute.device == "cuda":
            raise UnlearnError(f"{message} {_OTHER_BUILD}")
        _say_once(f"Warning: the CPU is used. {message} {_OTHER_BUILD}")
        return
    for index in range(torch.cuda.device_count()):
        if not _has_code_for(*torch.cuda.get_device_capability(index)):
            name = torch.cuda.get_device_name(index)
            raise UnlearnError(f"PyTorch {torch.__version__} cannot run on {name}. {_OTHER_BUILD}")
    uses_triton = "dpo" in stages and "dpo" in params.methods and find_spec("triton")
    if uses_triton and not (os.environ.get("CC") or shutil.which("gcc") or shutil.which("clang")):
        raise UnlearnError(
            "On a GPU, DPO runs Triton kernels, which need a C compiler. Install gcc, name another "
            "compiler in the variable CC, or leave dpo out of methods."
        )


def _has_nvidia_driver() -> bool:
    files = list(map(Path, _DRIVER_FILES))
    if windows := os.environ.get("SYSTEMROOT"):
        files.append(Path(windows, _WINDOWS_DRIVER))
    return any(file.exists() for file in files)


def _has_code_for(major: int, minor: int) -> bool:
    """Whether this build of PyTorch runs on a GPU of this compute capability.

    Machine code serves later GPUs of its own generation, and PTX serves all later ones.
    """
    built = re.findall(r"(sm|compute)_(\d+)(\d)", " ".join(torch.cuda.get_arch_list()))
    return not built or any(
        (int(first), int(second)) <= (major, minor) and (kind == "compute" or int(first) == major)
        for kind, first, second in built
    )


def free_bytes(device: torch.device) -> int | None:
    """The bytes that a GPU could still give this process, or None for any other device."""
    if device.type != "cuda":
        return None
    cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return torch.cuda.mem_get_info(device)[0] + cached


def free_memory() -> None:
    """Release the memory that models which are no longer used may still hold."""
    gc.collect()
    psutil.heap_trim()
    torch.cuda.empty_cache()
    if torch.mps.is_available():
        torch.mps.empty_cache()


def is_out_of_memory(error: Exception) -> bool:
    """Whether the device ran out of memory. All but CUDA say so with a plain RuntimeError."""
    from accelerate.utils.memory import should_reduce_batch_size

    return isinstance(error, torch.OutOfMemoryError) or should_reduce_batch_size(error)


def made_current(device: torch.device) -> AbstractContextManager:
    """Return a context that makes `device` the current GPU, where Triton starts its kernels."""
    return torch.cuda.device(device) if device.type == "cuda" else nullcontext()


def within_memory(work: Callable[[int], _Result], size: int, least: int = 1) -> _Result:
    """`work(size)`, tried again at half the size whenever the device runs out of memory."""
    while True:
        try:
            return work(size)
        except RuntimeError as error:
            if not is_out_of_memory(error):
                raise
            size //= 2
        free_memory()  # only now has the exception let go of the attempt's tensors
        if size < least:
            raise UnlearnError(
                "The device ran out of memory, even on the smallest batch. Stop what else uses it, "
                "shorten the texts, set compute.gradient_checkpointing, or use more GPUs."
            )


def send(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    """Copy a host tensor over without waiting for the work that a GPU has queued."""
    if device.type != "cuda" or tensor.is_cuda:
        return tensor.to(device)
    return tensor.pin_memory().to(device, non_blocking=True)
