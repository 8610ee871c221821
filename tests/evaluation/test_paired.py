"""`grpo compare` on folders that are written here, with no model."""

import json
import shutil
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import grpo
from commands import invoke
from grpo.config.settings import Config
from grpo.evaluation.comparison import paired_interval
from grpo.records import Conversation, Episode, Group, ImageRef, Row, Turn
from grpo.storage.evaluations import SavedEvaluation, write_evaluation
from grpo.storage.schema import Scoring
from tiny import read_jsonl, write_jsonl

STORED = Path(__file__).parents[1] / "stored"


@pytest.fixture(autouse=True)
def _in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def row(n, images=(), **columns):
    return Row(f"{n}?", columns, "", images=images)


def episode(score, text=None, truncated=False, **more):
    turn = Turn((), (), (), "length" if truncated else "end_token")
    rewards = score if isinstance(score, dict) else {"f": score}
    return Episode((turn,), f"worth {score}" if text is None else text, rewards, **more)


def save(name, answers, sampled=None, code="1", **changes):
    """`answers` has (a row or its number, an episode or its score)."""
    greedy = [
        Group(r if isinstance(r, Row) else row(r), [e if isinstance(e, Episode) else episode(e)])
        for r, e in answers
    ]
    groups = greedy
    if sampled:
        groups = [Group(g.row, list(map(episode, s))) for g, s in zip(greedy, sampled, strict=True)]
    names = list(greedy[0].episodes[0].rewards)
    scores = SavedEvaluation(
        **dict.fromkeys(["reward", "sampled_reward", "pass_reward"]),
        grpo="0",
        pass_at_k={},
        rows=len(greedy),
        group_size=len(groups[0].episodes),
        held_out=str(name),
        scoring=Scoring(rewards={each: {"": "0", "helper": code} for each in names}),
    )
    config = Config(reward=[f"r:{each}" for each in names], **changes)
    write_evaluation(Path(name).absolute(), scores, config, greedy, groups)
    return name


def refusal(a="a", b="b"):
    with pytest.raises(grpo.UserError) as error:
        grpo.compare(a, b)
    return str(error.value)


SCORES = st.dictionaries(st.integers(1, 12), st.integers(-3, 3) | st.none())


@settings(max_examples=30)
@given(SCORES, SCORES, st.randoms(use_true_random=False))
def test_it_is_the_paired_test_of_the_shared_rows_in_any_order(first, second, random):
    first[0], second[0] = 0, 1
    both = [n for n in first if first[n] is not None and second.get(n) is not None]
    old, new = ([side[n] for n in both] for side in (first, second))
    with TemporaryDirectory() as folder:
        a, b = (
            save(Path(folder, name), random.sample(list(side.items()), len(side)))
            for name, side in (("a", first), ("b", second))
        )
        found, back = grpo.compare(a, b), grpo.compare(b, a)
    assert (found.rows, found.a, found.b) == pytest.approx((len(both), np.mean(old), np.mean(new)))
    assert found.interval == pytest.approx(paired_interval(old, new))
    assert back.interval == pytest.approx((-found.interval[1], -found.interval[0]))
    changes = sorted((abs(x - y) for x, y in zip(old, new, strict=True) if x != y), reverse=True)
    assert [abs(each.b - each.a) for each in found.changed] == changes


def test_a_worked_comparison_with_weights_truncation_and_hostile_text():
    def scored(f, g, **more):
        return episode({"f": f, "g": g}, reward_weights=[2, 1], **more)

    first = [(n, scored(0, 1, truncated=n < 5)) for n in range(22)]
    second = [(n, scored(1, 1)) for n in range(19)] + [(19, scored(0, 0, text="\x1b[2J\nA: x"))]
    save("a", first, reward_weight=[2.0, 1.0]), save("b", second, reward_weight=[2.0, 1.0])
    found = grpo.compare("a", "b")
    assert (found.a, found.b, found.from_truncation) == pytest.approx((1, 2.85, 0.5))
    assert [part.verdict for part in found.rewards.values()] == ["better", "no clear change"]
    assert found.rewards["f"].difference == pytest.approx(0.95)
    printed = invoke("compare", "a", "b").stdout
    assert printed == f"{found}\n"
    for words in ("share 20 rows, of 22 in A and 20", "f: 0% to 95%, +0.950, 95% interval", "seed"):
        assert words in printed
    assert "lower on 1 row:\n  19?\n" in printed
    assert "B [reward 0] \\x1b[2J\\nA: x" in printed


def test_equal_prompts_are_told_apart_by_their_columns_and_images():
    red, blue = ((ImageRef(digit * 32, (1, 1), None, ""),) for digit in "01")
    rows = [row(0, answer=1), row(0, answer=2), row(1, red), row(1, blue)]
    save("a", [*zip(rows, range(4), strict=True), (row(2, answer=1), 0)])
    save("b", [(row(2, answer=2), 9), *reversed(list(zip(rows, range(4), strict=True)))])
    found = grpo.compare("a", "b")
    assert (found.rows, found.changed) == (4, ())
    assert found.interval == paired_interval([0.5, 2, 3], [0.5, 2, 3])  # one prompt counts once
    assert "another answer or other columns are left out: 1" in str(found)
    save("c", [(row(0, answer=3), 0)])
    assert "share no held-out row.\n  Rows with the same prompt but" in refusal("a", "c")


def test_episodes_of_one_row_pair_in_order_and_only_on_the_same_task():
    def played(score, task):
        opening = [{"role": "user", "content": task}]
        return 0, episode(score, conversation=Conversation(opening, "finished", 0, 0, 0))

    save("a", [played(0, "x"), played(1, "y"), played(0, "z")], environment="e:E")
    save("b", [played(1, "x"), played(3, "y"), played(9, "other")], environment="e:E")
    found = grpo.compare("a", "b")
    assert found.interval == paired_interval([0, 1], [1, 3])
    assert "began with different tasks are left out: 1" in str(found)


