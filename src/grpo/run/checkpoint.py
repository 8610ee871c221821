"""Save and load checkpoints: the trained weights and AdamW's state, by parameter name.

They are safetensors files: one, or several for each shard. Any number of processes can read either.
"""

import warnings
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor

from grpo.errors import UserError, WriteError, describe
from grpo.models.policy import PolicyModel
from grpo.models.saving import load_trained, save_policy, save_streamed
from grpo.models.streaming import gathered, whole
from grpo.run.setup import Setup
from grpo.storage.checkpoints import checkpoint_at, checksummed_folder, new_best, new_checkpoint
from grpo.storage.files import whole_folder, writing
from grpo.storage.schema import BEST, MODEL, REFERENCE, TENSORS, Progress
from grpo.trainer.learner import Learner
from grpo.utils import aio

FILES_FOR_A_SHARD = 11  # the writer holds two copies of a file in memory


class Checkpointer:
    """Writes the weights into the run directory `folder`. All processes make the same calls."""

    def __init__(self, setup: Setup, learner: Learner, folder: Path) -> None:
        self.folder, self._setup, self._learner, self._world = folder, setup, learner, setup.world

    def save(self, progress: Progress) -> None:
        if not all(self._world.gather(all(map(_is_finite, self._learner.parameters)))):
            raise UserError(
                f"The weights are not finite after step {progress.step}, and were not saved. "
                "Start a new run with a lower --lr."
            )
        with self._world.enter_on_rank_zero(
            lambda: new_checkpoint(self.folder, progress, self._setup.config.keep_checkpoints)
        ) as folder:
            if folder and progress.has_trained:  # before that, the weights are those of --model
                save_tensors(_training_state(self._learner), self._learner, folder)

    def load(self, step: int, only_weights: bool = False) -> None:
        learner = self._learner
        learner.weights_change()
        weights = {f"weight/{key}": each for key, each in learner.policy.trainable().items()}
        tensors = weights if only_weights else _training_state(learner)
        load_tensors(tensors, learner, checkpoint_at(self.folder, step))

    def convert_moments(self, old_betas: Sequence[float]) -> None:
        """Keep AdamW's estimates as they were. Its bias correction assumes today's betas."""
        betas = zip(old_betas, self._setup.config.adam_betas, strict=True)
        for key, (old, new) in zip(("exp_avg", "exp_avg_sq"), betas, strict=True):
            for state in self._learner.optimizer.state.values():
                if old != new and (step := int(state["step"])):
                    state[key].mul_((1 - new**step) / (1 - old**step))

    def save_weights(self, name: str) -> None:
        """The trained weights as they are, as REFERENCE or START."""
        with self._world.enter_on_rank_zero(
            partial(checksummed_folder, self.folder / name)
        ) as folder:
            save_tensors(self._learner.policy.trainable(), self._learner, folder)

    def has(self, name: str) -> bool:
        return self._world.on_rank_zero((self.folder / name).is_dir)

    @contextmanager
    def weights_from(self, name: str, progress: Progress) -> Iterator[None]:
        """Within this, the model samples with other weights. `progress` must have been saved."""
        policy, learner, engine = self._setup.policy, self._learner, self._setup.collector.engine
        policy = learner.policy if learner.streams else policy
        with learner.full_weights() as weights:
            trained = {key: weights[key] for key in policy.trainable()}
            try:
                learner.weights_change()
                if name == BEST:
                    self._world.all_gather(lambda: load_trained(policy, self.folder / BEST))
                else:
                    load_tensors(trained, learner, self.folder / name)
                aio.run(engine.update_weights(weights.items(), 0))
                yield
            finally:
                learner.weights_change()
                if progress.has_trained:
                    own = {f"weight/{key}": weight for key, weight in trained.items()}
                    _read_tensors(own, checkpoint_at(self.folder, progress.step))

    def load_reference(self) -> None:
        load_tensors(_reference_weights(self._learner), self._learner, self.folder / REFERENCE)

    def save_model(self) -> Path:
        """As transformers or peft load it. Training is over."""
        self._learner.keep_full_weights()
        self._save_policy(partial(whole_folder, self.folder / MODEL))
        return self.folder / MODEL

    def save_best(self) -> None:
        self._save_policy(partial(new_best, self.folder))

    def _save_policy(self, new_folder: Callable[[], AbstractContextManager[Path]]) -> None:
        policy, tokenizer = self._setup.policy, self._setup.collector.renderer.tokenizer

        def save(weights: Iterator[tuple[str, Tensor]]) -> None:
            with new_folder() as folder:
                if self._learner.streams:
                    save_streamed(policy, tokenizer, folder, weights)
                else:
                    save_policy(policy, tokenizer, folder)

        with self._learner.full_weights() as weights:
            self._world.consume(
                gathered(weights.items()), save if self._world.is_rank_zero else None
            )


