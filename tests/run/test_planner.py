import json
import re
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from torch.testing import assert_close
from transformers import AutoConfig, AutoModelForCausalLM

import grpo
from commands import USUAL, invoke, outcome, train
from grpo.config.settings import Config
from grpo.models import memory
from grpo.models.memory import HOST_BUDGET_BYTES, BatchSize
from grpo.models.options import LoadOptions, loaded_footprint, planned_footprint
from grpo.models.policy import PolicyModel
from grpo.run import setup
from grpo.run.job import make_job, training_task
from grpo.run.planner import LEAST_BUDGET_BYTES, Planner, batch_sizes
from grpo.run.self_test import FAST_PATH, PLAIN_PATH
from grpo.storage.checkpoints import read_progress
from grpo.storage.schema import MemoryPlan
from grpo.utils.display import Display
from grpo.utils.distributed import World
from held import Held
from tiny import episode, load_tiny, tiny_model, tiny_tokenizer

ROW_COUNT = 40
GB, CPU = 10**9, torch.device("cpu")
SIZES = "hidden_size", "num_hidden_layers", "num_attention_heads", "num_key_value_heads"
QWEN = {"vocab_size": 151_936, "dtype": "bfloat16", "max_position_embeddings": 32_768}
QWEN_3B = QWEN | dict(zip(SIZES, (2048, 36, 16, 2), strict=True))
QWEN_3B |= {"model_type": "qwen2", "intermediate_size": 11_008, "tie_word_embeddings": True}
QWEN_8B = QWEN | dict(zip(SIZES, (4096, 36, 32, 8), strict=True))
QWEN_8B |= {"model_type": "qwen3", "intermediate_size": 12_288, "tie_word_embeddings": False}
LONG_LORA = {"lora_rank": 16, "max_new_tokens": 4096}


def on_a_card(shape, gigabytes, **settings):
    """The model's folder has no weights."""
    tiny_tokenizer().save_pretrained("shape")
    Path("shape/config.json").write_text(json.dumps(shape))
    rows = [{"prompt": f"{n}?" + "1" * 500} for n in range(40)]
    given = {"model": "shape", "data": rows, "reward": USUAL["reward"]} | settings
    return grpo.doctor(**given, gpu_memory=gigabytes)


def figure(result, name):
    return float(re.search(rf"{re.escape(name)}:? +([\d.]*\d)", str(result))[1])


def test_a_3b_model_with_lora_trains_on_4k_tokens_in_24_gb(workplace):
    result = on_a_card(QWEN_3B, 24, **LONG_LORA, prompts_per_step=32)
    assert result.can_learn
    assert "gradient checkpointing on" in str(result)
    assert figure(result, "  weights") == 6.3  # 3.09e9 in bfloat16, and 30e6 in float32
    assert figure(result, "  one pass") < 12 < figure(result, "without checkpointing)")
    assert figure(result, "Peak") < 0.9 * 24
    assert not on_a_card(QWEN_3B, 24, **LONG_LORA, gradient_checkpointing=False).can_learn


def test_an_8b_model_with_lora_decodes_64_such_answers_at_once_in_80_gb(workplace):
    result = on_a_card(QWEN_8B, 80, **LONG_LORA, prompts_per_step=32)
    at_once, token_bytes = figure(result, "decode at once"), 36 * 2 * 8 * 128 * 2
    assert result.can_learn
    assert at_once >= 64
    assert at_once * 4096 * token_bytes / GB < figure(result, "decoding passes")
    assert 0.8 * 80 < figure(result, "Peak") < 0.9 * 80


def test_short_answers_need_no_checkpointing_but_an_episode_may(workplace):
    assert "checkpointing off\n" in str(on_a_card(QWEN_3B, 24, lora_rank=16))
    tokenizer = tiny_tokenizer()
    tokenizer.chat_template = "{% for m in messages %}{{ m.content }}{% endfor %}"
    agent = {"agent": lambda prompt, base_url: 1.0, "max_turns": 2, "tokenizer": tokenizer}
    result = on_a_card(QWEN_3B, 24, lora_rank=16, **agent)
    assert "checkpointing off, but for a pass of over" in str(result)


@pytest.mark.parametrize("kind", ["lfm2", "gemma"])
def test_a_model_off_the_fast_path_is_planned_too(workplace, kind):
    shape = QWEN_3B | {"model_type": kind, "head_dim": 128}
    shape |= {"layer_types": ["conv", "full_attention"] * 18} if kind == "lfm2" else {}
    result = on_a_card(shape, 80, lora_rank=16)
    assert f"{'hybrid' if kind == 'lfm2' else 'plain'} path" in str(result)
    assert figure(result, "decode at once") >= 32


def test_a_card_that_is_too_small_or_is_no_size_exits_with_1(workplace):
    assert not on_a_card(QWEN_8B, 80).can_learn
    for size, words in ((1, "does not fit"), (0, "such as 24"), ("nan", "such as 24")):
        result = invoke("doctor", **USUAL, gpu_memory=size)
        assert result.exit_code == 1
        assert words in result.output


