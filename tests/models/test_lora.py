import json
from dataclasses import replace

import peft
import pytest
import torch
from safetensors.torch import load_file, save_file
from torch.testing import assert_close
from transformers import AutoModelForCausalLM, AutoTokenizer

import grpo
from commands import USUAL, metrics
from grpo.errors import UserError
from grpo.inference.padded import PaddedRunner
from grpo.inference.runner import PagedRunner
from grpo.models.hub import Source
from grpo.models.policy import with_views
from grpo.models.saving import save_policy
from grpo.run.self_test import choose_path
from grpo.trainer.logprobs import sampler_gap
from tiny import (
    BOS,
    VOCABULARY,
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
IDS = torch.tensor([[BOS, 4, 5, 9, 12]])
TIED = {
    name: options | {"ensure_weight_tying": True}
    for name, options in {
        "embedding": {"target_modules": ["embed_tokens", "q_proj"]},
        "head": {"target_modules": ["lm_head"], "use_dora": True},
        "saved": {"target_modules": ["q_proj"], "modules_to_save": ["embed_tokens"]},
        "tokens": {"trainable_token_indices": [4, 5]},
    }.items()
}
# name -> (family, peft's options, whether it takes the fast path)
KINDS = {
    "llama": ("llama", {}, True),
    "qwen2": ("qwen2", {}, True),
    "gpt2": ("gpt2", {}, True),
    "some-layers": ("qwen2", {"target_modules": ["q_proj", "v_proj"]}, True),
    "rslora": ("llama", {"use_rslora": True, "rank_pattern": {"k_proj": 2}}, True),
    "dora": ("qwen2", {"use_dora": True}, True),
    "dora-gpt2": ("gpt2", {"use_dora": True}, True),
    "bias": ("llama", {"lora_bias": True, "target_modules": ["v_proj", "down_proj"]}, True),
    "embedding": ("llama", {"target_modules": ["embed_tokens", "q_proj"]}, True),
    "saved-layers": (
        "llama",
        {"target_modules": ["q_proj"], "modules_to_save": ["embed_tokens", "up_proj", "norm"]},
        True,
    ),
    "head": ("llama", {"target_modules": ["lm_head", "q_proj"]}, False),
    "saved-head": ("qwen2", {"modules_to_save": ["lm_head"]}, False),
    **{f"tied-{name}": ("llama", options, False) for name, options in TIED.items()},
    "tokens": ("llama", {"trainable_token_indices": [4, 5]}, False),
    "parameters": (
        "llama",
        {"target_modules": [], "target_parameters": ["q_proj.weight"], "lora_dropout": 0.0},
        False,
    ),
    "gemma2": ("gemma2", {}, True),
    "stablelm": ("stablelm", {}, False),
}


@pytest.fixture
def base(tmp_path):
    return save_tiny(tmp_path / "base")


@pytest.fixture
def adapter_folder(base, tmp_path):
    tiny_adapter(AutoModelForCausalLM.from_pretrained(base)).save_pretrained(tmp_path / "adapter")
    return tmp_path / "adapter"


def sampled(runner):
    return sample(runner, [(BOS, 4, 5), (BOS, *range(3, 20))], 4, 8, temperature=0.7)


def gradient(logp_of, policy):
    logp = logp_of(policy, EPISODES[10:])
    weights = torch.randn(logp.shape, generator=torch.Generator().manual_seed(0))
    gradients = torch.autograd.grad((weights * logp).sum(), list(policy.trainable().values()))
    return torch.cat([part.flatten() for part in gradients])


@pytest.mark.parametrize("kind", KINDS)
def test_each_kind_of_adapter_agrees_with_peft_and_the_plain_path_and_reloads(kind, tmp_path):
    family, options, fast = KINDS[kind]
    adapter = tiny_adapter(
        AutoModelForCausalLM.from_pretrained(save_tiny(tmp_path / "base", family)), **options
    )
    trained = {id(p) for p in adapter.parameters() if p.requires_grad}
    policy = load_tiny(adapter.train().requires_grad_(False))
    kept = {id(p) for p in adapter.parameters()}  # a tied layer loses its own
    assert {id(p) for p in policy.trainable().values()} == trained & kept
    path, reason = choose_path(policy, longest=200)
    assert (reason is None) == fast

    before = {name: p.clone() for name, p in policy.model.named_parameters()}
    episodes, plain = sampled(path.runner(policy)), sampled(PaddedRunner(policy))
    assert [r.sampled_ids for r in episodes] == [r.sampled_ids for r in plain]
    assert sampler_gap(path.logprobs(policy)(episodes).logp, episodes).max() < 2e-4
    assert sampler_gap(padded_logp(policy, episodes), episodes).max() < 2e-4
    expected = gradient(padded_logp, policy)
    assert (
        gradient(tree_logp if fast else padded_logp, policy) - expected
    ).norm() < 5e-5 * expected.norm()
    assert all(torch.equal(p, before[name]) for name, p in policy.model.named_parameters())

    logits = policy.model(IDS).logits
    assert torch.equal(adapter(IDS).logits, logits)
    save_policy(policy, tiny_tokenizer(), tmp_path / "out")
    again = load_tiny(tmp_path / "out")
    assert_close(again.model(IDS).logits, logits)
    assert list(again.trainable()) == list(policy.trainable())


@pytest.mark.parametrize("kind", ["head", "parameters"])
def test_a_layer_that_the_fast_path_would_ignore_is_found_before_it_has_moved(kind):
    family, options, _ = KINDS[kind]
    policy = load_tiny(peft.get_peft_model(tiny_model(family), peft.LoraConfig(**options)))
    assert choose_path(policy, longest=20)[0].name == "plain"


@pytest.mark.parametrize(("family", "layers"), [("llama", 14), ("gpt2", 8)])
def test_a_fresh_adapter_covers_the_linear_layers_and_changes_nothing_yet(family, layers):
    policy = load_tiny(tiny_model(family), lora_rank=2)
    assert policy.is_adapter
    assert len(policy.trainable()) == 2 * layers
    assert all("lora_" in name for name in policy.trainable())
    assert torch.equal(policy.model(IDS).logits, tiny_model(family)(IDS).logits)
    assert choose_path(policy, longest=20)[1] is None


def test_a_fresh_adapter_follows_the_seed_and_leaves_the_global_generator_alone(base):
    def weights(seed):
        torch.rand(1)
        state = torch.get_rng_state()
        policy = load_tiny(base, lora_rank=2, seed=seed)
        assert torch.equal(torch.get_rng_state(), state)
        return torch.cat([p.flatten() for p in policy.trainable().values()])

    assert torch.equal(weights(1), weights(1))
    assert not torch.equal(weights(1), weights(2))


def test_the_reference_is_the_starting_adapter_and_shares_the_base(base, adapter_folder):
    policy, episodes = load_tiny(adapter_folder), EPISODES[12:]
    reference, start = policy.frozen_copy(), tree_logp(policy, episodes)
    assert (start - tree_logp(load_tiny(base), episodes)).abs().max() > 0.1
    nudge(policy.model)
    assert_close(tree_logp(reference, episodes), start)
    assert (tree_logp(policy, episodes) - start).abs().max() > 0.1
    own = {p.data_ptr() for p in policy.model.parameters()}
    copied = [name for name, p in reference.model.named_parameters() if p.data_ptr() not in own]
    assert copied == list(policy.trainable())
    assert not reference.trainable()


@pytest.mark.parametrize("kind", TIED)
def test_a_tied_adapters_reference_is_its_start_and_never_moves(kind):
    adapter, episodes = tiny_adapter(tiny_model(), **TIED[kind]), EPISODES[12:]
    logits = adapter.eval()(IDS).logits
    policy = load_tiny(adapter)
    assert_close(policy.model(IDS).logits, logits)
    reference, start = policy.frozen_copy(), padded_logp(policy, episodes)
    nudge(policy.model)
    assert_close(padded_logp(reference, episodes), start)
    assert (padded_logp(policy, episodes) - start).abs().max() > 0.1


def test_a_tied_weight_is_one_parameter_with_the_gradient_of_both_its_uses():
    own, policy = (tiny_adapter(tiny_model(), **TIED["embedding"]).eval() for _ in range(2))
    policy = load_tiny(policy)
    for model in (own, policy.model):
        model(IDS).logits.square().sum().backward()
    embedding, head = own.get_input_embeddings(), own.get_output_embeddings()
    both = embedding.lora_embedding_A.default.grad + head.lora_B.default.weight.grad.T
    assert_close(policy.trainable()["model.embed_tokens.lora_embedding_A.default"].grad, both)
    assert not any("lm_head" in name for name in policy.trainable())


@pytest.mark.parametrize("source", ["folder", "object", "bfloat16 object"])
def test_a_tied_adapter_trains_resumes_and_loads_in_peft_as_it_was_trained(source, workplace):
    def model():
        torch.manual_seed(0)
        base = AutoModelForCausalLM.from_pretrained("tiny")
        adapter = tiny_adapter(base.bfloat16() if "16" in source else base, **TIED["embedding"])
        if "16" in source:  # peft's casts have parted the two, and `nudge` has moved each
            adapter.load_state_dict(tiny_adapter(tiny_model(), **TIED["embedding"]).state_dict())
        adapter.save_pretrained("adapter")
        return "adapter" if source == "folder" else adapter

    settings = USUAL | {"beta": 0.1, "lr": 1e-2, "eval_data": [{"prompt": "1?", "answer": 1}]}
    grpo.train(**settings | {"model": (trained := model())})
    assert metrics()[0]["kl"] == pytest.approx(0, abs=1e-9)
    assert metrics()[-1]["kl"] > 1e-4
    grpo.train(**settings | {"model": model(), "out": "cut", "steps": 2})
    grpo.train(**settings | {"model": model(), "out": "cut", "resume": True})
    whole, resumed = (load_file(f"{run}/model/adapter_model.safetensors") for run in ("run", "cut"))
    assert_close(resumed, whole, atol=0, rtol=0)
    if source == "object":
        loaded = peft.AutoPeftModelForCausalLM.from_pretrained("run/model")
        assert_close(loaded(IDS).logits, trained(IDS).logits)
        assert_close(trained.merge_and_unload()(IDS).logits, loaded.merge_and_unload()(IDS).logits)


def test_a_copy_of_a_tied_adapter_loads_and_leaves_the_original_alone():
    adapter = tiny_adapter(tiny_model(), **TIED["embedding"]).eval()
    names = list(dict(adapter.named_parameters()))
    assert_close(load_tiny(with_views(adapter, adapter)).model(IDS).logits, adapter(IDS).logits)
    assert list(dict(adapter.named_parameters())) == names


def test_a_tied_adapter_whose_halves_have_parted_is_refused():
    adapter = tiny_adapter(tiny_model(), **TIED["embedding"])
    head = adapter.get_output_embeddings().lora_A.default
    head.weight.data = head.weight.data + 1
    with pytest.raises(UserError, match="for lm_head differ from the embedding's"):
        load_tiny(adapter)


@pytest.mark.parametrize("kind", ["llama", "gpt2", "dora"])
def test_sampling_and_scoring_agree_in_bfloat16(kind):
    family, options, _ = KINDS[kind]
    policy = load_tiny(tiny_adapter(tiny_model(family), **options), dtype=torch.bfloat16)
    episodes = sampled(PagedRunner(policy))
    assert sampler_gap(tree_logp(policy, episodes), episodes).mean() < 0.03
    exact = gradient(padded_logp, replace(policy, dtype=torch.float32))
    assert (gradient(tree_logp, policy) - exact).norm() < 0.1 * exact.norm()


def test_a_frozen_output_layer_gets_no_weight_gradient_computed():
    def computed(policy):
        logp = tree_logp(policy, EPISODES[12:])
        with torch.profiler.profile(record_shapes=True) as profile:
            logp.sum().backward()
        products = [event for event in profile.events() if event.name == "aten::addmm_"]
        return any(event.input_shapes[0] == [len(VOCABULARY), 32] for event in products)

    assert computed(load_tiny(tiny_model()))
    assert not computed(load_tiny(tiny_model(), lora_rank=2))


def test_peft_loads_the_saved_adapter_from_another_folder(base, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    policy = load_tiny("base", lora_rank=2)
    nudge(policy.model)
    monkeypatch.chdir(base)
    save_policy(policy, tiny_tokenizer(), tmp_path / "out")
    loaded = peft.AutoPeftModelForCausalLM.from_pretrained(tmp_path / "out")
    assert_close(loaded(IDS).logits, policy.model(IDS).logits)
    assert AutoTokenizer.from_pretrained(tmp_path / "out").chat_template
    assert not (tmp_path / "out" / "model.safetensors").exists()
    targets = json.loads((tmp_path / "out" / "adapter_config.json").read_text())["target_modules"]
    assert targets == sorted(targets)


def test_only_the_active_adapter_is_trained_and_saved_whatever_its_name(adapter_folder, tmp_path):
    adapter = peft.AutoPeftModelForCausalLM.from_pretrained(adapter_folder)
    adapter.add_adapter("other", peft.LoraConfig(r=2, target_modules=["q_proj"]))
    adapter.set_adapter("other")
    policy = load_tiny(adapter)
    nudge(policy.model)
    assert all(".other." in name for name in policy.trainable())
    assert choose_path(policy, longest=20)[1] is None
    save_policy(policy, tiny_tokenizer(), tmp_path / "out")
    assert_close(load_tiny(tmp_path / "out").model(IDS).logits, policy.model(IDS).logits)


def test_a_model_object_that_was_given_an_adapter_continues_it():
    model = tiny_model()
    first = load_tiny(model, lora_rank=2)
    assert load_tiny(model, lora_rank=2).adapter is first.adapter
    merged = first.adapter.merge_and_unload().requires_grad_(True)
    assert not load_tiny(merged).is_adapter


def test_an_adapter_uses_its_own_tokenizer_or_else_its_bases(adapter_folder):
    assert Source(str(adapter_folder)).tokenizer().chat_template == tiny_tokenizer().chat_template
    tiny_tokenizer("own").save_pretrained(adapter_folder)
    assert Source(str(adapter_folder)).tokenizer().chat_template == "own"


def test_another_rank_than_the_adapters_is_refused(adapter_folder):
    assert load_tiny(adapter_folder, lora_rank=4).is_adapter
    for model in (adapter_folder, tiny_adapter(tiny_model())):
        with pytest.raises(UserError, match="has rank 4, but --lora-rank is 8"):
            load_tiny(model, lora_rank=8)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2), "PROMPT_TUNING"),
        (peft.PrefixTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2), "PREFIX_TUNING"),
        (peft.IA3Config(), "IA3"),
        (peft.LoraConfig(task_type="CAUSAL_LM", alora_invocation_tokens=[4]), "ALora"),
    ],
)
def test_other_kinds_of_adapter_are_refused(config, message, base, tmp_path):
    adapter = peft.get_peft_model(AutoModelForCausalLM.from_pretrained(base), config)
    adapter.save_pretrained(tmp_path / "adapter")
    for model in (adapter, tmp_path / "adapter"):
        with pytest.raises(UserError, match=message):
            load_tiny(model)


