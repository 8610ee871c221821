"""The fast sampler: one prefill over the prompts' prefix tree, then a token at a time."""

from collections.abc import Sequence

import torch

from grpo.model.attention import hidden_states, shared_prefix_attention
from grpo.model.cache import GroupCache
from grpo.model.draws import Draws
from grpo.model.linears import decoding_linears
from grpo.model.packing import build_tree
from grpo.model.policy import Policy
from grpo.records import Request, Rollout, Sampling


@torch.inference_mode()
def sample_shared(
    policy: Policy, requests: Sequence[Request], sampling: Sampling
) -> list[list[Rollout]]:
    size = sampling.group_size
    prompts = build_tree([request.prompt_ids for request in requests])
    cache = GroupCache(policy, prompts, size, sampling.max_new_tokens)
    draws = Draws(policy, requests, sampling)
    head, end_ids = policy.model.get_output_embeddings(), policy.tensor(policy.end_ids)
    last_nodes = policy.tensor([path[-1] for path in prompts.paths]).repeat_interleave(size)  # [B]
    depths = policy.tensor(prompts.depths)

    with shared_prefix_attention(policy), decoding_linears(policy):
        hidden = hidden_states(policy, policy.tensor(prompts.tokens), depths, cache.prefill)
        hidden = hidden[last_nodes]
        for position in range(sampling.max_new_tokens):
            tokens = draws.draw(head(hidden), cache.rows, position)
            going = torch.isin(tokens, end_ids, invert=True).nonzero()[:, 0]
            if len(going) == 0 or position + 1 == sampling.max_new_tokens:
                break
            if len(going) < len(tokens):
                cache.keep(going)
            positions = depths[last_nodes[cache.rows]] + 1 + position
            hidden = hidden_states(policy, tokens[going], positions, cache.decode)
            cache.filled += 1
    return draws.groups()
