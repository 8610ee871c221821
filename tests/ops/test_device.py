"""Whole runs of `grpo.train` on the stand-in device, against the same runs on the CPU.

Registering the device changes torch for good. So this file also runs as a script, which trains
every case and writes down what happened, and the tests read that.
"""

import io
import json
import os
import re
import subprocess
import sys
import traceback
from contextlib import chdir, redirect_stderr
from functools import partial
from pathlib import Path
from typing import NamedTuple

import pytest
import torch
from safetensors.torch import load_file

import grpo
import scripted
import standin
from commands import metrics, outcome
from tiny import save_tiny
from tiny_vision import noise, save_seeing


class Case(NamedTuple):
    model: str  # a family of tiny.py, or a kind of tiny_vision.py
    path: str
    settings: dict | None = None
    images: bool = False
    tools: bool = False
    static_shapes: bool = True


LORA, BF16 = {"lora_rank": 2}, {"precision": "bfloat16"}
CHECKPOINTING = {"gradient_checkpointing": True}
CASES = {
    "every-weight": Case("llama", "fast", {"objective": {"entropy_coef": 0.01}}),
    "dynamic-shapes": Case("llama", "fast", static_shapes=False),
    "lora": Case("qwen3", "fast", LORA),
    "bf16": Case("llama", "fast", BF16),
    "bf16-lora": Case("llama", "fast", BF16 | LORA | {"base_precision": "bfloat16"}),
    "checkpointing": Case("llama", "fast", BF16 | CHECKPOINTING),
    "soft-caps": Case("gemma2", "fast"),
    "window": Case("gemma3", "fast", {"temperature": 4.0}),  # at 1, it repeats its last token
    "lfm2": Case("lfm2", "hybrid"),
    "qwen3.5": Case("qwen3.5", "hybrid"),
    "plain": Case("stablelm", "plain"),
    "moe": Case("qwen3-moe", "fast"),
    "moe-lora": Case("qwen3-moe", "fast", BF16 | LORA | {"base_precision": "bfloat16"}),
    "nf4": Case("llama", "fast", LORA | {"base_precision": "nf4"}),
    "tools": Case("llama", "fast", {"max_new_tokens": 40}, tools=True),
    "images": Case("qwen3_vl", "fast", images=True),
    "images-plain": Case("gemma3", "plain", images=True),
}
RESUMED = "every-weight", "nf4"
SETTINGS = {"model": "./start", "steps": 2, "prompts_per_step": 2, "group_size": 4}
SETTINGS |= {"max_new_tokens": 4, "beta": 0.1, "precision": "float32", "device": "cpu"}


def checksum(completions):
    """It differs within a group, so that every step has a gradient."""
    return [sum(map(ord, str(completion))) % 7 for completion in completions]


def look(key: str):
    """Look a key up.

    Args:
        key: The key.
    """
    return key * 2


def prepare(case, patch):
    """Save the case's model in the current folder, and give its settings."""
    # Longer than the tiny models' sliding window
    rows = [{"prompt": f"{n}+abcdefgh+abcd?"} for n in range(6)]
    settings = SETTINGS | {"data": rows, "eval_data": [{"prompt": "9?"}], "reward": checksum}
    if case.images:
        save_seeing("start", case.model)
        settings["data"] = [row | {"image": noise(n, (8, 8))} for n, row in enumerate(rows)]
        settings["eval_data"] = [{"prompt": "9?", "image": noise(9, (8, 8))}]
    elif case.tools:
        scripted.save_chat_model(case.model)
        scripted.speak(patch, scripted.in_turn(scripted.call("look", key="a"), scripted.digit))
        settings |= {"model": "./chat", "tools": [look]}
    else:
        save_tiny("start", case.model, hidden_size=64)  # a block of 4-bit weights has 64
    patch.setattr("grpo.ops.backend.Backend.static_shapes", case.static_shapes)
    return settings | (case.settings or {})


def train(device, patch, /, **settings):
    """What happened in a run on this device."""
    patch.setattr("grpo.run.setup.choose_device", lambda _: device)
    with redirect_stderr(io.StringIO()) as notes:
        result = grpo.train(**settings)
    tensors = *result.model.parameters(), *result.model.buffers()
    return {
        "notes": notes.getvalue(),
        "devices": sorted({str(tensor.device) for tensor in tensors}),
        "metrics": metrics(result.folder),
        "start": str(Path(settings["model"]).absolute()),
        "folder": str(result.folder.absolute()),
    }


def run_case(name, device, patch):
    settings = prepare(CASES[name], patch)
    runs = {"device": train(device, patch, **settings, out="device")}
    if settings["precision"] == "float32":  # in bf16, rounding would sample other tokens
        runs["cpu"] = train(torch.device("cpu"), patch, **settings, out="cpu")
    return runs


def run_resumed(name, device, patch):
    settings = prepare(CASES[name], patch) | {"out": "device"}
    train(device, patch, **settings | {"steps": 1})
    return train(device, patch, **settings, resume=True)


