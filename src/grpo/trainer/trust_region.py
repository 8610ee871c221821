"""The default learning rate: as high as it can be while each update changes the policy little.

No constant suits every model. Adam's first steps move each weight by the whole rate, and the rate
that one model needs can ruin another of the same size in two steps.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

MAX_KL = 0.1  # of one update: the mean k3 over its sampled tokens
MAX_GROWTH = 1.25  # of the rate, from one update to the next
MAX_CUT, ATTEMPTS = 10, 6


@dataclass
class TrustRegion:
    scale: float = 1.0  # the share of the scheduled rate that the next update starts with

    def enforce(
        self, measure: Callable[[], float], take_back: Callable[[float], None]
    ) -> tuple[float, float]:
        """Shorten the update that was just made. (the share of it that is kept, its KL)

        `measure` gives its KL as it stands, and `take_back` undoes a share of the whole update.
        """
        kept, kl = 1.0, measure()
        for _ in range(ATTEMPTS):
            if kl <= MAX_KL:
                break
            shorter = kept * _towards_target(kl)
            take_back(kept - shorter)
            kept, kl = shorter, measure()
        self.scale = min(1.0, self.scale * kept * min(MAX_GROWTH, max(1, _towards_target(kl))))
        return kept, kl


def _towards_target(kl: float) -> float:
    """A factor for the update's length. KL goes with its square, and the aim is half the limit."""
    if not math.isfinite(kl):
        return 1 / MAX_CUT
    return max(1 / MAX_CUT, math.sqrt(MAX_KL / 2 / kl)) if kl > 0 else math.inf
