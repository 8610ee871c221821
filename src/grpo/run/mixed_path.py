"""The path for a vision-language model whose rows have no images, though its episodes may.

Where only the plain path knows how it reads them, turns without any stay on the faster path.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from grpo.data.images import checked
from grpo.errors import UserError
from grpo.inference.engine import Decoding, Runner
from grpo.inference.sampling import Generation
from grpo.models.memory import BatchSize
from grpo.models.policy import PolicyModel
from grpo.records import Episode, has_images
from grpo.run.self_test import Implementation, choose_path
from grpo.trainer.logprobs import Logprobs, TokenScores


def choose_for_episodes(
    policy: PolicyModel, longest: int
) -> tuple[Implementation, str | None, str]:
    """As `choose_path`, and then the reason if the model cannot be shown images."""
    from PIL import Image

    processor, no_images, seeing = policy.tower.processor, "", None
    try:
        made_up = checked([(Image.radial_gradient("L").resize((64, 64)), "The self-test's image")])
        context = processor.encode_prompt(f"?{processor.mark}?", False, made_up, "The self-test")
        seeing, _ = choose_path(policy, longest, [context])
    except UserError as error:
        no_images = str(error)
    if seeing and seeing.name == "fast":
        return seeing, None, ""
    text, obstacle = choose_path(replace(policy, tower=None), longest)
    if seeing is None or text.name == "plain":
        return seeing or text, obstacle, no_images
    mixed = Implementation(
        text.name,
        lambda policy: _MixedRunner(text.runner(policy), seeing.runner(policy)),
        lambda policy: _MixedLogprobs(text.logprobs(policy), seeing.logprobs(policy)),
    )
    return mixed, None, ""


@dataclass(frozen=True)
class _MixedRunner:
    text: Runner
    seeing: Runner

    def begin(self) -> "_MixedDecoding":
        return _MixedDecoding(self.text.begin(), self.seeing.begin())

    def peak_bytes(self, size: BatchSize) -> int:
        return self.text.peak_bytes(size)


@dataclass
class _MixedDecoding:
    text: Decoding
    seeing: Decoding
    with_images: int = 0  # of the generations that have not finished

    def add(self, generation: Generation) -> None:
        sees = has_images(generation.request.context_ids)
        (self.seeing if sees else self.text).add(generation)
        self.with_images += sees

    def step(self) -> list[Generation]:
        if not self.with_images:
            return self.text.step()
        self.with_images -= len(finished := self.seeing.step())
        return finished


class _MixedLogprobs:
    def __init__(self, text: Logprobs, seeing: Logprobs) -> None:
        self._text, self._seeing = text, seeing
        self.token_budget, self.pass_bytes = text.token_budget, text.pass_bytes

    def split(self, episodes: Sequence[Episode]) -> list[list[int]]:
        return self._of(episodes).split(episodes)

    def __call__(self, episodes: Sequence[Episode], with_entropy: bool = False) -> TokenScores:
        return self._of(episodes)(episodes, with_entropy)

    def _of(self, episodes: Sequence[Episode]) -> Logprobs:
        sees = any(has_images(turn.context_ids) for each in episodes for turn in each.turns)
        return self._seeing if sees else self._text
