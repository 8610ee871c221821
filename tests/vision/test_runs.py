"""Whole commands on rows with images."""

import json
import re
import subprocess
import sys
from pathlib import Path

import pytest
from safetensors.torch import load_file
from transformers import AutoModelForImageTextToText, AutoProcessor

import grpo
from commands import invoke, outcome
from grpo.ops.vision import Tower
from tiny import read_jsonl, write_jsonl
from tiny_vision import noise

WHOLE = {"do_image_splitting": False}


def digits(completions):
    return [sum(map(str.isalnum, text)) / 4 for text in completions]


@pytest.fixture
def usual(folder_of, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for seed in range(20):
        noise(seed).save(f"{seed}.png")
    rows = [{"prompt": "?", "image": f"{seed}.png", "shown": "12"} for seed in range(20)]
    data = write_jsonl(Path("rows.jsonl"), [*rows, {"prompt": "only text"}])
    sizes = {"steps": 2, "max_new_tokens": 4, "group_size": 4, "lr": 1e-3}
    given = {"model": folder_of(), "data": data, "reward": digits, "out": "run"}
    return given | sizes | {"device": "cpu", "precision": "float32"}


@pytest.mark.parametrize("kind", ["idefics3", "gemma3"])
def test_each_image_goes_through_the_frozen_tower_once_in_a_step(
    kind, usual, folder_of, monkeypatch
):
    monkeypatch.setattr(
        "grpo.ops.vision.BUDGET_SHARE", 0
    )  # so that nothing older than a step is kept
    model, counts = AutoModelForImageTextToText.from_pretrained(folder_of(kind)), [0]
    start = {name: weight.clone() for name, weight in model.named_parameters()}
    tower = model.model.vision_model if kind == "idefics3" else model.model.vision_tower

    def count(_, __, output):
        counts[-1] += len(output.last_hidden_state)

    tower.register_forward_hook(count)
    data = [{"prompt": f"{n}?", "image": noise(n)} for n in range(14)]
    changes = {"model": model, "data": data, "steps": 3, "updates_per_batch": 2}
    changes |= {"memory_budget": 1e-4, "processor_kwargs": WHOLE if kind == "idefics3" else None}
    grpo.train(**usual | changes, callbacks=[lambda _: counts.append(0)])
    assert counts[1:3] == [4, 4]
    moved = {name for name, weight in model.named_parameters() if not weight.equal(start[name])}
    assert moved
    assert not any(re.search("vision|connector|projector", name) for name in moved)


def test_a_resumed_run_is_the_unbroken_one_and_knows_its_images(usual):
    grpo.train(**usual | {"out": "whole"})
    grpo.train(**usual | {"steps": 1})
    grpo.train(**usual, resume=True)
    ours, whole = outcome("run"), outcome("whole")
    for name in ("samples.jsonl", "model/model.safetensors", "eval_samples.jsonl"):
        assert ours[name] == whole[name]
    noise(99).save("3.png")
    with pytest.raises(grpo.UserError, match="have changed"):
        grpo.train(**usual | {"steps": 3}, resume=True)


def test_a_run_from_before_images_goes_on_without_them(usual):
    usual |= {"chat_template": "{{ messages[0].content }}"}
    grpo.train(**usual | {"steps": 1}, image_column="none")
    progress = json.loads((file := Path("run/checkpoint/step-1/progress.json")).read_text())
    for key in ("image_column", "processor_kwargs"):
        del progress["origin"]["settings"][key]
    del progress["log_checksums"]
    file.write_text(json.dumps(progress))
    file.with_name("checksums.json").unlink()
    config = Path("run/config.toml")
    config.write_text(config.read_text().replace('image_column = "none"\n', ""))
    grpo.train(**usual, resume=True)
    assert not any("images" in line for line in read_jsonl(Path("run/samples.jsonl")))


def test_the_report_shows_thumbnails_and_needs_only_the_run(usual):
    grpo.train(**usual)
    for file in Path().glob("*.png"):
        file.unlink()
    assert invoke("report", "run", out="again.html").exit_code == 0
    page = Path("again.html").read_text()
    held_out = [line for line in read_jsonl(Path("run/eval_samples.jsonl")) if "images" in line]
    assert len(set(re.findall(r'src="(data:image/jpeg[^"]+)', page))) > len(held_out) / 2 > 0
    assert "img-src data:" in page
    assert "[no thumbnail]" not in page


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("idefics3", {"precision": "bfloat16", "gradient_checkpointing": True}),
        ("idefics3", {"lora_rank": 2, "base_precision": "nf4", "precision": "bfloat16"}),
        ("qwen3_vl", {"lora_rank": 2, "base_precision": "nf4", "gradient_checkpointing": True}),
        ("llava", {"lora_rank": 2, "base_precision": "bfloat16", "warm_start_column": "shown"}),
        ("gemma3", {"lora_rank": 2, "gradient_checkpointing": True}),
    ],
)
def test_it_works_with_the_other_features(kind, settings, usual, folder_of):
    grpo.train(**usual | settings | {"model": folder_of(kind)})
    path = json.loads(Path("run/run.json").read_text())["path"]
    assert path == ("plain" if kind == "gemma3" else "fast")
    for line in read_jsonl(Path("run/metrics.jsonl")):
        assert line["grad_norm"] > 0
        assert line["sampler_gap"] < (0.1 if "precision" in settings else 1e-3)


