"""The plain path's runner: one padded row for each request, through the model's own `generate`.

It is the oracle of the fast one, and serves the models that the fast one cannot.
"""

from bisect import bisect_right
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from math import ceil
from typing import Any

import torch
from torch import Tensor
from transformers import Cache, LogitsProcessorList, StoppingCriteriaList

from grpo.inference.limits import MAX_ROWS
from grpo.inference.sampling import TOKEN_BYTES, Generation, sample
from grpo.models.families import can_skip_logits, sizes_of
from grpo.models.memory import LEAST_GROWTH, BatchSize, cache_bytes, logit_bytes, working_bytes
from grpo.models.policy import PolicyModel, blank_generation_config
from grpo.ops.padded import attention_bytes, image_inputs, pad_rows, plain_pass
from grpo.records import TokenIds, has_images

LOGIT_COPIES = 8  # the model's logits, `generate`'s copies, and the steps from them to a token


@dataclass(frozen=True)
class PaddedRunner:
    """`generate` knows every model's cache. A batch runs until its last row has ended."""

    policy: PolicyModel
    max_prompts: int = MAX_ROWS  # distinct ones in a batch
    use_cache: bool = True
    shares_prefill: bool = False
    waiting: list[Generation] = field(default_factory=list)

    def begin(self) -> "PaddedRunner":
        return replace(self, waiting=[])

    def add(self, generation: Generation) -> None:
        self.waiting.append(generation)

    @torch.no_grad()
    def step(self) -> list[Generation]:
        batch, policy = self.take_batch(), self.policy
        contexts = [generation.request.context_ids for generation in batch]
        if has_images(contexts[0]):
            tables, images = image_inputs(policy, contexts[0])
            inputs = {name: torch.cat([x] * len(batch)) for name, x in (tables | images).items()}
        else:
            ids, mask = pad_rows(policy, contexts, "left")
            inputs, images = {"input_ids": ids, "attention_mask": mask}, {}
        shares_images = self.shares_prefill and has_images(contexts[0])
        with (
            policy.tower.remembered(policy.model, contexts[0]) if shares_images else nullcontext(),
            _prefill_once(policy, contexts, images) if self.shares_prefill else nullcontext(),
        ):
            self._generate(batch, inputs)
        return batch

    def take_batch(self) -> list[Generation]:
        """The first that fit. They have one limit, and a prompt with images is decoded alone."""
        first = self.waiting[0]
        alone = has_images(first.request.context_ids)
        alike = [
            each
            for each in self.waiting
            if each.params.max_tokens == first.params.max_tokens
            and (each.tokens == first.tokens if alone else not has_images(each.request.context_ids))
        ][: 2 * MAX_ROWS]

        def is_too_large(rows: int) -> bool:
            groups = Counter(each.request.context_ids for each in alike[:rows])
            size = BatchSize(1, rows, max(map(len, groups)), first.params.max_tokens)
            limit = self._limit(size) if len(groups) == 1 else self.policy.engine_bytes
            return len(groups) > self.max_prompts or self.batch_bytes(size) > limit

        most = bisect_right(range(1, min(len(alike), MAX_ROWS) + 1), False, key=is_too_large)
        batch = alike[: ceil(len(alike) / ceil(len(alike) / most))]  # a few last rows run slowly
        taken = set(batch)
        self.waiting[:] = [each for each in self.waiting if each not in taken]
        return batch

    def _generate(self, batch: list[Generation], inputs: dict[str, Tensor]) -> None:
        policy, new_tokens = self.policy, batch[0].params.max_tokens

        def force_our_tokens(_: Tensor, scores: Tensor) -> Tensor:
            rows = [row for row, each in enumerate(batch) if not each.finish_reason]
            if rows:
                sample(scores, rows, [batch[row] for row in rows])
            tokens = policy.tensor(
                [[0 if each.finish_reason else each.tokens[-1]] for each in batch]
            )
            return torch.full_like(scores, -torch.inf).scatter_(1, tokens, 0.0)

        def have_ended(*_: Any, **__: Any) -> Tensor:
            return policy.tensor([bool(each.finish_reason) for each in batch], torch.bool)

        model: Any = policy.model
        width = self._pass_width(inputs["input_ids"].shape[1], new_tokens)
        # A model's own defaults, such as a repetition penalty, would bend the distribution.
        with blank_generation_config(model), plain_pass(policy, width, copies={}):
            model.generate(
                **inputs,
                logits_processor=LogitsProcessorList([force_our_tokens]),
                stopping_criteria=StoppingCriteriaList([have_ended]),
                do_sample=False,
                use_cache=self.use_cache,
                max_new_tokens=new_tokens,
                pad_token_id=0,
            )

    def peak_bytes(self, size: BatchSize) -> int:
        rows = min(min(size.prompts, self.max_prompts) * size.group_size, MAX_ROWS)
        return min(self.batch_bytes(replace(size, prompts=1, group_size=rows)), self._limit(size))

    def batch_bytes(self, size: BatchSize) -> int:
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

    def _limit(self, size: BatchSize) -> int:
        alone = self.batch_bytes(replace(size, prompts=1, group_size=1))
        return max(self.policy.engine_bytes, int(LEAST_GROWTH * alone))


@contextmanager
def _prefill_once(
    policy: PolicyModel, contexts: Sequence[TokenIds], images: dict[str, Tensor]
) -> Iterator[None]:
    """Within this, the model's first call reads each distinct context once.

    Its cache is then spread over the rows, as beam search does. That also suits recurrent layers.
    `images` has the inputs for those of a single context.
    """
    distinct = list(dict.fromkeys(contexts))
    leaders = policy.tensor([contexts.index(context) for context in distinct])
    groups = policy.tensor([distinct.index(context) for context in contexts])

    def only_distinct(_: Any, args: Any, inputs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        tables = {name: part for name, part in inputs.items() if getattr(part, "ndim", 0) > 1}
        return args, inputs | {
            name: images[name] if name in images else part.index_select(-2, leaders)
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
        model.register_forward_pre_hook(only_distinct, with_kwargs=True) as before,
        model.register_forward_hook(spread) as after,
    ):
        yield
