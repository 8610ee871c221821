"""What `grpo doctor` finds: it samples and scores a few groups, and changes no weight."""

import time
from collections import Counter
from dataclasses import dataclass, replace
from itertools import repeat
from statistics import fmean

import numpy as np

from grpo.check.audit import LossFault, check_loss
from grpo.commands.common import emptied_at_error
from grpo.commands.results import DoctorResult, answer_lines, prompt_line
from grpo.errors import UserError
from grpo.models.memory import gigabytes
from grpo.records import Group, Metrics, Rollouts, episodes_of, reward_names, varies
from grpo.rewards.relative import describe_relative
from grpo.rollout.collector import RolloutOptions, require_some_played
from grpo.run import health
from grpo.run.evaluator import Evaluator
from grpo.run.logger import sample_metrics
from grpo.run.loop import Trainer
from grpo.run.setup import Setup
from grpo.trainer.learner import OptimStats, UpdateStats, update_metrics
from grpo.trainer.method import Method, Table

SECONDS = 40  # after which no further groups are begun
AT_ONCE, ENOUGH, MOST = 4, 16, 64  # groups: at a time; in all; in all while none has a signal
SHOWN_ANSWERS = 4
NO_SIGNAL = ("no signal", "spread/", "no calls")  # the problems that a warm start is for


@dataclass(frozen=True)
class _Sample:
    rollouts: Rollouts
    with_signal: int  # groups
    metrics: Metrics
    step_seconds: float


def diagnose(setup: Setup, trainer: Trainer) -> DoctorResult:
    with (
        emptied_at_error(*setup.tensor_owners, trainer.learner),
        setup.display.working("Sampling and scoring a few groups"),
        trainer.sampling(),
    ):
        sample = _try(setup, trainer)
    likely = setup.planner.like(sample.rollouts.groups).peak_bytes(setup.memory_plan)
    peak, memory = max(likely, setup.planner.peak_bytes(setup.memory_plan)), setup.free_bytes

    found = dict(
        [
            *health.episode_problems(sample.rollouts.groups, setup.config),
            *health.lasting_problems([sample.metrics], 1),
            *health.step_problems(sample.metrics),
        ]
    )
    is_scored = sample.metrics["reward"] is not None
    awaits_warm_start = bool(setup.demonstrations and is_scored and not sample.with_signal)
    audit, is_known = _audit(setup.method)
    if awaits_warm_start:
        found = {kind: text for kind, text in found.items() if not kind.startswith(NO_SIGNAL)}
    problems = [*setup.warnings, *found.values()]
    problems += [] if is_known else audit
    if relative := [name for name, found in sample.rollouts.relative.items() if found]:
        problems.append(describe_relative(relative))
    is_explained = {"no signal", "masked", "lost"} & found.keys()
    if not (sample.with_signal or awaits_warm_start or is_explained):
        problems.append(
            "No answer that counts in the loss has an advantage. If this method masks truncated "
            "answers, raise --max-new-tokens; otherwise try --method grpo."
        )
    if not setup.learning_rate.first:
        problems.append("--lr is 0, so no weight can move. Leave it out, or raise it.")
    if peak > memory:
        problems.append(
            f"Training may need {gigabytes(peak)}, and {gigabytes(memory)} are free. Use "
            "--lora-rank 16, --base-precision nf4, a lower --memory-budget or a smaller --model."
        )
    sound = not sample.metrics["skipped_updates"]
    can_learn = bool(
        (sample.with_signal or awaits_warm_start) and setup.learning_rate.first and sound
    )

    lines = _findings(setup, sample) + (audit if is_known else [])
    if setup.demonstrations:
        count = len(setup.demonstrations)
        lines.append(f"Warm start: {count} demonstrations. The figures above are from before it.")
    lines.append(
        f"Estimated memory: about {gigabytes(likely)} for answers like these, and "
        f"{gigabytes(peak)} at full length; {gigabytes(memory)} are free"
    )
    lines += ["", *(f"Problem: {problem}" for problem in problems)]
    lines.append(_conclusion(setup, sample) if can_learn else "This run cannot learn as it is.")
    return DoctorResult("\n".join(lines), can_learn, tuple(problems))


def _audit(method: Method) -> tuple[list[str], bool]:
    """(what `grpo check` says of a user's loss, whether it knows that loss)"""
    if not (loss := method.whole_loss):
        return [], True
    try:
        return [f"Audit of {loss.name}: {check_loss(loss.function)}"], True
    except (LossFault, UserError) as error:
        return [
            f"The audit of {loss.name} found this, which a new method may intend. {error}"
        ], False


def _conclusion(setup: Setup, sample: _Sample) -> str:
    """A reward for the format alone is enough for a signal, and teaches nothing but the format."""
    if not sample.with_signal:
        return "No group has a signal yet, so GRPO can learn only if the warm start gives it one."
    groups = [group for group in sample.rollouts.groups if not group.is_zero_variance]
    masks_truncated = setup.method.objective.mask_truncated
    groups = [g for g in groups if not (masks_truncated and all(e.truncated for e in g.episodes))]
    first = groups[0].episodes[0]
    weights = zip(first.rewards, first.reward_weights or repeat(1), strict=False)
    wanted = [name for name, weight in weights if weight]
    if setup.config.agent and sample.metrics["reward/agent"] is None:  # it leaves that to others
        wanted.remove("agent")
    learned = [n for n in wanted if any(varies(e.rewards[n] for e in g.episodes) for g in groups)]
    if learned == wanted:
        return "This run can learn."
    return (
        "Only a part of this job can be learned. "
        f"Rewards that can: {', '.join(learned) or 'none on its own'}. "
        f"Rewards that cannot, as they are: {', '.join(n for n in wanted if n not in learned)}."
    )


