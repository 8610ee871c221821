"""Whole runs on the fake server, which can misbehave at will."""

import asyncio
import json
import os
import shutil
import threading
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import torch
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

import grpo
from commands import USUAL, invoke, metrics, train
from grpo.config.settings import resolve
from grpo.inference.vllm import weights as snapshots
from grpo.models.rounding import dithered
from grpo.run.loop import row_order
from tiny import chat_tokenizer, read_jsonl, save_tiny

ROW_COUNT = 40
BASE = USUAL | {"lr": 1e-3, "group_size": 4, "prompts_per_step": 2, "eval_data": "held.jsonl"}
pytestmark = pytest.mark.usefixtures("workplace", "held_out")


@pytest.fixture
def held_out(workplace):
    Path("held.jsonl").write_text('{"prompt": "a?", "answer": 1}\n{"prompt": "b?", "answer": 2}\n')


def run(*servers, **settings):
    return grpo.train(**BASE | {"engine_url": [server.url for server in servers]} | settings)


def samples(run="run"):
    return read_jsonl(Path(run, "samples.jsonl"))


def trained_prompts(run="run"):
    return list({(s["step"], s["group"]): s["prompt"] for s in samples(run)}.values())


def in_order(count):
    return [f"{index}?" for index in row_order(ROW_COUNT, 0, range(count))]


def saved(run="run"):
    return {k: x for f in Path(run, "model").glob("*.safetensors") for k, x in load_file(f).items()}


def in_bf16(weight):
    return dithered(weight) if weight.ndim > 1 else weight.bfloat16()


def after_step(step, action):
    return [lambda line: action() and False if line["step"] == step else False]


@pytest.mark.parametrize("max_staleness", [0, 2])
def test_it_learns(serve, max_staleness):
    settings = {"steps": 14, "lr": 5e-3, "group_size": 6, "beta": 0, "eval_data": None}
    run(serve(), max_staleness=max_staleness, **settings)
    rewards = [line["reward"] for line in metrics()]
    assert sum(rewards[-3:]) / 3 > sum(rewards[:3]) / 3 + 0.3


@pytest.mark.parametrize(
    ("family", "multimodal"), [("mixtral", False), ("gpt2", False), ("gemma3", True)]
)
def test_weights_go_under_the_names_of_the_checkpoint(serve, monkeypatch, family, multimodal):
    monkeypatch.setattr("grpo.models.streaming.SHARD_BYTES", 1)
    server, read = serve(save_tiny(family, family, multimodal=multimodal)), []
    load = server._load
    server._load = lambda weights: read.append(set(weights)) or load(weights)
    run(server, model=family, steps=2)
    assert read[-1] == set(load_file(f"{family}/model.safetensors"))
    assert max(line["sampler_gap"] for line in metrics()) < 1e-4


def test_a_resumed_run_equals_an_unbroken_one_and_may_change_its_engine(serve):
    server = serve()
    run(server, out="whole", steps=4)
    run(server, steps=2)
    grpo.train(out="run", resume=True, steps=4)
    assert samples() == samples("whole")
    torch.testing.assert_close(saved(), saved("whole"), atol=0, rtol=0)
    server.stop()
    result = invoke("train", out="run", resume=True, steps=5, engine="local")
    assert "--engine was 'vllm', and is now 'local'" in result.output
    assert trained_prompts() == in_order(10)


def test_a_branch_has_the_server_answer_with_the_start_and_then_with_its_own_weights(serve):
    server = serve()
    run(server, keep_checkpoints=3, save_every=1, lr=0.02)
    grpo.train(from_="run@1", out="same")
    assert samples("same") == samples()
    grpo.train(from_="run@2", out="longer", max_new_tokens=8)
    run(server, out="fresh", steps=1, max_new_tokens=8)
    ours, fresh = (read_jsonl(Path(name, "eval_samples.jsonl")) for name in ("longer", "fresh"))
    assert ours[:2] == fresh[:2]
    assert metrics("longer")[-1]["sampler_gap"] < 1e-4


