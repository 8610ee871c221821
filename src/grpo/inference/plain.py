"""The plain sampler: one padded row for each request, through the model's own `generate`.

It is the oracle of the fast sampler, and serves the models that the fast one cannot.
"""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from transformers import (
    Cache,
    LogitsProcessor,
    LogitsProcessorList,
    StoppingCriteria,
    StoppingCriteriaList,
)

from grpo.inference.draws import Draws
from grpo.inference.sampler import MAX_WAVE_ROWS, TOKEN_BYTES, Wave, WaveSampler
from grpo.models.families import can_skip_logits, sizes_of
from grpo.models.memory import BatchSize, cache_bytes, logit_bytes, working_bytes
from grpo.models.policy import Policy, blank_generation_config
from grpo.ops.blockwise import attention_bytes
from grpo.ops.plain import pad_rows, picture_inputs, plain_pass
from grpo.records import TokenIds, Turn, has_images

LOGIT_COPIES = 8  # the model's logits, `generate`'s copies, and the steps from them to a token


class PlainSampler(WaveSampler):
    """`generate` knows every model's cache. The tokens are drawn by us, as on the fast path."""

    def __init__(
        self,
        policy: Policy,
        max_groups: int = MAX_WAVE_ROWS,
        use_cache: bool = True,
        shares_prefill: bool = False,
    ) -> None:
        super().__init__(policy, max_groups)
        self.use_cache, self.shares_prefill = use_cache, shares_prefill

    @torch.no_grad()
    def decode(self, wave: Wave) -> list[Turn]:
        """A prompt with pictures is decoded apart from all others."""
        parts: dict[TokenIds, list[int]] = {}
        for row, request in enumerate(wave.requests):
            context = request.context_ids
            parts.setdefault(context if has_images(context) else (), []).append(row)
        turns: dict[int, Turn] = {}
        for context, rows in parts.items():
            part = replace(wave, requests=[wave.requests[row] for row in rows])
            decode = self._with_pictures if context else self._of_text
            turns |= dict(zip(rows, decode(part), strict=True))
        return [turns[row] for row in range(len(turns))]

    def _of_text(self, wave: Wave) -> list[Turn]:
        ids, mask = pad_rows(
            self.policy, [request.context_ids for request in wave.requests], "left"
        )
        with _prefill_once(self.policy, wave, {}) if self.shares_prefill else nullcontext():
            return self._generate(wave, {"input_ids": ids, "attention_mask": mask})

    def _with_pictures(self, wave: Wave) -> list[Turn]:
        policy, context = self.policy, wave.requests[0].context_ids
        tables, others = picture_inputs(policy, context)
        rows = {
            name: torch.cat([part] * len(wave.requests)) for name, part in (tables | others).items()
        }
        if not self.shares_prefill:
            return self._generate(wave, rows)
        with policy.tower.remembered(policy.model, context), _prefill_once(policy, wave, others):
            return self._generate(wave, rows)

    def _generate(self, wave: Wave, inputs: dict[str, Tensor]) -> list[Turn]:
        policy, draws, ids = self.policy, Draws(self.policy, wave), inputs["input_ids"]
        model: Any = policy.model
        width = self._pass_width(ids.shape[1], wave.max_new_tokens)
        # A model's own defaults, such as a repetition penalty, would bend the distribution.
        with blank_generation_config(model), plain_pass(policy, width):
            model.generate(
                **inputs,
                logits_processor=LogitsProcessorList([_ForceDraws(draws, ids.shape[1])]),
                stopping_criteria=StoppingCriteriaList([_Ended(draws)]),
                do_sample=False,
                use_cache=self.use_cache,
                max_new_tokens=wave.max_new_tokens,
                eos_token_id=list(policy.end_ids) or None,
                pad_token_id=0,
            )
        return draws.turns()

    def wave_bytes(self, size: BatchSize) -> int:
        policy, config = self.policy, self.policy.text_config
        width = self._pass_width(size.prompt_tokens, size.new_tokens)
        logit_rows = LOGIT_COPIES + (0 if can_skip_logits(policy.model) else 2 * width)
        one_pass = width * working_bytes(config) + attention_bytes(policy, width)
        # Each step copies a layer's keys and values to extend them, and again for each query head.
        sizes = sizes_of(config)
        cached = size.width * (cache_bytes(config) + 4 * 2 * (sizes.keys + sizes.queries))
        drawn = size.new_tokens * TOKEN_BYTES + logit_rows * logit_bytes(config)
        return size.rows * (one_pass + cached + drawn)

    def _pass_width(self, context_tokens: int, new_tokens: int) -> int:
        """The most tokens of a row that go through the model at once."""
        return context_tokens if self.use_cache else context_tokens + new_tokens


@contextmanager
def _prefill_once(policy: Policy, wave: Wave, pictures: dict[str, Tensor]) -> Iterator[None]:
    """Within this, the model's first call reads each distinct context once.

    Its cache is then spread over the rows, as beam search does. That also suits recurrent layers.
    `pictures` has the inputs for those of a single context.
    """
    contexts = [request.context_ids for request in wave.requests]
    distinct = list(dict.fromkeys(contexts))
    leaders = policy.tensor([contexts.index(context) for context in distinct])
    groups = policy.tensor([distinct.index(context) for context in contexts])

    def narrow(_: Any, args: Any, inputs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        tables = {name: part for name, part in inputs.items() if getattr(part, "ndim", 0) > 1}
        return args, inputs | {
            name: pictures[name] if name in pictures else part.index_select(-2, leaders)
            for name, part in tables.items()
        }

    def spread(_: Any, __: Any, output: Any) -> None:
        before.remove()
        after.remove()
        output.logits = output.logits[groups]
        (cache,) = {part for part in output.values() if isinstance(part, Cache)}
        cache.reorder_cache(groups)  # type: ignore[arg-type]

    model = policy.model
    with (
        model.register_forward_pre_hook(narrow, with_kwargs=True) as before,
        model.register_forward_hook(spread) as after,
    ):
        yield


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
