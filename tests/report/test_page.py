"""The page, read as a browser would read it."""

import json
import os
import re
import shutil
import subprocess
import sys
import tomllib
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from grpo.errors import UserError
from grpo.report import signs
from grpo.report.page import write_report
from grpo.storage import parsing
from pages import (
    HOSTILE,
    RESULT,
    SPELLED_OUT,
    Page,
    fork,
    held_out,
    make_run,
    read_lines,
    sample,
    write_lines,
)

FORMAT_1 = Path(__file__).parents[1] / "stored" / "format1"


@pytest.fixture
def run(tmp_path):
    return make_run(tmp_path / "run")


@pytest.fixture
def stored(tmp_path):
    return shutil.copytree(FORMAT_1, tmp_path / "stored")


def test_a_stored_format_1_run_opens_whole(stored):
    page = Page(stored)
    assert page["verdict"].startswith(
        "Better Mean reward on 12 held-out rows went from 0.000 to 1.5"
    )
    assert "interval of +0.823 to +1.500" in page["verdict"]
    assert "or the reverse, account for 0.000 of the change, or 0%" in page["verdict"]
    assert "12 improved 0 worse 0 same" in page["pairs"]
    assert list(page.charts) == [
        *("Held-out reward", "Held-out change", "Training reward", "Reward: digits"),
        *("Reward: stops", "Zero-variance groups", "Truncated answers", "Answer length", "KL"),
        *("Clipped tokens", "Gradient norm", "Unscored answers", "Logged: most_digits"),
    ]
    assert np.allclose(page.charts["Held-out reward"], [[(0, 0), (1, 1)]])
    rewards = np.array([line["reward"] for line in read_lines(stored / "metrics.jsonl")])
    heights = np.array(page.charts["Training reward"][0])[:, 1]
    assert heights / heights[-1] == pytest.approx(rewards / rewards[-1], abs=1e-3)
    assert "method grpo" in page["settings"]
    assert all(
        key in page["settings"] for key in tomllib.loads((stored / "config.toml").read_text())
    )


def test_format_1_advantages_leave_unscored_answers_out_of_the_baseline(stored):
    groups, unscored = Page(stored)["groups"], 0
    samples = read_lines(stored / "samples.jsonl")
    for step, index in [(step, index) for step in (1, 3, 6) for index in (0, 1)]:
        rewards = [s["reward"] for s in samples if (s["step"], s["group"]) == (step, index)]
        scored = np.array([reward for reward in rewards if reward is not None])
        unscored += len(rewards) - len(scored)
        best = scored.max()
        assert f"{best:.3f} {(best - scored.mean()) / scored.std():+.3f}" in groups
    assert unscored
    assert "none 0.000" in groups


def test_format_1_finds_its_change_from_truncation_in_its_held_out_answers(stored):
    # A prompt counts once: "a" gains (1 + 0) / 2 by finishing, "b" nothing, and "c" is unscored.
    rows = [("a", 1, False), ("a", 4, True), ("b", 2, True), ("c", None, False)]
    before = [sample(0, row[0], "c", True, i, when="before") for i, row in enumerate(rows)]
    after = [sample(r, p, "c", cut, i, when="after") for i, (p, r, cut) in enumerate(rows)]
    write_lines(stored / "eval_samples.jsonl", before + after)
    assert "account for +0.250 of the change" in Page(stored)["verdict"]


def test_the_verdict_separates_the_gain_from_less_truncation(run):
    verdict = Page(run)["verdict"]
    assert "The change is +0.400, with a 95% interval of +0.250 to +0.550" in verdict
    assert "Truncated answers went from 50% to 10%" in verdict
    assert "account for +0.300 of the change, or 75%" in verdict
    assert re.search(r"60 rows .* from 0.300 to 0.450 \(.*\): no clear change", verdict)


