"""Load a job's tokenizer, and turn its rows into prompts."""

import copy
import os
from dataclasses import replace
from datetime import datetime
from typing import TYPE_CHECKING, Any

from transformers import PreTrainedTokenizerBase

from grpo.chat.renderer import Renderer
from grpo.chat.tool_parser import ToolParser
from grpo.data.identity import distinct_rows
from grpo.errors import UserError
from grpo.models.hub import Source
from grpo.models.policy import PolicyModel
from grpo.records import (
    Conventions,
    Prompt,
    Row,
)
from grpo.rollout.harness import Harness
from grpo.run.images import why_no_images
from grpo.run.job import Job, Task

if TYPE_CHECKING:
    from grpo.models.processor import Processor


def render(
    job: Job, task: Task, time: datetime, conventions: Conventions
) -> tuple[Renderer, "Processor | None", list[Prompt], list[Prompt]]:
    """The training prompts come before the held-out ones. It needs no weights."""
    config, rows = job.config, task.rows + task.held_out
    tokenizer, processor = _readers(job, any(row.images for row in rows))
    renderer = Renderer(
        tokenizer,
        config.chat,
        config.system_prompt,
        options=config.chat_template_kwargs,
        time=time,
        conventions=conventions,
        tools_for=task.harness.tools_for if task.harness else None,
        processor=processor,
    )
    if task.harness:
        _require_template(renderer, task.harness, rows)
    held_out = distinct_rows(task.held_out) if conventions.merges_repeated_rows else task.held_out
    return renderer, processor, renderer.encode_all(task.rows), renderer.encode_all(held_out)


def require_known_tokens(prompts: list[Prompt], policy: PolicyModel) -> None:
    size = len(policy.model.get_input_embeddings().state_dict().get("weight", ())) or None
    for prompt in prompts:
        if size and max(prompt.ids) >= size:
            raise UserError(
                f"{prompt.row.source} has the token {max(prompt.ids)}, and the model knows only "
                f"{size}. Use the tokenizer that belongs to this model."
            )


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
    # Episodes need a template, which only the processor may have.
    needs_template = config.has_episodes and not (config.chat_template or tokenizer.chat_template)
    if not (has_images or (needs_template and not why_no_images(config, model))):
        return _with_template(tokenizer, config.chat_template), None

    from grpo.models.processor import Processor

    own, settings = _own_processor(job)
    # The tokenizer's own template may know nothing of images.
    tokenizer = _with_template(tokenizer, config.chat_template or own.chat_template)
    return tokenizer, Processor(own, tokenizer, settings, config.processor_kwargs)


def processor_for_episodes(job: Job, tokenizer: Any) -> tuple["Processor | None", str]:
    """For rows without images, whose episodes may add some: (it, why there is none)"""
    if reason := why_no_images(job.config, job.source("model")):
        return None, reason
    from grpo.models.processor import Processor

    try:
        own, settings = _own_processor(job)
        return Processor(own, tokenizer, settings, job.config.processor_kwargs), ""
    except UserError as error:  # the job may need none
        return None, str(error)


def _own_processor(job: Job) -> tuple[Any, Any]:
    """(transformers' processor, the model's config)"""
    from grpo.models.processor import load_processor

    model, given = job.source("model"), job.objects.get("tokenizer")
    name = model if isinstance(model, str) else getattr(model, "name_or_path", "")
    own = given if hasattr(given, "image_processor") else None
    if not (own or name):
        raise UserError("Pass this model's processor as tokenizer=, such as from AutoProcessor.")
    source = Source(name, job.config.trust_remote_code)
    settings = source.base().config() if isinstance(model, str) else model.config
    return own or load_processor(source, settings), settings


def _with_template(tokenizer: PreTrainedTokenizerBase, template: Any) -> PreTrainedTokenizerBase:
    if template and template != tokenizer.chat_template:
        tokenizer = copy.deepcopy(tokenizer)  # it may be the caller's
        tokenizer.chat_template = template
    return tokenizer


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
