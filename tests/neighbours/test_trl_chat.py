"""Over the chat templates that TRL ships: the ids trained on, and what rewards and tools receive.

TRL's own trainer is the oracle. Both trainers are handed the same sampled ids. Wherever they may
differ, the test says how, and names the reason that docs/prompts.md gives.
"""

import copy
import re
import tempfile
from contextlib import nullcontext
from dataclasses import dataclass, field
from functools import cache, lru_cache
from pathlib import Path
from types import SimpleNamespace

import pytest
import trl
from datasets import Dataset
from transformers.utils import get_json_schema
from trl.chat_template_utils import supports_tool_calling

from chat_models import ANSWER, NAMES, THOUGHT, ChatModel, has_parser, source, switches
from grpo.chat.demonstrations import demonstrated
from grpo.chat.renderer import Renderer
from grpo.chat.tool_parser import ToolParser
from grpo.config.settings import Config
from grpo.errors import UserError
from grpo.records import Row, SamplingParams, TrainerState, Turn
from grpo.rewards.calling import Rewards
from grpo.rewards.loading import load_rewards
from grpo.rollout.collector import Collector, MultiTurn, RolloutOptions
from grpo.rollout.loading import load_harness
from grpo.rollout.session import SessionSettings
from grpo.utils.distributed import World
from tiny import tiny_model

pytestmark = pytest.mark.filterwarnings("ignore:You are using 'environment_factory'")

DOCS = (Path(__file__).parents[2] / "docs/prompts.md").read_text(encoding="utf-8")
ROOM = 20_000
MODEL = tiny_model(max_position_embeddings=ROOM)
CHAT = [{"role": "user", "content": "What is 3 + 4?"}]
COLUMNS = {"answer": 7, "extra": {"tags": ["a"], "level": None}}
SAID = {"role": "assistant", "content": ANSWER}
ARGUMENTS = {"code": "12", "count": 12, "sizes": [1, 2], "rush": False}
EMPTY_THOUGHT = re.compile(r"(<think>)?\s*</think>|<\|channel>thought\s*<channel\|>")

chat_model = cache(ChatModel)
MODELS = [(n, on) for n in NAMES for on in ((True, False) if switches(n) else (None,))]
WITH_TOOLS = [(n, on) for n, on in MODELS if "tool_calls" in source(n)]
# One of each way to write a call.
FEW = [("qwen2_5", None), ("qwen3_5_think", True), ("glm4moe", True), ("llama3_1", None)]


def documented(reason):
    assert f"| {reason} |" in DOCS


# Playing an episode in either trainer


@dataclass
class Played:
    contexts: list = field(default_factory=list)  # of each turn
    trained: list = field(default_factory=list)
    ends: set = field(default_factory=set)
    reward: dict = field(default_factory=dict)  # the arguments of a reward
    calls: list = field(default_factory=list)  # those of the tool, and of reset
    scores: dict = field(default_factory=dict)


class Recorder:
    """Users' code, which notes what it is given."""

    played, result, observation = Played(), None, None

    @classmethod
    def start(cls, result=None, observation=None):
        cls.played, cls.result, cls.observation = Played(), result, observation
        return cls.played


def reward(**arguments):
    Recorder.played.reward = arguments
    return [0.0] * len(arguments["prompts"])


def order(code: str, count: int, sizes: list[int], rush: bool, note: str | None = None):
    """Order.

    Args:
        code: A.
        count: B.
        sizes: C.
        rush: D.
        note: E.
    """
    Recorder.played.calls.append(repr([code, count, sizes, rush, note]))
    if isinstance(Recorder.result, Exception):
        raise Recorder.result
    return Recorder.result


class Shop:
    def reset(self, **row):
        Recorder.played.calls.append(repr(sorted(row.items())))
        return Recorder.observation


@cache
def trl_settings():
    sizes = {"num_generations": 2, "per_device_train_batch_size": 2, "max_completion_length": ROOM}
    return trl.GRPOConfig(tempfile.gettempdir(), use_cpu=True, bf16=False, report_to=[], **sizes)


@lru_cache(4)
def trl_trainer(name, parses, with_tools, environment):
    model = chat_model(name, True)
    MODEL.generation_config.eos_token_id = list(model.listed_ends)
    return trl.GRPOTrainer(
        MODEL,
        reward,
        trl_settings(),
        Dataset.from_list([{"prompt": CHAT}]),
        processing_class=copy.copy(model.with_parser if parses else model.tokenizer),
        tools=[order] if with_tools else None,
        environment_factory=environment,
    )


