"""What becomes of each option of TRL 1.20's GRPOConfig, its script and open-r1's recipes.

Those of the loss are in core/peers.py.
"""

from typing import Any

# Options of those open-r1 rewards that are refused here.
_OPEN_R1_TUNING = (
    *("cosine_min_value_wrong", "cosine_max_value_wrong", "cosine_min_value_correct"),
    *("cosine_max_value_correct", "cosine_max_len", "repetition_n_grams", "repetition_max_penalty"),
    *("code_language", "code_provider", "code_eval_test_batch_size", "code_eval_scoring_mode"),
    *("parallel_code_exec_per_proc", "e2b_router_url", "morph_router_url", "ioi_provider"),
    *("max_completion_len", "soft_punish_cache"),
)
# TRL has none of these, so a recipe with one of them is open-r1's.
OPEN_R1_OPTIONS = {
    *("dataset_prompt_column", "system_prompt", "chat_template", "dataset_configs"),
    *("dataset_mixture", "benchmarks", "callbacks", "hub_model_revision", "overwrite_hub_revision"),
    *("push_to_hub_revision", "wandb_project", "wandb_entity", "wandb_run_group"),
    *_OPEN_R1_TUNING,
}
OPEN_R1_PROMPT = "prompt|problem"  # it reads the first by default, and used to read the second

# The options that become settings, with TRL's defaults. 0 and an empty value stand for its None.
CONVERTED: dict[str, Any] = {
    "output_dir": None,
    "per_device_train_batch_size": 8,
    "gradient_accumulation_steps": 1,
    "num_generations": 8,
    "num_iterations": 1,
    "num_train_epochs": 3.0,
    "max_steps": -1,
    **dict.fromkeys(("generation_batch_size", "steps_per_generation", "num_processes"), 0),
    "learning_rate": 1e-6,
    "lr_scheduler_type": "linear",
    "lr_scheduler_kwargs": {},
    **dict.fromkeys(("warmup_steps", "warmup_ratio", "weight_decay"), 0.0),
    "adam_beta1": 0.9,
    "adam_beta2": 0.999,
    "adam_epsilon": 1e-8,
    "max_grad_norm": 1.0,
    "max_completion_length": 512,
    "temperature": 1.0,
    "top_p": 1.0,
    "top_k": 0,
    "seed": 42,
    "shuffle_dataset": True,
    "max_tool_calling_iterations": 0,
    "vllm_importance_sampling_cap": 0.0,
    "eval_strategy": "no",
    "eval_steps": 0.0,
    "save_strategy": "steps",
    "save_steps": 500.0,
    "save_total_limit": 0,
    "logging_steps": 10.0,  # the default of eval_steps
    "report_to": ["none"],
    "model_init_kwargs": {},
    **dict.fromkeys(("bf16", "use_cpu", "trust_remote_code"), False),
    **dict.fromkeys(("activation_checkpointing", "gradient_checkpointing"), False),
    **dict.fromkeys(("load_best_model_at_end", "use_peft", "load_in_4bit"), False),
    **dict.fromkeys(("model_name_or_path", "dtype", "torch_dtype", "lora_target_modules"), None),
    "lora_r": 16,
    "lora_alpha": 32.0,
    **dict.fromkeys(("chat_template", "chat_template_kwargs", "system_prompt"), None),
    **dict.fromkeys(("dataset_name", "dataset_config", "dataset_prompt_column"), None),
    "dataset_configs": [],
    "dataset_train_split": "train",
    "dataset_test_split": "test",
    "reward_funcs": [],
    "reward_model_name_or_path": None,
}

# These match grpo's behaviour at some values, and are refused or warned of at the others.
CHECKED: dict[str, Any] = {
    "accelerator_config": {},
    "cast_lm_head_to_fp32": False,
    "use_bnb_nested_quant": False,
}

# They cannot change what is learned. docs/from-trl.md lists them.
DROPPED = {
    # Memory and kernels, where the trainer has its own means.
    *("activation_checkpointing_kwargs", "auto_find_batch_size"),
    *("gradient_checkpointing_kwargs", "torch_compile", "torch_compile_backend", "use_cache"),
    *("torch_compile_mode", "use_liger_kernel", "liger_kernel_config", "torch_empty_cache_steps"),
    *("tf32", "bf16_full_eval", "fp16_full_eval", "pad_to_multiple_of"),
    *("attn_implementation", "cache_implementation", "use_transformers_paged", "full_determinism"),
    *("use_transformers_continuous_batching", "transformers_continuous_batching_config"),
    *("bnb_4bit_quant_storage", "disable_dropout"),
    *("vllm_mode", "vllm_model_impl", "vllm_enable_sleep_mode", "vllm_server_base_url"),
    *("vllm_server_host", "vllm_server_port", "vllm_server_timeout", "vllm_group_port"),
    *("vllm_gpu_memory_utilization", "vllm_max_model_length", "vllm_tensor_parallel_size"),
    *("vllm_device", "vllm_dtype", "vllm_max_model_len", "vllm_enable_prefix_caching"),
    # Processes and data loaders.
    *("average_tokens_across_devices", "local_rank", "ddp_backend"),
    *("ddp_find_unused_parameters", "ddp_bucket_cap_mb", "ddp_broadcast_buffers", "ddp_timeout"),
    *("ddp_static_graph", "fsdp_config", "ds3_gather_for_generation", "ignore_bias_buffers"),
    *("dataloader_drop_last", "dataloader_num_workers", "dataloader_pin_memory", "data_seed"),
    *("dataloader_persistent_workers", "dataloader_prefetch_factor", "dataloader_in_order"),
    *("dataloader_multiprocessing_context", "remove_unused_columns", "label_names"),
    *("train_sampling_strategy", "length_column_name", "dataset_streaming", "streaming"),
    # Logs, evaluation and saving, which a run directory always has.
    *("logging_strategy", "logging_first_step", "log_on_each_node", "logging_nan_inf_filter"),
    *("include_num_input_tokens_seen", "log_level", "log_level_replica", "disable_tqdm", "debug"),
    *("log_completions", "log_multimodal", "num_completions_to_print", "log_unique_prompts"),
    *("run_name", "project", "trackio_space_id", "trackio_bucket_id", "trackio_static_space_id"),
    *("skip_memory_metrics", "do_train", "do_eval", "do_predict", "eval_delay", "eval_on_start"),
    *("per_device_eval_batch_size", "num_generations_eval", "prediction_loss_only"),
    *("eval_do_concat_batches", "eval_use_gather_object", "eval_accumulation_steps"),
    *("include_for_metrics", "batch_eval_metrics", "greater_is_better", "save_only_model"),
    *("save_on_each_node", "enable_jit_checkpoint", "overwrite_output_dir"),
    *("ignore_data_skip", "restore_callback_states_from_checkpoint", "logging_dir"),
    # They tune something that is off, or that is refused or noted below.
    *("hub_token", "hub_private_repo", "hub_model_id", "hub_strategy", "hub_always_push"),
    *("hub_revision", "hub_model_revision", "overwrite_hub_revision", "push_to_hub_revision"),
    *("ref_model_mixup_alpha", "ref_model_sync_steps", "entropy_coef_min", "entropy_coef_max"),
    *("entropy_coef_delta", "entropy_target", "test_split_size"),
    *_OPEN_R1_TUNING,
}

