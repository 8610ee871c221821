"""A reward's file behaves as under a plain import."""

import importlib
import os
import pickle
import sys
from pathlib import Path

import pytest

from grpo.check.command import main as check
from grpo.rewards.loading import absolute_spec, load_rewards

IN_A_POOL = """
from __future__ import annotations
import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass

@dataclass
class Verdict:
    value: int

def judge():
    import own_value
    return Verdict(own_value.VALUE)

def reward():
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        verdict = pool.submit(judge).result()
    assert verdict == judge()
    return verdict.value
"""


@pytest.fixture(autouse=True)
def fresh_imports(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [path for path in sys.path if path])
    before = set(sys.modules)
    yield
    for name in set(sys.modules) - before:
        if str(tmp_path) in repr(vars(sys.modules[name]).get("__spec__")):
            del sys.modules[name]


def write(files):
    for name, source in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(source)


def load(*specs):
    return list(load_rewards(specs).values())


@pytest.mark.parametrize("marked", [["lab", "lab/sub"], ["lab"], []])
@pytest.mark.parametrize("spec", ["lab/sub/marks.py:f", "lab.sub.marks:f"])
def test_a_file_in_a_package_is_that_packages_module(marked, spec):
    source = "from ..one import ONE\nfrom . import two\nimport lab.one\n"
    source += "def f(): return ONE + two.TWO + lab.one.ONE"
    write({"lab/one.py": "ONE = 1", "lab/sub/two.py": "TWO = 2", "lab/sub/marks.py": source})
    write({f"{folder}/__init__.py": "" for folder in marked})
    (f,) = load(spec)
    assert f() == 4
    assert f is importlib.import_module("lab.sub.marks").f


def test_a_module_is_stored_as_its_file_and_found_from_any_folder(tmp_path):
    write({"lab/__init__.py": "from .marks import Judge", "elsewhere/x": ""})
    write({"lab/marks.py": "class Judge:\n    f = staticmethod(lambda: 1)"})
    specs = absolute_spec("lab:Judge.f"), absolute_spec("lab.marks:Judge.f")
    os.chdir("elsewhere")
    one, two = load(*specs)
    assert one is two
    assert load("os.path:basename") == [os.path.basename]


def test_a_module_runs_once_however_it_is_reached(capsys):
    write({"counted.py": "print('ran')\ndef f(): ...\ndef g(): ..."})
    write({"its_user.py": "from counted import f as h"})
    h, f, g = load("its_user.py:h", "counted.py:f", "counted:g")
    assert [h, g] == [f, importlib.import_module("counted").g] == load("counted:f", "counted.py:g")
    assert (f.__module__, capsys.readouterr().out) == ("counted", "ran\n")


def test_a_module_that_the_caller_has_imported_keeps_its_state(tmp_path):
    write({"space/kept.py": "LEVEL = 0\ndef f(): return LEVEL"})
    sys.path.insert(0, str(tmp_path))
    importlib.import_module("space.kept").LEVEL = 5
    assert load("space/kept.py:f")[0]() == 5


def test_an_edited_file_runs_again_even_within_the_second():
    for value in (1, 2):
        write({"edited.py": f"def f(): return {value}"})
        assert load("edited.py:f")[0]() == value


def test_files_of_one_name_keep_their_own_neighbours_in_spawned_processes():
    for folder, value in (("a", 1), ("b v1.2", 2)):
        write({f"{folder}/pooled.py": IN_A_POOL, f"{folder}/own_value.py": f"VALUE = {value}"})
    assert [f() for f in load("a/pooled.py:reward", "b v1.2/pooled.py:reward")] == [1, 2]


def test_packages_of_one_name_stay_apart():
    source = "import twin.value\nfrom .value import V\ndef f(): return V, twin.value.V"
    for folder in "ab":
        write({f"{folder}/twin/__init__.py": "", f"{folder}/twin/marks.py": source})
        write({f"{folder}/twin/value.py": f"V = {folder!r}"})
    assert [f() for f in load("a/twin/marks.py:f", "b/twin/marks.py:f")] == [("a", "a"), ("b", "b")]


@pytest.mark.parametrize("name", ["math", "time", "numpy", "my-marks", "marks.v2", "höhe 2"])
def test_a_file_may_have_any_name(name):
    write({f"{name}.py": "import math, numpy\ndef f(): return math.pi == numpy.pi"})
    (f,) = load(f"{name}.py:f")
    assert f()
    assert pickle.loads(pickle.dumps(f)) is f


def test_a_neighbour_hides_a_library_from_the_users_code_alone():
    write({"hypothesis.py": "V = 7", "near.py": "from hypothesis import V"})
    write({"far.py": "import near\ndef f(): return near.V"})
    assert load("far.py:f")[0]() == 7
    assert hasattr(importlib.import_module("hypothesis"), "given")


def test_a_scripts_neighbour_is_found_inside_a_package_too():
    write({"lab/__init__.py": "", "lab/beside.py": "def f(): return 1"})
    write({"lab/marks.py": "from beside import f"})
    assert load("lab/marks.py:f")[0]() == 1


@pytest.mark.parametrize("target", ["lab/losses.py:loss", "lab.losses:loss"])
def test_check_imports_in_the_same_way(target, capsys):
    write({"lab/__init__.py": "", "lab/base.py": "from grpo import Objective"})
    write({"lab/losses.py": "from .base import Objective\nloss = Objective.preset('dapo').loss"})
    assert check([target, "--library", "numpy"]) == 0
    assert "DAPO" in capsys.readouterr().out
