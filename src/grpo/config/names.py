"""The names of the settings, as each kind of caller writes them and as other trainers do."""

import os
import re
import shlex
from collections.abc import Collection, Mapping
from difflib import get_close_matches
from typing import Any

# Our setting -> its names in TRL, verl and peft.
KNOWN_AS = {
    "model": ("model_name", "model_name_or_path", "model_path", "model_id"),
    "data": ("dataset", "dataset_name", "train_dataset", "train_files", "train_file"),
    "eval_data": ("eval_dataset", "val_files", "validation_file"),
    "prompt_column": ("prompt_key", "dataset_prompt_column"),
    "image_column": ("image_key", "images_column"),
    "processor_kwargs": ("max_pixels", "min_pixels", "mm_processor_kwargs"),
    "reward": ("reward_funcs", "reward_fn", "reward_function", "reward_model_name_or_path"),
    "judge_url": ("judge_base_url", "judge_api_base"),
    "judge_rubric": ("rubric", "judge_prompt"),
    "environment": ("environment_factory", "env"),
    "max_turns": ("max_tool_calling_iterations", "max_assistant_turns"),
    "out": ("output", "output_dir", "default_local_dir"),
    "steps": ("max_steps", "num_steps", "total_training_steps"),
    "prompts_per_step": ("batch_size", "train_batch_size", "per_device_train_batch_size"),
    "group_size": ("num_generations", "num_rollouts", "n"),
    "max_new_tokens": ("max_completion_length", "max_response_length", "max_tokens"),
    "method": ("loss_type", "algorithm", "adv_estimator"),
    "beta": ("kl_coef", "kl_loss_coef"),
    "lr": ("learning_rate",),
    "lr_schedule": ("lr_scheduler_type", "lr_scheduler", "scheduler"),
    "warmup_steps": ("warmup_ratio", "lr_warmup_steps"),
    "max_grad_norm": ("grad_clip", "clip_grad"),
    "adam_betas": ("adam_beta1", "adam_beta2", "betas"),
    "epochs": ("num_train_epochs", "total_epochs"),
    "mini_batches": ("ppo_mini_batch_size", "steps_per_generation"),
    "lora_targets": ("target_modules", "lora_target_modules"),
    "keep_best": ("load_best_model_at_end",),
    "patience": ("early_stopping_patience",),
    "updates_per_batch": ("num_iterations", "ppo_epochs"),
    "lora_rank": ("lora_r", "use_peft", "peft_config"),
    "memory_budget": ("gradient_accumulation_steps",),
    "precision": ("bf16", "fp16", "dtype", "torch_dtype"),
    "device": ("use_cpu",),
    "eval_every": ("eval_steps", "test_freq"),
    "save_every": ("save_steps", "save_freq"),
    "keep_checkpoints": ("save_total_limit", "max_actor_ckpt_to_keep"),
    "log_to": ("report_to", "logger"),
    "resume": ("resume_from_checkpoint",),
    "from_": ("resume_from_path",),
}
# Flags that are spelled unlike their settings. A file or a keyword may have either spelling.
SPELLED = {"tool": "tools", "from": "from_"}
PYTHON_OBJECT = "<Python object>"  # stands for a model, rows or a function that has no name
_COMMAND = "\n  grpo train "  # the last line of a message
TRACKERS = ("tensorboard", "wandb", "mlflow", "trackio")  # each has a folder in the run directory


def flag(key: str) -> str:
    return "--tool" if key == "tools" else "--" + key.removesuffix("_").replace("_", "-")


def as_command(settings: Mapping[str, Any]) -> str:
    """A line to end a message with, which a shell can run."""
    words = []
    for key, values in settings.items():
        for value in values if isinstance(values, list | tuple) else [values]:
            if isinstance(value, bool):
                words.append(flag(key if value else f"no_{key}"))
            else:
                words.append(f"{flag(key)} {shlex.quote(str(value))}")
    return _COMMAND + " ".join(words)


def as_call(settings: Mapping[str, Any]) -> str:
    """The same for Python, with ... for each object."""
    plain = {k: os.fspath(v) if isinstance(v, os.PathLike) else v for k, v in settings.items()}
    arguments = ", ".join(f"{key}={value!r}" for key, value in plain.items())
    return f"\n  grpo.train({arguments.replace(repr(PYTHON_OBJECT), '...')})"


def meant_by(name: str, keys: Collection[str]) -> str | None:
    """Which of `keys` a caller probably wanted. The cutoff is strict: a bad guess misleads."""
    name = name.lstrip("-").replace("-", "_").lower()
    others = {other: key for key, names in KNOWN_AS.items() if key in keys for other in names}
    close = get_close_matches(name, [*keys, *others], n=1, cutoff=0.85)
    return others.get(close[0], close[0]) if close else None


def as_keywords(message: str, keys: Collection[str], call: str = "") -> str:
    """Messages name flags. For a caller in Python, --lora-rank 16 becomes lora_rank=16.

    `call` takes the place of the command at its end.
    """

    def keyword(found: re.Match[str]) -> str:
        key, value = found[1].replace("-", "_"), found[2] or ""
        key = SPELLED.get(key, key)
        if key.startswith("no_") and key[3:] in keys:
            return f"{key[3:]}=False{value}"
        return f"{key}={value.strip().replace('none', repr('none'))}" if key in keys else found[0]

    message, start, flags = message.partition(_COMMAND)
    message = re.sub(r"(?<![^\s(])--(\w[\w-]*)( \d+\b| none\b)?", keyword, message)
    return message + (call or start + flags)
