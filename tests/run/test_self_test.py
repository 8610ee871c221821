from dataclasses import replace

import pytest
import torch

import tiny_vision
from grpo.errors import UserError
from grpo.inference.padded import PaddedRunner
from grpo.models import families
from grpo.ops.backend import Backend
from grpo.ops.cpu import backend as cpu
from grpo.run.self_test import choose_path
from grpo.utils import hardware
from tiny import (
    BOS,
    FAMILIES,
    FAST,
    HYBRID,
    PLAIN,
    load_tiny,
    padded_logp,
    ragged_episodes,
    sample,
    tiny_model,
    tiny_policy,
    tree_logp,
)


def test_every_fast_family_has_a_tiny_model():
    inside = {f"{kind}_text" for kind in tiny_vision.FAST if kind.startswith("qwen")}
    assert {model_type for model_type, _ in FAST.values()} | inside == set(families.FAMILIES)
    assert {model_type for model_type, _ in HYBRID.values()} == set(families.HYBRID_FAMILIES)
    assert set(tiny_vision.FAST) == families.IMAGE_FAMILIES


@pytest.mark.parametrize("family", FAMILIES)
def test_each_family_takes_its_path_and_the_plain_one_has_a_reason(family):
    path, reason = choose_path(tiny_policy(family), longest=200)
    assert path.name == ("fast" if family in FAST else "hybrid" if family in HYBRID else "plain")
    assert (reason is None) == (family not in PLAIN)


def test_the_context_ends_where_positions_would_depend_on_the_batch():
    factors = {"short_factor": [1.0] * 4, "long_factor": [2.0] * 4}
    rope = {"rope_type": "longrope", "original_max_position_embeddings": 64, "factor": 8.0}
    assert families.context_limit(tiny_policy(rope_parameters=rope | factors).text_config) == 64
    assert families.context_limit(tiny_policy().text_config) == 512


def test_the_self_test_catches_a_known_family_that_computes_something_else():
    policy = tiny_policy()
    policy.model.lm_head.register_forward_hook(lambda _, __, logits: logits.tanh())
    path, reason = choose_path(policy, longest=20)
    assert path.name == "plain"
    assert "differ" in reason


def test_one_line_of_data_puts_a_family_on_the_fast_path(monkeypatch):
    monkeypatch.setitem(families.FAMILIES, "olmo", families.Family())
    monkeypatch.setitem(FAMILIES, "olmo", ("olmo", {}))
    policy, episodes = tiny_policy("olmo"), ragged_episodes()
    assert choose_path(policy, longest=200)[0].name == "fast"
    assert (tree_logp(policy, episodes) - padded_logp(policy, episodes)).abs().max() < 5e-5


def test_the_self_test_goes_past_a_window_that_the_run_will_reach(monkeypatch):
    monkeypatch.setitem(families.FAMILIES, "mistral", families.Family(llama_block=True))
    policy = tiny_policy("mistral", sliding_window=40)  # which our block now overlooks
    assert choose_path(policy, longest=40)[0].name == "fast"
    assert "differ" in choose_path(policy, longest=60)[1]


def test_the_self_test_catches_a_wrong_gradient_on_the_fast_path(monkeypatch):
    monkeypatch.setattr(Backend, "matmul", lambda _, a, b, dtype: 1.2 * a @ b)
    assert "gradient" in choose_path(tiny_policy(), longest=20)[1]


@pytest.mark.parametrize("cut", [torch.Tensor.detach, lambda x: x.detach() + 0 * x])
def test_a_layer_that_passes_no_gradient_is_refused_though_both_paths_agree(cut):
    policy = load_tiny(tiny_model(), lora_rank=2)
    layer = policy.model.model.layers[1].mlp.down_proj.base_layer
    layer.register_forward_hook(lambda _, __, output: cut(output))
    with pytest.raises(UserError, match="no gradient"):
        choose_path(policy, longest=20)


def test_the_self_test_also_runs_at_the_runs_own_precision(monkeypatch):
    own = cpu._weight_first
    monkeypatch.setattr("grpo.ops.forward.backend_for", cpu.CpuBackend)
    monkeypatch.setattr(cpu, "_weight_first", lambda *parts: -own(*parts))
    policy = load_tiny(tiny_model().bfloat16(), lora_rank=2, dtype=torch.bfloat16)
    assert "differ" in choose_path(policy, longest=20)[1]
    assert choose_path(replace(policy, dtype=torch.float32), longest=20)[1] is None


def test_the_self_test_sets_its_own_float32_precision_and_gives_the_users_back():
    policy, seen = tiny_policy(), set()
    policy.model.model.norm.register_forward_hook(
        lambda *_: seen.add(torch.get_float32_matmul_precision())
    )
    torch.set_float32_matmul_precision("medium")
    try:
        assert choose_path(policy, longest=20)[1] is None
        assert torch.get_float32_matmul_precision() == "medium"
    finally:
        torch.set_float32_matmul_precision("highest")
    assert seen == {"highest"}


@pytest.mark.parametrize("family", PLAIN)
def test_the_plain_path_prefills_each_prompt_once(family):
    policy, read = tiny_policy(family), []
    asked = [(BOS, 4, 5), (BOS, *range(3, 12))], 4, 6
    expected = [episode.sampled_ids for episode in sample(PaddedRunner(policy), *asked)]
    runner = choose_path(policy, longest=20)[0].runner(policy)
    policy.model.get_input_embeddings().register_forward_hook(
        lambda _, inputs, __: read.append(tuple(inputs[0].shape))
    )
    assert [episode.sampled_ids for episode in sample(runner, *asked)] == expected
    assert sum(rows for rows, width in read if width > 1) == 2


def test_a_model_that_ignores_its_padding_mask_samples_one_prompt_at_a_time():
    policy = tiny_policy("stablelm")
    policy.model.model.register_forward_pre_hook(
        lambda _, args, kwargs: (args, kwargs | {"attention_mask": None}), with_kwargs=True
    )
    assert choose_path(policy, longest=20)[0].runner(policy).max_prompts == 1


def test_a_model_with_a_broken_cache_samples_without_one():
    policy = tiny_policy("stablelm")

    def distort(_, __, kwargs, output):
        output.logits *= 2 if kwargs["use_cache"] else 1

    policy.model.register_forward_hook(distort, with_kwargs=True)
    assert not choose_path(policy, longest=20)[0].runner(policy).use_cache


def test_a_model_that_is_not_causal_is_refused():
    with pytest.raises(UserError, match="cannot be trained"):
        choose_path(tiny_policy(is_causal=False), longest=20)


@pytest.mark.parametrize(("native", "dtype"), [(True, torch.bfloat16), (False, torch.float32)])
def test_auto_precision_follows_the_cpu(native, dtype, monkeypatch):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"avx512_bf16": native})
    assert hardware.choose_dtype("auto", torch.device("cpu")) == dtype
    assert hardware.choose_dtype("float32", torch.device("cpu")) == torch.float32


def test_a_missing_device_is_named(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(UserError, match="no cuda device"):
        hardware.choose_device("cuda")


def test_auto_takes_the_cpu_on_a_mac(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.mps, "is_available", lambda: True)
    assert [hardware.choose_device(name).type for name in ("auto", "mps")] == ["cpu", "mps"]


def test_a_card_is_named_with_its_index_for_the_threads_that_load_a_model(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 3)
    assert hardware.choose_device("auto") == torch.device("cuda", 3)
