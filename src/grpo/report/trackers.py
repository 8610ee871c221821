"""Copies of the metrics for TensorBoard and Weights & Biases, through their own libraries."""

import os
import uuid
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from importlib import import_module
from pathlib import Path
from typing import Any

from grpo.errors import UserError, describe

Log = Callable[[int, dict[str, float]], None]


def require_installed(names: Sequence[str]) -> None:
    for name in names:
        if name not in _TRACKERS:
            raise UserError(f"--log-to {name!r} is no tracker. Use: {', '.join(_TRACKERS)}.")
        try:
            # Both leave a folder of their own name behind, which imports as an empty package.
            installed = import_module(name).__file__ is not None
        except ImportError:
            installed = False
        if not installed:
            raise UserError(f"--log-to {name} needs its library. Run: pip install {name}")


class Trackers:
    """`first_step` is the first step to be trained, and so above 1 when a run is resumed."""

    def __init__(
        self, names: Sequence[str], folder: Path, settings: dict[str, Any], first_step: int = 1
    ) -> None:
        require_installed(names)
        with ExitStack() as opened:  # if one cannot start, those before it are closed
            self._logs = [
                opened.enter_context(_TRACKERS[name](folder, settings, first_step))
                for name in dict.fromkeys(names)
            ]
            self._opened = opened.pop_all()

    def log(self, step: int, metrics: Mapping[str, float | None]) -> None:
        """Steps never go back. Several calls for one step add up to one row."""
        values = {k: value for k, value in metrics.items() if value is not None and k != "step"}
        for log in self._logs:
            log(step, values)

    def close(self) -> None:
        self._opened.close()


@contextmanager
def _tensorboard(folder: Path, settings: dict[str, Any], first_step: int) -> Iterator[Log]:
    from torch.utils.tensorboard import SummaryWriter

    # `purge_step` hides what a killed run logged after its last checkpoint. A new run needs one
    # too, since TensorBoard takes the first that it reads for the start, and purges nothing.
    purge_step = first_step if first_step > 1 else 0
    with SummaryWriter(str(folder / "tensorboard"), purge_step=purge_step) as writer:

        def log(step: int, values: dict[str, float]) -> None:
            for name, value in values.items():
                writer.add_scalar(name, value, step)
            writer.flush()  # or a kill would lose steps that a checkpoint already holds

        yield log


@contextmanager
def _wandb(folder: Path, settings: dict[str, Any], first_step: int) -> Iterator[Log]:
    wandb = import_module("wandb")
    id_file = folder / "wandb" / "run-id"
    if not id_file.exists() or not id_file.stat().st_size:  # a full disk leaves it empty
        id_file.parent.mkdir(exist_ok=True)
        id_file.write_text(uuid.uuid4().hex, encoding="ascii")
    try:
        run = wandb.init(
            id=id_file.read_text(encoding="ascii"),
            resume="allow",
            reinit="create_new",  # the caller may have a run of its own open
            project=os.environ.get("WANDB_PROJECT", "grpo"),
            name=os.environ.get("WANDB_NAME", folder.absolute().name),
            dir=str(folder),
            config=settings,
            settings=wandb.Settings(console="off"),  # the terminal shows prompts and answers
        )
    except wandb.Error as error:
        raise UserError(
            f"Weights & Biases did not start: {describe(error)}\n"
            "Run `wandb login`, set WANDB_MODE=offline, or leave out --log-to wandb."
        ) from None
    with run:
        first_new_step = run.step  # W&B keeps the steps it has, and warns of each repeat

        def log(step: int, values: dict[str, float]) -> None:
            if step >= first_new_step:
                run.log(values, step=step)

        yield log


_TRACKERS = {"tensorboard": _tensorboard, "wandb": _wandb}
