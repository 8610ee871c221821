"""Several real processes give the run of one, with whole or sharded weights."""

import contextlib
import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import grpo
from commands import REWARDS, USUAL, flags, lay_out, metrics
from launching import (
    free_port,
    model_of_a_script,
    outputs,
    start_ranks,
    start_torchrun,
    train_together,
)
from tiny import read_jsonl, save_tiny, write_jsonl
from tiny_vision import noise, save_seeing

FAULTS = """
import os, signal

def on_the_second(trainer_state):
    here = os.environ.get("RANK") == "1" and not os.path.exists("mended")
    return here and trainer_state.global_step == 2

def raises(completions, trainer_state):
    return 1 / 0 if on_the_second(trainer_state) else digits(completions)

def terminated(completions, trainer_state):
    if on_the_second(trainer_state):
        os.kill(os.getpid(), signal.SIGTERM)
    return digits(completions)

def killed(completions, trainer_state):
    if on_the_second(trainer_state):
        os.kill(os.getpid(), signal.SIGKILL)
    return digits(completions)

def tied_on_the_first(completions, trainer_state, log_extra):
    log_extra("rank", [os.environ.get("RANK")] * len(completions))
    return [0] * len(completions) if os.environ["RANK"] == "0" else digits(completions)

def tied_in_the_first_group(completions):
    return [0] * 4 + digits(completions[4:])

def joined_loss(logp, old_logp, ref_logp, advantages, mask):
    return -(((logp - 0.1 * ref_logp) * mask).sum(1).softmax(0) * advantages).sum()

def agent(prompt, answer, base_url):
    import json, urllib.request
    messages, opener = [], urllib.request.build_opener(urllib.request.ProxyHandler({}))
    for text in [prompt, "a?"][: answer % 3]:  # with no turn at all, the episode fails
        messages.append({"role": "user", "content": text})
        body = json.dumps({"messages": messages}).encode()
        reply = json.load(opener.open(f"{base_url}/chat/completions", body))
        messages.append(reply["choices"][0]["message"])
    return sum(digits([message["content"] for message in messages[1::2]]))
"""
BASE = USUAL | {"eval_data": "held.jsonl", "steps": 3, "lr": 1e-3, "group_size": 4, "eval_every": 2}
TWO_UPDATES = {"steps": 2, "updates_per_batch": 2, "max_new_tokens": 12}
KINDS = {
    "usual": {},
    "one-prompt": {"prompts_per_step": 1},
    "all-tied": {"reward": "rewards.py:constant", "beta": 0},
    "many-passes": {"prompts_per_step": 5, "memory_budget": 1e-5},
    "resampling": {"reward": "rewards.py:even_rows", "objective": {"resample_rounds": 4}},
    "subset": {"subset_size": 2},
    "lora": {"lora_rank": 2},
    "checkpointing": {"gradient_checkpointing": True},
    "gpt2": {"model": "gpt2-like"},
    "plain-path": {"model": "stablelm-like"},
    "agent": {"agent": "faults.py:agent", "reward": [], "steps": 2},
    "own-method": {
        "loss_fn": "faults.py:joined_loss",
        "mini_batches": 2,
        "weight_decay": 0.1,
        "warm_start_column": "answer",
        "warm_start_steps": 1,
        "keep_best": True,
    },
    "surveyed": {
        "prompts_per_step": 2,
        "objective": {"entropy_quantile": 0.5, "entropy_coef": 0.01, "kl": "reward"},
    },
}
KINDS = {kind: {"steps": 2} | settings if settings else {} for kind, settings in KINDS.items()}
# With the default, these have every way in which a preset weighs one answer against the others.
WHOLE_BATCH = ("dapo", "dr_grpo", "scalerl", "gdpo")
METHODS = {f"method-{name}": TWO_UPDATES | {"method": name} for name in WHOLE_BATCH}
IMAGES = {
    "images": {"model": "seeing", "data": "pictures.jsonl", "steps": 2, "prompts_per_step": 3}
    | {"eval_data": None}
}
OF_LAYERS = ("checkpointing", "gpt2", "plain-path")  # which only sharding touches
ONE_TIED = {"prompts_per_step": 3, "beta": 0, "steps": 1, "max_new_tokens": 12}
# name -> (what it must equal, processes, settings)
RUNS = {
    f"{kind}-{count}-{'sharded' if shard else 'whole'}": (kind, count, settings | {"shard": shard})
    for kinds, layouts in [
        (KINDS, [(2, True)]),
        ({kind: KINDS[kind] for kind in KINDS if kind not in OF_LAYERS}, [(2, False)]),
        ({"usual": {}}, [(3, False), (3, True)]),
        ({"one-prompt": KINDS["one-prompt"]}, [(3, True)]),
        ({"many-passes": KINDS["many-passes"]}, [(3, True)]),
        (METHODS | IMAGES, [(2, False)]),
    ]
    for kind, settings in kinds.items()
    for count, shard in layouts
}
STOPS = {
    f"{fault}-{'sharded' if shard else 'whole'}": {"reward": f"faults.py:{fault}", "shard": shard}
    for fault in ("raises", "terminated")
    for shard in (False, True)
}
SCRIPTS = {
    "object-whole": {"object": True},
    "object-sharded": {"object": True, "shard": True},
    "object-refused": {"object": True, "shard": True, "reward": "rewards.py:unscored"},
    "no-shared-folder": {"apart": True, "shard": True},
}


