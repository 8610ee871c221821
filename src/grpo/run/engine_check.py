"""Hold each vLLM server to the learner: its tokenizer, its log-probabilities, and its updates."""

import asyncio
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from grpo.errors import UserError
from grpo.inference.vllm.client import Rejected, Unavailable
from grpo.inference.vllm.engine import POLL_SECONDS, VllmEngine
from grpo.inference.vllm.server import Server
from grpo.models.policy import PolicyModel
from grpo.ops.attention import common_length
from grpo.records import Episode, Group, Prompt, Request, Row, SamplingParams, Turn
from grpo.utils import aio
from grpo.utils.distributed import World

PROMPTS, NEW_TOKENS = 4, 12
TEMPERATURE = 1.5  # for a run whose own is not 1. One near 1 would hide in the rounding.
# Of the mean gap in log-probability. In bfloat16 it is about 0.02, and for another model above 0.5.
MAX_GAP, MAX_ROUNDED_GAP = 0.01, 0.15
# The mean change in log-probability from which an update counts. In bfloat16, the smallest update
# changes the learner's rounding throughout, and a float32 server need not show that part.
LEAST_CHANGE, LEAST_ROUNDED_CHANGE = 1e-3, 0.05
SHOWN_SHARE, SHOWN_SHARE_OF_ROUNDED = 0.1, 1e-3
GROWTH = 1.5  # of that change, from one check to the next
TEXT = "Does 12 + 3.5 make “15.5”?\n\tYes: café, 数字."


class Probe(NamedTuple):
    """What one server has sampled."""

    is_float32: bool
    turns: list[Turn]


