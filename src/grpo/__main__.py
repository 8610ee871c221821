"""The entry point of `grpo` and `python -m grpo`. It must start without the `train` extra."""

import signal
import sys
from importlib.util import find_spec

TRAIN_EXTRA = ("torch", "transformers", "jinja2", "click", "pydantic", "rich", "tomli_w")


def main() -> None:
    if missing := [name for name in TRAIN_EXTRA if find_spec(name) is None]:
        sys.exit(
            f"grpo train needs the `train` extra (missing: {', '.join(missing)}).\n"
            'In your clone of grpo, run: pip install ".[train]"\n'
            "Install by path: the package named grpo on PyPI is another project."
        )
    from grpo.cli import cli

    signal.signal(signal.SIGTERM, signal.default_int_handler)  # stop as on Ctrl-C, and save
    cli(prog_name="grpo")


if __name__ == "__main__":
    main()
