"""Tiny random vision-language models, with their processors' files, and images for them."""

import json
import string
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from tokenizers import Tokenizer, decoders, models
from transformers import AutoConfig, AutoModelForImageTextToText, PreTrainedTokenizerFast

SPECIAL = [
    *("<s>", "</s>", "<image>", "<fake_token_around_image>", "<global-img>", "<end_of_utterance>"),
    *("<|vision_start|>", "<|vision_end|>", "<|video_pad|>", "<boi>", "<eoi>"),
]
IDS = {token: i for i, token in enumerate([*SPECIAL, *string.printable])}
PLACEHOLDER = IDS["<image>"]
TEMPLATE = (
    "<s>{% for m in messages %}{{ m.role[0] }}:{% for p in m.content %}"
    "{{ MARK if p.type == 'image' else p.text }}{% endfor %}</s>{% endfor %}"
    "{% if add_generation_prompt %}a:{% endif %}"
)

_TEXT = {
    **{"vocab_size": len(IDS), "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2},
    **{"num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 512},
    **{"initializer_range": 0.2, "bos_token_id": 0, "eos_token_id": 1, "pad_token_id": None},
}
_VIT = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
_VIT |= {"num_hidden_layers": 1, "image_size": 16, "patch_size": 4, "initializer_range": 0.2}
_QWEN_VIT = {"depth": 2, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2}
_QWEN_VIT |= {"patch_size": 4, "spatial_merge_size": 2}
_QWEN_VIT |= {"out_hidden_size": 32, "initializer_range": 0.2}
_MROPE = {"rope_type": "default", "rope_theta": 10.0, "mrope_section": [2, 1, 1]}
_QWEN_IDS = {
    "vision_start_token_id": IDS["<|vision_start|>"],
    "vision_end_token_id": IDS["<|vision_end|>"],
    "video_token_id": IDS["<|video_pad|>"],
}
_TILES = {"size": {"longest_edge": 32}, "max_image_size": {"longest_edge": 16}}
_IDEFICS = {"image_processor_type": "Idefics3ImageProcessor", **_TILES}, {"image_seq_len": 4}
_GRID = {"patch_size": 4, "min_pixels": 64, "max_pixels": 1600}
_QWEN = {"image_processor_type": "Qwen2VLImageProcessor", **_GRID}, {}
_QWEN_MARK = "<|vision_start|><image><|vision_end|>"


def _qwen(processor, text, tower):
    text = {"rope_parameters": _MROPE} | text
    return text, tower, _QWEN_IDS, processor, *_QWEN, _QWEN_MARK


# type -> (text, tower, model, processor class, image processor, processor, the template's mark)
FAST = {
    "idefics3": ({}, _VIT, {"scale_factor": 2}, "Idefics3", *_IDEFICS, "<image>"),
    "smolvlm": ({}, _VIT, {"scale_factor": 2}, "Idefics3", *_IDEFICS, "<image>"),
    "llava": (
        *({"model_type": "llama"}, _VIT | {"model_type": "clip_vision_model"}),
        *({"vision_feature_layer": -1}, "Llava"),
        {"image_processor_type": "CLIPImageProcessor", "size": 16, "crop_size": 16},
        {"patch_size": 4, "vision_feature_select_strategy": "default"}
        | {"num_additional_image_tokens": 1},
        "<image>",
    ),
    "qwen2_vl": _qwen(
        "Qwen2VL",
        {},
        {"depth": 1, "embed_dim": 16, "num_heads": 2, "hidden_size": 32, "patch_size": 4},
    ),
    "qwen2_5_vl": _qwen("Qwen2_5_VL", {}, _QWEN_VIT | {"fullatt_block_indexes": [1]}),
    "qwen3_vl": _qwen("Qwen3VL", {"head_dim": 8}, _QWEN_VIT | {"deepstack_visual_indexes": [0, 1]}),
}
_LINEAR = {"head_dim": 32, "layer_types": ["linear_attention", "full_attention"]}
_LINEAR |= {f"linear_{part}_head_dim": 8 for part in ("key", "value")}
_LINEAR |= {f"linear_num_{part}_heads": 2 for part in ("key", "value")}
PLAIN = {
    "gemma3": (
        *({"head_dim": 8, "sliding_window": 12}, _VIT, {"mm_tokens_per_image": 4}, "Gemma3"),
        {"image_processor_type": "Gemma3ImageProcessor", "size": {"height": 16, "width": 16}},
        *({"image_seq_length": 4}, "<boi>"),
    ),
    "qwen3_5": _qwen("Qwen3VL", _LINEAR, _QWEN_VIT),
}
KINDS = FAST | PLAIN


def save_seeing(folder, kind="idefics3"):
    text, tower, own, processor, images, settings, mark = KINDS[kind]
    parts = {"text_config": _TEXT | text, "vision_config": tower, "pad_token_id": None}
    parts = json.loads(json.dumps(parts | own))
    config = AutoConfig.for_model(kind, **parts, image_token_id=PLACEHOLDER)
    torch.manual_seed(0)
    model = AutoModelForImageTextToText.from_config(config)
    for name, weight in model.named_parameters():
        if "projector" in name or "connector" in name:  # some start at 0, and would show no image
            torch.nn.init.normal_(weight, std=0.2)
    model.save_pretrained(folder)

    backend = Tokenizer(models.BPE(IDS, []))
    backend.decoder = decoders.Fuse()
    backend.add_special_tokens(SPECIAL)
    named = {"image_token": "<image>", "boi_token": "<boi>", "eoi_token": "<eoi>"}
    ends = {"bos_token": "<s>", "eos_token": "</s>", "pad_token": "</s>"}
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=backend, extra_special_tokens=named, **ends
    )
    tokenizer.save_pretrained(folder)
    files = {  # as with LLaVA, only the processor has the template
        "preprocessor_config": images | {"processor_class": f"{processor}Processor"},
        "processor_config": settings | {"processor_class": f"{processor}Processor"},
        "chat_template": {"chat_template": TEMPLATE.replace("MARK", repr(mark))},
    }
    for name, content in files.items():
        Path(folder, f"{name}.json").write_text(json.dumps(content))
    return folder


def noise(seed, size=(24, 16)):
    values = np.random.default_rng(seed).integers(256, size=(size[1], size[0], 3), dtype=np.uint8)
    return Image.fromarray(values)
