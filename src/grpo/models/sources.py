"""Read a model's small files, from a folder or the Hub: configs, the tokenizer, the processor."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from huggingface_hub import try_to_load_from_cache
from transformers import AutoConfig, AutoTokenizer, PreTrainedTokenizerBase
from transformers.utils.hub import cached_file

from grpo.errors import UserError, describe
from grpo.models import lora

CONFIG_FILE, ADAPTER_FILE = "config.json", "adapter_config.json"
TOKENIZER_FILES = ("tokenizer_config.json", "tokenizer.json")
WEIGHT_FILES = ("model.safetensors", "model.safetensors.index.json", "pytorch_model.bin")
PROCESSOR_CONFIG, IMAGE_CONFIG = "processor_config.json", "preprocessor_config.json"
PROCESSOR_TEMPLATE = "chat_template.json"
PROCESSOR_FILES = (
    PROCESSOR_CONFIG,
    IMAGE_CONFIG,
    "video_preprocessor_config.json",
    PROCESSOR_TEMPLATE,
)


@dataclass(frozen=True)
class Source:
    """The Hub name or the folder of a model or an adapter."""

    name: str
    trust_remote_code: bool = False
    revision: str | None = None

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

    def local(self) -> "Source | None":
        """The folder in which this model lies, on the disk or in the Hub's cache."""
        path: Any = Path(self.name, CONFIG_FILE)
        if not path.is_file():
            with suppress(ValueError):  # it is no Hub name
                path = try_to_load_from_cache(self.name, CONFIG_FILE, revision=self.revision)
        if not (self.name and isinstance(path, str | Path) and Path(path).is_file()):
            return None
        return Source(str(Path(path).parent.absolute()), self.trust_remote_code)

    def config(self) -> Any:
        if self.file(ADAPTER_FILE):  # transformers would attach it, frozen
            raise UserError(
                f"{self.name} is a LoRA adapter. Merge it into its base model, and pass that."
            )
        with self.loading():
            return AutoConfig.from_pretrained(self.name, **self.options)

    def adapter_config(self) -> Any:
        """peft's settings, if this is an adapter."""
        name = self.name
        if name.startswith((".", "/")) and not Path(name).is_dir():
            raise UserError(f"The model folder {name} does not exist. Check --model.")
        if not self.file(ADAPTER_FILE):
            return None
        if any(Path(name, file).exists() for file in WEIGHT_FILES):
            raise UserError(
                f"{name} holds both a whole model and an adapter, and either could be meant. "
                "Move one of them to a folder of its own."
            )
        with self.loading():
            config = lora.read_config(name)
        base = config.base_model_name_or_path
        if not base or (base.startswith((".", "/")) and not Path(base).is_dir()):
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
        source = self if base is self or any(map(self.file, TOKENIZER_FILES)) else base
        with source.loading():
            found: PreTrainedTokenizerBase = AutoTokenizer.from_pretrained(
                source.name, **source.options
            )
        return found

    def processor_files(self) -> dict[str, bytes]:
        """As they are, since loading a processor takes libraries that text does not need."""
        paths = {name: self.file(name) for name in PROCESSOR_FILES}
        return {name: Path(path).read_bytes() for name, path in paths.items() if path}

    @contextmanager
    def loading(self) -> Iterator[None]:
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
