from functools import partial

import pytest

import scripted


@pytest.fixture(autouse=True)
def _with_a_chat_model(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    scripted.save_chat_model()


@pytest.fixture
def speak(monkeypatch):
    return partial(scripted.speak, monkeypatch)
