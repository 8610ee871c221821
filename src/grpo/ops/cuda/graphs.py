"""CUDA graphs, which launch a decoding step's hundreds of small kernels in a few calls.

There is one for each stretch between two attention layers. Attention itself runs as it is, so the
graphs depend neither on the sequences' lengths nor on where the KV cache lies, and one capture
serves a batch size.
"""

import gc
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from grpo.errors import describe
from grpo.models.memory import is_out_of_memory
from grpo.ops.attention import Attend
from grpo.ops.backend import DecodeStep

Call = tuple[Any, tuple[Tensor, ...], Tensor]  # of attention: (its layer, its inputs, its output)
LEAST_FREE_BYTES = 2**31  # on the card, for one capture


class CudaGraphs:
    def __init__(self, device: torch.device) -> None:
        self._device, self.failure, self._is_checked = device, "", False
        self._abandoned: list[Any] = []  # destroying them would break the others: see `_stream`

    def capture(self, step: DecodeStep) -> DecodeStep:
        if self.failure:
            return step
        try:
            with self.side_stream(), _without_gc():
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
            torch.cuda.synchronize()
            # Within a capture, the allocator cannot give back what it has cached for training.
            if torch.cuda.mem_get_info()[0] < LEAST_FREE_BYTES:
                torch.cuda.empty_cache()
            try:
                with torch.cuda.stream(self._stream):
                    yield
            finally:
                torch.cuda.current_stream().wait_stream(self._stream)

    @cached_property
    def _stream(self) -> torch.cuda.Stream:
        """Our own: destroying a graph frees its stream's cuBLAS workspace (pytorch 193402)."""
        return torch.cuda.Stream(self._device)

    @cached_property
    def _pool_owner(self) -> Any:
        """A graph that only keeps the memory pool of all the others alive.

        Those last for one step. A pool that ended with them would stay reserved and unused.
        """
        with torch.inference_mode(False):  # torch 2.11 makes tensors here that every graph updates
            graph = self.new_graph()
            graph.capture_begin(pool=None, capture_error_mode="thread_local")
            torch.zeros(1, device=self._device)  # an empty graph warns
            graph.capture_end()
        return graph

    def _record(self, step: DecodeStep) -> tuple[list[Any], list[Call], Tensor]:
        """Not by `torch.cuda.graph`, which empties the allocator's cache at every capture."""
        graphs, calls = list[Any](), list[Call]()
        pool = self._pool_owner.pool()  # graphs that never run at the same time can share one

        def begin() -> None:
            graphs.append(self.new_graph())
            # NCCL's watchdog thread goes on calling CUDA meanwhile.
            graphs[-1].capture_begin(pool=pool, capture_error_mode="thread_local")

        def pause(layer: Any, *inputs: Tensor) -> Tensor:
            graphs[-1].capture_end()
            calls.append((layer, inputs, inputs[0].new_empty(inputs[0].shape)))
            begin()
            return calls[-1][2]

        torch.clear_autocast_cache()  # a graph must make its own casts: those may be freed
        begin()
        try:
            result = step(pause)
        except BaseException:
            self._abandoned += graphs
            with suppress(RuntimeError):
                graphs[-1].capture_end()
            raise
        finally:
            torch.clear_autocast_cache()
        graphs[-1].capture_end()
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


@contextmanager
def _without_gc() -> Iterator[None]:
    """The collector might destroy an old graph, which CUDA forbids during a capture."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