def test_a_warm_start_reaches_the_server_and_each_version_is_sent_once(serve):
    server = serve()
    run(server, warm_start_column="answer", warm_start_steps=2, eval_every=1, keep_best=False)
    assert max(line["sampler_gap"] for line in metrics()) < 1e-4
    assert server.calls.count("/collective_rpc") == 1 + 1 + 3


def test_a_bf16_server_with_a_transfer_engine_gets_patches(serve, monkeypatch):
    monkeypatch.setattr("grpo.models.streaming.SHARD_BYTES", 1)
    server = serve(dtype="bfloat16", transfer={"backend": "sparse_disk"})
    left = []
    watch = [lambda _: left.append(len(list(Path("run/engine/0").iterdir()))) and False]
    run(server, steps=5, callbacks=watch)
    assert Counter(server.calls)["/collective_rpc"] == 1
    assert Counter(server.calls)["/update_weights"] == 5
    for name, weight in saved().items():
        assert torch.equal(server.model.get_parameter(name), in_bf16(weight))
    assert left[-1] == left[-2]
    monkeypatch.setattr(snapshots.time, "time", lambda: 5.0)
    run(server, out="second", steps=2)  # which it can take only as files
    for name, weight in saved("second").items():
        assert torch.equal(server.model.get_parameter(name), in_bf16(weight))


def test_the_gap_is_corrected_by_default_and_is_null_under_top_p(serve):
    assert resolve({"engine": "vllm"}).make_objective().correction == "token_truncate"
    chosen = resolve({"engine": "vllm", "objective": {"correction": "none"}}).make_objective()
    assert chosen == resolve({}).make_objective()
    run(serve(), top_p=0.5, steps=1)
    assert metrics()[0]["sampler_gap"] is None


def test_a_servers_defaults_cannot_apply_and_raw_log_probabilities_serve_at_temperature_1(serve):
    defaults = {"temperature": 0.5, "top_k": 2, "top_p": 0.5, "repetition_penalty": 1.5}
    run(serve(defaults=defaults, logprobs_mode="raw_logprobs"), steps=1)
    assert metrics()[0]["sampler_gap"] < 1e-4


WRONG = {
    "model": ({"root": "other"}, {}, "does not sample from this run's model.*Start it with .*tiny"),
    "base model": ({"root": "other"}, {"lora_rank": 2}, "does not sample from this run's model"),
    "tokenizer": ({"tokenizer": "ascii"}, {}, "another tokenizer"),
    "raw": ({"logprobs_mode": "raw"}, {"temperature": 0.99}, "before the temperature.*processed_"),
    "top-k": ({"forced": {"top_k": 5}}, {}, "--generation-config vllm"),
    "penalty": ({"forced": {"repetition_penalty": 1.3}}, {}, "--generation-config vllm"),
    "deaf": ({"ignores_updates": True}, {"lr": 1e-5}, "still samples as before"),
    "deaf in bf16": ({"ignores_updates": True, "dtype": "bfloat16"}, {}, "still samples as before"),
    "deaf, with rounding": (
        {"ignores_updates": True, "dtype": "bfloat16", "noise": 0.01},
        {"precision": "bfloat16", "steps": 12},
        "still samples as before|did not take the trained weights",
    ),
    "deaf to adapters": ({"ignores_updates": True}, {"lora_rank": 2}, "still samples as before"),
    "no dev mode": ({"dev_mode": False}, {}, "VLLM_SERVER_DEV_MODE=1"),
    "no lora": ({"enable_lora": False}, {"lora_rank": 2}, "enable-lora"),
    "short": ({"max_model_len": 10}, {}, "Raise its --max-model-len"),
    "key": ({"api_key": "secret"}, {}, "Set VLLM_API_KEY"),
}


