"""A run in MLflow. It goes through a client, so the user's own active run stays as it is."""

import json
import os
import posixpath
import re
import time
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from importlib import import_module
from importlib.util import find_spec
from typing import Any, ClassVar

from grpo.config.settings import Config
from grpo.errors import UserError
from grpo.report.sinks.sink import Opening, Sink

_ID, _STORE = "mlflow/run-id", "mlflow/default-store"
_CHANGED = "resumed_with."  # a param cannot change, so a tag has the new value
_MAX_NAME, _MAX_VALUE = 200, 500  # within the limits of older servers too


class MlflowSink(Sink):
    fix = "Check MLFLOW_TRACKING_URI, MLFLOW_EXPERIMENT_NAME and that any server is running"
    quiet: ClassVar = {"MLFLOW_DISABLE_TELEMETRY": "true"}

    @classmethod
    def check(cls) -> None:
        mlflow = import_module("mlflow")
        is_sqlite = mlflow.get_tracking_uri().startswith("sqlite:")
        if is_sqlite and not (find_spec("sqlalchemy") and find_spec("alembic")):
            raise UserError("MLflow's store needs two more. Run: pip install sqlalchemy alembic")
        if mlflow.is_tracking_uri_set():
            with _few_retries():
                mlflow.MlflowClient().search_experiments(max_results=1)

    def __init__(self, opening: Opening) -> None:
        self._mlflow = mlflow = import_module("mlflow")
        self._entities, self._parent = import_module("mlflow.entities"), mlflow.active_run()
        uri = mlflow.get_tracking_uri()
        if not mlflow.is_tracking_uri_set():
            # The default depends on the working directory, and a resume may start in another.
            stored = opening.recall(_STORE)
            is_there = os.path.exists(stored.removeprefix("sqlite:///"))
            uri = stored if is_there and not self._parent else uri
            opening.remember(_STORE, uri)
        with _few_retries():
            self._client = mlflow.MlflowClient(uri)
            run = self._earlier_run(opening) or self._new_run(opening.folder.name)
            self._id, self._had = run.info.run_id, set(run.data.metrics)
            opening.remember(_ID, self._id)
            self._client.update_run(self._id, status="RUNNING")
            self._log_settings(run, opening.settings)
        self._times: dict[int, int] = {}
        self._monitor = None
        if mlflow.environment_variables.MLFLOW_ENABLE_SYSTEM_METRICS_LOGGING.get():
            monitor = import_module("mlflow.system_metrics.system_metrics_monitor")
            self._monitor = monitor.SystemMetricsMonitor(
                self._id, resume_logging=True, tracking_uri=uri
            )
            self._monitor.start()

    def held(self, metric: str) -> dict[int, float]:
        if (name := accepted_name(metric)) not in self._had:
            return {}
        with _few_retries():
            return {m.step: m.value for m in self._client.get_metric_history(self._id, name)}

    def log(self, step: int, values: dict[str, float]) -> None:
        # MLflow drops an exact repeat, so a second try must carry the time of the first.
        when = self._times.setdefault(step, int(time.time() * 1000))
        rows = [self._entities.Metric(accepted_name(k), v, when, step) for k, v in values.items()]
        with _few_retries():
            self._client.log_batch(self._id, metrics=rows, synchronous=True)

    def close(self, stop: BaseException | None) -> None:
        if self._monitor:
            self._monitor.finish()
        early = "KILLED" if isinstance(stop, KeyboardInterrupt) else "FAILED"
        with _few_retries():
            self._client.set_terminated(self._id, "FINISHED" if stop is None else early)

    def _earlier_run(self, opening: Opening) -> Any:
        if named := os.environ.pop("MLFLOW_RUN_ID", None):  # for one run only, as in `start_run`
            return self._client.get_run(named)
        if not (run_id := opening.recall(_ID)):
            return None
        try:
            if (run := self._client.get_run(run_id)).info.lifecycle_stage == "active":
                return run
        except self._mlflow.MlflowException as error:
            if error.error_code != "RESOURCE_DOES_NOT_EXIST":
                raise
        opening.warn(f"MLflow's store has no run {run_id}, so a new one gets all the steps.")
        return None

    def _new_run(self, name: str) -> Any:
        if parent := self._parent:
            experiment, tags = parent.info.experiment_id, {"mlflow.parentRunId": parent.info.run_id}
        else:  # no public function joins `set_experiment` and the two variables
            experiment, tags = self._mlflow.tracking.fluent._get_experiment_id(), {}
        tags = import_module("mlflow.tracking.context.registry").resolve_tags(tags)
        return self._client.create_run(experiment, tags=tags, run_name=name)

    def _log_settings(self, run: Any, settings: Mapping[str, Any]) -> None:
        first, now = run.data.params, dict(_params(settings))
        params = [self._entities.Param(k, value) for k, value in now.items() if k not in first]
        unset = {k: "null" for k in first if k.partition(".")[0] in Config.model_fields}
        tags = [
            self._entities.RunTag(_CHANGED + k, value)
            for k, value in (unset | now).items()
            if value != first.get(k, value) or _CHANGED + k in run.data.tags
        ]
        self._client.log_batch(self._id, params=params, tags=tags, synchronous=True)


def accepted_name(name: str) -> str:
    """One that MLflow would refuse is respelled, with a checksum to keep it apart from others."""
    is_plain_path = posixpath.normpath(name) == name and not name.startswith(("/", "."))
    if re.fullmatch(r"[/\w.\- ]+", name) and is_plain_path and len(name) <= _MAX_NAME:
        return name
    parts = [re.sub(r"[^\w\- ]", "_", part) or "_" for part in name.split("/", 1)]
    checksum = zlib.crc32(name.encode("utf-8", "backslashreplace"))
    return f"{'/'.join(parts)[: _MAX_NAME - 9]}-{checksum:08x}"


def _params(settings: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, str]]:
    for key, value in settings.items():
        if isinstance(value, dict):
            yield from _params(value, f"{prefix}{key}.")
        else:
            text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
            shown = text if len(text) <= _MAX_VALUE else f"{text[: _MAX_VALUE - 3]}..."
            yield accepted_name(prefix + key), shown


@contextmanager
def _few_retries() -> Iterator[None]:
    """By default a server that is down holds each call up for minutes. `Trackers` tries again."""
    name = "MLFLOW_HTTP_REQUEST_MAX_RETRIES"
    is_ours = name not in os.environ
    os.environ.setdefault(name, "2")
    try:
        yield
    finally:
        if is_ours:
            del os.environ[name]
