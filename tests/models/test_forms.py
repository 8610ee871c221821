"""An adapter comes back on the form of its base model that it was trained on."""

import shutil
from pathlib import Path

import pytest
import torch
from torch.testing import assert_close
from transformers import AutoModelForCausalLM, BitsAndBytesConfig

import grpo
from commands import USUAL, invoke
from grpo.errors import UserError
from grpo.models.options import FORM_FILE
from grpo.models.quantization import storage_of
from tiny import BOS, load_tiny, save_tiny

pytestmark = pytest.mark.usefixtures("workplace")

ROW_COUNT = 20
IDS = torch.tensor([[BOS, 4, 5, 9, 12]])


def train(**settings):
    save_tiny("base", hidden_size=64, intermediate_size=64)
    usual = {"model": "base", "steps": 1, "lr": 1e-2, "lora_rank": 2}
    return grpo.train(**USUAL | usual | settings).model


@torch.no_grad()
def logits(model):
    policy = load_tiny(model)
    with policy.computing():
        return policy.model(IDS).logits


@pytest.mark.parametrize("form", ["nf4", "bfloat16"])
def test_a_moved_adapter_loads_and_trains_on_that_form_unless_another_is_asked_for(form):
    expected = logits(train(base_precision=form))
    shutil.copytree("run/model", "moved")
    assert_close(logits("./moved"), expected)
    assert storage_of(load_tiny("./moved", trains=False).model) == form
    assert storage_of(load_tiny("./moved", base_precision="float32").model) == "float32"
    train(model="./moved", out="next")
    assert f'base_precision = "{form}"' in Path("next/config.toml").read_text()


@pytest.mark.parametrize("folder", ["model", "best"])
def test_an_adapter_without_the_record_takes_it_from_its_run(folder):
    train(base_precision="nf4", keep_best=True)
    Path("run", folder, FORM_FILE).unlink()
    assert storage_of(load_tiny(f"run/{folder}").model) == "nf4"


@pytest.mark.parametrize(
    "options",
    [
        {"dtype": torch.float16},
        {"quantization_config": BitsAndBytesConfig(load_in_4bit=True)},
        {"quantization_config": BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")},
    ],
    ids=["float16", "fp4", "nf4 with plain scales"],
)
def test_the_form_of_a_model_object_is_kept_and_exported(options):
    base = save_tiny("base", hidden_size=64, intermediate_size=64)
    expected = logits(train(model=AutoModelForCausalLM.from_pretrained(base, **options)))
    assert_close(logits("run/model"), expected)
    assert invoke("export", "run", to="out", dtype="float32").exit_code == 0
    assert_close(logits("out"), expected, atol=1e-4, rtol=0)


def test_a_damaged_record_is_refused():
    train()
    Path("run/model", FORM_FILE).write_text("{")
    with pytest.raises(UserError, match="pass --base-precision"):
        load_tiny("run/model")
