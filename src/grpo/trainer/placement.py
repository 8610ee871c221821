"""Where the trained weights live. Here every process has them all; sharding.py splits them."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import TypeVar

from torch import Tensor, nn

from grpo.models.layers import copy_with
from grpo.models.policy import Policy
from grpo.models.quantization import quantised_data
from grpo.utils.distributed import World

T = TypeVar("T")


def with_views(owner: T, model: nn.Module, trained: bool | None = None) -> T:
    """A copy of `owner`, which is `model` or holds it, whose weights are views of the model's.

    It takes no memory. Converting, moving or adapting it leaves the model as it was, but a change
    in place reaches both. `trained` says whether its weights want gradients, if not as before.
    """
    views = {}
    for weight in model.parameters():
        wanted = weight.requires_grad if trained is None else trained
        views[id(weight)] = nn.Parameter(weight.detach(), wanted and weight.is_floating_point())
    return copy_with(owner, views | quantised_data(model))


class Replicas:
    """Each process has all the weights, and takes the same optimiser step."""

    sharded = False

    def __init__(self, policy: Policy, with_reference: bool, world: World) -> None:
        self.policy, self.world = policy, world
        self.reference = policy.frozen_copy() if with_reference else None
        self.weights_change()

    def weights_change(self) -> None:
        """Call it when the policy's weights are about to."""
        self.policy.working.clear()

    def forward(self, policy: Policy, score: Callable[[], T]) -> T:
        """Run `score`, a forward pass of `policy`, which is ours or the reference."""
        return score()

    def filler_passes(self, own: int) -> int:
        """How many passes beyond its `own` this process must run, because others run more."""
        return 0

    def all_reduce(self, gradients: Sequence[Tensor]) -> None:
        self.world.all_reduce(gradients)

    @contextmanager
    def full_weights(self) -> Iterator[None]:
        """Within this, the model that was loaded holds all the current weights, to sample with."""
        yield

    def keep_full_weights(self) -> None:
        """As `full_weights`, but for good: training is over."""

    @contextmanager
    def keeping_full_weights_at_error(self) -> Iterator[None]:
        """The model may be the caller's own object, which must not be left empty."""
        try:
            yield
        except BaseException as stop:
            if self.world.all_raised(stop):
                self.keep_full_weights()
            raise
