import pytest
import torch

from grpo.errors import UserError
from grpo.model import families
from grpo.system import hardware
from grpo.trainer.paths import choose_path
from tiny import FAMILIES, FAST, padded_logp, ragged_episodes, tiny_policy, tree_logp


def test_every_fast_family_has_a_tiny_model():
    assert {model_type for model_type, _ in FAST.values()} == set(families.FAMILIES)


@pytest.mark.parametrize("family", FAMILIES)
def test_each_family_takes_its_path_and_the_plain_one_has_a_reason(family):
    path, reason = choose_path(tiny_policy(family), longest=200)
    assert path.name == ("fast" if family in FAST else "plain")
    assert (reason is None) == (family in FAST)


def test_the_context_ends_where_positions_would_depend_on_the_batch():
    factors = {"short_factor": [1.0] * 4, "long_factor": [2.0] * 4}
    rope = {"rope_type": "longrope", "original_max_position_embeddings": 64, "factor": 8.0}
    assert families.context_limit(tiny_policy(rope_parameters=rope | factors).text_config) == 64
    assert families.context_limit(tiny_policy().text_config) == 512


def test_the_trial_catches_a_known_family_that_computes_something_else():
    policy = tiny_policy()
    policy.model.lm_head.register_forward_hook(lambda _, __, logits: logits.tanh())
    path, reason = choose_path(policy, longest=20)
    assert path.name == "plain"
    assert "differ" in reason


@pytest.mark.parametrize(
    ("caps", "words"),
    [
        ({"attn_logit_softcapping": None}, "soft-caps"),
        ({"final_logit_softcapping": None}, "softcap"),
    ],
)
def test_a_soft_cap_is_never_dropped_even_in_a_listed_family(caps, words, monkeypatch):
    monkeypatch.setitem(families.FAMILIES, "gemma2", families.Family())
    path, reason = choose_path(tiny_policy("gemma2", **caps), longest=10)
    assert path.name == "plain"
    assert words in reason


def test_one_line_of_data_puts_a_family_on_the_fast_path(monkeypatch):
    monkeypatch.setitem(families.FAMILIES, "gemma2", families.Family())
    uncapped = {"attn_logit_softcapping": None, "final_logit_softcapping": None}
    policy, episodes = tiny_policy("gemma2", sliding_window=512, **uncapped), ragged_episodes()
    assert choose_path(policy, longest=200)[0].name == "fast"
    assert (tree_logp(policy, episodes) - padded_logp(policy, episodes)).abs().max() < 5e-5


def test_a_model_that_ignores_its_padding_mask_samples_one_prompt_at_a_time():
    policy = tiny_policy("granite")
    policy.model.model.register_forward_pre_hook(
        lambda _, args, kwargs: (args, kwargs | {"attention_mask": None}), with_kwargs=True
    )
    assert choose_path(policy, longest=20)[0].sampler.max_groups == 1


def test_a_model_with_a_faulty_cache_samples_without_one():
    policy = tiny_policy("granite")

    def distort(_, __, kwargs, output):
        output.logits *= 2 if kwargs["use_cache"] else 1

    policy.model.register_forward_hook(distort, with_kwargs=True)
    assert not choose_path(policy, longest=20)[0].sampler.use_cache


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
