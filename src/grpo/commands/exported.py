"""What `grpo export` writes: the starting folder, with the trained weights in a dtype that fits."""

from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import constants, list_repo_files
from torch import Tensor
from transformers import GenerationConfig

from grpo.config.settings import PYTHON_OBJECT
from grpo.errors import UserError, describe
from grpo.models import loading, lora, merging, quantization, rounding, saving
from grpo.models.companions import GENERATION_FILE
from grpo.models.options import LoadOptions
from grpo.models.sources import Source
from grpo.models.start import CARD_FILE, INDEX, StartingFolder, is_outdated
from grpo.report.card import with_licence
from grpo.run.checkpoint import weights_hash
from grpo.storage.checkpoints import read_progress
from grpo.storage.reading import read_record
from grpo.storage.schema import HEADER, Header
from grpo.utils.display import Display

Weights = Callable[[], Iterable[Tensor]]


class Exported:
    def __init__(
        self,
        run: Path,
        source: Source,
        settings: dict[str, Any],
        name: str | None,
        display: Display,
    ) -> None:
        """`source` is the run's model or adapter, and `name` the dtype that the user asks for."""
        self._source, self._display, self._tokenizer = source, display, source.tokenizer()
        self._asked = getattr(torch, name) if name else None
        self._first = replace(source, name=str(settings.get("model", PYTHON_OBJECT)))
        progress = read_progress(run)
        self._origin = progress.origin if progress else None
        self._plan = LoadOptions(
            torch.device("cpu"),
            torch.float32,
            trains=False,
            trust_remote_code=source.trust_remote_code,
        )
        recorded = read_record(run / HEADER, Header).starting_dtype
        if source.adapter_config() is None:
            self.model = loading.load_model(source, self._plan)
            before = self._starting_weights()
            self._start = self._whole(self._first if before else source)
            self.dtype = self._choose(self.model, before, self.model.parameters, recorded)
        else:
            adapter = self._adapter(settings)
            self._start = self._whole(source.base())
            before = self._starting_adapter(adapter, settings.get("lora_rank") is not None)
            after = partial(merging.adapted_weights, adapter)
            self.dtype = self._choose(adapter.get_base_model(), before, after, recorded)
            self.model = merging.merge(adapter, self.dtype)
            if source.file(GENERATION_FILE):  # with the end tokens that training added
                self.model.generation_config = GenerationConfig.from_pretrained(source.name)
        if not all(weight.to(self.dtype).isfinite().all() for weight in self.model.parameters()):
            raise UserError("Some weights are too large for that dtype. Use --dtype float32.")

    def write(self, folder: Path, card: str) -> None:
        start, converts_all = self._start, self._asked is not None
        names = sorted(start.files()) if start else []
        saving.copy_files(start, names, self._source.processor_files(), folder)
        saving.save_model(self.model, self._tokenizer, start, folder, self.dtype, converts_all)
        if start and (start.folder / CARD_FILE).is_file():
            card = with_licence(card, (start.folder / CARD_FILE).read_text("utf-8", "replace"))
        (folder / CARD_FILE).write_bytes(card.encode("utf-8", "backslashreplace"))
        if old := [str(n) for n in names if is_outdated(n.name) and not n.name.endswith(INDEX)]:
            self._display.note(f"Left out, as they belong to the old weights: {', '.join(old)}")

    def _choose(
        self, model: Any, before: Weights | None, after: Weights, recorded: str | None
    ) -> torch.dtype:
        """The starting dtype if that keeps the update, or else float16, or else float32."""
        start, display = self._start, self._display
        published = start.dtype if start else torch.float32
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
        dtypes = [first] if self._asked else list(dict.fromkeys([first, torch.float16]))
        for each in rounding.measure(dtypes, before(), after()):
            name = str(each.dtype).removeprefix("torch.")
            text = (
                f"Rounding to {name} keeps {each.kept:.0%} of what training changed, with an "
                f"error of {each.error:.0%} of its size."
            )
            if self._asked and not each.is_faithful:
                display.warn(f"{text} Leave out --dtype, and the export keeps it.")
                return first
            if each.dtype != first and not rounding.runs_in_float16(model, self._tokenizer):
                display.note("This model is not safe in float16.")
                break
            display.note(text)
            if each.is_faithful:
                return each.dtype
        return torch.float32

    def _starting_weights(self) -> Weights | None:
        """None if the starting model has gone, or is another by now."""
        if self._first.name == PYTHON_OBJECT:
            return None
        try:
            first = loading.load_model(self._first, self._as_trained(self._plan))
        except UserError:
            return None
        shapes = [[w.shape for w in model.parameters()] for model in (first, self.model)]
        return first.parameters if shapes[0] == shapes[1] and self._began_with(first) else None

    def _adapter(self, settings: dict[str, Any]) -> Any:
        """On its base as it was trained, so that the result is the model that was judged."""
        base_precision = settings.get("base_precision", "float32")
        work = torch.bfloat16 if settings.get("precision") == "bfloat16" else torch.float32
        source, plan = self._source, replace(self._plan, base_precision=base_precision)
        base, changes = loading.load_base(source, plan), lora.changes_base(source.adapter_config())
        if quantised := quantization.is_quantised(base):
            self._display.note("The adapter goes into the quantised values that it was trained on.")
            if changes:  # which it did to the quantised values
                base = loading.put_adapter(base, source).unload()
        adapter = loading.put_adapter(
            merging.dequantised(base, work), source, not (quantised and changes)
        )
        # Only these give the same bytes on every machine.
        is_exact = base_precision in ("float32", "bfloat16") and not changes
        if self._origin and is_exact:
            as_trained = lora.copy_of(adapter)  # loading it as a policy changes it
            if self._hash(as_trained, plan, False) != self._origin.frozen_weights:
                raise UserError(
                    f"{source.base().name} does not have the weights that this adapter was "
                    f"trained on. Set base_model_name_or_path in {source.name}/"
                    "adapter_config.json to a folder that has."
                )
        return adapter

    def _starting_adapter(self, adapter: Any, has_rank: bool) -> Weights | None:
        """Only this run's update counts: beside an earlier, large one, its loss would not show."""
        fresh = partial(merging.adapted_weights, adapter, merged=False)
        if self._first.name == PYTHON_OBJECT:
            return fresh if has_rank else None
        if has_rank and self._first.name == self._source.base().name:
            return fresh
        with suppress(UserError):
            if self._first.adapter_config() is None:
                return fresh if has_rank else None
            with self._first.loading():
                first = lora.copy_of(adapter, self._first.name)
            if self._began_with(lora.copy_of(first)):
                return partial(merging.adapted_weights, first)
        return None

    def _began_with(self, model: Any) -> bool:
        """A run without its checkpoint cannot tell."""
        origin = self._origin
        return not origin or self._hash(model, self._plan, True) == origin.starting_weights

    def _as_trained(self, plan: LoadOptions) -> LoadOptions:
        return plan.under(self._origin.conventions) if self._origin else plan

    def _hash(self, model: Any, plan: LoadOptions, trained: bool) -> str:
        plan = replace(self._as_trained(plan), trains=True)
        policy = loading.load_policy(model, self._tokenizer, plan, temperature=1.0)
        return weights_hash(policy, trained)

    def _whole(self, source: Source) -> StartingFolder | None:
        """Loading a Hub model fetches only the files that transformers reads."""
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