@pytest.mark.parametrize(
    ("changes", "said", "unsaid"),
    [
        ({"verdict": "worse", "after": 0.1, "interval": [-0.2, -0.01]}, "below 0", "change, or"),
        ({"verdict": "no clear change", "interval": [-0.1, 0.6]}, "includes 0", "above 0"),
        ({"verdict": "no clear change", "rows_scored_once": 30}, "scored only once", "includes 0"),
        ({"after": 0.2}, "account for +0.300 of the change.", "change, or"),
        ({"truncated_before": 0, "truncated_after": 0}, "explains none", "account for"),
        ({"same_ending": None}, "or 75%", "ended the same way"),
        ({"same_ending": None, "after": 0.5}, "100%. So nothing shows", "ended the same way"),
        ({"truncated_after": 0.5}, "stayed at 50%", "50% to 50%"),
        ({"truncated_after": 0.001}, "to under 1%", "to 0%"),
    ],
)
def test_the_verdict_claims_only_what_holds(tmp_path, changes, said, unsaid):
    verdict = Page(make_run(tmp_path / "run", RESULT | changes))["verdict"]
    assert said in verdict
    assert unsaid not in verdict


def test_the_pairs_show_every_outcome_in_about_its_share(tmp_path):
    pairs = [(0, 1)] * 40 + [(0.1 + 0.2, 0.3)] * 158 + [(1, 0), (None, 1)]
    text = Page(make_run(tmp_path / "run", eval_samples=held_out(pairs)))["pairs"]
    assert "40 improved 1 worse 158 same 1 unscored" in text
    shown = re.findall(r"held (\d+) (\w+) .*? before (\d+)\. .*? after (\d+)\.", text)
    assert [row[1] for row in shown] == ["improved"] * 2 + ["worse"] + ["same"] * 8 + ["unscored"]
    assert all(prompt == before == after for prompt, _, before, after in shown)


def test_groups_come_from_the_first_middle_and_last_step_with_their_logged_advantages(run):
    groups = Page(run)["groups"]
    assert re.findall(r"asked at (\d)", groups) == ["1", "3", "5"]
    assert "said 1 1.000 +0.500 said 0 0.000 \N{MINUS SIGN}0.500" in groups


def test_groups_prefer_signal_and_keep_their_best_and_worst(tmp_path):
    equal = [sample(prompt=f"tie {g}", group=g, step=1, advantage=None) for g in (0, 0, 1, 1)]
    big = [sample(r, "big", f"<{r}>", group=2, step=1, advantage=0.0) for r in range(100)]
    groups = Page(make_run(tmp_path / "run", samples=equal + big))["groups"]
    assert "2 of 3 groups had zero variance" in groups
    assert re.search(r"big .*<99>.*<0>.*Showing 8 of 100 .* tie 0 .*2 times 0.000 dropped", groups)


def test_repeated_warnings_do_not_crowd_out_a_rare_one(tmp_path):
    warnings = [{"step": s, "message": f"KL is {s / 7:.2f}."} for s in range(2, 1002)]
    page = Page(make_run(tmp_path / "run", warnings=[*warnings, {"step": 1002, "message": "Rare"}]))
    assert page["warnings"] == "Warnings Step 2, and 999 more like it: KL is 0.29. Step 1,002: Rare"


def test_curves_start_at_zero_and_shares_reach_to_one(run):
    charts = Page(run).charts
    assert np.allclose(charts["Training reward"], [[(s / 5, s / 5) for s in range(1, 6)]])
    assert {height for _, height in charts["Zero-variance groups"][0]} == {0.25}
    assert np.allclose(charts["Held-out reward"], [[(0, 0.4), (0.6, 1)]])
    assert np.allclose(charts["Held-out change"], [[(0, 0), (0.6, 0.6)]])


def test_the_held_out_change_is_the_paired_one_and_ends_its_axis(tmp_path):
    # Rows that lose their score move the mean, but take no part in the paired change.
    steps = [
        {"step": 0, "reward": 0.2, "interval": None, "verdict": None},
        {"step": 11, "reward": 0.9, "change": 0.25, "interval": [0.1, 0.5], "verdict": "better"},
    ]
    charts = Page(make_run(tmp_path / "run", eval_steps=steps)).charts
    assert np.allclose(charts["Held-out change"], [[(0, 0), (1, 0.5)]])


