"""`grpo export`: a run's result as a plain transformers folder, for any server or converter."""

import os
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from grpo.commands.common import require_one_process, torch_session
from grpo.config import PYTHON_OBJECT
from grpo.errors import UserError, WriteError
from grpo.report.card import model_card
from grpo.runs.checkpoints import read_progress
from grpo.runs.files import new_folder
from grpo.runs.reading import read_record, read_settings, read_version
from grpo.runs.schema import BEST, HEADER, MODEL, Header
from grpo.system.display import Display

if TYPE_CHECKING:
    from transformers import PreTrainedModel

    from grpo.model.merging import Rounding
    from grpo.model.plan import Plan
    from grpo.model.sources import Source

LEAST_KEPT = 0.9  # of the update, after rounding, below which there is a warning


def export(run: Path, to: Path, dtype: str | None, trust_remote_code: bool, best: bool) -> str:
    require_one_process("export")
    settings = read_settings(run, read_version(run))
    if not (run / MODEL).is_dir():
        raise UserError(f"{run} has no {MODEL}/ yet. Finish it with --resume --out {run}")
    if best and not (run / BEST).is_dir():
        raise UserError(f"{run} was trained without --keep-best. Leave out --best.")
    place = Path(os.path.realpath(to))
    if place.exists() and not (place.is_dir() and not any(place.iterdir())):
        raise UserError(f"{place} is in the way, and nothing is overwritten. Use another --to.")
    if place == Path.cwd():  # it would be replaced, under the user's shell
        raise UserError("--to is the current folder. Name a new one.")
    card, display = model_card(run, settings, best), Display()
    if (run / BEST).is_dir() and not best:
        display.note("This is the last step's model. For the best one, add --best.")
    with torch_session():
        from grpo.model.saving import save_companions, save_model
        from grpo.model.sources import Source

        source = Source(str((run / (BEST if best else MODEL)).absolute()), trust_remote_code)
        with display.working(f"Exporting {run}"):
            model, warnings = _plain_model(run, source, settings, dtype)
            try:
                with new_folder(place) as folder:
                    save_model(model, folder)
                    files = source.base().processor_files() | source.processor_files()
                    save_companions(source.tokenizer(), files, folder)
                    (folder / "README.md").write_bytes(card.encode("utf-8", "backslashreplace"))
            except WriteError as error:
                raise UserError(str(error).replace("continue with --resume", "try again")) from None
    for warning in warnings:
        display.warn(warning)
    return f"{to}: {type(model).__name__} in {str(model.dtype).removeprefix('torch.')}"


def _plain_model(
    run: Path, source: "Source", settings: dict[str, Any], name: str | None
) -> tuple["PreTrainedModel", list[str]]:
    """(the model in the dtype that is wanted, warnings)"""
    import torch

    from grpo.model.merging import Rounding
    from grpo.model.plan import Plan

    start = replace(source, name=str(settings.get("model", PYTHON_OBJECT)))
    is_adapter = source.adapter_config() is not None
    name = name or read_record(run / HEADER, Header).starting_dtype
    dtype = getattr(torch, name) if name else _published_dtype(source if is_adapter else start)
    # The base is loaded as it was trained on, so that the result is the model that was judged.
    stored: Any = settings.get("base_precision", "float32") if is_adapter else "float32"
    plan = Plan(torch.device("cpu"), torch.float32, stored, trains=False)
    plan, rounding = replace(plan, trust_remote_code=source.trust_remote_code), Rounding(dtype)
    warnings: list[str]
    if is_adapter:
        model, warnings = _merged(run, source, plan, rounding), []
    else:
        model, warnings = _rounded(source, start, plan, rounding)
    if rounding.kept < LEAST_KEPT:
        other = f", or serve the adapter in {source.name} unmerged" if is_adapter else ""
        warnings.append(
            f"Rounding to {str(dtype).removeprefix('torch.')} kept only {rounding.kept:.0%} of "
            f"what training changed. Check it with grpo eval, or use --dtype float32{other}."
        )
    if not all(weight.isfinite().all() for weight in model.parameters()):
        raise UserError("Some weights are too large for that dtype. Use --dtype float32.")
    return model, warnings


def _published_dtype(start: "Source") -> Any:
    """For a run too old to have recorded it."""
    import torch

    with suppress(UserError):
        if start.name != PYTHON_OBJECT:
            return start.base().config().dtype or torch.float32
    raise UserError(
        f"This run does not record its starting model's dtype, and {start.name} cannot be read. "
        "Pass --dtype."
    )


def _merged(run: Path, source: "Source", plan: "Plan", rounding: "Rounding") -> "PreTrainedModel":
    from transformers import GenerationConfig

    from grpo.model import loading, merging, saving, storage
    from grpo.trainer.checkpoint import weights_hash

    base = loading.load_base(source, plan)
    if storage.is_quantised(base):
        Display().note("The adapter goes into the quantised values that it was trained on.")
    adapter = loading.put_adapter(merging.dequantised(base), source)
    # Only these two forms give the same bytes on every device.
    if plan.base_precision in ("float32", "bfloat16") and (progress := read_progress(run)):
        plan = replace(plan, trains=True, as_format_2=progress.origin.began_in_format < 3)
        policy = loading.load_policy(adapter, source.tokenizer(), plan, temperature=1.0)
        if weights_hash(policy, trained=False) != progress.origin.frozen_weights:
            raise UserError(
                f"{source.base().name} does not have the weights that this adapter was trained "
                f"on. Set base_model_name_or_path in {source.name}/adapter_config.json to a "
                "folder that has."
            )
    model = merging.merge(adapter, rounding)
    if source.file(saving.GENERATION_FILE):  # with the end tokens that training added
        model.generation_config = GenerationConfig.from_pretrained(source.name)
    return model


def _rounded(
    source: "Source", start: "Source", plan: "Plan", rounding: "Rounding"
) -> tuple["PreTrainedModel", list[str]]:
    import torch

    from grpo.model import loading, merging, storage

    model, measured = loading.load_model(source, plan), rounding.dtype == torch.float32
    if not measured and start.name != PYTHON_OBJECT:
        with suppress(UserError), start.loading():  # it may have gone, or be another by now
            first = type(model).from_pretrained(start.name, dtype="auto", **start.options)
            merging.count_all(rounding, first.parameters(), model.parameters())
            measured = True
    storage.convert(model, rounding.dtype)
    caution = (
        "Rounding can erase small updates, and the starting model is not at hand to measure "
        "that. Check the result with grpo eval, or use --dtype float32."
    )
    return model, [] if measured else [caution]
