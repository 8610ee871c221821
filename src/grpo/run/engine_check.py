"""Hold each vLLM server to the learner: its tokenizer, its log-probabilities, and its updates."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from grpo.errors import UserError
from grpo.inference.vllm.client import Rejected, Unavailable
from grpo.inference.vllm.engine import VllmEngine
from grpo.inference.vllm.server import Server
from grpo.models.policy import Policy
from grpo.records import Episode, Group, Prompt, Request, Row, SamplingParams, Turn
from grpo.utils import aio
from grpo.utils.distributed import World

PROMPTS, NEW_TOKENS = 4, 12
TEMPERATURE = 1.5  # for a run whose own is not 1. One near 1 would hide in the rounding.
# Of the mean gap in log-probability. In bfloat16 it is about 0.02, and for another model above 0.5.
MAX_GAP, MAX_ROUNDED_GAP = 0.01, 0.15
# (The mean change in log-probability from which an update counts, the share of it that a server
# must show). In bfloat16, the smallest update changes the learner's rounding throughout.
EXACT_UPDATE, ROUNDED_UPDATE = (1e-3, 0.02), (0.05, 1e-3)
TEXT = "Does 12 + 3.5 make “15.5”?\n\tYes: café, 数字."


class EngineCheck:
    """Call it before training, and after each update. It rests once a real update has passed."""

    def __init__(
        self,
        engine: VllmEngine,
        policy: Policy,
        tokenizer: Any,
        prompts: Sequence[Prompt],
        params: SamplingParams,
        world: World,
    ) -> None:
        self._engine, self._tokenizer, self._world = engine, tokenizer, world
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
        self._first: list[tuple[str, bool, list[Turn]]] = []  # (URL, is float32, turns)
        self._first_logp, self._checks, self._is_done = torch.zeros(0), 0, False

    def __call__(self, logprobs: Callable[[Sequence[Group]], Tensor]) -> None:
        """`logprobs` is the learner's. All ranks call it together."""
        if self._is_done:
            return

        def score(turns: Sequence[Turn]) -> Tensor:
            return logprobs([Group(Row("", {}, ""), [Episode((turn,))]) for turn in turns])

        earlier = [turn for *_, turns in self._first for turn in turns]
        change = (score(earlier) - self._first_logp).abs() if earlier else torch.zeros(1)
        least, share = EXACT_UPDATE if self._is_float32 else ROUNDED_UPDATE
        has_changed = change.sum() > least * max(1, _tokens(earlier))
        if self._checks >= 2 and not has_changed:  # the first two show that the files arrive
            return
        parts = self._world.all_gather(lambda: aio.run(self._probe()))
        found = [each for part in parts for each in part]
        if has_changed:
            changes = change.split(PROMPTS)
            for (url, _, old), (*_, new), own in zip(self._first, found, changes, strict=True):
                _require_taken(url, old, new, share * float(own.sum()))
        for url, is_float32, turns in found:
            self._require_close(url, turns, is_float32 and self._is_float32, score)
        if not self._first:
            self._first = found
            self._first_logp = score([turn for *_, turns in found for turn in turns])
        self._checks, self._is_done = self._checks + 1, bool(has_changed)

    async def _probe(self) -> list[tuple[str, bool, list[Turn]]]:
        async def probe(server: Server) -> tuple[str, bool, list[Turn]]:
            if not self._checks:
                await self._require_same_tokens(server)
            # One at a time, since a server's rounding depends on its batch.
            turns = [await self._engine.generate(each, [server]) for each in self._requests]
            return server.url, server.served.dtype == "float32", turns

        return await aio.gather(map(probe, self._engine.servers if self._engine.is_owner else ()))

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

    def _require_close(
        self, url: str, turns: list[Turn], is_exact: bool, score: Callable[[list[Turn]], Tensor]
    ) -> None:
        def gap_at(temperature: float) -> float:
            logp = score([replace(turn, temperature=temperature) for turn in turns])
            gaps = [
                np.abs(row[: len(turn.sampler_logp)].numpy() - turn.sampler_logp).sum()
                for row, turn in zip(logp, turns, strict=True)
            ]
            return float(sum(gaps) / _tokens(turns))

        temperature, most = turns[0].temperature, MAX_GAP if is_exact else MAX_ROUNDED_GAP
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


def _require_taken(url: str, old: list[Turn], new: list[Turn], least: float) -> None:
    """A small update can hide in the gap. But with the same seeds, the server must differ too."""
    if [turn.sampled_ids for turn in old] != [turn.sampled_ids for turn in new]:
        return
    before, after = ([logp for turn in turns for logp in turn.sampler_logp] for turns in (old, new))
    if np.abs(np.subtract(before, after)).sum() < least:
        raise UserError(
            f"{url} accepted the trained weights, and still samples as before. Check that "
            "--engine-url names the server itself and not a balancer, and that it reads the same "
            "--engine-dir. Or use --engine local."
        )


def _tokens(turns: Sequence[Turn]) -> int:
    return sum(len(turn.sampled_ids) for turn in turns)
