"""The settings that select a GRPO variant. docs/methods.md gives the formula for each value."""

import math
from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True, repr=False)
class Settings:
    """The defaults are the original GRPO."""

    advantage: str = "group_std"
    std_ddof: int = 0
    std_eps: float = 1e-8
    reward_weights: tuple[float, ...] = ()  # empty: 1 for each reward

    level: str = "token"

    surrogate: str = "clip"
    clip_low: float = 0.2
    clip_high: float = 0.2
    min_ratio: float = 0.0
    max_ratio: float = math.inf
    tau_pos: float = 1.0
    tau_neg: float = 1.05
    kappa_pos: float = 2.0
    lambda_pos: float = 3.0
    kappa_neg: float = 3.0
    lambda_neg: float = 2.0
    eta: float = 0.1

    kl: str = "k3"
    beta: float = 0.04

    aggregation: str = "sequence_mean"
    length_constant: float | None = None  # None: the padded width
    kl_aggregation: str = "same"

    mask_truncated: bool = False
    entropy_quantile: float = 1.0
    off_policy_threshold: float = math.inf
    correction: str = "none"
    correction_min: float = 0.0
    correction_max: float = math.inf
    entropy_coef: float = 0.0
    entropy_aggregation: str = "same"

    # Outside the loss.
    soft_length_share: float = 0.0
    resample_rounds: int = 0

    @property
    def kl_in_loss(self) -> bool:
        return self.beta > 0 and self.kl != "reward"

    @property
    def kl_in_reward(self) -> bool:
        return self.beta > 0 and self.kl == "reward"
