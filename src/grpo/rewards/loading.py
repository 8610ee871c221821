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
from types import ModuleType
from typing import Any

from grpo.errors import UserError
from grpo.records import Row
from grpo.rewards import text
from grpo.rewards.number import number, number_then_stop, require_numbers
from grpo.rewards.symbolic import MathReward
from grpo.system.userfiles import import_file

RewardFunction = Callable[..., Any]

FORMS = (
    *("number", "number_then_stop", "math", "exact", "json", "json:KEYS", "think"),
    *("pattern:REGEX", "length:N", "model:NAME"),
)


@dataclass(frozen=True)
class BuiltIn:
    """One of our own functions, and the check that its rows must pass."""

    function: RewardFunction
    require: Callable[[Sequence[Row]], None] = lambda rows: None

    def __call__(self, **arguments: Any) -> Any:
        return self.function(**arguments)

    @property
    def __wrapped__(self) -> RewardFunction:  # where inspect finds the signature
        return self.function


def load_rewards(specs: Sequence[str | RewardFunction]) -> dict[str, RewardFunction]:
    """One function for each spec, in order, under the names that the logs use."""
    named = [absolute_spec(spec) for spec in specs if isinstance(spec, str)]
    if twice := [spec for spec in named if named.count(spec) > 1]:
        raise UserError(f"The reward {twice[0]} is given twice. Remove one, or give it a weight.")
    modules = functools.cache(import_file)  # a file runs once, however many functions it gives
    loaded = [_load(spec, modules) for spec in specs]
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
    where, what = _split(spec)
    if isinstance(where, Path):
        return f"{where}:{what}"
    if where == "model" and (folder := Path(what).expanduser()).is_dir():
        return f"model:{folder.absolute()}"
    return spec


def fingerprint(functions: Mapping[str, RewardFunction]) -> dict[str, str]:
    """A hash of each user function's own source, where Python can find it.

    Call it straight after loading, since the source is read from the file as it is now.
    """
    sources = {name: _source(f) for name, f in functions.items() if not isinstance(f, BuiltIn)}
    return {
        name: hashlib.sha256(source.encode()).hexdigest()[:16]
        for name, source in sources.items()
        if source
    }


def _split(spec: str) -> tuple[Path | str, str]:
    """(a built-in's name, its argument) or (a file, a name in it)."""
    head, _, argument = spec.partition(":")
    forms = [form for form in FORMS if form.partition(":")[0] == head]
    if any(":" in form if argument else form == spec for form in forms):
        return head, argument
    file, _, name = spec.rpartition(":")
    if file.endswith(".py"):
        return Path(file).expanduser().absolute(), name
    if forms:
        raise UserError(f"Write the reward {spec!r} as {' or '.join(forms)}.")
    raise UserError(f"Unknown reward {spec!r}. Use {', '.join(FORMS)} or FILE.py:NAME.")


def _load(spec: object, modules: Callable[[Path], ModuleType]) -> tuple[str, RewardFunction]:
    if callable(spec):
        function = _adapt(spec)
        return _name_of(function), function
    if not isinstance(spec, str):
        raise UserError(f"The reward {spec!r:.80} is neither a function nor a name.")
    where, what = _split(absolute_spec(spec))
    if isinstance(where, str):
        function = _built_in(where, what)
        return _name_of(function) if where == "model" else where, function
    callables = {key: value for key, value in vars(modules(where)).items() if callable(value)}
    if what not in callables:
        raise UserError(f"{where} has no function {what!r}. It has: {list(callables)}.")
    return what, _adapt(callables[what])


def _built_in(name: str, argument: str) -> BuiltIn:
    match name:
        case "number":
            return BuiltIn(number, require_numbers)
        case "number_then_stop":
            return BuiltIn(number_then_stop, require_numbers)
        case "math":
            return BuiltIn(math := MathReward(), math.require_formulas)
        case "exact":
            return BuiltIn(text.exact, text.require_texts)
        case "json":
            return BuiltIn(text.make_json(argument))
        case "think":
            return BuiltIn(text.think)
        case "pattern":
            return BuiltIn(text.make_pattern(argument))
        case "length":
            return BuiltIn(text.make_length(argument))
    from grpo.rewards.classifier import from_name

    return BuiltIn(model := from_name(argument), model.require_template)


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
