"""Tiny random models, and a tokenizer with one token for each character."""

import copy
import json
import string
from dataclasses import replace

import numpy as np
import torch
from tokenizers import Tokenizer, decoders, models, processors
from transformers import AutoConfig, PreTrainedTokenizerFast

from grpo.inference.engine import LocalEngine
from grpo.models.loading import auto_class, load_policy
from grpo.models.options import LoadOptions
from grpo.models.policy import PolicyModel
from grpo.records import Episode, Group, Request, Row, SamplingParams, Turn
from grpo.trainer.logprobs import TreeLogprobs
from grpo.trainer.padded import PaddedLogprobs
from grpo.utils import aio

VOCABULARY = ["<s>", "</s>", "<unk>", *string.digits, *"abcdefgh +?:"]
BOS, EOS = 0, 1
DEVICE = "cpu"  # pytest's --device sets it
TEMPLATE = (
    "<s>{% for m in messages %}{{ m.role[0] }}:{{ m.content }}</s>{% endfor %}"
    "{% if add_generation_prompt %}a:{% endif %}"
)

_GROUPED = {"intermediate_size": 48, "num_key_value_heads": 2, "attention_dropout": 0.3}
_WINDOWED = _GROUPED | {"sliding_window": 12}
_ALTERNATING = {"layer_types": ["sliding_attention", "full_attention"]}
_GEMMA = _WINDOWED | {"head_dim": 8, "query_pre_attn_scalar": 6}
_EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}
_GRANITE = _GROUPED | {
    "logits_scaling": 3.0,
    "attention_multiplier": 0.2,
    "residual_multiplier": 0.7,
}
_GRANITE4 = _GRANITE | {
    "num_local_experts": 0,
    "shared_intermediate_size": 48,
    "position_embedding_type": "rope",
    "mamba_n_heads": 4,
}
_MROPE = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [2, 2, 2]}
_SCALED_YARN = {  # Ministral 3 scales its queries by their position
    "rope_type": "yarn",
    "rope_theta": 100.0,
    "factor": 32.0,
    "original_max_position_embeddings": 16,
    "llama_4_scaling_beta": 0.1,
}
# name -> (model type, settings). Dropout is on wherever it can be, since it must have no effect.
FAST = {
    "llama": ("llama", _GROUPED | {"tie_word_embeddings": True}),
    "llama3-rope": (
        "llama",
        _GROUPED
        | {
            "rope_parameters": {
                "rope_type": "llama3",
                "rope_theta": 100.0,
                "factor": 4.0,
                "low_freq_factor": 1.0,
                "high_freq_factor": 4.0,
                "original_max_position_embeddings": 16,
            }
        },
    ),
    "dynamic-rope": (
        "llama",
        _GROUPED | {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0}},
    ),
    "qwen2": ("qwen2", _GROUPED),
    "qwen3": ("qwen3", _GROUPED | {"head_dim": 12}),
    "gpt2": ("gpt2", {"scale_attn_by_inverse_layer_idx": True}),
    "mistral": ("mistral", _WINDOWED),
    "qwen2-window": ("qwen2", _WINDOWED | {"use_sliding_window": True, "max_window_layers": 1}),
    "gemma2": ("gemma2", _GEMMA | {"attn_logit_softcapping": 1.0, "final_logit_softcapping": 2.0}),
    "gemma3": ("gemma3_text", _GEMMA | _ALTERNATING),
    "phi3": ("phi3", _WINDOWED | {"partial_rotary_factor": 0.5}),
    "olmo2": ("olmo2", _GROUPED),
    "olmo3": ("olmo3", _WINDOWED | _ALTERNATING),
    "granite": ("granite", _GRANITE),
    "granite-moe": ("granitemoe", _GRANITE | _EXPERTS),
    "granite4": ("granitemoehybrid", _GRANITE4 | {"layer_types": ["attention"] * 2}),
    "smollm3": ("smollm3", _GROUPED | {"no_rope_layer_interval": 2}),
    "qwen3-moe": (
        "qwen3_moe",
        _GROUPED | {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16},
    ),
    "mixtral": ("mixtral", _WINDOWED | _EXPERTS),
    "gpt-neox": ("gpt_neox", {"intermediate_size": 48, "attention_dropout": 0.3}),
    "cohere": ("cohere", _GROUPED | {"logit_scale": 0.5, "use_qk_norm": True}),
    "cohere2": ("cohere2", _WINDOWED | _ALTERNATING | {"logit_scale": 0.5}),
    "starcoder2": ("starcoder2", _WINDOWED),
    "ministral3": ("ministral3", _GROUPED | {"head_dim": 8, "rope_parameters": _SCALED_YARN}),
    "qwen3-vl": ("qwen3_vl_text", _GROUPED | {"head_dim": 12, "rope_parameters": _MROPE}),
}
HYBRID = {
    "lfm2": ("lfm2", _GROUPED | {"layer_types": ["conv", "full_attention"]}),
    "qwen3.5": (
        "qwen3_5_text",
        _GROUPED
        | {"head_dim": 16, "layer_types": ["linear_attention", "full_attention"]}
        | {f"linear_{part}_head_dim": 8 for part in ("key", "value")}
        | {f"linear_num_{part}_heads": 2 for part in ("key", "value")},
    ),
}
PLAIN = {
    "stablelm": ("stablelm", _GROUPED),
    "mamba": ("mamba", {"state_size": 4}),
}
# Text models that come inside a multimodal class: family -> (its type, its vision tower's settings)
_TOWER = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
_QWEN_TOWER = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2}
MULTIMODAL = {
    "llama": ("idefics3", _TOWER | {"num_hidden_layers": 1}),
    "gemma3": ("gemma3", _TOWER | {"num_hidden_layers": 1}),
    "ministral3": ("mistral3", _TOWER | {"num_hidden_layers": 1}),
    "qwen3-vl": ("qwen3_vl", _QWEN_TOWER | {"out_hidden_size": 32, "deepstack_visual_indexes": []}),
    "qwen3.5": ("qwen3_5", _QWEN_TOWER | {"out_hidden_size": 32}),
}
FAMILIES = FAST | HYBRID | PLAIN


