"""Call reward functions by TRL's or verl's convention, and call again those that raise."""

import copy
import inspect
import itertools
import random
import sys
import time
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np

from grpo.data.columns import columns_of
from grpo.errors import UserError
from grpo.records import Episode, Row, TrainerState
from grpo.rewards.arguments import ANSWER, SUPPLIED, choose_keywords, episode_values
from grpo.rewards.errors import explain, raised
from grpo.rewards.failures import is_outage, with_stand_ins
from grpo.rewards.loading import BuiltIn, RewardFunction
from grpo.rewards.relative import is_relative
from grpo.rewards.results import as_reward, listed, one_for_each, score_and_details
from grpo.rewards.waiting import wait
from grpo.utils.workdir import never_stranded

FAILED = "failed/"  # starts the logged metric of the share of answers that a reward raised on
ENVIRONMENTS = "environments"
FIRST_PAUSE, LONGEST_PAUSE = 0.5, 30.0  # seconds before a retry; each pause doubles the last
# What code raises for a text that it cannot read.
_UNREADABLE = (
    *(ValueError, LookupError, TypeError, AttributeError, ArithmeticError),
    *(SyntaxError, AssertionError),
)
_NUMBERS = (int, float, np.bool_, np.integer, np.floating)


class RewardError(UserError):
    """A reward function raised."""

    may_need_groups = False  # it gets several answers at once, and no service was down


@dataclass(frozen=True)
class RewardResults:
    rewards: list[dict[str, float | None]]  # for each episode, by function
    logged: list[dict[str, Any]]  # for each episode, what the functions passed to log_extra
    metrics: dict[str, list[float]]  # what they passed to log_metric
    failures: dict[int, str] = field(default_factory=dict)  # by episode: it made a function raise
    relative: dict[str, bool] = field(default_factory=dict)  # as in Rollouts


@dataclass
class _Call:
    """One function on some of the episodes, with what its latest attempt gave and logged."""

    name: str
    places: Sequence[int]
    outcome: Any = None  # the result, or the exception
    metrics: list[tuple[str, float]] = field(default_factory=list)
    extras: dict[str, list[Any]] = field(default_factory=dict)

    @property
    def failed(self) -> bool:
        return isinstance(self.outcome, BaseException)

    @property
    def could_not_read(self) -> bool:
        return isinstance(self.outcome, _UNREADABLE) and not is_outage(self.outcome)


@dataclass(frozen=True)
class _Inputs:
    rows: Sequence[Row]
    episodes: Sequence[Episode]
    state: TrainerState
    environments: Sequence[Any]
    group_ids: Sequence[int]


