"""Hand-written run folders, and their report as a browser without script would read it."""

import json
import random
import re
from html.parser import HTMLParser
from itertools import groupby, product
from statistics import fmean

import tomli_w

from grpo.report.page import write_report

HOSTILE = '</bdi><script src="x">&amp;{{ 7*7 }}\x1b[2J\x00\r\u202e\ud800'
SPELLED_OUT = r'</bdi><script src="x">&amp;{{ 7*7 }}\x1b[2J\x00\r\u202e\ud800'
RESULT = {
    **{"before": 0.2, "after": 0.6, "interval": [0.25, 0.55], "rows": 100, "verdict": "better"},
    **{"rows_scored_once": 0, "truncated_before": 0.5, "truncated_after": 0.1},
    "change_from_cut_offs": 0.3,
    "same_ending": {
        **{"rows": 60, "before": 0.3, "after": 0.45},
        **{"interval": [-0.05, 0.35], "verdict": "no clear change"},
    },
}


class Page(HTMLParser):
    """Each section's text, and every tag with its attributes."""

    def __init__(self, *runs):
        super().__init__()
        out = runs[0].parent / "page.html"
        write_report(runs, out)
        self.html, self.tags, self._texts = out.read_bytes().decode(), [], {}
        self._section = "top"
        self.feed(self.html)

    def handle_starttag(self, tag, attrs):
        self.tags.append((tag, dict(attrs)))
        if tag == "section":
            self._section = dict(attrs)["id"]
        if tag == "script":  # only the packed samples follow it
            self._section = "script"
        if tag in ("td", "dd", "span", "tr", "li"):
            self.handle_data(" ")

    def handle_data(self, data):
        self._texts.setdefault(self._section, []).append(data)

    def __getitem__(self, section):
        return " ".join("".join(self._texts.get(section, [])).split())

    @property
    def charts(self):
        """Title -> the corners of each run's line, as shares of the box from its lower left."""
        charts = {}
        for tag, attrs in self.tags:
            if tag == "svg" and attrs.get("aria-label", "").endswith(", by step"):
                traces = charts.setdefault(attrs["aria-label"].removesuffix(", by step"), [])
            if tag == "path" and attrs["class"] == "line" and attrs["d"] != "M1,6h22":
                corners = re.findall(r"([^M ,]+),([^M ,]+)", attrs["d"])
                traces.append([(float(x) / 100, 1 - float(y) / 100) for x, y in corners])
        return charts


def write_lines(path, records):
    with path.open("w") as file:
        file.writelines(json.dumps(record) + "\n" for record in records)


def read_lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def sample(reward=0.0, prompt="p", completion="c", truncated=False, group=0, **labels):
    scores = {"reward": reward, "reward/r": reward, "truncated": truncated}
    return {**labels, "group": group, "prompt": prompt, "completion": completion, **scores}


def held_out(pairs, prompt="held {}"):
    return [
        sample(pair[side], prompt.format(i), f"{when} {i}.", group=i, when=when)
        for side, when in enumerate(("before", "after"))
        for i, pair in enumerate(pairs)
    ]


def make_run(folder, result=RESULT, config=None, **logs):
    """A finished run of 5 steps in format 2. `logs` replace its JSONL files."""
    folder.mkdir(parents=True)
    (folder / "run.json").write_text('{"format_version": 2, "grpo": "0.2.0"}')
    defaults = {
        "model": "m",
        "steps": 5,
        "reward": ["r"],
        "out": str(folder),
        "objective": {"a": 1},
    }
    (folder / "config.toml").write_text(tomli_w.dumps(defaults | (config or {})))
    files = {
        "metrics": [
            {"step": s, "reward": s / 5, "reward/r": s / 5, "tied_fraction": 0.25, "entropy": 2.0}
            for s in range(1, 6)
        ],
        "samples": [
            sample(r, f"asked at {s}", f"said {r}", step=s, advantage=r - 0.5)
            for s in range(1, 6)
            for r in (0, 1)
        ],
        "eval_samples": held_out([(0, 1), (1, 1)]),
        "eval_steps": [
            {"step": 0, "reward": 0.2, "interval": None, "verdict": None},
            {"step": 3, "reward": 0.5, "change": 0.3, "interval": [0.1, 0.5], "verdict": "better"},
        ],
    }
    for name, records in (files | logs).items():
        write_lines(folder / f"{name}.jsonl", records)
    if result:
        write_lines(folder / "eval.json", [result])
    return folder


def training(answer, steps=30, groups=4, size=6, seed=0):
    """Logs for `make_run`. `answer(rng, step)` gives a completion, a reward and any labels."""
    rng, samples = random.Random(seed), []
    for step, group, _ in product(range(1, steps + 1), range(groups), range(size)):
        text, reward, *labels = answer(rng, step)
        line = sample(
            reward, f"Question {step}.{group}", text, False, group, step=step, advantage=0
        )
        samples.append(line | dict(*labels))
    rewards = [
        fmean(s["reward"] for s in each) for _, each in groupby(samples, lambda s: s["step"])
    ]
    metrics = [{"step": step, "reward": reward} for step, reward in enumerate(rewards, 1)]
    return {"samples": samples, "metrics": metrics}


def fork(run, step, parent="runs/parent", **changed):
    header = json.loads((run / "run.json").read_text())
    header.setdefault("forks", []).append({"parent": parent, "step": step, "changed": changed})
    (run / "run.json").write_text(json.dumps(header))
    return run
