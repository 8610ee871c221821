"""A reward's file behaves as under a plain import."""

import importlib
import os
import pickle
import sys
from pathlib import Path

import pytest

from grpo.check.command import main as check
from grpo.errors import UserError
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


@pytest.mark.parametrize("file", ["edited.py", "numpy.py"])
def test_an_edited_file_runs_again_even_within_the_second(file):
    for value in (1, 2):
        write({file: f"def f(): return {value}"})
        assert load(f"{file}:f")[0]() == value


def test_files_of_one_name_stay_apart_in_spawned_processes():
    for folder, value in (("a", 1), ("b v1.2", 2)):
        source = IN_A_POOL.replace("own_value", f"value_{value}")
        write({f"{folder}/pooled.py": source, f"{folder}/value_{value}.py": f"VALUE = {value}"})
    specs = "a/pooled.py:reward", "b v1.2/pooled.py:reward"
    assert [f() for f in load(*specs)] == [1, 2]
    assert load(*specs) == load(*specs)


@pytest.mark.parametrize("marker", ["__init__.py", "no_package"])
def test_packages_of_one_name_stay_apart(marker):
    source = "from .value import V\ndef f(): return V"
    for folder in "ab":
        write({f"{folder}/twin/{marker}": "", f"{folder}/twin/marks.py": source})
        write({f"{folder}/twin/value.py": f"V = {folder!r}"})
    assert [f() for f in load("a/twin/marks.py:f", "b/twin/marks.py:f")] == ["a", "b"]


def test_a_package_that_would_import_its_namesake_is_refused():
    for folder in "ab":
        write({f"{folder}/twin/__init__.py": "", f"{folder}/twin/value.py": ""})
        write({f"{folder}/twin/marks.py": "import twin.value\ndef f(): ..."})
    with pytest.raises(UserError, match=r"imports twin, which would give .*a/twin and not"):
        load("a/twin/marks.py:f", "b/twin/marks.py:f")


@pytest.mark.parametrize(
    "line",
    ["import os, shared as s", "from shared import V", "def g(): import shared", "import via"],
)
def test_a_neighbour_whose_name_is_taken_is_refused_and_the_named_fix_works(line):
    write({"a/shared.py": "V = 1", "a/marks.py": "import shared\ndef f(): return shared.V"})
    write({"b/shared.py": "V = 2", "b/via.py": "import shared", "b/marks.py": line})
    with pytest.raises(UserError, match=r"a/shared\.py and not .*b/shared\.py.*from \. import"):
        load("a/marks.py:f", "b/marks.py:f")
    write({"b/via.py": "", "b/marks.py": "from . import shared\ndef f(): return shared.V"})
    assert [f() for f in load("a/marks.py:f", "b/marks.py:f")] == [1, 2]


def test_namesakes_that_the_file_does_not_import_do_no_harm():
    for folder in "ab":
        write({f"{folder}/marks.py": f"def f(): return {folder!r}", f"{folder}/shared.py": ""})
        write({f"{folder}/script.py": "import marks, shared"})
    assert [f() for f in load("a/marks.py:f", "b/marks.py:f")] == ["a", "b"]


@pytest.mark.parametrize("name", ["math", "time", "numpy", "my-marks", "marks.v2", "höhe 2"])
def test_a_file_may_have_any_name(name):
    write({f"{name}.py": "import math, numpy\ndef f(): return math.pi == numpy.pi"})
    (f,) = load(f"{name}.py:f")
    assert f()
    assert pickle.loads(pickle.dumps(f)) is f


def test_a_neighbour_never_replaces_a_library():
    write({"hypothesis.py": "def f(): return 7", "near.py": "from hypothesis import f"})
    write({"far.py": "from near import f"})
    assert load("hypothesis.py:f")[0]() == 7
    with pytest.raises(UserError, match=r"near\.py imports hypothesis.*Rename yours"):
        load("far.py:f")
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
