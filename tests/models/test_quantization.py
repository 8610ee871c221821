"""Frozen weights in bfloat16 and in 4 bits."""

import copy
import json
import tomllib
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import AutoModelForCausalLM, BitsAndBytesConfig

import grpo
from commands import USUAL
from grpo.errors import UserError
from grpo.inference.padded import PaddedRunner
from grpo.inference.runner import PagedRunner
from grpo.models import options as load_options
from grpo.models import quantization
from grpo.models.saving import save_policy
from grpo.run.self_test import choose_path
from grpo.trainer.logprobs import sampler_gap
from held import Held
from tiny import (
    BOS,
    at_temperature,
    load_tiny,
    nudge,
    padded_logp,
    ragged_episodes,
    sample,
    save_tiny,
    tiny_adapter,
    tiny_model,
    tiny_tokenizer,
    tree_logp,
)

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")

EPISODES = at_temperature(0.7, ragged_episodes())
WIDE = {"hidden_size": 64, "intermediate_size": 128}  # a block of 4-bit weights has 64
NF4 = {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4"}
F32, BF16 = torch.float32, torch.bfloat16


def sampled(runner):
    return sample(runner, [(BOS, 4, 5), (BOS, *range(3, 20))], 3, 6, temperature=0.7)


def saved(folder, family="llama", dtype=BF16, **settings):
    tiny_model(family, **WIDE | settings).to(dtype).save_pretrained(folder)
    tiny_tokenizer().save_pretrained(folder)
    return folder


def quantised(folder, **settings):
    config = BitsAndBytesConfig(**settings)
    return AutoModelForCausalLM.from_pretrained(
        folder, quantization_config=config, device_map="cpu"
    )


def float32_twin(policy, folder):
    """The same values, in an ordinary float32 model."""
    twin = load_tiny(folder, lora_rank=2, base_precision="float32")
    for name, weight in twin.model.named_parameters():
        own = policy.model.get_parameter(name)
        if hasattr(own, "quant_state"):
            state = copy.copy(own.quant_state)
            state.dtype = F32
            own = quantization.bitsandbytes().functional.dequantize_4bit(own, state)
            own = own.T if policy.text_config.model_type == "gpt2" else own
        weight.data = own.detach().float()
    return twin


def logp_and_gradient(logp_of, policy):
    logp = logp_of(policy, EPISODES[10:])
    weights = torch.randn(logp.shape, generator=torch.Generator().manual_seed(0)).to(logp)
    gradients = torch.autograd.grad((weights * logp).sum(), list(policy.trainable().values()))
    return logp, torch.cat([gradient.flatten() for gradient in gradients])


@pytest.mark.parametrize("form", ["bfloat16", "nf4"])
@pytest.mark.parametrize("family", ["qwen2", "gpt2", "gpt-neox", "granite4", "cohere"])
def test_low_precision_weights_compute_what_float32_ones_of_those_values_do(
    form, family, tmp_path, monkeypatch
):
    monkeypatch.setattr(quantization, "PIECE_VALUES", 500)
    policy = load_tiny(saved(tmp_path, family), lora_rank=2, base_precision=form)
    nudge(policy.model, 0.01)
    assert quantization.storage_of(policy.model) == form
    assert choose_path(policy, longest=200)[1] is None
    twin = float32_twin(policy, tmp_path)
    logp, gradient = logp_and_gradient(padded_logp, twin)
    for logp_of in (tree_logp, padded_logp):
        for own in (policy, replace(policy, gradient_checkpointing=True)):
            found_logp, found_gradient = logp_and_gradient(logp_of, own)
            assert_close(found_logp, logp, atol=2e-4, rtol=0)
            assert (found_gradient - gradient).norm() < 1e-4 * gradient.norm()
    for runner in (PagedRunner, PaddedRunner):
        episodes = sampled(runner(policy))
        assert sampler_gap(padded_logp(twin, episodes), episodes).max() < 2e-4


@pytest.mark.parametrize("form", ["bfloat16", "nf4"])
@pytest.mark.parametrize("dtype", [F32, BF16])
@pytest.mark.parametrize("family", ["llama", "gemma2", "qwen3-moe", "qwen3.5"])
def test_every_adapter_matrix_learns_after_sampling(form, dtype, family, tmp_path):
    """Sampling is when bitsandbytes would repack its layers, on a CPU with bfloat16."""
    folder = saved(tmp_path, family, initializer_range=0.05)
    policy = load_tiny(folder, lora_rank=2, base_precision=form, dtype=dtype)
    path, _ = choose_path(policy, longest=40)
    assert path.name == ("hybrid" if family == "qwen3.5" else "fast")
    episodes = sampled(path.runner(policy))
    logp = path.logprobs(policy)(episodes).logp
    assert sampler_gap(logp, episodes).mean() < 0.02
    logp.sum().backward()
    assert {weight.dtype for weight in policy.trainable().values()} == {F32}
    assert all(w.grad.any() for name, w in policy.trainable().items() if "lora_B" in name)


@pytest.mark.parametrize("form", ["bfloat16", "nf4"])
@pytest.mark.parametrize("dtype", [F32, BF16])
def test_the_frozen_weights_are_held_once(form, dtype, tmp_path, monkeypatch):
    monkeypatch.setattr(quantization, "PIECE_VALUES", 2**12)
    folder, largest = saved(tmp_path, vocab_size=8000), []
    policy = load_tiny(folder, lora_rank=2, base_precision=form, dtype=dtype)
    reference, episodes = policy.frozen_copy(), EPISODES[12:14]
    for name, weight in policy.model.named_parameters():
        assert (reference.model.get_parameter(name) is weight) != weight.requires_grad

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            result = function(*args, **kwargs or {})
            if torch.is_tensor(result) and not function.is_view:
                largest.append(result.numel())
            return result

    with Watch():
        tree_logp(policy, episodes).sum().backward()
        sampled(PagedRunner(policy))
    assert max(largest) < 8000 * 64 / 4
    with Held(policy) as held:
        logp = tree_logp(policy, [replace(episodes[0], turns=EPISODES[15].turns)])
    assert logp.requires_grad
    assert held.total() < 4 * 8000 + 2 * 64 * 128 * 4  # a row of logits, and less than two matrices


def test_an_offset_shared_by_all_logits_costs_a_stored_output_layer_no_digits():
    model = tiny_model("qwen2")
    model.lm_head.weight.data += 20
    policy = load_tiny(model.bfloat16(), lora_rank=2, dtype=BF16)
    episodes = sampled(PagedRunner(policy))
    exact = padded_logp(replace(policy, dtype=F32), episodes)
    assert sampler_gap(exact, episodes).mean() < 0.025
    assert (tree_logp(policy, episodes) - exact).abs().mean() < 0.025
    assert (padded_logp(policy, episodes) - exact).abs().mean() > 0.04


@pytest.mark.parametrize(
    ("checkpoint", "work", "options", "form"),
    [
        (BF16, BF16, {"lora_rank": 2}, "bfloat16"),
        (BF16, BF16, {"trains": False}, "bfloat16"),
        (BF16, BF16, {}, "float32"),
        (BF16, BF16, {"lora_rank": 2, "shards": 2}, "float32"),
        (BF16, F32, {"lora_rank": 2}, "float32"),
        (F32, BF16, {"lora_rank": 2}, "float32"),
        (torch.float16, BF16, {"lora_rank": 2}, "float32"),
    ],
)
def test_auto_never_rounds_a_weight(checkpoint, work, options, form, tmp_path):
    policy = load_tiny(saved(tmp_path, dtype=checkpoint), dtype=work, **options)
    assert quantization.storage_of(policy.model) == form
    assert policy.published.dtype == checkpoint


@pytest.mark.parametrize("dtype", [BF16, torch.float16])
def test_a_model_object_keeps_its_form_and_still_runs_by_itself(dtype):
    model = tiny_model().to(dtype)
    policy = load_tiny(model, lora_rank=2)
    assert choose_path(policy, longest=20)[1] is None
    assert {w.dtype for w in model.parameters() if not w.requires_grad} == {dtype}
    assert model(torch.tensor([[BOS, 4]])).logits.dtype == dtype


@pytest.mark.parametrize("settings", [NF4, {"load_in_4bit": True}, {"load_in_8bit": True}])
@pytest.mark.parametrize("as_object", [True, False])
def test_a_quantised_model_keeps_its_form(settings, as_object, tmp_path):
    model = quantised(saved(tmp_path / "base", initializer_range=0.05), **settings)
    model.save_pretrained(tmp_path / "quantised")
    with torch.no_grad():
        model(torch.tensor([[BOS, 4]]))  # a user who tries it first
    policy = load_tiny(model if as_object else tmp_path / "quantised", lora_rank=2)
    assert quantization.storage_of(policy.model) == ("nf4" if settings == NF4 else "auto")
    assert policy.model.model.layers[0].mlp.up_proj.base_layer.weight.dtype.itemsize == 1
    assert choose_path(policy, longest=20)[1] is None


def test_whole_layers_in_an_adapter_are_not_rounded_on_a_bf16_base(tmp_path):
    base = AutoModelForCausalLM.from_pretrained(saved(tmp_path / "base"), dtype=F32)
    adapter = tiny_adapter(base, modules_to_save=["norm"])
    expected = copy.deepcopy(load_tiny(adapter).trainable())
    save_policy(load_tiny(adapter), tiny_tokenizer(), tmp_path / "adapter")
    policy = load_tiny(tmp_path / "adapter", base_precision="bfloat16", dtype=BF16)
    assert quantization.storage_of(policy.model) == "bfloat16"
    assert_close(policy.trainable(), expected, atol=0, rtol=0)


@pytest.mark.parametrize(
    ("source", "options", "words"),
    [
        ("folder", {"base_precision": "nf4"}, "Add --lora-rank"),
        ("folder", {"base_precision": "bfloat16", "lora_rank": 2, "shards": 2}, "--shard"),
        ("object", {"base_precision": "nf4", "lora_rank": 2}, "BitsAndBytesConfig"),
        ("quantised", {}, "Add --lora-rank"),
        ("quantised", {"base_precision": "float32", "lora_rank": 2}, "quantised already"),
    ],
)
def test_a_storage_that_cannot_be_honoured_is_refused(source, options, words, tmp_path):
    folder = saved(tmp_path)
    make = {
        "folder": lambda: folder,
        "object": tiny_model,
        "quantised": lambda: quantised(folder, **NF4),
    }
    with pytest.raises(UserError, match=words):
        load_tiny(make[source](), **options)


def test_a_missing_bitsandbytes_is_named(tmp_path, monkeypatch):
    monkeypatch.setattr(quantization, "find_spec", lambda _: None)
    with pytest.raises(UserError, match="pip install bitsandbytes"):
        load_tiny(saved(tmp_path), lora_rank=2, base_precision="nf4")


@pytest.mark.parametrize(
    ("gigabytes", "offered"),
    [
        (80, ["--lora-rank 16", "bfloat16", "nf4"]),
        (24, ["bfloat16", "nf4"]),
        (12, ["nf4"]),
        (6, []),
    ],
)
def test_a_model_that_cannot_fit_is_refused_from_its_config_alone(
    gigabytes, offered, tmp_path, monkeypatch
):
    sizes = {"hidden_size": 3584, "intermediate_size": 18944, "vocab_size": 152064}
    heads = {"num_hidden_layers": 28, "num_attention_heads": 28, "num_key_value_heads": 4}
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "qwen2"} | sizes | heads))
    monkeypatch.setattr(load_options, "device_bytes", lambda _: gigabytes * 10**9)
    with pytest.raises(UserError, match=r"needs 15\d\.\d GB") as refusal:
        load_tiny(tmp_path, with_reference=True)
    lines = str(refusal.value).splitlines()[1:]
    assert len(lines) == len(offered)
    assert all(f"{flags}  (" in line for flags, line in zip(offered, lines, strict=True))


