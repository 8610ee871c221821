"""The benchmarks use private names, so a change to those must not break them unseen."""

import re
import subprocess
import sys
from pathlib import Path

from tiny import save_tiny

FOLDER = Path(__file__).parents[1] / "benchmarks"
SCRIPT = """
import importlib, pathlib, sys
from dataclasses import replace
for file in pathlib.Path().glob("*.py"):
    importlib.import_module(file.stem)
import floors, techniques
from trainers import WORKLOADS, Case, run_grpo
floors.best_seconds = lambda work, **_: 1.0  # nothing is timed here
case = Case("grpo", "learn", sys.argv[1], "cpu", "float32")
workload = replace(WORKLOADS["learn"], steps=2, prompts_per_step=2, max_new_tokens=4)
techniques.CASES["learn"] = case.model, workload
techniques.measured = lambda work: work() or (1.0, 1.0)
techniques.compare("learn", None, 1, "float32")
for each in (case, replace(case, trainer="plain")):
    print([step["answer_tokens"] > 0 for step in run_grpo(each, workload)])
"""


def test_they_import_and_take_steps_with_each_technique_off(tmp_path):
    save_tiny(model := str(tmp_path / "tiny"))
    command = [sys.executable, "-c", SCRIPT, model]
    result = subprocess.run(command, cwd=FOLDER, capture_output=True, text=True)
    assert result.stdout.splitlines()[-2:] == ["[True, True]"] * 2, result.stderr


def test_the_time_outside_the_steps_is_split_by_functions_that_exist(tmp_path):
    save_tiny(model := str(tmp_path / "tiny"))
    flags = ["--repeats=1", f"--model={model}", "--steps=1", "--max-new-tokens=4"]
    command = [sys.executable, "overhead.py", *flags]
    result = subprocess.run(command, cwd=FOLDER, capture_output=True, text=True)
    assert "| outside the steps |" in result.stdout, result.stderr
    phases = (FOLDER / "overhead.py").read_text().partition("PHASES = {")[2].partition("}")[0]
    source = "".join(file.read_text("utf-8") for file in FOLDER.parent.glob("src/grpo/*/*.py"))
    assert all(f"def {name}(" in source for name in re.findall(r'"(\w+)":', phases))


def test_the_table_gives_trl_its_better_rate_and_no_ratio_for_a_miss(monkeypatch):
    monkeypatch.syspath_prepend(FOLDER)
    from score_report import curves, table

    def run(trainer, seed, *points, **settings):
        curve = [{"step": n, "seconds": s, "score": r} for n, (s, r) in enumerate(points, 1)]
        return {"task": "a", "trainer": trainer, "seed": seed, "settings": settings, "curve": curve}

    runs = [
        *(run("trl", 0, (40, 0.5), lr=1), run("trl", 0, (30, 0.4), (60, 0.9), lr=2)),
        *(run("trl", 1, (10, 0.1), lr=1), run("trl", 1, (80, 0.5), lr=2)),
        *(run("trl", 2, (40, 0.4), lr=1), run("trl", 2, (90, 0.1), lr=2)),
        *(run("grpo", 2, (1, 0.5)), run("grpo", 2, (10, 0.5))),
        *(run("grpo", 0, (20, 0.6), (30, 0.7)), run("grpo", 1, (5, 0.2), (10, 0.5))),
        *(run("grpo", 0, (5, 0.6), group_size=2), run("grpo", 1, (9, 0.1), group_size=2)),
    ]
    assert table(runs, {"a": 0.5}).splitlines()[2:] == [
        "| TRL | 40, 80, over 40 |  |",
        "| grpo | 20, 10, 10 | 4.0x |",
        "| grpo `--group-size 2` | 5, over 9 |  |",
    ]
    assert curves(runs, {"a": 0.5}).count("<polyline") == 6