@pytest.mark.parametrize("lora_rank", [None, 2])
def test_an_export_sees_as_it_was_trained_to(lora_rank, usual):
    result = grpo.train(**usual, lora_rank=lora_rank, processor_kwargs=WHOLE)
    assert invoke("export", "run", to="plain", dtype="float32").exit_code == 0
    assert AutoProcessor.from_pretrained("plain").image_processor.do_image_splitting is False
    assert any("vision" in name for name in load_file("plain/model.safetensors"))
    for model in ("plain", "run/model"):
        again = grpo.evaluate(config="run/config.toml", model=model, reward=digits, group_size=2)
        assert again.reward == pytest.approx(result.after)


def test_doctor_and_a_model_object_with_its_processor(usual):
    model = AutoModelForImageTextToText.from_pretrained(usual["model"])
    model.name_or_path, processor = "", AutoProcessor.from_pretrained(usual["model"])
    with pytest.raises(grpo.UserError, match="processor as tokenizer="):
        grpo.doctor(**usual | {"model": model}, tokenizer=processor.tokenizer)
    given = usual | {"model": model, "tokenizer": processor, "processor_kwargs": WHOLE}
    assert grpo.doctor(**given).can_learn
    grpo.train(**given)
    assert AutoProcessor.from_pretrained("run/model").image_processor.do_image_splitting is False
    assert processor.image_processor.do_image_splitting


@pytest.mark.parametrize(
    ("kind", "options", "tokens"),
    [
        ("qwen2_5_vl", {"max_pixels": 128}, 1),
        ("qwen2_5_vl", {"size": {"shortest_edge": 64, "longest_edge": 128}}, 1),
        ("gemma3", {"do_pan_and_scan": True, "pan_and_scan_min_crop_size": 4}, 3 * 4),
    ],
)
def test_the_processor_s_options_are_honoured(kind, options, tokens, usual, folder_of, monkeypatch):
    own, sizes = Tower._encode, set()
    monkeypatch.setattr(
        Tower, "_encode", lambda *given: sizes.add(len((x := own(*given)).embeddings)) or x
    )
    grpo.train(**usual | {"model": folder_of(kind), "steps": 1}, processor_kwargs=options)
    if kind != "gemma3":
        grpo.evaluate(**usual | {"model": "run/model", "out": None})
    assert sizes == {tokens}


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"processor_kwargs": {"do_splitting": False}}, "'do_splitting'.*do_image_splitting"),
        ({"processor_kwargs": {"size": "large"}}, "processor_kwargs"),
        ({"chat_template": "{{ messages[0].content[-1].text }}"}, "line 1 has 1 image.* 0 times"),
        ({"chat": False}, "line 1 has 1 image.* 0 times"),
        ({"max_new_tokens": 500}, "exceed the model's context"),
    ],
)
def test_what_the_model_would_not_see_is_refused(settings, words, usual):
    with pytest.raises(grpo.UserError, match=words):
        grpo.train(**usual | settings, eval_data="rows.jsonl")
    assert not Path("run").exists()


def test_a_job_of_text_imports_nothing_for_images():
    code = (
        "import sys; from grpo.run.job import *; training_task(make_job({}));"
        "assert not {'PIL', 'torch'} & sys.modules.keys()"
    )
    subprocess.run([sys.executable, "-c", code], check=True)
