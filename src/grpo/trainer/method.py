"""The method that a run trains with: its Objective, and any advantage or loss of the user's own.

A user's functions are tried on made-up batches before the model loads.
"""

import copy
import inspect
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, fields, replace
from functools import cached_property, partial
from itertools import product
from typing import Any

import numpy as np
from numpy.typing import NDArray

from grpo.check.subject import SIGNATURE, loss_in, positional
from grpo.config.settings import Config, flag
from grpo.core.objective import KL, Objective, net_rewards
from grpo.core.settings import DEFAULTS
from grpo.data.identity import spelling
from grpo.errors import UserError
from grpo.rewards.calling import seeded_generators
from grpo.rewards.errors import describe_error
from grpo.rewards.loading import fingerprint
from grpo.rollout.harness import name_of, taken_by

Table = NDArray[np.float64]

ADVANTAGE_SETTINGS = ("advantage", "std_ddof", "std_eps")
# All the others belong to the loss.
OUTSIDE_LOSS = (
    *(*ADVANTAGE_SETTINGS, "mask_truncated", "soft_length_share", "resample_rounds"),
    *("correction", "correction_min", "correction_max"),
)
TEST_GROUPS, TEST_TOKENS = 64, 5  # at most


@dataclass(frozen=True)
class WholeLoss:
    """A user's loss, which is given a whole batch on the CPU."""

    name: str  # for messages
    function: Callable[..., Any]
    seed: int
    takes_extras: bool = False  # as `Objective.loss` does
    group_size: int = 1
    dtypes: tuple[str, str] = ("float64", "float64")  # of the mask, and of the rest
    reads_sampler_logp: bool = False  # if not, the learner applies the objective's correction

    def __call__(self, logp: Any, *others: Any, **extras: Any) -> tuple[float, Any]:
        """(the loss, [1 or 2, B, T]: its gradient in `logp` and in any entropy)"""
        import torch

        mask_type, dtype = (getattr(torch, name) for name in self.dtypes)
        *tables, mask = others
        seeds = _seeds(self.seed, tables[-1].numpy(), mask.numpy())
        leaves = [x.detach().requires_grad_() for x in (logp, extras["entropy"]) if x is not None]
        extras |= dict(zip(["entropy"], leaves[1:], strict=False), group_size=self.group_size)
        with torch.enable_grad(), _users_code(self.name, seeds):
            # Copies, since it may change them in place.
            inputs = [x if x is None else x.to(dtype, copy=True) for x in (leaves[0], *tables)]
            taken = taken_by(self.function, extras) if self.takes_extras else {}
            loss = loss_in(self.function(*inputs, mask.to(mask_type, copy=True), **taken))
            if not (isinstance(loss, torch.Tensor) and loss.numel() == 1):
                shape = tuple(getattr(loss, "shape", ()))
                found = f"the shape {shape}" if shape else type(loss).__name__
                raise UserError(
                    f"{self.name} must return a torch tensor of one number, with a gradient, but "
                    f"it gives {found}. Use torch's operators, and average over the tokens."
                )
            grads = torch.autograd.grad(
                loss.sum() + 0 * leaves[0].sum(), leaves, materialize_grads=True
            )
        return loss.item(), torch.stack(grads).where(mask, 0.0)


@dataclass(frozen=True)
class Method:
    objective: Objective
    max_length: int  # of an episode, in sampled tokens
    seed: int = 0
    advantage_fn: Callable[[Table], Any] | None = None
    whole_loss: WholeLoss | None = None
    loss_reads_reference: bool = False
    code: dict[str, str] = field(default_factory=dict)  # by name: a hash of a user's source, or ""
    warnings: list[str] = field(default_factory=list)

    @cached_property
    def needs_reference(self) -> bool:
        return self.objective.beta > 0 or self.loss_reads_reference

    @cached_property
    def advantages(self) -> Callable[..., Table]:
        """(rewards [P, G, functions], lengths=, kl=) -> [P, G]. An unscored episode gets 0."""
        if self.advantage_fn or type(self.objective) is not Objective:
            return self._users_advantages
        return partial(self.objective.advantages, max_length=self.max_length)

    def _users_advantages(
        self, rewards: Table, lengths: NDArray[np.int64], kl: Table | None
    ) -> Table:
        objective, known = self.objective, {"lengths": lengths, "max_length": self.max_length}
        name = "--advantage-fn" if self.advantage_fn else f"{type(objective).__name__}.advantages"
        with _users_code(name, _seeds(self.seed, rewards)), np.errstate(all="ignore"):
            if self.advantage_fn:
                net = net_rewards(objective, rewards, lengths, self.max_length, kl)
                found = self.advantage_fn(np.where(net.present > 0, net.total, np.nan))
            else:
                given = rewards[..., 0] if rewards.shape[2] == 1 else rewards
                taken = taken_by(objective.advantages, known | {"kl": kl})
                found = objective.advantages(given.copy(), **taken)
            return _checked_advantages(name, found, rewards)