# Dropped with a warning, if they are on: someone would miss their effect.
NOTED = {
    "push_to_hub": "is not done. Upload the folder that grpo export writes",
    "log_completions_hub_repo": "is not written to. The run's samples.jsonl has the completions",
    "max_prompt_length": "truncates no prompt. One that does not fit the model is refused",
    "lora_dropout": "is not applied, so that sampling and training see the same model",
    "benchmarks": "are not run. Use grpo eval",
    "callbacks": "are not called. Pass functions as callbacks= in Python",
    **dict.fromkeys(
        ("wandb_project", "wandb_entity", "wandb_run_group"),
        "is not read. Set it as an environment variable, in capitals",
    ),
}

_REMOVE = "there is no such thing here. Remove it"
_SHARD = "remove it, and start with torchrun and --shard to split the weights"
_OWN_ADAPTER = "make the adapter with peft, and pass it as the model"
_PURE = "answers are drawn by temperature, top_p and top_k alone. Remove it"
# name -> (the values that change nothing, beside None and empty ones; what to do about others)
REFUSED: dict[str, tuple[tuple[Any, ...], str]] = {
    "optim": (
        ("adamw_torch", "adamw_torch_fused"),
        "the optimiser is AdamW. Remove it, and use LoRA to save memory",
    ),
    "optim_args": ((), "set adam_beta1, adam_beta2, adam_epsilon and weight_decay instead"),
    "optim_target_modules": ((), _REMOVE),
    "fp16": ((False,), "use bf16, or neither for float32"),
    "label_smoothing_factor": ((0,), _REMOVE),
    "neftune_noise_alpha": ((0,), _REMOVE),
    "router_aux_loss_coef": ((0,), "there is no balancing loss. Set it to 0"),
    "sync_ref_model": ((False,), "the reference stays frozen. Start a new run from the result"),
    "use_adaptive_entropy": ((False,), "set a fixed entropy_coef instead"),
    "metric_for_best_model": (
        ("loss", "reward", "eval_reward"),  # the first is filled in by transformers
        "the best model is the one with the highest held-out reward. Remove it",
    ),
    "resume_from_checkpoint": ((False,), "use --resume, or pass TRL's checkpoint as --model"),
    "fsdp": ((False,), _SHARD),
    "deepspeed": ((), _SHARD),
    "parallelism_config": ((), _SHARD),
    "min_p": ((0,), _PURE),
    "repetition_penalty": ((1,), _PURE),
    "generation_kwargs": ((), f"{_PURE}, and use --stop for stop strings"),
    "vllm_structured_outputs_regex": ((), f"{_PURE}, and use --reward pattern:REGEX"),
    "model_revision": (("main",), "download that revision, and pass its folder as --model"),
    "load_in_8bit": ((False,), "use load_in_4bit, or pass a model object that is loaded so"),
    "bnb_4bit_quant_type": (("nf4",), "use nf4, or pass a model object that is loaded so"),
    "lora_task_type": (("CAUSAL_LM",), "use CAUSAL_LM"),
    **dict.fromkeys(("use_rslora", "use_dora"), ((False,), _OWN_ADAPTER)),
    **dict.fromkeys(("lora_modules_to_save", "lora_target_parameters"), ((), _OWN_ADAPTER)),
    **dict.fromkeys(("datasets", "dataset_mixture"), ((), "join them, and pass that as --data")),
    "env": ((), "set these variables in the shell that starts grpo, and remove it"),
}
# A setting that the caller gives takes the place of these refused options.
REPLACED_BY = {"datasets": "data", "dataset_mixture": "data", "model_revision": "model"}

# open-r1's rewards as ours. All three, in this order, are its default.
OPEN_R1_REWARDS = {
    "accuracy": "math",
    "format": r"pattern:<think>\n.*?\n</think>\n<answer>\n.*?\n</answer>(\n.*)?",
    "tag_count": "tag_count",
}
# TRL's own rewards run unchanged, if it is installed.
REWARDS = OPEN_R1_REWARDS | {
    name: f"trl.rewards:{name}"
    for name in ("accuracy_reward", "reasoning_accuracy_reward", "think_format_reward")
}
