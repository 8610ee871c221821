"""Supervised steps before GRPO: its own update, with an advantage of 1 for each demonstration."""

import math
from collections.abc import Sequence

import numpy as np

from grpo.core.objective import Objective
from grpo.errors import UserError
from grpo.records import Group, Metrics, Row
from grpo.run.loop import Trainer, row_order
from grpo.utils.display import Display

# The mean of -logp over the tokens: cross-entropy.
SUPERVISED = Objective(surrogate="reinforce", aggregation="token_mean", beta=0)


def warm_start(
    trainer: Trainer, shown: Sequence[Group], display: Display
) -> tuple[list[Metrics], list[Row]]:
    """Train the policy, and make the reference equal to it. (each step's line, the rows)"""
    learner, config, lines = trainer.learner, trainer.config, list[Metrics]()
    size = min(len(shown), config.prompts_per_step * config.group_size)
    steps = config.warm_start_steps or math.ceil(len(shown) / size)
    with display.working(f"Warm start on {len(shown)} demonstrations", steps):
        for step in range(1, steps + 1):
            indices = row_order(len(shown), config.seed, range((step - 1) * size, step * size))
            batch = learner.prepare([shown[index] for index in indices], SUPERVISED)
            stats = learner.forward_backward(batch, np.ones(size))
            grad_norm = learner.optim_step(config.warm_start_lr or 0).grad_norm
            if not math.isfinite(grad_norm):
                raise UserError(
                    f"Step {step} of the warm start had a gradient that is not finite. "
                    "Lower --warm-start-lr, or use --precision float32."
                )
            measured = {"grad_norm": grad_norm, "trained_tokens": stats.trained_tokens}
            lines.append({"step": step, "loss": stats.loss, **measured})
            display.step(lines[-1], steps)
            trainer.interrupts.check()
    learner.start_afresh()
    learned = row_order(len(shown), config.seed, range(min(steps * size, len(shown))))
    return lines, [shown[index].row for index in learned]
