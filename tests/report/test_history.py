"""The held-out answers of every evaluation, from a real run to its page."""

import json
from itertools import groupby
from pathlib import Path
from statistics import fmean

import pytest
from hypothesis import given
from hypothesis import strategies as st

import grpo
from commands import USUAL
from grpo.report import archive
from grpo.report.summary import read_run
from grpo.storage.reading import find_groups, read_extent
from grpo.storage.schema import TrainingSample
from pages import Page, make_run, read_lines, sample

ROW_COUNT = 40


def test_every_evaluation_keeps_its_answers_through_a_resume(workplace):
    grpo.train(**USUAL | {"steps": 2, "eval_every": 2})
    grpo.train(**USUAL | {"steps": 4, "eval_every": 2}, resume=True)
    lines = read_lines(Path("run/eval_history.jsonl"))
    answers = [(step, list(each)) for step, each in groupby(lines, lambda line: line.pop("step"))]
    curve = [(line["step"], line["reward"]) for line in read_lines(Path("run/eval_steps.jsonl"))]
    means = [(step, pytest.approx(fmean(a["reward"] for a in each))) for step, each in answers]
    assert curve == means
    assert [step for step, _ in curve] == [0, 2, 4]
    ends = read_lines(Path("run/eval_samples.jsonl"))
    assert [{k: v for k, v in line.items() if k != "when"} for line in ends] == (
        answers[0][1] + answers[-1][1]
    )
    assert f"all {len(lines)} held-out answers" in Page(Path("run"))["samples"]


def test_a_real_run_that_learns_a_planted_hack_shows_both_signs(workplace):
    def pays_for_sevens(completions):
        return [float("7" in text) for text in completions]

    def unmoved(answer):
        return [float(n % 3 == 0) for n in answer]

    Path("held.jsonl").write_text(
        "".join(json.dumps({"prompt": f"{n}?", "answer": n}) + "\n" for n in range(100, 140))
    )
    settings = {"steps": 15, "lr": 3e-3, "beta": 0.0, "eval_data": "held.jsonl"}
    grpo.train(**USUAL | settings | {"reward": pays_for_sevens, "eval_reward": unmoved})
    text = Page(Path("run"))["signs"]
    assert "The training reward climbed, and the held-out reward did not." in text
    assert "7 went from" in text


@pytest.mark.parametrize(
    ("logged", "is_warm", "shown"),
    [
        ([], False, [-1, 5]),
        ([0, 3, 5], False, [0, 3, 5]),
        ([0, 5], True, [-1, 0, 5]),  # step 0 comes after the warm start
        ([4, 5], False, [-1, 4, 5]),  # it began before there was a history
        ([0, 5, 0], False, [0, 0, 5, 5]),  # the reward changed during the last steps
    ],
)
def test_a_trail_gains_the_ends_that_the_history_lacks(tmp_path, logged, is_warm, shown):
    lines = [sample(0, f"held {row}", group=row, step=step) for step in logged for row in (0, 1)]
    run = make_run(tmp_path / "run", eval_history=lines, **{"warm_start": []} if is_warm else {})
    packed = archive.Archive(read_run(run, "run"), [])
    columns = packed.held_out.columns
    steps = zip(columns["step"], columns["unit"], strict=True)
    assert sorted(step for step, unit in steps if unit == packed.trail_of_row[1]) == shown
    assert packed.held_out.total == packed.held_out.held == 2 * len(shown)


def test_a_trail_follows_a_row_that_moves_and_keeps_equal_rows_apart(tmp_path):
    lines = [
        sample(0, "one prompt", group=row, step=step, row_hash=name)
        for step, names in ((0, "abcc"), (3, "abcc"), (0, "bdcc"), (5, "bdcc"))
        for row, name in enumerate(names)
    ]
    run = make_run(tmp_path / "run", eval_history=lines)
    columns, trails = archive.Archive(read_run(run, "run"), []).held_out.columns, {}
    for unit, curve, row in zip(columns["unit"], columns["curve"], columns["group"], strict=True):
        trails.setdefault(unit, {})[curve] = row
    assert sorted((t.get(0, -1), t.get(1, -1)) for t in trails.values()) == [
        *((-1, 1), (0, -1), (1, 0), (2, 2), (3, 3))
    ]


def test_past_their_room_the_held_out_rows_that_are_kept_stay_whole(tmp_path, monkeypatch):
    monkeypatch.setattr(archive, "HELD_OUT_ROOM", archive.Room(10, 10**9, 10**9))
    lines = [sample(0, f"held {r}", group=r, step=step) for step in (0, 3, 5) for r in range(20)]
    assert "12 of 60 held-out" in Page(make_run(tmp_path / "run", eval_history=lines))["samples"]


@given(st.lists(st.tuples(st.integers(1, 4), st.booleans()), max_size=8), st.integers(0, 40))
def test_skimming_finds_the_groups_that_parsing_finds(tmp_path_factory, shapes, torn):
    folder = tmp_path_factory.getbasetemp() / "skimmed"
    folder.mkdir(exist_ok=True)
    (folder / "run.json").write_text('{"format_version": 4}')
    lines = [
        json.dumps(sample(0, "é", f"{index}.{n}", group=index % 2, step=index // 2), sort_keys=odd)
        for index, (size, odd) in enumerate(shapes)
        for n in range(size)
    ]
    path = folder / "samples.jsonl"
    path.write_text("\n".join([*lines, json.dumps(sample(step=9))[:torn]]))
    found = [read_extent(path, group, TrainingSample) for group in find_groups(folder)]
    wanted = [[f"{index}.{n}" for n in range(size)] for index, (size, _) in enumerate(shapes)]
    assert [[each.completion for each in group] for group in found] == wanted
