"""Record the code that scores the held-out rows, so that `grpo compare` can hold others to it."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

from grpo.config.settings import flag
from grpo.evaluation.code import code_hashes, used_hashes
from grpo.rewards.loading import MODEL, BuiltIn, RewardFunction, fingerprint
from grpo.rollout.harness import Harness
from grpo.storage.schema import Scoring, UsedCode

# Beside the hashes of users' code. No Python name is like these.
BUILT_IN = "<built-in>"  # its spec, or the hash of a reward model
OWN_SOURCE = "<source>"  # as in a checkpoint, which is all that earlier runs have


def used_code(given: Mapping[str, Collection[Any]]) -> UsedCode:
    """As in a `Fingerprint`, from the objects of each setting."""
    return {
        key: used_hashes(one for one in each if not isinstance(one, BuiltIn))
        for key, each in given.items()
        if each
    }


def own_sources(code: Mapping[str, str]) -> dict[str, dict[str, str]]:
    """A checkpoint's hashes, as a `Scoring` has them."""
    return {name: {OWN_SOURCE: mark} if mark else {} for name, mark in code.items()}


def scoring_of(
    functions: Mapping[str, RewardFunction],
    specs: Sequence[Any],
    harness: Harness | None,
    players: Mapping[str, list[Any]],
) -> Scoring:
    """`players` has the tools, the environment and the agent, by their settings."""
    rewards, own = {}, fingerprint(functions)
    for (name, function), spec in zip(functions.items(), specs, strict=True):
        if not isinstance(function, BuiltIn):
            rewards[name] = code_hashes(function) | ({OWN_SOURCE: own[name]} if name in own else {})
        elif function.fingerprint.startswith(MODEL):
            rewards[name] = {BUILT_IN: function.fingerprint}
        else:
            rewards[name] = {BUILT_IN: spec} if isinstance(spec, str) else {}
    played = own_sources(harness.code if harness else {})
    played |= {flag(key): code_hashes(each) for key, each in players.items() if each}
    return Scoring(rewards=rewards, harness=played)
