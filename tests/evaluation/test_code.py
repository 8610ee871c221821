"""Which edits make a reward another one."""

import json
import sys
from argparse import Namespace
from fractions import Fraction
from functools import partial
from itertools import count
from pathlib import Path

import pytest
import torch

from grpo.evaluation.code import code_hashes
from grpo.utils.imports import load_target

FILE = """
import functools, os, re, tempfile
import HELPERS
from HELPERS import LIMIT
WEIGHTS = {"digit": 1.0}
PATTERN = re.compile("[0-9]")
WORK, CACHE, UNUSED = tempfile.gettempdir() + "/.", {}, 1

@functools.cache
def digits(text, least=0):
    return len(PATTERN.findall(text))

class Scale:
    power = 1
    def __init__(self, by):
        self.by, self.calls = by, 0
    def __call__(self, x):
        self.calls += 1
        return self.by * x ** self.power

scale = Scale(3)

def reward(completions):
    import LATE
    assert WORK
    for text in completions:  # a comment
        CACHE[text] = min(LIMIT, scale(WEIGHTS["digit"] * digits(HELPERS.clean(text))))
    return [CACHE[text] + LATE.BONUS for text in completions]
#HELPERS
LIMIT = 9
def clean(text):
    return text.strip()
def other():
    return "unused"
#LATE
BONUS = 0.25
"""
NUMBERS = count()


@pytest.fixture
def load(tmp_path, monkeypatch):
    """Each in a new folder, with modules of the same names."""

    def loaded(text):
        (folder := tmp_path / str(next(NUMBERS))).mkdir()
        text, _, late = text.partition("#LATE")
        own, _, helpers = text.partition("#HELPERS")
        for name, source in {"own_code": own, "HELPERS": helpers, "LATE": late}.items():
            (folder / f"{name}.py").write_text(source)
            sys.modules.pop(name, None)
        monkeypatch.syspath_prepend(folder)
        return load_target(f"{folder}/own_code.py:reward")

    return loaded


@pytest.mark.parametrize(
    ("old", "new", "names"),
    [
        ("min(LIMIT", "max(LIMIT", {""}),
        ('"digit": 1.0', '"digit": 2.0', {"WEIGHTS"}),
        ("[0-9]", "[1-9]", {"PATTERN"}),
        ("len(PATTERN", "bool(PATTERN", {"digits"}),
        ("Scale(3)", "Scale(4)", {"by"}),
        ("LIMIT = 9", "LIMIT = 8", {"LIMIT"}),
        ("text.strip()", "text.lower()", {"clean"}),
        ("BONUS = 0.25", "BONUS = 0.5", {"LATE"}),
        ("power = 1", "power = 2", {"power", "scale"}),
        ("# a comment", "# another", set()),
        ("{}, 1", "{}, 2", set()),
        ('"/."', '"/./."', set()),
        ('"unused"', '"still unused"', set()),
        ("def reward", "import json\nX = json.loads('2')\ndef new(): X\ndef reward", set()),
    ],
)
def test_an_edit_shows_under_the_name_of_what_changed_if_the_reward_uses_it(load, old, new, names):
    assert old in FILE
    before, after = code_hashes(load(FILE)), code_hashes(load(FILE.replace(old, new)))
    assert "WEIGHTS" in before
    assert {name for name in before | after if before.get(name) != after.get(name)} == names


def test_a_cache_and_a_counter_do_not_count(load):
    before = code_hashes(reward := load(FILE))
    assert reward(["12"]) == [6.25]
    assert code_hashes(reward) == before


def test_the_settings_of_a_closure_a_partial_and_a_lambda_count():
    def make(weights):
        return lambda completions: [weights["a"]] * len(completions)

    assert code_hashes(make({"a": 1})) == code_hashes(make({"a": 1})) != code_hashes(make({"a": 2}))
    assert code_hashes(partial(make, [1])) != code_hashes(partial(make, [2]))
    assert code_hashes(lambda x: 1) == code_hashes(lambda x: 1) != code_hashes(lambda x: 2)


@pytest.mark.parametrize("kind", [int, Fraction, torch.tensor, lambda n: Namespace(limit=n)])
def test_a_default_counts_unless_it_is_a_cache(kind):
    def make(value):
        def reward(completions, limit=value, seen=[]):  # noqa: B006
            seen.append(completions)

        return reward

    (used := make(kind(1)))(["a"])
    assert code_hashes(used) == code_hashes(make(kind(1))) != code_hashes(make(kind(2)))


def test_the_hashes_stay_those_that_were_stored():
    """Or a later release would refuse to compare its evaluations with earlier ones."""
    saved = json.loads((Path(__file__).parent / "saved_format1/evaluation.json").read_text())
    reward = load_target(f"{Path(__file__).parents[1]}/stored/inputs/rewards.py:digits")
    assert code_hashes(reward) == {"": saved["scoring"]["rewards"]["digits"][""]}