@pytest.mark.parametrize(("options", "settings", "message"), WRONG.values(), ids=WRONG)
def test_a_wrong_server_beside_a_right_one_is_an_error_that_names_it_and_the_fix(
    serve, options, settings, message
):
    save_tiny("other", rope_parameters={"rope_type": "default", "rope_theta": 2.0})
    chat_tokenizer().save_pretrained("ascii")
    right, wrong = serve(), serve(**options)
    with pytest.raises(grpo.UserError, match=message) as error:
        run(right, wrong, **settings)
    assert wrong.url in str(error.value)
    assert right.url not in str(error.value)
    if not options.get("ignores_updates"):
        assert "/collective_rpc" not in wrong.calls
        assert not Path("run").exists()


def test_the_api_key_is_sent_and_never_stored(serve, monkeypatch):
    server = serve(api_key="hidden-words")
    monkeypatch.setenv("VLLM_API_KEY", "hidden-words")
    run(server, steps=1, engine_url=f"{server.url}/v1/")
    assert not [f for f in Path("run").rglob("*") if f.is_file() and b"hidden-w" in f.read_bytes()]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"max_staleness": 1}, "--max-staleness is for vLLM"),
        ({"engine": "local", "engine_url": "http://127.0.0.1:1"}, "--engine-url is for vLLM"),
        ({"engine_url": "localhost:8000"}, "such as http://localhost:8000"),
        ({"engine_url": "http://me:pw@127.0.0.1:1"}, "VLLM_API_KEY"),
        ({"engine_url": "http://127.0.0.1:1", "engine_arg": "-O0"}, "Leave out --engine-url"),
        ({"engine": "vllm", "engine_arg": "--port=5"}, "the run sets itself"),
        (
            {"engine": "vllm", "lora_rank": 2, "base_precision": "nf4"},
            "nf4 does not work with vLLM",
        ),
        ({"engine": "vllm", "top_p": 0.9, "method": "vespo"}, "the surrogate vespo would"),
        ({"engine": "vllm", "top_k": 5, "config": "masks.toml"}, "'sequence_mask' would"),
        ({"engine": "vllm"}, "`vllm` command on the PATH"),
    ],
)
def test_bad_settings_are_refused_by_name(monkeypatch, settings, message):
    monkeypatch.setenv("PATH", os.defpath)
    Path("masks.toml").write_text('[objective]\ncorrection = "sequence_mask"\n')
    result = train(**settings)
    assert (result.exit_code, message in " ".join(result.output.split())) == (1, True), (
        result.output
    )


def test_a_server_that_is_not_there_is_refused_before_the_model_loads(serve):
    (server := serve()).stop()
    with pytest.raises(grpo.UserError, match="No vLLM server answers"):
        run(server, model="./missing")


@pytest.mark.parametrize(
    "options",
    [{"use_dora": True}, {"modules_to_save": ["lm_head"]}, {"alpha_pattern": {"q_proj": 3}}],
)
def test_an_adapter_that_vllm_would_serve_in_part_is_refused(serve, options):
    config = LoraConfig(r=2, target_modules=["q_proj"], **options)
    model = get_peft_model(AutoModelForCausalLM.from_pretrained("tiny"), config)
    with pytest.raises(grpo.UserError, match="which vLLM would leave out"):
        run(serve(), model=model)


def test_a_changed_model_object_is_sent_before_it_is_checked(serve):
    model = AutoModelForCausalLM.from_pretrained("tiny")
    model.model.norm.weight.requires_grad_(False).mul_(2)
    run(serve(), model=model, steps=1)
    assert metrics()[0]["sampler_gap"] < 1e-4


def test_groups_are_spread_over_the_servers_and_each_stays_on_one(serve):
    servers = serve(), serve()
    run(*servers, prompts_per_step=4)
    texts = [Counter(s.tokenizer.decode(b["token_ids"]) for b in s.requests) for s in servers]
    groups = [
        {
            text
            for text, count in each.items()
            if count >= 4 and ":a?" not in text and ":b?" not in text
        }
        for each in texts
    ]
    assert len(groups[0]) == len(groups[1]) == 6
    assert not groups[0] & groups[1]
    assert max(line["sampler_gap"] for line in metrics()) < 1e-4


