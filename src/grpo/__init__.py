"""Group Relative Policy Optimization. The names below are the public API.

Importing them needs numpy alone. Calling `train`, `doctor` or `evaluate` needs the `train` extra.
"""

from grpo.check.audit import check_loss
from grpo.commands.api import doctor, evaluate, train
from grpo.config.trl import from_trl
from grpo.core.formulas import group_advantages, grpo_objective, kl_k3
from grpo.core.objective import Objective
from grpo.errors import UserError

__all__ = [
    "Objective",
    "UserError",
    "check_loss",
    "doctor",
    "evaluate",
    "from_trl",
    "group_advantages",
    "grpo_objective",
    "kl_k3",
    "train",
]
