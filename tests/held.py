"""Count the bytes of tensors, which unlike a process's memory are the same in every run."""

import weakref

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from grpo.models.rounding import _noise


class Held(TorchDispatchMode):
    """The bytes of the tensors that were made within it and are still alive, and their `peak`."""

    def __init__(self, policy):
        super().__init__()
        earlier = *policy.model.parameters(), _noise(policy.device)  # a view is not a new tensor
        self._known = {id(tensor.untyped_storage()) for tensor in earlier}
        self._alive = self.peak = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        for tensor in tree_leaves(result):
            if torch.is_tensor(tensor) and tensor.layout == torch.strided:  # others have no storage
                self._count(tensor.untyped_storage())
        return result

    def _count(self, storage):
        if id(storage) not in self._known:
            self._known.add(id(storage))
            self._alive += storage.nbytes()
            self.peak = max(self.peak, self._alive)
            weakref.finalize(storage, self._free, id(storage), storage.nbytes())

    def _free(self, key, size):
        self._known.remove(key)
        self._alive -= size

    def total(self):
        return self._alive
