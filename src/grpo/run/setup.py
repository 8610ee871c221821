"""Load the model for a job, and put together the parts that sample and learn."""

import os
import sys
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from datetime import datetime
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from grpo.chat.demonstrations import demonstrated
from grpo.chat.renderer import Renderer, require_room
from grpo.chat.tool_parser import ToolParser
from grpo.chat.warnings import prompt_warnings
from grpo.config.settings import (
    FIRST_LR_FACTOR,
    FULL_LR,
    LORA_LR,
    PYTHON_OBJECT,
    WARM_START_LR_FACTOR,
    Config,
)
from grpo.errors import UserError
from grpo.inference.engine import Engine, LocalEngine
from grpo.models.families import context_limit
from grpo.models.loading import load_policy
from grpo.models.memory import free_bytes
from grpo.models.options import LoadOptions, loaded_footprint
from grpo.models.policy import PolicyModel, with_views
from grpo.models.quantization import storage_of
from grpo.models.sharding import first_layers
from grpo.models.stops import add_end_tokens, split_stops
from grpo.records import (
    Conventions,
    Group,
    LearningRate,
    Metrics,
    Prompt,
    SamplingParams,
    TokenIds,
    TrainerState,
)
from grpo.rollout.collector import Collector, MultiTurn
from grpo.rollout.session import SessionSettings
from grpo.run.job import Job, Task
from grpo.run.mixed_path import choose_for_episodes
from grpo.run.planner import Planner, batch_sizes, describe_plan, is_usual
from grpo.run.prompts import processor_for_episodes, render, require_known_tokens
from grpo.run.self_test import Implementation, choose_path, describe_fallbacks, self_test
from grpo.storage.schema import CHECKPOINTS, HEADER, MODEL, MemoryPlan, Progress, Scoring
from grpo.trainer.learner import Learner
from grpo.trainer.method import Method
from grpo.trainer.optimizer import OptimizerSettings
from grpo.utils.display import Display
from grpo.utils.distributed import World
from grpo.utils.hardware import choose_device, choose_dtype
from grpo.utils.process import Interrupts

if TYPE_CHECKING:
    from grpo.models.processor import Processor
    from grpo.run.engine_check import EngineCheck

MAX_EPISODES = 256  # of several turns, at a time


@dataclass(frozen=True)
class Setup:
    """The loaded parts of a job. `train`, `doctor` and `eval` all start from one."""

    config: Config  # with `auto` resolved, and no relative path
    conventions: Conventions
    prompts: list[Prompt]
    held_out: list[Prompt]
    policy: PolicyModel
    path: Implementation
    planner: Planner
    memory_plan: MemoryPlan  # which the policy follows
    free_bytes: int  # before the model was loaded, on the process that had the least
    collector: Collector
    eval_collector: Collector  # the same, with any --eval-reward
    scoring: Scoring  # its code
    method: Method
    demonstrations: list[Group]  # for the warm start, each with one episode
    callbacks: list[Callable[[Metrics], object]]
    warnings: list[str]
    display: Display
    world: World
    interrupts: Interrupts
    engine_check: "EngineCheck | None"  # for vLLM
    cleanup: ExitStack

    def close(self) -> None:
        self.cleanup.close()

    @property
    def tensor_owners(self) -> tuple[object, ...]:
        engines = () if self.engine_check else (self.collector.engine,)  # vLLM's has yet to close
        return self.policy, self.planner, *engines

    @property
    def is_served_as_loaded(self) -> bool:
        """Whether a server that is started with --model should have its weights."""
        return not self.policy.is_adapter and self.config.model != PYTHON_OBJECT

    @property
    def learning_rate(self) -> LearningRate:
        """For every weight, the default starts high: the first gains, such as form, come easily."""
        if self.config.lr is not None:
            return LearningRate(self.config.lr, self.config.lr)
        lasting = _default_lr(self.policy)
        falls = self.conventions.default_lr_falls and not self.policy.is_adapter
        return LearningRate(FIRST_LR_FACTOR * lasting if falls else lasting, lasting)

    @property
    def own_reward(self) -> str | None:
        """The name of the one that an agent or an environment may give, beside the functions'."""
        multi_turn = self.collector.multi_turn
        return multi_turn.harness.reward_name if multi_turn else None

    @property
    def first_state(self) -> TrainerState:
        return TrainerState(0, self.config.steps, 0.0)

    def make_learner(self) -> Learner:
        config, policy, world = self.config, self.policy, self.world
        logprobs, with_reference = self.path.logprobs, self.method.needs_reference
        settings = OptimizerSettings(
            tuple(config.adam_betas), config.adam_epsilon, config.weight_decay, config.max_grad_norm
        )
        if config.shard and world.size > 1:
            from grpo.trainer.fsdp import FsdpLearner

            here = config.engine == "local"
            return FsdpLearner(policy, with_reference, logprobs, settings, world, here)
        reference = policy.frozen_copy() if with_reference else None
        return Learner(policy, reference, logprobs, settings, world)


