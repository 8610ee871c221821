"""A device that is not the CPU, for machines that have none. As a script, it trains a step there.

Its tensors hold CPU data. Like CUDA it refuses to mix devices, and like MPS it has no float64. It
cannot see kernels, graph capture or NCCL. Registering it changes torch for good, hence the script.
"""

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode, return_and_correct_aliasing
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

aten = torch.ops.aten
TRANSFERS = (aten._to_copy, aten.copy_)
INDEXING = (aten.index, aten.index_put_, aten.index_put, aten._index_put_impl_)


class OnDevice(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, held):
        if held.dtype == torch.float64:
            raise TypeError("the stand-in device has no float64")
        layout = {"strides": held.stride(), "storage_offset": held.storage_offset()}
        with torch.inference_mode(held.is_inference()):
            tensor = cls._make_wrapper_subclass(
                cls, held.shape, dtype=held.dtype, device=DEVICE, **layout
            )
        tensor.held = held
        return tensor

    def tolist(self):
        return self.held.tolist()

    def __deepcopy__(self, memo):
        copy = self.detach().clone()
        return torch.nn.Parameter(copy, self.requires_grad) if self.is_leaf else copy

    @classmethod
    def __torch_dispatch__(cls, function, types, args=(), kwargs=None):
        return run(function, args, kwargs or {})


def run(function, args, kwargs):
    tensors = [leaf for leaf in tree_leaves((args, kwargs)) if torch.is_tensor(leaf)]
    named, there = kwargs.get("device"), any(isinstance(t, OnDevice) for t in tensors)
    if not (there or (named and named.type == DEVICE.type)):
        return function(*args, **kwargs)
    with Factories():  # under inference_mode, operators arrive before they are broken down
        if (parts := function.decompose(*args, **kwargs)) is not NotImplemented:
            return parts
    if function.overloadpacket in INDEXING:  # an index may come from the CPU, but not go to it
        tensors = [args[0], *args[2:3]]
    strays = [t for t in tensors if not isinstance(t, OnDevice) and t.ndim]
    if strays and function.overloadpacket not in TRANSFERS:
        raise RuntimeError(f"{function} mixes the stand-in device with the CPU")
    inner, options = tree_map_only(OnDevice, lambda tensor: tensor.held, (args, kwargs))
    result = function(*inner, **options | ({"device": torch.device("cpu")} if named else {}))
    if (named and named.type == "cpu") or (function is aten.copy_.default and args[0].is_cpu):
        return result
    result = tree_map_only(torch.Tensor, OnDevice, result)
    if result is None or not there:
        return result
    return return_and_correct_aliasing(function, args, kwargs, result)


class Factories(TorchDispatchMode):
    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        return run(function, args, kwargs or {})


class Literals(TorchFunctionMode):
    """Tensors that are made from lists never reach the dispatcher."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if function is torch.Tensor.new_tensor:
            function, kwargs = torch.tensor, {"device": args[0].device, "dtype": args[0].dtype}
            args = args[1:]
        if function in (torch.tensor, torch.as_tensor) and kwargs.get("device"):
            return function(*args, **kwargs | {"device": None}).to(kwargs["device"])
        return function(*args, **kwargs)


def one_step(family, path, **backend):
    """The weights after sampling, the reference, a backward pass and AdamW."""
    policy = tiny_policy(family, device="cpu")
    for weight in policy.model.parameters():
        torch.utils.swap_tensors(weight, torch.nn.Parameter(weight.detach().to(DEVICE)))
    policy.model.to(DEVICE)
    episodes = sample(path.runner(policy, **backend), [(BOS, 4, 5), (BOS, *range(3, 20))], 2, 4)
    objective, reference = Objective(beta=0.1, entropy_coef=0.01), policy.frozen_copy()
    learner = Learner(policy, reference, path.logprobs, OptimizerSettings(), World())
    batch = learner.prepare([group([0, 1], episodes[:2]), group([1, 0], episodes[2:])], objective)
    stats = learner.forward_backward(batch, objective.advantages([[0, 1], [1, 0]]).ravel())
    assert learner.optim_step(1e-2, TrustRegion()).grad_norm > 0
    assert stats.sampler_gap < 1e-3
    assert all(isinstance(weight, OnDevice) for weight in learner.parameters)


if __name__ == "__main__":
    import pytest

    from grpo import Objective
    from grpo.ops import backend_for
    from grpo.ops.backend import Backend
    from grpo.run.self_test import FAST_PATH, PLAIN_PATH
    from grpo.trainer.learner import Learner
    from grpo.trainer.optimizer import OptimizerSettings, TrustRegion
    from grpo.utils.distributed import World
    from tiny import BOS, group, sample, tiny_policy

    _setup_privateuseone_for_python_backend("standin")
    torch.standin.get_amp_supported_dtype = lambda: [torch.bfloat16]
    DEVICE = torch.device("standin", 0)
    with Literals(), Factories():
        with pytest.raises(RuntimeError, match="mixes"):
            torch.ones(2, device=DEVICE) + torch.arange(2)
        with pytest.raises(TypeError, match="float64"):
            torch.ones(2, device=DEVICE).double()
        assert backend_for(DEVICE, torch.float32).static_shapes
        dynamic = Backend(DEVICE, torch.float32)
        dynamic.static_shapes = False
        one_step("llama", FAST_PATH, backend=dynamic)
        one_step("llama", FAST_PATH)
        one_step("gemma2", FAST_PATH)
        one_step("llama", PLAIN_PATH)
