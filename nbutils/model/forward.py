"""The forward pass behind scoring and training, and the check that its fast path is exact."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.nn import functional

from nbutils.errors import UnlearnError
from nbutils.model import products
from nbutils.model.packing import Batch, equal_lengths, prefix_trees
from nbutils.model.placement import send, within_memory
from nbutils.model.precision import InFloat32, half_type
from nbutils.model.tokens import Request

_Result = TypeVar("_Result")
# Words in a slice of the output layer. A CPU's stay in its cache, which doubles the layer's speed.
VOCABULARY_SLICE = {"cpu": 2048, "cuda": 32768, "mps": 32768}
_LIMITED_REACH = ("sliding_window", "window_size", "attention_chunk_size", "attention_window_size")


class Scorer(torch.nn.Module):
    """Trunk and output layer behind one `forward`, as sharding tied weights requires.

    If `fast`, it packs prefix trees. If that or `sliced`, it runs the output layer itself.
    """

    def __init__(
        self, network: Any, fast: bool, batch_tokens: int, bf16: bool = False, sliced: bool = False
    ) -> None:
        super().__init__()
        self.network, self.fast, self.batch_tokens, self.bf16 = network, fast, batch_tokens, bf16
        self._sliced, self.half_type = fast or sliced, half_type(network)
        self.config = config = network.config.get_text_config()
        # Beyond these lengths, which a short probe cannot reveal, a tree would be wrong.
        rope = getattr(config, "rope_parameters", None) or {}
        is_long_rope = rope.get("rope_type") == "longrope"
        self.rope_reach = rope["original_max_position_embeddings"] if is_long_rope else math.inf
        windows = (getattr(config, name, None) or math.inf for name in _LIMITED_REACH)
        self.reach = min(self.rope_reach, *windows)

    @property
    def sliced(self) -> bool:
        """Whether the scorer runs the output layer itself. It cannot once an adapter wraps it."""
        return self._sliced and isinstance(self.network.get_output_embeddings(), torch.nn.Linear)

    def batches(self, requests: Sequence[Request]) -> Iterator[Batch]:
        if self.fast:
            return prefix_trees(requests, self.batch_tokens, self.reach)
        return equal_lengths(requests, self.batch_tokens)

    def within_memory(self, work: Callable[[], _Result]) -> _Result:
        """Return `work()`. If memory runs out, lower `batch_tokens` for good and call it again."""

        def attempt(size: int) -> _Result:
            before, self.batch_tokens = self.batch_tokens, size
            try:
                return work()
            except RuntimeError:
                self.batch_tokens = before
                raise

        return within_memory(attempt, self.batch_tokens, least=16)

    @contextmanager
    def precision(self) -> Iterator[None]:
        """Within the block, the network computes as this scorer wants it to."""
        device = self.network.get_input_embeddings().weight.device
        with (
            torch.autocast(device.type, torch.bfloat16, enabled=self.bf16),
            products.in_layers(device),
        ):
            yield

    def forward(self, batch: Batch, weightings: Sequence[Tensor]) -> list[Tensor]:
        """For each weighting of the batch's tokens, the weighted sum of their log-probabilities."""
        states = self._states(batch)
        sums = []
        for weights in (x.to(batch.node.device) for x in weightings):  # FSDP moves arguments
            used = weights != 0
            node, token, weight = (
                send(x[used], states.device) for x in (batch.node, batch.token, weights)
            )
            # Where two tokens at one node have opposite weights, the normaliser cancels.
            node_weight = weights.new_zeros(len(states)).index_add_(0, batch.node, weights)
            nodes = node_weight.nonzero().flatten()
            normalisers, _ = self._normalisers(states[send(nodes, states.device)])
            total = (weight * self._logits_of(states, node, token)).sum()
            sums.append(total - (send(node_weight[nodes], states.device) * normalisers).sum())
        return sums

    @torch.no_grad()
    def token_logprobs(self, batch: Batch) -> tuple[Tensor, Tensor]:
        return self.scored_tokens(batch)

    def scored_tokens(self, batch: Batch) -> tuple[Tensor, Tensor]:
        """Each scored token's log-probability, and whether it is the model's first choice."""
        states = self._states(batch)
        on_host = batch.node, batch.token, *batch.node.unique(return_inverse=True)
        node, token, nodes, place = (send(x, states.device) for x in on_host)
        size = max(self.batch_tokens // 2, 1024)
        parts = [self._normalisers(states[some]) for some in nodes.split(size)]
        normalisers, highest = (torch.cat(part)[place] for part in zip(*parts, strict=True))
        logits = self._logits_of(states, node, token)
        return logits - normalisers, logits >= highest - 1e-4

    def logits_among(self, tokens: Sequence[int]) -> Callable[[Batch], Tensor]:
        """A function that gives just these tokens' logits, at each scored place of a batch."""
        head = self.network.get_output_embeddings()
        weight = head.weight.detach()[tokens].float()
        bias = 0 if head.bias is None else head.bias.detach()[tokens].float()
        centre = weight.mean(0)  # what all words share is too large for half precision
        dtype = torch.bfloat16 if self.bf16 or self.half_type else weight.dtype
        weight = (weight - centre).to(dtype)

        def logits(batch: Batch) -> Tensor:
            states = self._states(batch)
            states = states.index_select(0, send(batch.node, states.device))
            if not self.sliced:
                return states[:, tokens]
            own = functional.linear(states.to(weight.dtype), weight)
            return self.finished((own + (states @ centre)[:, None]).add_(bias))

        return logits

    def finished(self, logits: Tensor) -> Tensor:
        """Return the logits after any scale or cap that follows the model's output layer."""
        scale = getattr(self.config, "logit_scale", None) or 1
        scale /= getattr(self.config, "logits_scaling", None) or 1
        logits = logits if scale == 1 else logits * scale
        cap = getattr(self.config, "final_logit_softcapping", None)
        return (logits / cap).tanh() * cap if cap else logits

    def _states(self, batch: Batch) -> Tensor:
        """One row per input token: its hidden state if the output is sliced, else its logits."""
        embeddings = self.network.get_input_embeddings().weight
        inputs = {"input_ids": send(batch.input_ids, embeddings.device)}
        if batch.last_descendant is None or batch.position_ids is None:
            inputs["attention_mask"] = torch.ones_like(inputs["input_ids"])
        else:
            last = send(batch.last_descendant, embeddings.device)
            inputs["attention_mask"] = _tree_mask(last, embeddings.dtype)
            inputs["position_ids"] = send(batch.position_ids, embeddings.device)
        with self.precision():
            if not self.sliced:
                return self.network(**inputs, use_cache=False).logits.flatten(0, 1).float()
            hidden = self.network.base_model(**inputs, use_cache=False).last_hidden_state
        return hidden.flatten(0, 1).float().to(self.network.get_output_embeddings().weight.device)

    def _logits_of(self, states: Tensor, node: Tensor, token: Tensor) -> Tensor:
        if not self.sliced:
            return states[node, token]
        head = self.network.get_output_embeddings()
        # Unlike indexing, index_select adds up repeated rows' gradients in a fixed order on a CPU.
        logits = (states.index_select(0, node) * head.weight.index_select(0, token)).sum(-1)
        bias = 0 if head.bias is None else head.bias.index_select(0, token)
        return self.finished(logits + bias)

    def _normalisers(self, states: Tensor) -> tuple[Tensor, Tensor]:
        """The log-sum-exp of each row's logits, and the largest of them."""
        if not self.sliced or not len(states):
            return states.logsumexp(-1), states.detach().amax(-1)
        head, size = self.network.get_output_embeddings(), VOCABULARY_SLICE[states.device.type]
        weights = head.weight.split(size)
        biases = [None] * len(weights) if head.bias is None else head.bias.split(size)
        linear = self._half_linear if self.half_type else products.linear
        sums, highest = [], []
        for weight, bias in zip(weights, biases, strict=True):
            logits = self.finished(linear(states, weight, bias))
            highest.append(logits.detach().amax(-1))
            sums.append(logits.sub_(highest[-1][:, None]).exp_().sum(-1).log() + highest[-1])
        return torch.stack(sums).logsumexp(0), torch.stack(highest).amax(0)

    def _half_linear(self, states: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        """Float32 logits from a half-precision product.

        GPT-2's logits lie near -100, where bf16 counts in halves. So what all words share is taken
        out first, and each row's largest logit, which rules its normaliser, is computed again.
        """
        centre = weight.detach().mean(0, dtype=torch.float32)
        rough = states.to(self.half_type) @ (weight - centre).to(self.half_type).T
        top = rough.argmax(-1)
        exact = (states * weight.index_select(0, top)).sum(-1, keepdim=True)
        logits = (rough + (states @ centre)[:, None]).scatter_(1, top[:, None], exact)
        return logits if bias is None else logits + bias


def _tree_mask(last_descendant: Tensor, dtype: torch.dtype) -> Tensor:
    """Return an attention mask in which each node sees only itself and its ancestors."""
    nodes = torch.arange(last_descendant.shape[1], device=last_descendant.device)
    hidden = (nodes > nodes[:, None]) | (nodes[:, None] > last_descendant[:, None, None])
    # Additive, because eager attention misreads a boolean mask.
    lowest = max(torch.finfo(torch.bfloat16).min, torch.finfo(dtype).min)
    return torch.zeros_like(hidden, dtype=dtype).masked_fill_(hidden, lowest)


def fast_path_is_exact(network: Any, trees: bool = True) -> bool:
    """Whether a sliced output layer, with or without prefix trees, gives the network's scores."""
    plain, fast = Scorer(network, False, 64), Scorer(network, trees, 64, sliced=True)
    expected = _probe(plain)
    if not expected.isfinite().all():
        raise UnlearnError("The model's scores are not finite: its weights hold NaN or infinity.")
    if not isinstance(network.get_output_embeddings(), torch.nn.Linear):
        return False
    fast.reach = max(fast.reach, 8)  # the probe must branch
    try:
        # Half precision rounds by more than a wrong mask would show.
        with InFloat32() if plain.half_type else nullcontext():
            if plain.half_type:
                expected = _probe(plain)
            scores_agree = torch.allclose(_probe(fast), expected, rtol=0, atol=2e-3)
            return scores_agree and _large_logits_agree(fast)
    except Exception:  # an architecture that takes no tree mask may fail in any way
        return False


def _probe(scorer: Scorer) -> Tensor:
    requests = [Request(tokens) for tokens in [(5, 6, 7, 8, 9), (5, 6, 9, 7, 4), (8, 4, 6, 5, 7)]]
    (batch,) = scorer.batches(requests)
    return scorer.token_logprobs(batch)[0].cpu()[batch.request.argsort(stable=True)]


@torch.no_grad()
def _large_logits_agree(scorer: Scorer) -> bool:
    """Whether `finished` treats large logits as the network does. An unknown cap would show."""
    network, large = scorer.network, torch.tensor(1000.0)
    head = network.get_output_embeddings()
    hook = head.register_forward_hook(lambda _, __, logits: torch.full_like(logits, 1000))
    try:
        token = torch.tensor([[5]], device=network.get_input_embeddings().weight.device)
        return torch.allclose(network(token, use_cache=False).logits.cpu(), scorer.finished(large))
    finally:
        hook.remove()
