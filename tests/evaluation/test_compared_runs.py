"""`grpo compare` and `grpo eval --out` on real runs. Each refusal's commands are run."""

import json
import os
import shlex
from pathlib import Path

import pytest

import grpo
import scripted
from commands import USUAL, invoke, outcome, train
from fake_judge import serving
from tiny import read_jsonl, save_tiny, write_jsonl

pytestmark = pytest.mark.usefixtures("workplace")
ROW_COUNT = 60
QUICK = {"steps": 1, "group_size": 2, "prompts_per_step": 2}
SCORE = {"model": "tiny", "data": "rows.jsonl", "reward": "rewards.py:digits", "group_size": 2}
SCORE |= {"max_new_tokens": 4}
MENDED = """
import re
LETTER = re.compile("[a-z]")
def mended(completions):
    return [r - len(LETTER.findall(c)) for r, c in zip(digits(completions), completions)]
"""


def follow(words, a="a", b="b", fill_in="FILE.py:NAME"):
    """Compare, see `words` in the refusal, and do as it says. The result is the last output."""
    refused = invoke("compare", a, b)
    assert refused.exit_code == 1
    assert words in refused.stderr
    lines = refused.stderr.replace("FILE.py:NAME", fill_in).splitlines()
    done = [invoke(*shlex.split(line)[1:]) for line in lines if line.startswith("  grpo ")]
    assert [each.exit_code for each in done] == [0, 0, 0], done[0].stderr + done[-1].stderr
    return done[-1].stdout


def edit(old, new, name="rewards.py"):
    Path(name).write_text(Path(name).read_text().replace(old, new))


def after(run):
    return json.loads(Path(run, "eval.json").read_text())["after"]


def test_runs_that_trained_differently_compare_until_the_common_reward_is_edited():
    train(out="a", steps=4, lr=0.03)
    edit("def noisy", f"{MENDED}\ndef noisy")
    train(**QUICK, out="b", reward="rewards.py:mended", eval_reward="rewards.py:digits", seed=1)
    found = grpo.compare("a", "b")
    assert (found.a, found.b) == pytest.approx((after("a"), after("b")))
    assert (found.rows, found.notes, found.difference < 0) == (6, (), True)

    train(**QUICK, out="my c", reward="rewards.py:mended")
    printed = follow("The rewards are digits in a and mended in my c", b="my c")
    assert f"  B      {after('my c'):.3f}" in printed
    assert grpo.compare("my c", "my c-eval").changed == ()  # a run against a saved evaluation
    edit("c.isdigit()", "c.isdecimal()")
    assert "mended: " in follow("in what it uses: digits", "my c", save_again("my c", "d"))


def test_a_run_compares_with_its_branch_on_a_mended_reward():
    train(**QUICK, out="a")
    edit("def noisy", f"{MENDED}\ndef noisy")
    branch = {"steps": 3, "reward": "rewards.py:mended"}
    invoke("train", "--from", "a", **branch, out="b")
    assert f"  B      {after('b'):.3f}" in follow("The rewards are digits in a and mended in b")
    invoke("train", "--from", "a", **branch, out="c", eval_reward="rewards.py:digits")
    assert grpo.compare("a", "c").b == pytest.approx(after("c"))


def save_again(run, out):
    return str(grpo.evaluate(config=f"{run}/config.toml", model=f"{run}/model", out=out).folder)


def test_a_file_that_the_reward_reads_shows_in_its_scores():
    reads = "def level(completions): return [float(open('level').read())] * len(completions)"
    edit("def noisy", f"{reads}\ndef noisy")
    for out, level in (("a", "1"), ("b", "2")):
        Path("level").write_text(level)
        train(**QUICK, out=out, reward="rewards.py:level")
    assert "No row's reward differs" in follow("such as 1.0 in a and 2.0 in b")


