"""From logits to tokens. Both samplers draw here, so the same seeds give the same answers."""

import math

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from grpo.errors import UserError
from grpo.inference.sampler import Wave
from grpo.models.policy import Policy
from grpo.models.stops import StopWatcher
from grpo.records import FinishReason, Turn

BASE = 32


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


class Draws:
    """Draws the tokens of a wave's rows, notes where each row ends, and makes their turns."""

    def __init__(self, policy: Policy, wave: Wave) -> None:
        self._policy, self._wave = policy, wave
        streams = [np.random.default_rng(request.seed) for request in wave.requests]
        digits = math.ceil(math.log(policy.text_config.vocab_size, BASE))
        uniforms = [s.random((wave.max_new_tokens, digits), np.float32) for s in streams]
        self._uniforms = policy.tensor(np.stack(uniforms), torch.float32)  # [B, T, D], in [0, 1)
        self._logp = self._uniforms.new_zeros(self._uniforms.shape[:2])
        self._tokens = torch.zeros_like(self._logp, dtype=torch.long)
        self._end_ids = policy.tensor(policy.end_ids)
        self._watchers = [
            [StopWatcher(stops) for stops in (policy.stops, request.stops) if stops]
            for request in wave.requests
        ]
        self._stopped: dict[int, int] = {}  # row -> its length, if a stop string ended it
        self.ended = policy.tensor([False] * len(streams), torch.bool)  # [B]

    def draw(self, logits: Tensor, rows: Tensor, position: int) -> Tensor:
        """[R, V] logits of the given rows -> their [R] tokens at this position in the turn."""
        logits, temperature = logits.float(), self._policy.temperature
        chances = (logits if temperature == 1 else logits / temperature).softmax(dim=-1)
        if self._wave.greedy:
            tokens = logits.argmax(dim=-1, keepdim=True)
        else:  # NaN logits give token 0, and `turns` says so
            weights = most_likely(chances, self._policy.top_k, self._policy.top_p)
            tokens = pick(weights, self._uniforms[rows, position])[:, None]
        self._tokens[rows, position] = tokens[:, 0]
        self._logp[rows, position] = chances.gather(1, tokens)[:, 0].log()
        self.ended[rows] |= torch.isin(tokens[:, 0], self._end_ids)
        if any(self._watchers):
            self._watch(rows, tokens[:, 0], position)
        return tokens[:, 0]

    def tokens_before(self, row: int, position: int) -> list[int]:
        return self._tokens[row, :position].tolist()

    def _watch(self, rows: Tensor, tokens: Tensor, position: int) -> None:
        going = ~self.ended[rows]  # the plain path goes on drawing for rows that have ended
        for row, token in zip(rows[going].tolist(), tokens[going].tolist(), strict=True):
            if any(watcher.completes(token) for watcher in self._watchers[row]):
                self._stopped[row] = position + 1
                self.ended[row] = True

    def turns(self) -> list[Turn]:
        turns, end_ids = [], self._policy.end_ids
        rows = zip(self._wave.requests, self._tokens.tolist(), self._logp.tolist(), strict=True)
        for row, (request, tokens, logp) in enumerate(rows):
            end = next((t + 1 for t, id_ in enumerate(tokens) if id_ in end_ids), None)
            reason: FinishReason = "length" if end is None else "end_token"
            if row in self._stopped:
                end, reason = self._stopped[row], "stop_string"
            if np.isnan(logp[:end]).any():
                raise UserError(
                    "The model's logits are not finite. If it has been training, lower --lr; "
                    "if not, its weights are damaged."
                )
            sampled = tuple(tokens[:end]), tuple(logp[:end])
            turns.append(Turn(request.context_ids, *sampled, reason, self._wave.policy_version))
        return turns