class Rewards:
    def __init__(
        self,
        functions: Mapping[str, RewardFunction],
        *datasets: Sequence[Row],
        answer_column: str = ANSWER,
        retries: int | None = None,
        warn: Callable[[str], None] = lambda message: None,
        with_environments: bool = False,
    ) -> None:
        """`datasets` hold all the rows that will be scored. A missing column is refused now."""
        tables = [rows for rows in datasets if rows]
        columns = {column for rows in tables for column in columns_of(rows)}
        if clash := columns & set(SUPPLIED) - {"completion_ids"}:
            raise UserError(
                f"Rename the data column {min(clash)!r}: rewards get an argument of that name."
            )
        self._with_environments = with_environments
        if with_environments:  # offered as a column is, and filled in at each call
            extra = {ENVIRONMENTS: None}
            tables = [
                [replace(row, columns=row.columns | extra) for row in rows] for rows in tables
            ]
        self._functions, self._retries, self._warn = functions, retries, warn
        self._warned: set[tuple[str, type]] = set()
        self._skipped: Collection[str] = ()
        self._keywords = {
            name: choose_keywords(name, function, tables, answer_column)
            for name, function in functions.items()
        }
        self.reads_answer_column = any(k.reads_answer_column for k in self._keywords.values())
        for name, function in functions.items():
            if isinstance(function, BuiltIn):
                values, rows = self._keywords[name].values, itertools.chain(*tables)
                try:
                    function.require([replace(row, columns=values(row)) for row in rows])
                except UserError as error:  # it knows the column only as its argument
                    named = str(error).replace(f": {ANSWER!r}", f": {answer_column!r}", 1)
                    raise UserError(named) from None

    @property
    def names(self) -> list[str]:
        return list(self._keywords)

    @property
    def has_users_code(self) -> bool:
        return not all(isinstance(function, BuiltIn) for function in self._functions.values())

    @property
    def may_be_relative(self) -> list[str]:
        """Users' functions that get several answers at once."""
        own = [name for name in self.names if not isinstance(self._functions[name], BuiltIn)]
        return [name for name in own if not self._keywords[name].one_answer]

    def without(self, names: Collection[str]) -> "Rewards":
        """These functions are not called, and leave every answer unscored."""
        rest = copy.copy(self)
        rest._skipped = names
        return rest

    def split_by_waiting(self) -> tuple["Rewards", "Rewards"]:
        """(the async functions, the others)"""
        parts = copy.copy(self), copy.copy(self)
        for part, wanted in zip(parts, (True, False), strict=True):
            part._keywords = {
                name: keywords
                for name, keywords in self._keywords.items()
                if inspect.iscoroutinefunction(self._functions[name]) == wanted
            }
        return parts

    def score(
        self,
        rows: Sequence[Row],
        episodes: Sequence[Episode],
        state: TrainerState,
        environments: Sequence[Any] = (),
        group_ids: Sequence[int] = (),
        test: Collection[str] = (),
    ) -> RewardResults:
        """Call every function on all the episodes. The other lists have an entry for each.

        The functions named in `test` are also tested for whether they are relative.
        """
        inputs = _Inputs(rows, episodes, state, environments, group_ids or range(len(rows)))
        calls: list[_Call] = []
        for name in [name for name in self.names if name not in self._skipped]:
            size = 1 if self._keywords[name].one_answer else len(rows)
            calls += [_Call(name, range(i, i + size)) for i in range(0, len(rows), size)]
        self._run(calls, inputs)
        for attempt in range(self._retries or 0):
            if failed := [call for call in calls if call.failed]:
                time.sleep(min(FIRST_PAUSE * 2**attempt, LONGEST_PAUSE))
                self._run(failed, inputs)
        if self._retries is not None:
            calls = [part for call in calls for part in self._isolated(call, inputs)]
        for call in [call for call in calls if call.failed]:
            self._give_up(call, inputs)

        unscored = [dict[str, float | None].fromkeys(self.names) for _ in rows]
        results = RewardResults(unscored, [{} for _ in rows], defaultdict(list))
        working = {call.name for call in calls if not call.failed}
        for call in calls:
            self._record(call, rows, results)
            if call.could_not_read and len(call.places) == 1 and call.name in working:
                results.failures[call.places[0]] = raised(call.name, call.outcome)
        for name in [name for name in self.names if name in test]:
            scores = [rewards[name] for rewards in results.rewards]
            rescore = partial(self._rescore, name, inputs, itertools.count())
            found = is_relative(scores, group_ids, rescore)
            results.relative.update({} if found is None else {name: found})
        return results

    def _isolated(self, call: _Call, inputs: _Inputs) -> list[_Call]:
        """If it could not read some answers: a failed call for each, and one for the rest."""
        if not call.could_not_read or len(call.places) == 1:
            return [call]
        self._run(alone := [_Call(call.name, [place]) for place in call.places], inputs)
        failed = [each for each in alone if each.failed]
        if len(failed) in (0, len(alone)):
            return [call]
        unread = {each.places[0] for each in failed}
        groups = itertools.groupby(call.places, inputs.group_ids.__getitem__)
        places = [place for _, group in groups for place in with_stand_ins(list(group), unread)]
        self._run([rest := _Call(call.name, places)], inputs)
        return [*failed, rest]

    def _rescore(
        self, name: str, inputs: _Inputs, seeds: Iterator[int], places: Sequence[int]
    ) -> list[float | None]:
        """What it logs is dropped."""
        with seeded_generators([next(seeds)]):
            self._run([call := _Call(name, places)], inputs)
        if call.failed:
            return [None] * len(places)
        values = zip(places, one_for_each(name, call.outcome, len(places)), strict=True)
        return [as_reward(name, value, inputs.rows[place]) for place, value in values]

    def _run(self, calls: list[_Call], inputs: _Inputs) -> None:
        """Set each one's outcome. The async functions run together, after the others."""
        try:
            for call in calls:
                function, arguments = self._functions[call.name], self._arguments(call, inputs)
                try:
                    with never_stranded():
                        call.outcome = listed(function(**arguments), len(call.places))
                except (Exception, SystemExit) as error:
                    call.outcome = error
                    if self._retries is None:
                        return
            pending = [call for call in calls if inspect.isawaitable(call.outcome)]
            with never_stranded():
                outcomes = wait([_awaited(call) for call in pending])
            for call, outcome in zip(pending, outcomes, strict=True):
                call.outcome = outcome
        finally:
            for unstarted in filter(inspect.iscoroutine, (call.outcome for call in calls)):
                unstarted.close()

    def _arguments(self, call: _Call, inputs: _Inputs) -> dict[str, Any]:
        """Copies, so that a function which edits its arguments cannot edit the data."""
        keywords, call.metrics, call.extras = self._keywords[call.name], [], {}
        function, values = self._functions[call.name], []
        for place in call.places:
            row, episode = inputs.rows[place], inputs.episodes[place]
            values.append(episode_values(function, row, episode) | keywords.values(row))
        names = (*keywords.supplied, *keywords.columns)
        if keywords.one_answer:
            return {name: copy.deepcopy(values[0][name]) for name in names}
        hooks: dict[str, Any] = {
            "trainer_state": inputs.state,
            "log_metric": lambda name, value: call.metrics.append((name, float(value))),
            "log_extra": lambda column, values: call.extras.setdefault(column, []).extend(values),
        }
        if self._with_environments:
            hooks[ENVIRONMENTS] = [inputs.environments[place] for place in call.places]
        return {
            name: hooks[name] if name in hooks else copy.deepcopy([each[name] for each in values])
            for name in names
        }

    def _give_up(self, call: _Call, inputs: _Inputs) -> None:
        """Stop the run or, with retries, say once what the function raises."""
        name, error = call.name, call.outcome

        def on_part(part: range) -> object:
            self._run([again := _Call(name, call.places[part.start : part.stop])], inputs)
            return again.outcome

        if self._retries is None:
            rows = [inputs.rows[place] for place in call.places]
            texts = [inputs.episodes[place].completion for place in call.places]
            as_text = self._keywords[name].one_answer
            stop = RewardError(explain(name, error, on_part, rows, texts, as_text))
            stop.may_need_groups = name in self.may_be_relative and not is_outage(error)
            raise stop from error
        if (name, type(error)) not in self._warned:
            self._warned.add((name, type(error)))
            self._warn(
                f"{raised(name, error)} --reward-retries {self._retries} did not get past it, so "
                "an answer that it cannot read counts as a failure, and any other goes unscored."
            )

    def _record(self, call: _Call, rows: Sequence[Row], results: RewardResults) -> None:
        name, count = call.name, len(call.places)
        if self._retries is not None:
            results.metrics[FAILED + name] += [float(call.failed)] * len(set(call.places))
        if call.failed:
            values, call.metrics, call.extras = [None] * count, [], {}
        elif self._keywords[name].one_answer:
            score, details = score_and_details(name, call.outcome, rows[call.places[0]])
            values, call.extras = [score], {key: [value] for key, value in details.items()}
            call.metrics = [(k, float(v)) for k, v in details.items() if isinstance(v, _NUMBERS)]
        else:
            values = one_for_each(name, call.outcome, count)
        for place, value in zip(call.places, values, strict=True):
            results.rewards[place][name] = as_reward(name, value, rows[place])
        for metric, number in call.metrics:
            results.metrics[metric].append(number)
        for column, extras in call.extras.items():
            for place, extra in zip(call.places, extras, strict=False):
                results.logged[place].setdefault(column, extra)


def require_answer_read(answer_column: str, *rewards: Rewards) -> None:
    if answer_column != ANSWER and not any(each.reads_answer_column for each in rewards):
        raise UserError(
            f"No reward reads --answer-column {answer_column!r}. It is for number, math and "
            "exact, and for an argument `answer` or `ground_truth` that has no column of its "
            "own. Leave it out, or use such a --reward."
        )


@contextmanager
def seeded_generators(seeds: list[int]) -> Iterator[None]:
    """Seed the global generators for a while, so that a reward's draws depend on no earlier call.

    Only users' code draws from those. The sampler and the order of the rows have their own.
    """
    seed = int(np.random.SeedSequence(seeds).generate_state(1)[0])
    with ExitStack() as restore:
        restore.callback(random.setstate, random.getstate())
        restore.callback(np.random.set_state, np.random.get_state())
        random.seed(seed)
        np.random.seed(seed)
        if torch := sys.modules.get("torch"):
            restore.enter_context(torch.random.fork_rng(devices=[]))
            torch.default_generator.manual_seed(seed)
        yield


async def _awaited(call: _Call) -> Any:
    awaitable, call.outcome = call.outcome, None
    return listed(await awaitable, len(call.places))
