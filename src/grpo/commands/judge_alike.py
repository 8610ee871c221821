"""The commands that evaluate the models of two sides in the same way."""

import os
import shlex
from pathlib import Path

from grpo.config.settings import JUDGE, PROMPTING, PYTHON_OBJECT, flag, setting_name
from grpo.evaluation.sides import Side
from grpo.storage.files import unused_name
from grpo.storage.schema import CONFIG, MODEL

CODE = "FILE.py:NAME"


def how_to_judge_alike(a: Side, b: Side) -> str:
    """Both get one side's settings. A branch's or the second's, which is often the mended one."""
    basis = min((b, a), key=lambda side: (len(_to_fill_in(side)), -side.forks))
    other, blanks = a if basis is b else b, _to_fill_in(basis)
    first = _unused(a.folder, None)
    outs = first, _unused(b.folder, first)
    commands = [
        ["grpo", "eval", "--config", str(basis.folder / CONFIG), *blanks, *model, "--out", out]
        for model, out in zip((_model(a, basis), _model(b, basis)), outs, strict=True)
    ]
    lines = [f"To judge both with the settings and the rows of {basis.folder}, run:"]
    lines += [f"  {shlex.join(words)}" for words in [*commands, ["grpo", "compare", *outs]]]
    if blanks or any("FOLDER" in words for words in commands):
        lines.append("Fill in what is in capitals, which a file could not hold or has moved.")
    if "--eval-reward" in blanks:
        lines.append("The reward must score an answer on its own.")
    ours, theirs = basis.settings, other.settings
    if keys := [key for key in PROMPTING if getattr(ours, key) != getattr(theirs, key)]:
        names = ", ".join(setting_name(key) for key in keys)
        lines.append(f"The model of {other.folder} then loses its own {names}.")
    sources = (ours.data, ours.eval_data), (theirs.data, theirs.eval_data)
    if other.is_run and (sources[0] != sources[1] or len({a.held_out, b.held_out} - {None}) > 1):
        lines.append(
            f"If {other.folder} trained on those rows, give both an --eval-data with others."
        )
    return "\n".join(lines)


def _to_fill_in(side: Side) -> list[str]:
    """Flags for what its config.toml cannot give to `grpo eval`."""
    settings, words = side.settings, []
    only_judge = settings.specs == [JUDGE] and len(side.weights) < 2
    if side.lacks == "a verdict" or only_judge or any(map(_is_lost, settings.specs)):
        words += ["--eval-reward", CODE]
    if _is_lost(settings.eval_data or settings.data):
        words += ["--eval-data", "FILE"]
    if any(map(_is_lost, settings.tools)):
        words += ["--tool", CODE]
    for key in ("environment", "agent", "mcp"):
        if _is_lost(getattr(settings, key)):
            words += [flag(key), "FILE" if key == "mcp" else CODE]
    return words


def _is_lost(spec: str | None) -> bool:
    if not spec or not os.path.isabs(spec):
        return spec == PYTHON_OBJECT
    return not any(map(os.path.exists, (spec, spec.rpartition(":")[0])))


def _model(side: Side, basis: Side) -> list[str]:
    settings = side.settings
    if side.is_run:
        words = [
            "--model",
            str(side.folder / MODEL) if (side.folder / MODEL).is_dir() else "FOLDER",
        ]
    else:
        words = ["--model", "FOLDER" if _is_lost(settings.model) else settings.model]
        if settings.base_precision != "auto" or basis.settings.base_precision != "auto":
            words += ["--base-precision", settings.base_precision]
    return words + ["--trust-remote-code"] * settings.trust_remote_code


def _unused(folder: Path, taken: str | None) -> str:
    """Beside it."""
    base = folder.resolve() if folder.name in ("", "..") else folder
    return unused_name(f"{base}-eval", taken)
