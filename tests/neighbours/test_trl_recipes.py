"""Every option of the installed TRL, at values other than its default.

Each is honoured, refused by name, or on one of the two lists in the docs. TRL supplies the options
and their values, says what a recipe resolves to, and shows that the dropped ones change nothing.
"""

import re
import warnings
from dataclasses import MISSING, fields
from enum import EnumType
from fnmatch import fnmatch
from pathlib import Path
from types import NoneType
from typing import get_args, get_origin

import pytest
import torch
import yaml
from datasets import Dataset
from transformers import get_scheduler
from trl import DatasetMixtureConfig, GRPOConfig, GRPOTrainer, ModelConfig
from trl.scripts.grpo import GRPOScriptArguments

from grpo import UserError, from_trl
from grpo.config.settings import resolve
from grpo.config.trl_options import REFUSED
from grpo.run.schedule import rate_schedule
from tiny import tiny_model, tiny_tokenizer

KINDS = GRPOConfig, ModelConfig, GRPOScriptArguments, DatasetMixtureConfig
FIELDS = {field.name: field for kind in KINDS for field in fields(kind) if field.init}
OF_TRAINER = {field.name for field in fields(GRPOConfig)}
DOCS = (Path(__file__).parents[2] / "docs" / "from-trl.md").read_text(encoding="utf-8")

# A recipe in which most options have an effect.
BASE = {
    **{"output_dir": "run", "use_cpu": True, "bf16": False, "activation_checkpointing": False},
    **{"max_steps": 48, "warmup_steps": 8, "eval_strategy": "steps", "logging_steps": 4},
    **{"dataset_name": "some/rows", "reward_funcs": ["mine.correct"], "beta": 0.01},
    **{"use_peft": True, "lora_target_modules": ["q_proj"], "save_steps": 8},
}
# What the others need beside it, in TRL too.
NEEDS = {
    "vllm_importance_*": {"use_vllm": True},
    "loss_type": {"gradient_accumulation_steps": 2},
    "sapo_*": {"loss_type": "sapo"},
    "vespo_*": {"loss_type": "vespo"},
    "num_train_epochs": {"max_steps": -1},
    "lr_scheduler_kwargs": {"lr_scheduler_type": "cosine_with_min_lr"},
    "gradient_checkpointing": {"activation_checkpointing": None},
    "use_bnb_nested_quant": {"load_in_4bit": True},
    "cast_lm_head_to_fp32": {"bf16": True},
    "metric_for_best_model": {"load_best_model_at_end": True},
    "log_completions_hub_repo": {"log_completions": True},
}
# Where a type does not tell the values that make sense.
VALUES = {
    "loss_type": ["grpo", "bnpo", "dr_grpo", "cispo", "sapo", "luspo", "vespo"],
    "scale_rewards": ["batch", "none"],
    "importance_sampling_level": ["sequence"],
    "multi_objective_aggregation": ["normalize_then_sum"],
    "vllm_importance_sampling_mode": ["token_truncate", "token_mask", "sequence_truncate"],
    "generation_batch_size": [16],
    "num_generations": [4],
    "max_steps": [24],
    "warmup_steps": [4, 0.25, 0.1],
    "max_tool_calling_iterations": [0, 2],
    "shuffle_dataset": [False, None],
    **{name: [1.5] for name in ("delta", "vllm_importance_sampling_cap")},
    "reward_weights": [[0.5]],
    "report_to": ["wandb", ["tensorboard"], "mlflow", ["trackio"], "comet_ml"],
    "metric_for_best_model": ["loss", "eval_kl"],
    "use_bnb_nested_quant": [False],  # with a 4-bit base, ours is on
    "dtype": ["bfloat16", "float16"],
    "reward_funcs": [["accuracy_reward"], ["get_soft_overlong_punishment"], ["mine.other"]],
    "lr_scheduler_kwargs": [{"min_lr": 1e-7}, '{"min_lr_rate": 0.5}', {"num_cycles": 2}],
    "model_init_kwargs": [{"dtype": "bfloat16"}, {"use_sliding_window": False}, {"revision": "b"}],
    "accelerator_config": [
        {"split_batches": True},
        {"gradient_accumulation_kwargs": {"num_steps": 2}},
    ],
    "pad_to_multiple_of": [16],
    "debug": ["underflow_overflow"],
    "include_for_metrics": [["loss"]],
    "attn_implementation": ["eager"],
    "cache_implementation": ["dynamic"],
    "activation_checkpointing_kwargs": [{"use_reentrant": True}],
    "gradient_checkpointing_kwargs": [{"use_reentrant": True}],
}
LEFT_OUT = [
    ("optim", "adamw_torch"),  # the default, unfused
    ("gradient_checkpointing", False),  # as BASE has it
    ("lr_scheduler_type", "cosine_with_min_lr"),  # TRL needs its lr_scheduler_kwargs, as in NEEDS
]
# Beside REFUSED, only these have values that grpo cannot honour.
PARTLY_REFUSED = {
    *("lr_scheduler_type", "lr_scheduler_kwargs", "model_init_kwargs", "accelerator_config"),
    *("dtype", "reward_funcs"),
}


