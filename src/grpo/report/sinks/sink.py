"""What `Trackers` needs of a tracker's library."""

import os
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

from grpo.storage.files import write_whole, writing


@dataclass(frozen=True)
class Opening:
    folder: Path
    settings: dict[str, Any]  # with no prompts or secrets
    first_step: int  # to be trained, and so above 1 in a resumed run or a branch
    warn: Callable[[str], None]

    def recall(self, name: str) -> str:
        """What ties the folder to a tracker's run. Empty if there is none yet."""
        path = self.folder / name
        return path.read_text(encoding="utf-8").strip() if path.is_file() else ""

    def remember(self, name: str, text: str) -> None:
        path = self.folder / name
        with writing(path):
            path.parent.mkdir(exist_ok=True)
        write_whole(path, text)


class Sink(ABC):
    """One run in one tracker. Making it starts the run, or continues it."""

    fix: ClassVar[str]  # if it does not start
    # Usage reports go to a library's makers, whom the user did not name.
    quiet: ClassVar[dict[str, str]] = {}
    needs_past = True  # whether to offer it the steps that the run's logs already hold

    @abstractmethod
    def __init__(self, opening: Opening) -> None: ...

    @classmethod
    def silence(cls) -> None:
        """Call it before the library is imported. A choice of the user's stays."""
        for name, value in cls.quiet.items():
            os.environ.setdefault(name, value)

    @classmethod  # noqa: B027
    def check(cls) -> None:
        """Raise now what would otherwise come up after the model has loaded."""

    def held(self, metric: str) -> dict[int, float]:
        """The values that the run has, by step. They are not sent again."""
        return {}

    @abstractmethod
    def log(self, step: int, values: dict[str, float]) -> None: ...

    @abstractmethod
    def close(self, stop: BaseException | None) -> None:
        """`stop` is what ended the run early."""
