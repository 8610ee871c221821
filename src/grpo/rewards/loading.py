"""From the value of --reward, or a callable, to a named function."""

import functools
import hashlib
import inspect
import itertools
import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from grpo.config.settings import GYM, JUDGE
from grpo.errors import UserError
from grpo.records import Row
from grpo.rewards import text
from grpo.rewards.gym import GymReward
from grpo.rewards.number import number, number_then_stop, require_numbers
from grpo.rewards.symbolic import MathReward
from grpo.utils.imports import TARGET_FORMS, absolute_target, is_target, load_target

RewardFunction = Callable[..., Any]

MODEL = "model:"  # starts a reward model's spec, and its fingerprint


@dataclass(frozen=True)
class BuiltIn:
    """One of our own functions, and the check that its rows must pass."""

    function: RewardFunction
    require: Callable[[Sequence[Row]], None] = lambda rows: None
    fingerprint: str = ""  # of what it has loaded

    def __call__(self, **arguments: Any) -> Any:
        return self.function(**arguments)

    @property
    def __wrapped__(self) -> RewardFunction:  # where inspect finds the signature
        return self.function


def _math(_: str) -> BuiltIn:
    return BuiltIn(math := MathReward(), math.require_formulas)


def _gym(_: str) -> BuiltIn:
    return BuiltIn(gym := GymReward(), gym.require_sound_checkers)


def _model(name: str) -> BuiltIn:
    from grpo.rewards.classifier import from_name

    return BuiltIn(model := from_name(name), model.require_template, MODEL + model.checksum())


# Each way to write a built-in, and what makes it from the text after the colon.
FORMS: dict[str, Callable[[str], BuiltIn]] = {
    "number": lambda _: BuiltIn(number, require_numbers),
    "number_then_stop": lambda _: BuiltIn(number_then_stop, require_numbers),
    "math": _math,
    "exact": lambda _: BuiltIn(text.exact, text.require_texts),
    "json": lambda _: BuiltIn(text.make_json("")),
    "json:KEYS": lambda keys: BuiltIn(text.make_json(keys)),
    "think": lambda _: BuiltIn(text.think),
    "tag_count": lambda _: BuiltIn(text.tag_count),
    "pattern:REGEX": lambda regex: BuiltIn(text.make_pattern(regex)),
    "length:N": lambda tokens: BuiltIn(text.make_length(tokens)),
    "model:NAME": _model,
    GYM: _gym,
}
# These need more than their spec, so the job makes them.
FROM_THE_JOB = (JUDGE,)


def load_rewards(
    specs: Sequence[str | RewardFunction], made: Mapping[str, BuiltIn] | None = None
) -> dict[str, RewardFunction]:
    """One function for each spec, in order, under the names that the logs use.

    `made` has those of FROM_THE_JOB that the specs name.
    """
    # All before any is loaded, since importing one may change the working directory.
    found = [absolute_spec(spec) if isinstance(spec, str) else _adapt(spec) for spec in specs]
    named = [spec for spec in found if isinstance(spec, str)]
    if twice := [spec for spec in named if named.count(spec) > 1]:
        raise UserError(f"The reward {twice[0]} is given twice. Remove one, or give it a weight.")
    loaded = [_load(spec, made or {}) for spec in found]
    names = {name for name, _ in loaded}
    functions: dict[str, RewardFunction] = {}
    for name, function in loaded:
        if name in functions:
            numbered = (f"{name}_{count}" for count in itertools.count(2))
            name = next(new for new in numbered if new not in functions and new not in names)
        functions[name] = function
    return functions


def absolute_spec(spec: str) -> str:
    """The same reward, named so that it is found from any folder."""
    if spec.startswith(MODEL) and form_of(spec):
        folder = Path(spec.removeprefix(MODEL)).expanduser()
        return f"{MODEL}{folder.absolute()}" if folder.is_dir() else spec
    if form_of(spec):
        return spec
    known = [*FORMS, *FROM_THE_JOB]
    forms = [form for form in known if form.partition(":")[0] == spec.partition(":")[0]]
    if forms:
        raise UserError(f"Write the reward {spec!r} as {' or '.join(forms)}.")
    if not is_target(spec):
        raise UserError(f"Unknown reward {spec!r}. Use {', '.join(known)}, {TARGET_FORMS}.")
    return absolute_target(spec)


def form_of(spec: str) -> str | None:
    """The form that the spec follows, if it names a built-in."""
    if spec in FROM_THE_JOB:
        return spec
    head, _, argument = spec.partition(":")
    fitting = (
        form for form in FORMS if (form.startswith(f"{head}:") if argument else form == spec)
    )
    return next(fitting, None)


def fingerprint(functions: Mapping[str, RewardFunction]) -> dict[str, str]:
    """A hash of each user function's own source, where Python can find it, or of a reward model.

    Call it straight after loading, since the source is read from the file as it is now.
    """
    marks = {name: _fingerprint(function) for name, function in functions.items()}
    return {name: mark for name, mark in marks.items() if mark}


def _fingerprint(function: RewardFunction) -> str:
    if isinstance(function, BuiltIn):
        return function.fingerprint
    source = _source(function)
    return source and hashlib.sha256(source.encode()).hexdigest()[:16]


def _load(spec: object, made: Mapping[str, BuiltIn]) -> tuple[str, RewardFunction]:
    if callable(spec):
        return _name_of(spec), spec
    if not isinstance(spec, str):
        raise UserError(f"The reward {spec!r:.80} is neither a function nor a name.")
    if spec in FROM_THE_JOB:
        return spec, made[spec]
    if form := form_of(spec):
        head, _, argument = spec.partition(":")
        built_in = FORMS[form](argument)
        return _name_of(built_in) if spec.startswith(MODEL) else head, built_in
    if not callable(function := load_target(spec)):
        raise UserError(f"The reward {spec} is {function!r:.80}. Name a function.")
    return spec.rpartition(":")[2], _adapt(function)


def _adapt(function: RewardFunction) -> RewardFunction:
    torch = sys.modules.get("torch")  # whoever holds a model has imported it
    is_module = bool(torch and isinstance(function, torch.nn.Module))
    if not (is_module and hasattr(getattr(function, "config", None), "name_or_path")):
        return function
    from grpo.rewards.classifier import from_module

    return BuiltIn(model := from_module(function), model.require_template)


def _name_of(function: RewardFunction) -> str:
    if isinstance(function, BuiltIn):
        return _name_of(function.function)
    if isinstance(function, functools.partial):
        return _name_of(function.func)
    return str(getattr(function, "__name__", type(function).__name__))


def _source(function: RewardFunction) -> str:
    if isinstance(function, functools.partial):
        # Other values may print an address, which differs in every process.
        settings = [*enumerate(function.args), *sorted(function.keywords.items())]
        plain = [pair for pair in settings if isinstance(pair[1], str | int | float | None)]
        source = _source(function.func)
        return source and f"{source}{plain}"
    # An instance has no source but its class's, and in a notebook only its methods have any.
    for code in (function, type(function), type(function).__call__):
        with suppress(OSError, TypeError, SyntaxError):
            return inspect.getsource(code)
    return ""