def tiny_model(family="llama", multimodal=False, **overrides):
    model_type, settings = FAMILIES[family]
    common = {
        "vocab_size": len(VOCABULARY),
        "hidden_size": 32,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "max_position_embeddings": 512,
        "initializer_range": 0.2,  # large, so that a wrong mask or position shows in the logits
        "bos_token_id": BOS,
        "eos_token_id": EOS,
        "pad_token_id": None,
    }
    torch.manual_seed(0)
    config = AutoConfig.for_model(model_type, **copy.deepcopy(common | settings | overrides))
    if multimodal or family == "qwen3-vl":  # which has no class for text alone
        outer, tower = MULTIMODAL[family]
        parts = {"text_config": config.to_dict(), "vision_config": dict(tower)}
        config = AutoConfig.for_model(outer, **parts, pad_token_id=None)
    model = auto_class(config).from_config(config).eval()
    for name, parameter in model.named_parameters():
        if name.endswith(".bias"):  # they start at 0, which would hide a forgotten one
            torch.nn.init.normal_(parameter, std=0.2)
    return model


def tiny_policy(family="llama", dtype=torch.float32, device=None, **overrides):
    return PolicyModel(tiny_model(family, **overrides).to(device or DEVICE), (EOS,), dtype)


def tiny_tokenizer(template=TEMPLATE):
    ids = {token: i for i, token in enumerate(VOCABULARY)}
    backend = Tokenizer(models.BPE(ids, [], unk_token="<unk>"))
    backend.decoder = decoders.Sequence([decoders.ByteFallback(), decoders.Fuse()])
    backend.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", BOS)])
    return PreTrainedTokenizerFast(
        tokenizer_object=backend,
        bos_token="<s>",
        eos_token="</s>",
        unk_token="<unk>",
        chat_template=template,
    )


# It closes a turn with a token that is not the tokenizer's end token.
TURNS = (
    "{% for m in messages %}<|{{ m.role }}|>{{ m.content }}<|end|>{% endfor %}"
    "{% if add_generation_prompt %}<|assistant|>{% endif %}"
)
RESPONSE_TEMPLATE = {
    "defaults": {"role": "assistant"},
    "start_anchor": "<|assistant|>",
    "fields": {
        "reasoning_content": {"open": "<|think|>", "close": "<|done|>"},
        "tool_calls": {"open": "<call>", "close": "</call>", "repeats": True, "content": "json"},
        "content": {"close": "<|end|>"},
    },
}


