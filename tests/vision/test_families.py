"""Both paths on images, held to each model's own processor and `forward`."""

import pytest
import torch
from torch.testing import assert_close

from grpo.inference.padded import PaddedRunner
from grpo.inference.runner import PagedRunner
from grpo.models.hub import Source
from grpo.models.processor import load_processor
from grpo.ops.attention import build_tree, common_length
from grpo.ops.backend import Backend
from grpo.run.job import make_job, training_task
from grpo.run.setup import load
from grpo.trainer.logprobs import sampler_gap
from grpo.utils.display import Display
from grpo.utils.distributed import World
from tiny import episode, padded_logp, sample, tree_logp
from tiny_vision import FAST, KINDS, PLACEHOLDER, noise

A, B, TALL = noise(0), noise(1), noise(2, (16, 40))
ROWS = [
    {"prompt": "what?", "images": [A]},
    {"prompt": "what?", "images": [B]},
    {"prompt": "who?", "images": [A]},
    {"prompt": "this <image> or <image><image>?", "images": [TALL, A, A]},
    {"prompt": "no picture", "images": []},
]


def set_up(folder, **settings):
    usual = {"data": ROWS, "eval_data": ROWS[:1], "reward": lambda completions: [0.0]}
    usual |= {"model": folder, "max_new_tokens": 6, "device": "cpu", "precision": "float32"}
    job = make_job(usual | settings)
    return load(job, training_task(job), Display(), World())


def own_logp(model, processor, row, answer):
    """With nothing of ours."""
    pieces = row["prompt"].split("<image>")
    pieces = [""] * (len(row["images"]) + 1 - len(pieces)) + pieces
    parts = [p for x in pieces for p in ({"type": "image"}, {"type": "text", "text": x})][1:]
    chat = [{"role": "user", "content": parts}]
    text = processor.apply_chat_template(chat, add_generation_prompt=True, tokenize=False)
    text += processor.tokenizer.decode(answer)
    images = [row["images"]] if row["images"] else None
    inputs = processor(text=[text], images=images, add_special_tokens=False, return_tensors="pt")
    table = model(**inputs).logits[0, -len(answer) - 1 : -1].log_softmax(dim=-1)
    return table[range(len(answer)), answer]


@pytest.mark.parametrize("kind", KINDS)
def test_sampling_scoring_and_the_gradient_are_the_model_s_own(kind, folder_of):
    setup = set_up(folder_of(kind))
    policy, contexts = setup.policy, [prompt.ids for prompt in setup.prompts]
    assert setup.path.name == ("fast" if kind in FAST else "plain")
    processor = load_processor(Source(folder_of(kind)), policy.model.config)
    answer, weights = [20, 21, 22, 1], list(policy.trainable().values())
    own = torch.stack([own_logp(policy.model, processor, row, answer) for row in ROWS])
    assert (own[0] - own[1]).abs().max() > 0.01  # the image matters
    expected = torch.autograd.grad(own.sum(), weights, materialize_grads=True)

    episodes = [episode(context, answer) for context in contexts]
    for score in (padded_logp, tree_logp) if kind in FAST else (padded_logp,):
        assert_close(logp := score(policy, episodes), own, atol=1e-4, rtol=0)
        found = torch.autograd.grad(logp.sum(), weights, materialize_grads=True)
        assert_close(found, expected, atol=1e-3, rtol=1e-3)

    drawn = [
        sample(setup.path.runner(policy), contexts, 3, 6),
        sample(PaddedRunner(policy), contexts, 3, 6),
    ]
    if kind in FAST:  # with static shapes, as on a GPU
        static = PagedRunner(policy, Backend(policy.device, policy.dtype))
        drawn.append(sample(static, contexts, 3, 6))
    for episodes in drawn:
        assert [e.sampled_ids for e in episodes] == [e.sampled_ids for e in drawn[0]]
        assert sampler_gap(padded_logp(policy, episodes), episodes).max() < 1e-3


@pytest.mark.parametrize("kind", ["llava", "qwen3_vl", "gemma3"])
def test_a_sampled_placeholder_is_read_as_any_other_token(kind, folder_of):
    setup = set_up(folder_of(kind))
    policy, head = setup.policy, setup.policy.model.lm_head
    head.weight.data[PLACEHOLDER] *= 4
    runner = PagedRunner(policy) if kind in FAST else PaddedRunner(policy, 1, True, True)
    episodes = sample(runner, [prompt.ids for prompt in setup.prompts], 8, 12, temperature=3.0)
    episodes = [e for e in episodes if PLACEHOLDER in e.sampled_ids[:-1]]
    assert any(min(e.turns[0].context_ids) < 0 for e in episodes)
    for score in (padded_logp, tree_logp) if kind in FAST else (padded_logp,):
        assert sampler_gap(score(policy, episodes), episodes).max() < 1e-3


def test_prompts_share_nodes_up_to_another_image_and_past_the_same(folder_of):
    first, other_image, other_text = (p.ids for p in set_up(folder_of()).prompts[:3])
    indices = [index for index, token in enumerate(first) if token < 0]
    assert len(first) == len(other_image)
    assert len(build_tree([first, other_image]).tokens) == 2 * len(first) - indices[0]
    assert common_length(first, other_text) > indices[-1]


def test_a_fast_path_that_misplaces_images_is_not_taken(folder_of, monkeypatch):
    monkeypatch.setattr("grpo.ops.vision._on_grids", lambda tree, _: tree.depths)
    assert set_up(folder_of("qwen2_5_vl")).path.name == "plain"


@pytest.mark.parametrize("kind", ["idefics3", "llava", "qwen3_vl"])
def test_the_tower_s_patched_forwards_give_its_own_result_in_bfloat16(kind, folder_of, monkeypatch):
    def embeddings(**settings):
        setup = set_up(folder_of(kind), **settings)
        return setup.policy.tower.encoded(setup.prompts[1].row.images).embeddings

    quick = embeddings(precision="bfloat16")
    monkeypatch.setattr("grpo.ops.vision._faster_forwards", lambda _: {})
    assert (quick - (own := embeddings())).norm() < 0.03 * own.norm()
