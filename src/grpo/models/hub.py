"""A model's files, in a folder or on the Hub: its config, tokenizer, processor and weights."""

import copy
import json
import os
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, cast

import torch
from huggingface_hub import try_to_load_from_cache
from torch import Tensor
from transformers import AutoConfig, AutoTokenizer, PreTrainedTokenizerBase
from transformers.modeling_utils import load_state_dict
from transformers.utils.hub import cached_file

from grpo.errors import UserError, describe

CONFIG_FILE, ADAPTER_FILE, CARD_FILE = "config.json", "adapter_config.json", "README.md"
TOKENIZER_FILES = ("tokenizer_config.json", "tokenizer.json")
TEMPLATES_FOLDER = "additional_chat_templates"
WEIGHTS_FILE, INDEX = "model.safetensors", ".index.json"
# In the order in which transformers looks for them.
_WEIGHT_FILES = [name + end for name in (WEIGHTS_FILE, "pytorch_model.bin") for end in ("", INDEX)]
PROCESSOR_CONFIG, IMAGE_CONFIG = "processor_config.json", "preprocessor_config.json"
VIDEO_CONFIG, PROCESSOR_TEMPLATE = "video_preprocessor_config.json", "chat_template.json"
PROCESSOR_FILES = (PROCESSOR_CONFIG, IMAGE_CONFIG, VIDEO_CONFIG, PROCESSOR_TEMPLATE)
MAX_SMALL_BYTES = 2**26  # the largest tokenizers have half of that
# The old weights in any format, and files derived from them. A reader might prefer them to ours.
_OUTDATED = re.compile(
    r".*\.(gguf|ggml|onnx|onnx_data|tflite|h5|msgpack|ot|ckpt|keras|mlmodel|engine|nemo|sig)"
    r"|((pytorch_|openvino_|adapter_)?model|consolidated|optimizer|scheduler|scaler|rng_state"
    r"|.*\d+-of-\d+)([-._].*)?\.(safetensors|bin|pt|pth|xml)|.*\.index(\.\w+)?\.json"
    r"|.*_(optim|model)_states\.pt|.*\.distcp"  # DeepSpeed's and FSDP's
)


@dataclass(frozen=True)
class Source:
    """The Hub name or the folder of a model or an adapter."""

    name: str
    trust_remote_code: bool = False
    revision: str | None = None

    @property
    def public_name(self) -> str:
        """For a folder in the Hub's cache, the Hub name."""
        cached = re.search(r"models--([^/]+)/snapshots/[^/]+$", Path(self.name).as_posix())
        return cached[1].replace("--", "/") if cached else self.name

    @property
    def options(self) -> dict[str, Any]:
        """For `from_pretrained`."""
        return {"revision": self.revision, "trust_remote_code": self.trust_remote_code}

    def file(self, name: str) -> str | None:
        """The path of this file, if there is one. A Hub file is downloaded."""
        with self.loading():
            return cached_file(
                self.name,
                name,
                revision=self.revision,
                _raise_exceptions_for_missing_entries=False,
                # A model that is already in the cache loads without access to the Hub.
                _raise_exceptions_for_connection_errors=False,
                _raise_exceptions_for_gated_repo=False,
            )

    def has(self, *names: str) -> bool:
        """Whether it has any of these files."""
        return any(map(self.file, names))

    def local(self) -> "Source | None":
        """This model's folder, on the disk or in the Hub's cache."""
        path: Any = Path(self.name, CONFIG_FILE)
        if not path.is_file():
            with suppress(ValueError):  # it is no Hub name
                path = try_to_load_from_cache(self.name, CONFIG_FILE, revision=self.revision)
        if not (self.name and isinstance(path, str | Path) and Path(path).is_file()):
            return None
        return Source(str(Path(path).parent.absolute()), self.trust_remote_code)

    def config(self) -> Any:
        return copy.deepcopy(self._config)  # transformers changes the one that it is given

    # These two are kept, since for a Hub name each takes a request, even if the model is cached.
    @cached_property
    def _is_adapter(self) -> bool:
        return self.has(ADAPTER_FILE)

    @cached_property
    def _config(self) -> Any:
        if self._is_adapter:  # transformers would attach it, frozen
            raise UserError(
                f"{self.name} is a LoRA adapter. Merge it into its base model, and pass that."
            )
        with self.loading():
            return AutoConfig.from_pretrained(self.name, **self.options)

    def adapter_config(self) -> Any:
        """peft's settings, if this is an adapter."""
        name = self.name
        if is_missing_folder(name):
            raise UserError(f"The model folder {name} does not exist. Check --model.")
        if not self._is_adapter:
            return None
        if any(Path(name, file).exists() for file in _WEIGHT_FILES):
            raise UserError(
                f"{name} holds both a whole model and an adapter, and either could be meant. "
                "Move one of them to a folder of its own."
            )
        from peft import PeftConfig

        with self.loading():
            config = PeftConfig.from_pretrained(name)
        base = config.base_model_name_or_path
        if not base or is_missing_folder(base):
            raise UserError(
                f"Cannot find {base or 'the base model'}, which the adapter {name} needs. Set "
                f"base_model_name_or_path in its {ADAPTER_FILE} to that model's Hub name or folder."
            )
        return config

    def base(self) -> "Source":
        """Where the whole model is: an adapter's base model, or else this."""
        if (config := self.adapter_config()) is None:
            return self
        return Source(config.base_model_name_or_path, self.trust_remote_code, config.revision)

    def tokenizer(self) -> PreTrainedTokenizerBase:
        """An adapter without a tokenizer of its own uses its base model's."""
        base = self.base()
        source = self if base is self or self.has(*TOKENIZER_FILES) else base
        with source.loading():
            found: Any = AutoTokenizer.from_pretrained(source.name, **source.options)
        return cast(PreTrainedTokenizerBase, found)

    def processor_files(self) -> dict[str, bytes]:
        """As bytes, since loading a processor takes libraries that text does not need."""
        paths = {name: self.file(name) for name in PROCESSOR_FILES}
        return {name: Path(path).read_bytes() for name, path in paths.items() if path}

    @contextmanager
    def loading(self) -> Iterator[None]:
        """Turn any failure to load into a UserError that names this source."""
        try:
            yield
        except Exception as error:  # the hub, safetensors and tokenizers each raise their own kinds
            cause = " ".join(describe(error).split())
            if "trust_remote_code" in cause and not self.trust_remote_code:
                raise UserError(
                    f"{self.name} comes with Python code of its own, which loading would run. "
                    "If you have read that code and trust it, pass --trust-remote-code."
                ) from None
            if isinstance(error, ImportError):  # transformers gives the install command
                raise UserError(f"{self.name} needs another library. {cause:.600}") from None
            raise UserError(
                f"Cannot load {self.name}. --model takes the Hub name or the folder of a causal "
                f"language model with its tokenizer. {describe(error).splitlines()[0]:.400}"
            ) from None


