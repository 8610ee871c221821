"""The fast sampler: one prefill over the prompts' prefix tree, then a token at a time."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial

import torch
from torch import Tensor, nn

from grpo.model.attention import hidden_states, shared_prefix_attention
from grpo.model.cache import GroupCache
from grpo.model.draws import Draws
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

    with shared_prefix_attention(policy):
        hidden = hidden_states(policy, policy.tensor(prompts.tokens), depths, cache.prefill)
        hidden = hidden[last_nodes]
        with _decoding_linears(policy):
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


@contextmanager
def _decoding_linears(policy: Policy) -> Iterator[None]:
    """Run the linear layers in the form that suits a few rows and unchanging weights."""
    layers = [module for module in policy.model.modules() if type(module) is nn.Linear]
    if policy.dtype == torch.bfloat16:
        for layer in layers:  # cast once, and not for each token
            weight = layer.weight.to(policy.dtype)
            vars(layer)["forward"] = partial(nn.functional.linear, weight=weight, bias=layer.bias)
    elif policy.device.type == "cpu" and torch.backends.mkl.is_available():
        for layer in layers:
            vars(layer)["forward"] = partial(_weight_first, layer.weight, layer.bias)
    try:
        yield
    finally:
        for layer in layers:
            vars(layer).pop("forward", None)


def _weight_first(weight: Tensor, bias: Tensor | None, inputs: Tensor) -> Tensor:
    """A linear layer as (W x')'. With few rows, MKL runs this faster than x W'."""
    outputs = torch.mm(weight, inputs.flatten(0, -2).T).T.contiguous()
    return (outputs if bias is None else outputs + bias).view(*inputs.shape[:-1], -1)
