"""The fast sampler: one prefill over the prefix tree of the contexts, then a token at a time."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property

import torch
from torch import Tensor

from grpo.inference import decoder
from grpo.inference.cache import StaticCache
from grpo.inference.draws import Draws
from grpo.inference.graphs import as_cuda_graph
from grpo.inference.linears import Linears
from grpo.inference.prefixes import PrefixStore
from grpo.inference.running import RunningWave, contexts_of, prefill, step_together
from grpo.inference.sampler import MAX_WAVE_ROWS, TOKEN_BYTES, Room, Wave, WaveSampler
from grpo.models.families import sizes_of, text_model
from grpo.models.head import Head
from grpo.models.layers import Forwards, replaced_forwards
from grpo.models.memory import BatchSize, cache_bytes, logit_bytes, working_bytes
from grpo.models.policy import Policy
from grpo.ops.attention import at_positions, hidden_states, shared_prefix_attention
from grpo.ops.tree import Indices, PrefixTree
from grpo.records import Request, Turn

STATIC_DEVICES = ("cuda", "mps")  # MPS compiles and keeps a graph for each new shape
TOKENS_BETWEEN_WAITS = 16
LEAST_FREE_SHARE = 1 / 4  # for a wave to join. Each has its own attention call, so few may run.
LOGIT_COPIES = 5  # the logits, and the steps from them to a token
SCORE_COPIES = 4  # of a row's attention scores, in `GroupCache.decode`


class FastSampler(WaveSampler):
    """On a CPU, several waves decode together, and a new one joins once enough rows have ended."""

    _forwards: Forwards | None = None  # made once for all the waves
    _prefixes: PrefixStore | None = None
    running: list[RunningWave]

    def advance(self) -> dict[int, Turn]:
        if self.policy.device.type in STATIC_DEVICES or not (self.is_waiting or self.running):
            return super().advance()
        with self.advancing(), self._decoding():
            while not (ended := [run for run in self.running if not run.rows.size]):
                if requests := self._admitted():
                    wave = Wave(list(requests.values()), self.version)
                    self.running.append(RunningWave(self.policy, wave, requests, self._prefixes))
                else:
                    step_together(self.policy, self.running)
            self.running.remove(ended[0])
            return dict(zip(ended[0].requests, ended[0].draws.turns(), strict=True))

    def decode(self, wave: Wave) -> list[Turn]:
        draws = Draws(self.policy, wave)
        with self._decoding():
            _decode_static(
                self.policy, *contexts_of(wave), wave.max_new_tokens, draws, self._prefixes
            )
        return draws.turns()

    def _admitted(self) -> dict[int, Request]:
        """The next wave, if the running ones would leave room for it even at full length."""
        if not (self.is_waiting and self.running):
            return self.take_wave() if self.is_waiting else {}
        budget = self.policy.budget_bytes
        rows = MAX_WAVE_ROWS - sum(run.rows.size for run in self.running)
        room = budget - sum(
            self.wave_bytes(run.size) - run.ended * self._row_bytes(run.size)
            for run in self.running
        )
        groups = self.max_groups - sum(run.size.prompts for run in self.running)
        if min(rows / MAX_WAVE_ROWS, room / budget) < LEAST_FREE_SHARE:
            return {}
        if requests := self.take_wave(Room(groups, rows, room)):
            for run in self.running:
                run.release_ended()
        return requests

    @contextmanager
    def _decoding(self) -> Iterator[None]:
        with torch.inference_mode():
            self._forwards = self._forwards or _decoding_forwards(self.policy)
            if self.is_keeping:
                self._prefixes = self._prefixes or PrefixStore(self.policy)
            with shared_prefix_attention(self.policy), replaced_forwards(self._forwards):
                yield

    def wave_bytes(self, size: BatchSize) -> int:
        cached, working, _, _ = self._token_bytes
        contexts = size.prompts * size.prompt_tokens * (cached + working)  # a group shares one
        return contexts + size.rows * self._row_bytes(size)

    def _row_bytes(self, size: BatchSize) -> int:
        cached, working, scores, logits = self._token_bytes
        step = working + SCORE_COPIES * scores * size.width + LOGIT_COPIES * logits
        return size.new_tokens * (cached + TOKEN_BYTES) + step

    @cached_property
    def _token_bytes(self) -> tuple[int, int, int, int]:
        """(in the cache, in a layer, in its scores for one key, in the logits)"""
        config = self.policy.text_config
        scores = 4 * sizes_of(config).heads
        return cache_bytes(config), working_bytes(config), scores, logit_bytes(config)

    def release_weights(self) -> None:
        self._forwards = self._prefixes = None


def _decoding_forwards(policy: Policy) -> Forwards:
    """Stand-ins for the model's layers, with their weights laid out for a few rows at a time."""
    model, head = text_model(policy.model), policy.model.get_output_embeddings()
    linears = Linears(policy)
    forwards: Forwards = {head: linears.head(Head.of(policy))}
    if decoder.fits(model, linears):
        return forwards | {model: decoder.Decoder(model, linears, policy.dtype)}
    return forwards | {layer: linears.fused(layer) for layer in linears.within(model)}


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
    cache = StaticCache(policy, contexts, groups, length, store)
    rows = policy.tensor(range(len(groups)))
    hidden, next_positions = prefill(policy, contexts, cache)
    logits, first = head(hidden)[policy.tensor(groups)], policy.tensor(next_positions[groups])
    tokens, place = torch.zeros_like(rows), policy.tensor([0])  # all that changes between tokens

    def next_logits() -> Tensor:
        cache.move_to(place)
        found: Tensor = head(
            hidden_states(policy, at_positions(tokens, first + place), cache.decode)
        )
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
