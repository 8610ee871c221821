"""A TRL job as our settings: a GRPOConfig, a dict, or a recipe for `trl grpo` or for open-r1.

Each option is converted, or cannot change the result and is dropped, or is refused by name.
"""

import math
import os
import warnings
from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import fields, is_dataclass
from difflib import get_close_matches
from enum import Enum
from pathlib import Path
from typing import Any

from grpo.core.objective import Objective
from grpo.core.peers import TRL_DEFAULTS
from grpo.core.rules import DEFAULTS, is_number
from grpo.errors import UserError
from grpo.spelling import flag
from grpo.trl_options import CONVERTED, DROPPED, NOTED, OPEN_R1_REWARDS, REFUSED, REWARDS

# Options that become one setting of ours, with the same value.
RENAMED = {
    "output_dir": "out",
    "model_name_or_path": "model",
    "dataset_prompt_column": "prompt_column",
    "num_generations": "group_size",
    "max_completion_length": "max_new_tokens",
    "learning_rate": "lr",
    "num_iterations": "updates_per_batch",
    "shuffle_dataset": "shuffle",
    "load_best_model_at_end": "keep_best",
    **{name: name for name in ("weight_decay", "max_grad_norm", "adam_epsilon", "seed")},
    **{name: name for name in ("temperature", "top_p", "system_prompt", "trust_remote_code")},
    **{name: name for name in ("chat_template", "chat_template_kwargs", "gradient_checkpointing")},
}
SCHEDULES = {
    **dict.fromkeys(("constant", "constant_with_warmup"), "constant"),
    "linear": "linear",
    **dict.fromkeys(("cosine", "cosine_with_min_lr"), "cosine"),
}
_USUAL = CONVERTED | TRL_DEFAULTS


def from_trl(config: Any) -> dict[str, Any]:
    """The keywords for `grpo.train` that a TRL `GRPOConfig`, a dict or a YAML file stands for.

    What is left out takes TRL 1.20's default. An option that grpo cannot honour raises
    `grpo.UserError`, and one that it honours only in part gives a warning.
    """
    if isinstance(config, str | os.PathLike):
        settings, notes = read_recipe(Path(config).expanduser(), ())
    elif is_dataclass(config) and not isinstance(config, type):
        options = {field.name: getattr(config, field.name) for field in fields(config)}
        options.pop("gradient_checkpointing", None)  # on by default there, and only slower here
        settings, notes = _Conversion(options, "The TRL config", ()).result()
    elif isinstance(config, Mapping):
        settings, notes = _Conversion(config, "The TRL config", ()).result()
    else:
        raise UserError(f"from_trl takes a GRPOConfig, a dict or a path, not {config!r:.80}.")
    for note in notes:
        warnings.warn(note, stacklevel=2)
    return settings


def is_recipe(file: Path) -> bool:
    return file.suffix.lower() in (".yaml", ".yml")


def read_recipe(file: Path, overridden: Collection[str]) -> tuple[dict[str, Any], list[str]]:
    """(the settings, warnings). The caller has values of its own for the `overridden` settings."""
    try:
        import yaml
    except ImportError:
        raise UserError("Reading a YAML recipe needs PyYAML. Run: pip install pyyaml") from None
    try:
        options = yaml.safe_load(content := file.read_bytes())
        pairs = getattr(yaml.compose(content), "value", []) if isinstance(options, dict) else []
    except OSError as error:
        raise UserError(f"Cannot read {file}: {error.strerror}. Check the path.") from None
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        raise UserError(f"{file} must be YAML: {' '.join(str(error).split()):.400}.") from None
    if not pairs:
        raise UserError(f"{file} must hold TRL's options, one `name: value` on each line.")
    names = [key.value for key, _ in pairs]
    if twice := [name for name in names if names.count(name) > 1]:
        raise UserError(f"{file} sets {twice[0]} twice. Remove one of the two.")
    return _Conversion(options, str(file), overridden).result()