@dataclass(frozen=True)
class StartingFolder:
    """The folder that a run's model was loaded from. A saved model is a copy with new weights."""

    source: Source  # a folder, which may be one in the Hub's cache
    config: Any

    @classmethod
    def of(cls, source: Source | None) -> "StartingFolder | None":
        """None if it has gone, or cannot be read."""
        with suppress(UserError):
            if source and (local := source.local()):
                start = cls(local, local.config())
                with local.loading():
                    return start if start.shards else None
        return None

    @property
    def folder(self) -> Path:
        return Path(self.source.name)

    @cached_property
    def shards(self) -> dict[str, dict[str, Tensor]]:
        """The memory-mapped tensors of each weight file that transformers reads."""
        own = getattr(self.config, "transformers_weights", None)
        names = [n for n in ([own] if own else _WEIGHT_FILES) if (self.folder / n).is_file()][:1]
        if names and names[0].endswith(INDEX):
            names = sorted(set(self.read(names[0])["weight_map"].values()))
        return {name: load_state_dict(str(self.folder / name)) for name in names}

    @cached_property
    def stored_dtype(self) -> torch.dtype:
        """The dtype of the largest weight. The config may name another."""
        tensors = (t for shard in self.shards.values() for t in shard.values())
        return max((t for t in tensors if t.is_floating_point()), key=Tensor.numel).dtype

    def read(self, name: str) -> dict[str, Any]:
        return read_json(self.folder / name)

    def copy_to(self, folder: Path, small_only: bool) -> list[str]:
        """Copy all but the weights and the model card. Returns the outdated files left out."""
        paths = self._small_files() if small_only else self._all_files()
        outdated = []
        for name in sorted(path.relative_to(self.folder) for path in paths):
            if str(name) in (CARD_FILE, *self.shards):
                continue
            if not is_outdated(name.name):
                (folder / name).parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(self.folder / name, folder / name)
            elif not name.name.endswith(INDEX):
                outdated.append(str(name))
        return outdated

    def _all_files(self) -> Iterator[Path]:
        for folder, subfolders, names in os.walk(self.folder):
            subfolders[:] = [name for name in subfolders if _belongs(Path(folder, name))]
            visible = [n for n in names if not n.startswith(".") or n == ".gitattributes"]
            yield from filter(Path.is_file, (Path(folder, name) for name in visible))

    def _small_files(self) -> list[Path]:
        """Those that loading may need. The folder may be a whole project's."""
        paths = [*self.folder.glob("[!.]*"), *self.folder.glob(f"{TEMPLATES_FOLDER}/*")]
        readable = (path for path in paths if path.is_file() and os.access(path, os.R_OK))
        return [path for path in readable if path.stat().st_size < MAX_SMALL_BYTES]


def _belongs(folder: Path) -> bool:
    """False for a subfolder that is hidden, half written, or a model, run or venv of its own."""
    if folder.name.startswith((".", "__")) or folder.suffix == ".partial":
        return False
    markers = CONFIG_FILE, ADAPTER_FILE, "run.json", "pyvenv.cfg"
    return not any((folder / marker).exists() for marker in markers)


def is_missing_folder(name: str) -> bool:
    return name.startswith((".", "/")) and not Path(name).is_dir()


def is_outdated(name: str) -> bool:
    return bool(_OUTDATED.fullmatch(Path(name).name))


def read_json(path: Path) -> dict[str, Any]:
    """Empty if the file is absent or damaged. transformers passes over some such files too."""
    with suppress(FileNotFoundError, ValueError):
        return dict(json.loads(path.read_bytes()))
    return {}
