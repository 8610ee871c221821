"""The entry point of `grpo` and `python -m grpo`. It must start without the `train` extra."""

import atexit
import gc
import signal
import sys

from grpo.check import command
from grpo.commands.api import require_train_extra
from grpo.errors import UserError
from grpo.utils.process import handled, tune_allocator


def main() -> None:
    if sys.argv[1:2] == ["check"]:
        sys.exit(command.main(sys.argv[2:]))
    try:
        require_train_extra()
    except UserError as error:
        sys.exit(f"{error}\nWithout it, there is only: grpo check FILE.py:NAME")
    from grpo.commands.cli import cli

    tune_allocator()
    # Collections would walk all of torch and transformers, again and again on import, and at exit.
    gc.set_threshold(20_000)
    atexit.register(gc.freeze)
    with handled(signal.SIGTERM, signal.default_int_handler):  # stop as on Ctrl-C
        cli(prog_name="grpo")


if __name__ == "__main__":
    main()
