"""The benchmarks use private names, so a change to those must not break them unseen."""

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
import floors
from trainers import WORKLOADS, Case, run_grpo
floors.best_seconds = lambda work, **_: 1.0  # nothing is timed here
case = Case("grpo", "learn", sys.argv[1], "cpu", "float32")
print([step["answer_tokens"] > 0 for step in run_grpo(case, replace(WORKLOADS["learn"], steps=2))])
"""


def test_they_import_and_take_steps(tmp_path):
    save_tiny(model := str(tmp_path / "tiny"))
    command = [sys.executable, "-c", SCRIPT, model]
    result = subprocess.run(command, cwd=FOLDER, capture_output=True, text=True)
    assert result.stdout.strip() == "[True, True]", result.stderr
