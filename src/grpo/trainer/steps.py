"""One step of GRPO: sample groups, score them, and update towards the better answers."""

import time
from dataclasses import dataclass

from grpo.data import row_order
from grpo.records import Batch, Group, Metrics, Sampling
from grpo.system.allocator import trim_heap_if_due
from grpo.trainer.metrics import sample_metrics, update_metrics
from grpo.trainer.placement import Replicas
from grpo.trainer.setup import Run
from grpo.trainer.update import Learner


@dataclass(frozen=True)
class Step:
    groups: list[Group]  # all that were sampled
    advantages: list[float | None]  # for each of their answers; None in a group that was replaced
    metrics: Metrics


def take_step(run: Run, learner: Learner, step: int, cursor: int) -> Step:
    config, start, waited = run.config, time.perf_counter(), run.world.seconds
    trim_heap_if_due(step)
    with learner.placement.whole():
        batch, kept = sample_groups(run, step, cursor, learner.objective.resample_rounds)
    run.interrupts.check()
    sampled = time.perf_counter()
    plan = learner.plan([batch.groups[place] for place in kept], config.max_new_tokens)
    planned = time.perf_counter()
    stats = learner.learn(plan, config.updates_per_batch, before_update=run.interrupts.hold)

    size = config.group_size
    advantages: list[float | None] = [None] * (len(batch.groups) * size)
    for i, place in enumerate(kept):
        advantages[place * size : (place + 1) * size] = plan.advantages[i * size : (i + 1) * size]
    metrics = (
        {"step": step} | sample_metrics(batch) | update_metrics(plan, stats, learner.objective)
    )
    if learner.objective.resample_rounds:
        metrics["resampled_groups"] = len(batch.groups) - len(kept)
        metrics["unfilled_groups"] = sum(batch.groups[place].tied for place in kept)
    end = time.perf_counter()
    times = {
        "seconds": end - start,
        "sampling_seconds": sampled - start,
        "reference_seconds": planned - sampled,
        "gradient_seconds": end - planned - stats.optimizer_seconds,
        "optimizer_seconds": stats.optimizer_seconds,
    }
    if run.world.size > 1:
        times["communication_seconds"] = run.world.seconds - waited
    return Step(batch.groups, advantages, metrics | times)


def sample_groups(run: Run, step: int, cursor: int, rounds: int) -> tuple[Batch, list[int]]:
    """(all that was sampled, the places of the groups to train on).

    For up to `rounds` further rounds, a tied group gives way to the next prompt of the data.
    """
    config, state = run.config, run.state(step - 1, cursor)
    sampling = Sampling(config.group_size, config.max_new_tokens)
    batch, kept = Batch([]), list[int]()
    for rounds_left in range(rounds, -1, -1):
        first, missing = len(batch.groups), config.prompts_per_step - len(kept)
        if not missing:
            break
        stream = range(cursor + first, cursor + first + missing)
        prompts = [run.prompts[i] for i in row_order(len(run.prompts), config.seed, stream)]
        batch += run.collector.collect(prompts, sampling, state, first)
        places = range(first, first + missing)
        kept += [place for place in places if not (rounds_left and batch.groups[place].tied)]
    return batch, kept


def answer_held_out(run: Run, placement: Replicas) -> list[Group]:
    """One greedy answer to each, always scored as at step 0: a reward may follow a schedule."""
    sampling = Sampling(1, run.config.max_new_tokens, greedy=True)
    with placement.whole(), run.display.working(f"Evaluating on {len(run.held_out)} held-out rows"):
        batch = run.collector.collect(run.held_out, sampling, run.state(0, 0))
    run.interrupts.check()
    return batch.groups