@pytest.fixture(scope="module")
def endings(tmp_path_factory):
    """What one launch of 2 processes and then one of 3 leave in the current folder."""
    with contextlib.chdir(tmp_path_factory.mktemp("processes")):
        lay_out(rows=40)
        save_tiny("gpt2-like", "gpt2")
        save_tiny("stablelm-like", "stablelm")
        save_seeing("seeing")
        for seed in range(6):
            noise(seed).save(f"{seed}.png")
        write_jsonl(
            Path("pictures.jsonl"), [{"prompt": "?", "image": f"{n}.png"} for n in range(6)]
        )
        Path("faults.py").write_text(REWARDS + FAULTS)
        write_jsonl(Path("held.jsonl"), [{"prompt": f"{n}+", "answer": n} for n in range(7)])
        shutil.copytree(".", "elsewhere")
        runs = {2: STOPS | SCRIPTS, 3: {}}
        for name, (_, count, settings) in RUNS.items():
            runs[count][name] = settings
        for name in ("one-tied-whole", "one-tied-sharded"):
            reward = {"reward": "faults.py:tied_on_the_first", "shard": "sharded" in name}
            runs[2][name] = ONE_TIED | reward
        runs[2]["begun-by-2"] = {"steps": 2, "shard": True, "keep_checkpoints": 2}
        runs[3]["begun-by-2"] = runs[3]["begun-by-1"] = {"resume": True, "shard": True}
        runs[3]["branched"] = {"from_": "begun-by-2@2", "shard": True}
        grpo.train(**BASE | {"out": "begun-by-1", "steps": 2})

        found = {}
        for count, named in runs.items():
            found |= train_together(count, [BASE | named[name] | {"out": name} for name in named])
        yield found


def alone(kind, **settings):
    if not Path(f"{kind}-1").exists():
        grpo.train(**BASE | (settings or (KINDS | METHODS | IMAGES)[kind]) | {"out": f"{kind}-1"})
    return f"{kind}-1"


def weights(run):
    (file,) = Path(run, "model").glob("*.safetensors")
    return torch.cat([tensor.flatten() for _, tensor in sorted(load_file(file).items())])


def assert_same_run(run, expected):
    for log in ("samples.jsonl", "eval_samples.jsonl"):
        ours, theirs = (read_jsonl(Path(folder, log)) for folder in (run, expected))
        for key in ("prompt", "completion", "reward"):
            assert [line[key] for line in ours] == [line[key] for line in theirs]
    assert (
        Path(run, "eval_steps.jsonl").read_text() == Path(expected, "eval_steps.jsonl").read_text()
    )
    for ours, theirs in zip(metrics(run), metrics(expected), strict=True):
        for key in (key for key in theirs if "seconds" not in key and "/" not in key):
            close = None if theirs[key] is None else pytest.approx(theirs[key], 1e-3, 1e-5)
            assert ours[key] == close, key
    # A mean, since Adam turns the rounding of a gradient that is truly 0 into a whole step.
    assert (weights(run) - weights(expected)).abs().mean() < BASE["lr"] / 200


@pytest.mark.parametrize("run", RUNS)
def test_any_count_of_processes_gives_the_run_of_one(endings, run):
    kind, count, _ = RUNS[run]
    verdict = json.loads(Path(alone(kind), "eval.json").read_text())["verdict"]
    assert endings[run] == [verdict] * count
    assert_same_run(run, alone(kind))
    assert any(line["grad_norm"] for line in metrics(run)) == (kind != "all-tied")


