"""A TRL job as our settings: a GRPOConfig, a dict, or a recipe for `trl grpo` or for open-r1.

Each option is converted, or cannot change the result and is dropped, or is refused by name.
"""

import json
import math
import os
import warnings
from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import asdict, fields, is_dataclass
from difflib import get_close_matches
from enum import Enum
from pathlib import Path
from typing import Any

from grpo.config.names import TRACKERS, flag
from grpo.config.trl_options import (
    CHECKED,
    CONVERTED,
    DROPPED,
    NOTED,
    OPEN_R1_OPTIONS,
    OPEN_R1_PROMPT,
    OPEN_R1_REWARDS,
    REFUSED,
    REPLACED_BY,
    REWARDS,
)
from grpo.core.objective import Objective
from grpo.core.peers import TRL_DEFAULTS
from grpo.core.rules import is_number
from grpo.core.settings import DEFAULTS
from grpo.errors import UserError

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
    **{name: name for name in ("chat_template", "chat_template_kwargs")},
}
SCHEDULES = {
    **dict.fromkeys(("constant", "constant_with_warmup"), "constant"),
    "linear": "linear",
    **dict.fromkeys(("cosine", "cosine_with_min_lr"), "cosine"),
}
# They do nothing unless report_to has Trackio.
FOR_TRACKIO = {
    "project": "Set TRACKIO_PROJECT",
    "trackio_space_id": "Set TRACKIO_SPACE_ID",
    **dict.fromkeys(("trackio_bucket_id", "trackio_static_space_id"), "Use `trackio sync`"),
}
_TABLES = "_kwargs", "accelerator_config"  # how their names end
_TYPED = CONVERTED | CHECKED
_USUAL = _TYPED | TRL_DEFAULTS


def from_trl(config: Any) -> dict[str, Any]:
    """The keywords for `grpo.train` that a TRL `GRPOConfig`, a dict or a YAML file stands for.

    What is left out takes TRL 1.20's default. An option that grpo cannot honour raises
    `grpo.UserError`, and one that it honours only in part gives a warning.
    """
    if is_dataclass(config) and not isinstance(config, type):
        config = {field.name: getattr(config, field.name) for field in fields(config)}
    if isinstance(config, str | os.PathLike):
        settings, notes = read_recipe(Path(config).expanduser(), None)
    elif isinstance(config, Mapping):
        settings, notes = _Conversion(config, "The TRL config").result()
    else:
        raise UserError(f"from_trl takes a GRPOConfig, a dict or a path, not {config!r:.80}.")
    for note in notes:
        warnings.warn(note, stacklevel=2)
    return settings


def is_recipe(file: Path) -> bool:
    return file.suffix.lower() in (".yaml", ".yml")


def read_recipe(file: Path, overridden: Collection[str] | None) -> tuple[dict[str, Any], list[str]]:
    """Convert a YAML recipe to (settings, warnings).

    `overridden` names the settings that the caller replaces, or is None if that is not yet known.
    """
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
    names = [key.value for key, _ in pairs]  # safe_load keeps only the last of a repeated key
    if twice := [name for name in names if names.count(name) > 1]:
        raise UserError(f"{file} sets {twice[0]} twice. Remove one of the two.")
    return _Conversion(options, str(file), overridden).result()


