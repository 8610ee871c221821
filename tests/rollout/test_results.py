"""What the model and the rewards get of a tool's result."""

import dataclasses
import io
import sqlite3

import numpy as np
import pandas as pd
import pytest
import sympy
import torch
from PIL import Image

import grpo
from grpo.rollout.tool_results import NotText, result_text
from scripted import TOKENIZER, call, digit, in_turn, last_digit, results, train

PICTURE = Image.new("RGB", (4, 4))


def yields():
    yield "a"


@dataclasses.dataclass
class Observation:
    seen: object


@pytest.mark.parametrize(
    ("value", "text"),
    [
        ([(5,)], "[(5,)]"),
        ({"a": {1}, "b": None}, "{'a': {1}, 'b': None}"),
        ([{"type": "text", "text": "a"}, {"type": "text", "text": "b"}], "ab"),
        ([{"type": "text", "name": "a.txt"}], "[{'type': 'text', 'name': 'a.txt'}]"),
        ([{"type": "image", "name": "a.png"}], "[{'type': 'image', 'name': 'a.png'}]"),
        ({"type": "video", "title": "a", "url": 1}, "{'type': 'video', 'title': 'a', 'url': 1}"),
        (Observation("<f at 0x7f>"), "Observation(seen='<f at 0x7f>')"),
        ("caf\xe9\n".encode(), "caf\xe9\n"),
        ({"out": b"7", "board": np.eye(2, dtype=int)}, "{'out': '7', 'board': [[1, 0], [0, 1]]}"),
        (torch.tensor([0.5]), "[0.5]"),
        (np.float32(0.1), "0.1"),
        (sympy.sqrt(2) / 2, "sqrt(2)/2"),
    ],
)
def test_a_result_is_shown_by_what_it_holds(value, text):
    assert result_text(value) == text


def test_a_table_is_shown_with_all_its_rows():
    assert "row150" in result_text(pd.DataFrame({"a": [f"row{n}" for n in range(300)]}))


@pytest.mark.parametrize(
    ("value", "words"),
    [
        (PICTURE, "an image"),
        ({"frames": [PICTURE]}, "an image"),
        (Observation(PICTURE), "an image"),
        ([{"type": "image", "image": "a.png"}], "part of the type 'image'"),
        ({"type": "audio", "data": "UklGRg=="}, "part of the type 'audio'"),
        (b"\x89PNG\r\n", "bytes"),
        (np.zeros((4, 4, 3)), r"ndarray.*\(4, 4, 3\)"),
        (torch.zeros(16000), "Tensor"),
        (object(), "type object"),
        (yields(), "generator"),
        (io.BytesIO(), "BytesIO"),
        (sqlite3.connect(":memory:").cursor(), "Cursor"),
    ],
)
def test_a_result_whose_repr_says_nothing_is_named(value, words):
    with pytest.raises(NotText, match=words):
        result_text(value)


def returning(value):
    def look(key: str):
        """Look.

        Args:
            key: The key.
        """
        return value

    return look


def test_an_image_that_cannot_be_shown_is_refused_before_the_model_reads_it(speak):
    contexts = speak(in_turn(call("look", key="a"), digit))
    with pytest.raises(grpo.UserError, match="Use a vision-language"):
        train(tools=returning(PICTURE), reward=last_digit)
    with pytest.raises(grpo.UserError, match=r"tool look returned an image \(PIL"):
        train(tools=returning({"frame": PICTURE}), reward=last_digit, out="other")
    assert not any("PIL" in TOKENIZER.decode(ids) for ids in contexts)


@pytest.mark.parametrize("observation", [PICTURE, ["Look:", PICTURE], b"\xff", np.zeros(3)])
def test_an_environment_that_opens_with_what_is_not_text_is_refused(observation):
    class Game:
        def reset(self):
            return observation

    with pytest.raises(grpo.UserError, match=r"must return text.*(bytes|ndarray)|a vision-lang"):
        train(environment=Game, reward=last_digit)


@pytest.mark.parametrize("value", [abs, reversed([1]), (n for n in "ab")])
def test_code_that_a_calculator_returns_is_the_models_error(value, speak):
    speak(in_turn(call("look", key="abs"), digit))
    assert "not a value" in results(train(tools=returning(value), reward=last_digit)[0])[0]


def test_a_reward_gets_a_tools_list_and_the_ids_of_its_result(speak):
    speak(in_turn(call("look", key="a"), "5"))
    seen = []

    def reward(completions, completion_ids):
        seen.extend(zip(completions, map(TOKENIZER.decode, completion_ids), strict=True))
        return [0] * len(completions)

    (sample, *_) = train(tools=returning([(5,)]), reward=reward)
    messages, text = seen[-1]
    assert messages[1] == {"role": "tool", "name": "look", "content": [(5,)]}
    assert text == f"{call('look', key='a')}<|end|>\n<|user|>t:[(5,)]<|end|>\n<|assistant|>5<|end|>"
    assert results(sample) == ["[(5,)]"]
