"""Which keywords a reward function gets, and which columns fill them."""

import inspect
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from grpo.data.columns import columns_of, find_path, paths_of
from grpo.errors import UserError
from grpo.records import Row
from grpo.rewards.loading import BuiltIn, RewardFunction

SUPPLIED = (
    *("prompts", "completions", "completion_ids", "truncated"),
    *("trainer_state", "log_metric", "log_extra"),
)
# Only for a function that names them. For a user's, a column of the same name wins.
ON_REQUEST = ("begun", "completion_texts")
GROUP_IDS = "group_ids"  # a column wins here too, but **kwargs gets it
EPISODES = "episodes"  # for a built-in that names it
ANSWER = "answer"  # the built-ins' argument, and the default of --answer-column
VERL_TEXT, VERL_ANSWER = "solution_str", "reward_model.ground_truth"
_VERL_COLUMNS = ("data_source", "ground_truth", "extra_info")
_ANYTHING = inspect.signature(lambda **keywords: None)


@dataclass(frozen=True)
class Keywords:
    supplied: list[str]
    columns: dict[str, list[str]]  # the paths of each keyword: files may spell one in their own way
    reads_answer_column: bool
    one_answer: bool  # as in verl, a call gets one answer and not lists


def choose_keywords(
    name: str, function: RewardFunction, datasets: Sequence[Sequence[Row]], answer_column: str
) -> Keywords:
    """It refuses a function that some data set has no column for."""
    outer, inner = (_signature(function, follow) for follow in (False, True))
    # A decorator that names arguments of its own may call the function in quite another way.
    has_own_arguments = outer != inner and _named(outer)
    for signature in (inner, outer) if has_own_arguments else (inner,):
        named = _named(signature)
        one_answer = VERL_TEXT in named and "completions" not in {*named, *_named(outer)}
        supplied = [VERL_TEXT] if one_answer else _accepted(signature, SUPPLIED)
        asked = [keyword for keyword in (*ON_REQUEST, GROUP_IDS) if keyword in named]
        if isinstance(function, BuiltIn):
            asked += [EPISODES] * (EPISODES in named)
        else:
            if not one_answer and all(_accepted(s, [GROUP_IDS]) for s in (signature, outer)):
                asked = list(dict.fromkeys([*asked, GROUP_IDS]))
            asked = [k for k in asked if not any(find_path(rows, k) for rows in datasets)]
        supplied += asked
        columns: dict[str, list[str]] = {}
        problem, reads_answer = None, False
        for rows in datasets:
            found = _match(signature, function, rows, answer_column, one_answer)
            answers = find_path(rows, answer_column)
            reads_answer |= any(p == answers for k, p in found.items() if one_answer or k in named)
            for keyword, path in found.items():
                columns[keyword] = list(dict.fromkeys([*columns.get(keyword, []), path]))
            try:
                for each in (signature, outer):
                    each.bind(**dict.fromkeys([*supplied, *found]))
            except TypeError as error:
                problem = problem or _no_column(
                    name, function, error, rows, answer_column, one_answer
                )
        if not problem:
            return Keywords(supplied, columns, reads_answer, one_answer)
    raise UserError(problem)


def _no_column(
    name: str,
    function: RewardFunction,
    error: TypeError,
    rows: Sequence[Row],
    answer_column: str,
    one_answer: bool,
) -> str:
    if isinstance(function, BuiltIn) or str(error).endswith(("'answer'", "'ground_truth'")):
        paths = paths_of(rows)
        wanted = VERL_ANSWER if one_answer and answer_column == ANSWER else answer_column
        return (
            f"The reward {name} needs the column {wanted!r}, and there are only {paths!r:.400} at "
            f"{rows[0].source}. Name the one with the answer, as in --answer-column "
            f"{VERL_ANSWER if VERL_ANSWER in paths else 'NAME'}"
        )
    return (
        f"The reward {name} cannot be called: {error}. It can take "
        f"{VERL_TEXT if one_answer else 'prompts, completions'} and the data's other columns: "
        f"{columns_of(rows)} at {rows[0].source}. Rename the column or the argument."
    )


def _signature(function: RewardFunction, follow_wrapped: bool) -> inspect.Signature:
    try:
        return inspect.signature(function, follow_wrapped=follow_wrapped)
    except (ValueError, TypeError):  # compiled code may not say
        return _ANYTHING


def _named(signature: inspect.Signature) -> list[str]:
    parameters = signature.parameters.values()
    return [p.name for p in parameters if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)]


def _accepted(signature: inspect.Signature, keywords: Sequence[str]) -> list[str]:
    takes_all = any(p.kind is p.VAR_KEYWORD for p in signature.parameters.values())
    return [keyword for keyword in keywords if takes_all or keyword in _named(signature)]


def _match(
    signature: inspect.Signature,
    function: RewardFunction,
    rows: Sequence[Row],
    answer_column: str,
    one_answer: bool,
) -> dict[str, str]:
    """Keyword -> path. Only an exact column replaces what a partial has set."""
    named, bound = _named(signature), getattr(function, "keywords", None)
    if one_answer:  # it gets what verl passes, and other columns only by name
        exact, supplied = [], [VERL_TEXT]
        named = list(dict.fromkeys([*named, *_accepted(signature, _VERL_COLUMNS)]))
    else:
        exact, supplied = _accepted(signature, columns_of(rows)), list(SUPPLIED)
    is_ours = isinstance(function, BuiltIn)
    found = {column: column for column in exact if column not in supplied and not is_ours}
    supplied += (*ON_REQUEST, GROUP_IDS, EPISODES) if is_ours else ()
    places = {ANSWER: [answer_column] if is_ours else [ANSWER, answer_column]}
    if one_answer:
        places["ground_truth"] = [VERL_ANSWER, "ground_truth", answer_column]
    settled = {*found, *supplied, *(bound if isinstance(bound, Mapping) else ())}
    for keyword in [keyword for keyword in named if keyword not in settled]:
        paths = (find_path(rows, place) for place in places.get(keyword, [keyword]))
        if path := next(filter(None, paths), None):
            found[keyword] = path
        elif one_answer and keyword == "extra_info":  # verl passes an empty one
            found[keyword] = keyword
    return found