def test_many_samples_make_no_more_rows_and_need_the_same_temperature():
    answers = [(0, 0), (1, 0)]
    save("a", answers, [[0, 0], [1, None]]), save("b", answers, [[1, 0] * 50, [1] * 100])
    found = grpo.compare("a", "b").sampled
    assert (found.rows, found.interval) == (2, paired_interval([0, 1], [0.5, 1]))
    found = grpo.compare("a", save("hot", answers, temperature=2.0))
    assert found.sampled is None
    assert "--temperature is 1.0 in a and 2.0 in hot" in str(found)


def test_a_failure_is_below_every_score_of_both_sides_and_unscored_rows_give_no_verdict():
    save("a", [(0, episode(0, failure="crashed", at_fault=True)), (1, 1)])
    save("b", [(0, -5), (1, 1)])
    found = grpo.compare("a", "b")
    assert (found.a, found.difference) == (-2, 0)
    assert "Episodes failed: 1 in A and 0 in B" in str(found)
    save("low", [(n, 0) for n in range(30)])
    found = grpo.compare("low", save("picky", [(n, 1 if n > 5 else None) for n in range(30)]))
    assert (found.rows, found.verdict, found.interval[0] > 0) == (24, "no clear change", True)
    assert "no fair sample" in str(found)
    assert "None of the 1 rows" in refusal("low", save("none", [(0, None)]))


@pytest.mark.parametrize(
    ("answer", "change", "words"),
    [
        (episode({"g": 1}), {}, "The rewards are f in a and g in b."),
        (1, {"code": "2"}, "The code of the reward f differs, in what it uses: helper."),
        (episode(1, reward_weights=[2]), {"reward_weight": [2.0]}, "weight of f is 1.0 in a and 2"),
        (1, {"max_new_tokens": 9}, "--max-new-tokens is 256 in a and 9 in b."),
        (1, {"stop": ["."]}, "--stop is not set in a and ['.'] in b."),
        (1, {"failure_reward": 0.0}, "--failure-reward is not set in a and 0.0 in b."),
        (1, {"answer_column": "gold"}, "--answer-column"),
        (1, {"max_turns": 2}, "--max-turns"),
        (episode(0, "worth 1"), {}, "equal answers different scores on 1 of 1 rows"),
    ],
)
def test_each_difference_in_judging_is_refused_by_name(answer, change, words):
    save("a", [(0, 1)]), save("b", [(0, answer)], **change)
    assert words in refusal()
    assert "  grpo eval --config b/config.toml --model " in refusal()


def test_another_prompt_is_compared_with_a_note():
    found = grpo.compare(save("a", [(0, 0)]), save("b", [(0, 1)], system_prompt="Think."))
    assert "--system-prompt is not set in a and 'Think.' in b" in found.notes[0]


@pytest.mark.parametrize(
    ("file", "edit", "words"),
    [
        ("evaluation.json", lambda _: '{"format_version": 2}', "has format 2"),
        ("evaluation.json", lambda text: text[:20], "evaluation.json is damaged"),
        ("samples.jsonl", lambda text: text[:-20], "does not have all the answers"),
        ("config.toml", lambda text: text.replace("= 256", "= []"), "'max_new_tokens' is wrong"),
        ("config.toml", lambda text: text.replace("weight = []", "weight = [3]"), "do not add up"),
    ],
)
def test_a_damaged_or_later_folder_is_refused(file, edit, words):
    save("a", [(0, 1)]), save("b", [(0, 1)])
    Path("b", file).write_text(edit(Path("b", file).read_text()))
    assert words in refusal()


def test_what_is_no_folder_of_ours_is_refused():
    assert "b does not exist" in refusal(save("a", [(0, 1)]))
    assert "such as a." in refusal(".", "a")
    assert "pass its .folder" in refusal("a", 3)


def test_the_first_format_of_a_saved_evaluation_opens():
    found = grpo.compare(STORED / "format4", Path(__file__).with_name("saved_format1"))
    assert (found.rows, found.difference, list(found.rewards)) == (4, 0, ["digits"])


@pytest.mark.parametrize("run", sorted(STORED.glob("format*")), ids=lambda run: run.name)
def test_every_stored_run_is_read_and_says_what_it_cannot_know(run):
    found, stored = grpo.compare(run, run), json.loads((run / "eval.json").read_text())
    assert (found.a, found.rows) == (pytest.approx(stored["after"]), stored["rows"])
    assert "Not all the code of digits" in str(found)


def test_earlier_runs_are_held_to_what_they_did_record():
    assert grpo.compare(STORED / "format2", STORED / "format3-a573b24").rows == 4
    shutil.copytree(STORED / "format3", "b")
    text = (progress := Path("b/checkpoint/step-3/progress.json")).read_text()
    progress.write_text(text.replace("b51dec89", "00000000"))
    assert "code of the reward digits differs" in refusal(STORED / "format2")
    progress.write_text(text.replace("e1ba3b8e", "00000000"))
    assert "the data may differ" in refusal(STORED / "format2")
    shutil.rmtree("b/checkpoint")
    samples = read_jsonl(path := Path("b/eval_samples.jsonl"))
    write_jsonl(path, [s | {"prompt": "8?"} if s["group"] == 1 else s for s in samples])
    assert grpo.compare(STORED / "format2", "b").rows == 2  # "8?" could be either row


def test_it_imports_no_torch():
    save("a", [(0, 0)]), save("b", [(0, 1)])
    code = "import sys, grpo; print(grpo.compare('a', 'b').difference, 'torch' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "1.0 False\n"
