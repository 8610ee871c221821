"""Group Relative Policy Optimization. The names below are the public API.

Importing them needs numpy alone. Calling `train`, `doctor`, `evaluate` or `compare` needs the
`train` extra.
"""

from typing import TYPE_CHECKING, Any

from grpo.check.audit import check_loss
from grpo.commands.api import compare, doctor, evaluate, policy_class, train
from grpo.config.trl import from_trl
from grpo.core.formulas import group_advantages, grpo_objective, kl_k3
from grpo.core.objective import Objective
from grpo.errors import UserError

if TYPE_CHECKING:
    from grpo.run.policy import Policy

__all__ = [
    "Objective",
    "Policy",
    "UserError",
    "check_loss",
    "compare",
    "doctor",
    "evaluate",
    "from_trl",
    "group_advantages",
    "grpo_objective",
    "kl_k3",
    "train",
]


def __getattr__(name: str) -> Any:
    if name != "Policy":
        raise AttributeError(f"module 'grpo' has no attribute {name!r}")
    return policy_class()
