import gc
import os
import signal

import pytest
from hypothesis import settings

os.environ.setdefault("OMP_NUM_THREADS", "1")  # tiny models gain nothing, and workers share cores
os.environ.setdefault("HF_HUB_OFFLINE", "1")  # a mistyped folder must not become a download
os.fsync = lambda descriptor: None  # no test cuts the power, and a run waits for it many times
# A shell's background job begins with Ctrl-C ignored, and its children would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)
gc.set_threshold(20_000)  # as the command does
settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=60)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--device", default="cpu", help="for the tests of the fast and the plain path")
    parser.addoption("--vllm-url", help="a real server, for tests/inference/vllm/test_contract.py")


def pytest_configure(config):
    if (device := config.getoption("--device")) != "cpu":
        import tiny

        tiny.DEVICE = device


@pytest.fixture
def workplace(tmp_path, monkeypatch, request):
    """A module that needs no clear verdict may set ROW_COUNT, for quicker runs."""
    from commands import lay_out

    monkeypatch.chdir(tmp_path)
    lay_out(getattr(request.module, "ROW_COUNT", 300))


@pytest.fixture
def scores_stand(monkeypatch):
    """For a test that acts out a changing model by a clock: the start is not judged again."""
    monkeypatch.setattr("grpo.run.evaluator.Evaluator.runs_users_code", False)


def pytest_collection_finish():
    gc.freeze()  # or every full collection walks all of torch, transformers and JAX
