from functools import cache
from pathlib import Path

import pytest

from grpo.run.job import evaluation_task, make_job, training_task
from tiny_vision import noise, save_seeing


@pytest.fixture(scope="session")
def folder_of(tmp_path_factory):
    return cache(lambda kind="idefics3": str(save_seeing(tmp_path_factory.mktemp(kind), kind)))


@pytest.fixture
def task_of(folder_of, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("data/pictures").mkdir(parents=True)
    for seed in range(2):
        noise(seed).save(f"data/pictures/{seed}.png")

    def task(data, whole=True, **settings):
        job = make_job({"model": folder_of(), "data": data, "reward": "pattern:a"} | settings)
        return evaluation_task(job, True) if whole else training_task(job)

    return task
