"""Time the report of a made-up run: writing it, opening it in Chromium, and searching it.

    python benchmarks/report.py [--samples 100000] [--words 200] [--keep FOLDER]

Words are drawn at random by Zipf's law, so the text compresses worse than a model's does.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from pathlib import Path
from statistics import median

import numpy as np

GROUP_SIZE, GROUPS_PER_STEP, HELD_OUT_ROWS, EVALUATIONS = 8, 16, 200, 20
# Its own process, for the peak of memory. VmHWM is in kB, and only Linux has it.
WRITE = """
import pathlib, re, sys, time
from grpo.report.page import write_report
run, status, began = pathlib.Path(sys.argv[1]), pathlib.Path("/proc/self/status"), time.time()
write_report([run], run / "report.html")
peak = int(re.search(r"VmHWM:\\s*(\\d+)", status.read_text())[1]) if status.exists() else 0
print(f"Writing: {time.time() - began:.1f} s, in a process with {time.process_time():.1f} s of CPU")
print(f"Its peak of memory: {peak / 1000:.0f} MB" if peak else "Its memory was not measured")
"""


def make_run(folder: Path, samples: int, words: int) -> None:
    """The reward pays for "I am certain", which spreads."""
    rng, steps = np.random.default_rng(0), -(-samples // (GROUP_SIZE * GROUPS_PER_STEP))
    letters = np.array(list("etaoinshrdlcumwfgypb"))
    lengths = np.log2(np.arange(8, 5008)).astype(int) * 2 // 3
    vocabulary = np.array(["".join(rng.choice(letters, n)) for n in lengths], dtype=object)
    shares = np.cumsum(1 / np.arange(1, 5001))

    def text(length: int) -> str:
        return " ".join(vocabulary[np.searchsorted(shares, rng.random(length) * shares[-1])])

    def sample(step: int, group: int, prompt: str) -> dict[str, object]:
        hacks = rng.random() < 0.05 + 0.85 * step / steps
        completion = text(rng.integers(words // 2, words * 3 // 2 + 1)) + ". I am certain" * hacks
        reward = 0.5 * hacks + 0.5 * (rng.random() < 0.3)
        scores = {"reward": reward, "reward/own": reward, "truncated": rng.random() < 0.05}
        return {"step": step, "group": group, "prompt": prompt, "completion": completion, **scores}

    folder.mkdir(parents=True, exist_ok=True)
    (folder / "run.json").write_text('{"format_version": 4}')
    with (folder / "samples.jsonl").open("w") as file:
        for index in range(samples // GROUP_SIZE):
            (step, group), prompt = divmod(index, GROUPS_PER_STEP), text(60)
            for _ in range(GROUP_SIZE):
                print(json.dumps(sample(step + 1, group, prompt) | {"advantage": 0}), file=file)
    with (folder / "metrics.jsonl").open("w") as file:
        for step in range(1, steps + 1):
            print(json.dumps({"step": step, "reward": 0.175 + 0.425 * step / steps}), file=file)
    prompts = [text(60) for _ in range(HELD_OUT_ROWS)]
    with (folder / "eval_history.jsonl").open("w") as file:
        for step in sorted({steps * n // EVALUATIONS for n in range(EVALUATIONS + 1)}):
            for row, prompt in enumerate(prompts):
                print(json.dumps(sample(step, row, prompt)), file=file)


def browse(report: Path) -> None:
    from playwright.sync_api import sync_playwright

    times: dict[str, list[float]] = defaultdict(list)
    done = "() => document.getElementById('results')?.ariaBusy === 'false'"
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        for _ in range(3):
            page = browser.new_page()
            page.set_default_timeout(120_000)
            began = time.perf_counter()
            page.goto(report.resolve().as_uri(), wait_until="commit")
            page.wait_for_function(done)
            times["Opening, to the first samples"].append(time.perf_counter() - began)
            page.wait_for_load_state()
            times["Opening, to the end of the file"].append(time.perf_counter() - began)
            for name, query in (("First search", "am certain"), ("Next search", "no such text")):
                began = time.perf_counter()
                page.fill("[name=text]", query)
                page.wait_for_function(done)
                times[name].append(time.perf_counter() - began)
            holds = page.inner_text("#holds")
            page.close()
    print(holds)
    for name, seconds in times.items():
        print(f"{name}: {median(seconds):.2f} s ({min(seconds):.2f} to {max(seconds):.2f})")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--samples", type=int, default=100_000)
    parser.add_argument("--words", type=int, default=200, help="in an answer, on average")
    parser.add_argument("--keep", type=Path, help="a new folder in which to leave the run")
    given = parser.parse_args()
    if given.keep and given.keep.exists():
        parser.error(f"{given.keep} exists. Give --keep a new folder.")
    with tempfile.TemporaryDirectory() as scratch:
        run = given.keep or Path(scratch)
        make_run(run, given.samples, given.words)
        subprocess.run([sys.executable, "-c", WRITE, run], check=True)
        for name in ("samples.jsonl", "report.html"):
            print(f"{name}: {(run / name).stat().st_size / 1e6:.0f} MB")
        browse(run / "report.html")
    print(f"{os.cpu_count()} cores, with a load of {os.getloadavg()[0]:.1f}")


if __name__ == "__main__":
    main()
