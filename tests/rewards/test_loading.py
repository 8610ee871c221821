import subprocess
import sys
from functools import partial

import pytest

from grpo.errors import UserError
from grpo.rewards.loading import absolute_spec, fingerprint, load_rewards


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def scaled(completions, by):
    return [by] * len(completions)


class Judge:
    def __call__(self, completions):
        return [1] * len(completions)


def test_every_reward_gets_a_name_of_its_own():
    def scaled_2(): ...

    specs = [partial(scaled, by=1), partial(scaled, by=2), scaled_2, lambda: 0, lambda: 1, Judge()]
    functions = load_rewards([*specs, "pattern:a.py:b", "pattern:c", "length:5", "json:a"])
    assert list(functions) == [
        *("scaled", "scaled_3", "scaled_2", "<lambda>", "<lambda>_2", "Judge"),
        *("pattern", "pattern_2", "length", "json"),
    ]
    assert list(functions.values())[:6] == specs


def test_a_file_is_never_taken_for_a_built_in(tmp_path):
    (tmp_path / "pattern.py").write_text("def number(): return 7")
    assert load_rewards(["number", "pattern.py:number"])["number_2"]() == 7
    assert absolute_spec("pattern.py:number") == f"{tmp_path / 'pattern.py'}:number"
    assert absolute_spec("model:.") == f"model:{tmp_path}"
    for spec in ("number", "json", "pattern:a.py:b", "model:org/name"):
        assert absolute_spec(spec) == spec


@pytest.mark.parametrize(
    ("source", "specs", "words"),
    [
        ("def a(): ...", ["r.py:b"], "has no b. It defines: a"),
        ("a = 3", ["r.py:a"], "is 3. Name a function"),
        ("", ["no_such.module:a"], "no module no_such.module"),
        ("import no_such", ["r:a"], "raised ModuleNotFoundError"),
        ("def a(): ...", ["r.py:a", "r:a"], "given twice"),
        ("def a(:", ["r.py:a"], "raised SyntaxError"),
        ("def a(): ...", ["r.py:a", "./r.py:a"], "given twice"),
        ("", ["absent.py:a"], "does not exist"),
        ("", ["r.py"], "FILE.py:NAME"),
        ("", ["org/name"], "model:NAME"),
        ("", [5], "neither a function nor a name"),
        ("", ["pattern"], "as pattern:REGEX"),
        ("", ["pattern:"], "as pattern:REGEX"),
        ("", ["pattern:("], "no regular expression"),
        ("", ["number:solution"], "as number"),
        ("", ["length:0"], "above 0"),
        ("", ["length:1.5"], "above 0"),
        ("", ["json:a,,b"], "empty key"),
    ],
)
def test_a_reward_that_cannot_be_loaded(tmp_path, source, specs, words):
    (tmp_path / "r.py").write_text(source)
    with pytest.raises(UserError, match=words):
        load_rewards(specs)


def test_a_fingerprint_follows_the_functions_own_source(tmp_path):
    def marks(source):
        (tmp_path / "r.py").write_text(source)
        return fingerprint(load_rewards(["r.py:a", "number"]))

    first = marks("def a(): return 1\n")
    assert list(first) == ["a"]
    assert marks("def other(): ...\ndef a(): return 1\n") == first
    assert marks("def a(): return 20\n") != first


def test_fingerprints_of_other_callables():
    specs = [partial(scaled, by=by) for by in (1, 2, object(), object())]
    one, two, three, four, *rest = fingerprint(load_rewards([*specs, Judge(), len])).values()
    assert one != two
    assert three == four
    assert len(rest) == 1  # len has no source


def test_loading_and_checking_need_no_heavy_library():
    code = """
import sys
from grpo.records import Row
from grpo.rewards.calling import Rewards
from grpo.rewards.loading import load_rewards
specs = ["number", "math", "exact", "json", "think", "pattern:a", "length:1", lambda: 0]
Rewards(load_rewards(specs), [Row("p", {"answer": "1"}, "line")])
assert not {"torch", "transformers", "sympy"} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", code], check=True)