def run_mistakes(device, _):
    ones, errors = torch.ones(2, device=device), []
    for mistake in (lambda: ones + torch.ones(2), lambda: torch.ones(2)[ones.bool()], ones.double):
        with pytest.raises((RuntimeError, TypeError)) as caught:
            mistake()
        errors.append(str(caught.value))
    with torch.autocast(device.type, torch.bfloat16):
        return {"errors": errors, "product": str((ones[None] @ ones[:, None]).dtype)}


def main(folder):
    device = standin.register()
    # For a device that it has no kernels for, bitsandbytes runs a fallback written in torch. It
    # would try to compile that at every call.
    torch.compiler.set_stance("force_eager")
    jobs = {name: partial(run_case, name) for name in CASES} | {"mistakes": run_mistakes}
    jobs |= {f"{name}-resumed": partial(run_resumed, name) for name in RESUMED}
    for name, job in jobs.items():
        (folder / name).mkdir()
        with chdir(folder / name), pytest.MonkeyPatch.context() as patch:
            patch.setattr("os.fsync", lambda _: None)  # as conftest.py does
            try:
                Path("result.json").write_text(json.dumps(job(device, patch)))
            except Exception:
                Path("error.txt").write_text(traceback.format_exc())


@pytest.fixture(scope="module")
def result_of(tmp_path_factory):
    folder = tmp_path_factory.mktemp("standin")
    paths = f"{Path(standin.__file__).parent}{os.pathsep}{Path(grpo.__file__).parents[1]}"
    process = subprocess.run(
        [sys.executable, __file__, folder],
        env=os.environ | {"PYTHONPATH": paths},
        capture_output=True,
        text=True,
    )

    def read(name):
        result, error = folder / name / "result.json", folder / name / "error.txt"
        if not result.exists():
            pytest.fail(error.read_text() if error.exists() else process.stderr, pytrace=False)
        return json.loads(result.read_text())

    return read


def column(run, key):
    return [line[key] for line in run["metrics"]]


def moved_weights(run):
    """By name, whether each saved weight differs from how it began."""
    saved = Path(run["folder"], "model")
    if (adapter := saved / "adapter_model.safetensors").exists():
        return {name: bool(b.any()) for name, b in load_file(adapter).items() if "lora_B" in name}
    before, after = (load_file(Path(each, "model.safetensors")) for each in (run["start"], saved))
    return {name: not after[name].equal(weight) for name, weight in before.items()}


def test_the_device_refuses_what_a_gpu_would_and_has_autocast(result_of):
    mixing, indexing, float64 = result_of("mistakes")["errors"]
    assert "mixes" in mixing
    assert "mixes" in indexing
    assert "no float64" in float64
    assert result_of("mistakes")["product"] == "torch.bfloat16"


@pytest.mark.parametrize("name", CASES)
def test_a_run_trains_on_the_device_as_on_the_cpu(name, result_of):
    case, run, on_cpu = CASES[name], result_of(name)["device"], result_of(name).get("cpu")
    settings = SETTINGS | (case.settings or {})
    assert f"on standin:0 in {settings['precision']}, {case.path} path" in run["notes"]
    if base := settings.get("base_precision"):
        assert f"with frozen weights in {base}" in run["notes"]
    assert run["devices"] == ["standin:0"]

    moved = moved_weights(run)
    frozen = {key for key in moved if re.search("vis(ion|ual)|projector", key)}
    experts = {key for key in moved if ".experts." in key}  # one may get no token
    assert {key for key in moved if not moved[key]} - experts == frozen
    assert any(moved[key] for key in experts or moved)
    assert column(run, "kl")[1] > 0  # so the reference has stayed behind
    assert max(column(run, "sampler_gap")) < (1e-5 if on_cpu else 0.02)
    if case.tools:
        assert column(run, "tool_calls") == [1, 1]
    for key in ("reward", "entropy", "grad_norm") if on_cpu else ():
        assert column(run, key) == pytest.approx(column(on_cpu, key), rel=1e-3), key


def test_checkpointing_recomputes_in_the_same_precision(result_of):
    plain, checkpointed = (result_of(name)["device"] for name in ("bf16", "checkpointing"))
    assert column(checkpointed, "grad_norm") == pytest.approx(column(plain, "grad_norm"), rel=1e-5)


@pytest.mark.parametrize("name", RESUMED)
def test_a_resumed_run_is_the_unbroken_one(name, result_of):
    resumed, unbroken = result_of(f"{name}-resumed"), result_of(name)["device"]
    assert "step 1/2" not in resumed["notes"]
    assert resumed["devices"] == ["standin:0"]
    ours, whole = outcome(resumed["folder"]), outcome(unbroken["folder"])
    tensors = [file for file in whole if file.endswith(".safetensors")]  # with AdamW's state
    for file in (*tensors, "metrics.jsonl", "samples.jsonl", "eval_samples.jsonl"):
        assert ours[file] == whole[file], file


if __name__ == "__main__":
    main(Path(sys.argv[1]))
