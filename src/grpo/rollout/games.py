"""Environments with `reset` and `step`: what gymnasium's and TextArena's methods take and give.

These run in the episode's worker. Neither library is imported: each is known by its interface.
"""

import inspect
import re
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import numpy as np

from grpo.errors import UserError
from grpo.rollout.harness import call_with, taken_by
from grpo.rollout.host import CallError
from grpo.rollout.tool_results import tool_schema

Invoke = Callable[[str, Callable[[], Any]], Any]  # `Host.invoke`

STEP_RESULT = "(observation, reward, terminated, truncated, info)"
_NOT_TEXT_SPACES = ("Discrete", "MultiDiscrete", "MultiBinary", "Box", "Dict", "Tuple")


class Game:
    """As in gymnasium, and in gym before it."""

    is_single_use = False

    def __init__(self, environment: Any, invoke: Invoke) -> None:
        self._environment, self._host_invoke = environment, invoke

    @property
    def name(self) -> str:
        return type(getattr(self._environment, "unwrapped", self._environment)).__name__

    def keywords(self) -> inspect.Signature:
        """Those that its reset takes. A gymnasium wrapper would pass any others on, and fail."""
        signature = inspect.signature(self._environment.reset)
        if not _is_gymnasium(self._environment):
            return signature
        named = [p for p in signature.parameters.values() if p.kind is not p.VAR_KEYWORD]
        seed = inspect.Parameter("seed", inspect.Parameter.KEYWORD_ONLY, default=None)
        return inspect.Signature([*(p for p in named if p.name != "seed"), seed])

    def check(self) -> None:
        space = type(getattr(self._environment, "action_space", None))
        if space.__module__.startswith("gym") and space.__name__ in _NOT_TEXT_SPACES:
            raise UserError(
                f"The actions of {self.name} are {space.__name__}, and a model's reply is text. "
                "Wrap it in an ActionWrapper that reads the text, with a Text action_space."
            )

    def reset(self, offered: Mapping[str, Any]) -> Any:
        """The first observation."""
        taken = taken_by(self.keywords(), offered)
        value = self._invoke("reset", partial(call_with, self._environment.reset, taken))
        has_info = isinstance(value, tuple) and len(value) == 2
        return value[0] if has_info and isinstance(value[1], Mapping | None) else value

    def step(self, action: str) -> tuple[Any, Any, bool]:
        """(observation, reward, whether the game is over)"""
        value = self._invoke("step", partial(self._environment.step, action))
        if not is_step_result(value):
            raise UserError(
                f"{self.name}.step returned {value!r:.80}. A game's step returns {STEP_RESULT}, "
                "or (observation, reward, done, info). If step is a tool, give it type hints, and "
                "a docstring with its argument under 'Args:'."
            )
        has_truncated = len(value) == 5 or isinstance(value[-1], bool | np.bool_)
        return value[0], value[1], any(value[2 : 3 + has_truncated])

    def _invoke(self, method: str, call: Callable[[], Any]) -> Any:
        return self._host_invoke(f"{self.name}.{method}", call)


class TextArenaGame(Game):
    is_single_use = True  # its wrappers keep the earlier games' messages through a reset
    name = "TextArena"

    def keywords(self) -> inspect.Signature:
        return inspect.Signature()

    def check(self) -> None:
        try:
            self.reset({"seed": 0})
        except CallError as error:
            raise UserError(f"{error.for_user} Choose a game for one player.") from None

    def reset(self, offered: Mapping[str, Any]) -> Any:
        if str(players := offered.get("num_players") or 1) != "1":
            raise UserError(f"A row has num_players {players}. Only games for one player train.")
        self._seen = ""
        self._invoke("reset", partial(self._environment.reset, num_players=1, seed=offered["seed"]))
        return self._observe()

    def step(self, action: str) -> tuple[Any, Any, bool]:
        is_over, _ = self._invoke("step", partial(self._environment.step, action))
        if not is_over:
            return self._observe(action), None, False
        outcome = self._invoke("close", self._environment.close)
        rewards = outcome[0] if isinstance(outcome, tuple) else outcome
        return None, rewards[0], True

    def _observe(self, action: str = "") -> Any:
        """Most wrappers give the whole game so far, of which the chat has all but the end."""
        player, shown = self._invoke("get_observation", self._environment.get_observation)
        if isinstance(shown, list):  # without a wrapper: (sender, text, kind) of each new message
            return "\n".join(text for sender, text, *_ in shown if sender != player)
        new, self._seen = shown.removeprefix(self._seen), shown
        new = re.sub(rf"\A\n\[[^]\n]+\] \[?{re.escape(action)}\]?\n", "", new)  # the move, echoed
        return new.strip() or shown.strip()


def game_type(environment: Any, is_scored: bool) -> type[Game] | None:
    """None if it has no `step`, or if that is a tool. `is_scored`: the job has another reward."""
    if not callable(step := getattr(environment, "step", None)):
        return None
    takes = inspect.signature(environment.reset).parameters
    if "num_players" in takes and hasattr(environment, "get_observation"):
        return TextArenaGame
    if _is_gymnasium(environment):
        return Game
    try:
        (signature := inspect.signature(step)).bind("")
    except TypeError:
        return None
    try:
        tool_schema(step)
    except UserError:
        return Game
    returns_tuple = re.match(r"(?i)(typing\.|<class ')?tuple\b", str(signature.return_annotation))
    is_tool = hasattr(type(environment), "get_reward") or (is_scored and not returns_tuple)
    return None if is_tool else Game


def is_step_result(value: Any) -> bool:
    if not (isinstance(value, tuple) and 3 <= len(value) <= 5):
        return False
    return isinstance(value[2], int | np.bool_) and value[2] in (True, False)


def _is_gymnasium(environment: Any) -> bool:
    packages = {kind.__module__.partition(".")[0] for kind in type(environment).__mro__}
    return bool(packages & {"gymnasium", "gym"})
