"""A run's output: metrics, logs, the report, the terminal and the trackers. Rank 0 writes it."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from statistics import fmean

import numpy as np

from grpo.config.settings import Config
from grpo.evaluation.best import clearly_better
from grpo.evaluation.comparison import (
    NothingToJudge,
    by_reward,
    by_value,
    change_between,
    compare,
    side_by_side,
)
from grpo.records import (
    Episode,
    Group,
    Metrics,
    Rollouts,
    Row,
    Stop,
    episodes_of,
    finite,
    mean,
    reward_names,
    varies,
)
from grpo.report.page import write_report
from grpo.report.trackers import Trackers
from grpo.rewards.failures import describe_failures
from grpo.run.health import (
    STREAK,
    collapse,
    constant_answer,
    episode_problems,
    lasting_problems,
    problems_after,
)
from grpo.run.held_out import prompts_of
from grpo.run.loop import StepResult
from grpo.storage.folder import write_config
from grpo.storage.log import LogWriter
from grpo.storage.reading import read_history
from grpo.storage.schema import REPORT, Comparison, NoVerdict, Progress
from grpo.trainer.learner import update_metrics
from grpo.trainer.method import Method
from grpo.utils.display import Display

QUIET_STEPS = 100  # before a warning of the same kind is given again


class RunLogger:
    def __init__(
        self,
        config: Config,
        folder: Path,
        progress: Progress,
        before: list[Group],
        display: Display,
    ) -> None:
        """It first cuts the logs back to what they held at `progress`."""
        self._config, self._progress, self._display = config, progress, display
        self._log = LogWriter(folder, progress)
        self._log.write_held_out(before)
        write_config(folder, config)
        # A branch's health is not judged by steps on another task.
        self._history = [m for m in read_history(folder) if (m["step"] or 0) > progress.task_from]
        for name in self._log.repaired:
            self.warn(
                f"{name} was damaged or changed. Its readable lines are kept, and the report may "
                "have gaps. The training itself is not affected."
            )
        self._trackers = Trackers([], folder, {})
        if not config.begins_branch:
            self.open_trackers()

    def open_trackers(self) -> None:
        """They cannot take values back, so a branch waits until its held-out curve is final."""
        config, first, warn = self._config, self._progress.step + 1, self._display.warn
        self._trackers = Trackers(config.log_to, self._log.folder, config.stored(), first, warn)

    def close(self) -> None:
        self._trackers.close()

    def warn(self, message: str) -> None:
        self._display.warn(message)
        self._log.write_warning(self._progress.step, message)

    def step(
        self, metrics: Metrics, groups: Sequence[Group], advantages: Sequence[Sequence[float]]
    ) -> None:
        """`advantages` are those of the episodes that were trained on."""
        self._log.write_step(metrics, groups, advantages)
        self._history.append(metrics)
        if self._config.log_to:
            self._trackers.log(self._progress.step, metrics)
        self._display.step(metrics, self._config.steps)
        self._warn_of(dict(episode_problems(groups, self._config)) | problems_after(self._history))

    def _warn_of(self, problems: Mapping[str, str]) -> None:
        step, warned = self._progress.step, self._progress.warned
        for kind in [kind for kind, at in warned.items() if at + QUIET_STEPS <= step]:
            del warned[kind]
        for kind, message in problems.items():
            if kind not in warned:
                warned[kind] = step
                self.warn(message)

    def collapse(self) -> str | None:
        return collapse(self._history, self._config.prompts_per_step)

    def warm_start(self, lines: Sequence[Metrics], rows: Sequence[Row]) -> None:
        self._log.write_warm_start(lines, prompts_of(rows))

    def evaluation(self, step: int, start: list[Group], answers: list[Group]) -> None:
        """`start` is of step 0, which comes after any warm start."""
        self._log.write_eval_answers(step, side_by_side(start, answers)[1])
        try:
            change = compare(start, answers)
        except NothingToJudge as error:  # a look on the way must not end the training
            self.warn(str(error))
        else:
            self._held_out(step, change)

    def _held_out(self, step: int, change: Comparison) -> None:
        self._log.write_eval_step(step, change)
        self._trackers.log(step, {"eval/reward": change.after})
        since = f", from {change.before:.3f}: {change.verdict}" if step else ""
        self._display.note(f"Held-out reward at step {step}: {change.after:.3f}{since}")

    def flush(self) -> None:
        self._log.flush(self._progress)

    def result(
        self,
        before: list[Group],
        warm: list[Group] | None,
        after: list[Group],
        stopped_by: Stop | None,
        no_verdict: str,
    ) -> Comparison | NoVerdict:
        """Log the end of the run. The last checkpoint holds none of it, so a run can go further.

        `no_verdict` is the reason, if there can be none.
        """
        if 0 < len(self._history) < STREAK:  # too short for these to have come up on the way
            self._warn_of(dict(lasting_problems(self._history, STREAK)))
        result = NoVerdict(reason=no_verdict) if no_verdict else self._verdict(before, warm, after)
        result.stopped_by = stopped_by
        self._log.write_held_out(*side_by_side(before, after))
        self._log.write_result(result)
        self.report()
        return result

    def _verdict(
        self, before: list[Group], warm: list[Group] | None, after: list[Group]
    ) -> Comparison:
        change = compare(before, after)
        for when, groups in (("Before", before), ("After", after)):
            if failures := describe_failures(groups):
                self.warn(f"{when} training, on the held-out rows: {failures}")
        if change.verdict == "better" and (guess := constant_answer(after)):
            self.warn(guess)
        if change.rows_scored_once:
            fix = "Have the reward give a bad answer a low score, and not None."
            if change.judge and change.judge.unjudged:
                fix = "The judge failed on some. Mend that, and --resume asks it again."
            elif any(e.failure and not e.at_fault for e in episodes_of([*before, *after])):
                fix = "Some episodes failed. Mend that, and --resume plays them again."
            self.warn(
                f"{change.rows_scored_once} rows were scored only before or only after training, "
                f"and are left out. Many such rows rule out a clear verdict. {fix}"
            )
        change.earlier = clearly_better(self._progress.peak, after)
        change.best = self._progress.best if self._config.keep_best else None
        change.rewards = by_reward(before, after)
        change.by = {name: by_value(before, after, name) for name in self._config.eval_by}
        if warm:
            change.warm_start = change_between(before, warm)
            change.grpo = change_between(warm, after)
        return change

    def report(self) -> None:
        write_report([self._log.folder], self._log.folder / REPORT)


def step_metrics(step: int, result: StepResult, method: Method, passes: int) -> Metrics:
    rollouts = result.rollouts
    metrics = {"step": step} | sample_metrics(rollouts)
    metrics |= update_metrics(result.updates, method.needs_reference, passes)
    metrics["staleness"] = result.staleness
    if method.objective.resample_rounds:
        metrics["resampled_groups"] = sum(group.replaced for group in rollouts.groups)
        metrics["unfilled_groups"] = sum(group.is_zero_variance for group in rollouts.kept)
    return metrics | result.seconds


def sample_metrics(rollouts: Rollouts) -> Metrics:
    groups, episodes = rollouts.groups, episodes_of(rollouts.groups)
    names = reward_names(groups)
    logp = [logp for episode in episodes for logp in episode.sampler_logp]
    return finite(
        {
            "reward": mean(episode.reward for episode in episodes),
            **{f"reward/{n}": mean(e.named_rewards.get(n) for e in episodes) for n in names},
            **{f"spread/{n}": mean(_spread(group, n) for group in groups) for n in names},
            "truncated_fraction": fmean(episode.truncated for episode in episodes),
            "tied_fraction": fmean(group.is_zero_variance for group in groups),
            "unscored_fraction": fmean(episode.reward is None for episode in episodes),
            "answer_tokens": len(logp) / len(episodes),
            "entropy": -fmean(logp),  # the tokens were drawn from the policy, so this estimates it
            **_conversation_metrics(episodes),
            **{f"logged/{name}": mean(values) for name, values in rollouts.logged_metrics.items()},
        }
    )


def _conversation_metrics(episodes: Sequence[Episode]) -> Metrics:
    conversations = [episode.conversation for episode in episodes if episode.conversation]
    if not conversations:
        return {}
    return {
        "turns": fmean(len(episode.turns) for episode in episodes),
        "tool_calls": fmean(each.tool_calls for each in conversations),
        "tool_errors": fmean(each.tool_errors for each in conversations),
        "malformed_calls": fmean(each.malformed_calls for each in conversations),
        "failed_fraction": fmean(bool(episode.failure) for episode in episodes),
    }


def _spread(group: Group, name: str) -> float | None:
    """One reward's standard deviation within the group."""
    rewards = [x for e in group.episodes if (x := e.named_rewards.get(name)) is not None]
    if not rewards:
        return None
    if name not in group.episodes[0].rewards:  # an agent's: left out, it adds 0 to their sum
        rewards = [e.parts.get(name) or 0.0 for e in group.episodes if e.parts]
    return float(np.std(rewards)) if varies(rewards) else 0.0
