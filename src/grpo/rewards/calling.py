"""Call reward functions by TRL's or verl's convention, and call again those that raise."""

import copy
import inspect
import itertools
import math
import random
import sys
import time
from collections import defaultdict
from collections.abc import Callable, Collection, Container, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, TypeVar

import numpy as np

from grpo.data.columns import ABSENT, columns_of, value_at
from grpo.data.images import for_users, with_pil_images
from grpo.errors import UserError
from grpo.records import Episode, ListResult, Row, TrainerState
from grpo.rewards.arguments import (
    ANSWER,
    EPISODES,
    GROUP_IDS,
    SUPPLIED,
    VERL_TEXT,
    Keywords,
    choose_keywords,
)
from grpo.rewards.errors import FAILED as FAILED
from grpo.rewards.errors import Fatal, explain, is_outage, raised
from grpo.rewards.loading import BuiltIn, RewardFunction
from grpo.rewards.relative import is_relative
from grpo.utils import aio
from grpo.utils.process import never_stranded

T = TypeVar("T")
ENVIRONMENTS = "environments"
MAX_REWARD = 1e100  # leaves room to add and square rewards in float64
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
    indices: Sequence[int]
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
        async_by_group: bool = False,
    ) -> None:
        """`datasets` hold all the rows that will be scored. A missing column is refused now.

        With `async_by_group`, an async function gets each group in a call of its own.
        """
        tables = [rows for rows in datasets if rows]
        columns = {column for rows in tables for column in columns_of(rows)}
        if clash := columns & set(SUPPLIED) - {"completion_ids"}:
            raise UserError(
                f"Rename the data column {min(clash)!r}: rewards get an argument of that name."
            )
        self._with_environments, self._async_by_group = with_environments, async_by_group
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
                keywords, rows = self._keywords[name], itertools.chain(*tables)
                try:
                    function.require([replace(row, columns=_cells(keywords, row)) for row in rows])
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

    def built_in(self, kind: type[T]) -> tuple[str, T] | None:
        """The one of this class, if there is one, with its name."""
        ours = ((name, f.function) for name, f in self._functions.items() if isinstance(f, BuiltIn))
        return next(((name, f) for name, f in ours if isinstance(f, kind)), None)

    def answer_for(self, name: str, row: Row) -> Any:
        """What that function gets as `answer`."""
        return _cells(self._keywords[name], row).get(ANSWER)

    def without(self, names: Collection[str]) -> "Rewards":
        """These functions are not called, and leave every answer unscored."""
        rest = copy.copy(self)
        rest._skipped = names
        return rest

    def score(
        self,
        rows: Sequence[Row],
        episodes: Sequence[Episode],
        state: TrainerState,
        group_ids: Sequence[int] = (),
        test: Collection[str] = (),
    ) -> RewardResults:
        """Call every function on the episodes that did not fail. Each has a row and a group id.

        The functions named in `test` are also tested for whether they are relative.
        """
        inputs = _Inputs(rows, episodes, state, group_ids or range(len(rows)))
        unplayed = {index for index, episode in enumerate(episodes) if episode.failure}
        batch = _without(unplayed, range(len(rows)), inputs.group_ids)
        names = [name for name in self.names if batch and name not in self._skipped]
        calls = [call for name in names for call in self._calls(name, batch, inputs)]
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
            if call.could_not_read and len(call.indices) == 1 and call.name in working:
                results.failures[call.indices[0]] = raised(call.name, call.outcome)
        for name in [name for name in names if name in test]:
            scores = [results.rewards[index][name] for index in batch]
            rescore = partial(self._rescore, name, inputs, batch, itertools.count())
            found = is_relative(scores, [inputs.group_ids[index] for index in batch], rescore)
            results.relative.update({} if found is None else {name: found})
        return results

    def _calls(self, name: str, batch: Sequence[int], inputs: _Inputs) -> list[_Call]:
        if self._keywords[name].one_answer:
            return [_Call(name, [index]) for index in dict.fromkeys(batch)]
        if self._async_by_group and inspect.iscoroutinefunction(self._functions[name]):
            groups = itertools.groupby(batch, inputs.group_ids.__getitem__)
            return [_Call(name, list(group)) for _, group in groups]
        return [_Call(name, batch)]

    def _isolated(self, call: _Call, inputs: _Inputs) -> list[_Call]:
        """If it could not read some answers: a failed call for each, and one for the rest."""
        if not call.could_not_read or len(call.indices) == 1:
            return [call]
        self._run(alone := [_Call(call.name, [index]) for index in call.indices], inputs)
        failed = [each for each in alone if each.failed]
        if len(failed) in (0, len(alone)):
            return [call]
        unread = {each.indices[0] for each in failed}
        rest = _Call(call.name, _without(unread, call.indices, inputs.group_ids))
        self._run([rest], inputs)
        return [*failed, rest]

    def _rescore(
        self, name: str, inputs: _Inputs, batch: list[int], seeds: Iterator[int], own: Sequence[int]
    ) -> list[float | None]:
        """Of these members of the batch. What it logs is dropped."""
        with seeded_generators([next(seeds)]):
            self._run(calls := self._calls(name, [batch[i] for i in own], inputs), inputs)
        if any(call.failed for call in calls):
            return [None] * len(own)
        values = [x for call in calls for x in one_for_each(name, call.outcome, len(call.indices))]
        return [as_reward(name, x, inputs.rows[batch[i]]) for i, x in zip(own, values, strict=True)]

    def _run(self, calls: list[_Call], inputs: _Inputs) -> None:
        """Set each one's outcome. The async functions run together, after the others."""
        try:
            for call in calls:
                function, arguments = self._functions[call.name], self._arguments(call, inputs)
                try:
                    with never_stranded():
                        call.outcome = listed(function(**arguments), len(call.indices))
                except Fatal:
                    raise
                except (Exception, SystemExit) as error:
                    call.outcome = error
                    if self._retries is None:
                        return
            pending = [call for call in calls if inspect.isawaitable(call.outcome)]
            if pending:
                with never_stranded():
                    aio.run(aio.gather(map(_await, pending)), is_users=True)
        finally:
            for unstarted in filter(inspect.iscoroutine, (call.outcome for call in calls)):
                unstarted.close()

    def _arguments(self, call: _Call, inputs: _Inputs) -> dict[str, Any]:
        """Copies, so that a function which edits its arguments cannot edit the data."""
        keywords, call.metrics, call.extras = self._keywords[call.name], [], {}
        function, values = self._functions[call.name], []
        for index in call.indices:
            row, episode = inputs.rows[index], inputs.episodes[index]
            own = _episode_values(function, row, episode) | {GROUP_IDS: inputs.group_ids[index]}
            values.append(own | _cells(keywords, row))
        names = (*keywords.supplied, *keywords.columns)
        if keywords.one_answer:
            return {name: copy.deepcopy(values[0][name]) for name in names}
        hooks: dict[str, Any] = {
            "trainer_state": inputs.state,
            "log_metric": lambda name, value: call.metrics.append((name, float(value))),
            "log_extra": lambda column, values: call.extras.setdefault(column, []).extend(values),
        }
        if EPISODES in keywords.supplied:
            hooks[EPISODES] = [inputs.episodes[index] for index in call.indices]
        if self._with_environments:
            hooks[ENVIRONMENTS] = [inputs.episodes[index].environment for index in call.indices]
        return {
            name: hooks[name] if name in hooks else copy.deepcopy([each[name] for each in values])
            for name in names
        }

    def _give_up(self, call: _Call, inputs: _Inputs) -> None:
        """Stop the run or, with retries, say once what the function raises."""
        name, error = call.name, call.outcome

        def on_part(part: range) -> object:
            self._run([again := _Call(name, call.indices[part.start : part.stop])], inputs)
            return again.outcome

        if self._retries is None:
            rows = [inputs.rows[index] for index in call.indices]
            texts = [inputs.episodes[index].completion for index in call.indices]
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
        name, count = call.name, len(call.indices)
        counts_its_own = any(metric == FAILED + name for metric, _ in call.metrics)
        if self._retries is not None and not counts_its_own:
            results.metrics[FAILED + name] += [float(call.failed)] * len(set(call.indices))
        if call.failed:
            values, call.metrics, call.extras = [None] * count, [], {}
        elif self._keywords[name].one_answer:
            score, details = score_and_details(name, call.outcome, rows[call.indices[0]])
            values, call.extras = [score], {key: [value] for key, value in details.items()}
            call.metrics = [(k, float(v)) for k, v in details.items() if isinstance(v, _NUMBERS)]
        else:
            values = one_for_each(name, call.outcome, count)
        for index, value in zip(call.indices, values, strict=True):
            results.rewards[index][name] = as_reward(name, value, rows[index])
        for metric, number in call.metrics:
            results.metrics[metric].append(number)
        for column, extras in call.extras.items():
            for index, extra in zip(call.indices, extras, strict=False):
                results.logged[index].setdefault(column, extra)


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

    Only users' code draws from those. The engine and the order of the rows have their own.
    """
    with ExitStack() as restore:
        restore.callback(random.setstate, random.getstate())
        restore.callback(np.random.set_state, np.random.get_state())
        if torch := sys.modules.get("torch"):
            restore.enter_context(torch.random.fork_rng(devices=[]))
        seed_generators(seeds)
        yield


def seed_generators(seeds: list[int]) -> None:
    random.seed(seed := int(np.random.SeedSequence(seeds).generate_state(1)[0]))
    np.random.seed(seed)
    if torch := sys.modules.get("torch"):
        torch.default_generator.manual_seed(seed)


async def _await(call: _Call) -> None:
    async def result(awaitable: Any) -> Any:
        return listed(await awaitable, len(call.indices))

    awaitable, call.outcome = call.outcome, None
    value, error = await aio.outcome(result(awaitable))
    call.outcome = error or value


def _without(failed: Container[int], indices: Iterable[int], group_ids: Sequence[int]) -> list[int]:
    """Another member of its group replaces each that failed, and a group that has none is left out.

    Rewards written for TRL find the groups by cutting the batch into equal parts.
    """
    batch = []
    for _, members in itertools.groupby(indices, group_ids.__getitem__):
        group = list(members)
        if sound := [index for index in group if index not in failed]:
            batch += [sound[0] if index in failed else index for index in group]
    return batch


def _cells(keywords: Keywords, row: Row) -> dict[str, Any]:
    """The row's entry in each of the columns that a function takes."""
    cells = {}
    for keyword, paths in keywords.columns.items():
        cell = row.columns.get(paths[0])
        if not isinstance(cell, str | int | float):
            found = (value_at(row.columns, path) for path in paths)
            cell = for_users(next((x for x in found if x is not ABSENT), None))
        cells[keyword] = cell
    if keywords.one_answer and cells.get("extra_info", ABSENT) is None:
        cells["extra_info"] = {}
    return cells