def crash_at(server, request, comes_back=True, **changes):
    """In the middle of that request, counted from now."""
    first = len(server.requests)

    def restart():
        server.stop()
        vars(server).update(changes)
        if comes_back:
            server.start()

    async def before_token(body, index):
        if len(server.requests) >= first + request and server.before_token:
            server.before_token = None
            threading.Thread(target=restart).start()
            await asyncio.sleep(60)

    server.before_token = before_token


@pytest.mark.parametrize("lora_rank", [None, 2])
def test_a_server_that_restarts_in_a_step_gets_the_weights_again_and_changes_nothing(
    serve, lora_rank
):
    server, settings = serve(), {"steps": 4, "lora_rank": lora_rank}
    run(server, out="calm", **settings)
    run(server, callbacks=after_step(2, lambda: crash_at(server, 3)), **settings)
    assert server.before_token is None
    assert samples() == samples("calm")
    torch.testing.assert_close(saved(), saved("calm"), atol=0, rtol=0)


@pytest.mark.parametrize("step", [1, 2], ids=["in the check", "in a step"])
def test_another_server_takes_over_from_one_that_dies(serve, step):
    servers = serve(), serve()
    crash = after_step(step, lambda: crash_at(servers[0], 2, False))
    run(*servers, steps=4, callbacks=crash, engine_timeout=30)
    assert len(metrics()) == 4
    assert max(line["sampler_gap"] for line in metrics()) < 1e-4


def test_a_server_that_stays_away_loses_no_finished_step(serve):
    server = serve()
    crash = after_step(2, lambda: crash_at(server, 3, comes_back=False))
    with pytest.raises(grpo.UserError, match="has been away for engine_timeout"):
        run(server, steps=4, engine_timeout=2, callbacks=crash)
    assert Path("run/checkpoint/step-2").is_dir()
    server.start()
    grpo.train(out="run", resume=True, engine_timeout=900)
    assert trained_prompts() == in_order(8)


def test_a_server_that_comes_back_with_other_settings_is_not_trusted(serve):
    server = serve()
    crash = after_step(2, lambda: crash_at(server, 3, logprobs_mode="raw_logprobs"))
    with pytest.raises(grpo.UserError, match="came back with other settings: logprobs_mode"):
        run(server, callbacks=crash)


def test_a_run_stops_when_another_takes_its_server(serve):
    server = serve()
    taken = after_step(1, lambda: setattr(server, "label", "grpo-abc-1-step0"))
    with pytest.raises(grpo.UserError, match="Give each run its own server"):
        run(server, callbacks=taken)


@pytest.mark.parametrize("lora_rank", [None, 2])
def test_sampling_runs_ahead_within_its_bound_and_waits_for_a_slow_group(serve, lora_rank):
    server, slow, ahead = serve(), in_order(6)[5], []

    def prompt_of(body):
        """The check's own requests are shorter."""
        text = server.tokenizer.decode(body["token_ids"])
        return body["max_tokens"] == 13 and text.split(":")[1].removesuffix("</s>a")

    def begun():
        return set(map(prompt_of, server.requests)) & set(in_order(ROW_COUNT))

    async def before_token(body, index):
        """The slow group of step 3 goes on only once those of steps 4 and 5 have begun."""
        async with asyncio.timeout(60):
            while index and prompt_of(body) == slow and not set(in_order(10)) <= begun():
                await asyncio.sleep(0.02)

    server.before_token, note = before_token, lambda _: ahead.append(begun())
    run(server, steps=6, max_staleness=2, max_new_tokens=13, lora_rank=lora_rank, callbacks=[note])
    assert trained_prompts() == in_order(12)
    for step, prompts in enumerate(ahead, 1):
        assert prompts <= set(in_order(2 * min(step + 2, 6)))
    ages = [s["step"] - 1 - version for s in samples() for version, _ in s.get("versions", ())]
    assert max(ages) == 2
    third = [s["versions"] for s in samples() if s["step"] == 3 and "versions" in s]
    counts = [(2 - version, count) for spans in third for version, count in spans]
    mean = sum(age * count for age, count in counts) / metrics()[2]["trained_tokens"]
    assert metrics()[2]["staleness"] == pytest.approx(mean)
    assert any(len(spans) > 1 for spans in third) == (lora_rank is None)
    assert not server.adapters
    assert metrics()[0]["sampler_gap"] < 1e-4 < metrics()[2]["stale_gap"]


