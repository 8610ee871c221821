import subprocess
import sys
from pathlib import Path


def test_a_step_keeps_to_its_device_and_needs_no_float64_there():
    script = Path(__file__).parents[1] / "standin.py"
    result = subprocess.run([sys.executable, script], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
