"""`grpo export`, held to what plain transformers and peft compute."""

import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import peft
import pytest
import torch
from safetensors.torch import load_file
from torch.testing import assert_close
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText, AutoTokenizer

import grpo
from commands import USUAL, invoke
from grpo.storage.files import new_folder
from tiny import (
    BOS,
    TEMPLATE,
    VOCABULARY,
    load_tiny,
    save_tiny,
    tiny_adapter,
    tiny_model,
    tiny_tokenizer,
)

pytestmark = [
    pytest.mark.usefixtures("workplace"),
    pytest.mark.filterwarnings("ignore::UserWarning:peft"),
]

ROW_COUNT = 40
IDS = torch.tensor([[BOS, 4, 5, 9, 12]])


def trained(**settings):
    return grpo.train(**USUAL | {"steps": 1, "lr": 1e-2} | settings).model


def export(run="run", **settings):
    return invoke("export", run, **{"to": "out"} | settings)


def exported(auto=AutoModelForCausalLM, **settings):
    result = export(**settings)
    assert result.exit_code == 0, result.stderr
    assert not Path("out/adapter_config.json").exists()
    return auto.from_pretrained("out", dtype="auto")


def save_bf16(folder, family="llama", **overrides):
    tiny_model(family, hidden_size=64, **overrides).bfloat16().save_pretrained(folder)
    tiny_tokenizer().save_pretrained(folder)
    return folder


@pytest.mark.parametrize("lora_rank", [None, 2])
def test_the_folder_holds_the_trained_model_with_its_tokenizer_and_a_card(lora_rank):
    model = trained(lora_rank=lora_rank, system_prompt="<b>1</b>\n# 2", stop=["<s>"])
    plain = exported()
    assert_close(plain(IDS).logits, model(IDS).logits, atol=1e-4, rtol=0)
    assert plain.lm_head.weight is plain.model.embed_tokens.weight
    assert plain.generation_config.eos_token_id == model.generation_config.eos_token_id
    assert AutoTokenizer.from_pretrained("out").chat_template == tiny_tokenizer().chat_template
    card = Path("out/README.md").read_text()
    assert json.loads(Path("run/eval.json").read_text())["verdict"] in card
    assert '\n    system_prompt = "<b>1</b>\\n# 2"\n' in card
    assert str(Path.cwd()) not in card


@pytest.mark.parametrize(
    "options",
    [
        {"use_dora": True},
        {"use_rslora": True, "modules_to_save": ["norm"]},
        {"target_modules": ["embed_tokens"]},
        {"target_modules": ["lm_head"]},
        {"modules_to_save": ["lm_head"]},
        {"trainable_token_indices": [4, 5]},
        {"target_modules": ["embed_tokens", "q_proj"], "ensure_weight_tying": True},
    ],
)
def test_any_adapter_merges_even_on_one_of_two_tied_layers(options):
    tiny_adapter(AutoModelForCausalLM.from_pretrained("tiny"), **options).save_pretrained("own")
    model = trained(model="./own")
    assert_close(exported()(IDS).logits, model(IDS).logits, atol=2e-4, rtol=0)


@pytest.mark.parametrize("base_precision", ["float32", "bfloat16"])
def test_weights_are_added_in_float32_and_rounded_once_to_the_starting_dtype(base_precision):
    trained(model=save_bf16("bf16"), lora_rank=2, base_precision=base_precision)
    base = AutoModelForCausalLM.from_pretrained("bf16", dtype=torch.float32)
    expected = peft.PeftModel.from_pretrained(base, "run/model").merge_and_unload().bfloat16()
    assert_close(exported().state_dict(), expected.state_dict(), atol=0, rtol=0)


@pytest.mark.parametrize(
    ("family", "initialisation"), [("llama", True), ("gpt2", True), ("llama", "olora")]
)
def test_a_4_bit_run_gives_the_model_that_was_judged(family, initialisation):
    base = AutoModelForCausalLM.from_pretrained(save_bf16("bf16", family), dtype=torch.float32)
    tiny_adapter(base, init_lora_weights=initialisation).save_pretrained("own")
    policy = load_tiny(trained(model="./own", base_precision="nf4"))
    plain = exported(dtype="float32")
    assert not hasattr(plain.config, "quantization_config")
    with policy.computing():
        assert_close(plain(IDS).logits, policy.model(IDS).logits, atol=2e-4, rtol=0)


def test_a_bias_that_plain_weights_have_no_place_for_is_refused():
    base = AutoModelForCausalLM.from_pretrained("tiny")
    tiny_adapter(base, lora_bias=True).save_pretrained("own")
    trained(model="./own")
    assert "has lora_bias on layers that have no bias" in export().stderr


@pytest.mark.parametrize("lora_rank", [None, 2])
def test_a_multimodal_model_keeps_its_class_and_its_processor(lora_rank):
    folder = save_tiny(Path("vision"), "gemma3", multimodal=True)
    (folder / "preprocessor_config.json").write_text("{}")
    model = trained(model="vision", lora_rank=lora_rank)
    plain = exported(AutoModelForImageTextToText)
    assert plain.config.architectures == ["Gemma3ForConditionalGeneration"]
    assert Path("out/preprocessor_config.json").is_file()
    assert_close(plain(IDS).logits, model(IDS).logits, atol=1e-4, rtol=0)


def flat(model):
    return torch.cat([weight.detach().flatten().float() for weight in model.parameters()])


def merged(folder):
    if not Path(folder, "adapter_config.json").exists():
        return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    return peft.AutoPeftModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32
    ).merge_and_unload()


