"""Folders that appear whole, with large files on their way to the disk while they are written."""

import os
import sys
import threading

import pytest

from grpo.errors import WriteError
from grpo.storage import files

pytestmark = pytest.mark.parametrize("new", [files.whole_folder, files.new_folder])


@pytest.mark.skipif(sys.platform != "linux", reason="others have no such call")
def test_a_large_file_is_written_back_early_and_still_synced(new, tmp_path, monkeypatch):
    started, synced, start = threading.Event(), [], files.start_writeback
    monkeypatch.setattr(files, "start_writeback", lambda file: start(file) or started.set())
    monkeypatch.setattr(os, "fsync", lambda file: synced.append(os.fstat(file).st_size))
    with new(tmp_path / "out") as folder:
        (folder / "draft").write_bytes(bytes(files.LARGE_BYTES))
        assert started.wait(60)
        (folder / "draft").rename(folder / "large")  # as safetensors does
    assert os.listdir(tmp_path / "out") == ["large"]
    assert files.LARGE_BYTES in synced


def test_a_failure_leaves_no_folder_and_no_thread(new, tmp_path):
    threads = set(threading.enumerate())
    with pytest.raises(WriteError, match="full"), new(tmp_path / "out"):
        raise OSError("full")
    assert not os.listdir(tmp_path)
    assert set(threading.enumerate()) <= threads
