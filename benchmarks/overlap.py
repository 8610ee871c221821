"""A step with vLLM at each --max-staleness, beside the time of its slower side alone."""

import argparse
import tempfile
from statistics import mean

import grpo
from grpo.utils.process import tune_allocator
from tables import table
from workloads import MODEL, WORKLOADS

COLUMNS = "Staleness", "Seconds per step", "Sampling, or waiting", "Training", "To the slower side"
EDGE = 3  # steps at each end that are not timed, in which the queue fills or empties


def timed(options: argparse.Namespace, staleness: int) -> list[dict[str, float]]:
    workload, lines = WORKLOADS[options.workload], list[dict[str, float]]()
    with tempfile.TemporaryDirectory() as folder:
        grpo.train(
            **workload.settings() | {"lora_rank": options.lora_rank},
            model=options.model,
            data=workload.rows(seed=0, count=200),
            eval_data=workload.rows(seed=1, count=1),
            steps=options.steps + 2 * EDGE,
            engine_url=options.engine_url,
            max_staleness=staleness,
            callbacks=[lines.append],
            save_every=0,
            eval_every=0,
            out=f"{folder}/run",
        )
    return lines[EDGE:-EDGE]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--engine-url", required=True, help="a vLLM server with that model")
    parser.add_argument("--workload", default="learn", choices=WORKLOADS)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--lora-rank", type=int)
    parser.add_argument("--steps", default=6, type=int, help="that are timed")
    parser.add_argument("--max-staleness", default=[1, 2], type=int, nargs="+")
    options, rows, slower = parser.parse_args(), [], 0.0
    tune_allocator()
    for staleness in (0, *options.max_staleness):
        lines = timed(options, staleness)
        step, sampling = (mean(x[key] for x in lines) for key in ("seconds", "sampling_seconds"))
        slower = slower or max(sampling, step - sampling)
        times = (f"{seconds:.1f}" for seconds in (step, sampling, step - sampling))
        rows.append([staleness, *times, f"{step / slower:.2f}x"])
    print(table(COLUMNS, rows))


if __name__ == "__main__":
    main()