class _Conversion:
    def __init__(self, options: Mapping[str, Any], source: str, overridden: Collection[str]):
        self.given = {str(name): _plain(name, value) for name, value in options.items()}
        self.source, self.overridden = source, overridden
        self.settings: dict[str, Any] = {}
        self.notes: list[str] = []
        self.refusals: list[str] = []
        self.updates = 1  # optimiser steps on one sampled batch

    def __getitem__(self, name: str) -> Any:
        value = self.given.get(name)
        return _USUAL[name] if value is None else value

    def refuse(self, name: str, fix: str) -> None:
        self.refusals.append(f"  {name} is {self.given.get(name, _USUAL.get(name))!r:.120}: {fix}.")

    def result(self) -> tuple[dict[str, Any], list[str]]:
        self.check_each()
        if not self.refusals:  # these rely on the types
            self.settings = {ours: self[theirs] for theirs, ours in RENAMED.items()}
            for part in (self.batches, self.optimizer, self.model, self.task, self.objective):
                part()
        if self.refusals:
            raise UserError(
                "\n".join([f"{self.source} has options that grpo cannot honour:", *self.refusals])
            )
        settings = {key: value for key, value in self.settings.items() if value is not None}
        return settings, [f"{self.source}: {note}" for note in self.notes]

    def check_each(self) -> None:
        for name, value in self.given.items():
            if name in REFUSED:
                harmless, fix = REFUSED[name]
                if value not in (None, "", [], {}, *harmless):
                    self.refuse(name, fix)
            elif name in NOTED:
                self.notes += [f"{name} {NOTED[name]}."] if value else []
            elif name in CONVERTED:
                if wanted := _wrong_type(value, CONVERTED[name]):
                    self.refuse(name, wanted)
            elif name not in DROPPED and name not in TRL_DEFAULTS and not name.startswith("_"):
                close = get_close_matches(name, [*_USUAL, *REFUSED, *NOTED, *DROPPED], 1, 0.8)
                fix = f"Did you mean {close[0]}?" if close else "Remove it."
                self.refuse(name, f"TRL 1.20 has no such option. {fix} grpo's own go in flags")
        if self.given.get("max_completion_length", 0) is None:
            self.refuse("max_completion_length", "give a limit")

    def batches(self) -> None:
        """TRL counts answers and optimiser steps. We count prompts and sampled batches."""
        processes = self["num_processes"] or int(os.environ.get("WORLD_SIZE", "1"))
        at_once = self["per_device_train_batch_size"] * processes
        accumulated, size = self["gradient_accumulation_steps"], self["num_generations"]
        if min(at_once, accumulated, size, self["num_iterations"]) < 1:
            self.refusals.append("  Batch sizes, generations and iterations must be 1 or more.")
            return
        passes = self["steps_per_generation"] or self["generation_batch_size"] / at_once
        passes = passes or accumulated
        answers = self["generation_batch_size"] or at_once * passes
        if answers % size and "prompts_per_step" not in self.overridden:
            fix = "Add num_processes, the number of cards that it was written for"
            self.refuse("num_generations", f"that does not divide a batch of {answers}. {fix}")
        if passes % accumulated:
            fix = f"it must divide steps_per_generation, which is {passes:g}"
            self.refuse("gradient_accumulation_steps", fix)
        if self["loss_type"] == "bnpo" and accumulated > 1:
            self.notes.append("bnpo averages over a whole batch here, and not each micro-batch.")
        parts = max(1, int(passes // accumulated))
        self.updates = updates = parts * self["num_iterations"]
        self.settings |= {"prompts_per_step": answers // size, "mini_batches": parts}
        if self["max_steps"] > 0:
            self.settings["steps"] = math.ceil(self["max_steps"] / updates)
            if self["max_steps"] % updates:
                self.refuse("max_steps", f"use a multiple of {updates}, the steps on one batch")
        else:
            self.settings["epochs"] = self["num_train_epochs"]
        for ours, kind in (("eval_every", "eval"), ("save_every", "save")):
            every = self[f"{kind}_steps"] or self["logging_steps"]
            every *= max(self["max_steps"], 0) if every < 1 else 1
            by_strategy = {"no": 0, "steps": math.ceil(every / updates) or None}
            self.settings[ours] = by_strategy.get(strategy := self[f"{kind}_strategy"])
            if strategy not in (*by_strategy, "epoch", "best"):
                self.refuse(f"{kind}_strategy", "use no, steps or epoch")
            elif self.settings[ours] is None and ours not in self.overridden:
                self.notes.append(f"{kind}_strategy becomes a number of steps: {flag(ours)}.")
        if (
            self["load_best_model_at_end"]
            and self.given.get("greater_is_better") is False
            and "reward" in str(self.given.get("metric_for_best_model"))
        ):
            self.refuse("greater_is_better", "the highest reward is the best. Remove it")

    def optimizer(self) -> None:
        kind, extras = self["lr_scheduler_type"], dict(self["lr_scheduler_kwargs"])
        if kind not in SCHEDULES:
            self.refuse("lr_scheduler_type", f"use one of {', '.join(SCHEDULES)}")
        if kind == "cosine_with_min_lr":
            least, share = (_number(extras.pop(name, 0) or 0) for name in ("min_lr", "min_lr_rate"))
            if is_number(least) and least and self["learning_rate"]:
                share = least / self["learning_rate"]
            self.settings["min_lr_share"] = share
        if extras not in ({}, {"num_cycles": 0.5}):
            self.refuse("lr_scheduler_kwargs", "only min_lr or min_lr_rate can be set")
        warmup = 0 if kind == "constant" else self["warmup_steps"] or self["warmup_ratio"]
        if warmup >= 1 and (warmup := int(warmup) / self.updates) < 1:
            has_length = "steps" in self.settings and not {"steps", "epochs"} & {*self.overridden}
            if not (has_length or "warmup_steps" in self.overridden):
                self.refuse("warmup_steps", f"use 0, or at least the {self.updates} on one batch")
            warmup /= self.settings.get("steps", 1)
        self.settings |= {"lr_schedule": SCHEDULES.get(kind), "warmup_steps": warmup}
        self.settings["adam_betas"] = [self["adam_beta1"], self["adam_beta2"]]

    def model(self) -> None:
        loading, settings = dict(self["model_init_kwargs"]), self.settings
        dtypes = [str(x) for k in ("dtype", "torch_dtype") for x in (self[k], loading.pop(k, ""))]
        if {"float16", "torch.float16"} & set(dtypes):
            self.refusals.append("  The dtype is float16: use bfloat16 or float32.")
        if self["bf16"] or any("bfloat16" in dtype for dtype in dtypes):
            settings["precision"] = "bfloat16"
        elif self.given.get("bf16") is False:
            settings["precision"] = "float32"
        settings["trust_remote_code"] |= loading.pop("trust_remote_code", False) is True
        for name in ("attn_implementation", "use_cache", "device_map", "low_cpu_mem_usage"):
            loading.pop(name, None)
        if loading.pop("revision", None) not in (None, "main") or any(loading.values()):
            self.refuse("model_init_kwargs", "load the model yourself, and pass it as model=")
        settings["device"] = "cpu" if self["use_cpu"] else None
        settings["base_precision"] = "nf4" if self["load_in_4bit"] else None
        settings["top_k"] = max(self["top_k"], 0)
        if self["use_peft"]:
            settings |= {"lora_rank": self["lora_r"], "lora_alpha": self["lora_alpha"]}
            settings["lora_targets"] = self["lora_target_modules"] or None
            if not self["lora_target_modules"]:
                self.notes.append("every linear layer is adapted. Set lora_target_modules if not.")
        if self["max_tool_calling_iterations"]:
            settings["max_turns"] = self["max_tool_calling_iterations"] + 1
        trackers = self["report_to"] if isinstance(self["report_to"], list) else [self["report_to"]]
        settings["log_to"] = [name for name in trackers if name in ("wandb", "tensorboard")]
        if others := [name for name in trackers if name not in (*settings["log_to"], "none")]:
            self.notes.append(f"nothing is reported to {others[0]}. A callback can do that.")

    def task(self) -> None:
        settings, names = self.settings, self["reward_funcs"]
        if self["dataset_name"] and "data" not in self.overridden:
            parts = self["dataset_configs"] or [self["dataset_config"] or ""]
            if len(parts) > 1:
                self.refuse("dataset_configs", "name one")
            source = f"hf:{self['dataset_name']}:{parts[0]}:"
            settings["data"] = source + self["dataset_train_split"]
            if self["eval_strategy"] != "no":
                settings["eval_data"] = source + self["dataset_test_split"]
        # TRL leaves a text prompt bare. open-r1, whose options these are, makes a chat of it.
        of_open_r1 = self["dataset_prompt_column"], self["system_prompt"], self["chat_template"]
        settings["chat"] = any(of_open_r1) or any(str(name) in OPEN_R1_REWARDS for name in names)
        if "reward" in self.overridden:
            return
        model = self["reward_model_name_or_path"]
        rewards = [f"model:{model}"] * bool(model) + [self.reward(str(name)) for name in names]
        settings["reward"] = rewards or None
        if "accuracy" in names:
            settings["answer_column"] = "solution"
            self.notes.append("accuracy is the built-in math, which reads `solution` strictly.")

    def reward(self, name: str) -> str:
        if name not in REWARDS and "." not in name:
            self.refuse("reward_funcs", f"{name} is unknown here. Pass --reward FILE.py:NAME")
        return REWARDS.get(name) or (name if ":" in name else ":".join(name.rsplit(".", 1)))

    def objective(self) -> None:
        options = {name: value for name, value in self.given.items() if name in TRL_DEFAULTS}
        if cap := self["vllm_importance_sampling_cap"]:
            options["vllm_importance_sampling_clip_max"] = cap
        try:
            objective = Objective.from_trl(**options)
        except ValueError as error:
            self.refusals.append(f"  {error}.")
            return
        axes = {k: getattr(objective, k) for k in DEFAULTS if k not in ("beta", "reward_weights")}
        if "max_new_tokens" in self.overridden:  # which this then follows
            del axes["length_constant"]
        changed = {key: value for key, value in axes.items() if value != DEFAULTS[key]}
        if "method" in self.overridden:
            self.notes.append("--method takes the place of its loss and of its beta.")
        else:
            self.settings |= {"objective": changed, "beta": objective.beta}
        if set(objective.reward_weights) - {1.0}:
            self.settings["reward_weight"] = list(objective.reward_weights)


def _plain(name: str, value: Any) -> Any:
    """YAML reads 1e-6 as text, and no as false."""
    value = value.value if isinstance(value, Enum) else value
    if value is False and str(name).endswith("_strategy"):
        return "no"
    is_numeric = is_number(CONVERTED.get(name)) or name in TRL_DEFAULTS or name in REFUSED
    return _number(value) if is_numeric else list(value) if isinstance(value, tuple) else value


def _number(value: Any) -> Any:
    if isinstance(value, list):
        return list(map(_number, value))
    with suppress(ValueError):
        return float(value) if isinstance(value, str) else value
    return value


def _wrong_type(value: Any, usual: Any) -> str | None:
    """`usual` is the option's default. If that is None, the setting's own check follows."""
    if value is None or usual is None or (usual == ["none"] and isinstance(value, str)):
        return None
    if isinstance(usual, float):
        return None if is_number(value) and math.isfinite(value) else "it must be a number"
    kinds = {bool: "true or false", int: "a whole number", str: "text", list: "a list"}
    return None if type(value) is type(usual) else f"it must be {kinds.get(type(usual), 'a table')}"
