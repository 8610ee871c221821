"""A run in Trackio, which finds a run again by its name."""

import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import Context
from importlib import import_module
from typing import Any

from grpo.report.sinks.sink import Opening, Sink

_NAME = "trackio/run-name"


class TrackioSink(Sink):
    fix = "Check TRACKIO_DIR, TRACKIO_PROJECT and any TRACKIO_SERVER_URL or TRACKIO_SPACE_ID"

    @classmethod
    def check(cls) -> None:
        # Trackio only warns of a store that it cannot write, and drops the metrics.
        _storage().validate_project_name(_project())
        folder = import_module("trackio.utils").TRACKIO_DIR
        os.makedirs(folder, exist_ok=True)
        if not os.access(folder, os.W_OK):
            raise PermissionError(f"{folder} cannot be written")

    def __init__(self, opening: Opening) -> None:
        trackio: Any = import_module("trackio")
        self._is_new = not opening.recall(_NAME)
        if self._is_new:  # other folders may have this one's name
            opening.remember(_NAME, f"{opening.folder.name}-{uuid.uuid4().hex[:6]}")
        self._unread = [] if self._is_new else _in_the_inbox(opening.recall(_NAME))
        users_config = trackio.config
        with _away_from_the_hub():
            # In a context of its own, or `init` would finish a run that the user has open.
            self._run = Context().run(
                trackio.init,
                project=_project(),
                name=opening.recall(_NAME),
                resume="allow",
                config=opening.settings,
                embed=False,  # in a hosted notebook it would open a public tunnel
                capture_console=False,  # the terminal shows prompts and answers
            )
        trackio.config = users_config
        if self._unread:  # `init` looks only in the database
            self._run.id = self._unread[0]["run_id"]
        self._run.config.pop("_Command", None)  # which may hold a system prompt

    def held(self, metric: str) -> dict[int, float]:
        if self._is_new:
            return {}
        run = self._run
        query = {"project": run.project, "run": run.name, "run_id": run.id, "metric_name": metric}
        rows = _storage().get_metric_values(**query)  # with those that wait for a server
        if run.url:
            token = import_module("huggingface_hub").get_token()  # it goes only to a Space
            client = import_module("trackio.remote_client").RemoteClient(run.url, hf_token=token)
            rows += client.predict(**query, api_name="/get_metric_values")
        unread = {r["step"]: r["metrics"][metric] for r in self._unread if metric in r["metrics"]}
        return unread | {row["step"]: row["value"] for row in rows}

    def log(self, step: int, values: dict[str, float]) -> None:
        self._run.log(values, step=step)

    def close(self, stop: BaseException | None) -> None:
        self._run.finish()


def _project() -> str:
    return os.environ.get("TRACKIO_PROJECT") or "grpo"


def _storage() -> Any:
    return import_module("trackio.sqlite_storage").SQLiteStorage


def _in_the_inbox(name: str) -> list[dict[str, Any]]:
    """On a network file system, a run's rows wait in files until `trackio show` reads them."""
    fragments, rows = import_module("trackio.fragments"), []
    wanted = fragments.METRIC_KIND, _project(), name
    for path in fragments.local_inbox_dir().rglob("*.jsonl"):
        with suppress(FileNotFoundError):  # it has just been read, and is in the database
            records = fragments.parse_fragment_bytes(path.read_bytes())
            rows += [r for r in records if (r["kind"], r.get("project"), r.get("run")) == wanted]
    return rows


@contextmanager
def _away_from_the_hub() -> Iterator[None]:
    """Even for a local run, `init` would send the user's token to the Hub to learn their name."""
    constants: Any = import_module("huggingface_hub.constants")
    was_offline = constants.HF_HUB_OFFLINE
    constants.HF_HUB_OFFLINE = was_offline or not os.environ.get("TRACKIO_SPACE_ID")
    try:
        yield
    finally:
        constants.HF_HUB_OFFLINE = was_offline