def _episode_values(function: RewardFunction, row: Row, episode: Episode) -> dict[str, Any]:
    """One episode's entry in each of the supplied lists."""
    start, text = episode.tagged or (episode.begun, episode.completion)
    is_text = isinstance(row.prompt, str) and not episode.conversation
    messages = episode.messages or [{"role": "assistant", "content": episode.completion}]
    values = {
        "prompts": row.prompt,
        "completions": episode.completion if is_text else messages,
        "completion_ids": list(episode.sampled_ids),
        "completion_texts": text,
        "begun": episode.begun,
        "truncated": episode.truncated,
        VERL_TEXT: episode.completion,
    }
    if not isinstance(function, BuiltIn):
        if episode.conversation:
            values["completions"] = [_with_own_list(with_pil_images(m)) for m in messages]
            values["completion_ids"] = list(episode.conversation.ids or episode.sampled_ids)
    elif episode.tagged and not getattr(function.function, "reads_messages", False):
        values |= {"completions": text, "begun": start}
    return values


def _with_own_list(message: dict[str, Any]) -> dict[str, Any]:
    content = message.get("content")
    return message | {"content": content.items} if isinstance(content, ListResult) else message


def listed(result: Any, count: int) -> Any:
    """As a list, if it is any kind of sequence. A generator does its work only here."""
    if hasattr(result, "tolist"):  # numpy, torch and their kin; a masked entry becomes None
        is_column = tuple(getattr(result, "shape", ())) == (count, 1)
        return (result[:, 0] if is_column else result).tolist()
    unordered = isinstance(result, str | bytes | Mapping | set | frozenset)
    if unordered or inspect.isawaitable(result) or not isinstance(result, Iterable):
        return result
    return list(result if isinstance(result, Sequence) else itertools.islice(result, 2 * count))