@pytest.mark.parametrize("run", ["one-tied-whole", "one-tied-sharded"])
def test_a_process_with_only_tied_groups_holds_nobody_up(endings, run):
    samples = read_jsonl(Path(run, "samples.jsonl"))
    assert [sample["logged/rank"] for sample in samples] == ["0"] * 4 + ["1"] * 8
    expected = alone("one-tied", **ONE_TIED, reward="faults.py:tied_in_the_first_group")
    ours, theirs = samples, read_jsonl(Path(expected, "samples.jsonl"))
    assert [sample["advantage"] for sample in ours] == [sample["advantage"] for sample in theirs]
    assert (
        0 < metrics(run)[0]["grad_norm"] == pytest.approx(metrics(expected)[0]["grad_norm"], 1e-5)
    )
    assert (weights(run) - weights(expected)).abs().mean() < BASE["lr"] / 200


@pytest.mark.parametrize("run", ["object-whole", "object-sharded"])
def test_an_adapter_that_each_process_drew_for_itself_becomes_the_firsts(endings, run):
    assert_same_run(run, alone("object", model=model_of_a_script(0)))


def test_a_refused_sharded_run_leaves_nothing_and_hands_the_model_back(endings):
    """Each process has checked its own model."""
    assert all("NothingToJudge" in ending for ending in endings["object-refused"])
    assert all("must see the same" in ending for ending in endings["no-shared-folder"])
    assert not Path("object-refused").exists()
    assert not Path("no-shared-folder").exists()


def test_each_sharded_process_holds_a_third_of_the_weights_and_the_optimiser(endings):
    def size(run, files):
        found = Path(run, "checkpoint/step-3").glob(f"{files}.safetensors")
        return sum(tensor.numel() for file in found for tensor in load_file(file).values())

    whole = size("usual-3-whole", "*")
    parts = [size("usual-3-sharded", f"shard-0000{n}-*") for n in (1, 2, 3)]
    assert sum(parts) == whole
    assert max(parts) < 0.36 * whole


@pytest.mark.parametrize("run", ["begun-by-1", "begun-by-2", "branched"])
def test_three_sharded_processes_continue_the_checkpoint_of_another_count(endings, run):
    assert_same_run(run, alone("usual"))


@pytest.mark.parametrize("run", STOPS)
def test_a_stop_on_one_process_stops_all_and_one_process_continues(endings, run):
    for ending in endings[run]:
        assert ("ZeroDivisionError" if "raises" in run else "KeyboardInterrupt") in ending
    assert len(metrics(run)) == 2
    assert Path(run, "checkpoint/step-2").is_dir()
    assert Path(run, "report.html").is_file()
    grpo.train(resume=True, out=run)
    assert_same_run(run, alone("usual"))


def test_a_lost_shard_is_refused(endings):
    next(
        shutil.copytree("usual-3-sharded", Path("lost")).glob("checkpoint/*/*.safetensors")
    ).unlink()
    with pytest.raises(grpo.UserError, match="is damaged"):
        grpo.train(resume=True, out="lost", steps=4)


def test_after_a_kill_the_other_stops_and_two_nodes_continue(endings):
    settings = BASE | {
        "reward": "faults.py:killed",
        "out": "killed",
        "save_every": 1,
        "shard": True,
    }
    first, second = ranks = start_ranks(2, "-m", "grpo", "train", *flags(settings))
    printed, _ = outputs(*ranks)
    assert (first.returncode, second.returncode) == (1, -9)
    assert "Another process has stopped" in printed
    assert "Traceback" not in printed

    Path("mended").touch()
    port, command = free_port(), ("-m", "grpo", "train", "--resume", "--out=killed")
    nodes = [start_torchrun("--nnodes=2", f"--node-rank={n}", *command, port=port) for n in (0, 1)]
    leader, follower = outputs(*nodes)
    assert [node.returncode for node in nodes] == [0, 0], leader + follower
    assert "Resuming after step 2" in leader
    assert "step 3/3" in leader
    assert "step" not in follower
    assert_same_run("killed", alone("usual"))
    assert 0 < metrics("killed")[-1]["communication_seconds"] < metrics("killed")[-1]["seconds"]
