import subprocess
import sys

import pytest

from check import planted
from grpo.check.command import main

NUMPY_LOSS = "import numpy as xp\n" + planted.GRPO
FIVE = "logp, old_logp, ref_logp, advantages, mask"


@pytest.fixture
def check(tmp_path, capsys):
    def run(source, name="loss", *flags):
        (tmp_path / "mine.py").write_text(source)
        return main([f"{tmp_path / 'mine.py'}:{name}", *flags]), *capsys.readouterr()

    return run


def test_a_known_loss_exits_0_with_only_the_result_on_standard_output(check):
    status, out, err = check("print('loading')\n" + NUMPY_LOSS, "loss", "--library", "numpy")
    assert (status, err) == (0, "loading\n")
    assert out.startswith("This is GRPO's loss with clip 0.2, minimised")


def test_a_fault_exits_1(check):
    status, out, err = check(NUMPY_LOSS.replace("minimum", "maximum"))
    assert (status, err) == (1, "")
    assert out.startswith("Fault: the clip is on the wrong side")


def test_a_method_is_named_with_a_dot(check):
    source = "from grpo.core.objective import Objective\nmine = Objective.preset('dapo')"
    assert "DAPO's loss with clip 0.2/0.28, minimised" in check(source, "mine.loss")[1]


@pytest.mark.parametrize(
    ("source", "words"),
    [
        ("def other(): pass", "has no loss. It defines: other"),
        ("import no_such_module", "ModuleNotFoundError"),
        ("def loss(:", "SyntaxError"),
        ("raise SystemExit(0)", "SystemExit"),
        ("loss = 3", "Name a function"),
        ("def loss(logp, mask): pass", "too many positional"),
        (f"def loss({FIVE}, beta): pass", "'beta'"),
        (f"def loss({FIVE}): pass", "returns NoneType"),
        (f"def loss({FIVE}): return logp", "an array of shape"),
        (f"def loss({FIVE}): raise SystemExit(0)", "SystemExit"),
        (f"def loss({FIVE}): raise ValueError('\\x1b[2J')", "ValueError: \\x1b[2J"),
    ],
)
def test_bad_usage_exits_2_with_its_cause(check, source, words):
    status, out, err = check(source)
    assert (status, out) == (2, "")
    assert words in err


@pytest.mark.parametrize(
    "argv", [[], ["mine.py"], ["mine.txt:f"], ["absent.py:f"], ["a.py:f", "--library", "mlx"]]
)
def test_bad_arguments_exit_2(argv, capsys):
    assert main(argv) == 2
    assert capsys.readouterr().err


@pytest.mark.parametrize("argv", [["a.py:f", "\x1b[2J"], ["a.py:f", "--\x1b[2J"], ["\x1b[2J.py:f"]])
def test_an_argument_cannot_command_the_terminal(argv, capsys):
    assert main(argv) == 2
    assert "\\x1b[2J" in capsys.readouterr().err


def test_it_runs_on_numpy_alone(tmp_path):
    (tmp_path / "mine.py").write_text(NUMPY_LOSS)
    code = (
        "import sys; sys.modules.update(dict.fromkeys('torch jax click rich pydantic'.split()));"
        "from grpo.check.command import main;"
        "print(main(['mine.py:loss']), main(['mine.py:loss', '--library', 'jax']))"
    )
    run = subprocess.run([sys.executable, "-c", code], cwd=tmp_path, capture_output=True, text=True)
    assert run.stdout.endswith("0 2\n")
    assert "jax is not installed" in run.stderr
