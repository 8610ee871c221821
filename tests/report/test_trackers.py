import subprocess
import sys
from importlib.util import find_spec

import pytest
from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator
from tensorboard.util.tensor_util import make_ndarray

from grpo.config.names import TRACKERS
from grpo.errors import UserError
from grpo.report.trackers import Trackers, require_installed


def shown(folder):
    """The curves, from the reader behind TensorBoard's own pages."""
    events = EventAccumulator(str(folder / "tensorboard"), {"tensors": 0}).Reload()
    return {
        tag: [
            (event.step, make_ndarray(event.tensor_proto).item()) for event in events.Tensors(tag)
        ]
        for tag in events.Tags()["tensors"]
    }


def log_steps(folder, steps, reward):
    trackers = Trackers(["tensorboard"], folder, {}, steps[0], print)
    for step in steps:
        trackers.log(step, {"reward": reward})
    trackers.close()


def test_tensorboard_has_each_known_value_as_soon_as_it_is_logged(tmp_path):
    trackers = Trackers(["tensorboard", "tensorboard"], tmp_path, {"lr": 0.1}, 1, print)
    trackers.log(1, {"step": 1, "reward": 0.0, "reward/format": 0.25, "kl": None})
    trackers.log(2, {"step": 2, "reward": None, "kl": 0.5})
    assert shown(tmp_path) == {"reward": [(1, 0)], "reward/format": [(1, 0.25)], "kl": [(2, 0.5)]}
    trackers.close()


@pytest.mark.parametrize("first_step", [1, 3, 5])
def test_a_resumed_run_shows_each_step_once(tmp_path, monkeypatch, first_step):
    # Event files are read in the order of their names, which start with the second.
    monkeypatch.setattr("time.time", lambda: 1e9)
    log_steps(tmp_path, range(1, 5), reward=0.0)
    monkeypatch.setattr("time.time", lambda: 2e9)
    log_steps(tmp_path, range(first_step, 7), reward=1.0)
    assert shown(tmp_path) == {"reward": [(s, float(s >= first_step)) for s in range(1, 7)]}


def test_without_trackers_nothing_is_imported_or_written(tmp_path):
    code = (
        "import sys, pathlib; from grpo.report.trackers import Trackers;"
        "t = Trackers([], pathlib.Path(), {}, 1, print); t.log(1, {'reward': 1}); t.close();"
        "assert not {'torch', 'tensorboard', 'wandb', 'mlflow', 'trackio'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], cwd=tmp_path, check=True)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("name", TRACKERS)
def test_a_missing_library_is_named_with_its_command(monkeypatch, name):
    monkeypatch.setitem(sys.modules, name, None)
    with pytest.raises(UserError, match=f"pip install {name}"):
        require_installed([name])


@pytest.mark.skipif(find_spec("wandb") is not None, reason="needs wandb to be absent")
def test_a_folder_of_logs_is_not_taken_for_the_library(tmp_path, monkeypatch):
    (tmp_path / "wandb").mkdir()
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(UserError, match="pip install wandb"):
        require_installed(["wandb"])
    del sys.modules["wandb"]


def test_an_unknown_tracker_lists_the_known_ones():
    with pytest.raises(UserError, match=f"Use: {', '.join(TRACKERS)}"):
        require_installed(["neptune"])


def test_a_new_tensorboard_folder_gets_the_steps_before_it(tmp_path):
    (tmp_path / "metrics.jsonl").write_text('{"step": 1, "reward": 0.5}\n')
    log_steps(tmp_path, [2], reward=1.0)
    assert shown(tmp_path) == {"reward": [(1, 0.5), (2, 1.0)]}


def test_step_0_scored_again_is_not_drawn_at_a_later_step(tmp_path):
    trackers = Trackers(["tensorboard"], tmp_path, {}, 5, (warnings := []).append)
    trackers.log(0, {"eval/reward": 0.5})
    trackers.close()
    assert shown(tmp_path) == {}
    assert "eval/reward up to step 4" in warnings[0]
