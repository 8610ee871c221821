"""What an Engine must do, with either runner."""

import asyncio
import random
from dataclasses import replace

import pytest
import torch

from grpo.commands.common import emptied_at_error
from grpo.inference.engine import LocalEngine
from grpo.inference.limits import MAX_ROWS
from grpo.inference.padded import PaddedRunner
from grpo.inference.runner import PagedRunner
from grpo.inference.sampling import Generation
from grpo.records import Episode
from grpo.trainer.logprobs import sampler_gap
from grpo.utils import aio
from tiny import BOS, generate_all, nudge, padded_logp, requests, tiny_policy

PROMPTS = [(BOS, 4), (BOS, 5, 6, 7), (BOS, 8)]


@pytest.fixture(params=[PagedRunner, PaddedRunner])
def engine(request):
    return LocalEngine(policy := tiny_policy(), request.param(policy))


def gap(policy, turns):
    episodes = [Episode((turn,)) for turn in turns]
    return sampler_gap(padded_logp(policy, episodes), episodes).max()


def test_requests_of_any_kind_may_come_at_any_time_and_get_the_turns_they_would_alone(engine):
    asked = requests(PROMPTS, 2, 6) + requests(PROMPTS, 1, 3) + requests(PROMPTS, 1, 6, greedy=True)
    asked += requests(PROMPTS, 1, 6, temperature=0.3, top_k=3, stop_token_ids=(4, 5, 6))

    async def late(index):
        await asyncio.sleep(index % 5 / 100)
        return await engine.generate(asked[index])

    turns = aio.run(aio.gather(map(late, range(len(asked)))))
    for turn, request in zip(turns, asked, strict=True):
        alone = asyncio.run(engine.generate(request))
        assert replace(turn, sampler_logp=()) == replace(alone, sampler_logp=())
    assert gap(engine.policy, turns) < 2e-4


def test_new_weights_reach_the_next_turns_and_no_turn_mixes_two_versions(engine):
    old, new = engine.policy.frozen_copy(), tiny_policy()
    nudge(new.model)

    async def around_an_update():
        with engine.session(0):  # which would keep the KV cache
            request = replace(requests(PROMPTS, 1, 9)[1], session=0)
            before = asyncio.create_task(engine.generate(request))
            await asyncio.sleep(0)
            await engine.update_weights(new.trainable().items(), 7)
            return await before, await engine.generate(request)

    before, after = aio.run(around_an_update())
    assert ({*before.versions}, {*after.versions}) == ({0}, {7})
    assert max(gap(old, [before]), gap(new, [after])) < 2e-4 < gap(old, [after])


def test_the_batches_do_not_depend_on_how_long_episodes_take_between_turns(engine, monkeypatch):
    def play(seed):
        batches, rng = [], random.Random(seed)

        def begin(own=engine.runner.begin):
            decoding = own()

            class Noting:
                add = decoding.add

                def step(self):
                    finished = decoding.step()
                    batches.append([(each.request.session, each.logp) for each in finished])
                    return finished

            return Noting()

        async def episode(index, request):
            with engine.session(index):
                for _ in range(1 + index % 4):
                    await asyncio.sleep(rng.random() / 30)
                    turn = await engine.generate(replace(request, session=index))
                    request = replace(request, context_ids=turn.input_ids)

        with monkeypatch.context() as patch:
            patch.setattr(engine, "runner", type("Runner", (), {"begin": staticmethod(begin)}))
            aio.run(aio.gather(map(episode, range(12), requests(PROMPTS, 4, 20, False, (1, 4)))))
        return batches

    assert play(0) == play(1) == play(2)


def test_a_long_turn_does_not_hold_back_the_next_turns_of_the_others():
    engine, order = LocalEngine(policy := tiny_policy(), PagedRunner(policy)), []

    async def episode(index):
        with engine.session(index):
            for tokens in [2, 2, 2] if index else [40]:
                (request,) = requests([(BOS, index)], 1, tokens, stop_token_ids=())
                await engine.generate(replace(request, session=index))
        order.append(index)

    aio.run(aio.gather(map(episode, range(5))))
    assert order[-1] == 0


def test_it_serves_again_after_an_error_or_a_cancellation(engine):
    asked, weight = requests(PROMPTS, 2, 6), engine.policy.model.model.norm.weight.data
    expected, own = generate_all(engine, asked), weight.clone()
    weight.fill_(torch.nan)
    with pytest.raises(Exception, match="not finite"):
        generate_all(engine, asked)
    weight.copy_(own)

    async def gives_up():
        await asyncio.sleep(0)
        raise KeyError

    with pytest.raises(KeyError):
        aio.run(aio.gather([*map(engine.generate, asked), gives_up()]))
    assert generate_all(engine, asked) == expected


def test_it_leaves_the_global_generator_to_the_rewards(engine):
    state = torch.get_rng_state()
    generate_all(engine, requests(PROMPTS, 2, 6))
    assert torch.equal(torch.get_rng_state(), state)


def test_padded_batches_are_of_even_size():
    runner = PaddedRunner(tiny_policy())
    for request in requests([(BOS, 4)], MAX_ROWS + 2, 1):
        runner.add(Generation(request))
    assert [len(runner.take_batch()) for _ in range(2)] == [129, 129]


def test_an_episode_can_leave_its_session_after_an_interrupt_has_freed_the_engine():
    policy = tiny_policy()
    engine = LocalEngine(policy, PagedRunner(policy))
    with engine.session(0), pytest.raises(KeyboardInterrupt), emptied_at_error(engine):
        raise KeyboardInterrupt
    assert not hasattr(engine, "policy")
