"""The seconds that `grpo train` spends outside its steps, from launch to exit, by phase.

It runs three steps of `short` with two held-out rows, in a fresh process with cached bytecode. A
thread there looks at the main thread's stack, so it times an older checkout as it does this one.
Other flags go to `grpo train`.
"""

import argparse
import compileall
import json
import os
import runpy
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from collections import Counter
from pathlib import Path
from types import FrameType

from workloads import MODEL, WORKLOADS

HERE = Path(__file__).absolute().parent
PERIOD = 0.01  # seconds between looks at the stack
# By function in grpo. The innermost one on the stack decides, but a step includes all within it.
PHASES = {
    "load": "loading",
    "self_test": "self-test",
    "fingerprint_of": "hashing",
    "frozen_copy": "copying the reference",
    "answer_as_loaded": "evaluations",
    "save_checkpoint": "checkpoints",
    "save_model": "saving the model",
    "_save_all": "saving the model",
    "write_report": "report",
    "train_step": "steps",
}
ROWS = ["imports", *dict.fromkeys(PHASES.values()), "other", "exit"]
ROWS.remove("steps")

Seconds = dict[str, tuple[float, float]]  # by phase: (wall, CPU)


def phase_of(frame: FrameType | None) -> str:
    found = []
    while frame:
        module, function = frame.f_globals.get("__name__", ""), frame.f_code.co_name
        if function == "_find_and_load":
            found.append("imports")
        elif module.startswith("grpo.") and function in PHASES:
            found.append(PHASES[function])
        frame = frame.f_back
    return "steps" if "steps" in found else [*found, "other"][0]


def watched(result: Path, launched: float) -> None:
    """In the child: run the command in `sys.argv`, and write the seconds of each phase."""
    wall, cpu, ended = Counter[str](), Counter[str](), threading.Event()

    def watch(main: int) -> None:
        before = launched, 0.0
        while not ended.wait(PERIOD):
            phase, now = phase_of(sys._current_frames()[main]), (time.time(), time.process_time())
            wall[phase] += now[0] - before[0]
            cpu[phase] += now[1] - before[1]
            before = now

    watcher = threading.Thread(target=watch, args=[threading.get_ident()])
    watcher.start()
    try:
        runpy.run_module("grpo", run_name="__main__")
    finally:
        ended.set()
        watcher.join()
        result.write_text(json.dumps({phase: (wall[phase], cpu[phase]) for phase in wall}))


def measure(source: Path, flags: list[str], folder: Path) -> Seconds:
    workload, result = WORKLOADS["short"], folder / "seconds.json"
    for name, rows in (("data", workload.rows(0)), ("eval_data", workload.rows(1, 2))):
        (folder / f"{name}.json").write_text(json.dumps(rows))
    settings = workload.settings() | {
        "model": MODEL,
        "device": "cpu",
        "reward": "workloads.py:text_hash",
        "steps": workload.steps,
        "data": folder / "data.json",
        "eval_data": folder / "eval_data.json",
        "out": folder / "run",
    }
    own = [f"--{k.replace('_', '-')}={v}" for k, v in settings.items() if v is not None]
    environment = os.environ | {"PYTHONPATH": str(source)}
    environment.pop("PYTHONDONTWRITEBYTECODE", None)
    launched = time.time()
    command = [sys.executable, __file__, "child", str(result), str(launched), "train", *own, *flags]
    child = subprocess.Popen(command, stdout=sys.stderr, cwd=HERE, env=environment)
    _, status, usage = os.wait4(child.pid, 0)
    whole = time.time() - launched, usage.ru_utime + usage.ru_stime
    if status:
        sys.exit(f"This failed: {' '.join(command)}")
    seconds: Seconds = json.loads(result.read_text())
    wall, cpu = map(sum, zip(*seconds.values(), strict=True))
    seconds["exit"] = whole[0] - wall, whole[1] - cpu
    steps = seconds.get("steps", (0, 0))
    return seconds | {"outside the steps": (whole[0] - steps[0], whole[1] - steps[1])}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    text = "a checkout to time; several take turns (default: PYTHONPATH's, or else this one)"
    parser.add_argument("--checkout", type=Path, action="append", help=text)
    parser.add_argument("--repeats", type=int, default=3, help="the table has their medians")
    options, flags = parser.parse_known_args()
    default = os.environ.get("PYTHONPATH", "").split(os.pathsep)[0] or HERE.parent / "src"
    sources = [each / "src" for each in options.checkout or ()] or [Path(default)]
    runs: dict[Path, list[Seconds]] = {source.absolute(): [] for source in sources}
    for source in runs:
        if not (source / "grpo").is_dir():  # the installed one would be timed in its place
            parser.error(f"{source} has no folder grpo")
        compileall.compile_dir(source, quiet=1)  # as pip does when it installs
    for source in [*runs] * options.repeats:
        with tempfile.TemporaryDirectory() as folder:
            runs[source].append(measure(source, flags, Path(folder)))

    print("| Wall (CPU) seconds |", " | ".join(str(source.parent) for source in runs), "|")
    print("|---" * (1 + len(runs)) + "|")
    for row in (*ROWS, "outside the steps", "steps"):
        columns = (zip(*(r.get(row, (0, 0)) for r in each), strict=True) for each in runs.values())
        cells = ("{:.2f} ({:.2f})".format(*map(statistics.median, pair)) for pair in columns)
        print(f"| {row} |", " | ".join(cells), "|")


if __name__ == "__main__":
    if sys.argv[1:2] == ["child"]:
        result, launched = Path(sys.argv[2]), float(sys.argv[3])
        del sys.argv[1:4]
        watched(result, launched)
    else:
        main()
