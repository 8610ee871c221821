"""What the engine relies on. It runs on the fake, or with --vllm-url on a real server.

That server must be in float32 with --enable-lora, and see this machine's temporary folder.
"""

import asyncio
import json
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from urllib.request import ProxyHandler, build_opener

import pytest
import torch
from transformers import AutoTokenizer

import grpo
from commands import metrics
from grpo.config.settings import resolve
from grpo.inference.engine import LocalEngine
from grpo.inference.padded import PaddedRunner
from grpo.inference.vllm.client import Rejected
from grpo.models.loading import load_policy
from grpo.models.options import LoadOptions
from grpo.records import Episode, Request, SamplingParams
from grpo.run import engines
from grpo.trainer.logprobs import sampler_gap
from grpo.utils import aio
from grpo.utils.display import Display
from grpo.utils.distributed import World
from tiny import generate_all, padded_logp, save_tiny

# Longer than a block of vLLM's prefix cache, which has up to 128 tokens.
TEXT = "12 + 30? a: 42 b: 7 + 1? a: 8 " * 12


class Served:
    def __init__(self, url, cleanup):
        self.url, self._cleanup = url, cleanup
        self.root = self.get("/v1/models")["data"][0]["root"]
        self.tokenizer = AutoTokenizer.from_pretrained(self.root)
        self.context = tuple(self.tokenizer.encode(TEXT))

    def get(self, route):
        return json.load(build_opener(ProxyHandler({})).open(self.url + route))

    def open(self, lora_rank=None):
        options = LoadOptions(torch.device("cpu"), torch.float32, lora_rank=lora_rank)
        self.policy = load_policy(self.root, self.tokenizer, options)
        config, parts = resolve({"engine_url": self.url}), (self.policy, self.tokenizer)
        opened = engines.opened(config, *parts, None, None, World(), Display())
        self.engine = self._cleanup.enter_context(opened)

    def sample(self, count=2, max_tokens=6, **params):
        asked = [SamplingParams(max_tokens, seed, **params) for seed in range(count)]
        return generate_all(self.engine, [Request(self.context, each) for each in asked])

    @torch.no_grad()
    def gap(self, turns):
        episodes = [Episode((turn,)) for turn in turns]
        return float(sampler_gap(padded_logp(self.policy, episodes), episodes).max())

    @torch.no_grad()
    def nudge(self):
        for weight in self.policy.trainable().values():
            weight += 0.005 * torch.randn_like(weight)

    def update(self, version):
        aio.run(self.engine.update_weights(self.policy.trainable().items(), version))


