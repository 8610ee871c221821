"""The backend for CUDA: torch's own kernels, and graphs that launch a decoding step in one call."""

import warnings
from collections.abc import Callable
from functools import cache

import torch
from torch import Tensor

from grpo.models.memory import is_out_of_memory
from grpo.models.policy import attention_kernels
from grpo.ops.backend import Backend


class CudaBackend(Backend):
    least_block = 1024  # a call costs more than the masked pairs of a larger block

    @classmethod
    def is_available(cls, device: torch.device, dtype: torch.dtype) -> bool:
        return device.type == "cuda"

    def sdpa(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        mask: Tensor,
        scale: float,
        low_memory: bool,
    ) -> Tensor:
        with attention_kernels(self.device):  # the backward pass may run this again
            return super().sdpa(query, key, value, mask, scale, low_memory)

    def graphed(self, step: Callable[[], Tensor]) -> Callable[[], Tensor]:
        with torch.cuda.device(self.device):
            own, side = torch.cuda.current_stream(), _side_stream(torch.cuda.current_device())
            side.wait_stream(own)
            with torch.cuda.stream(
                side
            ):  # libraries set up their workspaces, which no graph may do
                capturable = _runs_without_waiting(step)
            own.wait_stream(side)
            if not capturable:
                return step
            graph = torch.cuda.CUDAGraph()
            # NCCL's watchdog thread goes on calling CUDA meanwhile.
            with torch.cuda.graph(graph, stream=side, capture_error_mode="thread_local"):
                result = step()

        def replay() -> Tensor:
            graph.replay()
            return result

        return replay


@cache
def _side_stream(index: int) -> torch.cuda.Stream:
    """One for each card, since cuBLAS keeps a workspace for every stream that it has seen."""
    return torch.cuda.Stream(index)


def _runs_without_waiting(step: Callable[[], Tensor]) -> bool:
    """Dynamic RoPE, for one, reads a value on the host. That would spoil a capture for good."""
    mode = torch.cuda.get_sync_debug_mode()
    try:
        with warnings.catch_warnings(action="ignore"):  # torch calls this switch a prototype
            torch.cuda.set_sync_debug_mode("error")
        step()
    except RuntimeError as error:
        if is_out_of_memory(error):
            raise
        return False  # any other fault comes again when the step runs as it is
    finally:
        torch.cuda.set_sync_debug_mode(mode)
    return True
