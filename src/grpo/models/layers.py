"""Running a model's layers in another way for a while, such as with gradient checkpointing."""

import copy
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils.checkpoint import checkpoint
from transformers.modeling_layers import GradientCheckpointingLayer

ContextFactory = Callable[[], AbstractContextManager[Any]]
Forwards = dict[nn.Module, Callable[..., Any]]
T = TypeVar("T")


@contextmanager
def replaced_forwards(forwards: Forwards, method: str = "forward") -> Iterator[None]:
    """Within this, each of these modules runs the given function in place of that method."""
    own = {module: vars(module)[method] for module in forwards if method in vars(module)}
    try:
        for module, forward in forwards.items():
            vars(module)[method] = forward
        yield
    finally:
        for module in forwards:
            vars(module).pop(method, None)
        for module, forward in own.items():
            vars(module)[method] = forward


@contextmanager
def replaced_attention(config: Any, name: str) -> Iterator[None]:
    """Within this, the model of `config` runs the attention that was registered under `name`."""
    # Not `set_attn_implementation`: it walks all modules, and each checkpointed block comes here.
    own, config._attn_implementation = config._attn_implementation, name
    try:
        yield
    finally:
        config._attn_implementation = own


def copy_with(owner: T, replacements: dict[int, Any]) -> T:
    """A deep copy of a model, or of what holds one. `replacements` are for weights, by id."""
    with _DetachComputed():
        return copy.deepcopy(owner, replacements)


class _DetachComputed(TorchFunctionMode):
    """`deepcopy` refuses a tensor that was computed from a weight, and peft keeps some."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is Tensor.__deepcopy__ and not args[0].is_leaf:
            return args[0].detach()
        return func(*args, **kwargs or {})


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