def on_a_copy(job: Job) -> Job:
    """For `doctor` and `eval`, which must leave a model object as it was: the job, with a copy."""
    if not isinstance(model := job.objects.get("model"), nn.Module):
        return job
    return replace(job, objects={**job.objects, "model": with_views(model, model)})


def load(
    job: Job,
    task: Task,
    display: Display,
    world: World,
    progress: Progress | None = None,
    folder: Path | None = None,
    any_prompts: bool = False,
) -> Setup:
    """With the `progress` of a run that resumes, the prompts are as that run began with them.

    `folder` is the run directory. With `any_prompts`, the rows only stand in for those that a
    user's loop will bring. The caller closes the result.
    """
    # These two come first, before any process can have failed.
    now = world.on_rank_zero(datetime.now)
    memory = min(world.all_gather(lambda: _free_bytes(job)))
    config, model = job.config, job.source("model")
    if isinstance(model, str):
        _refuse_run_folder(Path(model))
    stored_time = progress.origin.template_time if progress else None
    time = datetime.fromisoformat(stored_time) if stored_time else now
    conventions = progress.origin.conventions if progress else Conventions()
    options = _load_options(config, world, progress, task).under(conventions)
    device, precision = options.device, str(options.dtype).removeprefix("torch.")
    name = model if isinstance(model, str) else type(model).__name__
    if config.engine == "vllm":
        from grpo.run import engines

        engines.require_usable(config, task, world)
        memory = int(memory * engines.trainers_share(config, device))

    with display.working(f"Loading {name}"):
        renderer, processor, prompts, held_out = render(job, task, time, conventions)
        no_images = ""
        if task.harness and not processor:
            processor, no_images = processor_for_episodes(job, renderer.tokenizer)
            if no_images and config.processor_kwargs:
                raise UserError(f"processor_kwargs would have no effect. {no_images}")
        stop_ids, _ = split_stops(config.stop, renderer.tokenizer)
        if options.loads_shards:
            world.gather(None)  # they load together, so none must have failed
        policy = load_policy(
            # By its full path, as a resumed run loads it: an adapter's model card records that.
            job.portable_config().model if isinstance(model, str) else model,
            renderer.tokenizer,
            options,
            seed=config.seed,
            gradient_checkpointing=bool(config.gradient_checkpointing),
            memory_budget=int(config.memory_budget * 1e9) if config.memory_budget else None,
        )
        policy = _also_ending_at(policy, stop_ids | renderer.end_of_turn_ids(prompts + held_out))
        if processor:
            most_images = max(len(row.images) for row in task.rows + task.held_out)
            most_images += config.max_turns if task.harness else 0
            rounds = 1 + task.method.objective.resample_rounds
            policy = _with_tower(policy, processor, config.prompts_per_step * rounds * most_images)
        require_known_tokens(prompts + held_out, policy)
        shown = demonstrated(prompts, task.demonstrations, renderer, policy, config.temperature)
        least_room = 1 if any_prompts else config.max_new_tokens
        require_room(prompts + held_out, least_room, context_limit(policy.text_config))
        longest = max(len(prompt.ids) for prompt in prompts + held_out) + config.max_new_tokens
        turns = [turn for group in shown for turn in group.episodes[0].turns]
        longest = max([longest, *(len(turn.input_ids) for turn in turns)])
        is_unbounded = any_prompts or bool(task.harness)  # tools may add any number of tokens
        if is_unbounded:
            longest = context_limit(policy.text_config) or sys.maxsize
        if options.loads_shards:
            world.gather(None)
        tested = first_layers(policy)
        with_images = _shortest_with_images(prompts + held_out)
        if processor and not with_images:
            path, obstacle, no_images = choose_for_episodes(tested, longest)
        else:
            path, obstacle = choose_path(tested, longest, with_images)
        footprint = loaded_footprint(policy.model, options, path.name != "plain")
        sizes = batch_sizes(config, policy, prompts, held_out, world.size)
        planner = Planner(
            config, device.type, policy, path, footprint, *sizes, longest, bool(processor)
        )
        stored_plan = progress.origin.memory_plan if progress else None
        plan = _tested_plan(planner, tested, memory, stored_plan)
        policy = planner.apply(plan)
        del tested

    stored = storage_of(policy.model)
    frozen = "" if stored in ("auto", "float32") else f", with frozen weights in {stored}"
    display.note(f"{name} on {device} in {precision}, {path.name} path{frozen}.")
    if not is_usual(plan, config):
        display.note(f"Memory plan: {describe_plan(policy)}.")
    local = LocalEngine(policy, path.runner(policy), renderer.tokenizer)
    for note in describe_fallbacks(local, options.samples_here) if path.name != "plain" else ():
        display.note(note)
    texts = any(isinstance(prompt.row.prompt, str) for prompt in prompts + held_out)
    if (config.data or config.eval_data) and renderer.wraps_text and texts and not is_unbounded:
        display.note("Text prompts go in the model's chat template; --no-chat leaves them bare.")
    distinct = len(held_out if task.harness else {prompt.ids for prompt in held_out})
    if distinct < len(task.held_out):
        display.note(
            f"The {len(task.held_out)} rows to evaluate on have repeats. "
            f"Each distinct prompt is sampled once: {distinct} in all."
        )
    warnings = job.warnings + task.warnings()
    known = [] if any_prompts else prompts + held_out
    warnings += prompt_warnings(renderer, known, config.has_episodes, config.resume)
    if too_long := sum(len(turn.sampled_ids) > config.max_new_tokens for turn in turns):
        warnings.append(
            f"{too_long} of the {len(turns)} demonstrated replies are longer than --max-new-tokens "
            f"{config.max_new_tokens}, so answers like them will be truncated. Raise it."
        )
    if obstacle:
        warnings.append(f"This model takes the plain path, which is slower: {obstacle}.")

    resolved: dict[str, Any] = {
        "device": device.type,
        "precision": precision,
        "base_precision": stored,
    }
    if shown and config.warm_start_lr is None:
        resolved["warm_start_lr"] = max(config.lr or 0, WARM_START_LR_FACTOR * _default_lr(policy))
    config = job.portable_config().model_copy(update=resolved)
    engine: Engine = local
    params, context = sampling_params(config, renderer, policy), context_limit(policy.text_config)
    cleanup, engine_check = ExitStack(), None
    if config.engine == "vllm":
        from grpo.run.engine_check import EngineCheck

        tokenizer, every = renderer.tokenizer, prompts + held_out
        most = None if is_unbounded else max(len(p.ids) for p in every) + config.max_new_tokens
        with ExitStack() as at_error:
            engine = vllm = at_error.enter_context(
                engines.opened(config, policy, tokenizer, most, folder, world, display)
            )
            served = min(server.served.max_length for server in vllm.servers)
            if task.harness and served < (context or sys.maxsize):
                require_room(every, config.max_new_tokens, context := served)
                display.note(f"An episode may have {served} tokens, which is vLLM's limit.")
            engine_check = EngineCheck(vllm, policy, tokenizer, every, params, world)
            cleanup = at_error.pop_all()
    multi_turn = None
    if task.harness:
        parser = ToolParser(renderer, params.stop_token_ids, None if no_images else processor)
        settings = SessionSettings(parser, renderer.tokenizer, config.max_turns, context, no_images)
        max_episodes = min(config.prompts_per_step * config.group_size, MAX_EPISODES)
        multi_turn = MultiTurn(task.harness, settings, max_episodes)
    weights, failure_reward = task.method.objective.reward_weights, config.failure_reward
    collector = eval_collector = Collector(
        engine, renderer, params, task.rewards, weights, failure_reward, world, multi_turn
    )
    if task.eval_rewards:
        eval_collector = replace(collector, rewards=task.eval_rewards, reward_weights=())
    return Setup(
        config=config,
        conventions=conventions,
        prompts=prompts,
        held_out=held_out,
        policy=policy,
        path=path,
        planner=planner,
        memory_plan=plan,
        free_bytes=memory,
        collector=collector,
        eval_collector=eval_collector,
        scoring=task.scoring,
        method=task.method,
        demonstrations=shown,
        callbacks=job.callbacks,
        warnings=warnings,
        display=display,
        world=world,
        interrupts=Interrupts(world),
        engine_check=engine_check,
        cleanup=cleanup,
    )