@pytest.mark.parametrize("several", [False, True])
def test_text_stays_text_wherever_it_appears(tmp_path, several):
    def page(text, name):
        named = {f"reward/{text}": 1.0, f"logged/{text}": 1.0}
        chat = [{"role": text, "content": text}]
        folder = make_run(
            tmp_path / name,
            config={"model": text.replace("\ud800", ""), name: [name]},
            metrics=[{"step": 1, "reward/r": 1.0, **named}],
            samples=[sample(1, chat, text, step=1, advantage=0) | named],
            eval_samples=[sample(1, text, text, when=when) for when in ("before", "after")],
            warnings=[{"step": 1, "message": text}],
        )
        return Page(folder, *[make_run(tmp_path / f"{name}2")] * several)

    plain, hostile = page("text", "name"), page(HOSTILE, "<i a='\u202e\">")
    assert [(tag, *attrs) for tag, attrs in hostile.tags] == [(t, *a) for t, a in plain.tags]
    assert hostile.html.replace("\n", "").isprintable()
    for section in ["curves", "warnings"] + ["pairs", "groups"] * (not several):
        assert SPELLED_OUT in hostile[section]


def test_the_page_needs_no_other_file_and_runs_one_script_at_most(run, tmp_path):
    for page, scripts in ((Page(run), 1), (Page(run, make_run(tmp_path / "other")), 0)):
        assert not {"link", "img", "iframe"} & {tag for tag, _ in page.tags}
        assert not re.search(r"href=|src=|url\(|@import", page.html)
        assert page.tags.count(("script", {})) == page.html.count("script-src 'sha256-") == scripts


@pytest.mark.parametrize("several", [False, True])
def test_a_fork_is_marked_on_the_curves_and_said_in_words(run, tmp_path, several):
    fork(fork(run, 2, HOSTILE, lr=(None, 0.1), reward=(["r"], ["s"])), 4)
    page = Page(*[make_run(tmp_path / "other")] * several, run)
    assert (
        f"Forked from {SPELLED_OUT} at step 2, with lr changed from not set to 0.1, reward changed "
        'from ["r"] to ["s"].'
    ) in page["forks"]
    assert "Forked from runs/parent at step 4, with no setting changed." in page["forks"]
    assert "other" not in page["forks"]
    marks = [a["x1"] for _, a in page.tags if a.get("class") == f"fork colour{several:d}"]
    assert marks == ["40.0%", "80.0%"] * len(page.charts)


def test_a_huge_answer_keeps_both_ends(tmp_path):
    huge = sample(completion="first" + "x" * 2_000_000 + "last", step=1, advantage=0)
    page = Page(make_run(tmp_path / "run", samples=[huge]))
    assert re.search(r"firstx+ \[1,999,009 characters left out\] x+last", page["groups"])
    assert len(page.html) < 100_000


def test_a_long_run_takes_little_memory_and_keeps_its_spike(tmp_path, monkeypatch):
    monkeypatch.setattr(signs, "MAX_BYTES", 500_000)
    steps = range(1, 2_001)
    metrics = [{"step": s, "kl": 50.0 if s == 777 else 0.1, f"logged/{s}": 1} for s in steps]
    samples = (sample(0, f"asked at {s}", "x" * 10_000, step=s, advantage=0) for s in steps)
    run = make_run(tmp_path / "run", metrics=metrics, samples=samples)
    tracemalloc.start()
    write_report([run], tmp_path / "a.html")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < (run / "samples.jsonl").stat().st_size / 4
    page = Page(run)
    assert len(page.html) < 400_000
    assert re.findall(r"asked at (\d+)", page["groups"]) == ["1", "1000", "2000"]
    assert re.search(r"KL Distance.*? 0 10 20 30 40 50 ", page["curves"])
    assert "Only the first 24 named curves" in page["curves"]