class _Conversion:
    """Collects our settings, warnings and refusals. Indexing gives an option or TRL's default."""

    def __init__(
        self, options: Mapping[str, Any], source: str, overridden: Collection[str] | None = None
    ):
        self.given = {str(name): _plain(name, value) for name, value in options.items()}
        self.source, self.overridden = source, overridden or ()
        self.is_whole_job = overridden is not None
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
            self.batches()
            self.optimizer()
            self.model()
            self.data()
            self.task()
            self.objective()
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
                is_replaced = REPLACED_BY.get(name) in self.overridden
                if value not in (None, "", [], {}, *harmless) and not is_replaced:
                    self.refuse(name, fix)
            elif name in NOTED:
                self.notes += [f"{name} {NOTED[name]}."] if value else []
            elif name in _TYPED:
                if wanted := _wrong_type(value, _TYPED[name]):
                    self.refuse(name, wanted)
            elif name not in DROPPED and name not in TRL_DEFAULTS and not name.startswith("_"):
                close = get_close_matches(name, [*_USUAL, *REFUSED, *NOTED, *DROPPED], 1, 0.8)
                fix = f"Did you mean {close[0]}?" if close else "Remove it."
                self.refuse(name, f"TRL 1.20 has no such option. {fix} grpo's own go in flags")
        if self.given.get("max_completion_length", 0) is None:
            self.refuse("max_completion_length", "give a limit")

    def batches(self) -> None:
        """TRL counts answers and optimiser steps. We count prompts and sampled batches."""
        accelerate = self["accelerator_config"]
        accumulation = accelerate.get("gradient_accumulation_kwargs") or {}
        if accelerate.get("split_batches") or "num_steps" in accumulation:
            fix = "set the sizes with per_device_train_batch_size and gradient_accumulation_steps"
            self.refuse("accelerator_config", fix)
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
            fix = "Add num_processes, the number of GPUs that it was written for"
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
        self.settings["keep_checkpoints"] = max(0, self["save_total_limit"]) or None
        for ours, kind in (("eval_every", "eval"), ("save_every", "save")):
            every = self[f"{kind}_steps"] or self["logging_steps"]
            every *= max(self["max_steps"], 0) if every < 1 else 1
            by_strategy = {"no": 0, "steps": math.ceil(every / updates) or None}
            self.settings[ours] = by_strategy.get(strategy := self[f"{kind}_strategy"])
            if strategy not in (*by_strategy, "epoch", "best"):
                self.refuse(f"{kind}_strategy", "use no, steps or epoch")
            elif self.settings[ours] is None and ours not in self.overridden:
                self.notes.append(f"{kind}_strategy becomes a number of steps: {flag(ours)}.")
        if self["load_best_model_at_end"]:
            if "reward" not in str(self.given.get("metric_for_best_model")):
                self.notes.append("metric_for_best_model is the held-out reward, and not the loss.")
            elif self.given.get("greater_is_better") is False:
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
        names = "dtype", "torch_dtype"
        dtypes = [*(loading.pop(name, None) for name in names), *(self[name] for name in names)]
        dtype = str(next(filter(None, dtypes), "auto")).removeprefix("torch.")
        if dtype not in ("auto", "float32", "bfloat16"):
            self.refusals.append(f"  The dtype is {dtype:.40}: use bfloat16 or float32.")
        if self["bf16"] or dtype == "bfloat16":
            settings["precision"] = "bfloat16"
        elif self.given.get("bf16") is False:
            settings["precision"] = "float32"
        if self["cast_lm_head_to_fp32"] and settings.get("precision") != "float32":
            self.notes.append("cast_lm_head_to_fp32 is not done alone. Use --precision float32.")
        # The second is the older name, which counts only without the first.
        recomputes = self.given.get("activation_checkpointing")
        recomputes = self.given.get("gradient_checkpointing") if recomputes is None else recomputes
        if recomputes is not None:  # otherwise the memory plan decides
            settings["gradient_checkpointing"] = recomputes
        settings["trust_remote_code"] |= loading.pop("trust_remote_code", False) is True
        for name in ("attn_implementation", "use_cache", "device_map", "low_cpu_mem_usage"):
            loading.pop(name, None)
        loading = {name: value for name, value in loading.items() if value is not None}
        if loading.pop("revision", "main") != "main" or loading:
            self.refuse("model_init_kwargs", "load the model yourself, and pass it as model=")
        settings["device"] = "cpu" if self["use_cpu"] else None
        settings["base_precision"] = "nf4" if self["load_in_4bit"] else None
        if self["load_in_4bit"] and self.given.get("use_bnb_nested_quant") is False:
            self.notes.append("use_bnb_nested_quant is always on. Or pass a loaded model object.")
        settings["top_k"] = max(self["top_k"], 0)
        if self["use_peft"]:
            settings |= {"lora_rank": self["lora_r"], "lora_alpha": self["lora_alpha"]}
            settings["lora_targets"] = self["lora_target_modules"] or None
            if not self["lora_target_modules"]:
                self.notes.append("every linear layer is adapted. Set lora_target_modules if not.")
        if self.given.get("max_tool_calling_iterations") is not None:
            settings["max_turns"] = self["max_tool_calling_iterations"] + 1
        trackers = self["report_to"] if isinstance(self["report_to"], list) else [self["report_to"]]
        settings["log_to"] = [name for name in trackers if name in TRACKERS]
        if others := [name for name in trackers if name not in (*settings["log_to"], "none")]:
            self.notes.append(
                f"nothing is reported to {', '.join(map(str, others))}. A callback can do that."
            )
        if "trackio" in trackers:
            self.notes += [
                f"{name} is not read. {fix}."
                for name, fix in FOR_TRACKIO.items()
                if self.given.get(name) not in (None, False, "huggingface")  # TRL's defaults
            ]
        if {"mlflow", "trackio"} & {*settings["log_to"]} and self.given.get("run_name"):
            self.notes.append("run_name is not read. The run is named after output_dir.")

    def data(self) -> None:
        if self.given.get("shuffle_dataset", True) is None:
            self.settings["shuffle"] = False
        if not self["dataset_name"] or "data" in self.overridden:
            return
        name = os.path.expanduser(str(self["dataset_name"]))
        parts = {str(part) for part in (*self["dataset_configs"], self["dataset_config"]) if part}
        if len(parts) > 1:
            self.refuse("dataset_configs", "name one, here or in dataset_config")
        splits = {"data": self["dataset_train_split"]}
        splits |= {"eval_data": self["dataset_test_split"]} if self["eval_strategy"] != "no" else {}
        config = min(parts, default=None)
        is_saved = os.path.isfile(Path(name, "dataset_dict.json"))  # written by save_to_disk
        if splits.get("eval_data") == _USUAL["dataset_test_split"] and os.path.isdir(name):
            has_test = Path(name, "test").is_dir() if is_saved else _has_test_split(name, config)
            if not has_test:
                del splits["eval_data"]  # so rows are held out
        if is_saved:
            self.settings |= {key: os.path.join(name, split) for key, split in splits.items()}
        elif os.path.isfile(name) or os.path.isfile(Path(name, "state.json")):
            self.settings["data"] = name
            for option in ("dataset_train_split", "dataset_test_split"):
                if self[option] != _USUAL[option]:
                    self.refuse(option, f"{name} has no splits. Remove it")
        else:
            source = f"hf:{name}:{config or ''}:"
            self.settings |= {key: source + split for key, split in splits.items()}

    def task(self) -> None:
        settings, names = self.settings, self["reward_funcs"]
        model = self["reward_model_name_or_path"]
        has_reward = names or model or {"reward", "agent", "environment"} & {*self.overridden}
        of_open_r1 = any(self.given.get(name) is not None for name in OPEN_R1_OPTIONS)
        of_open_r1 |= any(str(name) in OPEN_R1_REWARDS for name in names)
        if not has_reward and self.is_whole_job and self["dataset_name"]:
            of_open_r1 = True  # `trl grpo` has no reward by default, so it could not run this
        if not has_reward and of_open_r1 and (self.is_whole_job or "data" in settings):
            names = list(OPEN_R1_REWARDS)
            self.notes.append(f"without reward_funcs, it has open-r1's: {', '.join(names)}.")
        elif not has_reward and "data" in settings:
            self.notes.append("it names no reward. Add reward=, or use config= for open-r1's.")
        settings["chat"] = of_open_r1  # TRL leaves a text prompt bare
        if of_open_r1:
            settings["prompt_column"] = self["dataset_prompt_column"] or OPEN_R1_PROMPT
        if "reward" in self.overridden:
            return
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
        if options.get("use_vllm") and {"engine", "engine_url"} & set(self.overridden):
            changed["correction"] = objective.correction  # even none, in place of our default
        if "method" in self.overridden:
            self.notes.append("--method takes the place of its loss and of its beta.")
        else:
            self.settings |= {"objective": changed, "beta": objective.beta}
        if set(objective.reward_weights) - {1.0}:
            self.settings["reward_weight"] = list(objective.reward_weights)


