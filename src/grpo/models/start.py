"""The folder that a model started from. What is saved is that folder, with new weights."""

import json
import os
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers.modeling_utils import load_state_dict

from grpo.errors import UserError
from grpo.models.sources import ADAPTER_FILE, CONFIG_FILE, Source

CARD_FILE = "README.md"
TEMPLATES_FOLDER = "additional_chat_templates"
INDEX = ".index.json"
MAX_SMALL_BYTES = 2**26  # the largest tokenizers have half of that
# The old weights in any format, and what was made of them: a reader might prefer those to ours.
_OUTDATED = re.compile(
    r".*\.(gguf|ggml|onnx|onnx_data|tflite|h5|msgpack|ot|ckpt|keras|mlmodel|engine|nemo|sig)"
    r"|((pytorch_|openvino_|adapter_)?model|consolidated|optimizer|scheduler|scaler|rng_state"
    r"|.*\d+-of-\d+)([-._].*)?\.(safetensors|bin|pt|pth|xml)|.*\.index(\.\w+)?\.json"
    r"|.*_(optim|model)_states\.pt|.*\.distcp"  # DeepSpeed's and FSDP's
)
_OTHER_THINGS = CONFIG_FILE, ADAPTER_FILE, "run.json", "pyvenv.cfg"  # each marks a folder


def is_outdated(name: str) -> bool:
    return bool(_OUTDATED.fullmatch(Path(name).name))


def read_json(path: Path) -> dict[str, Any]:
    """Empty if the file is absent or damaged. transformers passes over some such files too."""
    with suppress(FileNotFoundError, ValueError):
        return dict(json.loads(path.read_bytes()))
    return {}


@dataclass(frozen=True)
class StartingFolder:
    source: Source  # a folder, which may be one in the Hub's cache
    config: Any

    @classmethod
    def of(cls, source: Source) -> "StartingFolder | None":
        """None if it has gone, or cannot be read."""
        with suppress(UserError):
            if local := source.local():
                start = cls(local, local.config())
                with local.loading():
                    return start if start.shards else None
        return None

    @property
    def folder(self) -> Path:
        return Path(self.source.name)

    @cached_property
    def shards(self) -> dict[str, dict[str, Tensor]]:
        """The tensors of the files that transformers reads, by file. They are only mapped."""
        own = getattr(self.config, "transformers_weights", None)
        usual = [n + end for n in ("model.safetensors", "pytorch_model.bin") for end in ("", INDEX)]
        names = [name for name in ([own] if own else usual) if (self.folder / name).is_file()][:1]
        if names and names[0].endswith(INDEX):
            names = sorted(set(self.read(names[0])["weight_map"].values()))
        return {name: load_state_dict(str(self.folder / name)) for name in names}

    @cached_property
    def stored_dtype(self) -> torch.dtype:
        """That of most weights."""
        tensors = (t for shard in self.shards.values() for t in shard.values())
        return max((t for t in tensors if t.is_floating_point()), key=Tensor.numel).dtype

    @property
    def dtype(self) -> torch.dtype:
        """That in which it loads."""
        return self.config.dtype or self.stored_dtype

    def read(self, name: str) -> dict[str, Any]:
        return read_json(self.folder / name)

    def files(self) -> Iterator[Path]:
        """All of this model's but its card and its shards, relative to the folder."""
        for folder, inner, names in os.walk(self.folder):
            inner[:] = [name for name in inner if _belongs(Path(folder, name))]
            for path in (Path(folder, name) for name in names):
                name = path.relative_to(self.folder)
                is_hidden = path.name.startswith(".") and path.name != ".gitattributes"
                if path.is_file() and not is_hidden and str(name) not in (CARD_FILE, *self.shards):
                    yield name

    def small_files(self) -> list[Path]:
        """Those that loading may need. The folder may be a whole project's."""
        paths = [*self.folder.glob("[!.]*"), *self.folder.glob(f"{TEMPLATES_FOLDER}/*")]
        readable = (path for path in paths if path.is_file() and os.access(path, os.R_OK))
        small = [path for path in readable if path.stat().st_size < MAX_SMALL_BYTES]
        names = [path.relative_to(self.folder) for path in small]
        return [name for name in names if str(name) not in (CARD_FILE, *self.shards)]


def _belongs(folder: Path) -> bool:
    """Not if it is hidden, half written, or another model, a run or an environment."""
    if folder.name.startswith((".", "__")) or folder.suffix == ".partial":
        return False
    return not any((folder / mark).exists() for mark in _OTHER_THINGS)
