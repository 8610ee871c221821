"""benchmarks/gpu.py: the whole command on a CPU, and how it treats checks that go wrong."""

import os
import subprocess
import sys
from pathlib import Path

FOLDER = Path(__file__).parents[1] / "benchmarks"
PLANTED = """
import os, sys, time
from pathlib import Path
import gpu
from gpu import Check, Figure, Result

def sound(device, **fields):
    assert "SPOILT" not in os.environ
    return Result(**fields)

def raising(device):
    os.environ["SPOILT"] = "1"
    raise RuntimeError("CUDA error: an illegal memory access\\nand more lines")

def crashing(device):
    os.abort()

def hanging(device):
    time.sleep(600)

def without_window(device):
    import gpu_checks
    from grpo.ops.attention import TreeAttention as Tree
    own = Tree.__call__
    Tree.__call__ = lambda self, rule, *inputs: own(self, rule._replace(window=None), *inputs)
    return gpu_checks.agreement(device, "bfloat16", "window")

def fine(name, **fields):
    return Check(name, "planted:sound", fields)

if __name__ == "__main__":
    gpu.LEAST_SECONDS = 1
    sys.exit(gpu.run([fine("machine", text="A card"), *CHECKS], "cpu", SECONDS, Path("out")))
"""


def run(folder, *arguments):
    """(the exit code, the report, its table by check)"""
    paths = os.pathsep.join([str(FOLDER), *filter(None, [os.getenv("PYTHONPATH")])])
    command, env = [sys.executable, *arguments], os.environ | {"PYTHONPATH": paths}
    result = subprocess.run(command, cwd=folder, env=env, capture_output=True, text=True)
    assert result.stdout, result.stderr
    rows = [line[2:-2].split(" | ") for line in result.stdout.splitlines() if line[:2] == "| "]
    return result.returncode, result.stdout, {name: tuple(rest) for name, *rest in rows[1:]}


def run_planted(folder, checks, seconds=400):
    script = PLANTED.replace("*CHECKS", checks).replace(", SECONDS,", f", {seconds},")
    (folder / "planted.py").write_text(script)
    return run(folder, "planted.py")


def test_every_check_passes_on_a_cpu(tmp_path):
    code, report, table = run(tmp_path, FOLDER / "gpu.py", "--device", "cpu")
    assert code == 0, report
    assert {status for status, _ in table.values()} == {"passed", "fell back"}, report
    assert report.count("x, which") == 2
    assert (tmp_path / "build/gpu/report.md").read_text().strip() == report.strip()


def test_failures_are_reported_and_do_not_stop_the_rest(tmp_path):
    checks = """
        fine("wrong", figures=[Figure("gap", 2, 1)]),
        fine("nan", figures=[Figure("gap", float("nan"), 1)]),
        Check("error", "planted:raising"),
        fine("after the error"),
        Check("crash", "planted:crashing"),
        fine("after the crash"),
        Check("hang", "planted:hanging", timeout=2),
        fine("after the hang"),
        Check("bug", "planted:without_window"),
    """
    code, _, table = run_planted(tmp_path, checks)
    assert code == 1
    assert [status for status, _ in table.values()] == ["FAILED"] * 2 + [
        *["FAILED", "passed"] * 3,
        "FAILED",
    ]
    assert table["wrong"][1] == "**gap 2 (1)**"
    assert table["error"][1].endswith("CUDA error: an illegal memory access")
    assert table["crash"][1].startswith("crashed with exit code -6 at planted.py:")
    assert table["hang"][1].startswith("hung for 2 s at planted.py:")
    assert "**gradient" in table["bug"][1]


def test_skips_and_fallbacks_are_named_and_fail_nothing(tmp_path):
    checks = """
        Check("nf4", "planted:sound", package="no_such_package"),
        fine("8B", step_seconds=2, fallbacks=["No Triton"]),
        fine("8B, TRL", step_seconds=5),
        fine("1B", step_seconds=2),
        Check("1B, TRL", "planted:raising", is_ours=False),
        Check("slow", "planted:hanging"),
        fine("late"),
    """
    code, report, table = run_planted(tmp_path, checks, seconds=8)
    assert code == 0
    assert table["nf4"] == ("skipped", "no_such_package is not installed")
    assert table["slow"][1].startswith("the time ran out")
    assert table["late"] == ("skipped", "no time was left")
    assert "- No Triton (in: 8B)" in report
    assert "- 8B: 2.50x, which misses it\n- 1B: no ratio" in report
