"""Time grpo beside TRL and our plain path, each in a process of its own."""

import argparse
import json
import os
from dataclasses import asdict
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path

from chart import chart
from tables import Result, by_workload, report
from trainers import TRAINERS, Case, add_hardware_options, measure, resolve_precision
from workloads import WORKLOADS


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--workload", action="append", choices=WORKLOADS, help="default: all")
    add("--trainer", action="append", choices=TRAINERS, help="default: trl or loop, plain, grpo")
    add("--seed", action="append", type=int, help="default: 0, 1 and 2 on learn, else 0")
    add_hardware_options(parser, None)
    add("--lora-rank", type=int, help="train an adapter, with TRL and with grpo")
    add("--steps", type=int, help="timed steps; default: the workload's")
    add("--results", type=Path, help="a JSON Lines file to add to; cases in it do not run again")
    add("--chart", type=Path, help="an SVG file to write")
    return parser.parse_args()


def main() -> None:
    options = parse()
    baseline = "trl" if find_spec("trl") else "loop"
    setting = options.device, resolve_precision(options)
    changes = {key: value for key in ("lora_rank", "steps") if (value := getattr(options, key))}
    cases = [
        Case(trainer, name, options.model or WORKLOADS[name].model, *setting, seed, changes)
        for name in options.workload or WORKLOADS
        for seed in options.seed or range(WORKLOADS[name].seeds)
        for trainer in options.trainer or (baseline, "plain", "grpo")
        if not (trainer == "loop" and (WORKLOADS[name].tools or WORKLOADS[name].image))
    ]
    runs = by_workload([stored_or_measured(case, options.results) for case in cases])
    names = [name for name in ("trl", "transformers", "torch") if find_spec(name)]
    versions = [f"{name} {version(name)}" for name in names]
    models = dict.fromkeys(case.model for case in cases)
    print(
        ", ".join([*models, *setting, f"{os.cpu_count()} cores", *versions]),
        report(runs),
        sep="\n\n",
    )
    if options.chart:
        options.chart.write_text(chart(runs), encoding="utf-8")


def stored_or_measured(case: Case, file: Path | None) -> Result:
    for line in file.read_text().splitlines() if file and file.exists() else []:
        if asdict(case).items() <= (result := json.loads(line)).items():
            return result
    result = measure(case)
    if file:
        with file.open("a") as results:
            print(json.dumps(result), file=results)
    return result


if __name__ == "__main__":
    main()
