"""Run the commands in this process, in the folder that the `workplace` fixture lays out."""

import json
import tomllib
from pathlib import Path

from click.testing import CliRunner

from grpo.commands.cli import cli
from grpo.config.settings import flag
from tiny import read_jsonl, save_tiny, write_jsonl

REWARDS = """
import os, random, signal

def digits(completions, **kwargs):
    return [sum(c.isdigit() for c in text) / 4 for text in completions]

def noisy(completions):
    return [reward + random.random() for reward in digits(completions)]

def constant(completions):
    return [0.35] * len(completions)

def even_rows(completions, answer):
    return [reward * (n % 2 == 0) for reward, n in zip(digits(completions), answer)]

def own_column(prompts, answer, log_extra):
    log_extra("gold", answer)
    return [float(prompt == f"{gold}?") for prompt, gold in zip(prompts, answer)]

def unscored(completions):
    return [None] * len(completions)

def fails_at_step_3(completions, trainer_state):
    return [len(text) / (trainer_state.global_step - 2) for text in completions]

def terminated_at_step_3(completions, trainer_state):
    if trainer_state.global_step == 2:
        os.kill(os.getpid(), signal.SIGTERM)
    return digits(completions)

def interrupted_at_step_3(completions, trainer_state):
    if trainer_state.global_step == 2:
        raise KeyboardInterrupt
    return digits(completions)
"""
SMALL = {"model": "tiny", "data": "rows.jsonl", "out": "run", "steps": 3, "max_new_tokens": 4}
USUAL = SMALL | {"reward": "rewards.py:digits", "device": "cpu", "precision": "float32"}


def lay_out(rows=300):
    """Put a tiny model, rows and rewards in the current folder."""
    save_tiny("tiny")
    Path("rewards.py").write_text(REWARDS)
    write_jsonl(Path("rows.jsonl"), [{"prompt": f"{n}?", "answer": n} for n in range(rows)])


def flags(settings):
    return [
        flag(key) if value is True else f"{flag(key)}={value}"
        for key, values in settings.items()
        for value in (values if isinstance(values, list) else [values])
        if value is not None
    ]


def invoke(*words, **settings):
    return CliRunner().invoke(cli, [*words, *flags(settings)], catch_exceptions=False)


def train(*extra, **settings):
    return invoke("train", *flags(USUAL | settings), *extra)


def metrics(run="run"):
    return read_jsonl(Path(run, "metrics.jsonl"))


def outcome(run):
    """Every file of a run, but for its times and for where it and its inputs lie."""
    paths = [path for path in Path(run).rglob("*") if path.is_file()]
    files = {path.relative_to(run).as_posix(): path.read_bytes() for path in paths}
    files["metrics.jsonl"] = [_without(line, "seconds") for line in metrics(run)]
    files["config.toml"] = _placeless(tomllib.loads(files["config.toml"].decode()))
    for name in [name for name in files if name.endswith("progress.json")]:
        progress = files[name] = json.loads(files[name])
        progress["origin"]["settings"] = _placeless(progress["origin"]["settings"])
        for table in ("log_bytes", "log_checksums"):
            progress[table] = _without(progress[table], "metrics.jsonl")
    for name in [name for name in files if name.endswith("checksums.json")]:
        files[name] = _without(json.loads(files[name])["crc32"], "progress.json")
    del files["report.html"]  # it must be there, but it charts the times
    return files


def _placeless(settings):
    return {k: v for k, v in settings.items() if k not in ("out", "model", "data", "reward")}


def _without(line, word):
    return {key: value for key, value in line.items() if word not in key}
