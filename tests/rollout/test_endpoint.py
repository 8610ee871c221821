"""Agents that use the official client, against the endpoint that the trainer starts."""

import asyncio
import collections
import contextlib
import functools
import json
import math
import multiprocessing
import os
import signal
import threading
import time
from pathlib import Path
from typing import Literal
from unittest import mock
from urllib.error import HTTPError
from urllib.request import ProxyHandler, build_opener

import openai
import pydantic
import pytest

import grpo
from commands import metrics, outcome
from grpo.rollout.endpoint import MAX_BODY_BYTES
from grpo.run import health
from scripted import (
    TOKENIZER,
    call,
    digit,
    in_turn,
    is_first,
    last_digit,
    note,
    notes,
    sampled_tokens,
    samples,
    train,
    warnings,
)
from tiny import read_jsonl

HTTP = openai.DefaultHttpxClient(trust_env=False)  # shared, since each takes 30 ms to build
LOOK = {"type": "function", "function": {"name": "look", "parameters": {"type": "object"}}}
UNENFORCEABLE = {"response_format": {"type": "json_schema", "json_schema": {"schema": {"not": {}}}}}
SMALL = {"prompts_per_step": 1, "eval_data": [{"prompt": "a"}]}


def client(base_url):
    return openai.OpenAI(base_url=base_url, api_key="none", max_retries=0, http_client=HTTP)


with contextlib.suppress(TypeError):  # imported once, and not again in every episode's process
    client("").responses.create(unknown=client("").chat.completions)


def ask(base_url, *texts, **options):
    messages = [{"role": ("user", "assistant")[n % 2], "content": t} for n, t in enumerate(texts)]
    return client(base_url).chat.completions.create(model="any", messages=messages, **options)


def said(base_url, *texts, **options):
    return ask(base_url, *texts, **options).choices[0].message.content


def simple(prompt, base_url):
    return float(said(base_url, prompt))


@pytest.mark.parametrize("stream", [False, True])
def test_an_agent_with_tools_is_trained_on_the_ids_that_were_sampled(stream, speak, capsys):
    contexts = speak(in_turn(call("look", key="a"), digit))

    def agent(prompt, answer, base_url, model):
        api, messages = client(base_url), [{"role": "user", "content": prompt}]
        assert [each.id for each in api.models.list()] == [model]

        def complete():
            asked = {"model": model, "messages": messages, "tools": [LOOK], "temperature": 0}
            if not stream:
                return api.chat.completions.create(**asked)
            with api.chat.completions.stream(**asked, stream_options={"include_usage": True}) as s:
                return s.get_final_completion()

        first = complete()
        (choice,) = first.choices
        (made,) = choice.message.tool_calls
        assert choice.finish_reason == "tool_calls"
        assert json.loads(made.function.arguments) == {"key": "a"}
        assert first.usage.completion_tokens == sampled_tokens(call("look", key="a"))
        messages += [
            choice.message,
            {"role": "tool", "tool_call_id": made.id, "content": "<|end|>"},
        ]
        return float(complete().choices[0].message.content)

    found = train(agent=agent)
    assert all(sample["reward"] == float(sample["completion"]) for sample in found)
    assert [m["role"] for m in found[0]["messages"]] == ["assistant", "tool", "assistant"]
    longest = max(contexts, key=len)
    assert f"{call('look', key='a')}<|end|>\n<|user|>t:<|end|><|end|>\n" in TOKENIZER.decode(
        longest
    )
    assert longest.count(TOKENIZER.convert_tokens_to_ids("<|end|>")) == 4
    assert metrics()[0]["sampler_gap"] < 1e-5
    assert capsys.readouterr().err.count("asks for a temperature") == 1


