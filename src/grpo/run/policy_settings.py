"""The keywords of `Policy`, as a job that has a model and no data."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from torch import nn

from grpo.check.subject import loss_in, positional
from grpo.config.names import as_keywords, meant_by
from grpo.config.settings import Config
from grpo.core.objective import Objective
from grpo.errors import UserError
from grpo.models.policy import with_views
from grpo.records import Row
from grpo.rewards.calling import Rewards
from grpo.run.job import Job, Task, make_job
from grpo.storage.schema import Scoring
from grpo.trainer.method import ADVANTAGE_SETTINGS, Method, WholeLoss, load_method
from grpo.utils.distributed import is_launched

FOR_ANY_POLICY = (
    *("model", "tokenizer", "trust_remote_code", "precision", "base_precision", "device"),
    *("memory_budget", "prompt_column", "chat", "system_prompt", "chat_template"),
    *("chat_template_kwargs", "group_size", "max_new_tokens", "stop", "temperature", "top_p"),
    *("top_k", "seed"),
)
FOR_TRAINING = (
    *("method", "beta", "objective", "lr", "weight_decay", "max_grad_norm", "adam_betas"),
    *("adam_epsilon", "lora_rank", "lora_alpha", "lora_targets", "gradient_checkpointing"),
    *("engine", "engine_url", "engine_arg", "engine_dir", "engine_timeout"),
)
OF_ADVANTAGES = (*ADVANTAGE_SETTINGS, "soft_length_share", "reward_weights")
# The self-tests and the memory plan need a prompt, and the real ones come later.
STAND_IN = Row("What is 2 + 3?", {}, "A made-up prompt")


def policy_job(settings: Mapping[str, Any], frozen: bool) -> tuple[Job, Task]:
    if is_launched():
        raise UserError("Policy runs as one process. For several, use grpo.train under torchrun.")
    for key in (key for key, value in settings.items() if value is not None):
        if frozen and key in FOR_TRAINING:
            raise UserError(f"With frozen=True, Policy takes no {key}=. Leave out one of the two.")
        if key not in FOR_ANY_POLICY + FOR_TRAINING:
            meant = key not in Config.model_fields and meant_by(key, FOR_ANY_POLICY + FOR_TRAINING)
            fix = f"Use {meant}=." if meant else "It has only the model's settings of grpo.train."
            raise UserError(f"Policy takes no {key}=. {fix}")
    if frozen and isinstance(model := settings["model"], nn.Module):
        settings = {**settings, "model": _snapshot(model)}
    job = job_with(settings)
    method = Method(Objective(beta=0), job.config.max_new_tokens) if frozen else method_of(job)
    rows, held_out = ([], [STAND_IN]) if frozen else ([STAND_IN], [])
    return job, Task(rows, held_out, Rewards({}), None, {}, Scoring(rewards={}), method, {})


def _snapshot(model: nn.Module) -> nn.Module:
    """Another policy may go on to train the object. Weights that are frozen are shared."""
    own = with_views(model, model)
    for weight in (weight for weight in own.parameters() if weight.requires_grad):
        weight.data = weight.data.clone()
    return own


def job_with(settings: Mapping[str, Any]) -> Job:
    """Without `data`, the defaults would be those of the built-in task."""
    changes = settings.get("objective")
    for name in changes.keys() & OF_ADVANTAGES if isinstance(changes, Mapping) else ():
        raise UserError(
            f"{name} is a setting of the advantages, which your loop makes. Leave it out here, and "
            f"call grpo.Objective({name}=...).advantages(rewards)."
        )
    return make_job({**settings, "data": [STAND_IN]})


def with_objective(settings: Mapping[str, Any], objective: Any) -> dict[str, Any]:
    """A method's name or an `Objective` replaces the policy's method. A dict changes it."""
    if objective is None:
        return dict(settings)
    if isinstance(objective, Mapping):
        own = settings.get("objective") or {}
        changed = replace(own, **objective) if isinstance(own, Objective) else {**own, **objective}
        return {**settings, "objective": changed} | ({"beta": None} if "beta" in objective else {})
    key = "method" if isinstance(objective, str) else "objective"
    return {**settings, "method": None, "beta": None, "objective": None, key: objective}


def method_of(job: Job, loss_fn: Callable[..., Any] | None = None) -> Method:
    """A `loss_fn` is not tried on a made-up batch, since it may hold tensors of the real one."""
    config, subclass = job.config, job.source("objective_class")
    if (objective := config.make_objective()).kl_in_reward:
        raise UserError(
            "This method takes its KL from the reward, and your loop makes the advantages. Use "
            "logprobs(groups, reference=True) for that, and here an objective with beta 0."
        )
    method = load_method(config, objective, 1, subclass, None, None)
    if objective.resample_rounds:
        method.warnings.append(
            "This method replaces zero-variance groups, and Policy trains on those that you pass. "
            "Filter them in your loop."
        )
    if loss_fn is None:
        return method
    if not callable(loss_fn) or method.whole_loss:
        raise UserError("loss_fn= takes a function, and an objective with no loss of its own.")
    return replace(method, whole_loss=WholeLoss("loss_fn", _with_gradient(loss_fn), config.seed))


def _with_gradient(loss_fn: Callable[..., Any]) -> Callable[..., Any]:
    def checked(*tables: Any) -> Any:
        if not getattr(loss := loss_in(positional(loss_fn)(*tables)), "requires_grad", True):
            raise UserError(
                "loss_fn has no gradient in logp, so nothing would be learned. Compute it from "
                "logp with torch's operators, without detach(), item() or numpy()."
            )
        return loss

    return checked


@contextmanager
def naming_keywords() -> Iterator[None]:
    """Within this, errors name keywords in place of flags."""
    try:
        yield
    except UserError as error:
        error.args = (as_keywords(str(error), Config.model_fields),)
        raise