def test_an_unfinished_run_has_no_verdict(tmp_path):
    page = Page(make_run(tmp_path / "run", result=None, config={"steps": 9}))
    assert page["verdict"].startswith("Not finished")
    assert "after 5 of 9 steps. The latest held-out reward, at step 3, was 0.500" in page["verdict"]
    assert not page["pairs"]


@settings(max_examples=15)
@given(st.lists(st.floats(0, 1), min_size=4, max_size=4))
def test_a_run_killed_at_any_byte_opens(tmp_path_factory, shares):
    run = make_run(tmp_path_factory.mktemp("killed") / "run")
    (run / "eval.json").write_text("")
    for path, share in zip(sorted(run.glob("*.jsonl")), shares, strict=True):
        os.truncate(path, int(path.stat().st_size * share))
    whole_steps = (run / "metrics.jsonl").read_text().count("}")
    page = Page(run)
    assert page["verdict"].startswith("Not finished")
    assert len(page.charts.get("Training reward", [[]])[0]) == whole_steps


def test_a_run_with_nothing_but_its_header_opens(run):
    for path in run.iterdir():
        if path.name != "run.json":
            path.unlink()
    assert "Nothing has been measured yet" in Page(run)["curves"]


def test_unknown_values_leave_a_gap_and_a_lone_value_is_a_dot(tmp_path):
    values = [1.0, None, float("nan"), 0.5, 0.5]
    metrics = [{"step": s, "reward": value, "kl": None} for s, value in enumerate(values, 1)]
    page = Page(make_run(tmp_path / "run", metrics=metrics, eval_steps=[], result=None))
    assert list(page.charts) == ["Training reward"]
    paths = {attrs["class"]: attrs["d"] for tag, attrs in page.tags if tag == "path"}
    assert paths["line"] == "M20,0M80,50 100,50"
    assert "M20,0h0" in paths["dots"]


def test_several_runs_share_axes_and_list_only_the_settings_that_differ(tmp_path):
    short = [{"step": s, "reward": 0.1, "reward/r": 0.1} for s in (1, 2)]
    first = make_run(tmp_path / "a" / "run", config={"lr": 0.1})
    second = make_run(tmp_path / "b" / "run", None, {"objective": {"a": 2}}, metrics=short)
    page = Page(first, second, first)
    assert re.search(
        r"a/run 5 steps better 0.200 0.600 .* b/run 2 of 5 steps not f", page["verdicts"]
    )
    assert np.allclose(page.charts["Training reward"][1], [(0.2, 0.1), (0.4, 0.1)])
    assert page["settings"].endswith("a/run b/run lr 0.1 not set objective.a 1 2")
    assert not page["comparability"]


@pytest.mark.parametrize(
    ("other", "warning"),
    [
        ({"eval_samples": held_out([(0, 1), (1, 1)], "other {}")}, "different held-out prompts"),
        ({"config": {"reward": ["s"]}}, "different reward functions or weights"),
        ({"config": {"reward_weight": [2.0]}}, "different reward functions or weights"),
        ({"metrics": [{"step": 1, "reward/s": 0}]}, "different reward functions or weights"),
        ({"eval_samples": held_out([(0, 2), (2, 2)])}, "different rewards to the same answers"),
        ({"eval_samples": [], "result": None}, "prompts could not be compared"),
    ],
)
def test_runs_that_cannot_be_compared_say_so(run, tmp_path, other, warning):
    page = Page(run, make_run(tmp_path / "other", **other))
    assert warning in page["comparability"]
    assert sum(tag == "li" for tag, _ in page.tags) == 1


def test_a_warning_says_which_runs_differ(run, tmp_path):
    odd = make_run(tmp_path / "odd", eval_samples=held_out([(0, 1)], "other {}"))
    page = Page(run, odd, make_run(tmp_path / "twin"))
    assert "held-out prompts (run, twin against odd)" in page["comparability"]


