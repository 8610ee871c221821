import pytest

import grpo
from scripted import digit, last_digit, train

pytestmark = pytest.mark.outside
gymnasium = pytest.importorskip("gymnasium")


class FromText(gymnasium.ActionWrapper):
    def __init__(self, env):
        super().__init__(env)
        self.action_space = gymnasium.spaces.Text(1)

    def action(self, action):
        return int(action) % self.env.action_space.n


def test_a_wrapped_game_is_seeded_and_ends_at_its_time_limit(speak):
    speak(digit)
    found = train(
        environment=lambda: FromText(gymnasium.make("CartPole-v1", max_episode_steps=3)),
        reward=last_digit,
    )
    assert {(s["reward/environment"], s["turns"], s["ending"]) for s in found} == {
        (3, 3, "finished")
    }
    starts = [s["opening"][0]["content"].split("\n")[-1] for s in found]
    assert starts == [starts[0]] * 3 + [starts[3]] * 3
    assert starts[0] != starts[3]


def test_actions_that_are_not_text_are_refused():
    with pytest.raises(grpo.UserError, match="actions of CartPoleEnv are Discrete"):
        train(environment=lambda: gymnasium.make("CartPole-v1"))
