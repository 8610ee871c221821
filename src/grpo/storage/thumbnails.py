"""Small copies of the pictures that the logs name, so that a report needs only the run."""

import base64
from collections.abc import Iterable
from pathlib import Path

from grpo.data.images import thumbnail
from grpo.records import Group
from grpo.storage.files import PARTIAL, writing
from grpo.storage.schema import THUMBNAILS

MAX_BYTES = 2**16


def write_thumbnails(run: Path, groups: Iterable[Group]) -> None:
    for picture in (picture for group in groups for picture in group.row.images):
        if not (path := _path(run, picture.digest)).exists():
            content, draft = thumbnail(picture), path.with_suffix(PARTIAL)
            with writing(path):
                path.parent.mkdir(exist_ok=True)
                draft.write_bytes(content)
                draft.replace(path)


def read_thumbnail(run: Path, digest: str) -> str:
    """As a data URI, or "" if it is missing or is none of ours."""
    path = _path(run, digest)
    if path.is_symlink() or not path.is_file() or path.stat().st_size > MAX_BYTES:
        return ""
    content = path.read_bytes()
    is_jpeg = content.startswith(b"\xff\xd8")
    return f"data:image/jpeg;base64,{base64.b64encode(content).decode()}" if is_jpeg else ""


def _path(run: Path, digest: str) -> Path:
    return run / THUMBNAILS / f"{digest}.jpg"
