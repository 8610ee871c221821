"""A text model inside a multimodal class, with text prompts."""

from pathlib import Path

import peft
import pytest
import torch
from safetensors.torch import load_file
from torch.testing import assert_close
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText

import grpo
from commands import USUAL
from grpo.models.families import unused_by_text
from grpo.models.saving import save_policy
from grpo.run.self_test import choose_path
from tiny import BOS, FAST, MULTIMODAL, load_tiny, nudge, save_tiny, tiny_adapter, tiny_tokenizer

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")

IDS = torch.tensor([[BOS, 4, 5, 9, 12]])


def published(folder):
    return AutoModelForImageTextToText.from_pretrained(folder)


def test_training_keeps_the_class_its_files_and_its_vision_tower(workplace):
    folder = save_tiny(Path("vision"), "ministral3", multimodal=True)
    (folder / "preprocessor_config.json").write_text('{"patch_size": 14}')
    grpo.train(**USUAL | {"model": "vision", "steps": 2, "out": "run"})
    before, after = published(folder), published("run/model")
    assert after.config.architectures == ["Mistral3ForConditionalGeneration"]
    assert Path("run/model/preprocessor_config.json").read_text() == '{"patch_size": 14}'
    assert_close(unused_by_text(after), unused_by_text(before), atol=0, rtol=0)
    assert not torch.equal(after(IDS).logits, before(IDS).logits)
    assert not any(
        "vision" in name for name in load_file("run/checkpoint/step-2/tensors.safetensors")
    )


@pytest.mark.parametrize("family", MULTIMODAL)
def test_a_fresh_adapter_is_on_the_text_model_alone_and_fits_the_published_one(family, tmp_path):
    folder = save_tiny(tmp_path / "base", family, multimodal=True)
    policy = load_tiny(folder, lora_rank=2)
    assert choose_path(policy, longest=20)[0].name == ("fast" if family in FAST else "hybrid")
    assert not any("lora" in n and not w.requires_grad for n, w in policy.model.named_parameters())
    nudge(policy.model)
    logits = policy.model(IDS).logits
    logits.square().sum().backward()
    assert all(weight.grad.any() for weight in policy.trainable().values())
    save_policy(policy, tiny_tokenizer(), tmp_path / "out")
    assert_close(
        peft.PeftModel.from_pretrained(published(folder), tmp_path / "out")(IDS).logits, logits
    )


def test_an_adapter_made_elsewhere_goes_on_and_keeps_its_vision_part(tmp_path):
    adapter = tiny_adapter(published(save_tiny(tmp_path / "base", "gemma3", multimodal=True)))
    adapter.eval().save_pretrained(tmp_path / "adapter")
    policy = load_tiny(tmp_path / "adapter")
    assert choose_path(policy, longest=20)[1] is None
    assert_close(policy.model(IDS).logits, adapter(IDS).logits)
    assert not any("vision" in name for name in policy.trainable())
    save_policy(policy, tiny_tokenizer(), tmp_path / "out")
    assert_close(
        *(load_file(tmp_path / f"{n}/adapter_model.safetensors") for n in ("adapter", "out"))
    )


def test_an_adapter_made_on_the_text_class_loads_on_that_class(tmp_path):
    folder = save_tiny(tmp_path / "base", "qwen3.5", multimodal=True)
    adapter = tiny_adapter(AutoModelForCausalLM.from_pretrained(folder))
    adapter.eval().save_pretrained(tmp_path / "adapter")
    assert_close(load_tiny(tmp_path / "adapter").model(IDS).logits, adapter(IDS).logits)
