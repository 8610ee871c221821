"""Time grpo beside TRL, each in a process of its own, and print a Markdown table."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from importlib.metadata import version
from pathlib import Path
from statistics import fmean
from typing import Any

from trainers import TRAINERS
from workloads import WORKLOADS


def measure(trainer: str, workload: str) -> dict[str, Any]:
    # `grpo train` turns huge pages on for itself. Here TRL gets them too.
    environment = {"THP_MEM_ALLOC_ENABLE": "1", **os.environ}
    with tempfile.TemporaryDirectory() as folder:
        result = Path(folder, "result.json")
        command = [
            sys.executable,
            Path(__file__).with_name("trainers.py"),
            trainer,
            workload,
            result,
        ]
        if subprocess.run(command, env=environment, stdout=sys.stderr).returncode:
            sys.exit(f"{trainer} failed on {workload}. TRL needs up to 19 GB of memory.")
        return json.loads(result.read_text())


def mean(result: dict[str, Any], key: str) -> float:
    return fmean(step[key] for step in result["steps"])


def table_rows(workload: str) -> list[str]:
    results = {trainer: measure(trainer, workload) for trainer in TRAINERS}
    rows = []
    for trainer, result in results.items():
        seconds = [step["seconds"] for step in result["steps"]]
        rows.append(
            f"| {workload} | {trainer} "
            f"| {fmean(seconds):.1f} ({min(seconds):.1f} to {max(seconds):.1f}) "
            f"| {mean(results['trl'], 'seconds') / fmean(seconds):.1f}x "
            f"| {result['peak_bytes'] / 1e9:.1f} "
            f"| {mean(result, 'answer_tokens'):.1f} | {mean(result, 'reward'):.2f} |"
        )
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workload", action="append", choices=WORKLOADS, help="default: all")
    workloads = parser.parse_args().workload or WORKLOADS
    versions = [f"{name} {version(name)}" for name in ("trl", "transformers", "torch")]
    rows = [row for workload in workloads for row in table_rows(workload)]
    print(f"{os.cpu_count()} cores, {', '.join(versions)}\n")
    print(
        "| Workload | Trainer | Seconds per step | Speed | Peak GB | Tokens per answer | Reward |"
    )
    print("|---|---|---|---|---|---|---|", *rows, sep="\n")


if __name__ == "__main__":
    main()
