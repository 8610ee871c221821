from functools import cache

import pytest

from seeing import save_seeing


@pytest.fixture(scope="session")
def folder_of(tmp_path_factory):
    return cache(lambda kind="idefics3": str(save_seeing(tmp_path_factory.mktemp(kind), kind)))
