"""Choose the fast path or the plain one, by a test at load against the model's own `forward`."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from dataclasses import replace
from functools import partial
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from grpo.errors import UserError, describe
from grpo.inference.engine import LocalEngine, Runner
from grpo.inference.padded import PaddedRunner
from grpo.inference.runner import PagedRunner
from grpo.models import families, lora
from grpo.models.memory import is_out_of_memory
from grpo.models.policy import PolicyModel
from grpo.ops import backend_for
from grpo.ops.cpu import build
from grpo.records import Episode, Request, SamplingParams, TokenIds
from grpo.trainer.logprobs import Logprobs, TreeLogprobs, sampler_gap
from grpo.trainer.padded import PaddedLogprobs
from grpo.utils import aio

NEW_TOKENS = 3
# Limits on (the gap in log-probability, the gradient's relative error).
EXACT = 5e-3, 0.02  # for the largest gap; float32 rounding is about 1e-4
ROUNDED = 0.25, 0.75  # for the median gap, since rounding may send a token to another expert


class Implementation(NamedTuple):
    """How a policy samples, and how it computes log-probabilities."""

    name: Literal["fast", "hybrid", "plain"]  # a hybrid samples fast, and trains on the plain path
    runner: Callable[[PolicyModel], Runner]
    logprobs: Callable[[PolicyModel], Logprobs]


FAST_PATH = Implementation("fast", PagedRunner, TreeLogprobs)
PLAIN_PATH = Implementation("plain", PaddedRunner, PaddedLogprobs)
# From the quickest to the safest. Some models are disturbed by left padding, or by their cache.
PLAIN_OPTIONS: list[dict[str, Any]] = [
    {"shares_prefill": True},
    {"shares_prefill": True, "max_prompts": 1},
    {},
    {"max_prompts": 1},
    {"max_prompts": 1, "use_cache": False},
]


class _Mismatch(Exception):
    pass


def choose_path(
    policy: PolicyModel, longest: int, with_images: Sequence[TokenIds] = ()
) -> tuple[Implementation, str | None]:
    """The path for sequences of up to `longest` tokens and, if it is the plain one, the reason.

    `with_images` has some of the run's prompts that have any.
    """
    fast = FAST_PATH._replace(runner=partial(PagedRunner, longest=longest))
    if (
        obstacle := _fast_path_obstacle(policy) or self_test(policy, fast, longest, with_images)
    ) is None:
        return fast, None
    if policy.text_config.model_type in families.HYBRID_FAMILIES and not with_images:
        hybrid = Implementation("hybrid", fast.runner, PaddedLogprobs)
        if (obstacle := _adapter_obstacle(policy) or self_test(policy, hybrid, longest)) is None:
            return hybrid, None
    # Without a cache, a sampled placeholder would be counted among the images'.
    for options in PLAIN_OPTIONS[:-1] if with_images else PLAIN_OPTIONS:
        plain = PLAIN_PATH._replace(runner=partial(PaddedRunner, **options))
        if (error := self_test(policy, plain, longest, with_images)) is None:
            return plain, obstacle
    fix = "--base-precision float32 or another --model" if policy.dequantizer else "another --model"
    fix += ", or check any processor_kwargs" if with_images else ""
    raise UserError(f"This model cannot be trained, since {str(error).rstrip('.')}. Use {fix}.")


def describe_fallbacks(engine: LocalEngine, samples: bool = True) -> list[str]:
    """What the fast path could not use. The self-test has built all its kernels."""
    policy, graphs = engine.policy, getattr(engine.runner, "graphs", None) if samples else None
    notes = list(backend_for(policy.device, policy.dtype).notes)
    if build.failures:
        advice = "Steps would be quicker with a C compiler that has OpenMP, as cc or in $CC."
        notes.append(f"{advice} {build.failures[0]}")
    if graphs:
        aio.run(engine.generate(Request(_made_up(policy, 2)[0], SamplingParams(NEW_TOKENS))))
    if graphs and graphs.failure:
        notes.append(f"Decoding runs without CUDA graphs, which is slower: {graphs.failure:.300}")
    return notes


def _fast_path_obstacle(policy: PolicyModel) -> str | None:
    if obstacle := families.fast_path_obstacle(policy.model.config):
        return obstacle
    if policy.tower and (kind := policy.model.config.model_type) not in families.IMAGE_FAMILIES:
        return f"the fast path does not know how {kind} reads images"
    return _adapter_obstacle(policy)


def _adapter_obstacle(policy: PolicyModel) -> str | None:
    head = policy.model.get_output_embeddings()
    if type(head) is not torch.nn.Linear or head.bias is not None:
        return "its output layer is adapted, or otherwise more than a matrix"
    if policy.is_adapter and (layer := lora.unfamiliar_layer(families.text_model(policy.model))):
        return f"its adapter changes {layer} in a way that the fast path does not know"
    return None


def self_test(
    policy: PolicyModel, path: Implementation, longest: int, with_images: Sequence[TokenIds] = ()
) -> str | None:
    """What is wrong with the path for sequences of up to `longest` tokens, or None.

    Float32 shows a small error in the maths. The run's own precision shows what it will meet.
    """
    exact, window = (
        replace(policy, dtype=torch.float32),
        families.sliding_window(policy.text_config),
    )
    short, is_float32 = _made_up(policy, 2, 2, 6, 6), policy.dtype == torch.float32
    try:
        with _without_tf32():
            _try(exact, path, short, with_gradient=is_float32)
            if window and window < longest:
                past = min(window + window // 8 + 2, max(1, longest - NEW_TOKENS))
                _try(exact, path, _made_up(policy, past), with_gradient=False)
            if with_images:
                _try(exact, path, [*with_images, with_images[0]], with_gradient=False)
        if not is_float32:
            _try(replace(policy), path, short, with_gradient=True)
    except _Mismatch as mismatch:
        return f"{mismatch} in the self-test"
    except Exception as error:  # a release of transformers may have changed what we rely on
        if isinstance(error, UserError) or is_out_of_memory(error):
            raise
        return f"the self-test raised {describe(error)}"
    return None


def _made_up(policy: PolicyModel, *lengths: int) -> list[TokenIds]:
    """Past the control tokens at the start, on which a real model's rounding errors are large."""
    vocabulary = policy.text_config.vocab_size
    return [tuple((1000 + 701 * i) % vocabulary for i in range(1, 1 + n)) for n in lengths]