def own_members(objective: Objective) -> list[str]:
    """What a subclass has beyond other defaults: the methods that it overrides, and new fields."""
    ours = {name: inspect.getattr_static(Objective, name) for name in dir(Objective)}
    overridden = [
        name
        for name, member in ours.items()
        if not name.startswith("__")
        and (inspect.isfunction(member) or isinstance(member, property))
        if inspect.getattr_static(objective, name) is not member
    ]
    return overridden + [each.name for each in fields(objective) if each.name not in DEFAULTS]


def load_method(
    config: Config,
    objective: Objective,
    reward_count: int,
    subclass: Objective | None,
    advantage_fn: Any,
    loss_fn: Any,
) -> Method:
    """`objective` has the run's settings. `subclass` is the caller's, if it has code of its own."""
    own = own_members(subclass) if subclass else []
    functions = {"advantage_fn": advantage_fn, "loss_fn": loss_fn}
    _require_one_owner(own, functions)
    named = {f"{key} {name_of(f)}": f for key, f in functions.items() if f is not None}
    if subclass:
        named[f"objective {_described(subclass)}"] = type(subclass)
        subclass = copy.copy(subclass)
        vars(subclass).update({name: getattr(objective, name) for name in DEFAULTS})
        objective = subclass
    code = dict.fromkeys(named, "") | fingerprint(named)
    method = Method(objective, config.max_sampled_tokens, config.seed, advantage_fn, code=code)
    method.warnings.extend(_unused_settings(config, objective))
    if advantage_fn or subclass:
        _try_advantages(method, config, reward_count)
    if subclass:
        _try_weights(subclass, config.trained_group_size)
    if loss_fn:
        return _with_loss(method, config, WholeLoss("--loss-fn", positional(loss_fn), config.seed))
    if {"loss", "_evaluate"} & set(own):
        name = f"{type(objective).__name__}.loss"
        loss = WholeLoss(name, objective.loss, config.seed, True, config.trained_group_size)
        return _with_loss(method, config, loss)
    return method


def _require_one_owner(own: list[str], functions: dict[str, Any]) -> None:
    for (key, function), member in zip(functions.items(), ("advantages", "loss"), strict=True):
        option = flag(key)
        if function is not None and not callable(function):
            raise UserError(f"{option} is {function!r:.80}. Name a function.")
        if function is not None and member in own:
            raise UserError(f"{option} and the objective's own {member} are both given. Use one.")
    if functions["loss_fn"] is not None and {"weights", "_evaluate"} & set(own):
        raise UserError("--loss-fn would not use the objective's own weights. Give one of the two.")
    if "loss_and_grad" in own and "loss" not in own:
        raise UserError(
            "The objective overrides loss_and_grad, but the trainer differentiates loss. "
            "Override that."
        )


def _described(objective: Objective) -> str:
    """With the values of its own fields. A long one stands as its checksum."""
    names = [each.name for each in fields(objective)]
    names += [k for k, value in vars(objective).items() if isinstance(value, str | int | float)]
    texts = {name: spelling(getattr(objective, name)) for name in names if name not in DEFAULTS}
    parts = [f"{k}={v if len(v) < 80 else zlib.crc32(v.encode())}" for k, v in texts.items()]
    return f"{type(objective).__name__}({', '.join(parts)})"


def _unused_settings(config: Config, objective: Objective) -> Iterator[str]:
    usual = Objective.preset(config.method)
    given = [*config.objective, *(["beta"] if objective.beta not in (0, usual.beta) else [])]
    in_reward = ("kl", "beta") if objective.kl_in_reward else ()
    of_advantage = [
        n for n in given if n in ADVANTAGE_SETTINGS and objective.advantage != "external"
    ]
    of_loss = [name for name in given if name not in (*OUTSIDE_LOSS, *in_reward)]
    if config.advantage_fn and of_advantage:
        yield f"--advantage-fn takes the place of the objective's {', '.join(of_advantage)}."
    if config.loss_fn and of_loss:
        yield f"--loss-fn is the whole loss, so these have no effect: {', '.join(of_loss)}."


def _try_advantages(method: Method, config: Config, reward_count: int) -> None:
    """On rewards that differ, and on a zero-variance group, which every real run meets."""
    shape = min(config.prompts_per_step, TEST_GROUPS), config.trained_group_size
    varied = np.random.default_rng(0).random((*shape, reward_count))
    equal = np.concatenate([np.zeros_like(varied[:1]), varied[1:]])
    known = {"lengths": np.ones(shape, np.int64), "kl": np.zeros(shape)}
    found = [method.advantages(rewards, **known) for rewards in (varied, equal, varied.round())]
    if not np.any(found):
        method.warnings.append(
            "Your advantages were all 0 on made-up rewards, so no reward is learned."
        )


