"""peft is the oracle: an adapter that it loads starts, trains, saves and exports as it says."""

import itertools
from pathlib import Path

import peft
import pytest
import torch
from torch.testing import assert_close
from transformers import AutoModelForCausalLM

import grpo
from commands import invoke
from tiny import BOS, VOCABULARY, load_tiny, save_tiny, tiny_adapter, tiny_tokenizer

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

# family -> its names for (a layer of attention, one of the MLP, the embedding, the last norm)
LAYERS = {
    "llama": ("q_proj", "down_proj", "embed_tokens", "norm"),  # tied, with no biases
    "qwen2": ("v_proj", "up_proj", "embed_tokens", "norm"),  # untied
    "gpt2": ("c_attn", "c_fc", "wte", "ln_f"),  # tied, and stored the other way round
}


def axes(family):
    attention, mlp, embedding, norm = LAYERS[family]
    return {
        "targets": {
            "linear": {},
            "pattern": {"target_modules": rf".*\.0\..*({attention}|{mlp})"},
            "embedding": {"target_modules": [attention, mlp, embedding]},
            "head": {"target_modules": [attention, mlp, "lm_head"]},
        },
        "saved": {
            "": {},
            "norm": {"modules_to_save": [norm]},
            "both_ends": {"modules_to_save": [embedding, "lm_head"]},
            "rows": {"trainable_token_indices": [4, len(VOCABULARY) - 1]},
            "biases": {"bias": "all"},
        },
        "tokens": {"": {}, "added": {"added": 2}, "padded": {"added": 2, "rows": 32}},
        "start": {
            "": {},
            **{name: {"init_lora_weights": name} for name in ("pissa", "olora", "pissa_niter_2")},
        },
        "scale": {
            "": {},
            "dora": {"use_dora": True},
            "rslora": {"use_rslora": True},
            "ranks": {"rank_pattern": {attention: 2}, "alpha_pattern": {mlp: 3}},
        },
    }


def is_possible(case):
    """peft has no such adapters."""
    _, targets, saved, _, start, _ = case
    twice = targets in ("embedding", "head") and saved in ("both_ends", "rows")
    return not twice and not (targets == "embedding" and start)


def pairwise():
    """Few cases, in which any two options that can meet do."""

    def pairs(case):
        return set(itertools.combinations(enumerate(case), 2))

    cases = filter(is_possible, itertools.product(LAYERS, *axes("llama").values()))
    left = {case: pairs(case) for case in cases}
    while left[best := max(left, key=lambda case: len(left[case]))]:
        yield best
        met = left[best]
        left = {case: each - met for case, each in left.items()}


def options_of(family, *values):
    chosen = (axis[value] for axis, value in zip(axes(family).values(), values, strict=True))
    return family, {key: value for options in chosen for key, value in options.items()}


CASES = {"-".join(filter(None, case)): options_of(*case) for case in pairwise()}
Q = {"target_modules": ["q_proj"]}
START = "init_lora_weights"
CASES |= {
    "gaussian, some layers": (
        "llama",
        Q | {START: "gaussian", "layers_to_transform": [1], "depth": 2},
    ),
    "orthogonal, exclusions": ("llama", {START: "orthogonal", "exclude_modules": ["o_proj"]}),
    "eva, adapted biases": ("qwen2", Q | {START: "eva", "bias": "lora_only"}),
    "random, a bias of its own": ("qwen2", Q | {START: False, "lora_bias": True}),
    "mica": ("llama", Q | {START: "mica"}),
    "repeated layers": ("llama", Q | {"layer_replication": [(0, 1), (0, 1)]}),
    "experts": (
        "qwen3-moe",
        Q | {"target_parameters": ["experts.gate_up_proj", "experts.down_proj"], "lora_dropout": 0},
    ),
    "tied and larger": (
        "llama",
        Q | {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True, "added": 2},
    ),
    "a smaller embedding": ("qwen2", Q | {"rows": len(VOCABULARY), "base_rows": 32}),
    "a changed embedding": ("llama", Q | {"saves": {"save_embedding_layers": True}}),
    "tokens without rows": ("llama", Q | {"added": 2, "saves": {"save_embedding_layers": False}}),
    "nora, pickled": (
        "llama",
        Q | {START: "nora", "added": 2, "saves": {"safe_serialization": False}},
    ),
    "velora": ("llama", Q | {"velora_config": {"num_groups": 4}}),
    "kasa": ("llama", Q | {"kasa_config": {}}),
    "monteclora": ("llama", Q | {"monteclora_config": {}}),
    "blocks": ("llama", Q | {"use_bdlora": {"target_modules_bd_a": ["q_proj"], "nblocks": 2}}),
}


def save_adapter(family, added=0, rows=None, base_rows=None, saves=None, depth=1, **options):
    """As people make them: the tokenizer grows, then the model, and both are saved."""
    tokenizer = tiny_tokenizer()
    save_tiny("base", family, vocab_size=base_rows or len(VOCABULARY), num_hidden_layers=depth)
    base = AutoModelForCausalLM.from_pretrained(Path("base").absolute())
    tokenizer.add_tokens(["<x>", "<y>"][:added])
    if added or rows:
        base.resize_token_embeddings(rows or len(tokenizer), mean_resizing=False)
    if saves == {"save_embedding_layers": True}:
        base.get_input_embeddings().weight.data *= 1.5
    tiny_adapter(base, **options).save_pretrained("adapter", **saves or {})
    tokenizer.save_pretrained("adapter")
    return base.config.vocab_size, torch.tensor([[BOS, 4, 5, 9, len(tokenizer) - 1]])


def in_peft(folder, rows):
    """What peft leaves to chance is drawn as a run with the default seed draws it."""
    base = AutoModelForCausalLM.from_pretrained("base")
    if rows != (known := base.config.vocab_size):
        base.resize_token_embeddings(rows, mean_resizing=False)
        for layer in (base.get_input_embeddings(), base.get_output_embeddings()):
            layer.weight.data[known:] = layer.weight.data[:known].mean(dim=0)
    torch.manual_seed(0)
    return peft.PeftModel.from_pretrained(base, folder).eval()


def varied(completion_ids):
    return [float(sum(ids) % 5) for ids in completion_ids]


@pytest.mark.parametrize("case", CASES, ids=str)
def test_an_adapter_gives_pefts_logits_before_training_after_it_and_once_exported(
    case, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    family, options = CASES[case]
    rows, ids = save_adapter(family, **options)
    close = {"atol": 3e-4, "rtol": 0}
    before = in_peft("adapter", rows)(ids).logits
    assert_close(load_tiny("./adapter").model(ids).logits, before, **close)

    data = {"data": [{"prompt": "1?"}], "eval_data": [{"prompt": "2?"}], "reward": varied}
    small = {"steps": 1, "prompts_per_step": 1, "max_new_tokens": 2, "temperature": 5.0}
    how = {"lr": 1e-2, "beta": 0.0, "device": "cpu", "precision": "float32"}
    trained = grpo.train(model="./adapter", out="run", **data, **small, **how).model(ids).logits
    assert (trained - before).abs().max() > 0.003
    assert_close(in_peft("run/model", rows)(ids).logits, trained, **close)

    result = invoke("export", "run", to="out")
    assert result.exit_code == 0, result.stderr
    plain, report = AutoModelForCausalLM.from_pretrained("out", output_loading_info=True)
    assert not any(report.values())
    assert_close(plain(ids).logits, trained, **close)
    assert tiny_tokenizer().from_pretrained("out").decode(ids[0, -1]) == (
        "<y>" if options.get("added") else VOCABULARY[-1]
    )