def one_for_each(name: str, values: Any, count: int) -> list[Any]:
    if not isinstance(values, list) or len(values) != count:
        got = f"a list of {len(values)}" if isinstance(values, list) else f"{values!r:.80}"
        raise UserError(
            f"The reward {name} returned {got} for {count} completions. "
            "It must return a list with one number for each."
        )
    return values


def score_and_details(name: str, result: Any, row: Row) -> tuple[Any, dict[str, Any]]:
    """Of a verl function, which returns a number or a dict with "score"."""
    if not isinstance(result, Mapping):
        return result, {}
    if "score" not in result:
        raise UserError(
            f"The reward {name} returned the keys {list(result)!r:.80} for an answer to "
            f"{row.source}. Put the reward under the key 'score'."
        )
    return result["score"], {str(key): value for key, value in result.items() if key != "score"}


def as_reward(name: str, value: Any, row: Row) -> float | None:
    if np.ma.isMaskedArray(value) and value.size == 1 and np.ma.is_masked(value):
        return None  # item() would give the hidden value
    try:
        number = value.item() if hasattr(value, "item") else value
        reward = math.nan if number is None else math.fsum([number])  # unlike float(), refuses "1"
    except (TypeError, ValueError, OverflowError, RuntimeError):
        reward = math.inf
    if abs(reward) > MAX_REWARD:
        raise UserError(
            f"The reward {name} returned {value!r:.80} for an answer to {row.source}. "
            f"It must return a number within ±{MAX_REWARD:g}, or None to leave an answer unscored."
        )
    return None if math.isnan(reward) else reward
