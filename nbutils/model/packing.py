"""Laying token sequences out for the model, with little padding and no prefix computed twice."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby

import numpy as np
import torch

from nbutils.model.tokens import Request, common_prefix

TREE_NODES = 512  # attention costs the square of a tree's size, so a large batch holds several
_Paths = dict[int, list[int]]  # for each request, the nodes of its tokens
_Tree = tuple[list[int], _Paths]  # the nodes' tokens, in depth-first order


@dataclass(frozen=True)
class Batch:
    """Model inputs, and one entry in the last four tensors for each token to score."""

    input_ids: torch.Tensor
    position_ids: torch.Tensor | None  # these two only where the input has a branching tree
    last_descendant: torch.Tensor | None
    node: torch.Tensor  # the place in the flattened input that predicts the token
    token: torch.Tensor
    request: torch.Tensor
    position: torch.Tensor  # the token's place in its request


def prefix_trees(
    requests: Sequence[Request], max_tokens: int, reach: float = float("inf")
) -> Iterator[Batch]:
    """Pack requests into rows that each hold a prefix tree of at most `reach` nodes."""
    scored = [index for index, request in enumerate(requests) if request.scored]
    longer = {index for index in scored if len(requests[index].tokens) - 1 > reach}
    yield from equal_lengths(requests, max_tokens, longer)
    trees = _trees(requests, (i for i in scored if i not in longer), min(max_tokens, reach))
    if max_tokens <= min(TREE_NODES, reach):
        yield from (_stacked(requests, [tree]) for tree in trees)
        return
    rows: list[_Tree] = []
    for tree in sorted(trees, key=lambda tree: -len(tree[0])):
        width = len(rows[0][0]) if rows else 0
        if width * (len(rows) + 1) > max_tokens or width - len(tree[0]) > TREE_NODES:
            yield _stacked(requests, rows)
            rows = []
        rows.append(tree)
    if rows:
        yield _stacked(requests, rows)


def equal_lengths(
    requests: Sequence[Request], max_tokens: int, among: Iterable[int] | None = None
) -> Iterator[Batch]:
    """Plain unpadded batches, which are right for every architecture."""
    among = range(len(requests)) if among is None else among
    ordered = sorted((len(requests[i].tokens) - 1, i) for i in among if requests[i].scored)
    for length, members in groupby(ordered, key=lambda entry: entry[0]):
        sharing: dict[tuple[int, ...], list[int]] = {}
        for _, index in members:
            sharing.setdefault(requests[index].tokens[:-1], []).append(index)
        path, size = list(range(length)), max(max_tokens // length, 1)
        rows = [(list(inputs), dict.fromkeys(some, path)) for inputs, some in sharing.items()]
        for first in range(0, len(rows), size):
            yield _stacked(requests, rows[first : first + size])


def _trees(requests: Sequence[Request], among: Iterable[int], max_nodes: float) -> Iterator[_Tree]:
    tokens: list[int] = []
    paths: _Paths = {}
    path: list[int] = []
    previous: tuple[int, ...] = ()
    # In sorted order, a sequence shares its longest prefix with the one before it.
    for inputs, index in sorted((requests[i].tokens[:-1], i) for i in among):
        shared = common_prefix(previous, inputs)
        room = min(max(TREE_NODES, 2 * shared), max_nodes)  # a long prefix is worth a larger tree
        if tokens and shared < len(inputs) and len(tokens) + len(inputs) - shared > room:
            yield tokens, paths
            tokens, paths, shared = [], {}, 0
        path = path[:shared] + list(range(len(tokens), len(tokens) + len(inputs) - shared))
        tokens += inputs[shared:]
        paths[index], previous = path, inputs
    if tokens:
        yield tokens, paths


def _stacked(requests: Sequence[Request], trees: list[_Tree]) -> Batch:
    """A row for each tree, the widest first. Padding follows the nodes, so none of them sees it."""
    width = len(trees[0][0])
    inputs = np.zeros((3, len(trees), width), np.int64)
    input_ids, depth, last_descendant = inputs  # views, which fill `inputs`
    last_descendant[:] = np.arange(width)
    targets, branches = [], False
    for row, (tokens, paths) in enumerate(trees):
        input_ids[row, : len(tokens)] = tokens
        branches |= all(len(path) < len(tokens) for path in paths.values())
        for index, path in paths.items():
            request, nodes, places = requests[index], np.array(path), np.arange(len(path))
            depth[row, nodes], last_descendant[row, nodes] = places, path[-1]
            # Batch's node, token, request and position.
            fields = [nodes + row * width, request.tokens[1:], [index] * len(path), places + 1]
            targets.append(np.array(fields, np.int64)[:, request.start - 1 :])
    ids, *tree = torch.from_numpy(inputs)
    scored = torch.from_numpy(np.concatenate(targets, axis=1))
    return Batch(ids, *(tree if branches else [None, None]), *scored)  # type: ignore[arg-type]
