"""Wall-clock time from launch to a held-out score, on three tasks of reasoning-gym.

    python benchmarks/time_to_score.py results.jsonl
    python benchmarks/time_to_score.py results.jsonl --trainer grpo --set lr=2e-5

Each run is a process of its own. It is evaluated every few steps, and the clock stops for that.
Results are appended to the file, and a run that is there already is not repeated.
"""

import argparse
import json
import math
import os
import subprocess
import sys
import tempfile
import time
import tomllib
from collections.abc import Callable
from itertools import product
from pathlib import Path
from statistics import fmean
from typing import Any
from unittest import mock

from grpo.config.names import flag
from grpo.utils.process import tune_allocator
from score_report import Run, curves, seconds_to, table

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
# By name: (the task's options, the score to reach). They were fixed before any tuning.
TASKS = {
    "chain_sum": ("max_terms=2, max_digits=2", 0.5),
    "gcd": ("max_value=30", 0.4),
    "syllogism": ("", 0.6),
}
TARGETS = {task: score for task, (_, score) in TASKS.items()}
MAX_NEW_TOKENS = 32
# Each gap is a like share of the time so far, so short and long runs are timed equally well.
EVAL_STEPS = 1, 2, 3, 4, 5, 6, 8, 10, 12, 15, 20, 25, 30, 40, 50, 60
TRL_RATES = 3e-5, 1e-5
TRL_BATCH = 4, 8  # prompts, and answers to each


class Curve:
    """A run's held-out scores. It ends the process at the target, or at the last step."""

    def __init__(self, run: Run, launched: float, result: Path) -> None:
        self._run, self._launched, self._result = run, launched, result
        self._paused, self._cpu_paused, self._points = 0.0, 0.0, list[dict[str, float]]()

    def begin(self, score: float) -> None:
        self._points = self._points or [{"step": 0, "score": score, "seconds": 0, "cpu": 0}]

    def evaluate(self, step: int, score: Callable[[], float]) -> None:
        if step not in EVAL_STEPS:
            return
        began, cpu = time.time(), time.process_time()
        clocks = {"seconds": began - self._launched - self._paused, "cpu": cpu - self._cpu_paused}
        self._points.append(point := {"step": step, "score": score(), **clocks})
        print(self._run, point, file=sys.stderr, flush=True)
        if point["score"] >= TARGETS[self._run["task"]] or step >= self._run["max_steps"]:
            self._result.write_text(json.dumps(self._points))
            os._exit(0)  # saving the model is no part of it
        self._paused += time.time() - began
        self._cpu_paused += time.process_time() - cpu


def source(task: str) -> str:
    options = TASKS[task][0]
    return f"reasoning-gym:{task}({options})" if options else f"reasoning-gym:{task}"


def run_grpo(run: Run, curve: Curve, folder: Path) -> None:
    """The command itself. Its own evaluation of the starting model is on the clock."""
    from grpo.__main__ import main
    from grpo.run.run import Run

    def scores() -> list[float]:
        lines = (folder / "run/eval_steps.jsonl").read_text().splitlines()
        return [json.loads(line)["reward"] for line in lines]

    def evaluate(self: Any, own: Any = Run.evaluate) -> None:
        def score() -> float:
            own(self)
            return scores()[-1]

        curve.begin(scores()[0])
        curve.evaluate(self.progress.step, score)

    data = source(run["task"])
    settings = {"model": run["model"], "data": data, "eval_data": data, "seed": run["seed"]}
    settings |= {"max_new_tokens": MAX_NEW_TOKENS, "eval_every": 1}
    settings |= {"steps": run["max_steps"] + 1, "out": folder / "run"} | run["settings"]
    flags = [f"{flag(key)}={value}" for key, value in settings.items()]
    with (
        mock.patch.object(Run, "evaluate", evaluate),
        mock.patch("sys.argv", ["grpo", "train", *flags]),
    ):
        main()


