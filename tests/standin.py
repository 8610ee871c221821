"""A device that is not the CPU, for machines that have none.

Its tensors lie in host memory, and each operator runs the CPU's kernel on them. Like CUDA it
refuses to mix devices and has CUDA's autocast, and like MPS it has no float64. It cannot see
kernels, graph capture or NCCL. `register` changes torch for good, so call it in a subprocess.
"""

from functools import partial

import torch
from torch._C import DispatchKey, DispatchKeySet
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

NAME = "standin"
aten = torch.ops.aten
INDEXING = (aten.index, aten.index_put_, aten.index_put, aten._index_put_impl_)
# These have no kernel for the CPU alone, and would ask a new device for one of its own.
ALSO = ("copy_", "_to_copy", "_copy_from", "convolution", "convolution_backward")
# The operators that our models use, of those that CUDA's autocast casts.
IN_16_BITS = (
    *("linear", "matmul", "mm", "addmm", "bmm", "baddbmm", "einsum"),
    *("conv1d", "conv2d", "conv3d", "scaled_dot_product_attention"),
)
IN_FLOAT32 = (
    *("exp", "log", "rsqrt", "pow.Tensor_Scalar", "softplus", "layer_norm"),
    *("softmax.int", "log_softmax.int", "cumsum", "sum", "sum.dim_IntList"),
)
_operators = torch.library.Library("aten", "IMPL")
_fallbacks = torch.library.Library("_", "IMPL")


def register():
    """Make the device known to torch, and give it."""
    _setup_privateuseone_for_python_backend(NAME)
    torch.standin.get_amp_supported_dtype = lambda: [torch.bfloat16]
    torch.standin.get_rng_state = lambda device: torch.get_rng_state()
    torch.standin.set_rng_state = lambda state, device: torch.set_rng_state(state)
    with_kernels = torch._C._dispatch_get_registrations_for_dispatch_key("CPU")
    for name in {n.removeprefix("aten::") for n in with_kernels if "aten::" in n}.union(ALSO):
        operator = _operator(name)
        only_layout = operator.is_view or operator.overloadpacket is aten.set_
        _operators.impl(name, partial(_in_place if only_layout else _run, operator), "PrivateUse1")
    _operators.impl("_has_compatible_shallow_copy_type", _can_take_data, "PrivateUse1")
    _fallbacks.fallback(torch.library.fallthrough_kernel, "AutocastPrivateUse1")
    for names, dtype in ((IN_16_BITS, torch.bfloat16), (IN_FLOAT32, torch.float32)):
        for name in names:
            _operators.impl(name, partial(_autocast, _operator(name), dtype), "AutocastPrivateUse1")
    # `deepcopy` clones a buffer's storage, which takes an allocator. Python cannot register one.
    torch.UntypedStorage.clone = _clone_storage
    return torch.device(NAME, 0)


def _operator(name):
    packet, _, overload = name.partition(".")
    return getattr(getattr(aten, packet), overload or "default")


def _in_place(operator, *args, **kwargs):
    """For an operator that reads no data."""
    return operator.redispatch(DispatchKeySet(DispatchKey.CPU), *args, **kwargs)


def _run(operator, *args, **kwargs):
    """Run the CPU's kernel on CPU tensors that share the arguments' memory."""
    if operator is aten.histc.default and not args[0].is_floating_point():  # CUDA's takes integers
        return operator(args[0].float(), *args[1:], **kwargs).to(args[0].dtype)
    _refuse_mixing(operator, args, kwargs)
    originals = {}

    def on_host(tensor):
        if tensor.is_cpu:
            return tensor
        host = torch.empty(0, dtype=tensor.dtype)
        originals[id(host)] = tensor
        return host.set_(*_layout(tensor, tensor.untyped_storage().host))

    args, kwargs = _map(on_host, args), {name: _map(on_host, x) for name, x in kwargs.items()}
    target = kwargs.get("device")
    leaves_device = target and target.type != NAME
    if target and not leaves_device:
        kwargs["device"] = torch.device("cpu")
    # Python gets `x % 2` as remainder.Tensor with a plain 2, which only remainder.Scalar takes.
    by_number = operator._overloadname == "Tensor" and isinstance(args[-1], int | float)
    result = (operator.overloadpacket if by_number else operator)(*args, **kwargs)
    if leaves_device or (operator is aten.copy_.default and id(result) not in originals):
        return result
    return _map(lambda host: _on_device(host, originals.get(id(host))), result)


def _on_device(host, tensor):
    """A result of the CPU's kernel. `tensor` is the argument that it wrote to, if any."""
    if host.dtype == torch.float64:
        raise TypeError("the stand-in device has no float64")
    if tensor is None:
        tensor = torch._C._acc.create_empty_tensor((0,), host.dtype)
    elif tensor.shape == host.shape:  # otherwise the kernel has resized it
        return tensor
    layout = _layout(host, _device_storage(host.untyped_storage()))
    return _in_place(aten.set_.source_Storage_storage_offset, tensor, *layout)


def _map(function, value):
    """Over the tensors in it. torch's `tree_map` would take most of a run's time."""
    if isinstance(value, list | tuple):
        return type(value)(_map(function, part) for part in value)
    return function(value) if isinstance(value, torch.Tensor) else value


def _can_take_data(tensor, other):
    """As between CUDA and the CPU. Otherwise `model.to(device)` would untie tied weights."""
    return not (tensor.is_meta or other.is_meta)


def _refuse_mixing(operator, args, kwargs):
    if operator.overloadpacket in (aten._to_copy, aten.copy_, aten._copy_from):
        return
    if operator.overloadpacket in INDEXING:  # an index may come from the CPU, but not go to it
        args = args[0], *args[2:3]
    tensors = []
    _map(tensors.append, (args, list(kwargs.values())))
    if any(tensor.is_cpu and tensor.ndim for tensor in tensors):
        raise RuntimeError(f"{operator} mixes the stand-in device with the CPU")


def _layout(tensor, storage):
    return storage, tensor.storage_offset(), tensor.shape, tensor.stride()


def _device_storage(host):
    device = torch.device(NAME, 0)
    storage = torch._C._construct_storage_from_data_pointer(host.data_ptr(), device, host.nbytes())
    storage.host = host  # which owns the memory
    return storage


def _clone_storage(storage, own=torch.UntypedStorage.clone):
    return _device_storage(own(storage.host)) if storage.device.type == NAME else own(storage)


def _autocast(operator, dtype, /, *args, **kwargs):
    def cast(tensor):
        return tensor.to(dtype) if tensor.is_floating_point() and not tensor.is_cpu else tensor

    with torch._C._ExcludeDispatchKeyGuard(DispatchKeySet(DispatchKey.AutocastPrivateUse1)):
        return operator(*_map(cast, args), **{name: _map(cast, x) for name, x in kwargs.items()})