def chat_tokenizer(template=TURNS, **settings):
    """With all of ASCII, and tokens for turns and thoughts."""
    ids = {token: i for i, token in enumerate(["<s>", "</s>", *string.printable])}
    backend = Tokenizer(models.BPE(ids, []))
    backend.decoder = decoders.Sequence([decoders.ByteFallback(), decoders.Fuse()])
    backend.add_special_tokens(["<|user|>", "<|assistant|>", "<|end|>", "<|think|>", "<|done|>"])
    backend.add_tokens(["<call>"])
    ends = {"bos_token": "<s>", "eos_token": "</s>"}
    return PreTrainedTokenizerFast(
        tokenizer_object=backend, chat_template=template, **ends, **settings
    )


def save_tiny(folder, family="llama", **overrides):
    tiny_model(family, **overrides).save_pretrained(folder)
    tiny_tokenizer().save_pretrained(folder)
    return folder


def turn(context_ids, sampled_ids):
    ending = "end_token" if sampled_ids[-1] == EOS else "length"
    return Turn(tuple(context_ids), tuple(sampled_ids), (0.0,) * len(sampled_ids), ending)


def episode(context_ids, sampled_ids, completion=""):
    return Episode((turn(context_ids, sampled_ids),), completion)


def requests(contexts, group_size, max_tokens, greedy=False, stop_token_ids=(EOS,), **params):
    common = SamplingParams(max_tokens, greedy=greedy, stop_token_ids=stop_token_ids, **params)
    return [
        Request(context, replace(common, seed=seed))
        for index, context in enumerate(contexts)
        for seed in np.random.SeedSequence((0, index)).spawn(group_size)
    ]


def generate_all(engine, asked):
    return aio.run(aio.gather(map(engine.generate, asked)))


def sample(runner, *asked, tokenizer=None, **params):
    """One-turn episodes, group after group. It takes the arguments of `requests`."""
    engine = LocalEngine(runner.policy, runner, tokenizer)
    asked = requests(*asked, stop_token_ids=runner.policy.end_ids, **params)
    return [Episode((turn,)) for turn in generate_all(engine, asked)]


def at_temperature(temperature, episodes):
    return [
        replace(each, turns=tuple(replace(turn, temperature=temperature) for turn in each.turns))
        for each in episodes
    ]


def tree_logp(policy, episodes):
    return TreeLogprobs(policy)(episodes).logp


def padded_logp(policy, episodes):
    return PaddedLogprobs(policy)(episodes).logp


def ragged_episodes():
    """Four groups of four, with every way in which sequences can share a prefix."""
    rng = np.random.default_rng(0)
    long = [int(token) for token in rng.integers(len(VOCABULARY), size=150)]  # over one block
    answers = [[5, 6, 7, EOS], [5, 6, 7, EOS], [5, 6, 8, *long[:20]], [EOS]]
    prompts = [long, [*long[:140], EOS, 5], [*long, 5]]  # the last runs on into the first's answers
    return [episode(prompt, answer) for prompt in prompts for answer in answers] + [
        episode([BOS], answer) for answer in answers
    ]


def group(rewards, episodes=None, prompt="a"):
    episodes = episodes or [episode([BOS], [EOS])] * len(rewards)
    rewarded = [replace(e, rewards={"r": r}) for e, r in zip(episodes, rewards, strict=True)]
    return Group(Row(prompt, {}, "test"), rewarded)


def write_jsonl(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def read_jsonl(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def tiny_adapter(base, **options):
    """A LoRA adapter on the model `base` that has moved away from it, as if trained."""
    from peft import LoraConfig, get_peft_model

    defaults = {"r": 4, "lora_dropout": 0.5, "target_modules": "all-linear"}
    transposed = base.config.model_type == "gpt2"
    config = LoraConfig(task_type="CAUSAL_LM", fan_in_fan_out=transposed, **defaults | options)
    adapter = get_peft_model(base, config)
    nudge(adapter)
    return adapter


def nudge(model, size=0.05):
    """Move every trainable weight."""
    generator = torch.Generator().manual_seed(1)
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data += size * torch.randn(parameter.shape, generator=generator).to(parameter)


def load_tiny(model, **options):
    own = {key: options.pop(key) for key in LoadOptions.__dataclass_fields__ if key in options}
    load_options = LoadOptions(**{"device": torch.device(DEVICE), "dtype": torch.float32} | own)
    return load_policy(model, tiny_tokenizer(), load_options, **options)
