"""Several processes that sample on servers give the run of one."""

import json
from contextlib import chdir
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM

import grpo
from commands import USUAL, invoke, lay_out, metrics
from fake_vllm import FakeVllm
from grpo.run.loop import row_order
from launching import outputs, start_ranks
from tiny import read_jsonl, save_tiny

BASE = USUAL | {"lr": 1e-3, "group_size": 4, "prompts_per_step": 3, "steps": 2, "eval_every": 1}
BASE |= {"adam_epsilon": 1e-4}  # or Adam would make whole steps of rounding errors
AGENT = """
import json, urllib.request

def agent(prompt, base_url):
    body = json.dumps({"messages": [{"role": "user", "content": prompt}]}).encode()
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    reply = json.load(opener.open(f"{base_url}/chat/completions", body))
    return sum(map(str.isdigit, reply["choices"][0]["message"]["content"]))
"""
KINDS = {
    "whole": {},
    "sharded": {"shard": True, "keep_best": True},
    "lora": {"shard": True, "lora_rank": 2},
    "experts": {"shard": True, "model": "mixtral", "gradient_checkpointing": True},
    "gpt2": {"shard": True, "model": "gpt2-like"},
    "multimodal": {"shard": True, "model": "gemma3"},
    "agent": {"shard": True, "agent": "agent.py:agent", "reward": [], "keep_best": True},
}
# It notes the most weights that a rank ever has whole, in the model that it loaded.
SCRIPT = """
import json, os, sys, grpo
from grpo.trainer.fsdp import FsdpLearner

os.fsync, empty, held = lambda descriptor: None, FsdpLearner._empty, {}

def note(learner):
    storages = {w.untyped_storage() for w in learner._original.model.parameters()}
    held[out] = max(held.get(out, 0), sum(storage.nbytes() for storage in storages))
    empty(learner)

FsdpLearner._empty = note
for settings in json.loads(sys.argv[1]):
    out = settings["out"]
    if settings.pop("object", False):
        from transformers import AutoModelForCausalLM
        settings["model"] = AutoModelForCausalLM.from_pretrained("tiny")
    model = grpo.train(**settings).model
    held[f"{out} returns"] = model and all(weight.numel() for weight in model.parameters())
open(f"held-{os.environ['RANK']}.json", "w").write(json.dumps(held))
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    with chdir(folder := tmp_path_factory.mktemp("ranks")):
        lay_out(100)
        Path("agent.py").write_text(AGENT)
        save_tiny("mixtral", "mixtral", num_hidden_layers=3)
        save_tiny("gpt2-like", "gpt2")
        save_tiny("gemma3", "gemma3", multimodal=True)
        servers = {name: [FakeVllm(name)] for name in ("tiny", "mixtral", "gpt2-like", "gemma3")}
        servers["tiny"].append(FakeVllm("tiny"))

        def job(out, **settings):
            urls = [server.url for server in servers[settings.get("model", "tiny")]]
            return BASE | {"out": out, "engine_url": urls} | settings

        for kind, settings in KINDS.items():
            grpo.train(**job(f"{kind}-1", **settings))
        grpo.train(**job("resumed-2", **KINDS["sharded"], steps=1))
        runs = [job(f"{kind}-2", **settings) for kind, settings in KINDS.items()]
        runs += [job("resumed-2", **KINDS["sharded"], resume=True)]
        runs += [job("object-2", shard=True, object=True)]
        runs += [job("ahead-2", shard=True, max_staleness=2, steps=4)]
        printed = outputs(*(ranks := start_ranks(2, "-c", SCRIPT, json.dumps(runs))))
        assert not any(rank.returncode for rank in ranks), "\n".join(printed)
        for server in (server for each in servers.values() for server in each):
            server.close()
    return folder


def completions(run):
    return [sample["completion"] for sample in read_jsonl(run / "samples.jsonl")]


@pytest.mark.parametrize(
    ("run", "like"), [*zip(KINDS, KINDS, strict=True), ("resumed", "sharded"), ("object", "whole")]
)
def test_two_processes_give_the_samples_and_the_model_of_one(folder, run, like):
    two, one = folder / f"{run}-2", folder / f"{like}-1"
    assert completions(two) == completions(one)
    assert max(line["sampler_gap"] for line in metrics(two)) < 1e-4
    assert {path.name for path in two.iterdir()} == {path.name for path in one.iterdir()}
    for name in {"model", "best"} & {path.name for path in one.iterdir()}:
        ours, theirs = (AutoModelForCausalLM.from_pretrained(each / name) for each in (two, one))
        torch.testing.assert_close(ours.state_dict(), theirs.state_dict(), atol=2e-4, rtol=0)


def test_no_rank_holds_a_model_that_was_given_by_name(folder):
    for rank in range(2):
        held = json.loads((folder / f"held-{rank}.json").read_text())
        assert held["sharded-2"] == held["experts-2"] == 4  # one float, which all weights view
        assert held["lora-2"] < held["object-2"] / 5
        assert (held["sharded-2 returns"], held["object-2 returns"]) == (None, True)


def test_a_model_that_was_saved_from_shards_exports(folder):
    assert (
        invoke("export", str(folder / "experts-2"), to=folder / "export", dtype="float32").exit_code
        == 0
    )
    ours, theirs = map(
        AutoModelForCausalLM.from_pretrained, (folder / "export", folder / "experts-2/model")
    )
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict(), atol=0, rtol=0)


def test_processes_that_sample_ahead_take_the_prompts_in_order(folder):
    samples = read_jsonl(folder / "ahead-2" / "samples.jsonl")
    rows = [json.loads(line)["prompt"] for line in (folder / "rows.jsonl").read_text().splitlines()]
    held_out = {
        sample["prompt"] for sample in read_jsonl(folder / "ahead-2" / "eval_samples.jsonl")
    }
    rows = [row for row in rows if row not in held_out]
    assert [s["prompt"] for s in samples[::4]] == [
        rows[i] for i in row_order(len(rows), 0, range(12))
    ]
    assert 0 < max(line["staleness"] for line in metrics(folder / "ahead-2")) <= 2