def _plain(name: str, value: Any) -> Any:
    """An option's value as a plain Python type. YAML reads `1e-6` as text and `no` as false."""
    value = value.value if isinstance(value, Enum) else value
    if value is False and str(name).endswith("_strategy"):
        return "no"
    if name == "accelerator_config" and is_dataclass(value) and not isinstance(value, type):
        return asdict(value)
    if isinstance(value, str) and value.startswith("{") and str(name).endswith(_TABLES):
        with suppress(ValueError):  # as on TRL's command line
            return json.loads(value)
    is_numeric = is_number(CONVERTED.get(name)) or name in TRL_DEFAULTS or name in REFUSED
    return _number(value) if is_numeric else list(value) if isinstance(value, tuple) else value


def _number(value: Any) -> Any:
    if isinstance(value, list):
        return list(map(_number, value))
    with suppress(ValueError):
        return float(value) if isinstance(value, str) else value
    return value


def _wrong_type(value: Any, usual: Any) -> str | None:
    """What is wrong, if `value` lacks the type of the default `usual`. None accepts any type."""
    if value is None or usual is None or (usual == ["none"] and isinstance(value, str)):
        return None
    if isinstance(usual, float):
        return None if is_number(value) and math.isfinite(value) else "it must be a number"
    kinds = {bool: "true or false", int: "a whole number", str: "text", list: "a list"}
    return None if type(value) is type(usual) else f"it must be {kinds.get(type(usual), 'a table')}"


def _has_test_split(folder: str, config: str | None) -> bool:
    with suppress(Exception):  # reading the rows says what is wrong
        from datasets import get_dataset_split_names  # type: ignore[import-untyped]

        return "test" in get_dataset_split_names(folder, config)
    return True
