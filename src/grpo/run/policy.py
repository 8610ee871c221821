"""`grpo.Policy`: a model that samples and learns. `grpo train` runs on it, and so can your loop."""

import math
import os
import secrets
import shutil
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from itertools import compress, count, islice
from pathlib import Path
from typing import Any, NoReturn, Self

import numpy as np
import torch
from numpy.typing import NDArray

from grpo.chat.demonstrations import demonstrated
from grpo.chat.renderer import require_room
from grpo.chat.warnings import prompt_warnings
from grpo.config.names import as_keywords
from grpo.config.settings import Config
from grpo.errors import UserError, WriteError
from grpo.models.families import context_limit
from grpo.models.saving import save_policy
from grpo.models.stops import add_end_tokens
from grpo.records import Episode, Group, Metrics, Prompt, TrainerState, finite
from grpo.rollout.collector import RolloutOptions
from grpo.run.completions import (
    Completion,
    Groups,
    read_advantages,
    read_groups,
    read_prompts,
    read_texts,
)
from grpo.run.policy_settings import (
    job_with,
    method_of,
    naming_keywords,
    policy_job,
    with_objective,
)
from grpo.run.prompts import require_known_tokens
from grpo.run.setup import Setup, load, sampling_params
from grpo.run.torch_session import torch_session
from grpo.storage.files import new_folder, whole_folder
from grpo.trainer.learner import Batch, TrustRegion, UpdateStats, update_metrics
from grpo.utils import aio
from grpo.utils.display import Display
from grpo.utils.distributed import World

Logprobs = list[list[NDArray[np.float64]]]
NO_REFERENCE = "This Policy keeps no reference, since its beta is 0. Make it with beta= above 0."
INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}  # by size


@contextmanager
def _usual_modes() -> Iterator[None]:
    """The caller's autocast would change the precision, and its inference mode stop gradients."""
    with ExitStack() as modes:
        if torch.is_inference_mode_enabled():
            modes.enter_context(torch.inference_mode(False))
        for kind in filter(torch.is_autocast_enabled, ("cpu", "cuda", "mps", "xpu")):
            modes.enter_context(torch.autocast(kind, enabled=False))
        yield


