"""Weight vectors, the units that PCGU ranks, for whole and for sharded weights alike."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers.pytorch_utils import Conv1D


def local(tensor: Any) -> Tensor:
    """This process's rows of a tensor: all of them, unless it is sharded."""
    tensor = tensor.detach()
    return tensor.to_local() if hasattr(tensor, "to_local") else tensor


def local_rows(weight: Any) -> slice:
    """Return the slice of a weight's rows that this process holds."""
    if not hasattr(weight, "device_mesh"):
        return slice(0, len(weight))
    mesh = weight.device_mesh
    # FSDP2 gives each process an equal run of rows, until none are left.
    per_process = math.ceil(len(weight) / mesh.size())
    first = min(mesh.get_local_rank() * per_process, len(weight))
    return slice(first, first + len(local(weight)))


@dataclass(frozen=True)
class Partition:
    """How one weight splits into vectors, and where they stand in the model-wide list."""

    name: str
    weight: Any
    axes: tuple[int, ...]  # the dimensions that count the vectors; none if the weight is one vector
    first: int

    @property
    def count(self) -> int:
        return math.prod(self.weight.shape[axis] for axis in self.axes)

    @property
    def span(self) -> slice:
        """The vectors that this process holds, in whole or in part."""
        if 0 not in self.axes:
            return slice(self.first, self.first + self.count)
        held, each = local_rows(self.weight), self.count // len(self.weight)
        return slice(self.first + each * held.start, self.first + each * held.stop)

    def sum_by_vector(self, values: Tensor) -> Tensor:
        within = [dim for dim in range(values.ndim) if dim not in self.axes]
        return values.sum(within, dtype=torch.float32).reshape(-1)

    def spread(self, per_vector: Tensor) -> Tensor:
        """This weight's entries of a model-wide tensor, shaped to broadcast over the weight."""
        sizes = enumerate(local(self.weight).shape)
        shape = [size if dim in self.axes else 1 for dim, size in sizes]
        return per_vector[self.span].to(self.weight.device).view(shape)


def partitions(network: Any, aggregation: str) -> list[Partition]:
    transposed = {id(layer.weight) for layer in network.modules() if isinstance(layer, Conv1D)}
    found, first = [], 0
    for name, weight in network.named_parameters():  # yields a tied weight once
        by_row = (aggregation == "input") != (id(weight) in transposed)
        axes: tuple[int, ...]
        if weight.ndim < 2:
            axes = ()
        elif weight.ndim == 3 and weight.shape[1] > 1:  # a matrix for each expert
            axes = (0, 1) if by_row else (0, 2)
        else:
            axes = (0,) if by_row else (1,)
        found.append(Partition(name, weight, axes, first))
        first += found[-1].count
    return found


def cosines(aa: Tensor, ad: Tensor, dd: Tensor) -> Tensor:
    """cos(a, a + d) from dot products; infinite, so ranked last, where either vector is zero.

    Most cosines lie within float32's rounding of 1. Working from the difference keeps their order.
    """
    aa, ad, dd = ((x.cpu() if x.is_mps else x).double() for x in (aa, ad, dd))
    bb = aa + 2 * ad + dd
    is_zero = (aa == 0) | (bb <= 1e-6 * aa)  # the second is a sum of rounded terms
    return torch.where(is_zero, torch.inf, (aa + ad) / (aa * bb).sqrt())


def mere_rounding(parts: list[Partition], aa: Tensor) -> list[int]:
    """Biases whose gradient is zero but for rounding, as an attention key's always is.

    Their cosines are random, and would make the choice depend on the order of additions.
    """
    biases = [part.first for part in parts if not part.axes]
    squares = dict(zip(biases, aa[biases].tolist(), strict=True))
    negligible = 1e-12 * max(squares.values(), default=0)
    return [index for index, square in squares.items() if square < negligible]
