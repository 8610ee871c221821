"""Check and time grpo on a GPU, with no network, and write a short report. See docs/gpu.md.

The checks are in gpu_checks.py. They run in a worker process, which is replaced after any failure,
since a CUDA error spoils its process. This process never imports torch.
"""

import argparse
import faulthandler
import multiprocessing
import os
import pkgutil
import platform
import re
import sys
import tempfile
import time
import traceback
from collections import Counter, defaultdict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from importlib.metadata import PackageNotFoundError, version
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

import psutil

GOAL = 3  # TRL's time for a step, over ours
LEAST_SECONDS = 5  # for which a check is worth starting
PACKAGES = "grpo", "torch", "triton", "transformers", "peft", "bitsandbytes", "trl"
PASSED, FELL_BACK, SKIPPED, FAILED = "passed", "fell back", "skipped", "FAILED"


@dataclass(frozen=True)
class Check:
    name: str
    function: str  # MODULE:NAME of a function (device, **options) -> Result
    options: dict[str, Any] = field(default_factory=dict)
    timeout: float = 90  # seconds, after which it counts as hung
    package: str | None = None  # an optional one that it needs
    alone: bool = False  # in a new process, so that its peak memory is its own
    is_ours: bool = True  # TRL's errors fail nothing


class Figure(NamedTuple):
    name: str
    value: float
    limit: float

    @property
    def passes(self) -> bool:
        return self.value <= self.limit  # never for a NaN

    def __str__(self) -> str:
        text = f"{self.name} {self.value:.2g} ({self.limit:.2g})"
        return text if self.passes else f"**{text}**"


@dataclass
class Result:
    figures: list[Figure] = field(default_factory=list)
    text: str = ""
    fallbacks: list[str] = field(default_factory=list)
    step_seconds: float | None = None
    skip: str = ""  # these two are reasons
    error: str = ""

    @property
    def status(self) -> str:
        if self.error or not all(figure.passes for figure in self.figures):
            return FAILED
        return SKIPPED if self.skip else FELL_BACK if self.fallbacks else PASSED


def all_checks(device: str) -> list[Check]:
    """The most important first, since the last may find no time left."""

    def agreement(name: str, **options: Any) -> Check:
        package = "bitsandbytes" if options.get("base") == "nf4" else None
        timeout = 150 if options.get("flex") else 90  # it compiles
        return Check(name, "gpu_checks:agreement", options, timeout, package)

    def speed(name: str, model: str, gigabytes: int, **options: Any) -> list[Check]:
        on_gpu = device == "cuda"
        options |= {"model": model if on_gpu else "random-tiny"}
        ours, theirs = options | {"gigabytes": gigabytes}, options | {"gigabytes": 2 * gigabytes}
        name = name if on_gpu else f"tiny for {name}"
        return [
            Check(name, "gpu_checks:our_speed", ours, 180, alone=on_gpu),
            Check(f"{name}, TRL", "gpu_checks:trl_speed", theirs, 120, "trl", on_gpu, False),
        ]

    bf16, both = {"precision": "bfloat16"}, {"graphs": True, "flex": True}
    lora = bf16 | both | {"lora_rank": 8}
    return [
        agreement("float32"),
        agreement("float32, graphs", graphs=True),
        agreement("bf16, SDPA", **bf16),
        agreement("bf16, graphs, flex", **bf16, **both),
        agreement("LoRA, graphs, flex", **lora, base="bfloat16"),
        agreement("nf4, graphs, flex", **lora, base="nf4"),
        agreement("long, SDPA", **bf16, long=True),
        agreement("long, graphs, flex", **bf16, **both, long=True),
        agreement("window, float32", family="window"),
        agreement("window, graphs, flex", **bf16, **both, family="window"),
        agreement("hybrid, float32", family="hybrid"),
        agreement("hybrid, bf16, graphs", **bf16, graphs=True, family="hybrid"),
        Check("learning", "gpu_checks:learning", timeout=150),
        Check("resume", "gpu_checks:resume"),
        *speed("0.5B", "random-0.5b", 15),
        *speed("8B with LoRA", "random-8b", 30, lora_rank=16),
    ]


