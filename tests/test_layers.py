import ast
import subprocess
import sys
from graphlib import TopologicalSorter
from pathlib import Path

import grpo

# A part may import those before it.
ORDER = [
    *("core", "errors", "records", "config", "system", "check"),
    *("data", "chat", "rewards", "job", "task", "rollout", "comparison", "results"),
    *("report", "trackers", "runs", "model", "trainer", "commands", "api"),
    *("__init__", "cli", "__main__"),
]


def test_imports_run_one_way():
    root, graph = Path(grpo.__file__).parent, {}
    for file in root.rglob("*.py"):
        parts = file.relative_to(root).with_suffix("").parts
        nodes = ast.walk(ast.parse(file.read_text(encoding="utf-8")))
        modules = [node.module for node in nodes if isinstance(node, ast.ImportFrom)]
        graph[parts] = [tuple(name.split(".")[1:]) for name in modules if name.startswith("grpo.")]
        for imported in graph[parts]:
            assert ORDER.index(imported[0]) <= ORDER.index(parts[0]), f"{file} imports {imported}"
    TopologicalSorter(graph).prepare()  # raises on a cycle inside a part


def test_importing_grpo_needs_numpy_alone():
    code = (
        "import sys, numpy; before = set(sys.modules); import grpo;"
        "print(*{m.split('.')[0] for m in set(sys.modules) - before} - sys.stdlib_module_names)"
    )
    output = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout
    assert set(output.split()) - {"numpy"} == {"grpo"}
