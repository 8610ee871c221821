import ast
import json
import re
import subprocess
import sys
import threading
from collections import Counter
from graphlib import TopologicalSorter
from pathlib import Path

import pytest

import grpo
from commands import USUAL
from grpo.utils import aio

ROW_COUNT = 40
ROOT = Path(grpo.__file__).parent
# A part may import those before it.
ORDER = [
    *("core", "errors", "records", "config", "utils", "check", "data", "rewards", "models", "ops"),
    *("chat", "inference", "rollout", "trainer", "storage", "report", "evaluation", "run"),
    *("commands", "__init__", "__main__"),
]


def name_of(file):
    return ".".join(("grpo", *file.relative_to(ROOT).with_suffix("").parts))


SOURCES = {name_of(file): file.read_text(encoding="utf-8") for file in ROOT.rglob("*.py")}


def imported_by(module, source):
    """The files of grpo that the source imports, in any form and at any depth."""
    names = []
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            names += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            package = module.split(".")[: -node.level]  # empty if the import is absolute
            base = ".".join([*package, *filter(None, [node.module])])
            names += [file_of(f"{base}.{alias.name}") or base for alias in node.names]
    return set(filter(None, map(file_of, names)))


def file_of(name):
    return next((file for file in (name, f"{name}.__init__") if file in SOURCES), None)


def level(module):
    return ORDER.index(module.split(".")[1])


@pytest.mark.parametrize(
    ("source", "found"),
    [
        ("from grpo.trainer.learner import train", "grpo.trainer.learner"),
        ("from grpo.trainer import learner", "grpo.trainer.learner"),
        ("from grpo import trainer", "grpo.trainer.__init__"),
        ("from grpo import errors", "grpo.errors"),
        ("from grpo import Objective", "grpo.__init__"),
        ("import os, grpo.trainer.learner as loop", "grpo.trainer.learner"),
        ("import grpo", "grpo.__init__"),
        ("def late():\n    from ..trainer import learner", "grpo.trainer.learner"),
        ("from . import loss", "grpo.core.loss"),
    ],
)
def test_every_form_of_import_is_seen(source, found):
    assert imported_by("grpo.core.objective", source) == {found}


def test_imports_run_one_way():
    graph = {module: imported_by(module, source) for module, source in SOURCES.items()}
    upward = [(a, b) for a, imported in graph.items() for b in imported if level(b) > level(a)]
    assert upward == []
    TopologicalSorter(graph).prepare()  # raises on a cycle inside a part


def test_each_class_name_means_one_type():
    nodes = [node for source in SOURCES.values() for node in ast.parse(source).body]
    names = Counter(node.name for node in nodes if isinstance(node, ast.ClassDef))
    assert [name for name, count in names.items() if count > 1] == []


def test_importing_grpo_needs_numpy_alone():
    code = (
        "import sys, numpy; before = set(sys.modules); import grpo;"
        "print(*{m.split('.')[0] for m in set(sys.modules) - before} - sys.stdlib_module_names)"
    )
    output = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout
    assert set(output.split()) - {"numpy"} == {"grpo"}


def test_only_the_cpu_backends_know_of_amx():
    knowing = {module for module, source in SOURCES.items() if "amx" in source.lower()}
    assert {m for m in knowing if not m.startswith("grpo.ops.cpu.")} <= {"grpo.ops.__init__"}


def test_a_plain_step_with_its_logging_runs_code_in_at_most_30_files(workplace):
    files = set()

    def note(frame, event, _):
        if event == "call" and frame.f_code.co_filename.startswith(str(ROOT)):
            files.add(Path(frame.f_code.co_filename).relative_to(ROOT).as_posix())

    def watch(profile):
        async def on_the_event_loop():  # which has a thread of its own
            sys.setprofile(profile)

        aio.run(on_the_event_loop())
        threading.setprofile(profile)
        sys.setprofile(profile)

    def watch_steps_3_and_4(metrics):
        watch(note if 2 <= metrics["step"] < 4 else None)

    try:
        grpo.train(**USUAL | {"steps": 5, "max_new_tokens": 12}, callbacks=[watch_steps_3_and_4])
    finally:
        watch(None)
    assert json.loads(Path("run/run.json").read_text())["path"] == "fast"
    assert {"inference/engine.py", "trainer/learner.py", "run/logger.py"} <= files
    assert len(files) <= 30, sorted(files)
    page = (ROOT.parents[1] / "docs/design.md").read_text().partition("| Phase |")[2]
    assert set(re.findall(r"`([\w/]+\.py)`", page.partition("\n\n")[0])) == set(files)
