"""The trained weights as files that vLLM loads: an adapter, or the whole model.

For a server with the `sparse_disk` transfer engine, each version also gets patches from the last.
"""

import json
import re
import secrets
import shutil
import time
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor

from grpo.errors import WriteError, describe
from grpo.models import lora
from grpo.models.policy import PolicyModel
from grpo.models.streaming import checkpoint_shards, write_shards

PREFIX = "grpo-"
_LABEL = re.compile(rf"{PREFIX}([0-9a-f]+)-(\d+)-step(\d+)")


@dataclass(frozen=True)
class Label:
    """A server's name for one set of weights. It reports the label of those that drew a token."""

    run: str
    serial: int  # counts the updates; a warm start gives one version several
    version: int

    def __str__(self) -> str:
        return f"{PREFIX}{self.run}-{self.serial}-step{self.version}"

    @classmethod
    def first(cls) -> "Label":
        """Of a new run, for the weights that a server began with."""
        return cls(secrets.token_hex(6), 0, 0)

    @classmethod
    def parse(cls, text: str) -> "Label | None":
        found = _LABEL.fullmatch(text)
        return cls(found[1], int(found[2]), int(found[3])) if found else None


@dataclass(frozen=True)
class Snapshot:
    label: Label
    folder: Path
    patch: int  # the number of the last patch file that leads to it


class Snapshots:
    def __init__(
        self, policy: PolicyModel, folder: Path, dtype: torch.dtype, patches: bool
    ) -> None:
        """`dtype` is the servers' own, so they read no more bytes than they keep."""
        self._policy, self._folder, self._dtype, self._patches = policy, folder, dtype, patches
        self._kept: list[Snapshot] = []
        # vLLM's numbers only go up. From the clock, they cannot be taken for an earlier run's.
        self._first_patch = self._patch = int(time.time())

    def write(self, label: Label, weights: Iterable[tuple[str, Tensor]]) -> Snapshot:
        folder = self._folder / str(label)
        try:
            folder.mkdir()
            if self._policy.adapter:
                lora.save_weights(self._policy.adapter, dict(weights), folder)
            else:
                shards = checkpoint_shards(self._policy, weights, self._dtype)
                write_shards(self._patching(shards), folder)
            for file in folder.iterdir():  # the server may run as another user
                file.chmod(folder.stat().st_mode & 0o666)
        except Exception as error:  # safetensors raises its own kind
            raise WriteError(
                f"Cannot write the weights for vLLM to {folder}: {describe(error)}. Check the free "
                "space, or choose another --engine-dir."
            ) from None
        self._kept.append(Snapshot(label, folder, self._patch))
        return self._kept[-1]

    def keep_last(self, count: int) -> None:
        while len(self._kept) > count:
            old = self._kept.pop(0)
            shutil.rmtree(old.folder, ignore_errors=True)
            for number in range(self._first_patch, old.patch + 1):
                self._patch_file(number).unlink(missing_ok=True)
            self._first_patch = old.patch

    def _patching(self, shards: Iterable[dict[str, Tensor]]) -> Iterator[dict[str, Tensor]]:
        """The same shards. It writes a patch for each, so that none is larger than a shard."""
        earlier = self._kept[-1].folder.glob("*.safetensors") if self._kept else ()
        files = sorted(earlier) if self._patches else []
        for index, shard in enumerate(shards):
            if files:
                self._patch += 1
                write_patch(load_file(files[index]), shard, file := self._patch_file(self._patch))
                file.chmod(self._folder.stat().st_mode & 0o666)
            yield shard

    def _patch_file(self, number: int) -> Path:
        return self._folder / f"patch-{number:012}.safetensors"


def write_patch(old: dict[str, Tensor], new: dict[str, Tensor], file: Path) -> None:
    """In vLLM's format sparse_disk/1: the flat indices that changed, and their new values."""
    tensors, entries = {}, list[dict[str, Any]]()
    for name, weight in new.items():
        if len(indices := (weight != old[name]).flatten().nonzero()[:, 0]):
            group = len(entries)
            tensors[f"{group}.values"] = weight.flatten()[indices]
            tensors[f"{group}.indices"] = indices if weight.numel() > 2**31 else indices.int()
            entry = {"name": name, "shape": list(weight.shape), "count": len(indices)}
            entries.append(entry | {"group": group})
    save_file(tensors, file, {"format": "sparse_disk/1", "patches": json.dumps(entries)})