def _try(
    policy: PolicyModel, path: Implementation, contexts: list[TokenIds], with_gradient: bool
) -> None:
    engine, seeds = LocalEngine(policy, path.runner(policy)), np.random.SeedSequence(0)
    requests = [Request(ids, SamplingParams(NEW_TOKENS, seeds.spawn(1)[0])) for ids in contexts]
    episodes = [Episode((turn,)) for turn in aio.run(aio.gather(map(engine.generate, requests)))]
    is_exact = policy.dtype == torch.float32 and getattr(policy.dequantizer, "exact", True)
    most_gap, most_error = EXACT if is_exact else ROUNDED

    trained, gradients = policy.trainable() if with_gradient else {}, []
    for logprobs in dict.fromkeys([PaddedLogprobs, path.logprobs]):
        # A hook would keep the fast path from running its own block.
        is_plain = logprobs is PaddedLogprobs
        watching = _watching_gradients(policy.model) if is_plain else nullcontext()
        with torch.set_grad_enabled(bool(trained)), watching:
            logp = logprobs(policy)(episodes).logp
            gaps = sampler_gap(logp, episodes)
            if not (gap := gaps.max() if is_exact else gaps.median()) <= most_gap:
                raise _Mismatch(f"sampling and scoring differ by {gap:.2g} in log-probability")
            if trained:
                gradients.append(_gradient(logp.sum(), trained))
    if len(gradients) == 2:
        error = _norm([own - fast for own, fast in zip(*gradients, strict=True)])
        if not error <= most_error * (size := _norm(gradients[0])):
            raise _Mismatch(f"the gradient is {error / size:.0%} off the model's own")


def _gradient(total: Tensor, trained: dict[str, nn.Parameter]) -> list[Tensor]:
    """A sample of each weight's gradient. An adapter that gets none would never learn."""
    found = torch.autograd.grad(total, list(trained.values()), materialize_grads=True)
    for name, gradient in zip(trained, found, strict=True):
        if ".lora_B." in name and "expert" not in name and not gradient.any():
            raise _Mismatch(f"no gradient reaches {name.partition('.lora_B.')[0]}")
    return [part.flatten()[:: 1 + part.numel() // 2**16].clone() for part in found]


def _norm(parts: list[Tensor]) -> float:
    return float(torch.cat(parts).norm())


@contextmanager
def _watching_gradients(model: nn.Module) -> Iterator[None]:
    """Find a linear layer that cuts the gradient. Both paths would agree on the wrong result."""

    def check(name: str, _: Any, inputs: Any, output: Any) -> None:
        if inputs and inputs[0].requires_grad and not getattr(output, "requires_grad", True):
            raise _Mismatch(f"its layer {name} passes no gradient")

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