def served(start):
    """The dtype that the printed command names, once the update has been found in it."""
    result = export()
    name = re.search(r"vllm serve out --dtype (\w+)$", result.stdout)[1]
    assert "Warning" not in result.stderr
    assert AutoModelForCausalLM.from_pretrained("out").dtype == getattr(torch, name)
    rounded = flat(AutoModelForCausalLM.from_pretrained("out", dtype=name))
    before, after = flat(merged(start)), flat(merged("run/model"))
    assert (rounded - after).norm() < 0.25 * (after - before).norm()
    return name


@pytest.mark.parametrize(
    ("lora_rank", "lr", "family", "dtype"),
    [
        (None, 1e-2, "llama", "bfloat16"),
        (None, 7e-4, "llama", "float16"),
        (None, 7e-4, "gemma2", "float32"),
        (None, 1e-6, "llama", "float32"),
        (2, 1e-2, "llama", "bfloat16"),
        (2, 4e-4, "llama", "float16"),
        (2, 1e-6, "llama", "float32"),
    ],
)
def test_the_default_dtype_is_the_first_that_keeps_the_update(lora_rank, lr, family, dtype):
    trained(model=save_bf16("bf16", family), lora_rank=lora_rank, lr=lr)
    assert served("bf16") == dtype


def test_float16_is_passed_over_if_activations_would_overflow():
    model = tiny_model(hidden_size=64)
    model.model.layers[1].post_attention_layernorm.weight.data *= 256
    model.bfloat16().save_pretrained(save_bf16("bf16"))
    assert not model.half()(IDS).logits.isfinite().all()
    trained(model="bf16", lora_rank=2, lr=4e-4)
    assert served("bf16") == "float32"


def test_float16_is_also_tried_on_the_tokens_of_the_chat_template():
    model = tiny_model("qwen3", hidden_size=64)
    model.model.embed_tokens.weight.data[VOCABULARY.index("g")] = 49152
    model.bfloat16().save_pretrained("bf16")
    tiny_tokenizer(f"g{TEMPLATE}").save_pretrained("bf16")
    trained(model="bf16", lora_rank=2, lr=4e-4)
    assert "not safe in float16" in export().stderr


@pytest.mark.parametrize("options", [{}, {"init_lora_weights": "pissa"}])
def test_a_small_update_is_not_hidden_by_the_large_adapter_that_it_began_from(options):
    base = AutoModelForCausalLM.from_pretrained(save_bf16("bf16"), dtype=torch.float32)
    tiny_adapter(base, **options).save_pretrained("own")
    trained(model="./own", lr=1e-6)
    assert served("own") == "float32"


@pytest.mark.parametrize("fate", ["gone", "replaced", "an object"])
def test_an_update_that_cannot_be_measured_is_not_rounded(fate):
    shutil.copytree(save_bf16("bf16"), "kept")
    is_object = fate == "an object"
    trained(model=AutoModelForCausalLM.from_pretrained("bf16") if is_object else "bf16", lr=1e-6)
    shutil.rmtree("bf16")
    if fate == "replaced":
        save_bf16("bf16", initializer_range=0.1)
    assert served("kept") == "float32"


def test_a_dtype_that_is_asked_for_is_given_with_a_warning_of_what_it_loses():
    trained(model=save_bf16("bf16"), lr=1e-6)
    assert "Warning: Rounding to bfloat16 keeps" in export(dtype="bfloat16").stderr
    assert {t.dtype for t in load_file("out/model.safetensors").values()} == {torch.bfloat16}


@pytest.mark.parametrize("run", ["format1", "format2", "format3"])
def test_a_stored_run_exports(run):
    shutil.copytree(Path(__file__).parent / "stored" / run, run)
    settings = Path(run, "config.toml")
    settings.write_text(settings.read_text().replace('model = "', 'model = "./moved/'))
    expected = AutoModelForCausalLM.from_pretrained(f"{run}/model").state_dict()
    assert_close(exported(run=run).state_dict(), expected, atol=0, rtol=0)


def test_a_base_that_has_changed_is_refused():
    trained(lora_rank=2)
    save_tiny("tiny", initializer_range=0.1)
    assert "does not have the weights" in export().stderr
    assert not Path("out").exists()


def test_nothing_is_overwritten_and_only_a_run_with_a_model_is_taken():
    trained()
    for to in ("tiny", "rows.jsonl", "run/model"):
        assert "nothing is overwritten" in export(to=to).stderr
    assert "not a run directory" in export("tiny").stderr
    shutil.rmtree("run/model")
    assert "--resume" in export().stderr


def test_a_killed_export_is_cleared_by_the_next_and_the_users_folders_are_left():
    trained()
    die = (
        "import os, pathlib; from grpo.storage.files import new_folder\n"
        "with new_folder(pathlib.Path('out')) as folder: (folder / 'half').touch(); os._exit(9)"
    )
    assert subprocess.run([sys.executable, "-c", die]).returncode == 9
    for own in map(Path, ("out.partial", "out.old")):
        own.mkdir()
        (own / "notes").touch()
    exported()
    assert not list(Path().rglob("half"))
    assert sorted(map(str, Path().glob("out.*/*"))) == ["out.old/notes", "out.partial/notes"]


def test_an_export_that_is_under_way_is_not_taken_for_a_leftover():
    trained()
    with new_folder(Path("out")) as folder:
        (folder / "first").touch()
        assert "Another process is writing" in export().stderr
    assert [path.name for path in Path("out").iterdir()] == ["first"]


def test_resuming_clears_its_own_leftovers_and_keeps_the_users_copy_of_the_model():
    trained()
    for name in ("model.old", "model.partial", "model.old.partial"):
        shutil.copytree("run/model", f"run/{name}")
    trained(resume=True, steps=2)
    assert sorted(path.name for path in Path("run").glob("model*")) == ["model", "model.old"]
