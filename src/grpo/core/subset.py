"""Which answers of a group to train on: the down-sampling of PODS (Xu et al., 2025)."""

from collections.abc import Sequence

import numpy as np


def max_variance_subset(rewards: Sequence[float | None], size: int) -> list[int]:
    """The indices, in order, of the `size` rewards that have the largest variance.

    That subset is always some of the lowest with the rest from the highest, so only those are
    tried. Missing rewards only fill it up. Among equal rewards, the position alone decides.
    """
    values = np.array(rewards, np.float64)
    order, scored = np.argsort(values, kind="stable"), int((~np.isnan(values)).sum())  # NaN last
    if scored <= size:
        return sorted(order[:size].tolist())
    order = order[:scored]
    shifted = values - values[order[0]]
    unit = shifted / (shifted[order[-1]] or 1)  # keeps the squares of extreme rewards in range
    candidates = (np.r_[order[:low], order[scored - size + low :]] for low in range(size))
    return sorted(max(candidates, key=lambda indices: unit[indices].var()).tolist())
