"""The trainer from Python. These load it on first use, so that `import grpo` needs numpy alone.

Their keywords are the options of `grpo train`, with _ for -, and `config=` names a settings file.
`model` may also be a model object, with `tokenizer=`; `data` and `eval_data` may be lists of
dicts, Datasets or DataFrames; `reward` may be a function or a list; `objective` is a dict of
changes to the method, or an `Objective`. Bad input raises `grpo.UserError`.
"""

import gc
import os
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from importlib.util import find_spec
from pathlib import Path
from traceback import walk_tb
from typing import Any

from grpo.commands.results import CompareResult, DoctorResult, EvalResult, TrainResult
from grpo.config.names import as_keywords
from grpo.errors import UserError

TRAIN_EXTRA = (
    *("torch", "transformers", "peft", "datasets", "pyarrow", "safetensors", "filelock"),
    *("jinja2", "regex", "click", "pydantic", "rich", "tomli_w", "yaml", "psutil", "aiohttp"),
)
OWN_FRAMES = ("grpo", "contextlib", "torch", "transformers", "peft")


def train(**settings: Any) -> TrainResult:
    """Train a model, write a run directory, and say whether the model got better.

    The keywords are the options of `grpo train`. `model`, `data` and `reward` also take objects.
    """
    with _from_python(settings):
        from grpo.commands.train import train

        return train(settings)


def doctor(*, gpu_memory: float | None = None, **settings: Any) -> DoctorResult:
    """Sample and score a few groups, and say whether `train` can learn with these keywords.

    With `gpu_memory`, in GB, it loads no weights, and says only whether the run fits such a GPU.
    """
    with _from_python(settings):
        from grpo.commands.doctor import doctor

        return doctor(settings, gpu_memory)


def evaluate(*, pass_reward: float | None = None, **settings: Any) -> EvalResult:
    """A model's mean reward and pass@k on `data`. It takes the keywords of `train`.

    With `out`, a new or empty folder, it saves the scores and the samples there, for `compare`.
    """
    with _from_python(settings):
        from grpo.commands.evaluate import evaluate

        return evaluate(settings, pass_reward)


def compare(a: str | os.PathLike[str], b: str | os.PathLike[str]) -> CompareResult:
    """Is `b` better than `a`, on the held-out rows that they share?

    Each is the folder of a run or of a saved evaluation. Two that were judged differently are
    refused, with the commands that judge them alike.
    """
    require_train_extra()
    from grpo.commands.compare import compare

    for given in (a, b):
        if not isinstance(given, str | os.PathLike):
            raise UserError(
                f"compare takes two folders, and got a {type(given).__name__}. For a result of "
                "train, or of evaluate with out=, pass its .folder."
            )
    return compare(Path(a).expanduser(), Path(b).expanduser())


@contextmanager
def _from_python(keywords: Collection[str]) -> Iterator[None]:
    """Within this, errors name keywords in place of flags."""
    require_train_extra()
    from grpo.config.settings import Config

    if "processing_class" in keywords:
        raise UserError("processing_class= is no setting. Use tokenizer=.")
    try:
        yield
    except BaseException as error:
        if isinstance(error, UserError):
            known = {*Config.model_fields, *keywords, "config", "pass_reward", "gpu_memory"}
            error.args = (as_keywords(str(error), known, error.call),)
        _clear_own_frames(error)
        raise
    finally:
        gc.collect()  # a model in a cycle would stay until Python next looks, which may be never


def _clear_own_frames(error: BaseException) -> None:
    """Whoever keeps the error, as a notebook or a sweep does, must not keep the model with it.

    The frames of users' code stay as they are, for a debugger.
    """
    errors = [error]
    for each in errors:
        errors += [e for e in (each.__cause__, each.__context__) if e and e not in errors]
        for frame, _ in walk_tb(each.__traceback__):
            if frame.f_globals.get("__name__", "").split(".")[0] in OWN_FRAMES:
                with suppress(RuntimeError):  # it is still running
                    frame.clear()


def policy_class() -> Any:
    """Without the extra, `from grpo import *` must still work. So only a call then raises."""
    try:
        require_train_extra()
    except UserError:
        return lambda *arguments, **settings: require_train_extra()
    from grpo.utils.process import import_large

    import_large("grpo.run.policy")
    from grpo.run.policy import Policy

    return Policy


def require_train_extra() -> None:
    if missing := [name for name in TRAIN_EXTRA if find_spec(name) is None]:
        raise UserError(
            f"This needs the `train` extra (missing: {', '.join(missing)}).\n"
            'In your clone of grpo, run: pip install ".[train]"\n'
            "Install by path: the package named grpo on PyPI is another project."
        )
