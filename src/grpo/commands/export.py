"""`grpo export`: a run's result as a plain transformers folder, for any server or converter."""

import os
import shlex
from pathlib import Path

from grpo.commands.common import require_one_process
from grpo.errors import UserError, WriteError
from grpo.report.card import model_card
from grpo.run.torch_session import torch_session
from grpo.storage.files import new_folder
from grpo.storage.reading import read_settings, require_run
from grpo.storage.schema import BEST, MODEL
from grpo.utils.display import Display


def export(run: Path, to: Path, dtype: str | None, trust_remote_code: bool, best: bool) -> str:
    require_one_process("export")
    require_run(run)
    settings = read_settings(run)
    if not (run / MODEL).is_dir():
        raise UserError(f"{run} has no {MODEL}/ yet. Finish it with --resume --out {run}")
    if best and not (run / BEST).is_dir():
        raise UserError(f"{run} was trained without --keep-best. Leave out --best.")
    target = Path(os.path.realpath(to))
    if target.exists() and not (target.is_dir() and not any(target.iterdir())):
        raise UserError(f"{target} is in the way, and nothing is overwritten. Use another --to.")
    if target == Path.cwd():  # it would be replaced, under the user's shell
        raise UserError("--to is the current folder. Name a new one.")
    card, display = model_card(run, settings, best), Display()
    if (run / BEST).is_dir() and not best:
        display.note("This is the last step's model. For the best one, add --best.")
    with torch_session(), display.working(f"Exporting {run}"):
        from grpo.models.hub import Source
        from grpo.run.export import Exporter

        source = Source(str((run / (BEST if best else MODEL)).absolute()), trust_remote_code)
        result = Exporter(run, source, dtype, display)
        try:
            with new_folder(target) as folder:
                result.write(folder, card)
        except WriteError as error:
            fix = "Check the free space and the permissions, and then try again."
            raise error.with_fix(fix) from None
    name = str(result.dtype).removeprefix("torch.")
    # Without --dtype, vLLM would round float32 to 16 bits.
    serve = f"vllm serve {shlex.quote(str(to))} --dtype {name}"
    serve += " --trust-remote-code" if trust_remote_code else ""
    return f"{to}: {type(result.model).__name__} in {name}\nTo serve it as it is: {serve}"
