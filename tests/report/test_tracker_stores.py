"""MLflow and Trackio on their real local stores, read back through their own libraries."""

import json
import os
import shutil
import socket
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import pytest

os.environ["MLFLOW_DISABLE_TELEMETRY"] = "true"

import mlflow
import trackio
from trackio.fragments import import_inbox_dir
from trackio.sqlite_storage import SQLiteStorage

from commands import metrics, train
from grpo import from_trl
from grpo.errors import UserError
from grpo.report.trackers import RETRY_SECONDS, Trackers, require_trackers
from tiny import read_jsonl, write_jsonl

ROW_COUNT = 40
BOTH = ["mlflow", "trackio"]


@pytest.fixture(scope="module")
def database(tmp_path_factory):
    """One for all, since making it takes seconds."""
    return f"sqlite:///{tmp_path_factory.mktemp('mlflow')}/mlflow.db"


@pytest.fixture(autouse=True)
def stores(database, tmp_path, monkeypatch):
    for name in [name for name in os.environ if name.startswith(("MLFLOW_", "TRACKIO_"))]:
        monkeypatch.delenv(name)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    monkeypatch.setenv("MLFLOW_TRACKING_URI", database)
    monkeypatch.setenv("MLFLOW_EXPERIMENT_NAME", tmp_path.name)
    for module in ("trackio", "trackio.utils", "trackio.sqlite_storage"):  # read at import
        monkeypatch.setattr(f"{module}.TRACKIO_DIR", tmp_path / "store")


def mlflow_runs():
    client = mlflow.MlflowClient()
    experiment = client.get_experiment_by_name(os.environ["MLFLOW_EXPERIMENT_NAME"])
    return client.search_runs([experiment.experiment_id], order_by=["start_time ASC"])


def curves(tracker, name="reward"):
    """For each run, its (step, value) pairs, with any repeats."""
    if tracker == "mlflow":
        history = mlflow.MlflowClient().get_metric_history
        return [
            sorted((m.step, m.value) for m in history(r.info.run_id, name)) for r in mlflow_runs()
        ]
    runs = trackio.Api().runs("grpo")
    found = [SQLiteStorage.get_metric_values("grpo", r.name, name, run_id=r.id) for r in runs]
    return [sorted((row["step"], row["value"]) for row in rows) for rows in found]


def start(names, folder="run", first_step=1, **settings):
    """(the trackers, their warnings)"""
    Path(folder).mkdir(parents=True, exist_ok=True)
    warnings = []
    return Trackers(names, Path(folder), settings, first_step, warnings.append), warnings


def log_steps(name, steps, /, reward=0.5, folder="run", **settings):
    trackers, warnings = start([name], folder, steps[0], **settings)
    for step in steps:
        trackers.log(step, {"step": step, "reward": reward})
    trackers.close()
    return warnings


def store_steps(steps, folder="run"):
    Path(folder).mkdir(exist_ok=True)
    write_jsonl(Path(folder, "metrics.jsonl"), [{"step": s, "reward": 0.5} for s in steps])


def test_a_resumed_run_has_all_of_its_logs_once_and_no_prompt(workplace, monkeypatch):
    monkeypatch.setattr("sys.orig_argv", ["grpo", "train", "--system-prompt=PRIVATE"])
    assert train(log_to=BOTH, steps=2, system_prompt="PRIVATE").exit_code == 0
    assert train(resume=True, steps=4).exit_code == 0
    held_out = [(e["step"], e["reward"]) for e in read_jsonl(Path("run/eval_steps.jsonl"))]
    for tracker in BOTH:
        for name in ("reward", "reward/digits", "loss"):
            assert curves(tracker, name) == [[(m["step"], m[name]) for m in metrics()]]
        (curve,) = curves(tracker, "eval/reward")
        assert [step for step, _ in curve] == [0, 2, 4]
        assert set(held_out) <= set(curve)
    (ours,), (theirs,) = mlflow_runs(), trackio.Api().runs("grpo")
    assert (ours.info.run_name, ours.info.status) == ("run", "FINISHED")
    assert (ours.data.params["steps"], ours.data.tags["resumed_with.steps"]) == ("2", "4")
    assert theirs.config["steps"] == 4
    assert "PRIVATE" not in json.dumps([ours.data.params, ours.data.tags, theirs.config])