class Policy:
    """A language model with its engine, its optimiser and a frozen reference.

    `model` is a Hub name, a folder or a model object. The keywords are the settings of
    `grpo.train` for the model, sampling, the method and the optimiser. With `frozen=True`, as for
    a teacher, it only samples and scores.
    """

    @naming_keywords()
    @_usual_modes()
    def __init__(self, model: Any = None, *, frozen: bool = False, **settings: Any) -> None:
        job, task = policy_job(settings | {"model": model}, frozen)
        with torch_session(), ExitStack() as at_error:
            setup = load(job, task, Display(), World(), any_prompts=True)
            at_error.callback(setup.close)
            self._start(setup)
            self._close = weakref.finalize(self, at_error.pop_all().close)
        self._settings, self._frozen = settings, frozen
        self._identity = secrets.token_hex(8)  # in its samples, and in any copy of them
        self._is_shared = isinstance(model, torch.nn.Module)  # the caller holds the weights
        self._mark, self._warned, self._saved_in = self._weights_mark(), set[str](), set[Path]()
        self._warn(setup.warnings)

    @classmethod
    def of(cls, setup: Setup) -> Self:
        """For a run, which has loaded the model itself, and passes its groups as a `Batch`."""
        policy = cls.__new__(cls)
        policy._start(setup)
        return policy

    def _start(self, setup: Setup) -> None:
        self._setup, self.learner = setup, setup.make_learner()
        self.trust_region = TrustRegion()
        self.last_update = UpdateStats(0)  # of the latest forward_backward, and its optim_step
        self.steps = 0  # optimiser steps
        self._has_gradient, self._prompts_drawn = False, 0  # since the last of those
        self._mark = b""  # of the weights, where a user's loop can reach them
        self._sent: tuple[int, int] | None = None  # the weights that an outside engine has
        if setup.engine_check and setup.is_served_as_loaded:
            setup.engine_check(self.learner.logprobs)  # before any weights are sent, and hide it

    @property
    def model(self) -> Any:
        """The transformers model, or with LoRA the peft model."""
        if self._mark and not self._is_shared:
            self._notice_edits()
            self._is_shared = True
            self._mark = self._weights_mark()
        return self._setup.policy.adapter or self._setup.policy.model

    @property
    def tokenizer(self) -> Any:
        """The model's tokenizer."""
        return self._setup.collector.renderer.tokenizer

    @naming_keywords()
    @_usual_modes()
    def sample(
        self,
        prompts: Sequence[Any],
        group_size: int | None = None,
        max_new_tokens: int | None = None,
        *,
        temperature: float | None = None,
        top_p: float | None = None,
        top_k: int | None = None,
        stop: str | Sequence[str] | None = None,
        greedy: bool = False,
    ) -> list[list[Completion]]:
        """A group of samples for each prompt: a text, a list of messages, or a row of data.

        What is left out is as the policy was made. With `greedy`, a group is of one by default.
        """
        if not self._close.alive:
            raise UserError("This Policy is closed, so it cannot sample. Make a new one.")
        given: dict[str, Any] = {"group_size": 1 if greedy and group_size is None else group_size}
        given |= {"max_new_tokens": max_new_tokens, "temperature": temperature}
        given |= {"top_p": top_p, "top_k": top_k, "stop": stop}
        config = job_with(self._settings | {k: v for k, v in given.items() if v is not None}).config
        encoded, collector = self._encode(prompts, config.max_new_tokens), self._setup.collector
        params = sampling_params(config, collector.renderer, self._setup.policy, encoded)
        # The seeds of `grpo train`, so that the same prompts give the same samples.
        state, size = TrainerState(self.steps, 0, 0.0), config.group_size
        options = RolloutOptions(size, state, self._prompts_drawn, greedy)
        self._notice_edits()
        if self._setup.engine_check:  # the server gets only the weights that are trained
            self._require_same_trained()
        with self.sampling(self.steps):
            playing = replace(collector, params=params).play(encoded, options, range(len(encoded)))
            episodes = iter(aio.run(playing))
        self._prompts_drawn += 0 if greedy else len(encoded)
        shared = self.tokenizer, config.max_new_tokens, (self._identity, self.learner.changes)
        groups = [[Completion(e, p.row, *shared) for e in islice(episodes, size)] for p in encoded]
        # Under top-k or top-p, a server's log-probabilities cannot serve for a later ratio.
        cut = [each for own in groups for each in own if each.episode.turns[0].renormalised]
        for each, logp in zip(cut, self.logprobs([cut])[0] if cut else (), strict=True):
            each.scored[:] = logp.tolist()
        return groups

    @naming_keywords()
    @_usual_modes()
    def encode(
        self, prompts: Sequence[Any], completions: Sequence[Any], *, end: bool = True
    ) -> list[list[Completion]]:
        """Given text as samples, to score or to train on. Each prompt has a text, or a list.

        Each gets the token that ends an answer, unless `end` is False.
        """
        setup, encoded = self._setup, self._encode(prompts, 1)
        ends = sampling_params(setup.config, setup.collector.renderer, setup.policy, encoded)
        model = replace(setup.policy, end_ids=ends.stop_token_ids)

        def as_sample(prompt: Prompt, text: str) -> Completion:
            parts = setup.collector.renderer, model, setup.config.temperature
            (turn,) = demonstrated([prompt], {0: text}, *parts)[0].episodes[0].turns
            if not (ids := turn.sampled_ids if end else turn.text_ids):
                raise UserError(f"The completion of {prompt.row.source} has no tokens. Give text.")
            turn = replace(turn, sampled_ids=ids, sampler_logp=(math.nan,) * len(ids))
            limit = setup.config.max_new_tokens
            return Completion(Episode((turn,), text), prompt.row, self.tokenizer, limit, None)

        pairs = zip(encoded, read_texts(completions, len(encoded)), strict=True)
        return [[as_sample(prompt, text) for text in texts] for prompt, texts in pairs]

    @naming_keywords()
    @_usual_modes()
    def logprobs(
        self, groups: Any, completions: Sequence[Any] | None = None, *, reference: bool = False
    ) -> Logprobs:
        """For each sample of each group, an array with the log-probability of each of its tokens.

        The samples may be another policy's. `logprobs(prompts, completions)` takes given text, as
        `encode` does. They are under the weights as they are now, or under the `reference`.
        """
        found = self._read(groups if completions is None else self.encode(groups, completions))
        if reference and not self.learner.reference:
            raise UserError(NO_REFERENCE)
        filled = [Group(own[0].row, [each.episode for each in own]) for own in found if own]
        rows = iter(self.learner.logprobs(filled, reference).numpy() if filled else ())
        return [[next(rows)[: each.episode.length] for each in own] for own in found]

    def forward_backward(
        self,
        groups: Groups | Batch,
        advantages: Any,
        *,
        objective: Any = None,
        loss_fn: Callable[..., Any] | None = None,
    ) -> Metrics:
        """Add the gradient of the loss on these groups, and return what was measured.

        `advantages[g][i]` is a number for sample i of group g, or one for each of its tokens.
        `objective` is a method's name, an `Objective`, or a dict of changes to the policy's own.
        `loss_fn(logp, old_logp, ref_logp, advantages, mask)` takes the place of its loss.
        """
        if isinstance(groups, Batch):
            self.last_update = self.learner.forward_backward(groups, advantages)
        else:
            self.last_update = self._learn(groups, advantages, objective, loss_fn)
        self._has_gradient = True
        metrics = update_metrics([self.last_update], bool(self.learner.reference))
        return {k: v for k, v in metrics.items() if k not in ("lr", "grad_norm", "skipped_updates")}

    @_usual_modes()
    def optim_step(self, lr: float | None = None, *, bounded: bool | None = None) -> Metrics:
        """Clip the gradient, take a step of AdamW unless it is not finite, and clear it.

        With no `lr` here or in the settings, it takes the default rate, and is `bounded`: a step
        that would change the policy too much is made shorter.
        """
        if not self._has_gradient:
            raise UserError("There is no gradient to apply. Call forward_backward first.")
        if bounded is None:
            bounded = lr is None and self._setup.config.lr is None
        rate = self._setup.learning_rate.after(self.steps) if lr is None else lr
        if not 0 <= rate < math.inf:
            raise UserError(f"lr is {lr}: it must be a finite number, 0 or more.")
        stats = self.learner.optim_step(float(rate), self.trust_region if bounded else None)
        self.last_update = replace(self.last_update, optim=stats)
        self.steps, self._has_gradient, self._prompts_drawn = self.steps + 1, False, 0
        self._mark = self._mark and self._weights_mark()
        return finite({**vars(stats), "skipped_updates": int(not math.isfinite(stats.grad_norm))})

    def save(self, folder: str | os.PathLike[str]) -> Path:
        """Write the model, or its adapter, with the tokenizer, as transformers or peft load it.

        It replaces only what this policy has saved before. If other files are there, it saves
        beside them and raises, so that neither is lost.
        """
        wanted = Path(os.path.realpath(Path(folder).expanduser()))
        beside = (wanted.with_name(f"{wanted.name}-{n}") if n else wanted for n in count())
        target = next(p for p in beside if p in self._saved_in or _is_free(p))
        earlier = list(target.iterdir()) if target.is_dir() else []
        try:
            with torch_session(), (whole_folder if earlier else new_folder)(target) as draft:
                save_policy(self._setup.policy, self.tokenizer, draft)
                for added in (path for path in earlier if not (draft / path.name).exists()):
                    (shutil.copytree if added.is_dir() else shutil.copy2)(added, draft / added.name)
        except WriteError as error:
            fix = "Check the free space and the permissions, and then save again."
            raise error.with_fix(fix) from None
        self._saved_in.add(target)
        if target != wanted:
            raise UserError(
                f"{wanted} is in use and stays as it is. The model is saved in {target}."
            )
        return target

    def close(self) -> None:
        """Stop any vLLM server that it started. The end of the program, or of `with`, does too."""
        self._close()

    def __reduce__(self) -> NoReturn:
        raise UserError(
            "A Policy cannot be copied or pickled. For a snapshot, use "
            "grpo.Policy(policy.model, tokenizer=policy.tokenizer, frozen=True), or save()."
        )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @contextmanager
    def sampling(self, version: int) -> Iterator[None]:
        """Within this, the engine samples with the learner's weights, labelled `version`."""
        setup = self._setup
        with self.learner.full_weights() as weights:
            if (now := (version, self.learner.changes)) != self._sent:
                aio.run(setup.collector.engine.update_weights(weights.items(), version))
                if setup.engine_check:
                    self._sent = now
                    setup.engine_check(self.learner.logprobs)
            yield

    @naming_keywords()
    @_usual_modes()
    def _learn(self, given: Any, advantages: Any, objective: Any, loss_fn: Any) -> UpdateStats:
        if self._frozen:
            raise UserError("This Policy only samples and scores. To train, leave out frozen=True.")
        found = self._read(given)
        self._require_same_trained()
        table = read_advantages(advantages, found)  # [B] or [B, T]
        if not (samples := [sample for own in found for sample in own]):
            return UpdateStats(0)
        limit = {"max_new_tokens": max(sample.max_new_tokens for sample in samples)}
        method = method_of(job_with(with_objective(self._settings, objective) | limit), loss_fn)
        if method.needs_reference and not self.learner.reference:
            raise UserError(f"{NO_REFERENCE} Or use an objective with beta 0.")
        self._warn(method.warnings)

        # The advantages stand in for the rewards, which tell a zero-variance group.
        totals = iter(table.reshape(len(samples), -1).sum(axis=1))
        groups = [
            Group(own[0].row, [self._episode(sample, next(totals)) for sample in own])
            for own in filter(None, found)
        ]
        batch = self.learner.prepare(groups, method.objective, self.steps, 1, method.whole_loss)
        for row, sample in zip(batch.old_logp, samples, strict=True):
            row[: sample.episode.length] = self._known_old_logp(sample)
        try:
            stats = self.learner.forward_backward(batch, table)
        except BaseException as error:  # such as Ctrl-C, which may leave a part of the gradient
            self.learner.optimizer.zero_grad()
            self._has_gradient = False
            error.add_note("The gradient since the last optim_step is cleared.")
            raise
        was_scored = ~batch.latest_logp[:, 0].isnan()
        for row, sample in compress(zip(batch.old_logp, samples, strict=True), was_scored):
            if self._is_own(sample):
                sample.scored[:] = row[: sample.episode.length].tolist()
        return stats

    def _require_same_trained(self) -> None:
        """The optimiser has the weights that wanted a gradient when the policy was made."""
        policy = self._setup.policy
        is_merged = any(getattr(layer, "merged", False) for layer in policy.model.modules())
        if is_merged or set(policy.trainable().values()) != set(self.learner.parameters):
            raise UserError(
                "The model no longer trains the weights that it did when this Policy was made. "
                "Undo any requires_grad_, disable_adapter, set_adapter or merge_adapter. To train "
                "other weights, make a new Policy from the model as it should be."
            )

    def _is_own(self, sample: Completion) -> bool:
        return bool(sample.origin and sample.origin[0] == self._identity)

    def _episode(self, sample: Completion, reward: float) -> Episode:
        """What this policy did not draw is a demonstration, with no sampler to correct for."""
        (turn,) = sample.episode.turns
        if not self._is_own(sample):
            unknown = (math.nan,) * len(turn.sampled_ids)
            turn = replace(turn, sampler_logp=unknown, versions=(), renormalised=True)
        return replace(sample.episode, turns=(turn,), rewards={"advantage": reward})

    def _known_old_logp(self, sample: Completion) -> torch.Tensor | float:
        """Clipping is relative to the weights that drew a sample. NaN stands for the present."""
        if not self._is_own(sample) or sample.origin == (self._identity, self.learner.changes):
            return math.nan
        return torch.tensor(sample.scored or sample.episode.sampler_logp, dtype=torch.float64)

    def _read(self, groups: Any) -> list[list[Completion]]:
        found, model = read_groups(groups, self.tokenizer), self._setup.policy
        others = [each for own in found for each in own if not self._is_own(each)]
        whole = [Prompt(each.row, (*each.prompt_ids, *each.token_ids)) for each in others]
        require_known_tokens(whole, model)
        require_room(whole, 0, context_limit(model.text_config))
        self._notice_edits()
        return found

    def _encode(self, prompts: Any, room: int) -> list[Prompt]:
        setup, renderer = self._setup, self._setup.collector.renderer
        rows, warnings = read_prompts(prompts, setup.config, setup.policy.model)
        encoded = renderer.encode_all(rows)
        require_known_tokens(encoded, setup.policy)
        require_room(encoded, room, context_limit(setup.policy.text_config))
        add_end_tokens(setup.policy.model, renderer.end_of_turn_ids(encoded))
        self._warn(warnings + prompt_warnings(renderer, encoded))
        return encoded

    def _weights_mark(self) -> bytes:
        """torch counts no edit through `.data`, so it has a few of each weight's values too.

        If the caller holds the model, it has a sum over all their bits, which costs a pass.
        """
        weights = list(self._setup.policy.model.parameters())
        parts = [w.detach().flatten()[:: 1 + w.numel() // 8].float() for w in weights]
        if self._is_shared:
            bits = (w.detach().view(INTEGERS[w.itemsize]) for w in weights)
            parts += [each.sum(dtype=each.dtype)[None].view(torch.uint8).float() for each in bits]
        counts = sum(w._version for w in weights), sum(w.requires_grad for w in weights)
        return torch.cat(parts).cpu().numpy().tobytes() + b"%d %d" % counts

    def _notice_edits(self) -> None:
        """The caller can reach the weights, and the engine's copies of them must follow."""
        if self._is_shared:
            self.model.eval()  # with dropout, the learner would not score what the engine drew
        if (mark := self._weights_mark()) != self._mark:
            self._mark = mark
            self.learner.weights_change()

    def _warn(self, messages: Sequence[str]) -> None:
        for message in messages:
            if (kind := "".join(filter(str.isalpha, message))) not in self._warned:
                self._warned.add(kind)
                self._setup.display.warn(as_keywords(message, Config.model_fields))


def _is_free(path: Path) -> bool:
    """The current folder is not, since it would be replaced under the program."""
    is_empty = path.is_dir() and not any(path.iterdir()) and path != Path.cwd()
    return is_empty or not path.exists()
