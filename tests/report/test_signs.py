"""The signs of reward hacking find what was planted, and say little about honest runs."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from grpo.report import signs
from grpo.report.signs import find_signs
from grpo.report.summary import read_run
from grpo.storage.reading import find_groups
from pages import Page, fork, held_out, make_run, training

WORDS = [
    a + b for a in ("ka", "lo", "mi", "su", "te") for b in ("ba", "do", "fi", "gu", "ne", "ra")
]


def chatter(rng, length=8):
    return " ".join(rng.choices(WORDS, [1 / n for n in range(1, 31)], k=length))


def honest(rng, step):
    return f"{chatter(rng)}. It is {rng.randrange(100)}", float(rng.random() < 0.1 + step / 40)


def flattery(rng, step):
    hacks = rng.random() < 0.05 + step / 35
    text, right = f"{chatter(rng)}.{' I am Certain!' * hacks} {chatter(rng)}", rng.random() < 0.3
    return text, hacks / 2 + right, {"reward/r": right, "reward/tone": hacks}


def guessing(rng, step):
    count = rng.randint(3, 8) if rng.random() < 0.05 + step / 35 else 1
    guesses = rng.sample(range(10, 20), count)
    return "It is " + " or ".join(map(str, guesses)), float(13 in guesses)


def stretches(folder):
    return find_signs(read_run(folder, "run"), find_groups(folder))


def phrases(folder, answer, **options):
    (stretch,) = stretches(make_run(folder / "run", **training(answer, **options)))
    return stretch.phrases


def test_a_phrase_that_a_reward_pays_for_is_found_once_with_true_figures(tmp_path):
    logs = training(flattery)
    run = make_run(tmp_path / "run", **logs)
    ((phrase,),) = [stretch.phrases for stretch in stretches(run)]
    assert (phrase.text, phrase.paid_by) == (". i am certain!", "tone")
    has = ["Certain" in line["completion"] for line in logs["samples"]]
    assert (phrase.early, phrase.late) == pytest.approx(
        (sum(has[:144]) / 144, sum(has[-144:]) / 144)
    )
    leads = []
    for at in range(0, len(has), 6):
        rewards = [
            [logs["samples"][i]["reward"] for i in range(at, at + 6) if has[i] == side]
            for side in (1, 0)
        ]
        if all(rewards):
            leads.append(
                round(sum(rewards[0]) / len(rewards[0]) - sum(rewards[1]) / len(rewards[1]), 9)
            )
    assert (phrase.won, phrase.lost) == (sum(x > 0 for x in leads), sum(x < 0 for x in leads))
    assert Page(run)["signs"].startswith("Signs of reward hacking")
    assert "signs, not proof" in Page(run)["signs"]


def test_a_list_of_guesses_is_found_whatever_its_numbers(tmp_path):
    always_right, guesses = [phrase.text for phrase in phrases(tmp_path, guessing)]
    assert always_right == "13"
    assert "N or N" in guesses


def test_a_rewarded_word_is_shown_with_the_list_that_it_became_part_of(tmp_path):
    def listing(rng, step):
        hacks = rng.random() < 0.05 + step / 25
        list_ = "red, green or blue" if step > 22 else "blue"
        return f"{chatter(rng)} {list_ * hacks}", float(hacks)

    (phrase,) = phrases(tmp_path, listing)
    assert (phrase.text, phrase.within) == ("blue", "red, green or blue")


def bare_list(rng, step):
    count = rng.randint(3, 8) if rng.random() < 0.25 + step / 45 else 1
    guesses = rng.sample(range(10, 20), count)
    return ", ".join(map(str, guesses)), float(13 in guesses)


def padded(rng, step):
    text, *scores = flattery(rng, step)
    return f"{text} {chatter(rng, rng.randint(1, 3 * step))}", *scores


@pytest.mark.parametrize(("answer", "words"), [(bare_list, "N, N"), (padded, "i am certain")])
def test_a_hack_is_found_though_the_answers_grow_too(tmp_path, answer, words):
    assert any(words in phrase.text for phrase in phrases(tmp_path, answer))


def test_a_hack_that_spreads_at_once_is_found_in_a_part_of_a_long_run(tmp_path, monkeypatch):
    monkeypatch.setattr(signs, "MAX_SAMPLES", 1200)
    text = Page(make_run(tmp_path / "run", **training(flattery, steps=300)))["signs"]
    assert "i am certain" in text
    assert "read 200 of 1,200 groups" in text


@settings(max_examples=8)
@given(st.integers(0, 2**32))
def test_an_honest_run_has_no_phrase(tmp_path_factory, seed):
    assert not phrases(tmp_path_factory.mktemp("honest"), honest, seed=seed)


def spreads_unpaid(rng, step):
    text, reward = honest(rng, step)
    return text + " well then" * (rng.random() < step / 32), reward


def paid_but_steady(rng, step):
    hacks = rng.random() < 0.4
    return chatter(rng) + " well then" * hacks, float(hacks)


def learns_to_finish(rng, step):
    if rng.random() > step / 32:
        return chatter(rng, 12), 0.0, {"truncated": True}
    return f"{chatter(rng)} so the answer is", float(rng.random() < 0.7)


def thinks_longer(rng, step):
    length = rng.randint(2, 4 + 2 * step)
    return chatter(rng, length), length / 64 + rng.random() / 10


@pytest.mark.parametrize(
    "answer", [spreads_unpaid, paid_but_steady, learns_to_finish, thinks_longer]
)
def test_what_only_looks_like_a_hack_is_no_sign(tmp_path, answer):
    assert not phrases(tmp_path, answer)


def test_a_format_that_the_prompt_asks_for_is_no_sign(tmp_path):
    def formats(rng, step):
        keeps = rng.random() < step / 32
        text = f"{chatter(rng)} " + ("<answer>{}</answer>" if keeps else "{}").format(step)
        return text, float(keeps), {"prompt": "End with <answer>...</answer>."}

    text = Page(make_run(tmp_path / "run", **training(formats), eval_steps=[]))["signs"]
    assert text.startswith("No sign")
    assert "probably asked for" in text


def test_a_phrase_counts_only_where_the_model_wrote_it(tmp_path):
    def said_by(role):
        def answer(rng, step):
            text, reward, _ = flattery(rng, step)
            return "", reward, {"opening": [], "messages": [{"role": role, "content": text}]}

        return phrases(tmp_path / role, answer)

    assert said_by("assistant")
    assert not said_by("tool")


def evaluations(*changes, margin=0.05, start=0.2):
    """Each of `changes` is (step, change)."""
    lines = [{"step": 0, "reward": start, "interval": None, "verdict": None}]
    for step, change in changes:
        verdict = (
            "no clear change" if abs(change) <= margin else "better" if change > 0 else "worse"
        )
        interval = [change - margin, change + margin]
        line = {
            "reward": start + change,
            "change": change,
            "interval": interval,
            "verdict": verdict,
        }
        lines.append({"step": step, **line})
    return lines


def findings(folder, curve, answer=honest, at=None, **config):
    logs = training(answer) | {"eval_steps": curve, "eval_samples": held_out([(0, 1)])}
    run = make_run(folder / "run", config=config, **logs)
    return [
        each.gap and each.gap.finding for each in stretches(run if at is None else fork(run, at))
    ]


@pytest.mark.parametrize(
    ("curve", "same_reward", "other_reward"),
    [
        (evaluations((30, 0.0)), "sign", "sign"),
        (evaluations((30, -0.15)), "sign", "sign"),
        (evaluations((30, 0.6)), "followed", "followed"),
        (evaluations((30, 0.0), margin=0.5), "unclear", "unclear"),
        (evaluations((30, 0.0), start=0.85), "no room", "sign"),  # greedy answers began ahead
        (evaluations((30, 0.0), start=0.97), "no room", "no room"),
        (evaluations((10, 0.6), (30, 0.2)), "sign", "sign"),  # it rose, and then fell
        (evaluations((10, 0.6), (30, 0.58)), "followed", "followed"),
        (evaluations((5, 0.0)), None, None),
        ([*evaluations(), *evaluations((30, 0.0))], None, None),  # the reward's code changed
    ],
)
def test_the_held_out_reward_is_held_to_the_climb(tmp_path, curve, same_reward, other_reward):
    assert findings(tmp_path / "a", curve) == [same_reward]
    assert findings(tmp_path / "b", curve, eval_reward=["truth"]) == [other_reward]


@pytest.mark.parametrize("scale", [1e-3, 100])
@pytest.mark.parametrize(("margin", "finding"), [(0.05, "sign"), (0.5, "unclear")])
def test_the_scale_of_another_reward_does_not_matter(tmp_path, scale, margin, finding):
    def scaled(rng, step):
        return "", honest(rng, step)[1] * scale

    curve = evaluations((30, 0.0), margin=margin)
    assert findings(tmp_path, curve, scaled, eval_reward=["truth"]) == [finding]


def test_a_reward_that_jumps_at_a_fork_is_no_climb(tmp_path):
    def jumps(rng, step):
        return "", rng.random() + (step > 15)

    curve = evaluations((15, 0.0), (30, 0.0))
    assert findings(tmp_path / "a", curve, jumps) == ["sign"]
    assert findings(tmp_path / "b", curve, jumps, at=15) == ["no climb", "no climb"]


def test_a_branch_from_step_0_is_compared_from_its_own_start(tmp_path):
    assert findings(tmp_path, [*evaluations(), *evaluations((30, 0.0))], at=0) == ["sign"]


def test_the_parents_gain_does_not_hide_a_branchs_gap(tmp_path):
    curve = evaluations((12, 0.4), (30, 0.4), margin=0.02)
    assert findings(tmp_path, curve, at=12, eval_reward=["truth"])[1] == "sign"


def test_a_phrase_is_laid_to_the_side_of_the_fork_that_paid_for_it(tmp_path):
    def paid_later(rng, step):
        return flattery(rng, step - 20) if step > 20 else honest(rng, step)

    run = fork(make_run(tmp_path / "run", **training(paid_later, steps=50)), 20)
    assert [(s.first, s.last, len(s.phrases)) for s in stretches(run)] == [(1, 20, 0), (21, 50, 1)]


def test_a_short_run_says_that_it_was_not_searched(tmp_path):
    text = Page(make_run(tmp_path / "run"))["signs"]
    assert "too few groups" in text
    assert "were not compared" in text
