"""The same run on 1 and on several processes, with one thread each, whole and sharded.

With --engine-url, vLLM samples, and the sharded processes double in number, as two nodes.
"""

import argparse
import json
import os
import socket
import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import mean

import grpo
from grpo.utils.process import tune_allocator
from tables import table
from trainers import PHASES, peak_bytes
from workloads import MODEL, WORKLOADS

COLUMNS = "Processes", "Weights", "Seconds per step", "Speed", "Communicating", "Peak GB each"


def work(options: argparse.Namespace) -> None:
    """What each process does."""
    tune_allocator()  # as `grpo train` does for itself
    workload = WORKLOADS[options.workload]
    grpo.train(
        **workload.settings(),
        model=options.model,
        device=options.device,
        shard=options.shard,
        engine_url=options.engine_url,
        data=workload.rows(seed=0),
        eval_data=workload.rows(seed=1, count=1),
        steps=workload.warm_up + workload.steps,
        out=options.folder / "run",
    )
    (options.folder / f"peak-{os.getpid()}").write_text(str(peak_bytes(options.device)))


def launch(processes: int, shard: bool, nodes: int = 1) -> tuple[list[dict[str, float]], int]:
    """(the metrics of every step, the largest peak memory of a process)."""
    environment = os.environ | {"OMP_NUM_THREADS": "1"}
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        meeting = "--master-addr=127.0.0.1", f"--master-port={probe.getsockname()[1]}"
    torchrun = sys.executable, "-m", "torch.distributed.run", *meeting
    layout = f"--nnodes={nodes}", f"--nproc-per-node={processes // nodes}"
    with tempfile.TemporaryDirectory() as folder:
        worker = __file__, *sys.argv[1:], f"--folder={folder}", *["--shard"] * shard
        commands = [[*torchrun, *layout, f"--node-rank={n}", *worker] for n in range(nodes)]
        started = [subprocess.Popen(each, env=environment, stdout=sys.stderr) for each in commands]
        if sum(abs(node.wait()) for node in started):
            sys.exit(f"The run on {processes} processes failed; its output is above.")
        lines = Path(folder, "run/metrics.jsonl").read_text().splitlines()
        peak = max(int(file.read_text()) for file in Path(folder).glob("peak-*"))
    return list(map(json.loads, lines)), peak


def compare(options: argparse.Namespace) -> None:
    settings = [(1, False), (options.processes, False), (options.processes, True)]
    if options.engine_url:
        settings[1:] = [(2**n, True) for n in range(1, options.processes.bit_length())]
    nodes = 2 if options.engine_url else 1
    rounds = [
        [launch(count, shard, min(count, nodes)) for count, shard in settings]
        for _ in range(options.rounds)
    ]
    rows, alone, warm_up = [], None, WORKLOADS[options.workload].warm_up
    for (processes, shard), *runs in zip(settings, *rounds, strict=True):
        steps = [step for logged, _ in runs for step in logged[warm_up:]]
        peak = max(size for _, size in runs)
        seconds = [step["seconds"] for step in steps]
        alone = alone or mean(seconds)
        waited = sum(step.get("communication_seconds", 0) for step in steps) / sum(seconds)
        spread = f"{mean(seconds):.1f} ({min(seconds):.1f} to {max(seconds):.1f})"
        figures = f"{alone / mean(seconds):.2f}x", f"{waited:.0%}", f"{peak / 1e9:.1f}"
        phases = [f"{mean(step[f'{phase}_seconds'] for step in steps):.1f}" for phase in PHASES]
        rows.append([processes, "sharded" if shard else "whole", spread, *figures, *phases])
    print(table([*COLUMNS, *(phase.title() for phase in PHASES)], rows))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workload", default="short", choices=WORKLOADS)
    parser.add_argument("--processes", default=2, type=int)
    parser.add_argument("--rounds", default=2, type=int, help="the settings take turns")
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--device", default="cpu", choices=("cpu", "cuda"))
    parser.add_argument("--engine-url", help="a vLLM server with that model")
    parser.add_argument("--folder", type=Path, help=argparse.SUPPRESS)
    parser.add_argument("--shard", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    (work if options.folder else compare)(options)


if __name__ == "__main__":
    main()