@pytest.mark.parametrize("way", ["history", "previous_response_id", "stream"])
def test_the_responses_api_gives_the_run_that_chat_completions_give(way, speak):
    contexts = speak(in_turn("So." + call("look", key="a") + call("look", key="b"), digit))

    def by_chat(prompt, base_url, model):
        create = functools.partial(
            client(base_url).chat.completions.create, model=model, tools=[LOOK]
        )
        messages = [{"role": "system", "content": "Hi."}, {"role": "user", "content": prompt}]
        messages.append(first := create(messages=messages).choices[0].message)
        for made in first.tool_calls:
            messages.append({"role": "tool", "tool_call_id": made.id, "content": "<|end|>"})
        return float(create(messages=messages).choices[0].message.content)

    def by_responses(prompt, base_url, model):
        api, tools = client(base_url).responses, [{"type": "function", **LOOK["function"]}]

        def create(**asked):
            asked |= {"model": model, "tools": tools, "instructions": "Hi."}
            if way != "stream":
                return api.create(**asked)
            with api.stream(**asked) as stream:
                deltas = [e.delta for e in stream if e.type == "response.output_text.delta"]
                assert "".join(deltas) == stream.get_final_response().output_text
                return stream.get_final_response()

        first = create(input=prompt)
        calls = [{"call_id": made.call_id, "output": "<|end|>"} for made in first.output[1:]]
        results = [each | {"type": "function_call_output"} for each in calls]
        if way == "previous_response_id":
            return float(create(input=results, previous_response_id=first.id).output_text)
        earlier = [{"role": "user", "content": prompt}, *first.output]
        return float(create(input=earlier + results).output_text)

    expected = train(agent=by_chat, out="by-chat", **SMALL)
    seen, contexts[:] = sorted(contexts), []
    assert train(agent=by_responses, **SMALL) == expected
    assert sorted(contexts) == seen
    assert {(sample["turns"], sample["tool_calls"]) for sample in expected} == {(2, 2)}


class Pick(pydantic.BaseModel):
    side: Literal["a", "b"]


@pytest.mark.parametrize("way", ["response_format", "text_format", "tool_choice"])
def test_a_random_model_gives_the_clients_typed_output_and_trains_on_it(way):
    def agent(prompt, base_url, model):
        api, messages = client(base_url), [{"role": "user", "content": prompt}]
        if way == "text_format":
            response = api.responses.parse(model=model, input=prompt, text_format=Pick)
            return float(response.output_parsed.side == "a")
        asked = {"model": model, "messages": messages, "logprobs": True, "top_logprobs": 2}
        if way == "response_format":
            (choice,) = api.chat.completions.parse(**asked, response_format=Pick).choices
            pick = choice.message.parsed
        else:
            asked |= {"tools": [openai.pydantic_function_tool(Pick)], "tool_choice": "required"}
            (choice,) = api.chat.completions.parse(**asked).choices
            pick = choice.message.tool_calls[0].function.parsed_arguments
        # Only the grammar leaves the two sides all of the probability.
        sides = [
            sum(math.exp(each.logprob) for each in token.top_logprobs)
            for token in choice.logprobs.content
            if {each.token for each in token.top_logprobs} == {"a", "b"}
        ]
        assert sides == [pytest.approx(1)]
        return float(pick.side == "a")

    found = train(agent=agent, **SMALL, group_size=6, temperature=9)  # for both sides
    assert {(sample.get("failure"), sample["reward"]) for sample in found} == {(None, 0), (None, 1)}
    assert metrics()[0]["sampler_gap"] < 1e-5 < metrics()[0]["grad_norm"]


@pytest.mark.parametrize("isolation", ["process", "thread"])
@pytest.mark.parametrize("named", [True, False])
def test_a_kept_client_works_by_the_models_name_or_stops_the_run(isolation, named, speak):
    speak(digit)
    kept = functools.cache(lambda: client(os.environ["OPENAI_BASE_URL"]))

    def agent(prompt, base_url, model):
        os.environ["OPENAI_BASE_URL"] = base_url
        reply = kept().responses.create(model=model if named else "any", input=prompt)
        note(model)
        return float(reply.output_text)

    settings = {"agent": agent, "tool_isolation": isolation, **SMALL}
    with mock.patch.dict(os.environ):
        if not named:
            with pytest.raises(grpo.UserError, match="share a client, or OPENAI_BASE_URL"):
                train(**settings)
            return
        found = train(**settings)
    assert all(s["turns"] == 1 and s["opening"][0]["content"] == s["prompt"] for s in found)
    assert len(set(notes())) == len(notes()) > len(found)


def test_threads_that_all_call_the_last_address_stop_the_run(speak):
    speak(digit)
    addresses, together = [], threading.Barrier(2)

    def agent(prompt, base_url):
        addresses.append(base_url)
        together.wait(10)
        return simple(prompt, addresses[-1])

    rows = {"eval_data": [{"prompt": "a"}, {"prompt": "b"}]}
    with pytest.raises(grpo.UserError, match="no call of the agent reached its own episode"):
        train(agent=agent, tool_isolation="thread", **rows)