def in_trl(model, parses, replies, environment=None, **returns):
    trainer = trl_trainer(model.name, parses, len(replies) > 1, environment)
    played, script = Recorder.start(**returns), iter(replies)

    def generate(contexts, *_, **__):
        played.contexts.append(tuple(contexts[0]))
        reply = next(script)
        return [list(reply) for _ in contexts], None, None

    trainer.chat_template_kwargs, trainer._generate_single_turn = model.options, generate
    batch = trainer._generate_and_score_completions([{"prompt": CHAT} | COLUMNS for _ in "ab"])
    mask = batch["completion_mask"] * batch.get("tool_mask", 1)
    played.trained = batch["completion_ids"][0][mask[0].bool()].tolist()
    played.ends, played.calls = set(trainer.eos_token_ids), played.calls[::2]
    return played


class ScriptedEngine:
    session = nullcontext

    def __init__(self, replies, ends, played):
        self._script, self._ends, self._contexts = iter(replies), ends, played.contexts

    async def generate(self, request):
        self._contexts.append(request.context_ids)
        ids = tuple(next(self._script))
        ending = "end_token" if ids[-1] in self._ends else "length"
        return Turn(request.context_ids, ids, (), ending)


def in_grpo(model, parses, replies, environment=None, **returns):
    tokenizer, row = model.with_parser if parses else model.tokenizer, Row(CHAT, COLUMNS, "row 1")
    played, loop = Recorder.start(**returns), None
    if len(replies) > 1:
        loop = load_harness(Config(tool_isolation="thread"), [row], [order], environment, None)
    renderer = Renderer(tokenizer, True, options=model.options, tools_for=loop and loop.tools_for)
    prompt = renderer.encode(row)
    played.ends = {*model.listed_ends, tokenizer.eos_token_id, *renderer.end_of_turn_ids([prompt])}
    functions = load_rewards([reward, "exact", "number", "think"])
    rewards = Rewards(functions, [row], with_environments=bool(environment))
    engine, multi_turn = ScriptedEngine(replies, played.ends, played), None
    if loop:
        (parser := ToolParser(renderer, played.ends)).require_tools()
        multi_turn = MultiTurn(loop, SessionSettings(parser, tokenizer, 5, None), 1)
    params = SamplingParams(ROOM, stop_token_ids=tuple(played.ends))
    collector = Collector(engine, renderer, params, rewards, (), None, World(), multi_turn)
    (group,) = collector.collect([prompt], RolloutOptions(1, TrainerState(0, 1, 0))).groups
    (episode,) = group.episodes
    assert not episode.failure
    played.trained, played.scores = list(episode.sampled_ids), episode.rewards
    return played


def require_same(ours, theirs, but=()):
    assert (ours.trained, ours.ends, ours.calls) == (theirs.trained, theirs.ends, theirs.calls)
    assert ours.contexts[0] == theirs.contexts[0]
    assert "contexts" in but or ours.contexts == theirs.contexts
    assert ours.reward.keys() - theirs.reward.keys() == {"truncated", "group_ids"}
    for name, values in theirs.reward.items():
        if name == "environments":
            assert type(ours.reward[name][0]) is type(values[0])
        elif isinstance(values, list) and name not in but:
            assert ours.reward[name][0] == values[0], name
        else:
            assert name in ours.reward


def with_parsers(models):
    """With TRL's `response_template` if it has one, and for a first revision also without."""
    cases = [(name, on, has_parser(name)) for name, on in models]
    return cases + [(name, on, False) for name, on, parses in cases if parses and is_first(name)]


def is_first(name):
    return not re.search(r"_v\d", name)


def calling(**arguments):
    function = {"name": "order", "arguments": ARGUMENTS | arguments}
    return SAID | {"content": "", "tool_calls": [{"type": "function", "function": function}]}


def call_and_answer(model, **arguments):
    tools, call = [get_json_schema(order)], calling(**arguments)
    later = [*CHAT, call, {"role": "tool", "name": "order", "content": "?"}]
    return [model.would_sample(CHAT, call, tools), model.would_sample(later, SAID, tools)]