@pytest.mark.parametrize("rounds", [0, 3])
def test_a_run_that_samples_ahead_resumes_with_no_prompt_lost_or_repeated(serve, rounds):
    settings = {"reward": "rewards.py:even_rows", "objective": {"resample_rounds": rounds}}
    run(serve(), steps=5, max_staleness=2, callbacks=[lambda line: line["step"] == 2], **settings)
    assert len(metrics()) == 2
    grpo.train(out="run", resume=True)
    assert trained_prompts() == in_order(len(trained_prompts()))
    assert (len(trained_prompts()) > 10) == bool(rounds)
    assert max(line["staleness"] for line in metrics()) <= 2


AGENT = """
import json, urllib.request

def agent(prompt, base_url):
    messages, opener = [], urllib.request.build_opener(urllib.request.ProxyHandler({}))
    for text in (prompt, "c?"):
        messages.append({"role": "user", "content": text})
        body = json.dumps({"messages": messages}).encode()
        reply = json.load(opener.open(f"{base_url}/chat/completions", body))
        messages.append(reply["choices"][0]["message"])
    return sum(c.isdigit() for message in messages[1::2] for c in message["content"])

class Counter:
    def reset(self, answer):
        self.answer = answer

def own_environment(environments, answer, completions):
    assert [each.answer for each in environments] == answer
    return [len(set(str(each))) for each in completions]
"""


@pytest.mark.parametrize(
    "settings",
    [
        {"agent": "agent.py:agent", "reward": []},
        {"environment": "agent.py:Counter", "reward": "agent.py:own_environment"},
    ],
    ids=["agent", "environment"],
)
def test_episodes_are_played_ahead_on_several_servers_beside_evaluations(serve, settings):
    Path("agent.py").write_text(AGENT)
    servers = serve(), serve(max_model_len=100)
    run(*servers, max_staleness=1, steps=4, eval_every=1, group_size=2, **settings)
    assert trained_prompts() == in_order(8)
    assert {(m["failed_fraction"], m["turns"]) for m in metrics()} == {
        (0, 1 + ("agent" in settings))
    }
    assert max(line["staleness"] for line in metrics()) <= 1
    for server in servers:  # a later turn went where its first had been
        contexts = [body["token_ids"] for body in server.requests]
        later = [ids for ids in contexts if ids.count(1) > 1]
        assert all(ids[: ids.index(1) + 3] in contexts for ids in later)
        assert bool(later) == ("agent" in settings)


@pytest.mark.parametrize("lora_rank", [None, 2])
def test_doctor_and_eval_use_it_and_eval_sends_a_runs_model(serve, lora_rank):
    server = serve()
    found = grpo.doctor(**BASE | {"engine_url": server.url, "lora_rank": lora_rank})
    assert found.can_learn
    assert len(server.requests) > 16 * 4
    result = run(server, lr=2e-2, lora_rank=lora_rank, max_staleness=1)
    server.requests.clear()
    for model, expected in ((None, result.before), ("run/model", result.after)):
        assert grpo.evaluate(config="run/config.toml", model=model).reward == expected
    assert result.before != result.after
    alone = {key: BASE[key] for key in ("reward", "max_new_tokens", "group_size")}
    found = grpo.evaluate(model="run/model", data="held.jsonl", engine_url=server.url, **alone)
    assert found.reward == result.after
    assert server.requests
    assert json.loads(Path("run/run.json").read_text())["path"] == "fast"