@pytest.mark.parametrize(
    ("reward", "status"), [("interrupted_at_step_3", "KILLED"), ("fails_at_step_3", "FAILED")]
)
def test_a_run_that_stops_keeps_its_steps_and_says_how(workplace, reward, status):
    assert train(log_to=BOTH, reward=f"rewards.py:{reward}").exit_code != 0
    assert [run.info.status for run in mlflow_runs()] == [status]
    for tracker in BOTH:
        assert [step for step, _ in curves(tracker)[0]] == [1, 2]


def test_a_stop_before_the_first_checkpoint_ends_the_run_and_frees_the_folder(workplace):
    def interrupt(_):
        raise KeyboardInterrupt

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("grpo.run.run.Run.save_checkpoint", interrupt)
        train(log_to=BOTH)
    assert train(log_to=BOTH, steps=1).exit_code == 0
    assert [run.info.status for run in mlflow_runs()] == ["KILLED", "FINISHED"]


def test_an_error_that_the_caller_is_handling_is_not_the_runs():
    try:
        raise MemoryError
    except MemoryError:
        log_steps("mlflow", [1])
    assert mlflow_runs()[0].info.status == "FINISHED"


@pytest.mark.parametrize("tracker", BOTH)
@pytest.mark.parametrize("reward", [0.5, 1.0])
def test_steps_after_the_checkpoint_are_kept_with_a_warning_if_they_differ(tracker, reward):
    log_steps(tracker, [1, 2, 3, 4])
    store_steps([1, 2])
    warnings = log_steps(tracker, [3, 4, 5], reward)
    assert curves(tracker) == [[(1, 0.5), (2, 0.5), (3, 0.5), (4, 0.5), (5, reward)]]
    assert ["at step 3 is 0.5 there, and now 1" in w for w in warnings] == [True] * (reward == 1)


@pytest.mark.parametrize("tracker", BOTH)
def test_steps_that_a_kill_lost_are_sent_at_the_resume(tracker):
    log_steps(tracker, [1])
    store_steps([1, 2, 3])
    log_steps(tracker, [4])
    assert curves(tracker) == [[(step, 0.5) for step in (1, 2, 3, 4)]]


def test_a_branch_is_a_new_run_that_begins_with_its_parents_steps(workplace):
    assert train(log_to=BOTH, steps=2).exit_code == 0
    assert train("--from=run", out="branch", steps=3).exit_code == 0
    logs = [[(m["step"], m["reward"]) for m in metrics(run)] for run in ("run", "branch")]
    assert [len(log) for log in logs] == [2, 3]
    assert [curves(tracker) for tracker in BOTH] == [logs, logs]


@pytest.mark.parametrize("tracker", BOTH)
def test_folders_of_one_name_are_two_runs(tracker):
    log_steps(tracker, [1], 0.0, "a/run")
    log_steps(tracker, [1], 1.0, "b/run")
    log_steps(tracker, [2], 0.0, "a/run")
    assert curves(tracker) == [[(1, 0.0), (2, 0.0)], [(1, 1.0)]]


@pytest.mark.parametrize("tracker", BOTH)
def test_a_deleted_run_is_made_again_in_full(tracker):
    log_steps(tracker, [1])
    store_steps([1])
    if tracker == "mlflow":
        mlflow.MlflowClient().delete_run(mlflow_runs()[0].info.run_id)
    else:
        trackio.Api().runs("grpo")[0].delete()
    log_steps(tracker, [2])
    assert curves(tracker) == [[(1, 0.5), (2, 0.5)]]


def test_trackio_continues_its_run_on_a_network_file_system(monkeypatch):
    monkeypatch.setenv("TRACKIO_STORAGE_MODE", "jsonl")  # as it chooses there
    log_steps("trackio", [1, 2])
    store_steps([1])
    log_steps("trackio", [2, 3])
    import_inbox_dir()
    assert curves("trackio") == [[(1, 0.5), (2, 0.5), (3, 0.5)]]