def test_other_rows_an_unfinished_run_and_one_without_a_verdict():
    write_jsonl(Path("other.jsonl"), [{"prompt": "x?"}])
    train(**QUICK, out="a"), train(**QUICK, out="b", eval_data="other.jsonl")
    assert "on 1 held-out rows" in follow("share no held-out row")
    train(**QUICK | {"steps": 4}, out="stopped", reward="rewards.py:interrupted_at_step_3")
    assert "on 6 held-out" in follow("grpo train --resume --out stopped", "stopped", "a")

    def rank(completions):
        return [sum(text > other for other in completions) for text in completions]

    grpo.train(**USUAL | {"out": "c", "reward": rank, "steps": 1})
    assert "digits: " in follow("c has no verdict", b="c")


def test_a_judge_must_have_one_rubric_and_one_start():
    save_tiny("other", family="qwen2")
    with serving() as judge:
        job = QUICK | judge.settings | {"reward": "judge"}
        train(**job, out="a"), train(**job, out="b", lr=0.03)
        train(**job, out="c", judge_rubric="Be brief."), train(**job, out="d", model="other")
    assert "common start" in str(grpo.compare("a", "b"))
    assert "--judge-rubric is not set in a and 'Be brief.'" in invoke("compare", "a", "c").stderr
    assert "digits: " in follow("with its own start", b="d", fill_in="rewards.py:digits")


GAME = """
PRIZE = 1.0
class Game:
    def reset(self, secret, **row):
        self.secret = secret
    def get_reward(self):
        return PRIZE * self.secret
"""


def test_an_environment_s_rows_share_a_prompt_and_its_code_counts(monkeypatch):
    scripted.save_chat_model()
    scripted.speak(monkeypatch, scripted.in_turn("1"))
    Path("game.py").write_text(GAME)
    rows = [{"prompt": "Play.", "secret": n} for n in range(4)]
    write_jsonl(Path("tasks.jsonl"), rows), write_jsonl(Path("back.jsonl"), rows[:0:-1])
    job = {"model": "chat", "environment": "game.py:Game", "group_size": 2, "max_new_tokens": 4}
    grpo.train(**job | QUICK, data="tasks.jsonl", eval_data="tasks.jsonl", out="a")
    grpo.evaluate(**job, data="back.jsonl", out="b")
    found = grpo.compare("a", "b")
    assert (found.rows, found.a, found.changed) == (3, 2, ())
    edit("PRIZE = 1.0", "PRIZE = 2.0", "game.py")
    grpo.evaluate(**job, data="back.jsonl", out="c")
    assert "  A      4.000" in follow("--environment differs, in what it uses: PRIZE", b="c")


def test_eval_saves_only_where_it_is_told_to_and_overwrites_nothing():
    train(**QUICK)
    kept, names = outcome("run"), sorted(os.listdir())
    assert "Saved" not in invoke("eval", config="run/config.toml").stdout
    for out in ("run", "rows.jsonl", "rows.jsonl/in"):
        refused = invoke("eval", config="run/config.toml", model="missing", out=out)
        assert "Choose another --out" in refused.stderr
    assert invoke("eval", config="run/config.toml", model="./missing", out="new/one").exit_code
    assert (outcome("run"), sorted(os.listdir())) == (kept, names)

    os.mkdir("empty")
    result = grpo.evaluate(**SCORE, out=Path("empty"))
    assert (result.folder, str(result).splitlines()[-1]) == (Path("empty"), "Saved in empty")
    scores = json.loads(Path("empty/evaluation.json").read_text())
    assert (scores["format_version"], scores["reward"], scores["rows"]) == (1, result.reward, 60)
    kinds = [sample["decoding"] for sample in read_jsonl(Path("empty/samples.jsonl"))]
    assert kinds == ["greedy"] * 60 + ["sampled"] * 120
    again = grpo.evaluate(config="empty/config.toml")
    assert (again.rows, again.sampled_reward) == (60, result.sampled_reward)


def test_a_full_disk_leaves_no_folder_and_still_gives_the_scores(monkeypatch):
    def full(path):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr("grpo.storage.files.sync", full)
    failed = invoke("eval", **SCORE, out="saved")
    assert (failed.exit_code, list(Path().glob("saved*"))) == (1, [])
    assert "tiny on 60 rows:\n  greedy" in failed.stdout
    assert "No space left on device. Check the free space, or choose" in failed.stderr
