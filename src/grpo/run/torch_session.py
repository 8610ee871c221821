"""What surrounds all work on a model. It imports torch only once it is entered."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from logging import getLogger

from grpo.errors import UserError
from grpo.utils.process import import_large


@contextmanager
def torch_session() -> Iterator[None]:
    """Quieten transformers for a while, and explain running out of memory."""
    import_large("torch")
    import_large("transformers")
    from transformers.utils import logging

    from grpo.models.memory import is_out_of_memory

    with ExitStack() as restore:
        restore.callback(logging.set_verbosity, logging.get_verbosity())
        logging.set_verbosity_error()
        # On import it complains of a kernel for repacked weights, which we never use.
        getLogger("bitsandbytes.backends.cpu.ops").setLevel("ERROR")
        if logging.is_progress_bar_enabled():
            restore.callback(logging.enable_progress_bar)
            logging.disable_progress_bar()
        import_large("transformers.modeling_utils")
        try:
            yield
        except (RuntimeError, MemoryError) as error:
            if isinstance(error, RuntimeError) and not is_out_of_memory(error):
                raise
            raise UserError(
                "Out of memory. Use a smaller --model, --lora-rank 16 with --base-precision nf4, "
                "--gradient-checkpointing, a lower --memory-budget, --max-new-tokens or "
                "--group-size, or --beta 0, which needs no reference."
            ) from None
