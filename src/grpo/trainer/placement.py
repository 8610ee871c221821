"""Where the trained weights live: whole on every process, or split over them."""

import copy
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import TypeVar

from torch import Tensor, nn

from grpo.model.policy import Policy
from grpo.system.processes import World

T = TypeVar("T")


def with_views(owner: T, model: nn.Module, trained: bool | None = None) -> T:
    """A copy of what holds `model` that takes no memory, and can change without changing it.

    Its weights are views. `trained` says whether they want gradients, if not as before.
    """
    views = {}
    for weight in model.parameters():
        wanted = weight.requires_grad if trained is None else trained
        views[id(weight)] = nn.Parameter(weight.detach(), wanted and weight.is_floating_point())
    return copy.deepcopy(owner, views)


class Replicas:
    """Each process has all the weights, and takes the same optimiser step."""

    sharded = False

    def __init__(self, policy: Policy, with_reference: bool, world: World) -> None:
        self.policy, self.world = policy, world
        self.reference = policy.frozen_copy() if with_reference else None

    def run(self, policy: Policy, score: Callable[[], T]) -> T:
        """One pass of `policy`, which is ours or the reference."""
        return score()

    def idle_passes(self, own: int) -> int:
        """How many more passes this process must run, to keep the others company."""
        return 0

    def all_reduce(self, gradients: Sequence[Tensor]) -> None:
        self.world.all_reduce(gradients)

    @contextmanager
    def whole(self) -> Iterator[None]:
        """Within this, the policy that we were given has today's weights, to sample with."""
        yield

    def hand_back(self) -> None:
        """Training is over: that policy keeps today's weights."""

    @contextmanager
    def handing_back(self) -> Iterator[None]:
        """At an error too, since the model may be the caller's own object."""
        try:
            yield
        except BaseException as stop:
            if self.world.all_raised(stop):
                self.hand_back()
            raise
