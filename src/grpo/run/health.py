"""What the metrics say is wrong, and the fix. Training and `grpo doctor` both ask here."""

from collections import Counter
from collections.abc import Iterator, Sequence
from math import comb, inf
from statistics import fmean, median

from grpo.config.settings import JUDGE, Config
from grpo.records import Group, Metrics, episodes_of, mean, message_text, varies
from grpo.rewards.calling import FAILED
from grpo.rewards.failures import describe_failures

STREAK = 5  # steps over which a lasting condition is judged
TREND = 3  # steps at each end of a trend
MOSTLY_FLAT, MOSTLY_TRUNCATED, MOSTLY_UNSCORED = 0.9, 0.75, 0.5
MAX_SAMPLER_GAP = 0.2  # bfloat16 rounding stays well below this
ENTROPY_LEFT = 0.1  # as a share of the first step's
KL_SPIKE, KL_SPIKE_FACTOR = 0.5, 5
LENGTH_FACTOR, LENGTH_GROWTH = 2, 4
FALSE_ALARM = 0.01  # the chance that a healthy run with rare rewards is taken to have collapsed
FAILING_STEPS = 25  # in a row, with every episode failed, before a run gives up
MOSTLY_ALIKE, OFTEN_WRONG, ENOUGH_ROWS = 0.9, 0.2, 10
UNJUDGED = f"logged/{FAILED}{JUDGE}"

Problem = tuple[str, str]  # (kind, message)


def problems_after(history: Sequence[Metrics]) -> dict[str, str]:
    """Messages by kind, after the last step of `history`."""
    lasting = lasting_problems(history, STREAK) if len(history) >= STREAK else ()
    return dict([*lasting, *step_problems(history[-1]), *_trends(history)])


def lasting_problems(history: Sequence[Metrics], window: int) -> Iterator[Problem]:
    """Those that have held over the last `window` steps."""
    flat, truncated, unscored = (
        _level(history[-window:], f"{kind}_fraction") for kind in ("tied", "truncated", "unscored")
    )
    fix = "Read some answers, then check the reward, use easier prompts or raise --group-size."
    if (lost := _lost_share(history[-window:])) >= MOSTLY_UNSCORED:
        yield (
            "lost",
            f"{lost:.0%} of answers lack a reward because a service or the code that scores them "
            "failed, so little is learned. Another warning has the cause. Mend that.",
        )
    elif flat == 1:
        yield (
            "no signal",
            "No group carries a signal: the answers to each prompt all get the same reward, so "
            f"nothing is being learned. That is fine only if they are all right. {fix} "
            "If the model never finds a right answer, show it some first: --warm-start-column.",
        )
    elif flat >= MOSTLY_FLAT:
        yield (
            "little signal",
            f"Only {1 - flat:.0%} of groups carry a signal, so learning is slow. If most answers "
            f"are right, use harder prompts. If not: {fix}",
        )
    for key in history[-1]:
        if key.startswith("spread/") and not any(metrics.get(key) for metrics in history):
            name = key.removeprefix("spread/")
            level = mean(metrics.get(f"reward/{name}") for metrics in history)
            if level is None and (lost or name == "agent"):  # an agent may leave it to others
                continue
            seen = "it has scored nothing" if level is None else f"its mean is {level:.3g}"
            yield (
                key,
                f"The reward {name} never varies within a group, so it teaches nothing; {seen}. "
                "Try it on an answer that should pass and on one that should fail.",
            )
    if truncated >= MOSTLY_TRUNCATED:
        share = "Every answer is" if truncated == 1 else f"{truncated:.0%} of answers are"
        limits = "--max-new-tokens" + (" or --max-turns" if "turns" in history[-1] else "")
        yield "truncated", f"{share} truncated. If they need room, raise {limits}."
    if unscored >= MOSTLY_UNSCORED > lost and unscored > 2 * lost:
        yield (
            "unscored",
            f"{unscored:.0%} of answers have no reward, and so are neither favoured nor "
            "discouraged. Give a bad answer a low score, and not None.",
        )