def _try_weights(objective: Objective, size: int) -> None:
    """A subclass may override these two, which are called as on any Objective."""
    import torch

    mask, name = torch.ones(size, TEST_TOKENS, dtype=torch.float64), type(objective).__name__
    with _users_code(f"{name}.weights", [0]):
        weights = objective.weights(mask, truncated=mask[:, 0] < 0, entropy=mask, group_size=size)
        if weights.shape != (*mask.shape, 3) or not weights[..., KL].any():
            raise UserError(
                f"{name}.weights must give (N, L, 3), with the second of the three above 0 on "
                "the tokens that count. Start from super().weights()."
            )
    with _users_code(f"{name}.diagnostics", [0]):
        float(objective.diagnostics(-mask, -mask, -mask, mask[:, 0], mask)["ratio_min"])
    if "weights" in own_members(objective) and not taken_by(objective.loss, {"weights": weights}):
        raise UserError(f"{name}.loss must take **extras, or its weights would not reach it.")


def _checked_advantages(name: str, found: Any, rewards: Table) -> Table:
    if np.shape(found) != rewards.shape[:2]:
        seen = "None" if found is None else f"the shape {np.shape(found)}"
        raise UserError(
            f"{name} must return one advantage for each answer, of the shape "
            f"(prompts, group size) = {rewards.shape[:2]}, but it gives {seen}."
        )
    advantages = np.where(np.isnan(rewards).all(axis=2), 0, np.asarray(found, np.float64))
    for group in np.flatnonzero(~np.isfinite(advantages).all(axis=1))[:1]:
        raise UserError(
            f"{name} gives advantages that are not finite, for a group with the rewards "
            f"{rewards[group].squeeze().tolist()!s:.200}. Add a small number to a divisor that "
            "can be 0, and use np.nanmean and the like: a missing reward is NaN."
        )
    return advantages


def _with_loss(method: Method, config: Config, loss: WholeLoss) -> Method:
    """Find the types that it takes, which inputs it reads, and which way it pulls."""
    import torch

    size = config.trained_group_size
    rows = min(config.prompts_per_step // config.mini_batches, TEST_GROUPS) * size
    width = TEST_TOKENS + (rows == TEST_TOKENS)  # a square batch would hide a wrong axis
    logp = -torch.linspace(0.1, 2, rows * width, dtype=torch.float64).view(rows, width)
    mask = torch.arange(width) <= torch.arange(rows)[:, None] % width
    advantages = torch.arange(rows).double() % size - (size - 1) / 2
    known: dict[str, Any] = {"truncated": torch.zeros(rows, dtype=torch.bool), "entropy": -logp}
    weights = method.objective.weights(mask.double(), **known, group_size=size)
    known |= {"weights": weights, "sampler_logp": logp}
    known["entropy"] = -logp if method.objective.entropy_coef else None

    def gradient(loss: WholeLoss, ref_logp: Any, **changes: Any) -> Any:
        return loss(logp, logp, ref_logp, advantages, mask, **known | changes)[1]

    errors = []
    for dtypes in [(m or d, d) for m, d in product((None, "bool"), ("float64", "float32"))]:
        try:
            found = gradient(loss := replace(loss, dtypes=dtypes), logp)
            break
        except UserError as error:
            errors.append(error)
    else:
        raise UserError(
            f"{errors[0]} It is called as {SIGNATURE}, where advantages is (N,) and the others "
            "are (N, L)."
        )
    if not (found.isfinite().all() and found.any()):
        raise UserError(
            f"{loss.name} has {'no' if found.isfinite().all() else 'no finite'} gradient in logp "
            "as a run starts, so nothing would be learned. Compute it from logp with torch's "
            "operators, without detach(), item() or numpy()."
        )
    if (found[0].sum(dim=1) * advantages).sum() > 0:
        method.warnings.append(
            f"{loss.name} is minimised, and that makes the better answers less likely. If it is "
            "an objective to maximise, return its negative."
        )
    others = (gradient(loss, logp, sampler_logp=logp + shift) for shift in (-0.1, 0.1, 3))
    loss = replace(loss, reads_sampler_logp=not all(map(found.allclose, others)))
    reads_reference = True
    with suppress(UserError):  # at beta 0 it gets None, if it can do without
        gradient(loss, None)
        reads_reference = False
    return replace(method, whole_loss=loss, loss_reads_reference=reads_reference)


def _seeds(seed: int, *tables: Any) -> list[int]:
    """From a function's inputs, so that its random draws are the same after a resume."""
    return [seed, *(zlib.crc32(table.tobytes()) for table in tables)]


@contextmanager
def _users_code(name: str, seeds: list[int]) -> Iterator[None]:
    try:
        with seeded_generators(seeds):
            yield
    except UserError:
        raise
    except (Exception, SystemExit) as error:
        raise UserError(describe_error(name, error)) from error