def planner_of(policy, step, device="cpu", with_reference=False, **settings):
    options = LoadOptions(CPU, policy.dtype, with_reference=with_reference)
    footprint = loaded_footprint(policy.model, options, samples_fast=True)
    held_out = replace(step, group_size=1)
    config = Config(**settings)
    return Planner(config, device, policy, FAST_PATH, footprint, step, held_out, step.width)


@pytest.fixture(scope="module")
def deep():
    return load_tiny(tiny_model(num_hidden_layers=24), device=CPU)


LARGE_STEP, ONE_LONG_ANSWER = BatchSize(64, 64, 10, 500), BatchSize(1, 2, 10, 30_000)


def test_a_cpu_keeps_the_usual_budgets_unless_memory_is_short(deep):
    planner = planner_of(deep, LARGE_STEP)
    usual, short = planner.choose(8 * GB), planner.choose(3 * GB)
    assert usual == planner.choose(500 * GB)
    assert usual.pass_budget == usual.engine_budget == HOST_BUDGET_BYTES
    assert planner.peak_bytes(short) < 0.9 * 3 * GB < planner.peak_bytes(usual)
    assert not short.gradient_checkpointing


def test_a_gpu_is_mostly_used_and_a_small_change_in_its_free_memory_changes_nothing(deep):
    planner = planner_of(deep, LARGE_STEP, "cuda")
    plan = planner.choose(23 * GB)
    assert 0.5 * 23 * GB < plan.pass_budget < plan.engine_budget < 0.9 * 23 * GB
    assert plan == planner.choose(22 * GB)


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_checkpointing_comes_on_when_one_answer_needs_it_and_flags_win(deep, device):
    def plan(size, **settings):
        return planner_of(deep, ONE_LONG_ANSWER, device, **settings).choose(size * GB)

    assert plan(2).gradient_checkpointing
    assert not plan(64).gradient_checkpointing
    assert plan(64, gradient_checkpointing=True).gradient_checkpointing
    refused = plan(2, gradient_checkpointing=False)
    assert not refused.gradient_checkpointing
    assert refused.checkpoint_above is None
    given = plan(2, memory_budget=9.0)
    assert given.pass_budget == given.engine_budget == 9 * GB


def test_a_stored_plan_is_kept_while_it_fits_and_follows_the_settings(deep):
    planner = planner_of(deep, LARGE_STEP, "cuda")
    stored = planner.choose(2**33)
    for size in (2**33 - 10**8, 80 * GB):
        assert planner.choose(size, stored) == stored != planner.choose(size)
    assert planner.choose(4 * GB, stored) == planner.choose(4 * GB)
    for other in (
        planner_of(deep, LARGE_STEP, "cpu"),
        planner_of(deep, LARGE_STEP, "cuda", memory_budget=1.0),
        planner_of(deep, LARGE_STEP, "cuda", gradient_checkpointing=True),
    ):
        assert other.choose(80 * GB, stored) == other.choose(80 * GB)


@pytest.mark.parametrize("path", [FAST_PATH, PLAIN_PATH])
def test_only_a_pass_that_would_not_fit_is_checkpointed(deep, path):
    def held_and_gradient(policy, length):
        with Held(policy) as held:
            logp = path.logprobs(policy)([episode([3] * length, [5, 6])]).logp
        return held.total(), torch.autograd.grad(logp.sum(), list(policy.trainable().values()))

    guarded = replace(deep, checkpoint_above=30)
    assert held_and_gradient(guarded, 20)[0] == held_and_gradient(deep, 20)[0]
    (less, gradient), (usual, expected) = (held_and_gradient(x, 40) for x in (guarded, deep))
    assert less < usual / 3
    assert_close(gradient, expected)


def test_a_planned_episode_has_all_its_turns_within_the_context(deep):
    prompts = [type("Prompt", (), {"ids": (1, 2, 3)})]
    context = deep.text_config.max_position_embeddings
    for turns, expected in ((3, 12), (1000, min(4000, context - 3))):
        config = Config(agent="mine.py:play", max_turns=turns, max_new_tokens=4)
        assert batch_sizes(config, deep, prompts, prompts, 2)[0] == BatchSize(2, 8, 3, expected, 3)


def test_the_estimate_follows_what_is_trained_and_the_longest_sequence():
    def estimate(policy, with_reference=False, longest=1):
        planner = planner_of(policy, BatchSize(1, 1, longest, 1), "cpu", with_reference)
        return planner.peak_bytes(planner.choose(1000 * GB))

    full, adapted = load_tiny(tiny_model()), load_tiny(tiny_model(), lora_rank=1)
    weights, added = (sum(p.numel() for p in x.trainable().values()) for x in (full, adapted))
    assert estimate(full, with_reference=True) - estimate(full) == 4 * weights
    assert estimate(adapted, with_reference=True) - estimate(adapted) == 4 * added
    assert estimate(full) - estimate(adapted) > 7 * weights
    bf16 = load_tiny(tiny_model(), lora_rank=1, base_precision="bfloat16")
    assert estimate(adapted) - estimate(bf16) == 2 * weights
    longest = 3 * FAST_PATH.logprobs(full).token_budget
    assert estimate(full, longest=longest) - estimate(full) > 1.5 * HOST_BUDGET_BYTES