def _lost_share(lines: Sequence[Metrics]) -> float:
    """Of the answers: those that lack a score through a failure, and not by a reward's choice."""

    def share(metrics: Metrics) -> float:
        keys = [key for key in metrics if key.startswith((f"logged/{FAILED}", "failed_fraction"))]
        failed = max((metrics[key] or 0 for key in keys), default=0)
        return max(min(failed, metrics["unscored_fraction"] or 0), metrics.get(UNJUDGED) or 0)

    return fmean(map(share, lines))


def episode_problems(groups: Sequence[Group], config: Config) -> Iterator[Problem]:
    """Those of one step's episodes of several turns."""
    episodes = episodes_of(groups)
    if any(episode.failure for episode in episodes):
        yield "failed", describe_failures(groups)
    played = [[e.conversation for e in g.episodes if e.conversation and e.turns] for g in groups]
    if not (config.tools or config.mcp or config.environment):
        return
    if any(each.opening != group[0].opening for group in played for each in group):
        yield (
            "openings",
            "The episodes of a group began with different tasks, so comparing them is mostly "
            "noise. Have reset draw from the row, or from the global `random`, which is seeded.",
        )
    calls = sum(each.tool_calls for group in played for each in group)
    results = [message_text(m) for e in episodes for m in e.messages if m["role"] == "tool"]
    if not calls and any(each.has_tools for group in played for each in group):
        yield (
            "no calls",
            "The model called no tool, so nothing can teach it to. Ask for the tool in the prompt, "
            "improve its docstring, show it calls with --warm-start-column, or change --model.",
        )
    elif results and all(text.startswith("{'error': ") for text in results):
        yield "tool errors", f"Every tool call ended in an error, such as {results[0]:.300}"


def step_problems(latest: Metrics) -> Iterator[Problem]:
    if latest["skipped_updates"]:
        yield (
            f"not finite at {latest['step']}",
            f"Step {latest['step']} had a gradient that is not finite, and it was not applied. "
            "If this repeats, lower --lr or use --precision float32.",
        )
    for key, share in latest.items():
        if key.startswith(f"logged/{FAILED}") and share:
            yield (
                key,
                f"The reward {key.removeprefix(f'logged/{FAILED}')} failed on "
                f"{share:.0%} of the answers of step {latest['step']}. The metric {key} "
                "follows that share. Mend the cause, or raise --reward-retries.",
            )
    if latest["trained_tokens"] == 0:
        yield (
            "masked",
            "Every answer was truncated, and this method masks those, so there was no gradient. "
            "Raise --max-new-tokens, or set mask_truncated = false in [objective].",
        )
    if unfilled := latest.get("unfilled_groups"):
        yield (
            "resampling",
            f"Resampling reached its bound with {unfilled} zero-variance groups left. They stay in "
            "the batch, with no signal. Raise --group-size, or resample_rounds in [objective].",
        )
    fixes = {"sampler_gap": "--precision float32", "stale_gap": "a lower --max-staleness or --lr"}
    for key, fix in fixes.items():
        if (gap := latest.get(key) or 0) > MAX_SAMPLER_GAP:
            yield (
                key.replace("_", " "),
                f"Sampling and scoring differ by {gap:.2f} in log-probability, which biases the "
                f"update. Try {fix}.",
            )


def constant_answer(held_out: Sequence[Group]) -> str | None:
    """A guess that ignores the prompt beats a model that had the wrong form, and teaches nothing.

    One label may also fit most rows, so it must be wrong on some where it is right on others.
    """
    scored = [
        (e.completion.strip(), e.reward) for e in episodes_of(held_out) if e.reward is not None
    ]
    if len(scored) < ENOUGH_ROWS:
        return None
    ((text, count),) = Counter(text for text, _ in scored).most_common(1)
    rewards = [reward for own, reward in scored if own == text]
    best = max(rewards)
    wrong = sum(varies([reward, best]) for reward in rewards)
    if count < MOSTLY_ALIKE * len(scored) or wrong < OFTEN_WRONG * count:
        return None
    return (
        f"{count} of the {len(scored)} held-out answers are {text!r:.80}, so the model has learned "
        "to guess, and not to read the prompt. Show it right answers first, with "
        "--warm-start-column and enough --warm-start-steps, or use a larger --model."
    )