class Worker:
    def __init__(self, device: str, log: Path, scratch: str) -> None:
        self._log, context = log, multiprocessing.get_context("spawn")
        self._pipe, theirs = context.Pipe()
        self._process = context.Process(target=serve, args=(theirs, device, log, scratch))
        self._process.start()
        theirs.close()

    def run(self, check: Check, seconds: float) -> Result | None:
        """None if it takes longer."""
        try:
            self._pipe.send((check, seconds))
            return Result(**self._pipe.recv()) if self._pipe.poll(seconds) else None
        except (EOFError, OSError):
            self._process.join(2)
            return Result(error=f"crashed with exit code {self._process.exitcode}{self.position()}")

    def position(self) -> str:
        """Where the last check stopped, if faulthandler wrote that to the log."""
        own = self._log.read_text(errors="replace").rpartition("\n=== ")[2]
        # The main thread comes last, with its innermost frame first.
        _, has_stack, stack = own.rpartition("(most recent call first):")
        found = has_stack and re.search(r'File "(.+)", line (\d+)', stack)
        return f" at {Path(found[1]).name}:{found[2]}" if found else ""

    def stop(self) -> None:
        """With its children, such as torch's compilers."""
        children = []
        if self._process.is_alive():
            children = psutil.Process(self._process.pid).children(recursive=True)
        self._pipe.close()  # on which an idle worker ends by itself
        self._process.join(3)
        for process in (self._process, *children):
            with suppress(psutil.NoSuchProcess):
                process.kill()
        self._process.join(5)  # a process may be stuck in the driver


