"""Objectives and batches that reach every branch of the loss."""

import math
from itertools import cycle

import numpy as np
from hypothesis import strategies as st

from grpo import Objective
from grpo.core.loss import SURROGATES
from grpo.core.rules import CHOICES

PAIRS = [(name, level) for name, entry in SURROGATES.items() for level in entry.levels]
AXES = ["kl", "aggregation", "kl_aggregation", "entropy_aggregation", "correction"]
NUMBERS = {  # the first of each is unlike its default and its neighbours
    "clip_low": [0.1, 0.002, 1.5, math.inf],
    "clip_high": [0.15, 0.003, math.inf],
    "min_ratio": [0.8, 0],
    "max_ratio": [1.3, 1.05, 3, math.inf],
    "tau_pos": [0.7, 3],
    "tau_neg": [1.9, 1],
    "kappa_pos": [1.5, 0],
    "lambda_pos": [0.6, 3],
    "kappa_neg": [0.5, 3],
    "lambda_neg": [0.9, 2],
    "eta": [0.7, 0],
    "beta": [0.3, 0],
    "length_constant": [11, None],
    "mask_truncated": [True, False],
    "entropy_quantile": [0.7, 1, 0.5, 0],
    "off_policy_threshold": [0.05, math.inf],
    "correction_min": [0.7, 0],
    "correction_max": [1.4, math.inf],
    "entropy_coef": [0.2, 0],
}


def objective_of(pair, **settings):
    """Without the settings that these choices do not read."""
    return Objective._from_settings(settings | {"surrogate": pair[0], "level": pair[1]}, {})


_turns = {name: cycle(CHOICES[name]) for name in AXES}
EVERY_CHOICE = [
    objective_of(
        pair,
        **{name: next(turn) for name, turn in _turns.items()},
        **{name: values[0] for name, values in NUMBERS.items()},
    )
    for pair in PAIRS
]


def objectives():
    choices = {name: list(CHOICES[name]) for name in AXES} | NUMBERS
    drawn = {name: st.sampled_from(values) for name, values in choices.items()}
    return st.builds(objective_of, st.sampled_from(PAIRS), **drawn)


def random_batch(seed, shape=(8, 6), spread=0.3, per_token=False, lengths=None):
    """(the five arguments, the extras). Without `lengths`, rows have holes and may be empty."""
    rng = np.random.default_rng(seed)
    if lengths is None:
        mask = rng.random(shape) < rng.choice([0, 0.6, 0.8, 1, 1], (shape[0], 1))
    else:
        mask = np.arange(max(lengths)) < np.c_[lengths]
    shape, rows = mask.shape, len(mask)

    def near(logp):
        return -abs(logp + spread * rng.normal(size=shape))

    logp = -0.05 - rng.exponential(size=shape)
    batch = {"logp": near(logp), "old_logp": near(logp), "ref_logp": near(logp), "mask": mask}
    size = shape if per_token else rows
    batch["advantages"] = rng.normal(size=size) * (rng.random(size) < 0.9)
    return batch, {
        "truncated": rng.random(rows) < 0.2,
        "entropy": rng.exponential(size=shape).round(1) + 0.1,  # with ties
        "sampler_logp": np.where(rng.random(shape) < 0.1, np.nan, near(batch["old_logp"])),
        "group_size": 2,
    }


def batches(spreads=(0, 0.003, 0.3, 0.8), per_token=False):
    return st.builds(
        random_batch,
        st.integers(0, 9999),
        st.sampled_from([(8, 6), (2, 1), (4, 3)]),
        st.sampled_from(spreads),
        st.booleans() if per_token else st.just(False),
    )