@pytest.fixture
def served(request, serve, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    url = request.config.getoption("--vllm-url") or serve(save_tiny("tiny"), max_model_len=512).url
    with ExitStack() as cleanup:
        yield Served(url, cleanup)


@pytest.mark.parametrize("temperature", [1.0, 0.6])
def test_log_probabilities_are_the_models_own_after_the_temperature(served, temperature):
    served.open()
    turns = served.sample(temperature=temperature)
    assert served.gap(turns) < 1e-3
    assert [(len(t.sampled_ids), t.finish_reason) for t in turns] == [(6, "length")] * 2


def test_a_seed_decides_the_draws_and_greedy_answers_are_the_local_engines(served):
    served.open()
    first, again = ([t.sampled_ids for t in served.sample(3, temperature=2.0)] for _ in range(2))
    assert first == again
    assert len(set(first)) == 3
    local = LocalEngine(served.policy, PaddedRunner(served.policy))
    (ours,) = generate_all(local, [Request(served.context, SamplingParams(6, greedy=True))])
    assert served.sample(1, greedy=True)[0].sampled_ids == ours.sampled_ids


def test_a_turn_ends_with_its_end_token_or_the_token_that_completes_a_stop_string(served):
    served.open()
    (free,) = served.sample(1, 8, temperature=1.5)
    ids = free.sampled_ids
    (ended,) = served.sample(1, 8, temperature=1.5, stop_token_ids=(ids[3],))
    assert (ended.sampled_ids, ended.finish_reason) == (ids[: ids.index(ids[3]) + 1], "end_token")
    stop = served.tokenizer.decode(ids[:5], skip_special_tokens=True)[-3:]
    texts = [served.tokenizer.decode(ids[:n], skip_special_tokens=True) for n in range(9)]
    (stopped,) = served.sample(1, 8, temperature=1.5, stop=(stop,))
    length = next(n for n, text in enumerate(texts) if stop in text)
    assert (stopped.sampled_ids, stopped.finish_reason) == (ids[:length], "stop_string")


def test_log_probabilities_under_top_k_are_marked_as_renormalised(served):
    served.open()
    (turn,) = served.sample(1, top_k=1)
    assert turn.renormalised
    assert turn.sampler_logp == pytest.approx([0] * 6, abs=1e-6)


@pytest.mark.parametrize("ends_as_the_tokenizer", [True, False])
def test_a_grammar_gives_the_local_engines_distribution(served, ends_as_the_tokenizer):
    served.open()
    tokenizer = served.tokenizer
    end = tokenizer.eos_token_id if ends_as_the_tokenizer else tokenizer.encode("?")[-1]
    number = '%json {"type": "integer", "minimum": 0, "maximum": 999}'
    grammar = f'start: "a cafe: " {number}' + f" <[{end}]>" * (not ends_as_the_tokenizer)
    params = {"grammar": grammar, "stop_token_ids": (end,), "temperature": 1.5, "top_logprobs": 3}
    turns = served.sample(4, 16, **params)
    assert served.gap(turns) < 1e-3
    for turn in turns:
        assert int(tokenizer.decode(turn.text_ids).removeprefix("a cafe: ")) in range(1000)
        assert turn.finish_reason == "end_token"
        assert {len(each) for each in turn.top_logprobs} == {1, 3}


@pytest.mark.parametrize("lora_rank", [None, 4])
def test_new_weights_reach_the_server_and_no_cached_prefix_outlives_the_old(served, lora_rank):
    served.open(lora_rank)
    for version in (1, 2):
        before = served.sample(temperature=2.0)
        served.nudge()
        served.update(version)
        after = served.sample(temperature=2.0)
        assert served.gap(before) > 0.01 > 1e-3 > served.gap(after)
        assert {v for turn in after for v in turn.versions} == {version}


def test_a_turn_that_spans_an_update_says_which_weights_drew_each_token(served):
    served.open()
    served.update(0)
    first, (server,) = served.policy.frozen_copy(), served.engine.servers
    served.nudge()
    snapshot = served.engine._snapshots.write(
        replace(served.engine._label, serial=2, version=1), served.policy.trainable().items()
    )

    async def spanning():
        params = SamplingParams(100, temperature=1.5)
        turn = asyncio.create_task(served.engine.generate(Request(served.context[:8], params)))
        await served.engine.generate(Request(served.context[:8], SamplingParams(3)))
        await server.sync(snapshot, keep=2)
        return await turn

    turn = aio.run(spanning())
    count, episodes = turn.versions.count(0), [Episode((turn,))]
    assert turn.versions == (0,) * count + (1,) * (100 - count)
    assert 0 < count < 100
    with torch.no_grad():
        old, new = (
            sampler_gap(padded_logp(p, episodes), episodes)[0] for p in (first, served.policy)
        )
    assert (
        max(old[:count].max(), new[count:].max()) < 1e-3 < min(old[count:].max(), new[:count].max())
    )


def test_the_next_run_finds_the_starting_model_and_no_adapter(served):
    served.open(lora_rank=2)
    served.update(1)
    assert len(served.get("/v1/models")["data"]) == 2
    served._cleanup.close()
    served.open()
    served.nudge()
    served.update(1)
    aio.run(served.engine.servers[0].client.post("/pause?mode=keep"))  # as a kill may leave it
    served._cleanup.close()
    served.open()
    assert served.gap(served.sample()) < 1e-3
    assert len(served.get("/v1/models")["data"]) == 1


def test_an_adapter_that_it_lacks_is_not_found(served):
    served.open()
    with pytest.raises(Rejected) as error:
        aio.run(
            served.engine.servers[0].client.generate(
                model="lost", token_ids=[3], sampling_params={}
            )
        )
    assert error.value.status == 404


@pytest.mark.parametrize(("max_staleness", "lora_rank"), [(0, None), (1, 4)])
def test_a_run_trains_through_it(served, max_staleness, lora_rank):
    rows = [{"prompt": f"{n} + 1?"} for n in range(10)]
    grpo.train(
        **{"model": served.root, "data": rows[2:], "eval_data": rows[:2], "out": "run", "steps": 3},
        **{"prompts_per_step": 2, "group_size": 4, "max_new_tokens": 6, "precision": "float32"},
        reward=lambda completions: [len(set(text)) for text in completions],
        **{"engine_url": served.url, "max_staleness": max_staleness, "lora_rank": lora_rank},
    )
    lines = metrics()
    assert [line["staleness"] for line in lines] == [0, max_staleness, max_staleness]
    gaps = [line["sampler_gap"] for line in lines]
    assert all(gap is None or gap < 1e-3 for gap in gaps)
    assert gaps.count(None) == 2 * max_staleness
    assert (lines[-1].get("stale_gap", 0) > 10 * gaps[0]) == bool(max_staleness)
    assert not Path("run/engine").exists()