def serve(pipe: Any, device: str, log: Path, scratch: str) -> None:
    """The worker's side."""
    file = os.open(log, os.O_WRONLY | os.O_APPEND)
    for stream in (1, 2):
        os.dup2(file, stream)
    faulthandler.enable()
    os.environ |= {"HF_HUB_OFFLINE": "1", "HF_HOME": scratch}
    # Given several cards, TRL would use them all.
    os.environ["CUDA_VISIBLE_DEVICES"] = os.getenv("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
    if device == "cpu":  # on tiny models, threads would only wait for each other
        os.environ["OMP_NUM_THREADS"] = "1"
    tempfile.tempdir = scratch  # a killed worker would leave its models behind
    while True:
        try:
            check, seconds = pipe.recv()
        except EOFError:
            return
        print(f"\n=== {check.name}", flush=True)
        faulthandler.dump_traceback_later(0.9 * seconds)
        try:
            result = pkgutil.resolve_name(check.function)(device, **check.options)
        except Exception as error:
            traceback.print_exc()
            frames = traceback.extract_tb(error.__traceback__)
            ours = [frame for frame in frames if Path(frame.filename).match("grpo/*/*.py")]
            frame, message = (ours or frames)[-1], str(error).strip().partition("\n")[0]
            where = f"{Path(frame.filename).name}:{frame.lineno}"
            result = Result(error=f"{type(error).__name__} at {where}: {message:.300}")
        faulthandler.cancel_dump_traceback_later()
        pipe.send(vars(result))


class Session:
    """Runs checks until a deadline, and keeps a worker for as long as it is sound."""

    def __init__(self, device: str, seconds: float, log: Path, scratch: str) -> None:
        self._deadline, self._worker = time.monotonic() + seconds, None
        self._new_worker = lambda: Worker(device, log, scratch)

    def run(self, check: Check) -> Result:
        if check.package and not find_spec(check.package):
            return Result(skip=f"{check.package} is not installed")
        if check.alone:
            self.close()
        if (left := self._deadline - time.monotonic()) < LEAST_SECONDS:
            return Result(skip="no time was left")
        worker = self._worker = self._worker or self._new_worker()
        result = worker.run(check, min(check.timeout, left))
        if result is None or result.error:  # a wrong figure leaves the process sound
            self.close()
        if result is None and left < check.timeout:
            return Result(skip=f"the time ran out after {left:.0f} s{worker.position()}")
        result = result or Result(error=f"hung for {check.timeout:.0f} s{worker.position()}")
        return Result(skip=result.error) if result.error and not check.is_ours else result

    def close(self) -> None:
        if self._worker:
            self._worker.stop()
        self._worker = None


def report(machine: str, results: dict[str, Result], seconds: float) -> str:
    counts = Counter(result.status for result in results.values())
    summary = ", ".join(f"{count} {status}" for status, count in counts.items())
    lines = [machine, "", _versions(), "", f"**{summary}** in {seconds:.0f} s", ""]
    lines += ["| Check | Result | Figures (and their limits) |", "|---|---|---|"]
    fallbacks, ratios = defaultdict(list), []
    for name, result in results.items():
        lines.append(f"| {name} | {result.status} | {_details(result)} |")
        for note in result.fallbacks:
            fallbacks[note].append(name)
        if result.step_seconds and not name.endswith(", TRL"):
            ratios.append(f"- {name}: {_ratio(result, results.get(f'{name}, TRL'))}")
    notes = [f"- {note} (in: {'; '.join(names)})" for note, names in fallbacks.items()]
    for title, items in {"Fallbacks:": notes, f"The goal is {GOAL}x TRL's speed:": ratios}.items():
        lines += ["", title, *items] if items else []
    return "\n".join(lines) + "\n"


def _details(result: Result) -> str:
    parts = filter(None, [result.error, result.skip, result.text, *map(str, result.figures)])
    return ", ".join(parts).replace("|", "/")


def _ratio(ours: Result, theirs: Result | None) -> str:
    if not (ours.step_seconds and theirs and theirs.step_seconds):
        return "no ratio, since TRL was not timed"
    ratio = theirs.step_seconds / ours.step_seconds
    return f"{ratio:.2f}x, which {'meets' if ratio >= GOAL else 'misses'} it"


def _versions() -> str:
    found = [f"Python {platform.python_version()} on {platform.system()}"]
    for name in PACKAGES:
        with suppress(PackageNotFoundError):
            found.append(f"{name} {version(name)}")
    return ", ".join(found)


def run(checks: Sequence[Check], device: str, seconds: float, out: Path) -> int:
    """The first check describes the machine, and nothing runs without it. Gives the exit code."""
    out.mkdir(parents=True, exist_ok=True)
    log, began, results = out / "log.txt", time.monotonic(), dict[str, Result]()
    log.write_text("")
    (out / "report.md").unlink(missing_ok=True)
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        session = Session(device, seconds, log, scratch)
        try:
            if (machine := session.run(checks[0])).status != PASSED:
                print(f"Nothing was checked: {_details(machine)}", file=sys.stderr)
                return 2
            for check in checks[1:]:
                result = results[check.name] = session.run(check)
                elapsed = time.monotonic() - began
                print(f"{elapsed:4.0f} s  {check.name}: {result.status}", file=sys.stderr)
                text = report(machine.text, results, elapsed)
                (out / "report.md").write_text(text, encoding="utf-8")  # in case we are killed
        finally:
            session.close()
    print(text)
    print(f"This report and the full log are in {out}", file=sys.stderr)
    return int(any(result.status == FAILED for result in results.values()))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    add = parser.add_argument
    add("--device", default="cuda", choices=("cuda", "cpu"), help="cpu runs it small")
    add("--seconds", type=float, default=465, help="the time limit; default: %(default)s")
    add("--only", action="append", metavar="TEXT", help="the checks with this in their names")
    add("--out", type=Path, default=Path("build/gpu"), help="a folder; default: %(default)s")
    options = parser.parse_args()
    checks = all_checks(options.device)
    chosen = [each for each in checks if any(text in each.name for text in options.only or [""])]
    if not chosen:
        parser.error(f"--only matches none of: {'; '.join(each.name for each in checks)}")
    machine = Check("machine", "gpu_checks:machine", timeout=180)
    return run([machine, *chosen], options.device, options.seconds, options.out)


if __name__ == "__main__":
    sys.exit(main())