@pytest.mark.parametrize("form", ["bfloat16", "nf4"])
def test_a_low_precision_run_resumes_exactly_and_gives_a_model_to_use(form, workplace):
    settings = USUAL | {"model": str(saved(Path("wide"))), "lora_rank": 2, "precision": "float32"}
    whole = grpo.train(**settings | {"base_precision": form, "steps": 3, "out": "whole"})
    grpo.train(**settings | {"base_precision": form, "steps": 1, "out": "parts"})
    grpo.train(out="parts", steps=3, resume=True, base_precision="auto")
    first, second = (
        load_file(f"{out}/model/adapter_model.safetensors") for out in ("whole", "parts")
    )
    assert_close(first, second, atol=0, rtol=0)
    assert any(weight.any() for name, weight in first.items() if "lora_B" in name)
    assert tomllib.loads(Path("parts/config.toml").read_text())["base_precision"] == form
    assert json.loads(Path("parts/run.json").read_text())["path"] == "fast"
    ids = whole.tokenizer("1+2", return_tensors="pt")
    assert whole.model.generate(**ids, max_new_tokens=2, min_new_tokens=2).shape == (1, 6)
    with pytest.raises(UserError, match=f"--base-precision was '{form}'|base_precision.* was"):
        grpo.train(out="parts", steps=4, resume=True, base_precision="float32")