def values_of(field):
    usual = BASE.get(field.name, None if field.default is MISSING else field.default)
    kinds = [get_origin(kind) or kind for kind in get_args(field.type) or [field.type]]
    kinds = [list] if get_origin(field.type) is list else [k for k in kinds if k is not NoneType]
    named = [each.value for kind in kinds if isinstance(kind, EnumType) for each in kind]
    if field.name in VALUES:
        return VALUES[field.name]
    if choices := field.metadata.get("choices") or named or [True, False] * (kinds == [bool]):
        return [each for each in choices if each != usual]
    if int in kinds or field.name.endswith("_steps"):
        return [2 * usual if usual and usual > 0 else 2]
    if float in kinds:
        return [usual / 2 if usual else 0.25]
    return [{"other": 1} if dict in kinds else ["other"] if list in kinds else "other"]


def listed(heading, column):
    """The names and patterns in a table of the docs."""
    table = DOCS.partition(f"### {heading}\n")[2].partition("\n#")[0]
    cells = [line.split("|")[column] for line in table.splitlines() if line.startswith("|")]
    patterns = re.findall(r"`([\w*]+)`", "".join(cells))
    return {name for name in FIELDS if any(fnmatch(name, pattern) for pattern in patterns)}


CASES = [(name, value) for name, field in FIELDS.items() for value in values_of(field)]
CASES = [case for case in CASES if case not in LEFT_OUT]
WARNED = listed("Named in a warning", 1)
HARMLESS = listed("Options that cannot change training", 2)


def context_of(name):
    return BASE | next((needs for pattern, needs in NEEDS.items() if fnmatch(name, pattern)), {})


def converted(config):
    """(our whole settings, the warnings)"""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        settings = from_trl(config)
    tools = {"tools": "mine.py:add"}  # which a limit of turns needs
    return resolve(settings | tools), " ".join(str(each.message) for each in caught)


def in_trl(options):
    with warnings.catch_warnings(action="ignore"):
        return GRPOConfig(**{name: options[name] for name in options.keys() & OF_TRAINER})


@pytest.mark.parametrize(("name", "value"), CASES, ids=[f"{n}={v}"[:60] for n, v in CASES])
def test_an_option_is_honoured_or_refused_by_name_or_documented(name, value, tmp_path):
    options = context_of(name) | {name: value}
    (recipe := tmp_path / "recipe.yaml").write_text(yaml.safe_dump(options))
    try:
        ours, warning = converted(recipe)
    except UserError as refusal:
        ours, warning = None, str(refusal)
    if ours is None:
        assert f" {name} is " in warning
        assert name in REFUSED or name in PARTLY_REFUSED
        return
    is_changed = ours != converted(context_of(name))[0]
    if name in HARMLESS - {"accelerator_config"}:  # whose values here change the batch's size
        assert not is_changed
    elif not is_changed:
        assert name in WARNED
        assert name in warning or str(value) in warning
    elif name in OF_TRAINER:
        assert_as_in_trl(ours, options)


