"""Load the model for a job, and put together the parts that sample and learn."""

import copy
import os
import sys
from collections.abc import Callable
from dataclasses import dataclass, replace
from datetime import datetime
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import nn
from transformers import PreTrainedTokenizerBase

from grpo.chat.demonstrations import demonstrated
from grpo.chat.renderer import Renderer, require_room
from grpo.chat.tool_parser import ToolParser
from grpo.chat.warnings import prompt_warnings
from grpo.config.settings import FULL_LR, LORA_LR, WARM_START_LR_FACTOR, Config
from grpo.data import row_order
from grpo.data.identity import distinct_rows
from grpo.errors import UserError
from grpo.models import native
from grpo.models.families import context_limit
from grpo.models.hub import Source
from grpo.models.loading import load_policy
from grpo.models.options import LoadOptions
from grpo.models.policy import Policy
from grpo.models.quantization import storage_of
from grpo.models.stops import add_end_tokens
from grpo.records import Conventions, Group, Metrics, Prompt, Row, TokenIds, TrainerState
from grpo.rewards.failures import with_failures_last
from grpo.rollout.collect import EpisodeCollector
from grpo.rollout.collector import Collector
from grpo.rollout.harness import Harness
from grpo.rollout.session import Limits
from grpo.run.job import Job, Task
from grpo.run.paths import ComputePath, choose_path
from grpo.storage.schema import CHECKPOINTS, HEADER, MODEL, Progress
from grpo.trainer.batch import Batch
from grpo.trainer.learner import Learner
from grpo.trainer.method import Method, rewards_and_lengths
from grpo.trainer.optimizer import OptimizerSettings
from grpo.trainer.placement import Replicas, with_views
from grpo.trainer.stopwatch import Stopwatch
from grpo.utils.display import Display
from grpo.utils.distributed import World
from grpo.utils.hardware import choose_device, choose_dtype
from grpo.utils.signals import Interrupts

if TYPE_CHECKING:
    from grpo.models.processor import Processor


@dataclass(frozen=True)
class Setup:
    """The loaded parts of a job. `train`, `doctor` and `eval` all start from one."""

    config: Config  # with `auto` resolved, and no relative path
    prompts: list[Prompt]
    held_out: list[Prompt]
    policy: Policy
    path: ComputePath
    collector: Collector
    eval_collector: Collector  # the same, with any --eval-reward
    method: Method
    demonstrations: list[Group]  # for the warm start, each with one episode
    callbacks: list[Callable[[Metrics], object]]
    warnings: list[str]
    display: Display
    world: World
    interrupts: Interrupts
    stopwatch: Stopwatch

    @property
    def peak_lr(self) -> float:
        return _default_lr(self.policy) if self.config.lr is None else self.config.lr

    @property
    def own_reward(self) -> str | None:
        """The name of the one that an agent or an environment may give, beside the functions'."""
        collector = self.collector
        return collector.harness.reward_name if isinstance(collector, EpisodeCollector) else None

    @property
    def weight_owners(self) -> tuple[object, ...]:
        return self.policy, self.path.sampler, self.path.scorer

    def make_learner(self) -> Learner:
        config, kind = self.config, Replicas
        if config.shard and self.world.size > 1:
            from grpo.trainer.fsdp import Shards

            kind = Shards
        placement = kind(self.policy, self.method.needs_reference, self.world)
        settings = OptimizerSettings(
            tuple(config.adam_betas), config.adam_epsilon, config.weight_decay, config.max_grad_norm
        )
        return Learner(placement, self.path.scorer, settings)

    def advantages(self, batch: Batch) -> NDArray[np.float64]:
        """[P, G]. Users' code may take part, so one process computes them for all."""
        rewards, lengths = rewards_and_lengths(batch.groups)
        kl = None if batch.kl is None else batch.kl.reshape(lengths.shape)
        advantages = self.world.on_rank_zero(lambda: self.method.advantages(rewards, lengths, kl))
        return with_failures_last(advantages, batch.groups)

    def take_prompts(self, cursor: int, count: int) -> list[Prompt]:
        """The next `count` training prompts, after `cursor` of them have been taken.

        Each epoch takes every prompt once, in an order that the seed decides.
        """
        size, cursors = len(self.prompts), range(cursor, cursor + count)
        places = row_order(size, self.config.seed, cursors) if self.config.shuffle else cursors
        return [self.prompts[place % size] for place in places]

    def state(self, finished_steps: int, cursor: int) -> TrainerState:
        return TrainerState(finished_steps, self.config.steps, cursor / max(len(self.prompts), 1))


def on_a_copy(job: Job) -> Job:
    """For `doctor` and `eval`, which must leave a model object as it was: the job, with a copy."""
    if not isinstance(model := job.objects.get("model"), nn.Module):
        return job
    return replace(job, objects={**job.objects, "model": with_views(model, model)})


