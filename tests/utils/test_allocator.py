import os
import platform
import subprocess
import sys

import pytest

CODE = """
from grpo.utils.process import tune_allocator
tune_allocator()
pages = lambda: int(open("/proc/self/statm").read().split()[1])
before = pages()
len([b"x" * (before * 1024) for _ in range(16)])
print(pages() > 3 * before)
"""


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="only glibc is tuned")
@pytest.mark.parametrize(("chosen", "kept"), [({}, True), ({"MALLOC_TOP_PAD_": "131072"}, False)])
def test_freed_memory_is_kept_unless_the_user_has_set_up_malloc(chosen, kept):
    command = [sys.executable, "-c", CODE]
    done = subprocess.run(command, env=os.environ | chosen, capture_output=True, text=True)
    assert done.stdout.strip() == str(kept)


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="only glibc is tuned")
def test_kept_memory_goes_back_in_every_fourth_step():
    code = CODE.replace("import tune", "import trim_heap_if_due, tune")
    code += "for step in range(1, 5): trim_heap_if_due(step); print(pages() > 3 * before)"
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert done.stdout.split() == ["True"] * 4 + ["False"]
