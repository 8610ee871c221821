"""CUDA graphs, which launch a decoding step's hundreds of small kernels in a few calls.

There is one for each stretch between two attention layers. Attention itself runs as it is, so the
graphs depend neither on the sequences' lengths nor on where the KV cache lies, and one capture
serves a batch size.
"""

import warnings
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from typing import Any

import torch
from torch import Tensor

from grpo.errors import describe
from grpo.models.memory import is_out_of_memory
from grpo.ops.attention import Attend
from grpo.ops.backend import DecodeStep

Call = tuple[Any, tuple[Tensor, ...], Tensor]  # of attention: (its layer, its inputs, its output)


class CudaGraphs:
    def __init__(self, device: torch.device) -> None:
        self._device, self.failure, self._is_checked = device, "", False
        self._alive: weakref.WeakSet[Any] = weakref.WeakSet()

    def capture(self, step: DecodeStep) -> DecodeStep:
        if self.failure:
            return step
        try:
            with self.side_stream():
                # Libraries set up their workspaces at first use, which no graph may do.
                with self._forbidding_waits():
                    step(lambda _, first, *others: torch.zeros_like(first))
                graphs, calls, result = self._record(step)
        except RuntimeError as error:
            if is_out_of_memory(error):
                raise
            self.failure = describe(error).splitlines()[0]
            return step  # any other error comes again when it runs as it is

        def replay(attend: Attend) -> Tensor:
            for graph, (layer, inputs, output) in zip(graphs, calls, strict=False):
                graph.replay()
                output.copy_(attend(layer, *inputs))
            graphs[-1].replay()
            return result

        return replay

    def new_graph(self) -> Any:
        return torch.cuda.CUDAGraph()

    @contextmanager
    def side_stream(self) -> Iterator[None]:
        """The default stream cannot be captured."""
        with torch.cuda.device(self._device):
            own, side = torch.cuda.current_stream(), _side_stream(torch.cuda.current_device())
            torch.cuda.synchronize()
            with torch.cuda.stream(side):
                yield
            own.wait_stream(side)

    def _record(self, step: DecodeStep) -> tuple[list[Any], list[Call], Tensor]:
        """Not by `torch.cuda.graph`, which empties the allocator's cache at every capture."""
        graphs, calls = list[Any](), list[Call]()

        def begin() -> None:
            # Graphs that are never replayed at the same time can share their memory.
            pool = next((graph.pool() for graph in self._alive), None)
            graphs.append(self.new_graph())
            # NCCL's watchdog thread goes on calling CUDA meanwhile.
            graphs[-1].capture_begin(pool=pool, capture_error_mode="thread_local")

        def end() -> None:
            graphs[-1].capture_end()
            self._alive.add(graphs[-1])

        def pause(layer: Any, *inputs: Tensor) -> Tensor:
            end()
            calls.append((layer, inputs, inputs[0].new_empty(inputs[0].shape)))
            begin()
            return calls[-1][2]

        torch.clear_autocast_cache()  # a graph must make its own casts: those may be freed
        begin()
        try:
            result = step(pause)
        except BaseException:
            with suppress(RuntimeError):
                end()
            raise
        finally:
            torch.clear_autocast_cache()
        end()
        return graphs, calls, result

    @contextmanager
    def _forbidding_waits(self) -> Iterator[None]:
        """Dynamic RoPE, for one, reads a value on the host. That would spoil a capture for good.

        The switch holds for the whole process, so it is used once, at load, when no tool runs.
        """
        if self._is_checked:
            yield
            return
        self._is_checked, mode = True, torch.cuda.get_sync_debug_mode()
        with warnings.catch_warnings(action="ignore"):  # torch calls it a prototype
            torch.cuda.set_sync_debug_mode("error")
        try:
            yield
        finally:
            torch.cuda.set_sync_debug_mode(mode)


@cache
def _side_stream(index: int) -> torch.cuda.Stream:
    """One for each card, since cuBLAS keeps a workspace for every stream that it has seen."""
    return torch.cuda.Stream(index)