def test_an_adapter_is_refused_on_a_base_of_another_name_however_close(serve):
    shutil.copytree("tiny", "tuned")
    with pytest.raises(grpo.UserError, match=r"--served-model-name .*tuned"):
        run(serve(), model="tuned", lora_rank=2)


def test_a_model_in_the_hubs_cache_is_known_by_its_hub_name(serve):
    for name in ("tiny", "tuned"):
        shutil.copytree("tiny", f"cache/models--some-one--{name}/snapshots/0a1b")
    server = serve()
    server.root = "some-one/tiny"
    run(server, model="cache/models--some-one--tiny/snapshots/0a1b", lora_rank=2, steps=1)
    assert len(metrics()) == 1
    with pytest.raises(grpo.UserError, match=r"--served-model-name some-one/tuned\."):
        run(server, model="cache/models--some-one--tuned/snapshots/0a1b", lora_rank=2, out="other")


class Reinforce(grpo.Objective):
    def loss(self, logp, old_logp, ref_logp, advantages, mask, **extras):
        return -(logp * advantages[:, None] * mask).sum()


class PassesOn(grpo.Objective):
    def loss(self, *inputs, **extras):
        return super().loss(*inputs, **extras)


@pytest.mark.parametrize("kind", [Reinforce, PassesOn])
def test_a_subclass_gets_the_correction_once_whether_or_not_it_applies_it(serve, kind):
    server = serve()
    for most in (2, 0.5):
        objective = kind(beta=0, correction="token_truncate", correction_max=most)
        run(server, objective=objective, steps=1, out=f"run-{most}")
    whole, halved = (metrics(f"run-{most}")[0]["grad_norm"] for most in (2, 0.5))
    assert halved == pytest.approx(whole / 2, rel=1e-3)
    assert whole > 0


@pytest.mark.parametrize("lora_rank", [None, 2])
def test_a_users_own_loop_gives_the_weights_of_train(serve, lora_rank):
    run(serve(), shuffle=False, lora_rank=lora_rank)
    shared = {key: BASE[key] for key in ("lr", "group_size", "max_new_tokens", "precision")}
    with grpo.Policy("tiny", engine_url=serve().url, lora_rank=lora_rank, **shared) as policy:
        for step in range(BASE["steps"]):
            groups = policy.sample([f"{2 * step}?", f"{2 * step + 1}?"])
            rewards = [[sum(map(str.isdigit, each.text)) for each in group] for group in groups]
            found = policy.forward_backward(groups, grpo.group_advantages(rewards))
            assert found["sampler_gap"] < 1e-4
            policy.optim_step()
        policy.save("own/model")
    torch.testing.assert_close(saved("own"), saved(), atol=1e-5, rtol=0)
    with pytest.raises(grpo.UserError, match="is closed"):
        policy.sample(["1?"])


def test_a_loop_clips_late_samples_under_top_k_and_cannot_switch_a_served_adapter_off(serve):
    settings = {"device": "cpu", "precision": "float32", "lora_rank": 2, "top_k": 5}
    with grpo.Policy("tiny", engine="vllm", engine_url=[serve().url], **settings) as policy:
        first, late = policy.sample(["1?", "2?"], 2, 4)
        before = np.concatenate(policy.logprobs([late])[0])
        policy.forward_backward([first], [[1, -1]])
        policy.optim_step(0.05)
        ratio = np.exp(np.concatenate(policy.logprobs([late])[0]) - before)
        found = policy.forward_backward([late], [[1, -1]])
        assert (found["ratio_min"], found["ratio_max"]) == pytest.approx((min(ratio), max(ratio)))
        with policy.model.disable_adapter(), pytest.raises(grpo.UserError, match="disable_adapter"):
            policy.sample(["1?"], 2, 4)
