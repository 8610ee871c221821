"""`grpo.Policy` in a user's own loop. Its oracles are `grpo.train` and the model's own forward."""

import copy
import gc
import pickle
import re
import runpy
import subprocess
import sys
import weakref
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

import grpo
from commands import USUAL
from grpo.trainer.learner import Learner
from tiny import chat_tokenizer, nudge, read_jsonl, save_tiny, tiny_model

ROW_COUNT = 40
EXAMPLES = Path(__file__).parents[2] / "examples/own_loop"
PROMPTS = ["1?", "22?"]
pytestmark = pytest.mark.usefixtures("workplace")


def make(model="tiny", **changes):
    usual = {"device": "cpu", "precision": "float32", "max_new_tokens": 4, "group_size": 3}
    return grpo.Policy(model, **usual | changes)


def digits(groups):
    return [[sum(map(str.isdigit, each.text)) / 4 for each in group] for group in groups]


def ones(groups):
    return [[1.0] * len(group) for group in groups]


def weights(folder):
    return {k: x for file in Path(folder).glob("*.safetensors") for k, x in load_file(file).items()}


def take_gradient(model):
    found = torch.cat([w.grad.flatten() for w in model.parameters() if w.grad is not None])
    model.zero_grad()
    return found


def own_logp(model, sample, temperature=1.0):
    ids, count = torch.tensor([sample.prompt_ids + sample.token_ids]), len(sample.token_ids)
    table = (model(ids).logits[0, -count - 1 : -1] / temperature).log_softmax(dim=-1)
    return table[range(count), sample.token_ids].double()


@pytest.mark.parametrize(
    ("shared", "passes"),
    [
        ({}, 1),
        ({"lr": 1e-2}, 3),  # so that tokens are clipped
        ({"lr": 1e-3, "lora_rank": 2, "temperature": 0.7, "top_k": 50}, 1),
        ({"lr": 1e-3, "lora_rank": 2, "base_precision": "nf4"}, 1),
        ({"lr": 1e-3, "objective": {"aggregation": "constant"}, "max_grad_norm": 0}, 1),
    ],
)
def test_a_loop_gives_the_weights_of_train(shared, passes, monkeypatch):
    monkeypatch.setattr("grpo.run.setup.FULL_LR", 0.05)  # a default rate that must be cut
    steps = 3 if passes == 1 else 1  # a loop's seeds count optimiser steps
    fixed = {"steps": steps, "shuffle": False, "eval_data": [{"prompt": "a?"}, {"prompt": "b?"}]}
    grpo.train(**USUAL | shared | fixed, updates_per_batch=passes)
    policy, texts = make(max_new_tokens=None, **shared), []
    for step in range(steps):
        groups = policy.sample([f"{4 * step + n}?" for n in range(4)], 8, max_new_tokens=4)
        texts += [each.text for group in groups for each in group]
        for _ in range(passes):
            metrics = policy.forward_backward(groups, grpo.group_advantages(digits(groups)))
            metrics |= policy.optim_step()
    ours, theirs = weights(policy.save("out")), weights("run/model")
    assert texts == [line["completion"] for line in read_jsonl(Path("run/samples.jsonl"))]
    assert ours.keys() == theirs.keys()
    assert all(torch.equal(ours[name], theirs[name]) for name in ours)
    assert (metrics["clip_fraction"] > 0) == (passes > 1)
    assert shared or metrics["lr"] < 0.05