def test_parallel_calls_and_a_rewritten_history_are_one_episode_and_resume_exactly(speak):
    speak(digit)

    async def agent(prompt, base_url):
        parts = [asyncio.to_thread(said, base_url, f"{prompt} {part}") for part in "ab"]
        first, second = await asyncio.gather(*parts)
        await asyncio.to_thread(said, base_url, f"So far: {first}", second, "And now?")

    settings = {"agent": agent, "reward": last_digit, "prompts_per_step": 1, "lora_rank": 2}
    found = train(**settings, steps=2, out="whole")
    assert [sample["turns"] for sample in found] == [3] * 6
    assert metrics("whole")[0]["trained_tokens"] == 3 * 3 * 2
    assert "never varies" not in warnings("whole").replace("last_digit never varies", "")
    train(**settings, steps=1, out="parts")
    train(**settings, steps=2, out="parts", resume=True)
    whole, parts = outcome("whole"), outcome("parts")
    assert [name for name in whole if whole[name] != parts[name]] == []


def test_stop_and_max_tokens_are_honoured(speak):
    contexts = speak(lambda context, rng: "one, two, three")

    def agent(prompt, base_url):
        stopped = ask(base_url, prompt, stop=["wo,"]).choices[0]
        short = ask(base_url, prompt, stopped.message.content, "On.", max_tokens=3).choices[0]
        found = [(each.message.content, each.finish_reason) for each in (stopped, short)]
        return found == [("one, t", "stop"), ("one", "length")]

    assert {(sample["reward"], sample["truncated"]) for sample in train(agent=agent)} == {
        (1, False)
    }
    assert "<|assistant|>one, t<|end|>\n" in TOKENIZER.decode(contexts[-1])


def test_a_reply_that_the_client_gave_up_on_is_no_turn(speak, capsys):
    gave_up = multiprocessing.get_context("fork").Event()
    speak(lambda context, rng: str(int(gave_up.wait(20))))

    def agent(prompt, base_url):
        if not gave_up.is_set():
            with pytest.raises(openai.APITimeoutError):
                ask(base_url, "slow", timeout=0.5)
            time.sleep(0.2)  # for the server to notice
            gave_up.set()
        return simple(prompt, base_url)

    train(agent=agent, eval_data=[{"prompt": "a"}], max_turns=1)
    before, _ = read_jsonl(Path("run/eval_samples.jsonl"))
    assert (before["turns"], before["reward"], before["opening"][0]["content"]) == (1, 1, "a")
    assert "gave up waiting" in capsys.readouterr().err


def post(url, body):
    try:
        return build_opener(ProxyHandler({})).open(url, body, timeout=20).status, None
    except HTTPError as error:
        return error.code, json.load(error)["error"]["message"]


def test_what_cannot_be_honoured_or_has_a_wrong_address_is_refused(speak):
    speak(digit)
    earlier, checked = [], []
    image = [{"type": "image_url", "image_url": {"url": "data:,"}}]
    options = [{"n": 2}, {"top_p": 0.5}, {"top_logprobs": 21}, {"tool_choice": "required"}]
    options += [{"response_format": {"type": "grammar"}}, {"extra_body": {"top_k": 5}}]

    def agent(prompt, base_url):
        assert base_url.startswith("http://127.0.0.1:")
        if len(earlier) == 2 and is_first("checked"):
            for given in options:
                with pytest.raises(openai.BadRequestError, match="cannot be honoured"):
                    ask(base_url, prompt, **given)
            with pytest.raises(openai.BadRequestError, match="fetches nothing"):
                ask(base_url, image)
            route, root = f"{base_url}/chat/completions", base_url.rsplit("/", 2)[0]
            assert post(route, b"[1")[0] == post(route, b'{"messages": []}')[0] == 400
            assert "POST embeddings is not served" in post(f"{base_url}/embeddings", b"{}")[1]
            status, words = post(route, b" " * (MAX_BODY_BYTES + 1))
            assert (status, words[:24]) == (413, "The body is over 64 MiB.")
            for secret in ("0" * 32, earlier[0].split("/")[3], ""):
                assert post(f"{root}/{secret}/v1/chat/completions", b"{}")[0] == 404
            checked.append(True)
        reward = float(said(base_url, prompt, n=1, top_p=1, user="me"))
        earlier.append(base_url)
        return reward

    assert [sample.get("failure") for sample in train(agent=agent)] == [None] * 6
    assert checked
    assert len(set(earlier)) == len(earlier)


