"""The peak resident memory of a whole LoRA run, beside TRL's. It reads Linux's /proc.

A 4-bit base is quantised from a mapped checkpoint, which is then let go. The kernel may drop those
pages at any time, so the second figure leaves them out.
"""

import argparse
import json
import os
import re
import subprocess
import sys
import tempfile
import time
from dataclasses import asdict, replace
from pathlib import Path

from models import RANDOM_MODELS
from trainers import Case, add_hardware_options, resolve_precision
from workloads import WORKLOADS

HERE = Path(__file__).parent
CHANGES = {"prompts_per_step": 1, "max_new_tokens": 16, "lora_rank": 16, "warm_up": 0}
TRAINERS = ("trl", "float32", "bfloat16", "nf4")


def peaks(command: list[str]) -> tuple[int, int]:
    """(the peak in bytes, the peak without mapped files)"""
    process, unmapped = subprocess.Popen(command, stdout=sys.stderr, cwd=HERE), 0
    while not (ended := os.wait4(process.pid, os.WNOHANG))[0]:
        status = Path(f"/proc/{process.pid}/status").read_text()
        unmapped = max([unmapped, *map(int, re.findall(r"RssAnon:\s+(\d+)", status))])
        time.sleep(0.01)
    if ended[1]:
        sys.exit(f"This failed: {' '.join(command)}")
    return 1024 * ended[2].ru_maxrss, 1024 * unmapped


def command(trainer: str, case: Case, folder: Path) -> list[str]:
    if trainer == "trl":
        return [sys.executable, "trainers.py", json.dumps(asdict(case)), str(folder / "trl.json")]
    workload = replace(WORKLOADS[case.workload], **case.changes)
    for name, rows in (("data", workload.rows(0)), ("eval_data", workload.rows(1, 2))):
        (folder / f"{name}.json").write_text(json.dumps(rows))
    settings = workload.settings() | {
        "model": case.model,
        "precision": case.precision,
        "base_precision": trainer,
        "reward": "workloads.py:text_hash",
        "steps": workload.steps,
        "data": folder / "data.json",
        "eval_data": folder / "eval_data.json",
        "out": folder / trainer,
    }
    flags = [f"--{key.replace('_', '-')}={value}" for key, value in settings.items()]
    return [sys.executable, "-m", "grpo", "train", "--device=cpu", *flags]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_hardware_options(parser, "HuggingFaceTB/SmolLM2-1.7B-Instruct")
    parser.add_argument("--trainer", action="append", choices=TRAINERS, help="TRL, or our base")
    parser.add_argument("--steps", type=int, default=2)
    options = parser.parse_args()
    if options.device != "cpu":
        parser.error("this measures the CPU's memory; compare.py reports a card's")
    with tempfile.TemporaryDirectory() as folder:
        model, changes = options.model, CHANGES | {"steps": options.steps}
        if model in RANDOM_MODELS:  # in a process of its own: a child's peak starts at its parent's
            subprocess.run([sys.executable, HERE / "models.py", model, folder], check=True)
            model = folder
        case = Case("trl", "short", model, "cpu", resolve_precision(options), changes=changes)
        for trainer in options.trainer or ("trl", "bfloat16", "nf4"):
            peak, unmapped = peaks(command(trainer, case, Path(folder)))
            print(
                f"{trainer:9} {peak / 1e9:5.2f} GB, {unmapped / 1e9:5.2f} GB unmapped", flush=True
            )


if __name__ == "__main__":
    main()
