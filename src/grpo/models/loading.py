"""Load a model, an adapter or a model object as a PolicyModel."""

from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from transformers import (
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    BitsAndBytesConfig,
    PreTrainedModel,
    PreTrainedTokenizerBase,
)

from grpo.config.settings import BasePrecision
from grpo.errors import UserError
from grpo.models import families, lora, quantization, sharding
from grpo.models.hub import TOKENIZER_FILES, Source, is_missing_folder
from grpo.models.layers import blocks
from grpo.models.options import BASE_FORMS, LoadOptions, quantisation, read_base_form, require_fit
from grpo.models.policy import PolicyModel, Published
from grpo.models.stops import end_tokens
from grpo.utils.process import trim_heap

if TYPE_CHECKING:
    from peft import PeftModel


def load_policy(
    model: "str | Path | PreTrainedModel | PeftModel",
    tokenizer: PreTrainedTokenizerBase,
    options: LoadOptions,
    *,
    seed: int = 0,
    gradient_checkpointing: bool = False,
    memory_budget: int | None = None,
) -> PolicyModel:
    """From the Hub name or folder of a model or an adapter, or from an object, in place."""
    with torch.random.fork_rng(devices=[]):  # peft draws on the CPU, whatever the device
        torch.default_generator.manual_seed(seed % 2**64)
        source = None
        if isinstance(model, str | Path):
            source = Source(str(model), options.trust_remote_code)
            if source.adapter_config() is None:
                model = load_model(source, options)
            else:
                model = lora.load_adapter(load_base(source, options), source.name)
        adapter = lora.adapter_of(model)
        if adapter is not None:
            lora.check_config(adapter.active_peft_config, options.lora_rank)
            lora.require_shape(adapter, options.lora_alpha, options.lora_targets)
        inner = _checked(model if adapter is None else adapter.get_base_model())
        if gradient_checkpointing and not blocks(inner):
            raise UserError(
                f"{type(inner).__name__} has no layers that can be checkpointed. "
                "Leave out --gradient-checkpointing."
            )
        end_ids = end_tokens(inner, tokenizer)
        starting_dtype = (source.base().config().dtype or torch.float32) if source else inner.dtype
        if source is None:
            _convert_object(inner, options, adapter)
        quantization.keep_differentiable(inner)
        if adapter is None and options.lora_rank is not None:
            adapter = lora.add_adapter(
                inner,
                options.lora_rank,
                options.trains_all_layers,
                options.lora_alpha,
                options.lora_targets,
            )
    _choose_trained(inner, adapter, options)
    if inner.device.type != options.device.type or not quantization.is_quantised(inner):
        inner.to(options.device)
    (adapter or inner).eval().zero_grad()  # an old gradient would join the first update
    start = Source(inner.name_or_path or "", options.trust_remote_code).local()
    published = Published(starting_dtype, _processor_files(inner), start)
    if adapter is not None and start:
        _carry_if_resized(adapter, start)
    policy = PolicyModel(
        inner, end_ids, options.dtype, adapter, gradient_checkpointing, memory_budget, published
    )
    return replace(policy, shards=sharding.take_shards(inner))


def load_base(adapter: Source, options: LoadOptions) -> PreTrainedModel:
    """An adapter's base model, in the precision, class and size that it was trained on."""
    config = adapter.adapter_config()
    lora.check_config(config, options.lora_rank)  # before the base model, which may take minutes
    base, options = adapter.base(), replace(options, lora_rank=config.r)
    form = read_base_form(adapter)
    if not quantisation(published := base.config()):
        # An initialisation that changes the base rounds what it leaves to the base's dtype.
        changes_base = lora.changes_base(config)
        matters = form and (form.rounds(published) or changes_base)
        if form and matters and options.base_precision in ("auto", form.name):
            options = replace(options, base_precision=form.nearest, base_form=form)
        elif options.base_precision == "auto" and (changes_base or lora.saves_whole_layers(config)):
            options = replace(options, base_precision="float32")
    model = load_model(base, options)
    if families.is_multimodal(model.config) and lora.is_for_text_class(adapter.name, model):
        model = load_model(base, replace(options, causal_lm_class=True))
    rows = lora.saved_vocabulary(adapter.name, model)
    if rows := rows or (not form and _grown_vocabulary(adapter, model)):
        _resize_embeddings(model, rows)
    return model


def _grown_vocabulary(adapter: Source, base: PreTrainedModel) -> int:
    """The size of an adapter's tokenizer, if it has added tokens that the base has no rows for."""
    size = len(adapter.tokenizer()) if adapter.has(*TOKENIZER_FILES) else 0
    if size <= base.config.get_text_config().vocab_size:
        return 0
    has_own = adapter.base().has(*TOKENIZER_FILES)
    return 0 if has_own and size <= len(adapter.base().tokenizer()) else size


@torch.no_grad()
def _resize_embeddings(model: Any, rows: int) -> None:
    """New rows are the mean of the old. transformers draws them from very near it."""
    if rows == (before := len(model.get_input_embeddings().weight)):
        return
    with torch.random.fork_rng(devices=[]):
        model.resize_token_embeddings(rows, mean_resizing=False)
    for layer in (model.get_input_embeddings(), model.get_output_embeddings()):
        for weight in layer.parameters():
            weight[before:] = weight[:before].mean(dim=0, dtype=torch.float64)