def test_train_runs_on_the_same_class(monkeypatch):
    monkeypatch.setattr(grpo.Policy, "optim_step", lambda *_, **__: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        grpo.train(**USUAL)


@pytest.mark.parametrize("family", ["llama", "gpt2", "lfm2", "stablelm"])
def test_uneven_groups_with_advantages_for_tokens_give_the_plain_gradient(family):
    save_tiny("other", family)
    policy = make("other", beta=0, temperature=0.8, memory_budget=1e-6)
    plain = AutoModelForCausalLM.from_pretrained("other").eval()

    @settings(max_examples=6, suppress_health_check=list(HealthCheck))
    @given(st.lists(st.integers(0, 3), min_size=1, max_size=3).filter(any), st.integers(0, 99))
    def check(sizes, seed):
        rng = np.random.default_rng(seed)
        groups = [policy.sample([f"{n}?"], 3, n + 2)[0][:size] for n, size in enumerate(sizes)]
        advantages = [
            [rng.normal(size=len(s.token_ids) if rng.random() < 0.7 else ()) for s in group]
            for group in groups
        ]
        policy.forward_backward(groups, advantages)
        for group, own in zip(groups, advantages, strict=True):
            for sample, advantage in zip(group, own, strict=True):
                gain = (own_logp(plain, sample, 0.8) * torch.as_tensor(advantage)).mean()
                (-gain / sum(sizes)).backward()
        found, expected = take_gradient(policy.model), take_gradient(plain)
        torch.testing.assert_close(found, expected, atol=1e-5, rtol=1e-3)

    check()


def test_a_loss_fn_may_hold_tensors_of_the_batch_and_calls_add_up():
    policy = make()
    groups = policy.sample(PROMPTS)
    scale = torch.arange(6.0)[:, None]

    def loss(logp, old_logp, ref_logp, advantages, mask):
        return -(scale * logp * mask).sum() / mask.sum()

    policy.forward_backward(groups, ones(groups), loss_fn=loss)
    once = take_gradient(policy.model)
    for objective in ({"aggregation": "token_mean"}, grpo.Objective(aggregation="token_mean")):
        policy.forward_backward(groups, scale.view(2, 3), objective=objective)
    torch.testing.assert_close(take_gradient(policy.model), 2 * once, atol=1e-5, rtol=1e-3)


def test_samples_first_trained_after_an_update_are_clipped_against_the_weights_that_drew_them():
    policy = make(beta=0)
    first, later = policy.sample(PROMPTS)
    policy.forward_backward([first], ones([first]))
    policy.optim_step(lr=1e-2)
    (now,) = policy.logprobs([later])
    ratios = np.exp(np.concatenate([a - b.logprobs for a, b in zip(now, later, strict=True)]))
    metrics = policy.forward_backward([later], ones([later]))
    assert metrics["ratio_max"] == pytest.approx(ratios.max(), rel=1e-4)
    assert abs(ratios.max() - 1) > 0.05


def test_log_probabilities_of_samples_given_text_and_the_reference():
    policy, start = make(), AutoModelForCausalLM.from_pretrained("tiny")
    groups = policy.encode(PROMPTS, ["12", ["3", "45"]])
    assert [[each.text for each in group] for group in groups] == [["12"], ["3", "45"]]
    assert groups[0][0].token_ids == [
        *policy.tokenizer.encode("12", add_special_tokens=False),
        policy.tokenizer.eos_token_id,
    ]
    assert policy.encode(["1?"], ["12"], end=False)[0][0].token_ids == groups[0][0].token_ids[:-1]
    before = policy.logprobs(PROMPTS, ["12", ["3", "45"]])
    for _ in range(3):
        assert policy.forward_backward(groups, ones(groups))["sampler_gap"] is None
        policy.optim_step(lr=1e-3)
    expected = own_logp(start, groups[1][1]).detach()
    np.testing.assert_allclose(before[1][1], expected, atol=1e-5)
    np.testing.assert_allclose(policy.logprobs(groups, reference=True)[1][1], expected, atol=1e-5)
    assert policy.logprobs(groups)[1][1].sum() > expected.sum() + 0.1


def test_a_teacher_scores_the_students_tokens_unless_it_would_misread_them():
    groups, model = make().sample(PROMPTS), tiny_model()
    nudge(model)
    tokenizer = groups[0][0].tokenizer
    teacher = make(model, tokenizer=tokenizer, frozen=True)
    expected = own_logp(model, groups[1][2]).detach()
    np.testing.assert_allclose(teacher.logprobs(groups)[1][2], expected, atol=1e-5)
    with pytest.raises(grpo.UserError, match="only samples and scores"):
        teacher.forward_backward(groups, ones(groups))
    other = make(frozen=True)
    other.tokenizer.convert_ids_to_tokens = lambda ids: ["?"] * len(ids)
    with pytest.raises(grpo.UserError, match="another tokenizer"):
        other.logprobs(groups)


def test_each_call_draws_anew_and_a_greedy_one_does_not_disturb_that():
    def ids(groups):
        return [each.token_ids for group in groups for each in group]

    policy, twin = make(), make()
    assert len(policy.sample(PROMPTS, greedy=True)[0]) == 1
    first = ids(policy.sample(PROMPTS))
    assert first == ids(twin.sample([{"prompt": text, "answer": 1} for text in PROMPTS]))
    assert first != ids(policy.sample(PROMPTS))
    assert policy.sample([]) == []


def test_messages_end_at_the_templates_token_though_text_stays_bare():
    tokenizer = chat_tokenizer()
    model = tiny_model(vocab_size=len(tokenizer))
    messages = [[{"role": "user", "content": "1?"}]]
    in_chat = make(model, tokenizer=tokenizer).encode(messages, ["2"])[0][0]
    bare = make(tiny_model(vocab_size=len(tokenizer)), tokenizer=tokenizer, chat=False)
    assert bare.encode(messages, ["2"])[0][0].token_ids == in_chat.token_ids
    assert bare.model.generation_config.eos_token_id == model.generation_config.eos_token_id


def test_weights_that_the_caller_edits_reach_the_engine():
    policy = make(precision="bfloat16")
    policy.sample(PROMPTS)
    nudge(policy.model, 0.5)
    sample = policy.sample(PROMPTS)[0][0]
    expected = own_logp(policy.model, sample).detach()
    np.testing.assert_allclose(sample.logprobs, expected, atol=0.3)


def test_an_interrupted_backward_pass_leaves_no_part_of_a_gradient(monkeypatch):
    policy, backward = make(), Learner._backward
    groups = policy.sample(PROMPTS)

    def interrupted(*arguments):
        backward(*arguments)
        raise KeyboardInterrupt

    monkeypatch.setattr(Learner, "_backward", interrupted)
    with pytest.raises(KeyboardInterrupt):
        policy.forward_backward(groups, ones(groups))
    assert all(weight.grad is None for weight in policy.model.parameters())


def test_save_replaces_only_what_it_wrote():
    policy = make()
    policy.save("out")
    Path("out/notes.txt").write_text("mine")
    nudge(policy.model)
    policy.save("out")
    assert Path("out/notes.txt").read_text() == "mine"
    assert torch.equal(make("out").model.lm_head.weight, policy.model.lm_head.weight)
    start = Path("tiny/model.safetensors").read_bytes()
    with pytest.raises(grpo.UserError, match=r"is saved in .*tiny-1"):
        policy.save("tiny")
    assert Path("tiny/model.safetensors").read_bytes() == start
    assert weights("tiny-1").keys() == weights("out").keys()


def test_samples_do_not_keep_the_model_alive():
    policy = make()
    groups, model = policy.sample(PROMPTS), weakref.ref(policy.model)
    policy.forward_backward(groups, ones(groups))
    del policy
    gc.collect()
    assert model() is None


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"data": "rows.jsonl"}, "takes no data="),
        ({"learning_rate": 1e-3}, "Use lr="),
        ({"frozen": True, "lora_rank": 2}, "takes no lora_rank="),
        ({"base_precision": "nf4"}, "Add lora_rank=16"),
        ({"objective": {"std_ddof": 1}}, "std_ddof is a setting of the advantages"),
        ({"objective": {"kl": "reward"}}, "takes its KL from the reward"),
    ],
)
def test_a_setting_that_would_do_nothing_is_refused(keywords, message):
    with pytest.raises(grpo.UserError, match=message):
        make(**keywords)