def test_default_weights_and_the_order_of_rows_are_no_difference(run, tmp_path):
    rows = held_out([(0, 1), (1, 1)])[::-1]
    other = make_run(tmp_path / "other", config={"reward_weight": [1.0]}, eval_samples=rows)
    assert not Page(run, other)["comparability"]


def test_both_formats_open_side_by_side(run, stored):
    page = Page(stored, run)
    assert "+0.823 to +1.500 0.000 100% to 100% 12" in page["verdicts"]
    assert len(page.charts["Held-out reward"]) == 2


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("run.json", b'{"format_version": 99}', "has format 99.*Upgrade grpo"),
        ("run.json", b"[]", "run.json is damaged: the text is not a JSON object"),
        ("config.toml", b"a = \xff", "config.toml is damaged"),
        ("eval.json", b'{"before": 1', "eval.json is damaged"),
        ("eval.json", json.dumps(RESULT | {"after": np.nan}).encode(), "'after' is wrong"),
        ("metrics.jsonl", b'{"step": 1}\n{"ste\n{"step": 3}\n', "metrics.jsonl .* in line 2"),
        ("metrics.jsonl", b'{"step": 1, "kl": "high"}\n', "line 1, 'kl' is wrong"),
        ("metrics.jsonl", b'{"step": 2}\n{"step": 2}\n', "step 2 comes after step 2"),
        ("samples.jsonl", b'{"step": 1}\n', "samples.jsonl .* 'group' is wrong"),
        pytest.param("warnings.jsonl", b"[" * 100_000 + b"\n", "not valid JSON", id="nested"),
        ("eval_samples.jsonl", json.dumps(sample(when="before")).encode(), "no answer after"),
    ],
)
def test_a_damaged_file_is_named_and_the_old_report_survives(run, name, content, message):
    (run / name).write_bytes(content)
    (run / "report.html").write_text("old")
    with pytest.raises(UserError, match=message):
        write_report([run], run / "report.html")
    assert (run / "report.html").read_text() == "old"


def test_an_overlong_line_is_refused(run, monkeypatch):
    monkeypatch.setattr(parsing, "MAX_LINE_BYTES", 1000)
    write_lines(run / "samples.jsonl", [sample(completion="x" * 3000, step=1)])
    with pytest.raises(UserError, match=r"samples\.jsonl has a line of over"):
        Page(run)


def test_what_is_no_run_is_refused(run, tmp_path):
    for folders, message in [
        ([tmp_path], "has no run.json.*such as .*run"),
        ([tmp_path / "absent"], "does not exist"),
        ([run / "eval.json"], "not a run directory"),
        ([], "1 to 24 runs"),
        ([tmp_path / str(i) for i in range(25)], "1 to 24 runs"),
    ]:
        with pytest.raises(UserError, match=message):
            write_report(folders, tmp_path / "a.html")


def test_a_report_replaces_nothing_but_a_page(run):
    for out in (run, run / "metrics.jsonl"):
        with pytest.raises(UserError, match="not an HTML file"):
            write_report([run], out)


def test_a_full_disk_keeps_the_old_report_and_leaves_no_litter(run, tmp_path, monkeypatch):
    def full(_):
        raise OSError(28, "No space left on device")

    out = tmp_path / "new" / "a.html"
    write_report([run], out)
    old = out.read_bytes()
    (run / "eval.json").unlink()
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(UserError, match="No space left"):
        write_report([run], out)
    assert out.read_bytes() == old
    assert list(out.parent.iterdir()) == [out]


def test_a_report_needs_no_torch(tmp_path):
    code = (
        "import sys, pathlib; from grpo.report.page import write_report;"
        "run, out = map(pathlib.Path, sys.argv[1:]); write_report([run], out);"
        "assert 'torch' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", code, FORMAT_1, tmp_path / "a.html"], check=True)
