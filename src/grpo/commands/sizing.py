"""`grpo doctor --gpu-memory`: the memory plan for a stated card, from the model's config alone."""

import copy
import sys
from dataclasses import replace
from datetime import datetime
from typing import Any

import torch

from grpo.chat.renderer import require_room
from grpo.commands.results import DoctorResult
from grpo.inference.limits import MAX_ROWS
from grpo.inference.runner import PagedRunner
from grpo.models import families, lora
from grpo.models.hub import Source
from grpo.models.loading import auto_class
from grpo.models.memory import CUDA_CONTEXT_BYTES, RUNTIME_BYTES, gigabytes
from grpo.models.options import LoadOptions, planned_footprint, read_base_form
from grpo.models.policy import PolicyModel
from grpo.records import Conventions
from grpo.run.job import Job, Task
from grpo.run.planner import Planner, batch_sizes, describe_plan
from grpo.run.prompts import render
from grpo.run.self_test import PLAIN_PATH, Implementation
from grpo.storage.schema import MemoryPlan
from grpo.trainer.logprobs import TreeLogprobs


def plan_for_card(job: Job, task: Task, card_bytes: int) -> DoctorResult:
    planner, memory = _planner(job, task), max(0, card_bytes - CUDA_CONTEXT_BYTES)
    plan, usable = planner.choose(memory), planner.usable_bytes(memory)
    peak, problems = planner.peak_bytes(plan), []
    lines = _arithmetic(planner, plan, card_bytes, usable)
    lines += [f"Peak: {gigabytes(peak)}, of {gigabytes(usable)} that can be used", ""]
    if peak > usable:
        problems.append(
            f"Training needs {gigabytes(peak)}, and this card has room for {gigabytes(usable)}. "
            "Use --lora-rank 16, --base-precision nf4, a lower --max-new-tokens or a smaller "
            "--model."
        )
    lines += [f"Problem: {problem}" for problem in problems]
    lines.append(
        f"This run {'does not fit' if problems else 'fits'}, by arithmetic: nothing was run. "
        "To see whether it can learn, leave out --gpu-memory."
    )
    return DoctorResult("\n".join(lines), not problems, tuple(problems))


def _arithmetic(planner: Planner, plan: MemoryPlan, card_bytes: int, usable: int) -> list[str]:
    parts, step, policy = planner.footprint, planner.step, planner.apply(plan)
    assert step
    unchecked = plan.model_copy(update={"gradient_checkpointing": False})
    runner = planner.path.runner(policy)
    if isinstance(runner, PagedRunner):
        at_once = runner.limits.answers_at_once(step)
    else:
        one = runner.peak_bytes(replace(step, prompts=1, group_size=1))
        at_once = max(1, min(policy.engine_bytes // one, MAX_ROWS))
    sizes = {
        "The card": card_bytes,
        "  the CUDA context": CUDA_CONTEXT_BYTES,
        "  kept free, for fragmentation": card_bytes - CUDA_CONTEXT_BYTES - usable,
        "Always held": parts.lasting,
        "  weights": parts.weights,
        "  optimiser": parts.optimizer,
        "  reference": parts.reference,
        "  libraries' workspaces": RUNTIME_BYTES,
        "While sampling, also": parts.sampling + planner.engine_bytes(plan),
        "  copies of weights": parts.sampling,
        "  the KV cache and the decoding passes": planner.engine_bytes(plan),
        "While training, also": parts.training + planner.pass_bytes(plan),
        "  gradients and copies of weights": parts.training,
        "  one pass": planner.pass_bytes(plan),
    }
    if plan.gradient_checkpointing:
        sizes["  (one pass without checkpointing)"] = planner.pass_bytes(unchecked)
    precision, width = str(policy.dtype).removeprefix("torch."), max(map(len, sizes))
    return [
        f"{planner.config.model} on one GPU in {precision}, {planner.path.name} path, with prompts "
        f"of up to {step.prompt_tokens:,} tokens and answers of {step.new_tokens:,}:",
        "",
        *(f"{name:{width}} {gigabytes(size):>9}" for name, size in sizes.items()),
        "",
        f"Plan: {describe_plan(policy)}",
        f"Full-length answers that decode at once: {at_once}. A step has {step.rows}."
        if planner.config.engine == "local"
        else "vLLM is taken to run on other GPUs, and is not counted.",
    ]


def _planner(job: Job, task: Task) -> Planner:
    config = job.config
    options = LoadOptions(
        torch.device("cuda"),
        torch.float32 if config.precision == "float32" else torch.bfloat16,
        config.base_precision,
        config.lora_rank,
        with_reference=task.method.needs_reference,
        trust_remote_code=config.trust_remote_code,
        samples_here=config.engine == "local",
    )
    model, options = _on_meta(job.source("model"), options)
    _, processor, prompts, held_out = render(job, task, datetime.now(), Conventions())
    policy, has_images = PolicyModel(model, (), options.dtype), processor is not None
    context = families.context_limit(policy.text_config)
    require_room(prompts + held_out, config.max_new_tokens, context)
    longest = max(len(prompt.ids) for prompt in prompts + held_out) + config.max_new_tokens
    longest = (context or sys.maxsize) if task.harness else longest
    path, footprint = _likely_path(policy, longest, has_images), planned_footprint(model, options)
    sizes = batch_sizes(config, policy, prompts, held_out, processes=1)
    return Planner(config, "cuda", policy, path, footprint, *sizes, longest, has_images)


def _on_meta(given: Any, options: LoadOptions) -> tuple[Any, LoadOptions]:
    """(the model without data, the options with what an adapter decides)"""
    if isinstance(given, str):
        source = Source(given, options.trust_remote_code)
        settings, adapter = source.base().config(), source.adapter_config()
        if adapter and options.base_precision == "auto" and (form := read_base_form(source)):
            options = replace(options, base_precision=form.name)
    else:
        source, wrapper = Source(type(given).__name__), lora.adapter_of(given)
        settings, adapter = copy.deepcopy(given.config), wrapper and wrapper.active_peft_config
    if adapter:
        lora.check_config(adapter, options.lora_rank)
        options = replace(options, lora_rank=adapter.r)
    with source.loading(), torch.device("meta"):
        model = auto_class(settings).from_config(
            settings, trust_remote_code=options.trust_remote_code
        )
    return model, options


def _likely_path(policy: PolicyModel, longest: int, has_images: bool) -> Implementation:
    """The one that the self-test would choose, if the model passes it."""

    def runner(policy: PolicyModel) -> PagedRunner:
        return PagedRunner(policy, longest=longest)

    if has_images and policy.model.config.model_type not in families.IMAGE_FAMILIES:
        return PLAIN_PATH
    if families.fast_path_obstacle(policy.model.config) is None:
        return Implementation("fast", runner, TreeLogprobs)
    if policy.text_config.model_type in families.HYBRID_FAMILIES:
        return Implementation("hybrid", runner, PLAIN_PATH.logprobs)
    return PLAIN_PATH
