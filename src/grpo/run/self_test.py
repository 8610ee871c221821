"""The trial at load: does a sampler with a scorer compute what the model's own `forward` does?"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from grpo.errors import UserError, describe
from grpo.inference.sampler import Sampler, sample_all
from grpo.models.families import sliding_window
from grpo.models.memory import is_out_of_memory
from grpo.models.policy import Policy
from grpo.ops.plain import PlainScorer
from grpo.ops.scorer import Scorer, sampler_gap
from grpo.records import Episode, Request, TokenIds

Parts = Callable[[Policy], tuple[Sampler, Scorer]]

NEW_TOKENS = 3
# Limits on (the gap in log-probability, the gradient's relative error).
EXACT = 5e-3, 0.02  # for the largest gap; float32 rounding is about 1e-4
ROUNDED = 0.25, 0.75  # for the median gap, since rounding may send a token to another expert


class _Fault(Exception):
    pass


def trial_fault(
    policy: Policy, parts: Parts, longest: int, with_images: Sequence[TokenIds] = ()
) -> str | None:
    """What is wrong with the parts for sequences of up to `longest` tokens, or None.

    Float32 shows a small error in the maths. The run's own precision shows what it will meet.
    """
    policy = replace(policy, temperature=1.0, end_ids=(), stops=None)
    exact, window = replace(policy, dtype=torch.float32), sliding_window(policy.text_config)
    try:
        with _without_tf32():
            _try(
                exact,
                parts,
                _made_up(policy, 2, 2, 6, 6),
                with_gradient=policy.dtype == torch.float32,
            )
            if window and window < longest:
                past = min(window + window // 8 + 2, max(1, longest - NEW_TOKENS))
                _try(exact, parts, _made_up(policy, past), with_gradient=False)
            if with_images:
                _try(exact, parts, [*with_images, with_images[0]], with_gradient=False)
        if policy.dtype != torch.float32:
            _try(policy, parts, _made_up(policy, 2, 2, 6, 6), with_gradient=True)
    except _Fault as fault:
        return f"{fault} on a trial run"
    except Exception as error:  # a release of transformers may have changed what we rely on
        if isinstance(error, UserError) or is_out_of_memory(error):
            raise
        return f"a trial run raised {describe(error)}"
    return None


def _made_up(policy: Policy, *lengths: int) -> list[TokenIds]:
    """Past the control tokens at the start, on which a real model's rounding errors are large."""
    vocabulary = policy.text_config.vocab_size
    return [tuple((1000 + 701 * i) % vocabulary for i in range(1, 1 + n)) for n in lengths]


def _try(policy: Policy, parts: Parts, contexts: list[TokenIds], with_gradient: bool) -> None:
    sampler, scorer = parts(policy)
    seeds = np.random.SeedSequence(0).spawn(len(contexts))
    requests = [Request(ids, NEW_TOKENS, seed) for ids, seed in zip(contexts, seeds, strict=True)]
    episodes = [Episode((turn,)) for turn in sample_all(sampler, requests)]
    is_exact = policy.dtype == torch.float32 and policy.dequantizer.exact
    most_gap, most_error = EXACT if is_exact else ROUNDED

    trained, gradients = policy.trainable() if with_gradient else {}, []
    for score in dict.fromkeys([PlainScorer.score, scorer.score]):
        # A hook would keep the fast scorer from running its own block.
        watching = (
            _watching_gradients(policy.model) if score is PlainScorer.score else nullcontext()
        )
        with torch.set_grad_enabled(bool(trained)), watching:
            logp = score(policy, episodes).logp
            gaps = sampler_gap(logp, episodes)
            if not (gap := gaps.max() if is_exact else gaps.median()) <= most_gap:
                raise _Fault(f"sampling and scoring differ by {gap:.2g} in log-probability")
            if trained:
                gradients.append(_gradient(logp.sum(), trained))
    if len(gradients) == 2:
        error = _norm([own - fast for own, fast in zip(*gradients, strict=True)])
        if not error <= most_error * (size := _norm(gradients[0])):
            raise _Fault(f"the gradient is {error / size:.0%} off the model's own")


def _gradient(total: Tensor, trained: dict[str, nn.Parameter]) -> list[Tensor]:
    """A sample of each weight's gradient. An adapter that gets none would never learn."""
    found = torch.autograd.grad(total, list(trained.values()), materialize_grads=True)
    for name, gradient in zip(trained, found, strict=True):
        if ".lora_B." in name and "expert" not in name and not gradient.any():
            raise _Fault(f"no gradient reaches {name.partition('.lora_B.')[0]}")
    return [part.flatten()[:: 1 + part.numel() // 2**16].clone() for part in found]


def _norm(parts: list[Tensor]) -> float:
    return float(torch.cat(parts).norm())


@contextmanager
def _watching_gradients(model: nn.Module) -> Iterator[None]:
    """Find a linear layer that cuts the gradient. Both paths would agree on the wrong result."""

    def check(name: str, _: Any, inputs: Any, output: Any) -> None:
        if inputs and inputs[0].requires_grad and not getattr(output, "requires_grad", True):
            raise _Fault(f"its layer {name} passes no gradient")

    with ExitStack() as hooks:
        for name, module in model.named_modules() if torch.is_grad_enabled() else ():
            if hasattr(module, "in_features"):
                hooks.enter_context(module.register_forward_hook(partial(check, name)))
        yield


@contextmanager
def _without_tf32() -> Iterator[None]:
    """With it, float32 products keep only 10 bits, and right parts would seem to disagree."""
    backends: list[Any] = [torch.backends.cuda.matmul, torch.backends.mkldnn.matmul]  # type: ignore[attr-defined]
    with ExitStack() as restore:
        for backend in backends:
            restore.callback(setattr, backend, "fp32_precision", backend.fp32_precision)
        with suppress(RuntimeError):  # this older switch has no value once the newer ones are used
            restore.callback(
                torch.set_float32_matmul_precision, torch.get_float32_matmul_precision()
            )
        torch.set_float32_matmul_precision("highest")
        yield
