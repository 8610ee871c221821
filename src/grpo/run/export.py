"""Export a run's result: check it against the run's starting weights, merge it, and write it."""

from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import constants, list_repo_files
from transformers import GenerationConfig

from grpo.config.settings import PYTHON_OBJECT
from grpo.errors import UserError, describe
from grpo.models import export, loading, lora, quantization, saving
from grpo.models.hub import CARD_FILE, Source, StartingFolder, is_outdated
from grpo.models.options import LoadOptions
from grpo.report.card import with_licence
from grpo.run.checkpoint import weights_hash
from grpo.storage.checkpoints import read_progress
from grpo.storage.reading import read_record, read_settings
from grpo.storage.schema import HEADER, Header
from grpo.utils.display import Display

Weights = Callable[[], Iterable[torch.Tensor]]  # lazy, since each merged layer is a copy


class Exporter:
    def __init__(self, run: Path, source: Source, dtype: str | None, display: Display) -> None:
        """Load `source`, the run's model or adapter. `dtype` is the one that the user asks for."""
        settings, progress = read_settings(run), read_progress(run)
        self._source, self._display, self._tokenizer = source, display, source.tokenizer()
        self._asked = getattr(torch, dtype) if dtype else None
        self._initial = replace(source, name=str(settings.get("model", PYTHON_OBJECT)))
        self._fingerprint = progress.origin if progress else None
        self._starting_dtype = read_record(run / HEADER, Header).starting_dtype
        cpu, trusted = torch.device("cpu"), source.trust_remote_code
        self._options = LoadOptions(cpu, torch.float32, trains=False, trust_remote_code=trusted)
        if source.adapter_config() is None:
            self.model = loading.load_model(source, self._options)
            before = self._starting_weights()
            self._start = self._download(self._initial if before else source)
            self.dtype = self._choose_dtype(self.model, before, self.model.parameters)
        else:
            adapter = self._load_adapter(settings)
            self._start = self._download(source.base())
            before = self._starting_adapter(adapter, settings.get("lora_rank") is not None)
            after = partial(export.adapted_weights, adapter)
            self.dtype = self._choose_dtype(adapter.get_base_model(), before, after)
            self.model = export.merge(adapter, self.dtype)
            if source.has(saving.GENERATION_FILE):  # with the end tokens that training added
                self.model.generation_config = GenerationConfig.from_pretrained(source.name)
        if not all(weight.to(self.dtype).isfinite().all() for weight in self.model.parameters()):
            raise UserError("Some weights are too large for that dtype. Use --dtype float32.")

    def write(self, folder: Path, card: str) -> None:
        start, cast_all = self._start, self._asked is not None
        outdated = start.copy_to(folder, small_only=False) if start else []
        saving.write_files(self._source.processor_files(), folder)
        saving.save_model(self.model, self._tokenizer, start, folder, self.dtype, cast_all)
        if start and (start.folder / CARD_FILE).is_file():
            card = with_licence(card, (start.folder / CARD_FILE).read_text("utf-8", "replace"))
        (folder / CARD_FILE).write_bytes(card.encode("utf-8", "backslashreplace"))
        if names := ", ".join(outdated):
            self._display.note(f"Left out, as they belong to the old weights: {names}")

    def _choose_dtype(self, model: Any, before: Weights | None, after: Weights) -> torch.dtype:
        """The starting dtype if that keeps the update, or else float16, or else float32."""
        start, display, recorded = self._start, self._display, self._starting_dtype
        published = (start.config.dtype or start.stored_dtype) if start else torch.float32
        first = self._asked or (getattr(torch, recorded) if recorded else published)
        if first not in (torch.bfloat16, torch.float16):
            return torch.float32
        if before is None:
            cause = "The starting weights are not at hand to measure what rounding would lose"
            if self._asked:
                display.warn(f"{cause}. Check the result with grpo eval, or leave out --dtype.")
                return first
            display.note(f"{cause}, so nothing is rounded.")
            return torch.float32
        for dtype in dict.fromkeys([first, torch.float16]):
            if dtype != first and not export.runs_in_float16(model, self._tokenizer):
                display.note("This model is not safe in float16.")
                break
            kept, error = export.rounding_loss(before(), after(), dtype)
            text = (
                f"Rounding to {str(dtype).removeprefix('torch.')} keeps {kept:.0%} of what "
                f"training changed, with an error of {error:.0%} of its size."
            )
            if kept >= export.MIN_KEPT and error <= export.MAX_ERROR:
                display.note(text)
                return dtype
            if self._asked:
                display.warn(f"{text} Leave out --dtype, and the export keeps it.")
                return dtype
            display.note(f"{text} That loses too much, so it is not used.")
        return torch.float32

    def _starting_weights(self) -> Weights | None:
        """None if the starting model has gone or has changed."""
        if self._initial.name == PYTHON_OBJECT:
            return None
        try:
            first = loading.load_model(self._initial, self._as_trained(self._options))
        except UserError:
            return None
        shapes = [[w.shape for w in model.parameters()] for model in (first, self.model)]
        return first.parameters if shapes[0] == shapes[1] and self._began_with(first) else None

    def _load_adapter(self, settings: dict[str, Any]) -> Any:
        """On its base as it was trained, so that the result is the model that was evaluated."""
        base_precision = settings.get("base_precision", "float32")
        dtype = torch.bfloat16 if settings.get("precision") == "bfloat16" else torch.float32
        source, options = self._source, replace(self._options, base_precision=base_precision)
        base = loading.load_base(source, options)
        changes_base, initialises = lora.changes_base(source.adapter_config()), True
        if quantization.is_quantised(base):
            self._display.note("The adapter goes into the quantised values that it was trained on.")
            if changes_base:  # in training, it changed the quantised values
                base, initialises = lora.load_adapter(base, source.name).unload(), False
        adapter = lora.load_adapter(export.dequantize(base, dtype), source.name, initialises)
        # Only these give the same bytes on every machine.
        if self._fingerprint and base_precision in ("float32", "bfloat16") and not changes_base:
            copy = lora.copy_of(adapter)  # loading it as a policy changes it
            if self._hash(copy, options, trained=False) != self._fingerprint.frozen_weights:
                raise UserError(
                    f"{source.base().name} does not have the weights that this adapter was "
                    f"trained on. Set base_model_name_or_path in {source.name}/"
                    "adapter_config.json to a folder that has."
                )
        return adapter

    def _starting_adapter(self, adapter: Any, has_rank: bool) -> Weights | None:
        """Only this run's update counts: beside an earlier, large one, its loss would not show."""
        initial = self._initial
        with suppress(UserError):
            if initial.name == PYTHON_OBJECT or initial.adapter_config() is None:
                return partial(export.adapted_weights, adapter, merged=False) if has_rank else None
            with initial.loading():
                first = lora.copy_of(adapter, initial.name)
            if self._began_with(lora.copy_of(first)):
                return partial(export.adapted_weights, first)
        return None

    def _began_with(self, model: Any) -> bool:
        """Whether the run started from these weights. Without its checkpoint, assume so."""
        known = self._fingerprint
        return not known or self._hash(model, self._options, trained=True) == known.starting_weights

    def _as_trained(self, options: LoadOptions) -> LoadOptions:
        return options.under(self._fingerprint.conventions) if self._fingerprint else options

    def _hash(self, model: Any, options: LoadOptions, trained: bool) -> str:
        options = replace(self._as_trained(options), trains=True)
        policy = loading.load_policy(model, self._tokenizer, options)
        return weights_hash(policy, trained)

    def _download(self, source: Source) -> StartingFolder | None:
        """Fetch the rest of a Hub model's files. Loading got only those that transformers reads."""
        if not Path(source.name).is_dir() and not constants.HF_HUB_OFFLINE:
            try:
                names = list_repo_files(source.name, revision=source.revision)
            except Exception as error:  # as in `Source.loading`
                names, cause = [], describe(error).splitlines()[0]
                self._display.warn(f"Only the cached files of {source.name} are kept. {cause:.200}")
            for name in names:
                if not is_outdated(name):
                    source.file(name)
        return StartingFolder.of(source)
