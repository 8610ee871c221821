"""The lifetimes of CUDA graphs. tests/inference/test_static.py has what they compute."""

import gc
import weakref
from contextlib import nullcontext

import torch

from grpo.ops.cuda.graphs import CudaGraphs


def test_every_step_captures_into_one_pool_that_stays_alive_with_the_collector_off():
    pools, owners = [], weakref.WeakSet()

    class Graph:
        def capture_begin(self, pool, capture_error_mode):
            assert not gc.isenabled()
            self.own = pool or object()
            pools.append(self.own)
            owners.add(self)

        def capture_end(self):
            pass

        def pool(self):
            return self.own

    graphs = CudaGraphs(torch.device("cpu"))
    graphs.new_graph, graphs.side_stream, graphs._is_checked = Graph, nullcontext, True
    for _ in range(3):
        graphs.capture(lambda attend: attend(None, torch.ones(1)))  # and the result is dropped
        assert len(owners) == 1
    assert len(set(pools)) == 1
    assert gc.isenabled()
