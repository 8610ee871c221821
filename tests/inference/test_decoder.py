import pytest
import torch

from grpo.inference.runner import PagedRunner
from grpo.ops.forward import Forward
from grpo.run.self_test import choose_path
from grpo.trainer.logprobs import sampler_gap
from tiny import BOS, load_tiny, nudge, padded_logp, sample, tiny_model, tiny_policy

PROMPTS = [(BOS, 4, 5), (BOS, 4, *range(3, 20))]
YARN = {"rope_type": "yarn", "rope_theta": 100.0, "factor": 4.0}  # it scales cos and sin


def fits(policy):
    return Forward(policy)._is_restated()


def gap(policy):
    episodes = sample(PagedRunner(policy), PROMPTS, 3, 8)
    return sampler_gap(padded_logp(policy, episodes), episodes).max()


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("llama", {"attention_bias": True, "mlp_bias": True, "hidden_act": "gelu_new"}),
        ("llama", {"num_key_value_heads": 4, "head_dim": 6, "rope_parameters": YARN}),
        ("qwen2", {"num_key_value_heads": 1}),
        ("qwen3", {}),
        ("mistral", {}),
        ("granite", {"embedding_multiplier": 3.0}),
        ("granite4", {"embedding_multiplier": 3.0}),
        ("qwen2-window", {}),
    ],
)
def test_it_computes_what_the_models_own_blocks_do(family, settings):
    policy = tiny_policy(family, rms_norm_eps=0.01, **settings)
    nudge(policy.model)  # norms start at 1 and biases at 0, which would hide a forgotten one
    assert choose_path(policy, longest=60)[1] is None
    assert fits(policy)
    assert gap(policy) < 2e-4


def test_an_adapter_runs_apart_in_bfloat16_where_merging_would_round_it_away():
    policy = load_tiny(tiny_model(), lora_rank=2, dtype=torch.bfloat16)
    layer, inputs = policy.model.model.layers[0].mlp.up_proj, torch.ones(1, 32)
    layer.base_layer.weight.data = torch.tensor([1.0, -1.0]).repeat(48, 16)  # the sum is 0
    layer.lora_A.default.weight.data.fill_(2**-8)
    layer.lora_B.default.weight.data.fill_(2**-8)
    assert fits(policy)
    assert Forward(policy)._linears.for_decoding(layer)(inputs).unique().tolist() == [
        16 * 2 * 32 * 2**-16
    ]


@pytest.mark.parametrize("part", ["", "mlp", "mlp.up_proj", "mlp.act_fn", "input_layernorm"])
def test_a_patched_layer_samples_with_its_patch(part):
    policy = tiny_policy()
    layer = policy.model.model.layers[1].get_submodule(part)
    own = layer.forward
    layer.forward = lambda *args, **kwargs: own(*args, **kwargs).tanh()
    assert gap(policy) < 2e-4


@pytest.mark.parametrize("part", ["", "mlp.up_proj", "mlp.act_fn"])
def test_a_hook_that_steers_a_layer_steers_the_samples(part):
    policy = tiny_policy()
    layer = policy.model.model.layers[0].get_submodule(part)
    layer.register_forward_hook(lambda _, __, output: output + 0.1)
    assert choose_path(policy, longest=60)[1] is None
    assert gap(policy) < 2e-4


def test_a_part_from_another_family_samples_as_itself():
    policy = tiny_policy()
    policy.model.model.layers[0].input_layernorm = tiny_policy("gemma2").model.model.norm
    assert not fits(policy)
    assert gap(policy) < 2e-4