# One turn


def require_same_answer(model, ours, theirs):
    (mine,), (other,) = ours.reward["completions"][0], theirs.reward["completions"][0]
    require_same(ours, theirs, but=["completions"])
    if mine == other:
        return
    if other["content"] == mine["content"] + model.text(ours.trained[-1:]):
        documented("An end token that is not special")
    else:
        documented("Special tokens in a reply")
        assert mine["content"] in model.text(ours.trained)
        deleted = model.tokenizer.decode(model.ids(mine["content"]), skip_special_tokens=True)
        assert mine | {"content": deleted} == other
        assert THOUGHT in deleted


@pytest.mark.parametrize(("name", "thinking", "parses"), with_parsers(MODELS))
def test_an_answer(name, thinking, parses):
    model = chat_model(name, thinking)
    replies = [model.would_sample(CHAT, SAID)]
    ours = in_grpo(model, parses, replies)
    require_same_answer(model, ours, in_trl(model, parses, replies))
    thought, found, _ = model.text(replies[0]).partition(THOUGHT)
    assert (ours.scores["exact"], ours.scores["think"]) == (1, bool(found))

    if found:
        replies = [model.ids(f"{thought}{THOUGHT}, so maybe {ANSWER}")]
        ours = in_grpo(model, parses, replies)
        require_same_answer(model, ours, in_trl(model, parses, replies))
        assert ours.scores["number"] == 0


# Tools


@pytest.mark.parametrize(("name", "thinking", "parses"), with_parsers(WITH_TOOLS))
def test_a_tool_call(name, thinking, parses):
    model, result = chat_model(name, thinking), {"id": 5}
    if not supports_tool_calling(model.tokenizer):
        with pytest.raises(UserError, match=r"chat template|does not know"):
            in_grpo(model, parses, [[0], [0]])
        return
    replies = call_and_answer(model)
    if "Order." not in model.render(CHAT, [get_json_schema(order)]):
        documented("A template that does not show tools")
        with pytest.raises(UserError, match="cannot take tools"):
            in_grpo(model, parses, replies)
        return
    if not parses and re.search("gemma|gptoss|muse|inkling|deepseek", name):
        documented("A form of call that only TRL knows")
        with pytest.raises(UserError, match="response_template"):
            in_grpo(model, parses, replies)
        return

    ours = in_grpo(model, parses, replies, result=result)
    assert (ours.calls, ours.scores["exact"]) == ([repr([*ARGUMENTS.values(), None])], 1)
    if not model.with_parser:  # TRL refuses this template
        return
    theirs = in_trl(model, True, replies, result=result)
    answer, other = (each.reward["completions"][0][-1] for each in (ours, theirs))
    if not parses and answer["content"] != other["content"]:
        documented("White space around an episode's content")
        answer["content"] = answer["content"].strip()
    require_same(ours, theirs, but=["contexts"])
    if ours.contexts != theirs.contexts:
        documented("A thought that the template drops")
        served = [*CHAT, *ours.reward["completions"][0][:2]]
        text = model.render(served, [get_json_schema(order)], add_generation_prompt=True)
        assert model.text(ours.contexts[1]) == text
        assert squeezed(text) == squeezed(model.text(theirs.contexts[1]))


def squeezed(text):
    return "".join(EMPTY_THOUGHT.sub("", text).split())


WRITTEN = [
    {"count": "12"},
    {"count": "12.0"},
    {"count": "twelve"},
    {"count": "007"},
    {"code": '{"a": 1}'},
    {"code": "a\n  b", "sizes": "12"},
    {"sizes": "[1, 2]"},
    {"rush": "True"},
    {"rush": 1},
    {"note": None},
    {"note": "12"},
    {"unknown": 1},
]


@pytest.mark.parametrize("arguments", WRITTEN, ids=str)
@pytest.mark.parametrize(("name", "thinking"), FEW)
def test_a_tools_arguments(name, thinking, arguments):
    model = chat_model(name, thinking)
    replies = call_and_answer(model, **arguments)
    theirs = in_trl(model, True, replies)
    for parses in (False, True):
        require_same(in_grpo(model, parses, replies), theirs)