def run_trl(run: Run, curve: Curve, folder: Path) -> None:
    """Its own defaults, but for float32, a constant rate, our batch and no checkpointing."""
    tune_allocator()
    import torch
    from datasets import Dataset
    from transformers import TrainerCallback
    from trl import GRPOConfig, GRPOTrainer

    from grpo.data import read_rows
    from grpo.data.selection import without_prompts_of
    from grpo.rewards.gym import GymReward

    held_out = read_rows(source(run["task"]), "prompt", evaluates=True)
    rows = without_prompts_of(held_out, read_rows(source(run["task"]), "prompt"))
    held_out, checker = list({row.prompt: row for row in held_out}.values()), GymReward()

    def scores(texts: list[str], own: list[Any]) -> list[float]:
        return checker(texts, lambda *_: None, [row.columns["reward_entry"] for row in own])

    def reward(completions: list[Any], index: list[int], **_: Any) -> list[float]:
        return scores([each[0]["content"] for each in completions], [rows[i] for i in index])

    def chat(row: Any) -> list[dict[str, str]]:
        return [{"role": "user", "content": row.prompt}]

    def held_out_score() -> float:
        tokenizer, model = trainer.processing_class, trainer.model
        inputs = tokenizer.apply_chat_template(
            list(map(chat, held_out)),
            **{"add_generation_prompt": True, "padding": True, "return_tensors": "pt"},
            tokenizer_kwargs={"padding_side": "left"},
        )
        ids = model.eval().generate(
            **inputs, max_new_tokens=MAX_NEW_TOKENS, do_sample=False, use_cache=True
        )
        model.train()
        answers = ids[:, inputs["input_ids"].shape[1] :]
        return fmean(scores(tokenizer.batch_decode(answers, skip_special_tokens=True), held_out))

    class Evaluating(TrainerCallback):
        def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
            curve.evaluate(state.global_step, held_out_score)

    prompts, group_size = TRL_BATCH
    config = GRPOConfig(
        output_dir=str(folder),
        **{"use_cpu": True, "bf16": False, "gradient_checkpointing": False},
        model_init_kwargs={"dtype": torch.float32},
        per_device_train_batch_size=prompts * group_size,
        num_generations=group_size,
        max_completion_length=MAX_NEW_TOKENS,
        max_steps=run["max_steps"] + 1,
        learning_rate=run["settings"]["lr"],
        lr_scheduler_type="constant",
        **{"seed": run["seed"], "save_strategy": "no", "report_to": "none"},
    )
    data = Dataset.from_list([{"prompt": chat(row), "index": i} for i, row in enumerate(rows)])
    trainer = GRPOTrainer(run["model"], reward, config, data, callbacks=[Evaluating()])
    trainer.train()


def measure(run: Run) -> Run:
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, __file__, "--child", json.dumps(run), str(time.time()), folder]
        if subprocess.run(command, stdout=sys.stderr).returncode:
            sys.exit(f"This run failed: {run}")
        if not (result := Path(folder, "result.json")).exists():  # it stopped itself, at a collapse
            return run | {"curve": []}
        return run | {"curve": json.loads(result.read_text())}


def describe(run: Run) -> str:
    name = f"{run['task']}, {run['trainer']} {run['settings'] or ''}, seed {run['seed']}"
    points = (f"{p['step']}: {p['score']:.2f} at {p['seconds']:.0f} s" for p in run["curve"])
    return f"{name}. {', '.join(points) or 'It stopped early.'}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("results", type=Path)
    parser.add_argument("--task", action="append", choices=TASKS)
    parser.add_argument("--trainer", action="append", choices=("grpo", "trl"))
    parser.add_argument("--seed", action="append", type=int)
    parser.add_argument("--set", action="append", default=[], help="for grpo, as in lr=2e-5")
    parser.add_argument("--max-steps", type=int, choices=EVAL_STEPS, default=EVAL_STEPS[-1])
    parser.add_argument("--chart", type=Path, help="an SVG file for the curves")
    parser.add_argument("--model", default=MODEL)
    options = parser.parse_args()
    settings = {"grpo": [tomllib.loads("\n".join(options.set))]}
    settings["trl"] = [{"lr": rate} for rate in TRL_RATES]
    options.results.touch()
    done = list(map(json.loads, options.results.read_text().splitlines()))
    for seed, task in product(options.seed or range(3), options.task or TASKS):
        for trainer in options.trainer or settings:
            max_steps = options.max_steps
            for own in settings[trainer]:
                run = {"task": task, "trainer": trainer, "settings": own, "seed": seed}
                run |= {"model": options.model, "max_steps": max_steps}
                if not (found := next((old for old in done if old | run == old), None)):
                    done.append(found := measure(run))
                    with options.results.open("a") as file:
                        print(json.dumps(found), file=file)
                print(describe(found), flush=True)
                # The next rate is better only if it needs fewer steps.
                if seconds_to(found, TARGETS) < math.inf:
                    earlier = EVAL_STEPS[: EVAL_STEPS.index(found["curve"][-1]["step"])]
                    if not (max_steps := max(earlier, default=0)):
                        break
    runs = [run for run in done if run["model"] == options.model]
    print(table(runs, TARGETS))
    if options.chart:
        options.chart.write_text(curves(runs, TARGETS))


if __name__ == "__main__":
    if sys.argv[1:2] == ["--child"]:
        run, folder = json.loads(sys.argv[2]), Path(sys.argv[4])
        curve = Curve(run, float(sys.argv[3]), folder / "result.json")
        {"grpo": run_grpo, "trl": run_trl}[run["trainer"]](run, curve, folder)
    else:
        main()
