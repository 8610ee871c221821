"""The rows and rewards of a job. They are checked before torch is imported, which takes seconds."""

from dataclasses import dataclass

from grpo.data import hold_out, prompt_key, read_rows
from grpo.data.sums import sum_rows
from grpo.job import Job
from grpo.records import Row
from grpo.rewards.calling import Rewards
from grpo.rewards.loading import fingerprint, load_rewards


@dataclass(frozen=True)
class Task:
    rows: list[Row]
    held_out: list[Row]
    rewards: Rewards
    reward_code: dict[str, str]  # by name: a hash of the source, or "" if there is none

    def warnings(self) -> list[str]:
        trained_on = set(map(prompt_key, self.rows))
        if overlap := [row for row in self.held_out if prompt_key(row) in trained_on]:
            return [
                f"{len(overlap)} of {len(self.held_out)} evaluation prompts are also trained on, "
                f"the first at {overlap[0].source}. A gain on them may be only memory."
            ]
        return []


def training_task(job: Job) -> Task:
    return _task(job, *_split(job))


def evaluation_task(job: Job, whole_data: bool) -> Task:
    """Every row of `data`, or else the rows that training would hold out."""
    if whole_data or job.config.eval_data is not None:
        return _task(job, [], _read(job, "data" if whole_data else "eval_data"))
    return _task(job, [], _split(job)[1])


def _task(job: Job, rows: list[Row], held_out: list[Row]) -> Task:
    functions = load_rewards(job.source("reward"))
    code = dict.fromkeys(functions, "") | fingerprint(functions)
    return Task(rows, held_out, Rewards(functions, rows, held_out), code)


def _split(job: Job) -> tuple[list[Row], list[Row]]:
    built_in = job.config.data is None
    if job.config.eval_data is None:
        return sum_rows() if built_in else hold_out(_read(job, "data"))
    return sum_rows()[0] if built_in else _read(job, "data"), _read(job, "eval_data")


def _read(job: Job, key: str) -> list[Row]:
    return read_rows(job.source(key), job.config.prompt_column)
