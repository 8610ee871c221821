"""A run in Weights & Biases."""

import os
import sys
import uuid
from importlib import import_module
from typing import ClassVar

from grpo.report.sinks.sink import Opening, Sink

_ID = "wandb/run-id"


class WandbSink(Sink):
    fix = "Run `wandb login`, set WANDB_MODE=offline"
    quiet: ClassVar = {"WANDB_ERROR_REPORTING": "false"}

    def __init__(self, opening: Opening) -> None:
        wandb, earlier = import_module("wandb"), opening.recall(_ID)
        if not earlier:
            opening.remember(_ID, uuid.uuid4().hex)
        argv, sys.argv = sys.argv, sys.argv[:1]  # W&B would record any system prompt in it
        try:
            self._run = wandb.init(
                id=opening.recall(_ID),
                resume="allow",
                reinit="create_new",  # the caller may have a run of its own open
                project=os.environ.get("WANDB_PROJECT", "grpo"),
                name=os.environ.get("WANDB_NAME", opening.folder.name),
                dir=str(opening.folder),
                config=opening.settings,
                settings=wandb.Settings(console="off"),  # the terminal shows prompts and answers
            )
        finally:
            sys.argv = argv
        self._first_new_step = self._run.step  # W&B keeps its steps, and warns of each repeat
        self.needs_past = not (earlier and self._run.offline)  # offline, it cannot say what it has

    def log(self, step: int, values: dict[str, float]) -> None:
        if step >= self._first_new_step:
            self._run.log(values, step=step)

    def close(self, stop: BaseException | None) -> None:
        self._run.finish(exit_code=int(stop is not None))