def test_bad_input_names_its_fix_and_leaves_the_policy_usable(monkeypatch):
    policy = make(beta=0)
    groups = policy.sample(PROMPTS)
    good, learn = ones(groups), policy.forward_backward
    hot = policy.sample(PROMPTS, temperature=2.0)
    image = [{"role": "user", "content": [{"type": "image", "image": "a.png"}]}]
    for call, message in [
        (lambda: policy.sample("1?"), "prompts must be a list"),
        (lambda: policy.sample([{"role": "user", "content": "1?"}]), "one conversation"),
        (lambda: policy.sample([image]), "image"),
        (lambda: policy.sample(PROMPTS, 0), "group_size= is 0"),
        (lambda: policy.sample(PROMPTS, 2, 10**5), "exceed the model's context"),
        (lambda: policy.logprobs(PROMPTS, ["1"]), "for each of 2 prompts"),
        (lambda: policy.logprobs(groups, reference=True), "keeps no reference"),
        (lambda: learn(groups[0], good[0]), "Each of groups must be a list"),
        (lambda: learn(groups, good[:1]), "2 groups, and advantages for 1"),
        (lambda: learn(groups, [[1, 1, 1], [1, 1]]), "3 samples, and 2 advantages"),
        (lambda: learn(groups, np.ones((2, 3, 9))), r"advantages[0][0] has the shape (9,)"),
        (lambda: learn(groups, [[1, 1, 1], [1, None, 1]]), "advantages[1][1] is not finite"),
        (lambda: learn(groups + hot, good + good), "differ in temperature"),
        (lambda: learn(groups, good, objective="grpo"), "keeps no reference"),
        (lambda: learn(groups, good, loss_fn=lambda a, *_: a.detach().sum()), "no gradient"),
        (policy.optim_step, "Call forward_backward first"),
    ]:
        with pytest.raises(grpo.UserError, match=re.escape(message)):
            call()
    learn(groups, good)
    with pytest.raises(grpo.UserError, match="lr is -1"):
        policy.optim_step(-1)
    assert policy.optim_step(1e-3)["grad_norm"] > 0
    monkeypatch.setenv("WORLD_SIZE", "2")
    with pytest.raises(grpo.UserError, match="one process"):
        make()