def test_doctor_leaves_a_quantised_object_as_it_was(workplace):
    model = quantised(saved(Path("wide")), **NF4)
    names = list(model.state_dict())
    assert grpo.doctor(**USUAL | {"model": model, "lora_rank": 2}).can_learn
    assert list(model.state_dict()) == names


def test_code_that_comes_with_a_model_runs_only_if_it_is_trusted(workplace, monkeypatch):
    monkeypatch.setattr(
        "transformers.dynamic_module_utils.HF_MODULES_CACHE", str(Path("modules").absolute())
    )
    folder = save_tiny(Path("remote"))
    (folder / "own.py").write_text(
        "from transformers import LlamaConfig, LlamaForCausalLM\n"
        "class OwnConfig(LlamaConfig):\n    model_type = 'own'\n"
        "class Own(LlamaForCausalLM):\n    config_class = OwnConfig\n"
    )
    config = json.loads((folder / "config.json").read_text()) | {"model_type": "own"}
    config["auto_map"] = {"AutoConfig": "own.OwnConfig", "AutoModelForCausalLM": "own.Own"}
    (folder / "config.json").write_text(json.dumps(config))
    settings = USUAL | {"model": "remote", "steps": 1, "out": "run"}
    with pytest.raises(UserError, match="trust_remote_code"):
        grpo.train(**settings)
    assert type(grpo.train(**settings, trust_remote_code=True).model).__name__ == "Own"
    assert Path("run/model/own.py").is_file()