RESULTS = [None, 5, 0.5, "", "a\nb", (5,), {"a": [1]}, {3}, KeyError("a"), ValueError("No.")]
LISTS = [[], [(5,)], ["a", "b"], [{"a": None}], [{"type": "text", "text": "a"}]]


@pytest.mark.parametrize("result", RESULTS + LISTS, ids=repr)
@pytest.mark.parametrize(("name", "thinking"), [("qwen3", True), ("llama3_1", None)])
def test_a_tools_result(name, thinking, result):
    model = chat_model(name, thinking)
    replies = call_and_answer(model)
    ours, theirs = (play(model, True, replies, result=result) for play in (in_grpo, in_trl))
    require_same(ours, theirs, but=["contexts", "completion_ids"] if result in LISTS else [])
    if ours.contexts != theirs.contexts:
        documented("A tool's list")
        shown = "a" if result == LISTS[-1] else str(result)
        assert ours.contexts == in_trl(model, True, replies, result=shown).contexts


@pytest.mark.parametrize("observation", [None, " Go.", [{"type": "text", "text": " Go."}]], ids=str)
@pytest.mark.parametrize(("name", "thinking"), [("qwen3_5_think", True), ("glm4moe", True)])
def test_an_environment(name, thinking, observation):
    model = chat_model(name, thinking)
    given = model, True, call_and_answer(model), Shop
    require_same(in_grpo(*given, observation=observation), in_trl(*given, observation=observation))


# A warm start


def warm_start_cases():
    calls = [(n, on) for n, on in WITH_TOOLS if is_first(n) and not n.startswith("deepseek")]
    kinds = [(*m, False) for m in MODELS] + [(*m, True) for m in calls]
    return [(*kind, thinks) for kind in kinds for thinks in (False, True)]


@pytest.mark.parametrize(("name", "thinking", "calls", "thinks"), warm_start_cases())
def test_a_warm_start(name, thinking, calls, thinks):
    model, tools = chat_model(name, thinking), [get_json_schema(order)] if calls else None
    thought = dict.fromkeys(("reasoning_content", "thinking"), THOUGHT) if thinks else {}
    message = (calling() if calls else SAID) | thought
    example = {"prompt": CHAT, "completion": [message]}
    theirs = "".join(
        trl.apply_chat_template(example, model.tokenizer, tools, **model.options).values()
    )
    asked = model.render(CHAT, tools, add_generation_prompt=True)

    renderer = Renderer(model.tokenizer, True, options=model.options | {"tools": tools})
    prompt = renderer.encode(Row(CHAT, {"answer": 7}, "row 1"))
    policy = SimpleNamespace(end_ids=tuple(sorted(model.ends)), text_config=MODEL.config)
    is_closed = re.search(rf"({EMPTY_THOUGHT.pattern})\s*\Z", asked)
    try:
        (group,) = demonstrated([prompt], {0: [message]}, renderer, policy, 1.0)
    except UserError:
        documented("A demonstrated thought with no place")
        assert thinks
        assert is_closed or THOUGHT not in theirs
        return
    (turn,) = group.episodes[0].turns
    ours = model.text(turn.context_ids + turn.text_ids)
    assert model.text(turn.context_ids) == asked
    assert [id_ for id_ in turn.sampled_ids if id_ in model.ends] == [turn.sampled_ids[-1]]
    assert (THOUGHT in ours, bool(thinks and is_closed)) == (thinks, False)
    if not calls:
        rewards = Rewards(load_rewards(["exact"]), [prompt.row])
        scored = rewards.score(
            [prompt.row], [renderer.episode(prompt, turn)], TrainerState(0, 1, 0)
        )
        assert scored.rewards == [{"exact": 1}]

    # TRL goes on past the token at which the model stops.
    last = theirs.rindex("rush" if calls else ANSWER)
    ends = [theirs.find(model.text([id_]), last) for id_ in model.ends]
    stop = min((place for place in ends if place > 0), default=len(theirs))
    assert calls or theirs[stop:].startswith(model.text(turn.sampled_ids[-1:])) or not theirs[stop:]
    theirs = theirs[:stop]
    if thinks and THOUGHT not in theirs:
        documented("A demonstrated thought that the template drops")
        ours = ours.replace(THOUGHT, "")
    elif ours != theirs:
        documented("The start of a demonstration")
        assert not (thinks and theirs.startswith(asked))
    assert squeezed(ours) == squeezed(theirs)