@pytest.mark.parametrize("name", ["sums", "process_rewards", "distill"])
def test_an_example_is_short_and_runs(name, monkeypatch, capsys):
    script = EXAMPLES / f"{name}.py"
    models = ["tiny", "teacher"] if name == "distill" else ["tiny"]
    save_tiny("teacher", "qwen2")
    monkeypatch.setattr(sys, "argv", [name, *models, "2"])
    runpy.run_path(str(script))
    assert re.search(r"step 2: .*\n.* before, .* after", capsys.readouterr().out)
    assert len(script.read_text().splitlines()) < 60


def test_without_the_train_extra_every_name_imports_and_policy_says_what_to_install():
    code = "import sys; sys.modules['torch'] = None; from grpo import *; Policy('gpt2')"
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert "UserError: This needs the `train` extra (missing: torch)" in result.stderr


def learn_once(policy, groups=None):
    groups = groups or policy.sample(PROMPTS)
    return policy.forward_backward(groups, [[1, -1, 0.5]] * 2) | policy.optim_step(0.05)


def assert_samples_from_its_model(policy, atol=1e-4):
    for sample in policy.sample(PROMPTS)[0]:
        expected = own_logp(policy.model, sample).detach()
        np.testing.assert_allclose(sample.logprobs, expected, atol=atol)


