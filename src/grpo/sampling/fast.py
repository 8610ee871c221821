"""The fast sampler: one prefill over the prefix tree of the contexts, then a token at a time."""

import numpy as np
import torch
from torch import Tensor

from grpo.model.families import sizes_of, text_model
from grpo.model.head import Head
from grpo.model.layers import Forwards, replaced_forwards
from grpo.model.memory import BatchSize, cache_bytes, logit_bytes, working_bytes
from grpo.model.policy import Policy
from grpo.records import TokenIds, Turn
from grpo.sampling import decoder
from grpo.sampling.cache import BranchCache, GroupCache, StaticCache
from grpo.sampling.draws import Draws
from grpo.sampling.graphs import as_cuda_graph
from grpo.sampling.linears import Linears
from grpo.sampling.prefixes import PrefixStore
from grpo.sampling.sampler import TOKEN_BYTES, Wave, WaveSampler
from grpo.scoring.attention import hidden_states, shared_prefix_attention
from grpo.scoring.tree import Indices, PrefixTree, build_tree

STATIC_DEVICES = ("cuda", "mps")  # MPS compiles and keeps a graph for each new shape
TOKENS_BETWEEN_WAITS = 16
LOGIT_COPIES = 5  # the logits, and the steps from them to a token
SCORE_COPIES = 4  # of a row's attention scores, in `GroupCache.decode`


class FastSampler(WaveSampler):
    _forwards: Forwards | None = None  # made once for all the waves
    _prefixes: PrefixStore | None = None

    @torch.inference_mode()
    def decode(self, wave: Wave) -> list[Turn]:
        policy, draws = self.policy, Draws(self.policy, wave)
        self._forwards = self._forwards or _decoding_forwards(policy)
        places: dict[TokenIds, int] = {}
        groups = np.array([places.setdefault(r.context_ids, len(places)) for r in wave.requests])
        if self.is_keeping:
            self._prefixes = self._prefixes or PrefixStore(policy)
        decode = _decode_static if policy.device.type in STATIC_DEVICES else _decode_branches
        with shared_prefix_attention(policy), replaced_forwards(self._forwards):
            contexts = build_tree(list(places))
            decode(policy, contexts, groups, wave.max_new_tokens, draws, self._prefixes)
        return draws.turns()

    def wave_bytes(self, size: BatchSize) -> int:
        config = self.policy.text_config
        cached, working = cache_bytes(config), working_bytes(config)
        contexts = size.prompts * size.prompt_tokens * (cached + working)  # a group shares one
        scores = SCORE_COPIES * 4 * sizes_of(config).heads * size.width
        step = working + scores + LOGIT_COPIES * logit_bytes(config)
        return contexts + size.rows * (size.new_tokens * (cached + TOKEN_BYTES) + step)

    def release_weights(self) -> None:
        self._forwards = self._prefixes = None


def _decoding_forwards(policy: Policy) -> Forwards:
    """Stand-ins for the model's layers, with their weights laid out for a few rows at a time."""
    model, head = text_model(policy.model), policy.model.get_output_embeddings()
    linears = Linears(policy)
    forwards: Forwards = {head: linears.head(Head.of(policy))}
    if decoder.fits(model, linears):
        return forwards | {model: decoder.Decoder(model, linears)}
    return forwards | {layer: linears.fused(layer) for layer in linears.within(model)}


def _prefill(policy: Policy, contexts: PrefixTree, cache: GroupCache) -> Tensor:
    """Fill the cache. The result is [P, H]: each context's last hidden state."""
    tokens, positions = (policy.tensor(x[cache.fresh]) for x in (contexts.tokens, contexts.depths))
    hidden = hidden_states(policy, tokens, positions, cache.prefill)
    return hidden[policy.tensor(np.searchsorted(cache.fresh, [p[-1] for p in contexts.paths]))]


def _decode_branches(
    policy: Policy,
    contexts: PrefixTree,
    groups: Indices,
    length: int,
    draws: Draws,
    store: PrefixStore | None,
) -> None:
    """For CPUs, where arithmetic is the cost. Row r continues context `groups[r]`.

    Finished rows leave the batch, and rows that are equal so far, a branch, are computed once.
    """
    head = policy.model.get_output_embeddings()
    context_lengths = np.array([len(path) for path in contexts.paths])
    cache = BranchCache(policy, contexts, groups, length, store)
    hidden = _prefill(policy, contexts, cache)
    rows = np.arange(len(groups))  # the unfinished ones
    slots = groups  # of each of those rows' branch, in `hidden` and in the cache
    for position in range(length):
        logits = head(hidden).index_select(0, policy.tensor(slots))
        tokens = draws.draw(logits, policy.tensor(rows), position).cpu().numpy()
        going = ~draws.ended.cpu().numpy()[rows] & (position + 1 < length)
        for row, slot in zip(rows[~going], slots[~going], strict=True) if store else ():
            cache.keep(slot, groups[row], draws.tokens_before(row, position))
        rows, parents, tokens = rows[going], slots[going], tokens[going]
        if len(rows) == 0:
            break
        leaders, branches = _branches(parents, tokens)
        branch_slots = cache.branch(parents[leaders], groups[rows[leaders]])
        slots, leaders = branch_slots[branches], leaders[np.argsort(branch_slots)]
        positions = policy.tensor(context_lengths[groups[rows[leaders]]] + position)
        hidden = hidden_states(policy, policy.tensor(tokens[leaders]), positions, cache.decode)


def _branches(parents: Indices, tokens: Indices) -> tuple[Indices, Indices]:
    """(the first row of each distinct pair of parent and token, each row's place among those)"""
    pairs = parents * (tokens.max() + 1) + tokens
    _, leaders, branches = np.unique(pairs, return_index=True, return_inverse=True)
    return leaders, branches


def _decode_static(
    policy: Policy,
    contexts: PrefixTree,
    groups: Indices,
    length: int,
    draws: Draws,
    store: PrefixStore | None,
) -> None:
    """For CUDA, where launches and waits are the cost. Row r continues context `groups[r]`.

    All rows stay in the batch, so that one graph serves every token, and the host seldom waits.
    """
    head = policy.model.get_output_embeddings()
    context_lengths = policy.tensor([len(contexts.paths[group]) for group in groups])
    cache = StaticCache(policy, contexts, groups, length, store)
    rows = policy.tensor(range(len(groups)))
    logits = head(_prefill(policy, contexts, cache))[policy.tensor(groups)]
    tokens, place = torch.zeros_like(rows), policy.tensor([0])  # all that changes between tokens

    def next_logits() -> Tensor:
        cache.move_to(place)
        found: Tensor = head(hidden_states(policy, tokens, context_lengths + place, cache.decode))
        return found

    step = None
    for position in range(length):
        tokens.copy_(draws.draw(logits, rows, position))
        done = position + 1
        if done == length or (done % TOKENS_BETWEEN_WAITS == 0 and draws.ended.all()):
            break
        place.fill_(position)
        step = step or as_cuda_graph(next_logits, policy.device)
        logits = step()
    for row, turn in enumerate(draws.turns() if store else ()):
        cache.keep(row, groups[row], list(turn.sampled_ids[:-1]))
