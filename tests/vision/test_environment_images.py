"""Images from a game's reset and step, and from a tool, in whole runs."""

import pytest

import grpo
from grpo.records import images_of
from grpo.rollout.host import Host
from grpo.rollout.tools import _call_tool
from tiny_vision import noise


class Frames:
    def reset(self, seed):
        return ["Look:", noise(0)], {}

    def step(self, action):
        return noise(1), len(action), False, False, {}


@pytest.mark.parametrize("isolation", ["process", "thread"])
def test_a_game_shows_its_frames(folder_of, tmp_path, isolation):
    seen = []

    def frames(prompts, completions):
        seen.extend(
            (len(images_of(p)), len(images_of(c)))
            for p, c in zip(prompts, completions, strict=True)
        )
        return [0] * len(prompts)

    rows = {"data": [{"prompt": "?"}], "eval_data": [{"prompt": "!"}], "prompts_per_step": 1}
    small = {"steps": 1, "group_size": 2, "max_turns": 2, "max_new_tokens": 3}
    grpo.train(
        model=folder_of(),
        environment=Frames,
        reward=frames,
        out=tmp_path / "run",
        precision="float32",
        tool_isolation=isolation,
        **rows | small,
    )
    assert set(seen) == {(1, 1)}


def test_a_tool_gives_its_image_as_a_part():
    content, items = _call_tool(Host(), lambda: ["Look:", noise(0)], {}, None, "")
    assert ([part["type"] for part in content], items) == (["text", "image"], None)
