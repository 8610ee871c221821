"""`grpo export`, held to what plain transformers and peft compute."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import peft
import pytest
import torch
from torch.testing import assert_close
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText, AutoTokenizer

import grpo
from commands import USUAL, invoke
from grpo.runs.files import new_folder
from tiny import BOS, save_tiny, tiny_adapter, tiny_model, tiny_tokenizer

pytestmark = [
    pytest.mark.usefixtures("workplace"),
    pytest.mark.filterwarnings("ignore::UserWarning:peft"),
]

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


def save_narrow(folder, family="llama"):
    tiny_model(family, hidden_size=64).bfloat16().save_pretrained(folder)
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
    trained(model=save_narrow("narrow"), lora_rank=2, base_precision=base_precision)
    base = AutoModelForCausalLM.from_pretrained("narrow", dtype=torch.float32)
    expected = peft.PeftModel.from_pretrained(base, "run/model").merge_and_unload().bfloat16()
    assert_close(exported().state_dict(), expected.state_dict(), atol=0, rtol=0)


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_a_4_bit_run_gives_the_model_that_was_judged(family):
    model = trained(model=save_narrow("narrow", family), lora_rank=2, base_precision="nf4")
    plain = exported(dtype="float32")
    assert not hasattr(plain.config, "quantization_config")
    on_original = peft.AutoPeftModelForCausalLM.from_pretrained("run/model")(IDS).logits
    gaps = [(plain(IDS).logits - other).abs().mean() for other in (model(IDS).logits, on_original)]
    assert gaps[0] < gaps[1] / 4


@pytest.mark.parametrize("lora_rank", [None, 2])
def test_a_multimodal_model_keeps_its_class_and_its_processor(lora_rank):
    folder = save_tiny(Path("seeing"), "gemma3", multimodal=True)
    (folder / "preprocessor_config.json").write_text("{}")
    model = trained(model="seeing", lora_rank=lora_rank)
    plain = exported(AutoModelForImageTextToText)
    assert plain.config.architectures == ["Gemma3ForConditionalGeneration"]
    assert Path("out/preprocessor_config.json").is_file()
    assert_close(plain(IDS).logits, model(IDS).logits, atol=1e-4, rtol=0)


@pytest.mark.parametrize("lora_rank", [None, 2])
@pytest.mark.parametrize(
    ("lr", "dtype", "warned"), [(1e-6, None, True), (1e-6, "float32", False), (1e-2, None, False)]
)
def test_an_update_that_rounding_erases_is_warned_of(lora_rank, lr, dtype, warned):
    trained(model=save_narrow("narrow"), lora_rank=lora_rank, lr=lr)
    assert ("--dtype float32" in export(dtype=dtype).stderr) == warned


@pytest.mark.parametrize("run", ["format1", "format2"])
def test_a_stored_run_exports(run):
    shutil.copytree(Path(__file__).parent / "stored" / run, run)
    settings = Path(run, "config.toml")
    settings.write_text(settings.read_text().replace('model = "', 'model = "./moved/'))
    assert "Pass --dtype" in export(run).stderr
    expected = AutoModelForCausalLM.from_pretrained(f"{run}/model").state_dict()
    assert_close(exported(run=run, dtype="float32").state_dict(), expected, atol=0, rtol=0)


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
        "import os, pathlib; from grpo.runs.files import new_folder\n"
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
