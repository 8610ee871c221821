"""Our exceptions. The command line shows a UserError without a traceback."""


class UserError(Exception):
    """Something the user can mend. The message names the cause and the fix."""

    call = ""  # if it ends with a command: the same in Python


class WriteError(UserError):
    """A run's file could not be written. What was written before can be resumed."""

    FIX = "Check the free space and the permissions, and then continue with --resume."

    def with_fix(self, fix: str) -> UserError:
        """For a file that is no part of a run, where there is nothing to resume."""
        return UserError(str(self).replace(self.FIX, fix))


class ImageError(UserError):
    """An episode has an image that the model cannot be shown."""


NO_GRAMMAR = "invalid_json_schema"  # the code of a BadRequest whose constraint cannot be enforced


class BadRequest(Exception):
    """A call of the model that cannot be answered. `code` is as in OpenAI's errors."""

    def __init__(self, message: str, code: str | None = None, of_messages: bool = False) -> None:
        """`of_messages`: it is about the conversation, which a reply of the model can spoil."""
        super().__init__(message)
        self.code, self.of_messages = code, of_messages


def describe(error: BaseException) -> str:
    """Someone else's exception, as part of one of our messages."""
    return f"{type(error).__name__}: {error}".strip()