@pytest.mark.parametrize("settings", [{}, {"lora_rank": 2, "base_precision": "bfloat16"}])
def test_the_footprint_from_shapes_is_that_of_the_loaded_model(settings):
    options = LoadOptions(CPU, torch.bfloat16, with_reference=True, **settings)
    loaded = loaded_footprint(load_tiny(tiny_model(), **settings).model, options, True)
    with torch.device("meta"):
        planned = planned_footprint(AutoModelForCausalLM.from_config(tiny_model().config), options)
    assert vars(planned) == pytest.approx(vars(loaded), rel=0.01)


def test_a_run_says_an_unusual_plan_and_resumes_with_it_to_the_same_bytes(workplace, monkeypatch):
    assert "Memory plan" not in train(out="roomy", steps=1).stderr
    with monkeypatch.context() as short:
        short.setattr(setup, "free_bytes", lambda _: memory.RUNTIME_BYTES)
        short.setattr("grpo.run.planner.LEAST_BUDGET_BYTES", 2**15)
        assert "checkpointing on" in train(out="whole", steps=3).stderr
        train(out="parts", steps=1)
        assert "memory plan is now" in invoke("train", resume=True, out="roomy", steps=2).stderr
    result = invoke("train", resume=True, out="parts", steps=3)
    assert "Memory plan" in result.stderr
    assert "Rounding" not in result.stderr
    whole, parts = outcome("whole"), outcome("parts")
    for name in ("metrics.jsonl", "samples.jsonl", "model/model.safetensors"):
        assert whole[name] == parts[name]
    assert read_progress(Path("roomy")).origin.memory_plan.gradient_checkpointing


def test_checkpointing_that_fails_the_self_test_stays_off(workplace, monkeypatch):
    monkeypatch.setattr(setup, "free_bytes", lambda _: memory.RUNTIME_BYTES)
    monkeypatch.setattr("grpo.run.planner.LEAST_BUDGET_BYTES", 2**15)
    monkeypatch.setattr(setup, "self_test", lambda *_, **__: "the gradient is off")
    assert "checkpointing off" in train(steps=1).stderr


@pytest.mark.parametrize("run", ["format2", "format3"])
def test_an_earlier_run_keeps_its_fixed_budgets(run, deep):
    plan = read_progress(Path(__file__).parents[1] / "stored" / run).origin.memory_plan
    fixed = {"gradient_checkpointing": False, "pass_budget": None, "engine_budget": None}
    assert plan == MemoryPlan(device="cpu", **fixed)
    planner = planner_of(deep, LARGE_STEP, gradient_checkpointing=False)
    policy = planner.apply(planner.choose(8 * GB, plan))
    assert policy.budget_bytes == policy.engine_bytes == HOST_BUDGET_BYTES


def test_processes_on_one_machine_share_its_free_memory(monkeypatch):
    alone = memory.free_bytes(CPU) - memory.RUNTIME_BYTES
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "4")
    assert memory.free_bytes(CPU) - memory.RUNTIME_BYTES < alone / 2


SMOL = {"model_type": "llama", "vocab_size": 49_152, "intermediate_size": 1536}
SMOL |= dict(zip(SIZES, (576, 30, 9, 3), strict=True), tie_word_embeddings=True)


@pytest.mark.parametrize(
    ("step", "settings", "measured"),
    [
        (BatchSize(2, 8, 75, 63, 24), {"with_reference": True}, 4.2),
        (BatchSize(2, 8, 75, 63, 24), {"with_reference": True, "lora_rank": 16}, 2.8),
        (BatchSize(2, 8, 425, 32, 380), {"with_reference": True}, 4.0),
        (BatchSize(4, 8, 41, 10, 27), {}, 3.6),
        (BatchSize(6, 8, 75, 255, 24), {}, 4.8),
    ],
    ids=["short", "short-lora", "long", "learn", "ragged"],
)
def test_the_estimate_is_within_15_percent_of_the_peaks_in_the_docs(step, settings, measured):
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model(**SMOL))
    footprint = planned_footprint(model, LoadOptions(CPU, torch.float32, **settings))
    planner = Planner(
        Config(), "cpu", PolicyModel(model, ()), FAST_PATH, footprint, step, step, 1000
    )
    assert planner.peak_bytes(planner.choose(20 * GB)) / GB == pytest.approx(measured, rel=0.15)


def test_all_processes_plan_for_the_one_with_the_least_memory(workplace):
    class BesideAFullMachine(World):
        def all_gather(self, work):
            return [work(), memory.RUNTIME_BYTES]

    job = make_job(USUAL)
    loaded = setup.load(job, training_task(job), Display(), BesideAFullMachine())
    assert loaded.policy.budget_bytes == loaded.policy.engine_bytes == LEAST_BUDGET_BYTES