def _free_bytes(job: Job) -> int:
    """A model object's weights count as free, since the plan counts them as used."""
    device, model = choose_device(job.config.device), job.objects.get("model")
    weights = model.parameters() if isinstance(model, nn.Module) else ()
    return free_bytes(device) + sum(w.nbytes for w in weights if w.device.type == device.type)


def _tested_plan(
    planner: Planner, tested: PolicyModel, memory: int, stored: MemoryPlan | None
) -> MemoryPlan:
    """The path passed its self-test without any checkpointing that the planner adds."""
    plan, config = planner.choose(memory, stored), planner.config
    is_added = plan.gradient_checkpointing and not config.gradient_checkpointing
    if is_added and self_test(replace(planner, policy=tested).apply(plan), planner.path, longest=1):
        without = config.model_copy(update={"gradient_checkpointing": False})
        return replace(planner, config=without).choose(memory, stored)
    return plan


def _default_lr(policy: PolicyModel) -> float:
    return LORA_LR if policy.is_adapter else FULL_LR


def sampling_params(
    config: Config, renderer: Renderer, policy: PolicyModel, prompts: Sequence[Prompt] = ()
) -> SamplingParams:
    """`prompts` are any that the policy was not loaded for."""
    stop_ids, strings = split_stops(config.stop, renderer.tokenizer)
    ends = {*policy.end_ids, *stop_ids, *renderer.end_of_turn_ids(prompts)}
    return SamplingParams(
        max_tokens=config.max_new_tokens,
        seed=config.seed,
        temperature=config.temperature,
        top_p=config.top_p,
        top_k=config.top_k,
        stop_token_ids=tuple(sorted(ends)),
        stop=strings,
    )