def _carry_if_resized(adapter: "PeftModel", start: Source) -> None:
    """Save resized embeddings with the adapter. peft does, but not for every model or target."""
    with suppress(UserError):
        configs: list[Any] = [start.config(), adapter.get_base_model().config]
        if len({config.get_text_config().vocab_size for config in configs}) > 1:
            lora.save_with_embeddings(adapter)


def load_model(source: Source, options: LoadOptions) -> PreTrainedModel:
    """In its published class, and directly in its final dtype or quantisation."""
    config = source.config()
    form = options.storage(config, config.dtype or torch.float32, adapted=bool(options.lora_rank))
    if form == "nf4" or "load_in_4bit" in quantisation(config):
        quantization.bitsandbytes()
    auto: Any = AutoModelForCausalLM if options.causal_lm_class else auto_class(config)
    with source.loading(), torch.device("meta"):
        meta_model = auto.from_config(source.config(), trust_remote_code=source.trust_remote_code)
    require_fit(source.name, meta_model, options)

    with source.loading():
        # On a GPU, transformers would patch layers with kernels that it downloads for inference.
        keywords = source.options | _storage_keywords(form, options) | {"use_kernels": False}
        if options.loads_shards:
            keywords |= sharding.loading_keywords(meta_model, options.shards)
        model, report = auto.from_pretrained(source.name, output_loading_info=True, **keywords)
    if report["missing_keys"]:
        raise UserError(
            f"{source.name} lacks weights such as {min(report['missing_keys'])}, which would start "
            "as noise. Pass a complete causal language model as --model."
        )
    if form == "nf4":
        _release_checkpoint(model)
    if options.loads_shards:
        model = sharding.without_weights(model, meta_model)
    return _checked(model)


def auto_class(config: Any) -> Any:
    """AutoModelForCausalLM refuses a multimodal model, or loads only its text model."""
    if families.is_multimodal(config) and type(config) in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING:
        return AutoModelForImageTextToText
    return AutoModelForCausalLM


def _storage_keywords(name: BasePrecision, options: LoadOptions) -> dict[str, Any]:
    if name == "auto":  # it is quantised already
        return {"dtype": "auto", "device_map": {"": options.device}}
    form = options.base_form or BASE_FORMS[name]
    keywords: dict[str, Any] = {"dtype": getattr(torch, form.dtype)}
    if settings := form.quantization_config:
        quantiser = BitsAndBytesConfig(**settings, bnb_4bit_compute_dtype=options.dtype)
        keywords |= {"device_map": {"": options.device}, "quantization_config": quantiser}
    return keywords


def _release_checkpoint(model: PreTrainedModel) -> None:
    """The weights that were not quantised are views of the mapped files, and keep all in memory."""
    for weight in filter(quantization.is_16bit, model.parameters()):
        weight.data = weight.data.clone()
    trim_heap()


def _convert_object(
    model: PreTrainedModel, options: LoadOptions, adapter: "PeftModel | None"
) -> None:
    """Cast a model object. Under an adapter, it keeps its dtype unless another is asked for."""
    form = options.storage(model.config, None, adapter is not None or bool(options.lora_rank))
    if form == "nf4":
        raise UserError(
            "--base-precision nf4 quantises a model while it loads, and this one is loaded. Pass "
            "its name or folder, or load it with transformers' BitsAndBytesConfig."
        )
    if form == "auto" and adapter and not quantization.is_quantised(model):
        form = "float32" if lora.saves_whole_layers(adapter.active_peft_config) else form
    quantization.restore_frequencies(model)
    if form == "float32":
        model.float()
    elif form == "bfloat16" and quantization.storage_of(model) != form:
        own = lora.own_weights(adapter) if adapter else []
        quantization.convert(model, torch.bfloat16, but=own)


def _choose_trained(
    model: PreTrainedModel, adapter: "PeftModel | None", options: LoadOptions
) -> None:
    if adapter is not None:
        lora.make_trainable(adapter)
    for weight in [] if options.trains_all_layers else families.unused_by_text(model):
        weight.requires_grad_(False)
    trained = [weight for weight in model.parameters() if weight.requires_grad]
    for weight in trained if adapter else []:
        # In bfloat16, a weight near 0.02 would not move for an update below 6e-5.
        weight.data = weight.data.float()
    if not options.trains:
        model.requires_grad_(False)
    elif not trained:
        raise UserError(
            "All of this model's weights are frozen. Call its requires_grad_(True), "
            "or set a LoRA rank."
        )


def _processor_files(model: PreTrainedModel) -> dict[str, bytes]:
    """Read now: by the time the model is saved, its source may have gone."""
    name = model.name_or_path
    if not (families.is_multimodal(model.config) and name) or is_missing_folder(name):
        return {}
    return Source(name).processor_files()


def _checked(model: Any) -> PreTrainedModel:
    if (
        not isinstance(model, PreTrainedModel)
        or not model.can_generate()
        or model.config.is_encoder_decoder
    ):
        raise UserError(
            f"{type(model).__name__} is not a causal language model. Pass a Hub name, a folder, "
            "a model from AutoModelForCausalLM, or a PeftModel around one."
        )
    name, quantiser = model.name_or_path or "This model", getattr(model, "hf_quantizer", None)
    if quantization.is_quantised(model) and quantiser and not quantiser.is_trainable:
        raise UserError(
            f"{name} is quantised in a way that passes no gradient. Pass the original model, "
            "with --base-precision nf4."
        )
    devices = {parameter.device for parameter in model.parameters()}
    if len(devices) > 1 or torch.device("meta") in devices:
        raise UserError(f"{name} is not all on one device. Load it without a device_map.")
    return model
