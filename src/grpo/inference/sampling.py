"""From logits to tokens. Both runners draw here, so the same seeds give the same answers."""

import math
from collections import defaultdict
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from grpo.errors import UserError
from grpo.inference.grammar import Matcher
from grpo.models.stops import StopStrings, StopWatcher
from grpo.ops.masks import mask_logits
from grpo.records import FinishReason, Request, Turn

BASE = 32
NEGLIGIBLE = -9999.0  # a log-probability: no token that could be drawn has it
TOKEN_BYTES = 128  # a sampled token's id and log-probability, in Python's lists
_stop_strings = lru_cache(16)(StopStrings)


class Generation:
    """A request while it is being answered."""

    def __init__(self, request: Request, tokenizer: Any = None) -> None:
        """The tokenizer is for stop strings and grammars."""
        self.request, self.params = request, request.params
        stop, grammar = self.params.stop, self.params.grammar
        self._watcher = StopWatcher(_stop_strings(stop, tokenizer)) if stop else None
        self._matcher = Matcher(grammar, tokenizer) if grammar else None
        self.tokens = list(request.context_ids)  # and then the sampled ones
        self.logp: list[float] = []
        self.top_logprobs: list[dict[int, float]] = []
        self.finish_reason: FinishReason | None = None
        self.rng = np.random.default_rng(request.params.seed)

    @property
    def tokens_left(self) -> int:
        return self.params.max_tokens - len(self.logp)

    @property
    def mask(self) -> bytes | None:
        """For its next token."""
        return self._matcher.masks[-1] if self._matcher else None

    def append(self, token: int, logp: float) -> None:
        if math.isnan(logp):
            raise UserError(
                "The model's logits are not finite. If it has been training, lower --lr; "
                "if not, its weights are damaged."
            )
        self.tokens.append(token)
        self.logp.append(logp)
        is_stuck = self._matcher and not self._matcher.advance(token)
        if token in self.params.stop_token_ids:
            self.finish_reason = "end_token"
        elif self._watcher and self._watcher.completes(token):
            self.finish_reason = "stop_string"
        elif is_stuck or not self.tokens_left:
            self.finish_reason = "length"

    def turn(self, version: int) -> Turn:
        assert self.finish_reason
        context = self.request.context_ids
        sampled = tuple(self.tokens[len(context) :]), tuple(self.logp)
        return Turn(
            context,
            *sampled,
            self.finish_reason,
            (version,) * len(self.logp),
            self.params.temperature,
            top_logprobs=tuple(self.top_logprobs),
            masks=tuple(self._matcher.masks[:-1]) if self._matcher else (),
        )


def sample(logits: Tensor, rows: Sequence[int], generations: Sequence[Generation]) -> None:
    """Append a token to each generation, from its row of the [R, V] logits."""
    alike: dict[object, list[int]] = defaultdict(list)
    for index, each in enumerate(generation.params for generation in generations):
        alike[each.temperature, each.top_k, each.top_p, each.greedy].append(index)
    for indices in alike.values():
        own = logits.index_select(0, torch.tensor([rows[i] for i in indices], device=logits.device))
        members = [generations[i] for i in indices]
        own, masks = own.float(), [generation.mask for generation in members]
        own = mask_logits(own, masks) if any(masks) else own
        for row, generation in enumerate(members):
            if count := min(generation.params.top_logprobs, own.shape[1]):
                logp, ids = (own[row] / generation.params.temperature).log_softmax(0).topk(count)
                pairs = zip(ids.tolist(), logp.tolist(), strict=True)
                generation.top_logprobs.append({i: x for i, x in pairs if x > NEGLIGIBLE})
        _sample_alike(own, members)


def _sample_alike(logits: Tensor, generations: Sequence[Generation]) -> None:
    params = generations[0].params
    chances = (logits if params.temperature == 1 else logits / params.temperature).softmax(dim=-1)
    if params.greedy:
        tokens = logits.argmax(dim=-1)
    else:  # NaN logits give token 0, and `append` says so
        digits = math.ceil(math.log(logits.shape[1], BASE))
        uniforms = np.stack([each.rng.random(digits, np.float32) for each in generations])
        weights = most_likely(chances, params.top_k, params.top_p)
        tokens = pick(weights, torch.as_tensor(uniforms, device=logits.device))
    logp = chances.gather(1, tokens[:, None])[:, 0].log()
    for generation, *drawn in zip(generations, tokens.tolist(), logp.tolist(), strict=True):
        generation.append(*drawn)


def pick(weights: Tensor, uniforms: Tensor) -> Tensor:
    """[R, V] weights, [R, D] uniforms -> [R] indices, drawn one digit in `BASE` at a time.

    One uniform over the whole vocabulary would meet V boundaries, which rounding moves, so
    another batch or count of processes would change many more tokens.
    """
    rows, levels = torch.arange(len(weights), device=weights.device), []
    for _ in range(uniforms.shape[1] - 1):
        if missing := -weights.shape[1] % BASE:
            weights = pad(weights, (0, missing))
        levels.append(weights.unflatten(1, (-1, BASE)))
        weights = levels[-1].sum(dim=-1)
    index = torch.zeros_like(rows)
    for level, uniform in zip([weights[:, None], *reversed(levels)], uniforms.T, strict=True):
        cumulative = level[rows, index].cumsum(dim=-1)
        index = index * BASE + (cumulative / cumulative[:, -1:] <= uniform[:, None]).sum(dim=-1)
    return index


def most_likely(probabilities: Tensor, top_k: int, top_p: float) -> Tensor:
    """[R, V], with 0 for all but the `top_k` likeliest, and then the fewest that hold `top_p`."""
    if not top_k and top_p == 1:
        return probabilities
    size = probabilities.shape[1]
    falling = probabilities.topk(min(top_k or size, size)).values
    least = falling[:, -1:]
    if top_p < 1:
        sums = falling.cumsum(dim=-1)
        least = falling.gather(1, (sums < top_p * sums[:, -1:]).sum(dim=-1, keepdim=True))
    return probabilities.masked_fill(probabilities < least, 0)