class EngineCheck:
    """Call it before training, and after each update.

    It rests once the model has changed by more than rounding can hide.
    """

    def __init__(
        self,
        engine: VllmEngine,
        policy: PolicyModel,
        tokenizer: Any,
        prompts: Sequence[Prompt],
        params: SamplingParams,
        world: World,
    ) -> None:
        self.engine, self._tokenizer, self._world = engine, tokenizer, world
        self._model, self._is_float32 = policy.model.name_or_path, policy.dtype == torch.float32
        params = SamplingParams(
            min(NEW_TOKENS, params.max_tokens),
            temperature=1.0 if params.temperature == 1 else TEMPERATURE,
            stop_token_ids=params.stop_token_ids,
        )
        contexts = sorted({prompt.ids for prompt in prompts}, key=lambda ids: (len(ids), ids))
        self._requests = [
            Request(contexts[n % len(contexts)], replace(params, seed=n)) for n in range(PROMPTS)
        ]
        self._first: dict[str, Probe] = {}  # by URL
        self._first_logp, self._checks, self._is_done = torch.zeros(0), 0, False
        self._due_at = LEAST_CHANGE if self._is_float32 else LEAST_ROUNDED_CHANGE

    def __call__(self, logprobs: Callable[[Sequence[Group]], Tensor]) -> None:
        """`logprobs` is the learner's. All ranks call it together."""
        if self._is_done:
            return

        def score(turns: Sequence[Turn]) -> Tensor:
            return logprobs([Group(Row("", {}, ""), [Episode((turn,))]) for turn in turns])

        earlier = [turn for probe in self._first.values() for turn in probe.turns]
        change = (score(earlier) - self._first_logp).abs() if earlier else torch.zeros(1)
        mean = float(change.sum()) / max(1, _tokens(earlier))
        if self._checks >= 2 and mean < self._due_at:  # the first two show that the files arrive
            return
        parts = self._world.all_gather(lambda: aio.run(self._probe_all()))
        found = {url: probe for part in parts for url, probe in part.items() if probe}
        if mean >= self._due_at:
            for (url, old), own in zip(self._first.items(), change.split(PROMPTS), strict=True):
                is_rounded = old.is_float32 and not self._is_float32
                share = SHOWN_SHARE_OF_ROUNDED if is_rounded else SHOWN_SHARE
                if url in found:
                    _require_taken(url, old.turns, found[url].turns, share * own)
        for url, probe in found.items():
            self._require_close(url, probe, score)
        if not self._first:
            self._first = found
            self._first_logp = score([turn for probe in found.values() for turn in probe.turns])
        self._checks += 1
        if mean >= self._due_at and len(found) == len(self._first):
            self._due_at = GROWTH * mean
            self._is_done = mean > 2 * max(map(self._max_gap, found.values()))

    async def _probe_all(self) -> dict[str, Probe | None]:
        servers = self.engine.servers if self.engine.is_owner else []
        probes = await aio.gather(map(self._probe_unless_away, servers))
        return {server.url: probe for server, probe in zip(servers, probes, strict=True)}

    async def _probe_unless_away(self, server: Server) -> Probe | None:
        """The run goes on with the other servers, and this one is checked when it is back."""
        task = asyncio.create_task(self._probe(server))
        try:
            while not (await asyncio.wait([task], timeout=POLL_SECONDS))[0]:
                others = any(each.is_ready for each in self.engine.servers)
                if self._first and others and not server.is_ready:
                    return None
            return task.result()
        finally:
            task.cancel()

    async def _probe(self, server: Server) -> Probe:
        if not self._checks:
            await self._require_same_tokens(server)
        # One at a time, since a server's rounding depends on its batch.
        turns = [await self.engine.generate(each, [server]) for each in self._requests]
        return Probe(server.served.dtype == "float32", turns)

    def _max_gap(self, probe: Probe) -> float:
        return MAX_GAP if probe.is_float32 and self._is_float32 else MAX_ROUNDED_GAP

    async def _require_same_tokens(self, server: Server) -> None:
        try:
            reply = await server.client.post(
                "/tokenize", model=server.served.name, prompt=TEXT, add_special_tokens=False
            )
        except (Rejected, Unavailable):  # it may have none, and is given only ids
            return
        if reply["tokens"] != self._tokenizer.encode(TEXT, add_special_tokens=False):
            raise UserError(
                f"{server.url} serves {server.served.root}, with another tokenizer than this "
                f"run's. Start it with the model and the tokenizer of {self._model}."
            )

    def _require_close(self, url: str, probe: Probe, score: Callable[[list[Turn]], Tensor]) -> None:
        turns = probe.turns

        def gap_at(temperature: float) -> float:
            logp = score([replace(turn, temperature=temperature) for turn in turns])
            gaps = [
                np.abs(row[: len(turn.sampler_logp)].numpy() - turn.sampler_logp).sum()
                for row, turn in zip(logp, turns, strict=True)
            ]
            return float(sum(gaps) / _tokens(turns))

        temperature, most = turns[0].temperature, self._max_gap(probe)
        gap = gap_at(temperature)
        if temperature != 1 and gap_at(1.0) < min(gap, most):
            raise UserError(
                f"{url} gives log-probabilities from before the temperature. Start it with "
                "--logprobs-mode processed_logprobs."
            )
        if gap <= most:
            return
        found = (
            f"its log-probabilities are {gap:.2g} from the learner's, where rounding gives {most}"
        )
        if self._checks:
            raise UserError(
                f"{url} did not take the trained weights rightly: {found} at most. Check that it "
                "reads the same --engine-dir, or use --engine local."
            )
        raise UserError(
            f"{url} does not sample from this run's model: {found} at most. Start it with "
            f"{self._model}, without quantisation, and with --generation-config vllm and "
            "--logprobs-mode processed_logprobs."
        )


def _require_taken(url: str, old: list[Turn], new: list[Turn], least: Tensor) -> None:
    """A small update can hide in the gap. But with the same seeds, the server must differ too.

    `least` is [turns, T]. Only tokens before the first that differs can be compared.
    """
    same, shown, wanted = 0, 0.0, 0.0
    for before, after, row in zip(old, new, least, strict=True):
        count = common_length(before.sampled_ids, after.sampled_ids)
        shown += np.abs(np.subtract(before.sampler_logp[:count], after.sampler_logp[:count])).sum()
        same, wanted = same + count, wanted + float(row[:count].sum())
    if 2 * same > _tokens(old) and shown < wanted:
        raise UserError(
            f"{url} accepted the trained weights, and still samples as before. Check that "
            "--engine-url names the server itself and not a balancer, and that it reads the same "
            "--engine-dir. Or use --engine local."
        )


def _tokens(turns: Sequence[Turn]) -> int:
    return sum(len(turn.sampled_ids) for turn in turns)