def test_an_adapter_that_would_have_no_effect_is_refused():
    adapter = tiny_adapter(tiny_model())
    with pytest.raises(UserError, match="no PeftModel"):
        load_tiny(adapter.get_base_model())
    with adapter.disable_adapter(), pytest.raises(UserError, match="enabled and not merged"):
        load_tiny(adapter)
    adapter.merge_adapter()
    with pytest.raises(UserError, match="enabled and not merged"):
        load_tiny(adapter)


def test_a_model_that_peft_cannot_adapt_is_refused_and_left_as_it_was():
    model = tiny_model("mamba")
    names = list(dict(model.named_parameters()))
    with pytest.raises(UserError, match="Leave out --lora-rank"):
        load_tiny(model, lora_rank=2)
    assert list(load_tiny(model).trainable()) == names


def test_an_adapter_that_lacks_weights_is_refused(adapter_folder):
    file = adapter_folder / "adapter_model.safetensors"
    save_file(dict(list(load_file(file).items())[1:]), file)
    with pytest.raises(UserError, match="missing adapter keys"):
        load_tiny(adapter_folder)


@pytest.mark.parametrize("name", [None, "./moved"])
def test_an_adapter_without_its_base_says_what_to_set(name, adapter_folder):
    file = adapter_folder / "adapter_config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"base_model_name_or_path": name}))
    for load in (lambda name: Source(name).tokenizer(), load_tiny):
        with pytest.raises(UserError, match="Set base_model_name_or_path"):
            load(str(adapter_folder))


def test_a_folder_with_both_a_model_and_an_adapter_is_refused(adapter_folder):
    with pytest.raises(UserError, match="both"):
        load_tiny(save_tiny(adapter_folder))