def collapse(history: Sequence[Metrics], groups: int) -> str | None:
    """Why the run should stop, at the step where that becomes clear. Each step has `groups`."""
    if not _has_collapsed(history, groups) or _has_collapsed(history[:-1], groups):
        return None
    steps = _steps_without_signal(history)
    if history[-1].get("failed_fraction") == 1:
        cause = f"Every episode has failed for {steps} steps"
        fix = "Mend the error, or show the model some episodes first: --warm-start-column."
    else:
        cause = f"The reward has fallen to {history[-1]['reward']:.3g}, and for {steps} steps "
        cause += "no answer has done better than another"
        fix = "Start again with a lower --lr, or without one, or with a higher --beta."
    return f"{cause}, so nothing is left to learn from, and the run stops. {fix}"


def _has_collapsed(history: Sequence[Metrics], groups: int) -> bool:
    if (steps := _steps_without_signal(history)) < STREAK:
        return False
    level, earlier = _reward(history[-1]), history[:-steps]
    if level == -inf and steps >= FAILING_STEPS:
        return True
    rewards = [reward for metrics in earlier if (reward := _reward(metrics)) > -inf]
    if not rewards or level >= fmean(rewards):
        return False
    # Were nothing wrong, the groups that did better would be spread over the whole run.
    shares = [1 - (m["tied_fraction"] or 0) or 1 for m in earlier if _reward(m) > level]
    better = round(sum(shares) * groups)
    chance = comb(len(earlier) * groups, better) / comb(len(history) * groups, better)
    return chance < FALSE_ALARM / len(history)  # since it is tested at every step


def _steps_without_signal(history: Sequence[Metrics]) -> int:
    """The last ones in a row, if they all have the same reward."""
    for steps, metrics in enumerate(reversed(history)):
        ends = _reward(metrics), _reward(history[-1])
        differs = ends[0] != ends[1] and (-inf in ends or varies(ends))
        if metrics.get("tied_fraction") != 1 or metrics.get("reward") is None or differs:
            return steps
    return len(history)


def _reward(metrics: Metrics) -> float:
    """Where every episode failed, the logged reward has nothing to rank them below."""
    reward = metrics.get("reward")
    return -inf if reward is None or metrics.get("failed_fraction") == 1 else reward


def _trends(history: Sequence[Metrics]) -> Iterator[Problem]:
    if len(history) < 2:
        return
    span = min(TREND, len(history) // 2)
    start, now = _level(history[:1], "entropy"), _level(history[-span:], "entropy")
    if now < ENTROPY_LEFT * start:
        yield (
            "entropy",
            f"Entropy has collapsed from {start:.2f} to {now:.2f}: the model hardly tries other "
            "answers. Unless the task is solved, lower --lr or raise --beta.",
        )
    start, now = (  # of one turn, since more turns may be just what is wanted
        _level(part, "answer_tokens") / (_level(part, "turns") or 1)
        for part in (history[:span], history[-span:])
    )
    if now > max(LENGTH_FACTOR * start, start + LENGTH_GROWTH):
        yield (
            "length",
            f"Answer length has grown from {start:.0f} to {now:.0f} tokens. Check that the reward "
            "does not pay for length, or add --reward length:N.",
        )
    kl, usual = _level(history[-1:], "kl"), median(m.get("kl") or 0 for m in history[-6:-1])
    if kl > max(KL_SPIKE, KL_SPIKE_FACTOR * usual):
        yield (
            "kl",
            f"KL spiked from {usual:.3f} to {kl:.2f} at step {history[-1]['step']}. "
            "If the reward falls too, lower --lr or raise --beta.",
        )


def _level(lines: Sequence[Metrics], key: str) -> float:
    return mean(metrics.get(key) for metrics in lines) or 0
