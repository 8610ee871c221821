"""`grpo eval`: how good is a model? Its mean reward and pass@k on some rows."""

import math
from collections.abc import Mapping, Sequence
from contextlib import closing
from dataclasses import replace
from functools import partial
from importlib.metadata import version
from pathlib import Path
from statistics import fmean
from typing import TYPE_CHECKING, Any

from grpo.commands.common import emptied_at_error, require_one_process
from grpo.commands.results import EXAMPLES, EvalResult, answer_lines, prompt_line
from grpo.config.settings import flag
from grpo.data import fingerprint
from grpo.errors import UserError
from grpo.evaluation.comparison import indices_by_value
from grpo.evaluation.scores import full_marks, mean_of_function, mean_pass_at_k, mean_reward
from grpo.records import Group, episodes_of, first_failure, reward_names
from grpo.rewards.failures import describe_failures, with_failure_rewards
from grpo.rewards.relative import describe_relative
from grpo.run.job import Job, evaluation_task, make_job
from grpo.run.torch_session import torch_session
from grpo.storage.evaluations import SavedEvaluation, free_folder, write_evaluation
from grpo.utils.display import Display
from grpo.utils.distributed import World
from grpo.utils.process import back_in

if TYPE_CHECKING:
    from grpo.run.setup import Setup


def evaluate(settings: Mapping[str, Any], pass_reward: float | None) -> EvalResult:
    require_one_process("eval")
    if pass_reward is not None and not math.isfinite(pass_reward):
        raise UserError(f"--pass-reward is {pass_reward}: it must be a finite number.")
    job, display = make_job(settings), Display()
    # The `out` in a --config is that of a run.
    out = str(job.config.out) if settings.get("out") is not None else None
    folder = free_folder(out) if out else None
    given = [key for key in ("reward", "reward_weight") if settings.get(key) is not None]
    if given and job.config.eval_reward and settings.get("eval_reward") is None:
        raise UserError(
            f"{flag(given[0])} would have no effect, since this job scores held-out rows with "
            f"{', '.join(job.config.eval_reward)}. Leave it out, or pass --eval-reward."
        )
    # A run's settings say how to adapt and store its starting model. Any other is taken as it is.
    as_it_is: dict[str, Any] = {"lora_rank": None, "lora_alpha": None, "lora_targets": []}
    as_it_is |= {"max_staleness": 0, "out": None}
    if settings.get("base_precision") is None and _is_another_model(job, settings):
        as_it_is["base_precision"] = "auto"
    job = replace(job, config=job.config.model_copy(update=as_it_is), warnings=[])
    whole_data = settings.get("data") is not None and settings.get("eval_data") is None
    with closing(evaluation_task(job, whole_data)) as task, torch_session():
        from grpo.run.setup import load, on_a_copy

        with back_in(job.folder):
            setup = load(on_a_copy(job), task, display, World())
        with closing(setup), emptied_at_error(*setup.tensor_owners):
            for warning in setup.warnings:
                display.warn(warning)
            _prepare_engine(setup)
            result, greedy, sampled = _measure(setup, pass_reward)
    if not (out and folder):
        return result
    scores = SavedEvaluation(
        grpo=version("grpo"),
        reward=result.reward,
        sampled_reward=result.sampled_reward,
        pass_at_k=result.pass_at_k,
        pass_reward=pass_reward,
        rows=result.rows,
        group_size=job.config.group_size,
        held_out=fingerprint(task.held_out),
        scoring=task.scoring,
        not_held_out=task.not_held_out,
    )
    config = job.portable_config()
    if whole_data:  # so that its config.toml gives the same rows again
        config = config.model_copy(update={"eval_data": config.data})
    try:
        write_evaluation(folder, scores, config, greedy, sampled)
    except UserError:
        display.result(str(result))  # the scores, at least, are not lost
        raise
    shown = Path(out) if Path(out).resolve() == folder else folder  # a reward may call os.chdir
    return replace(result, _text=f"{result}\nSaved in {shown}", folder=shown)


def _prepare_engine(setup: "Setup") -> None:
    """Servers that have a run's starting model get the weights of the one to evaluate."""
    import torch

    from grpo.models.lora import own_weights
    from grpo.trainer.logprobs import of_each_episode
    from grpo.utils import aio

    if not setup.engine_check:
        return
    policy, servers = setup.policy, setup.engine_check.engine.servers
    has_it = all(server.began_with(policy.published.source) for server in servers)
    if not (has_it and setup.is_served_as_loaded):
        own = set(own_weights(policy.adapter)) if policy.adapter else None
        weights = [(n, w) for n, w in policy.model.named_parameters() if own is None or w in own]
        aio.run(setup.collector.engine.update_weights(weights, 0))
    with torch.no_grad():
        setup.engine_check(partial(of_each_episode, setup.path.logprobs(setup.policy)))