def forever(base_url):
    while True:
        said(base_url, "again")


def stubborn(base_url):
    while True:
        with contextlib.suppress(openai.BadRequestError):
            said(base_url, "again")


def then(fault):
    """It gets a reply first."""
    return lambda url: simple("a", url) * 0 or fault()


def refuses_connections():
    raise ConnectionRefusedError


@pytest.mark.parametrize(
    ("fault", "ending", "scored", "words"),
    [
        (lambda url: 1 / 0, "failed", False, "raised ZeroDivisionError"),
        (lambda url: 1.0, "failed", False, "got no reply from the model"),
        (lambda url: time.sleep(30), "failed", False, "neither ended nor called the model"),
        (lambda url: asyncio.sleep(30), "failed", False, "neither ended nor called the model"),
        (then(refuses_connections), "failed", False, "and go unscored"),
        (then(lambda: 1 / 0), "failed", True, "test_endpoint.py, line"),
        (then(lambda: time.sleep(30)), "failed", True, "counts against the model"),
        (lambda url: said(url, "a", said(url, "a")), "failed", True, "counts against the model"),
        (lambda url: said(url, said(url, "a"), **UNENFORCEABLE), "failed", False, "be enforced"),
        (forever, "max_turns", True, "counts against the model"),
        (stubborn, "max_turns", True, ""),
        (lambda url: said(url, "a") + said(url, "a" * 3000), "context", True, ""),
    ],
)
def test_only_a_failure_that_no_reply_can_have_caused_is_unscored(
    fault, ending, scored, words, speak
):
    speak(digit)

    def agent(prompt, base_url):
        return fault(base_url) if prompt == "a" else simple(prompt, base_url)

    rows = {"data": [{"prompt": "a"}, {"prompt": "b"}], "eval_data": [{"prompt": "c"}]}
    found = train(agent=agent, reward=last_digit, **rows, tool_timeout=2, max_turns=2)
    lowest = min(sample["reward"] for sample in found if sample["prompt"] == "b")
    for sample in found:
        assert sample["ending"] == (ending if sample["prompt"] == "a" else "finished")
        if sample["prompt"] == "a":
            assert sample["reward"] < lowest if scored else sample["reward"] is None
    assert words in warnings()


def test_agents_that_wait_for_each_others_resource_go_on(speak):
    speak(digit)
    pool = multiprocessing.get_context("fork").Semaphore(2)

    def agent(prompt, base_url):
        with pool:
            return simple(prompt, base_url)

    found = train(agent=agent, tool_timeout=8, prompts_per_step=1, eval_data=[{"prompt": "a"}])
    assert [sample["ending"] for sample in found] == ["finished"] * 3


def test_all_that_agents_add_to_their_records_arrives(speak):
    speak(digit)
    by_prompt = collections.defaultdict(list)

    def agent(prompt, base_url):
        by_prompt[prompt].append(reward := simple(prompt, base_url))
        return reward

    for sample in train(agent=agent):
        by_prompt[sample["prompt"]].remove(sample["reward"])


def test_an_agent_that_holds_the_interpreter_is_stopped(speak):
    speak(digit)

    def agent(prompt, base_url):
        return simple(prompt, base_url) + (prompt == "a" and sum(range(10**13)))

    rows = {"data": [{"prompt": "a"}, {"prompt": "b"}], "eval_data": [{"prompt": "c"}]}
    found = train(agent=agent, **rows, tool_timeout=2, group_size=2)
    assert {(s["prompt"], s["ending"]) for s in found} == {("a", "failed"), ("b", "finished")}


def parses(prompt, base_url):
    return float(int(said(base_url, prompt)) == 1)


def one_of(*replies):
    return lambda context, rng: replies[rng.integers(len(replies))]


@pytest.mark.parametrize("method", ["grpo", "dr_grpo", "rloo", "dapo"])
def test_a_reply_that_crashes_the_agent_ranks_below_a_wrong_one(method, speak):
    speak(one_of("1", "2", "oops"))
    found = train(agent=parses, group_size=12, method=method)
    for group in (found[:12], found[12:]):
        advantage = {sample["completion"]: sample["advantage"] for sample in group}
        assert advantage["oops"] < advantage["2"] < advantage["1"]


