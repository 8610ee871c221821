"""Randomly initialised models with a tokenizer of their own, which need no download."""

import random
import re
import sys
from typing import Any

from workloads import WORKLOADS

_QWEN = {"model_type": "qwen2", "tie_word_embeddings": True, "max_position_embeddings": 32768}
RANDOM_MODELS = {
    "random-8b": _QWEN
    | {
        "model_type": "qwen3",
        "tie_word_embeddings": False,
        "vocab_size": 151936,
        "hidden_size": 4096,
        "intermediate_size": 12288,
        "num_hidden_layers": 36,
        "num_attention_heads": 32,
        "num_key_value_heads": 8,
        "head_dim": 128,
    },
    "random-7b": _QWEN
    | {
        "tie_word_embeddings": False,
        "vocab_size": 152064,
        "hidden_size": 3584,
        "intermediate_size": 18944,
        "num_hidden_layers": 28,
        "num_attention_heads": 28,
        "num_key_value_heads": 4,
    },
    "random-1.5b": _QWEN
    | {
        "vocab_size": 151936,
        "hidden_size": 1536,
        "intermediate_size": 8960,
        "num_hidden_layers": 28,
        "num_attention_heads": 12,
        "num_key_value_heads": 2,
    },
    "random-0.5b": _QWEN
    | {
        "vocab_size": 151936,
        "hidden_size": 896,
        "intermediate_size": 4864,
        "num_hidden_layers": 24,
        "num_attention_heads": 14,
        "num_key_value_heads": 2,
    },
    "random-8m": _QWEN
    | {
        "vocab_size": 8192,
        "hidden_size": 256,
        "intermediate_size": 768,
        "num_hidden_layers": 8,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
    },
    "random-tiny": _QWEN
    | {
        "vocab_size": 512,
        "hidden_size": 64,
        "intermediate_size": 128,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
    },
}
SPECIAL = ["<end>", "<start>", "<pad>", "<unknown>"]
PIECE = r"[A-Za-z]+|\S"  # a word, a digit or a sign, which gives about as many tokens as SmolLM2
TEMPLATE = (
    "<start>system You are a helpful assistant who works out each sum with care, one step at a "
    "time, and then answers.<end>"
    "{% for m in messages %}<start>{{ m.role }} {{ m.content }}<end>{% endfor %}"
    "{% if add_generation_prompt %}<start>assistant{% endif %}"
)


def random_model(name: str, dtype: Any, device: str, **changes: Any) -> tuple[Any, Any]:
    """(the model, its tokenizer), with the same weights every time. `changes` go to its config."""
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    config = AutoConfig.for_model(**RANDOM_MODELS[name] | changes, eos_token_id=0, pad_token_id=2)
    torch.manual_seed(0)
    with torch.device(device):
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    for parameter in model.parameters():  # `model.to` would change the rotary frequencies too
        parameter.data = parameter.data.to(dtype)
    return model, word_tokenizer(config.vocab_size)


def word_tokenizer(size: int) -> Any:
    """The workloads' words, and then made-up ones up to `size`."""
    from tokenizers import Regex, Tokenizer, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    rng = random.Random(0)  # not whole rows, whose images would take a gigabyte
    texts = [workload.problem(rng)[0] for workload in WORKLOADS.values() for _ in range(1000)]
    words = [*SPECIAL, *sorted(set(re.findall(PIECE, " ".join([TEMPLATE, *texts, "user"]))))]
    words += [f"w{number}" for number in range(size - len(words))]
    backend = Tokenizer(models.WordLevel({word: i for i, word in enumerate(words)}, SPECIAL[3]))
    backend.pre_tokenizer = pre_tokenizers.Split(Regex(PIECE), "removed", invert=True)
    names = ("eos_token", "bos_token", "pad_token", "unk_token")
    special = dict(zip(names, SPECIAL, strict=True))
    return PreTrainedTokenizerFast(tokenizer_object=backend, chat_template=TEMPLATE, **special)


if __name__ == "__main__":  # NAME FOLDER: save a model as it would be published
    import torch

    for part in random_model(sys.argv[1], torch.bfloat16, "cpu"):
        part.save_pretrained(sys.argv[2])
