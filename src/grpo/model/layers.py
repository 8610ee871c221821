"""Running a model's layers in another way for a while, such as with gradient checkpointing."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint
from transformers.modeling_layers import GradientCheckpointingLayer

ContextFactory = Callable[[], AbstractContextManager[Any]]


@contextmanager
def replaced_forwards(forwards: Mapping[nn.Module, Callable[..., Any]]) -> Iterator[None]:
    """Within this, each of these modules runs the given function in place of its `forward`."""
    own = {module: vars(module)["forward"] for module in forwards if "forward" in vars(module)}
    try:
        for module, forward in forwards.items():
            vars(module)["forward"] = forward
        yield
    finally:
        for module in forwards:
            vars(module).pop("forward", None)
        for module, forward in own.items():
            vars(module)["forward"] = forward


def blocks(model: nn.Module) -> list[nn.Module]:
    """The layers that transformers marks as fit for checkpointing."""
    return [module for module in model.modules() if isinstance(module, GradientCheckpointingLayer)]


def checkpointed(
    model: nn.Module, enabled: bool, setting: ContextFactory = nullcontext
) -> AbstractContextManager[None]:
    """Within this, each block keeps only its input, and runs again in the backward pass.

    By then the caller's contexts have ended, so a block enters `setting` each time it runs.
    transformers' own switch works only in train mode, which would turn dropout on.
    """
    if not (enabled and torch.is_grad_enabled()):
        return nullcontext()

    def forward(own: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        def run(*inputs: Any) -> Any:
            with setting():
                return own(*inputs, **kwargs)

        return checkpoint(run, *args, use_reentrant=False)

    return replaced_forwards({block: partial(forward, block.forward) for block in blocks(model)})