def test_copies_of_samples_keep_the_ratio_to_the_weights_that_drew_them():
    policy = make()
    groups = policy.sample(PROMPTS)
    learn_once(policy, groups)
    copies = [copy.deepcopy(groups), pickle.loads(pickle.dumps(groups))]
    expected, *found = (policy.forward_backward(each, ones(groups)) for each in [groups, *copies])
    assert expected["clip_fraction"] > 0
    assert found == [expected] * 2
    with pytest.raises(grpo.UserError, match="cannot be copied"):
        copy.deepcopy(policy)


def test_a_sample_that_a_loss_left_out_keeps_its_old_log_probabilities():
    policy = make()
    groups = policy.sample(PROMPTS)
    assert any(each.truncated for each in groups[0])
    masking = {"objective": {"mask_truncated": True}, "loss_fn": lambda logp, *_: logp.sum()}
    policy.forward_backward(groups, ones(groups), **masking)
    policy.optim_step(0)
    assert policy.forward_backward(groups, ones(groups))["ratio_min"] == pytest.approx(1, abs=1e-4)


def test_advantages_may_be_a_tensor_padded_with_zeros():
    policy = make()
    groups, table = policy.encode(PROMPTS, ["1", "234"]), torch.zeros(2, 1, 6, dtype=torch.bfloat16)
    table[0, 0, :2], table[1, 0, :4] = 1, -2
    table.requires_grad_()
    assert policy.forward_backward(groups, table) == policy.forward_backward(groups, [[1], [-2]])


@pytest.mark.parametrize("mode", [torch.inference_mode, lambda: torch.autocast("cpu")])
def test_the_callers_torch_mode_changes_nothing(mode):
    def loop():
        policy = make()
        return [learn_once(policy) for _ in range(2)]

    expected = loop()
    with mode():
        assert loop() == expected


def test_train_mode_turns_no_dropout_on():
    policy = make(save_tiny("other", "gpt2"))
    policy.model.train()
    assert learn_once(policy)["sampler_gap"] < 1e-4


def test_an_edit_of_a_few_values_through_data_reaches_the_engine():
    policy = make(precision="bfloat16")
    head = policy.model.lm_head.weight
    groups = policy.sample(PROMPTS)
    head.data[groups[0][0].token_ids[0], 1:20] += 1
    assert abs(policy.logprobs(groups)[0][0] - groups[0][0].logprobs).max() > 0.3
    assert_samples_from_its_model(policy, atol=0.2)


@pytest.mark.parametrize(("precision", "atol"), [("float32", 1e-4), ("bfloat16", 0.2)])
def test_sampling_follows_an_adapter_that_is_disabled_or_merged(precision, atol):
    policy = make(lora_rank=2, precision=precision)
    learn_once(policy)
    with policy.model.disable_adapter():
        assert_samples_from_its_model(policy, atol)
        of_the_base = policy.sample(PROMPTS)
    assert learn_once(policy, of_the_base)["clip_fraction"] > 0
    policy.model.merge_adapter()
    assert_samples_from_its_model(policy, atol)
    with pytest.raises(grpo.UserError, match="merge_adapter"):
        learn_once(policy)


def test_weights_that_the_optimiser_does_not_have_are_refused():
    policy = make(lora_rank=2)
    policy.model.get_input_embeddings().requires_grad_(True)
    with pytest.raises(grpo.UserError, match="make a new Policy"):
        learn_once(policy)


@pytest.mark.parametrize("lora_rank", [None, 2])
def test_a_frozen_policy_from_a_model_object_is_a_snapshot(lora_rank):
    model, tokenizer = tiny_model(), make().tokenizer
    earlier = make(model, tokenizer=tokenizer, frozen=True)
    student = make(model, tokenizer=tokenizer, lora_rank=lora_rank)
    later = make(student.model, tokenizer=tokenizer, frozen=True)
    learn_once(student, groups := student.sample(PROMPTS))
    for teacher in (earlier, later):
        np.testing.assert_allclose(teacher.logprobs(groups)[0][0], groups[0][0].logprobs, atol=1e-4)