def weights_hash(policy: PolicyModel, trained: bool) -> str:
    """Of the trained or the frozen weights. LoRA's A is left out: a fresh one has no effect."""
    checksum = 0
    for name, parameter in policy.model.named_parameters():
        if parameter.requires_grad == trained and ".lora_A." not in name:
            data = (
                whole((policy.shards or {}).get(parameter, parameter))
                .cpu()
                .contiguous()
                .view(-1)
                .view(torch.uint8)
            )
            checksum = zlib.crc32(data.numpy().data, checksum)
    return f"{checksum:08x}"


def _training_state(learner: Learner) -> dict[str, Tensor]:
    tensors: dict[str, Tensor] = {}
    for name, weight in learner.policy.trainable().items():
        state = learner.optimizer.state[weight]
        if not state:  # as AdamW would make it at its first step
            moments = {key: torch.zeros_like(weight) for key in ("exp_avg", "exp_avg_sq")}
            state.update(moments, step=torch.zeros((), device=weight.device))
        own = [("weight", weight), *sorted(state.items())]  # the order decides each one's file
        tensors |= {f"{key}/{name}": value for key, value in own}
    return tensors


def _reference_weights(learner: Learner) -> dict[str, Tensor]:
    reference = learner.reference
    return {n: reference.model.get_parameter(n) for n in learner.policy.trainable() if reference}


def save_tensors(tensors: Mapping[str, Tensor], learner: Learner, folder: Path) -> None:
    tensors = {name: tensor.detach().contiguous() for name, tensor in tensors.items()}
    if not learner.sharded:
        with writing(folder):
            learner.world.on_rank_zero(lambda: save_file(tensors, folder / TENSORS))
        return
    checkpoint = _library()
    files = {name: 1 + index % FILES_FOR_A_SHARD for index, name in enumerate(tensors)}
    writer = checkpoint.HuggingFaceStorageWriter(str(folder), files, save_distributed=True)
    try:
        checkpoint.save(tensors, storage_writer=writer, process_group=learner.world.control)
    except checkpoint.CheckpointException as error:
        raise WriteError(f"Cannot write {folder}: {_cause(error)}. {WriteError.FIX}") from None


def load_tensors(tensors: Mapping[str, Tensor], learner: Learner, folder: Path) -> None:
    learner.world.all_gather(lambda: _read_tensors(tensors, folder))


@torch.no_grad()
def _read_tensors(tensors: Mapping[str, Tensor], folder: Path) -> None:
    checkpoint = _library()
    reader = checkpoint.HuggingFaceStorageReader(str(folder))
    targets = {name: tensor.detach() for name, tensor in tensors.items()}
    try:
        # The reader would pass over a lost shard in silence.
        stored = reader.read_metadata().state_dict_metadata
        for name, target in targets.items():
            if sum(chunk.sizes.numel() for chunk in stored[name].chunks) != target.numel():
                raise ValueError(f"{name} is incomplete")
        with warnings.catch_warnings(action="ignore"):  # that it runs as one process
            checkpoint.load(targets, storage_reader=reader, no_dist=True)
    except (Exception, checkpoint.CheckpointException) as error:  # each library has its own
        raise UserError(
            f"{folder} is damaged, or belongs to another model ({_cause(error)}). "
            "Restore it from a copy, or start a new run."
        ) from None


def _library() -> Any:
    from torch.distributed import checkpoint  # a second to import, and most runs never need it

    return checkpoint


def _cause(error: Any) -> str:
    failures = getattr(error, "failures", {})  # by rank: (exception, stack)
    return describe(next((cause for cause, _ in failures.values()), error))[:300]


def _is_finite(tensor: Any) -> bool:
    own = tensor.to_local() if hasattr(tensor, "to_local") else tensor
    return not own.numel() or all(end.isfinite() for end in own.detach().aminmax())  # with no copy