def test_a_reply_that_is_truncated_and_crashes_the_agent_counts_as_truncated(speak):
    speak(one_of("1", "x" * 20))
    found = train(agent=parses, group_size=6, max_new_tokens=8)
    assert {("failure" in s, s["truncated"]) for s in found} == {(True, True), (False, False)}


@pytest.mark.parametrize("retries", [None, 0])
def test_a_reward_gets_whole_groups_though_some_episodes_failed(retries, speak):
    batches = []

    def agent(prompt, base_url):
        return parses(prompt, base_url) if retries is None else bool(said(base_url, prompt))

    def reads(prompts, completions):
        scores = [int(messages[-1]["content"]) for messages in completions]
        batches.extend([prompts] * (len(prompts) > 2))
        return scores

    rows = {"data": [{"prompt": "a"}, {"prompt": "b"}], "eval_data": [{"prompt": "c"}]}
    speak(lambda context, rng: "1" if "c" in context[-30:] else one_of("1", "2", "oops")(0, rng))
    found = train(agent=agent, reward=reads, group_size=6, reward_retries=retries, **rows)
    assert any("failure" in sample for sample in found)
    assert {"".join(batch) for batch in batches} in ({"a" * 6 + "b" * 6}, {"b" * 6 + "a" * 6})


def test_an_agent_that_returns_none_leaves_a_ranking_reward_without_a_verdict(speak):
    speak(digit)

    def agent(prompt, base_url):
        said(base_url, prompt)

    def rank(completions):
        values = last_digit(completions)
        return [sum(other < value for other in values) for value in values]

    train(agent=agent, reward=rank)
    assert json.loads(Path("run/eval.json").read_text())["verdict"] == "no verdict"


def test_a_failure_reward_is_what_a_crash_gets(speak):
    speak(one_of("1", "2", "oops"))
    found = train(agent=parses, group_size=6, failure_reward=-0.25)
    assert {s["completion"]: s["reward"] for s in found} == {"1": 1, "2": 0, "oops": -0.25}


@pytest.mark.parametrize(
    ("first", "last", "verdict"), [("oops", "2", "better"), ("2", "oops", "worse")]
)
@pytest.mark.usefixtures("scores_stand")
def test_crashes_count_in_the_verdict_even_if_every_row_has_one(first, last, verdict, speak):
    speak(lambda context, rng: last if os.path.exists("run/metrics.jsonl") else first)
    train(agent=parses, eval_data=[{"prompt": f"{n}+"} for n in range(12)])
    result = json.loads(Path("run/eval.json").read_text())
    assert (result["verdict"], result["rows"]) == (verdict, 12)


def test_an_agent_that_never_stops_failing_ends_the_run(speak, monkeypatch):
    monkeypatch.setattr(health, "FAILING_STEPS", 6)
    speak(one_of("oops"))
    train(agent=parses, steps=9, prompts_per_step=1, group_size=2, beta=0)
    assert len(metrics()) == 6
    assert "Every episode has failed for 6 steps" in warnings()


@pytest.mark.parametrize("interrupted", [False, True])
def test_a_stop_in_a_later_step_keeps_the_finished_ones(interrupted, speak):
    speak(digit)
    if threading.current_thread() is not threading.main_thread():
        pytest.skip("signals reach only the main thread")
    trainer = os.getpid()

    def agent(prompt, base_url):
        if os.path.exists("run/metrics.jsonl"):
            if interrupted and is_first("signal"):
                os.kill(trainer, signal.SIGINT)
            time.sleep(interrupted)
            raise OSError("the service is down")
        return simple(prompt, base_url)

    with pytest.raises(KeyboardInterrupt if interrupted else grpo.UserError) as stop:
        train(agent=agent, steps=3)
    assert interrupted or "Every episode failed" in str(stop.value)
    assert len(samples()) == 6
    assert os.path.isdir("run/checkpoint/step-1")


@pytest.mark.parametrize(
    ("agent", "words"),
    [
        (lambda question: 1, "missing a required argument: 'question'"),
        (lambda base_url: said(base_url, "a"), "It must return a number"),
        (lambda base_url: said(base_url, "a") and None, "rewards were None"),
        (lambda: 1, "got no reply from the model"),
    ],
)
def test_an_agent_that_cannot_work_is_refused_before_the_first_step(agent, words, speak):
    speak(digit)
    with pytest.raises(grpo.UserError, match=words):
        train(agent=agent)
    assert not os.path.exists("run")