def _is_another_model(job: Job, settings: Mapping[str, Any]) -> bool:
    """Than the one that its --config names."""
    if settings.get("config") is None or settings.get("model") is None:
        return False
    own = make_job({key: value for key, value in settings.items() if key != "model"})
    return own.portable_config().model != job.portable_config().model


def _measure(
    setup: "Setup", pass_reward: float | None
) -> tuple[EvalResult, list[Group], list[Group]]:
    """(the scores, the greedy answers, the sampled ones)"""
    from grpo.rollout.collector import RolloutOptions
    from grpo.run.evaluator import Evaluator

    config, size, state = setup.config, setup.config.group_size, setup.first_state
    collector = setup.eval_collector
    with setup.display.working(f"Sampling {size} answers for each of {len(setup.held_out)} rows"):
        options = RolloutOptions(
            size, state, evaluates=True, test=collector.rewards.may_be_relative
        )
        rollouts = collector.collect(setup.held_out, options)
    evaluator = Evaluator(setup, rollouts.relative)
    greedy = evaluator.answer()
    if evaluator.left_out and not evaluator.has_a_reward:
        raise UserError(describe_relative(evaluator.left_out))
    if evaluator.left_out:
        setup.display.warn(describe_relative(evaluator.left_out))
    both = with_failure_rewards(
        greedy + evaluator.without_relative(rollouts.groups), evaluates=True
    )
    greedy, sampled = both[: len(setup.held_out)], both[len(setup.held_out) :]
    if (reward := mean_reward(greedy)) is None:
        cause = first_failure(greedy) or "Have one return a number."
        raise UserError(f"The rewards were None for every row. {cause}")
    sampled_reward = mean_reward(sampled)
    if failures := describe_failures(both):
        setup.display.warn(failures)
    ks = sorted({2**n for n in range(size.bit_length())} | {size})
    passes = {k: mean_pass_at_k(sampled, k, pass_reward) or 0.0 for k in ks}
    passing = "1 from each reward that applies to its row"
    if pass_reward is not None:
        passing = f"a reward of {pass_reward:g} or more"
    elif len(marks := set(map(full_marks, sampled))) == 1:
        passing = f"a reward of {max(marks):g} or more"

    lines = [line for g in greedy[:EXAMPLES] for line in (prompt_line(g), *answer_lines(g))]
    lines += [
        "",
        f"Mean reward of {config.model} on {len(greedy)} rows:",
        f"  greedy   {_summary(reward, greedy)}",
        f"  sampled  {_summary(sampled_reward, sampled)}, "
        f"{size} answers for each row at temperature {config.temperature:g}",
        *_part_lines(greedy, config.eval_by),
        f"An answer passes with {passing} (--pass-reward):",
        *(f"  pass@{k:<{len(str(size))}}  {rate:.3f}" for k, rate in passes.items()),
    ]
    return (
        EvalResult("\n".join(lines), reward, sampled_reward, passes, len(greedy)),
        greedy,
        sampled,
    )


def _part_lines(greedy: Sequence[Group], columns: Sequence[str]) -> list[str]:
    names = reward_names(greedy)
    means = {name: mean_of_function(greedy, name) for name in names if len(names) > 1}
    for column in columns:
        for value, indices in indices_by_value([group.row for group in greedy], column).items():
            label = f"{column} = {value:.60} ({len(indices)} rows)"
            means[label] = mean_reward([greedy[index] for index in indices])
    lines = [f"  {name}: {mean:.3f}" for name, mean in means.items() if mean is not None]
    return ["The greedy answers, in parts:", *lines] if lines else []


def _summary(reward: float | None, groups: Sequence[Group]) -> str:
    episodes = episodes_of(groups)
    unscored = fmean(episode.reward is None for episode in episodes)
    failed = fmean(episode.at_fault for episode in episodes)
    return (
        f"{'none' if reward is None else f'{reward:.3f}'}  "
        f"({fmean(episode.truncated for episode in episodes):.0%} truncated"
        + (f", {failed:.0%} failed" if failed else "")
        + (f", {unscored:.0%} unscored and left out)" if unscored else ")")
    )
