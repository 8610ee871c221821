"""What a branch changes, and what follows from that. It is all known before the model loads."""

import os
from dataclasses import dataclass
from pathlib import Path

from grpo.config.settings import JUDGE_CODE, LIMITS, PROMPTING, SCORING, Config, run_and_step
from grpo.errors import UserError
from grpo.run.job import Job, Task
from grpo.run.schedule import follow_resumes
from grpo.storage.changes import (
    FREE,
    ROUNDING_ONLY,
    branch_changes,
    describe_change,
    require_fixed,
)
from grpo.storage.folder import last_fork
from grpo.storage.parent import Parent, find_parent, require_outside
from grpo.storage.schema import BRANCHING, Fork, Progress

EPISODES = {"tools", "mcp", "environment", "agent", "max_turns"}
# The settings that make other answers to the held-out rows, or other scores for them.
ANSWERING = EPISODES | {*PROMPTING, *LIMITS, "eval_data", "image_column"}
JUDGE = set(JUDGE_CODE)
JUDGING = JUDGE | {*SCORING, "eval_reward"}
REWARDS = {"reward", "reward_weight"}
NOT_TRAINING = {*FREE, *ROUNDING_ONLY, "eval_data", "keep_best"} - JUDGE


@dataclass(frozen=True)
class Branch:
    parent: Parent
    fork: Fork
    progress: Progress  # the parent's, to go on from
    config: Config

    @property
    def prompts_otherwise(self) -> bool:
        return self._changes(ANSWERING - set(LIMITS) | {"data", "stop"})

    @property
    def answers_otherwise(self) -> bool:
        """Whether the starting model must answer the held-out rows again."""
        return self._changes(ANSWERING | {"precision", "engine"})

    @property
    def judges_otherwise(self) -> bool:
        """Whether the parent's held-out scores mean something else than the branch's."""
        return self._changes(ANSWERING | JUDGING | (set() if self.config.eval_reward else REWARDS))

    @property
    def trains_otherwise(self) -> bool:
        return bool(self.fork.changed.keys() - NOT_TRAINING) or self.config.restart_schedule

    def notes(self) -> list[str]:
        changes = [f"  {describe_change(key, *pair)}" for key, pair in self.fork.changed.items()]
        lines = [f"Branching from {self.fork.parent} after step {self.fork.step}.", *changes]
        if self._changes({"data"}):
            lines.append("The training rows differ, so a first pass over them begins here.")
        if self.judges_otherwise:
            lines.append("The starting model is judged again, as this branch will be.")
        if self.config.steps == self.fork.step:
            lines.append(f"No step is left to train: --steps {self.fork.step} counts the parent's.")
        return lines

    def _changes(self, keys: set[str]) -> bool:
        return not keys.isdisjoint(self.fork.changed)


def chosen_parent(config: Config) -> Parent | None:
    """None unless the command begins a branch. These checks come before anything is written."""
    if config.from_ is None:
        return None
    if config.resume:
        _require_branch_of(Path(str(config.out)), config.from_)
        return None
    parent = find_parent(config.from_)
    require_outside(parent, config)
    require_fixed(parent.progress.origin, config)
    return parent


def plan_branch(job: Job, task: Task, parent: Parent, progress: Progress) -> tuple[Job, Branch]:
    """The job with its number of steps, and the branch. `progress` becomes the branch's."""
    origin, step = progress.origin, progress.step
    changed = branch_changes(origin, job.portable_config(), task.hashes())
    if "data" in changed:
        progress.cursor = 0
    if changed.keys() & {"data", "prompts_per_step"}:
        progress.epochs_from = step, progress.cursor
    if changed.keys() & (REWARDS | EPISODES | JUDGE | {"data", "answer_column"}):
        progress.task_from, progress.warned = step, {}
    if changed.keys() & (EPISODES | {"max_new_tokens", "prompts_per_step", "group_size"}):
        origin.memory_plan = None
    progress.pinned = []

    job = job.for_task(task, progress.epochs_from)
    follow_resumes(progress, parent.latest, job.config)
    config, lengths = job.config, (origin.settings["steps"], job.config.steps)
    changed = {key: pair for key, pair in changed.items() if key not in ("steps", "epochs")}
    changed |= {"steps": lengths} if lengths[0] != lengths[1] else {}
    # The parent may have been resumed with others since that step, to no effect on its training.
    harmless = (
        set(FREE) - JUDGING - ANSWERING - ({"steps"} if config.lr_schedule != "constant" else set())
    )
    changed = {
        key: (old, new)
        for key, (old, new) in changed.items()
        if not (key in harmless and parent.settings.get(key) == new)
    }
    changed |= {"restart_schedule": (False, True)} if config.restart_schedule else {}
    fork = Fork(
        parent=os.path.normpath(parent.folder),
        step=step,
        changed=changed,
        not_held_out=task.not_held_out,
    )
    branch = Branch(parent, fork, progress, config)
    if config.steps < step + branch.trains_otherwise:
        raise UserError(
            f"The branch begins after step {step} and would end at step {config.steps}, so it "
            f"would train nothing. Steps count from the parent's first: use --steps {step + 1} or "
            "more."
        )
    return job, branch


def _require_branch_of(folder: Path, name: str) -> None:
    """A script may repeat a branch's command with --resume. The parent may be gone by then."""
    if not folder.is_dir() or (folder / BRANCHING).exists():
        raise UserError(f"{folder} holds no branch to resume. Leave out --resume to begin it.")
    run, step = run_and_step(name)
    fork = last_fork(folder)
    meant = [os.path.realpath(run)] if step in (None, str(fork and fork.step)) else []
    if not fork or os.path.realpath(fork.parent) not in [*meant, os.path.realpath(name)]:
        raise UserError(
            f"{folder} is no branch of {name}. Leave out --from to resume it, or leave out "
            "--resume and choose a new --out to branch."
        )
