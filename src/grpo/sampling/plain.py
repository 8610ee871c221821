"""The plain sampler: one padded row for each request, through the model's own `generate`.

It is the oracle of the fast sampler, and serves the models that the fast one cannot.
"""

from typing import Any

import torch
from torch import Tensor
from transformers import (
    LogitsProcessor,
    LogitsProcessorList,
    StoppingCriteria,
    StoppingCriteriaList,
)

from grpo.model.policy import Policy, blank_generation_config
from grpo.records import Turn
from grpo.sampling.draws import Draws
from grpo.sampling.sampler import MAX_WAVE_ROWS, Wave, WaveSampler
from grpo.scoring.plain import pad_rows


class PlainSampler(WaveSampler):
    """`generate` knows every model's cache. The tokens are drawn by us, as on the fast path."""

    def __init__(
        self, policy: Policy, max_groups: int = MAX_WAVE_ROWS, use_cache: bool = True
    ) -> None:
        super().__init__(policy, max_groups)
        self.use_cache = use_cache

    @torch.no_grad()
    def decode(self, wave: Wave) -> list[Turn]:
        policy, draws = self.policy, Draws(self.policy, wave)
        ids, mask = pad_rows(policy, [request.context_ids for request in wave.requests], "left")
        model: Any = policy.model
        # A model's own defaults, such as a repetition penalty, would bend the distribution.
        with blank_generation_config(model), policy.autocast():
            model.generate(
                input_ids=ids,
                attention_mask=mask,
                logits_processor=LogitsProcessorList([_ForceDraws(draws, ids.shape[1])]),
                stopping_criteria=StoppingCriteriaList([_Ended(draws)]),
                do_sample=False,
                use_cache=self.use_cache,
                max_new_tokens=wave.max_new_tokens,
                eos_token_id=list(policy.end_ids) or None,
                pad_token_id=0,
            )
        return draws.turns()


class _ForceDraws(LogitsProcessor):
    """Leaves greedy decoding no choice but the token that we drew."""

    def __init__(self, draws: Draws, context_width: int) -> None:
        self._draws, self._context_width = draws, context_width

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Any:
        rows = torch.arange(len(scores), device=scores.device)
        tokens = self._draws.draw(scores, rows, input_ids.shape[1] - self._context_width)
        return torch.full_like(scores, -torch.inf).scatter_(1, tokens[:, None], 0.0)


class _Ended(StoppingCriteria):
    def __init__(self, draws: Draws) -> None:
        self._draws = draws

    def __call__(self, input_ids: Tensor, scores: Any, **_: Any) -> Any:
        return self._draws.ended