def _try(setup: Setup, trainer: Trainer) -> _Sample:
    config, method, start = setup.config, setup.method, time.perf_counter()
    rollouts, with_signal, at_once = Rollouts([]), 0, min(AT_ONCE, config.prompts_per_step)
    while (first := len(rollouts.groups)) < (ENOUGH if with_signal else MOST):
        prompts = trainer.take(first, at_once)
        untested = Evaluator(setup, rollouts.relative).untested
        options = RolloutOptions(config.group_size, setup.first_state, first, test=untested)
        rollouts += setup.collector.collect(prompts, options)
        require_some_played(rollouts.groups)
        trained = [trainer.with_subset(group).trained for group in rollouts.groups]
        with_signal = sum(signals := _signals(trainer, trained))
        if time.perf_counter() - start > SECONDS and len(rollouts.groups) >= AT_ONCE:
            break
    sampling_seconds = (time.perf_counter() - start) / len(rollouts.groups)
    if config.eval_reward:
        Evaluator(setup, rollouts.relative).test_rewards()

    start = time.perf_counter()
    indices = sorted(range(len(signals)), key=lambda index: not signals[index])
    timed = [trained[index] for index in indices[:at_once]]
    stats = _gradient_stats(trainer, timed)
    update_seconds = (time.perf_counter() - start) / at_once * config.updates_per_batch

    metrics = (
        {"step": 1} | sample_metrics(rollouts) | update_metrics([stats], method.needs_reference)
    )
    flat = metrics["tied_fraction"] or 0
    rounds = sum(flat**n for n in range(method.objective.resample_rounds + 1))  # on average
    with_pass = 1 if method.needs_reference else (1 - flat) * rounds
    per_group = sampling_seconds * rounds + update_seconds * with_pass
    return _Sample(rollouts, with_signal, metrics, per_group * config.prompts_per_step)


def _signals(trainer: Trainer, groups: list[Group]) -> list[bool]:
    """For each group: whether the rewards give an advantage to an episode that is in the loss."""
    masks = trainer.method.objective.mask_truncated
    return [
        not group.is_zero_variance
        and any(a and not (masks and e.truncated) for a, e in zip(row, group.episodes, strict=True))
        for group, row in zip(groups, _advantages(trainer, groups), strict=True)
    ]


def _advantages(trainer: Trainer, groups: list[Group]) -> Table:
    """Without any KL cost. They may depend on the whole batch, so each has the run's size."""
    size, count = trainer.config.prompts_per_step, len(groups)
    no_kl = np.zeros(size * trainer.config.trained_group_size)
    batches = [[groups[(i + n) % count] for n in range(size)] for i in range(0, count, size)]
    return np.concatenate([trainer.advantages(batch, no_kl) for batch in batches])[:count]


def _gradient_stats(trainer: Trainer, groups: list[Group]) -> UpdateStats:
    """Take the gradient with no row skipped, and drop it."""
    learner, method = trainer.learner, trainer.method
    batch = learner.prepare(groups, method.objective, loss_fn=method.whole_loss)
    stats = learner.forward_backward(batch, _advantages(trainer, groups).ravel(), skip_zeros=False)
    stats.optim = OptimStats(learner.clip_gradient())
    learner.optimizer.zero_grad()
    return stats


def _findings(setup: Setup, sample: _Sample) -> list[str]:
    metrics, groups, config = sample.metrics, sample.rollouts.groups, setup.config
    example = min(groups, key=lambda group: group.is_zero_variance)
    ranked = sorted(example.episodes, key=lambda a: (a.reward is None, -(a.reward or 0)))
    del ranked[SHOWN_ANSWERS // 2 : -SHOWN_ANSWERS // 2]
    lines = [
        prompt_line(example),
        *answer_lines(replace(example, episodes=ranked)),
        "",
        f"Groups with a signal: {sample.with_signal} of {len(groups)} "
        f"({sample.with_signal / len(groups):.0%}), at {config.group_size} answers each",
    ]
    for name in reward_names(groups):
        level, spread = metrics[f"reward/{name}"], metrics[f"spread/{name}"]
        seen = (
            "no scores" if level is None else f"mean {level:.3g}, spread within groups {spread:.3g}"
        )
        lines.append(f"Reward {name}: {seen}")
    if config.has_episodes:
        lines += _episode_lines(groups)
    gap = metrics["sampler_gap"]
    minutes = sample.step_seconds * config.steps / 60
    return [
        *lines,
        f"Truncated: {metrics['truncated_fraction']:.0%} of answers, at "
        f"{config.max_new_tokens} tokens; the mean length is {metrics['answer_tokens']:.1f}",
        "Engine and learner: "
        + ("not compared" if gap is None else f"{gap:.1g} apart in log-probability, on average"),
        f"Estimated time: {sample.step_seconds:.1f} s for each step and {minutes:.1f} min for "
        f"{config.steps}, without evaluation",
    ]


def _episode_lines(groups: list[Group]) -> list[str]:
    episodes = episodes_of(groups)
    played = [episode.conversation for episode in episodes if episode.conversation]
    endings = Counter(each.ending for each in played).most_common()
    calls, malformed = sum(e.tool_calls for e in played), sum(e.malformed_calls for e in played)
    return [
        f"Turns: {fmean(len(episode.turns) for episode in episodes):.1f} in an episode. Endings: "
        + ", ".join(f"{ending} {count / len(played):.0%}" for ending, count in endings),
        f"Tool calls: {calls}, in {fmean(bool(e.tool_calls) for e in played):.0%} of episodes; "
        f"{malformed} did not parse, and {sum(e.tool_errors for e in played) - malformed} others "
        "ended in an error",
    ]