def test_the_users_mlflow_run_stays_open_and_is_the_parent():
    with mlflow.start_run() as users:
        log_steps("mlflow", [1])
        assert mlflow.active_run() is users
        theirs, ours = mlflow_runs()
    assert (theirs.info.status, theirs.data.metrics) == ("RUNNING", {})
    assert ours.data.tags["mlflow.parentRunId"] == users.info.run_id


def test_mlflow_run_id_names_the_run_for_one_training(monkeypatch):
    with mlflow.start_run() as made:
        pass
    monkeypatch.setenv("MLFLOW_RUN_ID", made.info.run_id)
    log_steps("mlflow", [1], 0.0, "a")
    log_steps("mlflow", [1], 1.0, "b")
    assert curves("mlflow") == [[(1, 0.0)], [(1, 1.0)]]


def test_the_users_trackio_run_stays_open():
    users = trackio.init("mine", config={"own": 1}, auto_log_cpu=False)
    log_steps("trackio", [1])
    trackio.log({"own": 2})
    assert trackio.config["own"] == 1
    trackio.finish()
    assert [row["own"] for row in SQLiteStorage.get_logs("mine", users.name)] == [2]
    assert curves("trackio") == [[(1, 0.5)]]


def test_mlflows_default_store_is_found_again_from_another_folder(database, tmp_path, monkeypatch):
    mlflow.MlflowClient().search_experiments()
    shutil.copy(database.removeprefix("sqlite:///"), "mlflow.db")  # quicker than making it
    monkeypatch.delenv("MLFLOW_TRACKING_URI")
    log_steps("mlflow", [1])
    monkeypatch.chdir("run")
    log_steps("mlflow", [2], folder=".")
    monkeypatch.chdir(tmp_path)
    assert curves("mlflow") == [[(1, 0.5), (2, 0.5)]]


def test_every_name_arrives_apart_from_the_others_and_only_numbers_do():
    names = ["<lambda>", "a@b", "a#b", "a_b", "../x", "x/", "", "größe", "x" * 300, "x" * 301]
    values = {f"reward/{name}": float(n) for n, name in enumerate(names)}
    trackers, warnings = start(BOTH)
    trackers.log(1, values | {"kl": None, "loss": float("nan"), "lr": float("inf")})
    trackers.close()
    stored = mlflow_runs()[0].data.metrics
    assert sorted(stored.values()) == sorted(values.values())
    assert (stored["reward/a_b"], stored["reward/größe"], warnings) == (3, 7, [])
    (row,) = SQLiteStorage.get_logs("grpo", trackio.Api().runs("grpo")[0].name)
    assert {k: v for k, v in row.items() if k not in ("step", "timestamp")} == values


def test_settings_arrive_without_secrets_however_long_or_changed():
    settings = {"stop": ["x" * 9000], "objective": {"clip<": 0.2}, "steps": 1}
    settings |= {"engine_arg": ["--hf-token", "SECRET"], "judge_rubric": "SECRET"}
    settings |= {"environment": "openenv:http://me:SECRET@localhost/a?key=SECRET"}
    log_steps("mlflow", [1], **settings, patience=3)
    log_steps("mlflow", [2], **settings | {"steps": 2})
    log_steps("mlflow", [3], **settings)
    data = mlflow_runs()[0].data
    assert "SECRET" not in json.dumps(data.params)
    assert data.params["environment"] == "openenv:http://localhost/a"
    assert data.params["stop"].endswith("xx...")
    changed = {k: v for k, v in data.tags.items() if k.startswith("resumed_with.")}
    assert changed == {"resumed_with.steps": "1", "resumed_with.patience": "null"}