def load(
    job: Job, task: Task, display: Display, world: World, progress: Progress | None = None
) -> Setup:
    """With the `progress` of a run that resumes, the prompts are as that run began with them."""
    now = world.on_rank_zero(datetime.now)  # first, before any process can have failed
    config, model = job.config, job.source("model")
    if isinstance(model, str):
        _refuse_run_folder(Path(model))
    stored_time = progress.origin.template_time if progress else None
    time = datetime.fromisoformat(stored_time) if stored_time else now
    conventions = progress.origin.conventions if progress else Conventions()
    plan = _plan(config, world, progress, task).under(conventions)
    device, precision = plan.device, str(plan.dtype).removeprefix("torch.")
    name = model if isinstance(model, str) else type(model).__name__

    with display.working(f"Loading {name}"):
        template = config.chat, config.system_prompt, config.chat_template_kwargs, time
        tools_for = task.harness.tools_for if task.harness else None
        most_images = max(len(row.images) for row in task.rows + task.held_out)
        tokenizer, processor = _readers(job, bool(most_images))
        renderer = Renderer(tokenizer, *template, conventions, tools_for, processor)
        if task.harness:  # before the model, which may take minutes
            _require_template(renderer, task.harness, task.rows + task.held_out)
        prompts = renderer.encode_all(task.rows)
        merges = conventions.merges_repeated_rows
        held_out = renderer.encode_all(distinct_rows(task.held_out) if merges else task.held_out)
        policy = load_policy(
            # By its full path, as a resumed run loads it: an adapter's model card records that.
            job.portable_config().model if isinstance(model, str) else model,
            renderer.tokenizer,
            plan,
            temperature=config.temperature,
            seed=config.seed,
            gradient_checkpointing=config.gradient_checkpointing,
            stop=config.stop,
            memory_budget=int(config.memory_budget * 1e9) if config.memory_budget else None,
        )
        policy = _also_ending_at(policy, renderer.end_of_turn_ids(prompts + held_out))
        policy = replace(policy, top_p=config.top_p, top_k=config.top_k)
        if processor:
            rounds = 1 + task.method.objective.resample_rounds
            policy = _with_tower(policy, processor, config.prompts_per_step * rounds * most_images)
        _require_known_tokens(prompts + held_out, policy)
        shown = demonstrated(prompts, task.demonstrations, renderer, policy)
        require_room(prompts + held_out, config.max_new_tokens, context_limit(policy.text_config))
        longest = max(len(prompt.ids) for prompt in prompts + held_out) + config.max_new_tokens
        turns = [turn for group in shown for turn in group.episodes[0].turns]
        longest = max([longest, *(len(turn.input_ids) for turn in turns)])
        if task.harness:  # tools may add any number of tokens
            longest = context_limit(policy.text_config) or sys.maxsize
        path, obstacle = choose_path(policy, longest, _shortest_with_images(prompts + held_out))

    stored = storage_of(policy.model)
    frozen = "" if stored in ("auto", "float32") else f", with frozen weights in {stored}"
    display.note(f"{name} on {device} in {precision}, {path.name} path{frozen}.")
    if path.name == "fast" and native.failures:  # the trial at load has built all that it uses
        advice = "Steps would be quicker with a C compiler that has OpenMP, as cc or in $CC."
        display.note(f"{advice} {native.failures[0]}")
    texts = any(isinstance(prompt.row.prompt, str) for prompt in prompts + held_out)
    if (config.data or config.eval_data) and renderer.wraps_text and texts and not task.harness:
        display.note("Text prompts go in the model's chat template; --no-chat leaves them bare.")
    distinct = len(held_out if task.harness else {prompt.ids for prompt in held_out})
    if distinct < len(task.held_out):
        display.note(
            f"The {len(task.held_out)} rows to evaluate on have repeats. "
            f"Each distinct prompt is sampled once: {distinct} in all."
        )
    warnings = job.warnings + task.warnings()
    warnings += prompt_warnings(renderer, prompts + held_out, config.has_episodes, config.resume)
    if too_long := sum(len(turn.sampled_ids) > config.max_new_tokens for turn in turns):
        warnings.append(
            f"{too_long} of the {len(turns)} demonstrated replies are longer than --max-new-tokens "
            f"{config.max_new_tokens}, so answers like them will be cut off. Raise it."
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
    collector = eval_collector = _collector(config, task, renderer, policy, path, world)
    if task.eval_rewards:
        eval_collector = replace(collector, rewards=task.eval_rewards, reward_weights=())
    config = job.portable_config().model_copy(update=resolved)
    surroundings = warnings, display, world, Interrupts(world), Stopwatch(world)
    parts = policy, path, collector, eval_collector, task.method
    return Setup(config, prompts, held_out, *parts, shown, job.callbacks, *surroundings)


def _default_lr(policy: Policy) -> float:
    return LORA_LR if policy.is_adapter else FULL_LR


def _collector(
    config: Config, task: Task, renderer: Renderer, policy: Policy, path: ComputePath, world: World
) -> Collector:
    harness, weights = task.harness, task.method.objective.reward_weights
    rewarding = task.rewards, weights, config.failure_reward
    parts = path.sampler, renderer, *rewarding, config.max_new_tokens, config.seed, world
    if harness is None:
        return Collector(*parts)
    context = context_limit(policy.text_config)
    limits = Limits(config.max_turns, config.max_new_tokens, context, config.tool_timeout)
    step_episodes = config.prompts_per_step * config.group_size
    return EpisodeCollector(
        *parts, harness, ToolParser(renderer, policy.end_ids), limits, step_episodes
    )


def _require_template(renderer: Renderer, harness: Harness, rows: list[Row]) -> None:
    tokenizer = renderer.tokenizer
    if not tokenizer.chat_template:
        raise UserError(
            "Tools, environments and agents need a chat template, and this model has none. "
            "Use an instruction-tuned --model."
        )
    if any(map(harness.tools_for, rows)):
        ends = {tokenizer.eos_token_id, renderer.template.end_of_turn({})}
        ToolParser(renderer, [id_ for id_ in ends if isinstance(id_, int)]).require_tools()


def _plan(config: Config, world: World, progress: Progress | None, task: Task) -> LoadOptions:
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


def _also_ending_at(policy: Policy, ids: set[int]) -> Policy:
    """transformers' `generate` stops only at those in the generation config, so all go there."""
    policy = replace(policy, end_ids=tuple(sorted({*policy.end_ids, *ids})))
    add_end_tokens(policy.model, policy.end_ids)
    return policy


def _readers(job: Job, has_images: bool) -> tuple[PreTrainedTokenizerBase, "Processor | None"]:
    """The tokenizer, with the run's chat template, and the processor if there are images."""
    model, config = job.source("model"), job.config
    own_name = model if isinstance(model, str) else getattr(model, "name_or_path", "")
    given: Any = job.objects.get("tokenizer", own_name)
    own = given if hasattr(given, "image_processor") else None  # transformers' processor
    source = Source(own_name, config.trust_remote_code)
    if not isinstance(tokenizer := own.tokenizer if own else given, PreTrainedTokenizerBase):
        if not given or not isinstance(given, str | os.PathLike):
            raise UserError(
                "Pass this model's tokenizer as tokenizer=, such as from AutoTokenizer."
            )
        tokenizer = replace(source, name=os.fsdecode(given)).tokenizer()
    if not has_images:
        return _with_template(tokenizer, config.chat_template), None

    from grpo.models.processor import Processor, load_processor

    if not (own or own_name):
        raise UserError("Pass this model's processor as tokenizer=, such as from AutoProcessor.")
    settings = source.base().config() if isinstance(model, str) else model.config
    own = own or load_processor(source, settings)
    # The tokenizer's own template may know nothing of images.
    tokenizer = _with_template(tokenizer, config.chat_template or own.chat_template)
    return tokenizer, Processor(own, tokenizer, settings, config.processor_kwargs)


def _with_template(tokenizer: PreTrainedTokenizerBase, template: Any) -> PreTrainedTokenizerBase:
    if template and template != tokenizer.chat_template:
        tokenizer = copy.deepcopy(tokenizer)  # it may be the caller's
        tokenizer.chat_template = template
    return tokenizer


def _with_tower(policy: Policy, processor: "Processor", step_images: int) -> Policy:
    from grpo.models.tower import Tower

    tower = Tower(processor, policy, step_images)
    files = processor.files(policy.published.processor_files)
    return replace(policy, tower=tower, published=replace(policy.published, processor_files=files))


def _shortest_with_images(prompts: list[Prompt]) -> list[TokenIds]:
    """For the trial: of the prompts with one image, and of those with several."""
    by_length = sorted((p for p in prompts if p.row.images), key=lambda p: -len(p.ids))
    return list({len(prompt.row.images) > 1: prompt.ids for prompt in by_length}.values())


def _require_known_tokens(prompts: list[Prompt], policy: Policy) -> None:
    size = len(policy.model.get_input_embeddings().state_dict().get("weight", ())) or None
    for prompt in prompts:
        if size and max(prompt.ids) >= size:
            raise UserError(
                f"{prompt.row.source} has the token {max(prompt.ids)}, and the model knows only "
                f"{size}. Use the tokenizer that belongs to this model."
            )
