"""Weights, gradients and optimiser state split over the processes, by FSDP2.

Training runs on sharded copies of the model, and the original is emptied. For the local engine it
is filled again to sample, since decoding would otherwise gather every layer for every token. An
outside engine gets the weights one at a time.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, distributed, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from grpo.models.layers import blocks
from grpo.models.policy import PolicyModel, with_views
from grpo.models.streaming import whole
from grpo.trainer.learner import Learner, MicroBatch
from grpo.trainer.logprobs import Logprobs, TokenScores
from grpo.trainer.optimizer import OptimizerSettings
from grpo.utils.distributed import World
from grpo.utils.process import trim_heap_before


class FsdpLearner(Learner):
    sharded = True

    def __init__(
        self,
        policy: PolicyModel,
        with_reference: bool,
        logprobs: Callable[[PolicyModel], Logprobs],
        settings: OptimizerSettings,
        world: World,
        samples_here: bool = True,
    ) -> None:
        self.world, self._original, self._keeps_full = world, policy, False
        self.streams = not (samples_here or policy.is_adapter)
        every = dict(policy.model.named_parameters())
        self._to_sample = every if samples_here else policy.trainable()
        self._to_keep = self._to_sample if policy.shards is not None else every
        self._mesh = init_device_mesh(policy.device.type, (world.size,))
        # The reference comes first, since the policy uses up the shards that were loaded.
        reference, ref_root = self._sharded_copy(frozen=True) if with_reference else (None, None)
        sharded, root = self._sharded_copy(frozen=False)
        self._roots: tuple[Any, Any] = root, ref_root
        super().__init__(sharded, reference, logprobs, settings, world)
        self._whole_bytes = sum(weight.nbytes for weight in policy.model.parameters())
        self._empty()

    def _score(
        self, logprobs: Logprobs, micro_batch: MicroBatch, with_entropy: bool
    ) -> TokenScores:
        root = self._roots[logprobs is not self._logprobs]
        logp, entropy = root(partial(logprobs, micro_batch.episodes, with_entropy))
        return TokenScores(logp.cpu().double(), None if entropy is None else entropy.cpu().double())

    def weights_change(self) -> None:
        """No copy of them is ever kept: it would be whole."""
        self.changes += 1

    def _filler_passes(self, own: int) -> int:
        """Every layer of every pass is gathered from all the processes."""
        return max(self.world.gather(own)) - own

    def _all_reduce(self, gradients: Sequence[Tensor]) -> None:
        """The backward pass has done it."""

    @contextmanager
    def full_weights(self) -> Iterator[Mapping[str, Tensor]]:
        if self.streams:
            self.world.gather(None)  # NCCL would wait in vain for a process that has gone
            yield dict(self.policy.model.named_parameters())
        elif self._keeps_full:
            yield self._original.trainable()
        else:
            self._fill(self._to_sample)
            try:
                yield self._original.trainable()
            finally:
                self._empty()

    def keep_full_weights(self) -> None:
        """A model that was loaded in shards stays so, but for its adapter."""
        if not self._keeps_full and not (self.streams and self._original.shards is not None):
            self._fill(self._to_keep)
        self._keeps_full = True

    @torch.no_grad()
    def _fill(self, weights: Mapping[str, Tensor]) -> None:
        self.world.gather(None)
        trim_heap_before(self._whole_bytes)
        with self.world.timed():
            for name, parameter in weights.items():
                parameter.data = whole(self.policy.model.get_parameter(name))

    def _empty(self) -> None:
        for parameter in self._original.model.parameters():
            parameter.data = parameter.new_empty(0)
        trim_heap_before(self._whole_bytes)

    def _sharded_copy(self, frozen: bool) -> tuple[PolicyModel, "_Root"]:
        original = self._original
        parts = original.model, original.adapter
        model, adapter = with_views(parts, original.model, False if frozen else None)
        policy, root = replace(original, model=model, adapter=adapter), _Root(model)
        loaded = original.shards or {}
        names = {
            name: weight for name, weight in original.model.named_parameters() if weight in loaded
        }
        for module in (*reversed(blocks(model)), root):
            # One block at a time gets room for its weights, and then keeps its own part of that.
            inside = set(module.parameters())
            own = [name for name in names if model.get_parameter(name) in inside]
            for weight in map(model.get_parameter, own):
                weight.data = torch.empty(weight.shape, device=weight.device)
            del inside
            unit: Any = fully_shard(module, mesh=self._mesh, reshard_after_forward=True)
            for name in own:
                source = names.pop(name)
                shard = loaded[source] if frozen else loaded.pop(source)
                model.get_parameter(name).detach().to_local().copy_(shard.to_local())  # type: ignore[attr-defined]
            # The loss's weights come from the whole step, so gradients add and are not averaged.
            unit.set_gradient_divide_factor(1.0)
            unit.set_force_sum_reduction_for_comms(True)
            unit.set_reduce_scatter_unused_params(True)  # such as an expert that had no token here
            unit.set_custom_all_gather(_Timed(self.world, distributed.all_gather_single))
            unit.set_custom_reduce_scatter(_Timed(self.world, distributed.reduce_scatter_single))
        return policy, root


class _Root(nn.Module):
    """FSDP2 gathers weights around a `forward`, and the fast path does not call the model's own."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, score: Callable[[], TokenScores]) -> TokenScores:
        return score()


class _Timed:
    """One of FSDP2's collectives, on the world's clock."""

    def __init__(self, world: World, collective: Callable[..., Any]) -> None:
        self._world, self._collective = world, collective

    def allocate(self, size: Sequence[int], **placing: Any) -> Tensor:
        return torch.empty(size, **placing)

    def __call__(self, output_tensor: Tensor, input_tensor: Tensor, **options: Any) -> Any:
        with self._world.timed():
            return self._collective(output_tensor, input_tensor, **options)