def test_a_tracker_that_fails_is_tried_again_and_gets_what_it_missed(monkeypatch):
    trackers, warnings = start(BOTH)
    log_batch, tries = mlflow.MlflowClient.log_batch, []

    def loses_the_reply(*args, **kwargs):
        tries.append(log_batch(*args, **kwargs))
        raise ConnectionError("http://me:SECRET@localhost is down")

    monkeypatch.setattr("grpo.report.trackers.monotonic", lambda: 0)
    with monkeypatch.context() as patch:
        patch.setattr(mlflow.MlflowClient, "log_batch", loses_the_reply)
        trackers.log(1, {"reward": 0.5})
        trackers.log(2, {"reward": 0.5})
    monkeypatch.setattr("grpo.report.trackers.monotonic", lambda: RETRY_SECONDS)
    trackers.log(3, {"reward": 0.5})
    whole = [[(1, 0.5), (2, 0.5), (3, 0.5)]]
    assert (curves("mlflow"), len(tries), len(warnings)) == (whole, 1, 1)
    assert "http://localhost is down" in warnings[0]
    mlflow.MlflowClient().delete_run(mlflow_runs()[0].info.run_id)
    trackers.log(4, {"reward": 0.5})
    trackers.close()
    assert "lacks the steps from 4 on" in warnings[-1]
    assert len(curves("trackio")[0]) == 4


def test_a_server_that_is_down_is_refused_before_the_model_loads(workplace, monkeypatch):
    monkeypatch.setenv("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "0")
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        monkeypatch.setenv("MLFLOW_TRACKING_URI", f"http://127.0.0.1:{deaf.getsockname()[1]}")
        monkeypatch.setattr("grpo.run.setup.load", None)
        assert "Check MLFLOW_TRACKING_URI" in train(log_to="mlflow").stderr
        monkeypatch.setenv("WORLD_SIZE", "2")
        monkeypatch.setenv("RANK", "1")
        require_trackers(["mlflow"])  # only the first process needs to reach it


def test_a_trackio_store_that_cannot_be_made_is_refused():
    Path("store").touch()
    with pytest.raises(UserError, match="Check TRACKIO_DIR"):
        require_trackers(["trackio"])


def test_mlflows_usage_reports_are_off_unless_asked_for(monkeypatch):
    monkeypatch.setattr("mlflow.telemetry.utils._IS_IN_CI_ENV_OR_TESTING", False)
    monkeypatch.delenv("DO_NOT_TRACK", raising=False)
    monkeypatch.delenv("MLFLOW_DISABLE_TELEMETRY")
    monkeypatch.setattr("grpo.report.sinks.mlflow.MlflowSink.check", lambda: None)
    assert not mlflow.telemetry.utils.is_telemetry_disabled()
    require_trackers(["mlflow"])
    assert mlflow.telemetry.utils.is_telemetry_disabled()


def test_a_local_trackio_run_does_not_call_the_hub(monkeypatch):
    calls = []

    class Hub(BaseHTTPRequestHandler):
        def do_GET(self):
            calls.append(self.path)
            self.send_error(404)

    with HTTPServer(("127.0.0.1", 0), Hub) as hub:
        threading.Thread(target=hub.serve_forever, args=[0.01], daemon=True).start()
        monkeypatch.setattr(
            "huggingface_hub.hf_api.api.endpoint", f"http://127.0.0.1:{hub.server_port}"
        )
        monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", False)
        monkeypatch.setenv("HF_TOKEN", "made-up")
        log_steps("trackio", [1])
        ours = list(calls)
        trackio.init("plain", auto_log_cpu=False)
        trackio.finish()
        hub.shutdown()
    assert (ours, calls) == ([], ["/api/whoami-v2"])


def test_trls_report_to_takes_both_and_names_what_it_leaves():
    options = {"report_to": [*BOTH, "comet_ml", "neptune"], "project": "p", "run_name": "n"}
    with pytest.warns(UserWarning, match="comet_ml|project|run_name") as caught:
        assert from_trl(options)["log_to"] == BOTH
    text = " ".join(str(each.message) for each in caught)
    assert all(word in text for word in ("comet_ml, neptune", "TRACKIO_PROJECT", "run_name"))