def _load_options(
    config: Config, world: World, progress: Progress | None, task: Task
) -> LoadOptions:
    device, base_precision = choose_device(config.device), config.base_precision
    if config.shard and world.size > 1 and torch.__version__ < "2.13":
        raise UserError(
            f"--shard needs torch 2.13 or later, and this is {torch.__version__}. Upgrade torch, "
            "or leave out --shard."
        )
    if progress and base_precision == "auto":  # which may mean another on this machine
        base_precision = progress.origin.settings["base_precision"]
    return LoadOptions(
        device,
        choose_dtype(config.precision, device),
        base_precision,
        config.lora_rank,
        trains=bool(task.rows),
        with_reference=task.method.needs_reference,
        shards=world.size if config.shard else 1,
        trust_remote_code=config.trust_remote_code,
        lora_alpha=config.lora_alpha,
        lora_targets=tuple(config.lora_targets),
        samples_here=config.engine == "local",
    )


def _refuse_run_folder(given: Path) -> None:
    """A run directory, or its checkpoint, is easily taken for the model that it holds."""
    inside = [folder.parent for folder in (given, given.parent) if folder.name == CHECKPOINTS]
    for run in (given, *inside):
        if os.path.isfile(run / HEADER) and not os.path.isfile(given / "config.json"):
            fix = f"Pass its {MODEL}/ subfolder: --model {run / MODEL}"
            if not os.path.isdir(run / MODEL):
                fix = f"It has no {MODEL}/ subfolder yet. Finish it with --resume --out {run}"
            raise UserError(f"{run} is a run directory, and not a model. {fix}")


def _also_ending_at(policy: PolicyModel, ids: set[int]) -> PolicyModel:
    """transformers' `generate` stops only at those in the generation config, so all go there."""
    policy = replace(policy, end_ids=tuple(sorted({*policy.end_ids, *ids})))
    add_end_tokens(policy.model, policy.end_ids)
    return policy


def _with_tower(policy: PolicyModel, processor: "Processor", step_images: int) -> PolicyModel:
    from grpo.ops.vision import Tower

    tower = Tower(processor, policy, step_images)
    files = processor.files(policy.published.processor_files)
    return replace(policy, tower=tower, published=replace(policy.published, processor_files=files))


def _shortest_with_images(prompts: list[Prompt]) -> list[TokenIds]:
    """For the self-test: of the prompts with one image, and of those with several."""
    by_length = sorted((p for p in prompts if p.row.images), key=lambda p: -len(p.ids))
    return list({len(prompt.row.images) > 1: prompt.ids for prompt in by_length}.values())
