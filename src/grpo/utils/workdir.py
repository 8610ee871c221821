"""Users' code may change the working directory. It stays where they put it, as in any script."""

import os
from collections.abc import Iterator
from contextlib import chdir, contextmanager, nullcontext, suppress


def current_folder() -> str | None:
    """None if it has been deleted."""
    with suppress(FileNotFoundError):
        return os.getcwd()
    return None


@contextmanager
def back_in(folder: str | None) -> Iterator[None]:
    """For work on relative paths that were given before users' code ran."""
    has_moved = folder and current_folder() not in (folder, None) and os.path.isdir(folder)
    with chdir(str(folder)) if has_moved else nullcontext():
        yield


@contextmanager
def never_stranded() -> Iterator[None]:
    """Come back from a folder that users' code entered and deleted. Few libraries work there."""
    before = current_folder()
    try:
        yield
    finally:
        if before and not current_folder():
            os.chdir(before if os.path.isdir(before) else os.path.abspath(os.sep))