def assert_as_in_trl(ours, options):
    """The recipe means what TRL's own object makes of it."""
    theirs = in_trl(options)
    rest = {name: value for name, value in options.items() if name not in OF_TRAINER}
    from_object = from_trl(theirs.to_dict() | rest) | {"tools": "mine.py:add"}
    assert ours == resolve(from_object)
    assert ours.prompts_per_step * ours.group_size == theirs.generation_batch_size
    assert ours.gradient_checkpointing == theirs.activation_checkpointing
    assert ours.shuffle == bool(theirs.shuffle_dataset)
    if theirs.max_steps > 0:
        assert ours.steps * ours.mini_batches * ours.updates_per_batch == theirs.max_steps
        rates = [ours.lr * rate_schedule(ours).share(done) for done in range(theirs.max_steps)]
        assert rates == pytest.approx(list(rates_in_trl(theirs)), rel=1e-9, abs=1e-18)


def rates_in_trl(config):
    optimizer = torch.optim.SGD([torch.zeros(1)], config.learning_rate)
    steps, extras = config.max_steps, config.lr_scheduler_kwargs
    warmup = config.get_warmup_steps(steps)
    schedule = get_scheduler(config.lr_scheduler_type, optimizer, warmup, steps, extras)
    for _ in range(steps):
        yield schedule.get_last_lr()[0]
        optimizer.step()
        schedule.step()


# TRL cannot run these in one process on a CPU, without other packages or a server.
CANNOT_RUN = [
    *("auto_find_batch_size", "torch_compile*", "*liger*", "tf32", "*_full_eval", "ddp_backend"),
    *("use_transformers_*", "transformers_*", "local_rank", "fsdp_config", "accelerator_config"),
    *("dataloader_num_workers", "dataloader_p*_workers", "dataloader_prefetch_factor"),
    *("dataloader_multiprocessing_context", "batch_eval_metrics", "eval_on_start"),
    # These would outlast the test: a signal handler, torch's global flags, hooks and log levels.
    *("enable_jit_checkpoint", "full_determinism", "debug", "log_level*"),
]


def test_trl_ends_in_the_same_weights_whatever_the_dropped_options_are(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    tiny_model("llama", attention_dropout=0.0).save_pretrained("tiny")
    rows = Dataset.from_list([{"prompt": f"{n}+{n}?"} for n in range(0, 60, 5)])
    tokenizer = tiny_tokenizer()
    tokenizer.pad_token = "</s>"
    usual = {"output_dir": "run", "use_cpu": True, "bf16": False, "max_steps": 2}
    usual |= {"learning_rate": 1e-2, "adam_epsilon": 1e-4, "save_strategy": "no"}
    usual |= {"num_generations": 4, "max_completion_length": 4}

    def reward(completion_ids, **_):
        return [sum(ids) % 5 / 4 for ids in completion_ids]

    def weights(**options):
        with warnings.catch_warnings(action="ignore"):
            config = in_trl(usual | options)
            trainer = GRPOTrainer("tiny", reward, config, rows, processing_class=tokenizer)
            trainer.train()
        return torch.nn.utils.parameters_to_vector(trainer.model.parameters())

    runnable = {n for n in HARMLESS & OF_TRAINER if not any(fnmatch(n, p) for p in CANNOT_RUN)}
    dropped = {name: value for name, value in CASES if name in runnable}
    assert len(dropped) > 70
    first = weights()
    assert (weights(**dropped) - first).abs().max() < 1e-5
    assert (weights(seed=1) - first).abs().max() > 1e-3
